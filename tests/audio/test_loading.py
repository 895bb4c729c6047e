import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import soxr

from sercore import audio
from sercore.errors import AudioError
from tests.recordings import AUDIO_FORMATS, write_audio

UNCOMMON_FORMATS = [
    ("8.wav", 8000, 1, "PCM_U8", 1),
    ("mu.wav", 8000, 1, "ULAW", 1),
    ("64.wav", 32000, 3, "DOUBLE", 1),
]
TIME = np.arange(3 * 16000) / 16000
TONE = (0.4 * np.sin(2 * np.pi * 440 * TIME) * np.sin(np.pi * TIME) ** 2).astype("float32")


@pytest.mark.parametrize("audio_format", AUDIO_FORMATS + UNCOMMON_FORMATS, ids=str)
def test_format_decodes_to_same_waveform_and_rejects_truncation(tmp_path, audio_format):
    path = write_audio(tmp_path / audio_format[0], TONE, *audio_format[1:])
    waveform = audio.load_audio(path, sample_rate=16000) / audio_format[-1]
    assert len(waveform) == pytest.approx(len(TONE), abs=400)
    assert np.std(waveform[:47000] - TONE[:47000]) < 0.02
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(AudioError, match="truncated"):
        audio.read_audio(path)


def test_file_without_declared_length_is_fully_decoded(tmp_path):
    piped = bytearray(write_audio(tmp_path / "a.wav", TONE, 16000, 1, "PCM_16").read_bytes())
    piped[4:8] = piped[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(piped)
    noisy = np.r_[np.zeros(16000), np.random.default_rng(0).normal(0, 0.1, 32000)]
    soundfile.write(tmp_path / "a.mp3", noisy, 16000)
    frames = (tmp_path / "a.mp3").read_bytes()
    (tmp_path / "a.mp3").write_bytes(frames[frames.index(frames[:2], 4) :])
    with av.open(str(tmp_path / "a.webm"), "w", options={"live": "1"}) as file:
        stream = file.add_stream("libopus", rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONE[np.newaxis], format="flt", layout="mono")
        frame.rate, frame.pts = 16000, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    for path in tmp_path.iterdir():
        assert len(audio.load_audio(path, sample_rate=16000)) / 16000 == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not audio"),
        (b"ffconcat version 1.0\nfile valid.wav\n", "not audio"),
        (b"RIFF\x24\0\0\0WAVEfm", "truncated or damaged"),
        ((np.zeros(0), 16000), "no samples"),
        ((np.r_[TONE, np.nan], 16000), "NaN"),
        ((np.zeros((10, 33)), 16000), "33 channels"),
        ((TONE, 1), "rate of 1 Hz"),
        ((np.zeros(601 * 4000), 4000), "limit of 10 minutes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_file_and_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    soundfile.write("valid.wav", TONE, 16000)
    if isinstance(content, bytes):
        (tmp_path / "invalid.wav").write_bytes(content)
    else:
        soundfile.write("invalid.wav", *content, "FLOAT")
    with pytest.raises(AudioError, match=rf"invalid\.wav: .*{cause}"):
        audio.read_audio("invalid.wav")


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_recording_is_resampled_in_bounded_memory(tmp_path):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 96000 * 120).astype("float32")
    soundfile.write(path := tmp_path / "long.wav", np.column_stack([samples] * 2), 96000, "FLOAT")
    expected = soxr.resample(samples, 96000, 16000)
    np.testing.assert_allclose(audio.load_audio(path, sample_rate=16000), expected, atol=1e-6)
    assert (
        measure_peak_bytes(lambda: audio.load_audio(path, sample_rate=16000)) < samples.nbytes / 2
    )


def test_recording_over_duration_limit_is_rejected_before_decoding(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "day.flac", "w", 4000, 1) as file:
        for _ in range(241):
            file.write(np.zeros(60 * 4000, "int16"))

    def assert_rejected():
        with pytest.raises(AudioError, match="limit of 240 minutes"):
            audio.load_audio(path, sample_rate=16000)

    assert measure_peak_bytes(assert_rejected) < 1e6
