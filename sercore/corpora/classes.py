"""Selection and merging of classes, and relabelling by the listeners' plurality vote."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from sercore.corpora.labels import apply_votes, normalise_emotions
from sercore.errors import SercoreError, require_choice
from sercore.tables import select_emotion_columns, sort_emotions

logger = logging.getLogger(__name__)

type ClassSpec = str | Sequence[str]
"""Class names, in a list or joined by commas. "happy+excited" merges excited into happy."""


def parse_classes(classes: ClassSpec) -> dict[str, str]:
    """Map each listed name, in its canonical spelling, to the class that it belongs to.

    Examples
    --------
    >>> parse_classes("Anger, hap+exc")
    {'angry': 'angry', 'happy': 'happy', 'excited': 'happy'}
    """
    mapping: dict[str, str] = {}
    for item in classes.split(",") if isinstance(classes, str) else classes:
        names = normalise_emotions(pd.Series(str(item).split("+")))
        if names.isna().any():
            raise SercoreError(f"classes has an empty name: {classes!r}.")
        for name in names:
            if name in mapping:
                raise SercoreError(f"classes lists {name!r} more than once: {classes!r}.")
            mapping[name] = names[0]
    if len(set(mapping.values())) < 2:
        raise SercoreError(f"classes must list at least 2 classes, not {classes!r}.")
    return mapping


def format_classes(classes: ClassSpec) -> str:
    """Return `classes` in a canonical spelling and order.

    Examples
    --------
    >>> format_classes(["Anger", "hap+exc"])
    'happy+excited,angry'
    """
    mapping = parse_classes(classes)
    return ",".join(
        "+".join([name, *sort_emotions({key for key in mapping if mapping[key] == name} - {name})])
        for name in sort_emotions(mapping.values())
    )


def require_votes(clips: pd.DataFrame, setting: str) -> None:
    """Raise unless `clips` has votes. The message names the `setting` that requires them."""
    if not (select_emotion_columns(clips, "votes") > 0).any(axis=None):
        raise SercoreError(
            f"{setting} requires listeners' votes, and the corpus has none. Use a corpus such as "
            "CREMA-D or IEMOCAP, or a manifest with votes_<emotion> columns or a rater column."
        )


def prepare_training_clips(clips: pd.DataFrame, targets: str) -> pd.DataFrame:
    """Return the training `clips` as a system gets them, for the `targets` "labels" or "votes".

    Systems train on the labelled rows. So for "votes", an unlabelled clip that has votes, such as
    a tie, gets its first most voted class as a placeholder label. Its target is still its votes.

    Examples
    --------
    >>> clips = pd.DataFrame({"emotion": ["a", None, None], "votes_a": [1, 2, 0]})
    >>> prepare_training_clips(clips, "votes").emotion.tolist()
    ['a', 'a', nan]
    """
    if targets != "votes":
        return clips
    votes = select_emotion_columns(clips, "votes").filter(sort_emotions(clips.emotion.dropna()))
    votes = votes.astype(float).fillna(0)
    if not (is_voted := votes.any(axis=1)).any():
        raise SercoreError('targets "votes" requires votes, and the training clips have none.')
    placeholders = votes.idxmax(axis=1)
    return clips.assign(emotion=clips.emotion.mask(clips.emotion.isna() & is_voted, placeholders))


def merge_classes(clips: pd.DataFrame, mapping: Mapping[str, str]) -> pd.DataFrame:
    """Rename the labels by `mapping`, and sum the votes of the names that share a class.

    A `clarity` that was derived from the votes is derived again.
    """
    merged = clips.assign(emotion=clips.emotion.replace(dict(mapping)))
    votes = select_emotion_columns(clips, "votes")
    if all(mapping.get(name, name) == name for name in votes):
        return merged
    sums = votes.T.groupby(lambda name: mapping.get(name, name)).sum().T
    merged = merged.drop(columns=votes.add_prefix("votes_").columns)
    merged = merged.join(sums[sort_emotions(sums)].add_prefix("votes_"))
    if "clarity" in clips:
        derived = apply_votes(clips.drop(columns="clarity")).clarity
        if np.allclose(derived, clips.clarity.astype(float), equal_nan=True):
            merged = merged.drop(columns="clarity")
    return apply_votes(merged)


def relabel_by_plurality(clips: pd.DataFrame) -> pd.DataFrame:
    """Label each clip with its most voted emotion, and set `clarity` to that emotion's vote share.

    A tie, where several emotions have the maximum count, leaves the clip unlabelled. A clip without
    votes keeps its label, and has no `clarity`.

    Examples
    --------
    >>> clips = pd.DataFrame({"emotion": "a", "votes_a": [1, 2, 0], "votes_b": [3, 2, 0]})
    >>> relabel_by_plurality(clips)[["emotion", "clarity"]].to_numpy().tolist()
    [['b', 0.75], [nan, 0.5], ['a', nan]]
    """
    require_votes(clips, 'label_source "plurality"')
    voted = apply_votes(clips.drop(columns=["emotion", "clarity"], errors="ignore"))
    is_voted = voted.clarity.notna()
    if tie_count := (is_voted & voted.emotion.isna()).sum():
        logger.warning(f"{tie_count:,} clips have tied votes, and so no plurality label.")
    if unvoted_count := (~is_voted & clips.emotion.notna()).sum():
        logger.warning(f"{unvoted_count:,} clips have no votes, and keep the corpus's label.")
    emotions = voted.emotion.where(is_voted, clips.emotion).astype(str)
    return clips.assign(emotion=emotions, clarity=voted.clarity)


def select_classes(
    clips: pd.DataFrame, mapping: Mapping[str, str], *, known_names: Sequence[str]
) -> pd.DataFrame:
    """Return the clips of the classes in `mapping`, whose keys must be in `known_names`.

    An unlabelled clip is kept unless one of its most voted emotions is of another class.
    """
    for name in mapping:
        require_choice("class", name, sort_emotions(known_names))
    clips = clips.assign(emotion=clips.emotion.replace(dict(mapping)))
    classes = set(mapping.values())
    if empty_classes := sort_emotions(classes.difference(clips.emotion)):
        raise SercoreError(f"No usable clip has the class {empty_classes[0]!r}.")
    votes = select_emotion_columns(clips, "votes").astype(float)
    is_top_vote = votes.ge(votes.max(axis=1) - 1e-6, axis=0) & (votes > 0)
    is_other_class = is_top_vote.drop(columns=list(classes), errors="ignore").any(axis=1)
    return clips[clips.emotion.isin(classes) | (clips.emotion.isna() & ~is_other_class)]
