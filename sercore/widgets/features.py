"""An interactive view of the feature extraction settings."""

import dataclasses
import warnings

import ipywidgets
import pandas as pd
from matplotlib.figure import FigureBase

from sercore.audio import load_audio
from sercore.audio.features import KINDS, compute_features
from sercore.errors import SercoreError
from sercore.widgets.html_panel import HtmlPanel
from sercore.widgets.signal_plot import SignalPlot, apply_colormap
from sercore.widgets.view import View, make_control, make_flex_row

_MAX_SECONDS = 10
_SLIDER_OPTIONS = {
    "window": [2**power for power in range(7, 13)],
    "hop": [2**power for power in range(6, 12)],
    "bands": [16, 24, 40, 64, 96, 128, 192],
    "coefficients": [4, 8, 13, 20, 40, 64],
}


class FeaturesView(View):
    """The MFSC and MFCC of the first 10 s of a trimmed clip, with sliders for their settings.

    Parameters
    ----------
    clips
        A clip table.
    row
        The index of the initial clip.
    source
        The footer of the static figure.
    """

    figsize = (8, 5)

    def __init__(self, clips: pd.DataFrame, *, row: int = 0, source: str = "") -> None:
        self._clips, self.source = clips, source
        self.row = make_control(
            ipywidgets.BoundedIntText, "row", self._render_features, value=row % len(clips),
            max=len(clips) - 1,
        )  # fmt: skip
        self.sliders = {
            name: make_control(
                ipywidgets.SelectionSlider, name, self._render_features, options=options,
                value=getattr(KINDS["mfcc"], name),
            )
            for name, options in _SLIDER_OPTIONS.items()
        }  # fmt: skip
        self.signal_panel = HtmlPanel()
        super().__init__([make_flex_row(self.row, *self.sliders.values()), self.signal_panel])
        self._render_features()

    def draw(self, figure: FigureBase) -> None:
        figure.suptitle(self._title, weight="bold", size="medium")
        if self.plot:
            self.plot.draw(figure)

    def _render_features(self) -> None:
        clip, sample_rate = self._clips.iloc[self.row.value], KINDS["mfcc"].sample_rate
        try:
            waveform = load_audio(clip.path, sample_rate=sample_rate, trim=True)
        except SercoreError as error:
            self._title, self.plot = str(error), None
            self.signal_panel.render_macro("paragraph", text=self._title)
            return
        waveform = waveform[: _MAX_SECONDS * sample_rate]
        values = {name: slider.value for name, slider in self.sliders.items()}
        values["coefficients"] = min(values["coefficients"], values["bands"])
        values["frames"] = 1 + len(waveform) // values["hop"]
        mfcc = dataclasses.replace(KINDS["mfcc"], **values)
        mfsc = dataclasses.replace(mfcc, coefficients=None)
        window_ms, hop_ms = 1000 * mfsc.window / sample_rate, 1000 * mfsc.hop / sample_rate
        settings_by_title = {
            f"MFSC: {mfsc.bands} mel bands, {window_ms:.0f} ms window, {hop_ms:.0f} ms hop": mfsc,
            f"MFCC: {mfcc.coefficients} coefficients": mfcc,
        }
        # librosa warns about empty mel filters at short windows, which the image already shows.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            images = {
                title: (apply_colormap(compute_features(waveform, settings), settings), settings)
                for title, settings in settings_by_title.items()
            }
        self.plot = SignalPlot(waveform, mfsc, images)
        self._title = clip["clip"] + ("" if pd.isna(clip.emotion) else f" ({clip.emotion})")
        self.signal_panel.render_macro("signal", plot=self.plot, title=self._title)
