"""The corpus that the benchmarks run on."""

from pathlib import Path

import pandas as pd
import soundfile

from sercore import load_corpus
from sercore.audio import load_audio
from sercore.corpora import is_installed
from sercore.corpora.splits import assign_folds


def get_corpus_name() -> str:
    """Return ravdess if it is installed, and otherwise synthetic."""
    return "ravdess" if is_installed("ravdess") else "synthetic"


def write_wav_corpus(directory: Path, *, rate: int = 48000) -> pd.DataFrame:
    """Write the corpus to `directory` as WAV files at `rate` Hz, and return its clip table."""
    clips = load_corpus(get_corpus_name())
    paths = [str(directory / f"{index:04d}.wav") for index in clips.index]
    directory.mkdir()
    for original, path in zip(clips.path, paths, strict=True):
        soundfile.write(path, load_audio(original, sample_rate=rate), rate)
    return clips.assign(path=paths, fold=assign_folds(clips))
