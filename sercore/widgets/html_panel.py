"""A widget that displays server-rendered HTML and reports clicks, lassos and key presses."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import anywidget
import jinja2
import traitlets

SHORTCUT_SCOPE_CLASS = "sercore-shortcuts"
"""The CSS class of a container in which the keyboard shortcuts of its panels are active."""


@cache
def _load_macros() -> jinja2.environment.TemplateModule:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("macros.html").module


class HtmlPanel(anywidget.AnyWidget):
    """Display the output of a macro from `macros.html`.

    An element is interactive if it has an integer `data-key` attribute. Setting `unselected_keys`
    or `current_key` restyles such elements without resending `content`.

    Parameters
    ----------
    on_click
        Called with the key of a clicked element.
    on_lasso
        Called with the keys of the elements inside a lasso.
    shortcuts
        A callback for each `KeyboardEvent.key`. See `SHORTCUT_SCOPE_CLASS`.
    """

    _esm = Path(__file__).with_suffix(".js")
    _css = Path(__file__).with_suffix(".css")

    content = traitlets.Unicode().tag(sync=True)
    unselected_keys: traitlets.List[int] = traitlets.List().tag(sync=True)
    current_key = traitlets.Int(None, allow_none=True).tag(sync=True)
    shortcut_keys: traitlets.List[str] = traitlets.List().tag(sync=True)

    def __init__(
        self,
        *,
        on_click: Callable[[int], object] | None = None,
        on_lasso: Callable[[list[int]], object] | None = None,
        shortcuts: Mapping[str, Callable[[], object]] | None = None,
    ) -> None:
        callbacks = shortcuts or {}
        super().__init__(shortcut_keys=list(callbacks))
        self._handlers: dict[str, Any] = {
            "click": on_click,
            "lasso": on_lasso,
            "keydown": lambda key: callbacks[key](),
        }
        self.on_msg(lambda _, message, buffers: self.handle_event(**message))

    def render_macro(self, name: str, /, **arguments: object) -> None:
        """Replace `content` with the output of the macro `name`. All `arguments` are escaped.

        Examples
        --------
        >>> panel = HtmlPanel()
        >>> panel.render_macro("paragraph", text="<b>")
        >>> panel.content.strip()
        '<p>&lt;b&gt;</p>'
        """
        self.content = str(getattr(_load_macros(), name)(**arguments))

    def handle_event(self, event: str, value: int | list[int] | str) -> None:
        """Dispatch "click" with a key, "lasso" with keys, or "keydown" with a shortcut."""
        if handler := self._handlers[event]:
            handler(value)
