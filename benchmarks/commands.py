"""Start-up time, each command on a few clips, and all notebooks with a cold and a warm cache."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.clips import get_corpus_name
from benchmarks.timing import SERCORE, format_comparison, time_command
from sercore import load_corpus
from sercore.utils.cache import use_temporary_cache

_MAX_RUN_SECONDS = 600


def time_start_up() -> Iterator[str]:
    torch = time_command(sys.executable, "-c", "import torch", repeat_count=3)
    package = time_command(sys.executable, "-c", "import sercore", repeat_count=3)
    yield format_comparison("import sercore", package, "import torch", torch, target=3)
    usage = time_command(SERCORE, "--help", repeat_count=3)
    yield format_comparison("sercore --help", usage, "import torch", torch, target=3)


def time_small_corpus(directory: Path) -> Iterator[str]:
    """Time each command on two emotions of six speakers, from an empty cache."""
    clips = load_corpus(get_corpus_name()).drop_duplicates(["speaker", "emotion"])
    clips = clips[
        clips.speaker.isin(clips.speaker.unique()[:6]) & clips.emotion.isin(["angry", "sad"])
    ]
    manifest, evaluation, model = (directory / name for name in ("clips.csv", "scores", "model"))
    clips[["path", "speaker", "emotion"]].to_csv(manifest, index=False)
    commands: dict[str, list[str | Path]] = {
        "inspect": [manifest],
        "evaluate": [manifest, "--system", "fast", "--out", evaluation],
        "train": [manifest, "--system", "fast", "--out", model],
        "predict": [model, *clips.path],
        "report": [evaluation],
    }
    for name, arguments in commands.items():
        with use_temporary_cache():
            measurement = time_command(SERCORE, name, *arguments)
        yield f"sercore {name}, {len(clips)} clips: {measurement}"


def time_notebooks(directory: Path, profile: str = "quick") -> Iterator[str]:
    """Time `sercore run` by the wall clock, from an empty cache and then again."""
    arguments = SERCORE, "run", "--corpus", get_corpus_name(), "--profile", profile, "--out"
    with use_temporary_cache():
        cold, warm = (time_command(*arguments, directory / name) for name in ("cold", "warm"))

    def list_durations(name: str) -> str:
        durations = {
            path.name[:2]: json.loads(path.read_bytes())["metadata"]["papermill"]["duration"]
            for path in sorted(directory.glob(f"{name}/*.ipynb"))
        }
        return ", ".join(f"{number}: {seconds:.0f} s" for number, seconds in durations.items())

    verdict = "meets" if cold.seconds <= _MAX_RUN_SECONDS else "MISSES"
    yield f"make run: {cold} ({verdict} {_MAX_RUN_SECONDS} s)\n  {list_durations('cold')}"
    tables = [
        {path.name: path.read_bytes() for path in directory.glob(f"{name}/figures/results/*/*.csv")}
        for name in ("cold", "warm")
    ]
    check = f"{len(tables[0])} identical predictions tables.\n  {list_durations('warm')}"
    assert tables[0] == tables[1]
    yield format_comparison("make run again", warm, "the first run", cold, target=10, check=check)
    assert "NOT significantly above" not in cold.result


def run_benchmarks(directory: Path) -> Iterator[str]:
    yield from time_start_up()
    yield from time_small_corpus(directory)
    yield from time_notebooks(directory)
