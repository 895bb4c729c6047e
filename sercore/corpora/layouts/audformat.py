"""A database in audformat: `db.yaml`, and a CSV or Parquet file for each table.

The audformat package is not used, since it unpickles whatever `.pkl` file is next to a table.
"""

import logging
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from sercore.corpora.labels import apply_votes, count_votes, normalise_emotions
from sercore.corpora.manifest import parse_manifest
from sercore.corpora.source import Source
from sercore.errors import SercoreError

logger = logging.getLogger(__name__)

_KEYS = ["file", "start", "end"]
_FIELDS_BY_SCHEME = {"speaker": "speaker", "gender": "sex", "sex": "sex", "transcription": "text"}
_SPLIT_TYPES = ("train", "dev", "test")
_CLARITY_COLUMNS = ("emotion.confidence", "emotion.agreement")


def read_header(directory: Path) -> dict[str, Any]:
    """Parse `db.yaml`, with every scalar as a string."""
    try:
        header = yaml.load((directory / "db.yaml").read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise SercoreError(f"Cannot read {directory / 'db.yaml'}: {error}") from error
    if not isinstance(header, dict) or not isinstance(header.get("tables"), dict):
        raise SercoreError(f"{directory / 'db.yaml'} lists no tables.")
    return header


def read_source(directory: Path) -> Source:
    """Return the name, licence and source that `db.yaml` declares."""
    header = read_header(directory)
    credit = ". ".join(str(header[key]) for key in ("license", "source") if header.get(key))
    return Source(name=directory.name, title=str(header.get("name", directory.name)), credit=credit)


def read_table(directory: Path, name: str) -> pd.DataFrame:
    """Read the table `name` as text cells, preferring Parquet to CSV."""
    if (path := directory / f"db.{name}.parquet").exists():
        table = pd.read_parquet(path)
        return table.reset_index(drop=table.index.names == [None]).astype(str)
    return pd.read_csv(
        directory / f"db.{name}.csv", dtype=str, keep_default_na=False, na_values=[""]
    )


def read_database(directory: Path, table_name: str | None = None) -> pd.DataFrame:
    """Return a row per labelled file or segment, from `table_name` or (if None) every table."""
    try:
        return parse_manifest(_read_rows(directory, table_name), directory / "db.yaml")
    except SercoreError:
        raise
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise SercoreError(
            f"Cannot read the audformat database in {directory}: {error!r}"
        ) from error


def _read_rows(directory: Path, table_name: str | None) -> pd.DataFrame:
    header = read_header(directory)
    labels, ratings, metadata, splits = {}, [], [], []
    for name, description in header["tables"].items():
        columns = description.get("columns") or {}
        schemes = {key: (column or {}).get("scheme_id", key) for key, column in columns.items()}
        table = _normalise_times(read_table(directory, name))
        metadata.append(_select_metadata(table, schemes))
        emotion_columns = [key for key, scheme in schemes.items() if "emotion" in (key, scheme)]
        if not emotion_columns or table_name not in (None, name):
            continue
        split = (header.get("splits") or {}).get(description.get("split_id")) or {}
        if table_name is None and split.get("type") in _SPLIT_TYPES:
            splits.append(table[_KEYS].assign(split=split["type"]))
        if "emotion" in emotion_columns or len(emotion_columns) == 1:
            column = "emotion" if "emotion" in emotion_columns else emotion_columns[0]
            clarity = table.filter(_CLARITY_COLUMNS).iloc[:, :1].rename(columns=lambda _: "clarity")
            labels[name] = (
                table[_KEYS].assign(emotion=normalise_emotions(table[column])).join(clarity)
            )
            emotion_columns.remove(column)
        if emotion_columns:
            ratings.append(table.melt(_KEYS, emotion_columns))
    if not labels and not ratings:
        raise SercoreError(f"No table in {directory} has a column or scheme named emotion.")
    rows = pd.concat(
        list(labels.values()) or [frame[_KEYS] for frame in ratings], ignore_index=True
    )
    if labels and (rows.groupby(_KEYS).emotion.nunique() > 1).any():
        raise SercoreError(
            f"The tables {', '.join(labels)} in {directory} disagree on emotions. "
            "Pass the file of one of them as the corpus."
        )
    rows = rows.groupby(_KEYS, sort=False).first()
    if ratings:
        votes = pd.concat(ratings, ignore_index=True)
        row_indices = pd.Series(rows.index.get_indexer(pd.MultiIndex.from_frame(votes[_KEYS])))
        counts = count_votes(row_indices, normalise_emotions(votes.value)).reindex(range(len(rows)))
        rows = rows.join(counts.set_axis(rows.index))
    rows = apply_votes(rows.reset_index())
    rows = _add_metadata(rows, pd.concat(metadata))
    if splits:
        rows = _add_splits(rows, pd.concat(splits).drop_duplicates(), directory)
    if "speaker" in rows and "sex" not in rows and "speaker" in header.get("misc_tables", {}):
        speakers = (
            read_table(directory, "speaker").rename(columns=_FIELDS_BY_SCHEME).set_index("speaker")
        )
        if "sex" in speakers:
            rows["sex"] = rows.speaker.map(speakers.sex)
    return rows.rename(columns={"file": "path"}).astype(str).fillna("")


def _select_metadata(table: pd.DataFrame, schemes: dict[str, str]) -> pd.DataFrame:
    """Return the key columns of `table`, and its `speaker`, `sex` and `text` if it has them."""
    fields = {}
    # A column that is named after a scheme sorts last, and so takes precedence.
    for column in sorted(schemes, key=lambda name: name in _FIELDS_BY_SCHEME):
        if field := _FIELDS_BY_SCHEME.get(schemes[column]):
            fields[field] = table[column]
    return table[_KEYS].assign(**fields)


def _add_metadata(rows: pd.DataFrame, metadata: pd.DataFrame) -> pd.DataFrame:
    """Join `metadata` to `rows`, preferring a segment's values to those of its file."""
    metadata = metadata.groupby(_KEYS).first()
    by_segment, by_file = (
        keys.join(metadata, on=_KEYS).drop(columns=_KEYS)
        for keys in (rows[_KEYS], rows[_KEYS].assign(start="", end=""))
    )
    return rows.join(by_segment.combine_first(by_file))


def _add_splits(rows: pd.DataFrame, splits: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Return `rows` with `split`, unless the tables overlap, as those of several folds do."""
    if splits.duplicated(_KEYS).any():
        logger.warning("The splits of %s overlap, so they are ignored.", directory)
        return rows
    return rows.join(splits.set_index(_KEYS), on=_KEYS)


def _normalise_times(table: pd.DataFrame) -> pd.DataFrame:
    """Convert `start` and `end` to seconds as text, which is empty at the file boundaries."""
    for name in ("start", "end"):
        seconds = pd.to_timedelta(
            table.get(name, pd.Series(index=table.index, dtype=str))
        ).dt.total_seconds()
        table[name] = seconds.where(seconds > 0).astype(str).fillna("")
    return table
