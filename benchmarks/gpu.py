"""Whisper's embeddings on CUDA, compared with transformers' padded and batched call."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import WhisperFeatureExtractor, WhisperModel

from benchmarks.clips import get_corpus_name
from benchmarks.timing import Measurement, format_comparison
from sercore import load_corpus
from sercore.audio import SAMPLE_RATE, Waveform, load_audio
from sercore.encoders.checkpoints import Checkpoint, find_checkpoint
from sercore.encoders.encoding import encode_waveforms, load_encoder
from sercore.encoders.presets import PRESETS
from sercore.utils import devices

type Embedder = Callable[[list[Waveform]], NDArray[np.floating]]
"""Returns each layer's mean and standard deviation, `(n_clips, n_layers, 2 * width)`."""

_CLIP_COUNT, _PEER_BATCH_SIZE = 960, 32


def load_with_sercore(checkpoint: Checkpoint, device: torch.device) -> Embedder:
    encode = partial(encode_waveforms, load_encoder(checkpoint, device), device=device)
    return lambda waveforms: np.stack([embedding["hidden"] for embedding in encode(waveforms)])


def load_with_transformers(checkpoint: Checkpoint, device: torch.device) -> Embedder:
    """Use sercore's layers and precision, and compute the spectrograms on `device` too."""
    dtype = devices.get_compute_dtype(device)
    encoder = WhisperModel.from_pretrained(checkpoint.directory, dtype=dtype).encoder
    del encoder.layers[checkpoint.layers[-1] :]
    encoder.set_submodule("layer_norm", torch.nn.Identity())
    encoder.to(device)
    extractor = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)

    @torch.inference_mode()
    def embed_batch(waveforms: tuple[Waveform, ...]) -> torch.Tensor:
        inputs = extractor(
            list(waveforms), sampling_rate=SAMPLE_RATE, return_tensors="pt", device=device.type
        ).input_features
        hidden = encoder(inputs.to(device, dtype), output_hidden_states=True).hidden_states
        lengths = [len(waveform) // 320 for waveform in waveforms]
        layers = torch.stack([hidden[layer][:, : max(lengths)] for layer in checkpoint.layers], 1)
        statistics = (
            torch.std_mean(clip[:, :length].float(), dim=1)
            for clip, length in zip(layers, lengths, strict=True)
        )
        return torch.stack([torch.cat([mean, std], dim=1) for std, mean in statistics])

    return lambda waveforms: (
        torch.cat([*map(embed_batch, batched(waveforms, _PEER_BATCH_SIZE))]).cpu().numpy()
    )


def measure_embedder(
    embed: Embedder, waveforms: list[Waveform]
) -> Measurement[NDArray[np.floating]]:
    """Time the second of two calls. The memory is the device's peak."""
    embed(waveforms)
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    embeddings = embed(waveforms)
    seconds = time.perf_counter() - start
    return Measurement(seconds, torch.cuda.max_memory_allocated() / 1e9, embeddings)


def run_benchmarks(directory: Path) -> Iterator[str]:
    if not torch.cuda.is_available():
        yield "Skipped: there is no CUDA device."
        return
    device = devices.select_device("cuda")
    paths = np.resize(load_corpus(get_corpus_name()).path.to_numpy(), _CLIP_COUNT)
    waveforms = [load_audio(path, sample_rate=SAMPLE_RATE, trim=True) for path in paths]
    mean_seconds = np.mean([*map(len, waveforms)]) / SAMPLE_RATE
    for preset, (name,) in PRESETS.items():
        actual, baseline = (
            measure_embedder(load(find_checkpoint(name), device), waveforms)
            for load in (load_with_sercore, load_with_transformers)
        )
        correlation = np.corrcoef(actual.result.ravel(), baseline.result.ravel())[0, 1]
        title = f"`{preset}` embeddings of {len(paths)} decoded clips of {mean_seconds:.1f} s"
        check = f"The embeddings' correlation is {correlation:.3f}."
        yield format_comparison(title, actual, "transformers", baseline, target=10, check=check)
