"""IEMOCAP: five sessions of two actors each, with three raters' votes per utterance."""

import re
from pathlib import Path

import pandas as pd

from sercore.corpora.labels import apply_votes, count_votes, normalise_emotions
from sercore.corpora.source import Layout, find_label_files, mark_skipped


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    labels, ratings = {}, []
    texts: dict[str, str] = {}
    for path in find_label_files(directory, "EmoEvaluation/*.txt", required=True):
        for line in path.read_text(encoding="latin-1").splitlines():
            if summary := re.match(r"\[.*?\]\s+(\S+)\s+(\w+)", line):
                name = summary[1]
                labels[name] = summary[2]
            elif rating := re.match(r"C-(E\d+):([^(]*)", line):  # C-F and C-M are self-ratings.
                ratings += [
                    (name, rating[1], label) for label in re.findall(r"(\w+)[^;]*", rating[2])
                ]
    for path in find_label_files(directory, "transcriptions/*.txt"):
        texts.update(re.findall(r"(?m)^(\S+) \[.*?\]: *(.*)", path.read_text(encoding="latin-1")))
    votes = pd.DataFrame(ratings, columns=["stem", "rater", "label"])
    clips = pd.DataFrame(
        {
            # The F or M in a dialog name is the motion-capture actor, not the speaker.
            "speaker": "Ses" + fields.session + fields.sex,
            "emotion": normalise_emotions(fields.stem.map(labels)),
            "sex": fields.sex.map({"F": "female", "M": "male"}),
            "session": fields.session.astype(int),
            "fold": fields.session.astype(int),
            "improvised": fields.kind == "impro",
            "text": fields.stem.map(texts),
        }
    )
    if alignment_paths := find_label_files(directory, "*.phseg"):
        clips["phonemes"] = fields.stem.map(
            {path.stem: _read_phonemes(path) for path in alignment_paths}
        )
    counts = count_votes(votes.stem, normalise_emotions(votes.label), raters=votes.rater)
    clips = apply_votes(clips.join(counts.reindex(fields.stem).set_axis(clips.index)))
    return mark_skipped(clips, ~fields.stem.isin(labels), "no file in EmoEvaluation lists it")


def _read_phonemes(path: Path) -> str:
    """Return the phoneme column of a forced alignment (start frame, end frame, score, phoneme)."""
    text = path.read_text(encoding="latin-1")
    return " ".join(re.findall(r"(?m)^\s*\d+\s+\d+\s+-?\d+\s+(\S+)", text))


IEMOCAP = Layout(
    name="iemocap",
    title="IEMOCAP",
    credit="Licensed by USC SAIL. Busso et al. 2008, Language Resources and Evaluation 42",
    clarity="the proportion of the raters' votes for the clip's emotion",
    pattern=r"(?:Session\d/sentences/wav/[^/]+/)?"
    r"(?P<stem>Ses(?P<session>\d\d)[FM]_(?P<kind>impro|script)\w+_(?P<sex>[FM])\d{3})",
    read_labels=_read_labels,
    access_instructions="Request it at https://sail.usc.edu/iemocap/",
)
