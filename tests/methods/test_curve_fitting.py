"""Parameter recovery and identifiability of psychometric curve fits."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize

from sercore import SercoreError, joint_sigma
from sercore.methods.curve_fitting import (
    _compute_negative_log_likelihood,
    compare_joint_sigmas,
    estimate_error_correlation,
    fit_curve,
)
from sercore.methods.psychometrics import compute_covariance, evaluate_curve

LEVELS = np.linspace(-10, 60, 8)


def draw_trials(trial_count, seed=0):
    """Return the generator, and each trial's clarity and speaker."""
    rng = np.random.default_rng(seed)
    return rng, rng.choice(LEVELS, trial_count), rng.integers(20, size=trial_count)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_guess_fixed", [True, False])
def test_fit_recovers_simulated_parameters(seed, is_guess_fixed):
    rng, clarity, speakers = draw_trials(40_000, seed)
    bias, sigma, guess, lapse = expected = rng.uniform([-30, 6, 0.1, 0.02], [-18, 12, 0.3, 0.3])
    probabilities = guess + (1 - guess - lapse) * evaluate_curve(clarity, sigma=sigma, bias=bias)
    is_correct = rng.random(len(probabilities)) < probabilities
    fit = fit_curve(clarity, is_correct, speakers, guess=guess if is_guess_fixed else None)
    intervals = fit.compute_intervals()
    assert (np.abs(intervals["value"] - expected) < [1, 1.2, 0.02, 0.02]).all()
    assert intervals["value"].between(intervals["low"], intervals["high"]).all()
    assert intervals.at["sigma", "high"] - intervals.at["sigma", "low"] < 3
    np.testing.assert_allclose(fit(clarity), probabilities, atol=0.03)


def test_fixed_lapse_identifies_sigma_from_the_lower_half_of_the_curve():
    rng, clarity, _ = draw_trials(40_000)
    is_correct = rng.random(40_000) < 0.2 + 0.8 * evaluate_curve(clarity, sigma=40, bias=-70)
    fit = fit_curve(clarity, is_correct, "a", guess=0.2, lapse=0).draws.iloc[0]
    assert fit[["bias", "sigma", "lapse"]].tolist() == pytest.approx([-70, 40, 0], abs=2)
    with pytest.raises(SercoreError, match=r"lapse must be in \[0, 0.8\)"):
        fit_curve(clarity, is_correct, "a", guess=0.2, lapse=0.8)


def test_likelihood_gradient_matches_finite_differences():
    data = np.linspace(0, 1, 5), np.random.default_rng(0).uniform(1, 9, (2, 5))
    parameters = np.array([0.4, -1.5, 0.2, 0.8])
    _, gradient = _compute_negative_log_likelihood(parameters, *data)
    expected = scipy.optimize.approx_fprime(
        parameters, lambda x: _compute_negative_log_likelihood(x, *data)[0]
    )
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.parametrize("guess", [0.125, None])
@pytest.mark.parametrize(
    ("curve", "reason"),
    [
        (lambda clarity: 0.6, "does not increase"),
        (lambda clarity: 0.125, "does not increase"),
        (lambda clarity: 0.0, "does not increase"),
        (lambda clarity: 0.8 - clarity / 100, "does not increase"),
        (lambda clarity: 1.0, "all trials are correct"),
        (lambda clarity: np.where(clarity > 25, 1, 0.125), "step function"),
    ],
)
def test_degenerate_curves_are_not_identifiable(curve, reason, guess):
    rng, clarity, speakers = draw_trials(4000)
    fit = fit_curve(clarity, rng.random(4000) < curve(clarity), speakers, guess=guess)
    assert reason in fit.failure_reason
    assert fit.compute_intervals().isna().all(axis=None)
    with pytest.raises(SercoreError, match="not identifiable"):
        fit(0)


def test_fit_with_two_levels_is_not_identifiable():
    assert "fewer than 3" in fit_curve([0, 1] * 9, [0, 1] * 9, "a", guess=0.5).failure_reason


def test_fit_rejects_missing_clarity():
    with pytest.raises(SercoreError, match="finite clarity"):
        fit_curve([0, np.nan], [True, False], "a")


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_estimated_correlation_predicts_the_simulated_joint_sigma(correlation):
    rng, clarity, speakers = draw_trials(30_000)
    sigmas = [12, 12, 12]
    covariance = compute_covariance(sigmas, correlation)
    noise = rng.multivariate_normal(np.zeros(3), covariance, len(clarity))
    percepts = pd.DataFrame(clarity[:, None] - 25 + noise, columns=[*"abc"])
    estimated = estimate_error_correlation(percepts > 0, clarity)
    np.testing.assert_allclose(estimated, compute_covariance([1, 1, 1], correlation), atol=0.04)
    members = {name: fit_curve(clarity, percepts[name] > 0, speakers, guess=0) for name in "abc"}
    committee = fit_curve(clarity, percepts.mean(axis=1) > 0, speakers, guess=0)
    values = compare_joint_sigmas(members, estimated, committee)["value"]
    assert values["predicted"] == pytest.approx(12 / 3**0.5, rel=0.03)
    assert values["observed"] == pytest.approx(joint_sigma(sigmas, correlation), rel=0.03)
    assert values["corrected"] == pytest.approx(values["observed"], rel=0.03)
