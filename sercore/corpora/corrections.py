"""Label corrections: a table of `clip`, `emotion` and `audio`, stored outside the corpus.

Clip ids can collide across corpora, so a row with an `audio` hash applies only to that audio.
"""

import logging
from pathlib import Path

import pandas as pd
from filelock import FileLock

from sercore.corpora.columns import parse_emotions, unify_spellings
from sercore.corpora.spreadsheets import read_spreadsheet
from sercore.errors import SercoreError
from sercore.tables import format_csv
from sercore.utils.cache import hash_values
from sercore.utils.paths import get_cache_directory, write_atomically

logger = logging.getLogger(__name__)

_KEY_COLUMNS = ["clip", "audio"]


def read_corrections(path: Path) -> pd.DataFrame:
    """Read a corrections table, indexed by `clip` and `audio`."""
    rows = read_spreadsheet(path, "clip")
    if "emotion" not in rows:
        raise SercoreError(f"{path} has no column named emotion.")
    rows = rows.assign(emotion=parse_emotions(rows.emotion, path), audio=rows.get("audio", ""))
    if len(duplicated := rows["clip"][rows.duplicated(_KEY_COLUMNS)]):
        raise SercoreError(f"{path} lists the clip {duplicated.iloc[0]!r} more than once.")
    if len(unlabelled := rows["clip"][rows.emotion.isna()]):
        raise SercoreError(f"{path} has no emotion for the clip {unlabelled.iloc[0]!r}.")
    return rows.set_index(_KEY_COLUMNS)


def look_up_corrections(clips: pd.DataFrame, corrections: pd.DataFrame) -> pd.Series:
    """Return the corrected emotion per clip, or NaN where there is no correction."""
    by_hash, by_id = (
        corrections.emotion.reindex(keys).set_axis(clips.index).astype(str)
        for keys in _make_keys(clips)
    )
    return by_hash.fillna(by_id)


def record_correction(path: Path, clip: pd.DataFrame, emotion: str | None) -> None:
    """Add, replace or delete one row of a corrections table, atomically.

    Parameters
    ----------
    path
        The CSV file, which is created if it does not exist.
    clip
        A clip table with exactly one row.
    emotion
        The corrected label. None deletes the correction.
    """
    if path.suffix.lower() != ".csv":
        raise SercoreError(f"Corrections are written as CSV, so {path} must end in .csv.")
    hash_keys, id_keys = _make_keys(clip)
    with FileLock(get_cache_directory() / "locks" / hash_values(str(path.resolve()))):
        if path.exists():
            rows = read_corrections(path)
        else:
            rows = pd.DataFrame({"emotion": ""}, hash_keys[:0])
        is_match = rows.index.isin([*hash_keys, *id_keys])
        # Reuse an existing row, so that its additional columns are preserved.
        row = rows[is_match][:1] if is_match.any() else pd.DataFrame(index=hash_keys)
        row = row.set_axis(hash_keys).assign(emotion=emotion).dropna(subset="emotion")
        rows = pd.concat([rows[~is_match], row])
        with write_atomically(path.resolve()) as temporary_path:
            temporary_path.write_text(format_csv(rows.reset_index(), index=False), encoding="utf-8")


def apply_corrections(clips: pd.DataFrame, path: str | Path) -> pd.DataFrame:
    """Return `clips` with the emotions replaced by the corrections in the table at `path`."""
    corrections = read_corrections(Path(path).expanduser())
    hash_keys, id_keys = _make_keys(clips)
    if len(unmatched := corrections.index.difference(hash_keys).difference(id_keys)):
        message = f"{path} corrects clips that this corpus lacks, such as {unmatched[0][0]!r}."
        if len(unmatched) == len(corrections):
            raise SercoreError(message)
        logger.warning(message)
    emotions = look_up_corrections(clips, corrections).fillna(clips.emotion)
    return clips.assign(emotion=unify_spellings(emotions))


def _make_keys(clips: pd.DataFrame) -> list[pd.MultiIndex]:
    """Return the clips' `(clip, audio)` keys, first with the audio hash and then without it."""
    ids = clips["clip"].str.strip()
    return [
        pd.MultiIndex.from_frame(pd.DataFrame({"clip": ids, "audio": audio}).fillna(""))
        for audio in (clips.get("audio", ""), "")
    ]
