"""The observable state that linked views share."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sercore.errors import SercoreError, require_choice
from sercore.results.reader import Result, StoredRun
from sercore.results.recent_runs import find_recent_runs

FILTERS = ("fold", "speaker", "sex", "clarity")
SORT_KEYS = ("mislabelling", "disagreement", "clip")


class Change(IntEnum):
    """The scope of a state change. Each value implies all lower values."""

    CURRENT_ROW = 1
    SELECTED_ROWS = 2
    FILTERS = 3
    RESULT = 4


class Selection:
    """A subset of the clips of a stored result. Initially all clips are selected.

    Parameters
    ----------
    *directories
        Run directories, or directories of runs such as `runs/`. By default, `runs/`, `../runs/`
        and the directory that last received predictions.
    model
        The initial result, such as ``"best"`` or ``"mcil-resnet34"``, from the newest run that
        has it.
    clips
        A clip table with the current audio paths, if the audio has moved since the run.

    Attributes
    ----------
    runs, result
        All runs in `directories`, newest first, and the displayed result.
    filter_mask, selected_mask : (n_clips,)
        Which rows of `result` pass the filters, and which of those are selected.
    rows : (n_selected,)
        The selected row indices, ordered by `sort_key`.
    current_row
        The row index that the inspector shows, or None.
    is_playing
        Whether playback of `current_row` was requested.
    description
        How the clips were selected, for display.
    """

    def __init__(
        self, *directories: str | Path, model: str | None = None, clips: pd.DataFrame | None = None
    ) -> None:
        self.runs = find_recent_runs(*directories, clips=clips)
        if not self.runs:
            paths = ", ".join(map(str, directories)) or "runs/ or ../runs/"
            raise SercoreError(f"No run has stored results in {paths}. Run notebook 03, 05 or 06.")
        self.filters: dict[str, Any] = {}
        self.sort_key, self.description, self.is_playing = SORT_KEYS[0], "", False
        self.current_row: int | None = None
        self._observers: list[Callable[[Change], object]] = []
        self._sort_rows = lru_cache(16)(_sort_rows)
        self._user_mask: NDArray[np.bool_] | None = None
        run = next((run for run in self.runs if model in run.results), self.runs[0])
        self.result = _get_result(run, model or next(iter(run.results)), "after")
        self._update_state(Change.RESULT)

    @property
    def frame(self) -> pd.DataFrame:
        """The selected rows of the predictions and clip tables, ordered by `sort_key`."""
        tables = [table.iloc[self.rows] for table in (self.result.table, self.result.uncertainty)]
        return pd.concat(tables, axis=1).reset_index(drop=True)

    @property
    def current_index(self) -> int | None:
        """The index of `current_row` in `rows`, or None if it is not selected."""
        indices = np.flatnonzero(self.rows == self.current_row)
        return int(indices[0]) if len(indices) else None

    def add_observer(self, callback: Callable[[Change], object]) -> None:
        """Call `callback` now, and after every change."""
        self._observers.append(callback)
        callback(Change.RESULT)

    def show(self, model: str, stage: str | None = None, *, run: StoredRun | None = None) -> None:
        """Switch to another result. Selected clips that it contains stay selected."""
        if stage:
            require_choice("stage", stage, ["before", "after"])
        result = _get_result(run or self.result.run, model, stage or self.result.stage)
        previous_rows = result.get_row_indices(self.result)
        if not (previous_rows >= 0).any():
            self._user_mask, self.description = None, ""
        elif self._user_mask is not None:
            self._user_mask = self._user_mask[previous_rows] & (previous_rows >= 0)
        matches = np.flatnonzero(previous_rows == self.current_row)
        self.result, self.current_row = result, int(matches[0]) if len(matches) else None
        self.filters = {
            name: value
            for name, value in self.filters.items()
            if name in result.table and (name == "clarity" or (result.table[name] == value).any())
        }
        self._update_state(Change.RESULT)

    def filter(self, **filters: Any) -> None:
        """Filter by `fold`, `speaker`, `sex` or a `clarity` range (low, high). None clears it."""
        for name in filters:
            require_choice("filter", name, [name for name in FILTERS if name in self.result.table])
        merged = self.filters | filters
        self.filters = {name: value for name, value in merged.items() if value is not None}
        self._update_state(Change.FILTERS)

    def select(self, clips: Iterable[str] | None, description: str = "given by id") -> None:
        """Select clips by id. None selects all clips. Titles show `description` after "clips"."""
        if clips is None:
            self.select_rows(None, "")
        else:
            ids = [clips] if isinstance(clips, str) else list(clips)
            self.select_rows(self.result.table["clip"].isin(ids).to_numpy(), description)

    def select_rows(self, mask: NDArray[np.bool_] | None, description: str) -> None:
        """Select the rows of `result` where `mask` is true. None selects all rows."""
        self._user_mask, self.description, self.current_row = mask, description, None
        self._update_state(Change.SELECTED_ROWS)

    def sort_rows(self, key: str) -> None:
        """Sort the selected rows by one of `SORT_KEYS`, and make the first row current."""
        require_choice("sort key", key, SORT_KEYS)
        self.sort_key, self.current_row = key, None
        self._update_state(Change.SELECTED_ROWS)

    def set_current_row(self, row: int) -> None:
        """Make a row of `result` current, without playing it."""
        self.current_row, self.is_playing = row, False
        self._notify_observers(Change.CURRENT_ROW)

    def play_row(self, row: int) -> None:
        """Make a row of `result` current, and request its playback."""
        self.current_row, self.is_playing = row, True
        self._notify_observers(Change.CURRENT_ROW)

    def play_current_row(self) -> None:
        """Request playback of the current row, if there is one."""
        if self.current_row is not None:
            self.play_row(self.current_row)

    def play_adjacent_row(self, offset: int) -> None:
        """Play the selected row at `offset` from the current row, wrapping around."""
        if len(self.rows):
            index = 0 if self.current_index is None else self.current_index + offset
            self.play_row(int(self.rows[index % len(self.rows)]))

    def describe_filters(self) -> str:
        """Return the active filters as text, such as "sex female, clarity 0–0.5"."""
        return ", ".join(
            f"clarity {value[0]:g}–{value[1]:g}" if name == "clarity" else f"{name} {value}"
            for name, value in self.filters.items()
        )

    def _compute_filter_mask(self) -> NDArray[np.bool_]:
        mask = np.ones(len(self.result.table), bool)
        for name, value in self.filters.items():
            column = self.result.table[name]
            mask &= (column.between(*value) if name == "clarity" else column == value).to_numpy()
        return mask

    def _update_state(self, change: Change) -> None:
        if change >= Change.FILTERS:
            self.filter_mask = self._compute_filter_mask()
        self.selected_mask = self.filter_mask
        if self._user_mask is not None:
            self.selected_mask = self.filter_mask & self._user_mask
        sorted_rows = self._sort_rows(self.result, self.sort_key)
        self.rows: NDArray[np.int64] = sorted_rows[self.selected_mask[sorted_rows]]
        if self.current_row is None or not self.selected_mask[self.current_row]:
            self.current_row = int(self.rows[0]) if len(self.rows) else None
        self.is_playing = False
        self._notify_observers(change)

    def _notify_observers(self, change: Change) -> None:
        for callback in self._observers:
            callback(change)


def _get_result(run: StoredRun, model: str, stage: str) -> Result:
    require_choice("model", model, run.results)
    stages = run.results[model]
    return stages.get(stage) or stages.get("after") or next(iter(stages.values()))


def _sort_rows(result: Result, key: str) -> NDArray[np.int64]:
    values = result.table["clip"] if key == "clip" else -result.uncertainty[key]
    return np.argsort(values.to_numpy(), kind="stable")
