"""Helpers that keep matplotlib from drawing a figure more than once per output format."""

__lazy_modules__ = ["IPython.display"]

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from sercore.utils.progress import HEADLESS_VARIABLE


@contextmanager
def freeze_layout(figure: Figure) -> Iterator[Bbox]:
    """Lay out `figure` once for all saves in the block. Yield its padded bounding box in inches."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    # With any engine, even "none", `savefig` draws twice. It also restores the default from these.
    defaults = {"figure.autolayout": False, "figure.constrained_layout.use": False}
    with matplotlib.rc_context(defaults):  # type: ignore[arg-type]
        figure.set_layout_engine(None)
        yield figure.get_tightbbox().padded(0.1)


def remove_title(figure: Figure) -> None:
    """Remove the figure's title, or else its only axes title. Titles that name panels stay."""
    titled_axes = [ax for ax in figure.axes if ax.get_title()]
    if figure.get_suptitle():
        figure.suptitle("").set_visible(False)
    elif len(titled_axes) == 1:
        titled_axes[0].set_title("")


def reuse_png_for_display(figure: Figure, path: Path) -> None:
    """In a headless run, make IPython display the PNG at `path` unless `figure` changes first."""
    if not os.environ.get(HEADLESS_VARIABLE):
        return

    def display_figure() -> None:
        del vars(figure)["_ipython_display_"]
        if figure.stale:
            display(figure)
        else:
            display({"text/plain": repr(figure), "image/png": png}, raw=True)

    png, figure.stale = path.read_bytes(), False
    vars(figure)["_ipython_display_"] = display_figure
