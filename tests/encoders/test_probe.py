import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight

from sercore import evaluation, metrics
from sercore.audio.files import read_recording
from sercore.audio.vad import trim_to_speech
from sercore.config import Settings
from sercore.corpora.splits import make_speaker_folds
from sercore.encoders import subspace
from sercore.encoders.embeddings import Embeddings
from sercore.encoders.head import LinearHead
from sercore.encoders.probe import fit_probe
from sercore.methods import experiment, probe_system
from sercore.metrics import compute_scores
from sercore.tables import make_predictions_table, select_emotion_columns
from sercore.utils.cache import hash_values

CPU = torch.device("cpu")


def wrap_parts(parts):
    return Embeddings(None, parts["hidden"].shape[1], lambda: parts, hash_values(*parts.values()))


def make_embeddings(seed, clip_count, sizes=(9, 30), shift=0):
    rng = np.random.default_rng(seed)
    parts = {
        part: (shift + rng.normal(3, 2, (2, clip_count, size))).astype(np.float16)
        for part, size in zip(("hidden", "inner"), sizes, strict=True)
    }
    return wrap_parts(parts)


def make_blobs(seed, clip_count, class_prior=(0.6, 0.3, 0.1)):
    rng = np.random.default_rng(seed)
    classes = rng.choice(3, clip_count, p=class_prior)
    return (np.eye(3, 12)[classes] * 1.5 + rng.normal(size=(clip_count, 12))) / 4, classes


@given(st.integers(0, 99), st.integers(3, 60), st.sampled_from([8, 2048]))
def test_head_on_raw_embeddings_matches_linear_model_on_coordinates(
    seed, training_count, landmark_count
):
    embeddings = [make_embeddings(seed, 70), make_embeddings(seed + 1, 70, (4, 5))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subspace, "LANDMARK_COUNT", landmark_count)
        space = subspace.fit_subspace(embeddings, np.arange(training_count))
        coefficients = np.random.default_rng(seed).normal(size=(space.coordinates.shape[1], 3))
        intercept = np.array([0.5, -1.0, 2.0])
        head = space.make_head(coefficients, intercept)
    logits = head.bias
    for encoded, parts in zip(embeddings, head.weights, strict=True):
        for part, weights in parts.items():
            logits = logits + np.einsum("lcs,lso->co", encoded.parts[part].astype(float), weights)
    assert space.coordinates.shape[1] <= landmark_count
    np.testing.assert_allclose(logits, space.coordinates @ coefficients + intercept, atol=2e-3)

    clip_embeddings = [
        [{part: values[:, row] for part, values in encoded.parts.items()} for row in range(70)]
        for encoded in embeddings
    ]
    restored = LinearHead.from_tensors(head.to_tensors())
    distances = space.norms / space.radius
    assert np.quantile(distances[:training_count], 0.95) == pytest.approx(1)
    expected = softmax(logits / distances.clip(min=1)[:, np.newaxis], axis=1)
    np.testing.assert_allclose(restored.compute_probabilities(clip_embeddings), expected, atol=1e-5)
    unscaled = replace(restored, moments=None).compute_probabilities(clip_embeddings)
    np.testing.assert_allclose(unscaled, softmax(logits, axis=1), atol=1e-9)


@given(st.integers(0, 99), st.integers(1, 40))
def test_probabilities_are_invariant_to_chunk_size(seed, chunk_size):
    def predict_in_chunks(size):
        embeddings = replace(make_embeddings(seed, 70), key=f"{seed} in chunks of {size}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subspace, "CHUNK_SIZE", size)
            features = subspace.fit_subspace([embeddings], np.arange(50)).coordinates
            probe = fit_probe(features[:50], np.arange(50) % 3, np.arange(50) % 4, num_classes=3)
        return np.vstack([probe.out_of_fold_probabilities, probe.predict_proba(features[50:])])

    np.testing.assert_allclose(predict_in_chunks(chunk_size), predict_in_chunks(70), atol=1e-4)


@pytest.mark.parametrize("landmark_count", [25, 2048])
def test_coordinates_reproduce_nystrom_kernel(landmark_count, monkeypatch):
    monkeypatch.setattr(subspace, "LANDMARK_COUNT", landmark_count)
    embeddings, training_rows = make_embeddings(0, 70), np.arange(10, 60)
    blocks = subspace._fit_blocks(embeddings, training_rows)
    features = np.hstack([block.standardise_rows(np.arange(70)).numpy() for block in blocks])
    landmarks = features[subspace._select_landmarks(training_rows)].astype(float)
    expected = features @ np.linalg.pinv(landmarks, rcond=1e-5) @ landmarks @ features.T
    coordinates = subspace.fit_subspace([embeddings], training_rows).coordinates
    np.testing.assert_allclose(coordinates @ coordinates.T, expected, atol=5e-3)
    norms = subspace.fit_subspace([embeddings], training_rows).norms
    np.testing.assert_allclose(norms, np.linalg.norm(features, axis=1), rtol=1e-5)


def test_view_subtracts_group_means(monkeypatch):
    monkeypatch.setattr(subspace, "CHUNK_SIZE", 3)
    rng = np.random.default_rng(0)
    coordinates, rows = rng.random((40, 5), np.float32), rng.permutation(40)[:30]
    groups, table = np.arange(30) % 4, pd.DataFrame(coordinates[rows])
    view = subspace.CoordinateView(coordinates, rows).centre_groups(groups)
    expected = table - table.groupby(groups).transform("mean")
    np.testing.assert_allclose(view[np.arange(30)], expected, atol=1e-6)


def test_coordinates_are_never_all_in_memory(monkeypatch):
    monkeypatch.setattr(subspace, "LANDMARK_COUNT", 256)
    monkeypatch.setattr(subspace, "CHUNK_SIZE", 256)

    def measure_peak_bytes(clip_count):
        embeddings, rows = make_embeddings(0, clip_count), np.arange(clip_count)
        tracemalloc.start()
        view = subspace.CoordinateView(subspace.fit_subspace([embeddings], rows).coordinates, rows)
        fit_probe(view.centre_groups(rows % 3), rows % 2, rows % 3, num_classes=2)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    coordinate_bytes = 10_000 * 256 * 4
    assert measure_peak_bytes(12_000) - measure_peak_bytes(2_000) < coordinate_bytes / 3


def test_probe_matches_sklearn_balanced_ridge_up_to_temperature():
    inputs, classes = make_blobs(0, 300)
    probe = fit_probe(inputs, classes, np.arange(300) % 6, num_classes=3)
    weights = compute_sample_weight("balanced", classes)
    expected = Ridge(probe.penalty).fit(inputs, np.eye(3)[classes], weights).predict(inputs)
    logits = inputs @ probe.coefficients + probe.intercept
    np.testing.assert_allclose(logits / logits.std(), expected / expected.std(), atol=1e-8)


def test_probabilities_are_calibrated_on_held_out_data():
    probe = fit_probe(*make_blobs(0, 900), np.arange(900) % 9, num_classes=3)
    inputs, classes = make_blobs(1, 6000, [1 / 3] * 3)
    clips = pd.DataFrame({"clip": "", "speaker": "", "emotion": np.array([*"abc"])[classes]})
    table = make_predictions_table(clips, probe.predict_proba(inputs), [*"abc"], fold=1)
    assert metrics.compute_calibration_error(table) < 0.04
    curve = metrics.compute_selective_accuracy(table)
    assert curve.iloc[-1].tolist()[1:] == [np.mean(table.emotion == table.predicted), 1]
    assert curve.accuracy.iloc[1000] > curve.accuracy.iloc[-1] + 0.15


@pytest.fixture
def corpus(monkeypatch):
    """Return clips whose `path` indexes random embeddings, the test rows, and an evaluator."""
    clips = pd.DataFrame({"speaker": np.arange(240) // 40, "emotion": [*"abcd"] * 60})
    clips = clips.assign(clip=clips.index.astype(str), audio=clips.index, path=clips.index)
    signal = pd.get_dummies(clips.emotion).to_numpy() @ np.random.default_rng(0).normal(
        size=(4, 20)
    )

    def run_evaluation(clips, shift=0, system="fast", **settings):
        embeddings = make_embeddings(0, 240, (20, 20), signal / 2 + shift)

        def mock_embed(paths, encoders, *, device, is_narrowband, noisy_paths):
            rows = [*paths, *noisy_paths]
            parts = {part: values[:, rows] for part, values in embeddings.parts.items()}
            return [wrap_parts(parts)]

        monkeypatch.setattr(probe_system, "embed_with_encoders", mock_embed)
        monkeypatch.setattr(probe_system, "find_checkpoint", str)
        monkeypatch.setattr(experiment, "equalise_bandwidth", lambda clips: (clips, None))
        folds = make_speaker_folds(clips, max_folds=1)
        return evaluation.evaluate(
            clips, system, device=CPU, folds=folds, settings=Settings(**settings)
        )

    return clips, make_speaker_folds(clips)[0].test.index, run_evaluation


def test_prediction_is_independent_of_test_labels_and_other_test_clips(corpus):
    clips, test, run_evaluation = corpus
    expected = run_evaluation(clips)
    assert compute_scores(expected).at["UA", "value"] > 0.7
    is_perturbed = clips.index.isin(test[5:])
    perturbed = run_evaluation(
        clips.assign(emotion=clips.emotion.mask(is_perturbed, "a")), 50 * is_perturbed[:, None]
    )
    assert select_emotion_columns(perturbed, "p")[:5].equals(
        select_emotion_columns(expected, "p")[:5]
    )


def test_shuffled_labels_give_chance_accuracy_and_low_confidence(corpus):
    clips, _, run_evaluation = corpus
    result = run_evaluation(
        clips.assign(emotion=np.random.default_rng(0).permutation(clips.emotion))
    )
    assert compute_scores(result).at["UA", "value"] == pytest.approx(0.25, abs=0.12)
    assert select_emotion_columns(result, "p").max(axis=None) < 0.5


def test_only_adapted_system_is_invariant_to_speaker_offset(corpus):
    clips, test, run_evaluation = corpus
    offset = np.outer(clips.index.isin(test), np.random.default_rng(1).normal(0, 9, 20))
    adapted, shifted = (
        select_emotion_columns(run_evaluation(clips, shift, "fast-adapted"), "p")
        for shift in (0, offset)
    )
    np.testing.assert_allclose(shifted, adapted, atol=0.01)
    assert not run_evaluation(clips, offset).predicted.equals(run_evaluation(clips).predicted)


def test_vote_targets_predict_the_secondary_emotion(corpus):
    clips, _, run_evaluation = corpus
    votes = 6 * pd.get_dummies(clips.emotion).add_prefix("votes_")
    clips = clips.join(votes.assign(votes_a=votes.votes_a + 4))
    from_labels, from_votes = (
        run_evaluation(clips, targets=targets).query("emotion != 'a'").p_a
        for targets in ("labels", "votes")
    )
    assert from_labels.mean() < 0.1
    assert from_votes.mean() == pytest.approx(0.4, abs=0.1)


def test_soft_label_calibration_recovers_a_skewed_distribution():
    inputs = np.random.default_rng(0).normal(size=(3000, 3))
    expected = softmax(inputs * [0.5, 1, 1] + [1.5, 0, -1], axis=1)
    probe = fit_probe(inputs / 2, expected, np.arange(3000) % 5, num_classes=3)
    assert np.abs(probe.predict_proba(inputs / 2) - expected).mean() < 0.02


def test_dev_rows_calibrate_but_are_not_trained_on(corpus):
    clips, _, run_evaluation = corpus
    clips = clips.assign(split=clips.speaker.map({4: "dev", 5: "test"}).fillna("train"))
    expected = run_evaluation(clips)
    rotated = clips.emotion.map(dict(zip("abcd", "bcda", strict=True)))
    result = run_evaluation(clips.assign(emotion=clips.emotion.mask(clips.split == "dev", rotated)))
    assert (result.predicted == expected.predicted).mean() > 0.9
    assert select_emotion_columns(expected, "p").max(axis=1).mean() > 0.7
    assert select_emotion_columns(result, "p").max(axis=None) < 0.3


@pytest.mark.parametrize("clip_count", [20, 300], ids=["dual", "primal"])
def test_validation_set_does_not_enter_the_ridge_solution(clip_count):
    inputs, classes = make_blobs(0, clip_count)
    validation = make_blobs(1, 50)
    probe = fit_probe(inputs, classes, [0] * clip_count, num_classes=3, validation=validation)
    weights = compute_sample_weight("balanced", classes)
    expected = Ridge(probe.penalty).fit(inputs, np.eye(3)[classes], weights).coef_.T
    actual = probe.coefficients
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=1e-8)
    np.testing.assert_allclose(probe.out_of_fold_probabilities, probe.predict_proba(validation[0]))


def test_waveform_probabilities_match_those_of_the_clip_table(synthetic):
    clips = synthetic[synthetic.speaker < "04"].groupby(["speaker", "emotion"]).head(1)
    shared = experiment.Experiment(clips.reset_index(drop=True), Settings(), "", CPU)
    fold = make_speaker_folds(shared.clips)[0]
    system = probe_system.ProbeSystem(shared, name="whisper-tiny:1").fit(fold)
    waveforms = [trim_to_speech(read_recording(path)) for path in fold.test.path]
    expected = system.predict_proba(fold.test)
    np.testing.assert_allclose(system.predict_waveform_proba(waveforms), expected, atol=0.01)
    assert system.predict_waveform_proba([]).shape == (0, len(fold.emotions))
    assert len(system.predict_held_out()) == len(fold.training) + len(fold.validation)


def test_large_training_sets_share_a_sample_of_noisy_copies(monkeypatch):
    monkeypatch.setattr(probe_system, "MAX_NOISY_COPIES", 20)
    clips = pd.DataFrame({"clip": [f"clip-{index}" for index in range(100)]})
    assert probe_system._select_noisy_clips(clips[:20]).equals(clips[:20])
    sample, subset_sample = map(probe_system._select_noisy_clips, (clips, clips[:80]))
    assert len(sample) == len(subset_sample) == 20
    assert set(sample.index[sample.index < 80]) <= set(subset_sample.index)
    assert probe_system._select_noisy_clips(clips[::-1]).sort_index().equals(sample)
