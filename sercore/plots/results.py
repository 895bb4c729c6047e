"""Plots of predictions, training histories and embeddings."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from sercore.metrics import compute_confusion_matrix, compute_score_table

_MIN_DARK_PERCENTAGE = 50
"""From this value on, a heatmap's cell is dark enough to need white text."""


def plot_proportions(table: pd.DataFrame, *, ax: Axes, title: str = "") -> None:
    """Plot a table of fractions as an annotated heatmap, in percent."""
    # `sns.heatmap` would lay out and render the entire figure once per panel.
    percentages = np.ma.masked_invalid(100 * table.to_numpy(float))
    ax.pcolormesh(percentages, vmin=0, vmax=100, cmap="Blues", linewidths=0.5, edgecolor="white")
    for (row, column), value in np.ma.ndenumerate(percentages):
        colour = "white" if value >= _MIN_DARK_PERCENTAGE else "0.15"
        ax.text(column + 0.5, row + 0.5, f"{value:.0f}", color=colour, ha="center", va="center")
    y, x = (np.arange(length) + 0.5 for length in table.shape)
    ax.set_xticks(x, table.columns, rotation=35, ha="right", rotation_mode="anchor")
    ax.set_yticks(y, table.index, va="center")
    ax.set(title=title, xlabel=table.columns.name, ylabel=table.index.name, ylim=(len(table), 0))
    ax.spines[:].set_visible(False)
    ax.grid(visible=False)


def plot_confusion(predictions: pd.DataFrame, *, ax: Axes, title: str = "") -> None:
    """Plot the row-normalised confusion matrix, in percent."""
    plot_proportions(compute_confusion_matrix(predictions, normalize=True), ax=ax, title=title)
    ax.set(xlabel="predicted emotion (% of row)", ylabel="true emotion")


def plot_scores(
    series: Mapping[str, Mapping[str, pd.DataFrame]],
    *,
    ax: Axes,
    metric: str = "UA",
    title: str = "",
) -> None:
    """Plot `metric` with 95% CIs, with a row per system and a colour per series.

    Parameters
    ----------
    series
        Predictions tables by series label, then by system name.
    """
    systems = list(dict.fromkeys(name for tables in series.values() for name in tables))
    for index, (label, tables) in enumerate(series.items()):
        scores = 100 * compute_score_table(tables).xs(metric, level="metric")
        rows = []
        for name in scores.index:
            labels = [key for key in series if name in series[key]]
            offset = (labels.index(label) - (len(labels) - 1) / 2) / max(4, len(labels) + 1)
            rows.append(systems.index(name) + offset)
        ax.hlines(rows, scores["low"], scores["high"], color=f"C{index}")
        ax.plot(scores["value"], rows, "osD^"[index % 4], color=f"C{index}", label=label)
    if metric == "UA":
        table = next(iter(next(iter(series.values())).values()))
        ax.axvline(100 / table.emotion.nunique(), color="0.4", linestyle=":", label="chance")
    ax.set_yticks(range(len(systems)), systems)
    ax.set(xlabel=f"{metric} (%), with 95% CI", title=title, ylim=(len(systems) - 0.5, -0.5))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def plot_accuracy_by_speed(
    systems: Mapping[str, pd.DataFrame], throughputs: pd.Series, *, ax: Axes, title: str = ""
) -> None:
    """Plot each system's UA and 95% interval against its throughput (clips per second)."""
    scores = 100 * compute_score_table(systems).xs("UA", level="metric")
    for index, (name, score) in enumerate(scores.iterrows()):
        colour, marker = f"C{index}", "osD^vPX*"[index % 8]
        ax.vlines(throughputs[name], score["low"], score["high"], color=colour)
        ax.plot(throughputs[name], score["value"], marker, color=colour, markersize=7, label=name)
    ax.set(xscale="log", xlabel="throughput (clips/s)", ylabel="UA (%), with 95% CI", title=title)
    ax.set_xlim(throughputs.min() / 2, throughputs.max() * 2)
    ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}")
    ax.minorticks_off()


def plot_learning_curves(
    history: pd.DataFrame, *, by: str, loss: str, axes: tuple[Axes, Axes], title: str = ""
) -> None:
    """Plot training loss and validation UA per epoch, as the mean and range over folds.

    Parameters
    ----------
    by
        The column of `history` that identifies a curve.
    loss
        The label of the loss axis.
    """
    history = history.assign(validation_ua=100 * history.validation_ua).reset_index(drop=True)
    labels = {"loss": loss, "validation_ua": "validation UA (%)"}
    for ax, (column, label) in zip(axes, labels.items(), strict=True):
        sns.lineplot(
            history, x="epoch", y=column, hue=by, errorbar=("pi", 100), err_kws={"alpha": 0.1},
            marker="o", markersize=4, legend=column == "loss", ax=ax,
        )  # fmt: skip
        ax.set_ylabel(label)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[0].set_title(title)
    axes[1].set_title("Validation set")
