"""File-name patterns with named fields, such as ``{speaker}_{emotion}_{take}.wav``."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from string import Formatter
from unicodedata import normalize

import pandas as pd

from sercore.audio import SUFFIXES
from sercore.corpora.columns import match_split_names
from sercore.corpora.labels import EMOTION_SYNONYMS
from sercore.corpora.spreadsheets import normalise_heading
from sercore.errors import SercoreError

logger = logging.getLogger(__name__)

_DIGIT_BOUNDARY = r"(?:(?<=\d)(?=\D)|(?<=\D)(?=\d))"
_MAX_FIELDS = 16


def parse_template(template: str) -> list[tuple[str, str | None, str]]:
    """Split `template` into `(literal, field, width)`. The last literal's field may be None."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise SercoreError(f"{template!r} has unbalanced braces: {error}.") from error
    for _, field, width, conversion in parts:
        if conversion or not re.fullmatch(r"(?:[1-9]\d?)?", width or ""):
            raise SercoreError(
                f"The field {field!r} of {template!r} is invalid. "
                "Write {name}, {name:2} for a width of 2 characters, or {} to ignore text."
            )
    return [
        (literal, field and normalise_heading(field), width or "")
        for literal, field, width, _ in parts
    ]


def match_pattern(pattern: str, paths: pd.Series) -> pd.DataFrame:
    """Return a column per named field of `pattern`, and a row for each of `paths` that matches.

    The pattern matches the last components of a POSIX path, in any letter case, and may omit the
    extension. A field is the shortest text that matches, within one component. Adjacent fields
    without a width are separated where digits begin or end.

    Examples
    --------
    >>> paths = pd.Series(["corpus/DC/sa01.wav", "notes.wav"])
    >>> match_pattern("{speaker}/{emotion}{take}", paths).to_dict("index")
    {0: {'speaker': 'DC', 'emotion': 'sa', 'take': '01'}}
    """
    pattern = normalize("NFC", pattern).replace("\\", "/").removeprefix("./")
    names = paths.str.normalize("NFC")
    if PurePosixPath(pattern).suffix.lower() not in SUFFIXES:
        names = names.str.replace(r"\.[^./]*$", "", regex=True)
    shortest, longest = (_extract_fields(pattern, names, quantifier) for quantifier in ("+?", "+"))
    if shortest.index.empty:
        raise SercoreError(
            f"The pattern {pattern!r} matches none of {len(paths):,} files, "
            f"such as {paths.iloc[0]}."
        )
    if (is_ambiguous := (shortest != longest).any(axis=1)).any():
        index = is_ambiguous.idxmax()
        logger.warning(
            f"The pattern matches {is_ambiguous.sum():,} file(s) in several ways. "
            f"{paths[index]} is read as {format_fields(shortest.loc[index])}."
        )
    return shortest


def format_fields(fields: pd.Series) -> str:
    """Format a row of `match_pattern` for a message."""
    return ", ".join(f"{name}={value}" for name, value in fields.items())


def suggest_pattern(paths: Sequence[str]) -> str:
    """Return a pattern for the commonest structure of the relative POSIX `paths`.

    The speaker is a guess for the user to check: the first other token whose values repeat.

    Examples
    --------
    >>> suggest_pattern(["Ann/sad1.wav", "Ann/angry2.wav", "Ben/sad3.wav"])
    '{speaker}/{emotion}{}'
    """
    stems = pd.Series([str(PurePosixPath(path).with_suffix("")) for path in paths], dtype=object)
    separators = stems.str.replace(r"[^\W_]+", "", regex=True)
    stems = stems[separators == separators.mode()[0]]
    tokens = stems.str.split(r"([\W_])", regex=True, expand=True)
    pattern = ""
    for index, values in enumerate(tokens[column] for column in tokens):
        words = values.str.lower().str.strip("0123456789")
        if index % 2 or (values == "").all():
            pattern += re.sub("[{}]", r"\g<0>\g<0>", values.iloc[0])
        elif words.isin(EMOTION_SYNONYMS).mean() >= 0.5 and "{emotion}" not in pattern:
            prefix, suffix = (values.str.match(regex).all() for regex in (r"\d", r".*\d$"))
            pattern += "{}" * int(prefix) + "{emotion}" + "{}" * int(suffix)
        elif match_split_names(values).notna().all() and "{split}" not in pattern:
            pattern += "{split}"
        else:
            is_speaker = 1 < values.nunique() < len(values) and "{speaker}" not in pattern
            pattern += "{speaker}" if is_speaker else "{}"
    components = [
        component if re.search(r"\{\w", component) or "{emotion}" not in pattern else "{}"
        for component in pattern.split("/")
    ]
    return re.sub(r"^(?:\{\}/)+", "", "/".join(components))


def _extract_fields(pattern: str, names: pd.Series, quantifier: str) -> pd.DataFrame:
    expression, groups, is_unbounded = "", dict[str, str](), False
    parts = parse_template(pattern)
    if sum(field is not None and not width for _, field, width in parts) > _MAX_FIELDS:
        raise SercoreError(f"The pattern has over {_MAX_FIELDS} fields without a width.")
    for literal, field, width in parts:
        expression += re.escape(literal)
        if field is None:
            is_unbounded = False
            continue
        if is_unbounded and not literal and not width:
            expression += _DIGIT_BOUNDARY
        is_unbounded = not width
        text = f"[^/]{{{width}}}" if width else f"[^/]{quantifier}"
        if field in groups:
            expression += f"(?P={groups[field]})"
        elif field:
            groups[field] = f"field{len(groups)}"
            expression += f"(?P<{groups[field]}>{text})"
        else:
            expression += text
    regex = re.compile(rf"(?:^|/){expression}\Z", re.IGNORECASE)
    matches = names.map(regex.search).dropna()
    values = [match.groups() for match in matches]
    return pd.DataFrame(values, index=matches.index, columns=list(groups), dtype=str)
