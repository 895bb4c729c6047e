"""The controls that set a selection's result and filters."""

import ipywidgets
from ipywidgets import Dropdown

from sercore.widgets.selection import Change, Selection
from sercore.widgets.view import make_button, make_control, make_flex_row, set_options

_NO_FILTER = -1
_FULL_CLARITY_RANGE = (0, 1)


class Controls(ipywidgets.VBox):  # type: ignore[misc]
    """Selectors for run, model and stage, and filters for fold, speaker, sex and clarity."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._is_syncing = selection, False
        self.selectors = {
            name: make_control(Dropdown, name, self._apply_selectors)
            for name in ("run", "model", "stage")
        }
        self.filters = {
            name: make_control(Dropdown, name, self._apply_filters)
            for name in ("fold", "speaker", "sex")
        }
        self.clarity = make_control(
            ipywidgets.FloatRangeSlider, "clarity", self._apply_filters, value=_FULL_CLARITY_RANGE,
            min=0, max=1, step=0.05, continuous_update=False,
        )  # fmt: skip
        self.selectors["run"].layout.max_width = "340px"
        self.reset_button = make_button("Select all", lambda: selection.select(None))
        super().__init__(
            [
                make_flex_row(*self.selectors.values()),
                make_flex_row(*self.filters.values(), self.clarity, self.reset_button),
            ]
        )
        selection.add_observer(self._handle_change)

    def _apply_selectors(self) -> None:
        if self._is_syncing:
            return
        run, model, stage = (dropdown.value for dropdown in self.selectors.values())
        if model not in run.results:
            model = next(iter(run.results))
        self._selection.show(model, stage, run=run)

    def _apply_filters(self) -> None:
        if self._is_syncing:
            return
        filters = {
            name: dropdown.value if dropdown.index else None
            for name, dropdown in self.filters.items()
            if not dropdown.disabled
        }
        if not self.clarity.disabled:
            is_full_range = self.clarity.value == _FULL_CLARITY_RANGE
            filters["clarity"] = None if is_full_range else self.clarity.value
        self._selection.filter(**filters)

    def _handle_change(self, change: Change) -> None:
        selection, result = self._selection, self._selection.result
        self._is_syncing = True
        if change >= Change.RESULT:
            runs = [(f"{run.directory.name}: {run.label}", run) for run in selection.runs]
            stages = [(stage or "final", stage) for stage in result.run.results[result.model]]
            set_options(self.selectors["run"], runs, result.run)
            set_options(self.selectors["model"], list(result.run.results), result.model)
            set_options(self.selectors["stage"], sorted(stages, reverse=True), result.stage)
            table = result.table
            for name, dropdown in self.filters.items():
                values = table[name].dropna().unique().tolist() if name in table else []
                options = [(str(value), value) for value in sorted(values)]
                set_options(dropdown, [("all", _NO_FILTER), *options])
            self.clarity.disabled = "clarity" not in table
        if change >= Change.FILTERS:
            for name, dropdown in self.filters.items():
                value = selection.filters.get(name)
                dropdown.value = value if value in dict(dropdown.options).values() else _NO_FILTER
            self.clarity.value = selection.filters.get("clarity", _FULL_CLARITY_RANGE)
        self._is_syncing = False
