"""Helpers for the two pandas tables that the package passes around: clips and predictions."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

EMOTIONS = (
    "neutral", "calm", "happy", "sad", "angry", "fearful", "disgusted", "surprised", "bored",
)  # fmt: skip

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def sort_emotions(emotions: Iterable[str]) -> list[str]:
    """Return the distinct names, in the order of `EMOTIONS` and then alphabetically.

    Examples
    --------
    >>> sort_emotions(["tired", "sad", "neutral", "sad"])
    ['neutral', 'sad', 'tired']
    """
    names = set(emotions)
    return [name for name in EMOTIONS if name in names] + sorted(names.difference(EMOTIONS))


def encode_labels(clips: pd.DataFrame, emotions: Sequence[str]) -> NDArray[np.int64]:
    """Return the index of each clip's emotion in `emotions`, or -1 if it is not listed."""
    return pd.Index(emotions).get_indexer(clips.emotion).astype(np.int64)


def encode_votes(clips: pd.DataFrame, emotions: Sequence[str]) -> NDArray[np.float32]:
    """Return soft labels `(n_clips, n_classes)`: each clip's vote distribution over `emotions`.

    A clip without a vote for any of `emotions` gets its one-hot label.

    Examples
    --------
    >>> clips = pd.DataFrame({"emotion": [*"ab"], "votes_a": [3, 0], "votes_b": [1, 0]})
    >>> encode_votes(clips, ["a", "b"]).tolist()
    [[0.75, 0.25], [0.0, 1.0]]
    """
    votes = select_emotion_columns(clips, "votes").reindex(columns=emotions).fillna(0)
    counts = votes.to_numpy(np.float32)
    one_hot = encode_labels(clips, emotions)[:, np.newaxis] == np.arange(len(emotions))
    counts = np.where(counts.any(axis=1, keepdims=True), counts, one_hot)
    return counts / counts.sum(axis=1, keepdims=True)


def encode_targets(clips: pd.DataFrame, emotions: Sequence[str], targets: str) -> NDArray[Any]:
    """Return `encode_votes` if `targets` is "votes", and otherwise `encode_labels`."""
    return (encode_votes if targets == "votes" else encode_labels)(clips, emotions)


def make_predictions_table(
    clips: pd.DataFrame,
    probabilities: NDArray[np.floating],
    emotions: Sequence[str],
    *,
    fold: int | pd.Series,
) -> pd.DataFrame:
    """Build a predictions table from class probabilities.

    Parameters
    ----------
    clips
        Rows of the clip table.
    probabilities
        Shape `(n_clips, n_classes)`, with columns in the order of `emotions`.
    emotions
        The class names.
    fold
        The fold number, for all clips or per clip.

    Returns
    -------
    pandas.DataFrame
        Columns `clip`, `speaker`, `fold`, `emotion`, `predicted` and `p_<emotion>`.
    """
    table = clips[["clip", "speaker"]].assign(
        fold=fold,
        emotion=clips.emotion,
        predicted=np.asarray(emotions)[probabilities.argmax(axis=1)],
    )
    table[[f"p_{emotion}" for emotion in emotions]] = probabilities
    return table.reset_index(drop=True)


def select_emotion_columns(table: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """Return the columns named `<prefix>_<emotion>`, with the prefix removed."""
    columns = [name for name in table if name.startswith(f"{prefix}_")]
    return table[columns].rename(columns=lambda name: name.removeprefix(f"{prefix}_"))


def format_csv(table: pd.DataFrame, **options: Any) -> str:
    """Return `table` as CSV text, with spreadsheet formulas escaped by a leading apostrophe.

    Examples
    --------
    >>> print(format_csv(pd.DataFrame({"speaker": ["=1+1"], "change": [-2]}), index=False), end="")
    speaker,change
    '=1+1,-2
    """

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell

    escaped = table.rename(index=escape_formula, columns=escape_formula)
    for column in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[column] = escaped[column].map(escape_formula)
    return escaped.to_csv(lineterminator="\n", **options)


def write_predictions(predictions: pd.DataFrame, path: Path) -> None:
    """Write a predictions table as CSV, with five significant digits."""
    path.write_text(format_csv(predictions, index=False, float_format="%.5g"), encoding="utf-8")


def read_stored(path: str | Path) -> pd.DataFrame:
    """Read a stored predictions or clip table, keeping ids such as ``01`` and ``NA`` as text."""
    dtypes = dict.fromkeys(
        ["clip", "path", "speaker", "emotion", "predicted", "text", "audio"], str
    )
    table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""])
    return table.assign(
        **{name: unescape_formulas(table[name]) for name in dtypes if name in table}
    )


def unescape_formulas(cells: pd.Series) -> pd.Series:
    """Remove the leading apostrophes that escape spreadsheet formulas."""
    return cells.str.replace(f"^'(?=[{re.escape(''.join(FORMULA_PREFIXES))}])", "", regex=True)
