"""The script that publishes notebook outputs, with `sercore run` replaced by a stub."""

import json
import subprocess
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from click.testing import CliRunner

from scripts import refresh_figures
from tests.notebook_source import parse_code_cells


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_notebook(path, source):
    cell = nbformat.v4.new_code_cell(source)
    write_file(path, nbformat.writes(nbformat.v4.new_notebook(cells=[cell])))


def invoke_script(*arguments):
    return CliRunner().invoke(refresh_figures.main, arguments, catch_exceptions=False)


def read_source(path):
    return nbformat.read(path, as_version=4).cells[0].source


@pytest.fixture
def executed_jobs(tmp_path, monkeypatch):
    """The executed jobs' names. A notebook's source lists the files to write, or is "fail"."""
    names = []

    def run_command(command, **_):
        source, directory = Path(command[2]), Path(command[-1])
        corpus = command[command.index("--corpus") + 1]
        names.append(directory.name)
        for name in read_source(source).split():
            write_file(directory / "figures" / name.format(corpus), directory.name)
        write_file(directory / "records" / f"{source.stem}.json", "{}")
        notebook = nbformat.read(source, as_version=4)
        notebook.metadata.update(papermill={}, corpus=corpus)
        nbformat.write(notebook, directory / source.name)
        return subprocess.CompletedProcess(command, int(read_source(source) == "fail"))

    monkeypatch.setattr(refresh_figures, "ROOT", tmp_path)
    monkeypatch.setattr(refresh_figures, "hash_package", lambda: "package")
    monkeypatch.setattr(subprocess, "run", run_command)
    for number in {job.number for job in refresh_figures.JOBS}:
        source = f"{{}}/{number}.png tables/{{}}/{number}.csv"
        write_notebook(tmp_path / f"notebooks/{number}_name.ipynb", source)
    return names


@pytest.mark.parametrize("job", refresh_figures.JOBS, ids=lambda job: job.directory.name)
def test_job_sets_only_parameters_of_its_notebook(job):
    names = {name for option, name in pairwise(job.options) if option == "-p"}
    assert names <= {node.targets[0].id for node in parse_code_cells(job.notebook)[0].body}


def test_replication_publishes_only_tables(executed_jobs, tmp_path):
    assert invoke_script("05").exit_code == 0
    assert refresh_figures.list_files(tmp_path) == {
        "figures/crema-d/05.png",
        "figures/tables/crema-d/05.csv",
        "figures/tables/ravdess/05.csv",
    }
    assert nbformat.read(tmp_path / "notebooks/05_name.ipynb", 4).metadata.corpus == "crema-d"


def test_job_with_another_system_publishes_only_figures(executed_jobs, tmp_path):
    write_notebook(tmp_path / "notebooks/08_name.ipynb", "{}/08.png results/{}/best.csv")
    assert invoke_script("08").exit_code == 0
    assert refresh_figures.list_files(tmp_path) == {"figures/ravdess/08.png"}
    record = json.loads((tmp_path / "figures/records/08_name.ravdess.json").read_text())
    assert record["results"] == []


def test_only_changed_jobs_and_their_dependents_run_again(executed_jobs, tmp_path):
    invoke_script("06", "--workers", "1")
    invoke_script("06")
    assert executed_jobs == ["03-ravdess", "05-ravdess", "06-ravdess"]
    record = json.loads((tmp_path / "figures/records/06_name.ravdess.json").read_text())
    assert record["files"] == ["figures/ravdess/06.png", "figures/tables/ravdess/06.csv"]
    write_notebook(tmp_path / "notebooks/05_name.ipynb", "tables/{}/new.csv")
    invoke_script("06")
    assert executed_jobs[3:] == ["05-ravdess", "06-ravdess"]


def test_only_the_notebooks_stale_files_are_deleted(executed_jobs, tmp_path):
    best, shared = "figures/results/crema-d/best-votes.csv", "figures/ravdess/shared.png"
    records = {
        "00_name.ravdess": ["figures/ravdess/stale.png", shared],
        "00_name.crema-d": ["figures/crema-d/stale.png", best],
        "01_name.ravdess": [shared],
    }
    for name, files in records.items():
        write_file(tmp_path / f"figures/records/{name}.json", json.dumps({"files": files}))
        for file in files:
            write_file(tmp_path / file, "committed")
    write_notebook(tmp_path / "notebooks/00_name.ipynb", "{}/new.png results/{}/best-votes.csv")
    invoke_script("00")
    assert refresh_figures.list_files(tmp_path) == {"figures/crema-d/new.png", best, shared}
    assert (tmp_path / best).read_text() == "committed"
    assert not (tmp_path / "figures/records/00_name.ravdess.json").exists()


def test_failed_job_blocks_only_its_dependents(executed_jobs, tmp_path):
    write_notebook(tmp_path / "notebooks/05_name.ipynb", "fail")
    result = invoke_script("06")
    assert result.exit_code == 1
    assert "06-ravdess was not run: it requires 05-ravdess" in result.output
    assert refresh_figures.list_files(tmp_path) == {"figures/tables/ravdess/03.csv"}
