"""A queue for reviewing and correcting labels."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd
from ipywidgets import BoundedIntText, Dropdown
from matplotlib.figure import FigureBase
from matplotlib.transforms import Bbox

from sercore.corpora.corrections import look_up_corrections, read_corrections, record_correction
from sercore.errors import SercoreError
from sercore.results.reader import Result
from sercore.widgets.html_panel import SHORTCUT_SCOPE_CLASS, HtmlPanel
from sercore.widgets.player import make_player_toolbar
from sercore.widgets.selection import Change, Selection
from sercore.widgets.view import LinkedView, make_button, make_control, make_flex_row

_PAGE_SIZE = 8
_REMOVE_CORRECTION_KEY = -1
_SORT_OPTIONS = [
    ("likely mislabelling", "mislabelling"),
    ("disagreement", "disagreement"),
    ("clip id", "clip"),
]


class ReviewQueue(LinkedView):
    """A paginated list of the selected clips, with a player and buttons that correct their labels.

    Parameters
    ----------
    corrections
        The path of the corrections table. None is `corrections/<corpus>.csv` in the working
        directory.
    """

    figsize = (10.5, 2.8)

    def __init__(self, selection: Selection, corrections: str | Path | None = None) -> None:
        self._path, self._working_directory = corrections, Path.cwd()
        self._is_syncing = False
        self._corrections_version: tuple[Result, bytes | None] | None = None
        self.sort_key = make_control(Dropdown, "sort by", self._sort_rows, options=_SORT_OPTIONS)
        self.page_number = make_control(
            BoundedIntText, "page", lambda: self._show_page(self.page_number.value), value=1, min=1
        )
        self.page_number.layout.width, self.page_number.layout.margin = "88px", "2px 0"
        self.previous_page_button = make_button("←", partial(self._turn_page, -1), "Previous page")
        self.next_page_button = make_button("→", partial(self._turn_page, 1), "Next page")
        self.corrected_button = make_button(
            "Corrected", self._select_corrected_rows, "Select the corrected clips"
        )
        shortcuts: dict[str, Callable[[], object]] = {
            "ArrowUp": partial(selection.play_adjacent_row, -1),
            "ArrowDown": partial(selection.play_adjacent_row, 1),
            "ArrowLeft": partial(self._turn_page, -1),
            "ArrowRight": partial(self._turn_page, 1),
            " ": selection.play_current_row,
            "0": partial(self._correct_label, _REMOVE_CORRECTION_KEY),
            **{str(index + 1): partial(self._correct_label, index) for index in range(9)},
        }
        self.table = HtmlPanel(on_click=selection.play_row, shortcuts=shortcuts)
        self.label_buttons, self.status = HtmlPanel(on_click=self._correct_label), HtmlPanel()
        toolbar = make_flex_row(
            self.sort_key, self.page_number, self.previous_page_button, self.next_page_button,
            self.corrected_button,
        )  # fmt: skip
        player_toolbar = make_player_toolbar(selection)
        children = [toolbar, self.table, player_toolbar, self.label_buttons, self.status]
        super().__init__(selection, children)
        self.add_class(SHORTCUT_SCOPE_CLASS)
        selection.add_observer(self._handle_change)

    @property
    def path(self) -> Path:
        """The absolute path of the corrections table."""
        path = Path(self._path or Path("corrections", f"{self._selection.result.run.corpus}.csv"))
        return self._working_directory / path.expanduser()

    def draw(self, figure: FigureBase) -> None:
        ax = figure.subplots()
        ax.set_title(f"{self._title}, sorted by {self.sort_key.label} ({self._row_range})")
        ax.set_axis_off()
        if len(self.page):
            table = ax.table(
                self.page.to_numpy().tolist(), colLabels=list(self.page), cellLoc="left",
                colLoc="left", edges="B", bbox=Bbox.unit(),
            )  # fmt: skip
            table.auto_set_column_width(range(self.page.shape[1]))

    def _sort_rows(self) -> None:
        if self.sort_key.value != self._selection.sort_key:
            self._selection.sort_rows(self.sort_key.value)

    def _turn_page(self, offset: int) -> None:
        self.page_number.value += offset

    def _show_page(self, number: int) -> None:
        if not self._is_syncing:
            self._selection.set_current_row(int(self._selection.rows[(number - 1) * _PAGE_SIZE]))

    def _select_corrected_rows(self) -> None:
        self._load_corrections()
        self._selection.select_rows(self._is_corrected, "with a corrected label")

    def _handle_change(self, change: Change) -> None:
        selection, result = self._selection, self._selection.result
        page_index, row_count = (selection.current_index or 0) // _PAGE_SIZE, len(selection.rows)
        self._is_syncing, self.sort_key.value = True, selection.sort_key
        self.page_number.max = page_count = max(1, math.ceil(row_count / _PAGE_SIZE))
        self.page_number.value, self._is_syncing = page_index + 1, False
        self.previous_page_button.disabled = page_index == 0
        self.next_page_button.disabled = page_index == page_count - 1

        self._load_corrections()
        corrected_count = (self._is_corrected & selection.filter_mask).sum()
        self.corrected_button.description = f"Corrected ({corrected_count:,})"
        start = page_index * _PAGE_SIZE
        rows = selection.rows[start : start + _PAGE_SIZE]
        page = result.table.iloc[rows][["clip", "speaker", "emotion", "predicted"]]
        page["corrected"] = self._corrections.reindex(page.index, fill_value="")
        self.page = page.join(result.uncertainty.iloc[rows].map("{:.2f}".format))
        self._title = f"{row_count:,} clip{'s' * (row_count != 1)} {selection.description}".strip()
        self._row_range = f"{min(start + 1, row_count):,}–{start + len(rows):,} of {row_count:,}"
        self.table.render_macro(
            "queue_table", title=self._title, detail=f"({self._row_range})", page=self.page,
            optional_columns={"speaker", *result.uncertainty} - {selection.sort_key},
        )  # fmt: skip
        self.table.current_key = selection.current_row
        self._render_label_buttons()
        self.status.render_macro("queue_status", status=self._status)

    def _load_corrections(self) -> None:
        """Look up the corrected label of each row, if the result or the file has changed."""
        result, path = self._selection.result, self.path
        version: tuple[Result, bytes | None] = result, None
        with suppress(OSError):
            version = result, path.read_bytes()
        if version == self._corrections_version:
            return
        self._corrections_version, self._corrections = version, pd.Series(dtype=str)
        self._status = f"Corrections: {path}"
        try:
            if path.exists():
                saved = read_corrections(path)
                is_listed = result.table["clip"].str.strip().isin(saved.index.unique("clip"))
                self._corrections = look_up_corrections(result.table[is_listed], saved).dropna()
                self._status += f" ({len(saved):,} saved)"
        except (SercoreError, OSError) as error:
            self._status = str(error)
        self._is_corrected = result.table.index.isin(self._corrections.index)

    def _render_label_buttons(self) -> None:
        result, row = self._selection.result, self._selection.current_row
        if row is None:
            self.label_buttons.content = ""
            return
        clip = result.table.iloc[row]
        label = self._corrections.get(row, clip.emotion)
        self.label_buttons.render_macro(
            "label_buttons", clip=clip["clip"], emotions=result.emotions,
            removal_key=_REMOVE_CORRECTION_KEY,
        )  # fmt: skip
        self.label_buttons.current_key = (
            result.emotions.index(label) if label in result.emotions else None
        )

    def _correct_label(self, key: int) -> None:
        result, row = self._selection.result, self._selection.current_row
        if row is None or key >= len(result.emotions):
            return
        emotion = None if key == _REMOVE_CORRECTION_KEY else result.emotions[key]
        self._load_corrections()
        saved_emotion = self._corrections.get(row)
        # In a run on corrected labels, deleting the saved row would not restore the run's label.
        needs_saved_row = saved_emotion is not None and "corrected labels" in result.label
        if emotion == result.table.emotion.iloc[row] and not needs_saved_row:
            emotion = None
        try:
            if emotion != saved_emotion:
                record_correction(self.path, result.table.iloc[[row]], emotion)
        except (SercoreError, OSError) as error:
            self.status.render_macro("queue_status", status=f"Not saved: {error}")
        else:
            self._handle_change(Change.CURRENT_ROW)
