"""A generated corpus of speech-like signals, for tests and for use without a real corpus."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from sercore.audio import SAMPLE_RATE
from sercore.audio.synthesis import SpeakingStyle, synthesise_utterance
from sercore.corpora.source import Layout
from sercore.utils.cache import get_or_create_entry, make_cache_key
from sercore.utils.progress import track_progress

SPEAKING_STYLES = {
    "neutral": SpeakingStyle(),
    "happy": SpeakingStyle(pitch=5, melody=1.3, energy=4, tempo=0.2, brightness=2),
    "sad": SpeakingStyle(pitch=-3, melody=-1.2, energy=-6, tempo=-0.5, brightness=-4, breath=10),
    "angry": SpeakingStyle(pitch=2, melody=0.3, energy=9, tempo=0.3, brightness=7, breath=-6),
    "fearful": SpeakingStyle(pitch=7, melody=-0.7, energy=-1, tempo=0.5, breath=13, tremor=1.2),
}
SPEAKER_COUNT, TAKE_COUNT, RATER_COUNT = 12, 8, 10

# The base standard deviation of each style field, scaled for speaker, take and rater noise.
_STYLE_STD = np.array(SpeakingStyle(1.5, 0.4, 2.5, 0.12, 1.3, 3, 0.2))


def get_synthetic_directory() -> Path:
    """Return the synthetic corpus's cache directory, generating it on first use."""
    return get_or_create_entry(make_cache_key("synthetic", _write_corpus), _write_corpus)


def _write_corpus(directory: Path) -> None:
    directory.mkdir()
    rng = np.random.default_rng(0)
    styles = np.array(list(SPEAKING_STYLES.values()))
    rows = []
    for speaker in track_progress(range(1, SPEAKER_COUNT + 1), "synthetic speakers"):
        is_male = speaker % 2 == 1
        pitch = (115 if is_male else 200) * rng.uniform(0.9, 1.1)
        formant_scale = (1.0 if is_male else 1.15) * rng.uniform(0.95, 1.05)
        speaker_offset = rng.normal(0, _STYLE_STD / 2)
        for (emotion_index, emotion), take in product(
            enumerate(SPEAKING_STYLES), range(1, TAKE_COUNT + 1)
        ):
            # Another emotion's style is mixed in with weight (1 - clarity) / 2.
            clarity = round((take - rng.uniform()) / TAKE_COUNT, 3)
            mixed_style = styles[(emotion_index + rng.integers(1, len(styles))) % len(styles)]
            intended_style = (
                styles[emotion_index] + (mixed_style - styles[emotion_index]) * (1 - clarity) / 2
            )
            style = intended_style + speaker_offset + rng.normal(0, _STYLE_STD / 2)
            name = f"synthetic-{speaker:02}-{emotion}-{take}"
            waveform = synthesise_utterance(
                SpeakingStyle(*style), pitch=pitch, formant_scale=formant_scale, rng=rng
            )
            soundfile.write(directory / f"{name}.wav", waveform, SAMPLE_RATE)
            # Each rater perceives the style with Gaussian noise and votes for the nearest emotion.
            perceived_styles = rng.normal(style, 1.5 * _STYLE_STD, (RATER_COUNT, 1, len(style)))
            nearest = np.linalg.norm((perceived_styles - styles) / _STYLE_STD, axis=2).argmin(
                axis=1
            )
            votes = np.bincount(nearest, minlength=len(styles))
            rows.append([name, clarity, "male" if is_male else "female", *votes])
    columns = ["stem", "clarity", "sex", *(f"votes_{emotion}" for emotion in SPEAKING_STYLES)]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "ratings.csv", index=False)


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    ratings = pd.read_csv(directory / "ratings.csv", index_col="stem")
    return fields.join(ratings, on="stem").drop(columns="stem")


SYNTHETIC = Layout(
    name="synthetic",
    title="SYNTHETIC speech",
    credit="Made by sercore, with simulated listeners. Its scores say nothing of real speech",
    clarity="a synthesis parameter, from an equal mix of two emotions (0) to a single emotion (1)",
    pattern=r"(?P<stem>synthetic-(?P<speaker>\d\d)-(?P<emotion>[a-z]+)-\d+)",
    read_labels=_read_labels,
)
