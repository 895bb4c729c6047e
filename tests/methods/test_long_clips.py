"""Long clips are not cropped, and flips double D1 without moving the padding."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from sercore import extract_features, load_corpus, losses, training, widgets
from sercore.audio.features import extract_windows, make_feature_settings
from sercore.audio.windowing import choose_window_frames, flip_window, merge_windows, split_windows
from sercore.config import PROFILES, resolve_settings
from sercore.evaluation import cross_validate
from sercore.methods import mcil, snr_sweep, training_configs
from sercore.methods.experiment import Experiment
from sercore.methods.registry import SYSTEMS
from sercore.metrics import compute_scores
from sercore.models.baselines import CnnLstm
from sercore.models.member import FineTuneClassifier, PoolOverTime
from sercore.models.saliency import align_window_maps, compute_gradient_maps
from sercore.results.run import Run
from sercore.tables import make_predictions_table

CPU = torch.device("cpu")
SAMPLE_RATE = 16000
SETTINGS = resolve_settings(
    "quick", mcil_folds=1, emoception_folds=1, committee="resnet18,mobilenet_v2", bands=40,
    hop=1024, frames=25, spectrogram_frames=64, epochs=5, batch_size=4, precise_epochs=10,
    rival_epochs=40,
)  # fmt: skip


@pytest.fixture(scope="module")
def late_cue_corpus(tmp_path_factory):
    """Clips of 2.9 to 3 s of noise, whose class is the pitch of a tone in the last 0.4 s."""
    directory, rng, rows = tmp_path_factory.mktemp("late-cue"), np.random.default_rng(0), []
    time = np.arange(int(0.4 * SAMPLE_RATE)) / SAMPLE_RATE
    for index in range(40):
        emotion, frequency = [("sad", 300), ("angry", 3000)][index % 2]
        waveform = rng.normal(0, 0.02, int(rng.uniform(2.9, 3) * SAMPLE_RATE))
        waveform[-len(time) :] += 0.3 * np.sin(2 * np.pi * frequency * time)
        soundfile.write(directory / f"{index}.wav", waveform, SAMPLE_RATE)
        rows.append([f"{index}.wav", emotion, f"s{index // 8}", rng.random(), "one transcript"])
    table = pd.DataFrame(rows, columns=["path", "emotion", "speaker", "clarity", "text"])
    table.to_csv(directory / "clips.csv", index=False)
    return directory / "clips.csv"


@pytest.fixture(scope="module")
def experiment(late_cue_corpus):
    return Experiment(load_corpus(late_cue_corpus), SETTINGS, "", CPU)


@pytest.mark.parametrize(
    "name",
    ["mcil", "deep-spectrum", "attention-pooling", "cnn-lstm", "phoneme-cnn", "emoception-1-mfcc"],
)
def test_a_cue_at_the_end_of_long_clips_is_learnt(name, experiment):
    assert (
        compute_scores(cross_validate(SYSTEMS[name].create(experiment)).predictions).at[
            "UA", "value"
        ]
        == 1
    )


def test_the_snr_sweep_does_not_crop_clips(experiment, monkeypatch):
    monkeypatch.setattr(snr_sweep, "SNRS", (60,))
    committee = snr_sweep.predict_at_snrs(experiment, {"before": experiment.train_stage_1(0)})[
        "before"
    ]
    predictions = committee[snr_sweep.COMMITTEE]
    assert predictions.predicted.tolist() == predictions.emotion.tolist()


@pytest.mark.parametrize("profile", ["quick", "standard", "paper"])
def test_the_window_length_follows_the_corpus(profile, experiment):
    experiment = dataclasses.replace(experiment, settings=PROFILES[profile])
    for kind in ["spectrogram"] if profile == "paper" else ["spectrogram", "mfsc"]:
        shape = experiment.get_feature_settings(kind)
        assert shape.frames * shape.hop / shape.sample_rate == pytest.approx(3, abs=0.3)


def test_the_paper_profile_crops_only_emoceptions_input(experiment):
    settings = resolve_settings("paper", frames=32, spectrogram_frames=32)
    experiment = Experiment(experiment.clips[:1], settings, "", CPU)
    assert experiment.extract_features("mfsc")[0].shape == (1, 128, 32)
    assert experiment.extract_features("spectrogram")[0].shape == (6, 128, 32)
    assert (PROFILES["paper"].frames, PROFILES["paper"].hop) == (256, 512)


def test_the_window_length_is_bounded():
    options = {"frame_rate": 64, "min_frames": 25}
    assert choose_window_frames(np.full(9, 600.0), **options) == 512
    assert choose_window_frames(np.full(9, 0.05), **options) == 25


@given(window_frames=st.integers(1, 40), extra_frames=st.integers(0, 200))
def test_the_fewest_windows_cover_every_frame(window_frames, extra_frames):
    frame_count = window_frames + extra_frames
    features = np.arange(2 * frame_count, dtype=np.float32).reshape(2, -1)
    windows = split_windows(features, window_frames)
    assert (len(windows) - 1) * window_frames < frame_count
    np.testing.assert_array_equal(merge_windows(windows, frame_count), features)


@given(frame_count=st.integers(1, 20), padding=st.integers(0, 20))
def test_a_flip_leaves_the_padding_last(frame_count, padding):
    speech = np.random.default_rng(0).uniform(-70, 0, (3, frame_count))
    original, expected = (
        np.pad(values, [(0, 0), (0, padding)], constant_values=-80)
        for values in (speech, speech[:, ::-1])
    )
    np.testing.assert_array_equal(flip_window(original), expected)


def test_windows_are_slices_of_the_full_clip_features(experiment):
    paths = experiment.clips.path[:2]
    padded = extract_features(paths, "spectrogram")
    short = extract_windows(paths, make_feature_settings("spectrogram"))
    np.testing.assert_array_equal(np.concatenate(short), padded)
    windows = extract_windows(paths, make_feature_settings("spectrogram", frames=64))[0]
    end = 1 + soundfile.info(paths[0]).frames // 256
    np.testing.assert_allclose(windows[-1], padded[0, :, end - 64 : end], atol=1e-4)


def test_a_ten_minute_clip_neither_enlarges_a_batch_nor_changes_other_clips(monkeypatch):
    rng, batch_sizes = np.random.default_rng(0), []
    inputs = [rng.normal(size=(count, 8, 16)).astype(np.float32) for count in (1, 270, 2, 1)]
    forward_features = CnnLstm.forward_features

    def record_batch_size(network, windows):
        batch_sizes.append(len(windows))
        return forward_features(network, windows)

    monkeypatch.setattr(CnnLstm, "forward_features", record_batch_size)
    rows = np.arange(4)
    dataset = training.Dataset(inputs, rows, rows % 2)
    network = training.fit_network(
        CnnLstm(num_classes=2, bands=8), dataset, dataset, loss=losses.compute_cross_entropy,
        config=training_configs.make_baseline_config(epochs=1, batch_size=4), seed=0, device=CPU,
    ).network  # fmt: skip
    assert batch_sizes[0] == 4 + training.MAX_TRAINING_WINDOWS
    batched = training.compute_outputs(network, inputs, rows, device=CPU).embeddings
    for row in rows:
        unbatched = training.compute_outputs(network, inputs, rows[[row]], device=CPU).embeddings
        np.testing.assert_allclose(unbatched[0], batched[row], atol=2e-3)
    assert max(batch_sizes) <= network.cpu_batch_size


def test_stage_1_trains_on_d1_and_its_flips_and_stage_3_on_d2_alone(experiment, monkeypatch):
    training_rows, fit = [], training.fit_network

    def record_rows(network, dataset, validation, **options):
        training_rows.append(dataset.rows.tolist())
        return fit(network, dataset, validation, **options)

    monkeypatch.setattr(training, "fit_network", record_rows)
    split, member = experiment.splits[0], experiment.get_members()[0]
    experiment.train_stage_3(experiment.train_stage_1(0, [member]), 0)
    flipped_rows = [member.flipped_rows[row] for row in split.d1.index]
    assert training_rows == [[*split.d1.index, *flipped_rows], [*split.d2.index]]
    assert min(flipped_rows) == len(experiment.clips)


@pytest.mark.parametrize("profile", PROFILES)
def test_no_profile_freezes_the_embedding(profile):
    assert PROFILES[profile].depth != "head"


def test_interaction_changes_the_quick_profiles_embeddings(experiment):
    committee = experiment.train_stage_1(0)
    before, after = (
        mcil.predict_d3(committee),
        mcil.predict_d3(experiment.train_stage_3(committee, 0)),
    )
    for name, embeddings in before.embeddings.items():
        change = np.linalg.norm(after.embeddings[name] - embeddings)
        assert change > 1e-3 * np.linalg.norm(embeddings)


@pytest.mark.parametrize("frame_count", [20, 44, 400])
def test_saliency_marks_a_cue_at_the_end_of_a_long_clip(frame_count):
    features = np.zeros((2, frame_count), np.float32)
    features[1, -frame_count // 10 :] = 1
    inputs = [
        split_windows(clip, 16)[..., np.newaxis] for clip in (features, np.zeros_like(features))
    ]
    network = FineTuneClassifier(torch.nn.Sequential(PoolOverTime()), num_features=2, num_classes=2)
    network.head[-1].weight.data = torch.eye(2)
    maps = compute_gradient_maps(network, "layers", inputs, np.arange(2), device=CPU)
    saliency = align_window_maps(maps[0], frame_count=frame_count, window_frames=16)
    band, frame = np.unravel_index(saliency.argmax(), saliency.shape)
    assert band == 1 and frame >= 0.9 * frame_count - 1


@pytest.mark.parametrize(("shape", "is_full_clip"), [((3, 8, 4), True), ((8, 4), False)])
def test_inspector_shows_the_time_range_of_the_stored_saliency(
    shape, is_full_clip, late_cue_corpus, tmp_path
):
    run = Run("trial", corpus=late_cue_corpus, profile="quick", out=tmp_path)
    predictions = make_predictions_table(run.clips, np.full((40, 2), 0.5), ["angry", "sad"], fold=1)
    settings = make_feature_settings("spectrogram", frames=64)
    run.save_predictions(predictions, "trial", saliency=(np.ones((40, *shape)), settings))
    content = widgets.Inspector(widgets.Selection(tmp_path)).signal_panel.content
    assert (">2 s<" in content) == is_full_clip
    assert ("only part" in content) != is_full_clip
