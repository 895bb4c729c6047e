"""`sercore repeat`: rerun the notebooks in a run directory, and compare the results."""

from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

import click

from sercore.cli.execution import UNFINISHED_SUFFIX, read_notebook
from sercore.cli.notebooks import find_notebook, run_notebooks
from sercore.corpora import LAYOUTS
from sercore.errors import SercoreError
from sercore.results.compatibility import hash_cells
from sercore.results.integrity import verify_run
from sercore.results.records import EVALUATION_RECORD, read_records
from sercore.utils.cache import hash_file
from sercore.utils.paths import (
    lock_output_directory,
    require_empty_directory,
    require_writable_directory,
)

_COMPARED_FIELDS = {
    "inputs": "clips or parameters", "all_settings": "settings", "weights": "weights",
    "split": "split", "versions": "versions", "arithmetic": "device or threads",
}  # fmt: skip
_RELEASED_HASHES = {
    "00_corpus": {"6fc95dbc55e2233ec33753746656e0df", "c02c036b5ccf06dcc1100b042a64d110"},
    "01_features": {"ec2261daa5ee61d077b126bdb910b427", "ad68cdfe918c8961f916676b788e79d3"},
    "02_psychometric_curves": {
        "f486b5a533afbda6fb0bce99444aed89",
        "6058479c2e59d113a1253e48e1378ccd",
    },
    "03_mcil_stages": {"1be3591d8d9f099a32d35c992bdc0979", "9d5b42afa5fa8a9227c44d45ca2f53bb"},
    "04_mcil_ablations": {"d21621178adc31ed1c8fe2703049468d", "9c30c085e04a224cd1fa873bb3add0b3"},
    "05_emoception": {"cca27553d018b09cb524e2103e82be4b", "0b70046ec0e35394eb94315a8ddc4c17"},
    "06_speech_encoders": {"e96460c410043b86a4d52801fff75027", "e8f6923dfdd806973bf2403dc7aa3cd6"},
    "07_explorer": {"a0fc5ff397edc4e709da122d5f6f7543"},
    "08_your_recordings": {"3c8c219cb57c469cbe6425fdbec1c858", "ac9937a86010ba6a261ad2463dfdabf8"},
}
"""The `hash_cells` of each notebook in earlier releases, whose imports no longer resolve."""


def repeat_run(directory: Path, *, out: Path, corpus: str | list[str] | None) -> tuple[str, int]:
    """Execute the notebooks in `directory` into `out`, with their recorded parameters.

    `corpus` is the corpus's current path, if it has moved. Returns a summary of the differences
    between the two runs, and the number of unreadable audio files.
    """
    directory, out = directory.absolute(), out.absolute()
    require_writable_directory(out)
    verify_run(directory)
    calls = {
        path: read_notebook(path).metadata.get("papermill", {})
        for path in sorted(directory.glob("[!.]*.ipynb"))
        if not path.name.endswith(UNFINISHED_SUFFIX)
    }
    if not (calls := {path: call for path, call in calls.items() if "base" in call}):
        raise SercoreError(f"{directory} holds no notebook that `sercore run` has finished.")
    with lock_output_directory(out):
        require_empty_directory(out)
        unusable_count = _execute_calls(calls, out, corpus and _make_absolute(corpus))
    lines = ["", *_describe_differences(directory, out), f"The new run is in {out}"]
    return "\n".join(lines), unusable_count


def _execute_calls(
    calls: dict[Path, dict[str, Any]], out: Path, corpus: str | list[str] | None
) -> int:
    """Execute each notebook, and return the number of unreadable audio files."""
    failures, unusable_count = [], 0
    for path, call in calls.items():
        parameters = {
            name: value
            for name, value in call["parameters"].items()
            if name not in ("corpus", "profile", "out")
        }
        record = read_records(path.parent).get(path.stem, {})
        try:
            with chdir(call["base"] if Path(call["base"]).is_dir() else "."):
                _, unusable_count = run_notebooks(
                    [_select_source(path)],
                    corpus=corpus or call["corpus"],
                    profile=call["profile"],
                    out=out,
                    parameters=parameters,
                    threads=record.get("threads"),
                    is_locked=True,
                )
        except SercoreError as error:
            failures.append(str(error))
    if failures:
        raise SercoreError("\n".join(dict.fromkeys(failures)))
    return unusable_count


def _select_source(executed: Path) -> Path:
    """Return `executed`, or the current notebook if it is an unedited one of an earlier release."""
    cells = [
        cell
        for cell in read_notebook(executed).cells
        if "injected-parameters" not in cell.metadata.get("tags", [])
    ]
    if hash_cells({"cells": cells}) not in _RELEASED_HASHES.get(executed.stem, ()):
        return executed
    click.echo(f"{executed.name} is from an earlier release, so the current one runs.", err=True)
    return find_notebook(executed.stem)


def _make_absolute(corpus: str | list[str]) -> str | list[str]:
    """Make the paths in `corpus` absolute, and leave the names of published corpora unchanged."""

    def resolve_name(name: str) -> str:
        return name if name.lower() in LAYOUTS else str(Path(name).expanduser().absolute())

    return resolve_name(corpus) if isinstance(corpus, str) else [*map(resolve_name, corpus)]


def _describe_differences(original: Path, repeated: Path) -> Iterator[str]:
    """Yield a line per notebook whose record differs, then the count of identical predictions."""
    original_records, repeated_records = read_records(original), read_records(repeated)
    original_records.pop(EVALUATION_RECORD, None)  # Only notebooks are repeated.
    for record in [*original_records.values(), *repeated_records.values()]:
        del record["inputs"]["corpus"]  # The fingerprint identifies a renamed corpus.
    for name, record in original_records.items():
        if changes := [
            description
            for key, description in _COMPARED_FIELDS.items()
            if record.get(key) != repeated_records.get(name, {}).get(key)
        ]:
            yield f"{name} differs in: {', '.join(changes)}."
    expected, actual = (
        {(path.name, hash_file(path)) for path in directory.glob("figures/results/*/*.csv")}
        for directory in (original, repeated)
    )
    yield f"{len(expected & actual)} of {len(expected)} predictions tables are identical."
