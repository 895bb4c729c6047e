"""Saliency maps over time and frequency.

A cell's value is its contribution to the log-odds of the predicted class. Row 0 is the lowest band.
"""

from collections.abc import Callable, Iterator
from itertools import batched, chain, product
from typing import Any

import librosa
import numpy as np
import scipy.special
import torch
from numpy.typing import NDArray
from torch.nn import functional

from sercore.audio import Waveform
from sercore.audio.features import KINDS, FeatureSettings, make_feature_settings
from sercore.audio.windowing import (
    ClipWindows,
    batch_windows,
    find_window_starts,
    group_by_clip,
    merge_windows,
)
from sercore.models.base import Classifier, pool_windows
from sercore.models.optimisation import copy_for_inference
from sercore.utils import devices
from sercore.utils.cache import get_or_compute_array, make_cache_key
from sercore.utils.object_hashing import UncacheableError, hash_object

_BATCH_SIZE = 32
_TILE_ROWS, _TILE_COLUMNS = 4, 6
_MAX_STORED_WINDOWS = 4
_OCCLUSION_BATCH_SAMPLES = 2**23


def compute_gradient_maps(
    network: Classifier,
    layer: str,
    inputs: ClipWindows,
    rows: NDArray[np.int64],
    *,
    device: torch.device,
) -> NDArray[np.float32]:
    """Compute gradient × (input − baseline) at the input of a layer, summed over channels.

    The result is cached, unless `hash_object` rejects `network`.

    Parameters
    ----------
    layer
        Name of a submodule of `network`.
    inputs, rows
        The windows of all clips, and the indices of the clips to explain. The baseline is each
        band's mean activation over `rows`.

    Returns
    -------
    numpy.ndarray
        Shape `(n_rows, height, width)` if every clip of `inputs` is one window, and otherwise
        `(n_rows, n_windows, height, width)`, for `align_window_maps`.
    """
    clips = [inputs[row] for row in rows]
    stored_count = min(max(map(len, inputs)), _MAX_STORED_WINDOWS)

    def compute_maps() -> NDArray[np.float32]:
        maps = _compute_window_maps(copy_for_inference(network, device), layer, clips, device)
        if stored_count == 1:
            return maps
        packed = np.zeros((len(clips), stored_count, *maps.shape[1:]), np.float32)
        for index, clip_maps in enumerate(group_by_clip(maps, [*map(len, clips)])):
            count = min(len(clip_maps), stored_count)
            packed[index, :count] = _resample_maps(clip_maps, count, clip_maps.shape[2])
        return packed

    try:
        network_hash = hash_object(network)
    except UncacheableError:
        return compute_maps()
    settings = layer, stored_count, devices.describe_compute_environment(device)
    key = make_cache_key("maps", compute_gradient_maps, network_hash, clips, settings)
    return get_or_compute_array(key, len(clips), lambda: [compute_maps()])


def _compute_window_maps(
    network: Classifier, layer: str, clips: list[NDArray[Any]], device: torch.device
) -> NDArray[np.float32]:
    """Return maps `(n_windows, height, width)`. `network` is on `device`, and gains a hook."""
    window_counts, captured = [*map(len, clips)], []

    def capture_input(module: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        captured.append(arguments[0].detach().requires_grad_())
        return captured[-1].clone()  # The layer may modify its input in place.

    def embed_windows() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for batch in batch_windows(clips, _BATCH_SIZE):
            with devices.enable_mixed_precision(device):
                embeddings = network.forward_features(torch.from_numpy(batch).to(device).float())
            yield captured.pop(), embeddings.float()

    network.get_submodule(layer).register_forward_pre_hook(capture_input)
    with torch.no_grad():
        band_sums, batches = zip(
            *(
                (activations.float().mean(dim=3, keepdim=True).sum(dim=0), embeddings)
                for activations, embeddings in embed_windows()
            ),
            strict=True,
        )
    baseline = sum(band_sums) / sum(window_counts)
    # Backpropagate through the head first, so that no graph spans all windows of a long clip.
    window_embeddings = torch.cat(batches).requires_grad_()
    logits = network.forward_head(pool_windows(window_embeddings, window_counts))
    logits = logits[:, : network.num_classes]
    top_logit, predicted = logits.max(dim=1, keepdim=True)
    log_odds = top_logit - logits.scatter(1, predicted, -torch.inf).logsumexp(dim=1, keepdim=True)
    (head_gradients,) = torch.autograd.grad(log_odds.sum(), window_embeddings)
    maps = []
    for (activations, embeddings), head_gradient in zip(
        embed_windows(), head_gradients.split(_BATCH_SIZE), strict=True
    ):
        (gradient,) = torch.autograd.grad(embeddings, activations, head_gradient)
        deviation = activations.detach().float() - baseline
        maps.append((gradient * deviation).sum(dim=1).cpu().numpy())
    return np.concatenate(maps)


def align_window_maps(
    maps: NDArray[np.floating], *, frame_count: int, window_frames: int
) -> NDArray[np.float32]:
    """Resample a clip's maps `(n_windows, height, width)` to `(height, frame_count)`."""
    window_count = len(find_window_starts(frame_count, window_frames))
    windows = _resample_maps(maps[:window_count], window_count, window_frames)
    return merge_windows(windows, frame_count)


def _resample_maps(
    maps: NDArray[np.floating], window_count: int, window_frames: int
) -> NDArray[np.float32]:
    """Concatenate `maps` in time, and resample to `(window_count, height, window_frames)`."""
    image = torch.from_numpy(np.hstack(list(maps))).float()[None, None]
    size = maps.shape[1], window_count * window_frames
    resampled = functional.interpolate(image, size, mode="bilinear", antialias=True)[0, 0]
    return torch.stack(resampled.split(window_frames, dim=1)).numpy()


def compute_occlusion_map(
    predict_proba: Callable[[list[Waveform]], NDArray[np.float64]], waveform: Waveform
) -> tuple[int, NDArray[np.float32]]:
    """Measure the drop in the predicted class's log-odds when each time-frequency tile is zeroed.

    Parameters
    ----------
    predict_proba
        Maps waveforms to probabilities `(n_waveforms, n_classes)`.
    waveform
        Mono audio at 16 kHz.

    Returns
    -------
    predicted : int
        Index of the class predicted for `waveform`.
    saliency : numpy.ndarray
        Shape `(4, 6)`: mel-spaced frequency bands by equal time intervals.
    """
    settings = KINDS["spectrogram"]
    spectrum = librosa.stft(waveform, n_fft=settings.window, hop_length=settings.hop)
    frequencies = librosa.fft_frequencies(sr=settings.sample_rate, n_fft=settings.window)
    edges = librosa.mel_frequencies(_TILE_ROWS + 1, fmax=settings.sample_rate / 2)[1:-1]
    tile_rows = np.searchsorted(edges, frequencies)[:, np.newaxis]
    tile_columns = np.arange(spectrum.shape[1]) * _TILE_COLUMNS // spectrum.shape[1]
    occluded = (
        librosa.istft(
            spectrum * ((tile_rows != row) | (tile_columns != column)),
            hop_length=settings.hop,
            length=len(waveform),
        )
        for row, column in product(range(_TILE_ROWS), range(_TILE_COLUMNS))
    )
    batches = batched(chain([waveform], occluded), 1 + _OCCLUSION_BATCH_SAMPLES // len(waveform))
    tile_probabilities = np.concatenate([predict_proba(list(batch)) for batch in batches])
    predicted = int(tile_probabilities[0].argmax())
    log_odds = scipy.special.logit(tile_probabilities[:, predicted].clip(1e-12, 1 - 1e-12))
    saliency = (log_odds[0] - log_odds[1:]).reshape(_TILE_ROWS, _TILE_COLUMNS)
    return predicted, saliency.astype(np.float32)


def make_whole_clip_settings(waveform: Waveform) -> FeatureSettings:
    """Return spectrogram settings that span all of a 16 kHz waveform, as an occlusion map does."""
    return make_feature_settings(
        "spectrogram", frames=1 + len(waveform) // KINDS["spectrogram"].hop
    )
