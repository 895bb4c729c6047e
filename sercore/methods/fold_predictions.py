"""Out-of-fold predictions: each fold's test clips, predicted by that fold's model."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sercore.corpora.splits import Fold
from sercore.tables import make_predictions_table
from sercore.training import Outputs


def concatenate_folds(
    results: Iterable[tuple[Fold, Outputs]],
) -> tuple[pd.DataFrame, NDArray[np.float32]]:
    """Return the predictions table and embeddings `(n_clips, n_features)` of all the test clips.

    An auxiliary task's probability of neutral becomes the column `auxiliary_neutral`.
    """
    tables, embeddings = [], []
    for fold, outputs in results:
        table = make_predictions_table(
            fold.test, outputs.probabilities, fold.emotions, fold=fold.number
        )
        if outputs.auxiliary.shape[1]:
            table["auxiliary_neutral"] = outputs.auxiliary[:, 0]
        tables.append(table)
        embeddings.append(outputs.embeddings)
    # Folds' embeddings differ in size if they are coordinates in each fold's own subspace.
    size = max(values.shape[1] for values in embeddings)
    padded = [np.pad(values, [(0, 0), (0, size - values.shape[1])]) for values in embeddings]
    return pd.concat(tables, ignore_index=True), np.concatenate(padded)
