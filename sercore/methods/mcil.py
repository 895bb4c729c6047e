"""The stages of multi-classifier interactive learning (MCIL; Zhou et al.), each over all folds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from sercore import losses, training
from sercore.audio.windowing import (
    ClipWindows,
    batch_windows,
    ensure_window_axis,
    flip_window,
    group_by_clip,
)
from sercore.corpora.splits import ClaritySplit
from sercore.errors import SercoreError, require_choice
from sercore.methods.fold_predictions import concatenate_folds
from sercore.metrics import compute_unweighted_accuracy
from sercore.models.member import (
    FULLY_FROZEN_DEPTHS,
    FineTuneClassifier,
    FrozenBackbone,
    PoolOverTime,
    ResidualAdapter,
    create_top_layers,
    hash_frozen_layers,
    split_backbone,
)
from sercore.models.optimisation import copy_for_inference
from sercore.models.saliency import compute_gradient_maps
from sercore.tables import encode_labels, encode_targets, select_emotion_columns
from sercore.training import Dataset, FitResult, Loss, TrainingConfig
from sercore.utils import devices
from sercore.utils.cache import get_or_compute_array, hash_values, make_cache_key
from sercore.utils.cpu_runtime import retain_freed_memory
from sercore.utils.progress import track_progress


@dataclass(frozen=True)
class Member:
    """A pretrained network, with its frozen layers already applied to every clip."""

    name: str
    layers: torch.nn.Sequential
    """The trainable layers, with their pretrained weights."""
    num_features: int
    """The size of their output."""
    activations: ClipWindows
    """Their input: the windows of each clip, followed by those of the time-reversed copies."""
    flipped_rows: Mapping[int, int] = field(default_factory=dict)
    """Maps a clip's row in `activations` to the row of its time-reversed copy."""

    @property
    def is_head_only(self) -> bool:
        """Whether `layers` only average over time, as at depth "head"."""
        return [*map(type, self.layers)] == [PoolOverTime]

    @cached_property
    def inputs(self) -> ClipWindows:
        """`activations`; or if `is_head_only`, their embeddings, which `layers` do not change.

        That pools each clip once, and not in every epoch of every fold and stage.
        """
        if not self.is_head_only:
            return self.activations

        def embed_clip(windows: NDArray[np.float16]) -> NDArray[np.float32]:
            embeddings = self.layers(torch.from_numpy(windows).float().permute(0, 3, 1, 2))
            if len(windows) <= training.MAX_TRAINING_WINDOWS:  # Training would use them all.
                embeddings = embeddings.mean(dim=0, keepdim=True)
            return embeddings[:, None, None].numpy()

        return [*map(embed_clip, self.activations)]

    @cached_property
    def row_hashes(self) -> list[str]:
        """A hash of each row of `inputs`."""
        return [*map(hash_values, self.inputs)]

    def append_flipped(self, clips: pd.DataFrame) -> pd.DataFrame:
        """Return `clips`, followed by their time-reversed copies."""
        flipped = clips[clips.index.isin(self.flipped_rows)].rename(index=self.flipped_rows)
        return pd.concat([clips, flipped])

    def make_dataset(self, rows: pd.Index, targets: NDArray[Any]) -> Dataset:
        """Return the activations at `rows`, with `targets`."""
        return Dataset(self.inputs, rows.to_numpy(), targets, self.row_hashes)

    def compute_outputs(
        self, network: FineTuneClassifier, rows: NDArray[np.int64], *, device: torch.device
    ) -> training.Outputs:
        """Run `network` on the activations at `rows`. A head or an adapter bypasses the cache."""
        is_fast = self.is_head_only or isinstance(self.layers[0], ResidualAdapter)
        return training.compute_outputs(
            network, self.inputs, rows,
            device=device, row_hashes=self.row_hashes, use_cache=not is_fast,
        )  # fmt: skip


@dataclass(frozen=True)
class TrainedCommittee:
    """A committee after a stage of training, with a network for each member and fold."""

    members: Sequence[Member]
    splits: Sequence[ClaritySplit]
    fit_results: Mapping[tuple[str, int], FitResult[FineTuneClassifier]]
    """By member name and fold number."""
    device: torch.device
    targets: str = "labels"
    """What D1 was trained on: "labels" or "votes"."""

    @property
    def history(self) -> pd.DataFrame:
        """The training loss and validation UA by `member`, `fold` and `epoch`."""
        tables = {key: result.history for key, result in self.fit_results.items()}
        return pd.concat(tables, names=["member", "fold"]).reset_index([0, 1])

    @cached_property
    def unlabelled_probabilities(self) -> dict[int, NDArray[np.float32]]:
        """Probabilities `(n_members, n_clips, n_classes)` on D2, by fold number."""
        probabilities = {}
        for split in track_progress(self.splits, "stage 2"):
            if len(split.d2) < 2:
                raise SercoreError(
                    f"D2 of fold {split.number} has {len(split.d2)} clip(s); at least 2 are "
                    "required. The fold has too few training clips."
                )
            outputs = [self.compute_outputs(member, split, split.d2) for member in self.members]
            probabilities[split.number] = np.stack([output.probabilities for output in outputs])
        return probabilities

    def compute_outputs(
        self, member: Member, split: ClaritySplit, clips: pd.DataFrame
    ) -> training.Outputs:
        """Return probabilities `(n_clips, n_classes)` and embeddings of `member` for `clips`."""
        network = self.fit_results[member.name, split.number].network
        return member.compute_outputs(network, clips.index.to_numpy(), device=self.device)


type PseudoLabelStrategy = Callable[[TrainedCommittee, Member, ClaritySplit], pd.DataFrame]
"""Gives one member's targets in one fold: soft labels with clip rows as the index."""


@dataclass(frozen=True)
class CommitteePredictions:
    """Each member's predictions table and embeddings, on the D3 of all folds."""

    predictions: dict[str, pd.DataFrame]
    embeddings: dict[str, NDArray[np.float32]]


def list_d1_rows(splits: Sequence[ClaritySplit]) -> list[int]:
    """Return the rows of the clips that are in D1 in any of `splits`."""
    return sorted({row for split in splits for row in split.d1.index})


def precompute_frozen_features(
    name: str,
    spectrograms: ClipWindows,
    *,
    depth: str,
    device: str | torch.device = "auto",
    flip_rows: Sequence[int] | None = None,
) -> Member:
    """Run the frozen layers of a backbone once, for every fold, epoch and stage to reuse.

    Parameters
    ----------
    spectrograms
        Log-mel spectrograms `(n_windows, n_bands, n_frames)` for each clip.
    depth
        Where `split_backbone` divides frozen from trainable layers.
    flip_rows
        The clips that also get a time-reversed copy; None means all. Only D1 needs one.
    """
    clips, device = ensure_window_axis(spectrograms), devices.select_device(device)

    @cache
    @torch.no_grad()
    def load_backbone() -> tuple[FrozenBackbone, torch.nn.Sequential]:
        frozen, layers = split_backbone(name, depth)
        try:
            layers(frozen(torch.tensor(clips[0][:1])).permute(0, 3, 1, 2))
        except RuntimeError as error:
            size = " × ".join(map(str, clips[0].shape[1:]))
            raise SercoreError(f"Spectrograms of {size} are too small for {name}.") from error
        return frozen, layers

    apply_frozen_layers = partial(
        _apply_frozen_layers, name, depth, lambda: load_backbone()[0], device=device
    )
    activations = apply_frozen_layers(clips)
    flip_rows = range(len(clips)) if flip_rows is None else flip_rows
    if len(flip_rows):
        activations += apply_frozen_layers([clips[row] for row in flip_rows], flip=True)
    example = torch.tensor(activations[0][:1]).float().permute(0, 3, 1, 2)
    if depth in FULLY_FROZEN_DEPTHS:
        layers = create_top_layers(depth, channel_count=example.shape[1])
    else:
        layers = load_backbone()[1]
    with torch.no_grad():
        num_features = layers(example).shape[1]
    flipped_rows = {row: len(clips) + index for index, row in enumerate(flip_rows)}
    return Member(name, layers, num_features, activations, flipped_rows)


def train_on_precise_labels(
    members: Sequence[Member],
    splits: Sequence[ClaritySplit],
    *,
    config: TrainingConfig,
    seed: int,
    device: str | torch.device = "auto",
    targets: str = "labels",
    loss: Loss = losses.compute_cross_entropy,
) -> TrainedCommittee:
    """Stage 1: train each member on the "labels" or "votes" of D1 and its time-reversed copies."""
    require_choice("targets", targets, ["labels", "votes"])
    device = devices.select_device(device)

    def prepare_job(member: Member, split: ClaritySplit) -> tuple[FineTuneClassifier, Dataset]:
        network = FineTuneClassifier(
            member.layers, num_features=member.num_features, num_classes=len(split.emotions)
        )
        d1 = member.append_flipped(split.d1)
        return network, member.make_dataset(d1.index, encode_targets(d1, split.emotions, targets))

    results = _train_members(members, splits, prepare_job, loss, config, seed, device, "stage 1")
    return TrainedCommittee(members, splits, results, device, targets)


def cast_votes(committee: TrainedCommittee) -> pd.DataFrame:
    """Stage 2: return `clip`, `fold` and `votes_<emotion>`, from one vote per member on D2."""
    tables = []
    for split in committee.splits:
        predicted = committee.unlabelled_probabilities[split.number].argmax(axis=2)
        counts = np.eye(len(split.emotions), dtype=np.int64)[predicted].sum(axis=0)
        table = split.d2[["clip"]].assign(fold=split.number)
        table[[f"votes_{emotion}" for emotion in split.emotions]] = counts
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def train_on_votes(
    committee: TrainedCommittee, votes: pd.DataFrame, *, config: TrainingConfig, seed: int
) -> TrainedCommittee:
    """Stage 3: continue training each member, with the vote distribution as D2's soft labels."""

    def normalise_votes(_: TrainedCommittee, member: Member, split: ClaritySplit) -> pd.DataFrame:
        fold_votes = votes[votes.fold == split.number].set_index("clip").loc[split.d2["clip"]]
        counts = select_emotion_columns(fold_votes, "votes").set_axis(split.d2.index)
        return counts.div(counts.sum(axis=1), axis=0)

    return train_on_pseudo_labels(committee, normalise_votes, config=config, seed=seed)


def train_on_pseudo_labels(
    committee: TrainedCommittee,
    strategy: PseudoLabelStrategy,
    *,
    config: TrainingConfig,
    seed: int,
    loss: Loss = losses.compute_kl_divergence,
) -> TrainedCommittee:
    """Stage 3 with the soft labels of any `strategy`, such as those in `pseudo_labels`."""

    def prepare_job(member: Member, split: ClaritySplit) -> tuple[FineTuneClassifier, Dataset]:
        labels = strategy(committee, member, split)[split.emotions]
        dataset = member.make_dataset(labels.index, labels.to_numpy(np.float32))
        return committee.fit_results[member.name, split.number].network, dataset

    members, splits, device = committee.members, committee.splits, committee.device
    results = _train_members(members, splits, prepare_job, loss, config, seed, device, "stage 3")
    return replace(committee, fit_results=results)


def select_best_members(committee: TrainedCommittee) -> dict[int, str]:
    """Stage 4: return the name of the member with the highest validation UA, by fold number."""

    def compute_validation_ua(member: Member, split: ClaritySplit) -> float:
        outputs = committee.compute_outputs(member, split, split.validation)
        labels = encode_labels(split.validation, split.emotions)
        return compute_unweighted_accuracy(labels, outputs.probabilities.argmax(axis=1))

    return {
        split.number: max(committee.members, key=partial(compute_validation_ua, split=split)).name
        for split in committee.splits
    }


def predict_d3(*committees: TrainedCommittee) -> CommitteePredictions:
    """Predict D3 with each member. Several `committees` have the same members in other folds."""
    result = CommitteePredictions({}, {})
    for index, member in enumerate(track_progress(committees[0].members, "D3")):
        result.predictions[member.name], result.embeddings[member.name] = concatenate_folds(
            (split.to_fold(), committee.compute_outputs(committee.members[index], split, split.d3))
            for committee in committees
            for split in committee.splits
        )
    return result


def compute_saliency(committee: TrainedCommittee, member: Member) -> NDArray[np.float32]:
    """Return `compute_gradient_maps` of `member` on D3, in the row order of `predict_d3`."""
    maps = [
        compute_gradient_maps(
            committee.fit_results[member.name, split.number].network,
            "layers",
            member.activations,
            split.d3.index.to_numpy(),
            device=committee.device,
        )
        for split in committee.splits
    ]
    return np.flip(np.concatenate(maps), axis=-2)  # An image's first row is its highest band.


def run_frozen_layers(
    frozen: FrozenBackbone,
    clips: Iterable[NDArray[np.float32]],
    device: torch.device,
    *,
    flip: bool = False,
) -> Iterator[NDArray[np.float16]]:
    """Yield batches of the activations of each window. `frozen` is from `copy_for_inference`."""
    with retain_freed_memory():
        for batch in batch_windows(clips, devices.choose_batch_size(device, cpu_batch_size=8)):
            windows = np.stack([*map(flip_window, batch)]) if flip else batch
            with devices.enable_mixed_precision(device):
                activations = frozen(torch.from_numpy(windows).to(device))
            yield activations.half().cpu().numpy()


def _apply_frozen_layers(
    name: str,
    depth: str,
    load_frozen: Callable[[], FrozenBackbone],
    clips: Sequence[NDArray[np.float32]],
    *,
    device: torch.device,
    flip: bool = False,
) -> list[NDArray[np.float16]]:
    """Return the frozen layers' output for each window of `clips`, memory-mapped from the cache."""
    window_counts = [*map(len, clips)]

    def compute_batches() -> Iterator[NDArray[np.float16]]:
        network = copy_for_inference(load_frozen(), device)
        progress = track_progress(clips, f"{name}, frozen layers")
        return run_frozen_layers(network, progress, device, flip=flip)

    settings = hash_frozen_layers(name, depth), devices.describe_compute_environment(device), flip
    key = make_cache_key("frozen", _apply_frozen_layers, clips, settings)
    activations = get_or_compute_array(key, sum(window_counts), compute_batches)
    return group_by_clip(activations, window_counts)


def _train_members(
    members: Sequence[Member],
    splits: Sequence[ClaritySplit],
    prepare_job: Callable[[Member, ClaritySplit], tuple[FineTuneClassifier, Dataset]],
    loss: Loss,
    config: TrainingConfig,
    seed: int,
    device: torch.device,
    stage_name: str,
) -> dict[tuple[str, int], FitResult[FineTuneClassifier]]:
    """Train each member in each fold. `stage_name` is part of each network's seed."""
    results = {}
    for member, split in track_progress(list(product(members, splits)), stage_name):
        network, training_set = prepare_job(member, split)
        validation_labels = encode_labels(split.validation, split.emotions)
        results[member.name, split.number] = training.fit_network(
            network,
            training_set,
            member.make_dataset(split.validation.index, validation_labels),
            loss=loss,
            config=config,
            seed=training.derive_seed(seed, stage_name, member.name, split.number),
            device=device,
        )
    return results
