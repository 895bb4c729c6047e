"""Divide a convolutional network into consecutive blocks, by tracing one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_IMAGE_SHAPE = 1, 3, 128, 192
"""It is not square, so that the axes of a feature map can be told apart."""


@dataclass
class Block:
    """Consecutive submodules by name, and the height of the feature map that they return."""

    module_names: list[str]
    height: int


@dataclass
class _Call:
    name: str
    input_id: object
    output_id: object = None
    output_shape: Sequence[int] = ()
    children: list["_Call"] = field(default_factory=list)

    @property
    def is_sequential(self) -> bool:
        """Whether this call does nothing but pass each child's output to the next child."""
        produced = [self.input_id, *(child.output_id for child in self.children)]
        consumed = [*(child.input_id for child in self.children), self.output_id]
        return bool(self.children) and None not in produced and produced == consumed


@torch.no_grad()
def trace_blocks(network: Any) -> list[Block]:
    """Return blocks whose composition is a timm model's `forward_features`.

    A block is a convolution or one unit of a stage, with the normalisation, activation and pooling
    that follow it. Raises `ValueError` if `network` has no such form. `network` gains hooks.
    """
    tensors: list[Tensor] = []  # The references keep ids from being reused.

    def identify_tensor(value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        tensors.append(value)
        return id(value), value._version  # An in-place operation increments the version.

    def enter_call(name: str, _: nn.Module, arguments: Any, keywords: Any) -> None:
        is_unary = len(arguments) == 1 and all(value is None for value in keywords.values())
        call = _Call(name, identify_tensor(arguments[0]) if is_unary else None)
        stack[-1].children.append(call)
        stack.append(call)

    def exit_call(_: nn.Module, arguments: Any, output: Any) -> None:
        call = stack.pop()
        call.output_id, call.output_shape = identify_tensor(output), getattr(output, "shape", ())

    for name, module in network.eval().named_modules():
        module.register_forward_pre_hook(partial(enter_call, name), with_kwargs=True)
        module.register_forward_hook(exit_call)
    image = torch.zeros(_IMAGE_SHAPE)
    stack = [root := _Call("", identify_tensor(image))]
    try:
        root.output_id = identify_tensor(network.forward_features(image))
    except (AssertionError, RuntimeError) as error:
        raise ValueError("it requires a fixed input size") from error
    if not root.is_sequential:
        raise ValueError("its layers do not run in sequence")
    blocks: list[Block] = []
    for call in _flatten_stages(root, network):
        shape, weights = call.output_shape, network.get_submodule(call.name).parameters()
        if len(shape) != 4 or not 1.3 < shape[3] / shape[2] <= 2:
            raise ValueError(f"its layer {call.name} returns no (batch, channels, height, width)")
        if not blocks or any(weight.ndim > 1 for weight in weights):
            blocks.append(Block([], shape[2]))
        blocks[-1].module_names.append(call.name)
        blocks[-1].height = shape[2]
    return blocks


def _flatten_stages(call: _Call, network: nn.Module) -> list[_Call]:
    """Return the children of `call`, with each sequential stage replaced by its own children."""
    calls = []
    for child in call.children:
        is_stage = child.is_sequential and _is_container(network.get_submodule(child.name))
        calls += _flatten_stages(child, network) if is_stage else [child]
    return calls


def _is_container(module: nn.Module) -> bool:
    """Return whether `module` is or holds a list of layers, or repeats one type of unit."""
    children = list(module.children())
    has_list = any(isinstance(item, nn.Sequential | nn.ModuleList) for item in (module, *children))
    return has_list or len({*map(type, children)}) == 1
