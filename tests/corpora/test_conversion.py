"""`sercore inspect` on other layouts: patterns, column maps, label maps and written manifests."""

import csv
import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sercore import SercoreError, load_corpus
from sercore.corpora import paths as path_resolution
from sercore.corpora.patterns import match_pattern
from tests.cli.helpers import invoke_command
from tests.corpora.test_loading import write_audio_files


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_corpus(names, table=None):
    """Write the space-separated audio `names` under corpus/, and `table` as corpus/data.csv."""
    write_audio_files(Path("corpus"), *names.split())
    if table:
        Path("corpus/data.csv").write_text(table, encoding="utf-8")


def run_inspect(arguments):
    result = invoke_command("inspect", *shlex.split(arguments))
    assert result.exit_code == 0, result.output
    return result


def convert_corpus(arguments):
    run_inspect(f"{arguments} --table manifest.csv")
    return load_corpus("manifest.csv")


def get_rows(clips, *columns):
    return [" ".join(row) for row in clips[[*columns]].astype(str).fillna("-").to_numpy()]


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("{speaker}_{emotion}_{take}.wav", "a/s1_sad_2.WAV", "s1 sad 2"),
        ("{speaker}/{emotion}/{}", "root/0011/Angry/0011_3.flac", "0011 Angry"),
        ("{speaker}\\{emotion}{take}", "DC/sa01.wav", "DC sa 01"),
        ("{speaker:2}{text:3}{emotion:1}{}", "03a01Fa.wav", "03 a01 F"),
        ("./{speaker}/{speaker}_{emotion}", "Ann_B/Ann_B_sad.wav", "Ann_B sad"),
        ("({emotion}) [{{{Speaker ID}}}]+", "(sad) [{v1.2}]+.wav", "sad v1.2"),
        ("café-{emotion}", "cafe\u0301-sad.wav", "sad"),
    ],
)
def test_pattern_extracts_fields(pattern, path, expected):
    assert match_pattern(pattern, pd.Series([path])).to_numpy().tolist() == [expected.split()]


@given(
    st.lists(
        st.tuples(
            st.text("aB01é", min_size=1, max_size=5),
            st.text("_- .+([$|{}", min_size=1, max_size=2) | st.just("/"),
            st.sampled_from(["named", "anonymous", "fixed"]),
        ),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from(["", "outer/", "a_b/c/"]),
    st.sampled_from(["", ".wav"]),
)
def test_pattern_inverts_string_formatting(parts, parent, extension):
    pattern, path, expected = "x", f"{parent}x", {}
    for index, (value, separator, kind) in enumerate(parts):
        field = {"named": f"f{index}", "anonymous": "", "fixed": f"f{index}:{len(value)}"}[kind]
        pattern += separator.replace("{", "{{").replace("}", "}}") + f"{{{field}}}"
        path += separator + value
        expected |= {f"f{index}": value} if field else {}
    fields = match_pattern(pattern + extension, pd.Series([f"{path}.wav", "other.wav"]))
    assert fields.to_dict("index") == {0: expected}


@given(st.text("{}:!/\\.(a1_ ", max_size=12))
def test_arbitrary_pattern_matches_or_raises_sercore_error(pattern):
    try:
        assert match_pattern(pattern, pd.Series(["a/a_1.wav"])).index.tolist() == [0]
    except SercoreError as error:
        assert "pattern" in str(error) or "brace" in str(error) or "field" in str(error)


def test_ambiguous_and_unmatched_names_are_reported():
    write_corpus("Ann_Lee_sad_1.wav Ben_sad_1.wav x.wav y.wav")
    result = run_inspect("corpus --pattern {speaker}_{emotion}_{}")
    assert "Ann_Lee_sad_1.wav is read as speaker=Ann, emotion=Lee" in result.stderr
    assert result.stdout.count("does not match the pattern") == 1


@pytest.mark.parametrize(
    "template",
    [
        "{speaker}_{emotion}_{take}.wav",
        "{speaker}/{emotion}{take}.wav",
        "{speaker}_{emotion}/{take}.wav",
        "my audio/{speaker}_{emotion}/{speaker}_word{take}_{emotion}.flac",
        "{take}-{emotion}-{speaker}.wav",
    ],
)
def test_layout_error_shows_command_that_writes_manifest(template):
    labels = [(speaker, emotion) for speaker in ("s01", "s02") for emotion in ("angry", "sad")]
    names = [
        template.format(speaker=speaker, emotion=emotion, take=take)
        for take, (speaker, emotion) in enumerate(labels)
    ]
    with pytest.raises(SercoreError) as error:
        load_corpus(write_audio_files(Path("my corpus"), *names))
    (command,) = (line for line in str(error.value).splitlines() if "sercore inspect" in line)
    run_inspect(command.removeprefix("  sercore inspect"))
    assert get_rows(load_corpus("manifest.csv"), "speaker", "emotion") == [*map(" ".join, labels)]


def test_table_error_shows_command_that_maps_path_column():
    table = "file_id\temotion\traw_text\tspeaker_id\nb.wav\tanger\tA, b, c, d, e\t  EB0\n"
    write_corpus("samples/b.wav", table)
    command = invoke_command("inspect", "corpus/data.csv").stderr.splitlines()[-1]
    output = run_inspect(command.removeprefix("  sercore inspect")).stdout
    assert "Columns used: emotion, speaker=speaker_id, path=file_id\n" in output
    assert "Columns ignored: raw_text\n" in output
    clips = load_corpus("manifest.csv")
    assert get_rows(clips, "clip", "speaker", "emotion") == ["samples/b EB0 angry"]


def test_column_map_builds_paths_and_replaces_or_unsets_columns():
    write_corpus(
        "train/dia0_utt01.wav dev/dia0_utt01.wav",
        "Utterance,Speaker,Emotion,Sentiment,Dialogue ID,Turn,StartTime,EndTime,votes_total\n"
        '=1+1,Ross,joy,positive,0,1,"00:16:16,059","00:16:21,731",3',
    )
    arguments = (
        "corpus/data.csv --column 'path=train/dia{Dialogue ID}_utt{Turn:2}' --column start=,end= "
        "--column emotion=Sentiment --column text=utterance --pattern {split}/{}"
    )
    assert json.loads(run_inspect(f"{arguments} --json").stdout)["columns"] == {
        "used": {
            "path": "train/dia{dialogue_id}_utt{turn}",
            "speaker": "speaker",
            "emotion": "sentiment",
            "text": "utterance",
            "split": "{split}",
        },
        "ignored": ["emotion", "starttime", "endtime", "votes_total"],
    }
    clips = convert_corpus(arguments)
    assert get_rows(clips, "emotion", "meta_emotion", "split", "text") == [
        "positive joy train =1+1"
    ]
    with Path("manifest.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["text"] == "'=1+1"


@pytest.mark.parametrize(
    ("headings", "values"),
    [
        ("von,bis", "1.00E-02,9.00E-002"),
        ("von (ms),bis [ms]", "1.00E+01,90"),
        ("tmax,tmin", ".01,.09"),
    ],
)
def test_mapped_times_keep_their_unit(headings, values):
    write_corpus("a.wav", f"filename,label,{headings},clarity,fold\na,sad,{values},1.0E+00,2.0E+00")
    start, end = headings.split(",")
    clips = convert_corpus(f"corpus/data.csv --column 'start={start},end={end},path=filename'")
    assert get_rows(clips, "clip", "clarity", "fold") == ["a@0.010-0.090 1.0 2"]


@pytest.mark.parametrize(
    ("labels", "option", "expected"),
    [
        ("exc Excited happy", "excited=happy", "happy happy happy"),
        ("excited sad happy", "EXC=joy", "happy sad happy"),
        ("elation joy happy", "elation=excited", "excited happy happy"),
        ("elation joy happy", "happy=positive,joy=calm", "positive calm positive"),
        ("0 1 2", "0=1,1=0,2=", "1 0 -"),
        ("nuetral neutral xxx", "nuetral=neutral,xxx=other", "neutral neutral other"),
    ],
)
def test_relabel_maps_each_label_once(labels, option, expected):
    rows = "".join(f"{index},{label}\n" for index, label in enumerate(labels.split()))
    write_corpus("0.wav 1.wav 2.wav", f"path,emotion\n{rows}")
    clips = convert_corpus(f"corpus/data.csv --relabel {option}")
    assert get_rows(clips, "emotion") == expected.split()


def test_relabel_merges_votes():
    write_corpus("a.wav", "path,emotion,votes_happy,votes_excited,votes_sad\na,excited,1,2,1")
    clips = convert_corpus("corpus/data.csv --relabel excited=happy")
    assert get_rows(clips, "emotion", "votes_happy", "clarity") == ["happy 3 0.75"]
    assert "votes_excited" not in clips


def test_relabel_precedes_joining():
    write_corpus("a/excited/1.wav a/sad/1.wav b/happy/1.wav b/sad/1.wav")
    clips = convert_corpus("corpus/a corpus/b --relabel excited=happy")
    assert clips.emotion.tolist() == ["happy", "sad", "happy", "sad"]


def test_corrections_apply_to_manifest_at_any_location():
    write_corpus("s1_sad.wav s2_sad.wav")
    Path("corrections.csv").write_text("clip,emotion\ns2_sad,anger")
    clips = convert_corpus("corpus --pattern {speaker}_{emotion} --corrections corrections.csv")
    assert get_rows(clips, "clip", "emotion") == ["s1_sad sad", "s2_sad angry"]
    pd.testing.assert_frame_equal(load_corpus("manifest.csv", corrections="corrections.csv"), clips)


@pytest.mark.parametrize("table", ["corpus/out.csv", "new/directory/out.tsv", "link/out.csv"])
def test_written_manifest_gives_same_clips_and_is_never_overwritten(table):
    write_corpus(
        "=a.wav x/b@1.wav x/b@1.flac c\\d.wav",
        "path,emotion,speaker,start,end,text,note\n"
        '=a,sad,01,0,0.06,"@x\ty, ""z""",-1\n=a,sad,01,0.02,,,+\n'
        "x/b@1.wav,,NA,,,,\nx/b@1.flac,sad,NA,,,,\nc\\d.wav,sad,2,,,,\n./ e.wav,sad,2,,,,",
    )
    write_audio_files(Path("corpus"), " e.wav")
    Path("deep/target").mkdir(parents=True)
    Path("link").symlink_to("deep/target")
    run_inspect(f"corpus/data.csv --table {table}")
    expected, content = load_corpus("corpus/data.csv"), Path(table).read_bytes()
    assert len(expected) == 6
    expected["clip"] = expected["clip"].str.strip()  # Cells lose their outer spaces.
    for path in {Path(table), Path(table).resolve()}:
        pd.testing.assert_frame_equal(load_corpus(path), expected)
    assert "File exists" in invoke_command("inspect", "corpus/x", "--table", table).stderr
    assert Path(table).read_bytes() == content


def test_rows_copied_by_hand_do_not_share_an_id():
    write_corpus("a.wav b.wav c.wav", "path,emotion,source_clip\na,sad,x\nb,calm,x\nc,sad,y")
    assert load_corpus("corpus/data.csv")["clip"].tolist() == ["a", "b", "y"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("corpus --pattern {speaker}-{emotion}", "matches none of 1 files, such as s1_sad.wav"),
        ("corpus --pattern {speaker", "unbalanced braces"),
        ("corpus --pattern {emotion:d}", "The field 'emotion'"),
        ("corpus --pattern {path}", "{path} is reserved"),
        ("corpus --pattern {split}_{emotion}", "s1_sad.wav of"),
        ("corpus --pattern {}_{emotion} --relabel mad=angry", "The labels are: sad."),
        ("corpus --column path=id", "corpus is a directory"),
        ("missing --pattern {}", "missing is neither"),
        ("corpus/data.csv --column id=path", "COLUMN=HEADING"),
        ("corpus/data.csv --column path", "KEY=VALUE"),
        ("corpus/data.csv --column path=", "requires a heading"),
        ("corpus/data.csv --column path={}", "must name a heading"),
        ("corpus/data.csv --column path=id,path=mood", "more than one value"),
        ("corpus/data.csv --column path=name", "Its headings are: id, mood."),
        ("corpus/data.csv --column path=id,emotion=label", "Its columns are: id, mood."),
        ("corpus/data.csv --column path=id", "--column emotion=HEADING"),
        ("corpus/data.csv --column path=mood,emotion=id", "no usable clip"),
        ("corpus --pattern {} --table out.xlsx", ".csv or .tsv"),
    ],
)
def test_invalid_description_is_rejected_and_writes_nothing(arguments, cause):
    write_corpus("s1_sad.wav", "id,mood\ns1_sad,sad")
    result = invoke_command("inspect", "--table", "out.csv", *arguments.split())
    assert result.exit_code == 1
    assert cause in result.stderr
    assert not [*Path().glob("out.*")]


def test_partial_paths_resolve_with_one_scan(monkeypatch):
    cells = ["a", "B.1", "c.wav", "y\\d", "z/d.wav", "../outside/e", "f"]
    table = "path,emotion\n" + "".join(f"{cell},sad\n" for cell in cells)
    write_corpus("a.wav x/a.wav x/b.1.flac x/c.wav x/y/d.wav x/z/d.wav f/f.wav", table)
    write_audio_files(Path("outside"), "e.wav")
    Path("corpus/a.txt").touch()
    scanned_directories, list_directory = [], path_resolution.list_directory

    def record_scan(directory, **options):
        scanned_directories.append(directory)
        return list_directory(directory, **options)

    monkeypatch.setattr(path_resolution, "list_directory", record_scan)
    assert load_corpus("corpus/data.csv")["clip"].tolist() == [
        *(f"corpus/{name}" for name in ["a", "x/b.1", "x/c", "x/y/d", "x/z/d"]),
        "outside/e",
        "corpus/f/f",
    ]
    assert len(scanned_directories) == 1


@pytest.mark.parametrize("names", ["a.flac a.wav", "x/a.wav y/a.wav"])
def test_ambiguous_path_names_its_candidates(names):
    write_corpus(names, "path,emotion\na,sad")
    with pytest.raises(SercoreError, match=f"Row 2 .* 2 files: {names.replace(' ', ', ')}"):
        load_corpus("corpus/data.csv")


def test_missing_file_does_not_resolve_to_file_of_another_row(capsys):
    write_corpus("x/a.wav", "path,emotion\na.wav,sad\nx/a.wav,calm")
    assert load_corpus("corpus/data.csv").emotion.tolist() == ["calm"]
    assert "corpus/a.wav: it is not a file" in capsys.readouterr().err


def test_common_cause_is_reported_once(capsys):
    names = [f"{index}.wav" for index in range(12)]
    write_corpus(" ".join(names), "path,emotion\n" + "".join(f"{name},sad\n" for name in names))
    for index, name in enumerate(names):
        path = Path("corpus", name)
        path.write_bytes(path.read_bytes()[: 1000 + index])
    with pytest.raises(SercoreError, match="12 files") as error:
        load_corpus("corpus/data.csv")
    assert (str(error.value) + capsys.readouterr().err).count("truncated") == 1
    assert invoke_command("inspect", "corpus/data.csv").output.count("truncated") == 1
    write_corpus("0.wav")
    assert len(load_corpus("corpus/data.csv")) == 1
    assert capsys.readouterr().err.count("truncated") == 1
    assert run_inspect("corpus/data.csv").stdout.count("truncated") == 11


def test_subset_of_directory_is_reported_in_one_line(capsys):
    write_corpus("0.wav 1.wav 2.wav 3.wav", "path,emotion\n0.wav,sad")
    load_corpus("corpus/data.csv")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Skipped 3 files, such as ")
    assert run_inspect("corpus/data.csv").stdout.count("does not list it") == 1
    assert len(json.loads(run_inspect("corpus/data.csv --json").stdout)["skipped"]) == 3
