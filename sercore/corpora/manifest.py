"""Readers for user-supplied corpora: a manifest of files, or one directory per emotion."""

import os
from functools import partial
from pathlib import Path

import pandas as pd

from sercore.audio.files import list_audio_files
from sercore.corpora.columns import (
    DECIMAL,
    match_split_names,
    parse_emotions,
    parse_numbers,
    parse_speakers,
    parse_splits,
    reject_values,
)
from sercore.corpora.directories import format_inspect_command, parse_directories
from sercore.corpora.labels import apply_votes, count_votes
from sercore.corpora.metadata import METADATA_PREFIX, mark_as_metadata
from sercore.corpora.paths import make_relative_paths, resolve_paths
from sercore.corpora.source import append_skipped_files, mark_skipped
from sercore.corpora.spreadsheets import MissingColumnError, read_spreadsheet, rename_aliases
from sercore.corpora.times import find_time_headings, parse_times
from sercore.corpora.votes import find_vote_headings, parse_votes
from sercore.errors import SercoreError
from sercore.tables import format_csv, select_emotion_columns

TEXT_COLUMNS = ["sex", "session", "text", "phonemes"]
_SPLIT_HEADINGS = ["partition", "subset", "set"]
_DERIVED_COLUMNS = ["clip", "cut_from", "duration", "audio", "clipped", "silence", "recording_id"]
_ID_COLUMN = "source_clip"
_PATH_WORDS = ["path", "file", "wav", "audio", "clip", "name"]
_NON_ID_HEADING = r"^(?!(?:.*_)?(?:id|index|row|no|nr|#)\.?$)"
_SEXES = {"f": "female", "m": "male"}


def read_directories(directory: Path, files: list[Path]) -> pd.DataFrame:
    """Return a row for each file, with the name of a parent directory as its emotion."""
    labels = parse_directories(directory, files)
    rows = pd.DataFrame({"clip": _make_clip_ids(files, directory), "path": map(str, files)})
    rows["speaker"] = pd.Series(index=rows.index, dtype=str)
    is_unlabelled = labels.pop("directory").isna()
    return mark_skipped(rows.join(labels), is_unlabelled, "it is not in an emotion directory")


def read_manifest(manifest_path: Path) -> pd.DataFrame:
    """Return a row per listed clip, and a skipped row per unlisted file in their directories."""
    cells = read_manifest_cells(manifest_path)
    return parse_manifest(cells.set_axis(rename_aliases([*cells]), axis=1), manifest_path)


def read_manifest_cells(manifest_path: Path) -> pd.DataFrame:
    """Read a manifest's text cells, without renaming the aliases among its headings."""
    try:
        return read_spreadsheet(manifest_path, "path", keep_aliases=True)
    except MissingColumnError as error:
        if not error.headings:
            raise
        guesses = (name for word in _PATH_WORDS for name in error.headings if word in name)
        command = format_inspect_command(
            manifest_path, "--column", f"path={next(guesses, 'HEADING')}"
        )
        raise SercoreError(f"{error} Name the column of file paths:\n  {command}") from error


def parse_manifest(cells: pd.DataFrame, manifest_path: Path) -> pd.DataFrame:
    """Parse the text `cells` of the manifest at `manifest_path`, as `read_manifest` does."""
    paths = resolve_paths(get_path_cells(cells, manifest_path), manifest_path)
    rows = parse_rows(cells, paths, root=manifest_path.parent, origin=manifest_path)
    return append_unlisted_files(rows, paths, manifest_path)


def get_path_cells(cells: pd.DataFrame, manifest_path: Path) -> pd.Series:
    """Return the path of each row's recording, as the manifest spells it."""
    if cells.empty:
        raise SercoreError(f"{manifest_path} lists no clips.")
    paths = cells.path
    if "cut_from" in cells:  # In a saved clip table, times refer to the source recording.
        paths = cells.cut_from.where(cells.cut_from != "", paths)
    if (paths == "").any():
        raise SercoreError(f"Row {(paths == '').idxmax()} of {manifest_path} has no path.")
    return paths


def parse_rows(cells: pd.DataFrame, paths: pd.Series, *, root: Path, origin: Path) -> pd.DataFrame:
    """Return a row per clip from the text `cells` of `origin`, whose files are `paths`.

    Clip ids are relative to `root`, unless the `source_clip` column gives them.
    """
    unique_paths = paths.drop_duplicates()
    ids = pd.Series(_make_clip_ids(unique_paths.tolist(), root), unique_paths.index)
    if _ID_COLUMN in cells:
        stored_ids = cells[_ID_COLUMN][ids.index]
        # A row that was added or copied by hand has an empty id, or that of another file.
        ids = stored_ids.mask((stored_ids == "") | stored_ids.duplicated(keep=False), ids)
        reject_values(ids[ids.duplicated()], _ID_COLUMN, origin, "the id of another file")
    clip_ids = paths.map(dict(zip(unique_paths, ids, strict=True)))
    rows = pd.DataFrame({"clip": clip_ids, "path": paths.map(str)})
    rows = rows.join(_parse_labels(cells, origin))
    if "start" in rows:
        spans = rows.start.fillna(0).map("{:.3f}".format) + "-" + rows.end.map("{:.3f}".format)
        is_entire_file = rows.start.isna() & rows.end.isna()
        rows["clip"] += ("@" + spans.str.replace("nan", "end")).mask(is_entire_file, "")
    else:
        unparsed = cells.drop(columns=rows.columns, errors="ignore")
        _reject_distinct_segments(rows["clip"], unparsed, origin)
    metadata = _select_metadata(cells, rows)
    return _merge_repeated_rows(rows, cells.get("rater"), origin).join(metadata, on="clip")


def find_column_roles(cells: pd.DataFrame, origin: Path) -> dict[str, str]:
    """Map each heading that `parse_rows` interprets to the manifest column that it provides."""
    names = ["path", "cut_from", "emotion", "speaker", "clarity", "fold", *TEXT_COLUMNS, _ID_COLUMN]
    vote_headings = find_vote_headings(cells, origin)
    roles = {name: name for name in [*names, *(vote_headings or ["rater"])]}
    roles |= dict.fromkeys(_find_split_headings(cells)[-1:], "split")
    roles |= {name: boundary for boundary, name in find_time_headings(cells).items() if name}
    return {name: roles[name] for name in cells if name in roles}


def append_unlisted_files(
    rows: pd.DataFrame, paths: pd.Series, manifest_path: Path
) -> pd.DataFrame:
    """Append a skipped row for each audio file that is beside `paths`, but not in `paths`."""
    unlisted = _find_unlisted_files(paths.drop_duplicates().tolist(), manifest_path.parent)
    return append_skipped_files(rows, unlisted, f"{manifest_path.name} does not list it")


def require_new_manifest(manifest_path: Path) -> None:
    """Raise unless `write_manifest` may write to `manifest_path`."""
    if os.path.lexists(manifest_path):
        raise SercoreError(f"File exists: {manifest_path}. Choose a new name for the manifest.")
    if manifest_path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise SercoreError(f"Manifests are written as text. Name {manifest_path} .csv or .tsv.")


def write_manifest(clips: pd.DataFrame, manifest_path: Path) -> None:
    """Write `clips` as a new manifest with relative paths. An existing file is an error."""
    require_new_manifest(manifest_path)
    paths, ids = clips.path, clips["clip"]
    if "cut_from" in clips:
        paths = clips.cut_from.fillna(paths)
        ids = ids.where(clips.cut_from.isna(), ids.str.replace("@[^@]*$", "", regex=True))
    manifest_path.parent.mkdir(parents=True, exist_ok=True)
    rows = clips.drop(columns=_DERIVED_COLUMNS, errors="ignore")
    rows = rows.assign(path=make_relative_paths(paths, manifest_path.parent), **{_ID_COLUMN: ids})
    delimiter = "\t" if manifest_path.suffix.lower() == ".tsv" else ","
    text = format_csv(rows, index=False, sep=delimiter)
    with manifest_path.open("x", encoding="utf-8-sig") as file:
        file.write(text)


def _select_metadata(cells: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `cells` that `rows` lacks and that are constant per clip, indexed by clip."""
    parsed_names = [*rows, *_DERIVED_COLUMNS, "emotion", "rater", _ID_COLUMN]
    extra = cells.drop(columns=parsed_names, errors="ignore")
    extra = extra.drop(columns=extra.filter(regex=f"^(?:{METADATA_PREFIX})?votes_").columns)
    by_clip = mark_as_metadata(extra.mask(extra == "")).groupby(rows["clip"])
    return by_clip.first().loc[:, by_clip.nunique().max() == 1]


def _find_unlisted_files(listed: list[Path], root: Path) -> list[Path]:
    """Return the audio files that are in the directories of `listed`, but not in `listed`."""
    directories = {path.parent for path in listed}
    # Outside `root` the common ancestor may be arbitrarily large, so it is not searched.
    if (ancestor := Path(os.path.commonpath(list(directories)))).is_relative_to(root):
        directories = {ancestor}
    files = {file for path in directories if path.is_dir() for file in list_audio_files(path)}
    return sorted(files.difference(listed))


def _parse_labels(cells: pd.DataFrame, manifest_path: Path) -> pd.DataFrame:
    speakers = cells.get("speaker", pd.Series("", cells.index, dtype=str))
    rows = parse_speakers(speakers, manifest_path).to_frame("speaker")
    votes = parse_votes(cells, manifest_path)
    if "emotion" in cells:
        rows["emotion"] = parse_emotions(cells.emotion, manifest_path)
    elif votes.empty:
        raise SercoreError(
            f"{manifest_path} has no column named emotion, nor any named votes_<emotion>. "
            f"Its columns are: {', '.join(cells)}. Name the column of labels with "
            "`sercore inspect --column emotion=HEADING`."
        )
    rows = rows.join(parse_times(cells, manifest_path))
    split_headings = _find_split_headings(cells)
    for name in [name for name in cells if (cells[name] != "").any()]:
        parse_column = partial(parse_numbers, cells[name], manifest_path)
        if name in TEXT_COLUMNS:
            rows[name] = cells[name].mask(cells[name] == "")
        elif name == "clarity":
            rows[name] = parse_column(pattern=DECIMAL, description="from 0 to 1")
            reject_values(cells[name][rows[name] > 1], name, manifest_path, "not from 0 to 1")
        elif name == "fold":
            folds = parse_column(pattern=DECIMAL, description="an integer")
            is_invalid = (folds % 1 > 0) | (folds >= 1e9)
            reject_values(cells[name][is_invalid], name, manifest_path, "not an integer")
            rows[name] = folds.astype("Int64")
        elif name in split_headings:
            rows["split"] = parse_splits(cells[name], manifest_path)
    if "sex" in rows:
        rows["sex"] = rows.sex.str.lower().replace(_SEXES)
    return rows.join(votes)


def _reject_distinct_segments(
    clip_ids: pd.Series, unparsed: pd.DataFrame, manifest_path: Path
) -> None:
    """Raise if rows of one clip and rater differ in a numeric column, which may hold times."""
    raters = unparsed.get("rater", pd.Series("all", unparsed.index, dtype=str))
    keys = pd.DataFrame({"clip": clip_ids, "rater": raters})
    repeated = unparsed[keys.duplicated(keep=False) & (raters != "")]
    for name, column in repeated.filter(regex=_NON_ID_HEADING).items():
        numbers = column[column.str.match(r"\W?\d")]
        first_values = numbers.groupby([keys["clip"], keys.rater]).transform("first")
        if (is_different := numbers != first_values).any():
            row = is_different.idxmax()
            raise SercoreError(
                f"Row {row} of {manifest_path} repeats the clip {clip_ids[row]} "
                f"with another {name} ({numbers[row]!r} after {first_values[row]!r}). "
                "If the rows are segments, put their times in columns named start and end. "
                "Otherwise remove the row or that column."
            )


def _merge_repeated_rows(
    rows: pd.DataFrame, raters: pd.Series | None, manifest_path: Path
) -> pd.DataFrame:
    """Merge the rows of each clip, counting them as votes if there are `raters`."""
    if raters is not None and "emotion" in rows and select_emotion_columns(rows, "votes").empty:
        votes = count_votes(rows["clip"], rows.emotion, raters=raters.mask(raters == ""))
        if votes.empty:
            raise SercoreError(f"{manifest_path} has no emotion labels.")
        rows = rows.drop(columns="emotion").join(votes, on="clip")
    clips = rows.groupby("clip", sort=False)
    for name in rows.columns.intersection(
        ["speaker", "emotion", "split", *rows.filter(regex="^votes_")]
    ):
        if (has_conflict := clips[name].nunique() > 1).any():
            hint = " For a row per rater, add a rater column." * (name == "emotion")
            raise SercoreError(
                f"{manifest_path} has more than one {name} "
                f"for the clip {has_conflict.idxmax()}.{hint}"
            )
    return apply_votes(clips.first().reset_index())


def _make_clip_ids(files: list[Path], directory: Path) -> list[str]:
    """Return relative paths without extensions, except where that would cause a collision."""
    root = os.path.commonpath([directory, *(path.parent for path in files)])
    names = pd.Series([path.relative_to(root).as_posix() for path in files])
    stems = names.str.replace(r"\.[^./]*$", "", regex=True)
    return stems.mask(stems.duplicated(keep=False), names).tolist()


def _find_split_headings(cells: pd.DataFrame) -> list[str]:
    if "split" in cells:
        return ["split"]
    names = cells.columns.intersection(_SPLIT_HEADINGS)
    return [name for name in names if match_split_names(cells[name]).notna().any()]
