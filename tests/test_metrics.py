"""Metrics of predictions tables."""

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, metrics
from tests.predictions import EMOTIONS, make_clips, make_predictions


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(*[st.sampled_from("abcd")] * 3), min_size=1, max_size=40))
def test_scores_match_scikit_learn(rows):
    table = pd.DataFrame(rows, columns=["speaker", "emotion", "predicted"])
    labels = table.emotion, table.predicted
    expected = [
        sklearn.metrics.balanced_accuracy_score(*labels),
        sklearn.metrics.accuracy_score(*labels),
        sklearn.metrics.f1_score(*labels, average="macro"),
    ]
    assert metrics.compute_scores(table).value.tolist() == pytest.approx(expected)
    assert metrics.compute_unweighted_accuracy(*labels) == pytest.approx(expected[0])


@pytest.mark.parametrize("speaker_count", [4, 24])
def test_score_interval_has_nominal_coverage(speaker_count):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(300):
        table = make_predictions(rng.uniform(0.35, 0.85, speaker_count), rng, speaker_count)
        interval = metrics.compute_scores(table).loc["UA"]
        is_covered.append(interval.low < 0.6 < interval.high)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.035)


def test_paired_difference_ignores_row_order_and_rejects_different_clips():
    table = make_predictions(np.linspace(0.35, 0.85, 12))
    difference = metrics.compute_paired_difference(table, table.sample(frac=1, random_state=0))
    assert (difference == 0).all(axis=None)
    with pytest.raises(SercoreError, match="same clips"):
        metrics.compute_paired_difference(table, table[1:])


def test_neutral_confusion_rate_averages_over_non_neutral_emotions():
    # Happy is always predicted as sad, and sad as neutral.
    assert (
        metrics.compute_neutral_confusion_rate([make_predictions(0)]).compute_interval()["value"]
        == 0.5
    )


def test_estimated_recalls_average_to_ua_in_every_resample():
    tables = [make_predictions(0.6, seed) for seed in range(2)]
    draws = [estimate.draws for estimate in metrics.estimate_recalls(tables).values()]
    np.testing.assert_allclose(np.nanmean(draws, axis=0), metrics.estimate_metric(tables).draws)


def test_distance_to_votes_skips_unrated_clips():
    clips = make_clips()
    votes = {f"votes_{emotion}": 1 + 2 * (emotion == clips.emotion) for emotion in EMOTIONS}
    clips = clips.assign(**votes, votes_bored=4)
    clips.loc[:9, list(votes)] = 0
    interval = metrics.estimate_distance_to_votes([make_predictions(1)], clips).compute_interval()
    assert interval["value"] == pytest.approx(0.4)


def test_stack_predictions_aligns_rows_by_clip():
    table = make_predictions(1)
    stacked = metrics.stack_predictions({"a": [table] * 2, "b": [table[::-1]] * 2})
    assert len(stacked) == 2 * len(table)
    assert (stacked.a == stacked.b).all()
    assert (stacked.a == stacked.index.get_level_values("emotion")).all()
