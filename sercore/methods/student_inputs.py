"""The distilled network's log-mel windows, and their augmentation during training."""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sercore.audio import SAMPLE_RATE, Waveform, hash_files, map_batches, silero, trim_silence
from sercore.audio.features import FeatureSettings, cache_windows, compute_features, extend_to_clip
from sercore.audio.files import read_recording
from sercore.audio.vad import trim_to_speech
from sercore.audio.windowing import split_windows
from sercore.utils.cache import make_cache_key
from sercore.utils.progress import track_progress

BANDS = 64
INPUT_FRAMES, TRAINING_FRAMES = 48, 128
"""The network takes 1.2 s, which `augment_windows` crops from a training window of 3.2 s."""

_FEATURES = FeatureSettings(
    sample_rate=SAMPLE_RATE, window=640, hop=400, bands=BANDS, frames=1, relative=True
)
_MAX_STRETCH, _MAX_SHIFT_BANDS, _MAX_MASK_SIZE = 1.15, 2, 8
_LINEAR_BANDS = 21
"""The number of mel bands below 1 kHz, which are spaced linearly and not logarithmically."""
_EQUALISER_KNOTS, _EQUALISER_DEVIATION_DB = 6, 3
_BATCH_SIZE = 16


def compute_windows(speech: Waveform, frames: int) -> NDArray[np.float32]:
    """Return gain-invariant log-mel windows `(n_windows, BANDS, frames)` that cover `speech`.

    Speech that is shorter than a window is repeated, so that no crop of it is padding.
    """
    speech = trim_silence(speech - speech.mean(), sample_rate=SAMPLE_RATE)
    log_mel = compute_features(speech / (speech.std() or 1), extend_to_clip(_FEATURES, speech))
    indices = np.arange(max(frames, log_mel.shape[1]))
    return split_windows(log_mel.take(indices, axis=1, mode="wrap"), frames)


def extract_windows(paths: Sequence[str], frames: int) -> list[NDArray[np.float32]]:
    """Return the cached `compute_windows` of each file's detected speech."""

    def compute_batch(batch: Sequence[str]) -> list[NDArray[np.float32]]:
        return [compute_windows(trim_to_speech(read_recording(path)), frames) for path in batch]

    key = make_cache_key(
        "features", extract_windows, hash_files(paths), frames, version(silero.DISTRIBUTION)
    )
    batches = map_batches(compute_batch, track_progress(paths, "features"), size=_BATCH_SIZE)
    return cache_windows(key, FeatureSettings(bands=BANDS, frames=frames), lambda: batches)


def augment_windows(windows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Map `(batch, BANDS, TRAINING_FRAMES)` to random crops `(batch, BANDS, INPUT_FRAMES)`.

    Each crop gets a time stretch, a frequency warp, an equaliser, and a frequency and a time mask.
    """
    count, device = len(windows), windows.device
    bands, frames = (torch.arange(size, device=device) for size in (BANDS, INPUT_FRAMES))

    def draw_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, 1, device=device)

    def draw_mask(indices: Tensor) -> Tensor:
        distances = (indices - draw_uniform(0, len(indices))).abs()
        return distances < draw_uniform(0, _MAX_MASK_SIZE / 2)

    offsets = _MAX_STRETCH ** draw_uniform(-1, 1) * frames
    times = offsets + draw_uniform(0, 1) * (windows.shape[2] - 1 - offsets[:, -1:])
    crops = windows.gather(2, times.round().long()[:, None].expand(-1, BANDS, -1))

    # Scaling the frequency moves the linear bands in proportion, and the others by a constant.
    shifts = draw_uniform(-_MAX_SHIFT_BANDS, _MAX_SHIFT_BANDS)
    sources = (bands + shifts * ((bands + 1) / _LINEAR_BANDS).clamp(max=1)).clamp(0, BANDS - 1)
    crops = (1 - (sources[:, :, None] - bands).abs()).clamp(min=0) @ crops

    gains_db = _EQUALISER_DEVIATION_DB * torch.randn(count, 1, _EQUALISER_KNOTS, device=device)
    crops += functional.interpolate(gains_db, BANDS, mode="linear", align_corners=True).mT
    is_masked = draw_mask(bands)[:, :, None] | draw_mask(frames)[:, None]
    return torch.where(is_masked, crops.mean(dim=(1, 2), keepdim=True), crops), targets
