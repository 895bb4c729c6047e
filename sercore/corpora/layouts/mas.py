"""Mandarin Affective Speech: 68 speakers, five emotions, and no listener ratings."""

from pathlib import Path

import pandas as pd

from sercore.corpora.labels import normalise_emotions
from sercore.corpora.source import Layout, mark_skipped


def _read_labels(directory: Path, fields: pd.DataFrame) -> pd.DataFrame:
    clips = pd.DataFrame({"speaker": fields.speaker, "emotion": normalise_emotions(fields.emotion)})
    return mark_skipped(
        clips, fields.kind != "utterance", "only utterances are used, and it is a " + fields.kind
    )


MAS = Layout(
    name="mas",
    title="MAS",
    credit="LDC licence. Yang et al. 2007, doi:10.35111/652a-3x97",
    pattern=r"(?:data/)?(?P<speaker>\d{3})/(?P<emotion>anger|elation|neutral|panic|sadness)"
    r"/(?P<kind>[a-z]+)/(?P<take>\d+)",
    read_labels=_read_labels,
    access_instructions="License it at https://catalog.ldc.upenn.edu/LDC2007S09",
)
