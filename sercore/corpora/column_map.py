"""Mapping of a table's headings, and of a pattern's fields, to the columns of a manifest."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from sercore.corpora.manifest import TEXT_COLUMNS, read_manifest_cells
from sercore.corpora.metadata import METADATA_PREFIX
from sercore.corpora.patterns import parse_template
from sercore.corpora.spreadsheets import normalise_heading, read_spreadsheet, rename_aliases
from sercore.corpora.times import find_boundary, get_unit_suffix
from sercore.errors import SercoreError

_TARGETS = ["path", "emotion", "speaker", "split", "start", "end", "rater", "clarity", "fold"]


@dataclass(frozen=True)
class Table:
    """Text cells, and the heading, field or template that each column was read from."""

    cells: pd.DataFrame
    headings: dict[str, str]

    def add_fields(self, fields: pd.DataFrame) -> Self:
        """Return the rows that `fields` has, with its columns in place of any of the same name."""
        table = type(self)(self.cells.loc[fields.index], self.headings)
        for heading, name in zip(fields, rename_aliases([*fields]), strict=True):
            if name == "path":
                raise SercoreError(f"The pattern's field {{{heading}}} is reserved. Write {{}}.")
            table = table.set_column(name, fields[heading], f"{{{heading}}}")
        return table

    def set_column(self, name: str, values: pd.Series | None, heading: str) -> Self:
        """Set the column `name`, or unset it for None. Columns of that role become metadata."""
        role = find_boundary(name) or name
        displaced = {
            column_name: METADATA_PREFIX + column_name
            for column_name in self.cells
            if (find_boundary(column_name) or column_name) == role
        }
        cells = self.cells.drop(columns=[*displaced.values()], errors="ignore")
        cells = cells.rename(columns=displaced)
        headings = {
            displaced.get(column_name, column_name): text
            for column_name, text in self.headings.items()
        }
        if values is None:
            return type(self)(cells, headings)
        return type(self)(cells.assign(**{name: values}), headings | {name: heading})

    def find_column(self, heading: str, origin: Path) -> str:
        """Return the name of the column that was read from `heading`, or that has that name."""
        names = {text.strip("{}"): name for name, text in reversed(self.headings.items())}
        if (name := names.get(heading, heading)) not in self.cells:
            choices = ", ".join(sorted(names))
            raise SercoreError(f"{origin} has no column {heading!r}. Its columns are: {choices}.")
        return name

    def describe_usage(self, roles: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
        """Return the heading of each role in `roles`, and the headings that none of them reads."""
        used = {role: self.headings[name] for name, role in roles.items() if name in self.headings}
        return used, [
            heading
            for heading in dict.fromkeys(self.headings.values())
            if not any(
                heading == text or f"{{{heading.strip('{}')}}}" in text for text in used.values()
            )
        ]


class ColumnMap:
    """Maps each manifest column to a heading, a template such as ``dia{id}``, or "" (unset)."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self.sources = {}
        for target, source in sources.items():
            (name,) = rename_aliases([normalise_heading(target)])
            is_known = name in [*_TARGETS, *TEXT_COLUMNS] or name.startswith("votes_")
            if not (is_known or find_boundary(name)):
                raise SercoreError(
                    f"--column {target}={source} must have the form COLUMN=HEADING, where COLUMN "
                    f"is one of: {', '.join([*_TARGETS, *TEXT_COLUMNS])}, votes_<emotion>."
                )
            if name == "path" and not source:
                raise SercoreError("--column path= requires a heading.")
            self.sources[name] = source

    def read_table(self, path: Path) -> Table:
        """Read the table at `path`, and map its `path` column."""
        if "path" not in self.sources:
            cells = read_manifest_cells(path)
        else:
            headings = [field for _, field, _ in _parse_source(self.sources["path"]) if field]
            cells = read_spreadsheet(path, headings[0], keep_aliases=True)
        names = rename_aliases([*cells])
        table = Table(cells.set_axis(names, axis=1), dict(zip(names, cells, strict=True)))
        return self._map_columns(table, [*self.sources.keys() & {"path"}], path)

    def apply(self, table: Table, origin: Path) -> Table:
        """Return `table` with every column but `path` mapped."""
        return self._map_columns(table, [name for name in self.sources if name != "path"], origin)

    def _map_columns(self, table: Table, targets: list[str], origin: Path) -> Table:
        columns, consumed_names = [], set[str]()
        for target in targets:
            values, heading, names = pd.Series("", table.cells.index, dtype=str), "", []
            for literal, field, width in _parse_source(self.sources[target]):
                values, heading = values + literal, heading + literal
                if field:
                    names.append(table.find_column(field, origin))
                    column = table.cells[names[-1]]
                    # A row with an empty field has no value, so it cannot be mistaken for an id.
                    values += column.mask(column == "").str.zfill(int(width or 0))
                    heading += f"{{{field}}}"
            if names and "{" not in self.sources[target]:
                heading = table.headings[names[0]]
                target += get_unit_suffix(names[0]) if target in ("start", "end") else ""
                consumed_names.add(names[0])
            columns.append((target, values.fillna("") if names else None, heading))
        table = Table(table.cells.drop(columns=[*consumed_names - {"path"}]), table.headings)
        for column in columns:
            table = table.set_column(*column)
        return table


def _parse_source(source: str) -> list[tuple[str, str | None, str]]:
    if "{" not in source:
        return [("", normalise_heading(source), "")] if source else []
    parts = parse_template(source)
    if {field for _, field, _ in parts} <= {None} or any(field == "" for _, field, _ in parts):
        raise SercoreError(f"Each field of the --column template {source!r} must name a heading.")
    return parts
