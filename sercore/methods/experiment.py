"""A clip table with its folds and features, shared by all the systems that are compared on it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sercore.audio import SAMPLE_RATE, Waveform, trim_silence
from sercore.audio.bandwidth import FULL_BAND, Passband, equalise_bandwidth, filter_files
from sercore.audio.features import (
    FeatureSettings,
    compute_features,
    compute_windows,
    extract_features,
    extract_windows,
    make_feature_settings,
    measure_durations,
)
from sercore.audio.mixing import resample_blocks
from sercore.audio.windowing import choose_window_frames, ensure_window_axis
from sercore.config import Settings, resolve_settings
from sercore.corpora.clarity import estimate_missing_clarity
from sercore.corpora.splits import ClaritySplit, Fold, make_speaker_folds, split_by_clarity
from sercore.errors import SercoreError
from sercore.methods import mcil, training_configs
from sercore.methods.paper_sets import MCIL_SET_SIZES, make_paper_split, select_balanced_clips
from sercore.models.backbones import resolve_committee
from sercore.models.emoception import MIN_INPUT_SIZE
from sercore.models.member import MIN_FRAMES
from sercore.utils.devices import select_device


@dataclass(frozen=True, init=False)
class Experiment:
    """Clips and settings, with the folds, features and committee members derived from them.

    Parameters
    ----------
    corpus_clips
        The clip table. The index of a fold's tables gives row positions in it.
    settings
        `Settings`, or the name of a profile.
    corpus
        The `get_published_name` of its source, which selects the papers' set sizes.
    device
        "auto", "cpu", "cuda" or "mps".
    fixed_passband
        Filter the audio to this band in Hz. None derives it with `equalise_bandwidth`.
    """

    corpus_clips: pd.DataFrame
    settings: Settings
    corpus: str
    device: torch.device
    fixed_passband: Passband | None

    def __init__(
        self,
        corpus_clips: pd.DataFrame,
        settings: Settings | str = "standard",
        corpus: str = "",
        device: str | torch.device = "auto",
        fixed_passband: Passband | None = None,
    ) -> None:
        self._features: dict[str, list[NDArray[np.float32]]]
        self._members: dict[tuple[str, str, tuple[int, ...]], mcil.Member]
        vars(self).update(
            corpus_clips=corpus_clips,
            settings=settings if isinstance(settings, Settings) else resolve_settings(settings),
            corpus=corpus,
            device=select_device(device),
            fixed_passband=fixed_passband,
            _features={},
            _members={},
        )

    @property
    def clips(self) -> pd.DataFrame:
        """`corpus_clips`, with paths to audio whose bandwidth does not reveal the class."""
        return self._filtered[0]

    @property
    def passband(self) -> Passband:
        """The frequency range of `clips` in Hz."""
        return self._filtered[1]

    @cached_property
    def _filtered(self) -> tuple[pd.DataFrame, Passband]:
        clips, passband = self.corpus_clips, self.fixed_passband
        if passband is None:
            return equalise_bandwidth(clips)
        if passband != FULL_BAND:
            clips = clips.assign(path=filter_files(clips.path.tolist(), passband))
        return clips, passband

    @cached_property
    def folds(self) -> list[Fold]:
        """The first `emoception_folds` speaker-independent folds."""
        return make_speaker_folds(self.clips, max_folds=self.settings.emoception_folds)

    @cached_property
    def splits(self) -> list[ClaritySplit]:
        """D1, D2 and D3 of the first `mcil_folds` speaker-independent folds."""
        folds = make_speaker_folds(self.clips, max_folds=self.settings.mcil_folds)
        folds = [estimate_missing_clarity(fold) for fold in folds]
        if self.settings.paper_sets:
            return [make_paper_split(fold, corpus=self.corpus) for fold in folds]
        return [split_by_clarity(fold) for fold in folds]

    @cached_property
    def durations(self) -> NDArray[np.float64]:
        """Each clip's duration in seconds, after any trimming."""
        return measure_durations(self.clips.path, trim=self.settings.trim)

    def at_study_depth(self) -> "Experiment":
        """Return a copy whose members have the depth `settings.study_depth`."""
        experiment = copy.copy(self)  # Shares the folds, features and members computed so far.
        vars(experiment)["settings"] = replace(self.settings, depth=self.settings.study_depth)
        return experiment

    def undersample_majority_class(self) -> "Experiment":
        """Return the experiment on `select_balanced_clips`, or this one if that removes no clip.

        Nothing is removed without `settings.undersample_majority`, or from the paper's own sets.
        """
        has_paper_sets = self.settings.paper_sets and self.corpus in MCIL_SET_SIZES
        if has_paper_sets or not self.settings.undersample_majority:
            return self
        clips = select_balanced_clips(self.corpus_clips)
        if len(clips) == len(self.corpus_clips):
            return self
        return Experiment(clips, self.settings, self.corpus, self.device, self.fixed_passband)

    def resolve_settings(self) -> Settings:
        """Return `settings` with the window lengths that were derived from these clips."""
        return replace(
            self.settings,
            frames=self.get_feature_settings("mfsc").frames,
            spectrogram_frames=self.get_feature_settings("spectrogram").frames,
        )

    def locate_clips(self, clips: pd.DataFrame) -> "tuple[Experiment, NDArray[np.int64]]":
        """Return an experiment whose features cover `clips`, and their rows in it.

        That is this experiment if `clips` is a slice of its table. Otherwise it is a new one with
        the same window lengths and passband.
        """

        def is_slice_of(table: pd.DataFrame) -> bool:
            paths = table.path.reset_index(drop=True).reindex(clips.index)
            return paths.tolist() == clips.path.tolist()

        if is_slice_of(self.corpus_clips) or is_slice_of(self.clips):
            return self, clips.index.to_numpy()
        table, settings = clips.reset_index(drop=True), self.resolve_settings()
        return Experiment(table, settings, "", self.device, self.passband), np.arange(len(clips))

    def get_feature_settings(self, kind: str) -> FeatureSettings:
        """Return the settings of "mfsc", "mfcc" or MCIL's "spectrogram" for these clips."""
        settings = self.settings
        features = make_feature_settings(kind, trim=settings.trim)
        if kind == "spectrogram":
            frames, min_frames = settings.spectrogram_frames, MIN_FRAMES
        else:
            frames, min_frames = settings.frames, MIN_INPUT_SIZE
            features = replace(features, bands=settings.bands, hop=settings.hop)
        frames = frames or choose_window_frames(
            self.durations, frame_rate=features.sample_rate / features.hop, min_frames=min_frames
        )
        return replace(features, frames=frames)

    def extract_features(self, kind: str) -> list[NDArray[np.float32]]:
        """Return features `(n_windows, n_bands, n_frames)` for each clip."""
        if kind not in self._features:  # Even a cache hit hashes every audio file.
            self._features[kind] = self._load_features(kind)
        return list(self._features[kind])

    def _load_features(self, kind: str) -> list[NDArray[np.float32]]:
        features = self.get_feature_settings(kind)
        if self.settings.crop and kind != "spectrogram":
            return ensure_window_axis(extract_features(self.clips.path, kind, **vars(features)))
        return extract_windows(self.clips.path, features)

    def compute_waveform_features(
        self, kind: str, waveforms: Sequence[Waveform]
    ) -> list[NDArray[np.float32]]:
        """Return `extract_features` of 16 kHz `waveforms`, without the cache."""
        features = self.get_feature_settings(kind)

        def compute_clip(waveform: Waveform) -> NDArray[np.float32]:
            if features.trim:
                waveform = trim_silence(waveform, sample_rate=SAMPLE_RATE)
            blocks = resample_blocks([waveform], SAMPLE_RATE, features.sample_rate)
            waveform = np.concatenate(list(blocks))
            if self.settings.crop and kind != "spectrogram":
                return compute_features(waveform, features)[np.newaxis]
            return compute_windows(waveform, features)

        return [compute_clip(np.asarray(waveform, np.float32)) for waveform in waveforms]

    def list_backbones(self) -> list[str]:
        """Return the names of the image backbones in `settings.committee`."""
        if encoders := self.settings.committee_encoders:
            raise SercoreError(
                "This system requires a committee of image backbones, but committee names the "
                f"speech encoders {encoders}."
            )
        return resolve_committee(self.settings.committee)

    def get_members(
        self, names: Sequence[str] | None = None, *, flip_rows: Sequence[int] | None = None
    ) -> list[mcil.Member]:
        """Return committee members, with their frozen layers applied to every clip.

        Parameters
        ----------
        names
            Backbones. None is `settings.committee`.
        flip_rows
            The clips that also get a time-reversed copy. None is the D1 of `splits`.
        """
        rows = tuple(mcil.list_d1_rows(self.splits) if flip_rows is None else flip_rows)
        names = names or self.list_backbones()
        depth = self.settings.depth
        for name in names:
            if (name, depth, rows) not in self._members:
                self._members[name, depth, rows] = mcil.precompute_frozen_features(
                    name,
                    self.extract_features("spectrogram"),
                    depth=depth,
                    device=self.device,
                    flip_rows=rows,
                )
        return [self._members[name, depth, rows] for name in names]

    def train_stage_1(
        self,
        seed: int,
        members: Sequence[mcil.Member] | None = None,
        splits: Sequence[ClaritySplit] | None = None,
    ) -> mcil.TrainedCommittee:
        """Train `members` on the D1 of each of `splits`. None is the experiment's default."""
        return mcil.train_on_precise_labels(
            members or self.get_members(),
            splits or self.splits,
            config=training_configs.make_precise_config(self.settings),
            seed=seed,
            device=self.device,
            targets=self.settings.targets,
        )

    def train_stage_3(
        self,
        committee: mcil.TrainedCommittee,
        seed: int,
        strategy: mcil.PseudoLabelStrategy | None = None,
    ) -> mcil.TrainedCommittee:
        """Continue training on `strategy`'s pseudo-labels. None is the committee's votes on D2."""
        config = training_configs.make_interaction_config(self.settings)
        if strategy is None:
            return mcil.train_on_votes(
                committee, mcil.cast_votes(committee), config=config, seed=seed
            )
        return mcil.train_on_pseudo_labels(committee, strategy, config=config, seed=seed)
