"""Plots of calibration, and of predictions over a recording."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from sercore import metrics
from sercore.audio import Waveform
from sercore.inference.timelines import get_tier_names
from sercore.plots.signals import compute_envelope
from sercore.plots.style import get_emotion_colours
from sercore.tables import select_emotion_columns


def plot_reliability(predictions: pd.DataFrame, *, ax: Axes) -> None:
    """Plot a reliability diagram. A marker's area grows with its bin's clip count."""
    bins = metrics.compute_reliability(predictions)
    ax.plot([0, 100], [0, 100], ":", color="0.4", label="perfect calibration")
    areas = 15 + 250 * bins.clip_count / bins.clip_count.max()
    ax.scatter(100 * bins.confidence, 100 * bins.accuracy, s=areas, label="observed", clip_on=False)
    ax.set(xlabel="confidence (%)", ylabel="accuracy (%)", xlim=(0, 100), ylim=(0, 100))
    ax.set_title(f"Reliability diagram (ECE {metrics.compute_calibration_error(predictions):.3f})")
    ax.legend(loc="upper left", markerscale=0.5)


def plot_selective_accuracy(predictions: pd.DataFrame, *, ax: Axes) -> None:
    """Plot accuracy against coverage as the confidence threshold decreases."""
    curve = 100 * metrics.compute_selective_accuracy(predictions)
    ax.plot(curve.coverage, curve.accuracy, clip_on=False)
    point = curve[curve.confidence >= 100 * metrics.AMBIGUITY_THRESHOLD].tail(1)
    ax.plot(point.coverage, point.accuracy, "o", label="ambiguity threshold", clip_on=False)
    ax.set(xlabel="coverage (%)", ylabel="accuracy (%)", xlim=(0, 100), ylim=(0, 100))
    ax.set_title("Selective classification")
    ax.legend(loc="lower left")


def plot_timeline(
    labels: pd.DataFrame, samples: Waveform, *, sample_rate: int, ax: Axes, title: str = ""
) -> None:
    """Plot a waveform over its segments from `Recogniser.label`. Ambiguous segments are hatched.

    Each speaker or channel has a horizontal band.
    """
    envelope = compute_envelope(samples, sample_rate=sample_rate, block_count=2000)
    ax.fill_between(*envelope, color="0.1", linewidth=0.3, zorder=2)
    colours = get_emotion_colours(select_emotion_columns(labels, "p").columns)
    indices, tiers = get_tier_names(labels).factorize()
    tops = 1 - indices / len(tiers)
    segments = labels.assign(top=tops)[labels.predicted.isin(colours)]
    for row in segments.itertuples():
        colour, hatch = colours[row.predicted], "//" if row.ambiguous else None
        extent = row.start, row.end, row.top - 1 / len(tiers), row.top
        ax.axvspan(*extent, facecolor=colour, hatch=hatch, edgecolor="white", alpha=0.7)
    for index, tier in enumerate(tiers if len(tiers) > 1 else []):
        position = 0.005, 0.98 - index / len(tiers)
        text = ax.text(*position, tier, transform=ax.transAxes, va="top", parse_math=False)
        text.set(size="small", bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
    emotions = [emotion for emotion in colours if emotion in set(segments.predicted)]
    handles = [Patch(facecolor=colours[emotion], alpha=0.7, label=emotion) for emotion in emotions]
    handles.append(Patch(facecolor="0.7", edgecolor="white", hatch="//", label="ambiguous"))
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xlabel="time (s)", ylabel="amplitude", title=title, xlim=(0, len(samples) / sample_rate))
    ax.grid(visible=False)
