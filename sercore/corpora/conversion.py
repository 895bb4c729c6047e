"""Reading of any corpus layout, described by a file-name pattern, a column map and a label map."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from sercore.audio.files import describe_other_files
from sercore.corpora import manifest
from sercore.corpora.classes import merge_classes
from sercore.corpora.column_map import ColumnMap, Table
from sercore.corpora.columns import fold_case
from sercore.corpora.joining import join_corpora, join_sources
from sercore.corpora.labels import normalise_emotions
from sercore.corpora.loading import find_corpus, list_corpus_directory
from sercore.corpora.paths import make_relative_paths, resolve_paths
from sercore.corpora.patterns import match_pattern
from sercore.corpora.source import USER_DATA_CREDIT, Source, append_skipped_files
from sercore.corpora.validation import MAX_EMOTIONS
from sercore.errors import SercoreError
from sercore.tables import select_emotion_columns, sort_emotions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConvertedCorpus:
    """The rows of a corpus for `validate_clips`, and the columns that they were read from."""

    source: Source
    rows: pd.DataFrame
    original_labels: list[str]
    used_columns: dict[str, str]
    """The heading, pattern field or template of each manifest column."""
    ignored_columns: list[str]


def convert_corpora(
    names: Sequence[str],
    *,
    pattern: str | None,
    columns: Mapping[str, str],
    labels: Mapping[str, str],
) -> ConvertedCorpus:
    """Read and join corpora of any layout.

    Parameters
    ----------
    names
        Corpus names, directories or tables.
    pattern
        Extracts columns from each file's path. See `match_pattern`.
    columns
        See `ColumnMap`.
    labels
        Maps a label to its replacement, or to "" to leave its clips unlabelled.
    """
    parts = [_convert_corpus(name, pattern, ColumnMap(columns), labels) for name in names]
    original_labels = pd.Series([label for part in parts for label in part.original_labels])
    for label in labels:
        if not _match_label(original_labels, label).any():
            choices = sort_emotions(original_labels.map(fold_case))[:MAX_EMOTIONS]
            raise SercoreError(
                f"--relabel names {label!r}, which no clip has. "
                f"The labels are: {', '.join(filter(None, choices))}."
            )
    if len(parts) == 1:
        return parts[0]
    return ConvertedCorpus(
        join_sources([part.source for part in parts]),
        join_corpora([(part.source, part.rows) for part in parts]),
        original_labels.tolist(),
        {name: heading for part in parts for name, heading in part.used_columns.items()},
        [*dict.fromkeys(heading for part in parts for heading in part.ignored_columns)],
    )


def _convert_corpus(
    name: str, pattern: str | None, columns: ColumnMap, labels: Mapping[str, str]
) -> ConvertedCorpus:
    path = Path(os.path.normpath(Path(name).expanduser().absolute()))
    if pattern is not None and path.is_dir():
        source = Source(name=path.name, title=path.name, credit=USER_DATA_CREDIT)
        files, other_files = list_corpus_directory(path)
        if other_files:
            logger.warning(describe_other_files(other_files))
        relative_paths = [file.relative_to(path).as_posix() for file in files]
        paths = pd.Series(files, relative_paths)
        table = Table(pd.DataFrame({"path": relative_paths}, relative_paths), {"path": "path"})
        return _convert_table(source, table, paths, path, pattern, columns, labels)
    has_description = pattern is not None or columns.sources
    corpus = None if has_description and not path.is_file() else find_corpus(name)
    if corpus and corpus.manifest_path:
        table = columns.read_table(path)
        paths = resolve_paths(manifest.get_path_cells(table.cells, path), path)
        part = _convert_table(corpus.source, table, paths, path, pattern, columns, labels)
        return replace(part, rows=manifest.append_unlisted_files(part.rows, paths, path))
    if has_description or not corpus:
        raise SercoreError(
            "--pattern requires a directory or a table, and --column a table or --pattern. "
            f"{name} is {'a directory' if path.is_dir() else 'neither a directory nor a table'}."
        )
    return ConvertedCorpus(corpus.source, *_relabel_rows(corpus.read_rows(), labels), {}, [])


def _convert_table(
    source: Source,
    table: Table,
    paths: pd.Series,
    origin: Path,
    pattern: str | None,
    columns: ColumnMap,
    labels: Mapping[str, str],
) -> ConvertedCorpus:
    """Parse the `table` of the files at `paths`, which is of the directory or file `origin`."""
    root = origin if origin.is_dir() else origin.parent
    if pattern is not None:
        relative_paths = pd.Series(make_relative_paths(paths, root), paths.index)
        table = table.add_fields(match_pattern(pattern, relative_paths))
    table = columns.apply(table, origin)
    cells, has_votes = table.cells, not select_emotion_columns(table.cells, "votes").empty
    if origin.is_dir() and "emotion" not in cells and not has_votes:
        logger.warning("The pattern has no {emotion} field, so every clip is unlabelled.")
        cells = cells.assign(emotion="")
    original_labels = []
    if "emotion" in cells and not has_votes:  # Before parsing, which rejects typos and ratings.
        original_labels = cells.emotion.unique().tolist()
        cells = cells.assign(
            emotion=cells.emotion.replace(_resolve_labels(original_labels, labels))
        )
    rows = manifest.parse_rows(cells, paths[cells.index], root=root, origin=origin)
    if has_votes:
        rows, original_labels = _relabel_rows(rows, labels)
    unmatched_files = paths.drop(cells.index).drop_duplicates().tolist()
    rows = append_skipped_files(rows, unmatched_files, "its name does not match the pattern")
    usage = table.describe_usage(manifest.find_column_roles(cells, origin))
    return ConvertedCorpus(source, rows, original_labels, *usage)


def _relabel_rows(rows: pd.DataFrame, labels: Mapping[str, str]) -> tuple[pd.DataFrame, list[str]]:
    """Return `rows` with their labels and votes mapped by `labels`, and the original names."""
    names = [*rows.emotion.dropna().unique(), *select_emotion_columns(rows, "votes")]
    if not (mapping := _resolve_labels(names, labels)):
        return rows, names
    classes = normalise_emotions(pd.Series(mapping))
    rows = rows.assign(emotion=rows.emotion.mask(rows.emotion.isin(classes.index[classes.isna()])))
    return merge_classes(rows, classes.dropna().to_dict()), names


def _resolve_labels(names: Sequence[str], labels: Mapping[str, str]) -> dict[str, str]:
    """Map each of `names` that a key of `labels` matches to its value. An exact match wins."""
    series = pd.Series(names, dtype=str)
    synonyms = {name: labels[key] for key in labels for name in series[_match_label(series, key)]}
    exact = {fold_case(key): value for key, value in labels.items()}
    return {name: exact.get(fold_case(name), value) for name, value in synonyms.items()}


def _match_label(names: pd.Series, label: str) -> pd.Series:
    """Match `label` itself, or its synonyms too if it is a class name or is not in `names`."""
    is_exact = names.map(fold_case) == fold_case(label)
    class_name = normalise_emotions(pd.Series([label]))[0]
    if is_exact.any() and class_name != fold_case(label):
        return is_exact
    return is_exact | (normalise_emotions(names) == class_name)
