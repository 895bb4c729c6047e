"""Audio inputs of the Python API: paths, and waveforms with their sample rate."""

__lazy_modules__ = ["sercore.audio.speech_files"]

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sercore.audio import MAX_RECORDING_SECONDS, SAMPLE_RATE, Waveform
from sercore.audio.decoding import open_audio, open_audio_tracks
from sercore.audio.files import read_recording
from sercore.audio.mixing import Frames, downmix_channels, rechunk_blocks, resample_blocks
from sercore.audio.speech_files import write_waveform
from sercore.audio.tracks import Segment, Track
from sercore.errors import SercoreError

type AudioInput = str | Path | NDArray[Any] | tuple[NDArray[Any], int]
type AudioInputs = AudioInput | Iterable[AudioInput]
"""One recording or several. Each is a path, a pair `(samples, sample_rate)`, or an array of
samples at the call's `sample_rate`. An array is `(n_samples,)`, or 2-D with its channels on the
shorter axis, so a batch must be a list."""

MAX_CHANNEL_COUNT = 8
_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE = 4000, 768_000


class Turn(NamedTuple):
    """A range of a recording in seconds."""

    start: float
    end: float
    channel: int | None = None
    """The index from 0 across all tracks, or None for the downmix."""
    speaker: str = ""
    text: str = ""


@dataclass(frozen=True)
class Recording:
    """An audio file, or a waveform in memory."""

    name: str
    """The file's path, or "waveform" and its index."""
    samples: Waveform | None = None
    """The mono downmix of `frames`."""
    sample_rate: int = SAMPLE_RATE
    frames: Frames | None = None
    """The samples of every channel, or None if there is only one."""
    turns: tuple[Turn, ...] | None = None
    """The turns that the user gave, which replace automatic segmentation."""

    def read_waveform(self) -> Waveform:
        """Return the mono waveform at `SAMPLE_RATE`."""
        if self.samples is None:
            return read_recording(self.name)
        return np.concatenate([*resample_blocks([self.samples], self.sample_rate, SAMPLE_RATE)])

    def measure_duration(self) -> float:
        """Return the length in seconds. A file is decoded in constant memory."""
        if self.samples is not None:
            return len(self.samples) / self.sample_rate
        with open_audio(self.name, max_seconds=MAX_RECORDING_SECONDS) as (rate, blocks):
            return sum(map(len, blocks)) / rate

    def open_tracks(self) -> AbstractContextManager[list[Track]]:
        """Open the tracks, with their own channels and sample rates."""
        if self.samples is None:
            return open_audio_tracks(self.name, MAX_RECORDING_SECONDS)
        frames = self.samples[:, np.newaxis] if self.frames is None else self.frames
        segment = Segment(self.sample_rate, frames.shape[1], rechunk_blocks([frames]))
        seconds = len(frames) / self.sample_rate
        return nullcontext([Track(self.sample_rate, seconds, iter([segment]))])


def parse_audio(audio: AudioInputs, sample_rate: int | None = None) -> list[Recording]:
    """Return a `Recording` per input. Waveforms are validated, scaled to ±1 and downmixed.

    Examples
    --------
    >>> stereo = np.full((100, 2), 2**14, np.int16)
    >>> path, waveform = parse_audio(["call.wav", (stereo, 8000)])
    >>> path.name, waveform.name, waveform.samples.shape, waveform.samples.max().item()
    ('call.wav', 'waveform 1', (100,), 0.5)
    """
    if isinstance(audio, pd.DataFrame):
        raise SercoreError("audio must be paths or waveforms, not a table. Pass its path column.")
    is_single = isinstance(audio, str | os.PathLike) or _is_array(audio) or _is_pair(audio)
    items: Any = audio if isinstance(audio, Iterable) and not is_single else [audio]
    return [_parse_item(item, index, sample_rate) for index, item in enumerate(items)]


@contextmanager
def provide_paths(recordings: Sequence[Recording]) -> Iterator[list[str]]:
    """Yield a path for each recording. Waveforms are in temporary files during the block."""
    with tempfile.TemporaryDirectory() as directory:
        yield [
            item.name
            if item.samples is None
            else write_waveform(Path(directory, f"{item.name}.wav"), item.samples, item.sample_rate)
            for item in recordings
        ]


def _is_array(item: object) -> bool:
    is_numeric = isinstance(item, np.ndarray) and item.dtype.kind not in "OUT"
    return is_numeric or isinstance(item, torch.Tensor)


def _is_pair(item: object) -> bool:
    has_two = isinstance(item, tuple) and len(item) == 2
    return has_two and _is_array(item[0]) and isinstance(item[1], Real)  # type: ignore[index]


def _parse_item(item: Any, index: int, default_rate: int | None) -> Recording:
    if isinstance(item, str | os.PathLike):
        return Recording(str(os.fspath(item)))
    samples, rate = item if _is_pair(item) else (item, default_rate)
    if not _is_array(samples):
        raise SercoreError(
            f"Audio input {index} has type {type(item).__name__}; expected a path, an array of "
            "samples, or a pair (samples, sample_rate)."
        )
    name = f"waveform {index}"
    if rate is None or np.ndim(rate) or rate not in range(_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE + 1):
        raise SercoreError(
            f"The sample rate of {name} must be an integer from {_MIN_SAMPLE_RATE} to "
            f"{_MAX_SAMPLE_RATE} Hz, not {rate!r}. Pass sample_rate, or (samples, sample_rate)."
        )
    frames = _convert_to_frames(samples, name)
    mono = np.concatenate([*downmix_channels(rechunk_blocks([frames]), int(rate))])
    return Recording(name, mono, int(rate), frames if frames.shape[1] > 1 else None)


def _convert_to_frames(array: NDArray[Any] | torch.Tensor, name: str) -> NDArray[np.float32]:
    """Return float32 samples `(n_samples, n_channels)`."""
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    channel_count = min(array.shape) if array.ndim == 2 else 1
    if array.ndim not in (1, 2) or not array.size or channel_count > MAX_CHANNEL_COUNT:
        raise SercoreError(
            f"The shape of {name} is {array.shape}; expected (n_samples,), or 2-D with at most "
            f"{MAX_CHANNEL_COUNT} channels. Pass several waveforms as a list."
        )
    is_pcm = array.dtype.kind == "i" and array.itemsize <= 4
    if not (array.dtype.kind == "f" or is_pcm or array.dtype == np.uint8):
        raise SercoreError(
            f"The dtype of {name} is {array.dtype}; expected a float, uint8, int8, int16 or int32."
        )
    with np.errstate(over="ignore"):
        frames = array.astype(np.float32).reshape(len(array), -1)
    if not np.isfinite(frames).all():
        raise SercoreError(f"The samples of {name} contain NaN or infinity.")
    if array.dtype.kind != "f":
        frames = frames / 2 ** (8 * array.itemsize - 1) - (array.dtype == np.uint8)
    return frames.T if len(frames) < frames.shape[1] else frames
