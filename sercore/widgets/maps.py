"""Interactive t-SNE maps of a result's clips."""

import asyncio
from dataclasses import dataclass
from itertools import cycle, product

import ipywidgets
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from matplotlib.figure import FigureBase
from numpy.typing import NDArray

from sercore.plots.projection import clamp_perplexity, compute_tsne
from sercore.plots.style import get_emotion_colours
from sercore.results.reader import Result
from sercore.tables import select_emotion_columns
from sercore.widgets.html_panel import HtmlPanel
from sercore.widgets.selection import Change, Selection
from sercore.widgets.view import LinkedView, make_control, make_flex_row, set_options

MAX_POINTS = 2000
"""A map of more clips shows a random sample of this size. A CREMA-D fold has at most 1,556."""

_MAX_LEGEND_ENTRIES = 28
_MARKER_PATHS = {
    "o": "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "s": "m-4-4h8v8h-8z",
    "^": "m0-5.5 5.5 9.5h-11z",
    "D": "m0-5.5 5.5 5.5-5.5 5.5-5.5-5.5z",
}
_PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f"]
_COLOUR_VARIABLES = ["emotion", "prediction", "correctness", "speaker", "disagreement"]
_ALL_FOLDS = -1
_BIN_LABELS = ["0–0.2", "0.2–0.4", "0.4–0.6", "0.6–0.8", "0.8–1"]
_MISSING_LABEL = "unknown"

type _Styles = dict[str, tuple[str, str]]
"""A colour and a marker by legend label."""


@dataclass(frozen=True)
class _Projection:
    result: Result
    keys: NDArray[np.int64]
    """Each point's row index in the selection's result."""
    rows: NDArray[np.int64]
    """Each point's row index in `result`."""
    points: NDArray[np.float32]
    clip_count: int
    """The number of clips from which the points were sampled."""


class MapView(LinkedView):
    """A t-SNE map per stage. Hover identifies a clip, a click plays it, and a lasso selects."""

    def __init__(self, selection: Selection) -> None:
        self._is_syncing = False
        self._projections: list[_Projection] = []  # Empty while a request is pending.
        self._request: tuple[Result, int, int] | None = None
        self.colour = make_control(
            ipywidgets.Dropdown, "colour by", self._render_maps, options=_COLOUR_VARIABLES
        )
        self.fold = make_control(ipywidgets.Dropdown, "map of fold", self._request_projections)
        self.perplexity = make_control(
            ipywidgets.IntSlider, "perplexity", self._request_projections, value=20, min=5, max=50,
            step=5, continuous_update=False,
        )  # fmt: skip
        self.scatter = HtmlPanel(on_click=self._handle_click, on_lasso=self._handle_lasso)
        self.caption = HtmlPanel()
        toolbar = make_flex_row(self.colour, self.fold, self.perplexity)
        super().__init__(selection, [toolbar, self.scatter, self.caption])
        selection.add_observer(self._handle_change)

    @property
    def figsize(self) -> tuple[float, float]:  # type: ignore[override]
        result = self._selection.result
        return 1.4 + 4.4 * len(result.run.results[result.model]), 4.2

    def draw(self, figure: FigureBase) -> None:
        assert self._request
        projections = self._projections or _compute_projections(*self._request)
        point_labels, styles = self._assign_styles(projections)
        axes = figure.subplots(1, len(projections), squeeze=False)[0]
        handles = {}
        for ax, projection, labels in zip(axes, projections, point_labels, strict=True):
            alphas = np.where(self._selection.selected_mask[projection.keys], 1, 0.25)
            area = 26 * _get_marker_scale(projection) ** 2
            for label, (colour, marker) in styles.items():
                if (mask := labels == label).any():
                    x, y = projection.points[mask].T
                    ax.scatter(x, y, s=area, c=colour, marker=marker, alpha=alphas[mask], lw=0)
                    (handles[label],) = ax.plot([], [], marker, color=colour)
            ax.set(xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
            ax.set_title(str(projection.result))
        legend = [label for label in styles if label in handles][:_MAX_LEGEND_ENTRIES]
        axes[-1].legend(
            [handles[label] for label in legend], legend, title=self.colour.value,
            loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(legend) // 15,
        )  # fmt: skip
        figure.supxlabel(self._format_caption(projections[0]), size="small")

    def _handle_change(self, change: Change) -> None:
        selection, result = self._selection, self._selection.result
        if change >= Change.FILTERS:
            self._is_syncing = True
            variables = [*_COLOUR_VARIABLES]
            if select_emotion_columns(result.table, "votes").any(axis=None):
                variables.append("listener agreement")
            if "clarity" in result.table:
                variables.append("clarity")
            set_options(self.colour, variables)
            # Embeddings are comparable only within a fold. Probabilities are across folds.
            is_pooled = result.get_array("embeddings") is None
            if is_pooled and len(result.table) <= MAX_POINTS:
                set_options(self.fold, [("all", _ALL_FOLDS)])
            else:
                options = [(str(fold), fold) for fold in np.unique(result.table.fold).tolist()]
                folds = result.table.fold[selection.filter_mask].unique().tolist()
                if is_pooled:
                    options.append(("all", _ALL_FOLDS))
                is_valid = self.fold.value in folds or (is_pooled and self.fold.value == _ALL_FOLDS)
                fold = self.fold.value if is_valid else min(folds, default=None)
                set_options(self.fold, options, fold)
            self._is_syncing = False
            self._request_projections()
        self._update_highlights()

    def _request_projections(self) -> None:
        request = self._selection.result, self.fold.value, self.perplexity.value
        if self._is_syncing or request == self._request:
            return

        def apply_projections(projections: list[_Projection]) -> None:
            if request == self._request:  # Otherwise a newer request has superseded it.
                self._projections = projections
                self._render_maps()

        is_first_request, self._request, self._projections = self._request is None, request, []
        if is_first_request or not (loop := _get_running_loop()):
            apply_projections(_compute_projections(*request))
        else:
            # Run t-SNE in a thread, so that the kernel keeps handling widget events.
            self.caption.render_macro("note", text="Computing t-SNE…")
            future = loop.run_in_executor(None, _compute_projections, *request)
            future.add_done_callback(lambda future: apply_projections(future.result()))

    def _render_maps(self) -> None:
        if self._is_syncing or not self._projections:
            return
        point_labels, styles = self._assign_styles(self._projections)
        svg_styles = {
            label: (colour, _MARKER_PATHS[marker]) for label, (colour, marker) in styles.items()
        }
        plots = [
            (projection.result, _list_svg_points(projection, labels, svg_styles))
            for projection, labels in zip(self._projections, point_labels, strict=True)
        ]
        legend = list(svg_styles.items())[:_MAX_LEGEND_ENTRIES]
        self.scatter.render_macro("scatter_plots", plots=plots, legend=legend)
        self._update_highlights()

    def _update_highlights(self) -> None:
        if self._projections:
            keys = self._projections[0].keys
            self.scatter.unselected_keys = keys[~self._selection.selected_mask[keys]].tolist()
            self.scatter.current_key = self._selection.current_row
            hint = "Click a point to play it, or drag a lasso to select."
            caption = self._format_caption(self._projections[0])
            self.caption.render_macro("note", text=f"{caption} {hint}")

    def _format_caption(self, projection: _Projection) -> str:
        selection, keys = self._selection, projection.keys
        has_embeddings = projection.result.get_array("embeddings") is not None
        scope = f"{projection.clip_count:,} clips"
        if len(keys) < projection.clip_count:
            scope = f"a sample of {len(keys):,} of the {scope}"
        if self.fold.value != _ALL_FOLDS:
            scope += f" in fold {self.fold.value}"
        return (
            f"{'Embeddings' if has_embeddings else 'Log-probabilities'} of {scope}, "
            f"perplexity {clamp_perplexity(self.perplexity.value, len(keys))}: "
            f"{selection.selected_mask[keys].sum():,} of the {len(selection.rows):,} "
            "selected clips."
        )

    def _assign_styles(
        self, projections: list[_Projection]
    ) -> tuple[list[NDArray[np.str_]], _Styles]:
        """Return the legend label of every point, by projection, and the style of each label."""
        variable = self.colour.value
        point_labels = [
            _label_points(projection, variable).to_numpy(str) for projection in projections
        ]
        labels = np.unique(np.concatenate(point_labels)).tolist()
        if variable in ("emotion", "prediction"):
            colours = get_emotion_colours(projections[0].result.emotions)
            styles = dict(zip(colours, zip(colours.values(), cycle(_MARKER_PATHS)), strict=True))
        elif variable == "correctness":
            styles = {"correct": (_PALETTE[0], "o"), "incorrect": (_PALETTE[1], "^")}
        elif variable == "speaker":
            pairs = cycle((colour, marker) for marker, colour in product(_MARKER_PATHS, _PALETTE))
            styles = dict(zip(labels, pairs, strict=False))
        else:
            colormap = matplotlib.colormaps["viridis"]
            bin_colours = colormap(np.linspace(0, 1, len(_BIN_LABELS)))
            styles = {
                label: (to_hex(colour), "o")
                for label, colour in zip(_BIN_LABELS, bin_colours, strict=True)
            } | {_MISSING_LABEL: (_PALETTE[-1], "s")}
            styles = {label: style for label, style in styles.items() if label in labels}
        return point_labels, styles

    def _handle_click(self, row: int) -> None:
        if self._projections:  # While a request is pending, the displayed keys are stale.
            self._selection.play_row(row)

    def _handle_lasso(self, rows: list[int]) -> None:
        if self._projections:
            mask = np.zeros_like(self._selection.selected_mask)
            mask[rows] = True
            self._selection.select_rows(mask, "in the lasso")


def _compute_projections(result: Result, fold: int, perplexity: int) -> list[_Projection]:
    """Project the same sample of clips for each stage of `result`'s model."""
    stages = [stage for _, stage in sorted(result.run.results[result.model].items(), reverse=True)]
    is_in_fold = (result.table.fold == fold).to_numpy() | (fold == _ALL_FOLDS)
    is_in_all_stages = np.all([result.get_row_indices(stage) >= 0 for stage in stages], axis=0)
    candidates = np.flatnonzero(is_in_fold & is_in_all_stages)
    keys = np.sort(np.random.default_rng(0).permutation(candidates)[:MAX_POINTS])
    projections = []
    for stage in stages:
        rows, embeddings = result.get_row_indices(stage)[keys], stage.get_array("embeddings")
        x = np.log(stage.probabilities[rows] + 1e-4) if embeddings is None else embeddings[rows]
        points = compute_tsne(x, perplexity=perplexity)
        projections.append(_Projection(stage, keys, rows, points, len(candidates)))
    return projections


def _label_points(projection: _Projection, variable: str) -> pd.Series:
    table = projection.result.table.iloc[projection.rows]
    if variable == "correctness":
        return (table.emotion == table.predicted).map({True: "correct", False: "incorrect"})
    if variable == "disagreement":
        return _bin_proportions(projection.result.uncertainty.disagreement.iloc[projection.rows])
    if variable == "listener agreement":
        votes = select_emotion_columns(table, "votes")
        return _bin_proportions(votes.max(axis=1) / votes.sum(axis=1))
    if variable == "clarity":
        return _bin_proportions(table.clarity)
    return table["predicted" if variable == "prediction" else variable]


def _bin_proportions(proportions: pd.Series) -> pd.Series:
    """Return the label in `_BIN_LABELS` of each proportion. A bin includes its lower bound."""
    bin_count = len(_BIN_LABELS)
    indices = np.floor((proportions.astype(float) * bin_count).round(6)).clip(0, bin_count - 1)
    return indices.map(dict(enumerate(_BIN_LABELS))).fillna(_MISSING_LABEL)


def _list_svg_points(
    projection: _Projection, labels: NDArray[np.str_], styles: _Styles
) -> list[tuple[int, str, tuple[str, str], str]]:
    """Return each point's key, transform, style and tooltip, for a 420 × 340 view box."""
    table, points = projection.result.table.iloc[projection.rows], projection.points
    normalised = (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(min=1e-9)
    positions = normalised * [400, -320] + [10, 330]
    scale = _get_marker_scale(projection)
    tooltips = (table["clip"] + ": " + table.emotion + " as " + table.predicted).tolist()
    return [
        (key, f"translate({x:.1f} {y:.1f})scale({scale})", styles[label], tooltip)
        for key, (x, y), label, tooltip in zip(
            projection.keys.tolist(), positions.tolist(), labels.tolist(), tooltips, strict=True
        )
    ]


def _get_marker_scale(projection: _Projection) -> float:
    return 1 if len(projection.keys) < 500 else 0.6


def _get_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
