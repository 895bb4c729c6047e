"""A user's own turns, from a table, a TextGrid or an RTTM file, checked against the recordings."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pandas as pd

from sercore.audio.tracks import DURATION_TOLERANCE_SECONDS
from sercore.corpora.columns import DECIMAL, fold_case, parse_numbers
from sercore.corpora.spreadsheets import (
    MAX_BYTES,
    MissingColumnError,
    normalise_heading,
    read_spreadsheet,
    rename_aliases,
)
from sercore.corpora.times import find_boundary, parse_times
from sercore.errors import AudioError, SercoreError
from sercore.inference.channels import count_channels
from sercore.inference.inputs import Recording, Turn
from sercore.inference.timelines import (
    OVERLAP_TOLERANCE_SECONDS,
    get_tier_names,
    read_text,
    read_textgrid,
)

logger = logging.getLogger(__name__)

_TEXT_COLUMNS = ["path", "speaker", "text"]


def assign_turns(
    recordings: Sequence[Recording], segments: str | Path | pd.DataFrame
) -> list[Recording]:
    """Return `recordings` with their `turns` from `segments`. Raise for any invalid turn."""
    is_table = isinstance(segments, pd.DataFrame)
    origin = "segments" if is_table else str(segments)
    turns = read_turns(segments)
    turns_by_path = dict(iter(turns.groupby("path", sort=False)))
    paths = _match_paths(recordings, [*turns_by_path], origin, Path(origin).expanduser().parent)
    return [
        replace(
            recording,
            turns=() if path is None else _validate_turns(turns_by_path[path], recording, origin),
        )
        for recording, path in zip(recordings, paths, strict=True)
    ]


def read_turns(segments: str | Path | pd.DataFrame) -> pd.DataFrame:
    """Return the `path`, `speaker`, `text`, `start`, `end` and `channel` of each turn."""
    if isinstance(segments, pd.DataFrame):
        origin: object = "segments"
        headings = rename_aliases([normalise_heading(str(name)) for name in segments])
        cells = segments.astype(object).astype(str).fillna("").set_axis(headings, axis=1)
        cells = cells.loc[:, ~cells.columns.duplicated()].reset_index(drop=True)
    elif isinstance(segments, str | os.PathLike):
        cells = _read_cells(origin := Path(segments).expanduser())
    else:
        raise SercoreError(
            f"segments must be a path or a DataFrame, not {type(segments).__name__}."
        )
    if cells.empty:
        raise SercoreError(f"{origin} has no turns.")
    times = parse_times(cells, origin)
    if "start" not in times:
        raise SercoreError(f"{origin} has no times in columns named start and end.")
    cells = cells.reindex(columns=[*_TEXT_COLUMNS, "channel"], fill_value="")
    channels = parse_numbers(
        cells.channel, origin, pattern=r"[1-9]\d{0,3}(?:\.0)?", description="an integer from 1"
    )
    return cells.assign(start=times.start.fillna(0), end=times.end, channel=channels)


def _read_cells(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise SercoreError(f"The segments file {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise SercoreError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    text, suffix = read_text(path).lstrip(), path.suffix.lower()
    if suffix == ".textgrid" or text.startswith('File type = "ooTextFile'):
        return read_textgrid(path)
    if suffix == ".rttm" or (text.startswith(("SPEAKER ", "SPKR-INFO ")) and "<NA>" in text):
        return _read_rttm(path)
    try:
        return read_spreadsheet(path, "start")
    except MissingColumnError as error:
        for heading in error.headings:
            if find_boundary(heading) == "start":
                return read_spreadsheet(path, heading)
        raise


def _read_rttm(path: Path) -> pd.DataFrame:
    """Return the cells of the SPEAKER lines, indexed by line number."""
    rows = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if (fields := line.split())[:1] == ["SPEAKER"]:
            if len(fields) not in (8, 9, 10):
                raise SercoreError(f"Row {number} of {path} has {len(fields)} fields, not 8 to 10.")
            rows[number] = [*fields[1:5], fields[7].replace("<NA>", "")]
    columns = ["path", "channel", "start", "duration", "speaker"]
    cells = pd.DataFrame([*rows.values()], [*rows], columns, dtype=str)
    starts, durations = (
        parse_numbers(cells[name], path, pattern=DECIMAL, description="seconds")
        for name in ("start", "duration")
    )
    # Diarisers write one constant channel for a downmix, and some count channels from 0.
    channels = pd.to_numeric(cells.channel, errors="coerce")
    by_file = channels.groupby(cells.path)
    channels = (channels + (by_file.transform("min") == 0)).where(by_file.transform("nunique") > 1)
    return cells.assign(
        end=(starts + durations).round(9).astype(str), channel=channels.astype(str).fillna("")
    )


def _match_paths(
    recordings: Sequence[Recording], paths: list[str], origin: str, directory: Path
) -> list[str | None]:
    """Return the one of `paths` that names each recording: by location, or else by file name."""
    if len(recordings) == len(paths) == 1:
        name, (path,) = recordings[0].name, paths
        if path and recordings[0].samples is None and _get_stem(name) not in _list_stems(path):
            logger.warning("Applied the turns of %s in %s to %s.", path, origin, name)
        return [path]
    if "" in paths:
        raise SercoreError(
            f"{origin} has turns without a path, so it must describe one recording and be given "
            "with that one only. For several, use an RTTM file or a table with a path in each row."
        )
    locations = {
        (base / path.replace("\\", "/")).resolve(): path
        for base in (Path(), directory)
        for path in paths
    }
    matches = [locations.get(Path(recording.name).resolve()) for recording in recordings]
    paths_by_stem, located = defaultdict(list), set(matches)
    for path in paths:
        for stem in () if path in located else _list_stems(path):
            paths_by_stem[stem].append(path)
    stems = {i: _get_stem(item.name) for i, item in enumerate(recordings) if matches[i] is None}
    stem_counts = Counter(stems.values())
    for index, stem in stems.items():
        if (candidates := paths_by_stem[stem]) and len(candidates) + stem_counts[stem] > 2:
            raise SercoreError(
                f"The name {stem!r} is ambiguous between {origin} and the audio files. "
                f"Give each file's path relative to {origin}."
            )
        matches[index] = next(iter(candidates), None)
    if not any(matches):
        raise SercoreError(f"{origin} names none of the recordings. Its first is {paths[0]!r}.")
    return matches


def _get_stem(path: str) -> str:
    return fold_case(PurePosixPath(path.replace("\\", "/")).stem)


def _list_stems(path: str) -> set[str]:
    """Return the file name with and without its suffix, since an RTTM's id may contain a dot."""
    return {_get_stem(path), _get_stem(f"{path}.wav")}


def _validate_turns(turns: pd.DataFrame, recording: Recording, origin: str) -> tuple[Turn, ...]:
    def reject_turns(is_invalid: pd.Series, cause: str) -> None:
        for turn in turns[is_invalid].itertuples():
            raise SercoreError(
                f"Row {turn.Index} of {origin}, from {turn.start:g} to {turn.end:g} s, {cause}."
            )

    with suppress(AudioError):  # Labelling reports and skips an unreadable file.
        with recording.open_tracks() as tracks:
            duration = max(track.seconds for track in tracks)
        if not (turns.end <= duration).all():  # The header's duration may be missing or inexact.
            duration = recording.measure_duration()
        turns = turns.fillna({"end": duration})
        reject_turns(
            (turns.start >= duration) | (turns.end > duration + DURATION_TOLERANCE_SECONDS),
            f"is past the end of {recording.name} at {duration:.2f} s",
        )
        if turns.channel.notna().any():
            count = count_channels(recording)
            reject_turns(turns.channel > count, f"names a channel, but the recording has {count}")
    for name, tier in turns.groupby(get_tier_names(turns)):
        tier = tier.sort_values("start", kind="stable")
        is_overlap = tier.start < tier.end.cummax().shift() - OVERLAP_TOLERANCE_SECONDS
        owner = f"of the speaker {name!r}" if tier.speaker.iloc[0] else "and has no speaker"
        reject_turns(is_overlap.reindex(turns.index, fill_value=False), f"overlaps another {owner}")
    return tuple(
        Turn(start, end, None if math.isnan(channel) else int(channel) - 1, speaker, text)
        for start, end, channel, speaker, text in turns[[*Turn._fields]].itertuples(index=False)
    )
