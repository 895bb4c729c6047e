"""Self-training of probes, and MCIL with speech encoders as members."""

import logging
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from sercore import SercoreError
from sercore.audio.files import read_recording
from sercore.audio.vad import trim_to_speech
from sercore.config import Settings
from sercore.corpora.pool import POOL_SPEAKER
from sercore.corpora.splits import Fold
from sercore.encoders import self_training, subspace
from sercore.evaluation import cross_validate
from sercore.methods import probe_system
from sercore.methods.committee import combine_votes
from sercore.methods.encoder_committee import EncoderCommitteeSystem
from sercore.methods.experiment import Experiment
from sercore.methods.probe_system import ProbeSystem, train_on_pool
from sercore.metrics import compute_unweighted_accuracy
from tests.encoders.test_probe import wrap_parts

CPU = torch.device("cpu")
EMOTIONS = [*"abcd"]
COMMITTEE = "whisper-tiny:1,whisper-base:1"


class MockCorpus:
    """Embeddings of 24 speakers with 24 clips each: a class mean, a speaker offset and noise."""

    def __init__(self):
        rows, rng = np.arange(576), np.random.default_rng(0)
        self.clips = pd.DataFrame({"clip": rows.astype(str), "path": rows})
        self.clips["speaker"] = (rows // 24 + 10).astype(str)
        self.clips["emotion"] = np.take(EMOTIONS, rows % 4)
        self.speaker_indices, self.is_labelled = rows // 24, (rows % 24 < 4) & (rows < 96)
        self.features = {
            name: rng.normal(0, 0.42, (4, 60))[rows % 4]
            + rng.normal(0, 0.7, (24, 60))[rows // 24]
            + rng.normal(size=(576, 60))
            for name in COMMITTEE.split(",")
        }

    def embed(self, paths, encoders, *, device, is_narrowband, noisy_paths=()):
        values = self.features[encoders[0]][np.newaxis, [*paths, *noisy_paths]].astype(np.float16)
        return [wrap_parts({"hidden": values[..., :30], "inner": values[..., 30:]})]

    def make_fold(self, *, has_pool=True, has_validation=False):
        """Return 16 labelled clips of 4 speakers, and an anonymous pool from 14 speakers."""
        clips, indices = self.clips, self.speaker_indices
        pool = clips[~self.is_labelled & (indices < 14) & has_pool]
        pool = pool.drop(columns="emotion").assign(speaker=POOL_SPEAKER)
        training = pd.concat([clips[self.is_labelled], pool])
        validation = clips[(indices >= 14) & (indices < 17) & has_validation]
        return Fold(1, EMOTIONS, training, validation, clips[indices >= 17])

    def make_experiment(self, **settings):
        settings = Settings(committee=COMMITTEE, spectrogram_frames=64, **settings)
        return Experiment(self.clips, settings, "", CPU, (0, 8000))

    def fit_probe(self, fold, suffix=""):
        experiment = self.make_experiment(self_training=True)
        return ProbeSystem(experiment, name=f"whisper-tiny:1{suffix}").fit(fold)

    def compute_test_ua(self, system):
        test = self.make_fold().test
        predicted = np.take(EMOTIONS, system.predict_proba(test).argmax(axis=1))
        return compute_unweighted_accuracy(test.emotion, predicted)


@pytest.fixture
def corpus(monkeypatch, tmp_path):
    monkeypatch.setenv("SERCORE_CACHE", str(tmp_path))  # Cache keys do not cover mocks.
    corpus = MockCorpus()
    monkeypatch.setattr(probe_system, "embed_with_encoders", corpus.embed)
    monkeypatch.setattr(probe_system, "find_checkpoint", str)
    return corpus


@pytest.mark.parametrize("has_dev_set", [False, True])
def test_pool_raises_the_ua_of_a_head_for_single_clips(corpus, has_dev_set):
    corpus.clips["split"] = "dev" if has_dev_set else "train"
    supervised, system = (
        corpus.fit_probe(corpus.make_fold(has_pool=has_pool, has_validation=has_dev_set))
        for has_pool in (False, True)
    )
    assert supervised.pool_report is None
    assert (system.pool_report.is_used, system.pool_report.clip_count) == (True, 320)
    assert corpus.compute_test_ua(system) > corpus.compute_test_ua(supervised) + 0.05

    test, held_out = corpus.make_fold().test, system.predict_held_out()
    single = system.predict_proba(test[3:4].reset_index(drop=True))  # Not a slice: uses the head.
    np.testing.assert_allclose(single, system.predict_proba(test)[3:4], atol=5e-3)
    held_out_ua = compute_unweighted_accuracy(held_out.emotion, held_out.predicted)
    assert held_out_ua == system.pool_report.semi_supervised_ua


def test_misleading_pool_is_ignored_and_logged(corpus, caplog):
    fold = corpus.make_fold(has_validation=True)
    rows, features = fold.training.index[fold.training.emotion.isna()], corpus.features
    rng = np.random.default_rng(1)
    clusters = rng.normal(size=(len(rows), 3)) @ rng.normal(0, 2, (3, 60))
    features["whisper-tiny:1"][rows] = clusters + rng.normal(size=(len(rows), 60))
    with caplog.at_level(logging.WARNING):
        system = corpus.fit_probe(fold)
    assert not system.pool_report.is_used
    assert "320 unlabelled clips are ignored" in caplog.text
    supervised = corpus.fit_probe(corpus.make_fold(has_pool=False, has_validation=True))
    np.testing.assert_array_equal(
        system.predict_proba(fold.test), supervised.predict_proba(fold.test)
    )


def test_out_of_fold_predictions_are_independent_of_their_speakers_labels(corpus):
    def predict_first_speaker(corpus):
        fold = corpus.make_fold()
        supervised = corpus.fit_probe(corpus.make_fold(has_pool=False))
        supervised.probe = replace(supervised.probe, penalty=1.0)
        (system,) = train_on_pool([supervised], fold.training[fold.training.emotion.isna()])
        log_probabilities = np.log(system.probe.out_of_fold_probabilities[:4])
        scores = log_probabilities - log_probabilities.mean(axis=1, keepdims=True)
        return scores / scores.std()  # Removes the temperature, which all the folds share.

    expected = predict_first_speaker(corpus)
    corpus.clips.loc[:3, "emotion"] = [*"bcda"]
    np.testing.assert_allclose(predict_first_speaker(corpus), expected, atol=1e-3)


def make_member_features(coordinates, labelled_rows, pool_rows):
    views = (subspace.CoordinateView(coordinates, rows) for rows in (labelled_rows, pool_rows))
    no_rows = subspace.CoordinateView(coordinates, labelled_rows[:0])
    return self_training.MemberFeatures(*views, no_rows, supervised_penalty=1.0)


def test_anonymous_pool_clips_are_held_out_with_their_speaker(corpus):
    rows, speakers = np.arange(96), corpus.clips.speaker
    labelled, pool = rows[corpus.is_labelled[:96]], rows[~corpus.is_labelled[:96]]
    features = make_member_features(corpus.features["whisper-tiny:1"] / 10, labelled, pool)
    anonymous = pd.Series(POOL_SPEAKER, index=pool)
    identified = self_training._identify_speakers(features, speakers[labelled], anonymous)
    assert np.mean(identified.to_numpy() == speakers[pool].to_numpy()) > 0.9


def test_pool_coordinates_are_never_all_in_memory(monkeypatch):
    monkeypatch.setattr(subspace, "CHUNK_SIZE", 128)
    monkeypatch.setattr(self_training, "_COMPONENT_COUNT", 4)
    monkeypatch.setattr(self_training, "_MAX_CLUSTER_COUNT", 4)
    coordinates = np.random.default_rng(0).random((5020, 256), np.float32)

    def measure_peak_bytes(pool_size):
        rows = np.arange(20)
        tracemalloc.start()
        self_training.fit_on_pool(
            [make_member_features(coordinates, rows, 20 + np.arange(pool_size))],
            rows % 2,
            pd.Series(rows // 10),
            pool_speakers=pd.Series(np.full(pool_size, -1)),
            validation_labels=rows[:0],
            num_classes=2,
            combine=combine_votes,
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(5000) - measure_peak_bytes(1000) < 4000 * 256 * 4 / 3


@pytest.mark.parametrize(("pool_size", "suffix"), [(1, ""), (2, ""), (320, "-adapted")])
def test_tiny_pool_and_adapted_system_give_finite_probabilities(corpus, pool_size, suffix):
    fold = corpus.make_fold()
    system = corpus.fit_probe(replace(fold, training=fold.training[: 16 + pool_size]), suffix)
    assert system.pool_report.clip_count == pool_size
    assert corpus.compute_test_ua(system) > 0.4


def test_landmarks_include_the_labelled_clips_and_the_pool(monkeypatch):
    monkeypatch.setattr(subspace, "LANDMARK_COUNT", 40)
    pool = np.arange(100, 900)
    counts = [
        np.isin(subspace._select_landmarks(np.arange(size), pool), pool).sum() for size in (8, 100)
    ]
    assert counts == [32, 10]


@pytest.mark.parametrize("use_vote", [False, True])
def test_committee_learns_from_the_pool_without_training_on_validation_clips(corpus, use_vote):
    experiment = corpus.make_experiment(validate_pool=True)
    fold = corpus.make_fold(has_validation=True)
    system = EncoderCommitteeSystem(experiment, use_vote=use_vote).fit(fold)
    report = system.pool_report
    assert len(system.members) == 1 + use_vote
    assert report.is_used and report.semi_supervised_ua > report.supervised_ua
    assert corpus.compute_test_ua(system) > 0.8
    assert not fold.validation.index.isin(system.members[0].subspace.training_rows).any()


@pytest.mark.parametrize("validate_pool", [False, True])
def test_committee_discards_harmful_votes_only_with_validate_pool(
    corpus, monkeypatch, validate_pool
):
    monkeypatch.setattr(probe_system, "combine_votes", lambda p: np.roll(p[0], 1, axis=1))
    system = EncoderCommitteeSystem(corpus.make_experiment(validate_pool=validate_pool))
    system.fit(corpus.make_fold(has_validation=True))
    assert (corpus.compute_test_ua(system) > 0.6) == validate_pool
    assert system.pool_report is None or not system.pool_report.is_used


def test_committee_trains_on_votes_without_a_pool_or_validation_set(corpus):
    votes = 6 * pd.get_dummies(corpus.clips.emotion).add_prefix("votes_")
    corpus.clips = corpus.clips.join(votes.assign(votes_a=votes.votes_a + 4))
    fold = replace(corpus.make_fold(), training=corpus.clips[:240])
    system = EncoderCommitteeSystem(corpus.make_experiment(targets="votes")).fit(fold)
    probabilities = system.predict_proba(fold.test.query("emotion != 'a'"))
    assert probabilities[:, 0].mean() == pytest.approx(0.4, abs=0.1)


def test_committee_requires_speech_encoders():
    with pytest.raises(SercoreError, match="must name speech encoders"):
        EncoderCommitteeSystem(Experiment(pd.DataFrame(), Settings(), "", CPU))


def test_saved_committee_predicts_waveforms_as_it_predicted_d3(synthetic, tmp_path):
    clips = synthetic[synthetic.speaker < "04"].groupby(["speaker", "emotion"]).head(2)
    settings = Settings(committee="whisper-tiny:1,whisper-tiny:2-2", mcil_folds=1)
    experiment = Experiment(clips.reset_index(drop=True), settings, "", CPU)
    result = cross_validate(EncoderCommitteeSystem(experiment, use_vote=True), return_systems=True)
    d3 = experiment.splits[0].d3
    assert result.predictions["clip"].tolist() == d3["clip"].tolist()
    result.systems[0].save(tmp_path / "model")
    loaded = EncoderCommitteeSystem(experiment, use_vote=True).load(tmp_path / "model")
    waveforms = [trim_to_speech(read_recording(path)) for path in d3.path]
    expected = result.predictions.filter(regex="^p_")
    np.testing.assert_allclose(loaded.predict_waveform_proba(waveforms), expected, atol=0.02)
