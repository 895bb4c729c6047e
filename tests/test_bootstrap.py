"""Intervals and paired differences over speakers and seeds."""

import numpy as np
import pytest

from sercore import SercoreError
from sercore.bootstrap import Estimate, draw_speaker_weights
from sercore.metrics import estimate_metric
from tests.predictions import make_predictions


def estimate_ua(accuracies, first_seed=0):
    seeded = enumerate(accuracies, first_seed)
    return estimate_metric([make_predictions(accuracy, seed) for seed, accuracy in seeded])


def test_single_seed_interval_is_the_t_interval_of_the_speaker_mean():
    values = np.random.default_rng(0).normal(size=(1, 10))
    interval = Estimate(values @ draw_speaker_weights(10).T / 10, 10, "").compute_interval()
    expected_margin = 2.262 * values.std(ddof=1) / np.sqrt(10)
    assert interval["value"] == pytest.approx(values.mean())
    assert interval["high"] - interval["value"] == pytest.approx(expected_margin, rel=0.05)


@pytest.mark.parametrize(
    ("accuracies", "is_significant"), [((0.95, 0.5, 0.5), False), ((0.65, 0.65, 0.65), True)]
)
def test_difference_is_significant_only_if_consistent_across_seeds(accuracies, is_significant):
    interval = (estimate_ua(accuracies, first_seed=9) - estimate_ua([0.5] * 3)).compute_interval()
    assert (interval["low"] > 0) == is_significant


@pytest.mark.parametrize("seed_std", [0, 0.02, 0.05])
def test_interval_has_nominal_coverage_under_seed_and_speaker_variance(seed_std):
    rng, weights, is_covered = np.random.default_rng(0), draw_speaker_weights(24)[:200] / 24, []
    for _ in range(400):
        gains = rng.normal(0, 0.05, 24) + rng.normal(0, 0.07, (3, 24))
        gains += rng.normal(0, seed_std, (3, 1))
        interval = Estimate(gains @ weights.T, 24, "").compute_interval()
        is_covered.append(interval["low"] < 0 < interval["high"])
    assert 0.9 < np.mean(is_covered) < 1


def test_difference_rejects_different_clips():
    table = make_predictions(0.5)
    with pytest.raises(SercoreError, match="same clips"):
        estimate_metric([table]) - estimate_metric([table[1:]])


def test_paired_difference_rejects_unequal_seed_counts():
    with pytest.raises(SercoreError, match="seed counts, not 2 and 1"):
        estimate_ua([0.5, 0.5]) - estimate_ua([0.5])
