"""Bandwidth estimation at 16 kHz, and filtering to remove bandwidth as a class confound."""

__lazy_modules__ = ["scipy.fft", "scipy.special"]

import json
import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.fft
import scipy.special
from numpy.typing import NDArray

from sercore.audio.copies import write_transformed_copies
from sercore.audio.files import read_recording
from sercore.audio.loading import SAMPLE_RATE, Waveform, hash_files, map_batches
from sercore.utils.cache import get_or_create_entry, make_cache_key

logger = logging.getLogger(__name__)

type Passband = tuple[int, int]
"""The lowest and highest frequency in Hz."""

_FRAME_LENGTH, _BIN_HZ = 320, 50
FULL_BAND: Passband = (0, SAMPLE_RATE // 2)
_HIGH_PASS_HZ, _MAX_BASS_LOSS_DB = 300, 8
_EDGE_BINS = np.arange(1500 // _BIN_HZ, 7300 // _BIN_HZ)
_MIN_DROP_DB, _SIGNIFICANCE_LEVEL = 25, 0.01
# From 2-3.4 kHz to 6.5-7.75 kHz, wideband speech falls by under 30 dB; telephone speech by more.
_MIDDLE_BINS, _HIGH_BINS, _MAX_ROLL_OFF_DB, _ROLL_OFF_HZ = slice(40, 68), slice(130, 155), 35, 3400
_SAMPLE_SIZE, _CHUNK_SIZE = 100, 512


def estimate_bandwidth(waveform: Waveform) -> int:
    """Return the frequency in Hz above which the spectrum drops as at a low-pass filter, or 8000.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(size=16000).astype("float32")
    >>> estimate_bandwidth(noise), round(estimate_bandwidth(apply_passband(noise, (0, 5000))), -3)
    (8000, 5000)
    """
    power = _compute_power_spectrum(waveform)
    stopband_peaks = np.maximum.accumulate(power[::-1])[::-1][_EDGE_BINS + 10]
    is_edge = power[_EDGE_BINS] > 10 ** (_MIN_DROP_DB / 10) * stopband_peaks
    has_roll_off = (
        power[_MIDDLE_BINS].mean() > 10 ** (_MAX_ROLL_OFF_DB / 10) * power[_HIGH_BINS].mean()
    )
    edges = _EDGE_BINS[is_edge]
    if has_roll_off:  # A gradual filter also gets steep near the Nyquist frequency.
        edges = edges[edges < _HIGH_BINS.start]
    if len(edges):
        return int(edges[-1]) * _BIN_HZ
    return _ROLL_OFF_HZ if has_roll_off else FULL_BAND[1]


def apply_passband(waveform: Waveform, passband: Passband) -> Waveform:
    """Return `waveform` without the frequencies outside `passband`."""
    if passband == FULL_BAND:
        return waveform
    low, high = passband
    fft_length = scipy.fft.next_fast_len(len(waveform) + _FRAME_LENGTH, real=True)
    frequencies = scipy.fft.rfftfreq(fft_length, 1 / SAMPLE_RATE)
    gains = np.interp(frequencies, [low - 1, low + 50 * bool(low), high - 100, high], [0, 1, 1, 0])
    filtered = scipy.fft.irfft(scipy.fft.rfft(waveform, fft_length) * gains, fft_length)
    return filtered[: len(waveform)].astype(np.float32)


def equalise_bandwidth(clips: pd.DataFrame) -> tuple[pd.DataFrame, Passband]:
    """Return `clips` with a bandwidth that is independent of `emotion`, and their passband.

    If it depended on the class, every `path` is a cached copy filtered to the narrowest band.
    """
    sample = clips.sample(frac=1, random_state=0).groupby("emotion").head(_SAMPLE_SIZE)
    bandwidths, bass_levels = (
        pd.Series(values, sample.index)
        for values in zip(*_measure_files(sample.path.tolist()), strict=True)
    )
    is_narrow = _find_confounded_clips(bandwidths, sample.emotion)
    if is_narrow is None:
        return clips, (0, int(bandwidths.max()))
    cutoff = int(0.9 * bandwidths[is_narrow].quantile(0.1))  # Below the transition band.
    bass_loss_db = bass_levels[~is_narrow].median() - bass_levels[is_narrow].median()
    passband = _HIGH_PASS_HZ if bass_loss_db > _MAX_BASS_LOSS_DB else 0, cutoff
    logger.warning("Bandwidth differs by class, so all clips are filtered to %d-%d Hz.", *passband)
    return clips.assign(path=filter_files(clips.path.tolist(), passband)), passband


def _compute_power_spectrum(waveform: Waveform) -> NDArray[np.float64]:
    # A zero-padded last frame would leak across the spectrum, so it is dropped.
    frames = waveform[: len(waveform) // _FRAME_LENGTH * _FRAME_LENGTH].reshape(-1, _FRAME_LENGTH)
    windowed = frames[:: 1 + len(frames) // 2000] * np.blackman(_FRAME_LENGTH)
    return np.square(np.abs(np.fft.rfft(windowed))).sum(axis=0)


def _measure_bass_level(waveform: Waveform) -> float:
    """Return the power at 50-100 Hz in dB, relative to that at 400-1000 Hz."""
    power = _compute_power_spectrum(waveform) + 1e-20
    return float(10 * np.log10(power[1:3].mean() / power[8:20].mean()))


def _find_confounded_clips(bandwidths: pd.Series, emotions: pd.Series) -> pd.Series | None:
    """Return a mask of the narrowest band whose prevalence differs by class (chi-squared)."""
    for limit in range(2500, FULL_BAND[1], 1000):
        is_narrow = bandwidths <= limit
        counts = is_narrow.groupby(emotions).agg(["mean", "size"])
        if len(counts) > 1 and 0 < (prevalence := is_narrow.mean()) < 1:
            deviations = np.square(counts["mean"] - prevalence) @ counts["size"]
            statistic = deviations / (prevalence * (1 - prevalence))
            if scipy.special.chdtrc(len(counts) - 1, statistic) < _SIGNIFICANCE_LEVEL:
                return is_narrow
    return None


def _measure_files(paths: list[str]) -> list[tuple[int, float]]:
    """Return each file's bandwidth and bass level."""

    def measure_batch(batch: Sequence[str]) -> list[tuple[int, float]]:
        waveforms = map(read_recording, batch)
        return [(estimate_bandwidth(clip), _measure_bass_level(clip)) for clip in waveforms]

    def write_measurements(target: Path) -> None:
        target.write_text(json.dumps([*chain.from_iterable(map_batches(measure_batch, paths))]))

    key = make_cache_key("validation", estimate_bandwidth, hash_files(paths))
    return json.loads(get_or_create_entry(f"{key}.json", write_measurements).read_text())


def filter_files(paths: list[str], passband: Passband) -> list[str]:
    """Return the paths of cached 16 kHz copies of `paths`, filtered to `passband`."""
    return write_transformed_copies(
        paths, apply_passband, passband, chunk_size=_CHUNK_SIZE, description="filtering"
    )
