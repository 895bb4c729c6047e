"""Whisper's encoder, without the cost of padding each clip to 30 seconds.

Whisper was trained on padded input only, and its upper layers degrade without the padding. The
attention keys and values of 30 seconds of silence are therefore computed once and cached. A clip's
frames attend to each other and to a `SilenceCache` in place of the padded positions.
"""

__lazy_modules__ = ["librosa"]

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, islice
from pathlib import Path

import librosa
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from sercore.audio import SAMPLE_RATE
from sercore.encoders.base import PARTS, PooledBatch, pool_statistics
from sercore.encoders.batching import (
    get_batch_seconds,
    group_by_length,
    limit_threads,
    map_in_threads,
)
from sercore.encoders.checkpoints import Checkpoint, find_weight_files
from sercore.encoders.linear import Linear, get_weight_dtype, make_linear
from sercore.encoders.silence import SilenceCache, find_sink_forming_layers
from sercore.errors import SercoreError
from sercore.utils.cache import get_or_create_entry, make_cache_key

type AttentionFunction = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Maps a layer index, queries, keys and values to the attention output."""

_N_FFT, _HOP_LENGTH = 400, 160
# Whisper maps 80 dB onto a range of 2. Every clip is normalised to the same peak.
_PEAK, _FLOOR = 1.25, -0.75
_LENGTH_MULTIPLE, _MAX_LENGTH_RATIO = 3200, 1.5  # Ten frames, which divide 30 seconds.
# cuDNN is excluded because it compiles a kernel for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Whisper:
    """An `Encoder` for a Whisper checkpoint.

    Parameters
    ----------
    is_exact
        Compute in float32 and attend to every padded position, as a reference for the default.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, *, is_exact: bool = False
    ) -> None:
        self._layers, self._device, self._is_exact = checkpoint.layers, device, is_exact
        self._head_count = checkpoint.config["encoder_attention_heads"]
        self._mel_count = checkpoint.config["num_mel_bins"]
        self._dtype = torch.float32 if is_exact else get_weight_dtype(device)
        weights = dict(_read_weights(checkpoint))
        if "embed_positions.weight" not in weights:
            raise SercoreError(f"{checkpoint.source} does not hold a Whisper encoder's weights.")
        self._parameters = {
            name: tensor.to(device, torch.float32)
            for name, tensor in weights.items()
            if "layer_norm" in name or "embed_positions" in name
        }
        self._linears = dict(_make_linears(weights, self._layers[-1], device, self._dtype))
        settings = str(checkpoint), device.type, self._dtype, is_exact
        key = make_cache_key("encoders", Whisper, settings)
        # Rounding to int8 amplifies last-bit differences between thread counts.
        with limit_threads(1 if self._dtype == torch.int8 else torch.get_num_threads()):
            path = get_or_create_entry(f"{key}.safetensors", self._write_constants)
        constants = safetensors.torch.load_file(path, device=str(device))
        self._mel_filters = constants["mel"]
        self._silence = [
            SilenceCache(*(constants[f"{layer}.{field}"] for field in SilenceCache._fields))
            for layer in range(self._layers[-1])
        ]

    def __call__(self, waveforms: Sequence[Tensor]) -> PooledBatch:
        lengths = [_round_up_length(len(waveform)) for waveform in waveforms]
        # Rounding to int8 amplifies last-bit differences, so a clip's padding must not vary.
        max_ratio = 1 if self._dtype == torch.int8 else _MAX_LENGTH_RATIO
        seconds = get_batch_seconds(self._device)
        groups = group_by_length(lengths, seconds * SAMPLE_RATE, max_ratio)
        # Each clip gets a copy of the silence, so very short clips are limited in number too.
        batches = [
            [waveforms[index] for index in indices]
            for group in groups
            for indices in batched(group, seconds)
        ]
        with sdpa_kernel(_BACKENDS):
            outputs = map_in_threads(self._encode_batch, batches, self._device)
        order = torch.tensor([index for group in groups for index in group]).argsort()
        return {part: torch.cat([output[part] for output in outputs])[order] for part in PARTS}

    @torch.inference_mode()
    def _encode_batch(self, waveforms: list[Tensor]) -> PooledBatch:
        """Encode `waveforms` as one padded batch. Masks keep the padding out of every result."""
        log_mel, mel_mask = self._compute_log_mel(waveforms)
        hidden, mask = self._embed_frames(log_mel, mel_mask), mel_mask[:, ::2]
        activations = self._run_layers(
            hidden, lambda layer, *inputs: self._silence[layer].attend(*inputs, mask)
        )
        pool = partial(pool_statistics, mask=mask)
        layers = [[*map(pool, parts)] for parts in islice(activations, self._layers[0] - 1, None)]
        return {
            name: torch.stack(part, dim=1)
            for name, part in zip(PARTS, zip(*layers, strict=True), strict=True)
        }

    def _compute_log_mel(self, waveforms: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return log-mel spectrograms ``(n_clips, n_frames, n_mels)``, and their frames' mask.

        Each is relative to its peak, which makes it gain-invariant.
        """
        margins = _N_FFT // 2, _N_FFT // 2
        centred = [functional.pad(waveform[None], margins, "reflect")[0] for waveform in waveforms]
        samples = pad_sequence(centred, batch_first=True).to(self._device)
        longest = max(map(len, waveforms))
        samples = functional.pad(samples, (0, _round_up_length(longest) - longest))
        frames = samples.unfold(1, _N_FFT, _HOP_LENGTH)[:, :-1]
        lengths = torch.tensor([len(waveform) // _HOP_LENGTH for waveform in waveforms])
        mask = (torch.arange(frames.shape[1]) < lengths[:, None]).to(self._device)
        spectra = torch.fft.rfft(frames * torch.hann_window(_N_FFT, device=self._device))
        power = spectra.real.square() + spectra.imag.square()
        log_mel = (power @ self._mel_filters.T * mask[..., None]).clamp_(min=1e-20).log10_()
        peaks = log_mel.amax(dim=(1, 2), keepdim=True)
        return ((log_mel - peaks) / 4 + _PEAK).clamp_(min=_FLOOR), mask

    def _embed_frames(self, features: Tensor, mask: Tensor) -> Tensor:
        """Apply the two convolutions, as linear layers on three adjacent frames."""
        for name, stride in (("conv1", 1), ("conv2", 2)):
            padded = functional.pad(features * mask[..., None], (0, 0, 1, 1))
            features = functional.gelu(
                self._linears[name](padded.unfold(1, 3, stride).mT.flatten(2))
            )
        return features + self._parameters["embed_positions.weight"][: features.shape[1]]

    def _run_layers(
        self, hidden: Tensor, attend: AttentionFunction
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's hidden and inner activations ``(n_clips, n_frames, n_dims)``."""
        for layer in range(self._layers[-1]):
            name = f"layers.{layer}"
            normed = self._apply_layer_norm(f"{name}.self_attn_layer_norm", hidden)
            projected = self._linears[f"{name}.self_attn.qkv_proj"](normed)
            heads = projected.unflatten(2, (3, self._head_count, -1)).permute(2, 0, 3, 1, 4)
            attended = attend(layer, *heads).transpose(1, 2).flatten(2)
            hidden = hidden + self._linears[f"{name}.self_attn.out_proj"](attended)
            normed = self._apply_layer_norm(f"{name}.final_layer_norm", hidden)
            inner = functional.gelu(self._linears[f"{name}.fc1"](normed))
            hidden = hidden + self._linears[f"{name}.fc2"](inner)
            yield hidden, inner

    def _apply_layer_norm(self, name: str, inputs: Tensor) -> Tensor:
        weight, bias = self._parameters[f"{name}.weight"], self._parameters[f"{name}.bias"]
        return functional.layer_norm(inputs, weight.shape, weight, bias)

    @torch.inference_mode()
    def _write_constants(self, path: Path) -> None:
        """Write the mel filter bank, and each layer's `SilenceCache`."""
        mel = librosa.filters.mel(sr=SAMPLE_RATE, n_fft=_N_FFT, n_mels=self._mel_count)
        constants = {"mel": torch.from_numpy(mel)}

        projections = []

        def attend_and_record(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            projections.append((query[0], key[0], value[0]))
            return functional.scaled_dot_product_attention(query, key, value)

        shape = 1, 2 * len(self._parameters["embed_positions.weight"]), self._mel_count
        log_mel = torch.full(shape, _FLOOR, device=self._device)
        hidden = self._embed_frames(log_mel, torch.ones_like(log_mel[..., 0]))
        layers = self._run_layers(hidden, attend_and_record)
        exact_layers = find_sink_forming_layers([states[0] for states, _ in layers])
        for layer, tensors in enumerate(projections):
            is_exact = self._is_exact or layer in exact_layers
            silence = SilenceCache.from_positions(*tensors, is_exact=is_exact)
            for field, tensor in silence._asdict().items():
                constants[f"{layer}.{field}"] = tensor.contiguous().cpu()
        safetensors.torch.save_file(constants, path)


def _round_up_length(sample_count: int) -> int:
    return sample_count + -sample_count % _LENGTH_MULTIPLE


def _read_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Yield the encoder's tensors up to the last pooled layer, skipping the decoder's."""
    for path in find_weight_files(checkpoint.directory):
        with safetensors.safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not iterable)
                submodule, _, name = key.removeprefix("model.").partition(".")
                layer = int(name.split(".")[1]) if name.startswith("layers.") else 0
                if submodule == "encoder" and layer < checkpoint.layers[-1]:
                    yield name, file.get_tensor(key)


def _make_linears(
    weights: dict[str, Tensor], layer_count: int, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, Linear]]:
    """Yield the convolutions and projections, with each layer's query, key and value fused."""
    float_dtype = dtype if dtype.is_floating_point else torch.float32
    for name, kernel_dtype in (("conv1", float_dtype), ("conv2", dtype)):
        kernel, bias = weights[f"{name}.weight"].mT.flatten(1), weights[f"{name}.bias"]
        yield name, make_linear(kernel, bias, device, kernel_dtype, centre_inputs=True)
    for layer in range(layer_count):
        prefix = f"layers.{layer}.self_attn"
        weight = torch.cat([weights[f"{prefix}.{kind}_proj.weight"] for kind in "qkv"])
        query_bias, value_bias = (weights[f"{prefix}.{kind}_proj.bias"] for kind in "qv")
        bias = torch.cat([query_bias, torch.zeros_like(query_bias), value_bias])
        yield f"{prefix}.qkv_proj", make_linear(weight, bias, device, dtype)
        for name in (f"{prefix}.out_proj", f"layers.{layer}.fc1", f"layers.{layer}.fc2"):
            weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
            # GELU's outputs have a mean that is large relative to their variation.
            yield name, make_linear(weight, bias, device, dtype, centre_inputs=name.endswith("fc2"))
