"""Interactive views for JupyterLab. Views that share a `Selection` are linked."""

__lazy_modules__ = ["sercore.widgets.upload"]

from sercore.widgets.confusion import ConfusionView
from sercore.widgets.curves import CurvesView
from sercore.widgets.explorer import Explorer
from sercore.widgets.features import FeaturesView
from sercore.widgets.inspector import Inspector
from sercore.widgets.maps import MapView
from sercore.widgets.review import ReviewQueue
from sercore.widgets.selection import Selection
from sercore.widgets.upload import UploadBox

__all__ = [
    "ConfusionView",
    "CurvesView",
    "Explorer",
    "FeaturesView",
    "Inspector",
    "MapView",
    "ReviewQueue",
    "Selection",
    "UploadBox",
]
