"""A point of a sweep, which runs in a subprocess and writes `point.json` on success."""

__lazy_modules__ = ["sercore.cli.notebooks"]

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from sercore.cli.notebooks import run_notebooks
from sercore.config import resolve_settings
from sercore.errors import SercoreError
from sercore.results.records import FORMAT, read_point_record
from sercore.utils.paths import write_atomically
from sercore.utils.progress import HEADLESS_VARIABLE
from sercore.utils.source_hashing import hash_package


@dataclass(frozen=True)
class Point:
    """A notebook with one value for each parameter."""

    notebook: str
    corpus: str | list[str]
    profile: str
    parameters: dict[str, Any]
    base: str
    """The directory that relative paths are resolved against."""
    directory: str
    inputs: str = ""
    """A hash of the notebook's code and of the corpus."""

    @property
    def name(self) -> str:
        """The name of the point's directory."""
        return Path(self.directory).name

    @property
    def record(self) -> dict[str, Any] | None:
        """The content of `point.json`, or None if the point has not finished."""
        return read_point_record(Path(self.directory))

    @property
    def settings(self) -> dict[str, Any]:
        """The profile's settings, with this point's parameters applied."""
        names = vars(resolve_settings(self.profile)).keys() & self.parameters.keys()
        return vars(
            resolve_settings(self.profile, **{name: self.parameters[name] for name in names})
        )

    @property
    def error_file(self) -> Path:
        """The file that holds the error message of a failed point."""
        return Path(self.directory, "error.txt")


def launch_point(point: Point, variables: Mapping[str, str]) -> str | None:
    """Run `point` with the environment `variables`, and return its error message or None."""
    Path(point.directory).mkdir(parents=True, exist_ok=True)
    point.error_file.unlink(missing_ok=True)
    with Path(point.directory, "log.txt").open("ab") as log:
        status = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=json.dumps(dataclasses.asdict(point)).encode(),
            stdout=log,
            stderr=log,
            cwd=point.base,
            env={
                **os.environ,
                **variables,
                HEADLESS_VARIABLE: "1",
                "TQDM_DISABLE": "1",
                "PYTHONUTF8": "1",
            },
        ).returncode
    if status == 0:
        return None
    if not point.error_file.exists():
        point.error_file.write_text(f"The process exited with status {status}. See log.txt.\n")
    return point.error_file.read_text(encoding="utf-8").strip()


def _run_point(point: Point) -> None:
    # If a Dask worker dies, its subprocess continues, and the retried task waits for this lock.
    with FileLock(Path(point.directory, ".lock")):
        if point.record:
            return
        point.error_file.unlink(missing_ok=True)  # The previous process may have written one.
        try:
            _, unusable_count = run_notebooks(
                [Path(point.notebook)],
                corpus=point.corpus,
                profile=point.profile,
                out=Path(point.directory),
                parameters=point.parameters,
            )
        except (SercoreError, OSError) as error:
            point.error_file.write_text(f"{error}\n", encoding="utf-8")
            sys.exit(1)
        record = {
            "format": FORMAT,
            **dataclasses.asdict(point),
            "broken_files": int(unusable_count),
        }
        record["folder"] = record.pop("directory")  # The key's name in format 1.
        record |= {"settings": point.settings, "code": hash_package()}
        with write_atomically(Path(point.directory, "point.json")) as path:
            path.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    _run_point(Point(**json.load(sys.stdin)))
