"""Acoustic fingerprints, and a search for the clips that are copies of one recording.

The fine structure of a clip's long-term power spectrum is like random noise that is unique to the
take. Delay and padding leave it unchanged, gain and equalisation only offset its logarithm, and a
lossy codec preserves it where the spectrum is strong.
"""

__lazy_modules__ = ["scipy.fft", "scipy.sparse", "scipy.sparse.csgraph"]

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.fft
import scipy.sparse
import scipy.sparse.csgraph
import soxr
from numpy.typing import NDArray

from sercore.audio.decoding import Waveform

MAX_BIT_ERROR_RATE = 0.25
"""Copies differ in a smaller fraction of their bits. Different takes differ in about half."""

_SAMPLE_RATE = 3200
_MIN_FREQUENCY_HZ = 150
_BYTE_COUNT = 128
_MAX_PERIODICITY = 0.2
_SEARCH_PASS_COUNT = 256
# Hann squared has sidelobes low enough that harmonics do not leak into the bins between them.
_LAG_WINDOW = np.hanning(2 * _SAMPLE_RATE + 1)[_SAMPLE_RATE:] ** 2


def get_recording_ids(clips: pd.DataFrame) -> pd.Series:
    """Return an id per clip that is equal for all copies of a recording, in any encoding."""
    return clips.get("recording_id", clips.audio).fillna(clips.audio)


def compute_acoustic_fingerprint(waveform: Waveform, *, sample_rate: int) -> str | None:
    """Return a fingerprint in hexadecimal, or None for a signal without fine structure (a tone).

    Each of 1,024 bits is the sign of the log spectrum's curvature in a 1 Hz bin. A mask of 128
    bits follows, which marks the third of those bytes where the spectrum is strongest.
    """
    samples = soxr.resample(waveform, sample_rate, _SAMPLE_RATE, "LQ")
    fft_size = scipy.fft.next_fast_len(len(samples) + len(_LAG_WINDOW), real=True)
    power = np.abs(scipy.fft.rfft(samples / (np.abs(samples).max() + 1e-20), fft_size)) ** 2
    autocorrelation = scipy.fft.irfft(power, fft_size)[: len(_LAG_WINDOW)]
    spectrum = scipy.fft.dct(autocorrelation * _LAG_WINDOW, type=1)[::2]
    levels = np.log(np.abs(spectrum[_MIN_FREQUENCY_HZ:][: 8 * _BYTE_COUNT + 2]) + 1e-20)
    bits = np.diff(levels, 2) < 0
    byte_levels = levels[1:-1].reshape(_BYTE_COUNT, 8).mean(axis=1)
    is_strong = byte_levels >= np.sort(byte_levels)[2 * _BYTE_COUNT // 3]
    # A tone's bits are constant or periodic, and match those of any other tone of equal duration.
    signs = np.where(bits, 1.0, -1.0) * is_strong.repeat(8)
    if np.abs(scipy.fft.rfft(signs)).max() ** 2 > _MAX_PERIODICITY * np.abs(signs).sum() ** 2:
        return None
    return np.packbits(np.concatenate([bits, is_strong])).tobytes().hex()


def cluster_fingerprints(fingerprints: Sequence[str]) -> NDArray[np.int32]:
    """Return a cluster label per fingerprint, which the copies of one recording share.

    This is locality-sensitive hashing by sorted neighbourhood, in O(n log n): each pass sorts by
    four random bytes and compares adjacent fingerprints, on the bytes that are strong in either.
    """
    fingerprint_count, rng = len(fingerprints), np.random.default_rng(0)
    rows = np.frombuffer(bytes.fromhex("".join(fingerprints)), np.uint8).reshape(
        fingerprint_count, -1
    )
    bits, masks = rows[:, :_BYTE_COUNT], np.unpackbits(rows[:, _BYTE_COUNT:], axis=1) * 0xFF
    bit_words, mask_words = bits.copy().view(np.uint64), masks.view(np.uint64)
    # Bytes that are usually strong survive a codec best, so they are the likeliest sort keys.
    probabilities = masks.sum(axis=0) / masks.sum()
    matches = []
    for _ in range(_SEARCH_PASS_COUNT):
        columns = rng.choice(_BYTE_COUNT, 4, replace=False, p=probabilities)
        order = bits.take(columns, axis=1).view(">u4").ravel().argsort(kind="stable")
        sorted_bits, sorted_masks = bit_words[order], mask_words[order]
        comparison_masks = sorted_masks[1:] | sorted_masks[:-1]
        error_counts = np.bitwise_count(
            (sorted_bits[1:] ^ sorted_bits[:-1]) & comparison_masks
        ).sum(axis=1)
        is_match = error_counts < MAX_BIT_ERROR_RATE * np.bitwise_count(comparison_masks).sum(
            axis=1
        )
        matches.append(np.stack([order[1:][is_match], order[:-1][is_match]], dtype=np.int32))
    edges = np.hstack(matches)
    graph = scipy.sparse.coo_array(
        (np.ones(edges.shape[1], bool), edges), shape=(fingerprint_count, fingerprint_count)
    )
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])
