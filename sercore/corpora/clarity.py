"""Clarity estimates for corpora without listener ratings, from a separate classifier."""

__lazy_modules__ = [
    "sklearn.linear_model", "sklearn.model_selection", "sklearn.pipeline", "sklearn.preprocessing",
]  # fmt: skip

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sercore.audio.features import extract_windows, make_feature_settings
from sercore.corpora.splits import Fold, get_group_ids
from sercore.errors import SercoreError

MODEL_CLARITY = "the out-of-fold confidence of a logistic regression on MFCC statistics"


def has_clarity(clips: pd.DataFrame) -> bool:
    """Return whether `clarity` varies, and is present for at least 90% of the labelled clips."""
    if "clarity" not in clips:
        return False
    clarity = clips.clarity[clips.emotion.notna()]
    return bool(clarity.nunique() > 1 and clarity.notna().mean() >= 0.9)


def estimate_missing_clarity(fold: Fold) -> Fold:
    """Return `fold` with an estimated `clarity` column, unless `has_clarity` already holds.

    The estimate is the probability that a logistic regression on MFCC statistics assigns to the
    clip's label. The classifier is fitted on training speakers only, excluding the clip's speaker.
    """
    if has_clarity(pd.concat([fold.training, fold.validation, fold.test])):
        return fold
    labelled = fold.training.dropna(subset="emotion")
    group_ids = get_group_ids(labelled)
    if (group_count := group_ids.nunique()) < 2:
        raise SercoreError(
            f"The training set has {group_count} speaker(s); without clarity ratings, "
            "MCIL requires at least 2."
        )
    held_out = pd.concat([fold.validation, fold.test])
    clips = pd.concat([labelled, held_out]).sort_index()
    settings = make_feature_settings("mfcc", trim=True, relative=True, frames=96)
    rows = [
        np.r_[windows.mean(axis=(0, 2)), windows.std(axis=(0, 2))]
        for windows in extract_windows(clips.path, settings)
    ]
    statistics = pd.DataFrame(rows, index=clips.index)

    def predict_label_probability(
        training: pd.DataFrame, test: pd.DataFrame
    ) -> NDArray[np.float64]:
        model = make_pipeline(StandardScaler(), LogisticRegression(alpha=20, max_iter=1000))
        model.fit(statistics.loc[training.index], training.emotion)
        is_label = test.emotion.to_numpy()[:, None] == model.classes_
        return (model.predict_proba(statistics.loc[test.index]) * is_label).sum(axis=1)

    clarity = pd.Series(np.nan, index=clips.index)
    clarity[held_out.index] = predict_label_probability(labelled, held_out)
    splitter = GroupKFold(min(5, group_count))
    for training_indices, test_indices in splitter.split(labelled, groups=group_ids):
        clarity[labelled.index[test_indices]] = predict_label_probability(
            labelled.iloc[training_indices], labelled.iloc[test_indices]
        )
    return dataclasses.replace(
        fold,
        training=fold.training.assign(clarity=clarity),
        validation=fold.validation.assign(clarity=clarity),
        test=fold.test.assign(clarity=clarity),
    )
