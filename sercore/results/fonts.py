"""Fallback to installed fonts, for characters that a figure's font lacks."""

import dataclasses
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.table import Cell
from matplotlib.text import Text

logger = logging.getLogger(__name__)

_BOLD_WEIGHT = 700


def apply_fallback_fonts(figure: Figure) -> None:
    """Extend the font family of each text in `figure` until it covers the text's characters."""
    for axis in figure.findobj(Axis):
        axis.get_ticklabels()  # Tick labels have no text until they are first requested.
    cell_texts = [cell.get_text() for cell in figure.findobj(Cell)]
    texts = [text for text in [*figure.findobj(Text), *cell_texts] if not text.get_text().isascii()]
    missing_characters = frozenset(
        character
        for text in texts
        for font in [font_manager.get_font(font_manager.findfont(text.get_fontproperties()))]
        for character in text.get_text()
        if character.isprintable() and not font.get_char_index(ord(character))
    )
    if missing_characters:
        families = _register_covering_fonts(missing_characters)
        for text in texts:
            text.set_fontfamily([*dict.fromkeys([*text.get_fontfamily(), *families])])


@cache
def _register_covering_fonts(characters: frozenset[str]) -> list[str]:
    """Register installed font families that together cover `characters`, and return their names.

    The system is searched because matplotlib's font list omits fonts installed after it was cached.
    """
    paths_by_family: dict[str, list[str]] = {}
    coverage: dict[str, set[str]] = {}
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # FreeType cannot read the file.
            font = FT2Font(Path(path))
            covered = {character for character in characters if font.get_char_index(ord(character))}
            # A Last Resort font maps every character to a placeholder glyph.
            if covered and font.scalable and "lastresort" not in font.postscript_name.lower():
                paths_by_family.setdefault(font.family_name, []).append(path)
                coverage[font.family_name] = coverage.get(font.family_name, covered) & covered
    families, remaining = [], set(characters)
    while candidates := [family for family in coverage if coverage[family] & remaining]:
        family = max(candidates, key=lambda name: (len(coverage[name] & remaining), "Sans" in name))
        _register_family(family, paths_by_family[family])
        families.append(family)
        remaining -= coverage[family]
    if remaining:
        logger.warning(
            "No installed font has the characters %s, so figures show a placeholder for them. "
            "Install a font that does, such as Debian's fonts-noto-cjk or fonts-noto-core, "
            "and restart Python.",
            "".join(sorted(remaining)[:20]),
        )
    return families


def _register_family(family: str, paths: list[str]) -> None:
    """Add the font files `paths` to matplotlib's list, with a bold entry if `family` has none."""
    manager = font_manager.fontManager
    for path in paths:
        manager.addfont(path)
    entries = [entry for entry in manager.ttflist if entry.name == family]
    if entries and all(entry.weight != _BOLD_WEIGHT for entry in entries):
        # Otherwise matplotlib logs a warning for bold text.
        manager.ttflist.append(dataclasses.replace(entries[0], weight=_BOLD_WEIGHT))
