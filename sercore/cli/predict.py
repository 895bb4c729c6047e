"""`sercore predict`: label audio files and directories, as streamed CSV or as a timeline."""

__lazy_modules__ = ["sercore.inference.timelines", "sercore.inference.turns"]

from collections.abc import Callable, Sequence
from pathlib import Path

import click

from sercore.audio.files import describe_other_files, list_directory
from sercore.inference.inputs import parse_audio
from sercore.inference.predictor import Predictor
from sercore.inference.timelines import format_timeline, import_praatio
from sercore.inference.turns import assign_turns
from sercore.tables import FORMULA_PREFIXES, format_csv


def write_labels(
    model: Path,
    audio: Sequence[str],
    *,
    timeline: bool | None,
    segments: Path | None,
    neutral: Sequence[str],
    output_format: str,
    device: str,
) -> int:
    """Write UTF-8 to standard output, CSV in batches. Return the number of unusable inputs."""
    errors = []

    def report_error(error: object) -> None:
        errors.append(error)
        click.echo(error, err=True)

    if segments is not None and timeline is not None:
        raise click.UsageError("--segments cannot be combined with --timeline or --whole.")
    recordings = parse_audio(_list_paths(audio, report_error))
    if output_format != "csv" and len(recordings) != 1:
        raise click.UsageError(
            f"--format {output_format} describes one recording, but AUDIO has {len(recordings)}. "
            "Run the command for each file, or use --format csv."
        )
    if output_format == "textgrid":
        import_praatio()
    if segments is not None:
        recordings = assign_turns(recordings, segments)
    predictor = Predictor.load(model, device=device)
    if neutral:
        predictor = predictor.enrol(parse_audio(_list_paths(neutral, report_error)))
    if output_format == "csv":
        batches = predictor.label_in_batches(recordings, timeline=timeline, on_error=report_error)
        for rows in batches:
            _write_text(format_csv(rows.round(6), index=False, header=rows.empty))
        return len(errors)
    labels = predictor.label(recordings, timeline=timeline is not False, on_error=report_error)
    if not labels.empty:
        needs_duration = segments is not None and output_format == "textgrid"
        duration = recordings[0].measure_duration() if needs_duration else None
        _write_text(format_timeline(labels, output_format, duration=duration))
    return len(errors)


def _list_paths(audio: Sequence[str], report_error: Callable[[object], None]) -> list[str]:
    paths, other_files = [], []
    for name in audio:
        if not Path(name).is_dir():
            paths.append(name)
            continue
        listing = list_directory(Path(name))
        paths += map(str, listing.audio_files)
        other_files += listing.other_files
        if not listing.audio_files:
            report_error(f"{name} holds no audio files.")
    if other_files:
        click.echo(describe_other_files(other_files), err=True)
    # With "./" in front, a name is not a spreadsheet formula and still opens.
    return [f"./{path}" if path.startswith(FORMULA_PREFIXES) else path for path in paths]


def _write_text(text: str) -> None:
    """Write UTF-8 in any locale. A file name that is not UTF-8 keeps its bytes."""
    click.echo(text.encode(errors="surrogateescape"), nl=False)
