"""The base class of the views, and helpers that create their controls."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets
import matplotlib
from matplotlib.figure import Figure, FigureBase

from sercore.results.fonts import apply_fallback_fonts
from sercore.utils.progress import HEADLESS_VARIABLE
from sercore.widgets.selection import Selection


class View(ipywidgets.VBox):  # type: ignore[misc]
    """A widget that can also render its current state as a static matplotlib figure.

    Attributes
    ----------
    figsize
        The static figure's width and height, in inches.
    source
        The static figure's footer: the corpus and profile.
    """

    figsize: tuple[float, float] = (7, 4)
    source = ""

    def draw(self, figure: FigureBase) -> None:
        """Draw the current state on an empty figure."""
        raise NotImplementedError

    def save(self, target: str | Path | io.BytesIO) -> None:
        """Save the static figure, in the format of the file extension, such as `.png` or `.svg`."""
        with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
            # `apply_fallback_fonts` reports all missing glyphs in one message.
            warnings.filterwarnings("ignore", "Glyph .* missing from font", UserWarning)
            figure = Figure(figsize=self.figsize, layout="constrained")
            self.draw(figure)
            footer = self._format_footer()
            figure.text(1, -0.005, footer, ha="right", va="top", size="small", color="0.35")
            apply_fallback_fonts(figure)
            figure.savefig(target, bbox_inches="tight")

    def __repr__(self) -> str:
        return type(self).__name__

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        self.save(png := io.BytesIO())
        static_bundle = {"text/plain": repr(self), "image/png": png.getvalue()}
        if os.environ.get(HEADLESS_VARIABLE):
            return static_bundle
        return super()._repr_mimebundle_(**options) | static_bundle

    def _format_footer(self) -> str:
        return self.source


class LinkedView(View):
    """A view of a `Selection`. Its static figure's footer states the run, filters and selection."""

    _shows_selected_rows = True

    def __init__(self, selection: Selection, children: list[ipywidgets.Widget]) -> None:
        self._selection = selection
        super().__init__(children)

    def _format_footer(self) -> str:
        selection = self._selection
        lines = [selection.result.label]
        if selection.filters:
            lines.append(f"Filters: {selection.describe_filters()}")
        if selection.description and self._shows_selected_rows:
            lines.append(f"Selection: clips {selection.description}")
        return "\n".join(lines)


def make_flex_row(*children: ipywidgets.Widget) -> ipywidgets.Box:
    """Lay out widgets in a row that wraps."""
    return ipywidgets.Box(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def make_button(label: str, on_click: Callable[[], object], tooltip: str = "") -> ipywidgets.Button:
    """Create a button, as wide as `label`, that calls `on_click`."""
    layout = {"width": "auto", "flex": "none"}
    button = ipywidgets.Button(description=label, tooltip=tooltip or None, layout=layout)
    button.on_click(lambda _: on_click())
    return button


def make_control(
    widget_class: Any, label: str, on_change: Callable[[], object], **options: Any
) -> Any:
    """Create a dropdown or slider that calls `on_change` when its value changes."""
    width = "auto" if widget_class is ipywidgets.Dropdown else "270px"
    layout = {"width": width, "max_width": "100%", "margin": "2px 12px 2px 0"}
    widget = widget_class(
        description=label, style={"description_width": "initial"}, layout=layout, **options
    )
    widget.observe(lambda _: on_change(), "value")
    return widget


def set_options(dropdown: ipywidgets.Dropdown, options: list[Any], value: Any = None) -> None:
    """Replace a dropdown's options. Select `value`, else the previous value, else the first."""
    values = [option[1] if isinstance(option, tuple) else option for option in options]
    if value not in values:
        value = dropdown.value if dropdown.value in values else values[0]
    with dropdown.hold_sync():
        dropdown.options = options
        dropdown.value = value
    dropdown.disabled = len(options) < 2
