"""The classes and set sizes that each paper used on IEMOCAP, FAU-AIBO and MAS."""

from dataclasses import replace
from typing import Literal

import pandas as pd

from sercore.corpora.labels import apply_votes
from sercore.corpora.source import Layout, Source
from sercore.corpora.splits import ClaritySplit, Fold, select_least_clear, split_by_clarity
from sercore.errors import SercoreError
from sercore.metrics import compute_recalls
from sercore.utils.cache import hash_values

type Paper = Literal["mcil", "emoception"]

MCIL_SET_SIZES = {
    "mas": {"D1": 6_000, "D2": 13_400, "D3": 1_000},
    "iemocap": {"D1": 1_710, "D2": 3_421, "D3": 400},
    "fau-aibo": {"D1": 5_375, "D2": 10_750, "D3": 2_091},
}
"""Each row sums to the size of its corpus."""

AIBO_D3_PROPORTIONS = {"idle": 0.593, "negative": 0.407}
"""FAU-AIBO's D3, as the paper's Table IV implies it. MAS's and IEMOCAP's are class-balanced."""

EMOCEPTION_PROPORTIONS = {"neutral": 0.488, "sad": 0.269, "happy": 0.123, "angry": 0.12}
"""IEMOCAP's improvised speech."""


def get_published_name(source: Source) -> str:
    """Return the name of a published corpus, or "" for a user's manifest or directory."""
    return source.name if isinstance(source, Layout) else ""


def select_paper_clips(clips: pd.DataFrame, *, corpus: str, paper: Paper) -> pd.DataFrame:
    """Return the clips and classes of `corpus` that `paper` used."""
    if (paper, corpus) == ("mcil", "fau-aibo"):
        if "two_classes" not in clips:
            raise SercoreError("MCIL's classes on FAU-AIBO need chunk_labels_2cl_corpus.txt.")
        return clips.assign(emotion=clips.two_classes, clarity=clips.two_classes_clarity)
    if corpus != "iemocap":
        return clips
    if paper == "emoception":
        clips = clips[clips.improvised.astype(bool)]
    else:
        votes = clips.filter(["votes_happy", "votes_excited"]).sum(axis=1)
        merged = clips.drop(columns=["votes_excited", "clarity"], errors="ignore")
        emotions = clips.emotion.replace("excited", "happy")
        clips = apply_votes(merged.assign(emotion=emotions, votes_happy=votes))
    return clips[clips.emotion.isin(EMOCEPTION_PROPORTIONS)].reset_index(drop=True)


def select_balanced_clips(clips: pd.DataFrame) -> pd.DataFrame:
    """Undersample the largest class to the size of the next, if it is over twice that size.

    MCIL's loss has no class weights, so it would learn such a majority as its prior. The sample
    depends only on the clip ids. Unlabelled clips are kept, and the index is reset.

    Examples
    --------
    >>> clips = pd.DataFrame({"clip": [*"abcdefghi"], "emotion": [*"xxxxxyyz", None]})
    >>> select_balanced_clips(clips).emotion.tolist()
    ['x', 'x', 'y', 'y', 'z', nan]
    """
    class_sizes = clips.emotion.value_counts()
    if len(class_sizes) < 2 or class_sizes.iloc[0] <= 2 * class_sizes.iloc[1]:
        return clips
    # The salt makes the sample independent of the order that breaks ties in clarity.
    ids = clips["clip"][clips.emotion == class_sizes.index[0]]
    order = ids.map(lambda clip_id: hash_values("majority", clip_id)).sort_values()
    return clips.drop(order.index[class_sizes.iloc[1] :]).reset_index(drop=True)


def make_paper_split(fold: Fold, *, corpus: str) -> ClaritySplit:
    """Return MCIL's sets at their published sizes. D3's size is the total over all folds.

    D3 has the published class proportions, so it is smaller if a class has too few test clips.
    D2 is smaller than published, since it cannot hold the validation and test speakers.
    """
    if corpus not in MCIL_SET_SIZES:
        return split_by_clarity(fold)
    sizes, labelled_count = MCIL_SET_SIZES[corpus], fold.training.emotion.count()
    corpus_size = sum(sizes.values())
    clip_count = labelled_count + len(fold.validation) + len(fold.test)
    d1_fraction = min(2 / 3, sizes["D1"] / corpus_size * clip_count / labelled_count)
    class_sizes = fold.test.dropna(subset="clarity").emotion.value_counts()
    class_proportions = _get_d3_proportions(class_sizes.index)
    d3_size = min(
        sizes["D3"] / corpus_size * len(fold.test), (class_sizes / class_proportions).min()
    )
    d3 = select_least_clear(fold.test, (d3_size * class_proportions).round().clip(lower=1))
    return replace(split_by_clarity(fold, d1_fraction=d1_fraction), d3=d3)


def compute_comparable_accuracy(predictions: pd.DataFrame) -> float:
    """Return the accuracy at the class proportions of the paper's D3, as it reports accuracy.

    That is UA, except on FAU-AIBO's two classes, where `AIBO_D3_PROPORTIONS` weights the recalls.
    """
    class_recalls = compute_recalls(predictions)
    return float(class_recalls @ _get_d3_proportions(class_recalls.index))


def _get_d3_proportions(emotions: pd.Index) -> pd.Series:
    if set(emotions) == set(AIBO_D3_PROPORTIONS):
        return pd.Series(AIBO_D3_PROPORTIONS)
    return pd.Series(1 / len(emotions), index=emotions)
