"""Fleiss' kappa against statsmodels and simulations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats import inter_rater

from sercore import SercoreError, fleiss_kappa
from sercore.agreement import compute_agreement, compute_resampled_kappas
from sercore.corpora.layouts import cremad
from sercore.tables import select_emotion_columns


def draw_votes(rng, clip_count=60, rater_count=5, num_classes=4):
    probabilities = rng.dirichlet(np.arange(1, num_classes + 1) / 3, clip_count)
    return rng.multinomial(rater_count, probabilities)


@given(st.integers(0, 999), st.integers(20, 80), st.integers(2, 12), st.integers(2, 6))
def test_overall_and_per_class_kappa_match_statsmodels(seed, clip_count, rater_count, num_classes):
    counts = draw_votes(np.random.default_rng(seed), clip_count, rater_count, num_classes)
    agreement = compute_agreement(counts)
    assert agreement.kappa == pytest.approx(inter_rater.fleiss_kappa(counts))
    for column, kappa in zip(counts.T, agreement.per_class, strict=True):
        if column.any():
            one_vs_rest = np.column_stack([column, rater_count - column])
            assert kappa == pytest.approx(inter_rater.fleiss_kappa(one_vs_rest))


def test_standard_error_matches_the_sampling_standard_deviation():
    rng = np.random.default_rng(0)
    results = [compute_agreement(draw_votes(rng, clip_count=200)) for _ in range(1500)]
    expected = pytest.approx(np.std([result.kappa for result in results]), rel=0.06)
    assert np.mean([result.standard_error for result in results]) == expected


@pytest.mark.parametrize("rater_counts", [[5] * 150, [2, 4, 12] * 50])
def test_p_value_has_the_nominal_false_positive_rate(rater_counts):
    rng = np.random.default_rng(0)
    samples = [rng.multinomial(rater_counts, [0.6, 0.3, 0.1]) for _ in range(3000)]
    rate = np.mean([compute_agreement(counts).p_value < 0.05 for counts in samples])
    assert rate == pytest.approx(0.05, abs=0.013)


def test_group_weights_equal_repeating_rows():
    counts, groups = draw_votes(np.random.default_rng(1)), np.arange(60) % 3
    weights = np.array([[1, 1, 1], [2, 0, 1]])
    expected = [fleiss_kappa(counts.repeat(row[groups], axis=0)) for row in weights]
    assert compute_resampled_kappas(counts, groups, weights) == pytest.approx(expected)


def test_kappa_of_crema_d_raters_matches_the_definition(require_corpus):
    table = pd.read_csv(
        require_corpus("crema-d") / "processedResults/tabulatedVotes.csv", index_col=0
    )
    votes = table.loc[100001:107442, list("ADFHNS")].to_numpy()
    assert len(votes) == 7442
    rater_counts = votes.sum(axis=1)
    for rater_count in (9, 10, 11):
        subset = votes[rater_counts == rater_count]
        assert fleiss_kappa(subset) == pytest.approx(inter_rater.fleiss_kappa(subset))
    # statsmodels requires equal rater counts, so compute the pairwise agreement directly.
    observed = np.mean((votes * (votes - 1)).sum(axis=1) / (rater_counts * (rater_counts - 1)))
    chance = np.square((votes / rater_counts[:, None]).mean(axis=0)).sum()
    agreement = compute_agreement(votes)
    assert agreement.kappa == pytest.approx((observed - chance) / (1 - chance))
    assert agreement.p_value < 1e-4
    rng = np.random.default_rng(0)
    resampled = [fleiss_kappa(rng.choice(votes, len(votes))) for _ in range(400)]
    assert agreement.standard_error == pytest.approx(np.std(resampled), rel=0.1)


def test_accuracy_of_crema_d_raters_matches_cao_et_al(require_corpus):
    ratings = cremad.read_ratings(require_corpus("crema-d") / "processedResults/tabulatedVotes.csv")
    votes = select_emotion_columns(ratings, "votes")
    correct_counts = (votes * pd.get_dummies(ratings.emotion)).sum(axis=1)
    accuracy = (correct_counts / votes.sum(axis=1)).groupby(ratings["mode"]).mean()
    expected = {"voice": 0.409, "face": 0.582, "both": 0.636}
    assert accuracy.to_dict() == pytest.approx(expected, abs=0.015)


def test_kappa_is_nan_for_a_single_class():
    assert np.isnan(fleiss_kappa([[3, 0], [3, 0]]))


@pytest.mark.parametrize(
    "counts", [[], [1, 2], [[0.5, 0.5]], [[3, -1]], [[1, 0], [2, 1]], [[np.nan, 2]], [["a", "b"]]]
)
def test_kappa_rejects_invalid_counts(counts):
    with pytest.raises(SercoreError):
        fleiss_kappa(counts)
