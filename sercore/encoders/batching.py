"""Batch sizes for a device, grouping of clips by length, and parallelism across batches."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

_MIN_BATCH_SECONDS, _MAX_BATCH_SECONDS, _SECONDS_PER_GIGABYTE = 15, 640, 20
_MAX_WORKERS = 8


def get_batch_seconds(device: torch.device) -> int:
    """Return the duration of audio in a padded batch, which on CUDA scales with the memory."""
    if device.type != "cuda":
        return _MIN_BATCH_SECONDS
    gigabytes = torch.cuda.get_device_properties(device).total_memory // 2**30
    return min(max(_SECONDS_PER_GIGABYTE * gigabytes, _MIN_BATCH_SECONDS), _MAX_BATCH_SECONDS)


def get_buffer_seconds(device: torch.device) -> int:
    """Return the duration of audio to pass to an encoder at once: two batches per worker."""
    return 2 * get_batch_seconds(device) * _get_worker_count(device)


def group_by_length(
    lengths: Sequence[int], max_padded_length: int, max_ratio: float
) -> list[list[int]]:
    """Return groups of indices of similar `lengths`, the most costly group first.

    A group of several items has at most `max_padded_length` in total when padded to its longest,
    which is at most `max_ratio` times its shortest.

    Examples
    --------
    >>> group_by_length([3, 9, 4, 4, 3, 20], 12, 1.5)
    [[5], [2, 3, 0], [1], [4]]
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if (
            groups
            and (longest := lengths[groups[-1][0]]) <= max_ratio * lengths[index]
            and longest * (len(groups[-1]) + 1) <= max_padded_length
        ):
            groups[-1].append(index)
        else:
            groups.append([index])
    return sorted(groups, key=lambda group: -len(group) * lengths[group[0]])


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], device: torch.device
) -> list[R]:
    """Return `function` of each item. On a CPU, torch's threads are divided among the items.

    A clip's operations are too small for intra-op parallelism to keep every core busy.
    """
    worker_count = min(_get_worker_count(device), len(items))
    if worker_count <= 1:
        return [*map(function, items)]
    with (
        limit_threads(torch.get_num_threads() // worker_count),
        # A new thread adopts the setting when it first reads it.
        ThreadPoolExecutor(worker_count, initializer=torch.get_num_threads) as pool,
    ):
        return [*pool.map(function, items)]


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count for the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _get_worker_count(device: torch.device) -> int:
    return min(torch.get_num_threads(), _MAX_WORKERS) if device.type == "cpu" else 1
