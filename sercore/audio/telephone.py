"""Simulation and detection of narrowband (telephone) speech in 16 kHz waveforms.

Removing the band above 4 kHz shifts an encoder's embeddings, so a model has a second head for it.
"""

import numpy as np
import soxr

from sercore.audio.loading import SAMPLE_RATE, Waveform

_TELEPHONE_RATE = 8000
_FRAME_LENGTH = 320  # 50 Hz per FFT bin.
_PASSBAND_BINS, _STOPBAND_BINS = slice(50, 72), slice(86, 108)
_MIN_DROP_DB = 25


def simulate_telephone(waveform: Waveform) -> Waveform:
    """Return `waveform` resampled to 8 kHz and back."""
    downsampled = soxr.resample(waveform, SAMPLE_RATE, _TELEPHONE_RATE)
    return soxr.resample(downsampled, _TELEPHONE_RATE, SAMPLE_RATE)


def is_narrowband(waveform: Waveform) -> bool:
    """Return whether the power drops by over 25 dB from 2.5-3.6 kHz to 4.3-5.4 kHz.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal(size=16000).astype("float32")
    >>> is_narrowband(noise), is_narrowband(simulate_telephone(noise))
    (False, True)
    """
    frames = np.pad(waveform, (0, -len(waveform) % _FRAME_LENGTH)).reshape(-1, _FRAME_LENGTH)
    windowed = frames[:: 1 + len(frames) // 2000] * np.hanning(_FRAME_LENGTH)
    power = np.square(np.abs(np.fft.rfft(windowed))).sum(axis=0)
    return bool(
        power[_PASSBAND_BINS].sum() > 10 ** (_MIN_DROP_DB / 10) * power[_STOPBAND_BINS].sum()
    )
