"""Maximum-likelihood fits of psychometric curves, with speaker-level bootstrap intervals."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special
import scipy.stats
from numpy.typing import ArrayLike, NDArray

from sercore.bootstrap import MIN_SPEAKER_COUNT, compute_critical_value, draw_speaker_weights
from sercore.errors import SercoreError
from sercore.methods.psychometrics import (
    compute_covariance,
    compute_joint_weights,
    evaluate_curve,
    joint_sigma,
)
from sercore.utils.cache import get_or_compute_array, make_cache_key

_RESAMPLE_COUNT = 300
"""Fewer than for other statistics, because each resample is an optimisation."""
_MIDPOINT_BOUNDS = (-2, 3)
"""On a scale where the levels of clarity span 0 to 1."""
_EPSILON = 1e-6
"""The minimum distance of a probability from 0 and 1."""


@dataclass(frozen=True)
class CurveFit:
    """The fitted curve P(c) = guess + (1 − guess − lapse) Φ((c + bias) / sigma).

    Attributes
    ----------
    draws
        The columns `bias`, `sigma`, `guess` and `lapse`. Row 0 is the point estimate, and the
        remaining rows are bootstrap resamples, given 3 speakers or more. Empty if the curve is not
        identifiable.
    speaker_count
        The number of speakers that were resampled.
    failure_reason
        Why the curve is not identifiable, or None.
    """

    draws: pd.DataFrame
    speaker_count: int
    failure_reason: str | None = None

    def __call__(self, clarity: ArrayLike) -> NDArray[np.float64]:
        if self.failure_reason:
            raise SercoreError(f"The curve is not identifiable: {self.failure_reason}.")
        bias, sigma, guess, lapse = self.draws.iloc[0]
        return guess + (1 - guess - lapse) * evaluate_curve(clarity, sigma=sigma, bias=bias)

    def compute_intervals(self) -> pd.DataFrame:
        """Return each parameter's `value` and the `low` and `high` bounds of its 95% interval."""
        return _compute_percentile_intervals(self.draws, self.speaker_count)


def fit_curve(
    clarity: ArrayLike,
    is_correct: ArrayLike,
    speakers: ArrayLike,
    *,
    guess: float | None = None,
    lapse: float | None = None,
    weights: ArrayLike = 1.0,
) -> CurveFit:
    """Fit a psychometric curve to binary trial outcomes.

    Parameters
    ----------
    clarity, is_correct, speakers : (n_trials,)
        Each trial's stimulus level, outcome and speaker.
    guess
        The guess rate, such as 1/K for K classes. None makes it a free parameter.
    lapse
        The lapse rate. None makes it a free parameter, which requires that accuracy reaches a
        plateau within the range of `clarity`.
    weights : scalar or (n_trials,)
        Each trial's weight in the likelihood.

    Examples
    --------
    >>> fit_curve([0, 1, 2, 3], [True] * 4, ["a"] * 4).failure_reason
    'all trials are correct'
    """
    trials = pd.DataFrame({"clarity": clarity, "is_correct": is_correct, "speaker": speakers})
    trials["weight"] = weights
    if trials.isna().any(axis=None) or not np.isfinite(trials.clarity).all():
        raise SercoreError("Every trial requires a finite clarity, an outcome and a speaker.")
    if guess is not None and not 0 <= guess < 1:
        raise SercoreError(f"guess must be in [0, 1), not {guess!r}.")
    if lapse is not None and not 0 <= lapse < 1 - (guess or 0):
        raise SercoreError(f"lapse must be in [0, {1 - (guess or 0):g}), not {lapse!r}.")
    speaker_count, levels = trials.speaker.nunique(), np.unique(trials.clarity).astype(np.float64)
    parameter_count = 2 + (guess is None) + (lapse is None)

    def make_failed_fit(reason: str) -> CurveFit:
        draws = pd.DataFrame(columns=["bias", "sigma", "guess", "lapse"])
        return CurveFit(draws, speaker_count, reason)

    if len(levels) < parameter_count:
        return make_failed_fit(f"clarity has fewer than {parameter_count} levels")
    if trials.is_correct.all():
        return make_failed_fit("all trials are correct")

    counts_by_speaker = np.zeros((speaker_count, 2, len(levels)))  # Axis 1: incorrect, correct.
    cells = trials.is_correct.astype(int), np.searchsorted(levels, trials.clarity)
    np.add.at(
        counts_by_speaker, (pd.factorize(trials.speaker, sort=True)[0], *cells), trials.weight
    )
    total_counts, level_range = counts_by_speaker.sum(axis=0), np.ptp(levels)
    unit_levels = (levels - levels[0]) / level_range
    floor_bounds = (_EPSILON, 1 - _EPSILON) if guess is None else (max(guess, _EPSILON),) * 2
    max_ceiling = 1 - max(lapse or 0, _EPSILON)
    ceiling_bounds = floor_bounds[0] if lapse is None else max_ceiling, max_ceiling
    bounds = [_MIDPOINT_BOUNDS, (np.log(1e-3), np.log(10)), floor_bounds, ceiling_bounds]

    def maximise_likelihood(
        counts: NDArray[np.float64], initial: ArrayLike
    ) -> scipy.optimize.OptimizeResult:
        return scipy.optimize.minimize(
            _compute_negative_log_likelihood,
            initial,
            (unit_levels, counts),
            method="L-BFGS-B",
            jac=True,
            bounds=bounds,
        )

    initial_points = product((0.2, 0.5, 0.8), np.log([0.05, 0.3]), [guess or 0.1], [0.9])
    results = (maximise_likelihood(total_counts, initial) for initial in initial_points)
    best = min(results, key=lambda result: result.fun)
    midpoint, log_sigma, floor, ceiling = best.x

    # A likelihood-ratio test against constant accuracy.
    outcome_counts = total_counts.sum(axis=1)
    null_loss = -scipy.special.xlogy(outcome_counts, outcome_counts / total_counts.sum()).sum()
    threshold = scipy.stats.chi2.ppf(0.95, parameter_count - 1)
    if ceiling <= floor or 2 * (null_loss - best.fun) < threshold:
        return make_failed_fit("accuracy does not increase significantly with clarity")
    if (np.abs(unit_levels - midpoint) < 3 * np.exp(log_sigma)).sum() < 2:
        return make_failed_fit("accuracy is a step function of clarity")
    # With both asymptotes fixed, one tail of the curve determines its midpoint.
    lowest, highest = _MIDPOINT_BOUNDS if parameter_count == 2 else (0, 1)
    if not lowest < midpoint < highest:
        return make_failed_fit("the midpoint is outside the range of clarity")

    speaker_weights = draw_speaker_weights(speaker_count)[1 : _RESAMPLE_COUNT + 1]
    resampled_counts = np.tensordot(speaker_weights, counts_by_speaker, axes=1)

    def fit_resamples() -> Iterator[NDArray[np.float64]]:
        yield np.array([maximise_likelihood(counts, best.x).x for counts in resampled_counts])

    key = make_cache_key("curves", fit_curve, unit_levels, resampled_counts, bounds, best.x)
    solutions = [best.x]
    if speaker_count >= MIN_SPEAKER_COUNT:
        solutions.extend(get_or_compute_array(key, _RESAMPLE_COUNT, fit_resamples))
    midpoint, log_sigma, floor, ceiling = np.array(solutions).T
    draws = {
        "bias": -(levels[0] + level_range * midpoint),
        "sigma": level_range * np.exp(log_sigma),
        "guess": floor,
        "lapse": 1 - ceiling,
    }
    return CurveFit(pd.DataFrame(draws), speaker_count)


def estimate_error_correlation(is_correct: pd.DataFrame, levels: ArrayLike) -> pd.DataFrame:
    """Estimate the tetrachoric correlation of the members' noise, stratified by level.

    For each pair it is the correlation of a bivariate normal that reproduces the number of trials
    on which both are correct, given each member's accuracy at each level.

    Parameters
    ----------
    is_correct : (n_trials, n_members)
    levels : (n_trials,)

    Returns
    -------
    correlation : (n_members, n_members)
    """
    strata = is_correct.astype(float).groupby(np.asarray(levels))
    thresholds = scipy.special.ndtri(strata.mean().clip(_EPSILON, 1 - _EPSILON))
    trial_counts, matrix = strata.size().to_numpy(), np.eye(is_correct.shape[1])

    def compute_squared_error(correlation: float, pair: list[int]) -> float:
        normal = scipy.stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]], seed=0)
        expected = np.atleast_1d(normal.cdf(thresholds.iloc[:, pair].to_numpy())) @ trial_counts
        return (expected - is_correct.iloc[:, pair].all(axis=1).sum()) ** 2

    for pair in map(list, combinations(range(len(matrix)), 2)):
        matrix[pair, pair[::-1]] = scipy.optimize.minimize_scalar(
            compute_squared_error, bounds=(-0.99, 0.99), args=(pair,)
        ).x
    # Pairwise estimates need not form a positive definite matrix, so clip its eigenvalues.
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    matrix = eigenvectors * eigenvalues.clip(min=1e-3) @ eigenvectors.T
    matrix /= np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    return pd.DataFrame(matrix, index=is_correct.columns, columns=is_correct.columns)


def compare_joint_sigmas(
    members: Mapping[str, CurveFit], correlation: pd.DataFrame, committee: CurveFit
) -> pd.DataFrame:
    """Tabulate the members' mean and lowest σ, three predictions of the joint σ, and its fit.

    "predicted" assumes independent errors, "corrected" uses `correlation`, and "observed" is the σ
    of `committee`. Further rows are its ratios. The intervals treat `correlation` as fixed.
    """
    sigmas = pd.DataFrame({name: fit.draws.sigma for name, fit in members.items()})
    correlation = correlation.loc[sigmas.columns, sigmas.columns]

    def compute_inverse_variance_sigma(member_sigmas: pd.Series) -> float:
        weights = compute_joint_weights(member_sigmas)
        return float(np.sqrt(weights @ compute_covariance(member_sigmas, correlation) @ weights))

    draws = pd.DataFrame(
        {
            "mean member": sigmas.mean(axis=1),
            "best member": sigmas[sigmas.iloc[0].idxmin()],
            "predicted": sigmas.apply(joint_sigma, axis=1),
            "corrected": sigmas.apply(compute_inverse_variance_sigma, axis=1),
            "optimal weights": sigmas.apply(joint_sigma, axis=1, correlation=correlation),
            "observed": committee.draws.sigma,
        }
    )
    for name in ("mean member", "best member", "predicted", "corrected"):
        draws[f"observed / {name}"] = draws["observed"] / draws[name]
    return _compute_percentile_intervals(draws, committee.speaker_count)


def _compute_negative_log_likelihood(
    parameters: NDArray[np.float64], levels: NDArray[np.float64], counts: NDArray[np.float64]
) -> tuple[float, NDArray[np.float64]]:
    """Return the loss and its gradient, for incorrect and correct `counts` `(2, n_levels)`."""
    midpoint, log_sigma, floor, ceiling = parameters
    z = (levels - midpoint) / np.exp(log_sigma)
    cdf = scipy.special.ndtr(z)
    probability = floor + (ceiling - floor) * cdf
    slope = (ceiling - floor) * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    jacobian = np.array([-slope / np.exp(log_sigma), -slope * z, 1 - cdf, cdf])
    loss = -(counts[0] @ np.log1p(-probability) + counts[1] @ np.log(probability))
    return loss, jacobian @ (counts[0] / (1 - probability) - counts[1] / probability)


def _compute_percentile_intervals(draws: pd.DataFrame, speaker_count: int) -> pd.DataFrame:
    """Return expanded percentile intervals, which suit the skewed distribution of σ."""
    table = pd.DataFrame(np.nan, index=draws.columns, columns=["value", "low", "high"])
    if len(draws):
        table["value"] = draws.iloc[0]
        if speaker_count >= MIN_SPEAKER_COUNT:
            z = compute_critical_value(speaker_count)
            table[["low", "high"]] = draws[1:].quantile(scipy.special.ndtr([-z, z])).T
    return table
