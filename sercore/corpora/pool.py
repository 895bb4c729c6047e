"""A pool of unlabelled audio for semi-supervised training, as rows of the clip table."""

import json
import logging
import os
from functools import partial
from importlib.metadata import version
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sercore import audio
from sercore.audio import SAMPLE_RATE, silero, vad
from sercore.audio.files import Paths, list_audio_files, read_recording, to_path_list
from sercore.corpora.duplicates import get_recording_ids
from sercore.corpora.validation import (
    ValidationResult,
    assign_recording_ids,
    hash_content,
    validate_clips,
)
from sercore.errors import AudioError, SercoreError
from sercore.utils.cache import get_or_create_entry, make_cache_key
from sercore.utils.progress import track_progress

logger = logging.getLogger(__name__)

POOL_SPEAKER = "(unlabelled pool)"
"""The `speaker` and `random_group` of pool rows. It has no labelled clip, so no fold tests it."""
MAX_UNSEGMENTED_SECONDS = 15
NO_SPEECH_REASON = "it has no speech"
_POOL_FOLD, _CHUNK_SIZE = -1, 64


def read_pool(sources: Paths) -> ValidationResult:
    """Read audio files and directories into unlabelled clips, and log the skipped files.

    A recording over `MAX_UNSEGMENTED_SECONDS` becomes a clip per utterance. A file without speech
    is skipped, and an unreadable one is skipped with `is_broken`.
    """
    paths = _list_pool_files(sources)
    root, rows, skipped = os.path.commonpath([path.parent for path in paths]), [], []
    for path, result in zip(paths, _segment_files(paths), strict=True):
        if not result.get("spans"):
            skipped.append((str(path), result.get("error", NO_SPEECH_REASON), "error" in result))
        for start, end in result.get("spans", []):
            suffix = "" if start is None else f"@{start:.3f}-{end:.3f}"
            clip_id = f"unlabelled/{path.relative_to(root).as_posix()}{suffix}"
            rows.append((clip_id, str(path), start, end))
    if not rows:
        path_name, reason, _ = skipped[0]
        raise SercoreError(f"The unlabelled audio has no usable clip. {path_name}: {reason}.")
    table = pd.DataFrame(rows, columns=["clip", "path", "start", "end"]).dropna(axis=1, how="all")
    validation = validate_clips(table.assign(speaker=POOL_SPEAKER, emotion=np.nan))
    unusable = pd.DataFrame(skipped, columns=validation.skipped.columns)
    unusable = pd.concat([unusable, validation.skipped], ignore_index=True)
    pool = ValidationResult(validation.clips, unusable.astype({"is_broken": bool}))
    ValidationResult(pool.clips, pool.skipped[pool.skipped.is_broken]).log_skipped()
    if no_speech_count := (pool.skipped.reason == NO_SPEECH_REASON).sum():
        logger.warning(f"Skipped {no_speech_count:,} unlabelled file(s) without speech.")
    return pool


def append_pool(
    clips: pd.DataFrame, pool: pd.DataFrame, *, corpus_clips: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return `clips` followed by the rows of `pool`, which every fold trains on and none tests.

    Call it after `subsample_clips` and `assign_random_groups`. A pool clip is excluded if it
    duplicates another, or is a copy or a part of one of `corpus_clips`, in any encoding.

    Parameters
    ----------
    pool
        The clips of `read_pool`.
    corpus_clips
        The table that `clips` was selected from, whose other rows may be of test speakers. None
        is `clips`.
    """
    is_copy = _mark_copies(clips if corpus_clips is None else corpus_clips, pool)
    if is_copy.any():
        logger.warning(
            f"Excluded {is_copy.sum():,} unlabelled clip(s) that duplicate a clip of the corpus "
            f"or of the pool, such as {pool['clip'][is_copy].iloc[0]}."
        )
    if is_copy.all():
        raise SercoreError("Every unlabelled clip is a copy of a clip of the corpus.")
    values: dict[str, Any] = {"split": "train", "random_group": POOL_SPEAKER}
    values |= dict.fromkeys(clips.filter(regex="^votes_"), 0)
    if "fold" in clips and clips.fold.nunique() >= 3:  # `assign_folds` ignores fewer.
        values["fold"] = _POOL_FOLD
    pool = pool[~is_copy].drop(columns="recording_id", errors="ignore")
    pool = pool.assign(**{name: value for name, value in values.items() if name in clips})
    return pd.concat([clips, pool], ignore_index=True)


def mark_pool_rows(clips: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows that `append_pool` added."""
    return (clips.speaker == POOL_SPEAKER) & clips.emotion.isna()


def drop_pool_rows(clips: pd.DataFrame) -> pd.DataFrame:
    """Return the corpus's rows, which are the ones that count as its clips and speakers."""
    return clips[~mark_pool_rows(clips)]


def _list_pool_files(sources: Paths) -> list[Path]:
    paths = []
    for name in to_path_list(sources):
        source = Path(os.path.normpath(Path(name).expanduser().absolute()))
        files = [source] if source.is_file() else list_audio_files(source) if name else []
        if not files:
            raise SercoreError(f"unlabelled {name!r} is not a file or a directory of audio files.")
        paths += files
    if not paths:
        raise SercoreError("unlabelled must name at least one audio file or directory.")
    return list(dict.fromkeys(paths))


def _segment_files(paths: list[Path]) -> list[dict[str, Any]]:
    """Return `_segment_file` of each path. The results are cached in chunks."""

    def write_chunk(chunk: tuple[Path, ...], target: Path) -> None:
        batches = audio.map_batches(lambda batch: [*map(_segment_file, batch)], chunk, size=8)
        target.write_text(json.dumps([*chain.from_iterable(batches)]))

    results, vad_version = [], version(silero.DISTRIBUTION)
    for chunk in track_progress(list(batched(paths, _CHUNK_SIZE)), "unlabelled audio"):
        hashes = [*map(hash_content, map(str, chunk))]
        key = make_cache_key("validation", _segment_file, hashes, vad_version)
        entry = get_or_create_entry(f"{key}.json", partial(write_chunk, chunk))
        results += json.loads(entry.read_text())
    return results


def _segment_file(path: Path) -> dict[str, Any]:
    """Return an `error`, or `spans` of speech in seconds. `(None, None)` is the entire file."""
    try:
        waveform = read_recording(str(path))
    except AudioError as error:
        return {"error": error.reason}
    if audio.describe_defect(waveform, sample_rate=SAMPLE_RATE):
        return {"spans": []}
    utterances = vad.find_utterances(waveform)
    if utterances and len(waveform) <= MAX_UNSEGMENTED_SECONDS * SAMPLE_RATE:
        return {"spans": [(None, None)]}
    return {"spans": [(start / SAMPLE_RATE, stop / SAMPLE_RATE) for start, stop in utterances]}


def _mark_copies(clips: pd.DataFrame, pool: pd.DataFrame) -> pd.Series:
    """Mark the rows of `pool` that repeat an earlier clip, or overlap one of `clips` in time."""
    columns = ["path", "audio", "cut_from", "start", "end"]
    rows = pd.concat([clips.filter(columns), pool.filter(columns)], ignore_index=True)
    rows = rows.reindex(columns=columns).fillna({"start": 0, "end": np.inf})
    sources = pd.Series(rows.cut_from.dropna().unique(), dtype=str)
    files = rows[["path", "audio"]]
    if len(sources):
        source_rows = pd.DataFrame({"clip": sources, "path": sources})
        measured = validate_clips(source_rows.assign(speaker=np.nan, emotion=np.nan)).clips
        files = pd.concat([files, measured[["path", "audio"]]], ignore_index=True)
    ids = dict(zip(files.path, get_recording_ids(assign_recording_ids(files)), strict=True))
    # A recording that is too long for a fingerprint is identified by its bytes.
    ids |= {path: hash_content(path) for path in sources if path not in ids}
    rows["source"] = rows.cut_from.where(rows.cut_from.notna(), rows.path).map(ids)
    pairs = rows[len(clips) :].reset_index().merge(rows[: len(clips)], on="source")
    overlapping = pairs["index"][(pairs.start_x < pairs.end_y) & (pairs.start_y < pairs.end_x)]
    is_copy = rows.path.map(ids).duplicated() | rows.index.isin(overlapping)
    return is_copy[len(clips) :].set_axis(pool.index)
