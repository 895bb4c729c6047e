"""Voting and agreement in a committee."""

import numpy as np
import pandas as pd
import pytest

from sercore import fleiss_kappa
from sercore.methods import committee
from sercore.tables import make_predictions_table
from tests.predictions import EMOTIONS, make_predictions


@pytest.fixture
def members():
    """Three members: a low-confidence majority on the first clip, and a tie on the second."""
    clips = pd.DataFrame({"clip": ["x", "y"], "speaker": "s", "emotion": "sad"})
    probabilities = {
        "a": [[0.34, 0.33, 0.33], [0.4, 0.3, 0.3]],
        "b": [[0.34, 0.33, 0.33], [0.3, 0.4, 0.3]],
        "c": [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]],
    }
    return {
        name: make_predictions_table(clips, np.array(rows), EMOTIONS, fold=pd.Series([1, 2]))
        for name, rows in probabilities.items()
    }


def test_majority_vote_uses_probabilities_only_to_break_ties(members):
    assert committee.compute_majority_vote(members).predicted.tolist() == ["neutral", "sad"]


def test_selected_predictions_come_from_the_member_selected_per_fold(members):
    table = committee.gather_selected_predictions(members, {1: "c", 2: "a"})
    assert table.predicted.tolist() == ["happy", "neutral"]


def test_kappa_rises_to_1_when_members_become_identical():
    before = {name: make_predictions(0.6, seed) for seed, name in enumerate("abc")}
    change = committee.compute_kappa_change(before, dict.fromkeys(before, before["a"]))
    kappa = fleiss_kappa(committee.count_votes(before))
    assert change.value.tolist() == pytest.approx([kappa, 1, 1 - kappa])
    assert change.at["rise", "low"] > 0


def test_unanimous_errors_give_zero_accuracy_and_kappa_1():
    estimates = committee.estimate_committee_metrics([dict.fromkeys("ab", make_predictions(0))])
    assert [estimate.compute_interval()["value"] for estimate in estimates.values()] == [0, 0, 1]
