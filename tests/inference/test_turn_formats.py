"""Reading and validation of given turns, and writing of timelines."""

import sys
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import example, given
from hypothesis import strategies as st

from sercore import SercoreError, format_timeline
from sercore.inference.inputs import Turn, parse_audio
from sercore.inference.turns import assign_turns, read_turns
from sercore.tables import format_csv

SHORT_TEXTGRID = """File type = "ooTextFile"
Object class = "TextGrid"

0
5
<exists>
2
"TextTier"
"events"
0
5
1
1.5
"cough"
"IntervalTier"
"Zoë"
0
5
3
0
6.25e-05
""
6.25e-05
2
"see ""item [1]"" here"
2
5
"ja"
"""
RTTM_LINE = "SPEAKER {} {} {} {} <NA> <NA> {} <NA> <NA>\n"
SPEAKERS = st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1).map("{}!".format)


@pytest.fixture(autouse=True)
def _write_recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/call.1.wav", "a/talk.wav", "b/talk.wav"):
        Path(name).parent.mkdir(exist_ok=True)
        soundfile.write(name, np.zeros((40000, 2)), 8000)


def load_turns(name, text, paths=("a/talk.wav",), encoding="utf-8"):
    if name.endswith("TextGrid"):
        pytest.importorskip("praatio")
    Path(name).write_text(text, encoding=encoding)
    return [recording.turns for recording in assign_turns(parse_audio(list(paths)), name)]


def make_labels(rows):
    table = pd.DataFrame(rows, columns=["start", "end", "speaker"])
    return table.assign(predicted="sad", p_sad=0.9, ambiguous=False)


@st.composite
def draw_turns(draw):
    milliseconds = draw(st.sets(st.integers(0, 4 * 3600_000), min_size=2, max_size=10))
    times = [value / 1000 for value in sorted(milliseconds)]
    speakers = st.sampled_from(draw(st.lists(SPEAKERS, min_size=1, max_size=3)))
    return [
        (start, end, draw(speakers)) for start, end in zip(times[::2], times[1::2], strict=False)
    ]


@pytest.mark.parametrize("suffix", ["csv", "TextGrid", "srt"])
@given(rows=draw_turns())
@example(rows=[(0.0, 1.0, 'item [1]: "x" xmin = -1'), (1.0, 2.0, "=1+1"), (3.0, 4.0, "<b>{\\an8}")])
def test_turns_survive_round_trip(tmp_path_factory, suffix, rows):
    path, labels = tmp_path_factory.getbasetemp() / f"turns.{suffix}", make_labels(rows)
    if suffix == "TextGrid":
        pytest.importorskip("praatio")
    is_csv = suffix == "csv"
    text = format_csv(labels, index=False) if is_csv else format_timeline(labels, suffix.lower())
    path.write_text(text, encoding="utf-8")
    if suffix != "srt":
        actual = read_turns(path)[["start", "end", "speaker"]]
        assert [*actual.itertuples(index=False, name=None)] == rows
        return
    with av.open(path, format="srt") as container:
        cues = [(p.pts, p.pts + p.duration, bytes(p).decode()) for p in container.demux() if p.size]
    markup = str.maketrans("<>{}\\", "\uff1c\uff1e\uff5b\uff5d\uff3c")
    assert cues == [
        (round(1000 * start), round(1000 * end), f"{speaker.translate(markup)}: sad")
        for start, end, speaker in rows
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
def test_textgrid_is_read_in_each_praat_encoding(encoding):
    text = "\ufeff" * (encoding == "utf-16-be") + SHORT_TEXTGRID.replace("\n", "\r\n").rstrip()
    assert load_turns("turns.TextGrid", text, encoding=encoding) == [
        (Turn(6.25e-05, 2, None, "Zoë", 'see "item [1]" here'), Turn(2, 5, None, "Zoë", "ja"))
    ]


def test_labels_of_speaker_tier_are_speakers():
    (turns,) = load_turns("turns.TextGrid", SHORT_TEXTGRID.replace("Zoë", "Speaker"))
    assert turns[1] == Turn(2, 5, None, "ja")


def test_textgrid_has_tier_per_channel_and_blank_pauses():
    pytest.importorskip("praatio")
    labels = make_labels([(0, 1, ""), (1, 3, ""), (0.5, 2, "")]).drop(columns="speaker")
    labels = labels.assign(
        channel=[1, 1, 2], p_sad=[np.nan, 1, 0.5], ambiguous=[False, False, True]
    )
    assert load_turns("turns.TextGrid", format_timeline(labels, "textgrid")) == [
        (Turn(0.5, 2, 1, "", "sad (ambiguous)"), Turn(1, 3, 0, "", "sad"))
    ]
    with pytest.raises(SercoreError, match="overlap"):
        format_timeline(labels.assign(channel=1), "textgrid")
    with pytest.raises(SercoreError, match="one recording"):
        format_timeline(labels.assign(path=[*"abb"]), "srt")


def test_only_textgrids_require_praatio(monkeypatch):
    monkeypatch.setitem(sys.modules, "praatio.utilities", None)
    labels = make_labels([(0, 1, "Ann\n\nLee")])
    assert format_timeline(labels, "srt").endswith("\nAnn Lee: sad\n\n")
    with pytest.raises(SercoreError, match="pip install praatio"):
        format_timeline(labels, "textgrid")


def test_table_takes_manifest_headings_and_times():
    text = "Speaker ID;Onset (ms);End\n007;500;0:01,5\nB;1000;\n"
    assert load_turns("turns.csv", text) == [(Turn(0.5, 1.5, None, "007"), Turn(1, 5, None, "B"))]


def test_rttm_is_matched_to_recordings_by_name():
    fields = [
        ("call.1", 1, 0.1, 0.2, "A"),
        ("call.1", 1, 0.299, 1, "A"),
        ("talk", 0, 1, 4.05, "A"),
        ("talk", 1, 1, 1, "B"),
        ("absent", 1, 70, 1, "A"),
    ]
    text = ";; comment\n" + "".join(RTTM_LINE.format(*line) for line in fields)
    assert load_turns("turns.rttm", text, ["a/talk.wav", "a/call.1.wav"]) == [
        (Turn(1, 5.05, 0, "A"), Turn(1, 2, 1, "B")),
        (Turn(0.1, 0.3, None, "A"), Turn(0.299, 1.299, None, "A")),
    ]
    with pytest.raises(SercoreError, match="'talk' is ambiguous"):
        load_turns("turns.rttm", text, ["a/talk.wav", "b/talk.wav"])


def test_table_paths_are_relative_to_table():
    paths = ["a/talk.wav", "b/talk.wav"]
    assert load_turns("b/turns.csv", "path,start,end\ntalk.wav,1,2\n", paths) == [(), (Turn(1, 2),)]
    with pytest.raises(SercoreError, match="without a path"):
        load_turns("turns.csv", "start,end\n1,2\n", paths)
    with pytest.raises(SercoreError, match="names none of the recordings"):
        load_turns("turns.csv", "path,start,end\nother.wav,1,2\n", paths)


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("csv", "start,end\n1,2\n4,6\n", r"Row 3 .* past the end of a/talk.wav at 5.00 s"),
        ("csv", "start,end\n2,1\n", "Row 2 .* ends before it starts"),
        ("csv", "start,end\n-1,1\n", "start is '-1'"),
        ("csv", "start,end,speaker\n2,4,A\n0,3,A\n0,3,B\n", "Row 2 .* overlaps .* 'A'"),
        ("csv", "start,end\n0,3\n1,2\n", "Row 3 .* overlaps"),
        ("csv", "start,end,channel\n0,3,3\n", "the recording has 2"),
        ("csv", "start,end,channel\n0,3,0\n", "not an integer from 1"),
        ("csv", "start,end\n", "has no turns"),
        ("csv", "from,to\n1,2\n", "no header row with start"),
        ("rttm", "SPEAKER talk 1 0.5\n", "Row 1 .* has 4 fields"),
        ("rttm", RTTM_LINE.format("talk", 1, 1, -1, "A"), "duration is '-1'"),
        ("rttm", "", "has no turns"),
        ("TextGrid", "", "not a complete TextGrid"),
        ("TextGrid", SHORT_TEXTGRID[:-6], "truncated"),
        ("TextGrid", SHORT_TEXTGRID.replace('"\n2\n5', '"\n1\n5'), "Row 3 of tier 2 .* overlaps"),
        ("TextGrid", SHORT_TEXTGRID.replace('"\n2\n5', '"\n5\n3'), "ends before it starts"),
        ("TextGrid", SHORT_TEXTGRID.replace('"\n2\n5', '"\n-2\n5'), "negative time"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_turns_raise(suffix, text, message):
    with pytest.raises(SercoreError, match=message):
        load_turns(f"turns.{suffix}", text)
