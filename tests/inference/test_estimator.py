"""`Recogniser` as a scikit-learn estimator, its waveform inputs, and `embed`."""

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, balanced_accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

from sercore import Recogniser, SercoreError, embed
from sercore.audio.files import read_recording
from sercore.inference.inputs import parse_audio

SYSTEM = "whisper-tiny:1"
NOISE = np.random.default_rng(0).normal(0, 0.1, 16000)


@pytest.fixture(scope="module")
def clips(synthetic):
    clips = synthetic.query("emotion in ['angry', 'sad'] and speaker <= '04'")
    return clips.sort_values("clarity").groupby(["speaker", "emotion"]).tail(2).sort_index()


def fit_recogniser(clips, labels, **options):
    return Recogniser(SYSTEM).fit(clips.path, labels, speakers=clips.speaker, **options)


def test_model_selection_passes_speakers_through_params(clips):
    estimator = Recogniser(SYSTEM, device="no such device", settings={"epochs": 1})
    assert clone(estimator).get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        estimator.predict(clips.path)
    estimator.set_params(device="cpu")
    data, cv = (clips.path, clips.emotion), GroupKFold(2)
    params = {"speakers": clips.speaker, "votes": clips.filter(like="votes_")}
    scores = cross_val_score(estimator, *data, groups=clips.speaker, cv=cv, params=params)
    search = GridSearchCV(estimator, {"targets": ["labels", "votes"]}, cv=cv, error_score="raise")
    search.fit(*data, groups=clips.speaker, **params)
    assert search.cv_results_["mean_test_score"][0] == scores.mean() > 0.7
    assert search.best_estimator_.model.card["targets"] == search.best_params_["targets"]


@pytest.mark.parametrize(
    ("angry", "sad", "no_speech"), [(10, 9, -1), (1, -1, -2), ("anger", "Sadness", "no speech")]
)
def test_labels_round_trip_and_suit_metrics(clips, tmp_path, angry, sad, no_speech):
    y = clips.emotion.map({"angry": angry, "sad": sad}).tolist()
    fit_recogniser(clips, y).save(tmp_path / "model")
    model = Recogniser.load(tmp_path / "model")
    assert model.classes_.tolist() == [sad, angry]
    audio, y = [*clips.path[::4], (NOISE, 16000), clips.path.iloc[2]], [*y[::4], sad, y[2]]
    predicted, probabilities = model.predict(audio), model.predict_proba(audio)
    assert predicted.tolist() == [*y[:4], no_speech, y[5]]
    assert accuracy_score(y, predicted) == 5 / 6
    assert probabilities[4].tolist() == [0.5, 0.5]
    assert log_loss(y, probabilities) < 0.4
    with pytest.warns(UserWarning, match="classes not in y_true"):
        assert model.score(audio, y) == balanced_accuracy_score(y, predicted) == 0.75


def test_excluded_rare_class_keeps_its_column(clips):
    model = fit_recogniser(clips, ["bored", *clips.emotion[1:]])
    assert model.classes_.tolist() == ["angry", "bored", "sad"]
    assert model.predict_proba(clips.path.iloc[0])[0, 1] == 0


def test_waveforms_give_the_results_of_their_files(clips, tmp_path):
    waveforms = [*map(read_recording, clips.path)]
    model = Recogniser(SYSTEM).fit(
        waveforms, clips.emotion, speakers=clips.speaker, sample_rate=16000
    )
    assert model.model.card == fit_recogniser(clips, clips.emotion).model.card
    stereo = (np.outer(waveforms[0], [1, 0.5]) * 2**14).astype(np.int16)
    soundfile.write(path := tmp_path / "stereo.wav", stereo, 22050)
    inputs = [(stereo, 22050), stereo.T, torch.tensor(stereo.T / 2**15), path]
    probabilities = model.predict_proba(inputs, sample_rate=22050)
    np.testing.assert_allclose(probabilities, model.predict_proba(path).repeat(4, 0), atol=1e-4)
    embeddings = embed([(stereo, 22050), path, clips.path.iloc[0]], SYSTEM)
    assert (embeddings.dtype, embeddings.shape) == (np.float32, (3, 3840))
    np.testing.assert_allclose(embeddings[0], embeddings[1], atol=0.02)
    assert np.abs(embeddings[0] - embeddings[2]).max() > 0.1


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (NOISE, "sample rate"),
        ((NOISE, 16), "sample rate"),
        ((NOISE.reshape(100, -1), 16000), "shape"),
        ((NOISE.reshape(2, 2, -1), 16000), "shape"),
        ((NOISE[:0], 16000), "shape"),
        ((np.append(NOISE, np.nan), 16000), "NaN"),
        ((np.arange(16000), 16000), "int64"),
        (NOISE.tolist(), "has type float"),
        (pd.DataFrame({"path": ["a.wav"]}), "not a table"),
    ],
)
def test_invalid_audio_is_refused(audio, message):
    with pytest.raises(SercoreError, match=message):
        parse_audio(audio)


def test_invalid_labels_and_votes_are_refused(clips):
    for labels, votes, message in [
        ([0, "sad"] * 8, None, "mix strings and numbers"),
        (np.eye(2)[[0, 1] * 8], None, "strings or integers"),
        (clips.emotion, np.ones((16, 3)), "shape"),
        (clips.emotion, -np.ones((16, 2)), "negative"),
        (clips.emotion, pd.DataFrame(np.ones((16, 2))), "named after a class"),
    ]:
        with pytest.raises(SercoreError, match=message):
            fit_recogniser(clips, labels, votes=votes)
    with pytest.raises(SercoreError, match="votes"):
        Recogniser(SYSTEM, targets="votes").fit_corpus(clips.filter(regex="^(?!votes_)"))
