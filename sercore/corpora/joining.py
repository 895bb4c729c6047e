"""Concatenation of several corpora, restricted to their common classes."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from sercore.corpora.columns import unify_spellings
from sercore.corpora.metadata import mark_as_metadata
from sercore.corpora.source import Layout, Source, mark_skipped
from sercore.errors import SercoreError
from sercore.tables import sort_emotions

logger = logging.getLogger(__name__)

_RETAINED_COLUMNS = [
    "clip", "path", "speaker", "emotion", "start", "end", "cut_from", "duration", "audio",
    "split", "random_group", "skipped",
]  # fmt: skip
UNSHARED_CLASS = "its class is not in every corpus"


def join_sources(sources: Sequence[Source]) -> Source:
    """Return the combined name, title and credit of `sources`."""
    return Source(
        name="+".join(source.name for source in sources),
        title=" + ".join(source.title for source in sources),
        credit=". ".join(dict.fromkeys(source.credit for source in sources)),
    )


def join_corpora(corpora: Sequence[tuple[Source, pd.DataFrame]]) -> pd.DataFrame:
    """Concatenate corpora, and mark as skipped the rows whose class is not in every corpus.

    Speaker ids of a published corpus are prefixed with its name, even where a manifest lists its
    files. Other speaker ids are unified across corpora. `split` is retained. Clarity and folds
    are not comparable across corpora, and are dropped. Other columns become metadata.

    Parameters
    ----------
    corpora
        The source and the rows of each corpus.

    Returns
    -------
    pandas.DataFrame
        All rows, with `corpus` and `skipped` columns.
    """
    parts, names = [], [source.name for source, _ in corpora]
    layouts = {source for source, _ in corpora if isinstance(source, Layout)}
    for number, (source, rows) in enumerate(corpora, start=1):
        suffix = f"-{number}" * (names.count(source.name) > 1)
        prefixes = pd.Series("", rows.index, dtype=str)
        for layout in layouts:
            is_published = [bool(layout.match(Path(path))) for path in rows.path]
            prefixes = prefixes.mask(pd.Series(is_published, rows.index), f"{layout.name}/")
        part = rows.filter(_RETAINED_COLUMNS).assign(prefix=prefixes, corpus=source.title + suffix)
        metadata = rows.drop(columns=[*_RETAINED_COLUMNS, "clarity", "fold"], errors="ignore")
        part = pd.concat([part, mark_as_metadata(metadata)], axis=1)
        parts.append(part.assign(clip=f"{source.name}{suffix}/" + part["clip"]))
    rows = mark_skipped(pd.concat(parts, ignore_index=True), False, "")
    prefixes, speakers = rows.pop("prefix"), rows.speaker.astype(str).str.casefold()
    rows["speaker"] = prefixes + speakers.groupby(prefixes).transform(unify_spellings)
    rows["emotion"] = unify_spellings(rows.emotion)
    labelled = rows[rows.skipped.isna()].dropna(subset="emotion")
    corpus_counts = labelled.groupby("emotion").corpus.nunique()
    common_classes = corpus_counts.index[corpus_counts == len(corpora)]
    if len(common_classes) < 2:
        classes = "; ".join(
            f"{title} has {', '.join(sort_emotions(emotions))}"
            for title, emotions in labelled.groupby("corpus", sort=False).emotion
        )
        raise SercoreError(f"{' and '.join(names)} share fewer than two emotions: {classes}.")
    is_unshared = rows.emotion.notna() & ~rows.emotion.isin(common_classes)
    return mark_skipped(rows, is_unshared, UNSHARED_CLASS)


def restore_merged_classes(rows: pd.DataFrame, mapping: Mapping[str, str]) -> pd.DataFrame:
    """Unskip the rows whose class is in every corpus once `mapping` has merged the classes."""
    if not mapping or "corpus" not in rows:
        return rows
    is_unshared = rows.skipped == UNSHARED_CLASS
    classes = rows.emotion.map(mapping).where(rows.skipped.isna() | is_unshared)
    is_shared = rows.corpus.groupby(classes).transform("nunique") == rows.corpus.nunique()
    return rows.assign(skipped=rows.skipped.mask(is_unshared & is_shared))


def report_unshared_classes(rows: pd.DataFrame) -> None:
    """Log the classes that `join_corpora` skipped, with their clip counts."""
    counts = rows.emotion[rows.skipped == UNSHARED_CLASS].value_counts()
    if len(counts):
        classes = ", ".join(f"{name} ({counts[name]:,})" for name in sort_emotions(counts.index))
        logger.warning("Excluded the classes that are not in every corpus: %s.", classes)
