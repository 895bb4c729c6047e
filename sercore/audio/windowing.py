"""Splitting of variable-length clips into fixed-length windows, for batching.

A clip shorter than the window is padded. A longer one is covered by evenly spaced windows, the
last of which ends with the clip. A network's embedding of a clip is the mean over its windows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

type ClipWindows = Sequence[NDArray[Any]] | NDArray[Any]
"""For each clip, an array whose first axis is its windows. The window counts may differ."""

MAX_WINDOW_SECONDS = 8.0
_DURATION_QUANTILE = 0.75
_FRAME_MULTIPLE = 16


def choose_window_frames(
    durations: NDArray[np.float64], *, frame_rate: float, min_frames: int
) -> int:
    """Return the upper quartile of `durations` (seconds) in frames, rounded to a multiple of 16.

    A few very long clips cannot raise it, and it is limited to `MAX_WINDOW_SECONDS`.

    Examples
    --------
    >>> choose_window_frames(np.array([1, 2, 2, 2, 600]), frame_rate=64, min_frames=25)
    128
    """
    seconds = min(float(np.quantile(durations, _DURATION_QUANTILE)), MAX_WINDOW_SECONDS)
    return max(min_frames, _FRAME_MULTIPLE * round(seconds * frame_rate / _FRAME_MULTIPLE))


def find_window_starts(frame_count: int, window_frames: int) -> NDArray[np.int64]:
    """Return the first frame of each of the fewest windows that cover `frame_count` frames.

    Examples
    --------
    >>> find_window_starts(10, 4).tolist()
    [0, 3, 6]
    """
    window_count = math.ceil(frame_count / window_frames)
    return np.linspace(0, frame_count - window_frames, window_count).round().astype(np.int64)


def split_windows(features: NDArray[Any], window_frames: int) -> NDArray[Any]:
    """Split `(n_bands, n_frames)` features into `(n_windows, n_bands, window_frames)`.

    `n_frames` must be at least `window_frames`.
    """
    starts = find_window_starts(features.shape[1], window_frames)
    return np.stack([features[:, start : start + window_frames] for start in starts])


def merge_windows(windows: NDArray[Any], frame_count: int) -> NDArray[np.float32]:
    """Invert `split_windows`, averaging where windows overlap."""
    _, band_count, window_frames = windows.shape
    total, coverage = np.zeros((2, band_count, frame_count), np.float32)
    for start, window in zip(find_window_starts(frame_count, window_frames), windows, strict=True):
        total[:, start : start + window_frames] += window
        coverage[:, start : start + window_frames] += 1
    return total / coverage


def flip_window(spectrogram: NDArray[Any]) -> NDArray[Any]:
    """Reverse `(n_bands, n_frames)` in time. Trailing padding, at the minimum value, stays last.

    Examples
    --------
    >>> flip_window(np.array([[-1, -2, -3, -80, -80]])).tolist()
    [[-3, -2, -1, -80, -80]]
    """
    frame_count = len(np.trim_zeros((spectrogram > spectrogram.min()).any(axis=0), "b"))
    return np.hstack([spectrogram[:, :frame_count][:, ::-1], spectrogram[:, frame_count:]])


def ensure_window_axis(features: ClipWindows) -> list[NDArray[Any]]:
    """Return `(n_windows, n_bands, n_frames)` per clip. A 2-D clip becomes one window."""
    return [clip.reshape(-1, *clip.shape[-2:]) for clip in features]


def batch_windows(clips: Iterable[NDArray[Any]], batch_size: int) -> Iterator[NDArray[Any]]:
    """Yield the windows of all `clips` in order. A long clip spans several batches."""
    return map(np.stack, batched(chain.from_iterable(clips), batch_size))


def group_by_clip(windows: NDArray[Any], window_counts: Sequence[int]) -> list[NDArray[Any]]:
    """Return a view of consecutive `windows` for each of `window_counts`."""
    return np.split(windows, np.cumsum(window_counts)[:-1])
