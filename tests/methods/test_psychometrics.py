"""The joint σ of a committee."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, joint_sigma
from sercore.methods.psychometrics import compute_covariance, compute_joint_weights

SIGMAS = st.lists(st.floats(0.01, 100), min_size=1, max_size=7)


@given(SIGMAS)
def test_joint_sigma_of_independent_members_matches_the_closed_form(sigmas):
    assert joint_sigma(sigmas) == pytest.approx(np.sum(np.power(sigmas, -2.0)) ** -0.5)


@given(SIGMAS, st.floats(0, 0.95))
def test_joint_sigma_is_at_most_the_minimum_member_sigma(sigmas, correlation):
    inverse = np.linalg.inv(compute_covariance(sigmas, correlation))
    assert joint_sigma(sigmas, correlation) == pytest.approx(inverse.sum() ** -0.5, rel=1e-5)
    assert joint_sigma(sigmas, correlation) <= min(sigmas) * (1 + 1e-9)
    assert compute_joint_weights(sigmas, correlation).sum() == pytest.approx(1)


def test_joint_sigma_matches_a_simulation():
    sigmas, correlation = [1, 1.5, 2], [[1, 0.5, 0.2], [0.5, 1, 0.3], [0.2, 0.3, 1]]
    noise = np.random.default_rng(0).multivariate_normal(
        [0] * 3, compute_covariance(sigmas, correlation), 10**5
    )
    simulated = (noise @ compute_joint_weights(sigmas, correlation)).std()
    assert simulated == pytest.approx(joint_sigma(sigmas, correlation), rel=0.01)


def test_joint_sigma_of_identical_members_equals_the_member_sigma():
    assert joint_sigma([2, 2, 2], correlation=1) == pytest.approx(2)


@pytest.mark.parametrize(
    ("sigmas", "correlation"),
    [
        ([], None),
        ([1, 0], None),
        ([1, np.nan], None),
        ([1, 1], 2),
        ([1] * 3, -0.9),
        ([1, 1], [[1]]),
    ],
)
def test_joint_sigma_rejects_invalid_arguments(sigmas, correlation):
    with pytest.raises(SercoreError):
        joint_sigma(sigmas, correlation)
