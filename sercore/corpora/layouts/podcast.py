"""MSP-Podcast: natural speech, with five or more raters' votes per turn."""

from pathlib import Path

import pandas as pd

from sercore.corpora.columns import parse_splits
from sercore.corpora.labels import apply_votes, count_votes, normalise_emotions
from sercore.corpora.source import VOTED_CLARITY, Layout, find_label_files, mark_skipped

_CLASSES = {
    "N": "neutral", "H": "happy", "S": "sad", "A": "angry", "C": "contempt", "U": "surprised",
    "D": "disgusted", "F": "fearful", "O": "other",
}  # fmt: skip


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    names = fields.stem + ".wav"
    misspelt_paths = find_label_files(directory, "labels_concensus.csv")  # Releases 1.6 and 1.8.
    consensus = [
        *find_label_files(directory, "labels_consensus.csv", required=not misspelt_paths),
        *misspelt_paths,
    ][0]
    table = pd.read_csv(consensus, dtype=str)
    table.index += 2  # The row numbers that a spreadsheet shows.
    table["split"] = parse_splits(table["Split_Set"], consensus)
    table = table.set_index("FileName").reindex(names).set_axis(fields.index)
    clips = pd.DataFrame(
        {
            "speaker": table["SpkrID"],
            "emotion": table["EmoClass"].map(_CLASSES),
            "sex": table["Gender"].str.lower(),
            "split": table["split"],
        }
    )
    for path in find_label_files(directory, "labels_detailed.csv")[:1]:
        ratings = pd.read_csv(path, dtype=str)
        primary = ratings["EmoDetail"].str.extract(r";\s*([A-Za-z]+)", expand=False)
        counts = count_votes(ratings["FileName"], normalise_emotions(primary))
        clips = clips.join(counts.reindex(names).set_axis(clips.index))
    clips = mark_skipped(
        apply_votes(clips), table["EmoClass"].isna(), f"{consensus.name} does not list it"
    )
    is_unknown = clips.speaker.fillna("unknown").str.lower() == "unknown"
    return mark_skipped(clips, is_unknown, "its speaker is unknown, and may be a test speaker")


PODCAST = Layout(
    name="msp-podcast",
    title="MSP-Podcast",
    credit="Under its own licence. Lotfian and Busso 2019",
    clarity=VOTED_CLARITY,
    pattern=r"(?:Audios?/)?(?P<stem>MSP-PODCAST(?:_\d+)+)",
    read_labels=_read_labels,
    access_instructions="Request it from the MSP laboratory",
)
