"""A tolerant reader for xlsx, TSV, and CSV with commas or semicolons."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from textwrap import shorten

import pandas as pd

from sercore.audio import SUFFIXES
from sercore.errors import SercoreError
from sercore.tables import unescape_formulas

MAX_ROWS, MAX_COLUMNS, MAX_BYTES = 2_000_000, 256, 200_000_000
_MAX_HEADER_ROW = 30

_EMBEDDED_ROW = re.compile(rf"(?i)\n.*(?:{'|'.join(map(re.escape, SUFFIXES))})(?:[,;\t\r\n]|$)")

_HEADING_ALIASES = {
    "path": ["file", "filename", "file_name", "filepath", "file_path", "audio_path"],
    "emotion": ["label"],
    "speaker": ["speaker_id"],
    "rater": ["annotator", "rater_id", "listener"],
    "sex": ["gender"],
    "split": ["split_set"],
}


class MissingColumnError(SercoreError):
    """A table without the required column. `headings` is its most probable header row."""

    def __init__(self, path: Path, column: str, headings: list[str]) -> None:
        super().__init__(path, column, headings)
        self.path, self.column, self.headings = path, column, headings

    def __str__(self) -> str:
        message = f"{self.path} has no header row with {self.column} and at least one more column."
        listing = shorten(", ".join(self.headings), 400)
        return f"{message} Its headings are: {listing}." if listing else message


def read_spreadsheet(
    path: Path, required_column: str, *, keep_aliases: bool = False
) -> pd.DataFrame:
    """Read a table as text cells, indexed by 1-based row number.

    The header is the first row that contains `required_column` and at least one more heading.
    Headings are converted to snake case, and aliases such as ``filename`` to their canonical name,
    unless `keep_aliases` is set.
    """
    candidates: list[tuple[int, list[str]]] = []
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SercoreError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
        is_workbook, tables = path.suffix.lower() == ".xlsx", []
        for rows in _read_sheets(path) if is_workbook else _read_with_each_delimiter(path):
            for number, cells in enumerate(islice(rows, _MAX_HEADER_ROW), start=1):
                headings = [*map(normalise_heading, cells)]
                candidates.append((number, [*filter(None, headings)]))
                names = rename_aliases(headings)
                if required_column in names + headings and sum(map(bool, names)) > 1:
                    names = headings if keep_aliases else names
                    tables.append(_parse_rows(path, names, enumerate(rows, start=number + 1)))
                    break
            if tables and not is_workbook:
                break
    except SercoreError:
        raise
    except UnicodeError as error:
        raise SercoreError(
            f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as xlsx."
        ) from error
    except (OSError, ValueError, KeyError, SyntaxError, csv.Error, zipfile.BadZipFile) as error:
        raise SercoreError(f"Cannot read {path} as a table: {error}") from error
    if not tables:
        raise MissingColumnError(path, required_column, _guess_header(candidates))
    if len(tables) > 1:
        raise SercoreError(
            f"{len(tables)} sheets of {path} have a {required_column} column. Merge them."
        )
    return tables[0]


def _guess_header(rows: list[tuple[int, list[str]]]) -> list[str]:
    """Return the first of the numbered `rows` with several cells, preferring one with emotion."""
    ranked = [
        ("emotion" not in rename_aliases(cells), number, -len(cells), cells)
        for number, cells in rows
        if len(cells) > 1
    ]
    return min(ranked)[-1] if ranked else []


def _read_with_each_delimiter(path: Path) -> Iterator[Iterator[Sequence[str]]]:
    text = path.read_bytes().decode("utf-8-sig")
    for delimiter in ",;\t":
        yield csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _read_sheets(path: Path) -> Iterator[Iterator[Sequence[str]]]:
    import openpyxl  # Slow to import.

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > 2 * MAX_BYTES:
            raise SercoreError(
                f"{path} decompresses to more than the limit of {MAX_BYTES // 500_000} MB."
            )
    workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs write incorrect dimensions.
        rows = sheet.iter_rows(values_only=True)
        yield (["" if cell is None else str(cell) for cell in row] for row in rows)


def normalise_heading(heading: str) -> str:
    """Return `heading` in lower case, with underscores for spaces and parentheses."""
    return re.sub(r"[\s()]+", "_", heading.strip().lower()).strip("_")


def rename_aliases(headings: Sequence[str]) -> list[str]:
    """Replace the first alias of each canonical name that `headings` lacks."""
    names = list(headings)
    for name, aliases in _HEADING_ALIASES.items():
        alias = next((alias for alias in aliases if alias in names), None)
        if alias and name not in names:
            names[names.index(alias)] = name
    return names


def _parse_rows(
    path: Path, names: list[str], rows: Iterable[tuple[int, Sequence[str]]]
) -> pd.DataFrame:
    if len(names) > MAX_COLUMNS:
        raise SercoreError(f"{path} has more than the limit of {MAX_COLUMNS} columns.")
    if duplicated := [name for name in names if name and names.count(name) > 1]:
        raise SercoreError(f"{path} has two columns named {duplicated[0]}.")
    cells_by_row = {}
    for number, row in rows:
        if number > MAX_ROWS:
            raise SercoreError(f"{path} has more than the limit of {MAX_ROWS:,} rows.")
        cells = [cell.strip() for cell in row]
        if any(cells[len(names) :]):
            raise SercoreError(f"Row {number} of {path} has more cells than the header.")
        if any(_EMBEDDED_ROW.search(cell) for cell in cells if "\n" in cell):
            raise SercoreError(
                f"Row {number} of {path} has an unclosed quote that spans later rows."
            )
        if any(cells):
            cells_by_row[number] = cells[: len(names)] + [""] * (len(names) - len(cells))
    table = pd.DataFrame(
        list(cells_by_row.values()), index=list(cells_by_row), columns=names, dtype=str
    )
    return pd.DataFrame({name: unescape_formulas(table[name]) for name in names if name})
