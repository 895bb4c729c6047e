"""Convolutions as matrix products, which outrun PyTorch's direct algorithm on a CPU in float32.

Each class wraps an `nn.Conv2d` that satisfies its `is_supported`, and shares its parameters.
Autograd derives the backward passes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

_TILE_SIZE = 4
_INTERPOLATION_POINTS = {3: (0, 1, -1, 2, -0.5), 7: (0, 1, -1, 2, -2, 0.5, -0.5, 4 / 3, -0.75)}
"""By kernel size, without the point at infinity. They give a relative error of about 3e-6."""
_MIN_AREA = 64
"""On fewer pixels, transforming the weights takes more time than Winograd's algorithm saves."""


class WinogradConv2d(nn.Conv2d):
    """Computes a 4 × 4 tile of a 3 × 3 convolution with 36 products in place of 144.

    A 1 × 7 convolution takes 10 in place of 28.

    References
    ----------
    Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.
    """

    def __init__(self, convolution: nn.Conv2d) -> None:
        vars(self).update(vars(convolution))
        matrices = zip(*map(_make_transforms, self.kernel_size), strict=True)
        self.input_transform, self.weight_transform, self.output_transform = (
            torch.from_numpy(np.kron(*pair)).to(self.weight.dtype) for pair in matrices
        )
        self.frozen_filters = None if self.weight.requires_grad else self._transform_weight()

    @staticmethod
    def is_supported(layer: nn.Conv2d) -> bool:
        """Return whether `layer` has stride 1, "same" padding, and the channels to gain speed."""
        return (
            _is_dense(layer, min_channels=64 if layer.weight.requires_grad else 96)
            and layer.kernel_size in ((3, 3), (1, 3), (3, 1), (1, 7), (7, 1))
            and layer.padding == tuple(size // 2 for size in layer.kernel_size)
            and layer.stride == (1, 1)
        )

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[-2:]
        if input.ndim != 4 or min(height, width) < _TILE_SIZE or height * width < _MIN_AREA:
            return super().forward(input)
        steps = [_TILE_SIZE if size > 1 else 1 for size in self.kernel_size]
        rows, columns = (size // 2 for size in self.kernel_size)
        padding = columns, columns + -width % steps[1], rows, rows + -height % steps[0]
        tile_shape = [step + size - 1 for step, size in zip(steps, self.kernel_size, strict=True)]
        pixels, indices = _index_patches(functional.pad(input, padding), tile_shape, steps)
        point_count = indices.shape[3]
        tiles = pixels.index_select(0, indices.movedim(3, 0).flatten()).view(point_count, -1)
        tiles = (self.input_transform @ tiles).view(point_count, -1, self.in_channels)
        filters = self._transform_weight() if self.frozen_filters is None else self.frozen_filters
        outputs = self.output_transform @ torch.bmm(tiles, filters).flatten(1)
        if self.bias is not None:
            outputs.view(-1, self.out_channels).add_(self.bias)
        # From (y, x, batch, tile row, tile column, channel) to channels-last images.
        outputs = outputs.view(*steps, *indices.shape[:3], -1).permute(2, 3, 0, 4, 1, 5)
        outputs = outputs.reshape(len(input), indices.shape[1] * steps[0], -1, self.out_channels)
        return outputs[:, :height, :width].contiguous().permute(0, 3, 1, 2)

    def _transform_weight(self) -> Tensor:
        """Return the filters `(n_points, in_channels, out_channels)`."""
        taps = self.weight.permute(2, 3, 1, 0).reshape(math.prod(self.kernel_size), -1)
        return (self.weight_transform @ taps).view(-1, self.in_channels, self.out_channels)


class Im2colConv2d(nn.Conv2d):
    """A linear layer on patches, whose backward pass is faster than a strided convolution's."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        vars(self).update(vars(convolution))

    @staticmethod
    def is_supported(layer: nn.Conv2d) -> bool:
        """Return whether `layer` is trainable, 3 × 3 with stride 2, and has many channels."""
        return (
            _is_dense(layer, min_channels=128)
            and (layer.kernel_size, layer.stride) == ((3, 3), (2, 2))
            and layer.padding in ((0, 0), (1, 1))
            and layer.weight.requires_grad
        )

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or not torch.is_grad_enabled():
            return super().forward(input)
        padded = functional.pad(input, (1, 1, 1, 1)) if self.padding == (1, 1) else input
        pixels, indices = _index_patches(padded, self.kernel_size, self.stride)
        patches = pixels.index_select(0, indices.flatten()).view(*indices.shape[:3], -1)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return functional.linear(patches, weight, self.bias).permute(0, 3, 1, 2)


def _is_dense(layer: nn.Conv2d, *, min_channels: int) -> bool:
    is_plain = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
    return is_plain and min(layer.in_channels, layer.out_channels) >= min_channels


def _index_patches(
    images: Tensor, patch_shape: Sequence[int], steps: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return pixels `(n_pixels, channels)` and their indices `(batch, rows, columns, patch_area)`.

    `index_select` on these has a much faster backward pass than `unfold` on `images`.
    """
    pixels = images.permute(0, 2, 3, 1)
    indices = torch.arange(math.prod(pixels.shape[:3])).view(pixels.shape[:3])
    for axis, size, step in zip((1, 2), patch_shape, steps, strict=True):
        indices = indices.unfold(axis, size, step)
    return pixels.flatten(0, 2), indices.flatten(3)


def _make_transforms(kernel_size: int) -> list[NDArray[Any]]:
    """Return the Toom-Cook matrices of the input, the weight and the output, along one axis."""
    if kernel_size == 1:
        return [np.eye(1)] * 3
    inputs, weights, outputs = (
        np.vstack([np.vander(_INTERPOLATION_POINTS[kernel_size], size, True), np.eye(size)[-1]])
        for size in (_TILE_SIZE + kernel_size - 1, kernel_size, _TILE_SIZE)
    )
    return [np.linalg.inv(inputs).T, weights, outputs.T]
