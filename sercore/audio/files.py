"""Discovery and loading of the audio files under user-supplied paths."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sercore.audio.loading import SAMPLE_RATE, SUFFIXES, Waveform, load_audio
from sercore.errors import SercoreError

type Paths = str | Path | Iterable[str | Path]


def to_path_list(paths: Paths) -> list[str]:
    """Convert a path, or an iterable of paths, to a list of strings."""
    return [str(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]


def is_audio(path: Path) -> bool:
    """Return whether `path` has an audio extension and is not hidden (as macOS's `._*` are)."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


class DirectoryListing(NamedTuple):
    """The files in a directory tree, sorted, without hidden files and hidden directories."""

    audio_files: list[Path]
    other_files: list[Path]
    """Files whose extension is not in `SUFFIXES`."""


def list_directory(directory: Path, *, strict: bool = True) -> DirectoryListing:
    """List `directory` recursively, following symbolic links. A missing one has no files.

    If `strict`, an unreadable subdirectory or an audio file whose name is not UTF-8 is an error.
    """

    def raise_listing_error(error: OSError) -> None:
        if strict and not isinstance(error, FileNotFoundError):
            raise SercoreError(f"Cannot list {error.filename}: {error.strerror}.") from error

    listing, visited = DirectoryListing([], []), set()
    for parent, subdirectories, names in directory.walk(
        on_error=raise_listing_error, follow_symlinks=True
    ):
        if (resolved := parent.resolve()) in visited:  # A symbolic link to a listed directory.
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for path in (parent / name for name in names if not name.startswith(".")):
            (listing.audio_files if is_audio(path) else listing.other_files).append(path)
    for path in listing.audio_files:
        if strict and re.search("[\ud800-\udfff]", str(path)):
            raise SercoreError(f"The name of {str(path)!a} is not UTF-8. Rename it.")
    return DirectoryListing(*map(sorted, listing))


def list_audio_files(directory: Path) -> list[Path]:
    """Return the audio files of `list_directory`."""
    return list_directory(directory).audio_files


def describe_other_files(paths: list[Path]) -> str:
    """Return a message that counts a listing's `other_files` by extension.

    Examples
    --------
    >>> describe_other_files([Path("a.txt"), Path("b.TXT"), Path("LICENSE")])
    "Skipped 3 files without an audio extension: '.txt' (2), '' (1)."
    """
    counts = Counter(path.suffix.lower() for path in paths)
    extensions = [f"{suffix!r} ({count:,})" for suffix, count in counts.most_common(10)]
    extensions += ["…"] * (len(counts) > len(extensions))
    noun = "file" if len(paths) == 1 else "files"
    return f"Skipped {len(paths):,} {noun} without an audio extension: {', '.join(extensions)}."


def read_recording(path: str) -> Waveform:
    """Load a file as an untrimmed mono waveform at `SAMPLE_RATE`."""
    return load_audio(path, sample_rate=SAMPLE_RATE)
