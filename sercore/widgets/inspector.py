"""A view of a clip's audio, features, saliency map and predictions."""

__lazy_modules__ = ["sercore.inference.recogniser", "sercore.models.saliency"]

import textwrap
from functools import cache

import pandas as pd
from matplotlib.figure import FigureBase

from sercore import audio
from sercore.audio.features import compute_features, extend_to_clip
from sercore.errors import SercoreError
from sercore.inference.recogniser import Recogniser
from sercore.models.saliency import (
    align_window_maps,
    compute_occlusion_map,
    make_whole_clip_settings,
)
from sercore.results.reader import Result
from sercore.tables import select_emotion_columns
from sercore.widgets.clip_audio import read_clip_audio
from sercore.widgets.heatmap import Heatmap
from sercore.widgets.html_panel import HtmlPanel
from sercore.widgets.player import make_player_toolbar
from sercore.widgets.selection import Change, Selection
from sercore.widgets.signal_plot import SignalPlot, apply_colormap, overlay_saliency
from sercore.widgets.view import LinkedView, make_button, make_flex_row


class Inspector(LinkedView):
    """The waveform, features, saliency map and predictions of the selection's current clip.

    Parameters
    ----------
    player
        Whether to include the audio player.
    """

    figsize = (11.5, 4.2)

    def __init__(self, selection: Selection, *, player: bool = True) -> None:
        self._load_model = cache(Recogniser.load)
        self._rendered_key: tuple[Result, int] | None = None
        self._plot: SignalPlot | None = None
        self.explain_button = make_button(
            "Explain", self.show_occlusion_map, "Occlusion map of the model that notebook 08 saves"
        )
        self.heading, self.signal_panel = HtmlPanel(), HtmlPanel()
        self.probability_panel = HtmlPanel()
        self.heading.layout.flex = "1 1 300px"
        self.signal_panel.layout.flex, self.signal_panel.layout.max_width = "3 1 380px", "640px"
        self.probability_panel.layout.flex = "1 1 min-content"
        children = [
            make_flex_row(self.heading, self.explain_button),
            make_flex_row(self.signal_panel, self.probability_panel),
        ]
        super().__init__(
            selection, [make_player_toolbar(selection), *children] if player else children
        )
        selection.add_observer(self._handle_change)

    def show_occlusion_map(self) -> None:
        """Show the occlusion saliency map of the run's saved model (25 forward passes)."""
        if self._selection.current_row is not None:
            self.signal_panel.render_macro("note", text="Computing the occlusion map…")
            self._render_signal(use_occlusion=True)

    def draw(self, figure: FigureBase) -> None:
        figure.suptitle(self._title, weight="bold", size="medium")
        if self._selection.current_row is None:
            return
        left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[1.25, 1]).flat
        if self._plot:
            self._plot.draw(left)
        else:
            left.text(0.5, 0.5, textwrap.fill(self._error_message, 60), ha="center", va="center")
        self.heatmap.draw(ax := right.subplots())
        ax.set_title("Probabilities and votes (%)", weight="normal")

    def _handle_change(self, change: Change) -> None:
        selection = self._selection
        result, row = selection.result, selection.current_row
        self.explain_button.disabled = not (result.run.directory / "model").is_dir()
        if row is None:
            self._title, self._rendered_key = "No clip is selected.", None
            self.heading.render_macro("paragraph", text=self._title)
            self.signal_panel.content = self.probability_panel.content = ""
            return
        self._clip = clip = result.table.iloc[row]
        self._title = f"{clip['clip']}: {clip.emotion}, predicted {clip.predicted} by {result}"
        detail = f"speaker {clip.speaker}"
        if (index := selection.current_index) is not None:
            detail += f", {index + 1} of {len(selection.rows):,}"
        self.heading.render_macro("heading", title=self._title, detail=f"({detail})")
        if self._rendered_key != (result, row):
            self._rendered_key = result, row
            self._render_signal(use_occlusion=False)
            self.heatmap = Heatmap(100 * _tabulate_probabilities(result, row), vmax=100)
            self.probability_panel.render_macro("probability_table", heatmap=self.heatmap)

    def _render_signal(self, *, use_occlusion: bool) -> None:
        self._error_message = ""
        try:
            self._plot = self._make_plot(use_occlusion=use_occlusion)
        except SercoreError as error:
            # A failed occlusion map leaves the clip's existing plot valid.
            self._plot, self._error_message = self._plot if use_occlusion else None, str(error)
        self.signal_panel.render_macro("signal", plot=self._plot, error=self._error_message)

    def _make_plot(self, *, use_occlusion: bool) -> SignalPlot:
        result, clip = self._selection.result, self._clip
        samples, sample_rate = read_clip_audio(result, clip.name)
        saliency, saliency_title = None, ""
        if (stored_maps := result.get_array("saliency")) is not None and not use_occlusion:
            settings, saliency = result.feature_settings, stored_maps[clip.name]
            saliency_title = f"Saliency for (red) and against (blue) '{clip.predicted}'"
            is_trimmed = settings.trim
            waveform = audio.load_audio(
                clip.path, sample_rate=settings.sample_rate, trim=is_trimmed
            )
            if saliency.ndim == 3:  # A map per window. A single map covers only `settings.frames`.
                window_frames, settings = settings.frames, extend_to_clip(settings, waveform)
                saliency = align_window_maps(
                    saliency, frame_count=settings.frames, window_frames=window_frames
                )
        else:
            is_trimmed = True
            waveform = audio.load_audio(clip.path, sample_rate=audio.SAMPLE_RATE, trim=is_trimmed)
            settings = make_whole_clip_settings(waveform)
        if use_occlusion:
            model = self._load_model(result.run.directory / "model")
            class_index, saliency = compute_occlusion_map(model.predict_waveform_proba, waveform)
            emotion = model.classes_[class_index]
            saliency_title = f"Saved model's saliency for (red) and against (blue) '{emotion}'"

        features = compute_features(waveform, settings)
        title = "MFCC" if settings.coefficients else "Log-mel spectrogram"
        if len(waveform) > settings.frames * settings.hop:
            title += f", of only part of the clip's {len(samples) / sample_rate:.1f} s"
        images = {title: (apply_colormap(features, settings), settings)}
        if saliency is not None:
            images[saliency_title] = overlay_saliency(features, saliency), settings
        start_seconds = 0.0
        if is_trimmed:
            first_frame = int(audio.find_loud_frames(samples, sample_rate=sample_rate).argmax())
            start_seconds = first_frame * (sample_rate // 50) / sample_rate  # 20 ms frames.
        return SignalPlot(waveform, settings, images, start_seconds)


def _tabulate_probabilities(result: Result, row: int) -> pd.DataFrame:
    """Return each ensemble member's probabilities for a clip, and its vote distribution."""
    rows = {}
    for member in dict.fromkeys([result, *result.voters]):
        if (member_row := result.get_row_indices(member)[row]) >= 0:
            predicted = member.emotions[member.get_class_indices("predicted")[member_row]]
            name = member.model.removeprefix(f"{member.committee}-").removeprefix("encoders-")
            probabilities = zip(member.emotions, member.probabilities[member_row], strict=True)
            rows[f"{name}: {predicted}"] = dict(probabilities)
    votes = select_emotion_columns(result.table.iloc[[row]], "votes").iloc[0]
    if votes.sum() > 0:
        rows[f"{votes.sum():.0f} listeners"] = (votes / votes.sum()).to_dict()
    return pd.DataFrame.from_dict(rows, orient="index")
