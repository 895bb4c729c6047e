"""`evaluate` and `train`: the split column, and checks of `--out` that precede any training."""

import json
import os
from pathlib import Path

import pytest

from sercore.inference.fitting import Trainer
from sercore.tables import read_stored
from sercore.utils.paths import lock_output_directory
from tests.cli.helpers import invoke_command


@pytest.fixture(autouse=True)
def _write_corpus(synthetic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clips = synthetic[synthetic.emotion.isin(["angry", "sad"]) & (synthetic.speaker <= "04")]
    clips = clips.groupby(["speaker", "emotion"]).head(2)[["path", "emotion", "speaker"]]
    splits = clips.speaker.map({"01": "Train", "02": "Train", "03": "Development", "04": "Test"})
    clips.assign(split=splits).to_csv("split.csv", index=False)


@pytest.fixture
def _forbid_training(monkeypatch):
    def fail_test(*args, **kwargs):
        pytest.fail("Training started before --out was refused.")

    monkeypatch.setattr("sercore.cli.evaluate.cross_validate", fail_test)
    monkeypatch.setattr(Trainer, "fit_model", fail_test)


def invoke_on_corpus(command, out):
    return invoke_command(command, "split.csv", "--system", "whisper-tiny", "--out", out)


def test_evaluate_tests_only_test_split_and_names_protocol():
    result = invoke_on_corpus("evaluate", "scores")
    protocol = "tested on the test rows of the split column, speaker-independent"
    assert protocol in result.stdout
    assert json.loads(Path("scores/metrics.json").read_text())["protocol"] == protocol
    assert read_stored(Path("scores/predictions.csv")).speaker.tolist() == ["04"] * 4


def test_train_excludes_test_split_and_reports_it():
    result = invoke_on_corpus("train", "model")
    assert "Not trained on the 4 clips of the test split" in result.stdout
    assert "on 4 clips. Protocol: evaluation on the dev split" in result.stdout
    assert "8 clips from 2 speakers" in Path("model/README.md").read_text()


@pytest.mark.usefixtures("_forbid_training")
@pytest.mark.parametrize("command", ["evaluate", "train"])
@pytest.mark.parametrize(
    "out", ["split.csv", "split.csv/out", "dangling", "x" * 300, "read-only/out"]
)
def test_unwritable_output_directory_is_refused_before_training(command, out):
    Path("dangling").symlink_to("missing/target")
    Path("read-only").mkdir(mode=0o555)
    if out == "read-only/out" and os.access("read-only", os.W_OK):
        pytest.skip("This user can write to read-only directories.")
    result = invoke_on_corpus(command, out)
    assert result.exit_code in (1, 2)
    assert out in result.stderr


@pytest.mark.usefixtures("_forbid_training")
def test_train_refuses_non_empty_output_directory():
    Path("model/notes").mkdir(parents=True)
    assert "not empty" in invoke_on_corpus("train", "model").stderr


@pytest.mark.usefixtures("_forbid_training")
@pytest.mark.parametrize("command", ["evaluate", "train"])
def test_locked_output_directory_is_refused(command):
    with lock_output_directory(Path("out")):
        assert "Another run is writing" in invoke_on_corpus(command, "out").stderr
