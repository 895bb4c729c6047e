"""Turn segmentation, channel separation and given turns, on synthetic conversations."""

import io
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from matplotlib.figure import Figure

from benchmarks.conversations import add_noise, match_rows, reverberate, simulate_microphones
from sercore import Recogniser, SercoreError, plots
from sercore.audio import SAMPLE_RATE, vad
from sercore.audio.synthesis import SpeakingStyle, synthesise_utterance
from sercore.inference import channels
from sercore.inference.inputs import parse_audio
from sercore.inference.segmentation import find_turns
from tests.cli.helpers import invoke_command

MODEL = Path(__file__).parents[1] / "fixtures" / "format-2" / "model"
PAUSES = [0.15, 0.3, 0.2, 0.9, 0.15, 0.4, 0.25, 0.6]


@pytest.fixture(scope="module")
def utterances():
    """Return utterances of two alternating speakers, without silence at their ends."""
    rng, margin = np.random.default_rng(0), SAMPLE_RATE // 4
    return [
        synthesise_utterance(SpeakingStyle(tempo=-0.4), pitch=pitch, formant_scale=1, rng=rng)[
            margin:-margin
        ]
        for pitch in [110, 190] * 4
    ]


@pytest.fixture(scope="module")
def conversation(utterances):
    return join_turns(utterances, PAUSES)


@pytest.fixture(scope="module")
def model():
    return Recogniser.load(MODEL, device="cpu")


@pytest.fixture
def _detect_speech_everywhere(monkeypatch):
    """Replace the detector's network, which misses parts of synthetic speech."""
    monkeypatch.setattr(vad, "run_network", lambda window: np.ones(-(-len(window) // 512), "f4"))


def join_turns(utterances, pauses):
    """Return frames with alternate utterances on two channels, and the table of turns."""
    blocks, rows, offset = [], [], 0
    for index, (speech, pause) in enumerate(zip(utterances, pauses, strict=True)):
        blocks.append(np.zeros((len(speech) + int(pause * SAMPLE_RATE), 2), np.float32))
        blocks[-1][: len(speech), index % 2] = speech
        rows.append((offset / SAMPLE_RATE, (offset + len(speech)) / SAMPLE_RATE, "AB"[index % 2]))
        offset += len(blocks[-1])
    return np.concatenate(blocks), pd.DataFrame(rows, columns=["start", "end", "speaker"])


def assert_times_match(segments, turns, tolerance=0.15):
    np.testing.assert_allclose(
        np.divide(segments, SAMPLE_RATE), turns[["start", "end"]], atol=tolerance
    )


def find_channel_turns(frames):
    (recording,) = parse_audio((np.float32(frames), SAMPLE_RATE))
    return channels.find_channel_turns(recording, len(frames))


@pytest.mark.parametrize("snr_db", [None, 20])
@pytest.mark.usefixtures("_detect_speech_everywhere")
def test_each_turn_gets_one_segment(conversation, snr_db):
    frames, turns = conversation
    waveform = add_noise(frames.sum(axis=1), snr_db, np.random.default_rng(0))
    assert_times_match(find_turns(waveform), turns)


@pytest.mark.usefixtures("_detect_speech_everywhere")
def test_pause_within_utterance_does_not_split_it(utterances):
    pause = np.zeros(SAMPLE_RATE // 4, np.float32)
    hesitant = [np.insert(speech, len(speech) // 3, pause) for speech in utterances[:4]]
    frames, turns = join_turns(hesitant, [0.35, 0.35, 0.35, 0.1])
    assert_times_match(find_turns(frames.sum(axis=1)), turns)


@pytest.mark.usefixtures("_detect_speech_everywhere")
def test_speech_without_pauses_is_split_into_contiguous_segments(utterances):
    segments = np.array(find_turns(waveform := np.concatenate(utterances)))
    assert np.diff(segments).sum() > 0.98 * len(waveform)
    assert (segments[1:, 0] == segments[:-1, 1]).all()
    assert SAMPLE_RATE <= np.diff(segments).min() <= np.diff(segments).max() <= 8 * SAMPLE_RATE


@pytest.mark.parametrize("crosstalk_db", [-120, -25, -10])
def test_crosstalk_is_not_segmented_as_speech(conversation, crosstalk_db):
    frames, turns = conversation
    actual = find_channel_turns(
        simulate_microphones(frames, crosstalk_db, np.random.default_rng(0))
    )
    assert list(actual) == [0, 1]
    for channel, segments in actual.items():
        assert_times_match(segments, turns[channel::2], tolerance=0.3)


def test_speaker_with_one_turn_is_separated(conversation):
    frames, turns = conversation
    monologue = np.column_stack([np.tile(frames.sum(axis=1), 2), np.zeros(2 * len(frames))])
    reply = frames[int(turns.start[1] * SAMPLE_RATE) : int(turns.start[2] * SAMPLE_RATE)]
    recorded = simulate_microphones(np.vstack([reply, monologue]), -15, np.random.default_rng(0))
    assert len(find_channel_turns(recorded)[1]) == 1


def test_simultaneous_speakers_are_separated(utterances):
    rng = np.random.default_rng(1)
    faster = synthesise_utterance(SpeakingStyle(tempo=0.1), pitch=200, formant_scale=1.1, rng=rng)
    frames = np.column_stack([utterances[0], np.resize(faster, len(utterances[0]))])
    assert [len(turns) for turns in find_channel_turns(frames).values()] == [1, 1]


def test_duplicated_and_silent_channels_are_not_labelled(conversation):
    frames, turns = conversation
    actual = find_channel_turns(frames[:, [0, 0, 1, 1, 0]] * [0.5, 1, 1, -0.7, 0])
    assert list(actual) == [1, 2]
    assert_times_match(actual[2], turns[1::2])


@pytest.mark.parametrize("kind", ["delayed", "distant", "hiss", "knocks"])
def test_channels_without_second_speaker_are_not_separated(conversation, kind):
    mono, rng = conversation[0].sum(axis=1), np.random.default_rng(0)
    noise = rng.normal(0, 0.01, len(mono))
    second = {
        "delayed": np.roll(mono, 300),
        "distant": add_noise(reverberate(mono, rng), 15, rng) / 5,
        "hiss": noise,
        "knocks": noise * np.exp(-10 * (np.arange(len(mono)) / SAMPLE_RATE % 2)),
    }[kind]
    assert find_channel_turns(np.column_stack([mono, second])) == {}


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (0, 2)])
def test_channels_with_same_sound_give_mono_result(model, conversation, gains):
    mono = conversation[0].sum(axis=1)[: 6 * SAMPLE_RATE]
    expected, actual = (
        model.label(samples, sample_rate=SAMPLE_RATE, timeline=True)
        for samples in (mono, mono[:, np.newaxis] * gains)
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    assert list(actual)[-4:] == ["ambiguous", "start", "end", "channel"]
    assert actual.channel.isna().all()


def test_each_channel_gets_its_own_timeline(model, conversation, tmp_path):
    frames, turns = conversation
    soundfile.write(path := tmp_path / "call.wav", soxr.resample(frames, SAMPLE_RATE, 22050), 22050)
    labels = model.label(path)
    for channel in (1, 2):
        rows = labels[labels.channel == channel]
        assert rows.start.tolist() == [0, *rows.end[:-1]]
        matches = match_rows(turns[channel - 1 :: 2], rows[rows.predicted != "no speech"])
        assert matches.row.tolist() == [0, 1, 2, 3]
    assert model.predict_proba(path).shape == (1, 2)

    ax = Figure().subplots()
    plots.plot_timeline(labels, frames[:, 0], sample_rate=SAMPLE_RATE, ax=ax)
    assert [text.get_text() for text in ax.texts] == ["channel 1", "channel 2"]
    assert [patch.get_y() for patch in ax.patches] == [0.5] * 4 + [0] * 4


def test_short_recording_gets_one_row_per_track(model, conversation, tmp_path):
    frames = conversation[0][: 4 * SAMPLE_RATE]
    with av.open(path := tmp_path / "tracks.mka", "w") as container:
        streams = [container.add_stream("flac", rate, layout="mono") for rate in (16000, 44100)]
        for stream, track in zip(streams, frames.T, strict=True):
            samples = soxr.resample(track, SAMPLE_RATE, stream.cctx.rate)[np.newaxis]
            frame = av.AudioFrame.from_ndarray(samples, format="flt", layout="mono")
            frame.rate, frame.pts = stream.cctx.rate, 0
            container.mux(stream.encode(frame) + stream.encode(None))
    labels = model.label(path)
    assert labels[["start", "end", "channel"]].to_numpy().tolist() == [[0, 4, 1], [0, 4, 2]]
    expected = model.predict_proba(list(frames.T), sample_rate=SAMPLE_RATE)
    np.testing.assert_allclose(labels[["p_angry", "p_sad"]], expected, atol=0.05)


def test_memory_does_not_grow_with_channel_count(conversation, tmp_path, monkeypatch):
    monkeypatch.setattr(channels, "find_turns", lambda waveform: [(0, SAMPLE_RATE)])
    monkeypatch.setattr("sercore.audio.mixing.BLOCK_FRAMES", SAMPLE_RATE)
    frames = np.tile(conversation[0], (10, 1))
    frames = np.hstack([frames, np.roll(frames, 7000, axis=0), np.roll(frames, 19000, axis=0)])
    soundfile.write(path := tmp_path / "meeting.wav", frames, SAMPLE_RATE)
    tracemalloc.start()
    try:
        turns = channels.find_channel_turns(parse_audio(path)[0], len(frames))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(turns) >= 2
    assert peak_bytes < frames.nbytes / 3


def test_given_turns_are_labelled_like_separate_clips(model, conversation):
    frames, turns = conversation
    mono, given = frames.sum(axis=1), turns.iloc[[2, 0, 1]]
    pause = pd.DataFrame({"start": [turns.end[3]], "end": [turns.start[4]], "speaker": ["C"]})
    labels = model.label((mono, SAMPLE_RATE), segments=pd.concat([given, pause]))
    assert labels.speaker.tolist() == ["A", "A", "B", "C"]
    assert labels.start[:3].tolist() == given.start.tolist()
    assert labels.predicted[3] == "no speech"
    bounds = (given[["start", "end"]] * SAMPLE_RATE).round().astype(int).to_numpy()
    expected = model.predict_proba([(mono[start:stop], SAMPLE_RATE) for start, stop in bounds])
    np.testing.assert_allclose(labels[["p_angry", "p_sad"]][:3], expected, atol=1e-3)
    with pytest.raises(SercoreError, match="timeline must be None"):
        model.label((mono, SAMPLE_RATE), segments=given, timeline=True)


def test_given_turn_is_read_from_its_channel(model, conversation):
    frames, turns = conversation
    labels = model.label((frames, SAMPLE_RATE), segments=turns[:2].assign(channel=2))
    assert (labels.predicted == "no speech").tolist() == [True, False]


def test_predict_command_reads_and_writes_each_format(conversation, tmp_path, monkeypatch):
    praatio = pytest.importorskip("praatio.textgrid")
    monkeypatch.chdir(tmp_path)
    frames, turns = conversation
    soundfile.write("call.wav", frames, SAMPLE_RATE)
    soundfile.write("other.wav", frames[:SAMPLE_RATE], SAMPLE_RATE)
    given = turns[:2].assign(path="call.wav", speaker=["=Zoë", "01"])
    given.to_csv("turns.csv", index=False)
    command = ["predict", MODEL, "call.wav", "--segments", "turns.csv"]

    result = invoke_command(*command, "other.wav")
    assert pd.read_csv(io.StringIO(result.stdout), dtype=str).speaker.tolist() == ["'=Zoë", "01"]
    assert result.exit_code == 3
    assert "other.wav: the segments have no turn" in result.stderr

    Path("call.TextGrid").write_bytes(invoke_command(*command, "--format", "TextGrid").stdout_bytes)
    textgrid = praatio.openTextgrid("call.TextGrid", includeEmptyIntervals=False)
    assert textgrid.tierNames == ("=Zoë", "01")
    assert textgrid.maxTimestamp == pytest.approx(len(frames) / SAMPLE_RATE, abs=1e-4)
    assert invoke_command(*command[:3], "--format", "srt").stdout.count(" --> ") == len(turns)

    given.assign(end=[1, 99]).to_csv("turns.csv", index=False)
    for options, message in [
        ([], "is past the end of call.wav"),
        (["--whole"], "cannot be combined"),
        (["other.wav", "--format", "srt"], "describes one recording"),
    ]:
        result = invoke_command(*command, *options)
        assert result.exit_code in (1, 2)
        assert message in result.stderr
        assert not result.stdout
