"""`sercore run`: find notebooks and execute them with papermill."""

__lazy_modules__ = ["sercore.utils.devices"]

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from importlib.metadata import files
from pathlib import Path
from typing import Any, TextIO

import papermill

from sercore.cli.execution import UNFINISHED_SUFFIX, KernelGroup, execute_notebook, read_notebook
from sercore.cli.scheduling import make_schedule, run_schedule
from sercore.config import resolve_settings
from sercore.corpora import compute_fingerprint, find_corpus, read_corpus
from sercore.corpora.splits import require_speakers
from sercore.errors import SercoreError, require_choice, require_integer
from sercore.results.compatibility import require_compatible_directory
from sercore.results.run import create_run_directory
from sercore.utils.devices import select_device
from sercore.utils.paths import lock_output_directory, require_writable_directory


def find_bundled_files(pattern: str) -> list[Path]:
    """Return the files that match `pattern` in the checkout, or else in the installed wheel."""
    root = Path(__file__).parents[2]
    if (root / "pyproject.toml").exists():
        return sorted(root.glob(pattern))
    return sorted(Path(file.locate()) for file in files("sercore") or [] if file.match(pattern))


def list_bundled_notebooks() -> list[Path]:
    """Return the paths of the workbook's notebooks, in order."""
    return find_bundled_files("notebooks/[0-9][0-9]_*.ipynb")


def find_notebook(name: str) -> Path:
    """Resolve a file path, or a bundled notebook's number or name, to a path."""
    if Path(name).is_file():
        return Path(name)
    paths = {
        key: path
        for path in list_bundled_notebooks()
        for key in (path.stem[:2], path.stem, path.name)
    }
    if name not in paths:
        require_choice("notebook", name, [path.stem for path in list_bundled_notebooks()])
    return paths[name]


def read_parameter_names(path: Path) -> set[str]:
    """Return the names in a notebook's parameters cell."""
    return set(papermill.inspect_notebook(read_notebook(path)))


def needs_speakers(declared: set[str], parameters: Mapping[str, Any]) -> bool:
    """Return whether a notebook with the `declared` parameters makes speaker-independent folds."""
    return "share_speakers" in declared and not parameters.get("share_speakers")


def check_parameters(
    parameters: Mapping[str, Any], *, profile: str, declared_names: set[str]
) -> None:
    """Raise if a parameter's name is not in `declared_names`, or its value is invalid."""
    for name in parameters:
        require_choice("parameter", name, sorted(declared_names - {"corpus", "profile", "out"}))
    settings = vars(resolve_settings(profile))
    resolve_settings(profile, **{name: parameters[name] for name in parameters if name in settings})
    require_integer("seed", parameters.get("seed", 0), minimum=0)


def run_notebooks(
    notebooks: Sequence[Path],
    *,
    corpus: str | list[str] | None,
    profile: str,
    out: Path | None,
    parameters: Mapping[str, Any],
    workers: int | None = None,
    threads: int | None = None,
    is_locked: bool = False,
) -> tuple[Path, int]:
    """Validate the arguments, then execute `notebooks` into the directory `out`.

    Each notebook receives the `parameters` that its parameters cell declares. A failure is raised
    after the remaining notebooks have run. `is_locked` means that the caller has locked `out`.
    See `make_schedule` for `workers` and `threads`.
    Returns the output directory and the number of unreadable audio files.
    """
    declared = {path: read_parameter_names(path) for path in notebooks}
    check_parameters(parameters, profile=profile, declared_names=set().union(*declared.values()))
    if "device" in parameters:
        select_device(parameters["device"])
    bundled = {path.resolve() for path in list_bundled_notebooks()}
    schedule = make_schedule(
        list(declared),
        is_bundled=all(path.resolve() in bundled for path in declared),
        device=parameters.get("device", "auto"),
        workers=workers,
        threads=threads,
    )
    require_writable_directory(out or Path("runs"))
    located_corpus = find_corpus(corpus)
    label_source = parameters.get("label_source") or "corpus"
    validation = read_corpus(
        located_corpus, parameters.get("corrections"), label_source=label_source
    )
    if any(needs_speakers(names, parameters) for names in declared.values()):
        require_speakers(validation.clips)
    out = out or create_run_directory(located_corpus.source.name, profile)
    values = {"corpus": corpus or located_corpus.source.name, "profile": profile, "out": str(out)}
    values.update(parameters)
    call = {"corpus": values["corpus"], "profile": profile, "base": str(Path.cwd())}
    corpus_inputs = {
        "corpus": located_corpus.source.name,
        "corpus_fingerprint": compute_fingerprint(validation.clips),
    }
    kernels = KernelGroup(schedule.variables)

    def run_notebook(path: Path, stdout: TextIO, stderr: TextIO) -> None:
        target = (out / path.name).with_suffix(".ipynb")
        arguments = {name: values[name] for name in values if name in declared[path]}
        execute_notebook(
            path, target, arguments, call, kernels=kernels, stdout=stdout, stderr=stderr
        )

    with nullcontext() if is_locked else lock_output_directory(out):
        for path in declared:
            configuration = _infer_configuration(path, values, corpus_inputs)
            outputs = f"{path.stem}.ipynb", f"{path.stem}{UNFINISHED_SUFFIX}"
            require_compatible_directory(
                out, path.stem, configuration, outputs=outputs, source=path
            )
        failures = run_schedule(schedule, run_notebook, kernels)
    if failures:
        raise SercoreError("\n".join(failures))
    return out, validation.skipped.is_broken.sum()


def _infer_configuration(
    notebook: Path, values: Mapping[str, Any], corpus_inputs: Mapping[str, str]
) -> dict[str, Any]:
    """Return the inputs that `notebook` will record, as far as its parameters cell declares them.

    Its `Run` checks the rest. A notebook without a profile, such as the explorer, has none.
    """
    parameters = {}
    for name, declaration in papermill.inspect_notebook(read_notebook(notebook)).items():
        with suppress(ValueError, SyntaxError):  # The default is not a literal.
            default = declaration["default"]
            parameters[name] = values[name] if name in values else ast.literal_eval(default)
    if "profile" not in parameters:
        return {}
    configuration: dict[str, Any] = dict(corpus_inputs) if "corpus" in parameters else {}
    if any(parameters.get(name) != values.get(name) for name in ("corrections", "label_source")):
        configuration.pop("corpus_fingerprint", None)
    defaults = vars(resolve_settings(parameters["profile"]))
    for name, value in parameters.items():
        if name in ("profile", "seed", "share_speakers", *defaults):
            configuration[name] = defaults.get(name) if value is None else value
    return json.loads(json.dumps(configuration))
