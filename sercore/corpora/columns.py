"""Parsers for a user's `emotion`, `speaker` and `split` values, from a table or a Python list.

Each takes a Series of any dtype and returns strings on the same index. An error names the
offending value by its index label and by `origin`, the table or argument that holds it.
"""

import re
import unicodedata
from itertools import takewhile

import pandas as pd

from sercore.corpora.labels import EMOTION_SYNONYMS, normalise_emotions, normalise_labels
from sercore.errors import SercoreError

DECIMAL = r"(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?0?\d{1,2})?"
_NUMBER = r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)"
# Excel's #REF!, #DIV/0! and #NAME? in any locale, LibreOffice's Err:502, and an overflowing cell.
_SPREADSHEET_ERROR = r"#\S+[!?]|Err:\d+|##+"
_MISSING = ["", "-", "?", "n/a", "#n/a", "unknown"]
_MAX_INTEGER_CLASSES, _MAX_SPELLINGS_COMPARED = 32, 256
_SPLIT_PATTERNS = {
    "train": "train(?:ing)?|trn|tr",
    "dev": "dev(?:el(?:op(?:ment)?)?)?|val(?:id(?:ation|ate)?)?",
    "test": "test(?:ing)?|tst|te",
    "eval": "eval(?:uation)?",
}


def parse_emotions(values: pd.Series, origin: object) -> pd.Series:
    """Return the class names, with NaN for unlabelled values.

    Raises for a spreadsheet error value, a likely typo, and numbers that are continuous.

    Examples
    --------
    >>> parse_emotions(pd.Series(["Angry", "anger", "", None, "joy"]), "emotions").tolist()
    ['angry', 'angry', nan, nan, 'happy']
    >>> parse_emotions(pd.Series([0, 1.0, "1"]), "emotions").tolist()
    ['0', '1', '1']
    """
    cells = _parse_text(values, "emotion", origin)
    emotions = unify_spellings(normalise_emotions(cells))
    _reject_continuous_values(emotions.dropna(), origin)
    _reject_typos(normalise_labels(cells).dropna(), origin)
    return emotions


def parse_speakers(values: pd.Series, origin: object = "speakers") -> pd.Series:
    """Return the speaker ids with unified spellings, and NaN for unknown speakers.

    Examples
    --------
    >>> parse_speakers(pd.Series([1, "01", 1.0, "Ann", "ann", "?", None])).tolist()
    ['01', '01', '01', 'Ann', 'Ann', nan, nan]
    """
    cells = _parse_text(values, "speaker", origin)
    return unify_spellings(cells.mask(cells.str.lower().isin(_MISSING)))


def parse_splits(values: pd.Series, origin: object) -> pd.Series:
    """Return ``train``, ``dev``, ``test`` or NaN. ``eval`` is test, or dev if there is a test set.

    Examples
    --------
    >>> parse_splits(pd.Series(["Training", "val", "Test2", ""]), "mine.csv").tolist()
    ['train', 'dev', 'test', nan]
    """
    cells = _parse_text(values, "split", origin)
    splits = match_split_names(cells)
    is_unknown = splits.isna() & cells.notna() & ~cells.str.lower().isin(_MISSING)
    split_names = set(splits.dropna())
    if {"dev", "test"} <= split_names:
        is_unknown |= splits == "eval"
    reject_values(cells[is_unknown], "split", origin, "not train, dev, test or empty")
    return splits.replace("eval", "dev" if "test" in split_names else "test")


def match_split_names(names: pd.Series) -> pd.Series:
    """Map each name to ``train``, ``dev``, ``test`` or ``eval``, or to NaN if none matches."""
    stems = names.str.lower().str.replace(r"[\W_]*(?:set|data|split)?[\W_]*\d*$", "", regex=True)
    splits = pd.Series(index=names.index, dtype=str)
    for split, pattern in _SPLIT_PATTERNS.items():
        splits = splits.mask(stems.str.fullmatch(f"(?:{pattern})"), split)
    return splits


def parse_numbers(cells: pd.Series, origin: object, *, pattern: str, description: str) -> pd.Series:
    """Return floats for text that matches `pattern`, reading decimal commas and ``h:m:s``."""

    def sum_sexagesimal(fields: list[str]) -> float:
        return sum(float(field) * 60**power for power, field in enumerate(reversed(fields)))

    invalid = cells[~cells.str.fullmatch(f"(?:{pattern})?")]
    reject_values(invalid, cells.name, origin, f"not {description}")
    fields = cells.mask(cells == "").str.replace(",", ".").str.split(":")
    return fields.map(sum_sexagesimal, na_action="ignore").astype(float)


def unify_spellings(names: pd.Series) -> pd.Series:
    """Unify names that are equal as numbers, or differ only in letter case and whitespace.

    The canonical spelling is the first, or for a number the one with the most leading zeros.
    """
    keys, spellings = {}, dict[str, str]()
    for name in names.dropna().unique():
        key, spelling = fold_case(name), name
        if is_number := bool(re.fullmatch(_NUMBER, name)):
            integer, _, fraction = name.replace(",", ".").partition(".")
            key = f"{re.sub(r'^[+]?0*', '', integer)}.{fraction.rstrip('0')}"
            spelling = name if fraction.strip("0") else integer or "0"
        keys[name] = key
        if key not in spellings or (is_number and len(spelling) > len(spellings[key])):
            spellings[key] = spelling
    return names.map(keys).map(spellings).astype(str)


def fold_case(name: str) -> str:
    """Return `name` in NFC, case-folded and with single spaces, for comparison."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def reject_values(invalid: pd.Series, column: object, origin: object, cause: str) -> None:
    """Raise `SercoreError` for the first of the `invalid` values, if there are any."""
    if len(invalid):
        # The rows of a directory are indexed by their relative paths.
        row = index if isinstance(index := invalid.index[0], str) else f"Row {index}"
        raise SercoreError(f"{row} of {origin}: {column} is {invalid.iloc[0]!r}, {cause}.")


def _parse_text(values: pd.Series, column: str, origin: object) -> pd.Series:
    cells = values.astype(object).astype(str).str.strip()
    errors = cells[cells.str.fullmatch(f"(?:{_SPREADSHEET_ERROR})")]
    reject_values(errors, column, origin, "a spreadsheet error value. Correct or empty the cell")
    return cells


def _reject_continuous_values(emotions: pd.Series, origin: object) -> None:
    numbers = emotions[emotions.str.fullmatch(rf"{_NUMBER}(?:e[+-]?\d+)?")]
    value_count = numbers.nunique()
    # Integer ratings, as from a 0-100 slider, have many distinct values or few clips per value.
    if value_count <= _MAX_INTEGER_CLASSES and (
        value_count <= 10 or len(numbers) >= 3 * value_count
    ):
        numbers = numbers[~numbers.str.fullmatch(r"[+-]?\d+")]
    cause = (
        f"a continuous rating and not a class (distinct numbers: {value_count}). "
        "Bin the ratings into classes, such as low and high"
    )
    reject_values(numbers, "emotion", origin, cause)


def _reject_typos(labels: pd.Series, origin: object) -> None:
    counts = labels.value_counts()[:_MAX_SPELLINGS_COMPARED]
    canonical_names = [
        name
        for label in counts.index
        if label in EMOTION_SYNONYMS
        for name in (label, EMOTION_SYNONYMS[label])
    ]
    for label, count in counts.drop(canonical_names, errors="ignore").items():
        # A label outside `EMOTION_SYNONYMS` counts as correct only at 5 times the frequency.
        for expected in [*canonical_names, *counts.index[counts >= 5 * count]]:
            if _is_typo(label, expected):
                cause = f"probably a typo of {expected!r}. Correct it, or name the class distinctly"
                reject_values(labels[labels == label], "emotion", origin, cause)


def _is_typo(label: str, expected: str) -> bool:
    """Return whether `label` is one insertion, deletion, swap or substitution from `expected`.

    Substitutions also separate real classes (mad and sad, neg and neu, tearful and fearful), so
    they count only after the first letter of a known emotion of five letters or more.
    """
    prefix_length = _count_common_prefix(label, expected)
    tails = [name[prefix_length:][::-1] for name in (label, expected)]
    suffix_length = _count_common_prefix(*tails)
    inserted, replaced = (tail[suffix_length:] for tail in tails)
    if len(expected) < 3 or not (inserted + replaced).isalpha():
        return False
    if len(inserted) == len(replaced) == 1:
        return expected in EMOTION_SYNONYMS and len(expected) >= 5 and prefix_length > 0
    return len(inserted + replaced) == 1 or (len(inserted) == 2 and inserted == replaced[::-1])


def _count_common_prefix(first: str, second: str) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))
