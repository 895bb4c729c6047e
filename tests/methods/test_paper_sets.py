"""The papers' classes, set sizes and class proportions."""

import numpy as np
import pandas as pd
import pytest

from sercore import load_corpus
from sercore.config import resolve_settings
from sercore.corpora.splits import make_speaker_dependent_folds, make_speaker_folds
from sercore.methods.experiment import Experiment
from sercore.methods.paper_sets import MCIL_SET_SIZES, make_paper_split, select_paper_clips
from sercore.results.run import Run
from tests import miniatures
from tests.notebook_source import load_definitions


def make_clips(**class_sizes):
    emotions = np.repeat(list(class_sizes), list(class_sizes.values()))
    names, speakers = np.arange(len(emotions)).astype(str), np.arange(len(emotions)) % 10
    clarity = np.random.default_rng(0).random(len(emotions))
    columns = {"clip": names, "path": names, "audio": names, "clarity": clarity}
    return pd.DataFrame(columns | {"speaker": speakers, "emotion": emotions})


def test_imbalanced_fold_has_iemocap_proportions_and_a_complete_test_set():
    clips = make_clips(neutral=500, calm=1000, sad=1000, happy=1000, angry=1000, fearful=1000)
    fold = load_definitions("05")["match_iemocap_imbalance"](make_speaker_folds(clips)[0])
    proportions = fold.training.emotion.value_counts(normalize=True).to_dict()
    expected = {"neutral": 0.488, "sad": 0.269, "happy": 0.123, "angry": 0.12}
    assert proportions == pytest.approx(expected, abs=0.002)
    assert (fold.training.emotion == "neutral").sum() == len(fold.test) == 900


def test_balanced_targets_give_each_class_the_same_total_weight():
    make_targets = load_definitions("05")["make_balanced_targets"]
    assert make_targets(make_clips(a=4, b=1), ["a", "b"]).sum(axis=0).tolist() == [2.5, 2.5]


@pytest.mark.parametrize("max_folds", [2, None])
def test_speaker_dependent_folds_test_the_same_clips_and_share_only_speakers(max_folds):
    clips = make_clips(sad=200, happy=200)
    clips.loc[1, "audio"] = clips.audio[0]
    independent = make_speaker_folds(clips, max_folds=max_folds)
    dependent = make_speaker_dependent_folds(clips, independent)
    expected, actual = (
        pd.concat(fold.test for fold in folds).sort_index() for folds in (independent, dependent)
    )
    assert actual.equals(expected)
    for fold in dependent:
        assert set(fold.test.speaker) <= set(clips.speaker[fold.training.index])
        assert not set(fold.test.audio) & {*fold.training.audio, *fold.validation.audio}
        assert len(fold.training) == pytest.approx(len(independent[0].training), abs=3)


@pytest.mark.parametrize("corpus", MCIL_SET_SIZES)
def test_d1_and_d3_have_the_published_sizes(corpus):
    sizes = MCIL_SET_SIZES[corpus]
    total = sum(sizes.values())
    folds = make_speaker_folds(make_clips(sad=total // 3, happy=total - total // 3))
    splits = [make_paper_split(fold, corpus=corpus) for fold in folds]
    assert [len(split.d1) for split in splits] == pytest.approx([sizes["D1"]] * 5, abs=2)
    assert sum(len(split.d3) for split in splits) == pytest.approx(sizes["D3"], abs=10)


def test_each_paper_selects_its_classes(synthetic, tmp_path):
    clips = load_corpus(miniatures.make_iemocap(tmp_path, synthetic))
    assert clips.phonemes.value_counts().to_dict() == {"SIL OW": 42}
    clips = clips.assign(votes_excited=0)
    clips.loc[0, ["emotion", "votes_excited"]] = "excited", 9
    clips.loc[1, "emotion"] = "frustrated"
    mcil, emoception = (
        select_paper_clips(clips, corpus="iemocap", paper=paper) for paper in ("mcil", "emoception")
    )
    assert len(mcil) == clips.emotion.count() - 1
    assert mcil.loc[0, ["emotion", "votes_happy", "clarity"]].tolist() == ["happy", 9, 0.75]
    assert len(emoception) == clips.improvised.sum() - 2 and emoception.improvised.all()
    aibo = load_corpus(miniatures.make_aibo(tmp_path, synthetic))
    emotions = select_paper_clips(aibo, corpus="fau-aibo", paper="mcil").emotion
    assert set(emotions) == {"negative", "idle"}


def test_manifest_named_iemocap_keeps_all_clips(synthetic, tmp_path):
    synthetic[["path", "emotion", "speaker"]].to_csv(path := tmp_path / "iemocap.csv", index=False)
    run = Run("trial", corpus=path, profile="paper", out=tmp_path, paper="emoception")
    assert len(run.clips) == len(synthetic)


@pytest.mark.parametrize(
    ("neutral_count", "corpus", "overrides", "expected_count"),
    [
        (201, "", {}, 100),
        (200, "", {}, 200),
        (201, "", {"undersample_majority": False}, 201),
        (201, "fau-aibo", {"paper_sets": True}, 201),
    ],
)
def test_only_a_dominant_class_is_undersampled(neutral_count, corpus, overrides, expected_count):
    clips = make_clips(neutral=neutral_count, angry=100, sad=30)
    experiment = Experiment(clips, resolve_settings("standard", **overrides), corpus, "cpu")
    counts = experiment.undersample_majority_class().corpus_clips.emotion.value_counts()
    assert counts.to_dict() == {"neutral": expected_count, "angry": 100, "sad": 30}
