import dataclasses
import json
import os
import shutil
import threading
import time
from itertools import chain
from pathlib import Path

import distributed
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError
from sercore.cli.sweeps.grid import read_grid
from sercore.cli.sweeps.workers import allocate_workers
from sercore.config import PROFILES
from sercore.results.leaderboard import make_leaderboard
from sercore.results.reader import find_runs
from sercore.utils.paths import lock_output_directory
from tests.cli.helpers import invoke_command, write_notebook

GRID_HEADER = 'notebooks = "custom.ipynb"\ncorpora = "synthetic"\n'
NOTEBOOK_BODY = """
import json, os, pathlib, time
with open("starts.txt", "a") as file:
    print(json.dumps([word, number, os.environ["OMP_NUM_THREADS"]]), file=file)
while pathlib.Path("barrier").exists():
    time.sleep(0.05)
1 / number
"""


@pytest.fixture
def run_sweep(tmp_path, monkeypatch):
    """A function that runs a grid, stored with its notebook outside the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("grid").mkdir()
    write_notebook("grid/custom.ipynb", "word = ''\nnumber = 1", NOTEBOOK_BODY)

    def invoke_sweep(text, *options):
        Path("grid/trial.toml").write_text(text, encoding="utf-8-sig")
        return invoke_command("sweep", "grid/trial.toml", *options)

    return invoke_sweep


def read_starts():
    path = Path("grid/starts.txt")
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def test_sweep_continues_after_failure_and_skips_finished_points(run_sweep, monkeypatch):
    word = "\"'; raise SystemExit # $(exit) {x} ../é"
    grid = f"{GRID_HEADER}[parameters]\nword = {json.dumps(word)}\nnumber = [0, 2]"
    assert run_sweep(grid, "--dry-run").stdout.count("to run") == 2
    assert not Path("runs").exists()

    workers = min(2, os.process_cpu_count())
    result = run_sweep(grid, "--workers", str(workers))
    assert (result.exit_code, "division by zero" in result.stderr) == (1, True)
    assert "[2/2" in result.stdout
    threads = str(os.process_cpu_count() // workers)
    assert sorted(read_starts()) == [[word, 0, threads], [word, 2, threads]]
    failed, finished = sorted(Path("runs/trial").iterdir())
    assert "division by zero" in (failed / "error.txt").read_text()
    assert (failed / "custom.unfinished.ipynb").exists()
    assert (finished / "custom.ipynb").exists()
    assert run_sweep(grid, "--dry-run").stdout.split()[:3:2] == ["failed", "finished"]

    fixed_grid = grid.replace("[0, 2]", "[2]")
    assert (run_sweep(fixed_grid).exit_code, len(read_starts())) == (0, 2)
    with monkeypatch.context() as patch:
        patch.setitem(PROFILES, "quick", dataclasses.replace(PROFILES["quick"], epochs=99))
        assert "epochs in profile quick has changed" in run_sweep(fixed_grid).stderr
        assert run_sweep(fixed_grid, "--dry-run").stdout.startswith("outdated")
    with monkeypatch.context() as patch:
        patch.setattr("sercore.utils.source_hashing._parse_module", lambda name: (b"edited", set()))
        assert "code or a library's version has changed" in run_sweep(fixed_grid).stderr
    with lock_output_directory(Path("runs/trial")):
        assert "Another run" in run_sweep(fixed_grid).stderr
    assert "not a directory" in run_sweep(fixed_grid, "--out", "grid/custom.ipynb/out").stderr
    write_notebook("grid/custom.ipynb", "word = ''\nnumber = 1", "pass")
    assert "has changed" in run_sweep(fixed_grid).stderr


def test_sweep_survives_killed_dask_worker(run_sweep, synthetic):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        listeners, killed = [], []

        def kill_worker():
            deadline = time.monotonic() + 120
            while len(read_starts()) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                listeners.extend(
                    c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"
                )
            worker = psutil.Process(cluster.workers[0].pid)
            killed.append(bool(worker.children()))
            worker.kill()
            Path("grid/barrier").unlink()

        Path("grid/barrier").touch()
        (killer := threading.Thread(target=kill_worker)).start()
        grid = f"{GRID_HEADER}[parameters]\nnumber = [1, 2]"
        result = run_sweep(grid, "--scheduler", cluster.scheduler_address)
        killer.join()
    assert (result.exit_code, killed) == (0, [True]), result.output
    assert len([*Path("runs/trial").glob("*/point.json")]) == len(read_starts()) == 2
    assert set(listeners) == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("notebooks = [", "not TOML"),
        ("", "has no values for notebooks"),
        (GRID_HEADER + "seed = 1", "Unknown key 'seed'"),
        (GRID_HEADER + "seeds = [-1]", "seed must be"),
        (GRID_HEADER + "profile = 'fast'", "Unknown profile"),
        (GRID_HEADER + "[parameters]\nseeds = [1]", "must precede"),
        (GRID_HEADER + "[parameters]\nwords = 1", "Unknown parameter 'words'"),
        (GRID_HEADER + "[parameters]\nword = 2027-01-01", "in quotes"),
        (
            GRID_HEADER + f"[parameters]\nword = {[*range(999)]}\nnumber = {[*range(999)]}",
            "the limit",
        ),
        ("notebooks = '05'\n[parameters]\nepochs = [3, 0]", "epochs must be"),
        ("notebooks = '05'\n[parameters]\ndevice = 'tpu'", "Unknown device"),
        ("notebooks = '05'\ncorpora = ['synthetic', 'nowhere']", "nowhere"),
    ],
    ids=lambda text: text[-20:],
)
def test_invalid_grid_is_refused_before_execution(run_sweep, grid, message):
    result = run_sweep(grid)
    assert (result.exit_code, message in result.stderr) == (1, True), result.output
    assert not Path("runs").exists()


@pytest.mark.parametrize(("name", "count"), [("mcil", 27), ("emoception", 3), ("laptop", 6)])
def test_bundled_grid_has_expected_point_count(name, count, tmp_path):
    points = read_grid(Path(__file__).parents[2] / "grids" / f"{name}.toml", tmp_path)
    assert len({point.directory for point in points}) == len(points) == count


@given(st.none() | st.integers(1, 70), st.integers(1, 64), st.integers(0, 8), st.floats(1e9, 1e12))
def test_workers_never_exceed_cores_or_gpus(workers, cores, gpus, memory):
    names = [f"GPU-{number}" for number in range(gpus)]
    if workers and workers > cores:
        with pytest.raises(SercoreError, match="must not exceed"):
            allocate_workers(workers, cores=cores, memory=memory, gpus=names)
        return
    environments = allocate_workers(workers, cores=cores, memory=memory, gpus=names)
    assert 1 <= sum(int(variables["OMP_NUM_THREADS"]) for variables in environments) <= cores
    if gpus:
        assert len({variables["CUDA_VISIBLE_DEVICES"] for variables in environments}) == min(
            len(environments), gpus
        )
        assert workers or len(environments) <= gpus


def test_repeat_reruns_directory_and_reports_differences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERCORE_HEADLESS", "1")
    body = """
from sercore.results.run import Run
run = Run("custom", corpus=corpus, profile=profile, out=out, seed=seed)
run.save_predictions(run.clips[["clip"]].assign(seed=seed), "seeded")
"""
    write_notebook("custom.ipynb", "corpus = None\nprofile = None\nout = None\nseed = 0", body)
    options = ["--corpus", "synthetic", "--profile", "smoke", "--out", "first", "-p", "seed", "7"]
    assert invoke_command("run", "custom.ipynb", *options).exit_code == 0
    Path("custom.ipynb").unlink()
    path = Path("first/records/custom.json")
    record = json.loads(path.read_text())
    assert sorted(chain(*record["split"].values())) == ["01", "02", "03", "04", "05", "06"]
    path.write_text(json.dumps(record | {"versions": {}}))

    repeat = ["repeat", "first", "--out", "second"]
    output = invoke_command(*repeat).stdout
    assert "custom differs in: versions.\n1 of 1 predictions tables are identical." in output
    assert "not empty" in invoke_command(*repeat).stderr


def test_distinct_points_get_separate_leaderboard_rows(run_sweep, synthetic):
    """The points differ only in a parameter that `Run` does not receive, and in their audio."""
    body = """
from sercore.results.run import Run
run = Run("custom", corpus=corpus, profile="smoke", out=out)
run.save_predictions(run.clips[["clip", "speaker", "emotion"]].assign(predicted=word), "same")
"""
    write_notebook("grid/custom.ipynb", "corpus = None\nout = None\nword = ''", body)
    for repetition, name in enumerate(["clean", "noisy"]):
        clips = synthetic.groupby(["speaker", "emotion"]).nth(repetition)[:20]
        Path("grid", name).mkdir()
        for index, path in enumerate(clips.path):
            shutil.copy(path, f"grid/{name}/{index}.wav")
        table = clips[["speaker", "emotion"]].assign(path=[f"{index}.wav" for index in range(20)])
        table.to_csv(f"grid/{name}/clips.csv", index=False)
    grid = 'notebooks = "custom.ipynb"\ncorpora = ["clean/clips.csv", "noisy/clips.csv"]\n'
    assert run_sweep(grid + '[parameters]\nword = ["sad", "happy"]').exit_code == 0
    leaderboard = make_leaderboard(find_runs("runs"))
    assert (sorted(leaderboard.test), leaderboard.settings.nunique()) == ([1, 1, 2, 2], 4)

    point = next(Path("runs/trial").iterdir())
    old = Path("grid", json.loads((point / "point.json").read_text())["corpus"])
    new = old.rename(old.with_stem("renamed"))
    output = invoke_command("repeat", str(point), "--out", "again", "--corpus", str(new))
    assert "1 of 1 predictions tables are identical" in output.stdout, output.output
    assert "differs in" not in output.stdout


def test_dead_kernel_leaves_notebook_whose_edits_are_kept(run_sweep):
    write_notebook("grid/custom.ipynb", "word = ''", "import os\nos._exit(9)")
    assert "kernel died" in run_sweep(GRID_HEADER).stderr
    (path,) = Path("runs/trial").glob("*/custom.unfinished.ipynb")
    assert "kernel died" in run_sweep(GRID_HEADER).stderr
    assert path.read_text().count("os._exit") == 1
    path.write_text(path.read_text().replace("os._exit", "edited"))
    assert "not overwritten" in run_sweep(GRID_HEADER).stderr


def test_speaker_ids_are_required_only_by_notebooks_that_split(run_sweep, synthetic):
    synthetic[["path", "emotion"]][::40].to_csv("grid/no-speakers.csv", index=False)
    grid = 'notebooks = "custom.ipynb"\ncorpora = "no-speakers.csv"'
    write_notebook("grid/custom.ipynb", "share_speakers = False", "pass")
    assert "no speaker" in run_sweep(grid).stderr
    write_notebook("grid/custom.ipynb", "word = ''", "pass")
    assert run_sweep(grid).exit_code == 0
