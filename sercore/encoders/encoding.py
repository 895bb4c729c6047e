"""Load an encoder, and embed waveforms with it in batches."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray

from sercore.audio import SAMPLE_RATE, Waveform, trim_silence
from sercore.encoders.base import MAX_WINDOW_SECONDS, PARTS, Encoder
from sercore.encoders.batching import get_buffer_seconds
from sercore.encoders.checkpoints import Checkpoint
from sercore.encoders.wav2vec2 import Wav2Vec2
from sercore.encoders.whisper import Whisper
from sercore.errors import SercoreError

type Embedding = dict[str, NDArray[np.float16]]
"""For each of `PARTS`, a clip's array of shape ``(n_layers, n_features)``."""

_MIN_SAMPLES = SAMPLE_RATE // 10


def load_encoder(checkpoint: Checkpoint, device: torch.device) -> Encoder:
    """Load a checkpoint's weights onto `device`."""
    encoder_class = Whisper if checkpoint.config["model_type"] == "whisper" else Wav2Vec2
    try:
        return encoder_class(checkpoint, device)
    except safetensors.SafetensorError as error:
        raise SercoreError(f"Cannot read the weights in {checkpoint.directory}: {error}") from error


def encode_waveforms(
    encoder: Encoder, waveforms: Iterable[Waveform], *, device: torch.device
) -> Iterator[Embedding]:
    """Yield the embedding of each 16 kHz waveform, after trimming silence and standardising it.

    A clip over `MAX_WINDOW_SECONDS` is split into equal windows, whose embeddings are averaged.
    """
    window_counts: deque[int] = deque()
    rows: list[Embedding] = []
    buffer_length = get_buffer_seconds(device) * SAMPLE_RATE

    def iterate_buffers() -> Iterator[list[torch.Tensor]]:
        buffer, sample_count = [], 0
        for windows in map(_make_windows, waveforms):
            window_counts.append(len(windows))
            for window in windows:
                buffer.append(torch.from_numpy(window))
                if (sample_count := sample_count + len(window)) >= buffer_length:
                    yield buffer
                    buffer, sample_count = [], 0
        if buffer:
            yield buffer

    for buffer in iterate_buffers():
        pooled = {part: values.half().cpu().numpy() for part, values in encoder(buffer).items()}
        for index in range(len(buffer)):
            rows.append({part: values[index] for part, values in pooled.items()})
            if len(rows) == window_counts[0]:
                yield _average_embeddings(rows)
                window_counts.popleft()
                rows.clear()


def _average_embeddings(embeddings: list[Embedding]) -> Embedding:
    if len(embeddings) == 1:
        return embeddings[0]
    return {part: np.mean([row[part] for row in embeddings], axis=0) for part in PARTS}


def _make_windows(waveform: Waveform) -> list[Waveform]:
    speech = trim_silence(waveform - waveform.mean(), sample_rate=SAMPLE_RATE)
    speech = np.pad(speech / (speech.std() or 1), (0, max(0, _MIN_SAMPLES - len(speech))))
    return np.array_split(speech, math.ceil(len(speech) / (MAX_WINDOW_SECONDS * SAMPLE_RATE)))
