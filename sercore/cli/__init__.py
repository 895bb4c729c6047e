"""The `sercore` command."""

__lazy_modules__ = [
    "sercore.cli.evaluate",
    "sercore.cli.inspect",
    "sercore.cli.notebooks",
    "sercore.cli.predict",
    "sercore.cli.repeat",
    "sercore.cli.sweeps.runner",
    "sercore.cli.train",
    "sercore.results.report",
    "sercore.utils.progress",
]

import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from sercore.cli.evaluate import evaluate_corpus
from sercore.cli.inspect import inspect_corpus
from sercore.cli.notebooks import (
    find_bundled_files,
    find_notebook,
    list_bundled_notebooks,
    run_notebooks,
)
from sercore.cli.predict import write_labels
from sercore.cli.repeat import repeat_run
from sercore.cli.sweeps.runner import run_sweep
from sercore.cli.train import train_model
from sercore.encoders.presets import DEFAULT_SYSTEM
from sercore.errors import SercoreError
from sercore.results.report import write_report
from sercore.utils import cache_eviction
from sercore.utils.progress import HEADLESS_VARIABLE

_EXIT_INCOMPLETE, _EXIT_INTERRUPTED = 3, 130
_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_CORPUS = click.argument("names", metavar="CORPUS...", nargs=-1, required=True)
_SHARE_SPEAKERS = click.option(
    "--share-speakers", is_flag=True,
    help="Speaker-dependent evaluation: split clips at random. Scores are optimistically biased.",
)  # fmt: skip
_SYSTEM = click.option(
    "--system", default=DEFAULT_SYSTEM, show_default=True,
    help="accurate, fast, or encoders (hub names or directories) joined by commas.",
)  # fmt: skip
_CORRECTIONS = click.option(
    "--corrections", type=_FILE,
    help="A table of clip and emotion, as the review queue writes it.",
)  # fmt: skip
_TRAINING_OPTIONS = [
    click.option(
        "--profile",
        help="For the papers' systems: smoke, quick, standard, paper.  [default: standard]",
    ),
    click.option(
        "-p", "parameters", type=(str, str), multiple=True, metavar="NAME VALUE",
        callback=lambda context, option, pairs: {name: _parse_value(text) for name, text in pairs},
        help="Override a setting of the profile. May be repeated.",
    ),
    click.option("--seed", type=click.IntRange(0), help="For the papers' systems.  [default: 0]"),
    click.option(
        "--targets", type=click.Choice(["labels", "votes"]),
        help="Train on hard labels, or on the listeners' vote distribution.  [default: labels]",
    ),
    click.option(
        "--label-source", type=click.Choice(["corpus", "plurality"]),
        help="Use the corpus's labels, or the listeners' plurality vote.  [default: corpus]",
    ),
    click.option(
        "--classes", metavar="NAMES",
        help="Keep these classes, joined by commas. happy+excited merges excited into happy.",
    ),
    click.option(
        "--unlabelled", multiple=True, metavar="AUDIO",
        help="A file or directory of unlabelled audio for semi-supervised learning. "
        "May be repeated.",
    ),
]  # fmt: skip
_DEVICE = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, mps")


def _add_training_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_TRAINING_OPTIONS):
        command = option(command)
    return command


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message.
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(_EXIT_INTERRUPTED)
        except (SercoreError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_CommandGroup)
@click.version_option(package_name="sercore")
def main() -> None:
    """A notebook workbook for speech emotion recognition."""
    # Notebooks' kernels inherit this.
    if not sys.stderr.isatty():
        os.environ.setdefault("TQDM_DISABLE", "1")


@main.command("run")
@click.argument("notebooks", nargs=-1)
@click.option(
    "--corpus",
    multiple=True,
    help="A name, a directory or a table. Repeat it to join several.  [default: ravdess]",
)
@click.option("--profile", default="quick", show_default=True, help="smoke, quick, standard, paper")
@click.option("--out", type=_DIRECTORY, help="Output directory.  [default: a new one in runs/]")
@click.option(
    "-p", "parameters", type=(str, str), multiple=True, metavar="NAME VALUE",
    help="Set a notebook parameter. May be repeated.",
)  # fmt: skip
@click.option(
    "--workers", type=click.IntRange(1),
    help="Number of concurrent notebooks.  [default: up to 2 on a CPU, and 1 on a GPU]",
)  # fmt: skip
def run_command(
    notebooks: tuple[str, ...],
    corpus: tuple[str, ...],
    profile: str,
    out: Path | None,
    parameters: tuple[tuple[str, str], ...],
    workers: int | None,
) -> None:
    """Run NOTEBOOKS with papermill: files, or numbers such as 03. By default, all."""
    os.environ[HEADLESS_VARIABLE] = "1"
    directory, unusable_count = run_notebooks(
        [find_notebook(name) for name in notebooks] or list_bundled_notebooks(),
        corpus=_make_corpus_spec(corpus),
        profile=profile,
        out=out,
        parameters={name: _parse_value(text) for name, text in parameters},
        workers=workers,
    )
    _print_summary(f"\nNotebooks, figures and tables are in {directory}", unusable_count)


@main.command("sweep")
@click.argument("file", type=_FILE)
@click.option("--out", type=_DIRECTORY, help="Output directory.  [default: runs/<FILE's stem>]")
@click.option("--dry-run", is_flag=True, help="Only list the points.")
@click.option(
    "--workers", type=click.IntRange(1),
    help="Number of concurrent points.  [default: one per GPU, or per four cores]",
)  # fmt: skip
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
def sweep_command(**options: Any) -> None:
    """Run each unfinished point of the TOML grid in FILE, in a separate directory."""
    _print_summary(*run_sweep(**options))


@main.command("report")
@click.argument("directory", type=_DIRECTORY)
def report_command(directory: Path) -> None:
    """Write report.html, which compares the runs and evaluations in DIRECTORY."""
    page = write_report(directory)
    click.echo(f"Wrote {page}. Its tables and figures are also in {directory / 'report-files'}")


@main.command("repeat")
@click.argument("directory", type=_DIRECTORY)
@click.option("--out", type=_DIRECTORY, required=True, help="A new or empty directory.")
@click.option("--corpus", multiple=True, help="The corpus's current path, if it has moved.")
def repeat_command(directory: Path, out: Path, corpus: tuple[str, ...]) -> None:
    """Rerun the notebooks in DIRECTORY, and report the differences."""
    os.environ[HEADLESS_VARIABLE] = "1"
    _print_summary(*repeat_run(directory, out=out, corpus=_make_corpus_spec(corpus)))


@main.command("init")
@click.argument("directory", type=_DIRECTORY)
def init_command(directory: Path) -> None:
    """Copy the notebooks into DIRECTORY, and the grids into its grids/. Nothing is overwritten."""
    targets = {path: directory / path.name for path in list_bundled_notebooks()}
    targets |= {
        path: directory / "grids" / path.name for path in find_bundled_files("grids/*.toml")
    }
    for source, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            click.echo(f"Kept {target}")
        else:
            click.echo(f"Wrote {shutil.copyfile(source, target)}")


@main.command("inspect")
@_CORPUS
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--table", type=_FILE, help="Also write the clips as a new, editable CSV manifest.")
@click.option(
    "--pattern",
    help="Read columns from file paths, such as '{speaker}/{emotion}_{take}.wav'. {} is any text.",
)
@click.option(
    "--column", "columns", multiple=True, metavar="COLUMN=HEADING",
    help="Read a manifest column from this heading, such as path=file_id. May be repeated.",
)  # fmt: skip
@click.option(
    "--relabel", "labels", multiple=True, metavar="OLD=NEW",
    help="Replace a label, such as excited=happy. May be repeated.",
)  # fmt: skip
@_CORRECTIONS
def inspect_command(**options: Any) -> None:
    """Validate and summarise the files of CORPUS: a name, a directory or a table.

    --pattern, --column and --relabel describe any other layout, and --table saves it as a manifest.
    """
    click.echo(inspect_corpus(**options))


@main.command("evaluate")
@_CORPUS
@_SYSTEM
@click.option("--out", type=_DIRECTORY, required=True, help="Output directory.")
@click.option("--test", help="Train on CORPUS and test on this corpus (cross-corpus evaluation).")
@click.option(
    "--by", multiple=True, metavar="COLUMN",
    help="Also score each group of this column, such as sex. May be repeated.",
)  # fmt: skip
@_add_training_options
@_CORRECTIONS
@_SHARE_SPEAKERS
@_DEVICE
def evaluate_command(**options: Any) -> None:
    """Cross-validate a system on CORPUS: a name, a directory or a table.

    Folds are speaker-independent by default. Several corpora are joined on their common emotions.
    The system may also be one of the papers', such as mcil, emoception-2-mfsc or cnn-lstm.
    Writes predictions.csv and metrics.json, which `sercore report` and the explorer can open.
    """
    _print_summary(*evaluate_corpus(**options))


@main.command("train")
@_CORPUS
@_SYSTEM
@click.option("--out", type=_DIRECTORY, required=True, help="A new or empty directory.")
@_add_training_options
@_CORRECTIONS
@_SHARE_SPEAKERS
@_DEVICE
def train_command(**options: Any) -> None:
    """Fit a model on CORPUS: a name, a directory or a table.

    Several corpora are joined on their common emotions. The system may also be one of the papers',
    such as mcil or emoception-2-mfsc. A split column's test rows are never trained on.
    """
    _print_summary(*train_model(**options))


@main.command("predict")
@click.argument("model", type=_DIRECTORY)
@click.argument("audio", nargs=-1, required=True)
@click.option(
    "--timeline/--whole", default=None,
    help="A row per turn, or per file.  [default: a timeline over 15 s]",
)  # fmt: skip
@click.option(
    "--segments", type=_FILE,
    help="Label these turns: a table with start and end, a Praat TextGrid or an RTTM file.",
)  # fmt: skip
@click.option(
    "--neutral", multiple=True, metavar="AUDIO",
    help="Adapt to the one speaker of AUDIO, from a file or directory of their neutral speech.",
)  # fmt: skip
@click.option(
    "--format", "output_format", default="csv", show_default=True,
    type=click.Choice(["csv", "textgrid", "srt"], case_sensitive=False),
    help="textgrid and srt write one recording's timeline.",
)  # fmt: skip
@_DEVICE
def predict_command(**options: Any) -> None:
    """Label AUDIO files or directories with MODEL, on standard output.

    MODEL is a directory from `sercore train`, or `pretrained` for the model in the package.
    Channels or tracks that hold different speakers are labelled separately, except with --whole.
    An unreadable file is reported and skipped, and the exit status is then 3.
    """
    _exit_if_incomplete(write_labels(**options))


@main.command("cache")
@click.option("--clear", is_flag=True, help="Delete all entries. Wait for running jobs first.")
def cache_command(clear: bool) -> None:
    """Show the cache's contents and size."""
    if clear:
        cache_eviction.clear_cache()
    click.echo(cache_eviction.describe_cache())


def _print_summary(summary: str, unusable_count: int) -> None:
    click.echo(summary)
    _exit_if_incomplete(unusable_count)


def _exit_if_incomplete(unusable_count: int) -> None:
    if unusable_count:
        click.echo(f"Finished, but {unusable_count} file(s) could not be used.", err=True)
        sys.exit(_EXIT_INCOMPLETE)


def _make_corpus_spec(corpora: tuple[str, ...]) -> str | list[str] | None:
    return corpora[0] if len(corpora) == 1 else list(corpora) or None


def _parse_value(text: str) -> Any:
    """Parse a JSON value or Python's True, False or None. Return any other text unchanged."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
