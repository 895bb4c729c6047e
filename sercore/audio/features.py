"""Log-mel spectrograms (MFSC) and MFCC, computed on threads and cached."""

__lazy_modules__ = ["librosa", "scipy.fft"]

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from sercore.audio.loading import Waveform, hash_files, load_audio, map_batches
from sercore.audio.windowing import group_by_clip, split_windows
from sercore.errors import SercoreError, require_choice, require_integer
from sercore.utils.cache import get_or_compute_array, get_or_create_entry, make_cache_key
from sercore.utils.progress import track_progress

DYNAMIC_RANGE_DB = 80.0
_SILENCE_DB = -100.0
_BATCH_SIZE = 16
_FFT_BLOCK_SAMPLES = 1 << 17
"""Larger temporary arrays are paged in again for each clip, which costs more than their FFT."""
_BANDS_PER_GROUP = 32


@dataclass(frozen=True, kw_only=True)
class FeatureSettings:
    """Feature extraction parameters. The defaults are the Emoception paper's MFSC."""

    sample_rate: int = 22050
    window: int = 2048
    """The length of the Hann window and of the FFT, in samples."""
    hop: int = 512
    """The hop length in samples."""
    bands: int = 128
    """The number of mel bands."""
    frames: int = 256
    """The number of output frames. Shorter clips are padded; `extract_features` crops longer
    clips, and `extract_windows` splits them."""
    coefficients: int | None = None
    """The number of DCT coefficients (MFCC), or None for the log-mel spectrogram."""
    relative: bool = False
    """Use the clip's peak power as the 0 dB reference, instead of 1."""
    trim: bool = False
    """Remove leading and trailing silence first."""

    def __post_init__(self) -> None:
        for name in ("sample_rate", "window", "hop", "bands", "frames"):
            require_integer(name, getattr(self, name), minimum=1)
        if self.coefficients is not None and not 1 <= self.coefficients <= self.bands:
            raise SercoreError(
                f"coefficients must be from 1 to bands ({self.bands}), not {self.coefficients}."
            )


KINDS = {
    "mfsc": FeatureSettings(),
    "mfcc": FeatureSettings(coefficients=40),
    "spectrogram": FeatureSettings(sample_rate=16000, window=1024, hop=256, relative=True),
}


def make_feature_settings(kind: str, **changes: Any) -> FeatureSettings:
    """Return the preset `KINDS[kind]`, with the fields in `changes` overridden."""
    require_choice("feature kind", kind, KINDS)
    for name in changes:
        require_choice("feature setting", name, vars(KINDS[kind]))
    return dataclasses.replace(KINDS[kind], **changes)


def extract_features(
    paths: Iterable[str | Path], kind: str = "mfsc", **changes: Any
) -> NDArray[np.float32]:
    """Compute features for audio files, or read them from the cache.

    Parameters
    ----------
    paths
        Audio files, at any sample rate.
    kind
        ``"mfsc"`` or ``"mfcc"`` at the Emoception paper's settings, or MCIL's ``"spectrogram"``.
    **changes
        Overrides of `FeatureSettings` fields.

    Returns
    -------
    A memory-mapped array `(n_clips, n_bands, n_frames)`, in dB. Longer clips are cropped to
    `frames`; `extract_windows` covers their full length.

    Examples
    --------
    >>> from sercore import load_corpus
    >>> extract_features(load_corpus("synthetic").path[:3], kind="mfcc").shape
    (3, 40, 256)
    """
    settings = make_feature_settings(kind, **changes)
    files = [paths] if isinstance(paths, str | Path) else list(paths)
    if not files:
        return np.empty((0, settings.coefficients or settings.bands, settings.frames), np.float32)
    key, log_mel_settings = _make_log_mel_key(files, settings), _get_log_mel_settings(settings)

    def extract_log_mel() -> NDArray[np.float32]:
        batches = _transform_files(compute_features, files, log_mel_settings)
        return get_or_compute_array(key, len(files), lambda: map(np.stack, batches))

    def compute_mfcc() -> Iterator[NDArray[np.float32]]:
        log_mel = extract_log_mel()
        for start in range(0, len(files), _BATCH_SIZE):
            yield _apply_dct(log_mel[start : start + _BATCH_SIZE], settings)

    if not settings.coefficients:
        return extract_log_mel()
    return get_or_compute_array(f"{key}-mfcc{settings.coefficients}", len(files), compute_mfcc)


def extract_windows(
    paths: Iterable[str | Path], settings: FeatureSettings
) -> list[NDArray[np.float32]]:
    """Return a cached, memory-mapped array `(n_windows, n_bands, n_frames)` for each file."""
    files = list(paths)
    key, log_mel_settings = _make_log_mel_key(files, settings), _get_log_mel_settings(settings)

    def extract_log_mel() -> list[NDArray[np.float32]]:
        batches = _transform_files(compute_windows, files, log_mel_settings)
        return cache_windows(key, log_mel_settings, lambda: batches)

    def compute_mfcc() -> Iterator[list[NDArray[np.float32]]]:
        return ([_apply_dct(windows, settings)] for windows in extract_log_mel())

    if not settings.coefficients:
        return extract_log_mel()
    return cache_windows(f"{key}-mfcc{settings.coefficients}", settings, compute_mfcc)


def cache_windows(
    key: str,
    settings: FeatureSettings,
    make_batches: Callable[[], Iterable[Sequence[NDArray[np.float32]]]],
) -> list[NDArray[np.float32]]:
    """Return each clip's windows, calling `make_batches` on a cache miss.

    `key` is the result of `make_cache_key`.
    """

    def write_windows(directory: Path) -> None:
        directory.mkdir()
        window_counts = []
        with (directory / "windows.f32").open("wb") as file:
            for windows in chain.from_iterable(make_batches()):
                file.write(np.ascontiguousarray(windows, np.float32).data)
                window_counts.append(len(windows))
        (directory / "counts.json").write_text(json.dumps(window_counts))

    directory = get_or_create_entry(f"{key}-windows", write_windows)
    values = np.asarray(np.memmap(directory / "windows.f32", np.float32, mode="c"))
    windows = values.reshape(-1, settings.coefficients or settings.bands, settings.frames)
    return group_by_clip(windows, json.loads((directory / "counts.json").read_text()))


def measure_durations(paths: Iterable[str | Path], *, trim: bool) -> NDArray[np.float64]:
    """Return each file's duration in seconds, without leading and trailing silence if `trim`."""
    files, settings = list(paths), make_feature_settings("spectrogram", trim=trim)
    sample_counts = get_or_compute_array(
        f"{_make_log_mel_key(files, settings)}-lengths",
        len(files),
        lambda: map(np.array, _transform_files(lambda waveform, _: len(waveform), files, settings)),
    )
    return sample_counts / settings.sample_rate


def extend_to_clip(settings: FeatureSettings, waveform: Waveform) -> FeatureSettings:
    """Return `settings` with `frames` raised, if necessary, to cover all of `waveform`."""
    frame_count = 1 + len(waveform) // settings.hop
    return dataclasses.replace(settings, frames=max(settings.frames, frame_count))


def compute_windows(waveform: Waveform, settings: FeatureSettings) -> NDArray[np.float32]:
    """Return the features of the entire `waveform`, as `(n_windows, n_bands, n_frames)`."""
    features = compute_features(waveform, extend_to_clip(settings, waveform))
    return split_windows(features, settings.frames)


def compute_features(waveform: Waveform, settings: FeatureSettings) -> NDArray[np.float32]:
    """Return the features `(n_bands, n_frames)` of a `waveform` at `settings.sample_rate`.

    `settings.trim` is not applied here. For MFCC, `n_bands` is `settings.coefficients`.
    """
    hann, mel_groups, _ = _make_filters(settings.sample_rate, settings.window, settings.bands)
    window, hop, margin = settings.window, settings.hop, settings.window // 2
    # Frames are centred. Those that contain only padding are not transformed.
    frame_count = min(settings.frames, math.ceil((len(waveform) + margin) / hop))
    padded = np.zeros((frame_count - 1) * hop + window, np.float32)
    cropped = waveform[: len(padded) - margin]
    padded[margin : margin + len(cropped)] = cropped
    segments = sliding_window_view(padded, window)[::hop]
    block_frames = math.ceil(_FFT_BLOCK_SAMPLES / window)
    mel_power = np.zeros((settings.bands, settings.frames), np.float32)
    for start in range(0, frame_count, block_frames):
        frames = slice(start, min(start + block_frames, frame_count))
        power = np.abs(scipy.fft.rfft(segments[frames] * hann)).T
        power *= power
        for bands, bins, weights in mel_groups:
            np.matmul(weights, power[bins], out=mel_power[bands, frames])
    log_mel = np.log(np.maximum(mel_power, np.finfo(np.float32).tiny, out=mel_power))
    log_mel *= 10 / math.log(10)  # NumPy's log is vectorised on more CPUs than its log10.
    peak = max(log_mel.max(), _SILENCE_DB)
    np.maximum(log_mel, max(peak - DYNAMIC_RANGE_DB, _SILENCE_DB), out=log_mel)
    if settings.relative:
        log_mel -= peak
    return _apply_dct(log_mel, settings) if settings.coefficients else log_mel


def _apply_dct(log_mel: NDArray[np.float32], settings: FeatureSettings) -> NDArray[np.float32]:
    """Convert `(..., bands, n_frames)` to MFCC `(..., coefficients, n_frames)`."""
    *_, dct = _make_filters(settings.sample_rate, settings.window, settings.bands)
    return dct[: settings.coefficients] @ log_mel


def _get_log_mel_settings(settings: FeatureSettings) -> FeatureSettings:
    return dataclasses.replace(settings, coefficients=None)


def _make_log_mel_key(paths: Sequence[str | Path], settings: FeatureSettings) -> str:
    """Return the key of the log-mel spectrograms, from which MFCC are derived without decoding."""
    log_mel_settings = _get_log_mel_settings(settings)
    return make_cache_key("features", extract_features, hash_files(paths), log_mel_settings)


def _transform_files[T](
    transform: Callable[[Waveform, FeatureSettings], T],
    paths: Sequence[str | Path],
    settings: FeatureSettings,
) -> Iterator[list[T]]:
    """Yield batches of results. Each thread transforms one clip at a time, to fit the CPU cache."""

    def transform_batch(batch: Sequence[str | Path]) -> list[T]:
        rate, trim = settings.sample_rate, settings.trim
        waveforms = (load_audio(path, sample_rate=rate, trim=trim) for path in batch)
        return [transform(waveform, settings) for waveform in waveforms]

    _make_filters(settings.sample_rate, settings.window, settings.bands)  # Fills the LRU cache.
    with threadpool_limits(1, "blas"):
        batches = map_batches(transform_batch, paths, size=_BATCH_SIZE)
        yield from track_progress(batches, "features", total=math.ceil(len(paths) / _BATCH_SIZE))


@lru_cache(maxsize=8)
def _make_filters(
    sample_rate: int, window: int, bands: int
) -> tuple[
    NDArray[np.float32], list[tuple[slice, slice, NDArray[np.float32]]], NDArray[np.float32]
]:
    """Return the Hann window, the mel filterbank and the DCT-II matrix.

    The filterbank is banded, so it is split into blocks: their bands, FFT bins and weights.
    """
    hann = np.hanning(window + 1)[:-1]
    mel = librosa.filters.mel(sr=sample_rate, n_fft=window, n_mels=bands)
    mel_groups = []
    for start in range(0, bands, _BANDS_PER_GROUP):
        rows = slice(start, start + _BANDS_PER_GROUP)
        is_used = mel[rows].any(axis=0)
        bins = slice(is_used.argmax(), len(is_used) - is_used[::-1].argmax())
        mel_groups.append((rows, bins, mel[rows, bins].copy()))
    dct = scipy.fft.dct(np.eye(bands), axis=0, norm="ortho")
    return hann.astype(np.float32), mel_groups, dct.astype(np.float32)
