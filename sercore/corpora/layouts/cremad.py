"""CREMA-D: 91 actors, six emotions, and audio, visual and audiovisual crowd ratings."""

from pathlib import Path

import pandas as pd

from sercore.corpora.labels import apply_votes, normalise_emotions
from sercore.corpora.source import VOTED_CLARITY, Layout, find_label_files, mark_skipped

_VOTE_COLUMNS = {
    "N": "neutral",
    "H": "happy",
    "S": "sad",
    "A": "angry",
    "F": "fearful",
    "D": "disgusted",
}
_TEXTS = {
    "DFA": "Don't forget a jacket.",
    "IEO": "It's eleven o'clock.",
    "IOM": "I'm on my way to the meeting.",
    "ITH": "I think I have a doctor's appointment.",
    "ITS": "I think I've seen this before.",
    "IWL": "I would like a new alarm clock.",
    "IWW": "I wonder what this is about.",
    "MTI": "Maybe tomorrow it will be cold.",
    "TAI": "The airplane is almost full.",
    "TIE": "That is exactly what happened.",
    "TSI": "The surface is slick.",
    "WSI": "We'll stop in a couple of minutes.",
}
_SILENT_CLIP = "1076_MTI_SAD_XX"
_FOLD_BOUNDS = [0, 1018, 1036, 1054, 1072, 1999]
"""EMO-SUPERB's test folds: each has the actor ids above one bound, up to and including the next."""
_MODES = {1: "voice", 2: "face", 3: "both"}
_LEVELS = {"LO": "low", "MD": "medium", "HI": "high", "XX": "unspecified"}


def read_ratings(path: Path) -> pd.DataFrame:
    """Read `tabulatedVotes.csv`: a row per `clip` and `mode`, with the acted emotion and votes."""
    table = pd.read_csv(path, index_col=0)
    parts = table.fileName.str.split("_", expand=True)
    columns = {
        "clip": table.fileName,
        "mode": (table.index // 100_000).map(_MODES),
        "speaker": parts[0],
        "emotion": normalise_emotions(parts[2]),
        "level": parts[3].map(_LEVELS),
    }
    votes = table[list(_VOTE_COLUMNS)].rename(columns=_VOTE_COLUMNS).add_prefix("votes_")
    return pd.DataFrame(columns).join(votes).reset_index(drop=True)


def read_voice_votes(path: Path) -> pd.DataFrame:
    """Read the audio-only vote counts from `tabulatedVotes.csv`, indexed by clip."""
    return read_ratings(path).query("mode == 'voice'").set_index("clip").filter(like="votes_")


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    clips = pd.DataFrame({"speaker": fields.speaker, "emotion": normalise_emotions(fields.emotion)})
    clips["fold"] = pd.cut(fields.speaker.astype(int), _FOLD_BOUNDS, labels=False) + 1
    clips["text"] = fields.stem.str.split("_").str[1].map(_TEXTS)
    for path in find_label_files(directory, "VideoDemographics.csv")[:1]:
        actors = pd.read_csv(path, dtype=str).set_index("ActorID")
        clips["sex"] = fields.speaker.map(actors["Sex"].str.lower())
    for path in find_label_files(directory, "tabulatedVotes.csv")[:1]:
        stems = fields.stem.str.replace(r"_X$", "_XX", regex=True)  # One file is misnamed.
        clips = clips.join(read_voice_votes(path).reindex(stems).set_axis(clips.index))
    is_copy = fields.directory.isin(["AudioMP3", "VideoFlash"])
    clips = mark_skipped(apply_votes(clips), is_copy, "it is a lossy copy")
    return mark_skipped(clips, fields.stem == _SILENT_CLIP, "it is silent in the published corpus")


CREMAD = Layout(
    name="crema-d",
    title="CREMA-D",
    credit="ODbL 1.0, contents DbCL 1.0. Cao et al. 2014, doi:10.1109/TAFFC.2014.2336244",
    clarity=VOTED_CLARITY,
    pattern=r"(?:(?P<directory>AudioWAV|AudioMP3|VideoFlash)/)?"
    r"(?P<stem>(?P<speaker>1\d{3})_[A-Z]{3}_(?P<emotion>ANG|DIS|FEA|HAP|NEU|SAD)_[A-Z]{1,2})",
    read_labels=_read_labels,
    access_instructions="Clone https://github.com/CheyneyComputerScience/CREMA-D with Git LFS",
)
