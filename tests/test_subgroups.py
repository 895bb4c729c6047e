import numpy as np
import pandas as pd
import pytest
import scipy.stats

from sercore import SercoreError
from sercore.subgroups import summarise_groups


@pytest.fixture
def table():
    """Serves as predictions and as clips: 12 speakers, each with 20 clips of each of 3 classes."""
    rng, index = np.random.default_rng(0), np.arange(720)
    speakers, emotions = index // 60, np.array([*"abc"])[index % 3]
    accuracies = rng.uniform(0.6, 0.9, 12) - 0.3 * (np.arange(12) >= 6)
    predicted = np.where(rng.random(720) < accuracies[speakers], emotions, np.roll(emotions, 1))
    return pd.DataFrame(
        {"clip": index, "speaker": speakers, "fold": 1, "emotion": emotions, "predicted": predicted}
    ).assign(sex=np.where(speakers < 6, "female", "male"))


def test_difference_between_speaker_groups_is_close_to_welch_interval(table):
    difference = summarise_groups(table, table, "Gender")["difference"]
    accuracies = (table.emotion == table.predicted).groupby(table.speaker).mean()
    low, high = scipy.stats.ttest_ind(
        accuracies[:6], accuracies[6:], equal_var=False
    ).confidence_interval()
    assert difference["groups"] == ["female", "male"]
    assert difference["UA"]["value"] == pytest.approx((low + high) / 2)
    assert 1 < (difference["UA"]["high"] - difference["UA"]["low"]) / (high - low) < 1.35


def test_difference_within_speakers_is_paired(table):
    copies = table.assign(clip=table["clip"] + 720, meta_room="b")
    both = pd.concat([table.assign(meta_room="a"), copies], ignore_index=True)
    assert summarise_groups(both, both, "room")["difference"]["UA"] == dict.fromkeys(
        ["value", "low", "high"], 0
    )


def test_missing_values_small_groups_and_missing_classes(table):
    table = table[(table.sex == "female") | (table.emotion != "c")]
    summary = summarise_groups(table, table.assign(sex=table.sex.mask(table.speaker > 7)), "sex")
    assert list(summary["groups"]) == ["female", "male", "(missing)"]
    male, difference = summary["groups"]["male"], summary["difference"]
    assert (male["speakers"], male["missing_classes"], male["UA"]["low"]) == (2, ["c"], None)
    assert (difference["classes"], difference["UA"]["low"]) == (["a", "b"], None)
    female = table[(table.sex == "female") & (table.emotion != "c")]
    expected = (female.emotion == female.predicted).mean() - male["UA"]["value"]
    assert difference["UA"]["value"] == pytest.approx(expected)


def test_no_difference_without_two_groups_or_a_common_class(table):
    assert summarise_groups(table, table, "speaker")["difference"] is None
    table = table[table.emotion != "c"]
    assert summarise_groups(table, table, "emotion")["difference"] is None


@pytest.mark.parametrize(
    ("column", "message"), [("clip", "720 values"), ("age", "Unknown column"), ("room", "empty")]
)
def test_unusable_column_is_refused(table, column, message):
    with pytest.raises(SercoreError, match=message):
        summarise_groups(table, table.assign(room=np.nan), column)
