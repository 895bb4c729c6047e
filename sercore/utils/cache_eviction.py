"""Listing of cache entries, and LRU eviction to a size limit."""

import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sercore.errors import SercoreError
from sercore.utils.paths import get_cache_directory

KINDS = (
    "curves", "embeddings", "encoders", "features", "frozen", "maps", "networks", "outputs",
    "probes", "products", "segments", "validation", "synthetic", "threads",
)  # fmt: skip
"""The cache's subdirectories. Nothing outside them is counted or removed."""

CHECKSUM_SUFFIX = ".crc"
"""The suffix of an entry's checksum file, whose mtime is the entry's last access time."""

_DEFAULT_LIMIT_GB = 50
_MIN_IDLE_SECONDS = 24 * 3600
_CHECK_INTERVAL_SECONDS = 3600


@dataclass(frozen=True)
class CacheEntry:
    """A cached file or directory, or the temporary directory of an unfinished write."""

    kind: str
    path: Path
    size_bytes: int
    access_time: float


def get_size_limit() -> float:
    """Return `SERCORE_CACHE_GB` in bytes."""
    text = os.environ.get("SERCORE_CACHE_GB") or _DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if (gigabytes := float(text)) >= 0:
            return gigabytes * 1e9
    raise SercoreError(f"SERCORE_CACHE_GB must be a non-negative number, not {text!r}.")


def list_entries() -> Iterator[CacheEntry]:
    """Yield every entry under `KINDS`. Files that sercore did not write are skipped."""
    for kind in KINDS:
        for parent, subdirectories, files in (get_cache_directory() / kind).walk():
            markers = {
                name.removesuffix(CHECKSUM_SUFFIX): name
                for name in files
                if name.endswith(CHECKSUM_SUFFIX)
            }
            markers |= {name: name for name in subdirectories if name.startswith(".partial-")}
            subdirectories[:] = set(subdirectories) - set(markers)
            for name, marker in markers.items():
                with suppress(FileNotFoundError):  # Another process removed it.
                    access_time = (parent / marker).stat().st_mtime
                    yield CacheEntry(kind, parent / name, _measure_size(parent / name), access_time)


def update_access_time(checksum_path: Path) -> None:
    """Set the mtime of an entry's checksum file, unless it is missing or read-only."""
    with suppress(OSError):
        os.utime(checksum_path)


def enforce_size_limit() -> None:
    """Evict the least recently used entries until the cache fits its limit, at most hourly.

    Entries accessed in the last 24 hours are exempt, since a running job may be reading them.
    """
    max_bytes, marker = get_size_limit(), get_cache_directory() / ".checked"
    if marker.exists() and time.time() - marker.stat().st_mtime < _CHECK_INTERVAL_SECONDS:
        return
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    _evict_entries(max_bytes, accessed_before=time.time() - _MIN_IDLE_SECONDS)


def clear_cache() -> None:
    """Remove every entry."""
    _evict_entries(-1, accessed_before=math.inf)


def describe_cache() -> str:
    """Return the cache's directory and limit, and its size and entry count by kind."""
    counts, sizes = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    for entry in list_entries():
        counts[entry.kind] += 1
        sizes[entry.kind] += entry.size_bytes
    total_gb, limit_gb = sum(sizes.values()) / 1e9, get_size_limit() / 1e9
    lines = [f"{get_cache_directory()} uses {total_gb:.2f} of {limit_gb:g} GB."]
    for kind in sorted(filter(counts.get, KINDS), key=sizes.__getitem__, reverse=True):
        lines.append(f"{kind:>12} {sizes[kind] / 1e9:8.2f} GB, entries: {counts[kind]:,}")
    return "\n".join(lines)


def _evict_entries(max_bytes: float, *, accessed_before: float) -> None:
    entries = sorted(list_entries(), key=lambda entry: entry.access_time)
    total_bytes = sum(entry.size_bytes for entry in entries)
    for entry in entries:
        if total_bytes <= max_bytes or entry.access_time > accessed_before:
            break
        total_bytes -= entry.size_bytes
        # The checksum file is removed last, so that a partly removed entry is still listed.
        for path in (Path(f"{entry.path}{suffix}") for suffix in ("", ".lock", CHECKSUM_SUFFIX)):
            with suppress(FileNotFoundError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _measure_size(path: Path) -> int:
    paths = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in paths if file.is_file())
