"""The encoder interface, and statistics pooling over time."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from sercore.audio import SAMPLE_RATE as SAMPLE_RATE

MAX_WINDOW_SECONDS = 30

type PooledBatch = dict[str, Tensor]
"""For each of `PARTS`, a tensor of shape ``(n_waveforms, n_layers, n_features)``."""

PARTS = ("hidden", "inner")
"""The activations pooled per layer: its hidden state, and its feed-forward block's intermediate."""


class Encoder(Protocol):
    """Map CPU waveforms of up to `MAX_WINDOW_SECONDS` to embeddings, independently of the batch."""

    def __call__(self, waveforms: Sequence[Tensor]) -> PooledBatch: ...


def pool_statistics(frames: Tensor, mask: Tensor | None = None) -> Tensor:
    """Concatenate the mean and standard deviation over time of ``(..., n_frames, n_dims)`` frames.

    Frames where `mask` ``(..., n_frames)`` is False are excluded.
    """
    counts: Tensor | int = frames.shape[-2]
    if mask is not None:
        frames, counts = frames * mask[..., None], mask.sum(dim=-1, keepdim=True)
    mean = frames.sum(dim=-2, dtype=torch.float32) / counts
    mean_square = torch.linalg.vector_norm(frames, dim=-2, dtype=torch.float32).square_() / counts
    return torch.cat([mean, (mean_square - mean.square()).clamp_(min=0).sqrt_()], dim=-1)
