"""Exclusion of classes that have too few clips or speakers to train and test on."""

import logging

import pandas as pd

logger = logging.getLogger(__name__)

MIN_CLIPS, MIN_SPEAKERS = 10, 3
"""Two clips for each of five folds, and a speaker each for training, validation and test."""


def exclude_rare_classes(clips: pd.DataFrame) -> pd.DataFrame:
    """Return `clips` without the rare classes, and log each exclusion.

    A class is rare if it has fewer than `MIN_CLIPS` clips or `MIN_SPEAKERS` speakers, and also
    under half of the mean over classes, so a small but balanced corpus keeps every class. It must
    pass in each `corpus` of a joined table, and have enough clips in the train `split`,
    which includes rows without one. Unlabelled rows and the index are kept.

    Examples
    --------
    >>> clips = pd.DataFrame({"emotion": ["sad"] * 8 + ["angry"] * 8 + ["other"]})
    >>> exclude_rare_classes(clips).emotion.unique().tolist()
    ['sad', 'angry']
    """
    while causes := _find_rare_classes(clips.dropna(subset="emotion")):
        for emotion, cause in causes.items():
            class_clips = clips[clips.emotion == emotion]
            examples = class_clips.filter(["clip", "path"]).to_numpy()[0, :1]
            logger.warning(
                f"Excluded class {emotion!r} "
                f"({len(class_clips):,} clip{'s' * (len(class_clips) != 1)}"
                f"{''.join(f', such as {example}' for example in examples)}): {cause}."
            )
        clips = clips[~clips.emotion.isin(causes)]
    return clips


def exclude_unscorable_classes(test: pd.DataFrame, training: pd.DataFrame) -> pd.DataFrame:
    """Return `test` without the classes that are rare in it or in `training`, and log them."""
    test_counts = test.emotion.value_counts()
    training_counts = training.emotion.value_counts().reindex(test_counts.index, fill_value=0)
    is_rare = _is_rare(test_counts, MIN_CLIPS) | _is_rare(training_counts, MIN_CLIPS)
    for emotion in test_counts.index[is_rare]:
        logger.warning(
            f"Class {emotion!r} is not scored: it has too few clips, {training_counts[emotion]} "
            f"in the training set and {test_counts[emotion]} in the test set."
        )
    return test[~test.emotion.isin(test_counts.index[is_rare])]


def _is_rare(counts: pd.Series, minimum: int) -> pd.Series:
    return counts < min(minimum, counts.mean() / 2)


def _find_rare_classes(clips: pd.DataFrame) -> dict[str, str]:
    """Return the cause for each rare class of labelled `clips`."""
    causes: dict[str, str] = {}

    def check_counts(counts: pd.Series, minimum: int, unit: str) -> None:
        for emotion, count in counts[_is_rare(counts, minimum)].items():
            causes.setdefault(emotion, f"too few {unit} to train and test on ({count} < {minimum})")

    for title, corpus in clips.groupby("corpus") if "corpus" in clips else [("", clips)]:
        scope = f" in {title}" if title else ""
        check_counts(corpus.emotion.value_counts(), MIN_CLIPS, f"clips{scope}")
        if "speaker" in corpus and corpus.speaker.notna().all():
            speaker_counts = corpus.groupby("emotion").speaker.nunique()
            check_counts(speaker_counts, MIN_SPEAKERS, f"speakers{scope}")
    if "split" in clips and (is_train := ~clips.split.isin(["dev", "test"])).sum() >= MIN_CLIPS:
        check_counts(is_train.groupby(clips.emotion).sum(), MIN_CLIPS, "clips in the train split")
    return causes
