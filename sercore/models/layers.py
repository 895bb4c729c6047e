"""Layers that several networks share."""

import math

import torch
from torch import Tensor, nn

from sercore.models.base import Classifier


class BandNorm(nn.BatchNorm1d):
    """Standardise each band of `(batch, bands, frames)`, and return `(batch, 1, bands, frames)`."""

    def __init__(self, bands: int) -> None:
        super().__init__(bands, affine=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).unsqueeze(3).permute(0, 3, 1, 2)  # Channels-last strides.


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: tuple[int, int] = (3, 3), *, stride: int = 1
) -> nn.Sequential:
    """Return a padded convolution, batch normalisation and ReLU. `kernel_size` must be odd."""
    padding = kernel_size[0] // 2, kernel_size[1] // 2
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def make_max_pool() -> nn.MaxPool2d:
    """Return a 2 × 2 max-pool that rounds its output size up."""
    return nn.MaxPool2d(2, ceil_mode=True)


class ConvFrontend(nn.Sequential):
    """Three convolutions, from `(batch, bands, frames)` to `(batch, frames / 8, out_features)`."""

    def __init__(self, bands: int) -> None:
        super().__init__(
            BandNorm(bands), make_conv_block(1, 16, (7, 7), stride=2), make_max_pool(),
            make_conv_block(16, 32, (5, 5)), make_max_pool(), make_conv_block(32, 48),
        )  # fmt: skip
        self.out_features = 48 * math.ceil(bands / 8)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).flatten(1, 2).transpose(1, 2)


class BidirectionalRNN(nn.Module):
    """An LSTM or a GRU, from `(batch, steps, in_features)` to `(batch, steps, 256)`."""

    out_features = 256

    def __init__(
        self, rnn_class: type[nn.LSTM | nn.GRU], in_features: int, *, num_layers: int = 1
    ) -> None:
        super().__init__()
        self.rnn = rnn_class(
            in_features, self.out_features // 2, num_layers, batch_first=True, bidirectional=True
        )

    def forward(self, sequence: Tensor) -> Tensor:
        # Runs in float32, because rounding errors accumulate over time steps.
        with torch.autocast(sequence.device.type, enabled=False):
            return self.rnn(sequence.float())[0]


class Attention(nn.Module):
    """Attention pooling, from `(batch, positions, num_features)` to `(batch, num_features)`."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.score = nn.Linear(num_features, 1, bias=False)

    def forward(self, sequence: Tensor) -> Tensor:
        return (self.score(sequence).softmax(dim=1) * sequence).sum(dim=1)


class LinearHeadClassifier(Classifier):
    """A classifier whose head is dropout and one linear layer."""

    def __init__(self, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(num_features, num_classes))

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features)
