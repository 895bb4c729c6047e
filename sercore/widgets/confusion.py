"""An interactive confusion matrix."""

import numpy as np
import pandas as pd
from ipywidgets import Dropdown
from matplotlib.figure import FigureBase
from numpy.typing import NDArray

from sercore.results.reader import Result
from sercore.widgets.controls import Controls
from sercore.widgets.heatmap import Heatmap
from sercore.widgets.html_panel import HtmlPanel
from sercore.widgets.selection import Change, Selection
from sercore.widgets.view import LinkedView, make_control, make_flex_row, set_options


class ConfusionView(LinkedView):
    """A confusion matrix, or the difference of two on their common clips.

    Clicking a cell selects its clips.

    Parameters
    ----------
    controls
        Whether to include the selection's `Controls`.
    """

    figsize = (5.8, 4.6)
    _shows_selected_rows = False

    def __init__(self, selection: Selection, *, controls: bool = True) -> None:
        self._cell_description, self._is_syncing = "", False
        self.measure = make_control(
            Dropdown, "show", self._render_matrix, options=["counts", "recall"]
        )
        self.reference = make_control(Dropdown, "minus", self._handle_reference_change)
        self.reference.layout.max_width = "190px"
        self.matrix = HtmlPanel(on_click=self._select_cell)
        children = [make_flex_row(self.measure, self.reference), self.matrix]
        super().__init__(selection, [Controls(selection), *children] if controls else children)
        selection.add_observer(self._handle_change)

    def draw(self, figure: FigureBase) -> None:
        ax = figure.subplots()
        self.heatmap.draw(ax)
        ax.set(title=self._title, xlabel="predicted emotion", ylabel="true emotion")

    def _handle_change(self, change: Change) -> None:
        selection, result = self._selection, self._selection.result
        if change >= Change.RESULT:
            options = [
                (("" if run is result.run else f"{run.directory.name}: ") + str(option), option)
                for run in selection.runs
                if run.corpus == result.run.corpus
                for stages in run.results.values()
                for option in stages.values()
                if option is not result
            ]
            self._is_syncing = True
            set_options(self.reference, [("none", ""), *options])
            self._is_syncing = False
        if change >= Change.FILTERS:
            self._render_matrix()
        if selection.description != self._cell_description or change >= Change.RESULT:
            self.matrix.current_key = None

    def _handle_reference_change(self) -> None:
        self.matrix.current_key = None
        self._render_matrix()

    def _render_matrix(self) -> None:
        if self._is_syncing:
            return
        result, reference = self._selection.result, self.reference.value
        emotions, mask = result.emotions, self._selection.filter_mask
        is_normalised, class_count = self.measure.value == "recall", len(emotions)
        self._cells, self._reference_cells = _compute_cell_indices(result, emotions), None
        if reference:
            rows = result.get_row_indices(reference)
            cells = _compute_cell_indices(reference, emotions)[rows]
            self._reference_cells = np.where(rows >= 0, cells, -1)
            mask = mask & (self._reference_cells >= 0)

        def count_cells(cells: NDArray[np.int64]) -> pd.DataFrame:
            counts = np.bincount(cells[mask], minlength=class_count**2)
            table = pd.DataFrame(counts.reshape(-1, class_count), index=emotions, columns=emotions)
            return 100 * table.div(table.sum(axis=1), axis=0) if is_normalised else table

        values = count_cells(self._cells)
        if self._reference_cells is not None:
            values -= count_cells(self._reference_cells)
        vmax = 100 if is_normalised and not reference else values.abs().fillna(0).max(axis=None)
        self.heatmap = Heatmap(values, vmax, is_diverging=bool(reference))
        self._title = f"{result} minus {self.reference.label}" if reference else str(result)
        self._title += f": {mask.sum():,} clips" + (", % of row" if is_normalised else "")
        self.matrix.render_macro("confusion_matrix", title=self._title, heatmap=self.heatmap)

    def _select_cell(self, cell: int) -> None:
        result = self._selection.result
        row, column = divmod(cell, len(result.emotions))
        mask = self._cells == cell
        description = f"{result.emotions[row]} as {result.emotions[column]} by {result}"
        if self._reference_cells is not None:
            mask = (mask != (self._reference_cells == cell)) & (self._reference_cells >= 0)
            description += f" or {self.reference.label}, not both"
        self._cell_description, self.matrix.current_key = description, cell
        self._selection.select_rows(mask, description)


def _compute_cell_indices(result: Result, emotions: list[str]) -> NDArray[np.int64]:
    """Return each clip's row-major cell index, or -1 if `emotions` lacks its row or column."""
    indices = pd.Index(emotions).get_indexer(result.emotions)
    rows, columns = (
        indices[result.get_class_indices("emotion")],
        indices[result.get_class_indices("predicted")],
    )
    return np.where((rows >= 0) & (columns >= 0), rows * len(emotions) + columns, -1)
