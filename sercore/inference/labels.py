"""The mapping between a caller's own class labels and the canonical emotion names."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sercore.corpora.columns import parse_emotions
from sercore.corpora.labels import normalise_emotions
from sercore.errors import SercoreError
from sercore.methods.model_directory import Label

logger = logging.getLogger(__name__)


def parse_labels(values: Sequence[Any]) -> tuple[pd.Series, dict[str, Label]]:
    """Return each value's emotion, and each emotion's label in the sorted order of the labels.

    Examples
    --------
    >>> emotions, labels = parse_labels(["sadness", "JOY", None])
    >>> emotions.tolist(), labels
    (['sad', 'happy', nan], {'happy': 'JOY', 'sad': 'sadness'})
    """
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    emotions = parse_emotions(pd.Series(values, dtype=object), "y")
    labels = {}
    for emotion, indices in emotions.groupby(emotions).indices.items():
        spellings = [values[index] for index in indices]
        if not all(isinstance(value, str | int | float) for value in spellings):
            raise SercoreError(f"y must hold strings or integers, not {spellings[0]!r}.")
        labels[emotion], *variants = (label for label, _ in Counter(spellings).most_common())
        if variants:
            logger.warning("Merged the labels %s into the class %r.", variants, labels[emotion])
    if len({isinstance(label, str) for label in labels.values()}) > 1:
        raise SercoreError(f"y must not mix strings and numbers, got {[*labels.values()]}.")
    return emotions, sort_labels(labels)


def sort_labels(labels: Mapping[str, Label]) -> dict[str, Label]:
    """Return a mapping from emotion to label in the order of `numpy.unique` of the labels."""
    return dict(sorted(labels.items(), key=lambda item: item[1]))


def find_emotions(values: Sequence[Any], labels: Mapping[str, Label]) -> pd.Series:
    """Return the emotion of each value: one of `labels`, or another spelling of an emotion."""
    cells = pd.Series(values, dtype=object)
    emotions = cells.map({label: emotion for emotion, label in labels.items()}.get)
    return emotions.where(emotions.notna(), normalise_emotions(cells)).astype(str)


def parse_votes(votes: ArrayLike, labels: Mapping[str, Label], row_count: int) -> pd.DataFrame:
    """Return the columns `votes_<emotion>`, from a table or an array in the order of `labels`."""
    try:
        counts = np.asarray(votes, float)
    except (TypeError, ValueError) as error:
        raise SercoreError(f"votes must hold only numbers: {error}") from error
    names = [*labels]
    if isinstance(votes, pd.DataFrame):
        columns = [name.removeprefix("votes_") if isinstance(name, str) else name for name in votes]
        names = find_emotions(columns, labels).tolist()
    if counts.shape != (row_count, len(names)):
        raise SercoreError(f"votes has shape {counts.shape}, expected {(row_count, len(names))}.")
    if (counts < 0).any() or np.isinf(counts).any():
        raise SercoreError("votes must be finite and not negative.")
    if not set(names) & set(labels):
        raise SercoreError(f"No column of votes is named after a class of y, {[*labels.values()]}.")
    return pd.DataFrame(counts.T, index=names).groupby(level=0).sum().T.add_prefix("votes_")
