"""The distilled student learns from its teachers, without held-out speakers or encoders."""

import dataclasses

import numpy as np
import pytest
import torch

from sercore import Recogniser, SercoreError
from sercore.audio import SAMPLE_RATE, vad
from sercore.audio.files import read_recording
from sercore.audio.perturbation import MAX_SPEED_FACTOR, perturb_waveform
from sercore.config import resolve_settings
from sercore.corpora.splits import subsample_clips
from sercore.methods import distillation, probe_system
from sercore.methods.distillation import DistillationSystem
from sercore.methods.experiment import Experiment
from sercore.methods.registry import get_system_spec
from sercore.methods.student_inputs import (
    BANDS,
    INPUT_FRAMES,
    TRAINING_FRAMES,
    augment_windows,
    compute_windows,
)
from sercore.metrics import compute_unweighted_accuracy
from sercore.tables import encode_labels

NAME = "emoception-distilled"


@pytest.fixture(scope="module")
def clips(synthetic):
    clips = synthetic.query("emotion in ['angry', 'sad'] and clarity > 0.5")
    return subsample_clips(clips, max_speakers=5, clips_per_class=3).reset_index(drop=True)


def create_system(clips, **overrides):
    settings = resolve_settings("smoke", **{"student_steps": 1} | overrides)
    return get_system_spec(NAME).create(Experiment(clips, settings, device="cpu"))


def remove_labels(fold, speaker):
    emotion = fold.training.emotion.mask(fold.training.speaker == speaker)
    return dataclasses.replace(fold, training=fold.training.assign(emotion=emotion))


def test_student_learns_and_predicts_after_loading_without_an_encoder(clips, tmp_path, monkeypatch):
    system = create_system(clips, student_steps=40)
    fold = system.make_folds()[0]
    expected = system.fit(fold).predict_proba(fold.test)
    labels = encode_labels(fold.test, fold.emotions)
    assert compute_unweighted_accuracy(labels, expected.argmax(axis=1)) > 0.8
    system.save(tmp_path / "model")

    monkeypatch.delattr(probe_system, "find_checkpoint")
    loaded = create_system(clips).load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(fold.test), expected, atol=0.02)
    monkeypatch.setenv("SERCORE_CACHE", str(tmp_path / "cache"))
    speech = [vad.trim_to_speech(read_recording(path)) for path in fold.test.path]
    np.testing.assert_allclose(loaded.predict_waveform_proba(speech), expected, atol=0.02)
    assert loaded.predict_waveform_proba([]).shape == (0, 2)
    assert not (tmp_path / "cache").exists()
    predicted = Recogniser.load(tmp_path / "model").predict(fold.test.path)
    assert predicted.tolist() == [fold.emotions[index] for index in expected.argmax(axis=1)]


def test_teachers_and_transfer_set_exclude_held_out_speakers(clips, monkeypatch):
    teacher_clips, transfer_rows = [], []
    fit, label = probe_system.ProbeSystem.fit, DistillationSystem.compute_soft_labels

    def record_fit(teacher, fold):
        teacher_clips.extend(teacher.experiment.clips["clip"])
        return fit(teacher, fold)

    def record_labelling(system, labelled, paths):
        transfer_rows.extend(paths.index)
        return label(system, labelled, paths)

    monkeypatch.setattr(probe_system.ProbeSystem, "fit", record_fit)
    monkeypatch.setattr(DistillationSystem, "compute_soft_labels", record_labelling)
    system = create_system(clips, emoception_folds=5)
    folds = system.make_folds()
    system.precompute(folds)  # The other folds train on the first one's held-out speakers.
    fold = remove_labels(folds[0], folds[0].training.speaker.iloc[0])
    system.fit(fold)
    labelled = fold.training.dropna(subset="emotion")
    assert teacher_clips == labelled["clip"].tolist()
    assert sorted(transfer_rows) == sorted([*fold.training.index, *labelled.index])


def test_teachers_learn_from_votes(clips):
    is_sad = (clips.emotion == "sad").astype(int)
    clips = clips.assign(votes_angry=is_sad, votes_sad=1 - is_sad)  # The opposite of the labels.
    for targets, expected_agreement in {"labels": 1, "votes": 0}.items():
        system = create_system(clips, targets=targets)
        fold = system.make_folds()[0]
        system.emotions = fold.emotions
        predicted = system.compute_soft_labels(fold.training, fold.training.path).argmax(axis=1)
        assert (
            predicted == encode_labels(fold.training, fold.emotions)
        ).mean() == expected_agreement


@pytest.mark.parametrize(("pool_ua", "is_used"), [(0.7, True), (0.5, False)])
def test_pool_is_ignored_if_it_lowers_the_validation_ua(clips, monkeypatch, pool_ua, is_used):
    system = create_system(clips, validate_pool=True)
    fold = system.make_folds()[0]
    fold = remove_labels(fold, fold.training.speaker.iloc[0])
    fit_network, networks = distillation.training.fit_network, {}

    def fit_with_fixed_ua(network, dataset, *arguments, **options):
        result = fit_network(network, dataset, *arguments, **options)
        has_pool = len(dataset.rows) == len(dataset.inputs)
        networks[has_pool] = result.network
        result.history["validation_ua"] = pool_ua if has_pool else 0.6
        return result

    monkeypatch.setattr(distillation.training, "fit_network", fit_with_fixed_ua)
    assert dataclasses.astuple(system.fit(fold).pool_report) == (6, 0.6, pool_ua, is_used)
    assert system.network is networks[is_used]


def test_adapted_teacher_is_rejected(clips):
    system = create_system(clips, teachers="whisper-tiny:1-adapted")
    with pytest.raises(SercoreError, match="teachers must not include an adapted"):
        system.fit(system.make_folds()[0])


def test_perturbation_is_seeded_and_scales_pitch_inversely_to_duration():
    tone = np.sin(2 * np.pi * 400 * np.arange(SAMPLE_RATE) / SAMPLE_RATE).astype(np.float32)
    copies = [perturb_waveform(tone, copy_index) for copy_index in range(4)]
    np.testing.assert_array_equal(perturb_waveform(tone, 0), copies[0])
    assert len({*map(len, copies)}) == len(copies)
    for copy in copies:
        assert 1 / MAX_SPEED_FACTOR <= len(copy) / len(tone) <= MAX_SPEED_FACTOR
        assert np.abs(np.fft.rfft(copy)).argmax() == 400  # The number of cycles is unchanged.


@pytest.mark.parametrize(("seconds", "window_count"), [(0.05, 1), (1, 1), (5, 5)])
def test_windows_cover_the_speech_at_any_gain(seconds, window_count):
    noise = np.random.default_rng(0).normal(size=int(seconds * SAMPLE_RATE)).astype(np.float32)
    windows = compute_windows(noise, INPUT_FRAMES)
    assert windows.shape == (window_count, BANDS, INPUT_FRAMES)
    assert windows.min() > -60  # There is no padding.
    np.testing.assert_allclose(compute_windows(noise * 1e-6, INPUT_FRAMES), windows, atol=1e-3)


def test_augmentation_crops_every_part_of_a_window():
    ramps = 100 * torch.arange(float(TRAINING_FRAMES)).expand(256, BANDS, -1)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        crops, targets = augment_windows(ramps, torch.eye(256))
    assert crops.shape == (256, BANDS, INPUT_FRAMES)
    assert targets.equal(torch.eye(256))
    frames = crops / 100
    assert frames.min() < 2
    assert frames.max() > TRAINING_FRAMES - 3
