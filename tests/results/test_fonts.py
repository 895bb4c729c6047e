"""Fallback to installed fonts in saved figures."""

import io
import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure

from sercore.results import fonts


@pytest.fixture(autouse=True)
def _install_fonts(tmp_path, monkeypatch):
    """Replace the system's fonts with an unreadable file, and one font each for 怒 and ก."""
    (tmp_path / "broken.ttf").write_text("not a font")
    for family, character in {"Test Han": "怒", "Test Thai": "ก"}.items():
        builder, names = FontBuilder(1000), [".notdef", "glyph"]
        builder.setupGlyphOrder(names)
        builder.setupCharacterMap({ord(character): "glyph"})
        builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in names})
        builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
        builder.setupHorizontalHeader()
        builder.setupNameTable({"familyName": family, "styleName": "Regular"})
        builder.setupOS2()
        builder.setupPost()
        builder.save(tmp_path / f"{family}.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [*map(str, tmp_path.iterdir())])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])


def test_titles_ticks_and_table_cells_have_no_missing_glyph(caplog):
    figure = Figure(figsize=(2, 2))
    ax = figure.subplots()
    ax.bar(["怒"], [1])
    ax.set_title("怒 ก é", weight="bold")
    ax.table([["ก"]])
    fonts.apply_fallback_fonts(figure)
    with warnings.catch_warnings(action="error"):
        figure.savefig(io.BytesIO())
    assert not caplog.messages


def test_characters_that_no_font_has_are_reported_once(caplog):
    for _ in range(2):
        (figure := Figure()).suptitle("한 é")
        fonts.apply_fallback_fonts(figure)
    (message,) = caplog.messages
    assert "No installed font has the characters 한," in message
