"""Significance statements."""

import pytest

from sercore.results.formatting import compare_to_chance, describe_difference
from tests.predictions import make_predictions


@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [(1, "significantly higher"), (0, "significantly lower"), (0.6, "not significantly different")],
)
def test_difference_verdict_follows_the_interval(accuracy, expected):
    assert expected in describe_difference("", make_predictions(accuracy), make_predictions(0.6))


def test_chance_verdict_requires_an_interval_above_chance():
    table = make_predictions(0.6)
    assert "is significantly above" in compare_to_chance("", table)
    assert "NOT significantly above" in compare_to_chance("", table.assign(predicted="sad"))
    assert "NOT significantly above" in compare_to_chance("", make_predictions(1, speaker_count=2))
