"""Voting and agreement among the members of a committee."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from sercore.agreement import compute_resampled_kappas
from sercore.bootstrap import Estimate, draw_speaker_weights, tabulate_intervals
from sercore.metrics import estimate_metric
from sercore.tables import make_predictions_table, select_emotion_columns

type MemberPredictions = Mapping[str, pd.DataFrame]
"""Predictions tables by member name, all with the same clips in the same order."""


def count_votes(members: MemberPredictions) -> pd.DataFrame:
    """Count the members that predicted each emotion, `(n_clips, n_classes)`."""
    emotions = select_emotion_columns(_get_first_table(members), "p").columns
    predicted = np.column_stack([table.predicted for table in members.values()])
    return pd.DataFrame({emotion: (predicted == emotion).sum(axis=1) for emotion in emotions})


def compute_soft_labels(members: MemberPredictions) -> pd.DataFrame:
    """Return MCIL's soft labels (vote counts over the member count) as a predictions table."""
    votes, clips = count_votes(members), _get_first_table(members)
    soft_labels = votes.to_numpy() / len(members)
    return make_predictions_table(clips, soft_labels, list(votes), fold=clips.fold)


def combine_votes(probabilities: ArrayLike) -> NDArray[np.float64]:
    """Combine the members' probabilities by majority vote.

    Each member votes for its most probable class. The mean probabilities count as one more
    vote, which breaks ties but cannot overturn a majority.

    Parameters
    ----------
    probabilities : (n_members, n_clips, n_classes)

    Returns
    -------
    probabilities : (n_clips, n_classes)

    Examples
    --------
    >>> combine_votes([[[0.6, 0.4]], [[0.6, 0.4]], [[0.0, 1.0]]]).round(2).tolist()
    [[0.6, 0.4]]
    """
    probabilities = np.asarray(probabilities)
    member_count, _, num_classes = probabilities.shape
    votes = np.eye(num_classes)[probabilities.argmax(axis=2)].sum(axis=0)
    return (votes + probabilities.mean(axis=0)) / (member_count + 1)


def compute_majority_vote(members: MemberPredictions) -> pd.DataFrame:
    """Return `combine_votes` of the members as a predictions table."""
    probabilities = [select_emotion_columns(table, "p") for table in members.values()]
    clips, emotions = _get_first_table(members), list(probabilities[0])
    return make_predictions_table(clips, combine_votes(probabilities), emotions, fold=clips.fold)


def gather_selected_predictions(
    members: MemberPredictions, selected_members: Mapping[int, str]
) -> pd.DataFrame:
    """Concatenate, for each fold, the predictions of the member `selected_members[fold]`."""
    return pd.concat(
        [members[name][members[name].fold == fold] for fold, name in selected_members.items()]
    )


def estimate_kappa(committees: Sequence[MemberPredictions]) -> Estimate:
    """Bootstrap Fleiss' kappa among the members, from one committee per seed."""
    clips = _get_first_table(committees[0])
    speaker_indices, speakers = pd.factorize(clips.speaker, sort=True)
    weights = draw_speaker_weights(len(speakers))
    draws = [
        compute_resampled_kappas(count_votes(members), speaker_indices, weights)
        for members in committees
    ]
    return Estimate.from_draws(draws, clips)


def estimate_committee_metrics(committees: Sequence[MemberPredictions]) -> dict[str, Estimate]:
    """Bootstrap the mean member UA, the majority-vote UA and kappa, from one committee per seed."""
    pooled_tables = [pd.concat(members.values()) for members in committees]
    return {
        "mean member's UA": estimate_metric(pooled_tables),
        "vote's UA": estimate_metric([compute_majority_vote(members) for members in committees]),
        "kappa": estimate_kappa(committees),
    }


def compute_kappa_change(before: MemberPredictions, after: MemberPredictions) -> pd.DataFrame:
    """Return 95% intervals of Fleiss' kappa, in the rows `before`, `after` and `rise` (paired)."""
    initial, final = estimate_kappa([before]), estimate_kappa([after])
    return tabulate_intervals({"before": initial, "after": final, "rise": final - initial})


def _get_first_table(members: MemberPredictions) -> pd.DataFrame:
    return next(iter(members.values()))
