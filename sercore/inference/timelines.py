"""Timelines as text: Praat TextGrids, read and written with praatio, and SubRip subtitles."""

import codecs
import re
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from sercore.errors import SercoreError, UnavailableError, require_choice
from sercore.tables import select_emotion_columns

OVERLAP_TOLERANCE_SECONDS = 0.011
"""Diarisers round starts and durations separately, so adjacent turns may overlap by this much."""

_DEFAULT_TIER = "emotion"
_CHANNEL_TIER = re.compile(r"channel (\d+)")
_SPEAKER_TIER = re.compile(r"(?i)speakers?|diari[sz]ation")
_PRAAT_STRING = re.compile(r'"((?:[^"]|"")*)"')
_PRAAT_KEYWORDS = {"", "ooTextFile", "ooTextFile short", "TextGrid", "IntervalTier", "TextTier"}
# SubRip has no escapes, and players read these as markup, so their full-width forms replace them.
_SUBTITLE_REPLACEMENTS = {ord(character): ord(character) + 0xFEE0 for character in "<>{}\\"}


def format_timeline(labels: pd.DataFrame, format: str, *, duration: float | None = None) -> str:
    """Return one recording's predictions as a Praat TextGrid or as SubRip subtitles.

    Parameters
    ----------
    labels
        A table from `Recogniser.label`.
    format
        ``"textgrid"``, with a tier per speaker or channel, or ``"srt"``.
    duration
        The TextGrid's length in seconds. By default it ends with the last row.

    Examples
    --------
    >>> row = {"predicted": "sad", "p_sad": 0.9, "ambiguous": False, "start": 1, "end": 2.5}
    >>> format_timeline(pd.DataFrame([row | {"speaker": "Ann"}]), "srt").splitlines()
    ['1', '00:00:01,000 --> 00:00:02,500', 'Ann: sad', '']
    """
    require_choice("format", format, ["textgrid", "srt"])
    if (path_count := labels.get("path", pd.Series()).nunique()) > 1:
        raise SercoreError(f"A timeline describes one recording, but labels has {path_count}.")
    labels = labels.reset_index(drop=True)
    suffixes = labels.ambiguous.map({True: " (ambiguous)", False: ""}).astype(str)
    rows = labels[["start", "end"]].astype(float).round(4 if format == "textgrid" else 3)
    rows = rows.assign(tier=get_tier_names(labels), label=labels.predicted.astype(str) + suffixes)
    # Pauses are left blank, but a given turn without speech is kept.
    is_kept = select_emotion_columns(labels, "p").notna().any(axis=1) | ("speaker" in labels)
    intervals = rows[is_kept].sort_values("start", kind="stable")
    if format == "srt":
        return _format_subtitles(intervals)
    end = max(round(duration or 0, 4), *rows.end, 0.0001)
    return _format_textgrid(intervals, [*rows.tier.unique()] or [_DEFAULT_TIER], end)


def get_tier_names(rows: pd.DataFrame) -> pd.Series:
    """Return the speaker of each row on one line, or else its channel, or else "emotion"."""
    return pd.Series(
        [
            ("" if pd.isna(speaker) else " ".join(str(speaker).split()))
            or (_DEFAULT_TIER if pd.isna(channel) else f"channel {int(channel)}")
            for speaker, channel in rows.reindex(columns=["speaker", "channel"]).to_numpy(object)
        ],
        index=rows.index,
        dtype=str,
    )


def read_text(path: Path) -> str:
    """Read a file in the encodings that Praat writes: UTF-16 with a BOM, UTF-8 or Latin-1."""
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError:
        text = data.decode("latin-1")
    return re.sub("\r\n?", "\n", text)


def read_textgrid(path: Path) -> pd.DataFrame:
    """Return the text cells `start`, `end`, `speaker`, `channel` and `text` of labelled intervals.

    A tier's name is its speaker, unless there is a tier named "speaker", whose labels are.
    """
    numbered = enumerate(_parse_textgrid(path), start=1)
    tiers = [(number, tier) for number, tier in numbered if tier["class"] == "IntervalTier"]
    speaker_tiers = [item for item in tiers if _SPEAKER_TIER.fullmatch(item[1]["name"])]
    rows = {}
    for tier_number, tier in speaker_tiers or tiers:
        match = _CHANNEL_TIER.fullmatch(name := tier["name"])
        speaker, channel = "" if match or name == _DEFAULT_TIER else name, match[1] if match else ""
        for number, (start, end, label) in enumerate(tier["entries"], start=1):
            if label:
                cells = (label, "", "") if speaker_tiers else (speaker, channel, label)
                rows[f"{number} of tier {tier_number}"] = (start, end, *cells)
    columns = ["start", "end", "speaker", "channel", "text"]
    table = pd.DataFrame([*rows.values()], [*rows], columns, dtype=str)
    return table.sort_values("start", key=lambda cells: cells.astype(float), kind="stable")


def import_praatio() -> ModuleType:
    """Return praatio's TextGrid parser and writer, which nothing else in the package requires."""
    try:
        from praatio.utilities import textgrid_io
    except ImportError as error:
        raise UnavailableError("TextGrids require praatio. Run `pip install praatio`.") from error
    return textgrid_io


def _parse_textgrid(path: Path) -> list[dict[str, Any]]:
    """Return the tiers, with times as text.

    praatio searches for keywords inside strings too, so it is given their indices instead. It also
    fails on exponents, drops minus signs and accepts a truncated file.
    """

    def replace_string(match: re.Match[str]) -> str:
        if match[1] in _PRAAT_KEYWORDS:
            return match[0]
        strings[key := f"#{len(strings)}"] = match[1].replace('""', '"').strip()
        return f'"{key}"'

    parser, strings = import_praatio(), dict[str, str]()
    from praatio.utilities.errors import PraatioException

    text = _PRAAT_STRING.sub(replace_string, read_text(path))
    text = re.sub(r"(?<=\s)[\d.]+[eE][+-]?\d+", lambda match: f"{float(match[0]):.9f}", text)
    if re.search(r"(?<=\s)-[0.]*[1-9]", text):
        raise SercoreError(f"{path} has a negative time.")
    try:
        tiers = parser.parseTextgridStr(f"{text.strip()}\n", includeEmptyIntervals=True)["tiers"]
        for tier in tiers:
            tier["name"] = strings.get(tier["name"], tier["name"])
            tier["entries"] = [
                (*(repr(float(time)) for time in times), strings.get(label, label))
                for *times, label in tier["entries"]
            ]
    except (PraatioException, ValueError, LookupError, AttributeError) as error:
        raise SercoreError(f"{path} is not a complete TextGrid in Praat's text format.") from error
    sizes = re.findall(
        r'(?:intervals|points): size ?= ?(\d+)|Tier"\s+"#?\d*"\s+\S+\s+\S+\s+(\d+)', text
    )
    declared_count = sum(int(size) for size in chain.from_iterable(sizes) if size)
    if (count := sum(len(tier["entries"]) for tier in tiers)) < declared_count:
        raise SercoreError(f"{path} is truncated, at {count} of {declared_count} intervals.")
    return tiers


def _format_textgrid(intervals: pd.DataFrame, names: list[str], end: float) -> str:
    tiers = []
    for name in names:
        entries, previous_end = [], 0.0
        for row in intervals[intervals.tier == name].itertuples():
            if row.start < previous_end - OVERLAP_TOLERANCE_SECONDS - 0.0001:
                raise SercoreError(f"Two rows of the tier {name!r} overlap at {row.start} s.")
            if row.end > (start := max(row.start, previous_end)):
                entries.append((start, previous_end := row.end, row.label))
        tiers.append(
            {"class": "IntervalTier", "name": name, "xmin": 0, "xmax": end, "entries": entries}
        )
    textgrid = {"xmin": 0, "xmax": end, "tiers": tiers}
    return import_praatio().getTextgridAsStr(textgrid, "long_textgrid", includeBlankSpaces=True)


def _format_subtitles(intervals: pd.DataFrame) -> str:
    cues = []
    for number, row in enumerate(intervals.itertuples(), start=1):
        text = row.label if row.tier == _DEFAULT_TIER else f"{row.tier}: {row.label}"
        text = " ".join(text.split()).translate(_SUBTITLE_REPLACEMENTS)
        cues.append(f"{number}\n{_format_time(row.start)} --> {_format_time(row.end)}\n{text}\n\n")
    return "".join(cues)


def _format_time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return "{:02}:{:02}:{:02},{:03}".format(*divmod(minutes, 60), *divmod(milliseconds, 1000))
