"""Format scores as text and tables, and state their significance.

A difference is significant if its 95% interval excludes 0.
"""

from collections.abc import Mapping

import pandas as pd

from sercore.metrics import compute_paired_difference, compute_score_table, compute_scores

_TOLERANCE = 1e-9
"""An interval bound within this of the null value is floating-point error."""

_HIGHER = "significantly higher"
_LOWER = "significantly lower"
_NOT_DIFFERENT = "not significantly different"


def format_interval(score: pd.Series, *, scale: float = 100, format_spec: str = ".1f") -> str:
    """Format a `value` with its `low` and `high` bounds, in percent by default.

    Examples
    --------
    >>> format_interval(pd.Series({"value": 0.5, "low": 0.451, "high": 0.55}))
    '50.0 [45.1, 55.0]'
    """
    value, low, high = (format(scale * score[key], format_spec) for key in ("value", "low", "high"))
    return f"{value} [no interval]" if pd.isna(score["low"]) else f"{value} [{low}, {high}]"


def format_p_value(value: float) -> str:
    """Format a p-value to four decimals.

    Examples
    --------
    >>> format_p_value(1e-30), format_p_value(0.0312)
    ('p < 0.0001', 'p = 0.0312')
    """
    return "p < 0.0001" if value < 1e-4 else f"p = {value:.4f}"


def format_scores(systems: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Tabulate UA, WA and F1 in percent, with intervals, for each named predictions table."""
    return compute_score_table(systems).apply(format_interval, axis=1).unstack(sort=False)


def format_changes(table: pd.DataFrame) -> pd.DataFrame:
    """Format a `compare_to_reference` table with a row per variant, in percent by default."""
    columns = {}
    for measure in table.index.unique("measure"):
        scale, decimals = (1, 3) if measure in ("kappa", "KL", "JS") else (100, 1)
        rows = table.xs(measure, level="measure")
        changes = rows["change"].apply(
            format_interval, axis=1, scale=scale, format_spec=f"+.{decimals}f"
        )
        columns[measure, "level"] = (scale * rows["level", "value"]).round(decimals)
        columns[measure, "change"] = changes.mask((rows["change"] == 0).all(axis=1), "")
    return pd.DataFrame(columns)


def join_published(measured: pd.DataFrame, published: pd.DataFrame, heading: str) -> pd.DataFrame:
    """Append the `published` scores to a `format_changes` table, as the column group `heading`."""
    columns = pd.concat({heading: published.reindex(measured.index)}, axis=1)
    return pd.concat([measured, columns], axis=1).astype(object).fillna("")


def describe_significance(change: pd.Series) -> str:
    """State whether the interval of a difference is above 0, below 0, or neither.

    Examples
    --------
    >>> describe_significance(pd.Series({"value": 0.02, "low": -0.01, "high": 0.05}))
    'not significantly different'
    """
    if change["low"] > _TOLERANCE:
        return _HIGHER
    return _LOWER if change["high"] < -_TOLERANCE else _NOT_DIFFERENT


def describe_changes(table: pd.DataFrame, reference: str) -> str:
    """List, per measure of a `compare_to_reference` table, the significantly different variants."""
    lines = []
    for measure, rows in table["change"].groupby("measure", sort=False):
        verdicts = rows.droplevel("measure").apply(describe_significance, axis=1)
        clauses = [
            f"{verdict} for {'; '.join(verdicts.index[verdicts == verdict])}"
            for verdict in (_HIGHER, _LOWER)
            if (verdicts == verdict).any()
        ]
        summary = ", and ".join(clauses) or f"{_NOT_DIFFERENT} for any variant"
        lines.append(f"Compared with {reference}, {measure} is {summary}.")
    return "\n".join(lines)


def describe_difference(label: str, first: pd.DataFrame, second: pd.DataFrame) -> str:
    """State the paired UA difference of two predictions tables, `first` minus `second`."""
    change = compute_paired_difference(first, second).loc["UA"]
    interval = format_interval(change, format_spec="+.1f")
    return f"{label}: UA is {describe_significance(change)}, {interval} points."


def compare_to_chance(system: str, predictions: pd.DataFrame) -> str:
    """State whether the UA of `predictions` is significantly above chance level."""
    score, chance = compute_scores(predictions).loc["UA"], 1 / predictions.emotion.nunique()
    is_above = score["low"] > chance + _TOLERANCE
    verdict = "significantly above" if is_above else "NOT significantly above"
    return f"{system}: UA {format_interval(score)} is {verdict} chance ({100 * chance:.1f})."
