"""Run the device tests, notebooks 03 and 05, and the benchmarks on CUDA, and record the results.

This takes at most eight minutes. It needs no corpus, and no network if the pretrained weights are
cached or `--random-weights` is given. Any Python with sercore's dependencies can run it.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
TESTS = ("tests/utils/test_devices.py", "tests/test_cuda_training.py")
NOTEBOOKS = ("03_mcil_stages", "05_emoception")
LIBRARIES = ("torch", "numpy", "pandas", "timm", "transformers", "papermill", "anywidget")
TOTAL_SECONDS, CHECK_SECONDS = 470, 220
"""The timeout of all steps together, and that of the tests and notebooks."""


def run_step(
    name: str, arguments: list[str], *, deadline: float, output_directory: Path
) -> dict[str, Any]:
    """Run `python -m arguments` until `deadline`, and return its outcome and its output's end."""
    start, log_path = time.monotonic(), output_directory / f"{name}.log"
    with log_path.open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-m", *arguments], cwd=ROOT, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            outcome = "failed" if process.wait(max(0, deadline - start)) else "passed"
        except psutil.TimeoutExpired:
            outcome = "timed out"
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
    seconds, lines = round(time.monotonic() - start), log_path.read_text().splitlines()
    print(f"{name}: {outcome} in {seconds} s", flush=True)
    return {"step": name, "outcome": outcome, "seconds": seconds, "output": lines[-20:]}


def list_checks(output_directory: Path) -> dict[str, list[str]]:
    """Return the arguments of the tests and of each notebook, by step name."""
    checks = {"tests": ["pytest", "--numprocesses", "4", "--tb", "short", *TESTS]}
    for name in NOTEBOOKS:
        parameters = {"device": "cuda", "out": str(output_directory / name)}
        checks[name] = [
            "papermill", f"notebooks/{name}.ipynb", str(output_directory / f"{name}.ipynb"),
            "--parameters_yaml", json.dumps(parameters), "--no-progress-bar",
        ]  # fmt: skip
    return checks


@click.command(help=__doc__)
@click.option("--out", type=Path, help="The output directory. The default is a new one in runs/.")
@click.option("--random-weights", is_flag=True, help="Replace the pretrained weights.")
def main(out: Path | None, random_weights: bool) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} finds no CUDA device.")
    start, timestamp = time.monotonic(), time.strftime("%Y%m%d-%H%M%S")
    output_directory = (out or ROOT / "runs" / f"gpu-{timestamp}").absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    run = partial(run_step, output_directory=output_directory)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        python_path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        os.environ.update(SERCORE_CACHE=directory, PYTHONPATH=python_path, TQDM_DISABLE="1")
        steps = []
        if random_weights:
            os.environ.update(HF_HUB_CACHE=f"{directory}/hub", HF_HUB_OFFLINE="1")
            arguments = ["benchmarks.random_weights", f"{directory}/hub"]
            steps.append(run("random-weights", arguments, deadline=start + CHECK_SECONDS))
        checks = list_checks(output_directory)
        steps += pool.map(partial(run, deadline=start + CHECK_SECONDS), checks, checks.values())
        # A benchmark has the device to itself.
        for group in ("gpu", "networks"):
            deadline = start + TOTAL_SECONDS
            steps.append(run(f"benchmark-{group}", ["benchmarks", group], deadline=deadline))
    record = {
        "time": timestamp,
        "device": torch.cuda.get_device_name(),
        "cpu_count": os.cpu_count(),
        "weights": "random, so accuracies are not comparable" if random_weights else "pretrained",
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {name: version(name) for name in LIBRARIES},
        "seconds": round(time.monotonic() - start),
        "steps": steps,
    }
    (output_directory / "record.json").write_text(json.dumps(record, indent=2) + "\n")
    for step in steps:
        if step["outcome"] != "passed" or step["step"].startswith("benchmark"):
            print("", *step["output"], sep="\n")
    print(f"\nThe record and the logs are in {output_directory}")
    sys.exit(any(step["outcome"] != "passed" for step in steps))


if __name__ == "__main__":
    main()
