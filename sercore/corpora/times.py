"""Parsing of a manifest's segment times, with the unit inferred from the column heading."""

import re

import pandas as pd

from sercore.corpora.columns import DECIMAL, parse_numbers
from sercore.errors import SercoreError

_BOUNDARIES = {"start": "start|begin|onset|[tx]min", "end": "end|stop|offset|[tx]max"}
_HEADING = r"(?:(?:t|time|seg|segment|utt|utterance|turn)_?)?(?:{})(?:_?time(?:stamp)?)?_?(?:in_)?"
_SECONDS_PER_UNIT = {
    r"|s|secs?|seconds?|(?:(?:hh?_)?mm?_)?ss?(?:_(?:ms|msec|mmm|s+|f+))?": 1.0,
    "ms|msecs?|millis|millisec(?:ond)?s?": 0.001,
    "mins?|minutes?": 60.0,
}
_TIME = rf"(?:\d+:){{0,2}}{DECIMAL}"


def parse_times(cells: pd.DataFrame, origin: object) -> pd.DataFrame:
    """Return `start` and `end` in seconds, or no columns for a table without times.

    Examples
    --------
    >>> parse_times(pd.DataFrame({"onset_ms": ["500"], "end": ["1:02,5"]}), "mine.csv")
       start   end
    0    0.5  62.5
    """
    units = {boundary: _find_headings(cells, boundary) for boundary in _BOUNDARIES}
    headings = find_time_headings(cells)
    if not any(name and (cells[name] != "").any() for name in headings.values()):
        _reject_unknown_units(cells, [[*candidates] for candidates in units.values()], origin)
        return cells[[]]
    times = cells[[]].copy()
    for boundary, name in headings.items():
        if name is None:
            raise SercoreError(f"{origin} has times, but no column named {boundary}.")
        times[boundary] = _parse_seconds(cells[name], units[boundary][name], origin)
    if (is_reversed := times.end <= times.start.fillna(0)).any():
        raise SercoreError(f"Row {is_reversed.idxmax()} of {origin} ends before it starts.")
    return times


def find_time_headings(cells: pd.DataFrame) -> dict[str, str | None]:
    """Return the heading that `parse_times` reads for `start` and for `end`, if there is one."""
    return {
        boundary: next(
            (name for name, unit in _find_headings(cells, boundary).items() if unit), None
        )
        for boundary in _BOUNDARIES
    }


def find_boundary(heading: str) -> str | None:
    """Return "start" or "end" if `heading` names that boundary of a segment, in any unit."""
    return next((name for name in _BOUNDARIES if _parse_unit(heading, name) is not None), None)


def get_unit_suffix(heading: str) -> str:
    """Return the last word of `heading`, such as "_ms", if it is a unit other than seconds."""
    word = re.split(r"[\W_]+", heading.rstrip("]"))[-1]
    unit = _parse_unit(heading, find_boundary(heading) or "start") or _get_seconds_per_unit(word)
    is_sample_index = re.fullmatch("(?:frame|sample)s?", word)
    return f"_{word}" if unit not in (0, 1) or is_sample_index else ""


def _find_headings(cells: pd.DataFrame, boundary: str) -> dict[str, float]:
    """Return the seconds per unit (0 if unknown) of each heading for `boundary`, the best first."""
    names = sorted(cells, key=lambda name: (name != boundary, (cells[name] == "").all()))
    return {name: unit for name in names if (unit := _parse_unit(name, boundary)) is not None}


def _parse_unit(heading: str, boundary: str) -> float | None:
    """Return the seconds per unit (0 if unknown), or None unless `heading` names `boundary`."""
    text = re.sub(r"[\W_]+", "_", heading).strip("_")
    match = re.match(_HEADING.format(_BOUNDARIES[boundary]), text)
    return _get_seconds_per_unit(text[match.end() :]) if match else None


def _get_seconds_per_unit(name: str) -> float:
    return next((unit for key, unit in _SECONDS_PER_UNIT.items() if re.fullmatch(key, name)), 0.0)


def _parse_seconds(cells: pd.Series, seconds_per_unit: float, origin: object) -> pd.Series:
    if seconds_per_unit == 1:
        return parse_numbers(cells, origin, pattern=_TIME, description="seconds or h:m:s")
    # In milliseconds, 1,500 and 1.500 may have a thousands separator.
    pattern = r"(?![1-9]\d{0,2}[.,]\d{3}$)" * (seconds_per_unit < 1) + DECIMAL
    description = "a plain number without a thousands separator"
    return parse_numbers(cells, origin, pattern=pattern, description=description) * seconds_per_unit


def _reject_unknown_units(cells: pd.DataFrame, candidates: list[list[str]], origin: object) -> None:
    """Raise if there are numeric columns for both boundaries, such as start_frame and end_frame."""
    starts, ends = (
        [name for name in names if cells[name].str.fullmatch(_TIME).any()] for names in candidates
    )
    if starts and ends:
        raise SercoreError(
            f"{origin} has the columns {starts[0]} and {ends[0]}, whose unit is not seconds, ms or "
            "minutes. Provide them in seconds as start and end, or remove them to use whole files."
        )
