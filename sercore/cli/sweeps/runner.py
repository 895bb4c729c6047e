"""`sercore sweep`: run the unfinished points of a grid."""

__lazy_modules__ = ["sercore.utils.devices"]

import dataclasses
import math
import time
from concurrent.futures import as_completed
from contextlib import chdir
from datetime import timedelta
from functools import cache
from pathlib import Path

import click

from sercore.cli.execution import read_notebook
from sercore.cli.notebooks import needs_speakers, read_parameter_names
from sercore.cli.sweeps.grid import read_grid
from sercore.cli.sweeps.point import Point
from sercore.cli.sweeps.workers import Pool, open_cluster_pool, open_local_pool
from sercore.corpora import compute_fingerprint, find_corpus, read_corpus
from sercore.corpora.splits import require_speakers
from sercore.errors import SercoreError
from sercore.results.compatibility import hash_cells
from sercore.results.integrity import verify_run
from sercore.utils.cache import hash_values
from sercore.utils.devices import select_device
from sercore.utils.paths import lock_output_directory, require_writable_directory
from sercore.utils.source_hashing import hash_package


def run_sweep(
    file: Path, *, out: Path | None, dry_run: bool, workers: int | None, scheduler: str | None
) -> tuple[str, int]:
    """Run the grid's unfinished points. Returns a summary and the count of unreadable files."""
    out = out or Path("runs", file.stem)
    points = read_grid(file, out)
    if dry_run:
        lines = [f"{_get_status(point):8}  {point.name}" for point in points]
        return "\n".join([*lines, f"{len(points)} point(s), in {out}"]), 0
    if scheduler and workers:
        raise SercoreError("--workers and --scheduler are mutually exclusive.")
    for point in points:
        if "device" in point.parameters and not scheduler:
            select_device(point.parameters["device"])
    require_writable_directory(out)
    points = _resolve_inputs(points)
    with lock_output_directory(out):
        pending, errors = [point for point in points if not point.record], []
        click.echo(f"{len(pending)} of {len(points)} point(s) to run. Each has a log.txt.")
        if pending:
            with open_cluster_pool(scheduler) if scheduler else open_local_pool(workers) as pool:
                errors = _run_points(pending, pool)
    if errors:
        raise SercoreError(f"{len(errors)} of {len(points)} point(s) failed:\n" + "\n".join(errors))
    unusable_count = max((point.record or {}).get("broken_files", 0) for point in points)
    return f"Results are in {out}. `sercore report` compares them.", unusable_count


def _get_status(point: Point) -> str:
    if point.record:
        return "outdated" if _describe_change(point) else "finished"
    return "failed" if point.error_file.exists() else "to run"


def _describe_change(point: Point) -> str:
    """Describe why a finished point may differ from a rerun, or return "" if it cannot."""
    record = point.record or {}
    if "code" not in record:
        return "its point.json does not record which code and profile settings made it"
    if point.inputs and record["inputs"] != point.inputs:
        return "the notebook or the corpus has changed"
    for name, value in point.settings.items():
        if (stored := record["settings"].get(name, value)) != value:
            return f"{name} in profile {point.profile} has changed from {stored!r} to {value!r}"
    if record["code"] != hash_package():
        return "sercore's code or a library's version has changed"
    return ""


def _resolve_inputs(points: list[Point]) -> list[Point]:
    """Set each point's `inputs` hash, and raise if a finished point is outdated or damaged."""

    @cache
    def fingerprint_corpus(
        corpus: str | tuple[str, ...], corrections: str | None, is_speaker_independent: bool
    ) -> str:
        table = read_corpus(find_corpus(corpus), corrections).clips
        if is_speaker_independent:
            require_speakers(table)
        return compute_fingerprint(table)

    code = {
        path: hash_cells(read_notebook(Path(path))) for path in {point.notebook for point in points}
    }
    declared = {path: read_parameter_names(Path(path)) for path in code}
    checked = []
    for point in points:
        corpus = tuple(point.corpus) if isinstance(point.corpus, list) else point.corpus
        corrections = point.parameters.get("corrections")
        is_speaker_independent = needs_speakers(declared[point.notebook], point.parameters)
        with chdir(point.base):
            fingerprint = fingerprint_corpus(
                corpus, corrections and str(corrections), is_speaker_independent
            )
        point = dataclasses.replace(point, inputs=hash_values(code[point.notebook], fingerprint))
        if point.record:
            if change := _describe_change(point):
                raise SercoreError(
                    f"The finished point {point.directory} cannot be reused: {change}. Its results "
                    "are kept for `sercore report`. Choose another --out, or delete that directory."
                )
            verify_run(Path(point.directory))
        checked.append(point)
    return checked


def estimate_remaining_seconds(
    elapsed_seconds: float, *, done_count: int, point_count: int, worker_count: int
) -> float:
    """Estimate the remaining time, assuming equally long points in batches of `worker_count`.

    Examples
    --------
    >>> estimate_remaining_seconds(60, done_count=1, point_count=8, worker_count=8)
    0.0
    >>> estimate_remaining_seconds(60, done_count=1, point_count=20, worker_count=8)
    120.0
    """
    done_batches, total_batches = (
        math.ceil(count / max(1, worker_count)) for count in (done_count, point_count)
    )
    return elapsed_seconds / done_batches * (total_batches - done_batches)


def _run_points(points: list[Point], pool: Pool) -> list[str]:
    """Run `points`, print the progress as each ends, and return their error messages."""
    start, errors = time.monotonic(), []
    futures = {pool.submit(point): point for point in points}
    for done_count, future in enumerate(as_completed(futures), start=1):
        if future.cancelled():
            raise SercoreError(
                "The connection to the scheduler was lost. Run the sweep again to resume it."
            )
        error, name = future.exception() or future.result(), futures[future].name
        errors += [f"{name}: {error}"] if error else []
        elapsed_seconds = time.monotonic() - start
        remaining_seconds = estimate_remaining_seconds(
            elapsed_seconds,
            done_count=done_count,
            point_count=len(points),
            worker_count=pool.count_workers(),
        )
        elapsed, remaining = (
            timedelta(seconds=round(seconds)) for seconds in (elapsed_seconds, remaining_seconds)
        )
        outcome = "FAILED" if error else "finished"
        click.echo(
            f"[{done_count}/{len(points)}, {elapsed}, about {remaining} left] {name} {outcome}"
        )
    return errors
