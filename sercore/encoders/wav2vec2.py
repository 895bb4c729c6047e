"""wav2vec 2.0, WavLM and HuBERT encoders, pooled through forward hooks on transformers' models."""

__lazy_modules__ = ["transformers"]

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from sercore.encoders.base import PARTS, PooledBatch, pool_statistics
from sercore.encoders.checkpoints import Checkpoint
from sercore.errors import SercoreError
from sercore.utils import devices


class Wav2Vec2:
    """An `Encoder` that runs unbatched: padding would affect the normalisation over time."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        # Otherwise transformers warns about the CTC head, which is deliberately not loaded.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model, loading_info = transformers.AutoModel.from_pretrained(
            checkpoint.directory,
            num_hidden_layers=checkpoint.layers[-1],
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(set(loading_info["missing_keys"]) - {"masked_spec_embed"}):
            raise SercoreError(f"{checkpoint.source} lacks weights, such as {missing[0]}.")
        self._model, self._device = model.eval().to(device), device
        self._statistics: dict[str, list[Tensor]] = {part: [] for part in PARTS}
        hidden, inner = self._statistics.values()

        def pool_hidden(module: Any, inputs: Any, output: Any) -> None:
            hidden.append(pool_statistics((output[0] if isinstance(output, tuple) else output)[0]))

        def pool_inner(module: Any, inputs: tuple[Tensor]) -> None:
            inner.append(pool_statistics(inputs[0][0]))

        for layer in model.encoder.layers[checkpoint.layers[0] - 1 :]:
            layer.register_forward_hook(pool_hidden)
            layer.feed_forward.output_dense.register_forward_pre_hook(pool_inner)

    def __call__(self, waveforms: Sequence[Tensor]) -> PooledBatch:
        for statistics in self._statistics.values():
            statistics.clear()
        with torch.inference_mode(), devices.enable_mixed_precision(self._device):
            for waveform in waveforms:
                self._model(waveform[None].to(self._device))
        return {
            part: torch.stack(statistics).unflatten(0, (len(waveforms), -1))
            for part, statistics in self._statistics.items()
        }
