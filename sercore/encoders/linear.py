"""Linear layers for inference, in floating point or with dynamic int8 quantisation."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from sercore.utils import devices

type Linear = Callable[[Tensor], Tensor]

# Without VNNI, the kernel sums pairs of products in int16: 2 * 255 * 64 does not saturate.
_MAX_WEIGHT, _MAX_INPUT = 64, 255
_EPS = 1e-20


def get_weight_dtype(device: torch.device) -> torch.dtype:
    """Return int8 for an x86 CPU with AVX2 but no bfloat16, and otherwise the compute dtype."""
    dtype = devices.get_compute_dtype(device)
    if device.type != "cpu" or dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return dtype
    return torch.int8 if torch.cpu.get_capabilities().get("avx2") else dtype


def make_linear(
    weight: Tensor,
    bias: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    *,
    centre_inputs: bool = False,
) -> Linear:
    """Return a layer on `device` that holds `weight` ``(n_outputs, n_inputs)`` in `dtype`.

    Parameters
    ----------
    centre_inputs
        In int8, multiply each clip's mean frame by the unquantised `weight`, so that rounding the
        weights adds no bias. The inputs have shape ``(n_clips, n_frames, n_inputs)``.
    """
    if dtype == torch.int8:
        layer = Int8Linear(weight, bias)

        def apply_centred(inputs: Tensor) -> Tensor:
            means = inputs.mean(dim=1, keepdim=True)
            # A single matrix product would round differently for each batch size.
            offsets = torch.stack([mean @ weight.T for mean in means.to(weight.dtype)])
            return layer(inputs - means).add_(offsets)

        return apply_centred if centre_inputs else layer
    weight, bias = weight.to(device, dtype), bias.to(device, dtype)
    return lambda inputs: functional.linear(inputs.to(dtype), weight, bias)


class Int8Linear:
    """A linear layer with per-channel int8 weights and per-frame asymmetric uint8 inputs.

    It calls the oneDNN operators to which torchao and `torch.compile` lower quantised models.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        weight = weight.to(torch.float32, copy=True)
        self._scales = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)) / _MAX_WEIGHT + _EPS
        quantised = weight.div_(self._scales[:, None]).round_()
        self._weight = torch.ops.onednn.qlinear_prepack(quantised.to(torch.int8), None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self._bias, self._row_sums = bias.float(), quantised.sum(dim=1) * self._scales

    def __call__(self, inputs: Tensor) -> Tensor:
        minima = inputs.amin(dim=-1, keepdim=True).clamp_(max=0)
        steps = (inputs.amax(dim=-1, keepdim=True) - minima) / (_MAX_INPUT - 1) + _EPS
        # Zero must be exact, or the errors of GELU's many near-zero outputs would add coherently.
        zero_points = (-minima / steps).ceil_()
        # The cast through int16 is vectorised, unlike the direct one.
        quantised = torch.addcmul(zero_points + 0.5, inputs, 1 / steps).short().byte()
        outputs = torch.ops.onednn.qlinear_pointwise(
            quantised, 1.0, 0, self._weight, self._scales, self._zero_points, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return outputs.addcmul_(zero_points, self._row_sums, value=-1).mul_(steps).add_(self._bias)
