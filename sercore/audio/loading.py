"""Loading of audio files as mono float32 waveforms, and silence trimming."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sercore.audio.decoding import Waveform as Waveform
from sercore.audio.decoding import open_audio
from sercore.audio.mixing import resample_blocks
from sercore.errors import SercoreError
from sercore.utils.cache import hash_file

SAMPLE_RATE = 16000
"""The sample rate in Hz of the encoders, the VAD and the augmentations."""

SUFFIXES = {
    ".3g2", ".3ga", ".3gp", ".3gpp", ".aac", ".ac3", ".adts", ".aif", ".aifc", ".aiff", ".amr",
    ".ape", ".asf", ".au", ".avi", ".awb", ".bwf", ".caf", ".dss", ".dts", ".eac3", ".ec3", ".f4a",
    ".f4v", ".flac", ".flv", ".m2a", ".m2t", ".m2ts", ".m4a", ".m4b", ".m4r", ".m4v", ".mka",
    ".mkv", ".mov", ".mp2", ".mp3", ".mp4", ".mpa", ".mpc", ".mpeg", ".mpg", ".mpga", ".mts",
    ".mxf", ".nist", ".nut", ".oga", ".ogg", ".ogv", ".opus", ".qt", ".ra", ".rf64", ".rm", ".shn",
    ".snd", ".sox", ".sph", ".spx", ".tak", ".ts", ".tta", ".vob", ".voc", ".w64", ".wav", ".wave",
    ".weba", ".webm", ".wma", ".wmv", ".wv",
}  # fmt: skip

MIN_CLIP_SECONDS, MAX_CLIP_SECONDS, MAX_RECORDING_SECONDS = 0.05, 600, 4 * 3600
_FRAMES_PER_SECOND, _TOP_DB = 50, 35


def read_audio(path: str | Path) -> tuple[Waveform, int]:
    """Return a clip's mono waveform `(n_samples,)` and its native sample rate in Hz."""
    with open_audio(path, max_seconds=MAX_CLIP_SECONDS) as (rate, blocks):
        return np.concatenate(list(blocks)), rate


def load_audio(path: str | Path, *, sample_rate: int, trim: bool = False) -> Waveform:
    """Load an audio file as a mono waveform.

    Parameters
    ----------
    path
        A file in any format that libsndfile or FFmpeg decodes.
    sample_rate
        The output rate in Hz.
    trim
        Remove leading and trailing silence, which limits the file to `MAX_CLIP_SECONDS`. Otherwise
        it is downmixed and resampled in blocks, up to `MAX_RECORDING_SECONDS`.

    Returns
    -------
    Float32 samples of shape `(n_samples,)`.
    """
    max_seconds = MAX_CLIP_SECONDS if trim else MAX_RECORDING_SECONDS
    with open_audio(path, max_seconds=max_seconds) as (rate, blocks):
        if trim:
            blocks = iter([trim_silence(np.concatenate(list(blocks)), sample_rate=rate)])
        return np.concatenate(list(resample_blocks(blocks, rate, sample_rate)))


def describe_defect(waveform: Waveform, *, sample_rate: int) -> str | None:
    """Return the reason if `waveform` is too short or is silent, and otherwise None.

    Examples
    --------
    >>> describe_defect(np.zeros(8000, "float32"), sample_rate=8000)
    'it is silent'
    """
    if len(waveform) < MIN_CLIP_SECONDS * sample_rate:
        return f"it is too short, at {1000 * len(waveform) / sample_rate:.0f} ms"
    return "it is silent" if np.ptp(waveform) < 1e-9 else None


def find_loud_frames(waveform: Waveform, *, sample_rate: int) -> NDArray[np.bool_]:
    """Return a mask `(n_frames,)` of the 20 ms frames within 35 dB of the peak frame energy."""
    starts = np.arange(0, len(waveform), sample_rate // _FRAMES_PER_SECOND)
    energy = np.add.reduceat(np.square(waveform), starts)
    return energy >= energy.max() * 10 ** (-_TOP_DB / 10)


def trim_silence(waveform: Waveform, *, sample_rate: int) -> Waveform:
    """Remove leading and trailing 20 ms frames that are over 35 dB below the peak frame energy.

    Examples
    --------
    >>> len(trim_silence(np.pad(np.ones(400, "float32"), 1000), sample_rate=1000))
    400
    """
    frame_length = sample_rate // _FRAMES_PER_SECOND
    indices = np.flatnonzero(find_loud_frames(waveform, sample_rate=sample_rate))
    return waveform[indices[0] * frame_length : (indices[-1] + 1) * frame_length]


def map_batches[T, R](
    function: Callable[[tuple[T, ...]], R], items: Iterable[T], *, size: int = 16
) -> Iterator[R]:
    """Yield `function(batch)` for batches of `size` items, in order, from a thread pool."""
    worker_count = min(8, os.cpu_count() or 1)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for batch in batched(items, size):
            pending.append(pool.submit(function, batch))
            if len(pending) >= 4 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def hash_files(paths: Iterable[str | Path]) -> list[str]:
    """Return the SHA-256 digest of each file."""
    try:
        batches = map_batches(lambda batch: [*map(hash_file, batch)], paths, size=64)
        return [digest for batch in batches for digest in batch]
    except OSError as error:
        raise SercoreError(f"Cannot read {error.filename}: {error.strerror}.") from error
