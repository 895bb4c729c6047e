"""Psychometric curves, and the optimal linear combination of a committee's members."""

import math

import numpy as np
import scipy.special
from numpy.typing import ArrayLike, NDArray

from sercore.errors import SercoreError


def evaluate_curve(clarity: ArrayLike, *, sigma: float, bias: float = 0.0) -> NDArray[np.float64]:
    """Return the probability of a correct response, Φ((clarity + bias) / sigma).

    Examples
    --------
    >>> evaluate_curve([0, 1], sigma=1).round(2).tolist()
    [0.5, 0.84]
    """
    return scipy.special.ndtr((np.asarray(clarity) + bias) / sigma)


def joint_sigma(sigmas: ArrayLike, correlation: ArrayLike | None = None) -> float:
    """Return the noise standard deviation of the members' minimum-variance weighted mean.

    Parameters
    ----------
    sigmas : (n_members,)
        The standard deviation of each member's noise.
    correlation : scalar or (n_members, n_members)
        The correlation of the members' noise. A scalar applies to every pair, and None means 0.

    Examples
    --------
    >>> round(joint_sigma([3, 4]), 3), round(joint_sigma([1, 1], correlation=0.5), 3)
    (2.4, 0.866)
    """
    weights = compute_joint_weights(sigmas, correlation)
    variance = float(weights @ compute_covariance(sigmas, correlation) @ weights)
    return math.sqrt(max(0, variance))


def compute_joint_weights(
    sigmas: ArrayLike, correlation: ArrayLike | None = None
) -> NDArray[np.float64]:
    """Return the weights `(n_members,)` of `joint_sigma`. They sum to 1 and may be negative."""
    covariance = compute_covariance(sigmas, correlation)
    stds = np.sqrt(covariance.diagonal())
    scale = stds.min() / stds
    # The bordered (Lagrange) system has a solution even if the covariance is singular.
    system = np.block([[covariance / np.outer(stds, stds), scale[:, None]], [scale, 0]])
    return np.linalg.lstsq(system, np.eye(len(system))[-1])[0][:-1] * scale


def compute_covariance(
    sigmas: ArrayLike, correlation: ArrayLike | None = None
) -> NDArray[np.float64]:
    """Return the noise covariance `(n_members, n_members)`. The arguments are `joint_sigma`'s."""
    stds = np.asarray(sigmas, dtype=np.float64)
    if stds.ndim != 1 or not len(stds) or not (np.isfinite(stds) & (stds > 0)).all():
        raise SercoreError(
            f"sigmas must be a non-empty list of positive, finite numbers, not {stds.tolist()}."
        )
    size = len(stds)
    matrix = np.asarray(0 if correlation is None else correlation, dtype=np.float64)
    if matrix.ndim == 0 and abs(matrix) <= 1:
        matrix = np.where(np.eye(size), 1, matrix)
    if not (
        matrix.shape == (size, size)
        and np.allclose(matrix, matrix.T)
        and np.allclose(matrix.diagonal(), 1)
        and np.linalg.eigvalsh(matrix).min() > -1e-9
    ):
        raise SercoreError(
            f"correlation must be a number from {-1 / max(1, size - 1):.3g} to 1, or a symmetric, "
            f"positive semi-definite {size} × {size} matrix with a unit diagonal, "
            f"not {np.asarray(correlation).tolist()}."
        )
    return matrix * np.outer(stds, stds)
