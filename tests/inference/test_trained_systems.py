"""Models of networks and of a user's system: preprocessing, calibration, pools and cards."""

import json
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr

from sercore import Recogniser, SercoreError, System
from sercore.audio.bandwidth import apply_passband
from sercore.audio.files import read_recording
from sercore.audio.vad import extract_speech
from sercore.methods.registry import SYSTEMS
from sercore.tables import select_emotion_columns
from tests.cli.helpers import invoke_command

FIXTURES = Path(__file__).parents[1] / "fixtures"


class DurationSystem(System):
    """An overconfident threshold on duration, which records the data that it was given."""

    uses_pool = True

    def fit(self, fold):
        self.fold = fold
        self.waveforms = [*map(read_recording, fold.training.path)]
        return self

    def predict_proba(self, clips):
        is_long = [len(read_recording(path)) > 20000 for path in clips.path]
        return np.where(np.eye(2)[np.array(is_long, int)], 1 - 1e-6, 1e-6)


@pytest.fixture(scope="module")
def clips(synthetic):
    clips = synthetic.query("emotion in ['angry', 'sad'] and speaker <= '05'")
    clips = clips.sort_values("clarity").groupby(["speaker", "emotion"]).tail(2).sort_index()
    splits = clips.speaker.map({"03": "dev", "04": "dev", "05": "test"}).fillna("train")
    return clips.assign(split=splits).reset_index(drop=True)


@pytest.fixture
def pool_paths(synthetic):
    return synthetic.query("speaker == '12' and clarity > 0.9").path.tolist()


@pytest.fixture
def train(clips, tmp_path, monkeypatch):
    """Return a function that runs `train` on `clips`, whose first row has no label."""
    monkeypatch.chdir(tmp_path)
    rows = clips[["path", "emotion", "speaker", "split", "sex"]].assign(text=clips.emotion)
    rows.assign(emotion=rows.emotion[1:]).to_csv("corpus.csv", index=False)
    return partial(invoke_command, "train", "corpus.csv", "--profile", "smoke", "--out", "model")


def test_user_system_is_trained_on_inference_preprocessing_and_calibrated(
    clips, pool_paths, tmp_path
):
    paths = [tmp_path / f"{index}.wav" for index in clips.index]
    for source, path in zip(clips.path, paths, strict=True):
        padded = np.pad(read_recording(source), 8000)
        soundfile.write(path, soxr.resample(padded, 16000, 8000), 8000)
    table = clips.assign(path=[*map(str, paths)])
    model = Recogniser(DurationSystem).fit_corpus(table, unlabelled=pool_paths)
    system, card = model.predictor_.system, model.model.card
    assert set(system.fold.training.dropna(subset="emotion").speaker) == {"01", "02"}
    assert set(system.fold.validation.speaker) == {"03", "04"}
    assert card["pool"] == {"clip_count": len(pool_paths)}
    assert model.model.passband[1] < 4500
    expected = apply_passband(extract_speech(read_recording(paths[0])), model.model.passband)
    np.testing.assert_array_equal(system.waveforms[0], expected)

    dev = table.query("split == 'dev'")
    assert model.score(dev.path, dev.emotion) == card["measured"]["UA"]["value"]
    assert model.predict_proba(dev.path).max() < 0.95
    with pytest.raises(SercoreError, match="get_state"):
        model.save(tmp_path / "model")


def test_network_model_reproduces_its_card_without_an_encoder(train, clips):
    result = train("--system", "phoneme-cnn", "--seed", "3")
    assert "Skipped 1 unlabelled clip(s): phoneme-cnn cannot use them" in result.stderr
    assert "on 8 clips. Protocol: evaluation on the dev split" in result.stdout
    files = sorted(path.name for path in Path("model").iterdir())
    assert files == ["README.md", "model.json", "weights.safetensors"]
    description, card = json.loads(Path("model/model.json").read_text()), Path("model/README.md")
    assert description["system"]["values"]["vocabulary"] == []
    assert isinstance(description["system"]["settings"]["committee"], list)
    for phrase in ("without transcripts", "seed 3", "7 clips from 2 speakers", "UA, sex female"):
        assert phrase in card.read_text()

    model, dev = Recogniser.load("model"), clips.query("split == 'dev'")
    labels, measured = model.label(dev.path), description["card"]["measured"]
    assert np.mean(labels.predicted.to_numpy() == dev.emotion) == measured["WA"]["value"]
    assert labels.ambiguous.mean() == measured["share_ambiguous"]
    assert model.get_params()["system"] == "phoneme-cnn"

    description["system"]["name"] = "mine"
    Path("model/model.json").write_text(json.dumps(description))
    with pytest.raises(SercoreError, match="Pass its factory"):
        Recogniser.load("model")
    loaded = Recogniser.load("model", system=SYSTEMS["phoneme-cnn"].factory)
    pd.testing.assert_frame_equal(loaded.label(dev.path), labels)


def test_train_reports_the_pool_or_refuses_it(train, pool_paths):
    options = [word for path in pool_paths for word in ("--unlabelled", path)]
    assert "cannot use unlabelled audio" in train("--system", "recurrent", *options).stderr
    assert not Path("model").exists()
    result = train("--system", "mcil", "-p", "committee", "resnet18,mobilenet_v2", *options)
    pool = Recogniser.load("model").model.card["pool"]
    assert pool["clip_count"] == len(pool_paths) + 1
    for text in (result.stdout, Path("model/README.md").read_text()):
        assert f"was {'used' if pool['is_used'] else 'not used'}:" in text
        assert (
            f"{pool['supervised_ua']:.1%} without it and {pool['semi_supervised_ua']:.1%}" in text
        )
        assert "model-labelled" in text


@pytest.mark.parametrize(
    ("name", "classes", "tolerance"),
    [
        ("format-2", ["angry", "sad"], 0.12),
        ("format-3", ["angry", "neutral", "sad"], 0.05),
        ("format-4", ["angry", "neutral", "sad"], 0.12),
    ],
)
def test_stored_model_reproduces_its_predictions(synthetic, name, classes, tolerance):
    expected = pd.read_csv(FIXTURES / name / "model-predictions.csv")
    model = Recogniser.load(FIXTURES / name / "model")
    assert model.classes_.tolist() == classes
    actual = model.predict_proba(synthetic.set_index("clip").path[expected["clip"]])
    np.testing.assert_allclose(
        actual, select_emotion_columns(expected, "p")[model.classes_], atol=tolerance
    )


def test_probe_can_be_pickled_after_predicting(clips):
    model = Recogniser.load(FIXTURES / "format-2/model")
    expected = model.predict_proba(clips.path[0])
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(restored.predict_proba(clips.path[0]), expected, atol=1e-6)


def test_loaded_settings_do_not_override_targets_parameter(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-3/model", tmp_path / "model")
    path = directory / "model.json"
    path.write_text(path.read_text().replace('"targets": "labels"', '"targets": "votes"'))
    model = Recogniser.load(directory)
    assert model._make_trainer().settings.targets == "votes"
    assert model.set_params(targets="labels")._make_trainer().settings.targets == "labels"


def test_predict_with_a_probe_imports_no_training_code(clips):
    script = (
        "import sys; from sercore.cli import main; main(sys.argv[1:], standalone_mode=False); "
        "print(*sys.modules, file=sys.stderr)"
    )
    command = [sys.executable, "-c", script, "predict", FIXTURES / "format-2/model", clips.path[0]]
    modules = set(
        subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    )
    assert "sercore.inference.predictor" in modules
    if sys.version_info >= (3, 15):  # Earlier versions ignore `__lazy_modules__`.
        assert not modules & {"sklearn", "transformers", "sercore.training", "sercore.config"}


@pytest.mark.parametrize("system", ["whisper-tiny:1", "recurrent"])
def test_ties_are_trained_on_with_vote_targets_and_not_scored(clips, system):
    table = clips[["clip", "path", "speaker", "emotion", "audio", "duration"]]
    table = table.assign(votes_sad=1 + (table.emotion == "sad"), votes_angry=1)
    table = table.assign(emotion=table.emotion.where(table.speaker.duplicated()))
    card = Recogniser(system, profile="smoke", targets="votes").fit_corpus(table).model.card
    expected_counts = (16, 3) if system == "recurrent" else (20, 15)
    assert (card["training"]["clips"], card["measured"]["clips"]) == expected_counts
    assert not {"pool", "skipped_unlabelled_clips"} & set(card)
