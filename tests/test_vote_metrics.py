import numpy as np
import pandas as pd
import pytest
import scipy.spatial.distance
import scipy.stats
from sklearn.metrics import f1_score

from sercore import SercoreError
from sercore.metrics import compute_vote_scores, estimate_vote_metrics
from sercore.tables import make_predictions_table


def simulate_votes(class_count):
    rng, emotions = np.random.default_rng(0), [*"abcdef"[:class_count]]
    probabilities = rng.dirichlet(np.full(class_count, 0.5), 200)
    votes = rng.multinomial(12, probabilities)  # With 12 votes, some shares are exactly 1/K.
    clips = pd.DataFrame(votes, columns=emotions).add_prefix("votes_")
    clips = clips.assign(clip=clips.index.astype(str), speaker=clips.index % 10, emotion=None)
    return clips, votes, make_predictions_table(clips, probabilities, emotions, fold=1)


@pytest.mark.parametrize(("class_count", "slope", "offset"), [(6, 0.94, 0.01), (2, 0.9, 0.05)])
def test_vote_scores_match_reference_implementations(class_count, slope, offset):
    clips, votes, predictions = simulate_votes(class_count)
    targets, probabilities = slope * votes / 12 + offset, predictions.filter(regex="^p_").to_numpy()
    expected = [
        f1_score(votes * class_count > 12, probabilities > 1 / class_count, average="macro"),
        scipy.stats.entropy(targets, probabilities.clip(min=1e-6), axis=1).mean(),
        (scipy.spatial.distance.jensenshannon(targets, probabilities, axis=1) ** 2).mean(),
    ]
    scores = compute_vote_scores(predictions, clips[::-1].assign(votes_other=5))
    np.testing.assert_allclose(scores.value, expected, rtol=1e-4)
    assert ((scores.low < scores.value) & (scores.value < scores.high)).all()


def test_zero_probabilities_give_finite_unclipped_divergence():
    clips, _, predictions = simulate_votes(2)
    assert 1 < compute_vote_scores(predictions.assign(p_a=1, p_b=0), clips).value["KL"] < 14


def test_clips_without_votes_are_skipped():
    clips, _, predictions = simulate_votes(2)
    actual = estimate_vote_metrics([predictions], clips[:100])["JS"]
    expected = estimate_vote_metrics([predictions[:100]], clips)["JS"]
    assert not (actual - expected).draws.any()
    with pytest.raises(SercoreError, match="No predicted clip has a vote"):
        compute_vote_scores(predictions, clips[["clip"]])
