"""An MCIL committee member: a pretrained backbone split into frozen and trainable layers."""

import uuid

import torch
from torch import Tensor, nn
from torch.nn import functional

from sercore.audio.features import DYNAMIC_RANGE_DB
from sercore.models.backbones import get_backbone, load_pretrained
from sercore.models.base import Classifier
from sercore.utils import devices
from sercore.utils.object_hashing import UncacheableError, hash_object

MIN_FRAMES = 80
"""A spectrogram length that every backbone accepts at every depth."""
FULLY_FROZEN_DEPTHS = ("head", "adapter")
"""The depths at which no pretrained layer is trained."""


class FrozenBackbone(nn.Module):
    """The frozen layers of a backbone, after ImageNet input normalisation by `mean` and `std`.

    Maps log-mel spectrograms `(batch, bands, frames)`, in dB relative to their peak, to
    activations `(batch, height, width, channels)`, in which row 0 is the highest frequency.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, layers: nn.Sequential, mean: tuple[float, ...], std: tuple[float, ...]
    ) -> None:
        super().__init__()
        self.layers = layers
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, spectrograms: Tensor) -> Tensor:
        # A greyscale image in [0, 1], with low frequencies at the bottom.
        greyscale = 1 + spectrograms.flip(1).unsqueeze(3) / DYNAMIC_RANGE_DB
        images = ((greyscale - self.mean) / self.std).permute(0, 3, 1, 2)
        return self.layers(images).permute(0, 2, 3, 1)


class PoolOverTime(nn.Module):
    """Average `(batch, channels, height, width)` over time, to `(batch, channels * height)`.

    The frequency axis is not pooled, because a spectrogram is not translation-invariant along it.
    """

    def forward(self, activations: Tensor) -> Tensor:
        return activations.mean(dim=3).flatten(1)


class ResidualAdapter(nn.Module):
    """A residual bottleneck of two 1 × 1 convolutions, initialised to the identity.

    Maps `(batch, channels, height, width)` to its mean over time, of width 1. The second
    convolution is linear, so it runs after the mean, on a single column.

    `gain` scales the first convolution's initial weights, and with them the rate at which the
    second one changes the embedding. The default suits a few hundred Adam steps.
    """

    def __init__(self, channel_count: int, *, bottleneck_size: int = 64, gain: float = 6) -> None:
        super().__init__()
        with devices.seed_rng(0, torch.device("cpu")):
            self.down = nn.Conv2d(channel_count, bottleneck_size, 1, bias=False)
            self.up = nn.Conv2d(bottleneck_size, channel_count, 1, bias=False)
            nn.init.normal_(self.down.weight, std=gain / channel_count**0.5)
        nn.init.zeros_(self.up.weight)

    def forward(self, activations: Tensor) -> Tensor:
        inputs = activations.permute(0, 2, 3, 1)  # Contiguous, as `FrozenBackbone` returns it.
        hidden = functional.linear(inputs, self.down.weight.flatten(1)).relu().mean(dim=2)
        outputs = inputs.mean(dim=2) + functional.linear(hidden, self.up.weight.flatten(1))
        return outputs.transpose(1, 2).unsqueeze(3)


class _HalfDropout(nn.Dropout):
    """Dropout of p = 0.5, which on a CPU takes 8 units' masks from each 64-bit random number.

    torch draws a number for each unit, which is the largest cost of training a head.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and self.p == 0.5):
            return super().forward(input)
        words = torch.empty(input.numel() // 8 + 1, dtype=torch.int64).random_()
        return input * (words.view(torch.uint8)[: input.numel()] & 2).view(input.shape)


class FineTuneClassifier(Classifier):
    """The trainable `layers` of a backbone, followed by a zero-initialised linear head.

    Maps the activations of a `FrozenBackbone`, `(batch, height, width, channels)`, to embeddings
    `(batch, num_features)` and logits `(batch, num_classes)`.

    References
    ----------
    Zhou, Liang, Gu, Yin and Yao, "Multi-Classifier Interactive Learning for Ambiguous Speech
    Emotion Recognition", IEEE/ACM TASLP 30, 2022.
    """

    def __init__(self, layers: nn.Sequential, *, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.layers = layers
        linear = nn.Linear(num_features, num_classes)
        nn.init.zeros_(linear.weight)
        nn.init.zeros_(linear.bias)
        self.head = nn.Sequential(
            nn.BatchNorm1d(num_features, affine=False), _HalfDropout(0.5), linear
        )

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs.permute(0, 3, 1, 2))

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features)


def split_backbone(name: str, depth: str) -> tuple[FrozenBackbone, nn.Sequential]:
    """Load a pretrained backbone and return its frozen and its trainable layers.

    Parameters
    ----------
    name
        As in `get_backbone`.
    depth
        One of `DEPTHS`. `Backbone` describes which layers each freezes.
    """
    backbone = get_backbone(name)
    start = backbone.count_frozen_layers(depth)
    layers = backbone.layers(load_pretrained(name))
    frozen = FrozenBackbone(nn.Sequential(*layers[:start]), backbone.mean, backbone.std).eval()
    if depth in FULLY_FROZEN_DEPTHS:
        with torch.no_grad():
            channel_count = frozen(torch.zeros(1, MIN_FRAMES, MIN_FRAMES)).shape[3]
        return frozen, create_top_layers(depth, channel_count)
    if depth == "whole":
        return frozen, nn.Sequential(*layers[start:]).eval()
    return frozen, nn.Sequential(*layers[start : backbone.middle_slice[1]], PoolOverTime()).eval()


def create_top_layers(depth: str, channel_count: int) -> nn.Sequential:
    """Return the trainable layers at one of `FULLY_FROZEN_DEPTHS`, without loading a backbone."""
    adapters = [ResidualAdapter(channel_count)] if depth == "adapter" else []
    return nn.Sequential(*adapters, PoolOverTime()).eval()


def hash_frozen_layers(name: str, depth: str) -> str:
    """Identify the frozen layers by their pinned weights and their code, without loading them."""
    backbone = get_backbone(name)
    layers = backbone.layers, backbone.count_frozen_layers(depth)
    try:
        return hash_object((str(backbone.weights), layers, backbone.mean, backbone.std))
    except UncacheableError:
        return uuid.uuid4().hex
