"""The output of `sercore evaluate` is read and protected like that of a notebook."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from sercore import SercoreError, widgets
from sercore.results.reader import find_runs
from sercore.results.run import Run
from sercore.tables import read_stored
from tests.cli.helpers import invoke_command, read_files

SYSTEM = "whisper-tiny:1"
RECORD = "records/sercore-evaluate.json"


@pytest.fixture(scope="module")
def manifest(synthetic, tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "small.csv"
    clips = synthetic[synthetic.emotion.isin(["angry", "sad"]) & (synthetic.speaker <= "05")]
    clips.groupby(["speaker", "emotion"]).head(2)[["path", "emotion", "speaker"]].to_csv(
        path, index=False
    )
    return path


@pytest.fixture(scope="module")
def complete_evaluation(manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("evaluation")
    result = invoke_command("evaluate", manifest, "--system", SYSTEM, "--out", out)
    assert result.exit_code == 0, result.output
    return out


@pytest.fixture
def out(complete_evaluation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERCORE_HEADLESS", "1")
    return shutil.copytree(complete_evaluation, tmp_path / "runs" / "probe")


@pytest.mark.parametrize("run_directory", ["runs/notebook", "runs/probe", "runs"])
def test_report_ranks_evaluation_with_notebook_results(out, manifest, run_directory):
    run = Run("custom", corpus=manifest, profile="quick", out=run_directory)
    run.save_predictions(read_stored(out / "predictions.csv").assign(predicted="sad"), "constant")
    assert invoke_command("report", "runs").exit_code == 0
    leaderboard = pd.read_csv("runs/report-files/leaderboard.csv").set_index("system")
    assert leaderboard.test.to_dict() == {SYSTEM: 1, "constant": 1}
    expected = json.loads((out / "metrics.json").read_text())["UA"]["value"]
    assert leaderboard.UA[SYSTEM] == pytest.approx(expected, abs=1e-4)
    assert invoke_command("evaluate", manifest, "--system", SYSTEM, "--out", out).exit_code == 0


def test_explorer_opens_evaluation_with_audio(out):
    for directory in (out, out.parent):
        selection = widgets.Selection(directory, model=SYSTEM)
        widgets.Explorer(selection, "corrections.csv")
        assert [Path(path).is_file() for path in selection.frame.path] == [True] * 20


def test_evaluate_refuses_directory_of_another_system(out, manifest):
    files = read_files(out)
    result = invoke_command("evaluate", manifest, "--system", "whisper-tiny:2", "--out", out)
    assert "system is 'whisper-tiny:1' there, not 'whisper-tiny:2'" in result.stderr
    assert read_files(out) == files


@pytest.mark.parametrize("name", ["metrics.json", "predictions.csv", "predictions.csv/notes"])
def test_evaluate_never_overwrites_user_file(out, manifest, name):
    path = out.with_name("user") / name
    path.parent.mkdir(parents=True)
    path.write_text('{"accuracy": 0.5}')
    result = invoke_command("evaluate", manifest, "--system", SYSTEM, "--out", "runs/user")
    assert "not overwritten" in result.stderr
    assert list(read_files(out.with_name("user"))) == [path]
    assert len(find_runs("runs")) == 1


@pytest.mark.parametrize(
    "name", ["metrics.json", "predictions.csv", "clips/small/sercore-evaluate.csv", RECORD]
)
def test_truncated_evaluation_is_refused(out, name):
    content = (out / name).read_bytes()
    (out / name).write_bytes(content[: content.rfind(b"\n", 0, -1) + 1])
    with pytest.raises(SercoreError, match=f"damaged run: .*{Path(name).name}"):
        find_runs(out)


@pytest.mark.parametrize("name", ["metrics.json", "predictions.csv"])
def test_interrupted_evaluation_can_be_rerun(out, manifest, name):
    (out / name).unlink()
    with pytest.raises(SercoreError, match=f"{name} is missing"):
        find_runs(out)
    assert invoke_command("evaluate", manifest, "--system", SYSTEM, "--out", out).exit_code == 0
    assert len(find_runs(out)) == 1
