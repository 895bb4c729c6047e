"""Perturbed copies of 16 kHz recordings, which simulate other speakers and microphones."""

import zlib
from collections.abc import Sequence

import numpy as np
import scipy.fft
import soxr

from sercore.audio.augmentation import add_random_noise
from sercore.audio.copies import write_transformed_copies
from sercore.audio.loading import SAMPLE_RATE, Waveform

MAX_SPEED_FACTOR = 1.18
_EQUALISER_HZ, _EQUALISER_DEVIATION_DB = 62.5 * 2 ** np.arange(8), 4
_NOISE_PROBABILITY, _CHUNK_SIZE = 0.25, 64


def perturb_waveform(waveform: Waveform, copy_index: int) -> Waveform:
    """Apply speed perturbation, a random equaliser and, to a quarter of the copies, noise.

    Resampling scales the pitch, the formants and the tempo by up to `MAX_SPEED_FACTOR`. The samples
    and `copy_index` seed the parameters, so they do not depend on a clip's name or label.
    """
    rng = np.random.default_rng([zlib.crc32(np.ascontiguousarray(waveform).data), copy_index])
    speed_factor = MAX_SPEED_FACTOR ** rng.uniform(-1, 1)
    resampled = soxr.resample(waveform, round(SAMPLE_RATE * speed_factor, -1), SAMPLE_RATE)
    fft_length = scipy.fft.next_fast_len(len(resampled), real=True)
    frequencies = scipy.fft.rfftfreq(fft_length, 1 / SAMPLE_RATE)
    octave_gains_db = rng.normal(0, _EQUALISER_DEVIATION_DB, len(_EQUALISER_HZ))
    gains_db = np.interp(np.log(frequencies + 1), np.log(_EQUALISER_HZ), octave_gains_db)
    spectrum = scipy.fft.rfft(resampled, fft_length) * 10 ** (gains_db / 20)
    filtered = scipy.fft.irfft(spectrum, fft_length)[: len(resampled)].astype(np.float32)
    return add_random_noise(filtered) if rng.uniform() < _NOISE_PROBABILITY else filtered


def write_perturbed_copies(paths: Sequence[str], copy_index: int) -> list[str]:
    """Return the paths of cached WAV files that hold `perturb_waveform` of each of `paths`."""
    return write_transformed_copies(
        paths, perturb_waveform, copy_index, chunk_size=_CHUNK_SIZE, description="perturbing"
    )
