"""A linear probe on the embeddings of frozen speech encoders."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sercore.audio import Waveform
from sercore.audio.telephone import simulate_telephone
from sercore.corpora.splits import Fold, fill_unknown_speakers, get_group_ids
from sercore.encoders.base import Encoder
from sercore.encoders.checkpoints import find_checkpoint
from sercore.encoders.embeddings import Embeddings, embed_with_encoders
from sercore.encoders.encoding import Embedding, encode_waveforms, load_encoder
from sercore.encoders.head import LinearHead
from sercore.encoders.presets import resolve_preset
from sercore.encoders.probe import Labels, Probe, fit_probe
from sercore.encoders.self_training import MemberFeatures, fit_on_pool
from sercore.encoders.subspace import CoordinateView, Subspace, fit_subspace, split_into_chunks
from sercore.errors import SercoreError
from sercore.methods.committee import combine_votes
from sercore.methods.experiment import Experiment
from sercore.methods.system import PoolReport, State, System
from sercore.metrics import compute_unweighted_accuracy
from sercore.tables import encode_labels, encode_targets, make_predictions_table
from sercore.utils.cache import get_or_create_entry, hash_values, make_cache_key

logger = logging.getLogger(__name__)

MAX_NOISY_COPIES = 1200
"""More training clips than this get a sample of noisy copies, which nearly halves the cost."""

type _Arrays = dict[str, Any]


class ProbeSystem(System):
    """A calibrated ridge classifier, trained on the clips and on noisy copies of them.

    Its targets are the class labels or the vote distributions, by `settings.targets`. Inner
    cross-validation selects the penalty and temperature, so a fold's validation clips are trained
    on, unless they are a `split` column's dev rows: those make the selection instead.

    With `settings.self_training`, it learns from the unlabelled training clips too. The result is
    kept if, on held-out speakers, it lowers the cross-entropy without lowering the UA.

    Parameters
    ----------
    name
        A preset or encoders, as `resolve_preset` takes them.
    is_narrowband
        Resample every clip through 8 kHz.
    holds_out_validation
        Treat every validation set like dev rows.
    """

    detects_speech = True

    def __init__(
        self,
        experiment: Experiment,
        seed: int = 0,
        *,
        name: str,
        is_narrowband: bool = False,
        holds_out_validation: bool = False,
    ) -> None:
        super().__init__(experiment, seed)
        preset = resolve_preset(name)
        self.name, self.is_adapted, self.is_narrowband = name, preset.is_adapted, is_narrowband
        self.holds_out_validation = holds_out_validation
        self.uses_pool = experiment.settings.self_training
        self.encoders = [str(find_checkpoint(encoder)) for encoder in preset.encoders]
        self._noisy_rows = pd.Series(dtype=int)  # A clip's row -> the row of its noisy copy.
        self._loaded_encoders: dict[str, Encoder] = {}

    def describe(self) -> dict[str, Any]:
        return {"encoders": self.encoders}

    def precompute(self, folds: Sequence[Fold]) -> None:
        clips = self.experiment.clips
        if self.is_adapted and clips.speaker.isna().any():
            raise SercoreError(
                f"{self.name} uses per-speaker mean normalisation, so every clip needs a speaker."
            )
        training_sets = (self._partition_labelled_clips(fold)[0] for fold in folds)
        rows = pd.concat(map(_select_noisy_clips, training_sets)).index.unique().sort_values()
        if not rows.isin(self._noisy_rows.index).all():
            self._embeddings = embed_with_encoders(
                clips.path,
                self.encoders,
                device=self.experiment.device,
                is_narrowband=self.is_narrowband,
                noisy_paths=clips.path.iloc[rows],
            )
            self._noisy_rows = pd.Series(len(clips) + np.arange(len(rows)), index=rows)

    def fit(self, fold: Fold) -> Self:
        """Select the training rows. Without a pool, the ridge is solved on first use."""
        self.precompute([fold])
        clean, self._validation = self._partition_labelled_clips(fold)
        noisy = _select_noisy_clips(clean)
        noisy = noisy.set_axis(self._noisy_rows[noisy.index].to_numpy())
        self.emotions, self._training = fold.emotions, pd.concat([clean, noisy])
        self._set_pool(fold.training[:0])
        self.pool_report = None
        if self.uses_pool and len(pool := fold.training[fold.training.emotion.isna()]):
            (candidate,) = train_on_pool([self], pool)
            probes = self.probe, candidate.probe
            before, after = (
                self.compute_held_out_ua(probe.out_of_fold_probabilities) for probe in probes
            )
            is_used = after >= before and candidate.probe.held_out_loss < self.probe.held_out_loss
            if is_used:
                vars(self).update(vars(candidate))
            self.pool_report = PoolReport(len(pool), before, after, is_used)
            log_pool_report(self.pool_report, fold)
        return self

    @cached_property
    def subspace(self) -> Subspace:
        """The span of the training clips' embeddings, and of the pool's if it is used."""
        rows, pool_rows = self._training.index.to_numpy(), self._pool.index.to_numpy()
        return fit_subspace(self._embeddings, rows, pool_rows)

    @cached_property
    def probe(self) -> Probe:
        """The ridge classifier on coordinates in `subspace`."""

        def compute_arrays() -> _Arrays:
            dev = self._validation
            validation = self._select_coordinates(dev), self._encode_targets(dev)
            probe = fit_probe(
                self._select_coordinates(self._training),
                self._encode_targets(self._training),
                get_group_ids(self._training),
                num_classes=len(self.emotions),
                validation=validation if len(dev) else None,
            )
            return vars(probe)

        return _make_probe(self._get_or_compute_arrays(compute_arrays, "probe"))

    @cached_property
    def head(self) -> LinearHead:
        """`probe` as a linear map of the encoders' statistics, which applies to new clips."""
        if self.is_adapted:
            raise SercoreError(
                f"{self.name} can only be cross-validated: per-speaker mean normalisation needs "
                "each new speaker's other clips."
            )

        def compute_arrays() -> _Arrays:
            head = self.subspace.make_head(self.probe.coefficients, self.probe.intercept)
            return head.to_tensors()

        return LinearHead.from_tensors(self._get_or_compute_arrays(compute_arrays, "head"))

    def predict_held_out(self) -> pd.DataFrame:
        """Return the predictions table of the dev rows, or else of the inner cross-validation."""
        clips = fill_unknown_speakers(self._get_held_out_clips())
        probabilities = self.probe.out_of_fold_probabilities[: len(clips)]
        return make_predictions_table(clips, probabilities, self.emotions, fold=0)

    def compute_held_out_ua(self, probabilities: NDArray[np.floating]) -> float:
        """Return the UA of a `Probe.out_of_fold_probabilities`, without the noisy copies."""
        labels = encode_labels(self._get_held_out_clips(), self.emotions)
        return compute_unweighted_accuracy(labels, probabilities[: len(labels)].argmax(axis=1))

    def predict_proba(self, clips: pd.DataFrame) -> NDArray[np.floating]:
        experiment, _ = self.experiment.locate_clips(clips)
        if experiment is not self.experiment:
            embeddings = embed_with_encoders(
                experiment.clips.path,
                self.encoders,
                device=experiment.device,
                is_narrowband=self.is_narrowband,
            )
            return self.head.compute_probabilities([*map(_iterate_clips, embeddings)])

        def compute_arrays() -> _Arrays:
            features = self._select_coordinates(clips)
            chunks = split_into_chunks(np.arange(len(clips)))
            distances = self.subspace.norms[features.rows] / self.subspace.radius
            # Per-speaker mean normalisation removes most of what the distance measures.
            distances *= not self.is_adapted
            batches = [self.probe.predict_proba(features[rows], distances[rows]) for rows in chunks]
            return {"probabilities": np.concatenate(batches)}

        inputs = clips.index.to_numpy(), clips.speaker.tolist()
        return self._get_or_compute_arrays(compute_arrays, *inputs)["probabilities"]

    def predict_waveform_proba(self, waveforms: Sequence[Waveform]) -> NDArray[np.floating]:
        head, device = self.head, self.experiment.device
        if not len(waveforms):
            return np.empty((0, len(self.emotions)))
        if self.is_narrowband:
            waveforms = [*map(simulate_telephone, waveforms)]
        for name in self.encoders:
            if name not in self._loaded_encoders:
                self._loaded_encoders[name] = load_encoder(find_checkpoint(name), device)
        return head.compute_probabilities(
            encode_waveforms(self._loaded_encoders[name], waveforms, device=device)
            for name in self.encoders
        )

    def get_state(self) -> State:
        tensors = {name: torch.tensor(values) for name, values in self.head.to_tensors().items()}
        return self.describe(), tensors

    def set_state(self, values: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        self.encoders = values["encoders"]
        self.head = LinearHead.from_tensors({name: tensors[name].numpy() for name in tensors})

    def _partition_labelled_clips(self, fold: Fold) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the labelled clips to train on, and those to hold out."""
        training, validation = fold.training.dropna(subset="emotion"), fold.validation
        is_dev_set = "split" in validation and validation.split.isin(["dev"]).all()
        if self.holds_out_validation or is_dev_set:
            return training.sort_index(), validation
        return pd.concat([training, validation]).sort_index(), validation[:0]

    def _get_held_out_clips(self) -> pd.DataFrame:
        clips = self._validation if len(self._validation) else self._training
        return clips[clips.index < len(self.experiment.clips)]

    def _set_pool(self, pool: pd.DataFrame, pseudo_label_key: str = "") -> None:
        """Set the pool and the hash of its pseudo-labels' source, and discard the fitted state."""
        self._pool, self._pseudo_label_key = pool, pseudo_label_key
        for name in ("subspace", "probe", "head"):
            vars(self).pop(name, None)

    def _encode_targets(self, clips: pd.DataFrame) -> Labels:
        return encode_targets(clips, self.emotions, self.experiment.settings.targets)

    def _select_coordinates(self, clips: pd.DataFrame) -> CoordinateView:
        coordinates = CoordinateView(self.subspace.coordinates, clips.index.to_numpy())
        if not self.is_adapted:
            return coordinates
        is_noisy = coordinates.rows >= len(self.experiment.clips)
        return coordinates.centre_groups(clips.groupby(["speaker", is_noisy]).ngroup().to_numpy())

    def _make_cache_key(self, *inputs: object) -> str:
        """Return a key that covers the training set and `inputs`."""
        training, validation = self._training, self._validation
        return make_cache_key(
            "probes",
            ProbeSystem,
            [encoded.key for encoded in self._embeddings],
            [training.index.to_numpy(), training.speaker.tolist()],
            [get_group_ids(training).tolist(), self._encode_targets(training)],
            [validation.index.to_numpy(), validation.speaker.tolist()],
            [self._encode_targets(validation), self._pseudo_label_key],
            [len(self.emotions), self.is_adapted, *inputs],
        )

    def _get_or_compute_arrays(self, compute: Callable[[], _Arrays], *inputs: object) -> _Arrays:
        """Return the result of `compute`, cached by the training set and `inputs`."""
        key = self._make_cache_key(*inputs)
        entry = get_or_create_entry(f"{key}.npz", lambda path: np.savez(path, **compute()))
        with np.load(entry) as arrays:
            return dict(arrays)


def train_on_pool(members: Sequence[ProbeSystem], pool: pd.DataFrame) -> list[ProbeSystem]:
    """Return copies of `members`, retrained with their `combine_votes` on `pool` as pseudo-labels.

    That is self-training for a single member, and MCIL's stages 2 and 3 for several. The members
    are fitted on the same labelled clips. The labels of `pool`, if it has any, are not read.
    """
    pool_speakers, copies = get_group_ids(pool), [*map(copy.copy, members)]
    key = hash_values(
        [member._make_cache_key() for member in members],
        [pool.index.to_numpy(), pool.speaker.tolist(), pool_speakers.tolist()],
    )
    training, validation = members[0]._training, members[0]._validation

    @cache
    def fit_probes() -> list[Probe]:
        features = [
            MemberFeatures(
                labelled=retrained._select_coordinates(training),
                pool=retrained._select_coordinates(pool),
                validation=retrained._select_coordinates(validation),
                supervised_penalty=member.probe.penalty,
            )
            for member, retrained in zip(members, copies, strict=True)
        ]
        return fit_on_pool(
            features,
            members[0]._encode_targets(training),
            get_group_ids(training),
            pool_speakers=pool_speakers,
            validation_labels=members[0]._encode_targets(validation),
            num_classes=len(members[0].emotions),
            combine=combine_votes,
        )

    for retrained in copies:
        retrained._set_pool(pool, key)
    for index, retrained in enumerate(copies):
        compute_arrays = partial(lambda index: vars(fit_probes()[index]), index)
        retrained.probe = _make_probe(retrained._get_or_compute_arrays(compute_arrays, "probe"))
    return copies


def log_pool_report(report: PoolReport, fold: Fold) -> None:
    """Log the outcome of the check on a pool, as a warning if the pool is ignored."""
    prefix = f"Fold {fold.number}: " if fold.number else ""
    clips = f"{report.clip_count:,} unlabelled clips" if report.clip_count else "the labelled clips"
    outcome = "used" if report.is_used else "ignored"
    if not report.is_used and report.semi_supervised_ua >= report.supervised_ua:
        outcome += ", since they do not lower the held-out cross-entropy"
    logger.log(
        logging.INFO if report.is_used else logging.WARNING,
        f"{prefix}The pseudo-labels of {clips} are {outcome}. The UA on held-out speakers is "
        f"{report.semi_supervised_ua:.1%} with them and {report.supervised_ua:.1%} without.",
    )


def _select_noisy_clips(training: pd.DataFrame) -> pd.DataFrame:
    """Sample by a hash of the clip's id, so that overlapping training sets share their copies."""
    hashes = pd.util.hash_pandas_object(training["clip"], index=False)
    return training[hashes.rank(method="first").to_numpy() <= MAX_NOISY_COPIES]


def _make_probe(arrays: _Arrays) -> Probe:
    return Probe(**arrays | {name: arrays[name].item() for name in ("penalty", "held_out_loss")})


def _iterate_clips(embeddings: Embeddings) -> Iterator[Embedding]:
    for row in range(embeddings.clip_count):
        yield {part: values[:, row] for part, values in embeddings.parts.items()}
