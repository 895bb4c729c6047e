"""Working copies of a network, whose layers are replaced by faster ones with the same outputs.

The networks themselves stay as their papers define them, and so do their stored weights. A user's
plain module is copied unchanged, since it may depend on the memory format, as `Tensor.view` does.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sercore.models import inception
from sercore.models.base import ModuleClassifier
from sercore.models.convolutions import Im2colConv2d, WinogradConv2d
from sercore.utils import devices

_SEQUENTIAL_TIMM_BLOCKS = {
    "timm.layers.conv_bn_act.ConvNormAct",
    "timm.models._efficientnet_blocks.DepthwiseSeparableConv",
    "timm.models._efficientnet_blocks.InvertedResidual",
    "timm.models.densenet.DenseLayer",
    "timm.models.resnet.BasicBlock",
    "timm.models.resnet.Bottleneck",
}
"""In these, as in `nn.Sequential`, a convolution's output goes only to the next child."""


def copy_for_training[N: nn.Module](network: N, device: torch.device) -> N:
    """Return a copy of `network` on `device`, whose `state_dict` has the same keys and shapes."""
    if isinstance(network, ModuleClassifier):
        return copy.deepcopy(network).to(device)
    replica = devices.copy_to_device(network, device)
    _replace_modules(replica, _pool_before_projection)
    if _is_float32_cpu(device):
        _replace_modules(replica, _select_convolution)
        _replace_modules(replica, _fuse_projections)
    return replica


def copy_for_inference[N: nn.Module](network: N, device: torch.device) -> N:
    """Return a frozen copy of `network` on `device`, with batch normalisation folded away."""
    if isinstance(network, ModuleClassifier):
        return copy.deepcopy(network).to(device).eval().requires_grad_(False)
    replica = devices.copy_to_device(network, device).eval().requires_grad_(False)
    for module in list(replica.modules()):
        _fold_batch_norm(module)
    _replace_modules(replica, _pool_before_projection)
    if _is_float32_cpu(device):
        _replace_modules(replica, _select_convolution)
    return replica


class _FusedParallel(nn.Module):
    """An Inception block that runs its branches' first 1 × 1 convolutions as a single one."""

    def __init__(self, block: inception.Parallel) -> None:
        super().__init__()
        self.branches = block.branches

    def forward(self, inputs: Tensor) -> Tensor:
        branches = [_list_layers(branch) for branch in self.branches]
        weights = [layers[0].weight for layers in branches if _is_projection(layers[0])]
        fused = functional.conv2d(inputs, torch.cat(weights))
        projections, outputs = iter(fused.split([*map(len, weights)], dim=1)), []
        for first, *layers in branches:
            activations = next(projections) if _is_projection(first) else first(inputs)
            activations = activations.contiguous(memory_format=torch.channels_last)
            for layer in layers:
                activations = layer(activations)
            outputs.append(activations)
        return torch.cat(outputs, dim=1)


def _fuse_projections(module: nn.Module) -> nn.Module:
    if not isinstance(module, inception.Parallel) or not _has_forward(module, inception.Parallel):
        return module
    count = sum(_is_projection(_list_layers(branch)[0]) for branch in module.branches)
    return _FusedParallel(module) if count > 1 else module


def _select_convolution(module: nn.Module) -> nn.Module:
    if type(module) is nn.Conv2d:
        for algorithm in (WinogradConv2d, Im2colConv2d):
            if algorithm.is_supported(module):
                return algorithm(module)
    return module


def _pool_before_projection(module: nn.Module) -> nn.Module:
    """Swap a DenseNet transition's 1 × 1 convolution and average pool, which commute."""
    if _get_class_name(module) != "timm.models.densenet.DenseTransition":
        return module
    children = OrderedDict(module.named_children())
    children.move_to_end("conv")
    return nn.Sequential(children).train(module.training)


def _fold_batch_norm(module: nn.Module) -> None:
    """Fold each child that is a batch normalisation into the convolution before it, in place."""
    is_timm_block = _get_class_name(module) in _SEQUENTIAL_TIMM_BLOCKS
    if not is_timm_block and not _has_forward(module, nn.Sequential):
        return
    children: list[tuple[str, Any]] = list(module._modules.items())  # Keeps repeated layers.
    for (convolution_name, convolution), (norm_name, norm) in pairwise(children):
        has_activation = _get_class_name(norm) == "timm.layers.norm_act.BatchNormAct2d"
        is_norm = has_activation or type(norm) is nn.BatchNorm2d
        if type(convolution) is nn.Conv2d and is_norm and norm.track_running_stats:
            setattr(module, convolution_name, nn.utils.fuse_conv_bn_eval(convolution, norm))
            setattr(module, norm_name, norm.act if has_activation else nn.Identity())


def _replace_modules(network: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    for name, child in network.named_children():
        _replace_modules(child, replace)
        setattr(network, name, replace(child))


def _list_layers(module: Any) -> list[Any]:
    """Flatten nested `nn.Sequential` modules."""
    if not _has_forward(module, nn.Sequential):
        return [module]
    return [layer for child in module for layer in _list_layers(child)]


def _has_forward(module: nn.Module, base: type[nn.Module]) -> bool:
    """Return whether `module` runs the `forward` of `base`, and not an override."""
    return type(module).forward is base.forward


def _is_projection(layer: nn.Module) -> bool:
    """Return whether `layer`, from an `inception.Branch`, is a 1 × 1 convolution of stride 1."""
    return type(layer) is nn.Conv2d and layer.kernel_size == layer.stride == (1, 1)


def _is_float32_cpu(device: torch.device) -> bool:
    return device.type == "cpu" and devices.get_compute_dtype(device) == torch.float32


def _get_class_name(module: object) -> str:
    """Return the qualified name, which identifies a class of timm without importing timm."""
    return f"{type(module).__module__}.{type(module).__name__}"
