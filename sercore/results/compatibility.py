"""The overwrite check: sercore replaces only files that it generated from the same inputs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from sercore.errors import SercoreError
from sercore.results.records import (
    METRICS_FILE,
    OPTIONAL_INPUTS,
    Record,
    read_evaluation_inputs,
    read_records,
)
from sercore.utils.cache import hash_values
from sercore.utils.paths import write_atomically

type Configuration = Mapping[str, Any]
"""A run's inputs by name. Two are compatible if they agree on every name that both have."""

_PER_NOTEBOOK = {"studies"}
"""Settings that select experiments within a notebook, and so may differ between notebooks."""
_FINGERPRINTS = {"corpus_fingerprint", "clips", "evaluation.fingerprint"}
_REPORT_MARKER = b'<meta name="generator" content="sercore">'


def get_configuration(record: Record, *, include_clips: bool = False) -> dict[str, Any]:
    """Return the inputs that a record's results depend on.

    `include_clips` adds the fingerprint of the selected clips, which may differ between notebooks.
    """
    if "evaluation" in record:  # It shares no file with a notebook, so it shares no name either.
        evaluation = OPTIONAL_INPUTS | record["evaluation"]
        return {f"evaluation.{name}": value for name, value in evaluation.items()}
    inputs = record["inputs"]
    configuration = {name: inputs[name] for name in ("corpus", "profile")}
    if record.get("uses_seed", bool(inputs["seed"] or record.get("results"))):
        configuration["seed"] = inputs["seed"]
    configuration |= {"share_speakers": record["given"]["share_speakers"], **inputs["settings"]}
    if "corpus_fingerprint" in record:
        configuration["corpus_fingerprint"] = record["corpus_fingerprint"]
    if include_clips or "corpus_fingerprint" not in record:
        configuration["clips"] = inputs["clips"]
    return configuration


def require_compatible_directory(
    directory: Path,
    name: str,
    configuration: Configuration,
    *,
    outputs: Sequence[str] = (),
    source: Path | None = None,
) -> None:
    """Raise if writing to `directory` would mix configurations or overwrite a user's file.

    Parameters
    ----------
    directory
        The output directory, which need not exist.
    name
        The name of the record to write.
    configuration
        The new results' inputs, which must agree with every stored record.
    outputs
        Relative paths to write. Those that exist must be files that sercore generated.
    source
        An input file, which must not be among `outputs`.
    """
    records = read_records(directory)
    for stored_name, record in records.items():
        is_rerun = stored_name == name
        stored = get_configuration(record, include_clips=is_rerun)
        if difference := _describe_difference(stored, configuration, is_rerun=is_rerun):
            raise SercoreError(
                f"{directory} holds results of other clips or another system configuration, from "
                f"{stored_name}: {difference}. Choose another output directory, or delete that one."
            )
    for output in outputs:
        path = directory / output
        if path.exists() and (
            (source and path.samefile(source)) or not _is_generated(path, records)
        ):
            raise SercoreError(
                f"{path} is not an unedited output of sercore, so it is not overwritten. "
                "Choose another output directory, or move it."
            )


def hash_cells(notebook: Mapping[str, Any]) -> str:
    """Hash the sources of a notebook's cells."""
    return hash_values(["".join(cell["source"]) for cell in notebook["cells"]])


def claim_directory(directory: Path, notebook: str, configuration: Configuration) -> BaseFileLock:
    """Register this process as running `notebook` in `directory`, until the lock is released.

    Raises if another process is running the same notebook or an incompatible one there. Compatible
    notebooks may run concurrently, as in JupyterLab.
    """
    claims = directory.resolve() / ".claims"
    with FileLock(claims / "mutex"):
        for path in claims.glob("[!.]*.json"):
            if not _is_locked_elsewhere(path.with_suffix(".lock")):
                continue
            difference = _describe_difference(json.loads(path.read_bytes()), configuration)
            if difference or path.stem == notebook:
                raise SercoreError(
                    f"Another process is running {path.stem} in {directory}"
                    f"{difference and f' with other clips or settings: {difference}'}. "
                    "Choose another output directory, or shut down that process or kernel."
                )
        with write_atomically(claims / f"{notebook}.json") as path:
            path.write_text(json.dumps(configuration))
        lock = _get_lock(claims / f"{notebook}.lock")
        lock.acquire()
    return lock


@contextmanager
def lock_records(directory: Path) -> Iterator[None]:
    """Keep other notebooks from committing a file and its record to `directory` during the block.

    A directory that no notebook has claimed, or that is read-only, is not locked.
    """
    with ExitStack() as stack:
        if (claims := directory / ".claims").is_dir():
            with suppress(OSError):
                stack.enter_context(FileLock(claims / "mutex"))
        yield


def _is_generated(path: Path, records: Mapping[str, Record]) -> bool:
    """Return whether a record or the file's metadata shows that sercore generated `path`."""
    if not path.is_file():
        return False
    if path.suffix == ".ipynb":
        with suppress(ValueError, KeyError, TypeError):
            notebook = json.loads(path.read_bytes())
            return notebook["metadata"]["papermill"]["sources"] == hash_cells(notebook)
    if path.suffix == ".html":
        return _REPORT_MARKER in path.read_bytes()
    if path.name == METRICS_FILE:
        return read_evaluation_inputs(path.parent) is not None
    return any(
        path.name in record.get("systems", {}) | record.get("checksums", {})
        for record in records.values()
    )


def _get_lock(path: Path) -> BaseFileLock:
    """Return this process's reentrant lock on `path`, which garbage collection releases."""
    return FileLock(path, thread_local=False, is_singleton=True)


def _is_locked_elsewhere(path: Path) -> bool:
    try:
        with _get_lock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _describe_difference(
    stored: Configuration, requested: Configuration, *, is_rerun: bool = False
) -> str:
    """Describe the first input on which the configurations disagree, or return "" if none does."""
    for name, value in stored.items():
        if requested.get(name, value) != value and (is_rerun or name not in _PER_NOTEBOOK):
            if name in _FINGERPRINTS:
                return "the audio, labels or corrections differ"
            return f"{name.removeprefix('evaluation.')} is {value!r} there, not {requested[name]!r}"
    return ""
