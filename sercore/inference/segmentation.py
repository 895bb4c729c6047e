"""Segmentation of a 16 kHz waveform into turns: voice activity detection, then short pauses."""

__lazy_modules__ = ["scipy.ndimage"]

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.ndimage
from numpy.typing import NDArray

from sercore.audio import SAMPLE_RATE, Waveform, vad
from sercore.audio.mixing import Frames

FRAMES_PER_SECOND = 100
HOP_LENGTH = SAMPLE_RATE // FRAMES_PER_SECOND
BLOCK_SECONDS = 8

_PEAK_FRAMES, _BELOW_PEAK_DB = 200, 32
_FLOOR_FRAMES, _FLOOR_PERCENTILE, _ABOVE_FLOOR_DB = 600, 5, 4
# These durations are in samples.
_MIN_PAUSE, _MAX_PAUSE = int(0.11 * SAMPLE_RATE), int(0.5 * SAMPLE_RATE)
_TYPICAL_TURN, _MAX_TURN = SAMPLE_RATE, 8 * SAMPLE_RATE
_MARGIN = int(0.064 * SAMPLE_RATE)
_SHORT_TURN_PENALTY, _FORCED_BOUNDARY_SCORE = 4, -1


class _Boundary(NamedTuple):
    """A candidate turn boundary: a pause's range of samples, and the gain from splitting there."""

    start: int
    stop: int
    score: float = 0


def find_turns(waveform: Waveform) -> list[vad.Segment]:
    """Return the ranges of samples of the turns, which are at most about 8 s long.

    A pause of 0.5 s always ends a turn. A shorter one does unless it leaves a fragment of well
    under a second, as most pauses within a sentence would.
    """
    regions: list[list[int]] = []
    for start, stop in vad.find_utterances(waveform):
        if regions and regions[-1][-1] == start:  # The detector split a long region here.
            regions[-1].append(stop)
        else:
            regions.append([start, stop])
    turns = []
    for start, *forced, stop in regions:
        pauses = _find_pauses(waveform, start, stop)
        candidates = pauses + [
            _Boundary(index, index, _FORCED_BOUNDARY_SCORE)
            for index in forced
            if not any(pause.start <= index <= pause.stop for pause in pauses)
        ]
        edges = [_Boundary(start, start), *sorted(candidates), _Boundary(stop, stop)]
        boundaries = map(_subtract_margins, _select_boundaries(edges))
        turns += [(before.stop, after.start) for before, after in pairwise(boundaries)]
    return turns


def compute_frame_power(frames: Frames, sample_rate: int) -> NDArray[np.float32]:
    """Return the variance ``(n_frames, n_channels)`` in each 10 ms of `frames`.

    Examples
    --------
    >>> compute_frame_power(np.float32([[1], [-1], [5], [5], [2]]), 200).ravel().tolist()
    [1.0, 0.0, 0.0]
    """
    starts = np.arange(0, len(frames) * FRAMES_PER_SECOND, sample_rate) // FRAMES_PER_SECOND
    lengths = np.diff(starts, append=len(frames))
    channels = np.ascontiguousarray(frames.T)
    means = np.add.reduceat(channels, starts, axis=1) / lengths.astype(np.float32)
    squares = np.square(channels - means.repeat(lengths, axis=1))
    return (np.add.reduceat(squares, starts, axis=1) / lengths).astype(np.float32).T


def _find_pauses(waveform: Waveform, start: int, stop: int) -> list[_Boundary]:
    """Return the runs of frames far below the nearby peak or near the noise floor."""
    offset = max(0, start - _FLOOR_FRAMES // 2 * HOP_LENGTH)
    context = waveform[offset : stop + _FLOOR_FRAMES // 2 * HOP_LENGTH, np.newaxis]
    blocks = np.split(context, range(0, len(context), BLOCK_SECONDS * SAMPLE_RATE)[1:])
    power = np.concatenate([compute_frame_power(block, SAMPLE_RATE)[:, 0] for block in blocks])
    level = 10 * np.log10(scipy.ndimage.convolve1d(power, [0.25, 0.5, 0.25]) + 1e-30)
    threshold = np.maximum(
        scipy.ndimage.maximum_filter1d(level, _PEAK_FRAMES) - _BELOW_PEAK_DB,
        scipy.ndimage.percentile_filter(level, _FLOOR_PERCENTILE, _FLOOR_FRAMES) + _ABOVE_FLOOR_DB,
    )
    changes = np.flatnonzero(np.diff(level < threshold, prepend=False, append=False))
    return [
        _Boundary(first, last, math.log(min(last - first, _MAX_PAUSE) / _MIN_PAUSE))
        for first, last in (offset + HOP_LENGTH * changes).reshape(-1, 2).tolist()
        if start < first and last < stop and last - first > _MIN_PAUSE
    ]


def _select_boundaries(candidates: list[_Boundary]) -> list[_Boundary]:
    """Return the subsequence, with both ends, that maximises its score minus short-turn penalties.

    It is found by dynamic programming. Consecutive candidates are at most `_MAX_TURN` apart.
    """
    totals, predecessors = [0.0], [0]
    for index, candidate in enumerate(candidates[1:], start=1):
        options: list[tuple[float, int]] = []
        for previous in reversed(range(index)):
            length = candidate.start - candidates[previous].stop
            if length > _MAX_TURN and options:
                break
            penalty = _SHORT_TURN_PENALTY * max(0, math.log(_TYPICAL_TURN / length))
            options.append((totals[previous] + candidate.score - penalty, previous))
        total, predecessor = max(options)
        totals.append(total)
        predecessors.append(predecessor)
    indices = [len(candidates) - 1]
    while indices[-1]:
        indices.append(predecessors[indices[-1]])
    return [candidates[index] for index in reversed(indices)]


def _subtract_margins(pause: _Boundary) -> _Boundary:
    """Give both turns the margin that training clips have, or half of a very short `pause`."""
    if pause.stop - pause.start < 3 * _MARGIN:
        return _Boundary(middle := (pause.start + pause.stop) // 2, middle)
    return _Boundary(pause.start + _MARGIN, pause.stop - _MARGIN)
