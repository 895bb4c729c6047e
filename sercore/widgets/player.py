"""The audio player of a selection's current clip."""

import io
from functools import cache
from pathlib import Path

import anywidget
import ipywidgets
import numpy as np
import soundfile
import traitlets

from sercore.errors import SercoreError
from sercore.widgets.clip_audio import read_clip_audio
from sercore.widgets.selection import Change, Selection
from sercore.widgets.view import make_button

_PLACEHOLDER_SAMPLE_RATE = 8000


class Player(anywidget.AnyWidget):
    """The browser's audio controls. The clip's samples are sent only when playback is requested.

    Until then the player holds silence of the clip's duration, which enables its play button.
    """

    _esm = Path(__file__).with_suffix(".js")

    track = traitlets.Dict().tag(sync=True)
    """`audio` (an encoded file), `is_placeholder`, `error`, and a `version` that always changes."""

    def __init__(self, selection: Selection) -> None:
        super().__init__(layout={"flex": "1 1 200px"})
        self._selection = selection
        self.on_msg(lambda *_: selection.play_current_row())
        selection.add_observer(self._handle_change)

    def _handle_change(self, change: Change) -> None:
        selection, file, message = self._selection, io.BytesIO(), ""
        try:
            if selection.current_row is not None:
                samples, sample_rate = read_clip_audio(selection.result, selection.current_row)
                if selection.is_playing:
                    soundfile.write(file, samples.clip(-1, 1), sample_rate, format="wav")
                else:  # FLAC compresses silence to a few bytes per second.
                    sample_count = 1 + len(samples) * _PLACEHOLDER_SAMPLE_RATE // sample_rate
                    silence = np.zeros(sample_count, np.int16)
                    soundfile.write(file, silence, _PLACEHOLDER_SAMPLE_RATE, format="flac")
        except SercoreError as error:
            message = str(error)
        self.track = {
            "audio": file.getvalue(),
            "is_placeholder": not selection.is_playing,
            "error": message,
            "version": self.track.get("version", 0) + 1,
        }


@cache
def get_player(selection: Selection) -> Player:
    """Return the one player that all views of `selection` display, so that a clip plays once."""
    return Player(selection)


def make_player_toolbar(selection: Selection) -> ipywidgets.Box:
    """Return a row of the buttons Previous and Next, and the selection's player."""
    previous_button = make_button("Previous", lambda: selection.play_adjacent_row(-1))
    next_button = make_button("Next", lambda: selection.play_adjacent_row(1))
    children = [previous_button, next_button, get_player(selection)]
    return ipywidgets.Box(children, layout={"align_items": "center", "flex": "1 1 auto"})
