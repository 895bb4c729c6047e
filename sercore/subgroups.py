"""Scores for each subgroup of the test clips, such as each sex, and the difference between two."""

from typing import Any

import numpy as np
import pandas as pd

from sercore.bootstrap import Estimate, serialise_intervals, tabulate_intervals
from sercore.corpora.metadata import METADATA_PREFIX
from sercore.errors import SercoreError, require_choice
from sercore.metrics import METRICS, compute_scores, resample_scores
from sercore.tables import sort_emotions

MAX_GROUP_COUNT = 30
MISSING_GROUP = "(missing)"


def get_groups(clips: pd.DataFrame, column: str) -> pd.Series:
    """Return the values of `column` or `meta_<column>` as text, indexed by clip.

    Missing values are `MISSING_GROUP`. An unknown or empty column is refused, as is one with more
    than `MAX_GROUP_COUNT` values.
    """
    columns = {name.removeprefix(METADATA_PREFIX): name for name in clips}
    columns |= {name: name for name in clips if name in columns}
    name = "_".join(column.lower().split()).removeprefix(METADATA_PREFIX)
    name = "sex" if name == "gender" and name not in columns else name
    require_choice("column", name, sorted(columns))
    values = clips[columns[name]].set_axis(clips["clip"]).convert_dtypes()
    if not (group_count := values.nunique()):
        raise SercoreError(f"The column {name!r} is empty for all the test clips.")
    if group_count > MAX_GROUP_COUNT:
        raise SercoreError(
            f"The column {name!r} has {group_count:,} values, and the limit is {MAX_GROUP_COUNT} "
            "groups. Add a manifest column that bins them."
        )
    return values.astype(str).fillna(MISSING_GROUP)


def summarise_groups(predictions: pd.DataFrame, clips: pd.DataFrame, column: str) -> dict[str, Any]:
    """Score `predictions` separately for each value of a `column` of the clip table `clips`.

    Returns
    -------
    summary
        `groups` has each group's `clips`, `speakers`, `missing_classes`, `UA`, `WA` and `F1`.
        `difference` compares the groups if there are exactly two, not counting `MISSING_GROUP`, on
        the classes that both have. Otherwise it is None.
    """
    tested = clips[clips["clip"].isin(predictions["clip"])]
    tested = tested.assign(fold=tested["clip"].map(predictions.set_index("clip").fold))
    tables = dict(list(predictions.groupby(predictions["clip"].map(get_groups(tested, column)))))
    names = sorted(tables, key=lambda name: (name == MISSING_GROUP, name))
    groups = {
        name: {
            "clips": len(tables[name]),
            "speakers": tables[name].speaker.nunique(),
            "missing_classes": sort_emotions({*predictions.emotion} - {*tables[name].emotion}),
            **serialise_intervals(compute_scores(tables[name])),
        }
        for name in names
    }
    pair = {name: tables[name] for name in names if name != MISSING_GROUP}
    return {"groups": groups, "difference": _compare_groups(pair) if len(pair) == 2 else None}


def _compare_groups(pair: dict[str, pd.DataFrame]) -> dict[str, Any] | None:
    """Return the first group's scores minus the second's, or None if they share no class.

    One resample of all the speakers serves both groups, so a speaker may be in both. The degrees
    of freedom are those of the group with fewer speakers.
    """
    classes = sort_emotions(set.intersection(*(set(table.emotion) for table in pair.values())))
    if not classes:
        return None
    first, second = (table[table.emotion.isin(classes)] for table in pair.values())
    speakers = sorted({*first.speaker, *second.speaker})
    differences = resample_scores(first, speakers) - resample_scores(second, speakers)
    speaker_count = min(first.speaker.nunique(), second.speaker.nunique())
    estimates = {
        name: Estimate(draws[np.newaxis], speaker_count, clips_hash="")
        for name, draws in zip(METRICS, differences, strict=True)
    }
    intervals = serialise_intervals(tabulate_intervals(estimates))
    return {"groups": list(pair), "classes": classes, **intervals}
