"""No label or test audio leaks into training, and shuffled labels give chance accuracy."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from sercore import extract_features
from sercore.config import resolve_settings
from sercore.corpora.splits import make_speaker_folds, split_by_clarity
from sercore.evaluation import cross_validate
from sercore.methods import mcil
from sercore.methods.emoception import EmoceptionSystem
from sercore.methods.experiment import Experiment
from sercore.metrics import compute_scores
from sercore.tables import select_emotion_columns
from sercore.training import TrainingConfig

CPU = torch.device("cpu")
ADAM = TrainingConfig(
    optimiser="adam", learning_rate=1e-3, final_learning_rate=1e-4, epochs=3, batch_size=16
)
ADADELTA = TrainingConfig(
    optimiser="adadelta", learning_rate=1, final_learning_rate=0.1, epochs=3, batch_size=16,
    keep_best=True,
)  # fmt: skip


@pytest.fixture(scope="module")
def clips(synthetic):
    """Two levels of clarity, so that relabelling a clip cannot move it to another set."""
    split = split_by_clarity(fold := make_speaker_folds(synthetic)[0])
    is_clear = synthetic.index.isin([*split.d1.index, *fold.test.index.difference(split.d3.index)])
    return synthetic.assign(clarity=is_clear.astype(float))


@pytest.fixture(scope="module")
def spectrograms(clips):
    return extract_features(clips.path, "spectrogram", bands=64, hop=512, frames=32, trim=True)


@pytest.fixture(scope="module")
def reference(clips, spectrograms):
    return run_mcil(clips, spectrograms)


@pytest.fixture(autouse=True)
def _use_empty_cache(reference, monkeypatch, tmp_path):
    monkeypatch.setenv("SERCORE_CACHE", str(tmp_path))


def run_mcil(clips, spectrograms):
    splits = [split_by_clarity(make_speaker_folds(clips)[0])]
    names = ["resnet34", "mobilenet_v2"]
    members = [
        mcil.precompute_frozen_features(name, spectrograms, depth="middle", device=CPU)
        for name in names
    ]
    baseline = mcil.train_on_precise_labels(members, splits, config=ADAM, seed=0, device=CPU)
    votes = mcil.cast_votes(baseline)
    retrained = mcil.train_on_votes(baseline, votes, config=ADAM, seed=0)
    return SimpleNamespace(
        split=splits[0],
        votes=votes,
        best_members=mcil.select_best_members(retrained),
        predictions=pd.concat(mcil.predict_d3(retrained).predictions),
    )


def run_emoception(clips, fold, spectrograms):
    experiment = Experiment(clips, resolve_settings("smoke"), "", CPU)
    system = EmoceptionSystem(
        experiment, features=lambda _: spectrograms[:, None], auxiliary_weight=0.5, config=ADADELTA
    )
    return cross_validate(system, [fold]).predictions


def shuffle_labels(clips, *parts):
    """Return `clips` with the labels and listeners' votes shuffled within each part."""
    clips, rng = clips.copy(), np.random.default_rng(0)
    for part in parts:
        order = rng.permutation(part.index)
        for column in ["emotion", *clips.filter(like="votes_")]:
            clips.loc[part.index, column] = clips.loc[order, column].to_numpy()
    return clips


def test_shuffling_the_labels_of_d2_and_d3_changes_no_prediction(clips, spectrograms, reference):
    shuffled = shuffle_labels(clips, reference.split.d2, reference.split.d3)
    assert (shuffled.emotion != clips.emotion).sum() > len(reference.split.d2) * 0.8
    result = run_mcil(shuffled, spectrograms)
    assert result.votes.equals(reference.votes)
    assert result.best_members == reference.best_members
    assert select_emotion_columns(result.predictions, "p").equals(
        select_emotion_columns(reference.predictions, "p")
    )


def test_corrupting_test_audio_changes_no_other_clips_prediction(clips, spectrograms, reference):
    intact = reference.split.d3[::4]
    corrupted_rows = make_speaker_folds(clips)[0].test.index.difference(intact.index)
    noisy = spectrograms.copy()
    noisy[corrupted_rows] = np.random.default_rng(0).uniform(-80, 0, noisy[corrupted_rows].shape)
    result = run_mcil(clips, noisy)
    assert result.votes.equals(reference.votes)
    assert result.best_members == reference.best_members
    is_intact = reference.predictions["clip"].isin(intact["clip"])
    assert result.predictions[is_intact].equals(reference.predictions[is_intact])
    assert not result.predictions[~is_intact].equals(reference.predictions[~is_intact])


def test_mcil_on_shuffled_labels_is_at_chance(clips, spectrograms, reference):
    result = run_mcil(shuffle_labels(clips, reference.split.d1), spectrograms)
    assert compute_scores(reference.predictions).at["UA", "value"] > 0.4
    assert compute_scores(result.predictions).at["UA", "value"] == pytest.approx(0.2, abs=0.12)


def test_emoception_ignores_test_labels_and_is_at_chance_on_shuffled_ones(clips, spectrograms):
    fold = make_speaker_folds(clips)[0]
    predictions = run_emoception(clips, fold, spectrograms)
    assert compute_scores(predictions).at["UA", "value"] > 0.4
    relabelled = dataclasses.replace(fold, test=shuffle_labels(fold.test, fold.test))
    assert run_emoception(clips, relabelled, spectrograms).predicted.equals(predictions.predicted)
    shuffled_fold = make_speaker_folds(shuffle_labels(clips, fold.training, fold.validation))[0]
    assert compute_scores(run_emoception(clips, shuffled_fold, spectrograms)).at[
        "UA", "value"
    ] == pytest.approx(0.2, abs=0.12)
