"""An annotated heatmap that renders both as HTML and with matplotlib."""

from dataclasses import dataclass

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from numpy.typing import NDArray

_LUMA_WEIGHTS = (0.3, 0.59, 0.11, 0)


@dataclass(frozen=True)
class Heatmap:
    """A table coloured over [0, `vmax`], or over [−`vmax`, `vmax`] if `is_diverging`."""

    values: pd.DataFrame
    vmax: float
    is_diverging: bool = False

    def format_cells(self) -> list[list[tuple[str, str, str]]]:
        """Return the text, background colour and text colour of each cell, by row."""
        return [
            [self._format_cell(value, rgba) for value, rgba in zip(values, colours, strict=True)]
            for values, colours in zip(self.values.to_numpy(), self._compute_colours(), strict=True)
        ]

    def draw(self, ax: Axes) -> None:
        """Draw the heatmap on `ax`."""
        ax.imshow(self._compute_colours(), aspect="auto")
        for row, cells in enumerate(self.format_cells()):
            for column, (text, _, text_colour) in enumerate(cells):
                ax.text(column, row, text, color=text_colour, ha="center", va="center")
        row_count, column_count = self.values.shape
        ax.set_xticks(range(column_count), self.values.columns, rotation=35, ha="right")
        ax.set_yticks(range(row_count), self.values.index)
        ax.grid(visible=False)

    def _compute_colours(self) -> NDArray[np.float64]:
        normalised = np.nan_to_num(self.values.to_numpy(float)) / (self.vmax or 1)
        if self.is_diverging:
            return matplotlib.colormaps["RdBu"]((normalised + 1) / 2)
        return matplotlib.colormaps["Blues"](normalised)

    def _format_cell(self, value: float, rgba: NDArray[np.float64]) -> tuple[str, str, str]:
        text = "–"
        if not pd.isna(value):
            text = format(value, "+.0f" if self.is_diverging and round(value) else "z.0f")
        return text, to_hex(tuple(rgba)), "black" if rgba @ _LUMA_WEIGHTS > 0.5 else "white"
