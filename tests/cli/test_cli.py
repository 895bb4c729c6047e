import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell

from benchmarks.synthetic_run import write_run
from sercore import SercoreError, load_corpus
from sercore.cli.notebooks import list_bundled_notebooks
from sercore.results.run import Run
from tests.cli.helpers import invoke_command, write_notebook


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERCORE_HEADLESS", "1")


def invoke_run(*arguments):
    return invoke_command("run", "--corpus", "synthetic", *arguments)


@pytest.fixture
def custom_notebook(tmp_path):
    write_notebook("custom.ipynb", "word = 'none'\nnumber = 1", "print(repr(word), 1 / number)")
    return tmp_path / "custom.ipynb"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["99"], "Unknown notebook '99'"),
        (["--profile", "fast"], "Unknown profile"),
        (["--corpus", "nowhere"], "nowhere"),
        (["-p", "epoch", "3"], "Unknown parameter 'epoch'"),
        (["00", "-p", "epochs", "3"], "Unknown parameter 'epochs'"),
        (["-p", "epochs", "0"], "epochs must be"),
        (["-p", "width", "wide"], "width must be a positive number"),
        (["-p", "committee", "hub-4"], "Unknown committee"),
        (["-p", "device", "tpu"], "Unknown device"),
    ],
)
def test_invalid_arguments_are_refused_before_execution(tmp_path, arguments, message):
    result = invoke_run(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_parameters_are_not_executed_and_failure_keeps_previous_output(custom_notebook, tmp_path):
    word, out = '"; raise SystemExit #', "my {results}"
    result = invoke_run("custom.ipynb", "--out", out, "-p", "word", word, "-p", "number", "4")
    assert f"{word!r} 0.25" in result.stdout
    previous_output = (tmp_path / out / "custom.ipynb").read_bytes()
    result = invoke_run("custom.ipynb", "--out", out, "-p", "number", "0")
    assert result.exit_code == 1
    assert "division by zero" in result.stderr
    assert (tmp_path / out / "custom.ipynb").read_bytes() == previous_output
    assert (tmp_path / out / "custom.unfinished.ipynb").exists()


def test_user_notebook_is_never_overwritten(custom_notebook, tmp_path):
    assert "not overwritten" in invoke_run("custom.ipynb", "--out", ".").stderr
    invoke_command("init", "copy")
    copies = sorted((tmp_path / "copy").glob("*.ipynb"))
    assert (tmp_path / "copy/grids/laptop.toml").exists()
    assert [path.name for path in copies] == [path.name for path in list_bundled_notebooks()]
    assert "not overwritten" in invoke_run("00", "--out", "copy").stderr
    copies[0].write_text("edited")
    assert "Kept" in invoke_command("init", "copy").stdout
    assert copies[0].read_text() == "edited"


def test_failure_runs_remaining_notebooks_and_edited_output_is_kept(custom_notebook, tmp_path):
    failing = nbformat.read(custom_notebook, as_version=4)
    failing.cells[1].source = "raise OSError('simulated failure')"
    nbformat.write(failing, "failing.ipynb")
    result = invoke_run("failing.ipynb", "custom.ipynb", "--out", "out")
    assert (result.exit_code, "simulated failure" in result.stderr) == (1, True)
    output = nbformat.read("out/custom.ipynb", as_version=4)
    output.cells.append(new_code_cell("# my notes"))
    nbformat.write(output, "out/custom.ipynb")
    assert "not overwritten" in invoke_run("custom.ipynb", "--out", "out").stderr


def test_run_refuses_directory_with_different_settings(tmp_path):
    def start_run(epochs):
        return Run("trial", corpus="synthetic", profile="smoke", out=tmp_path, epochs=epochs)

    start_run(5)
    start_run(2).save_table(pd.DataFrame({"a": [1]}), "table")
    record = json.loads((tmp_path / "records/trial.json").read_text())
    assert (record["format"], record["inputs"]["settings"]) == (1, {"epochs": 2})
    assert "SYNTHETIC" in start_run(2).label
    with pytest.raises(SercoreError, match="epochs is 2 there, not 3"):
        start_run(3)


@pytest.mark.parametrize(
    ("code", "libraries"),
    [
        ("import sercore", {"torch", "pandas"}),
        (
            "from sercore.cli import main; main(['--help'], standalone_mode=False)",
            {"torch", "pandas"},
        ),
        ("import sercore.results.report", {"torch"}),
    ],
)
def test_import_loads_no_heavy_library(code, libraries):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not libraries & set(subprocess.check_output(command, text=True).split())


def run_example(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(code, names := {})
    return names


def test_documented_python_examples_run():
    names = run_example("commands.md")
    assert names["features"].shape == (480, 40, 256)
    assert names["model"].predict(names["clips"].path[0]).tolist() == ["angry"]

    run_example("corpora.md")
    assert load_corpus("four-emotions.csv").emotion.nunique() == 4

    write_run(Path("runs/first"), clip_count=60, member_count=1)
    for path in list(Path("runs").rglob("*member0*")):
        path.rename(str(path).replace("member0", "resnet34"))
    record = Path("runs/first/records/made-up.json")
    record.write_text(record.read_text().replace("member0", "resnet34"))
    assert set(run_example("views.md")["selection"].frame.sex) == {"female"}
    assert Path("maps.svg").exists()
