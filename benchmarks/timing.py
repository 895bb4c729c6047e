"""Wall-clock time and peak memory of functions and commands, each in a separate process."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from sercore.utils.cache import use_temporary_cache

SERCORE = Path(sys.executable).with_name("sercore")


@dataclass(frozen=True)
class Measurement[T]:
    """Wall-clock time, and peak RSS of the process tree excluding shared (file-backed) pages."""

    seconds: float
    gigabytes: float
    result: T

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.gigabytes:.1f} GB"


def format_comparison(
    label: str,
    measurement: Measurement[Any],
    baseline_name: str,
    baseline: Measurement[Any],
    *,
    target: float,
    check: str = "",
) -> str:
    """Format the speedup over `baseline` against `target`. `check` reports output agreement."""
    speedup = baseline.seconds / measurement.seconds
    verdict = f"{speedup:.1f}× ({'meets' if speedup >= target else 'MISSES'} {target:g}×)"
    details = f"sercore: {measurement}; {baseline_name}: {baseline}. {check}".rstrip()
    return f"{label}: {verdict}\n  {details}"


def time_function[T](function: Callable[[], T], *, warm_up: Callable[[], object]) -> Measurement[T]:
    """Time `function` in a new process, after `warm_up` has loaded its libraries there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        future = pool.submit(_time_after_warm_up, function, warm_up)
        peak = _measure_peak_gigabytes(pid, lambda: bool(wait([future], timeout=0.05).done))
        seconds, result = future.result()
    return Measurement(seconds, peak, result)


def time_command(
    *arguments: str | Path, cwd: Path | None = None, repeat_count: int = 1
) -> Measurement[str]:
    """Return the fastest of `repeat_count` runs, start-up included, with its stdout."""

    def run_once() -> Measurement[str]:
        with (
            tempfile.TemporaryFile("w+") as stdout_file,
            tempfile.TemporaryFile("w+") as stderr_file,
        ):
            start = time.perf_counter()
            process = subprocess.Popen(arguments, stdout=stdout_file, stderr=stderr_file, cwd=cwd)

            def has_exited() -> bool:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(0.5, (time.perf_counter() - start) / 10))
                return process.returncode is not None

            peak = _measure_peak_gigabytes(process.pid, has_exited)
            seconds = time.perf_counter() - start
            stdout_file.seek(0), stderr_file.seek(0)
            if process.returncode:
                raise RuntimeError(f"{arguments} failed:\n{stderr_file.read()}")
            return Measurement(seconds, peak, stdout_file.read())

    return min((run_once() for _ in range(repeat_count)), key=lambda run: run.seconds)


def _time_after_warm_up[T](
    function: Callable[[], T], warm_up: Callable[[], object]
) -> tuple[float, T]:
    with use_temporary_cache():
        warm_up()
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _measure_peak_gigabytes(pid: int, has_exited: Callable[[], bool]) -> float:
    peak = 0
    while not has_exited():
        with suppress(psutil.Error):
            parent = psutil.Process(pid)
            processes = parent, *parent.children(recursive=True)
            sizes = [process.memory_info() for process in processes]
            peak = max(peak, sum(size.rss - getattr(size, "shared", 0) for size in sizes))
    return peak / 1e9
