"""A notebook's run: its settings, clips and output directory."""

__lazy_modules__ = [
    "sercore.methods.experiment",
    "sercore.results.threads",
    "sercore.utils.devices",
]

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from sercore.audio.files import Paths
from sercore.config import Settings, resolve_settings
from sercore.corpora import Corpus, CorpusSpec, compute_fingerprint, find_corpus, read_corpus
from sercore.corpora.classes import ClassSpec, require_votes
from sercore.corpora.loading import read_all_clips
from sercore.corpora.pool import append_pool, read_pool
from sercore.corpora.splits import (
    assign_folds,
    assign_random_groups,
    get_test_split,
    subsample_clips,
)
from sercore.corpora.validation import ValidationResult
from sercore.errors import SercoreError, require_integer
from sercore.methods.experiment import Experiment
from sercore.methods.paper_sets import Paper, get_published_name, select_paper_clips
from sercore.results.compatibility import claim_directory
from sercore.results.integrity import verify_checksum
from sercore.results.records import FORMAT, Record, ResultKey, make_label, read_records
from sercore.results.threads import restore_thread_count
from sercore.results.writer import ResultWriter
from sercore.tables import read_stored
from sercore.utils.devices import describe_compute_environment, select_device
from sercore.utils.paths import require_writable_directory

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_PARAMETERS = (
    "corpus", "profile", "out", "corrections", "share_speakers", "device", "seed", "plain_figures",
)  # fmt: skip


@dataclass(frozen=True)
class PreparedCorpus:
    """A corpus, its validation result, and the clips that `settings` select from it."""

    corpus: Corpus
    validation: ValidationResult
    clips: pd.DataFrame
    settings: Settings
    pool: ValidationResult | None = None
    """The validation result of the unlabelled audio, whose usable rows end `clips`."""

    @property
    def unreadable_count(self) -> int:
        """The number of unreadable audio files in the corpus and the pool."""
        results = filter(None, [self.validation, self.pool])
        return sum(int(result.skipped.is_broken.sum()) for result in results)

    def add_pool(self, unlabelled: Paths) -> Self:
        """Return a copy with the audio files and directories `unlabelled` appended to `clips`."""
        pool = read_pool(unlabelled)
        clips = append_pool(self.clips, pool.clips, corpus_clips=read_all_clips(self.corpus))
        return dataclasses.replace(self, clips=clips, pool=pool)

    def make_experiment(self, device: "torch.device") -> "Experiment":
        """Return the experiment on these clips."""
        return Experiment(self.clips, self.settings, get_published_name(self.corpus.source), device)


def prepare_corpus(
    name: CorpusSpec | None,
    *,
    corrections: str | Path | None,
    share_speakers: bool | None,
    settings: Settings,
    paper: Paper | None,
    classes: ClassSpec | None = None,
    needs_annotations: bool = False,
) -> PreparedCorpus:
    """Read a corpus and select the clips of an experiment.

    `classes` replaces the paper's selection of clips. `share_speakers` None is True only if no
    clip has a speaker id. See `Run` and `read_corpus` for the rest.
    """
    corpus = find_corpus(name)
    validation = read_corpus(
        corpus,
        corrections,
        classes=classes,
        label_source=settings.label_source,
        needs_annotations=needs_annotations or settings.targets == "votes",
    )
    clips = validation.clips
    if settings.targets == "votes":
        require_votes(clips, 'targets "votes"')
    if paper and settings.paper_sets and classes is None:
        clips = select_paper_clips(clips, corpus=get_published_name(corpus.source), paper=paper)
    if share_speakers or (share_speakers is None and clips.speaker.isna().all()):
        clips = assign_random_groups(clips)
    clips = subsample_clips(
        clips, max_speakers=settings.speakers, clips_per_class=settings.clips_each
    )
    return PreparedCorpus(corpus, validation, clips, settings)


def create_run_directory(corpus: str, profile: str) -> Path:
    """Create a unique, timestamped directory under `runs/`."""
    require_writable_directory(Path("runs"))
    name, suffixes = f"{corpus}-{profile}-{datetime.now():%Y%m%d-%H%M%S}", count(2)
    directory = Path("runs", name)
    while True:
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            return directory
        directory = Path("runs", f"{name}-{next(suffixes)}")


class Run(ResultWriter):
    """Resolve a notebook's parameters to settings and clips, and write its results.

    Parameters
    ----------
    notebook
        The notebook's file name, without the suffix.
    corpus
        A name, directory or manifest. None is RAVDESS, or synthetic speech if that is unavailable.
    profile
        "smoke", "quick", "standard" or "paper".
    out
        The output directory. None creates one under `runs/`. It is refused if it holds results of
        another corpus, profile, seed or settings, or if a conflicting run is writing to it.
    corrections
        A table of labels that replace the corpus's.
    share_speakers
        Split clips at random (speaker-dependent evaluation). Required without speaker ids.
    device
        "auto", "cpu", "cuda" or "mps".
    seed
        Omit it if the notebook's results do not depend on a seed.
    paper
        The paper whose classes to select, if the setting `paper_sets` is true.
    plain_figures
        Save figures without their title and label, for a paper that has a caption.
    **overrides
        Fields of `config.Settings`. None keeps the profile's value.

    Attributes
    ----------
    protocol
        "speaker-independent" or "speaker-dependent".
    label
        The corpus, profile and changed settings, as printed on each figure.
    """

    def __init__(
        self,
        notebook: str,
        *,
        corpus: CorpusSpec | None,
        profile: str,
        out: str | Path | None,
        corrections: str | Path | None = None,
        share_speakers: bool = False,
        device: str = "auto",
        seed: int | EllipsisType = ...,
        paper: Paper | None = None,
        plain_figures: bool = False,
        **overrides: Any,
    ) -> None:
        uses_seed, seed = seed is not ..., 0 if seed is ... else seed
        require_integer("seed", seed, minimum=0)
        for name, flag in [("share_speakers", share_speakers), ("plain_figures", plain_figures)]:
            if not isinstance(flag, bool):
                raise SercoreError(f"{name} must be true or false, not {flag!r}.")
        self.settings = settings = resolve_settings(profile, **overrides)
        if out:
            require_writable_directory(Path(out).expanduser())
        self._prepared = prepared = prepare_corpus(
            corpus,
            corrections=corrections,
            share_speakers=share_speakers,
            settings=settings,
            paper=paper,
        )
        self.source, self.validation = prepared.corpus.source, prepared.validation
        self._device_name = device
        self.seeds = range(seed, seed + settings.repeats)
        self.cheap_seeds = range(seed, seed + settings.cheap_repeats)
        self.protocol = "speaker-dependent" if share_speakers else "speaker-independent"
        self.label = make_label(
            self.source.title,
            profile,
            *(f"{name}={value}" for name, value in overrides.items() if value is not None),
            is_corrected=corrections is not None,
            share_speakers=share_speakers,
        )
        record = {
            "format": FORMAT,
            "inputs": {
                "corpus": self.source.name,
                "clips": compute_fingerprint(prepared.clips),
                "profile": profile,
                "seed": seed,
                "settings": {name: getattr(settings, name) for name in overrides},
            },
            "label": self.label,
            "given": {
                "corpus": corpus,
                "corrections": corrections,
                "share_speakers": share_speakers,
            },
            "uses_seed": uses_seed,
            "corpus_fingerprint": compute_fingerprint(self.validation.clips),
            "all_settings": dataclasses.asdict(settings),
        }
        with suppress(SercoreError):  # A corpus that cannot be split can still be inspected.
            record["split"] = _list_test_speakers(prepared.clips)
        directory = Path(out or create_run_directory(self.source.name, profile)).expanduser()
        super().__init__(directory, notebook, record, prepared.clips, plain_figures=plain_figures)
        self._lock = claim_directory(directory, notebook, self._configuration)

    @classmethod
    def from_parameters(
        cls, notebook: str, variables: Mapping[str, Any], *, paper: Paper | None = None
    ) -> Self:
        """Create a run from a notebook's `globals()`.

        Each variable that is named like a parameter of `Run` or a field of `Settings` is passed on.
        """
        names = {*_PARAMETERS, *(field.name for field in dataclasses.fields(Settings))}
        parameters = {name: value for name, value in variables.items() if name in names}
        return cls(notebook, paper=paper, **parameters)

    def __str__(self) -> str:
        clips = self.clips
        return (
            f"{self.label}: {len(clips)} clips, {clips.speaker.nunique()} speakers, "
            f"{clips.emotion.nunique()} emotions.\n{self.source.credit}."
        )

    @cached_property
    def device(self) -> "torch.device":
        """The compute device."""
        device = select_device(self._device_name)
        if device.type == "cpu":
            self.update_record(threads=restore_thread_count(self.name, self._record["inputs"]))
        self.update_record(arithmetic=describe_compute_environment(device))
        return device

    @cached_property
    def experiment(self) -> "Experiment":
        """The experiment on this run's clips and settings."""
        prepared = dataclasses.replace(self._prepared, clips=self.clips, settings=self.settings)
        return prepared.make_experiment(self.device)

    def append_pool(self, unlabelled: Paths) -> pd.DataFrame:
        """Return `clips`, followed by the audio files and directories `unlabelled` as a pool.

        The record gets the pool's clip count and fingerprint.
        """
        clips = dataclasses.replace(self._prepared, clips=self.clips).add_pool(unlabelled).clips
        pool = clips[len(self.clips) :]
        self.update_record(pool={"clip_count": len(pool), "fingerprint": compute_fingerprint(pool)})
        return clips

    def has_study(self, name: str) -> bool:
        """Return whether the ablation `name` is enabled. If it is not, log how to enable it."""
        if not (is_enabled := self.settings.has_study(name)):
            logger.warning('Skipped: set studies = "%s" or "all" to run this ablation.', name)
        return is_enabled

    def load_predictions(
        self, system: str, *, member: str | None = None, stage: str | None = None
    ) -> pd.DataFrame | None:
        """Return predictions saved in this directory from the same clips, or None."""
        key = ResultKey(system, member, stage)
        if (record := self._find_record(key)) is None:
            return None
        relative_path = self._get_predictions_path(key)
        if relative_path in record.get("checksums", {}):
            records = read_records(self.directory).values()
            expected = {stored.get("checksums", {}).get(relative_path) for stored in records}
            verify_checksum(self.directory / relative_path, expected)
        return read_stored(self.directory / relative_path)

    def get_stored_settings(
        self, system: str, *, member: str | None = None, stage: str | None = None
    ) -> Settings | None:
        """Return the settings of the predictions that `load_predictions` returns, or None."""
        record = self._find_record(ResultKey(system, member, stage))
        return Settings(**record["all_settings"]) if record else None

    def _find_record(self, key: ResultKey) -> Record | None:
        """Return the record that lists `key`, unless a previous run of this notebook wrote it."""
        for name, record in read_records(self.directory).items():
            stems = self._saved_keys if name == self.name else record.get("results", [])
            if record["inputs"]["clips"] == self._configuration["clips"] and key.stem in stems:
                return record
        return None


def _list_test_speakers(clips: pd.DataFrame) -> dict[str, list[str]]:
    """Return the test speakers by fold number."""
    folds = assign_folds(clips)
    is_tested = folds == 1 if get_test_split(clips) else clips.emotion.notna()
    speakers = clips.speaker[is_tested].dropna().groupby(folds).unique()
    return {str(fold): sorted(names) for fold, names in speakers.items()}
