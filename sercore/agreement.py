"""Fleiss' kappa, for human raters and for the members of a committee.

Clips may have different numbers of raters. Every clip then has equal weight in the observed
agreement and in the class proportions; with equal numbers this reduces to Fleiss (1971).
A rater may split a vote among classes, which lowers kappa as disagreement does.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sercore.errors import SercoreError

_ROW_SUM_TOLERANCE = 0.02
"""Fractional votes are rounded in published tables, so their sum may miss an integer by this."""


@dataclass(frozen=True)
class Agreement:
    """Fleiss' kappa and its uncertainty, assuming independent clips.

    Attributes
    ----------
    kappa
        NaN if all votes are for a single class.
    standard_error
        The linearised standard error at the observed kappa, for confidence intervals.
    p_value
        Two-sided, from the standard error under the null hypothesis of chance agreement.
    per_class : (n_classes,)
        The one-vs-rest kappa of each class. NaN for a class without votes.
    """

    kappa: float
    standard_error: float
    p_value: float
    per_class: NDArray[np.float64]


def fleiss_kappa(counts: ArrayLike) -> float:
    """Compute Fleiss' kappa: 1 for perfect agreement, 0 for chance agreement.

    Parameters
    ----------
    counts : (n_clips, n_classes)
        Vote counts, with at least 2 votes per clip.

    Returns
    -------
    kappa
        NaN if all votes are for a single class.

    Examples
    --------
    >>> round(fleiss_kappa([[3, 0], [2, 1], [0, 3]]), 2)
    0.55
    """
    return compute_agreement(counts).kappa


def compute_agreement(counts: ArrayLike) -> Agreement:
    """Compute `fleiss_kappa` with its standard error, p-value and per-class values.

    Examples
    --------
    >>> compute_agreement([[3, 0, 0], [2, 1, 0], [0, 0, 3]]).per_class.round(2).tolist()
    [0.55, -0.12, 1.0]
    """
    rater_counts, proportions, disagreement = _compute_clip_statistics(counts)
    clip_count, priors = len(rater_counts), proportions.mean(axis=0)
    class_variances = priors * (1 - priors)
    expected = class_variances.sum()
    kappa = float(_compute_kappa(disagreement.sum(axis=1).mean(), expected))
    per_class = _compute_kappa(disagreement.mean(axis=0), class_variances)
    if math.isnan(kappa) or clip_count < 2:
        return Agreement(kappa, math.nan, math.nan, per_class)
    influence = (disagreement.sum(axis=1) + 2 * (1 - kappa) * (proportions @ priors)) / expected
    standard_error = float(influence.std(ddof=1) / math.sqrt(clip_count))
    pair_weight = np.mean(2 / (rater_counts * (rater_counts - 1)))
    skew_term = class_variances @ (1 - 2 * priors) / expected**2
    null_variance = pair_weight / clip_count * (1 - skew_term)
    p_value = math.erfc(abs(kappa) / math.sqrt(2 * null_variance))
    return Agreement(kappa, standard_error, p_value, per_class)


def compute_resampled_kappas(
    counts: ArrayLike, groups: NDArray[np.int64], weights: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Compute kappa for each resample of a cluster bootstrap.

    Parameters
    ----------
    counts : (n_clips, n_classes)
        Vote counts.
    groups : (n_clips,)
        Each clip's group index, such as its speaker's.
    weights : (n_draws, n_groups)
        Each group's multiplicity in each resample.

    Returns
    -------
    kappas : (n_draws,)
    """
    _, proportions, disagreement = _compute_clip_statistics(counts)
    columns = np.column_stack([disagreement.sum(axis=1), proportions])
    totals = weights @ np.column_stack([np.bincount(groups, column) for column in columns.T])
    means = totals / (weights @ np.bincount(groups))[:, np.newaxis]
    observed, priors = means[:, 0], means[:, 1:]
    return _compute_kappa(observed, (priors * (1 - priors)).sum(axis=1))


def _compute_kappa(observed: ArrayLike, expected: ArrayLike) -> NDArray[np.float64]:
    """Return kappa from the observed and expected pairwise disagreement."""
    with np.errstate(invalid="ignore"):
        return 1 - np.divide(observed, expected)


def _compute_clip_statistics(counts: ArrayLike) -> tuple[NDArray[np.float64], ...]:
    """Return each clip's rater count, class proportions and per-class pairwise disagreement."""
    try:
        votes = np.asarray(counts, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise SercoreError(f"counts must be a numeric array: {error}") from error
    if votes.ndim != 2 or not votes.size:
        raise SercoreError(f"counts must have shape (n_clips, n_classes), not {votes.shape}.")
    row_sums = votes.sum(axis=1, keepdims=True)
    rater_counts = row_sums.round()
    has_integer_sum = np.isclose(row_sums, rater_counts, rtol=0, atol=_ROW_SUM_TOLERANCE)
    if not (np.isfinite(votes) & (votes >= 0) & has_integer_sum).all():
        raise SercoreError("counts must be finite and non-negative, with integer row sums.")
    if rater_counts.min() < 2:
        raise SercoreError(
            f"Row {rater_counts.argmin()} of counts sums to {rater_counts.min():g}; "
            "kappa requires at least 2 votes per clip."
        )
    disagreement = votes * (rater_counts - votes) / (rater_counts * (rater_counts - 1))
    return rater_counts[:, 0], votes / rater_counts, disagreement
