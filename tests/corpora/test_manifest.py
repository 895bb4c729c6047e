"""User-supplied manifests and emotion directories, in the formats that spreadsheets export."""

import csv
import json
import unicodedata
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import soundfile
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, load_corpus
from sercore.audio import read_audio
from sercore.cli import main
from sercore.corpora import spreadsheets
from sercore.corpora.clarity import has_clarity
from sercore.corpora.splits import make_speaker_folds, split_by_clarity
from tests.corpora.test_loading import write_audio_files

EXPECTED_ROWS = [["wav/a b", "angry", "01"], ["wav/c", "-", "NA"], ["wav/é", "sad", "NA"]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_audio_files(
        tmp_path_factory.mktemp("corpus"), "wav/a b.wav", "wav/c.wav", "wav/é.wav"
    )


def load_manifest(directory, text):
    (directory / "mine.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_corpus(directory / "mine.csv")


def get_labels(clips):
    return clips[["clip", "emotion", "speaker"]].fillna("-").to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "path,emotion,speaker\nwav/a b.wav,angry,01\nwav/c.wav,,NA\nwav/é.wav,sad,NA\n",
        "\ufeffsep=;\r\nMy study, spring;;;\r\n\r\nSpeaker ID;Note;Label; File name\r\n"
        "01;x, y;ANG;WAV\\A B.WAV\r\n;;;\r\nNA;;n/a;./wav/c.wav\r\nna ;;SAD;wav/é.wav",
        '"path"\t"emotion"\t"speaker"\nwav/a b.wav\tAnger\t01\n\nwav/c.wav\t\tNA\n'
        + unicodedata.normalize("NFD", "wav/é.wav\tsadness\tNA\nwav/c.wav\t\tNA\n"),
    ],
)
def test_manifest_tolerates_formatting_variants(directory, text):
    assert get_labels(load_manifest(directory, text)) == EXPECTED_ROWS


def test_workbook_reads_the_sheet_with_the_header(directory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the recordings"])
    sheet = workbook.create_sheet()
    for row in [["Labels"], [], [None, "Path", "Emotion", "Speaker"]]:
        sheet.append(row)
    for clip, emotion, speaker in EXPECTED_ROWS:
        sheet.append([None, f"{clip}.wav", emotion, speaker])
    workbook.save(directory / "mine.XLSX")
    assert get_labels(load_corpus(directory / "mine.XLSX")) == EXPECTED_ROWS
    workbook.copy_worksheet(sheet)
    workbook.save(directory / "mine.XLSX")
    with pytest.raises(SercoreError, match="2 sheets"):
        load_corpus(directory / "mine.XLSX")


def test_placeholder_speaker_is_missing_and_unlisted_file_is_reported(tmp_path, capsys):
    write_audio_files(tmp_path, "a/1.wav", "b/1.wav", "c/1.wav")
    clips = load_manifest(tmp_path, "path,emotion,speaker\na/1.wav,sad,Unknown\nb/1.wav,calm,NA")
    assert clips.speaker.isna().tolist() == [True, False]
    assert "c/1.wav: mine.csv does not list it" in capsys.readouterr().err


def test_user_directory_takes_precedence_over_published_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio_files(tmp_path / "IEMOCAP", "sad/1.wav", "sad/2.wav", "calm/03a01Wa.wav")
    assert load_corpus("IEMOCAP").emotion.tolist() == ["calm", "sad", "sad"]
    with pytest.raises(
        SercoreError, match="is angry in EmoDB, but its directory is named after calm"
    ):
        load_corpus("IEMOCAP/calm")


def test_has_clarity_rejects_constant_or_sparse_values(synthetic):
    assert has_clarity(synthetic)
    assert not has_clarity(synthetic.assign(clarity=1.0))
    assert not has_clarity(synthetic.assign(clarity=synthetic.clarity[::2]))


@given(
    delimiter=st.sampled_from(",;\t"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.permutations(range(4)),
    speaker=st.text('01NAna,;"=é \t', min_size=1, max_size=6).map(str.strip).filter(bool),
)
def test_manifest_is_invariant_to_dialect_and_column_order(
    directory, delimiter, line_ending, quoting, order, speaker
):
    rows = [["path", "emotion", "speaker", "clarity"], ["wav/c.wav", "sad", speaker, "0,5"]]
    with (directory / "any.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator=line_ending, quoting=quoting)
        writer.writerows([row[column] for column in order] for row in rows)
    clips = load_corpus(directory / "any.csv")
    assert (get_labels(clips), clips.clarity[0]) == ([["wav/c", "sad", speaker]], 0.5)


@pytest.mark.parametrize(
    "text",
    [
        "path,speaker,Votes Anger,votes_sad\nwav/c.wav,1,2.0E+00,1\nwav/é.wav,1,1,1\n"
        "wav/a b.wav,1,,3\n",
        "path,speaker,rater,emotion\nwav/c.wav,1,x,ang\nwav/c.wav,1,y,Angry\nwav/c.wav,1,z,sad\n"
        "wav/é.wav,1,x,angry\nwav/é.wav,1,y,sad\nwav/é.wav,1,z,\n"
        + "".join(f"wav/a b.wav,1,{rater},sad\n" for rater in "xyzz"),
    ],
)
def test_votes_are_read_from_counts_or_rater_rows(directory, text):
    clips = load_manifest(directory, text)
    assert clips[["votes_angry", "votes_sad"]].to_numpy().tolist() == [[2, 1], [1, 1], [0, 3]]
    assert clips.emotion.fillna("tie").tolist() == ["angry", "tie", "sad"]
    assert clips.clarity.tolist() == pytest.approx([2 / 3, 1 / 2, 1])


def test_segments_are_extracted_exactly_and_clip_table_round_trips(tmp_path, capsys):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 70 * 16000).astype("float32")
    soundfile.write(tmp_path / "talk.wav", samples, 16000, "FLOAT")
    text = "path;emotion;speaker;start;end\n" + "".join(
        f"talk.wav;sad;1;{span}\n" for span in ["1,5;2", "0:30;1:05.5", "69;70,1", "68;", "69;80"]
    )
    clips = load_manifest(tmp_path, text)
    for path, (start, end) in zip(
        clips.path, [(1.5, 2), (30, 65.5), (69, 70), (68, 70)], strict=True
    ):
        np.testing.assert_array_equal(
            read_audio(path)[0], samples[int(start * 16000) : int(end * 16000)]
        )
    assert "talk.wav: it ends after the recording" in capsys.readouterr().err
    pd.testing.assert_frame_equal(
        load_manifest(tmp_path, clips.to_csv()).drop(columns="path"), clips.drop(columns="path")
    )


@pytest.mark.parametrize(
    ("headings", "times"),
    [
        ("Start (seconds),End (seconds)", "0.01,0.09"),
        ("start [ms],end [ms]", "10,90"),
        ("Onset in milliseconds,Offset in milliseconds", "10.0,90.0"),
        ("StartTime,EndTime", "00:00:00.010,00:00:00.090"),
        ("Begin Time - hh:mm:ss.ms,End Time - msec", "00:00:00.010,90"),
        ("Begin Time - ss.msec,End Time - ss.msec", "0.01,0.09"),
        ("tmin,tmax", "0.01,0.09"),
        ("start_date,segment_start,segment_end", "2024-01-02,0.01,0.09"),
        ("onset,start,end", "5,0.01,0.09"),
    ],
)
def test_time_headings_are_read_in_their_unit(directory, headings, times):
    clips = load_manifest(directory, f"path,emotion,{headings}\nwav/c.wav,sad,{times}")
    assert clips["clip"].tolist() == ["wav/c@0.010-0.090"]
    assert clips.duration[0] == pytest.approx(0.08)


def test_repeated_rows_merge_despite_row_ids_and_rater_timestamps(directory):
    assert len(load_manifest(directory, "id,path,emotion\n1,wav/c.wav,sad\n2,wav/c.wav,sad")) == 1
    clips = load_manifest(
        directory,
        "path,rater,emotion,rt\nwav/c.wav,x,sad,1\nwav/c.wav,y,sad,2\nwav/c.wav,y,calm,2\n"
        "wav/c.wav,,sad,3\nwav/c.wav,,sad,4",
    )
    assert clips[["votes_sad", "votes_calm"]].to_numpy().tolist() == [[3.5, 0.5]]


@pytest.mark.parametrize(
    "heading", ["total", "Sum", "count", "n", "(all)", "total_count", "sad_pct", "gesamt"]
)
def test_vote_summary_columns_are_ignored(directory, heading):
    clips = load_manifest(
        directory,
        f"path,votes_sad_count,votes_tired,votes {heading}\n"
        "wav/c.wav,2,1,3\nwav/é.wav,0,4,4\nwav/a b.wav,3,0,3",
    )
    assert clips.filter(like="votes_").columns.tolist() == ["votes_sad", "votes_tired"]
    assert clips.emotion.tolist() == ["sad", "tired", "sad"]
    assert clips.clarity.tolist() == pytest.approx([2 / 3, 1, 1])


@pytest.mark.parametrize("heading", ["Split", "Split_Set", "partition"])
def test_split_column_is_normalised(directory, heading):
    text = (
        "path,emotion,set,{}\nwav/c.wav,sad,A,Training\nwav/é.wav,sad,B,Test1\nwav/a b.wav,sad,B,"
    )
    assert load_manifest(directory, text.format(heading)).split.fillna("-").tolist() == [
        "train",
        "test",
        "-",
    ]


def test_joined_manifests_unify_speakers_and_synonyms_and_log_dropped_classes(tmp_path, capsys):
    write_audio_files(tmp_path, *(f"{name}/{index}.wav" for name in "ab" for index in range(4)))
    (tmp_path / "a.csv").write_text(
        "path,emotion,speaker,split\na/0.wav,joy,1.0,train\na/1.wav,sad,2,Test\n"
        "a/2.wav,calm,2,test\na/3.wav,calm,2,test"
    )
    (tmp_path / "b.csv").write_text(
        "path,emotion,speaker\nb/0.wav,happy,01\nb/1.wav,sad,02\nb/2.wav,sad,3\nb/3.wav,bored,3"
    )
    clips = load_corpus([tmp_path / "a.csv", tmp_path / "b.csv"])
    assert clips.emotion.tolist() == ["happy", "sad", "happy", "sad", "sad"]
    assert clips.speaker.tolist() == ["01", "02", "01", "02", "3"]
    assert clips.split[:2].tolist() == ["train", "test"]
    (message,) = capsys.readouterr().err.splitlines()
    assert message.endswith("calm (2), bored (1).")


def test_corrections_use_corpus_spelling_of_class(directory):
    load_manifest(directory, "path,emotion\nwav/c.wav,01\nwav/é.wav,happy\nwav/a b.wav,sad")
    (directory / "corrections.csv").write_text("clip,emotion\nwav/a b,elation\nwav/é,1.0", "utf-8")
    clips = load_corpus(directory / "mine.csv", corrections=directory / "corrections.csv")
    assert clips.emotion.tolist() == ["01", "01", "happy"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("s01/1 s02/1", "numbered like speakers"),
        ("1/a 2/a", "numbered like speakers"),
        ("Ann/sad1 Ann/angry2 Ben/sad3", "file names in its directory Ann"),
        ("s01_angry/1 s02_angry/1 s03_sad/1", "join an emotion"),
        ("OAF_angry/1 OAF_Sad/1 neutral/1", "join an emotion"),
        ("train/1 test/1", "directory test is a split"),
        ("angry/1 sad/1 Validation/1", "directory Validation is a split"),
        ("train/s01/1 test/s02/1", "no level"),
    ],
)
def test_non_class_directories_are_rejected(tmp_path, names, cause):
    write_audio_files(tmp_path, *(f"{name}.wav" for name in names.split()))
    with pytest.raises(SercoreError, match=f"{cause}.* manifest .* path, emotion, speaker"):
        load_corpus(tmp_path)


@pytest.mark.parametrize(
    "classes", ["0 1 2", "freude wut", "cold_anger hot_anger", "01_angry 02_sad", "angry not_angry"]
)
def test_directories_may_name_unknown_classes(tmp_path, classes):
    write_audio_files(tmp_path, *(f"{name}/1.wav" for name in classes.split()))
    assert load_corpus(tmp_path).emotion.tolist() == classes.split()


def test_files_without_audio_extension_are_counted(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SercoreError, match=r"no audio\. Skipped 1 file .*\.txt"):
        load_corpus(tmp_path)
    assert len(load_corpus(write_audio_files(tmp_path, "sad/1.wav"))) == 1
    assert "Skipped 1 file without an audio extension: '.txt' (1)" in capsys.readouterr().err


def test_split_is_read_from_parent_directories(tmp_path):
    write_audio_files(tmp_path, "Test/sad/1.wav", "train/sad/1.wav", "val/angry/1.wav", "notes.wav")
    assert load_corpus(tmp_path).split.tolist() == ["test", "train", "dev"]


def test_unlabelled_rows_are_in_d2_of_every_fold(synthetic, tmp_path):
    rows = synthetic.assign(emotion=synthetic.emotion.where(synthetic.speaker > "04"))
    clips = load_manifest(tmp_path, rows.to_csv())
    for fold in make_speaker_folds(clips):
        assert set(clips["clip"][clips.emotion.isna()]) <= set(split_by_clarity(fold).d2["clip"])
        assert len(fold.test)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "no header row"),
        (b"path,emotion,speaker\nwav/c.wav,sad,Ren\xe9", "UTF-8"),
        ("path,speaker\nwav/c.wav,1", "no column named emotion"),
        ("path,emotion,Emotion\nwav/c.wav,sad,sad", "two columns named emotion"),
        ("path,emotion,speaker\n", "no clips"),
        ("path,emotion,speaker\nwav/c.wav,sad,1,2", "Row 2 .* more cells"),
        ("path,emotion,speaker\n\n,sad,1", "Row 3 .* no path"),
        ("path,emotion,speaker\nb.wav,sad,1", "b.wav: it is not a file"),
        ("path,emotion,speaker\nwav/c.wav,sad,1\n./wav/c.wav,sad,2", "more than one speaker"),
        ("path,emotion,speaker\nwav/c.wav,sad,1\nwav/c.wav,calm,1", "add a rater column"),
        ("path,emotion,start,end\nwav/c.wav,sad,2,1", "ends before it starts"),
        ("path;emotion;start;end\nwav/c.wav;sad;1.000,5;", "Row 2 .* start is '1.000,5'"),
        ("path,emotion,clarity\nwav/c.wav,sad,85", "not from 0 to 1"),
        ("path,emotion,offset,duration\nwav/c.wav,sad,1,1", "no column named start"),
        (
            'path\temotion\ttext\nwav/c.wav\tsad\t"Oh\nwav/é.wav\tsad\tNo\n',
            "Row 2 .* unclosed quote",
        ),
        ("path,votes_sad\nwav/c.wav,0.5", "not a count"),
        ("path,emotion\nwav/c.wav,sad\n\nwav/é.wav,#REF!", "Row 4 .* spreadsheet error"),
        ("path,emotion\nwav/c.wav,nuetral\nwav/é.wav,neutral", "Row 2 .* typo of 'neutral'"),
        ("path,emotion,split\nwav/c.wav,sad,spare", "Row 2 .* split is 'spare'"),
        ("path,emotion,split\nwav/c.wav,sad,train\nwav/c.wav,sad,test", "more than one split"),
        ("path,emotion,von,bis\nwav/c.wav,sad,1,2\nwav/c.wav,sad,3,4", "Row 3 .* another von"),
        ("path,emotion,rater,at\nwav/c.wav,sad,x,0:01\nwav/c.wav,calm,x,0:05", "another at"),
        ("path,emotion,start_frame,end_frame\nwav/c.wav,sad,1,2", "start_frame and end_frame"),
        ("path;emotion;start ms;end ms\nwav/c.wav;sad;0;1.500", "thousands separator"),
    ],
)
def test_invalid_manifest_is_rejected_with_cause(directory, text, cause):
    with pytest.raises(SercoreError, match=cause):
        load_manifest(directory, text)


def test_manifest_over_size_limits_is_rejected(directory, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_ROWS", 5)
    monkeypatch.setattr(spreadsheets, "MAX_BYTES", 10_000)
    with pytest.raises(SercoreError, match="limit of 5 rows"):
        load_manifest(directory, "path,emotion\n" + "wav/c.wav,sad\n" * 5)
    with pytest.raises(SercoreError, match="larger than the limit"):
        load_manifest(directory, " " * 10_001)
    with zipfile.ZipFile(directory / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 10**6)
    with pytest.raises(SercoreError, match="decompresses to more than"):
        load_corpus(directory / "big.xlsx")


def test_inspect_summarises_emotion_directories_and_writes_manifest(tmp_path):
    corpus = write_audio_files(
        tmp_path / "mine", "train/Anger/1.wav", "train/tired/1.wav", "test/sad/1.flac", "x.wav"
    )
    (corpus / "test/sad/copy.wav").write_bytes((corpus / "train/Anger/1.wav").read_bytes())
    (corpus / "test/sad/empty.wav").touch()
    soundfile.write(corpus / "test/sad/1.wav", np.pad(np.ones(800), 8000), 16000)
    table = tmp_path / "clips.csv"
    result = CliRunner().invoke(main, ["inspect", str(corpus), "--json", "--table", str(table)])
    summary = json.loads(result.stdout)
    assert (summary["clips"], summary["speakers"]) == (5, 0)
    assert summary["emotions"] == {"sad": 3, "angry": 1, "tired": 1}
    assert summary["duplicates"] == [["test/sad/copy", "train/Anger/1"]]
    assert summary["clipped"] == summary["mostly_silent"] == ["test/sad/1.wav"]
    assert summary["skipped"] == [
        {"path": str(corpus / "test/sad/empty.wav"), "reason": "it is empty"},
        {"path": str(corpus / "x.wav"), "reason": "it is not in an emotion directory"},
    ]
    assert load_corpus(table).path.tolist() == load_corpus(corpus).path.tolist()
    assert (
        "File exists"
        in CliRunner().invoke(main, ["inspect", str(corpus), "--table", str(table)]).stderr
    )
    assert "clips.csv does not list it" in CliRunner().invoke(main, ["inspect", str(table)]).stdout
