"""Corpus validation: every file is decoded and measured, or skipped with a reason."""

__lazy_modules__ = ["scipy.io.wavfile"]

import json
import logging
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io.wavfile

from sercore import audio
from sercore.audio import decoding
from sercore.corpora.duplicates import (
    cluster_fingerprints,
    compute_acoustic_fingerprint,
    get_recording_ids,
)
from sercore.errors import AudioError, SercoreError
from sercore.utils.cache import (
    get_or_compute_array,
    get_or_create_entry,
    hash_file,
    hash_values,
    make_cache_key,
)
from sercore.utils.progress import track_progress

logger = logging.getLogger(__name__)

MAX_EMOTIONS = 64
_MEASUREMENT_COLUMNS = ["duration", "audio", "clipped", "silence", "acoustic_fingerprint"]
_MAX_LOGGED_LINES, _MAX_LOGGED_FILES_PER_CAUSE, _CHUNK_SIZE = 10, 5, 512
# The parts of a reason that differ between files with the same cause.
_REASON_DETAILS = r" \(segment .*|(?<=same clip as ).*|(?<= )\d[\d,.]*"


@dataclass(frozen=True)
class ValidationResult:
    """The clip table, and the files that were excluded from it."""

    clips: pd.DataFrame
    skipped: pd.DataFrame
    """`path`, `reason`, and `is_broken`: true for unusable audio, false for an exclusion."""

    @property
    def duplicates(self) -> list[list[str]]:
        """The ids of each group of clips that are copies of one recording, in any encoding."""
        recording_ids = get_recording_ids(self.clips)
        copies = self.clips["clip"][recording_ids.duplicated(keep=False)]
        return copies.groupby(recording_ids, sort=False).agg(list).tolist()

    def describe_skipped(self, *, max_broken_per_cause: int | None) -> list[str]:
        """Return lines that name the skipped files, with the broken ones first.

        Files that share a cause share a line, unless they are broken and number at most
        `max_broken_per_cause`, where None is no limit.
        """
        ordered = self.skipped.sort_values("is_broken", ascending=False, kind="stable")
        causes = ordered.reason.astype(str).str.replace(_REASON_DETAILS, "", regex=True)
        lines = []
        for _, files in ordered.groupby(causes.to_numpy(), sort=False):
            limit = (max_broken_per_cause or len(files)) if files.is_broken.iloc[0] else 1
            if len(files) <= limit:
                lines += [f"{row.path}: {row.reason}" for row in files.itertuples()]
            else:
                noun, first = "files" if files.path.is_unique else "clips", files.iloc[0]
                lines.append(f"{len(files):,} {noun}, such as {first.path}: {first.reason}")
        return lines

    def log_skipped(self) -> None:
        """Log the first lines of `describe_skipped`."""
        lines = self.describe_skipped(max_broken_per_cause=_MAX_LOGGED_FILES_PER_CAUSE)
        for line in lines[:_MAX_LOGGED_LINES]:
            logger.warning("Skipped %s.", line)
        if len(lines) > _MAX_LOGGED_LINES or self.skipped.is_broken.sum() > len(lines):
            logger.warning(f"Skipped {len(self.skipped):,} in all. `sercore inspect` lists them.")

    def require_clips(self, title: str) -> None:
        """Raise `SercoreError`, with each cause once, if the corpus `title` has no usable clip."""
        if self.clips.empty:
            lines = self.describe_skipped(max_broken_per_cause=1)[:_MAX_LOGGED_LINES]
            causes = "\n".join(f"Skipped {line}." for line in lines)
            raise SercoreError(f"{title} has no usable clip. {causes}")


def validate_clips(rows: pd.DataFrame) -> ValidationResult:
    """Decode and measure the clips that a corpus reader lists.

    Parameters
    ----------
    rows
        Columns `clip`, `path`, `speaker` and `emotion`. Rows with a `skipped` reason are not
        decoded. Segments (`start` and `end`, in seconds) are extracted to files in the cache.

    Returns
    -------
    ValidationResult
        The usable clips, with `duration`, `audio`, `clipped` and `silence`, and the skipped files.
    """
    reasons = rows.get("skipped", pd.Series(index=rows.index, dtype=str))
    excluded = pd.DataFrame({"path": rows.path, "reason": reasons, "is_broken": False}).dropna()
    candidates = rows[reasons.isna()].drop(columns="skipped", errors="ignore")
    if (emotion_count := candidates.emotion.nunique()) > MAX_EMOTIONS:
        raise SercoreError(
            f"The corpus has {emotion_count} emotions, and the limit is {MAX_EMOTIONS}."
        )
    source_paths, errors = candidates.path, pd.Series(index=candidates.index, dtype=object)
    if "start" in candidates:
        candidates, errors = _extract_segments(candidates)
    measurements = _measure_files(candidates.path[errors.isna()]).reindex(candidates.index)
    errors = errors.fillna(measurements.pop("error"))
    if "start" in candidates:
        segments = (
            candidates["clip"]
            .str.extract("@([^@]*)$", expand=False)
            .where(candidates.cut_from.notna())
        )
        errors = errors.astype(str) + (" (segment " + segments + ")").fillna("")
    broken = pd.DataFrame({"path": source_paths, "reason": errors, "is_broken": True}).dropna()
    clips = candidates.join(measurements)[errors.isna()].reset_index(drop=True)
    numpy_dtypes = {"Int64": np.int64, "boolean": bool}
    dtypes = {
        name: numpy_dtypes[str(column.dtype)]
        for name, column in clips.items()
        if str(column.dtype) in numpy_dtypes and column.notna().all()
    }
    clips = clips.astype(dtypes | {"speaker": str, "emotion": str})
    fingerprints = clips.pop("acoustic_fingerprint")
    return ValidationResult(
        assign_recording_ids(clips, fingerprints),
        pd.concat([broken, excluded], ignore_index=True),
    )


def assign_recording_ids(
    clips: pd.DataFrame, fingerprints: pd.Series | None = None
) -> pd.DataFrame:
    """Return `clips` with a `recording_id` column if some are re-encoded copies.

    The id is the smallest `audio` hash among a recording's copies. Without `fingerprints`, as for
    a concatenation of clip tables, they are computed from `path`.
    """
    clips = clips.drop(columns="recording_id", errors="ignore")
    if fingerprints is None:
        fingerprints = _measure_files(clips.path).acoustic_fingerprint
    by_hash = fingerprints.groupby(clips.audio).first().dropna()
    if len(by_hash) < 2:
        return clips
    key = make_cache_key("validation", cluster_fingerprints, by_hash.tolist())
    clusters = get_or_compute_array(
        key, len(by_hash), lambda: [cluster_fingerprints(by_hash.tolist())]
    )
    if len(set(clusters)) == len(clusters):
        return clips
    recording_ids = by_hash.index.to_series().groupby(clusters).transform("first")
    return clips.assign(recording_id=clips.audio.map(recording_ids).fillna(clips.audio))


def _measure_files(paths: pd.Series) -> pd.DataFrame:
    """Return the measurements, or an `error`, per file. They are cached in chunks."""

    def write_chunk(chunk: tuple[str, ...], target: Path) -> None:
        batches = audio.map_batches(lambda batch: [*map(_measure_file, batch)], chunk)
        target.write_text(json.dumps([row for batch in batches for row in batch]))

    rows = []
    for chunk in track_progress(list(batched(paths, _CHUNK_SIZE)), "reading audio"):
        hashes = audio.map_batches(lambda batch: [*map(hash_content, batch)], chunk, size=64)
        key = make_cache_key("validation", _measure_file, list(hashes))
        entry = get_or_create_entry(f"{key}.json", partial(write_chunk, chunk))
        rows += json.loads(entry.read_text())
    table = pd.DataFrame(rows, index=paths.index, columns=[*_MEASUREMENT_COLUMNS, "error"])
    return table.astype({"error": object})


def _measure_file(path: str) -> dict[str, Any]:
    try:
        samples, sample_rate = audio.read_audio(path)
    except AudioError as error:
        return {"error": error.reason}
    if defect := audio.describe_defect(samples, sample_rate=sample_rate):
        return {"error": defect}
    levels, is_loud = np.abs(samples), audio.find_loud_frames(samples, sample_rate=sample_rate)
    return {
        "duration": len(samples) / sample_rate,
        "audio": hash_values(samples),
        "clipped": round(np.mean(levels >= 0.999 * max(1, levels.max())), 4),
        "silence": round(1 - is_loud.mean(), 4),
        "acoustic_fingerprint": compute_acoustic_fingerprint(samples, sample_rate=sample_rate),
    }


def hash_content(path: str) -> str | None:
    """Return the hash of a file, the reason if it is unreadable, or None if it is missing."""
    try:
        return hash_file(path) if Path(path).is_file() else None
    except OSError as error:
        return error.strerror


def _extract_segments(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Return `rows` with each segment's `path` in the cache, and the error per failed segment."""
    rows = rows.assign(cut_from=rows.path.where(rows.start.notna() | rows.end.notna()))
    errors, paths = pd.Series(index=rows.index, dtype=object), rows.path.to_dict()
    for recording, segments in rows.groupby("cut_from"):
        spans = segments[["start", "end"]].fillna({"start": 0, "end": np.inf}).to_numpy(float)
        key = make_cache_key("segments", _write_segments, hash_content(recording), spans)
        try:
            directory = get_or_create_entry(key, partial(_write_segments, recording, spans))
        except AudioError as error:
            errors[segments.index] = error.reason
            continue
        for index, row in enumerate(segments.index):
            paths[row] = str(directory / f"{index}.wav")
            if not Path(paths[row]).exists():
                errors[row] = (
                    "it ends after the recording, "
                    f"or is longer than {audio.MAX_CLIP_SECONDS // 60} minutes"
                )
    return rows.assign(path=pd.Series(paths, dtype=str)), errors


def _write_segments(recording: str, spans: np.ndarray, directory: Path) -> None:
    """Write each span (seconds) as `<index>.wav` in one pass, buffering only the open segments."""
    directory.mkdir()
    buffers: dict[int, list[decoding.Waveform]] = {}
    stream = decoding.open_audio(recording, max_seconds=audio.MAX_RECORDING_SECONDS)
    with stream as (sample_rate, blocks):
        (starts, ends), position = np.round(spans.T * sample_rate), 0
        for block in blocks:
            block_end = position + len(block)
            for index in np.flatnonzero((starts < block_end) & (ends > position)).tolist():
                first, last = max(starts[index], position), min(ends[index], block_end)
                buffers.setdefault(index, []).append(
                    block[int(first) - position : int(last) - position]
                )
                if last - starts[index] > audio.MAX_CLIP_SECONDS * sample_rate:
                    del buffers[index]
                elif last == ends[index]:
                    scipy.io.wavfile.write(
                        directory / f"{index}.wav", sample_rate, np.concatenate(buffers.pop(index))
                    )
            position = block_end
    for index, remainder in buffers.items():
        # End times are often rounded up, so allow 0.5 s past the end of the recording.
        if not position + sample_rate / 2 < ends[index] < np.inf:
            scipy.io.wavfile.write(
                directory / f"{index}.wav", sample_rate, np.concatenate(remainder)
            )
