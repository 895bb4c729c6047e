"""The channels of a recording: which hold different speakers, and each one's own turns.

Channels are indexed from 0 across all tracks. One is decoded at a time, to bound the memory.
"""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy.ndimage
from numpy.typing import NDArray

from sercore.audio import SAMPLE_RATE, Waveform, vad
from sercore.audio.mixing import Frames, downmix_channels, rechunk_blocks, resample_blocks
from sercore.audio.tracks import Segment, Track
from sercore.inference.inputs import Recording
from sercore.inference.segmentation import (
    BLOCK_SECONDS,
    HOP_LENGTH,
    compute_frame_power,
    find_turns,
)

type Mask = NDArray[np.bool_]
"""A value for each 10 ms frame."""

_SYLLABLE_FRAMES, _MIN_SOLO_FRAMES, _MIN_CORRELATED_FRAMES, _MAX_LAG_FRAMES = 25, 30, 50, 3
_DYNAMIC_RANGE_DB, _BELOW_PEAK_DB, _ABOVE_FLOOR_DB = 70, 40, 6
_MIN_MODE_DISTANCE_DB, _CROSSTALK_MARGIN_DB = 9, 10
_SAME_SOUND_CORRELATION, _CROSSTALK_CORRELATION = 0.45, 0.25
_MAX_MASKED_FRACTION = 0.5


class _Envelope(NamedTuple):
    """A channel's level in dB over 250 ms, the faster changes around it, and where it is active."""

    level: NDArray[np.float32]
    modulation: NDArray[np.float32]
    is_active: Mask


def count_channels(recording: Recording) -> int:
    """Return the number of channels in all tracks of `recording`."""
    with recording.open_tracks() as tracks:
        return sum(count for count, _ in _iterate_tracks(tracks))


def read_channel(recording: Recording, channel: int, sample_count: int) -> Waveform:
    """Return `channel` at `SAMPLE_RATE`, padded or cropped to `sample_count` samples."""
    waveform, offset = np.zeros(sample_count, np.float32), 0
    with recording.open_tracks() as tracks:
        for count, segments in _iterate_tracks(tracks):
            for rate, _, blocks in segments if 0 <= channel < count else ():
                column = (np.ascontiguousarray(block[:, channel]) for block in blocks)
                for samples in resample_blocks(column, rate, SAMPLE_RATE):
                    target = waveform[offset : offset + len(samples)]
                    target[:], offset = samples[: len(target)], offset + len(samples)
            channel -= count
    return waveform


def find_channel_turns(recording: Recording, sample_count: int) -> dict[int, list[vad.Segment]]:
    """Return the turns of each channel with speech of its own, if at least two channels have it."""
    turns = {}
    for channel, is_crosstalk in _find_distinct_channels(_measure_power(recording)).items():
        waveform = read_channel(recording, channel, sample_count)
        edges = np.flatnonzero(np.diff(is_crosstalk, prepend=False, append=False))
        for start, stop in HOP_LENGTH * edges.reshape(-1, 2):
            waveform[start:stop] = 0
        own_turns = [
            (start, stop)
            for start, stop in find_turns(waveform)
            if is_crosstalk[start // HOP_LENGTH : stop // HOP_LENGTH].mean() < _MAX_MASKED_FRACTION
        ]
        if own_turns:
            turns[channel] = own_turns
        del waveform
    return turns if len(turns) > 1 else {}


def _iterate_tracks(tracks: Iterable[Track]) -> Iterator[tuple[int, Iterator[Segment]]]:
    """Yield each track's initial channel count, and its segments with that many channels."""

    def conform_segment(segment: Segment, count: int) -> Segment:
        if segment.channel_count == count:
            return segment
        mono = downmix_channels(segment.blocks, segment.sample_rate)
        blocks = (block[:, np.newaxis].repeat(count, axis=1) for block in mono)
        return Segment(segment.sample_rate, count, blocks)

    for track in tracks:
        if first := next(track.segments, None):
            count, segments = first.channel_count, chain([first], track.segments)
            yield count, (conform_segment(segment, count) for segment in segments)


def _measure_power(recording: Recording) -> list[NDArray[np.float32]]:
    """Return the frame power of each channel, or nothing for a mono recording."""
    powers: list[Frames] = []
    with recording.open_tracks() as tracks:
        for count, segments in _iterate_tracks(tracks):
            if count == len(tracks) == 1:
                return []
            block_powers = [
                compute_frame_power(block, rate)
                for rate, _, blocks in segments
                for block in rechunk_blocks(blocks, BLOCK_SECONDS * rate)
            ]
            powers.extend(np.concatenate(block_powers).T if block_powers else [])
    frame_count = max(map(len, powers), default=0)
    return [np.pad(power, (0, frame_count - len(power))) for power in powers]


def _find_distinct_channels(powers: list[NDArray[np.float32]]) -> dict[int, Mask]:
    """Return the crosstalk mask of each channel that differs from every louder one, if two do."""
    envelopes: dict[int, _Envelope] = {}
    masks: dict[int, Mask] = {}
    for channel in sorted(range(len(powers)), key=lambda index: -powers[index].sum()):
        envelope = _compute_envelope(powers[channel])
        if envelope.is_active.sum() < _MIN_SOLO_FRAMES:
            continue
        pairs = {
            index: _compare_channels(envelope, reference) for index, reference in envelopes.items()
        }
        if None in pairs.values():
            continue
        envelopes[channel], masks[channel] = envelope, np.zeros_like(envelope.is_active)
        for index, pair in pairs.items():
            assert pair is not None
            masks[channel] |= pair[0]
            masks[index] |= pair[1]
    return dict(sorted(masks.items())) if len(masks) > 1 else {}


def _compute_envelope(power: NDArray[np.float32]) -> _Envelope:
    def compute_level(frame_count: int) -> NDArray[np.float32]:
        mean = scipy.ndimage.convolve1d(power, np.full(frame_count, 1 / frame_count))
        return 10 * np.log10(mean + power.max() * 10 ** (-_DYNAMIC_RANGE_DB / 10) + 1e-30)

    fast_level, level = compute_level(3), compute_level(_SYLLABLE_FRAMES)
    modulation = fast_level - scipy.ndimage.uniform_filter1d(fast_level, _SYLLABLE_FRAMES)
    threshold = max(level.max() - _BELOW_PEAK_DB, np.percentile(fast_level, 10) + _ABOVE_FLOOR_DB)
    return _Envelope(level, modulation, level > threshold)


def _compare_channels(first: _Envelope, second: _Envelope) -> tuple[Mask, Mask] | None:
    """Return each channel's crosstalk from the other, or None if they carry the same sound.

    The level difference between two speakers' microphones has a mode for each speaker, whatever
    their gains. Speakers who never talk alone are recognised by their uncorrelated envelopes.
    """
    difference = first.level - second.level
    values = difference[first.is_active | second.is_active]
    low, high = _find_modes(values)
    margin = min(_CROSSTALK_MARGIN_DB, (high - low) / 2)
    is_second_solo, is_first_solo = difference < low + margin, difference > high - margin
    is_alternating = high - low >= _MIN_MODE_DISTANCE_DB and all(
        scipy.ndimage.minimum_filter1d(is_solo & envelope.is_active, _MIN_SOLO_FRAMES).any()
        for is_solo, envelope in [(is_first_solo, first), (is_second_solo, second)]
    )
    is_shared = first.is_active & second.is_active
    if not is_alternating:
        is_same = _correlate_envelopes(first, second, is_shared) >= _SAME_SOUND_CORRELATION
        return None if is_same else (np.zeros_like(is_shared), np.zeros_like(is_shared))
    first_mask, second_mask = (
        is_solo
        & (_correlate_envelopes(first, second, is_solo & is_shared) >= _CROSSTALK_CORRELATION)
        for is_solo in (is_second_solo, is_first_solo)
    )
    return first_mask, second_mask


def _find_modes(values: NDArray[np.float32]) -> tuple[float, float]:
    """Return the centres of two clusters of `values` by k-medians, starting from the extremes."""
    low, high = float(values.min()), float(values.max())
    for _ in range(10):
        middle = np.float32((low + high) / 2)
        low, high = (
            float(np.median(values[side])) for side in (values <= middle, values >= middle)
        )
    return low, high


def _correlate_envelopes(first: _Envelope, second: _Envelope, mask: Mask) -> float:
    """Return the peak correlation of the modulations in `mask`, or 1 if that is too short."""
    if mask.sum() < _MIN_CORRELATED_FRAMES:
        return 1
    reference = first.modulation[mask]
    with np.errstate(all="ignore"):  # A constant envelope's correlation is NaN.
        correlations = [
            np.corrcoef(reference, np.roll(second.modulation, lag)[mask])[0, 1]
            for lag in range(-_MAX_LAG_FRAMES, _MAX_LAG_FRAMES + 1)
        ]
    return float(np.nan_to_num(correlations).max())
