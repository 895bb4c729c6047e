"""Forest plots of estimates and paired differences."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sercore.plots.style import make_subplots


def plot_forest(table: pd.DataFrame, *, ax: Axes, xlabel: str, title: str = "") -> None:
    """Plot each row's `value` as a point, with a line from `low` to `high`."""
    rows = np.arange(len(table))
    ax.hlines(rows, table["low"], table["high"])
    ax.plot(table["value"], rows, "o")
    ax.set_yticks(rows, table.index)
    ax.set(xlabel=xlabel, title=title, ylim=(len(table) - 0.5, -0.5))


def plot_differences(table: pd.DataFrame, *, ax: Axes, xlabel: str, title: str = "") -> None:
    """Plot `plot_forest` with a line at 0. A point is filled only if its interval excludes 0."""
    ax.axvline(0, color="0.4", linestyle=":")
    ax.locator_params(axis="x", nbins=6)
    plot_forest(table, xlabel=xlabel, title=title, ax=ax)
    rows = np.flatnonzero(~((table["low"] > 0) | (table["high"] < 0)))
    ax.plot(table["value"].iloc[rows], rows, "o", color="C0", markerfacecolor="white")


def plot_changes(table: pd.DataFrame, *, reference: str, title: str) -> Figure:
    """Plot the paired differences of a `compare_to_reference` table, with a panel per measure.

    A point is filled only if its 95% interval excludes 0.
    """
    if table.index.unique("variant").size > 1:
        table = table.drop(reference, level="variant", errors="ignore")
    measures = table.index.unique("measure")
    size = 3.2 + 2.4 / len(measures), 1.3 + 0.32 * len(table) / len(measures)
    figure, axes = make_subplots(len(measures), size=size, sharey=True, squeeze=False)
    for ax, measure in zip(axes.flat, measures, strict=True):
        scale, unit = (1, "") if measure == "kappa" else (100, " (points)")
        changes = scale * table["change"].xs(measure, level="measure")
        plot_differences(changes, xlabel=f"change in {measure}{unit}", ax=ax)
    figure.suptitle(f"{title}, relative to {reference}", weight="bold", size="medium")
    return figure
