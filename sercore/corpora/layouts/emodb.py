"""The Berlin EmoDB: 10 actors, 7 emotions, and a listening test."""

from pathlib import Path

import pandas as pd

from sercore.corpora.layouts.audformat import read_table
from sercore.corpora.source import Archive, Layout, find_label_files, mark_skipped

# German initials: A is Angst and F is Freude.
_EMOTIONS = {
    "W": "angry", "L": "bored", "E": "disgusted", "A": "fearful", "F": "happy", "T": "sad",
    "N": "neutral",
}  # fmt: skip
_MALE_SPEAKERS = ["03", "10", "11", "12", "15"]


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    clips = pd.DataFrame(
        {
            "speaker": fields.speaker,
            "emotion": fields.emotion.map(_EMOTIONS),
            "sex": fields.speaker.isin(_MALE_SPEAKERS).map({True: "male", False: "female"}),
        }
    )
    if recognition_rates := _read_recognition_rates(directory):
        clips["clarity"] = fields.stem.map(recognition_rates)
    return mark_skipped(clips, fields.directory == "laryngo", "it is a laryngogram")


def _read_recognition_rates(directory: Path) -> dict[str, float]:
    """Return the listening test's recognition rate by file stem, from any release's tables."""
    rates: dict[str, float] = {}
    for path in find_label_files(directory, "db.emotion*"):
        if path.suffix in (".csv", ".parquet"):
            table = read_table(path.parent, path.stem.removeprefix("db."))
            for column in table.filter(["emotion.confidence", "emotion.agreement"]):
                rates.update(zip(table["file"], table[column].astype(float), strict=True))
    for path in find_label_files(directory, "erkennung.txt"):
        table = pd.read_csv(path, sep="\t", encoding="latin-1", dtype=str)
        percent = table["erkannt"].str.strip().str.replace(",", ".").astype(float)
        rates.update(zip(table["Satz"].str.strip(), percent / 100, strict=True))
    return {Path(name).stem: rate for name, rate in rates.items()}


EMODB = Layout(
    name="emodb",
    title="EmoDB",
    credit="CC0 1.0. Burkhardt et al., INTERSPEECH 2005",
    clarity="the proportion of listeners who recognised the emotion",
    pattern=r"(?:(?P<directory>wav|laryngo)/)?"
    r"(?P<stem>(?P<speaker>\d\d)[ab]\d\d(?P<emotion>[WLEAFTN])[a-z])",
    read_labels=_read_labels,
    archive=Archive(
        "https://zenodo.org/records/7447302/files/emodb.zip?download=1",
        "md5:9d21362dbc5676ef3ab4745d83ced0db",
    ),
)
