"""The on-disk cache of derived data, keyed by content, settings and code."""

import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from sercore.errors import require_choice
from sercore.utils import cache_eviction
from sercore.utils.paths import get_cache_directory, write_atomically
from sercore.utils.source_hashing import hash_code


def hash_values(*parts: object) -> str:
    """Hash arrays by content, lists and tuples recursively, and other values by `repr`.

    Examples
    --------
    >>> hash_values(np.zeros(2)) == hash_values(np.zeros(2)) != hash_values(np.zeros((1, 2)))
    True
    """
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        elif isinstance(part, list | tuple):
            digest.update(hash_values(*part).encode())
        else:
            digest.update(repr(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()[:32]


def hash_file(path: str | Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_cache_key(kind: str, definition: object, *inputs: object) -> str:
    """Return the name of the cache entry that `definition` computes from `inputs`.

    Parameters
    ----------
    kind
        One of `cache_eviction.KINDS`, which is the entry's subdirectory.
    definition
        A function or class. Its module, that module's transitive imports and the versions of the
        imported libraries are hashed.
    *inputs
        Content and settings, as `hash_values` takes them. Pass a live network or loss through
        `object_hashing.hash_object`, which covers its captured values.
    """
    require_choice("cache kind", kind, cache_eviction.KINDS)
    return f"{kind}/{hash_values(hash_code(definition), inputs)}"


@contextmanager
def use_temporary_cache() -> Iterator[None]:
    """Point `SERCORE_CACHE` at an empty temporary directory, for the block and its subprocesses."""
    previous = os.environ.get("SERCORE_CACHE")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SERCORE_CACHE"] = directory
        try:
            yield
        finally:
            if previous is None:
                del os.environ["SERCORE_CACHE"]
            else:
                os.environ["SERCORE_CACHE"] = previous


def get_or_create_entry(key: str, write: Callable[[Path], object]) -> Path:
    """Return the path of a cache entry, creating it atomically if it is missing or corrupt.

    Parameters
    ----------
    key
        The result of `make_cache_key`, optionally with a suffix.
    write
        Creates a file, or a directory of files, at the path that it is passed. A file lock keeps
        concurrent processes from computing the same entry.
    """
    path = get_cache_directory() / key
    if not has_valid_checksum(path):
        cache_eviction.enforce_size_limit()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not has_valid_checksum(path):
                with write_atomically(path) as temporary_path:
                    write(temporary_path)
                    with write_atomically(_get_checksum_path(path)) as checksum_path:
                        checksum_path.write_bytes(_compute_checksum(temporary_path))
                    if path.is_dir():
                        shutil.rmtree(path)
    return path


def has_valid_checksum(path: Path) -> bool:
    """Return whether the entry at `path` exists and matches its stored checksum.

    Also updates the mtime of the checksum file, which LRU eviction reads.
    """
    cache_eviction.update_access_time(_get_checksum_path(path))
    try:
        return _get_checksum_path(path).read_bytes() == _compute_checksum(path)
    except FileNotFoundError:
        return False


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(path.name + cache_eviction.CHECKSUM_SUFFIX)


def _compute_checksum(path: Path) -> bytes:
    checksum = 0
    for file_path in sorted(path.iterdir()) if path.is_dir() else [path]:
        with file_path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return checksum.to_bytes(4)


def get_or_compute_array(
    key: str, row_count: int, make_batches: Callable[[], Iterable[NDArray[Any]]]
) -> NDArray[Any]:
    """Return a cached array as a copy-on-write memory map, computing it on a cache miss.

    Parameters
    ----------
    key
        The result of `make_cache_key`.
    row_count
        The length of the array's first axis.
    make_batches
        Returns consecutive batches of rows, which are streamed to disk.
    """

    def write_array(path: Path) -> None:
        with path.open("wb") as file:
            for batch in make_batches():
                if file.tell() == 0:
                    shape = (row_count, *batch.shape[1:])
                    header = {"descr": batch.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(np.ascontiguousarray(batch).data)

    return np.asarray(np.load(get_or_create_entry(f"{key}.npy", write_array), mmap_mode="c"))
