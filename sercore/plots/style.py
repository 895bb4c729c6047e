"""The shared figure style, layouts and colours."""

import math
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sercore.tables import sort_emotions

# Okabe and Ito's colour-blind safe hues, with a grey, an indigo and an olive.
_EMOTION_COLOURS = {
    "neutral": "#7f7f7f", "calm": "#56b4e9", "happy": "#e69f00", "sad": "#0072b2",
    "angry": "#d55e00", "fearful": "#cc79a7", "disgusted": "#009e73", "surprised": "#332288",
    "bored": "#999933",
}  # fmt: skip


def use_style() -> None:
    """Apply the shared style to matplotlib and seaborn."""
    sns.set_theme(
        context="notebook",
        style="whitegrid",
        palette="colorblind",
        font="DejaVu Sans",
        font_scale=0.85,
        rc={
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titleweight": "bold",
            "figure.constrained_layout.use": True,
            "figure.dpi": 100,
            "grid.color": "0.92",
            "legend.frameon": False,
            "pdf.fonttype": 42,  # TrueType, since publishers reject Type 3 fonts.
            "text.parse_math": False,  # Do not parse "$" in names as mathtext.
        },
    )


def make_subplots(
    columns: int = 1, rows: int = 1, *, size: tuple[float, float] = (5, 3.6), **options: Any
) -> tuple[Figure, Any]:
    """Call `plt.subplots` with `size` as the (width, height) of each panel, in inches."""
    return plt.subplots(rows, columns, figsize=(size[0] * columns, size[1] * rows), **options)


def make_grid(panel_count: int, *, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """Create `panel_count` panels of `size` inches, in rows of up to four."""
    columns = min(panel_count, 4)
    figure, axes = make_subplots(
        columns, math.ceil(panel_count / columns), size=size, squeeze=False
    )
    for ax in axes.flat[panel_count:]:
        ax.remove()
    return figure, list(axes.flat[:panel_count])


def get_emotion_colours(emotions: Iterable[str]) -> dict[str, str]:
    """Return a colour per emotion, in canonical order. Canonical emotions have fixed colours.

    Examples
    --------
    >>> get_emotion_colours(["sad", "neutral"])
    {'neutral': '#7f7f7f', 'sad': '#0072b2'}
    """
    fallback = cycle(sns.color_palette("dark").as_hex())
    return {name: _EMOTION_COLOURS.get(name) or next(fallback) for name in sort_emotions(emotions)}
