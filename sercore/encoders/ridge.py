"""Weighted ridge regression for several penalties, with cross-validated predictions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from sercore.encoders.subspace import CoordinateView, Rows, factorise_regularised, split_into_chunks

type Matrix = NDArray[np.floating]
type Features = Matrix | CoordinateView


class RidgeFit(NamedTuple):
    """The result for a single penalty."""

    solution: Matrix
    """Shape ``(n_features + 1, n_targets)``. The last row is the unpenalised intercept."""
    out_of_fold_scores: Matrix
    """Shape ``(n_clips, n_targets)``, each row from a fit without that row's fold."""


def cross_validate_ridge(
    features: Features,
    targets: Matrix,
    weights: Matrix,
    *,
    folds: Sequence[Rows],
    penalties: Sequence[float],
) -> list[RidgeFit]:
    """Fit a ridge regression for each of `penalties`, in its dual or primal form.

    Both are exact. The dual's cost is cubic in the clip count, and the primal's is linear.

    Parameters
    ----------
    features, targets, weights
        Shapes ``(n_clips, n_features)``, ``(n_clips, n_targets)`` and ``(n_clips,)``.
    folds
        A partition of the rows into at least two parts, or none to skip cross-validation.
    """
    clip_count, feature_count = features.shape
    fit = _fit_dual if clip_count <= 2 * feature_count else _fit_primal
    return [*fit(features, targets, weights, folds, penalties)]


def fit_ridge(
    features: Features, targets: Matrix, weights: Matrix, *, penalties: Sequence[float]
) -> list[Matrix]:
    """Return the `RidgeFit.solution` for each of `penalties`, without cross-validation."""
    fits = cross_validate_ridge(features, targets, weights, folds=[], penalties=penalties)
    return [fit.solution for fit in fits]


def apply_ridge(features: Features, solution: Matrix) -> Matrix:
    """Return the scores ``(n_clips, n_targets)`` of a `RidgeFit.solution`, in chunks."""
    chunks = split_into_chunks(np.arange(features.shape[0]))
    return np.concatenate([features[chunk] @ solution[:-1] + solution[-1] for chunk in chunks])


def predict_ridge(x_train: Matrix, y_train: Matrix, x_test: Matrix) -> Matrix:
    """Fit an unweighted ridge regression with a penalty of 1, and predict for `x_test`."""
    x_train, x_test = _append_ones(x_train), _append_ones(x_test)
    return x_test @ factorise_gram(x_train.T @ x_train, 1.0)(x_train.T @ y_train)


def compute_normal_equations(
    features: Features, targets: Matrix, weights: Matrix, rows: Rows
) -> Matrix:
    """Return ``[X'WX | X'WY]``, which is additive over `rows`. X's last column is all ones."""
    size = features.shape[1] + 1
    equations = np.zeros((size, size + targets.shape[1]))
    for chunk in filter(len, split_into_chunks(rows)):
        sqrt_weights = np.sqrt(weights[chunk, np.newaxis])
        inputs = _append_ones(features[chunk]) * sqrt_weights
        equations[:, :size] += inputs.T @ inputs
        equations[:, size:] += inputs.T @ (targets[chunk] * sqrt_weights)
    return equations


def factorise_gram(gram: Matrix, penalty: float) -> Callable[[Matrix], Matrix]:
    """Factorise ``X'WX``, and return a function from ``X'WY`` to the `RidgeFit.solution`."""
    factor = factorise_regularised(gram, np.append(np.full(len(gram) - 1, penalty), 0))
    return partial(scipy.linalg.cho_solve, (factor, True), check_finite=False)


def _fit_dual(
    features: Features,
    targets: Matrix,
    weights: Matrix,
    folds: Sequence[Rows],
    penalties: Sequence[float],
) -> Iterator[RidgeFit]:
    """Cross-validate in closed form, with a single factorisation per penalty.

    Let ``P`` be the inverse of ``XX' + penalty / W``, with the intercept projected out. The dual
    coefficients are ``a = PY``, and fold ``g``'s held-out residuals are ``inv(P[g, g]) a[g]``
    (An, Liu and Venkatesh 2007, doi:10.1016/j.patcog.2006.12.015).
    """
    inputs = features[np.arange(len(targets))]
    kernel = inputs @ inputs.T
    (invert_triangular,) = scipy.linalg.get_lapack_funcs(["trtri"], [kernel])
    for penalty in penalties:
        factor = factorise_regularised(kernel, penalty / weights)
        root, _ = invert_triangular(factor, lower=True, overwrite_c=True)
        whitened_ones = root.sum(axis=1)
        mean_weights = whitened_ones @ root / (whitened_ones @ whitened_ones)
        root -= np.outer(mean_weights, whitened_ones).T  # Now P = root' root.
        dual = root.T @ (root @ targets.astype(root.dtype))
        scores = targets.copy()
        for rows in folds:
            columns = root.T[rows]
            scores[rows] -= np.linalg.solve(columns @ columns.T, dual[rows])
        yield RidgeFit(np.vstack([inputs.T @ dual, mean_weights @ targets]), scores)


def _fit_primal(
    features: Features,
    targets: Matrix,
    weights: Matrix,
    folds: Sequence[Rows],
    penalties: Sequence[float],
) -> Iterator[RidgeFit]:
    """Cross-validate by subtracting each fold's normal equations, reading `features` in chunks."""
    size = features.shape[1] + 1
    compute_equations = partial(compute_normal_equations, features, targets, weights)

    def solve_penalties(equations: Matrix) -> Matrix:
        gram, moments = np.hsplit(equations, [size])
        return np.stack([factorise_gram(gram, penalty)(moments) for penalty in penalties])

    fold_equations = [*map(compute_equations, folds)]
    total = reduce(np.add, fold_equations or [compute_equations(np.arange(len(targets)))])
    scores = np.zeros((len(penalties), *targets.shape))
    for rows, equations in zip(folds, fold_equations, strict=True):
        solutions = solve_penalties(total - equations)
        for chunk in split_into_chunks(rows):
            scores[:, chunk] = _append_ones(features[chunk]) @ solutions
    return map(RidgeFit, solve_penalties(total), scores)


def _append_ones(features: Matrix) -> Matrix:
    return np.column_stack([features, np.ones(len(features))])
