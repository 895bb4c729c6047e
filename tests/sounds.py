"""Synthetic non-speech sounds at 16 kHz. Noise augmentation uses none of these generators."""

import numpy as np

from sercore.audio import SAMPLE_RATE

KINDS = ["offset", "white", "pink", "brown", "hum", "tone", "door", "clock", "ringback", "melody"]


def make_sound(kind, sample_count, rng):
    time = np.arange(sample_count) / SAMPLE_RATE
    white = rng.normal(size=sample_count)
    frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE)

    def make_tone(frequency):
        return np.sin(2 * np.pi * frequency * time)

    def filter_white_noise(exponent):
        return np.fft.irfft(np.fft.rfft(white) / (40 + frequencies) ** exponent, sample_count)

    notes = 220 * 2 ** (rng.integers(18, size=1 + sample_count // 6000) / 12)
    sound = {
        "offset": lambda: np.ones(sample_count),
        "white": lambda: white,
        "pink": lambda: filter_white_noise(0.5),
        "brown": lambda: filter_white_noise(1),
        "hum": lambda: make_tone(60) + make_tone(180) / 3,
        "tone": lambda: make_tone(440),
        "door": lambda: white * np.exp(-10 * (time % 2)),
        "clock": lambda: make_tone(3000) * np.exp(-150 * (time % 0.5)),
        "ringback": lambda: (make_tone(400) + make_tone(450)) * (time % 1 < 0.6),
        "melody": lambda: (
            make_tone(notes.repeat(6000)[:sample_count]) * np.exp(-5 * (time % 0.375))
        ),
    }[kind]()
    return (sound / np.abs(sound).max()).astype(np.float32)
