"""Speaker-independent folds, fixed splits and MCIL's clarity split."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, load_corpus
from sercore.corpora.clarity import estimate_missing_clarity
from sercore.corpora.labels import apply_votes, count_votes
from sercore.corpora.splits import (
    ClaritySplit,
    assign_random_groups,
    get_group_ids,
    make_speaker_dependent_folds,
    make_speaker_folds,
    make_test_fold,
    select_training_clips,
    split_by_clarity,
    subsample_clips,
)
from sercore.methods.paper_sets import (
    compute_comparable_accuracy,
    make_paper_split,
    select_paper_clips,
)
from sercore.methods.published import MCIL_BASELINES
from sercore.metrics import compute_scores
from sercore.tables import make_predictions_table


def make_clips(seed=0, speaker_count=6, clip_count=120):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "clip": np.arange(clip_count).astype(str),
            "path": "",
            "speaker": (np.arange(clip_count) % speaker_count).astype(str),
            "emotion": rng.choice(["sad", "angry", "tired"], clip_count),
            "clarity": rng.integers(0, 4, clip_count) / 3,
            "audio": rng.integers(0, 5 * clip_count, clip_count),
        }
    )


@given(st.integers(0, 999), st.integers(3, 14))
def test_folds_are_disjoint_in_speakers_and_recordings_and_test_each_clip_once(seed, speaker_count):
    clips = make_clips(seed, speaker_count)
    folds = make_speaker_folds(clips)
    assert sorted(pd.concat(fold.test for fold in folds).index) == list(clips.index)
    for fold in folds:
        for column in ("speaker", "audio"):
            partitions = [
                set(partition[column]) for partition in (fold.training, fold.validation, fold.test)
            ]
            assert sum(map(len, partitions)) == len(set().union(*partitions))


@given(st.integers(0, 999))
def test_d1_is_clearest_d3_is_least_clear_and_d2_is_unlabelled(seed):
    fold = make_speaker_folds(make_clips(seed).assign(votes_sad=1))[0]
    split = split_by_clarity(fold)
    assert sorted([*split.d1.index, *split.d2.index]) == list(fold.training.index)
    assert set(split.d2) == {"clip", "path", "speaker", "clarity"}
    for emotion, d1 in split.d1.groupby("emotion"):
        remainder = fold.training[fold.training.emotion == emotion].drop(d1.index)
        assert (remainder.clarity <= d1.clarity.min()).all()
    for emotion, d3 in split.d3.groupby("emotion"):
        remainder = fold.test[fold.test.emotion == emotion].drop(d3.index)
        assert (remainder.clarity >= d3.clarity.max()).all()


def test_clarity_split_round_trips_through_fold():
    split = split_by_clarity(make_speaker_folds(make_clips())[0])
    fold = split.to_fold()
    assert list(fold.training.index) == [*split.d1.index, *split.d2.index]
    restored = ClaritySplit.from_fold(fold)
    assert restored.d2.emotion.isna().all()
    for name, clips in split.sets.items():
        assert restored.sets[name].index.equals(clips.index)


def test_ravdess_folds_match_emobox(require_corpus):
    folds = make_speaker_folds(load_corpus(require_corpus("ravdess")))
    assert [set(fold.test.speaker.astype(int)) for fold in folds] == [
        {1, 11, 20, 21}, {4, 10, 12, 14}, {8, 9, 19, 23}, {3, 5, 7, 24}, {2, 15, 16, 18},
        {6, 13, 17, 22},
    ]  # fmt: skip
    split = split_by_clarity(folds[0])
    assert (split.d3.clarity == 0.5).all()
    assert (split.d1[split.d1.emotion != "neutral"].clarity == 1).all()


@pytest.mark.parametrize(
    ("clips", "cause"),
    [
        (make_clips(speaker_count=2), "at least 3 are required"),
        (make_clips().assign(speaker=None), "no speaker"),
        (make_clips().assign(emotion="sad"), "two emotions"),
        (make_clips().assign(fold=np.arange(120) % 5), "exactly one fold"),
    ],
)
def test_unsplittable_corpora_are_rejected(clips, cause):
    with pytest.raises(SercoreError, match=cause):
        make_speaker_folds(clips)


def test_estimated_clarity_correlates_with_true_clarity_and_ignores_test_labels(synthetic):
    clips = synthetic.drop(columns="clarity")
    fold = estimate_missing_clarity(make_speaker_folds(clips)[0])
    assert fold.training.clarity.corr(synthetic.clarity) > 0.3
    clips.loc[fold.test.index, "emotion"] = "sad"
    assert estimate_missing_clarity(make_speaker_folds(clips)[0]).training.equals(fold.training)


@given(st.integers(0, 999), st.integers(1, 8))
def test_speaker_dependent_folds_keep_speaker_ids_and_hold_out_random_groups(seed, speaker_count):
    clips = make_clips(seed, speaker_count)
    grouped = assign_random_groups(clips)
    assert grouped.speaker.equals(clips.speaker)
    assert get_group_ids(clips).equals(clips.speaker)
    for fold in make_speaker_folds(grouped):
        assert fold.test.speaker.equals(clips.speaker[fold.test.index])
        assert set(fold.test.speaker) & set(fold.training.speaker)
        assert set(get_group_ids(fold.test)).isdisjoint(get_group_ids(fold.training))
        assert set(fold.test.audio).isdisjoint(fold.training.audio)


def test_subsampling_selects_speakers_rather_than_random_groups():
    subset = subsample_clips(
        assign_random_groups(make_clips()), max_speakers=3, clips_per_class=None
    )
    assert set(subset.speaker) == {"0", "1", "2"}
    assert len(subset) == 60


def test_speaker_dependent_test_fold_excludes_only_duplicates():
    clips = make_clips().assign(audio=[*range(119), 0])
    fold = make_test_fold(assign_random_groups(clips), clips.index.to_series() >= 100)
    assert list(fold.training.index) == list(range(1, 100))


@pytest.mark.parametrize("identified_count", [0, 50])
def test_scores_have_intervals_without_speaker_ids(identified_count):
    clips = make_clips()
    clips["speaker"] = clips.speaker.where(clips.index < identified_count)
    grouped = subsample_clips(assign_random_groups(clips), max_speakers=None, clips_per_class=None)
    assert grouped.speaker.count() == identified_count
    rng = np.random.default_rng(0)
    predictions = pd.concat(
        make_predictions_table(fold.test, rng.random((len(fold.test), 3)), fold.emotions, fold=1)
        for fold in make_speaker_folds(grouped)
    )
    ua = compute_scores(predictions).loc["UA"]
    assert ua.low < ua.value < ua.high


def make_split_table(split_by_speaker):
    clips = make_clips(speaker_count=len(split_by_speaker), clip_count=240).assign(audio=range(240))
    return clips.assign(split=clips.speaker.map(lambda name: split_by_speaker[int(name)]))


def get_speaker_sets(fold):
    return [set(partition.speaker) for partition in (fold.training, fold.validation, fold.test)]


def test_split_column_overrides_cross_validation_and_fold_column():
    clips = make_split_table(["train", "train", None, "dev", "test", "test"])
    [fold] = make_speaker_folds(clips.assign(fold=clips.speaker.astype(int)))
    assert get_speaker_sets(fold) == [{"0", "1", "2"}, {"3"}, {"4", "5"}]


@given(st.integers(0, 999), st.sampled_from([0, 0.2]), st.booleans())
def test_fixed_split_tests_exactly_its_test_rows_without_overlap(seed, dev_fraction, is_dependent):
    clips, rng = make_clips(seed, speaker_count=8), np.random.default_rng(seed)
    clips["split"] = rng.choice(["train", "dev"], len(clips), p=[1 - dev_fraction, dev_fraction])
    clips.loc[(clips.speaker < "2") & (rng.random(len(clips)) < 0.7), "split"] = "test"
    [fold] = make_speaker_folds(assign_random_groups(clips) if is_dependent else clips)
    test_rows = clips[clips.split == "test"]
    assert fold.test.index.equals(test_rows.index[test_rows.emotion.isin(fold.test.emotion)])
    assert len(fold.test) > 0.75 * len(test_rows)  # Only a rare class is not scored.
    assert set(fold.training.split) == {"train"}
    assert set(fold.validation.split) == {"dev" if dev_fraction else "train"}
    recordings = [set(partition.audio) for partition in (fold.training, fold.validation, fold.test)]
    assert sum(map(len, recordings)) == len(set().union(*recordings))
    training, validation, test = get_speaker_sets(fold)
    assert test.isdisjoint(training | validation) != is_dependent
    assert is_dependent or dev_fraction or training.isdisjoint(validation)


def test_training_clips_of_test_speaker_are_excluded_and_logged(capsys):
    clips = make_split_table(["train", "train", "train", "test"])
    clips.loc[0, "split"] = "test"
    assert set(select_training_clips(clips).speaker) == {"1", "2"}
    assert "Excluded 59 training clips" in capsys.readouterr().err


def test_dev_rows_are_tested_when_test_labels_are_withheld():
    clips = make_split_table(["train", "train", "dev", "test"])
    clips["emotion"] = clips.emotion.mask(clips.split == "test")
    training, validation, test = get_speaker_sets(make_speaker_folds(clips)[0])
    assert (training | validation, test) == ({"0", "1"}, {"2"})


def test_only_train_rows_are_cross_validated():
    clips = make_split_table(["train", "train", "train", "test"])
    clips["emotion"] = clips.emotion.mask(clips.split == "test")
    folds = make_speaker_folds(clips)
    assert [set().union(*get_speaker_sets(fold)) for fold in folds] == [{"0", "1", "2"}] * 3


def test_cross_corpus_fold_respects_both_split_columns():
    clips = make_split_table(["train", "dev", "test", "train", "test"])
    fold = make_test_fold(clips, clips.speaker >= "3")
    assert get_speaker_sets(fold) == [{"0", "1"}, set(), {"4"}]


@pytest.mark.parametrize(
    ("split_by_speaker", "cause"),
    [
        (["test", "test"], "training set has 0 class"),
        (["dev", "dev", "test"], "train rows have 0 class"),
        (["train", "test"], "1 training speaker"),
    ],
)
def test_split_with_insufficient_training_set_is_rejected(split_by_speaker, cause):
    with pytest.raises(SercoreError, match=cause):
        make_speaker_folds(make_split_table(split_by_speaker))


def test_subsampling_keeps_every_split():
    clips = make_split_table(["train"] * 4 + ["dev"] + ["test"] * 3)
    [fold] = make_speaker_folds(subsample_clips(clips, max_speakers=2, clips_per_class=2))
    assert get_speaker_sets(fold) == [{"0", "1"}, {"4"}, {"5", "6"}]


def test_speaker_dependent_control_tests_rows_of_fixed_split():
    clips = make_split_table(["train"] * 3 + ["dev", "test"])
    [fold] = make_speaker_folds(clips)
    controls = make_speaker_dependent_folds(clips, [fold])
    assert pd.concat(control.test for control in controls).sort_index().equals(fold.test)
    assert len(controls[0].training) == len(fold.training)


@pytest.mark.parametrize(
    ("corpus", "class_sizes", "expected_proportions"),
    [
        ("iemocap", {"angry": 1103, "happy": 1636, "neutral": 1708, "sad": 1084}, [0.25] * 4),
        ("mas", {"angry": 9000, "happy": 9000, "sad": 200}, [1 / 3] * 3),
        ("fau-aibo", {"idle": 12393, "negative": 5823}, [0.593, 0.407]),
    ],
)
def test_d3_has_published_class_proportions(corpus, class_sizes, expected_proportions):
    emotions = np.repeat(list(class_sizes), list(class_sizes.values()))
    clips = make_clips(clip_count=len(emotions)).assign(
        emotion=emotions, audio=range(len(emotions))
    )
    fold = make_speaker_folds(clips, max_folds=1)[0]
    d3 = make_paper_split(fold, corpus=corpus).d3
    class_proportions = d3.emotion.value_counts(normalize=True).sort_index()
    assert class_proportions.tolist() == pytest.approx(expected_proportions, abs=0.002)
    for emotion, selected in d3.groupby("emotion"):
        remainder = fold.test[fold.test.emotion == emotion].drop(selected.index)
        assert (remainder.clarity >= selected.clarity.max()).all()


def test_majority_class_predictor_scores_below_published_accuracy():
    predictions = make_clips().assign(emotion=["idle"] * 110 + ["negative"] * 10, predicted="idle")
    accuracy = compute_comparable_accuracy(predictions)
    assert accuracy == pytest.approx(0.593)
    assert 100 * accuracy < MCIL_BASELINES["FAU-AIBO, published"].min()
    relabelled = predictions.replace({"idle": "neutral"})
    assert compute_comparable_accuracy(relabelled) == pytest.approx(0.5)


def test_fau_aibo_two_class_labels_use_two_class_clarity():
    clips = make_clips().assign(two_classes="idle", two_classes_clarity=0.8)
    assert set(select_paper_clips(clips, corpus="fau-aibo", paper="mcil").clarity) == {0.8}


def test_rater_counts_once_when_happy_and_excited_merge():
    labels, raters = pd.Series(["happy", "excited", "excited", "sad"]), pd.Series([*"aabc"])
    clips = apply_votes(count_votes(pd.Series(["clip"] * 4), labels, raters=raters))
    merged = select_paper_clips(clips, corpus="iemocap", paper="mcil").iloc[0]
    assert (merged.emotion, merged.clarity) == ("happy", pytest.approx(2 / 3))


@pytest.mark.parametrize("is_rare_in_test", [False, True])
def test_class_that_is_rare_in_one_partition_is_not_scored(synthetic, capsys, is_rare_in_test):
    is_test = synthetic.speaker > "09"
    removed = synthetic.index[(synthetic.emotion == "sad") & (is_test == is_rare_in_test)][1:]
    fold = make_test_fold(synthetic.drop(removed), is_test.drop(removed))
    assert set(fold.test.emotion) == {"angry", "fearful", "happy", "neutral"}
    assert "Class 'sad' is not scored" in capsys.readouterr().err
