"""`sercore report`: an HTML page that compares runs, and its tables and figures for a paper."""

import base64
import shutil
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from sercore.errors import SercoreError
from sercore.metrics import METRICS, VOTE_METRICS
from sercore.results.compatibility import require_compatible_directory
from sercore.results.display_names import get_system_name, is_fraction
from sercore.results.formatting import describe_significance, format_interval
from sercore.results.latex import format_latex
from sercore.results.leaderboard import make_leaderboard
from sercore.results.reader import StoredRun, find_runs
from sercore.tables import format_csv, unescape_formulas
from sercore.utils.paths import write_atomically

_BOUNDS = ["value", "low", "high"]
_FRACTION_TABLES = ("emoception-drain", "emoception-recall", "encoders-labels")
"""The notebooks' tables of fractions whose headings do not name a metric."""


def write_report(directory: Path) -> Path:
    """Write `report.html` and `report-files/` in `directory`, and return the page's path."""
    if not (runs := find_runs(directory)):
        raise SercoreError(f"{directory} holds no run or evaluation with predictions.")
    page, export_directory = directory / "report.html", directory / "report-files"
    require_compatible_directory(directory, "report", {}, outputs=[page.name])
    leaderboard = make_leaderboard(runs)
    test_sets = {number: _format_scores(rows) for number, rows in leaderboard.groupby("test")}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.filters["base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
    error_files = sorted([*directory.glob("*/error.txt"), *directory.glob("*/*/error.txt")])
    with write_atomically(page) as path:
        templates.get_template("report.html").stream(
            title=directory.resolve().name,
            test_sets=test_sets.values(),
            runs=sorted((run for run in runs if run.figures), key=lambda run: run.directory),
            failures={
                file.parent.relative_to(directory): file.read_text(encoding="utf-8")
                for file in error_files
            },
        ).dump(str(path), encoding="utf-8")

    export_directory.mkdir(exist_ok=True)
    text = format_csv(leaderboard, index=False, float_format="%.4f")
    (export_directory / "leaderboard.csv").write_text(text, encoding="utf-8")
    _export_leaderboard(test_sets, export_directory)
    for run in runs:
        relative_path = run.directory.relative_to(directory.resolve())
        _export_run(run, export_directory / relative_path / run.corpus)
    return page


def _select_interval(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    return rows[[name, f"{name}_low", f"{name}_high"]].set_axis(_BOUNDS, axis=1)


def _has_vote_scores(rows: pd.DataFrame) -> bool:
    return "vote_clips" in rows and bool(rows.vote_clips.notna().any())


def _format_scores(rows: pd.DataFrame) -> pd.DataFrame:
    """Add text columns to the leaderboard rows of a test set."""
    columns = {
        f"{name} (%)": _select_interval(rows, name).apply(format_interval, axis=1)
        for name in METRICS
    }
    difference, is_first = _select_interval(rows, "difference"), rows.index == rows.index[0]
    difference_text = difference.apply(format_interval, axis=1, format_spec="+.1f")
    columns["UA difference"] = difference_text.mask(is_first, "")
    columns["verdict"] = difference.apply(describe_significance, axis=1).mask(is_first, "")
    for name in VOTE_METRICS * _has_vote_scores(rows):
        options = {} if is_fraction(name) else {"scale": 1, "format_spec": ".3f"}
        texts = _select_interval(rows, name).apply(format_interval, axis=1, **options)
        columns[f"{name} text"] = texts
    return rows.assign(**columns)


def _format_leaderboard(rows: pd.DataFrame, names: list[str], clip_counts: pd.Series) -> str:
    """Return the metrics `names` of a test set as LaTeX, with the common settings as a note."""
    settings = rows.settings.str.split(", ")
    common = [part for part in settings.iloc[0] if all(part in parts for parts in settings)]
    details = pd.DataFrame(
        {
            "settings": [
                ", ".join(part for part in parts if part not in common) for parts in settings
            ],
            "seeds": rows.seeds.map("{} seeds".format).where(rows.seeds > 1, ""),
            "clips": clip_counts.map("{:,.0f} clips".format) if clip_counts.nunique() > 1 else "",
        }
    ).apply(lambda parts: ", ".join(filter(None, parts)), axis=1)
    labels = rows.system.map(get_system_name) + (" (" + details + ")").where(details != "", "")
    intervals = {name: _select_interval(rows, name).set_axis(labels) for name in names}
    notes = [f"{', '.join(common) or rows.corpus.iloc[0]}: {clip_counts.max():,.0f} clips of "]
    notes[0] += f"{rows.speakers.iloc[0]} speakers."
    notes.append("In brackets: 95% confidence intervals from a speaker-level bootstrap.")
    if "difference" in intervals:
        intervals["difference"].iloc[0] = np.nan
        notes.append("ΔUA is the paired difference from the first row, in percentage points.")
    table = pd.concat(intervals, names=["metric", "System"]).swaplevel()
    return format_latex(table, notes=notes)


def _export_leaderboard(test_sets: dict[int, pd.DataFrame], directory: Path) -> None:
    """Write each test set's LaTeX tables to separate files, and all of them to one."""
    sections = []
    for number, rows in test_sets.items():
        names = [*METRICS, *["difference"] * (len(rows) > 1)]
        tables = {f"leaderboard-{number}": _format_leaderboard(rows, names, rows.clips)}
        if _has_vote_scores(rows):
            voted = rows.dropna(subset="vote_clips")
            latex = _format_leaderboard(voted, VOTE_METRICS, voted.vote_clips)
            tables[f"leaderboard-{number}-votes"] = latex
        for name, latex in tables.items():
            (directory / f"{name}.tex").write_text(latex, encoding="utf-8")
            sections.append(f"% Test set {number}: {rows.clips.iloc[0]} clips\n{latex}")
    (directory / "leaderboard.tex").write_text("\n".join(sections), encoding="utf-8")


def _export_run(run: StoredRun, target: Path) -> None:
    """Copy a run's PDF figures and CSV tables to `target`, and convert score tables to LaTeX."""
    tables = sorted((run.directory / "figures" / "tables" / run.corpus).glob("[!.]*.csv"))
    for path in [*(run.directory / "figures" / run.corpus).glob("*.pdf"), *tables]:
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.name)
    for path in tables:
        if not path.stem.endswith("-study-answers"):
            is_percent = True if path.stem in _FRACTION_TABLES else None
            latex = format_latex(_read_table(path), is_percent=is_percent)
            (target / f"{path.stem}.tex").write_text(latex, encoding="utf-8")


def _read_table(path: Path) -> pd.DataFrame:
    """Read a table that `ResultWriter.save_table` wrote, with its index and numeric columns."""
    cells = pd.read_csv(path, header=None, dtype=str, keep_default_na=False)
    cells = cells.apply(unescape_formulas)
    headings = cells.iloc[0].tolist()
    if headings == ["", "", *["level"] * 3, *["change"] * 3]:
        columns = pd.MultiIndex.from_product([["level", "change"], _BOUNDS])
        values = cells[3:].set_index([0, 1]).set_axis(columns, axis=1)
    else:
        level_count = max(1, len(headings) - len(_BOUNDS)) if headings[-3:] == _BOUNDS else 1
        values = cells[1:].set_index([*range(level_count)]).rename_axis(headings[:level_count])
        values = values.set_axis(headings[level_count:], axis=1)

    def parse_column(column: pd.Series) -> pd.Series:
        is_number = column.str.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.\d+)?|")
        return pd.to_numeric(column) if is_number.all() else column

    return values.apply(parse_column)
