"""Additive noise augmentation of 16 kHz waveforms."""

import zlib
from functools import cache

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from sercore.audio.bandwidth import apply_passband, estimate_bandwidth
from sercore.audio.loading import SAMPLE_RATE, Waveform, trim_silence
from sercore.audio.synthesis import SpeakingStyle, synthesise_utterance

SNR_RANGE_DB = (5, 30)
_BABBLE_PROBABILITY, _FRAME_LENGTH = 1 / 3, 320
_OCTAVES_HZ = 62.5 * 2 ** np.arange(8)


def add_random_noise(waveform: Waveform) -> Waveform:
    """Return `waveform` plus random noise of the same bandwidth, at an SNR in `SNR_RANGE_DB`.

    The noise is synthetic babble for a third of clips, and otherwise coloured Gaussian noise. The
    samples seed it, so a clip always gets the same noise, whatever its name or label.
    """
    rng = np.random.default_rng(zlib.crc32(np.ascontiguousarray(waveform).data))
    make_noise = _make_babble if rng.uniform() < _BABBLE_PROBABILITY else _make_coloured_noise
    noise = apply_passband(make_noise(len(waveform), rng), (0, estimate_bandwidth(waveform)))
    return mix_at_snr(waveform, noise, rng.uniform(*SNR_RANGE_DB))


def mix_at_snr(waveform: Waveform, noise: Waveform, snr_db: float) -> Waveform:
    """Return `waveform` plus `noise`, `snr_db` below the frames within 30 dB of its peak."""
    starts = np.arange(0, len(waveform), _FRAME_LENGTH)
    power = np.add.reduceat(np.square(waveform - waveform.mean()), starts) / _FRAME_LENGTH
    speech_rms = np.sqrt(power[power >= power.max() * 1e-3].mean())
    return (waveform + noise * speech_rms / noise.std() * 10 ** (-snr_db / 20)).astype(np.float32)


def _make_coloured_noise(sample_count: int, rng: np.random.Generator) -> Waveform:
    """Return Gaussian noise with a random spectral envelope and random amplitude modulation."""
    fft_length = scipy.fft.next_fast_len(sample_count, real=True)
    frequencies = scipy.fft.rfftfreq(fft_length, 1 / SAMPLE_RATE)
    octave_gains_db = rng.normal(rng.uniform(-6, 1), 4, len(_OCTAVES_HZ)).cumsum()
    gains_db = np.interp(np.log(frequencies + 1), np.log(_OCTAVES_HZ), octave_gains_db)
    white_noise = rng.normal(size=fft_length).astype(np.float32)
    spectrum = scipy.fft.rfft(white_noise) * _convert_to_amplitude(gains_db)
    times = np.arange(sample_count) / SAMPLE_RATE
    knots = np.arange(0, times[-1] + 1, rng.uniform(0.03, 0.4))
    envelope_db = np.interp(times, knots, rng.normal(0, rng.uniform(0, 8), len(knots)))
    return scipy.fft.irfft(spectrum, fft_length)[:sample_count] * _convert_to_amplitude(envelope_db)


def _convert_to_amplitude(decibels: NDArray[np.float64]) -> NDArray[np.float32]:
    return np.exp(np.log(10) / 20 * decibels, dtype=np.float32)


def _make_babble(sample_count: int, rng: np.random.Generator) -> Waveform:
    """Return the sum of 3 to 11 synthetic talkers."""
    speech, babble = _synthesise_speech(), np.zeros(sample_count, np.float32)
    for offset in rng.integers(len(speech), size=rng.integers(3, 12)):
        babble += speech.take(np.arange(-offset, sample_count - offset), mode="wrap")
    return babble


@cache
def _synthesise_speech() -> Waveform:
    """Return 20 utterances by different synthetic speakers, without their silent margins."""
    rng = np.random.default_rng(0)
    utterances = (
        synthesise_utterance(
            SpeakingStyle(),
            pitch=rng.uniform(90, 260),
            formant_scale=rng.uniform(0.95, 1.2),
            rng=rng,
        )
        for _ in range(20)
    )
    return np.concatenate([trim_silence(speech, sample_rate=SAMPLE_RATE) for speech in utterances])
