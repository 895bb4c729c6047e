"""Speaker-independent folds, and MCIL's sets D1, D2 and D3 within a fold.

Every partition is a slice of the clip table, whose index locates its rows in the feature array.
"""

__lazy_modules__ = ["sklearn.model_selection"]

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from sercore.corpora.duplicates import get_recording_ids
from sercore.corpora.rare_classes import exclude_unscorable_classes
from sercore.errors import SercoreError
from sercore.tables import select_emotion_columns, sort_emotions
from sercore.utils.cache import hash_values

logger = logging.getLogger(__name__)

D1_FRACTION = 1 / 3
"""D1's fraction of the training clips, approximately as on each corpus of the MCIL paper."""


@dataclass(frozen=True)
class Fold:
    """Training, validation and test partitions of the clip table."""

    number: int
    emotions: list[str]
    training: pd.DataFrame
    validation: pd.DataFrame
    test: pd.DataFrame
    """Labelled clips, after `fill_unknown_speakers`."""
    ties: pd.DataFrame | None = None
    """The test speakers' clips that have votes but no label. Only vote metrics score them."""


@dataclass(frozen=True)
class ClaritySplit:
    """MCIL's partition of one fold by clarity."""

    number: int
    emotions: list[str]
    d1: pd.DataFrame
    """The training speakers' clearest clips."""
    d2: pd.DataFrame
    """The remaining training clips, without labels."""
    validation: pd.DataFrame
    """The validation speakers' ambiguous clips."""
    d3: pd.DataFrame
    """The test speakers' ambiguous clips."""

    @property
    def sets(self) -> dict[str, pd.DataFrame]:
        """The four sets by name."""
        return {"D1": self.d1, "D2": self.d2, "validation": self.validation, "D3": self.d3}

    def to_fold(self) -> Fold:
        """Return a fold that trains on D1 followed by the unlabelled D2, and tests on D3."""
        training = pd.concat([self.d1, self.d2])
        return Fold(self.number, self.emotions, training, self.validation, self.d3)

    @classmethod
    def from_fold(cls, fold: Fold) -> Self:
        """Return a split with the labelled training rows as D1 and the unlabelled rows as D2."""
        is_labelled = fold.training.emotion.notna()
        d1, d2 = fold.training[is_labelled], fold.training[~is_labelled]
        return cls(fold.number, fold.emotions, d1, d2, fold.validation, fold.test)


def make_speaker_folds(clips: pd.DataFrame, *, max_folds: int | None = None) -> list[Fold]:
    """Return speaker-independent cross-validation folds.

    Each group of speakers is the test set of one fold and the validation set of the previous fold.
    The groups are the `fold` column if present, and otherwise up to five of similar size. A `split`
    column with labelled test or dev rows yields a single fold instead. Duplicates of test clips are
    excluded from validation and training, and duplicates of validation clips from training.

    Parameters
    ----------
    clips
        The clip table.
    max_folds
        The maximum number of folds to return. None returns all.

    Examples
    --------
    >>> from sercore import load_corpus
    >>> fold = make_speaker_folds(load_corpus("synthetic"))[0]
    >>> set(fold.training.speaker) & set(fold.test.speaker)
    set()
    """
    clips = clips.reset_index(drop=True)
    emotions = sort_emotions(clips.emotion.dropna())
    if len(emotions) < 2:
        raise SercoreError(f"Training requires at least two emotions; the corpus has {emotions}.")
    if test_split := get_test_split(clips):
        return [_add_validation_set(make_test_fold(clips, clips.split == test_split))]
    clips = clips[~_is_in_split(clips, "test")]  # Test rows whose labels are withheld.
    groups, recordings = assign_folds(clips), get_recording_ids(clips)
    is_labelled = clips.emotion.notna()
    numbers = sorted(groups[is_labelled].unique())
    folds = []
    for number, next_number in zip(numbers, np.roll(numbers, -1), strict=True):
        is_test, is_validation = groups == number, groups == next_number
        test = fill_unknown_speakers(clips[is_test & is_labelled])
        validation = clips[is_validation & is_labelled & ~recordings.isin(recordings[is_test])]
        training = clips[~recordings.isin(recordings[is_test | is_validation])]
        ties = _select_ties(clips[is_test])
        folds.append(Fold(int(number), emotions, training, validation, test, ties))
    return folds[:max_folds]


def make_test_fold(clips: pd.DataFrame, test_mask: pd.Series) -> Fold:
    """Return one fold that tests the rows in `test_mask`, and has no validation set.

    If the mask includes labelled rows of the `test` split, only that split is tested. The training
    set is selected by `select_training_clips`.
    """
    require_speakers(clips)
    is_test = test_mask & _is_in_split(clips, "test")
    if clips.emotion[is_test].isna().all():
        is_test = test_mask
    training = select_training_clips(clips[is_test | ~test_mask], is_test[is_test | ~test_mask])
    test = exclude_unscorable_classes(clips[is_test].dropna(subset="emotion"), training)
    test, ties = fill_unknown_speakers(test), _select_ties(clips[is_test])
    return Fold(1, sort_emotions(clips.emotion.dropna()), training, clips[:0], test, ties)


def make_cross_corpus_fold(clips: pd.DataFrame, test_mask: pd.Series) -> Fold:
    """Return `make_test_fold`, with the `dev` rows or a fifth of the speakers for validation."""
    return _add_validation_set(make_test_fold(clips, test_mask))


def make_training_fold(clips: pd.DataFrame) -> Fold:
    """Return a fold without a test set, that validates on `dev` rows or a fifth of the speakers."""
    emotions = sort_emotions(clips.emotion.dropna())
    return _add_validation_set(Fold(0, emotions, clips, clips[:0], clips[:0]))


def select_training_clips(clips: pd.DataFrame, is_test: pd.Series | None = None) -> pd.DataFrame:
    """Return the rows that may be trained on when the mask `is_test` is tested.

    That excludes the `test` split, which is the default mask, and the tested rows' recordings and
    speakers (unless the split is speaker-dependent). Rows excluded for overlap are logged.
    """
    is_test_split = _is_in_split(clips, "test")
    is_test = is_test_split if is_test is None else is_test
    recordings, is_candidate = get_recording_ids(clips), ~(is_test | is_test_split)
    is_overlapping = recordings.isin(recordings[is_test])
    if not is_speaker_dependent(clips):
        is_overlapping |= clips.speaker.isin(clips.speaker[is_test].dropna())
    training, excluded = clips[is_candidate & ~is_overlapping], clips[is_candidate & is_overlapping]
    if len(excluded):
        logger.warning(
            f"Excluded {len(excluded):,} training clips whose speaker or recording is also tested, "
            f"such as {excluded['clip'].iloc[0]} of speaker {excluded.speaker.iloc[0]}."
        )
    if is_test.any() and (class_count := training.emotion.nunique()) < 2:
        advice = " --share-speakers allows test speakers in training." * bool(len(excluded))
        raise SercoreError(
            f"The training set has {class_count} class(es) after removing the {is_test.sum():,} "
            f"test clips, their speakers and their duplicates; at least 2 are required.{advice}"
        )
    return training


def get_test_split(clips: pd.DataFrame) -> str | None:
    """Return the `split` value that is tested: "test", else "dev", or None to cross-validate."""
    labelled = clips.dropna(subset="emotion")
    return next((name for name in ("test", "dev") if _is_in_split(labelled, name).any()), None)


def split_by_clarity(
    fold: Fold, *, d1_fraction: float = D1_FRACTION, d3_fraction: float = 1 / 2
) -> ClaritySplit:
    """Partition `fold` into MCIL's sets, ranking clips by clarity within each emotion.

    Parameters
    ----------
    fold
        A fold whose clips have a `clarity` column.
    d1_fraction
        The clearest fraction of the training clips, which forms D1. The remainder is D2.
    d3_fraction
        The least clear fraction of the test clips, which forms D3.
    """
    is_d1 = _mark_clearest(fold.training, d1_fraction)
    return ClaritySplit(
        fold.number,
        fold.emotions,
        d1=fold.training[is_d1],
        d2=fold.training.loc[~is_d1, ["clip", "path", "speaker", "clarity"]],
        validation=fold.validation[_mark_clearest(fold.validation, 1 / 2, reverse=True)],
        d3=fold.test[_mark_clearest(fold.test, d3_fraction, reverse=True)],
    )


def subsample_clips(
    clips: pd.DataFrame, *, max_speakers: int | None, clips_per_class: int | None
) -> pd.DataFrame:
    """Return a deterministic subset of `clips`. A limit of None is unlimited.

    Parameters
    ----------
    clips
        The clip table.
    max_speakers
        The maximum number of speakers per split and joined corpus, selected in sorted order.
    clips_per_class
        The maximum number of clips per split, speaker and emotion.
    """
    require_speakers(clips)
    rows = _shuffle(fill_unknown_speakers(clips.reset_index(drop=True)))
    rows["split"] = rows.split.fillna("train") if "split" in rows else "train"
    if max_speakers is not None:
        partitions = rows.groupby([name for name in ("corpus", "split") if name in rows])
        rows = rows[partitions.speaker.rank(method="dense") <= max_speakers]
    if clips_per_class is not None:
        rows = rows.groupby(["split", "speaker", "emotion"], dropna=False).head(clips_per_class)
    subset = clips.iloc[rows.index.sort_values()].reset_index(drop=True)
    return assign_random_groups(subset) if is_speaker_dependent(clips) else subset


def require_speakers(clips: pd.DataFrame) -> None:
    """Raise unless every clip has a speaker id, or the split is speaker-dependent."""
    if missing_count := get_group_ids(clips).isna().sum():
        raise SercoreError(
            f"{missing_count:,} clips have no speaker id, which speaker-independent evaluation "
            "requires. Pass a manifest with a speaker column (`sercore inspect CORPUS --table "
            "FILE` writes a template, and --pattern reads speakers from paths), or accept a "
            "speaker-dependent split with --share-speakers (in notebooks, share_speakers). "
            "Unlabelled audio without speaker ids belongs in --unlabelled."
        )


def assign_random_groups(clips: pd.DataFrame, *, group_count: int = 10) -> pd.DataFrame:
    """Return `clips` with a `random_group` column, which folds then hold out in place of speakers.

    The `group_count` random groups are stratified by emotion, and duplicates stay in one group.
    `speaker` is unchanged.
    """
    recordings = get_recording_ids(clips)
    order = _shuffle(clips.assign(recording_id=recordings)).drop_duplicates("recording_id")
    order = order.sort_values("emotion", kind="stable").recording_id
    names = pd.Series(np.arange(len(order)) % group_count, index=order).map("mixed {}".format)
    return clips.assign(random_group=recordings.map(names)).drop(columns="fold", errors="ignore")


def make_speaker_dependent_folds(clips: pd.DataFrame, folds: Sequence[Fold]) -> list[Fold]:
    """Return folds of randomly assigned clips, with the test clips and training size of `folds`."""
    clips = clips.reset_index(drop=True)
    fold_count = assign_folds(clips)[clips.emotion.notna()].nunique()
    if get_test_split(clips):
        fold_count = max(3, round(2 / (1 - len(folds[0].training) / len(clips))))
    clips = assign_random_groups(
        clips.drop(columns="split", errors="ignore"), group_count=fold_count
    )
    clips = clips.assign(fold=pd.factorize(clips.random_group, sort=True)[0] + 1)
    test = pd.concat(fold.test for fold in folds)
    random_folds = [
        replace(fold, test=test.loc[fold.test.index.intersection(test.index)])
        for fold in make_speaker_folds(clips)
    ]
    return [fold for fold in random_folds if len(fold.test)]


def is_speaker_dependent(clips: pd.DataFrame) -> bool:
    """Return whether `clips` comes from `assign_random_groups`."""
    return "random_group" in clips


def get_group_ids(clips: pd.DataFrame) -> pd.Series:
    """Return the unit that cross-validation holds out: the speaker, or the random group."""
    return clips.random_group if is_speaker_dependent(clips) else clips.speaker


def fill_unknown_speakers(clips: pd.DataFrame) -> pd.DataFrame:
    """Return `clips` with the random group for each missing `speaker`.

    A predictions table needs this, because the bootstrap resamples its `speaker` column.
    """
    return clips.assign(speaker=clips.speaker.where(clips.speaker.notna(), get_group_ids(clips)))


def assign_folds(clips: pd.DataFrame) -> pd.Series:
    """Return the number of the fold that tests each clip, or 0 if no fold does."""
    require_speakers(clips)
    if test_split := get_test_split(clips):
        return _is_in_split(clips, test_split).astype(int)
    group_ids = get_group_ids(clips)
    if "fold" in clips and clips.fold.nunique() >= 3:
        if clips.fold.isna().any() or (clips.fold.groupby(group_ids).nunique() > 1).any():
            raise SercoreError("The fold column must assign every speaker to exactly one fold.")
        return clips.fold
    labelled_groups = group_ids[clips.emotion.notna()]
    if (group_count := labelled_groups.nunique()) < 3:
        raise SercoreError(
            f"The corpus has {group_count} labelled speaker(s); at least 3 are required, "
            "one each for training, validation and test."
        )
    numbers, splitter = pd.Series(0, index=clips.index), GroupKFold(min(5, group_count))
    for number, (_, indices) in enumerate(
        splitter.split(labelled_groups, groups=labelled_groups), start=1
    ):
        numbers[group_ids.isin(labelled_groups.iloc[indices])] = number
    return numbers


def select_least_clear(clips: pd.DataFrame, class_sizes: pd.Series) -> pd.DataFrame:
    """Return the `class_sizes[emotion]` least clear clips of each emotion."""
    ranks = _shuffle(clips).groupby("emotion").clarity.rank(method="first")
    return clips[ranks.reindex(clips.index) <= clips.emotion.map(class_sizes)]


def _is_in_split(clips: pd.DataFrame, name: str) -> pd.Series:
    return clips.split.isin([name]) if "split" in clips else pd.Series(False, index=clips.index)


def _select_ties(clips: pd.DataFrame) -> pd.DataFrame | None:
    is_tied = clips.emotion.isna() & (select_emotion_columns(clips, "votes") > 0).any(axis=1)
    return fill_unknown_speakers(clips[is_tied]) if is_tied.any() else None


def _add_validation_set(fold: Fold) -> Fold:
    """Move the `dev` rows from training to validation, or else a fifth of the speakers."""
    clips = fold.training
    is_labelled, is_validation = clips.emotion.notna(), _is_in_split(clips, "dev")
    if not (is_validation & is_labelled).any():
        group_ids = get_group_ids(clips)
        labelled_groups = group_ids[is_labelled]
        if (group_count := labelled_groups.nunique()) < 2:
            raise SercoreError(
                f"The corpus has {group_count} training speaker and no validation set; "
                "at least 2 training speakers, or dev rows, are required."
            )
        _, indices = next(
            GroupKFold(min(5, group_count)).split(labelled_groups, groups=labelled_groups)
        )
        is_validation = group_ids.isin(labelled_groups.iloc[indices])
    recordings = get_recording_ids(clips)
    training = clips[~recordings.isin(recordings[is_validation])]
    if (class_count := training.emotion.nunique()) < 2:
        raise SercoreError(
            f"The train rows have {class_count} class(es) outside the validation set; "
            "at least 2 are required."
        )
    return replace(fold, training=training, validation=clips[is_validation & is_labelled])


def _mark_clearest(clips: pd.DataFrame, fraction: float, *, reverse: bool = False) -> pd.Series:
    """Mark the clearest `fraction` (rounded up) of each emotion; the least clear if `reverse`."""
    clarity = _shuffle(clips).groupby("emotion").clarity
    rank = clarity.rank(method="first", ascending=reverse)
    return (rank <= np.ceil(fraction * clarity.transform("count"))).reindex(clips.index)


def _shuffle(clips: pd.DataFrame) -> pd.DataFrame:
    """Sort by a hash of the clip id, to break ties independently of speaker and row order."""
    return clips.sort_values("clip", key=lambda ids: ids.map(hash_values))
