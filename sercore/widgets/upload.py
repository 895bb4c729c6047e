"""A widget that uploads or records audio, plays it and shows a model's predictions."""

import html
import io
import math
from datetime import timedelta
from pathlib import Path

import ipywidgets
import pandas as pd
import soundfile
from matplotlib.figure import Figure

from sercore import audio, plots
from sercore.audio import SAMPLE_RATE
from sercore.audio.files import read_recording
from sercore.errors import SercoreError
from sercore.inference.recogniser import Recogniser
from sercore.results.fonts import apply_fallback_fonts
from sercore.widgets.chunked_upload import ChunkedUpload

PLAYER_SECONDS = 300
"""The browser is sent at most this much audio at a time, which is under 10 MB."""


class UploadBox(ipywidgets.VBox):  # type: ignore[misc]
    """Buttons that label a file or the microphone. `labels` is the latest predictions, or None."""

    def __init__(self, recogniser: Recogniser) -> None:
        self._recogniser = recogniser
        self.labels: pd.DataFrame | None = None
        self.button = ChunkedUpload(
            accept=",".join(sorted(audio.SUFFIXES)),
            on_start=self._clear_result,
            on_complete=self._show_result,
        )
        self.output = ipywidgets.VBox()
        super().__init__([self.button, self.output])

    def _clear_result(self) -> None:
        previous_views, self.output.children, self.labels = self.output.children, [], None
        for view in previous_views:
            view.close()

    def _show_result(self, path: Path, name: str) -> None:
        samples, warnings = read_recording(str(path)), list[SercoreError]()
        labels = self._recogniser.label(path, on_error=warnings.append).drop(columns="path")
        figure, png = Figure(figsize=(9, 2.4), layout="constrained"), io.BytesIO()
        plots.plot_timeline(labels, samples, sample_rate=SAMPLE_RATE, ax=figure.subplots())
        apply_fallback_fonts(figure)
        figure.savefig(png, format="png")
        is_unused = (labels.columns == "channel") & labels.isna().all()
        shown = labels.loc[:, ~is_unused]
        table = shown.round(2).to_html(index=False, na_rep="", border=0)
        messages = [html.escape(str(error).replace(str(path), name)) for error in warnings]
        self.labels = labels
        self.output.children = [
            *map(ipywidgets.HTML, messages),
            *_make_player(samples),
            ipywidgets.Image(value=png.getvalue(), format="png", width=900),
            ipywidgets.HTML(f'<div class="jp-RenderedHTMLCommon sercore-labels">{table}</div>'),
        ]


def _make_player(samples: audio.Waveform) -> list[ipywidgets.Widget]:
    """Return an audio player, preceded by a menu of parts if `samples` exceed `PLAYER_SECONDS`."""

    def encode_part(start_seconds: int) -> bytes:
        part = samples[start_seconds * SAMPLE_RATE :][: PLAYER_SECONDS * SAMPLE_RATE]
        soundfile.write(flac := io.BytesIO(), part.clip(-1, 1), SAMPLE_RATE, format="flac")
        return flac.getvalue()

    player = ipywidgets.Audio(value=encode_part(0), format="flac", autoplay=False, loop=False)
    starts = range(0, math.ceil(len(samples) / SAMPLE_RATE), PLAYER_SECONDS)
    if len(starts) < 2:
        return [player]
    options = [(str(timedelta(seconds=start)), start) for start in starts]
    menu = ipywidgets.Dropdown(description="play from", options=options)
    menu.observe(lambda change: setattr(player, "value", encode_part(change.new)), "value")
    return [menu, player]
