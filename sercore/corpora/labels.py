"""Canonical emotion names, and labels and clarity derived from raters' votes."""

import numpy as np
import pandas as pd

from sercore.tables import select_emotion_columns, sort_emotions

_SYNONYMS_BY_EMOTION = {
    "neutral": "neu neutrality",
    "calm": "cal calmness",
    "happy": "hap happiness joy joyful joyous elation elated",
    "sad": "sadness",
    "angry": "ang anger",
    "fearful": "fea fear afraid scared frightened",
    "disgusted": "dis disgust",
    "surprised": "sur surprise",
    "bored": "bor boredom",
    "excited": "exc excitement",
    "frustrated": "fru frustration",
    "other": "oth",
}
EMOTION_SYNONYMS = {
    synonym: name
    for name, synonyms in _SYNONYMS_BY_EMOTION.items()
    for synonym in [name, *synonyms.split()]
}
_MISSING_LABELS = [
    "",
    "-",
    "?",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "xxx",
    "unlabelled",
    "unlabeled",
]


def normalise_emotions(cells: pd.Series) -> pd.Series:
    """Return canonical lower-case emotion names, with NaN for missing-label placeholders.

    Examples
    --------
    >>> normalise_emotions(pd.Series(["Anger", " ANG", "Tired", "n/a"])).tolist()
    ['angry', 'angry', 'tired', nan]
    >>> normalise_emotions(pd.Series(["Sad.", "\\uff53ad", "gêné", "ge\\u0302ne\\u0301"])).tolist()
    ['sad', 'sad', 'gêné', 'gêné']
    """
    return normalise_labels(cells).replace(EMOTION_SYNONYMS)


def normalise_labels(cells: pd.Series) -> pd.Series:
    """Return lower-case NFKC text, with NaN for the placeholders that mean "no label"."""
    labels = cells.astype(str).str.normalize("NFKC").str.strip().str.rstrip(".").str.lower()
    return labels.mask(labels.isin(_MISSING_LABELS))


def count_votes(
    clips: pd.Series, emotions: pd.Series, *, raters: pd.Series | None = None
) -> pd.DataFrame:
    """Return the columns `votes_<emotion>`, indexed by clip, from one row per rating.

    Each of `raters` has one vote per clip, divided equally among their labels for that clip.
    A row without a rater counts as one vote.

    Examples
    --------
    >>> emotions, raters = pd.Series(["sad", "sad", "angry"]), pd.Series(["E1", "E2", "E2"])
    >>> count_votes(pd.Series(["a"] * 3), emotions, raters=raters).loc["a"].to_dict()
    {'votes_sad': 1.5, 'votes_angry': 0.5}
    """
    labels = pd.DataFrame({"clip": clips, "emotion": emotions, "rater": raters})
    labels = labels[labels.emotion.notna() & (labels.rater.isna() | ~labels.duplicated())]
    weights = 1 / labels.groupby(["clip", "rater"]).emotion.transform("size").fillna(1)
    counts = weights.groupby([labels["clip"], labels.emotion]).sum().unstack(fill_value=0)
    return counts[sort_emotions(counts)].add_prefix("votes_").rename_axis(columns=None)


def apply_votes(rows: pd.DataFrame) -> pd.DataFrame:
    """Fill in missing vote counts, and derive `emotion` and `clarity` if `rows` lacks them.

    The emotion is the plurality vote, or NaN on a tie. Clarity is that emotion's fraction of the
    votes. The counts are cast to integers unless one is fractional.
    """
    votes = select_emotion_columns(rows, "votes").fillna(0).astype(float)
    if votes.empty:
        return rows
    if (votes % 1 == 0).all(axis=None):
        votes = votes.astype(np.int64)
    maximum, total = votes.max(axis=1), votes.sum(axis=1)
    if "emotion" not in rows:
        has_winner = (votes.ge(maximum - 1e-6, axis=0).sum(axis=1) == 1) & (maximum > 0)
        rows = rows.assign(emotion=votes.idxmax(axis=1).where(has_winner))
    if "clarity" not in rows:
        is_label = rows.emotion.to_numpy(object)[:, None] == votes.columns.to_numpy()
        label_votes = (votes * is_label).sum(axis=1)
        rows = rows.assign(clarity=label_votes.where(rows.emotion.notna(), maximum) / total)
    return rows.assign(**votes.add_prefix("votes_"))
