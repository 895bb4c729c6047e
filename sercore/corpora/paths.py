"""Resolution of a manifest's `path` cells to files, and the inverse."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import pandas as pd

from sercore.audio.files import is_audio, list_directory
from sercore.corpora.columns import fold_case, reject_values

logger = logging.getLogger(__name__)

type _NameIndex = dict[str, list[Path]]

_MAX_LISTED_CANDIDATES = 5


def resolve_paths(cells: pd.Series, manifest_path: Path) -> pd.Series:
    """Return the file that each cell names, or its literal path if there is no such file.

    A cell may differ in letter case, and omit the extension or leading subdirectories. Raise
    `SercoreError` if it then matches several files.
    """
    root = manifest_path.parent
    index_directory = cache(lambda directory: _index_names(directory.glob("*")))
    unique_cells = cells.drop_duplicates()
    literal_paths = {cell: _join_path(root, cell) for cell in unique_cells}
    candidates = {cell: _find_files(path, index_directory) for cell, path in literal_paths.items()}
    listed_files = {path for paths in candidates.values() for path in paths}
    if unresolved := [cell for cell, paths in candidates.items() if not paths]:
        index = _index_names(list_directory(root, strict=False).audio_files)
        for cell in unresolved:
            paths = _match_trailing_components(cell, index)
            # A file that another row lists does not substitute for a missing one of the same name.
            candidates[cell] = [] if listed_files.issuperset(paths) else paths
    ambiguous = unique_cells[[len(candidates[cell]) > 1 for cell in unique_cells]]
    if len(ambiguous):
        paths = candidates[ambiguous.iloc[0]]
        names = [*make_relative_paths(paths[:_MAX_LISTED_CANDIDATES], root)]
        names += ["…"] * (len(paths) > len(names))
        cause = (
            f"which matches {len(paths)} files: {', '.join(names)}. "
            f"Add the directory or the extension to the {len(ambiguous):,} ambiguous path(s)"
        )
        reject_values(ambiguous, "path", manifest_path, cause)
    if listed_files and (moved := [cell for cell in unresolved if candidates[cell]]):
        logger.warning(
            f"Found {len(moved):,} file(s) of {manifest_path.name} only in a subdirectory, "
            f"such as {candidates[moved[0]][0]}."
        )
    return cells.map(
        literal_paths | {cell: paths[0] for cell, paths in candidates.items() if paths}
    )


def make_relative_paths(paths: Iterable[str | Path], directory: Path) -> list[str]:
    """Return the POSIX paths from `directory`, which may be a symbolic link, to `paths`."""

    @cache
    def get_relative_directory(parent: Path) -> Path:
        if parent.drive != directory.absolute().drive:
            return parent
        relative = Path(os.path.relpath(parent, directory))
        if (directory / relative).resolve() == parent.resolve():
            return relative
        return Path(os.path.relpath(parent, directory.resolve()))

    names = (
        (get_relative_directory(path.parent) / path.name).as_posix() for path in map(Path, paths)
    )
    return ["./" * name[0].isspace() + name for name in names]  # Cells are stripped when read.


def _join_path(root: Path, cell: str) -> Path:
    """Join `cell` to `root`, trying either slash and both meanings of `..` after a symlink."""
    names = dict.fromkeys([cell.replace("\\", "/"), cell])
    roots = [root, root.resolve()] if ".." in cell else [root]
    paths = [Path(os.path.normpath(directory / name)) for directory in roots for name in names]
    return next(filter(Path.is_file, paths), paths[0])


def _find_files(path: Path, index_directory: Callable[[Path], _NameIndex]) -> list[Path]:
    """Return the files that equal `path` except in letter case or an added audio extension."""
    if path.is_file():
        return [path]
    directory = path.parent
    if not directory.is_dir():
        directory = Path(path.anchor)
        for part in path.parts[1:-1]:
            if not (directory / part).is_dir():
                matches = index_directory(directory).get(fold_case(part), [])
                if not (matches := [*filter(Path.is_dir, matches)]):
                    return []
                part = matches[0].name
            directory /= part
        if (directory / path.name).is_file():
            return [directory / path.name]
    return [*filter(Path.is_file, index_directory(directory).get(fold_case(path.name), []))]


def _match_trailing_components(cell: str, index: _NameIndex) -> list[Path]:
    *parents, name = map(fold_case, Path(cell.replace("\\", "/")).parts or [""])
    return [
        path
        for path in index.get(name, [])
        if [*map(fold_case, path.parts[-len(parents) - 1 : -1])] == parents
    ]


def _index_names(paths: Iterable[Path]) -> _NameIndex:
    """Index `paths` by case-folded name, and audio files also by their stem."""
    index = defaultdict(list)
    for path in sorted(paths):
        for name in {path.name, path.stem if is_audio(path) else path.name}:
            index[fold_case(name)].append(path)
    return index
