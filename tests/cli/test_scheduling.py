"""Concurrent notebooks: their order, threads, output, failures and interruption."""

import _thread
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sercore.cli import notebooks, scheduling
from sercore.cli.execution import KernelGroup
from sercore.errors import SercoreError
from tests.cli.helpers import invoke_command, write_notebook

BUNDLED = {path.name[:2]: path for path in notebooks.list_bundled_notebooks()}
ALL = " ".join(BUNDLED)


@pytest.fixture(autouse=True)
def _simulate_machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERCORE_HEADLESS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16e9))
    monkeypatch.setattr(scheduling, "select_device", lambda name: SimpleNamespace(type=name))


def make_schedule(numbers=ALL, **changes):
    options = {"is_bundled": True, "device": "cpu", "workers": None, "threads": None} | changes
    return scheduling.make_schedule([BUNDLED[number] for number in numbers.split()], **options)


def run_replacements(monkeypatch, bodies):
    """Run notebooks with these cell sources in place of the workbook's, two at a time."""
    paths = [Path(f"{number}_test.ipynb") for number in bodies]
    for path, body in zip(paths, bodies.values(), strict=True):
        write_notebook(path, "out = None", f"import os, pathlib, time\n{body}")
    monkeypatch.setattr(notebooks, "list_bundled_notebooks", lambda: paths)
    return invoke_command("run", *paths, "--corpus", "synthetic", "--out", "run", "--workers", 2)


@pytest.mark.parametrize(
    ("numbers", "options", "expected"),
    [
        (ALL, {}, (2, 2)),
        (ALL, {"workers": 3}, (3, 1)),
        (ALL, {"workers": 1}, (1, None)),
        (ALL, {"device": "cuda"}, (1, None)),
        (ALL, {"is_bundled": False}, (1, None)),
        ("05", {}, (1, None)),
        ("05", {"threads": 1}, (1, 1)),
        ("00 05", {}, (1, None)),
        ("03 04", {}, (1, None)),
    ],
)
def test_cores_are_divided_only_among_independent_notebooks(numbers, options, expected):
    schedule = make_schedule(numbers, **options)
    assert (schedule.worker_count, schedule.thread_count) == expected


def test_small_memory_runs_notebooks_in_given_order_with_explorer_last(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9))
    numbers = [path.name[:2] for path in make_schedule().dependencies]
    assert " ".join(numbers) == "00 01 02 03 04 05 06 08 09 07"


@pytest.mark.parametrize("options", [{"workers": 5}, {"workers": 2, "is_bundled": False}])
def test_impossible_worker_count_is_refused(options):
    with pytest.raises(SercoreError, match="--workers"):
        make_schedule(**options)


def test_notebooks_wait_for_dependencies_even_if_those_fail():
    schedule, finished = make_schedule(), set()

    def run_notebook(path, stdout, stderr):
        assert schedule.dependencies[path] <= finished
        time.sleep(0.05 * (path == BUNDLED["05"]))
        finished.add(path)
        if path == BUNDLED["03"]:
            raise SercoreError("03 failed")

    assert scheduling.run_schedule(schedule, run_notebook, KernelGroup({})) == ["03 failed"]
    assert finished == set(BUNDLED.values())


def test_concurrent_kernels_divide_threads_and_keep_output_separate(monkeypatch):
    body = (
        "print('{0} starts', flush=True); pathlib.Path('{0}').touch()\n"
        "deadline = time.time() + 60\n"
        "while not os.path.exists('{1}'): assert time.time() < deadline; time.sleep(0.01)\n"
        "print('{0} has threads:', os.environ['OMP_NUM_THREADS'])\n"
        "import gc; assert gc.get_threshold()[0] == 200_000"
    )
    result = run_replacements(monkeypatch, {"03": body.format(*"ab"), "05": body.format(*"ba")})
    assert result.exit_code == 0, result.output
    assert "== 03_test\na starts\na has threads: 2\n" in result.stdout
    assert "== 05_test\nb starts\nb has threads: 2\n" in result.stdout


def test_interrupt_stops_all_kernels_and_starts_no_other(monkeypatch):
    body = "pathlib.Path(f'{os.getpid()}.pid').touch(); time.sleep(60)"

    def interrupt_when_started():
        for _ in range(1200):
            if len([*Path().glob("*.pid")]) == 2:
                return _thread.interrupt_main()
            time.sleep(0.05)

    threading.Thread(target=interrupt_when_started, daemon=True).start()
    result = run_replacements(monkeypatch, dict.fromkeys(["03", "05", "06"], body))
    assert result.exit_code == 130
    assert [psutil.pid_exists(int(path.stem)) for path in Path().glob("*.pid")] == [False] * 2
    assert not [*Path("run").glob("*.ipynb")]
