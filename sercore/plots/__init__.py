"""Static matplotlib figures in a shared style. Most functions draw on their `ax` argument."""

from sercore.plots.comparisons import plot_changes, plot_differences, plot_forest
from sercore.plots.folds import plot_folds
from sercore.plots.predictions import plot_reliability, plot_selective_accuracy, plot_timeline
from sercore.plots.results import (
    plot_accuracy_by_speed,
    plot_confusion,
    plot_learning_curves,
    plot_proportions,
    plot_scores,
)
from sercore.plots.signals import plot_features, plot_waveform
from sercore.plots.style import get_emotion_colours, make_grid, make_subplots, use_style

__all__ = [
    "get_emotion_colours",
    "make_grid",
    "make_subplots",
    "plot_accuracy_by_speed",
    "plot_changes",
    "plot_confusion",
    "plot_differences",
    "plot_features",
    "plot_folds",
    "plot_forest",
    "plot_learning_curves",
    "plot_proportions",
    "plot_reliability",
    "plot_scores",
    "plot_selective_accuracy",
    "plot_timeline",
    "plot_waveform",
    "use_style",
]
