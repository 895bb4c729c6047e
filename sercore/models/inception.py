"""The Inception-v4 blocks, and Emoception's shallow stem.

Every module maps `(batch, in_channels, bands, frames)` to `(batch, out_channels, bands', frames')`.
Channel counts are written at full width; `width` scales them all, to multiples of 8.

References
----------
Szegedy, Ioffe, Vanhoucke and Alemi, "Inception-v4, Inception-ResNet and the Impact of Residual
Connections on Learning", AAAI 2017.
"""

import torch
from torch import Tensor, nn

type Kernel = int | tuple[int, int]

ROW, COLUMN = (1, 7), (7, 1)


def _scale_channels(channels: int, width: float) -> int:
    """Round `channels * width` to the nearest positive multiple of 8."""
    return max(8, 8 * round(channels * width / 8))


class Branch(nn.Sequential):
    """A sequence of convolutions, each with batch normalisation and ReLU.

    `layers` are `(out_channels, kernel_size)` pairs. `stride` and `pad` apply to the last one only;
    the rest have stride 1 and "same" padding.
    """

    def __init__(
        self,
        in_channels: int,
        width: float,
        *layers: tuple[int, Kernel],
        stride: int = 1,
        pad: bool = True,
    ) -> None:
        super().__init__()
        for index, (channels, kernel) in enumerate(layers):
            is_last = index == len(layers) - 1
            rows, columns = (kernel, kernel) if isinstance(kernel, int) else kernel
            padding = (rows // 2, columns // 2) if pad or not is_last else (0, 0)
            out_channels = _scale_channels(channels, width)
            convolution = nn.Conv2d(
                in_channels, out_channels, kernel, stride if is_last else 1, padding, bias=False
            )
            self.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
            in_channels = out_channels
        self.out_channels = in_channels


class Pool(nn.MaxPool2d):
    """A 3 × 3 max-pool of stride 2, as a branch parallel to strided convolutions."""

    def __init__(self, in_channels: int, *, pad: bool = False) -> None:
        super().__init__(3, stride=2, padding=int(pad))
        self.out_channels = in_channels


class PooledBranch(Branch):
    """A 3 × 3 average pool and a 1 × 1 convolution.

    Both are linear, so they commute. Pooling second gives the same values on fewer channels.
    """

    def __init__(self, in_channels: int, width: float, out_channels: int) -> None:
        super().__init__(in_channels, width, (out_channels, 1))
        self.insert(1, nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False))


class Parallel(nn.Module):
    """Branches on the same input, concatenated along the channel axis."""

    def __init__(self, *branches: "Branch | Pool | Fork") -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.out_channels: int = sum(branch.out_channels for branch in branches)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([branch(inputs) for branch in self.branches], dim=1)


class Fork(nn.Sequential):
    """A branch that branches in parallel 1 × 3 and 3 × 1 convolutions."""

    def __init__(self, trunk: Branch, width: float) -> None:
        branches = Parallel(
            *(Branch(trunk.out_channels, width, (256, size)) for size in [(1, 3), (3, 1)])
        )
        super().__init__(trunk, branches)
        self.out_channels = branches.out_channels


class Stem(nn.Sequential):
    """The stem: 1 channel to 384, at a quarter of the bands and of the frames."""

    def __init__(self, width: float) -> None:
        first = Branch(1, width, (32, 3))
        half = Parallel(
            Pool(first.out_channels, pad=True), Branch(first.out_channels, width, (64, 3), stride=2)
        )
        stack = Branch(half.out_channels, width, (64, ROW), (64, COLUMN), (192, 1))
        quarter = Parallel(
            Pool(stack.out_channels, pad=True),
            Branch(stack.out_channels, width, (192, 3), stride=2),
        )
        super().__init__(first, half, stack, quarter)
        self.out_channels = quarter.out_channels


class InceptionA(Parallel):
    """Inception-A: 384 channels to 384, at the same resolution."""

    def __init__(self, in_channels: int, width: float) -> None:
        super().__init__(
            Branch(in_channels, width, (96, 1)),
            Branch(in_channels, width, (64, 1), (96, 3)),
            Branch(in_channels, width, (64, 1), (96, 3), (96, 3)),
            PooledBranch(in_channels, width, 96),
        )


class ReductionA(Parallel):
    """Reduction-A: 384 channels to 1,024, at half the resolution."""

    def __init__(self, in_channels: int, width: float) -> None:
        super().__init__(
            Branch(in_channels, width, (384, 3), stride=2, pad=False),
            Branch(in_channels, width, (192, 1), (224, 3), (256, 3), stride=2, pad=False),
            Pool(in_channels),
        )


class InceptionB(Parallel):
    """Inception-B: 1,024 channels to 1,024, at the same resolution."""

    def __init__(self, in_channels: int, width: float) -> None:
        super().__init__(
            Branch(in_channels, width, (384, 1)),
            Branch(in_channels, width, (192, 1), (224, ROW), (256, COLUMN)),
            Branch(
                in_channels, width, (192, 1), (192, COLUMN), (224, ROW), (224, COLUMN), (256, ROW)
            ),
            PooledBranch(in_channels, width, 128),
        )


class ReductionB(Parallel):
    """Reduction-B: 1,024 channels to 1,536, at half the resolution."""

    def __init__(self, in_channels: int, width: float) -> None:
        layers: list[tuple[int, Kernel]] = [(256, 1), (256, ROW), (320, COLUMN), (320, 3)]
        super().__init__(
            Branch(in_channels, width, (192, 1), (192, 3), stride=2, pad=False),
            Branch(in_channels, width, *layers, stride=2, pad=False),
            Pool(in_channels),
        )


class InceptionC(Parallel):
    """Inception-C: 1,536 channels to 1,536, at the same resolution."""

    def __init__(self, in_channels: int, width: float) -> None:
        super().__init__(
            Branch(in_channels, width, (256, 1)),
            Fork(Branch(in_channels, width, (384, 1)), width),
            Fork(Branch(in_channels, width, (384, 1), (448, (3, 1)), (512, (1, 3))), width),
            PooledBranch(in_channels, width, 256),
        )
