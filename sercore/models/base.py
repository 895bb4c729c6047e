"""The interface between a network and the training loop."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    """A network split into a feature extractor and a head, as timm's models are.

    A subclass sets `num_classes` and defines `forward_features`, whose input is a batch of windows
    `(n_windows, bands, frames)`, and `forward_head`. A clip's embeddings are averaged between them.
    """

    num_classes: int
    """Number of emotion logits. Any further outputs belong to an auxiliary task."""
    cpu_batch_size = 32
    """Inference batch size on a CPU, in windows, so that the activations fit in the CPU cache."""

    def forward_features(self, inputs: Tensor) -> Tensor:
        """Return the penultimate-layer embeddings `(n_windows, n_features)` of `inputs`."""
        raise NotImplementedError

    def forward_head(self, features: Tensor) -> Tensor:
        """Return the logits `(n_clips, n_outputs)` of embeddings `(n_clips, n_features)`."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(inputs))


class ModuleClassifier(Classifier):
    """Adapts any `module` that returns logits, which serve as its embeddings too.

    A clip's logits are therefore the mean of its windows' logits.
    """

    def __init__(self, module: nn.Module, *, num_classes: int) -> None:
        super().__init__()
        self.module, self.num_classes = module, num_classes

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.module(inputs)

    def forward_head(self, features: Tensor) -> Tensor:
        return features


def pool_windows(embeddings: Tensor, window_counts: Sequence[int]) -> Tensor:
    """Average each clip's consecutive rows of `embeddings`, to `(n_clips, n_features)`."""
    if len(embeddings) == len(window_counts):
        return embeddings
    return torch.stack([clip.mean(dim=0) for clip in embeddings.split(list(window_counts))])
