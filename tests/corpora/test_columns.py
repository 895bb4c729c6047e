"""Parsing of emotion, speaker and split values, and the exclusion of rare classes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError
from sercore.corpora.columns import parse_emotions, parse_speakers, parse_splits
from sercore.corpora.rare_classes import exclude_rare_classes

COMMON_LABELS = ["neutral", "happy", "sadness", "angry", "fearful", "contempt", "neu", "type_a"] * 6


def parse_values(parser, values):
    return parser(pd.Series(values), "mine.csv").fillna("-").tolist()


def make_clips(clip_counts, speaker_count=10):
    rows = [
        (f"{emotion}{index}", emotion, str(index % speaker_count))
        for emotion, count in clip_counts.items()
        for index in range(count)
    ]
    return pd.DataFrame(rows, columns=["clip", "emotion", "speaker"])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Angry", "angry ", "", None, np.nan, pd.NA], ["angry"] * 2 + ["-"] * 4),
        (["joy", "Elation", "HAP"], ["happy"] * 3),
        ([0, 1, 2, None], ["0", "1", "2", "-"]),
        (["1.0", 1, "1,0", -1.0, "0.0"], ["1", "1", "1", "-1", "0"]),
        (["01", "1", "02"], ["01", "01", "02"]),
        ([*range(28)] * 3, [*map(str, range(28))] * 3),
        (pd.Categorical(["Sad", None]), ["sad", "-"]),
        ([None, None], ["-", "-"]),
        ([], []),
    ],
)
def test_parse_emotions_normalises_labels(values, expected):
    assert parse_values(parse_emotions, values) == expected


@pytest.mark.parametrize(
    "values", [[1, 2.5, 3], ["3,25", "4"], [1e-7, 1.0], [*range(0, 100, 7)], [*range(100)] * 5]
)
def test_parse_emotions_rejects_continuous_ratings(values):
    with pytest.raises(SercoreError, match="continuous"):
        parse_values(parse_emotions, values)


@pytest.mark.parametrize(
    "typo", ["nuetral", "hapy", "angery", "sadnes", "sda", "neutrel", "contemp"]
)
def test_parse_emotions_reports_row_of_typo(typo):
    with pytest.raises(SercoreError, match=f"Row 48 of mine.csv: emotion is '{typo}', .* typo"):
        parse_values(parse_emotions, [*COMMON_LABELS, typo])


@pytest.mark.parametrize(
    "label",
    ["mad", "bad", "unhappy", "tearful", "hungry", "content", "neg", "type_b", "angry2", "other"],
)
def test_parse_emotions_accepts_similar_class_names(label):
    assert parse_values(parse_emotions, [*COMMON_LABELS, label])[-1] == label


@pytest.mark.parametrize("parser", [parse_emotions, parse_speakers, parse_splits])
@pytest.mark.parametrize("value", ["#REF!", "#DIV/0!", "#NAME?", "#¡VALOR!", "Err:502", "####"])
def test_parsers_report_row_of_spreadsheet_error(parser, value):
    with pytest.raises(SercoreError, match=r"Row 1 of mine.csv: .* spreadsheet error"):
        parse_values(parser, ["", value])


@given(
    st.lists(
        st.tuples(
            st.integers(0, 120), st.sampled_from(["{}", "{:03}", "{}.0", "{},00", " {:02} "])
        ),
        min_size=1,
    )
)
def test_parse_speakers_unifies_equal_numbers(spellings):
    speakers = parse_values(
        parse_speakers, [template.format(number) for number, template in spellings]
    )
    assert [int(speaker) for speaker in speakers] == [number for number, _ in spellings]
    assert len(set(speakers)) == len({number for number, _ in spellings})


def test_parse_speakers_keeps_ids_as_strings():
    ids = ["01", "NA", "Nan", "1e3", "1000", "#1", "1.5", "12345678901234567", "12345678901234568"]
    assert parse_values(parse_speakers, ids) == ids
    assert parse_values(parse_speakers, [7.0, np.nan, 8.0]) == ["7", "-", "8"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Train", "training", "train_set", " TRAIN "], ["train"] * 4),
        (["dev", "devel", "Development", "val", "valid", "Validation"], ["dev"] * 6),
        (["Test1", "test 2", "testing", "", "n/a", None], ["test"] * 3 + ["-"] * 3),
        (["train", "dev", "eval"], ["train", "dev", "test"]),
        (["train", "eval", "test"], ["train", "dev", "test"]),
    ],
)
def test_parse_splits_normalises_names(values, expected):
    assert parse_values(parse_splits, values) == expected


@pytest.mark.parametrize("value", ["trian", "1", "eval", "train/test"])
def test_parse_splits_reports_row_of_unknown_name(value):
    with pytest.raises(SercoreError, match=f"Row 2 of mine.csv: split is '{value}'"):
        parse_values(parse_splits, ["dev", "test", value])


def test_rare_class_exclusion_drops_five_iemocap_clips(capsys):
    counts = {"fru": 1849, "neu": 1708, "ang": 1103, "sad": 1084, "exc": 1041, "hap": 595}
    clips = make_clips(counts | {"sur": 107, "fea": 40, "oth": 3, "dis": 2, None: 2507})
    assert set(clips.drop(exclude_rare_classes(clips).index).emotion) == {"oth", "dis"}
    messages = capsys.readouterr().err
    assert "'oth' (3 clips, such as oth0)" in messages
    assert "'dis' (2 clips, such as dis0)" in messages


@pytest.mark.parametrize(
    "counts", [{"a": 1, "b": 1}, {"a": 3, "b": 6, "c": 6}, {"a": 30, "b": 9, "c": 9, "d": 9}]
)
def test_rare_class_exclusion_keeps_small_balanced_corpus(counts):
    assert len(exclude_rare_classes(make_clips(counts, speaker_count=2))) == sum(counts.values())


@pytest.mark.parametrize(
    ("column", "default", "cause"),
    [
        ("speaker", None, "too few speakers"),
        ("split", "train", "too few clips in the train split"),
        ("split", np.nan, "too few clips in the train split"),
        ("corpus", "first", "too few clips in first"),
    ],
)
def test_rare_class_exclusion_checks_speakers_split_and_corpus(capsys, column, default, cause):
    clips = make_clips({"a": 30, "b": 30, "c": 30})
    if default:
        clips[column] = pd.Series(default, clips.index, dtype=str)
    clips.loc[61:, column] = "test"
    assert set(exclude_rare_classes(clips).emotion) == {"a", "b"}
    assert cause in capsys.readouterr().err


@given(st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 30), min_size=1))
def test_rare_class_exclusion_is_idempotent_and_keeps_classes_of_ten_clips(counts):
    retained = exclude_rare_classes(make_clips(counts))
    assert set(retained.emotion) >= {emotion for emotion, count in counts.items() if count >= 10}
    assert exclude_rare_classes(retained).equals(retained)
