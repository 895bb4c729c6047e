"""Files in format 1, exactly as sercore 0.1.0 stored them, still open. Never regenerate them.

Only figures, cell outputs and machine paths were removed. Their records have no checksums.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

from sercore import SercoreError, load_corpus, widgets
from sercore.cli import repeat
from sercore.cli.notebooks import find_notebook
from sercore.corpora import compute_fingerprint
from sercore.metrics import compute_scores
from sercore.results.reader import find_runs
from sercore.tables import read_stored
from tests.cli.helpers import invoke_command, read_files
from tests.results.test_run_directory import start_run

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def write_sawtooth_corpus(directory):
    """Write the corpus of the stored corrections. Integer samples are equal on every platform."""
    for index in range(2):
        samples = (np.arange(16_000) % (80 + index) * 200 - 8000).astype(np.int16)
        soundfile.write(directory / f"{index}.wav", samples, 16_000)
    (directory / "clips.csv").write_text("path,speaker,emotion\n0.wav,a,sad\n1.wav,b,angry\n")
    return directory / "clips.csv"


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    monkeypatch.setenv("SERCORE_HEADLESS", "1")


@pytest.fixture
def point():
    (directory,) = Path("sweep").iterdir()
    return directory


def test_report_reproduces_stored_scores():
    assert invoke_command("report", "run").exit_code == 0
    leaderboard = pd.read_csv("run/report-files/leaderboard.csv").set_index("system")
    assert len(leaderboard) == len([*Path("run/figures/results/synthetic").iterdir()])
    stored = pd.read_csv("run/figures/tables/synthetic/emoception-scores.csv", index_col=[0, 1])
    expected = stored.loc["model 2, MFSC", "UA"].tolist()
    assert leaderboard.loc["emoception-2-mfsc", ["UA", "UA_low", "UA_high"]].tolist() == expected


def test_explorer_opens_run_with_embeddings_and_audio(synthetic):
    selection = widgets.Selection("run", model="emoception-2-mfsc", clips=synthetic)
    widgets.Explorer(selection, "new-corrections.csv")
    result = selection.result
    assert (
        len(result.get_array("embeddings"))
        == len(result.get_array("saliency"))
        == len(result.table)
    )
    assert result.get_array("saliency").ndim == 3
    assert result.feature_settings.frames == 32
    assert all(Path(path).is_file() for path in selection.frame.path)


def test_point_opens_and_sweep_leaves_it_unchanged(point):
    assert invoke_command("report", "sweep").exit_code == 0
    assert pd.read_csv("sweep/report-files/leaderboard.csv").system.tolist() == ["listeners"]
    assert len(widgets.Selection("sweep").frame) == 60
    files = read_files(Path("sweep"))
    message = invoke_command("sweep", "grid.toml", "--out", "sweep").stderr
    assert f"{point} cannot be reused: its point.json does not record" in message
    assert read_files(Path("sweep")) == files


def test_point_repeats_once_imports_are_updated(point):
    result = invoke_command("repeat", point, "--out", "failed")
    assert result.exit_code == 1
    assert "No module named 'sercore.runs'" in result.stderr
    assert '"Moved imports" in sercore\'s CHANGELOG.md' in result.stderr

    path = point / "listeners.ipynb"
    path.write_text(
        path.read_text()
        .replace("sercore.runs", "sercore.results.run")
        .replace("by_emotion", "select_emotion_columns")
        .replace("predictions_table", "make_predictions_table")
    )
    result = invoke_command("repeat", point, "--out", "again")
    assert "1 of 1 predictions tables are identical" in result.stdout, result.output


def test_member_and_stage_are_migrated_from_file_names():
    stages = find_runs("run")[0].results["encoders-mcil-whisper-tiny-1"]
    assert stages["before"].key == ("encoders-mcil", "whisper-tiny-1", "before")
    assert len(stages["after"].voters) == 2


def test_evaluation_opens_and_can_be_rerun(synthetic):
    assert invoke_command("report", "evaluation").exit_code == 0
    leaderboard = pd.read_csv("evaluation/report-files/leaderboard.csv")
    assert leaderboard[["system", "clips"]].to_numpy().tolist() == [["whisper-tiny:1", 480]]
    widgets.Explorer(widgets.Selection("evaluation"), "new-corrections.csv")
    assert Path(widgets.Selection("evaluation", clips=synthetic).frame.path[0]).is_file()

    # Synthetic audio is not bit-identical across platforms, so neither is its fingerprint.
    path = Path("evaluation/metrics.json")
    inputs = json.loads(path.read_text())["inputs"]
    path.write_text(path.read_text().replace(inputs["fingerprint"], compute_fingerprint(synthetic)))
    arguments = "synthetic", "--system", inputs["system"], "--out", "evaluation"
    assert invoke_command("evaluate", *arguments).exit_code == 0
    expected = inputs | {"fingerprint": compute_fingerprint(synthetic)}
    assert json.loads(path.read_text())["inputs"] == expected
    assert Path(widgets.Selection("evaluation").frame.path[0]).is_file()


@pytest.mark.parametrize("is_edited", [False, True])
def test_repeat_replaces_only_unedited_released_notebook(monkeypatch, is_edited):
    executed, sources = Path("run/05_emoception.ipynb").absolute(), []
    shutil.copy(executed.name, executed)
    if is_edited:
        executed.write_text(executed.read_text().replace("plots.use_style()", "pass"))

    def record_sources(notebooks, *, out, **options):
        sources.extend(notebooks)
        return out, 0

    monkeypatch.setattr(repeat, "run_notebooks", record_sources)
    assert invoke_command("repeat", "run", "--out", "again").exit_code == 0
    assert sources == [executed if is_edited else find_notebook("05")]


def test_run_with_different_settings_is_refused():
    with pytest.raises(SercoreError, match="seed is 0 there, not 1"):
        start_run("run", seed=1)


@pytest.mark.parametrize(
    "pattern",
    [
        "run/figures/results/synthetic/best.csv",
        "run/figures/results/synthetic/emoception-2-mfsc.csv",
        "run/figures/results/synthetic/encoders-mcil-whisper-tiny-1-after.csv",
        "run/embeddings/synthetic/emoception-1-mfcc.safetensors",
        "run/clips/synthetic/06_speech_encoders.csv",
        "run/records/05_emoception.json",
        "sweep/*/point.json",
        "evaluation/predictions.csv",
    ],
)
@pytest.mark.parametrize("damage", ["missing", "empty", "cut in a row", "cut after a row"])
def test_damage_is_detected_without_checksums(pattern, damage):
    (path,) = Path().glob(pattern)
    content = path.read_bytes()
    lengths = {"cut in a row": -3, "cut after a row": content.rfind(b"\n", 0, -1) + 1}
    path.write_bytes(content[: lengths.get(damage, 0)])
    if damage == "missing":
        path.unlink()
    with pytest.raises(SercoreError, match=f"damaged run: .*{path.name}"):
        find_runs(".")


def test_truncated_metrics_are_detected_without_record():
    Path("evaluation/metrics.json").write_text('{"format": 1, "inp')
    with pytest.raises(SercoreError, match=r"metrics\.json is truncated"):
        find_runs(".")


def test_stored_metrics_match_predictions_and_are_not_overwritten():
    record = json.loads(Path("evaluation/metrics.json").read_text())
    computed = compute_scores(read_stored(Path("evaluation/predictions.csv")))
    for metric in ("UA", "WA", "F1"):
        assert computed.loc[metric].to_dict() == pytest.approx(record[metric])
    files = read_files(Path("evaluation"))
    result = invoke_command("evaluate", "synthetic", "--system", "fast", "--out", "evaluation")
    assert (result.exit_code, read_files(Path("evaluation"))) == (1, files)


def test_stored_corrections_apply_by_clip_id_and_audio_hash(tmp_path):
    assert pd.read_csv("corrections.csv").audio.notna().all()
    clips = load_corpus(write_sawtooth_corpus(tmp_path), corrections="corrections.csv")
    assert clips.emotion.tolist() == ["angry", "sad"]
