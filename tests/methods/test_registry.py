"""Every registered system learns, follows its paper's protocol, and survives saving."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

from sercore import SercoreError
from sercore.audio import load_audio
from sercore.cli import main
from sercore.config import resolve_settings
from sercore.evaluation import cross_validate, evaluate_systems
from sercore.methods.experiment import Experiment
from sercore.methods.phoneme_system import append_symbols, tokenise_transcripts
from sercore.methods.registry import SYSTEMS, get_system_spec, make_existence_targets
from sercore.methods.system import System
from sercore.metrics import compute_scores
from sercore.tables import select_emotion_columns

CPU = torch.device("cpu")
SETTINGS = resolve_settings(
    "quick", mcil_folds=1, emoception_folds=1, spectrogram_frames=32, bands=40, hop=1024, frames=25,
    committee="resnet18,mobilenet_v2", precise_epochs=3, interaction_epochs=1, epochs=4,
    batch_size=16, rival_epochs=8,
)  # fmt: skip
NAMES = [*(name for name, spec in SYSTEMS.items() if spec.paper), "whisper-tiny:1,whisper-tiny:2-2"]
NAMES.remove("emoception-distilled")  # test_distillation.py covers it, on fewer clips.


@pytest.fixture(scope="module")
def experiment(synthetic):
    return Experiment(synthetic.assign(text="one transcript"), SETTINGS, "synthetic", CPU)


@pytest.mark.parametrize("name", NAMES)
def test_system_learns_and_predicts_equally_after_save_and_load(
    name, experiment, tmp_path, monkeypatch
):
    spec = get_system_spec(name)
    system = spec.create(experiment)
    result = cross_validate(system, system.make_folds()[:1], return_systems=True)
    test = experiment.splits[0].d3 if spec.paper == "mcil" else experiment.folds[0].test
    assert result.predictions["clip"].tolist() == test["clip"].tolist()
    assert compute_scores(result.predictions).at["UA", "value"] > 0.35  # Chance is 0.2.
    assert ("auxiliary_neutral" in result.predictions) == name.startswith("emoception-2")

    result.systems[0].save(tmp_path / "saved")
    unrelated = dataclasses.replace(experiment, settings=resolve_settings("smoke"))
    loaded = spec.create(unrelated).load(tmp_path / "saved")
    expected = select_emotion_columns(result.predictions, "p")[:5]
    assert loaded.emotions == list(expected)
    np.testing.assert_allclose(loaded.predict_proba(test[:5]), expected, atol=0.02)
    with pytest.raises(SercoreError, match="not empty"):
        loaded.save(tmp_path / "saved")

    assert system.uses_pool == (name in ("mcil", "majority-voting", "tri-training"))
    if spec.paper:
        clips = test[:3].drop(columns="text")
        waveforms = [load_audio(path, sample_rate=16000) for path in clips.path]
        expected = loaded.predict_proba(clips) if name == "phoneme-cnn" else expected[:3]
        monkeypatch.setenv("SERCORE_CACHE", str(tmp_path / "cache"))
        np.testing.assert_allclose(loaded.predict_waveform_proba(waveforms), expected, atol=0.02)
        assert loaded.predict_waveform_proba([]).shape == (0, len(loaded.emotions))
        assert not any(tmp_path.glob("cache/*"))


@pytest.mark.parametrize("text", ["", np.nan])
def test_phoneme_cnn_trains_on_empty_transcripts(text, synthetic):
    experiment = Experiment(synthetic.assign(text=text), SETTINGS, device="cpu")
    predictions = cross_validate(SYSTEMS["phoneme-cnn"].create(experiment)).predictions
    assert compute_scores(predictions).at["UA", "value"] > 0.35


def test_load_rejects_the_state_of_another_system(experiment, tmp_path):
    cross_validate(SYSTEMS["recurrent"].create(experiment), return_systems=True).systems[0].save(
        tmp_path / "saved"
    )
    for name in ("cnn-lstm", "mcil", "whisper-tiny:1"):
        with pytest.raises(SercoreError, match="Cannot load"):
            get_system_spec(name).create(experiment).load(tmp_path / "saved")


def test_user_system_is_cross_validated_without_seeing_test_clips(experiment):
    class ClassPriors(System):
        def fit(self, fold):
            assert fold.test.empty
            self.priors = fold.training.emotion.value_counts(normalize=True)[fold.emotions]
            return self

        def predict_proba(self, clips):
            return np.tile(self.priors, (len(clips), 1))

    predictions = cross_validate(ClassPriors(experiment)).predictions
    assert sorted(predictions["clip"]) == sorted(experiment.clips["clip"])
    assert compute_scores(predictions).at["UA", "value"] == pytest.approx(0.2)


def test_phoneme_cnn_learns_from_phonemes_alone(synthetic):
    phonemes = synthetic.emotion.map(lambda emotion: " ".join(emotion.upper()))
    clips = synthetic.assign(path=synthetic.path[0], phonemes=phonemes)
    experiment = Experiment(clips, dataclasses.replace(SETTINGS, epochs=8), "", CPU)
    predictions = cross_validate(SYSTEMS["phoneme-cnn"].create(experiment)).predictions
    assert compute_scores(predictions).at["UA", "value"] > 0.9


def test_symbol_ids_are_padded_and_never_truncated():
    transcripts = tokenise_transcripts(pd.DataFrame({"text": ["Abba", None, "bz"]}))
    features = append_symbols(np.ones((3, 1, 3), np.float32), transcripts, ["b", "a"])
    expected = [[[2, 1, 0], [1, 2, 0]], [[0, 0, 0]], [[1, 0, 0]]]
    assert [windows[:, -1].tolist() for windows in features] == expected


@pytest.mark.parametrize(
    ("name", "annotation"), [("emotion-existence", "vote"), ("phoneme-cnn", "text")]
)
def test_missing_annotation_is_named(name, annotation, synthetic, capsys):
    experiment = Experiment(synthetic[["clip", "speaker", "emotion"]], SETTINGS, "", CPU)
    with pytest.raises(SercoreError, match=annotation):
        SYSTEMS[name].create(experiment)
    assert evaluate_systems([name], experiment, [0]) == {}
    assert annotation in capsys.readouterr().err


def test_existence_targets_include_every_voted_class():
    clips = pd.DataFrame({"emotion": [*"ac"], "votes_a": [3, 0], "votes_b": [1, 0], "votes_z": 1})
    assert make_existence_targets(clips, [*"abc"]).tolist() == [[1, 1, 0], [0, 0, 1]]


def test_evaluate_command_runs_a_baseline_and_refuses_another_seed(tmp_path):
    def invoke_evaluate(*options):
        arguments = ["evaluate", "synthetic", "--profile", "smoke", "--out", str(tmp_path)]
        return CliRunner().invoke(main, [*arguments, *options])

    assert (
        "on D3's ambiguous clips, profile smoke" in invoke_evaluate("--system", "capsules").output
    )
    record = json.loads((tmp_path / "metrics.json").read_text())
    scores = compute_scores(pd.read_csv(tmp_path / "predictions.csv"))
    assert record["UA"]["value"] == scores.at["UA", "value"]
    assert "Choose another" in invoke_evaluate("--system", "capsules", "--seed", "1").output
    assert "--profile" in invoke_evaluate("--system", "fast").output


@pytest.mark.parametrize("name", ["mcl", "emoception-2", "whisper-tiny,fats", "mcil-adapted"])
def test_misspelt_system_is_refused_with_the_registry_names(name):
    with pytest.raises(SercoreError, match=r"Unknown system .* mcil, .*whisper-tiny"):
        get_system_spec(name)
