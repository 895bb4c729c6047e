"""The Emoception network."""

import math

import torch
from torch import Tensor, nn

from sercore.errors import SercoreError, require_choice
from sercore.models import inception
from sercore.models.base import Classifier
from sercore.models.layers import BandNorm

MIN_INPUT_SIZE = 25
"""Minimum bands and frames for a 1 × 1 feature map after the stem and both reductions."""

BLOCKS = (
    inception.InceptionA,
    inception.ReductionA,
    inception.InceptionB,
    inception.ReductionB,
    inception.InceptionC,
)


class Emoception(Classifier):
    """A stem, one of each Inception-v4 block, global average pooling, and one or two heads.

    Maps `(batch, bands, frames)` to embeddings, `(batch, 1536)` at full width, and logits
    `(batch, num_classes)`, or `(batch, num_classes + 2)` if `multitask`.

    Parameters
    ----------
    num_classes
        Number of emotions.
    bands
        Number of mel bands or MFCCs. Batch normalisation standardises each.
    multitask
        True builds the paper's model 2, whose last two logits are the auxiliary task's (neutral,
        non-neutral). False builds model 1.
    width
        Multiplier of every convolution's channel count. The paper's is 1.
    ablated_block
        Name of a class in `BLOCKS` to omit, such as "InceptionA".

    References
    ----------
    Singh, Kumar, Nagar, Tripathi and Yenigalla, "Emoception: an Inception Inspired Efficient
    Speech Emotion Recognition Network".

    Examples
    --------
    >>> network = Emoception(num_classes=4, bands=40, multitask=True).eval()
    >>> network.forward_features(torch.zeros(1, 40, 256)).shape
    torch.Size([1, 1536])
    """

    def __init__(
        self,
        *,
        num_classes: int,
        bands: int,
        multitask: bool = False,
        width: float = 1.0,
        ablated_block: str | None = None,
    ) -> None:
        super().__init__()
        self.num_classes, self.cpu_batch_size = num_classes, math.ceil(4 / width)
        self.standardise = BandNorm(bands)
        stem = inception.Stem(width)
        self.body, channels = nn.Sequential(stem), stem.out_channels
        if ablated_block is not None:
            require_choice(
                "ablated_block", ablated_block, [block_class.__name__ for block_class in BLOCKS]
            )
        for block_class in BLOCKS:
            if block_class.__name__ == ablated_block:
                continue
            block = block_class(channels, width)
            self.body.append(block)
            channels = block.out_channels
        self.dropout = nn.Dropout(0.5)
        self.heads = nn.ModuleList(
            [_make_dense_head(channels, num_classes), _make_dense_head(channels, 2)]
            if multitask
            else [nn.Linear(channels, num_classes)]
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                # With a gain of 1 this is LeCun-normal initialisation: variance 1 / fan-in.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward_features(self, inputs: Tensor) -> Tensor:
        if min(inputs.shape[1:]) < MIN_INPUT_SIZE:
            raise SercoreError(
                f"Emoception needs at least {MIN_INPUT_SIZE} bands and frames, "
                f"not {inputs.shape[1]} bands and {inputs.shape[2]} frames."
            )
        return self.body(self.standardise(inputs)).mean(dim=(2, 3))

    def forward_head(self, features: Tensor) -> Tensor:
        features = self.dropout(features)
        return torch.cat([head(features) for head in self.heads], dim=1)


def _make_dense_head(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, 512, bias=False),
        nn.BatchNorm1d(512),
        nn.ReLU(inplace=True),
        nn.Dropout(0.1),
        nn.Linear(512, out_features),
    )
