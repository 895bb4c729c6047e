"""Run the notebooks, and publish their outputs to notebooks/ and figures/.

Each job is one notebook on one corpus. It runs on one thread in a directory under runs/figures/,
and is published when it finishes. After an interruption, repeat the command: finished jobs are
skipped unless their notebook or the package has changed, and trained networks are cached.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import click
import nbformat
from filelock import FileLock

from sercore.cli.execution import KernelGroup
from sercore.cli.scheduling import Schedule, make_thread_variables, run_schedule
from sercore.errors import SercoreError
from sercore.results.compatibility import hash_cells
from sercore.utils.cache import hash_values
from sercore.utils.paths import write_atomically
from sercore.utils.source_hashing import hash_package

ROOT = Path(__file__).parents[1]
PROTECTED_PATTERN = "figures/results/crema-d/best*.csv"
"""The default system's predictions, which no notebook job may write or delete."""


@dataclass(frozen=True)
class Job:
    """A notebook's run on a corpus.

    Attributes
    ----------
    is_replication
        Publish only the tables and predictions.
    studies
        Replaces the profile's ablations.
    system
        Replaces the profile's system.
    inputs
        The numbers of the notebooks whose results on this corpus it reads. They are run too.
    predecessors
        The numbers of the notebooks whose cache entries it reuses. It waits for any that run.
    """

    number: str
    corpus: str
    profile: str = "standard"
    is_replication: bool = False
    studies: str | None = None
    system: str | None = None
    inputs: tuple[str, ...] = ()
    predecessors: tuple[str, ...] = ()

    @property
    def notebook(self) -> Path:
        return next(ROOT.glob(f"notebooks/{self.number}_*.ipynb"))

    @property
    def directory(self) -> Path:
        return ROOT / "runs" / "figures" / f"{self.number}-{self.corpus}"

    @property
    def is_reduced(self) -> bool:
        """Whether it departs from `standard`, so that its predictions are not published."""
        return self.profile != "standard" or self.system is not None

    @property
    def options(self) -> list[str]:
        options = ["--corpus", self.corpus, "--profile", self.profile]
        options += ["-p", "label_source", "plurality"] * (self.corpus == "crema-d")
        options += ["-p", "studies", self.studies] if self.studies else []
        return options + (["-p", "system", self.system] if self.system else [])

    def list_jobs(self, numbers: tuple[str, ...]) -> list["Job"]:
        """Return the jobs of the notebooks `numbers` on this job's corpus."""
        return [job for job in JOBS if job.corpus == self.corpus and job.number in numbers]


JOBS = (
    Job("05", "crema-d"),
    Job("03", "crema-d"),
    Job("02", "crema-d", predecessors=("03",)),
    Job("04", "crema-d", predecessors=("02", "03")),
    Job("00", "crema-d"),
    Job("03", "ravdess", is_replication=True),
    Job("05", "ravdess", is_replication=True, studies="none"),
    Job("06", "ravdess", inputs=("03", "05")),
    Job("08", "ravdess", system="fast"),
    Job("09", "ravdess", profile="quick", predecessors=("03",)),
    Job("01", "ravdess"),
    Job("07", "ravdess", inputs=("03", "05", "06")),
)
"""In order of priority."""


def hash_job(job: Job) -> str:
    """Hash the package, and the options and cell sources of `job` and of its inputs."""
    sources = hash_cells(nbformat.read(job.notebook, as_version=4))
    input_hashes = [*map(hash_job, job.list_jobs(job.inputs))]
    return hash_values(hash_package(), job.options, sources, input_hashes)


def is_finished(job: Job) -> bool:
    """Return whether `job` has run with its current `hash_job`."""
    marker = job.directory / ".finished"
    return marker.exists() and marker.read_text() == hash_job(job)


def list_files(directory: Path) -> set[str]:
    """Return the relative paths of the files in `directory`/figures, without the PDFs."""
    paths = [*directory.glob("figures/**/*.png"), *directory.glob("figures/**/*.csv")]
    return {path.relative_to(directory).as_posix() for path in paths}


def execute_job(job: Job) -> None:
    """Run `job` in a new directory that holds a copy of its inputs' results."""
    expected_hash, inputs = hash_job(job), job.list_jobs(job.inputs)
    if missing := [source.directory.name for source in inputs if not is_finished(source)]:
        raise SercoreError(f"{job.directory.name} was not run: it requires {', '.join(missing)}.")
    shutil.rmtree(job.directory, ignore_errors=True)
    job.directory.mkdir(parents=True)
    for source in inputs:
        ignore = shutil.ignore_patterns(".*", "*.ipynb", "*.log")
        shutil.copytree(source.directory, job.directory, ignore=ignore, dirs_exist_ok=True)
    command = [str(Path(sys.executable).with_name("sercore")), "run", str(job.notebook)]
    command += [*job.options, "--out", str(job.directory)]
    log_path = job.directory / "run.log"
    with log_path.open("w") as log:
        variables = os.environ | make_thread_variables(1)
        result = subprocess.run(command, stdout=log, stderr=log, env=variables, check=False)
    if result.returncode:
        raise SercoreError(f"{job.directory.name} failed. See {log_path}")
    if hash_job(job) != expected_hash:
        raise SercoreError(f"{job.directory.name} was not published: its code changed as it ran.")
    (job.directory / ".finished").write_text(expected_hash)


def read_clean_notebook(path: Path) -> nbformat.NotebookNode:
    """Read a notebook without its injected parameters, timings, stderr, widgets and audio."""
    notebook = nbformat.read(path, as_version=4)
    del notebook.metadata["papermill"]
    notebook.metadata.pop("widgets", None)
    notebook.cells = [
        cell
        for cell in notebook.cells
        if "injected-parameters" not in cell.metadata.get("tags", [])
    ]
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for execution_count, cell in enumerate(code_cells, start=1):
        cell.execution_count = execution_count
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("name") != "stderr"
            and "application/vnd.jupyter.widget-view+json" not in output.get("data", {})
            and "<audio" not in output.get("data", {}).get("text/html", "")
        ]
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = execution_count
    return notebook


def publish_job(job: Job) -> None:
    """Copy the outputs of `job` over the committed ones, and delete those that it has replaced.

    A published record lists its `files`. Those of this notebook's previous record on this corpus,
    and on corpora that `JOBS` no longer has for it, are deleted unless another record lists them.
    """
    files = list_files(job.directory).difference(
        *(list_files(source.directory) for source in job.list_jobs(job.inputs))
    )
    files = {name for name in files if not Path(name).match(PROTECTED_PATTERN)}
    if job.is_reduced:
        files = {name for name in files if name.endswith(".png")}
    if job.is_replication:
        files = {name for name in files if name.endswith(".csv")}
    else:
        with write_atomically(job.notebook) as path:
            nbformat.write(read_clean_notebook(job.directory / job.notebook.name), path)
    for name in files:
        (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(job.directory / name, ROOT / name)

    stem, records_directory = job.notebook.stem, ROOT / "figures" / "records"
    record_path = records_directory / f"{stem}.{job.corpus}.json"
    planned = {f"{stem}.{entry.corpus}.json" for entry in JOBS if entry.number == job.number}
    replaced_records, stale_files, retained_files = [], set[str](), set(files)
    for path in records_directory.glob("*.json"):
        listed = json.loads(path.read_bytes()).get("files", [])
        if path == record_path or (path.name.startswith(f"{stem}.") and path.name not in planned):
            replaced_records.append(path)
            stale_files.update(listed)
        else:
            retained_files.update(listed)
    for name in stale_files - retained_files:
        if not Path(name).match(PROTECTED_PATTERN):
            (ROOT / name).unlink(missing_ok=True)
    for path in replaced_records:
        path.unlink()
    if files:
        record = json.loads((job.directory / "records" / f"{stem}.json").read_bytes())
        if job.is_reduced:
            record |= {"results": [], "systems": {}, "checksums": {}}
        with write_atomically(record_path) as path:
            path.write_text(json.dumps(record | {"files": sorted(files)}, indent=2) + "\n")


@click.command(help=__doc__)
@click.argument("numbers", nargs=-1, type=click.Choice(sorted({job.number for job in JOBS})))
@click.option(
    "--corpus", type=click.Choice(["crema-d", "ravdess"]), help="Only this corpus's jobs."
)
@click.option("--workers", type=click.IntRange(min=1), default=2, help="Concurrent jobs.")
def main(numbers: tuple[str, ...], corpus: str | None, workers: int) -> None:
    selected = {
        required
        for job in JOBS
        if job.number in (numbers or [job.number]) and corpus in (None, job.corpus)
        for required in [job, *job.list_jobs(job.inputs)]
    }
    if not selected:
        raise click.UsageError(f"Notebooks {', '.join(numbers)} have no job on --corpus {corpus}.")
    jobs = {job.directory: job for job in JOBS if job in selected}

    def refresh_job(directory: Path, stdout: TextIO, stderr: TextIO) -> None:
        job = jobs[directory]
        with FileLock(directory.with_suffix(".lock")):
            if is_finished(job):
                click.echo("Up to date.", file=stdout)
            else:
                execute_job(job)
            with FileLock(directory.with_name("publish.lock")):
                publish_job(job)
        click.echo(f"Published {directory.name}.", file=stdout)

    dependencies = {
        directory: {
            dependency.directory for dependency in job.list_jobs(job.inputs + job.predecessors)
        }
        for directory, job in jobs.items()
    }
    schedule = Schedule(dependencies, worker_count=workers, thread_count=1)
    if errors := run_schedule(schedule, refresh_job, KernelGroup({})):
        raise click.ClickException("\n".join(errors))


if __name__ == "__main__":
    main()
