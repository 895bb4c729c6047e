"""A dashboard of all linked views."""

from pathlib import Path

from matplotlib.figure import FigureBase

from sercore.widgets.confusion import ConfusionView
from sercore.widgets.controls import Controls
from sercore.widgets.html_panel import SHORTCUT_SCOPE_CLASS
from sercore.widgets.inspector import Inspector
from sercore.widgets.maps import MapView
from sercore.widgets.review import ReviewQueue
from sercore.widgets.selection import Selection
from sercore.widgets.view import LinkedView, make_flex_row


class Explorer(LinkedView):
    """The confusion matrix, review queue, inspector and t-SNE maps of a `Selection`."""

    figsize = (14, 11.5)

    def __init__(self, selection: Selection, corrections: str | Path | None = None) -> None:
        self.controls = Controls(selection)
        self.confusion = ConfusionView(selection, controls=False)
        self.queue = ReviewQueue(selection, corrections)
        self.inspector = Inspector(selection, player=False)
        self.maps = MapView(selection)
        # The two bases fit JupyterLab's output area at 1280 × 720, with the file browser open.
        self.confusion.layout.flex, self.queue.layout.flex = "1 1 330px", "3 1 440px"
        top_row = make_flex_row(self.confusion, self.queue).add_class(SHORTCUT_SCOPE_CLASS)
        top_row.layout.align_items, top_row.layout.grid_gap = "flex-start", "0 12px"
        super().__init__(selection, [self.controls, top_row, self.inspector, self.maps])

    def draw(self, figure: FigureBase) -> None:
        heights = [4.4, 4.2, 2.6]
        top, middle, bottom = figure.subfigures(3, squeeze=False, height_ratios=heights).flat
        left, right = top.subfigures(1, 2, width_ratios=[1, 1.9])
        self.confusion.draw(left)
        self.maps.draw(right)
        self.inspector.draw(middle)
        self.queue.draw(bottom)
