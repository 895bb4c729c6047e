"""The registry of ImageNet backbones, and the committees that MCIL forms from them."""

__lazy_modules__ = ["sercore.models.tracing", "timm", "torch"]

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import timm
import torch

from sercore.errors import SercoreError, UnavailableError, require_choice
from sercore.models.tracing import trace_blocks
from sercore.models.weights import HubWeights, TorchvisionWeights

type Layers = list[torch.nn.Module]

DEPTHS = ("head", "adapter", "middle", "whole")


@dataclass(frozen=True)
class Backbone:
    """An ImageNet network, and the indices at which its layers are split for fine-tuning.

    Attributes
    ----------
    weights
        The architecture and the source of its pretrained weights.
    layers
        Maps the network to its layers in order, from the image to the penultimate-layer embedding.
    middle_slice
        `(start, stop)` of the trainable layers at depth "middle". Layers from `stop` are dropped.
        At depths "head" and "adapter", all layers before `stop` are frozen.
    whole_start
        Index of the first trainable layer at depth "whole", which drops no layer.
    mean, std
        Per-channel input normalisation of the pretrained weights.
    """

    weights: HubWeights | TorchvisionWeights
    layers: Callable[[Any], Layers]
    middle_slice: tuple[int, int]
    whole_start: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def count_frozen_layers(self, depth: str) -> int:
        """Return the index of the first layer that is not frozen at `depth`, one of `DEPTHS`."""
        require_choice("depth", depth, DEPTHS)
        start, stop = self.middle_slice
        return {"whole": self.whole_start, "middle": start}.get(depth, stop)


def _append_global_pool(*layers: "torch.nn.Module") -> Layers:
    return [*layers, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]


def _list_resnet_layers(network: Any) -> Layers:
    blocks = chain(network.layer1, network.layer2, network.layer3, network.layer4)
    return _append_global_pool(network.conv1, network.bn1, network.act1, network.maxpool, *blocks)


def _list_mobilenet_layers(network: Any) -> Layers:
    blocks = chain(*network.blocks)
    return _append_global_pool(
        network.conv_stem, network.bn1, *blocks, network.conv_head, network.bn2
    )


def _list_inception_layers(network: Any) -> Layers:
    return _append_global_pool(*list(network.children())[:-3])


def _list_feature_layers(network: Any) -> Layers:
    return _append_global_pool(*network.features)


def _list_feature_and_dense_layers(network: Any) -> Layers:
    return [*network.features, network.avgpool, torch.nn.Flatten(), *network.classifier[:-1]]


def _list_timm_vgg_layers(network: Any) -> Layers:
    """Restore the original VGG classifier, which timm runs as convolutions without dropout."""
    layers = [*network.features, torch.nn.AdaptiveAvgPool2d(7), torch.nn.Flatten()]
    for convolution in (network.pre_logits.fc1, network.pre_logits.fc2):
        weight = convolution.weight.detach().flatten(1)
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        linear.weight, linear.bias = torch.nn.Parameter(weight), convolution.bias
        layers += [linear, torch.nn.ReLU(inplace=True), torch.nn.Dropout(0.5)]
    return layers


def _list_traced_layers(blocks: Sequence[Sequence[str]], network: Any) -> Layers:
    return _append_global_pool(
        *(torch.nn.Sequential(*map(network.get_submodule, names)) for names in blocks)
    )


BACKBONES = {
    "resnet18": Backbone(
        HubWeights("resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        _list_resnet_layers, middle_slice=(9, 10), whole_start=10,
    ),
    "resnet34": Backbone(
        HubWeights("resnet34.tv_in1k", "1b7b21cca82ff974d341713f777bf740c2db38c4"),
        _list_resnet_layers, middle_slice=(13, 14), whole_start=17,
    ),
    "resnet50": Backbone(
        HubWeights("resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
        _list_resnet_layers, middle_slice=(13, 14), whole_start=17,
    ),
    "densenet121": Backbone(
        HubWeights("densenet121.tv_in1k", "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"),
        _list_feature_layers, middle_slice=(6, 7), whole_start=9,
    ),
    "vgg16": Backbone(
        HubWeights("vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
        _list_timm_vgg_layers, middle_slice=(24, 26), whole_start=32,
    ),
    "mobilenet_v2": Backbone(
        HubWeights("mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481"),
        _list_mobilenet_layers, middle_slice=(11, 13), whole_start=15,
    ),
    "inception_v3": Backbone(
        HubWeights("inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c"),
        _list_inception_layers, middle_slice=(11, 12), whole_start=15,
        mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5),
    ),
    "vgg11": Backbone(
        TorchvisionWeights("vgg11", "VGG11_Weights.IMAGENET1K_V1"),
        _list_feature_and_dense_layers, middle_slice=(16, 18), whole_start=22,
    ),
    "squeezenet1_1": Backbone(
        TorchvisionWeights("squeezenet1_1", "SqueezeNet1_1_Weights.IMAGENET1K_V1"),
        _list_feature_layers, middle_slice=(9, 10), whole_start=9,
    ),
    "alexnet": Backbone(
        TorchvisionWeights("alexnet", "AlexNet_Weights.IMAGENET1K_V1"),
        _list_feature_and_dense_layers, middle_slice=(8, 10), whole_start=14,
    ),
}  # fmt: skip

_PAPER = [
    "resnet34", "vgg11", "squeezenet1_1", "densenet121", "alexnet", "mobilenet_v2", "inception_v3",
]  # fmt: skip
_HUB = ["resnet34", "densenet121", "mobilenet_v2", "vgg16", "inception_v3", "resnet18", "resnet50"]

COMMITTEES = {
    f"{family}-{size}": names[:size]
    for family, names in {"hub": _HUB, "paper": _PAPER}.items()
    for size in (3, 5, 7)
}


def is_backbone_name(name: object) -> bool:
    """Return whether `get_backbone` recognises `name`, without downloading anything."""
    return isinstance(name, str) and (name in BACKBONES or _parse_timm_name(name) is not None)


def get_backbone(name: str) -> Backbone:
    """Return an entry of `BACKBONES`, or else a timm model with an automatic split.

    A timm model is named `architecture[.tag][@revision]`, optionally after `timm/`. At depth
    "whole" its last stage is trainable. The other depths split it at the middle block of the
    stage before, where a stage is the blocks with one output resolution.
    """
    _require_backbone_name(name)
    return BACKBONES.get(name) or _create_timm_backbone(name)


def pin_revision(name: str) -> str:
    """Return a name for `get_backbone` that always gives the weights that `name` gives now."""
    return name if name in BACKBONES else str(get_backbone(name).weights).removeprefix("timm/")


def _require_backbone_name(name: object) -> None:
    if not is_backbone_name(name):
        raise SercoreError(
            f"Unknown backbone {name!r}. Choose from: {', '.join(BACKBONES)}; or give a timm "
            "model with pretrained weights, such as 'convnext_atto.d2_in1k'."
        )


def _parse_timm_name(name: str) -> HubWeights | None:
    match = re.fullmatch(r"(?:timm/)?(\w[\w.-]*)(?:@([\w.-]+))?", name)
    if not match or not timm.is_model(match[1]):
        return None
    try:
        repository = timm.models.get_pretrained_cfg_value(match[1], "hf_hub_id") or ""
    except RuntimeError:  # An unknown tag.
        return None
    if not repository.startswith("timm/"):
        return None
    return HubWeights(repository.removeprefix("timm/"), match[2] or "main")


@cache
def _create_timm_backbone(name: str) -> Backbone:
    weights = _parse_timm_name(name)
    assert weights is not None
    with torch.random.fork_rng([]):
        network: Any = weights.create_network()
    try:
        blocks = trace_blocks(network)
        heights = [block.height for block in blocks]
        if len(stage_heights := sorted(set(heights))) < 3:
            raise ValueError("it has fewer than 3 stages")
    except ValueError as error:
        raise SercoreError(
            f"Cannot split {name} into frozen and trainable layers: {error}. Choose a "
            "convolutional architecture, such as ResNet, EfficientNet, RegNet or ConvNeXt."
        ) from error
    try:
        weights = weights.resolve_revision()
    except (OSError, RuntimeError) as error:
        raise _make_download_error(name, weights, error) from error
    whole_start = heights.index(stage_heights[0])
    middle = (heights.index(stage_heights[1]) + whole_start) // 2
    return Backbone(
        weights, partial(_list_traced_layers, [block.module_names for block in blocks]),
        middle_slice=(middle, middle + 1), whole_start=whole_start,
        mean=tuple(network.pretrained_cfg["mean"]), std=tuple(network.pretrained_cfg["std"]),
    )  # fmt: skip


def _make_download_error(name: str, weights: object, error: Exception) -> UnavailableError:
    return UnavailableError(
        f"Could not fetch the ImageNet weights of {name} ({weights}): {error} "
        "Connect to the internet once, or choose another committee."
    )


def resolve_committee(committee: str | Sequence[str]) -> list[str]:
    """Return the backbone names of a preset, a list of names, or comma-separated names.

    Examples
    --------
    >>> resolve_committee("paper-3")
    ['resnet34', 'vgg11', 'squeezenet1_1']
    """
    names = list_member_names(committee)
    for name in names:
        _require_backbone_name(name)
    return names


def list_member_names(committee: str | Sequence[str]) -> list[str]:
    """Return the names in a preset, a list, or a comma-separated string, of any kind of member."""
    if isinstance(committee, str) and "," in committee:
        committee = [name.strip() for name in committee.split(",")]
    if not isinstance(committee, list | tuple):
        require_choice("committee", committee, COMMITTEES)
        return list(COMMITTEES[str(committee)])
    are_strings = all(isinstance(name, str) for name in committee)
    if not are_strings or len(committee) < 2 or len(set(committee)) < len(committee):
        raise SercoreError(
            f"committee must have at least 2 names and no duplicates, not {committee!r}."
        )
    return list(committee)


def load_pretrained(name: str) -> "torch.nn.Module":
    """Return the backbone `name` with its ImageNet weights, in evaluation mode.

    Raises
    ------
    UnavailableError
        If the weights are not cached and cannot be downloaded.
    """
    weights = get_backbone(name).weights
    try:
        state_dict = weights.fetch_state_dict()
    except (OSError, RuntimeError) as error:
        raise _make_download_error(name, weights, error) from error
    # The meta device skips initialisation, but other models may have buffers that are not stored.
    with torch.random.fork_rng([]), torch.device("meta" if name in BACKBONES else "cpu"):
        network = weights.create_network()
    # Inception-v3's checkpoint also holds an auxiliary classifier, which is not built.
    network.load_state_dict({key: state_dict[key] for key in network.state_dict()}, assign=True)
    return network.eval()
