"""Notebook 05's verdicts on the paper's claims."""

import numpy as np
import pandas as pd
import pytest

from tests.notebook_source import load_definitions


@pytest.fixture(scope="module")
def notebook():
    return load_definitions("05")


@pytest.mark.parametrize(
    ("low", "high", "published", "options", "expected"),
    [
        (1, 6, 5, {}, "holds"),
        (1, 4, 5, {}, "holds, but is smaller than published"),
        (-1, 4, 5, {}, "does not hold"),
        (-4, -1, np.nan, {}, "does not hold"),
        (-1, 4, np.nan, {}, "cannot tell"),
        (-1, 6, 5, {}, "cannot tell"),
        (np.nan, np.nan, 5, {}, "cannot tell"),
        (-9, -1, 5, {"is_undersized": True}, "cannot tell"),
        (1, 6, 5, {"has_learned": False}, "cannot tell"),
    ],
)
def test_verdict_follows_the_interval(notebook, low, high, published, options, expected):
    options = {"has_learned": True, "is_undersized": False} | options
    verdict = notebook["decide_verdict"](
        pd.Series({"low": low, "high": high}), published, **options
    )
    assert verdict.partition(":")[0] == expected
