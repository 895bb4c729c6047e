"""MCIL with speech encoders as the committee's members."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from sercore.audio import Waveform
from sercore.corpora.splits import ClaritySplit, Fold
from sercore.errors import SercoreError
from sercore.methods.committee import combine_votes
from sercore.methods.experiment import Experiment
from sercore.methods.probe_system import ProbeSystem, log_pool_report, train_on_pool
from sercore.methods.system import PoolReport, State, System


class EncoderCommitteeSystem(System):
    """MCIL's four stages, with a linear probe on each encoder that `settings.committee` names.

    D1 is a fold's labelled training clips, and D2 its unlabelled ones, or else D1 without its
    labels. Stages 2 and 3 are `train_on_pool`, which unlike the paper keeps D1 in the training set
    and votes for several rounds. With `settings.validate_pool`, they are discarded if they lower
    the held-out UA. The validation clips are held out; without any, inner cross-validation is used.

    Parameters
    ----------
    use_vote
        Predict with the members' majority vote, not with the best member on held-out speakers.

    Attributes
    ----------
    members
        The fitted probes that predict.
    """

    members: list[ProbeSystem]
    uses_pool = detects_speech = True

    def __init__(self, experiment: Experiment, seed: int = 0, *, use_vote: bool = False) -> None:
        super().__init__(experiment, seed, paper="mcil")
        if not (names := experiment.settings.committee_encoders):
            raise SercoreError(
                f"committee must name speech encoders, not {experiment.settings.committee!r}."
            )
        self.use_vote = use_vote
        self._unfitted = [
            ProbeSystem(experiment, seed, name=name, holds_out_validation=True) for name in names
        ]

    def describe(self) -> dict[str, Any]:
        return {"encoders": [name for member in self._unfitted for name in member.encoders]}

    def precompute(self, folds: Sequence[Fold]) -> None:
        for member in self._unfitted:
            member.precompute(folds)

    def fit(self, fold: Fold) -> Self:
        self.emotions, split = fold.emotions, ClaritySplit.from_fold(fold)
        d1_fold = replace(fold, training=split.d1)
        supervised = [copy.copy(member).fit(d1_fold) for member in self._unfitted]
        retrained = train_on_pool(supervised, split.d2 if len(split.d2) else split.d1)
        self.members, self.pool_report = self._select_members(retrained), None
        if self.experiment.settings.validate_pool:
            supervised = self._select_members(supervised)
            before, after = map(self._compute_held_out_ua, (supervised, self.members))
            self.pool_report = PoolReport(len(split.d2), before, after, is_used=after >= before)
            log_pool_report(self.pool_report, fold)
            self.members = self.members if self.pool_report.is_used else supervised
        return self

    def predict_proba(self, clips: pd.DataFrame) -> NDArray[np.floating]:
        return self._combine([member.predict_proba(clips) for member in self.members])

    def predict_waveform_proba(self, waveforms: Sequence[Waveform]) -> NDArray[np.floating]:
        return self._combine([member.predict_waveform_proba(waveforms) for member in self.members])

    def get_state(self) -> State:
        states = [member.get_state() for member in self.members]
        tensors = {
            f"{index}.{name}": tensor
            for index, (_, member_tensors) in enumerate(states)
            for name, tensor in member_tensors.items()
        }
        return {"members": [values for values, _ in states]}, tensors

    def set_state(self, values: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.members = []
        for index, member_values in enumerate(values["members"]):
            member, prefix = copy.copy(self._unfitted[0]), f"{index}."
            member.experiment, member.emotions = self.experiment, self.emotions
            names = [name for name in tensors if name.startswith(prefix)]
            member.set_state(member_values, {name[len(prefix) :]: tensors[name] for name in names})
            self.members.append(member)

    def _select_members(self, members: list[ProbeSystem]) -> list[ProbeSystem]:
        """Stage 4: return the members that predict."""
        if self.use_vote:
            return members
        return [max(members, key=lambda member: self._compute_held_out_ua([member]))]

    def _compute_held_out_ua(self, members: list[ProbeSystem]) -> float:
        probabilities = [member.probe.out_of_fold_probabilities for member in members]
        return members[0].compute_held_out_ua(self._combine(probabilities))

    def _combine(self, probabilities: list[NDArray[np.floating]]) -> NDArray[np.floating]:
        return combine_votes(probabilities) if self.use_vote else probabilities[0]
