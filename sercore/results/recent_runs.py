"""Discovery of the newest runs, including one outside `runs/`."""

import os
from contextlib import suppress
from pathlib import Path

import pandas as pd

from sercore.results.reader import StoredRun, find_runs
from sercore.utils.paths import get_cache_directory, write_atomically

_POINTER_FILE = "last-run"
"""The file in the cache directory that names the directory that last received predictions."""


def record_last_run(directory: Path) -> None:
    """Store the absolute path of `directory`, unless the cache directory is read-only."""
    with suppress(OSError), write_atomically(get_cache_directory() / _POINTER_FILE) as path:
        path.write_bytes(os.fsencode(directory.resolve()))


def find_recent_runs(
    *directories: str | Path, clips: pd.DataFrame | None = None
) -> list[StoredRun]:
    """Return each run in `directories` once, ordered by its latest predictions, newest first.

    Parameters
    ----------
    *directories
        Run directories, or directories of runs. By default, `runs/`, `../runs/` and the directory
        that last received predictions.
    clips
        A clip table with the audio's current paths.
    """
    if not directories:
        directories = "runs", "../runs"
        with suppress(OSError):
            directories += (os.fsdecode((get_cache_directory() / _POINTER_FILE).read_bytes()),)
    runs = find_runs(*directories, clips=clips)
    unique_runs = {(run.directory, run.corpus, *run.records): run for run in runs}
    return sorted(unique_runs.values(), key=_get_modification_time, reverse=True)


def _get_modification_time(run: StoredRun) -> float:
    results = [result for stages in run.results.values() for result in stages.values()]
    return max(result.path.stat().st_mtime for result in results)
