"""Figures are laid out once and drawn once per format, with the plain rendering's pixels."""

import io

import pandas as pd
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

from sercore.results import figures
from sercore.results.writer import ResultWriter


def make_figure():
    figure = Figure(figsize=(4, 2), layout="constrained")
    ax = figure.subplots()
    ax.plot([0, 1000], label="line")
    ax.set(title="Title", xlabel="x")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def test_frozen_layout_renders_same_pixels_in_one_draw():
    plain, frozen, draws = make_figure(), make_figure(), []
    plain.savefig(expected := io.BytesIO(), bbox_inches="tight")
    frozen.canvas.mpl_connect("draw_event", draws.append)
    with (
        rc_context({"figure.constrained_layout.use": True}),
        figures.freeze_layout(frozen) as bounds,
    ):
        for _ in range(2):
            frozen.savefig(actual := io.BytesIO(), bbox_inches=bounds)
            assert actual.getvalue() == expected.getvalue()
    assert len(draws) == 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_saved_png_is_displayed_unless_figure_changed(monkeypatch, tmp_path, is_edited):
    figure, path, displayed = make_figure(), tmp_path / "figure.png", []
    monkeypatch.setenv("SERCORE_HEADLESS", "1")
    monkeypatch.setattr(figures, "display", lambda value, **_: displayed.append(value))
    path.write_bytes(b"png")
    figures.reuse_png_for_display(figure, path)
    if is_edited:
        figure.axes[0].set_title("Edited")
    figure._ipython_display_()
    assert displayed == [figure if is_edited else {"text/plain": repr(figure), "image/png": b"png"}]


@pytest.mark.parametrize(
    ("suptitle", "titles", "expected"),
    [("", ["Title"], [""]), ("", ["a", "b"], ["a", "b"]), ("Title", ["a"], ["a"])],
)
def test_plain_figure_keeps_only_panel_titles(tmp_path, suptitle, titles, expected):
    figure = Figure(figsize=(2, 1))
    for ax, title in zip(figure.subplots(len(titles), squeeze=False).flat, titles, strict=True):
        ax.set_title(title)
    figure.suptitle(suptitle)
    record = {"format": 1, "inputs": {"corpus": "corpus"}, "label": "label", "evaluation": {}}
    writer = ResultWriter(tmp_path, "figures", record, pd.DataFrame(), plain_figures=True)
    writer.save_figure(figure, "plain")
    assert [ax.get_title() for ax in figure.axes] == expected
    assert not any(text.get_text() for text in figure.texts)
