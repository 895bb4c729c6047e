"""Datasets of clips, and their batches on a device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sercore.audio.windowing import ClipWindows
from sercore.utils.cache import hash_values

MAX_TRAINING_WINDOWS = 8
"""Per clip and step, to bound memory. A clip with more gets a new random subset in each epoch."""

_MAX_RESIDENT_FRACTION = 0.25
"""Of a CUDA device's free memory."""
_UPLOAD_WINDOWS = 64


@dataclass(frozen=True)
class Dataset:
    """The clips at `rows` of `inputs`, with their targets."""

    inputs: ClipWindows
    rows: NDArray[np.int64]
    targets: NDArray[Any]
    """Class indices `(n_rows,)` or soft labels `(n_rows, n_classes)`."""
    row_hashes: Sequence[str] | None = None
    """`hash_values` of every row of `inputs`, if precomputed, so that `compute_hash` reads none."""

    def compute_hash(self) -> str:
        """Hash the content of `rows` and their targets, independently of the rest of `inputs`."""
        return hash_values(hash_rows(self.inputs, self.rows, self.row_hashes), self.targets)


def hash_rows(
    inputs: ClipWindows, rows: NDArray[np.int64], row_hashes: Sequence[str] | None
) -> str:
    """Hash the content of `rows` of `inputs`, from `row_hashes` if it is given."""
    hashes = (row_hashes[row] if row_hashes else hash_values(inputs[row]) for row in rows)
    return hash_values("".join(hashes))


class WindowLoader:
    """Loads the windows of the clips at `rows` of `inputs` onto `device`, as float32 batches.

    On CUDA the windows stay in device memory if they fit. Otherwise each batch is read from
    `inputs`, which may be memory-mapped and larger than RAM.
    """

    def __init__(self, inputs: ClipWindows, rows: NDArray[np.int64], device: torch.device) -> None:
        clips = [inputs[row] for row in rows]
        self.device, self.window_counts = device, [*map(len, clips)]
        self._windows = [*chain.from_iterable(clips)]
        self._resident: Tensor | None = None
        if _fits_on_device(sum(clip.nbytes for clip in clips), device):
            # In chunks, so that the host never holds a second copy of the dataset.
            chunks = self._split_indices(_UPLOAD_WINDOWS)
            self._resident = torch.cat([*map(self._read_windows, chunks)])

    def iterate_in_order(self, batch_size: int) -> Iterator[Tensor]:
        """Yield all windows, `batch_size` at a time. A long clip spans several batches."""
        return self._load_batches(self._split_indices(batch_size))

    def iterate_shuffled(
        self, targets: NDArray[Any], step_count: int, rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield an epoch's `step_count` batches, of near-equal clip counts.

        Yields
        ------
        windows : Tensor
            Shape `(n_windows, ...)`, with at most `MAX_TRAINING_WINDOWS` of each clip.
        clip_indices : Tensor
            Shape `(n_windows,)`: each window's clip, as an index into `targets`.
        targets : Tensor
            Shape `(n_clips, ...)`.
        """
        starts = np.cumsum([0, *self.window_counts]).tolist()

        def sample_windows(clip: int) -> Sequence[int]:
            indices = range(starts[clip], starts[clip + 1])
            if len(indices) <= MAX_TRAINING_WINDOWS:
                return indices
            return rng.choice(indices, MAX_TRAINING_WINDOWS, replace=False).tolist()

        batches = np.array_split(rng.permutation(len(targets)), step_count)
        samples = [[*map(sample_windows, batch.tolist())] for batch in batches]
        clip_indices = [np.repeat(np.arange(len(clips)), [*map(len, clips)]) for clips in samples]
        return zip(
            self._load_batches([np.array([*chain(*clips)]) for clips in samples]),
            self._upload_arrays(clip_indices),
            self._upload_arrays([targets[batch] for batch in batches]),
            strict=True,
        )

    def _split_indices(self, size: int) -> list[NDArray[np.int64]]:
        count = len(self._windows)
        return np.split(np.arange(count), range(size, count, size))

    def _load_batches(self, batches: Sequence[NDArray[np.int64]]) -> Iterator[Tensor]:
        if self._resident is None:
            return (self._read_windows(indices).float() for indices in batches)
        return (self._resident[indices].float() for indices in self._upload_arrays(batches))

    def _read_windows(self, indices: NDArray[np.int64]) -> Tensor:
        windows = torch.from_numpy(np.stack([self._windows[index] for index in indices.tolist()]))
        return windows.to(self.device, non_blocking=self.device.type == "cuda")

    def _upload_arrays(self, arrays: Sequence[NDArray[Any]]) -> tuple[Tensor, ...]:
        """Copy `arrays` in a single transfer, because each transfer synchronises with the host."""
        return torch.from_numpy(np.concatenate(arrays)).to(self.device).split([*map(len, arrays)])


def _fits_on_device(byte_count: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return byte_count < _MAX_RESIDENT_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes)
