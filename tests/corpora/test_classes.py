"""`classes`, `label_source` and the metadata columns."""

import numpy as np
import pandas as pd
import pytest

from sercore import SercoreError, load_corpus
from sercore.corpora import compute_fingerprint
from sercore.corpora.manifest import write_manifest
from sercore.methods.paper_sets import select_paper_clips
from tests.miniatures import make_iemocap

ROWS = pd.DataFrame(
    [
        ("happy", 2, 0, 1, 0),
        ("excited", 1, 1, 0, 1),
        ("sad", 1, 1, 2, 0),
        ("sad", 0, 0, 3, 0),
        ("angry", 0, 0, 0, 3),
        (None, 0, 0, 1, 1),
        (None, 1, 0, 1, 0),
    ],
    columns=["emotion", "votes_happy", "votes_excited", "votes_sad", "votes_angry"],
)


@pytest.fixture
def write_corpus(synthetic, tmp_path):
    def write_rows(rows, name="corpus", offset=0):
        paths = synthetic.path[offset : offset + len(rows)].to_numpy()
        rows.assign(path=paths, speaker=name).to_csv(tmp_path / f"{name}.csv", index=False)
        return tmp_path / f"{name}.csv"

    return write_rows


def list_labels(clips):
    return clips.emotion.fillna("-").tolist()


def test_merged_class_sums_votes_and_derives_clarity_again(write_corpus):
    clips = load_corpus(write_corpus(ROWS), classes=" Hap+EXC, sadness")
    assert list_labels(clips) == ["happy", "happy", "sad", "sad", "-"]
    assert clips.votes_happy.tolist() == [2, 2, 2, 0, 1]
    assert "votes_excited" not in clips
    np.testing.assert_allclose(clips.clarity, [2 / 3, 2 / 3, 0.5, 1, 0.5])


def test_merging_keeps_clarity_column_of_manifest(write_corpus):
    clips = load_corpus(write_corpus(ROWS.assign(clarity=0.9)), classes=["happy+excited", "sad"])
    assert set(clips.clarity) == {0.9}


def test_plurality_leaves_ties_unlabelled_and_replaces_clarity(write_corpus):
    clips = load_corpus(write_corpus(ROWS.assign(clarity=0.9)), label_source="plurality")
    assert list_labels(clips) == ["happy", "-", "sad", "sad", "angry", "-", "-"]
    np.testing.assert_allclose(clips.clarity, [2 / 3, 1 / 3, 0.5, 1, 1, 0.5, 0.5])


def test_plurality_is_taken_after_merging(write_corpus):
    clips = load_corpus(write_corpus(ROWS), classes="happy+excited,sad", label_source="plurality")
    assert list_labels(clips) == ["happy", "happy", "-", "sad", "-"]


def test_corrections_override_plurality_and_are_merged(write_corpus, tmp_path):
    path, corrections = write_corpus(ROWS), tmp_path / "corrections.csv"
    corrections.write_text(f"clip,emotion\n{load_corpus(path)['clip'][3]},excited\n")
    clips = load_corpus(
        path, corrections=corrections, classes="happy+excited,angry", label_source="plurality"
    )
    assert list_labels(clips) == ["happy", "happy", "happy", "angry"]


def test_class_of_one_joined_corpus_is_merged_into_shared_class(write_corpus):
    second = write_corpus(pd.DataFrame({"emotion": ["happy", "sad"]}), "second", offset=10)
    clips = load_corpus([write_corpus(ROWS[:4]), second], classes="happy+excited,sad")
    assert list_labels(clips) == ["happy", "happy", "sad", "sad", "happy", "sad"]


def test_four_classes_of_iemocap_match_selection_of_mcil_paper(synthetic, tmp_path):
    directory = make_iemocap(tmp_path, synthetic)
    for path in directory.rglob("EmoEvaluation/Ses*impro01.txt"):
        path.write_text(path.read_text().replace("hap", "exc").replace("Happiness", "Excited"))
    clips = load_corpus(directory, classes="angry,happy+excited,neutral,sad")
    expected = select_paper_clips(load_corpus(directory), corpus="iemocap", paper="mcil")
    columns = ["clip", "emotion", "votes_happy", "clarity"]
    assert "excited" in set(load_corpus(directory).emotion)
    pd.testing.assert_frame_equal(
        clips.dropna(subset="emotion")[columns].reset_index(drop=True), expected[columns]
    )


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("happy,tired", "Unknown class 'tired'. Choose from: happy, sad, angry, excited"),
        ("happy+excited", "at least 2 classes"),
        ("happy,joy", "'happy' more than once"),
        ("happy,,sad", "empty name"),
        ("", "empty name"),
    ],
)
def test_invalid_classes_are_refused(write_corpus, classes, message):
    with pytest.raises(SercoreError, match=message):
        load_corpus(write_corpus(ROWS), classes=classes)


def test_plurality_requires_votes(write_corpus):
    with pytest.raises(SercoreError, match="requires listeners' votes"):
        load_corpus(write_corpus(ROWS[["emotion"]]), label_source="plurality")


def test_extra_columns_are_metadata_outside_fingerprint(write_corpus, tmp_path):
    expected = compute_fingerprint(load_corpus(write_corpus(ROWS)))
    clips = load_corpus(write_corpus(ROWS.assign(**{"Age group": [*"aabbcc", ""]})))
    assert compute_fingerprint(clips) == expected
    write_manifest(clips, tmp_path / "copy.csv")
    for table in (clips, load_corpus(tmp_path / "copy.csv")):
        assert table.filter(like="meta_").fillna("-").to_dict("list") == {
            "meta_age_group": [*"aabbcc-"]
        }
