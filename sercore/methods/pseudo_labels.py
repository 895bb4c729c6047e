"""Pseudo-label strategies for `mcil.train_on_pseudo_labels`.

A strategy returns one member's soft labels in one fold: a table whose index gives clip rows, and
whose columns give each emotion's probability.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from sercore.corpora.splits import ClaritySplit
from sercore.errors import SercoreError
from sercore.methods.mcil import Member, PseudoLabelStrategy, TrainedCommittee
from sercore.tables import encode_targets

type PseudoLabelRule = Callable[[NDArray[np.float32]], ArrayLike]
"""Maps the members' probabilities `(n_members, n_clips, n_classes)` to soft labels
`(n_clips, n_classes)`. A row of zeros drops its clip."""


def apply_rule(rule: PseudoLabelRule, probabilities: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the soft labels that `rule` gives `probabilities`, or raise if they are invalid."""
    labels = np.asarray(rule(probabilities.copy()), np.float64)
    if labels.shape != probabilities.shape[1:]:
        raise SercoreError(
            "pseudo_label_rule must return soft labels of shape (n_clips, n_classes) = "
            f"{probabilities.shape[1:]}, not {labels.shape}. A row of zeros drops its clip."
        )
    sums = labels.sum(axis=1)
    is_valid = (labels >= 0).all(axis=1) & ((sums == 0) | (np.abs(sums - 1) < 1e-3))
    if not is_valid.all():
        row = is_valid.argmin()
        raise SercoreError(
            "pseudo_label_rule must return non-negative rows that sum to 1, or to 0 to drop a "
            f"clip. Row {row} sums to {sums[row]:.4g}, and its minimum is {labels[row].min():.4g}."
        )
    return labels


def use_rule(rule: PseudoLabelRule) -> PseudoLabelStrategy:
    """Return the strategy that gives every member the soft labels of `rule` on D2."""

    def make_labels(
        committee: TrainedCommittee, member: Member, split: ClaritySplit
    ) -> pd.DataFrame:
        labels = apply_rule(rule, committee.unlabelled_probabilities[split.number])
        return _label_d2(split, labels)[labels.any(axis=1)]

    return make_labels


def make_vote_labels(
    committee: TrainedCommittee, member: Member, split: ClaritySplit
) -> pd.DataFrame:
    """Return MCIL's soft labels: the distribution of the members' hard votes."""
    return _label_d2(split, _encode_votes(committee, split).mean(axis=0))


def make_mean_probability_labels(
    committee: TrainedCommittee, member: Member, split: ClaritySplit
) -> pd.DataFrame:
    """Return the mean of the members' probabilities."""
    return _label_d2(split, committee.unlabelled_probabilities[split.number].mean(axis=0))


def make_inverse_variance_labels(
    committee: TrainedCommittee, member: Member, split: ClaritySplit
) -> pd.DataFrame:
    """Return the mean probabilities, weighted by each member's inverse validation MSE."""
    targets = _make_soft_labels(split.validation, committee, split).to_numpy()
    validation_probabilities = [
        committee.compute_outputs(voter, split, split.validation).probabilities
        for voter in committee.members
    ]
    variances = np.square(np.array(validation_probabilities) - targets).mean(axis=(1, 2))
    probabilities = committee.unlabelled_probabilities[split.number]
    weights = 1 / np.maximum(variances, 1e-12)
    return _label_d2(split, np.average(probabilities, axis=0, weights=weights))


def make_majority_labels(
    committee: TrainedCommittee, member: Member, split: ClaritySplit
) -> pd.DataFrame:
    """Return hard pseudo-labels by majority vote. The mean probabilities break ties."""
    mean_probabilities = committee.unlabelled_probabilities[split.number].mean(axis=0)
    scores = _encode_votes(committee, split).sum(axis=0) + mean_probabilities
    return _label_d2(split, np.eye(len(split.emotions))[scores.argmax(axis=1)])


def make_self_training_labels(
    committee: TrainedCommittee, member: Member, split: ClaritySplit
) -> pd.DataFrame:
    """Return `member`'s hard predictions, without the rest of the committee."""
    return _label_d2(split, _encode_votes(committee, split)[_get_index(committee, member)])


def make_tri_training_labels(
    committee: TrainedCommittee, member: Member, split: ClaritySplit
) -> pd.DataFrame:
    """Return hard pseudo-labels for the clips on which the remaining members are unanimous."""
    votes = np.delete(_encode_votes(committee, split), _get_index(committee, member), axis=0)
    labels = _label_d2(split, votes.mean(axis=0))
    return labels[labels.max(axis=1) == 1]


def repeat_d1_labels(
    committee: TrainedCommittee, member: Member, split: ClaritySplit
) -> pd.DataFrame:
    """Return stage 1's training set, repeated or truncated to D2's size for an equal step count."""
    labels = _make_soft_labels(member.append_flipped(split.d1), committee, split)
    labels = labels.sample(frac=1, random_state=0)
    return labels.iloc[np.arange(len(split.d2)) % len(labels)]


def use_oracle_labels(clips: pd.DataFrame) -> PseudoLabelStrategy:
    """Return the oracle upper bound: a strategy that reads D2's true labels from `clips`."""

    def make_labels(committee: TrainedCommittee, _: Member, split: ClaritySplit) -> pd.DataFrame:
        labelled = clips.iloc[split.d2.index].dropna(subset="emotion")
        return _make_soft_labels(labelled, committee, split)

    return make_labels


def include_d1(strategy: PseudoLabelStrategy) -> PseudoLabelStrategy:
    """Return `strategy` with stage 1's training set added: D1 and its time-reversed copies."""

    def make_labels(
        committee: TrainedCommittee, member: Member, split: ClaritySplit
    ) -> pd.DataFrame:
        d1_labels = _make_soft_labels(member.append_flipped(split.d1), committee, split)
        return pd.concat([d1_labels, strategy(committee, member, split)])

    return make_labels


def subsample_labels(strategy: PseudoLabelStrategy, fraction: float) -> PseudoLabelStrategy:
    """Return `strategy` on a random `fraction` of its clips. The subsets are nested."""

    def make_labels(
        committee: TrainedCommittee, member: Member, split: ClaritySplit
    ) -> pd.DataFrame:
        labels = strategy(committee, member, split).sample(frac=1, random_state=0)
        return labels[: max(2, round(fraction * len(labels)))]

    return make_labels


def _encode_votes(committee: TrainedCommittee, split: ClaritySplit) -> NDArray[np.float64]:
    """Return one-hot votes `(n_members, n_clips, n_classes)` on D2."""
    predicted = committee.unlabelled_probabilities[split.number].argmax(axis=2)
    return np.eye(len(split.emotions))[predicted]


def _get_index(committee: TrainedCommittee, member: Member) -> int:
    return [voter.name for voter in committee.members].index(member.name)


def _label_d2(split: ClaritySplit, probabilities: ArrayLike) -> pd.DataFrame:
    return pd.DataFrame(probabilities, index=split.d2.index, columns=split.emotions)


def _make_soft_labels(
    clips: pd.DataFrame, committee: TrainedCommittee, split: ClaritySplit
) -> pd.DataFrame:
    """Return the one-hot labels or the vote distributions of `clips`, as in stage 1."""
    targets = encode_targets(clips, split.emotions, committee.targets)
    labels = np.eye(len(split.emotions))[targets] if targets.ndim == 1 else targets
    return pd.DataFrame(labels, index=clips.index, columns=split.emotions)
