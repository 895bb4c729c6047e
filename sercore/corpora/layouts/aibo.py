"""FAU-AIBO, as in the 2009 challenge: children of two schools speaking to a robot."""

from pathlib import Path

import pandas as pd

from sercore.corpora.source import Layout, find_label_files, mark_skipped

_CLASSES = {"A": "angry", "E": "emphatic", "N": "neutral", "P": "positive", "R": "rest"}


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    def read_label_file(path: Path) -> pd.DataFrame:
        names = ["stem", "label", "agreement"]
        table = pd.read_csv(path, sep=r"\s+", names=names, index_col="stem")
        return table.reindex(fields.stem).set_axis(fields.index)

    five_classes = read_label_file(
        find_label_files(directory, "chunk_labels_5cl_corpus.txt", required=True)[0]
    )
    clips = pd.DataFrame(
        {
            "speaker": fields.school + "_" + fields.child,  # Child ids restart in each school.
            "emotion": five_classes.label.map(_CLASSES),
            "clarity": five_classes.agreement.astype(float),
            "session": fields.school,
        }
    )
    for path in find_label_files(directory, "chunk_labels_2cl_corpus.txt")[:1]:
        two_classes = read_label_file(path)
        clips["two_classes"] = two_classes.label.map({"NEG": "negative", "IDL": "idle"})
        clips["two_classes_clarity"] = two_classes.agreement.astype(float)
    for path in find_label_files(directory, "transliteration.txt")[:1]:
        lines = [line.partition(" ") for line in path.read_text(encoding="latin-1").splitlines()]
        clips["text"] = fields.stem.map({stem: text.strip() for stem, _, text in lines})
    return mark_skipped(clips, clips.emotion.isna(), "the five-class labels do not list it")


AIBO = Layout(
    name="fau-aibo",
    title="FAU-AIBO",
    credit="Under its own licence. Schuller, Steidl and Batliner, INTERSPEECH 2009",
    clarity="the annotators' agreement",
    pattern=r"(?:wav/)?(?P<stem>(?P<school>Ohm|Mont)_(?P<child>\d\d)_\d{3}_\d\d)",
    read_labels=_read_labels,
    access_instructions="Request it from its authors",
)
