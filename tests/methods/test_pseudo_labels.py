"""Each pseudo-label strategy, on a committee with fixed probabilities."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from sercore.corpora.splits import ClaritySplit
from sercore.methods import pseudo_labels
from sercore.methods.committee import compute_soft_labels
from sercore.methods.mcil import Member
from sercore.tables import make_predictions_table, select_emotion_columns

CLIPS = pd.DataFrame({"emotion": ["a", "b", "b", None, "a", "b"]})
SPLIT = ClaritySplit(1, ["a", "b"], CLIPS[:2], CLIPS[2:5][[]], CLIPS[5:], CLIPS[:0])
MEMBERS = [Member(name, None, 0, []) for name in "xyz"]
CLASS_A_PROBABILITIES = np.array(
    [[0.9, 0.6, 0.2], [0.6, 0.1, 0.3], [0.3, 0.2, 0.4]]
)  # Members × D2.
ERRORS = {"x": 0.1, "y": 0.2, "z": 0.2}
COMMITTEE = SimpleNamespace(
    targets="labels",
    members=MEMBERS,
    unlabelled_probabilities={
        1: np.stack([CLASS_A_PROBABILITIES, 1 - CLASS_A_PROBABILITIES], axis=2)
    },
    compute_outputs=lambda member, split, clips: SimpleNamespace(
        probabilities=np.array([[ERRORS[member.name], 1 - ERRORS[member.name]]])
    ),
)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (pseudo_labels.make_vote_labels, {2: 2 / 3, 3: 1 / 3, 4: 0}),
        (pseudo_labels.make_mean_probability_labels, {2: 0.6, 3: 0.3, 4: 0.3}),
        (pseudo_labels.make_inverse_variance_labels, {2: 0.75, 3: 0.45, 4: 0.25}),
        (pseudo_labels.make_majority_labels, {2: 1, 3: 0, 4: 0}),
        (pseudo_labels.make_self_training_labels, {2: 1, 3: 1, 4: 0}),
        (pseudo_labels.make_tri_training_labels, {3: 0, 4: 0}),
        (pseudo_labels.use_oracle_labels(CLIPS), {2: 0, 4: 1}),
        (
            pseudo_labels.include_d1(pseudo_labels.make_self_training_labels),
            {0: 1, 1: 0, 2: 1, 3: 1, 4: 0},
        ),
        (pseudo_labels.repeat_d1_labels, {0: 1, 1: 0}),
    ],
)
def test_strategy_gives_the_expected_soft_labels(strategy, expected):
    table = strategy(COMMITTEE, MEMBERS[0], SPLIT)
    assert table.a.to_dict() == pytest.approx(expected)
    np.testing.assert_allclose(table.sum(axis=1), 1)


def test_repeated_d1_has_the_size_of_d2():
    assert len(pseudo_labels.repeat_d1_labels(COMMITTEE, MEMBERS[0], SPLIT)) == len(SPLIT.d2)


def test_stage_3_flips_d1_and_never_d2():
    member = Member("x", None, 0, [], flipped_rows={row: 10 + row for row in CLIPS.index})
    table = pseudo_labels.include_d1(pseudo_labels.make_self_training_labels)(
        COMMITTEE, member, SPLIT
    )
    assert table.a.to_dict() == {0: 1, 1: 0, 10: 1, 11: 0, 2: 1, 3: 1, 4: 0}
    repeated = pseudo_labels.repeat_d1_labels(COMMITTEE, member, SPLIT)
    assert len(repeated) == len(SPLIT.d2) and set(repeated.index) < {0, 1, 10, 11}


def test_soft_labels_are_hard_votes_over_the_member_count():
    clips = SPLIT.d2.assign(clip=[*"pqr"], speaker="s", emotion="a")
    members = {
        member.name: make_predictions_table(clips, probabilities, SPLIT.emotions, fold=1)
        for member, probabilities in zip(
            MEMBERS, COMMITTEE.unlabelled_probabilities[1], strict=True
        )
    }
    soft_labels = select_emotion_columns(compute_soft_labels(members), "p")
    np.testing.assert_allclose(soft_labels, [[2 / 3, 1 / 3], [1 / 3, 2 / 3], [0, 1]])
    np.testing.assert_allclose(
        soft_labels, pseudo_labels.make_vote_labels(COMMITTEE, MEMBERS[0], SPLIT)
    )


def test_subsamples_are_nested():
    def make_labels(*_):
        return pd.DataFrame({"a": np.arange(40)})

    quarter, half = (
        pseudo_labels.subsample_labels(make_labels, fraction)(COMMITTEE, None, SPLIT)
        for fraction in (0.25, 0.5)
    )
    assert (len(quarter), len(half)) == (10, 20)
    assert set(quarter.a) < set(half.a)
