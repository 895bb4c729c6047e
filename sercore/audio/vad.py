"""Voice activity detection on 16 kHz waveforms: speech segments from Silero's probabilities."""

__lazy_modules__ = ["scipy.signal"]

import math
from collections.abc import Iterator

import numpy as np
import scipy.signal
from numpy.typing import NDArray

from sercore.audio.loading import Waveform
from sercore.audio.silero import FRAME_LENGTH, run_network

type Segment = tuple[int, int]
"""The start and stop indices of a slice."""

_ONSET_RULES = ((0.9, 3), (0.4, 8))
"""A probability and a number of frames above it. A musical note's onset meets neither."""
_OFFSET_THRESHOLD = 0.2
_DEEMPHASIS_POLES, _WHISPER_GAIN, _MIN_PERIODICITY = (0.9, 0.6), 3.5, 0.45
_WINDOW_FRAMES, _OVERLAP_FRAMES, _WARM_UP_FRAMES = 160, 32, 8
_MIN_FOREGROUND_FRAMES, _MIN_PAUSE_FRAMES = 8, 16
_MARGIN_FRAMES, _NOISE_CONTEXT_FRAMES, _MAX_UTTERANCE_FRAMES = 2, 32, 250


def extract_speech(waveform: Waveform) -> Waveform | None:
    """Return the speech segments of `waveform` concatenated, or None if it has none.

    Examples
    --------
    >>> extract_speech(np.random.default_rng(0).normal(0, 0.1, 16000).astype("float32")) is None
    True
    """
    segments = [
        waveform[start * FRAME_LENGTH : stop * FRAME_LENGTH]
        for start, stop in _find_speech_frames(waveform)
    ]
    return np.concatenate(segments) if segments else None


def trim_to_speech(waveform: Waveform) -> Waveform:
    """Return `extract_speech`'s result, or all of a corpus clip in which none is detected."""
    speech = extract_speech(waveform)
    return waveform if speech is None else speech


def find_utterances(waveform: Waveform) -> list[Segment]:
    """Return the speech segments in samples, with those over 8 s split at their energy minima."""
    return [
        (start * FRAME_LENGTH, min(stop * FRAME_LENGTH, len(waveform)))
        for segment in _find_speech_frames(waveform)
        for start, stop in _split_segment(waveform, *segment)
    ]


def compute_speech_probabilities(waveform: Waveform) -> NDArray[np.float32]:
    """Return the probability of speech in each frame. Gain and DC offset have no effect.

    A long recording is processed in independent, overlapping windows of 5 s, so that neither the
    level nor the LSTM's state from earlier audio can hide an utterance.
    """
    probabilities = np.zeros(math.ceil(len(waveform) / FRAME_LENGTH), np.float32)
    for start in range(
        0, max(1, len(probabilities) - _OVERLAP_FRAMES), _WINDOW_FRAMES - _OVERLAP_FRAMES
    ):
        window = waveform[start * FRAME_LENGTH : (start + _WINDOW_FRAMES) * FRAME_LENGTH]
        output = probabilities[start : start + _WINDOW_FRAMES]
        np.maximum(output, _score_window(window - window.mean()), out=output)
    return probabilities


def _score_window(window: Waveform) -> NDArray[np.float32]:
    """Return the network's probabilities, or those of a second pass if that finds a whisper.

    The network gives unvoiced speech low probabilities. De-emphasis raises them, and aperiodic
    noise stays lower still, so the second pass is scaled up. Periodic sounds are not eligible.
    """
    probabilities = run_network(window)
    if _has_speech(probabilities) or _is_periodic(window):
        return probabilities
    padded = np.pad(window, (_WARM_UP_FRAMES * FRAME_LENGTH, 0), "reflect")
    deemphasised = scipy.signal.lfilter([1], np.poly(_DEEMPHASIS_POLES), padded)
    whisper = np.minimum(1, _WHISPER_GAIN * run_network(deemphasised)[_WARM_UP_FRAMES:])
    return whisper if _has_speech(whisper) else probabilities


def _has_speech(probabilities: NDArray[np.float32]) -> bool:
    return any(np.sum(probabilities > threshold) >= count for threshold, count in _ONSET_RULES)


def _is_periodic(window: Waveform) -> bool:
    """Return whether the frames' autocorrelation peaks at a lag of 2 to 32 ms."""
    frames = _split_frames(np.diff(window, prepend=window[0]), 4 * FRAME_LENGTH)
    spectra = np.fft.rfft(frames * np.hanning(frames.shape[1]).astype(np.float32))
    correlations = np.fft.irfft(np.square(np.abs(spectra)))
    return correlations[:, 32:512].max(axis=1).sum() >= _MIN_PERIODICITY * correlations[:, 0].sum()


def _split_frames(samples: Waveform, frame_length: int = FRAME_LENGTH) -> Waveform:
    return np.pad(samples, (0, -len(samples) % frame_length), "reflect").reshape(-1, frame_length)


def _find_speech_frames(waveform: Waveform) -> list[Segment]:
    """Return the speech segments in frames, by hysteresis. A pause of 0.5 s ends a segment."""
    probabilities = compute_speech_probabilities(waveform)
    active = np.flatnonzero(probabilities > _OFFSET_THRESHOLD)
    runs = np.split(active, np.flatnonzero(np.diff(active) > _MIN_PAUSE_FRAMES) + 1)
    segments = []
    for run in runs:
        if _has_speech(probabilities[run]):
            first, last = _select_foreground(waveform, run)[[0, -1]].tolist()
            segments.append(
                (max(0, first - _MARGIN_FRAMES), min(len(probabilities), last + 1 + _MARGIN_FRAMES))
            )
    return segments


def _select_foreground(waveform: Waveform, run: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the frames of `run` that are 3 dB above the nearby noise floor, or all if few are.

    The network also fires on background talkers, and its output decays slowly after speech.
    """
    start = max(0, run[0] - _NOISE_CONTEXT_FRAMES)
    power = _compute_frame_power(waveform, start, run[-1] + _NOISE_CONTEXT_FRAMES)
    foreground = run[power[run - start] > 2 * np.percentile(power, 10)]
    return foreground if len(foreground) >= _MIN_FOREGROUND_FRAMES else run


def _compute_frame_power(waveform: Waveform, start: int, stop: int) -> NDArray[np.float32]:
    """Return the variance of the frames from `start` to `stop`, smoothed over three frames."""
    frames = _split_frames(waveform[start * FRAME_LENGTH : stop * FRAME_LENGTH])
    return np.convolve(np.pad(frames.var(axis=1), 1, "edge"), np.full(3, 1 / 3), "valid")


def _split_segment(waveform: Waveform, start: int, stop: int) -> Iterator[Segment]:
    """Yield parts of 2 to 8 s that cover the frames from `start` to `stop`."""
    while stop - start > _MAX_UTTERANCE_FRAMES:
        earliest = start + _MAX_UTTERANCE_FRAMES // 4
        latest = min(start + _MAX_UTTERANCE_FRAMES, stop - _MAX_UTTERANCE_FRAMES // 4)
        boundary = earliest + int(_compute_frame_power(waveform, earliest, latest).argmin())
        yield start, boundary
        start = boundary
    yield start, stop
