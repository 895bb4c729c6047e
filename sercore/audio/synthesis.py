"""Source-filter synthesis of speech-like utterances."""

from typing import NamedTuple

import numpy as np

from sercore.audio.loading import SAMPLE_RATE, Waveform

# The first three formants of five vowels, in Hz.
_VOWEL_FORMANTS = np.array(
    [[750, 1200, 2500], [500, 1850, 2550], [300, 2250, 3000], [480, 850, 2450], [320, 800, 2300]]
)
_SYLLABLE_COUNT = 6


class SpeakingStyle(NamedTuple):
    """Prosody and voice quality, as offsets from a neutral style."""

    pitch: float = 0
    """F0 offset in semitones."""
    melody: float = 0
    """Log2 of the factor on the F0 range."""
    energy: float = 0
    """Gain in dB."""
    tempo: float = 0
    """Log2 of the factor on the syllable rate."""
    brightness: float = 0
    """Offset of the source's spectral tilt, in dB per octave."""
    breath: float = 0
    """Gain of the aspiration noise in dB."""
    tremor: float = 0
    """Depth of the 7 Hz F0 modulation, in semitones."""


def synthesise_utterance(
    style: SpeakingStyle, *, pitch: float, formant_scale: float, rng: np.random.Generator
) -> Waveform:
    """Synthesise six syllables at `SAMPLE_RATE`, with 0.2 s of silence at both ends.

    Parameters
    ----------
    style
        The utterance's prosody and voice quality.
    pitch
        The speaker's base F0 in Hz.
    formant_scale
        The speaker's factor on all formant frequencies.
    rng
        Draws the vowels, pitch accents and noise.
    """
    seconds = _SYLLABLE_COUNT / (4.5 * 2**style.tempo)
    time = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    position = time / seconds * _SYLLABLE_COUNT
    centres = np.arange(_SYLLABLE_COUNT) + 0.5

    accents = np.interp(position, centres, rng.normal(0, 1.2, _SYLLABLE_COUNT)) - position / 3
    modulation = style.tremor * np.sin(2 * np.pi * 7 * time)
    f0 = pitch * 2 ** ((style.pitch + accents * 2**style.melody + modulation) / 12)

    harmonics = np.arange(1, int(0.48 * SAMPLE_RATE / f0.max()) + 1, dtype=np.float32)[:, None]
    hop = 80  # Harmonic amplitudes vary slowly, so they are computed every 5 ms.
    vowels = (
        formant_scale * _VOWEL_FORMANTS[rng.integers(len(_VOWEL_FORMANTS), size=_SYLLABLE_COUNT)]
    )
    formant_tracks = (np.interp(position[::hop], centres, formant) for formant in vowels.T)
    resonance = sum(
        1 / (1 + ((harmonics * f0[::hop] - track) / 90) ** 2) for track in formant_tracks
    )
    amplitudes = (0.03 + resonance) * harmonics ** ((style.brightness - 6) / 6)
    phase = (2 * np.pi * (np.cumsum(f0) / SAMPLE_RATE % 1)).astype(np.float32)
    envelopes = amplitudes.astype(np.float32).repeat(hop, axis=1)[:, : len(time)]
    voiced = (envelopes * np.sin(harmonics * phase)).sum(axis=0)

    aspiration = rng.normal(0, 10 ** ((style.breath - 28) / 20), len(time))
    waveform = (voiced / voiced.std() + aspiration) * np.sin(np.pi * position) ** 2
    waveform = np.pad(waveform * 10 ** ((style.energy - 32) / 20), SAMPLE_RATE // 5)
    return (waveform + rng.normal(0, 1e-4, len(waveform))).astype(np.float32)
