"""Verdicts on a claimed effect: it holds, it does not hold, or the experiment cannot tell."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import scipy.special

from sercore.bootstrap import Estimate
from sercore.metrics import estimate_metric
from sercore.results.formatting import format_interval

_MIN_FOLD_COUNT = 3
_TOLERANCE = 1e-9
"""An interval bound within this of 0 is floating-point error."""


def compute_effect(
    first: Sequence[pd.DataFrame],
    second: Sequence[pd.DataFrame],
    estimate: Callable[[Sequence[pd.DataFrame]], Estimate] = estimate_metric,
) -> pd.Series:
    """Return `first` minus `second`, with a 95% interval that covers the variance between seeds.

    With several seeds it is the paired bootstrap interval. With one, it is the wider of that and a
    t interval over the folds, whose networks have separate seeds; or NaN below 3 folds.

    Parameters
    ----------
    first, second
        A table with a `fold` column for each seed.
    estimate
        Bootstraps the compared statistic from such tables. The default is UA.
    """
    interval = (estimate(first) - estimate(second)).compute_interval()
    if len(first) > 1:
        return interval
    margin, fold_numbers = np.nan, first[0].fold.unique()
    if (fold_count := len(fold_numbers)) >= _MIN_FOLD_COUNT:
        first_values, second_values = (
            [estimate([table[table.fold == number]]).draws[0, 0] for number in fold_numbers]
            for table in (first[0], second[0])
        )
        standard_error = np.subtract(first_values, second_values).std(ddof=1) / fold_count**0.5
        margin = scipy.special.stdtrit(fold_count - 1, 0.975) * standard_error
    value = interval["value"]
    margin = np.maximum(margin, interval["high"] - value)
    return pd.Series({"value": value, "low": value - margin, "high": value + margin})


def describe_verdict(
    claim: str, effect: pd.Series, *, min_effect: float = 0.01, in_points: bool = True
) -> str:
    """State whether the interval of `effect` supports a `claim` that it is positive.

    The claim holds if the interval is above 0, and does not hold if it is below `min_effect`, the
    smallest effect of interest. If both apply, it holds but is negligible. `in_points` prints the
    interval in percentage points.

    Examples
    --------
    >>> describe_verdict("A outperforms B", pd.Series({"value": 0.02, "low": -0.01, "high": 0.05}))
    'A outperforms B: cannot tell, +2.0 [-1.0, +5.0] points.'
    """
    if effect["low"] > _TOLERANCE:
        verdict = "holds but is negligible" if effect["high"] < min_effect else "holds"
    else:
        verdict = "does not hold" if effect["high"] < min_effect else "cannot tell"
    if in_points:
        return f"{claim}: {verdict}, {format_interval(effect, format_spec='+.1f')} points."
    return f"{claim}: {verdict}, {format_interval(effect, scale=1, format_spec='+.3f')}."
