"""The phoneme CNN baseline, whose input has the transcript's symbol ids as an extra band."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from sercore.audio import Waveform
from sercore.audio.windowing import ClipWindows, ensure_window_axis, group_by_clip
from sercore.methods.experiment import Experiment
from sercore.methods.network_system import NetworkSystem
from sercore.methods.system import State
from sercore.models.baselines import SYMBOL_COUNT
from sercore.utils.cache import get_or_compute_array, make_cache_key


class PhonemeSystem(NetworkSystem):
    """A `NetworkSystem` whose vocabulary is the corpus's `SYMBOL_COUNT` most frequent symbols."""

    vocabulary: list[str] | None = None

    def extract_inputs(self, experiment: Experiment) -> ClipWindows:
        transcripts = tokenise_transcripts(experiment.corpus_clips)
        if self.vocabulary is None:
            counts = Counter(chain.from_iterable(transcripts))
            self.vocabulary = [symbol for symbol, _ in counts.most_common(SYMBOL_COUNT)]
        return append_symbols(super().extract_inputs(experiment), transcripts, self.vocabulary)

    def compute_waveform_inputs(self, waveforms: Sequence[Waveform]) -> ClipWindows:
        """Return the features of `waveforms`, with empty transcripts."""
        features = super().compute_waveform_inputs(waveforms)
        return [np.pad(windows, [(0, 0), (0, 1), (0, 0)]) for windows in features]

    def get_state(self) -> State:
        values, tensors = super().get_state()
        return values | {"vocabulary": self.vocabulary}, tensors

    def set_state(self, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().set_state(values, tensors)
        self.vocabulary = values["vocabulary"]


def find_transcript_column(clips: pd.DataFrame) -> str | None:
    """Return the column "phonemes" or else "text", preferring one that holds a value."""
    columns = [name for name in ("phonemes", "text") if name in clips]
    return max(columns, key=lambda name: clips[name].notna().any(), default=None)


def tokenise_transcripts(clips: pd.DataFrame) -> list[list[str]]:
    """Return each clip's phonemes, or else the characters of its text, or else no symbols."""
    if (column := find_transcript_column(clips)) is None:
        return [[] for _ in range(len(clips))]
    cells = clips[column].astype(object).fillna("")
    return [cell.split() if column == "phonemes" else [*cell.casefold()] for cell in cells]


def append_symbols(
    features: ClipWindows, transcripts: Sequence[list[str]], vocabulary: Sequence[str]
) -> list[NDArray[np.float32]]:
    """Return windows `(n_windows, n_bands + 1, n_frames)` whose last band holds symbol ids.

    Ids start at 1; padding and out-of-vocabulary symbols are 0. A clip's symbols are divided
    among its windows in order, and its windows are repeated until all symbols fit.
    """
    features = ensure_window_axis(features)
    frame_count = features[0].shape[2]
    symbol_ids = {symbol: index for index, symbol in enumerate(vocabulary, start=1)}
    window_counts = [
        max(len(windows), math.ceil(len(symbols) / frame_count))
        for windows, symbols in zip(features, transcripts, strict=True)
    ]

    def make_windows() -> Iterator[NDArray[np.float32]]:
        for windows, symbols, count in zip(features, transcripts, window_counts, strict=True):
            ids = np.array([symbol_ids.get(symbol, 0) for symbol in symbols], np.float32)
            for index, part in enumerate(np.array_split(ids, count)):
                band = np.pad(part, (0, frame_count - len(part)))
                yield np.vstack([windows[index * len(windows) // count], band])[np.newaxis]

    key = make_cache_key("features", append_symbols, features, repr((transcripts, vocabulary)))
    return group_by_clip(get_or_compute_array(key, sum(window_counts), make_windows), window_counts)
