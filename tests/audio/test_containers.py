"""Decoding of containers: multiple tracks, timestamps, truncation and downmixing."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from sercore import audio
from sercore.audio import SAMPLE_RATE, mixing
from sercore.audio.files import list_directory
from sercore.errors import AudioError
from tests.recordings import write_audio


def make_tone(seconds, rate=SAMPLE_RATE, frequency=440):
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * frequency * time)).astype("float32")


def make_noise(sample_count, seed=0):
    return np.random.default_rng(seed).uniform(-0.4, 0.4, sample_count).astype("float32")


def find_intervals(path):
    """Return the start and end of each sound in `path`, in seconds."""
    waveform = audio.load_audio(path, sample_rate=SAMPLE_RATE)
    is_loud = (
        np.maximum.reduceat(np.abs(waveform), np.arange(0, len(waveform), SAMPLE_RATE // 100))
        > 0.05
    )
    return np.flatnonzero(np.diff(np.r_[False, is_loud, False])) / 100


def write_tracks(path, tracks, codec="pcm_s16le", retime=lambda seconds: seconds, **options):
    """Write tracks of `(samples, rate, start_seconds)`.

    `retime` maps each packet's timestamp, and drops the packet if it returns None.
    """
    with av.open(str(path), "w", **options) as container:
        streams = [container.add_stream(codec, rate=rate, layout="mono") for _, rate, _ in tracks]
        container.start_encoding()
        for stream, (samples, rate, start_seconds) in zip(streams, tracks, strict=True):
            packets = []
            for start in range(0, len(samples), rate // 50):
                chunk = samples[np.newaxis, start : start + rate // 50]
                frame = av.AudioFrame.from_ndarray(chunk, format="flt", layout="mono")
                frame.rate, frame.time_base = rate, Fraction(1, rate)
                frame.pts = start + round(start_seconds * rate)
                packets += stream.encode(frame)
            for packet in [*packets, *stream.encode(None)]:
                if (seconds := retime(packet.pts * packet.time_base)) is not None:
                    packet.pts = packet.dts = round(seconds / packet.time_base)
                    container.mux(packet)
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.mka", "pcm_s16le"), ("a.mp4", "aac")])
def test_tracks_are_mixed_at_their_start_times_and_rates(tmp_path, name, codec):
    tracks = [(make_tone(1, 8000), 8000, 0), (make_tone(1, 48000), 48000, 2.5)]
    path = write_tracks(tmp_path / name, [*tracks, (make_tone(0.5), SAMPLE_RATE, 1.5)], codec)
    assert find_intervals(path) == pytest.approx([0, 1, 1.5, 2, 2.5, 3.5], abs=0.04)
    assert audio.read_audio(path)[1] == 48000


def test_undecodable_track_is_skipped_with_warning(tmp_path, capsys):
    tracks = [(make_tone(1), SAMPLE_RATE, 0), (make_tone(1), SAMPLE_RATE, 2)]
    path = write_tracks(tmp_path / "a.mka", tracks)
    path.write_bytes(path.read_bytes().replace(b"A_PCM", b"A_XYZ", 1))
    assert find_intervals(path) == pytest.approx([2, 3], abs=0.02)
    assert f"Skipped audio track 1 of {path}" in capsys.readouterr().err


def test_truncated_multitrack_file_raises(tmp_path):
    path = write_tracks(tmp_path / "a.mka", [(make_tone(3), SAMPLE_RATE, 0)] * 2)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(AudioError, match="truncated"):
        audio.read_audio(path)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.webm", "libopus", {}),
        ("a.webm", "libopus", {"live": "1"}),
        ("a.mka", "pcm_u8", {}),
        ("a.opus", "libopus", {"page_duration": "20000"}),
    ],
)
def test_packet_gaps_are_filled_with_silence(tmp_path, name, codec, options):
    def drop_packets(seconds):
        return None if 1 <= seconds < 2 or 2.5 <= seconds < 5 else seconds

    tracks = [(make_tone(6, 48000), 48000, 0)]
    path = write_tracks(tmp_path / name, tracks, codec, drop_packets, options=options)
    assert find_intervals(path) == pytest.approx([0, 1, 2, 2.5, 5, 6], abs=0.05)


@pytest.mark.parametrize("jump_seconds", [3601, 10**7])
def test_timestamp_discontinuity_adds_no_silence(tmp_path, jump_seconds):
    samples = make_noise(2 * SAMPLE_RATE)
    path = write_tracks(
        tmp_path / "a.mka",
        [(samples, SAMPLE_RATE, 0)],
        "pcm_f32le",
        lambda seconds: seconds + jump_seconds * (seconds >= 1),
    )
    np.testing.assert_array_equal(audio.read_audio(path)[0], samples)


@pytest.mark.parametrize(("shift_ms", "packet_count"), [(-900, 50), (-900, 1), (20_000, 1)])
def test_backward_or_corrupt_timestamp_leaves_samples_unchanged(tmp_path, shift_ms, packet_count):
    samples = make_noise(2 * SAMPLE_RATE)
    path = write_tracks(
        tmp_path / "a.mka", [(samples, SAMPLE_RATE, 0)], "pcm_f32le", options={"live": "1"}
    )
    # Muxers reject such timestamps, so each block's 16-bit field is edited in place.
    content = bytearray(path.read_bytes())
    for packet in samples.reshape(100, -1)[50 : 50 + packet_count]:
        index = content.index(packet.tobytes()) - 3
        timestamp = int.from_bytes(content[index : index + 2], signed=True) + shift_ms
        content[index : index + 2] = timestamp.to_bytes(2, signed=True)
    path.write_bytes(content)
    np.testing.assert_array_equal(audio.read_audio(path)[0], samples)


def encode_ogg(samples, rate, subtype):
    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype, format="OGG")
    return buffer.getvalue()


def test_chained_ogg_decodes_every_link(tmp_path):
    flac = write_tracks(
        tmp_path / "flac.oga", [(np.pad(make_tone(1), (0, SAMPLE_RATE)), SAMPLE_RATE, 0)], "flac"
    )
    links = [
        encode_ogg(np.pad(make_tone(1, 8000), (0, 8000)), 8000, "VORBIS"),
        flac.read_bytes(),
        encode_ogg(np.column_stack([make_tone(1, 48000)] * 2), 48000, "OPUS"),
    ]
    (path := tmp_path / "a.ogg").write_bytes(b"".join(links) + b"TAG" + bytes(125))
    assert find_intervals(path) == pytest.approx([0, 1, 2, 3, 4, 5], abs=0.02)
    path.write_bytes(b"".join(links)[:-10])
    with pytest.raises(AudioError, match="truncated"):
        audio.read_audio(path)


def test_sample_rate_change_within_track_preserves_duration(tmp_path):
    parts = [
        write_tracks(tmp_path / f"{rate}.aac", [(make_tone(2, rate), rate, 0)], "aac").read_bytes()
        for rate in (SAMPLE_RATE, 48000)
    ]
    (path := tmp_path / "a.aac").write_bytes(b"".join(parts))
    assert len(audio.load_audio(path, sample_rate=SAMPLE_RATE)) / SAMPLE_RATE == pytest.approx(
        4, abs=0.2
    )


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_ogg_accepts_missing_end_flag_and_rejects_missing_page(tmp_path, subtype):
    content = encode_ogg(make_noise(8 * SAMPLE_RATE), SAMPLE_RATE, subtype)
    (path := tmp_path / "a.ogg").write_bytes(content)
    expected = audio.read_audio(path)[0]
    path.write_bytes(content.rpartition(b"OggS")[0])
    actual = audio.read_audio(path)[0]
    assert len(actual) > 6 * SAMPLE_RATE
    np.testing.assert_array_equal(actual, expected[: len(actual)])
    pages = content.split(b"OggS")
    for replacement in [[], [pages[5][:-50] + bytes(50)]]:
        path.write_bytes(b"OggS".join(pages[:5] + replacement + pages[6:]))
        with pytest.raises(AudioError, match="damaged at byte"):
            audio.read_audio(path)


@pytest.mark.parametrize(("name", "field"), [("a.wav", slice(40, 44)), ("a.flac", slice(22, 26))])
def test_zero_length_in_header_is_ignored(tmp_path, name, field):
    soundfile.write(path := tmp_path / name, make_noise(SAMPLE_RATE), SAMPLE_RATE)
    expected, content = audio.read_audio(path)[0], bytearray(path.read_bytes())
    content[field] = bytes(4)
    path.write_bytes(content)
    np.testing.assert_array_equal(audio.read_audio(path)[0], expected)


@pytest.mark.parametrize("subtype", ["PCM_16", "ULAW"])
@pytest.mark.parametrize("file_format", ["RF64", "W64", "NIST", "AU", "CAF", "WAV", "AIFF"])
def test_truncation_by_10_ms_raises(tmp_path, file_format, subtype):
    samples = np.column_stack([make_noise(SAMPLE_RATE)] * 2)
    soundfile.write(path := tmp_path / "a", samples, SAMPLE_RATE, subtype, format=file_format)
    assert len(audio.read_audio(path)[0]) == SAMPLE_RATE
    path.write_bytes(path.read_bytes()[:-640])
    with pytest.raises(AudioError, match="truncated"):
        audio.read_audio(path)


@pytest.mark.parametrize(
    ("name", "codec", "declares_length"),
    [
        ("a.mpga", "mp3/libmp3lame", True),
        ("a.weba", "webm/libopus", True),
        ("a.avi", "avi/pcm_s16le", True),
        ("a.wmv", "asf/wmav2", True),
        ("a.flv", "flv/aac", True),
        ("a.wv", "wv/wavpack", True),
        ("a.ts", "mpegts/aac", False),
        ("a.mpg", "mpeg/mp2", False),
        ("a.ac3", "ac3/ac3", False),
    ],
)
def test_uncommon_extensions_are_listed_and_decoded(tmp_path, name, codec, declares_length):
    path = write_audio(tmp_path / name, np.pad(make_tone(1), SAMPLE_RATE), 48000, 1, codec)
    assert list_directory(tmp_path).audio_files == [path]
    assert find_intervals(path) == pytest.approx([1, 2], abs=0.07)
    if declares_length:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(AudioError, match="truncated"):
            audio.read_audio(path)


@pytest.mark.parametrize(
    ("file_format", "codec", "declares_length"),
    [
        ("wav", "g722", True),
        ("wav", "adpcm_yamaha", True),
        ("wav", "pcm_s64le", True),
        ("w64", "adpcm_yamaha", True),
        ("sox", "pcm_s32le", True),
        ("voc", "pcm_s16le", False),
        ("ircam", "pcm_s16le", False),
        ("nut", "pcm_s16le", False),
    ],
)
def test_formats_that_libsndfile_does_not_read_use_ffmpeg(
    tmp_path, file_format, codec, declares_length
):
    tracks = [(np.pad(make_tone(1), SAMPLE_RATE), SAMPLE_RATE, 0)]
    path = write_tracks(tmp_path / "a", tracks, codec, format=file_format)
    assert find_intervals(path) == pytest.approx([1, 2], abs=0.03)
    if declares_length:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(AudioError, match="truncated"):
            audio.read_audio(path)


@pytest.mark.parametrize(
    "trailer", [bytes(5000), b"APETAGEX" + bytes(5000), b"TAG" + bytes(125)], ids=len
)
@pytest.mark.parametrize("name", ["a.mp3", "a.ogg"])
def test_trailing_tag_or_padding_is_ignored_unless_audio_is_lost(tmp_path, name, trailer):
    path, samples = tmp_path / name, make_noise(4 * SAMPLE_RATE)
    if name == "a.mp3":
        content = write_tracks(path, [(samples, SAMPLE_RATE, 0)], "libmp3lame").read_bytes()
    else:
        content = encode_ogg(samples, SAMPLE_RATE, "OPUS").rpartition(b"OggS")[0]
    path.write_bytes(content)
    expected = audio.read_audio(path)[0]
    path.write_bytes(content + trailer)
    np.testing.assert_array_equal(audio.read_audio(path)[0][: len(expected)], expected)
    third = len(content) // 3
    for remainder in (trailer, bytes(third) + content[2 * third :]):
        path.write_bytes(content[:third] + remainder)
        with pytest.raises(AudioError, match="truncated"):
            audio.read_audio(path)


def test_concatenated_mp3_files_are_read_in_order(tmp_path):
    tracks = [(np.pad(make_tone(1), (0, SAMPLE_RATE)), SAMPLE_RATE, 0)]
    path = write_tracks(tmp_path / "a.mp3", tracks, "libmp3lame")
    path.write_bytes(path.read_bytes() * 2)
    assert find_intervals(path) == pytest.approx([0, 1, 2.1, 3.1], abs=0.1)


def test_list_directory_skips_only_hidden_files(tmp_path):
    for name in ["b/c.WAV", "b/notes.txt", "b/._c.wav", "a.m3u8", ".git/d.wav", ".DS_Store"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert list_directory(tmp_path) == (
        [tmp_path / "b/c.WAV"],
        [tmp_path / "a.m3u8", tmp_path / "b/notes.txt"],
    )


def test_playlist_is_rejected(tmp_path):
    write_audio(tmp_path / "a.ts", make_tone(1), 48000, 1, "mpegts/aac")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/a.ts\n#EXT-X-ENDLIST\n"
    (tmp_path / "a.m3u8").write_text(playlist)
    with pytest.raises(AudioError, match="not audio"):
        audio.read_audio(tmp_path / "a.m3u8")


@pytest.mark.parametrize("signs", [(1, -1), (1, -1, -1, 1)])
def test_downmix_restores_inverted_channels_across_blocks(tmp_path, signs):
    samples = np.r_[np.zeros(3 * SAMPLE_RATE, "float32"), make_noise(2 * mixing.BLOCK_FRAMES + 5)]
    samples[10 * SAMPLE_RATE : 15 * SAMPLE_RATE] = 0
    soundfile.write(path := tmp_path / "a.wav", np.outer(samples, signs), SAMPLE_RATE, "FLOAT")
    np.testing.assert_allclose(audio.read_audio(path)[0], samples, atol=1e-7)


def test_downmix_polarity_follows_first_channel_at_any_gain():
    samples = make_noise(4 * SAMPLE_RATE)
    gains = [(0.5, -1.5), (1.5, -0.5), (1, 1), (0.5, -1.5)]
    blocks = [np.outer(samples, gain).astype("float32") for gain in gains]
    actual = np.concatenate([*mixing.downmix_channels(blocks, SAMPLE_RATE)])
    np.testing.assert_allclose(actual, np.tile(samples, 4), atol=1e-7)


@given(
    st.integers(2, 9), st.integers(2000, 5 * SAMPLE_RATE), st.floats(-0.5, 1), st.integers(0, 99)
)
def test_downmix_of_in_phase_channels_equals_mean_bitwise(
    channel_count, frame_count, leakage, seed
):
    frames = make_noise(frame_count * channel_count, seed).reshape(frame_count, channel_count)
    frames[:, 1:] += np.float32(leakage) * frames[:, :1]
    frames[:10] = -0.0
    actual = np.concatenate([*mixing.downmix_channels([frames], SAMPLE_RATE)])
    assert actual.tobytes() == frames.mean(axis=1).tobytes()


@given(st.sampled_from(["WAV", "RF64", "W64", "AIFF", "NIST", "CAF", "OGG"]), st.data())
def test_corrupt_header_raises_only_audio_error(tmp_path_factory, file_format, data):
    soundfile.write(buffer := io.BytesIO(), make_tone(0.2), SAMPLE_RATE, format=file_format)
    content = bytearray(buffer.getvalue())
    for index in data.draw(st.lists(st.integers(4, 120), max_size=4)):
        content[index] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "corrupt"
    path.write_bytes(content[: data.draw(st.none() | st.integers(1, 200))])
    try:
        assert np.isfinite(audio.read_audio(path)[0]).all()
    except AudioError as error:
        assert str(path) in str(error)
