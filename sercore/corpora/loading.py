"""Resolve a corpus name, directory or manifest, and read it into the clip table."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from sercore.audio.files import (
    DirectoryListing,
    describe_other_files,
    list_audio_files,
    list_directory,
)
from sercore.corpora import manifest
from sercore.corpora.classes import (
    ClassSpec,
    merge_classes,
    parse_classes,
    relabel_by_plurality,
    select_classes,
)
from sercore.corpora.corrections import apply_corrections
from sercore.corpora.download import download_archive
from sercore.corpora.joining import (
    UNSHARED_CLASS,
    join_corpora,
    join_sources,
    report_unshared_classes,
    restore_merged_classes,
)
from sercore.corpora.layouts.aibo import AIBO
from sercore.corpora.layouts.audformat import read_database, read_source
from sercore.corpora.layouts.cremad import CREMAD
from sercore.corpora.layouts.emodb import EMODB
from sercore.corpora.layouts.iemocap import IEMOCAP
from sercore.corpora.layouts.mas import MAS
from sercore.corpora.layouts.podcast import PODCAST
from sercore.corpora.layouts.ravdess import RAVDESS, select_speech
from sercore.corpora.layouts.synthetic import SYNTHETIC, get_synthetic_directory
from sercore.corpora.metadata import drop_metadata, restore_annotations
from sercore.corpora.rare_classes import exclude_rare_classes
from sercore.corpora.source import USER_DATA_CREDIT, Layout, Source, mark_skipped
from sercore.corpora.validation import ValidationResult, validate_clips
from sercore.errors import SercoreError, UnavailableError, require_choice
from sercore.tables import select_emotion_columns
from sercore.utils.cache import hash_values
from sercore.utils.paths import get_data_directory

logger = logging.getLogger(__name__)

type CorpusSpec = str | Path | Sequence[str | Path]

LAYOUTS = {
    layout.name: layout
    for layout in (RAVDESS, EMODB, CREMAD, IEMOCAP, AIBO, MAS, PODCAST, SYNTHETIC)
}


@dataclass(frozen=True)
class Corpus:
    """A corpus that has been located but not yet read."""

    source: Source
    read_rows: Callable[[], pd.DataFrame]
    """Returns a row per file with its labels, and in `skipped` the reason for any exclusion."""
    manifest_path: Path | None = None


def load_corpus(
    corpus: CorpusSpec,
    *,
    corrections: str | Path | None = None,
    classes: ClassSpec | None = None,
    label_source: str = "corpus",
) -> pd.DataFrame:
    """Read a corpus into the clip table.

    Unusable files, and classes with too few clips or speakers, are excluded with a warning.

    Parameters
    ----------
    corpus
        A name in `LAYOUTS`, resolved under `SERCORE_DATA`; a directory; or a manifest of `path`,
        `emotion` and `speaker`. A list of these is joined over their common classes.
    corrections
        A table of `clip` and `emotion`, as the review queue writes it, that overrides the labels.
    classes
        The classes to keep, such as "angry,happy+excited": `+` merges labels and votes into the
        first name. None keeps all.
    label_source
        "corpus" keeps the corpus's labels. "plurality" takes the listeners' most voted emotion,
        and leaves a clip with tied votes unlabelled.

    Returns
    -------
    pandas.DataFrame
        A row per clip: `clip`, `path`, `speaker`, `emotion`, `duration` (seconds), `audio` (a hash
        of the samples), and where the corpus has them `clarity`, `sex`, `text`, `fold`, `split`
        and `votes_<emotion>`. A manifest's other columns are `meta_<name>`.

    Examples
    --------
    >>> load_corpus("synthetic").emotion.value_counts(sort=False).to_dict()
    {'angry': 96, 'fearful': 96, 'happy': 96, 'neutral': 96, 'sad': 96}
    """
    located = find_corpus(corpus)
    return read_corpus(located, corrections, classes=classes, label_source=label_source).clips


def read_corpus(
    corpus: Corpus,
    corrections: str | Path | None = None,
    *,
    classes: ClassSpec | None = None,
    label_source: str = "corpus",
    needs_annotations: bool = False,
) -> ValidationResult:
    """Validate `corpus`, label its clips, exclude rare classes, and log every exclusion.

    Classes are merged before the plurality is taken, and `corrections` override both.
    `needs_annotations` keeps the votes and transcripts of joined corpora.
    See `load_corpus` for the other parameters.
    """
    require_choice("label_source", label_source, ["corpus", "plurality"])
    mapping = {} if classes is None else parse_classes(classes)
    rows = restore_merged_classes(mark_skipped(corpus.read_rows(), False, ""), mapping)
    validation = validate_clips(rows)
    report_unshared_classes(rows)
    validation.require_clips(corpus.source.title)
    replace(
        validation, skipped=validation.skipped[validation.skipped.reason != UNSHARED_CLASS]
    ).log_skipped()
    clips = validation.clips
    if needs_annotations or label_source == "plurality":
        clips = restore_annotations(clips)
    known_names = [*clips.emotion.dropna().unique(), *select_emotion_columns(clips, "votes")]
    if mapping:
        clips = merge_classes(clips, mapping)
    if label_source == "plurality":
        clips = relabel_by_plurality(clips)
    if corrections is not None:
        clips = apply_corrections(clips, corrections)
    if mapping:
        known_names += [*clips.emotion.dropna().unique()]
        clips = select_classes(clips, mapping, known_names=known_names)
    retained = exclude_rare_classes(clips)
    rare = clips.drop(retained.index)
    skipped = pd.DataFrame(
        {
            "path": rare.get("cut_from", rare.path).fillna(rare.path),
            "reason": "its class, " + rare.emotion + ", is too rare to train and test on",
            "is_broken": False,
        }
    )
    return replace(
        validation,
        clips=retained.reset_index(drop=True),
        skipped=pd.concat([validation.skipped, skipped], ignore_index=True),
    )


def read_all_clips(corpus: Corpus) -> pd.DataFrame:
    """Return the usable clips of `corpus`, including the classes that `read_corpus` excludes."""
    rows = mark_skipped(corpus.read_rows(), False, "")
    is_unshared = rows.skipped == UNSHARED_CLASS
    return validate_clips(rows.assign(skipped=rows.skipped.mask(is_unshared))).clips


def find_corpus(corpus: CorpusSpec | None) -> Corpus:
    """Locate a corpus, downloading or generating it if necessary.

    `corpus` is as in `load_corpus`. None selects RAVDESS, or the synthetic corpus if RAVDESS is
    unavailable.
    """
    if corpus is None:
        try:
            return find_corpus(RAVDESS.name)
        except UnavailableError as error:
            logger.warning("%s\nRunning on synthetic speech instead.", error)
            return find_corpus(SYNTHETIC.name)
    if isinstance(corpus, list | tuple) and corpus:
        parts = [find_corpus(item) for item in corpus]
        if len(parts) == 1:
            return parts[0]
        source = join_sources([part.source for part in parts])
        return Corpus(
            source, lambda: join_corpora([(part.source, part.read_rows()) for part in parts])
        )
    if isinstance(corpus, str) and corpus.lower() in LAYOUTS:
        # Precedence: an installed corpus of exactly this name, a relative directory, a download.
        is_available = corpus in LAYOUTS and (corpus == SYNTHETIC.name or is_installed(corpus))
        if is_available or not (Path(corpus).is_dir() and list_audio_files(Path(corpus))):
            return _find_by_name(LAYOUTS[corpus.lower()])
    if corpus and isinstance(corpus, str | Path):
        path = Path(os.path.normpath(Path(corpus).expanduser().absolute()))
        if path.is_file():
            return _find_by_file(path)
        if path.is_dir():
            return _find_by_directory(path)
    raise SercoreError(
        f"Corpus {corpus!r} is not a directory, a manifest or one of: {', '.join(LAYOUTS)}."
    )


def is_installed(name: str) -> bool:
    """Return whether the directory `name` under `SERCORE_DATA` exists and is not empty."""
    return any((get_data_directory() / name).glob("*"))


def compute_fingerprint(clips: pd.DataFrame) -> str:
    """Hash a clip table's audio and labels, independently of the file locations."""
    locations = ["path", "cut_from", "recording_id"]
    return hash_values(drop_metadata(clips).drop(columns=locations, errors="ignore").to_csv())


def list_corpus_directory(directory: Path) -> DirectoryListing:
    """Return `list_directory`, or raise if `directory` contains no audio."""
    listing = list_directory(directory)
    if not listing.audio_files:
        details = f" {describe_other_files(listing.other_files)}" if listing.other_files else ""
        raise SercoreError(f"{directory} contains no audio.{details}")
    return listing


def _find_by_name(layout: Layout) -> Corpus:
    directory = (
        get_synthetic_directory() if layout is SYNTHETIC else get_data_directory() / layout.name
    )
    if layout.archive and not is_installed(layout.name):
        download_archive(layout, layout.archive, directory)
    if not (files := list_audio_files(directory)):
        advice = layout.access_instructions or "Delete that directory to download it again"
        raise UnavailableError(f"{layout.title}'s audio is not in {directory}. {advice}.")
    rows = partial(layout.read_rows, directory, files)
    return Corpus(layout, (lambda: select_speech(rows())) if layout.name == "ravdess" else rows)


def _find_by_file(path: Path) -> Corpus:
    match = re.fullmatch(r"db\.(?:(.+)\.(?:csv|parquet)|yaml)", path.name)
    if match and path.with_name("db.yaml").exists():
        return Corpus(read_source(path.parent), partial(read_database, path.parent, match[1]))
    source = Source(name=path.stem, title=path.stem, credit=USER_DATA_CREDIT)
    return Corpus(source, partial(manifest.read_manifest, path), path)


def _find_by_directory(directory: Path) -> Corpus:
    files, other_files = list_corpus_directory(directory)
    match_counts = {
        layout: sum(bool(layout.match(path)) for path in files) for layout in LAYOUTS.values()
    }
    is_majority = 2 * sum(match_counts.values()) >= len(files)
    layouts = [layout for layout, count in match_counts.items() if count and is_majority]
    if len(layouts) > 1:
        titles = " and ".join(layout.title for layout in layouts)
        raise SercoreError(
            f"{directory} contains files that match the layouts of {titles}. "
            "Move each corpus to a separate directory, or pass a manifest."
        )
    databases = [*directory.glob("db.yaml")] or [*directory.glob("*/db.yaml")]
    if len(databases) == 1 and layouts != [EMODB]:
        return _find_by_file(databases[0])
    if layouts:
        return Corpus(layouts[0], partial(layouts[0].read_rows, directory, files))
    if other_files:
        logger.warning(describe_other_files(other_files))
    source = Source(name=directory.name, title=directory.name, credit=USER_DATA_CREDIT)
    return Corpus(source, partial(manifest.read_directories, directory, files))
