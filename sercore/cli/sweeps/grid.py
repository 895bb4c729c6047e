"""Expansion of a TOML grid into points."""

import json
import math
import re
import tomllib
from contextlib import chdir
from itertools import product
from pathlib import Path
from typing import Any

from sercore.cli.notebooks import check_parameters, find_notebook, read_parameter_names
from sercore.cli.sweeps.point import Point
from sercore.errors import SercoreError, require_choice
from sercore.utils.cache import hash_values

MAX_POINTS = 10_000
_DEFAULTS = {"notebooks": [], "corpora": "ravdess", "profile": "quick", "seeds": 0}


def read_grid(file: Path, out: Path) -> list[Point]:
    """Return a point for each combination of the values in `file`, with directories in `out`.

    Paths are relative to `file`. A parameter adds no points for a notebook that lacks it.
    """
    axes, parameters = _read_axes(file)
    if (point_count := math.prod(map(len, [*axes.values(), *parameters.values()]))) > MAX_POINTS:
        raise SercoreError(f"{file} has {point_count:,} points, and the limit is {MAX_POINTS:,}.")
    base, out = file.absolute().parent, out.absolute()
    points: dict[Path, Point] = {}
    with chdir(base):
        paths = [find_notebook(str(name)).absolute() for name in axes["notebooks"]]
    declared = {path: read_parameter_names(path) for path in paths}
    declared_names = set().union(*declared.values())
    for corpus, profile, *values, seed in product(
        axes["corpora"], axes["profile"], *parameters.values(), axes["seeds"]
    ):
        combination = dict(zip(parameters, values, strict=True))
        check_parameters(
            combination | {"seed": seed}, profile=profile, declared_names=declared_names | {"seed"}
        )
        for path in paths:
            arguments = {
                name: value
                for name, value in (combination | {"seed": seed}).items()
                if name in declared[path]
            }
            directory = out / _make_directory_name(path.stem, corpus, profile, arguments)
            point = Point(str(path), corpus, profile, arguments, str(base), str(directory))
            if points.setdefault(directory, point).notebook != point.notebook:
                raise SercoreError(f"{file} has two notebooks named {path.name}. Rename one.")
    return list(points.values())


def _read_axes(file: Path) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
    try:
        grid = json.loads(json.dumps(tomllib.loads(file.read_text(encoding="utf-8-sig"))))
    except ValueError as error:
        raise SercoreError(f"{file} is not TOML: {error}") from error
    except TypeError as error:
        raise SercoreError(f"{file} holds a date or a time value. Put it in quotes.") from error
    for key in grid:
        require_choice("key", key, [*_DEFAULTS, "parameters"])
    parameters = grid.pop("parameters", {})
    if not isinstance(parameters, dict) or {"seed", *_DEFAULTS} & set(parameters):
        raise SercoreError(
            f"In {file}, {', '.join(_DEFAULTS)} must precede the [parameters] table."
        )

    def make_axes(table: dict[str, Any]) -> dict[str, list[Any]]:
        for name, value in table.items():
            if value == []:
                raise SercoreError(f"{file} has no values for {name}.")
        return {
            name: value if isinstance(value, list) else [value] for name, value in table.items()
        }

    return make_axes(_DEFAULTS | grid), make_axes(parameters)


def _make_directory_name(
    notebook: str, corpus: Any, profile: str, parameters: dict[str, Any]
) -> str:
    """Return a readable name that depends only on the point, not on the rest of its grid."""
    settings = sorted(parameters.items())
    parts = [
        notebook,
        Path(str(corpus)).stem,
        profile,
        *(f"{name}={value}" for name, value in settings),
    ]
    readable = re.sub(r"[^\w.=-]+", "-", "-".join(parts), flags=re.ASCII)
    return f"{readable[:80].strip('.-')}-{hash_values(notebook, corpus, profile, settings)[:8]}"
