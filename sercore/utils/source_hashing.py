"""Hashes of the package's source code and of the library versions that it imports."""

import ast
import hashlib
import inspect
import sys
import uuid
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]
_DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit-learn", "yaml": "pyyaml"}
"""Distribution names by import name, which avoids a slow scan of every installed distribution."""
_NO_EFFECT_ON_RESULTS = {
    "filelock", "sercore.errors", "sercore.utils.cache_eviction", "sercore.utils.paths",
    "sercore.utils.progress",
}  # fmt: skip


def _get_file_signature(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


_PATHS = {
    ".".join(path.relative_to(_ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in _ROOT.rglob("[a-z_]*.py")
}
"""Source files by module name."""
_SIGNATURES = {name: _get_file_signature(path) for name, path in _PATHS.items()}
"""Each source file's mtime and size when the package was imported."""


def hash_code(*definitions: Any) -> str:
    """Hash the modules of `definitions` (modules, classes or functions); see `hash_modules`."""
    return hash_modules(getattr(inspect.getmodule(item), "__name__", "") for item in definitions)


def hash_package() -> str:
    """Return `hash_modules` of every module in the package."""
    return hash_modules(_PATHS)


def hash_modules(names: Iterable[str]) -> str:
    """Hash these package modules, their transitive imports, and the imported libraries' versions.

    The hash is random if a module is outside the package, or its file has changed since the
    package was imported: the source on disk may then differ from the code that runs.
    """
    pending, sources = set(names), dict[str, bytes]()
    libraries = {"numpy", "scipy"}  # Other libraries compute with these.
    while pending:
        name = pending.pop()
        if name not in _PATHS or _get_file_signature(_PATHS[name]) != _SIGNATURES[name]:
            return uuid.uuid4().hex
        sources[name], imports = _parse_module(name)
        pending |= (imports & _PATHS.keys()) - sources.keys()
        libraries |= imports - _PATHS.keys()
    versions = [(name, get_library_version(name)) for name in sorted(libraries)]
    description = repr([sys.version_info[:2], sorted(sources.items()), versions])
    return hashlib.sha256(description.encode()).hexdigest()[:32]


def list_imports(source: str | bytes) -> set[str]:
    """Return the package modules and top-level third-party libraries that `source` imports.

    Examples
    --------
    >>> sorted(list_imports("import os, scipy.fft; from sercore import tables"))
    ['scipy', 'sercore.tables']
    """
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {member if member in _PATHS else str(node.module) for member in members}
    names = {name if name in _PATHS else name.partition(".")[0] for name in names}
    return names - sys.stdlib_module_names - _NO_EFFECT_ON_RESULTS


@cache
def get_library_version(name: str) -> str:
    """Return the version of the top-level module `name`, without importing it; "" if absent."""
    try:
        return metadata.version(_DISTRIBUTIONS.get(name, name))
    except metadata.PackageNotFoundError:
        return " ".join(map(metadata.version, metadata.packages_distributions().get(name, [])))


@cache
def _parse_module(name: str) -> tuple[bytes, set[str]]:
    """Return the hash of a module's source, and its imports."""
    source = _PATHS[name].read_bytes()
    return hashlib.sha256(source).digest(), list_imports(source)
