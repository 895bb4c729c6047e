"""Reading of a stored result's audio, and instructions for obtaining audio that is missing."""

from functools import lru_cache
from pathlib import Path

import pandas as pd

from sercore import audio
from sercore.corpora import LAYOUTS, is_installed
from sercore.errors import SercoreError
from sercore.results.reader import Result
from sercore.utils.cache import hash_values
from sercore.utils.paths import get_data_directory


@lru_cache(1)  # The player and the inspector read the same clip.
def read_clip_audio(result: Result, row: int) -> tuple[audio.Waveform, int]:
    """Return the samples and sample rate of `row`, after checking them against the stored hash."""
    clip = result.table.iloc[row]
    if pd.isna(clip.path) or not Path(clip.path).is_file():
        raise SercoreError(f"The audio was not found. {_describe_remedy(result.run.corpus)}")
    samples, sample_rate = audio.read_audio(clip.path)
    if hash_values(samples) != clip.audio:
        raise SercoreError(f"{clip.path} has changed since the run.")
    return samples, sample_rate


def _describe_remedy(corpus: str) -> str:
    """Return how to obtain `corpus` and pass its location to the views."""
    layout = LAYOUTS.get(corpus)
    value = f'"{corpus}"' if layout else '"<its directory or manifest>"'
    instruction = (
        f"Set corpus = {value} in notebook 07, or pass clips=sercore.load_corpus({value}) "
        "to Selection."
    )
    if layout and not is_installed(corpus):
        if layout.archive:
            return f"{instruction} Either downloads {layout.title}."
        if layout.access_instructions:
            return (
                f"{layout.title} is not installed. {layout.access_instructions}, and move it to "
                f"{get_data_directory() / corpus}. {instruction}"
            )
    return instruction
