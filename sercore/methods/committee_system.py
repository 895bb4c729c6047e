"""Semi-supervised committees as systems: MCIL, its majority vote, and tri-training."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor, nn

from sercore import losses, training
from sercore.audio import Waveform
from sercore.audio.windowing import group_by_clip
from sercore.corpora.splits import ClaritySplit, Fold
from sercore.methods import mcil, pseudo_labels, training_configs
from sercore.methods.committee import combine_votes
from sercore.methods.experiment import Experiment
from sercore.methods.probe_system import log_pool_report
from sercore.methods.system import PoolReport, State, System
from sercore.metrics import compute_unweighted_accuracy
from sercore.models.backbones import get_backbone, pin_revision, resolve_committee
from sercore.models.member import FineTuneClassifier, FrozenBackbone, split_backbone
from sercore.models.optimisation import copy_for_inference
from sercore.tables import encode_labels
from sercore.training import Loss, TrainingConfig

logger = logging.getLogger(__name__)


class McilSystem(System):
    """MCIL's four stages. D1 is a fold's labelled training clips, and D2 its unlabelled ones.

    If the fold has no unlabelled clips, D2 is its training clips with their labels removed.
    With `settings.validate_pool`, stage 3 is discarded if it lowers the validation UA.

    Parameters
    ----------
    use_vote
        Predict with the members' majority vote, not with the best member on the validation set.
    committee
        A preset, or names of built-in backbones or timm models. None is `settings.committee`.
    pseudo_label_rule
        Maps the members' probabilities on D2, `(n_members, n_clips, n_classes)`, to soft labels
        `(n_clips, n_classes)`. A row of zeros drops its clip. None is the members' vote shares.
    loss, config
        Of stage 1, as in `NetworkSystem`. None is the paper's, at the experiment's settings.
    interaction_loss, interaction_config
        Of stage 3, whose targets are soft labels.

    Attributes
    ----------
    backbones, networks
        The members that predict: each one's backbone name, and its fine-tuned layers.
    """

    backbones: list[str]
    networks: nn.ModuleList
    uses_pool = True

    def __init__(
        self,
        experiment: Experiment,
        seed: int = 0,
        *,
        use_vote: bool = False,
        committee: str | Sequence[str] | None = None,
        pseudo_label_rule: pseudo_labels.PseudoLabelRule | None = None,
        loss: Loss | None = None,
        config: TrainingConfig | None = None,
        interaction_loss: Loss | None = None,
        interaction_config: TrainingConfig | None = None,
    ) -> None:
        super().__init__(experiment, seed, paper="mcil")
        settings = experiment.settings
        self.use_vote, self.pseudo_label_rule = use_vote, pseudo_label_rule
        self.committee = None if committee is None else resolve_committee(committee)
        self.loss = loss or losses.compute_cross_entropy
        self.config = config or training_configs.make_precise_config(settings)
        self.interaction_loss = interaction_loss or losses.compute_kl_divergence
        self.interaction_config = interaction_config or training_configs.make_interaction_config(
            settings
        )
        self._flip_rows: list[int] = []
        self._frozen_layers: dict[tuple[str, str], FrozenBackbone] = {}

    def describe(self) -> dict[str, Any]:
        names = self.committee or self.experiment.list_backbones()
        # A built-in backbone's revision is part of the package's code.
        weights = [str(get_backbone(name).weights) for name in names if "@" in pin_revision(name)]
        return {"weights": weights} if weights else {}

    def check_arguments(self, fold: Fold) -> None:
        """Test the losses and the pseudo-label rule on dummy inputs, before any training."""
        num_classes, device = len(fold.emotions), self.experiment.device
        is_soft = self.experiment.settings.targets == "votes" or self.config.augment is not None
        self.loss, self.interaction_loss = (
            losses.prepare_loss(loss, num_classes=num_classes, has_soft_labels=soft, device=device)
            for loss, soft in [(self.loss, is_soft), (self.interaction_loss, True)]
        )
        if self.pseudo_label_rule:
            d2_size = int(fold.training.emotion.isna().sum()) or len(fold.training)
            size = len(self.committee or self.experiment.list_backbones()), d2_size
            probabilities = np.random.default_rng(0).dirichlet(np.full(num_classes, 0.3), size)
            pseudo_labels.apply_rule(self.pseudo_label_rule, probabilities.astype(np.float32))

    def precompute(self, folds: Sequence[Fold]) -> None:
        d1_rows = mcil.list_d1_rows([ClaritySplit.from_fold(fold) for fold in folds])
        self._flip_rows = sorted({*self._flip_rows, *d1_rows})

    def fit(self, fold: Fold) -> Self:
        self.check_arguments(fold)
        self.precompute([fold])
        self.emotions, split = fold.emotions, ClaritySplit.from_fold(fold)
        pool_size = len(split.d2)
        if not pool_size:
            split = replace(split, d2=split.d1[["clip", "path", "speaker"]])
        supervised = self.train_stage_1(self.get_members(split), split)
        committee, self.pool_report = self.train_stage_3(supervised), None
        if self.experiment.settings.validate_pool:
            before, after = map(self._compute_validation_ua, (supervised, committee))
            is_used = committee is not supervised and after >= before
            self.pool_report = PoolReport(pool_size, before, after, is_used)
            log_pool_report(self.pool_report, fold)
            committee = committee if is_used else supervised
        names = [member.name for member in self._select_members(committee)]
        self.backbones = [name.partition(" ")[0] for name in names]  # Without tri-training's index.
        self.networks = nn.ModuleList(
            committee.fit_results[name, split.number].network for name in names
        )
        return self

    def get_members(self, split: ClaritySplit) -> list[mcil.Member]:
        """Return the untrained members for `split`."""
        return self.experiment.get_members(self.committee, flip_rows=self._flip_rows)

    def train_stage_1(
        self, members: Sequence[mcil.Member], split: ClaritySplit
    ) -> mcil.TrainedCommittee:
        """Train `members` on the D1 of `split`."""
        return mcil.train_on_precise_labels(
            members, [split], config=self.config, seed=self.seed, device=self.experiment.device,
            targets=self.experiment.settings.targets, loss=self.loss,
        )  # fmt: skip

    def train_stage_3(self, committee: mcil.TrainedCommittee) -> mcil.TrainedCommittee:
        """Continue training on D2's pseudo-labels, unless the rule keeps fewer than 2 clips."""
        if self.pseudo_label_rule is None:
            return self._train_on_strategy(committee, pseudo_labels.make_vote_labels)
        strategy, (split,) = pseudo_labels.use_rule(self.pseudo_label_rule), committee.splits
        labels = strategy(committee, committee.members[0], split)
        if len(labels) < 2:
            logger.warning(
                "Fold %d: pseudo_label_rule kept %d of %d clips, so stage 3 is skipped.",
                split.number, len(labels), len(split.d2),
            )  # fmt: skip
            return committee
        return self._train_on_strategy(committee, lambda *_: labels)

    def predict_proba(self, clips: pd.DataFrame) -> NDArray[np.floating]:
        experiment, rows = self.experiment.locate_clips(clips)
        flip_rows = self._flip_rows if experiment is self.experiment else []
        members = experiment.get_members(self.backbones, flip_rows=flip_rows)
        networks: list[Any] = list(self.networks)
        return self._combine_outputs([
            member.compute_outputs(network, rows, device=experiment.device)
            for member, network in zip(members, networks, strict=True)
        ])  # fmt: skip

    def predict_waveform_proba(self, waveforms: Sequence[Waveform]) -> NDArray[np.floating]:
        if not len(waveforms):
            return np.empty((0, len(self.emotions)), np.float32)
        device, depth = self.experiment.device, self.experiment.settings.depth
        spectrograms = self.experiment.compute_waveform_features("spectrogram", waveforms)

        def run_member(name: str, network: Any) -> training.Outputs:
            if (name, depth) not in self._frozen_layers:
                frozen, _ = split_backbone(name, depth)
                self._frozen_layers[name, depth] = copy_for_inference(frozen, device)
            batches = mcil.run_frozen_layers(self._frozen_layers[name, depth], spectrograms, device)
            inputs = group_by_clip(np.concatenate([*batches]), [*map(len, spectrograms)])
            rows = np.arange(len(inputs))
            return training.compute_outputs(network, inputs, rows, device=device, use_cache=False)

        return self._combine_outputs([*map(run_member, self.backbones, self.networks)])

    def get_state(self) -> State:
        return {"backbones": [*map(pin_revision, self.backbones)]}, self.networks.state_dict()

    def set_state(self, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.backbones = values["backbones"]
        self.networks = nn.ModuleList(
            FineTuneClassifier(
                split_backbone(name, self.experiment.settings.depth)[1],
                num_features=len(tensors[f"{index}.head.0.running_mean"]),
                num_classes=len(self.emotions),
            )
            for index, name in enumerate(self.backbones)
        )
        self.networks.eval().load_state_dict(tensors)

    def _train_on_strategy(
        self, committee: mcil.TrainedCommittee, strategy: mcil.PseudoLabelStrategy
    ) -> mcil.TrainedCommittee:
        return mcil.train_on_pseudo_labels(
            committee, strategy,
            config=self.interaction_config, seed=self.seed, loss=self.interaction_loss,
        )  # fmt: skip

    def _select_members(self, committee: mcil.TrainedCommittee) -> list[mcil.Member]:
        """Return the members that predict."""
        if self.use_vote:
            return list(committee.members)
        (best_name,) = mcil.select_best_members(committee).values()
        return [member for member in committee.members if member.name == best_name]

    def _combine_outputs(self, outputs: Sequence[training.Outputs]) -> NDArray[np.floating]:
        probabilities = np.stack([output.probabilities for output in outputs])
        return combine_votes(probabilities) if self.use_vote else probabilities[0]

    def _compute_validation_ua(self, committee: mcil.TrainedCommittee) -> float:
        (split,) = committee.splits
        members = self._select_members(committee)
        outputs = [committee.compute_outputs(member, split, split.validation) for member in members]
        labels = encode_labels(split.validation, split.emotions)
        return compute_unweighted_accuracy(labels, self._combine_outputs(outputs).argmax(axis=1))


class TriTrainingSystem(McilSystem):
    """Three members on bootstrap samples of D1, two rounds of tri-training, and their vote."""

    def __init__(self, experiment: Experiment, seed: int = 0) -> None:
        super().__init__(experiment, seed, use_vote=True)

    def train_stage_1(
        self, members: Sequence[mcil.Member], split: ClaritySplit
    ) -> mcil.TrainedCommittee:
        # A committee of two backbones repeats one, so the index makes the names unique.
        voters = [
            replace(member, name=f"{member.name} {index}")
            for index, member in enumerate(islice(cycle(members), 3))
        ]
        results: dict[tuple[str, int], training.FitResult[FineTuneClassifier]] = {}
        for index, voter in enumerate(voters):
            sample_seed = training.derive_seed(self.seed, index)
            d1 = split.d1.sample(frac=1, replace=True, random_state=sample_seed)
            committee = super().train_stage_1([voter], replace(split, d1=d1))
            results |= committee.fit_results
        return replace(committee, members=voters, splits=[split], fit_results=results)

    def train_stage_3(self, committee: mcil.TrainedCommittee) -> mcil.TrainedCommittee:
        strategy = pseudo_labels.include_d1(pseudo_labels.make_tri_training_labels)
        for _ in range(2):
            committee = self._train_on_strategy(committee, strategy)
        return committee
