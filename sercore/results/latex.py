"""Tables of scores as LaTeX for a paper. The output is ASCII, and requires only `booktabs`."""

import logging
import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

from sercore.results.display_names import get_column_name, get_system_name, is_fraction

logger = logging.getLogger(__name__)

_BOUNDS = ["value", "low", "high"]
_METRIC_LEVELS = ("metric", "measure")
_SYSTEM_LEVELS = ("system", "variant", "member", "encoder")
_COMMANDS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}',
    "`": r"\textasciigrave{}", "[": "{[}", "]": "{]}", "*": "{*}",
    "×": r"$\times$", "−": "$-$", "±": r"$\pm$", "·": r"$\cdot$", "°": r"$^\circ$", "²": "$^2$",
    "≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "≠": r"$\neq$", "→": r"$\rightarrow$",
    "–": r"\textendash{}", "\N{EM DASH}": r"\textemdash{}", "…": r"\ldots{}",
    "\N{LEFT SINGLE QUOTATION MARK}": "{`}", "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "“": "``", "”": "''", "ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}",
    "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}",
    "\N{LATIN SMALL LETTER DOTLESS I}": r"\i{}",
    "λ": r"$\lambda$", "Λ": r"$\Lambda$", "\N{MICRO SIGN}": r"$\mu$",
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$"
        for letter in "αβγδεζηθικμνξπρστυφχψω"
    },
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
}  # fmt: skip
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def escape_latex(text: str) -> str:
    r"""Return `text` as ASCII LaTeX. A character without a command is logged and shown as U+XXXX.

    Examples
    --------
    >>> print(escape_latex("κ < 5% of gêné_2"))
    $\kappa$ \textless{} 5\% of g\^{e}n\'{e}\_2
    """
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return re.sub(r"-(?=-)", "-{}", "".join(map(_escape_character, text)))


def format_latex(
    table: pd.DataFrame,
    *,
    caption: str | None = None,
    notes: Sequence[str] = (),
    is_percent: bool | None = None,
) -> str:
    r"""Return `table` as a `booktabs` tabular, with readable names and escaped text.

    Parameters
    ----------
    table
        The result of `compute_scores`, `compute_score_table`, `compute_vote_scores` or
        `compare_systems`, or any other table. Columns `value`, `low` and `high` become a value with
        its interval. An index other than the default one becomes the first columns.
    caption
        Wrap the tabular in a `table` environment with this caption, which is plain text.
    notes
        Lines of plain text below the table.
    is_percent
        Whether to multiply floats by 100. None does so for UA, WA, F1 and other accuracies.

    Examples
    --------
    >>> scores = pd.DataFrame({"value": 0.5, "low": 0.451, "high": 0.55}, index=["UA"])
    >>> print(format_latex(scores.rename_axis("metric")), end="")
    \begin{tabular}{r}
    \toprule
    UA (\%) \\
    \midrule
    50.0 {\scriptsize[45.1, 55.0]} \\
    \bottomrule
    \end{tabular}
    """
    if list(table.columns) == [(group, key) for group in ("level", "change") for key in _BOUNDS]:
        cells = _format_comparison(table, is_percent)
        is_numeric = [True] * cells.shape[1]
    elif list(table.columns) == _BOUNDS:
        cells = _format_intervals(table, is_percent)
        is_numeric = [True] * cells.shape[1]
    else:
        cells = _format_columns(table, is_percent)
        is_numeric = [*map(pd.api.types.is_numeric_dtype, table.dtypes)]
    tabular = _format_tabular(cells, is_numeric, notes)
    if caption is None:
        return tabular
    opening = f"\\begin{{table}}\n\\centering\n\\caption{{{escape_latex(caption)}}}\n"
    return f"{opening}{tabular}\\end{{table}}\n"


def _escape_character(character: str) -> str:
    if character in _COMMANDS:
        return _COMMANDS[character]
    if character.isascii() and character.isprintable():
        return character
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and marks == ["\N{COMBINING OGONEK}"]:  # The default encoding lacks it.
        return rf"{{\fontencoding{{T1}}\selectfont\k{{{base}}}}}"
    if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    code_point = f"U+{ord(character):04X}"
    logger.warning("LaTeX has no command for %r, so it is written as %s.", character, code_point)
    return f"{{[}}{code_point}{{]}}"


def _format_number(value: float, *, is_percent: bool, sign: str = "") -> str:
    if pd.isna(value):
        return ""
    decimals = 1 if is_percent or abs(value) >= 10 else 2 if abs(value) >= 1 else 3
    text = format(value * (100 if is_percent else 1), f"{sign}.{decimals}f")
    return re.sub(r"^([+-])", r"$\1$", text)


def _format_interval(interval: pd.Series, *, is_percent: bool, sign: str = "") -> str:
    value, low, high = (
        _format_number(interval[key], is_percent=is_percent, sign=sign) for key in _BOUNDS
    )
    return rf"{value} {{\scriptsize[{low}, {high}]}}" if low else value


def _format_heading(name: str, *, is_percent: bool) -> str:
    return get_column_name(name) + " (%)" * is_percent


def _resolve_percent(name: object, is_percent: bool | None) -> bool:
    """Return `is_percent`, or for None whether the measure `name` is a fraction."""
    return is_fraction(str(name)) if is_percent is None else is_percent


def _format_intervals(table: pd.DataFrame, is_percent: bool | None) -> pd.DataFrame:
    """Return a column per metric, or a single column if the last index level is not the metric."""
    if table.index.names[-1] not in _METRIC_LEVELS:
        cells = table.apply(_format_interval, axis=1, is_percent=bool(is_percent))
        return cells.to_frame(_format_heading("value", is_percent=bool(is_percent)))
    columns = {}
    for name, rows in table.groupby(level=-1, sort=False):
        is_scaled = _resolve_percent(name, is_percent)
        sign = "+" if name == "difference" else ""
        cells = rows.apply(_format_interval, axis=1, is_percent=is_scaled, sign=sign)
        cells = cells.droplevel(-1) if cells.index.nlevels > 1 else cells.reset_index(drop=True)
        columns[_format_heading(str(name), is_percent=is_scaled)] = cells
    return pd.concat(columns, axis=1, sort=False).fillna("")


def _format_comparison(table: pd.DataFrame, is_percent: bool | None) -> pd.DataFrame:
    """Return a block of rows per measure of a `compare_to_reference` table."""
    rows = {}
    for measure, block in table.groupby(level=-1, sort=False):
        is_scaled = _resolve_percent(measure, is_percent)
        for (variant, _), row in block.iterrows():
            change = _format_interval(row["change"], is_percent=is_scaled, sign="+")
            rows[_format_heading(measure, is_percent=is_scaled), variant] = {
                "Score": _format_interval(row["level"], is_percent=is_scaled),
                "Paired difference": "" if (row["change"] == 0).all() else change,
            }
    return pd.DataFrame(rows).T.rename_axis(["measure", "system"])


def _format_columns(table: pd.DataFrame, is_percent: bool | None) -> pd.DataFrame:
    headings, columns = [], []
    for key, column in table.items():
        name = ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)
        is_float = pd.api.types.is_float_dtype(column)
        is_scaled = is_float and _resolve_percent(name, is_percent)
        headings.append(_format_heading(name, is_percent=is_scaled))
        if is_float:
            columns.append([_format_number(value, is_percent=is_scaled) for value in column])
        else:
            columns.append([_format_text(value, name) for value in column])
    return pd.DataFrame(zip(*columns, strict=True), index=table.index, columns=headings)


def _format_text(value: object, column: object) -> str:
    text = "" if pd.isna(value) else str(value)
    return escape_latex(get_system_name(text) if column in _SYSTEM_LEVELS else text)


def _format_tabular(cells: pd.DataFrame, is_numeric: list[bool], notes: Sequence[str]) -> str:
    """Lay out LaTeX `cells`, whose index and headings are plain text."""
    index = cells.index
    is_default_index = index.names == [None] and pd.api.types.is_integer_dtype(index)
    levels = [] if is_default_index else list(index.names)
    headings = [*(get_column_name(str(name or "")) for name in levels), *cells.columns]
    alignment = "l" * len(levels) + "".join("r" if flag else "l" for flag in is_numeric)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    lines += [" & ".join(map(escape_latex, headings)) + r" \\", r"\midrule"]
    previous: Sequence[object] = ()
    for key, row in zip(index, cells.to_numpy(), strict=True):
        keys = key if isinstance(key, tuple) else (key,)
        labels = [_format_text(value, name) for value, name in zip(keys, levels, strict=False)]
        for depth in range(1, len(levels)):  # An outer label is printed once per block.
            if keys[:depth] == previous[:depth]:
                labels[depth - 1] = ""
        if previous and len(levels) > 1 and keys[0] != previous[0]:
            lines.append(r"\addlinespace")
        lines.append(" & ".join([*labels, *row]) + r" \\")
        previous = keys
    lines.append(r"\bottomrule")
    lines += [
        rf"\multicolumn{{{len(alignment)}}}{{l}}{{\footnotesize {escape_latex(note)}}} \\"
        for note in notes
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])
