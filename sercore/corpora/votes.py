"""Parsing of a manifest's `votes_<emotion>` columns."""

import re

import pandas as pd

from sercore.corpora.columns import DECIMAL, parse_numbers, reject_values
from sercore.corpora.labels import EMOTION_SYNONYMS, normalise_emotions
from sercore.tables import select_emotion_columns, sort_emotions

_SUMMARY_WORDS = re.compile(
    r"(?:^|[\W_])(?:totals?|tot|sum|count|cnt|n|nr|num|number|all|overall|cast|valid|raters"
    r"|annotators|listeners|mean|avg|average|median|std|min|max|top|majority|winner|margin"
    r"|agreement|entropy|share|ratio|pct|percent|percentage)(?:$|[\W_])|%"
)


def parse_votes(cells: pd.DataFrame, origin: object) -> pd.DataFrame:
    """Return one `votes_<emotion>` column per emotion, without summaries such as `votes_total`.

    A count may be fractional where a rater gave several labels, but row sums must be integers.
    """
    counts, emotions = _parse_counts(cells, origin)
    totals = counts.sum(axis=1)
    fractional = totals[(totals - totals.round()).abs() > 0.02].round(3).astype(str)
    reject_values(fractional, "the sum of its votes", origin, "not a count")
    sums = {
        f"votes_{emotion}": counts[emotions.index[emotions == emotion]].sum(axis=1)
        for emotion in sort_emotions(emotions)
    }
    return pd.DataFrame(sums, index=cells.index)


def find_vote_headings(cells: pd.DataFrame, origin: object) -> list[str]:
    """Return the headings that `parse_votes` reads."""
    return [f"votes_{suffix}" for suffix in _parse_counts(cells, origin)[0]]


def _parse_counts(cells: pd.DataFrame, origin: object) -> tuple[pd.DataFrame, pd.Series]:
    """Return the counts and the emotion of each vote column, by the suffix of its heading."""
    suffixes = select_emotion_columns(cells, "votes").columns.to_series()
    emotions = normalise_emotions(
        suffixes.str.replace(r"^(?:n|num)_|_(?:n|count)$", "", regex=True)
    )
    emotions = emotions[emotions.map(_SUMMARY_WORDS.search, na_action="ignore").isna()].dropna()
    counts = cells[[]].copy()
    for suffix in emotions.index:
        column = cells[f"votes_{suffix}"]
        pattern = rf"(?!\d{{10}}|.*[eE][+]?[1-9]\d){DECIMAL}"
        counts[suffix] = parse_numbers(column, origin, pattern=pattern, description="a count")
    counts = counts.fillna(0)
    # A total under any other name is detected by its values, given enough rows and columns.
    for suffix in emotions.index[~emotions.isin(EMOTION_SYNONYMS)]:
        is_total = (2 * counts[suffix] - counts.sum(axis=1)).abs() < 0.02
        if min(counts.shape) > 2 and is_total.all():
            counts, emotions = counts.drop(columns=suffix), emotions.drop(suffix)
    return counts, emotions
