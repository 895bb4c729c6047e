"""RAVDESS speech and song: 24 actors, 8 emotions, 2 intensities."""

from pathlib import Path

import pandas as pd

from sercore.corpora.source import Archive, Layout, mark_skipped

_EMOTIONS = ["neutral", "calm", "happy", "sad", "angry", "fearful", "disgusted", "surprised"]
_TEXTS = {"01": "Kids are talking by the door.", "02": "Dogs are sitting by the door."}

# The EmoBox benchmark's test actors.
_FOLDS = [
    (1, 11, 20, 21), (4, 10, 12, 14), (8, 9, 19, 23), (3, 5, 7, 24), (2, 15, 16, 18),
    (6, 13, 17, 22),
]  # fmt: skip


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    actor = fields.speaker.astype(int)
    folds = {speaker: fold for fold, group in enumerate(_FOLDS, start=1) for speaker in group}
    return pd.DataFrame(
        {
            "speaker": fields.speaker,
            "emotion": fields.emotion.astype(int).map(dict(enumerate(_EMOTIONS, start=1))),
            "clarity": fields.intensity.map({"01": 0.5, "02": 1.0}),
            "sex": (actor % 2).map({1: "male", 0: "female"}),
            "text": fields.text.map(_TEXTS),
            "song": fields.channel == "02",
            "fold": actor.map(folds),
        }
    )


def select_speech(rows: pd.DataFrame) -> pd.DataFrame:
    """Mark the song clips as skipped, leaving the speech subset that the EmoBox benchmark uses."""
    reason = "it is song, which is used only if the corpus is passed as a directory"
    return mark_skipped(rows, rows.song.fillna(False), reason).drop(columns="song")


RAVDESS = Layout(
    name="ravdess",
    title="RAVDESS",
    credit="CC BY-NC-SA 4.0. Livingstone and Russo 2018, doi:10.1371/journal.pone.0196391",
    clarity="acted intensity (0.5 normal, 1 strong), a proxy for inter-rater agreement",
    pattern=r"(?:Actor_\d\d/)?03-(?P<channel>0[12])-(?P<emotion>0[1-8])-(?P<intensity>0[12])"
    r"-(?P<text>0[12])-(?P<take>0[12])-(?P<speaker>0[1-9]|1\d|2[0-4])",
    read_labels=_read_labels,
    archive=Archive(
        "https://zenodo.org/records/1188976/files/Audio_Speech_Actors_01-24.zip?download=1",
        "md5:bc696df654c87fed845eb13823edef8a",
    ),
)
