"""Worker pools for sweeps: local subprocesses, or a Dask cluster."""

__lazy_modules__ = ["distributed", "sercore.utils.devices", "torch"]

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import filterfalse
from queue import SimpleQueue
from typing import NamedTuple

import distributed
import psutil
import torch

from sercore.cli.scheduling import (
    BYTES_PER_WORKER,
    count_cores,
    make_thread_variables,
    require_core_per_worker,
)
from sercore.cli.sweeps.point import Point, launch_point
from sercore.utils.devices import describe_missing_kernels
from sercore.utils.paths import get_cache_directory, get_data_directory

_CORES_PER_WORKER = 4


class Pool(NamedTuple):
    """A worker pool. The future of a submitted point yields its error message, or None."""

    submit: Callable[[Point], Future[str | None]]
    count_workers: Callable[[], int]


def allocate_workers(
    workers: int | None, *, cores: int, memory: float, gpus: list[str]
) -> list[dict[str, str]]:
    """Return the environment variables that assign each worker its threads and GPU.

    If `workers` is None, there is one per GPU, or else per four cores, as far as `memory` (in
    bytes) allows.

    Examples
    --------
    >>> environments = allocate_workers(None, cores=16, memory=13e9, gpus=[])
    >>> [variables["OMP_NUM_THREADS"] for variables in environments]
    ['8', '8']
    """
    default_count = len(gpus) or cores // _CORES_PER_WORKER
    worker_count = workers or max(1, min(default_count, cores, int(memory / BYTES_PER_WORKER)))
    require_core_per_worker(worker_count, cores)
    return [
        make_thread_variables(cores // worker_count)
        | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})
        for index in range(worker_count)
    ]


@contextmanager
def open_local_pool(workers: int | None) -> Iterator[Pool]:
    """Open a pool of subprocesses, which needs no server."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = filterfalse(describe_missing_kernels, range(torch.cuda.device_count()))
    environments = allocate_workers(
        workers,
        cores=count_cores(),
        memory=psutil.virtual_memory().total,
        gpus=[visible.split(",")[number] if visible else str(number) for number in gpus],
    )
    idle_environments: SimpleQueue[dict[str, str]] = SimpleQueue()
    for variables in environments:
        idle_environments.put(variables | _get_directory_variables())

    def run_point(point: Point) -> str | None:
        variables = idle_environments.get()
        try:
            return launch_point(point, variables)
        finally:
            idle_environments.put(variables)

    pool = ThreadPoolExecutor(len(environments))
    try:
        yield Pool(lambda point: pool.submit(run_point, point), lambda: len(environments))
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def open_cluster_pool(address: str) -> Iterator[Pool]:
    """Open a pool of a Dask scheduler's workers, which must see local files at the same paths."""
    with distributed.Client(address, set_as_default=False, timeout=15) as client:
        executor = client.get_executor(pure=False)
        yield Pool(
            lambda point: executor.submit(_launch_on_worker, point, _get_directory_variables()),
            lambda: sum(client.nthreads().values()),
        )


def _launch_on_worker(point: Point, variables: dict[str, str]) -> str | None:
    # Dask gives a task one core, unless the worker was started with more in OMP_NUM_THREADS.
    return launch_point(
        point, variables | make_thread_variables(os.environ.get("OMP_NUM_THREADS", "1"))
    )


def _get_directory_variables() -> dict[str, str]:
    return {"SERCORE_DATA": str(get_data_directory()), "SERCORE_CACHE": str(get_cache_directory())}
