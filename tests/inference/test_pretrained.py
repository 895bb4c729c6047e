"""The model in the package, distance scaling and speaker enrolment."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from click.testing import CliRunner

from sercore import Recogniser, SercoreError, load_corpus
from sercore.cli import main
from sercore.corpora import is_installed
from sercore.methods.model_directory import PRETRAINED_DIRECTORY, load_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROBE = FIXTURES / "format-4" / "model"


@pytest.fixture(scope="module")
def probe():
    return Recogniser.load(PROBE)


@pytest.fixture(scope="module")
def speaker_clips(synthetic):
    return synthetic.query("speaker == '12'").groupby("emotion").head(2)


def get_neutral_paths(clips):
    return clips.path[clips.emotion == "neutral"].tolist()


def test_pretrained_model_is_small_and_credits_its_data():
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) < 5e6
    card = (PRETRAINED_DIRECTORY / "README.md").read_text(encoding="utf-8")
    assert all(text in card for text in ("CREMA-D", "ODbL", "EmoDB", "Burkhardt", "sex female"))
    assert "RAVDESS" not in card


@pytest.mark.skipif(not is_installed("ravdess"), reason="RAVDESS is not installed")
def test_pretrained_command_labels_a_corpus_that_it_was_not_trained_on():
    clips = load_corpus("ravdess", classes="angry,happy,neutral,sad")
    clips = clips.groupby("emotion").sample(10, random_state=0)
    result = CliRunner().invoke(main, ["predict", "pretrained", *clips.path])
    labels = pd.read_csv(io.StringIO(result.stdout))
    assert (labels.predicted == clips.emotion.to_numpy()).mean() > 0.5  # Chance is 0.25.


def test_local_model_named_pretrained_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pretrained").mkdir()
    assert load_model(Path("pretrained")).encoders == load_model(PRETRAINED_DIRECTORY).encoders
    shutil.copytree(PROBE, tmp_path / "pretrained", dirs_exist_ok=True)
    assert load_model(Path("pretrained")).encoders == load_model(PROBE).encoders


def test_logits_do_not_grow_with_distance(probe):
    head = probe.model.heads["wide"]
    clips = [
        {
            part: mean + distance * scale * np.sign(head.weights[0][part][..., 0]) / mean.size**0.5
            for part, (mean, scale) in head.moments[0].items()
        }
        for distance in (1, 100)
    ]
    near, far = head.compute_probabilities([clips])
    assert np.ptp(np.log(far)) < 2 * np.ptp(np.log(near))  # Unscaled, the ratio is near 100.


def test_enrolment_subtracts_the_shrunk_neutral_offset(probe, speaker_clips):
    neutral = get_neutral_paths(speaker_clips)
    before = probe.predict_proba(speaker_clips.path)
    enrolled = probe.enrol(neutral)
    offset = enrolled.predictor_.speaker_offset
    np.testing.assert_allclose(probe.predict_proba(speaker_clips.path), before)

    # Each clip's log odds change by the same offset, divided by its distance.
    changes = np.diff(np.log(before / enrolled.predict_proba(speaker_clips.path)))
    order = [*map(probe.model.emotions.index, probe.classes_)]
    ratios = changes / np.diff(offset[order])
    np.testing.assert_allclose(ratios[:, 0], ratios[:, 1], atol=1e-6)
    assert ((ratios > 0) & (ratios < 1 + 1e-6)).all()

    distances = 1 / ratios[(speaker_clips.emotion == "neutral").to_numpy(), :1]
    logits = np.log(probe.predict_proba(neutral)) * distances
    reference = np.array(probe.model.neutral_logits["wide"])[order]
    expected = 0.5 * 2 / 3 * (logits.mean(axis=0) - 0.5 * reference)
    np.testing.assert_allclose(np.diff(offset[order]), np.diff(expected), atol=1e-3)

    arguments = [f"--neutral={path}" for path in neutral]
    result = CliRunner().invoke(main, ["predict", str(PROBE), neutral[0], *arguments])
    printed = pd.read_csv(io.StringIO(result.stdout)).p_neutral[0]
    assert printed == pytest.approx(enrolled.label(neutral[0]).p_neutral[0], abs=1e-5)


def test_enrolment_refuses_unsuitable_input(probe, speaker_clips):
    neutral = get_neutral_paths(speaker_clips)
    with pytest.raises(SercoreError, match="None of the 1 neutral recording"):
        probe.enrol(np.zeros(16000), sample_rate=16000)
    with pytest.raises(SercoreError, match="requires a linear probe with a neutral class"):
        Recogniser.load(FIXTURES / "format-2" / "model").enrol(neutral)
    turns = pd.DataFrame({"start": [0, 0.01], "end": 1.0, "speaker": ["a", "b"]})
    with pytest.raises(SercoreError, match="has several speakers"):
        probe.enrol(neutral).label(neutral[0], segments=turns)


@pytest.mark.parametrize("fault", ["zero scale", "shape", "missing", "neutral_logits"])
def test_damaged_moments_and_neutral_logits_are_refused(tmp_path, fault):
    directory = shutil.copytree(PROBE, tmp_path / "model")
    tensors = safetensors.numpy.load_file(directory / "head.safetensors")
    description = json.loads((directory / "model.json").read_bytes())
    moments = tensors.pop("wide.0.inner.moments")
    if fault != "missing":
        damaged = {"zero scale": 0 * moments, "shape": moments[..., 1:].copy()}
        tensors["wide.0.inner.moments"] = damaged.get(fault, moments)
    if fault == "neutral_logits":
        description["neutral_logits"]["wide"].pop()
    safetensors.numpy.save_file(tensors, directory / "head.safetensors")
    (directory / "model.json").write_text(json.dumps(description))
    with pytest.raises(SercoreError, match="is not a readable sercore model"):
        load_model(directory)
