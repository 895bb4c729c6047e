"""Concurrent execution of the workbook's notebooks, in dependency order."""

__lazy_modules__ = ["sercore.cli.execution", "sercore.utils.devices"]

import io
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import click
import psutil

from sercore.cli.execution import KernelGroup
from sercore.errors import SercoreError
from sercore.utils.devices import select_device

BYTES_PER_WORKER = 6e9

_COSTS = {
    "00": 10, "01": 15, "02": 120, "03": 100, "04": 60, "05": 330, "06": 140, "07": 10, "08": 120,
    "09": 55,
}  # fmt: skip
"""Approximate seconds on one thread, at the profile quick. Only their ratios matter."""
_DEPENDENCIES = {
    "02": {"03"},  # Reuses its frozen features.
    "04": {"02", "03"},  # Reuses 02's networks.
    "06": {"03", "05", "08"},  # Reads the predictions of 03 and 05, and reuses 08's embeddings.
    "07": {"03", "04", "05", "06", "08", "09"},  # Reads their predictions.
    "09": {"03"},  # Reuses its cached features.
}


@dataclass(frozen=True)
class Schedule:
    """Notebooks in order of priority, with the notebooks that each must wait for.

    Attributes
    ----------
    thread_count
        Threads per kernel. None leaves the libraries' defaults.
    """

    dependencies: dict[Path, set[Path]]
    worker_count: int = 1
    thread_count: int | None = None

    @property
    def variables(self) -> dict[str, str]:
        """The kernels' additional environment variables."""
        variables = make_thread_variables(self.thread_count) if self.thread_count else {}
        return variables | ({"TQDM_DISABLE": "1"} if self.worker_count > 1 else {})


def count_cores() -> int:
    """Return the number of logical cores that this process may use."""
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1  # New in Python 3.13.


def require_core_per_worker(worker_count: int, core_count: int) -> None:
    """Raise if `worker_count` exceeds `core_count`."""
    if worker_count > core_count:
        raise SercoreError(
            f"--workers is {worker_count}, but must not exceed the {core_count} CPU cores."
        )


def make_thread_variables(thread_count: int | str) -> dict[str, str]:
    """Return the environment variables that limit a process to `thread_count` threads."""
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHON_CPU_COUNT"
    return dict.fromkeys(names, str(thread_count))


def make_schedule(
    notebooks: Sequence[Path],
    *,
    is_bundled: bool,
    device: str,
    workers: int | None,
    threads: int | None,
) -> Schedule:
    """Divide the cores, or `OMP_NUM_THREADS` if it is set, among concurrent notebooks.

    Parameters
    ----------
    is_bundled
        Whether all `notebooks` are the workbook's. Otherwise they run in the given order.
    workers
        The number of concurrent notebooks. None is 1 on a GPU, and otherwise as many as the
        dependencies, cores and memory allow.
    threads
        The maximum total number of threads.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "")
    cores = int(limit) if limit.isdecimal() and int(limit) else count_cores()
    cores = min(cores, threads or cores)
    require_core_per_worker(workers or 1, cores)
    if workers and workers > 1 and not is_bundled:
        raise SercoreError("--workers must be 1 for notebooks whose dependencies are unknown.")
    if is_bundled:  # The explorer reads the other notebooks' predictions, so it is last.
        notebooks = sorted(notebooks, key=lambda path: path.name.startswith("07"))
    sequential = Schedule({path: set() for path in notebooks}, thread_count=threads and cores)
    if not is_bundled:
        return sequential

    paths = {path.name[:2]: path for path in notebooks}
    dependencies = {number: _DEPENDENCIES.get(number, set()) & paths.keys() for number in paths}

    def compute_critical_path(number: str) -> int:
        dependents = (candidate for candidate in paths if number in dependencies[candidate])
        return _COSTS.get(number, 1) + max(map(compute_critical_path, dependents), default=0)

    order = sorted(paths, key=compute_critical_path, reverse=True)
    if workers is None:
        total_cost = sum(_COSTS.get(number, 1) for number in paths)
        parallelism = round(total_cost / compute_critical_path(order[0]))
        workers = min(parallelism, cores, int(psutil.virtual_memory().total / BYTES_PER_WORKER))
        if workers > 1 and select_device(device).type != "cpu":
            workers = 1
    if (workers := min(workers, len(paths))) <= 1:
        return sequential
    by_path = {paths[number]: {paths[name] for name in dependencies[number]} for number in order}
    return Schedule(by_path, workers, cores // workers)


def run_schedule(
    schedule: Schedule,
    run_notebook: Callable[[Path, TextIO, TextIO], None],
    kernels: KernelGroup,
) -> list[str]:
    """Call `run_notebook(path, stdout, stderr)` for each notebook, and return the error messages.

    A `SercoreError` stops no other notebook. Any other exception, including Ctrl-C, stops
    `kernels`. A concurrent notebook's output is printed when it finishes.
    """
    is_concurrent, errors = schedule.worker_count > 1, dict[Path, str]()
    output_lock = threading.Lock()

    def run_and_print(path: Path) -> None:
        stdout, stderr = io.StringIO(), io.StringIO()
        header = f"\n== {path.stem}"
        with output_lock:
            click.echo(f"Started {path.stem}" if is_concurrent else header)
        try:
            run_notebook(path, *((stdout, stderr) if is_concurrent else (sys.stdout, sys.stderr)))
        except SercoreError as error:
            errors[path] = str(error)
        if is_concurrent and not kernels.is_stopped:
            with output_lock:
                click.echo(header + " (failed)" * (path in errors))
                click.echo(stderr.getvalue(), err=True, nl=False)
                click.echo(stdout.getvalue())

    if is_concurrent:
        click.echo(
            f"Running {schedule.worker_count} notebooks at a time, "
            f"with {schedule.thread_count} thread(s) each."
        )
    pending, running = dict(schedule.dependencies), dict[Future[None], Path]()
    with ThreadPoolExecutor(schedule.worker_count) as pool:
        try:
            while pending or running:
                unfinished = {*pending, *running.values()}
                ready = [path for path in pending if not pending[path] & unfinished]
                for path in ready[: schedule.worker_count - len(running)]:
                    del pending[path]
                    running[pool.submit(run_and_print, path)] = path
                # Without a timeout, the wait would ignore Ctrl-C on Windows.
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
        except BaseException:
            kernels.stop()
            raise
    return [errors[path] for path in schedule.dependencies if path in errors]
