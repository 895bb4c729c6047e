"""The `meta_<name>` columns: annotations that no system trains on, and no fingerprint covers.

They are a manifest's unrecognised columns, and in joined corpora each corpus's own columns.
"""

import pandas as pd

METADATA_PREFIX = "meta_"
_ANNOTATIONS = "(?:votes_.+|text|phonemes)"


def drop_metadata(clips: pd.DataFrame) -> pd.DataFrame:
    """Return `clips` without its metadata, including what `restore_annotations` has renamed."""
    pattern = f"^{METADATA_PREFIX}" + f"|^{_ANNOTATIONS}$" * ("corpus" in clips)
    return clips.drop(columns=clips.filter(regex=pattern).columns)


def mark_as_metadata(columns: pd.DataFrame) -> pd.DataFrame:
    """Return `columns` with the metadata prefix on each name. The first of equal names is kept."""
    marked = columns.rename(
        columns=lambda name: METADATA_PREFIX + name.removeprefix(METADATA_PREFIX)
    )
    return marked.loc[:, ~marked.columns.duplicated()]


def restore_annotations(clips: pd.DataFrame) -> pd.DataFrame:
    """Return joined corpora with their votes and transcripts as ordinary columns again."""
    if "corpus" not in clips:
        return clips
    names = clips.filter(regex=f"^{METADATA_PREFIX}{_ANNOTATIONS}$").columns
    restored = clips.rename(columns={name: name.removeprefix(METADATA_PREFIX) for name in names})
    return restored.fillna(dict.fromkeys(restored.filter(regex="^votes_"), 0))
