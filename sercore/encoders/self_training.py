"""Self-training of linear probes on a pool of unlabelled clips.

A probe with few labels makes systematic errors on each speaker and each sentence, which plain
self-training reinforces. So the pool is clustered along the directions that do not encode the
class, and each cluster's mean score is subtracted before pseudo-labelling. That approximates
per-speaker mean normalisation without speaker ids. Only the pseudo-labels depend on the clusters:
the result is a linear model of a single clip.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.special
from numpy.typing import NDArray

from sercore.encoders.probe import Labels, Probe, calibrate_probe, make_inner_folds, weight_targets
from sercore.encoders.ridge import (
    Matrix,
    RidgeFit,
    apply_ridge,
    compute_normal_equations,
    factorise_gram,
    fit_ridge,
)
from sercore.encoders.subspace import CoordinateView, Rows, split_into_chunks

_ROUND_COUNT = 5
_TEMPERATURE = 0.5
"""Of the pseudo-labels' softmax, in standard deviations of the scores."""
_COMPONENT_COUNT = 32
_MAX_CLUSTER_COUNT, _MIN_MEAN_CLUSTER_SIZE = 20, 15
_CLUSTERING_COUNT, _KMEANS_ITERATIONS = 4, 8
_SHRINKAGE = 0.1
"""Added to the within-speaker covariance's diagonal, relative to its mean variance."""
_MIN_PENALTY, _SPEAKER_PENALTY = 0.3, 0.1
_EPSILON = 1e-9

type Combine = Callable[[Matrix], Matrix]
"""Maps probabilities `(n_members, n_clips, n_classes)` to soft labels `(n_clips, n_classes)`."""


@dataclass(frozen=True)
class MemberFeatures:
    """A single probe's inputs, as coordinates in a subspace that covers the pool."""

    labelled: CoordinateView
    pool: CoordinateView
    validation: CoordinateView
    supervised_penalty: float

    @property
    def penalty(self) -> float:
        """The ridge penalty, which has a floor because pseudo-labels are noisy."""
        return max(self.supervised_penalty, _MIN_PENALTY)


def fit_on_pool(
    members: Sequence[MemberFeatures],
    labels: Labels,
    speakers: pd.Series,
    *,
    pool_speakers: pd.Series,
    validation_labels: Labels,
    num_classes: int,
    combine: Combine,
) -> list[Probe]:
    """Train a probe per member, on the labelled clips and the pool's shared pseudo-labels.

    Without validation clips, the whole procedure is repeated in each inner fold of `fit_probe`,
    without that fold's labels or its speakers' pool clips. So no held-out label reaches a
    pseudo-label, and `Probe.out_of_fold_probabilities` is comparable with that of `fit_probe`.
    Time is linear in the pool size, and coordinates are read in chunks.

    Parameters
    ----------
    labels, speakers
        Of the labelled clips, as `fit_probe` takes them.
    pool_speakers
        Each pool clip's group. It may be missing, and only serves to hold out clips.
    """
    targets, weights = weight_targets(labels, num_classes)
    trainers = [_Trainer(member, targets, weights, speakers) for member in members]
    no_rows = np.empty(0, np.int64)
    solutions = _run_rounds(trainers, no_rows, np.zeros(len(pool_speakers), bool), combine)
    if len(validation_labels):
        labels = validation_labels
        scores = [*map(apply_ridge, (member.validation for member in members), solutions)]
    else:
        scores = [np.empty_like(targets) for _ in members]
        pool_speakers = _identify_speakers(members[0], speakers, pool_speakers)
        for rows in make_inner_folds(speakers):
            is_held_out = pool_speakers.isin(speakers.iloc[rows]).to_numpy()
            for index, solution in enumerate(_run_rounds(trainers, rows, is_held_out, combine)):
                scores[index][rows] = apply_ridge(members[index].labelled.select(rows), solution)
    return [
        calibrate_probe(RidgeFit(solution, member_scores), labels, penalty=member.penalty)
        for member, solution, member_scores in zip(members, solutions, scores, strict=True)
    ]


def _identify_speakers(
    features: MemberFeatures, speakers: pd.Series, pool_speakers: pd.Series
) -> pd.Series:
    """Return `pool_speakers`, with the most similar of `speakers` for each id that is not one.

    A pool often has anonymous clips of the labelled speakers. Training on a held-out speaker's
    clips, even without labels, would bias the out-of-fold scores upwards.
    """
    indices, names = pd.factorize(speakers)
    targets, weights = weight_targets(indices, len(names))
    (solution,) = fit_ridge(features.labelled, targets, weights, penalties=[_SPEAKER_PENALTY])
    nearest = [
        apply_ridge(features.pool.select(chunk), solution).argmax(axis=1)
        for chunk in split_into_chunks(np.arange(len(pool_speakers)))
    ]
    is_known = pool_speakers.isin(names).to_numpy()
    return pd.Series(np.where(is_known, pool_speakers, names[np.concatenate(nearest)]))


def _run_rounds(
    trainers: Sequence["_Trainer"],
    held_out_rows: Rows,
    is_held_out: NDArray[np.bool],
    combine: Combine,
) -> list[Matrix]:
    """Return each member's ridge solution, without the held-out labelled rows and pool clips."""
    equations = [trainer.total - trainer.compute_equations(held_out_rows) for trainer in trainers]
    solutions = [*map(_Trainer.solve_supervised, trainers, equations)]
    if is_held_out.all():
        return solutions
    solvers = [
        trainer.make_solver(member_equations, is_held_out)
        for trainer, member_equations in zip(trainers, equations, strict=True)
    ]
    rows, clusterings = np.flatnonzero(~is_held_out), list[list[list[Rows]]]()
    for _ in range(_ROUND_COUNT):
        scores = [
            apply_ridge(trainer.features.pool.select(rows), solution.astype(np.float32))
            for trainer, solution in zip(trainers, solutions, strict=True)
        ]
        clusterings = clusterings or [
            [_cluster_clips(view[rows], _sharpen_scores(member_scores)) for view in trainer.views]
            for trainer, member_scores in zip(trainers, scores, strict=True)
        ]
        centred = map(_subtract_cluster_means, scores, clusterings)
        pseudo_labels = combine(np.stack([*map(_sharpen_scores, centred)]))
        solutions = [solve(pseudo_labels) for solve in solvers]
    return solutions


class _Trainer:
    """The statistics of a single member that all inner folds share."""

    def __init__(
        self, features: MemberFeatures, targets: Matrix, weights: Matrix, speakers: pd.Series
    ) -> None:
        self.features, self.targets, self.weights = features, targets, weights
        self.speakers, self.size = speakers.to_numpy(), features.labelled.shape[1] + 1
        self.total = self.compute_equations(np.arange(len(targets)))
        self.pool_gram = self._compute_pool_gram(np.arange(features.pool.shape[0]))

    @cached_property
    def views(self) -> list[Matrix]:
        """The pool's principal components, and the same after within-speaker whitening (WCCN).

        Clusters follow the sentence in the first, and the speaker in the second.
        """
        scatter, size = _centre_gram(self.pool_gram), self.size - 1
        indices = max(0, size - _COMPONENT_COUNT), size - 1
        axes = scipy.linalg.eigh(scatter, subset_by_index=indices)[1].astype(np.float32)
        projection = np.pad(axes, [(0, 1), (0, 0)])
        components = apply_ridge(self.features.pool, projection)
        components -= components.mean(axis=0)
        labelled = pd.DataFrame(apply_ridge(self.features.labelled, projection))
        residuals = (labelled - labelled.groupby(self.speakers).transform("mean")).to_numpy(float)
        covariance = residuals.T @ residuals
        covariance += (_SHRINKAGE * covariance.diagonal().mean() + _EPSILON) * np.eye(len(axes.T))
        return [components, components @ np.linalg.inv(np.linalg.cholesky(covariance)).T]

    def compute_equations(self, rows: Rows) -> Matrix:
        return compute_normal_equations(self.features.labelled, self.targets, self.weights, rows)

    def solve_supervised(self, equations: Matrix) -> Matrix:
        gram, moments = np.hsplit(equations, [self.size])
        return factorise_gram(gram, self.features.penalty)(moments)

    def make_solver(
        self, equations: Matrix, is_held_out: NDArray[np.bool]
    ) -> Callable[[Matrix], Matrix]:
        """Return a function from the remaining pool clips' pseudo-labels to the ridge solution.

        The pool has a separate intercept, which absorbs any offset between the two domains.
        """
        penalty, pool = (
            self.features.penalty,
            self.features.pool.select(np.flatnonzero(~is_held_out)),
        )
        weight = penalty / (1 + penalty)  # Of a pool clip. A labelled clip's is 1 on average.
        gram, moments = np.hsplit(equations.copy(), [self.size])
        pool_gram = self.pool_gram - self._compute_pool_gram(np.flatnonzero(is_held_out))
        gram[:-1, :-1] += weight * _centre_gram(pool_gram)
        solve, moments = factorise_gram(gram, penalty), moments.copy()

        def solve_with_pool(pseudo_labels: Matrix) -> Matrix:
            targets = (weight * (pseudo_labels - pseudo_labels.mean(axis=0))).astype(np.float32)
            total = moments.copy()
            for chunk in split_into_chunks(np.arange(len(targets))):
                total[:-1] += pool[chunk].T @ targets[chunk]
            return solve(total)

        return solve_with_pool

    def _compute_pool_gram(self, rows: Rows) -> Matrix:
        pool, clip_count = self.features.pool, self.features.pool.shape[0]
        return compute_normal_equations(pool, np.empty((clip_count, 0)), np.ones(clip_count), rows)


def _centre_gram(gram: Matrix) -> Matrix:
    """Return the scatter matrix about the mean, from the Gram matrix of features and a 1."""
    return gram[:-1, :-1] - np.outer(gram[:-1, -1], gram[:-1, -1] / gram[-1, -1])


def _sharpen_scores(scores: Matrix) -> Matrix:
    centred = scores - scores.mean(axis=0)
    return scipy.special.softmax(centred / (_TEMPERATURE * centred.std() + _EPSILON), axis=1)


def _cluster_clips(points: Matrix, probabilities: Matrix) -> list[Rows]:
    """Return several spherical k-means clusterings, after projecting out the class means."""
    class_means = points.T @ (probabilities - probabilities.mean(axis=0))
    basis = np.linalg.svd(class_means, full_matrices=False)[0][:, : probabilities.shape[1] - 1]
    points = _normalise_rows(points - points @ basis @ basis.T)
    cluster_count = np.clip(len(points) // _MIN_MEAN_CLUSTER_SIZE, 1, _MAX_CLUSTER_COUNT)
    rng, clusterings = np.random.default_rng(0), []
    for _ in range(_CLUSTERING_COUNT):
        centroids = rng.choice(points, cluster_count, replace=False)
        for _ in range(_KMEANS_ITERATIONS):
            clusters = (points @ centroids.T).argmax(axis=1)
            centroids = _normalise_rows(np.eye(cluster_count)[clusters].T @ points)
        clusterings.append(clusters)
    return clusterings


def _subtract_cluster_means(scores: Matrix, views: list[list[Rows]]) -> Matrix:
    """For each view in turn, subtract the cluster means, averaged over its clusterings."""
    for clusterings in views:
        memberships = [np.eye(clusters.max() + 1)[clusters] for clusters in clusterings]
        # The added 1 shrinks a small cluster's mean, so that a singleton keeps half its score.
        means = [
            one_hot @ ((one_hot / (one_hot.sum(axis=0) + 1)).T @ scores) for one_hot in memberships
        ]
        scores = scores - np.mean(means, axis=0)
    return scores


def _normalise_rows(points: Matrix) -> Matrix:
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + _EPSILON)
