"""Verdicts, and the intervals that they rest on."""

import numpy as np
import pandas as pd
import pytest

from sercore.metrics import (
    compute_neutral_confusion_rate,
    compute_paired_difference,
    estimate_metric,
)
from sercore.results.verdicts import compute_effect, describe_verdict


def make_table(fold_accuracies):
    """Return predictions of 10 speakers per fold, each with 10 clips of one emotion."""
    rows = np.arange(100 * len(fold_accuracies))
    is_correct = rows % 10 < 10 * np.repeat(fold_accuracies, 100)
    columns = {"clip": rows, "speaker": rows // 10, "fold": rows // 100, "emotion": "sad"}
    return pd.DataFrame(columns | {"predicted": np.where(is_correct, "sad", "angry")})


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.001, 0.02, "holds"),
        (0.001, 0.005, "holds but is negligible"),
        (-0.02, 0.005, "does not hold"),
        (-0.02, 0.02, "cannot tell"),
        (np.nan, np.nan, "cannot tell"),
    ],
)
def test_verdict_follows_from_the_interval(low, high, expected):
    effect = pd.Series({"value": 0.003, "low": low, "high": high})
    assert describe_verdict("Claim", effect).startswith(f"Claim: {expected}, +0.3")


def test_gain_in_one_fold_of_one_seed_is_not_significant():
    first, second = make_table([0.9, 0.5, 0.5]), make_table([0.5] * 3)
    assert compute_paired_difference(first, second).at["UA", "low"] > 0
    assert compute_effect([first], [second])["low"] < 0
    assert compute_effect([first] * 2, [second] * 2)["low"] > 0


@pytest.mark.parametrize(
    ("estimate", "expected"), [(estimate_metric, 0.1), (compute_neutral_confusion_rate, -0.1)]
)
def test_margin_of_one_seed_is_the_t_interval_over_folds(estimate, expected):
    pair = ([make_table([value, 0.5, 0.5]).replace("angry", "neutral")] for value in (0.8, 0.5))
    effect = compute_effect(*pair, estimate)
    assert effect["value"] == pytest.approx(expected)
    assert effect["high"] - effect["value"] == pytest.approx(4.303 * abs(expected), rel=1e-3)


def test_one_seed_and_two_folds_give_no_interval():
    effect = compute_effect([make_table([0.9, 0.8])], [make_table([0.5, 0.5])])
    assert effect.tolist() == pytest.approx([0.35, np.nan, np.nan], nan_ok=True)
