"""Corpus metadata, and recognition of published layouts by their file names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sercore.corpora.labels import EMOTION_SYNONYMS, normalise_emotions
from sercore.errors import SercoreError

USER_DATA_CREDIT = "Your own data, under its own licence"
VOTED_CLARITY = "the proportion of raters who chose the clip's emotion"


@dataclass(frozen=True)
class Archive:
    """The URL and checksum of a zip archive."""

    url: str
    checksum: str


@dataclass(frozen=True, kw_only=True)
class Source:
    """The name, licence and citation of a corpus."""

    name: str
    title: str
    credit: str
    """The licence and citation."""
    clarity: str = "the corpus's clarity column, or else " + VOTED_CLARITY
    """What its `clarity` column measures."""


@dataclass(frozen=True, kw_only=True)
class Layout(Source):
    """A published corpus, recognised by its file names."""

    pattern: str
    """Matches the end of an audio file's path, without the extension. The match is the clip id."""
    read_labels: Callable[[Path, pd.DataFrame], pd.DataFrame]
    """Maps the directory and a table of `pattern`'s named groups to clip table columns.

    A `skipped` column holds the reason for each excluded row.
    """
    archive: Archive | None = None
    access_instructions: str = ""

    def match(self, path: Path) -> re.Match[str] | None:
        """Match `pattern` against the end of `path`, without its extension."""
        return re.search(f"(?<=/)(?:{self.pattern})$", path.with_suffix("").as_posix())

    def read_rows(self, directory: Path, files: list[Path]) -> pd.DataFrame:
        """Return a row for each of the audio `files`, with labels read from `directory`."""
        matches = {path: match for path in files if (match := self.match(path))}
        if not matches:
            raise SercoreError(
                f"{directory} contains no audio that matches the layout of {self.title}."
            )
        rows = pd.DataFrame(
            {"clip": [match[0] for match in matches.values()], "path": map(str, matches)}
        )
        fields = pd.DataFrame([match.groupdict() for match in matches.values()])
        try:
            labels = self.read_labels(directory, fields)
        except SercoreError:
            raise
        except (ValueError, KeyError, IndexError) as error:
            raise SercoreError(
                f"Cannot read {self.title}'s labels in {directory}: {error!r}"
            ) from error
        rows = mark_skipped(pd.concat([rows, labels], axis=1), False, "")
        directory_emotions = normalise_emotions(pd.Series([path.parent.name for path in matches]))
        is_conflicting = (
            directory_emotions.isin(EMOTION_SYNONYMS)
            & rows.emotion.notna()
            & (directory_emotions != rows.emotion)
        )
        if is_conflicting.any():
            index = is_conflicting.idxmax()
            raise SercoreError(
                f"{rows.path[index]} is {rows.emotion[index]} in {self.title}, "
                f"but its directory is named after {directory_emotions[index]}. "
                "Pass a manifest with the intended labels."
            )
        # An archive extracted twice contains each clip twice, possibly at different depths.
        is_usable = rows.skipped.isna()
        first_paths = (
            rows.path[is_usable]
            .groupby([fields[name].fillna("") for name in fields if name != "directory"])
            .transform("first")
        )
        rows = mark_skipped(
            rows,
            is_usable & (rows.path != first_paths.reindex(rows.index)),
            "it is the same clip as " + first_paths,
        )
        unmatched_files = [path for path in files if path not in matches]
        return append_skipped_files(
            rows, unmatched_files, f"its name does not match the layout of {self.title}"
        )


def mark_skipped(
    rows: pd.DataFrame, mask: pd.Series | bool, reason: str | pd.Series
) -> pd.DataFrame:
    """Return `rows` with `skipped` set to `reason` where `mask` is true and it was missing."""
    reasons = rows.get("skipped", pd.Series(index=rows.index, dtype=str)).astype(str)
    return rows.assign(skipped=reasons.mask(mask & reasons.isna(), reason))


def append_skipped_files(rows: pd.DataFrame, files: list[Path], reason: str) -> pd.DataFrame:
    """Append a skipped row for each of `files`, making integer and boolean columns nullable."""
    if not files:
        return rows
    dtypes = dict.fromkeys(rows.select_dtypes("int64"), "Int64") | dict.fromkeys(
        rows.select_dtypes("bool"), "boolean"
    )
    skipped_rows = pd.DataFrame({"path": map(str, files), "skipped": reason})
    return pd.concat([rows.astype(dtypes), skipped_rows], ignore_index=True)


def find_label_files(directory: Path, pattern: str, *, required: bool = False) -> list[Path]:
    """Return the sorted paths under `directory` that match the glob `pattern`, at any depth.

    Hidden files, such as macOS's ``._`` files, are ignored. With `required`, no match is an error.
    """
    paths = directory.rglob(pattern, case_sensitive=False, recurse_symlinks=True)
    files = sorted(path for path in paths if not path.name.startswith("."))
    if required and not files:
        raise SercoreError(
            f"{directory} lacks {pattern}. Pass the directory that contains both audio and labels."
        )
    return files
