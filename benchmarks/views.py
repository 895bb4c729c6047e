"""Latency of the explorer, with all views linked.

Each is measured from the browser's message to the serialisation of the last update.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
from ipywidgets import Widget

from benchmarks.synthetic_run import write_run
from sercore import widgets


def measure_milliseconds(action: Callable[[int], object], repeat_count: int = 9) -> float:
    """Return the median duration of `action(index)` over `repeat_count` indices."""
    durations = []
    for index in range(repeat_count):
        start = time.perf_counter()
        action(index)
        durations.append(1000 * (time.perf_counter() - start))
    return statistics.median(durations)


def measure_latencies(directory: Path, size: int) -> dict[str, float]:
    clips = write_run(directory, clip_count=size, member_count=5)
    start = time.perf_counter()
    selection = widgets.Selection(directory)
    explorer = widgets.Explorer(selection, directory / "corrections.csv")
    open_milliseconds = 1000 * (time.perf_counter() - start)
    controls, maps = explorer.controls, explorer.maps

    def make_value_timer(widget: Widget, *values: object) -> partial[float]:
        return partial(
            measure_milliseconds,
            lambda index: setattr(widget, "value", values[index % len(values)]),
        )

    def make_event_timer(
        widget: Widget, keys: Callable[[int], object], event: str = "click"
    ) -> partial[float]:
        return partial(measure_milliseconds, lambda index: widget.handle_event(event, keys(index)))

    speakers = [*clips.speaker.unique()[:8], -1]
    actions = {
        "click a cell": make_event_timer(explorer.confusion.matrix, int),
        "lasso 500 points": make_event_timer(
            maps.scatter, lambda start: list(range(start, 1500 + start, 3)), "lasso"
        ),
        "click a point and play": make_event_timer(maps.scatter, int),
        "correct a label": make_event_timer(explorer.queue.label_buttons, lambda index: index % 3),
        "filter by speaker": make_value_timer(controls.filters["speaker"], *speakers),
        "filter by clarity": make_value_timer(controls.clarity, (0, 1), (0.2, 0.8)),
        "recolour the maps": make_value_timer(maps.colour, "speaker", "emotion"),
        "change the stage": make_value_timer(controls.selectors["stage"], "before", "after"),
    }
    latencies = {}
    for name, action in actions.items():
        selection.select(None)
        latencies[name] = action()
    return latencies | {"open, with t-SNE": open_milliseconds}


def run_benchmarks(directory: Path) -> Iterator[str]:
    def serialise(widget: Widget, message: object, buffers: object = None) -> None:
        json.dumps(message)

    with mock.patch.object(Widget, "_send", serialise):
        table = {
            f"{size:,} clips": measure_latencies(directory / str(size), size)
            for size in (20_000, 200_000)
        }
    yield pd.DataFrame(table).rename_axis(columns="ms").round().to_string()
