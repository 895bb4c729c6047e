"""A linear probe: class-weighted ridge regression with temperature-scaled probabilities."""

__lazy_modules__ = ["scipy.optimize", "sklearn.model_selection"]

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special
from numpy.typing import ArrayLike, NDArray
from sklearn.model_selection import GroupKFold

from sercore.encoders.head import scale_by_distance
from sercore.encoders.ridge import (
    Features,
    Matrix,
    RidgeFit,
    apply_ridge,
    cross_validate_ridge,
    fit_ridge,
)
from sercore.encoders.subspace import Rows
from sercore.errors import SercoreError

PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)
"""Candidate L2 penalties, for features with a mean squared norm of 1."""
_MAX_INNER_FOLDS = 10
_MATRIX_PENALTY = 10.0
"""Shrinks matrix scaling to the identity, so that a small set gets only temperature scaling."""

type Labels = NDArray[Any]
"""Class indices ``(n_clips,)``, or soft labels ``(n_clips, n_classes)``."""


@dataclass(frozen=True)
class Probe:
    """An affine map from features to calibrated logits."""

    coefficients: Matrix
    """Shape ``(n_features, n_classes)``."""
    intercept: Matrix
    penalty: float
    out_of_fold_probabilities: Matrix
    """Of each training clip, from the inner fold that holds out its speaker.

    If `fit_probe` was given a validation set, of each validation clip instead.
    """
    held_out_loss: float
    """The class-weighted cross-entropy of those probabilities, summed over the clips."""

    def predict_proba(self, features: Matrix, distances: Matrix | None = None) -> Matrix:
        """Return probabilities ``(n_clips, n_classes)``, scaled by the clips' `distances`."""
        logits = features @ self.coefficients + self.intercept
        return scale_by_distance(logits, np.ones(len(logits)) if distances is None else distances)


def fit_probe(
    features: Features,
    labels: Labels,
    speakers: ArrayLike,
    *,
    num_classes: int,
    validation: tuple[Features, Labels] | None = None,
) -> Probe:
    """Fit a probe, with the penalty and temperature that minimise held-out cross-entropy.

    Parameters
    ----------
    features
        Shape ``(n_clips, n_features)``, such as `Subspace.coordinates`.
    labels
        Class indices or soft labels, weighted by inverse class frequency. A class may be absent.
    speakers
        Each clip's group in the speaker-independent inner cross-validation.
    validation
        Features and labels that replace the inner cross-validation, and are not trained on.
    """
    targets, weights = weight_targets(labels, num_classes)
    speaker_count, class_count = pd.Series(speakers).nunique(), targets.any(axis=0).sum()
    if (speaker_count < 2 and validation is None) or class_count < 2:
        raise SercoreError(
            "Training needs at least two speakers and two emotions; "
            f"the training set has {speaker_count} speaker(s) and {class_count} emotion(s)."
        )
    if validation is None:
        folds = make_inner_folds(speakers)
        fits = cross_validate_ridge(features, targets, weights, folds=folds, penalties=PENALTIES)
    else:
        features_held_out, labels = validation
        solutions = fit_ridge(features, targets, weights, penalties=PENALTIES)
        fits = [RidgeFit(values, apply_ridge(features_held_out, values)) for values in solutions]
    probes = (
        calibrate_probe(fit, labels, penalty=penalty)
        for fit, penalty in zip(fits, PENALTIES, strict=True)
    )
    return min(probes, key=lambda probe: probe.held_out_loss)


def make_inner_folds(speakers: ArrayLike) -> list[Rows]:
    """Partition the rows into up to 10 folds that share no speaker."""
    groups = pd.Series(speakers)
    splitter = GroupKFold(min(_MAX_INNER_FOLDS, groups.nunique()))
    return [rows for _, rows in splitter.split(groups, groups=groups)]


def weight_targets(labels: Labels, num_classes: int) -> tuple[Matrix, Matrix]:
    """Return targets ``(n_clips, n_classes)``, and class-balanced weights whose mean is 1."""
    targets = labels.astype(float) if labels.ndim == 2 else np.eye(num_classes)[labels]
    class_sizes = targets.sum(axis=0)
    # The floor keeps a class with a stray vote from giving a single clip most of the weight.
    weights = targets @ (1 / class_sizes.clip(min=1))
    return targets, weights / weights.mean()


def calibrate_probe(fit: RidgeFit, labels: Labels, *, penalty: float) -> Probe:
    """Scale a ridge solution to logits, using its held-out scores and their `labels`.

    Class indices get temperature scaling. Soft labels get matrix scaling as well, because the
    softmax of a single temperature underestimates the secondary emotions of a clip.
    """
    solution, scores = fit
    targets, weights = weight_targets(labels, scores.shape[1])
    loss, inverse_temperature = fit_temperature(scores, targets, weights)
    solution, logits = inverse_temperature * solution, inverse_temperature * scores
    if labels.ndim == 2:
        loss, matrix, bias = _fit_matrix_scaling(logits, targets, weights)
        solution, logits = solution @ matrix, logits @ matrix + bias
        solution[-1] += bias
    probabilities = scipy.special.softmax(logits, axis=1)
    return Probe(solution[:-1], solution[-1], penalty, probabilities, loss)


def fit_temperature(scores: Matrix, targets: Matrix, weights: Matrix) -> tuple[float, float]:
    """Return the minimum weighted cross-entropy, and the inverse temperature that attains it."""
    # Label smoothing by Laplace's rule keeps the optimum finite when a small set has no errors.
    label_smoothing = 1 / (len(targets) + targets.shape[1])
    soft_targets = weights[:, np.newaxis] * (
        targets * len(targets) * label_smoothing + label_smoothing
    )

    def compute_loss(log_inverse_temperature: float) -> float:
        logits = np.exp(log_inverse_temperature) * scores
        return -(soft_targets * scipy.special.log_softmax(logits, axis=1)).sum()

    result = scipy.optimize.minimize_scalar(compute_loss, bounds=(-3, 5), method="bounded")
    return result.fun, float(np.exp(result.x))


def _fit_matrix_scaling(
    logits: Matrix, targets: Matrix, weights: Matrix
) -> tuple[float, Matrix, Matrix]:
    """Return the minimum penalised cross-entropy of ``logits @ matrix + bias``, and those two."""
    inputs = np.column_stack([logits, np.ones(len(logits))])
    identity = np.eye(inputs.shape[1], logits.shape[1])

    def compute_loss_and_gradient(parameters: Matrix) -> tuple[float, Matrix]:
        offset = parameters.reshape(identity.shape)
        log_probabilities = scipy.special.log_softmax(inputs @ (identity + offset), axis=1)
        loss = -weights @ (targets * log_probabilities).sum(axis=1)
        gradient = (inputs.T * weights) @ (np.exp(log_probabilities) - targets)
        penalty_gradient = _MATRIX_PENALTY * parameters
        return loss + penalty_gradient @ parameters / 2, gradient.ravel() + penalty_gradient

    result = scipy.optimize.minimize(
        compute_loss_and_gradient, np.zeros(identity.size), jac=True, method="L-BFGS-B"
    )
    parameters = identity + result.x.reshape(identity.shape)
    return result.fun, parameters[:-1], parameters[-1]
