"""Plot of the speaker assignment of cross-validation folds."""

from collections.abc import Sequence

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from sercore.corpora.splits import Fold

_SUBSET_COLOURS = {"training": "0.88", "validation": "C1", "test": "C0"}


def plot_folds(folds: Sequence[Fold], *, ax: Axes) -> None:
    """Plot whether each speaker is in the training, validation or test set of each fold."""
    assignments = pd.DataFrame.from_dict(
        {
            fold.number: {
                speaker: index
                for index, subset in enumerate(_SUBSET_COLOURS)
                for speaker in getattr(fold, subset).speaker.unique()
            }
            for fold in folds
        },
        orient="index",
    ).sort_index(axis=1)
    colours = list(_SUBSET_COLOURS.values())
    sns.heatmap(
        assignments, vmin=0, vmax=2, cmap=colours, cbar=False, linewidths=1,
        xticklabels=1 + assignments.shape[1] // 30, ax=ax,
    )  # fmt: skip
    ax.set(xlabel="speaker", ylabel="fold", title="Speaker assignment by fold")
    ax.tick_params(axis="x", rotation=90)
    ax.tick_params(axis="y", rotation=0)
    handles = [Patch(color=colour, label=subset) for subset, colour in _SUBSET_COLOURS.items()]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
