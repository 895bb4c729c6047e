"""A run directory holds one configuration's results, and is opened only if it is complete."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, widgets
from sercore.results.reader import find_runs
from sercore.results.records import ResultKey
from sercore.results.run import Run, create_run_directory
from sercore.tables import make_predictions_table, sort_emotions
from sercore.utils.paths import lock_output_directory
from tests.cli.helpers import invoke_command, read_files, write_notebook

HOLD_CLAIM = """
import pathlib, sys
from sercore.results.compatibility import claim_directory
lock = claim_directory(pathlib.Path(sys.argv[1]), "first", {"seed": 1})
print("claimed", flush=True)
sys.stdin.read()
"""
RESULT_FILES = [
    "figures/results/synthetic/system.csv",
    "figures/tables/synthetic/scores.csv",
    "embeddings/synthetic/system.safetensors",
    "clips/synthetic/first.csv",
    "records/first.json",
]


def start_run(out, notebook="first", **changes):
    return Run(notebook, **{"corpus": "synthetic", "profile": "smoke", "out": out} | changes)


def save_results(run, system="system", **key):
    emotions = sort_emotions(run.clips.emotion)
    probabilities = np.random.default_rng(0).dirichlet(np.ones(len(emotions)), len(run.clips))
    table = make_predictions_table(run.clips, probabilities, emotions, fold=1)
    run.save_predictions(table, system, embeddings=probabilities, **key)
    run.save_table(pd.DataFrame({"UA": [0.5, 0.6]}), "scores")


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERCORE_HEADLESS", "1")


@pytest.fixture(scope="module")
def complete_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("complete")
    save_results(start_run(out, seed=1, width=0.5, epochs=2, studies="cost"))
    return out


@pytest.fixture
def out(complete_run, tmp_path):
    return shutil.copytree(complete_run, tmp_path / "runs" / "copy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"profile": "quick"}, "profile is 'smoke' there, not 'quick'"),
        ({"seed": 0}, "seed is 1 there, not 0"),
        ({"epochs": None}, "epochs is 2 there, not 1"),
        ({"share_speakers": True}, "share_speakers is False there, not True"),
        ({"corpus": "other.csv"}, "corpus is 'synthetic' there, not 'other'"),
        ({"corpus": "synthetic.csv"}, "audio, labels or corrections differ"),
    ],
)
def test_notebook_with_different_inputs_is_refused(out, synthetic, changes, message):
    for name in ("other.csv", "synthetic.csv"):
        synthetic[["path", "speaker", "emotion"]][::7].to_csv(name, index=False)
    files = read_files(out)
    with pytest.raises(SercoreError, match=message):
        start_run(out, "second", **changes)
    assert read_files(out) == files


def test_compatible_notebooks_and_reruns_share_directory(out):
    save_results(start_run(out, "unseeded", studies="flip"), "other")
    rerun = start_run(out, seed=1, width=0.5, epochs=2, studies="cost")
    rerun.save_table(pd.DataFrame({"UA": [0.7]}), "scores")  # Interrupted before its predictions.
    assert list(find_runs(out)[0].results) == ["other", "system"]


@pytest.mark.parametrize(
    ("key", "stem", "model"),
    [
        (ResultKey("mcil", "resnet34", "before"), "mcil-resnet34-before", "mcil-resnet34"),
        (ResultKey("mcil", "majority", "after"), "mcil-majority-after", "mcil-majority"),
        (
            ResultKey("encoders-mcil", "a:2", "after"),
            "encoders-mcil-a-2-after",
            "encoders-mcil-a-2",
        ),
        (ResultKey("mcil", stage="before"), "mcil-baseline", "mcil"),
        (ResultKey("mcil", stage="after"), "mcil", "mcil"),
        (ResultKey("mcil-x-after"), "mcil-x-after", "mcil-x-after"),
    ],
)
def test_system_member_and_stage_are_read_from_record(tmp_path, key, stem, model):
    run = start_run(tmp_path)
    save_results(run, **key._asdict())
    result = find_runs(tmp_path)[0].results[model][key.stage or ""]
    assert (result.key, result.path.stem) == (key, stem)
    assert run.load_predictions(**key._asdict()).equals(result.predictions)
    assert run.get_stored_settings(**key._asdict()) == run.settings


def test_invalid_stage_and_colliding_file_names_are_refused(tmp_path):
    run = start_run(tmp_path)
    save_results(run, "mcil", member="x", stage="after")
    with pytest.raises(SercoreError, match=r"share mcil-x-after\.csv"):
        save_results(run, "mcil-x-after")
    with pytest.raises(SercoreError, match="Unknown stage"):
        save_results(run, "mcil", stage="final")


def test_record_identifies_the_unlabelled_pool(tmp_path, synthetic):
    synthetic.query("speaker <= '04'").to_csv(tmp_path / "corpus.csv")
    pools = []
    for start in (0, 1):
        run = start_run(tmp_path / str(start), corpus=tmp_path / "corpus.csv")
        run.append_pool(synthetic.query("speaker == '10'").path.tolist()[start : start + 3])
        save_results(run)
        pools.append(json.loads((run.directory / "records/first.json").read_text())["pool"])
    assert [pool["clip_count"] for pool in pools] == [3, 3]
    assert pools[0]["fingerprint"] != pools[1]["fingerprint"]


def test_disabled_ablation_is_logged(tmp_path, capsys):
    assert not start_run(tmp_path, studies="none").has_study("cost")
    assert 'Skipped: set studies = "cost" or "all"' in capsys.readouterr().err


def test_stored_predictions_have_their_settings_and_checksum(out):
    reader = start_run(out, "reader")
    assert reader.get_stored_settings("system").width == 0.5 != reader.settings.width
    assert reader.get_stored_settings("absent") is None
    (out / RESULT_FILES[0]).write_text("clip\n")
    with pytest.raises(SercoreError, match=r"system\.csv"):
        reader.load_predictions("system")


def test_second_incompatible_run_in_process_cannot_write(tmp_path):
    first, second = (start_run(tmp_path, seed=seed) for seed in (0, 1))
    save_results(first)
    with pytest.raises(SercoreError, match="seed is 0 there"):
        save_results(second)


def test_running_process_excludes_conflicting_runs(tmp_path):
    command = [sys.executable, "-c", HOLD_CLAIM, str(tmp_path)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **options) as holder:
        assert holder.stdout.readline().strip() == b"claimed"
        for notebook, seed in [("first", 1), ("second", 2)]:
            with pytest.raises(SercoreError, match="Another process is running first"):
                start_run(tmp_path, notebook, seed=seed)
        start_run(tmp_path, "second", seed=1)
        holder.kill()
    save_results(start_run(tmp_path, seed=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--profile", "quick", "-p", "seed", "1"], "profile is 'smoke' there"),
        ([], "seed is 1 there, not 0"),
        (["-p", "seed", "1"], "epochs is 2 there, not 3"),
        (["--out", "second.ipynb/out"], "second.ipynb is not a directory"),
    ],
)
def test_run_command_refuses_before_executing_notebooks(out, options, message):
    write_notebook("plain.ipynb", "word = ''", "pass")
    write_notebook("second.ipynb", "profile = 'quick'\nseed = 0\nepochs = 3  # Edited", "pass")
    files = read_files(out)
    defaults = ["--corpus", "synthetic", "--profile", "smoke", "--out", out]
    result = invoke_command("run", "plain.ipynb", "second.ipynb", *defaults, *options)
    assert message in result.stderr
    assert read_files(out) == files


def test_run_command_refuses_locked_directory(out):
    with lock_output_directory(out):
        assert (
            "Another run"
            in invoke_command("run", "07", "--corpus", "synthetic", "--out", out).stderr
        )


def test_simultaneous_runs_get_distinct_directories():
    assert len({create_run_directory("synthetic", "smoke") for _ in range(3)}) == 3


@pytest.mark.parametrize("name", RESULT_FILES)
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_damaged_run_error_names_file(out, name, damage):
    path = out / name
    if damage == "missing":
        path.unlink()
    else:
        content = path.read_bytes()
        path.write_bytes(content[: content.rfind(b"\n", 0, -1) + 1])
    for arguments in (["report", out.parent], ["repeat", out, "--out", "again"]):
        assert f"damaged run: {path}" in invoke_command(*arguments).stderr
    with pytest.raises(SercoreError, match=path.name):
        widgets.Selection(out)


@given(st.sampled_from(RESULT_FILES), st.floats(0, 0.99))
def test_truncation_at_any_byte_is_detected(complete_run, name, fraction):
    path = complete_run / name
    content = path.read_bytes()
    os.truncate(path, int(fraction * len(content)))
    try:
        with pytest.raises(SercoreError, match=path.name):
            find_runs(complete_run)
    finally:
        path.write_bytes(content)


def test_run_without_predictions_directory_is_reported(out, complete_run):
    shutil.copytree(complete_run, out.with_name("complete"))
    shutil.rmtree(out / "figures")
    assert f"{out / 'figures'}" in invoke_command("report", out.parent).stderr


def test_crlf_and_appledouble_files_are_accepted(out):
    for name in RESULT_FILES:
        path = out / name
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7\xff")
        if path.suffix == ".csv":
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert invoke_command("report", out).exit_code == 0


def test_published_results_need_no_clip_tables_or_embeddings(out, tmp_path):
    shutil.copytree(out / "figures", tmp_path / "published/figures")
    shutil.copytree(out / "records", tmp_path / "published/figures/records")
    assert len(find_runs(tmp_path)) == 2
    assert any("best" in run.results for run in find_runs(Path(__file__).parents[2]))


def test_newer_format_is_refused(out):
    (out / "records/first.json").write_text(json.dumps({"format": 2}))
    assert "Upgrade sercore" in invoke_command("report", out).stderr
