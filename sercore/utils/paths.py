"""Data and cache directories, atomic writes, and output directory checks and locks."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from sercore.errors import SercoreError


def get_data_directory() -> Path:
    """Return `SERCORE_DATA`, or the platform's user data directory."""
    return _resolve_directory("SERCORE_DATA", platformdirs.user_data_path("sercore"))


def get_cache_directory() -> Path:
    """Return `SERCORE_CACHE`, or the platform's user cache directory."""
    return _resolve_directory("SERCORE_CACHE", platformdirs.user_cache_path("sercore"))


def _resolve_directory(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as temporary_directory:
        path = Path(temporary_directory) / target.name
        yield path
        path.replace(target)


def require_empty_directory(path: Path) -> None:
    """Raise unless `path` is missing or an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise SercoreError(f"{path} already exists and is not empty. Choose a new directory.")


def require_writable_directory(path: Path) -> None:
    """Raise unless `path` is a writable directory or can be created. Nothing is left on disk."""
    path = path.absolute()
    existing = next(ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor))
    prefix = f"Cannot write to the output directory {path}"
    if not existing.is_dir():
        kind = "not a directory" if existing.exists() else "a dangling symbolic link"
        raise SercoreError(f"{prefix}: {existing} is {kind}.")
    try:
        with tempfile.TemporaryDirectory(dir=existing, prefix=".partial-") as probe:
            for name in set(path.relative_to(existing).parts) - {".."}:
                Path(probe, name).mkdir()
    except OSError as error:
        raise SercoreError(f"{prefix}: {error.strerror} in {existing}.") from error


@contextmanager
def lock_output_directory(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the output directory `path`, or raise at once if it is held.

    The operating system releases the lock of a killed process. The lock file is a hidden sibling
    of `path`, so `path` can stay empty or be replaced; only under a read-only parent is it inside.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    directory = path.parent if os.access(path.parent, os.W_OK) else path
    lock = FileLock(directory / f".sercore-{zlib.crc32(os.fsencode(path.name)):08x}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise SercoreError(
            f"Another run is writing to the output directory {path}. "
            "Wait for it to finish, or choose another directory."
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot unlink an open file.
            Path(lock.lock_file).unlink()
        lock.release()
