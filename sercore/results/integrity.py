"""Detection of run directories that were partly copied or damaged."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd
import safetensors

from sercore.results.records import (
    EVALUATION_RECORD,
    METRICS_FILE,
    PREDICTIONS_FILE,
    DamagedRunError,
    Record,
    compute_checksum,
    get_result_key,
    read_point_record,
    read_record,
    read_records,
)
from sercore.tables import read_stored

# The bundled notebooks' outputs are predictable, which helps with records that lack checksums.
_WORKBOOK_NOTEBOOKS = {
    "03_mcil_stages", "04_mcil_ablations", "05_emoception", "06_speech_encoders",
    "08_your_recordings",
}  # fmt: skip
_EMOCEPTION_SYSTEMS = {f"emoception-{model}-{kind}" for model in "12" for kind in ("mfsc", "mfcc")}


def verify_run(directory: Path) -> None:
    """Raise `DamagedRunError`, naming the file, if `directory` holds an incomplete run."""
    records = read_records(directory)
    # Published results are a copy of figures/ alone, with the records moved into it.
    is_published = (directory / "figures" / "records").is_dir()
    checksums = defaultdict(set)  # Two notebooks may write one file.
    for record in records.values():
        for name, checksum in record.get("checksums", {}).items():
            if name.startswith("figures/") or not is_published:
                checksums[directory / name].add(checksum)
    for path, expected in checksums.items():
        verify_checksum(path, expected)
    _verify_records_exist(directory, records)
    _verify_evaluation(directory, records)
    for notebook, record in records.items():
        if "checksums" not in record and record.get("results"):
            _verify_without_checksums(directory, notebook, record, is_published=is_published)


def verify_checksum(path: Path, expected: set[str]) -> None:
    """Raise unless `path` exists and has one of the `expected` checksums."""
    _require_file(path)
    if compute_checksum(path) not in expected:
        raise DamagedRunError(path, "does not match its checksum, so it is truncated or modified")


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise DamagedRunError(path, "is missing")


def _list_files(directory: Path, pattern: str) -> list[Path]:
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))


def _read_finished_notebooks(directory: Path) -> Iterator[tuple[str, Record]]:
    """Yield the name and papermill metadata of each notebook that `sercore run` finished."""
    for path in _list_files(directory, "*.ipynb"):
        with suppress(ValueError, KeyError, TypeError):  # Results do not depend on these files.
            metadata = json.loads(path.read_bytes())["metadata"]["papermill"]
            if "base" in metadata and not path.stem.endswith(".unfinished"):
                yield path.stem, metadata


def _verify_records_exist(directory: Path, records: dict[str, Record]) -> None:
    """Raise if the directory's other files imply a record or `point.json` that is missing."""
    notebooks = dict(_read_finished_notebooks(directory))
    names_with_clips = {path.stem for path in _list_files(directory, "clips/*/*.csv")}
    expected = names_with_clips.union(
        *(metadata.get("records", []) for metadata in notebooks.values())
    )
    for name in sorted(expected - records.keys()):
        _require_file(directory / "records" / f"{name}.json")

    # Without checksums, a rerun could drop a result from its record and leave the file.
    if all(
        records[name].get("results") or "checksums" in records[name] for name in names_with_clips
    ):
        listed = {
            (record["inputs"]["corpus"], system)
            for record in records.values()
            for system in record.get("results", [])
        }
        for pattern in ("figures/results/*/*.csv", "embeddings/*/*.safetensors"):
            for path in _list_files(directory, pattern):
                if (path.parent.name, path.stem) not in listed:
                    raise DamagedRunError(path, f"has no record in {directory / 'records'}")

    if point := read_point_record(directory):
        if not records:
            _require_file(directory / Path(point["notebook"]).with_suffix(".ipynb").name)
    elif not (directory / "error.txt").exists():
        for name in notebooks:
            has_point_name = re.fullmatch(rf"{re.escape(name)}-.+-[0-9a-f]{{8}}", directory.name)
            if (directory / "log.txt").exists() and (
                has_point_name or (directory / ".lock").exists()
            ):
                _require_file(directory / "point.json")


def _verify_evaluation(directory: Path, records: dict[str, Record]) -> None:
    """Check the files of `sercore evaluate` against each other, if `directory` has them."""
    metrics_path, path = directory / METRICS_FILE, directory / PREDICTIONS_FILE
    if EVALUATION_RECORD in records:
        _require_file(metrics_path)
        expected_count = read_record(metrics_path, "clips")["clips"]
        if (row_count := len(_read_table(path))) != expected_count:
            raise DamagedRunError(path, f"has {row_count} rows for {expected_count} clips")
    elif metrics_path.is_file() and path.is_file():
        with path.open("rb") as file:
            is_evaluation = file.readline().startswith(b"clip,speaker,fold,emotion,predicted,")
        if is_evaluation:  # Without a record, a truncated metrics.json has no other symptom.
            try:
                json.loads(metrics_path.read_bytes())
            except ValueError as error:
                raise DamagedRunError(metrics_path, "is truncated") from error


def _verify_without_checksums(
    directory: Path, notebook: str, record: Record, *, is_published: bool
) -> None:
    """Check a notebook's predictions against each other, their embeddings and the clip table."""
    corpus, is_workbook = record["inputs"]["corpus"], notebook in _WORKBOOK_NOTEBOOKS
    paths = [directory / "figures/results" / corpus / f"{name}.csv" for name in record["results"]]
    tables = {path: _read_table(path) for path in paths}
    for path, table in tables.items():
        for reference_path, reference in tables.items():
            row_count = len(table)
            if row_count < len(reference) and table["clip"].equals(reference["clip"][:row_count]):
                # Another notebook may have tested one system on fewer folds.
                ends_within_fold = (
                    "fold" in reference
                    and reference.fold[row_count - 1] == reference.fold[row_count]
                )
                if is_workbook or ends_within_fold:
                    expected = f"{len(reference)} rows of {reference_path.name}"
                    raise DamagedRunError(path, f"has only {row_count} of the {expected}")
    if is_published:
        return

    clips_path = directory / "clips" / corpus / f"{notebook}.csv"
    clips = _read_table(clips_path)
    for path, table in tables.items():
        if len(missing_clips := table["clip"][~table["clip"].isin(clips["clip"])]):
            raise DamagedRunError(
                clips_path, f"lacks the clip {missing_clips.iloc[0]!r} of {path.name}"
            )
        if (
            is_workbook
            and path.stem == "best"
            and len(table) < (row_count := clips.emotion.count())
        ):
            raise DamagedRunError(path, f"has only {len(table)} of {row_count} labelled clips")
        arrays_path = directory / "embeddings" / corpus / f"{path.stem}.safetensors"
        key = get_result_key(record, path.relative_to(directory).as_posix())
        is_member = key.system == "mcil" and key.member not in (None, "majority")
        needs_arrays = is_workbook and (is_member or key.system in _EMOCEPTION_SYSTEMS)
        row_count = _count_array_rows(arrays_path) if needs_arrays or arrays_path.exists() else 0
        if len(table) < row_count:
            raise DamagedRunError(path, f"has only {len(table)} rows for {row_count} embeddings")


def _read_table(path: Path) -> pd.DataFrame:
    _require_file(path)
    with suppress(ValueError):
        if path.read_bytes().endswith(b"\n") and len(table := read_stored(path)):
            return table
    raise DamagedRunError(path, "is truncated")


def _count_array_rows(path: Path) -> int:
    _require_file(path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_slice(file.keys()[0]).get_shape()[0]
    except safetensors.SafetensorError as error:
        raise DamagedRunError(path, "is truncated") from error
