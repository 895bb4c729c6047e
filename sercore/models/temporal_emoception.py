"""A narrow Emoception whose Inception blocks convolve over time only."""

import math

from torch import Tensor, nn

from sercore.models import inception
from sercore.models.layers import BandNorm, LinearHeadClassifier, make_conv_block

_WIDTH, _STEM_CHANNELS = 0.25, 96


class TemporalEmoception(LinearHeadClassifier):
    """A strided stem, Inception-A, Reduction-A and Inception-B, at a quarter of the paper's width.

    The stem's last convolution spans all bands, so the blocks' feature maps have a height of 1.
    Both Inception blocks are residual. The input is `(batch, bands, frames)`, of 9 frames or more.

    Examples
    --------
    >>> import torch
    >>> TemporalEmoception(num_classes=4, bands=64)(torch.zeros(2, 64, 48)).shape
    torch.Size([2, 4])
    """

    cpu_batch_size = 64

    def __init__(self, *, num_classes: int, bands: int) -> None:
        stem = nn.Sequential(
            BandNorm(bands),
            make_conv_block(1, 16, (5, 5), stride=2),
            make_conv_block(16, 32, stride=2),
            nn.Conv2d(32, _STEM_CHANNELS, (math.ceil(bands / 4), 1), bias=False),
            nn.BatchNorm2d(_STEM_CHANNELS),
            nn.ReLU(inplace=True),
        )
        reduction = inception.ReductionA(_STEM_CHANNELS, _WIDTH)
        blocks = nn.Sequential(
            _Residual(inception.InceptionA(_STEM_CHANNELS, _WIDTH)),
            reduction,
            _Residual(inception.InceptionB(reduction.out_channels, _WIDTH)),
        )
        _remove_frequency_axis(blocks)
        super().__init__(reduction.out_channels, num_classes)
        self.head[0] = nn.Dropout(0.2)
        self.stem, self.blocks = stem, blocks

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self.blocks(self.stem(inputs)).mean(dim=(2, 3))


class _Residual(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.block(inputs)


def _remove_frequency_axis(module: nn.Module) -> None:
    """Give every convolution and max-pool under `module` a kernel height of 1, in place."""
    for name, child in module.named_children():
        if isinstance(child, nn.Conv2d):
            convolution = nn.Conv2d(
                child.in_channels, child.out_channels, (1, child.kernel_size[1]),
                stride=(1, child.stride[1]), padding=(0, int(child.padding[1])), bias=False,
            )  # fmt: skip
            setattr(module, name, convolution)
        elif isinstance(child, inception.Pool):
            child.kernel_size = (1, 3)
        else:
            _remove_frequency_axis(child)
