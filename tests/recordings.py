"""Audio files in common formats, and a fake recogniser."""

import av
import numpy as np
import pandas as pd
import soundfile
import soxr

from sercore.utils.cache import hash_file

# File name, sample rate, channel count, codec and gain.
AUDIO_FORMATS = [
    ("a.WAV", 44100, 2, "PCM_24", 1),
    ("quiet.wav", 16000, 1, "FLOAT", 0.02),
    ("感情 é.wav", 96000, 6, "PCM_32", 1),
    ("a.flac", 22050, 1, "PCM_16", 1),
    ("a.aiff", 48000, 2, "PCM_16", 1),
    ("a.ogg", 44100, 2, "VORBIS", 1),
    ("a.opus", 48000, 1, "ogg/libopus", 1),
    ("a.mp3", 44100, 2, "MPEG_LAYER_III", 1),
    ("a.M4A", 48000, 1, "ipod/aac", 1),
    ("a.webm", 48000, 2, "webm/libopus", 1),
    ("from a browser.wav", 48000, 1, "webm/libopus", 1),
]


def write_audio(path, samples, rate, channel_count, codec, gain=1):
    """Write 16 kHz `samples`. `codec` is a libsndfile subtype, or an FFmpeg `format/codec`."""
    frames = np.tile(soxr.resample(samples * gain, 16000, rate), (channel_count, 1)).astype(
        "float32"
    )
    if "/" not in codec:
        soundfile.write(path, frames.T, rate, codec)
        return path
    container, encoder = codec.split("/")
    layout = ["mono", "stereo"][channel_count - 1]
    with av.open(str(path), "w", format=container) as file:
        stream = file.add_stream(encoder, rate=rate, layout=layout, bit_rate=128_000)
        for start in range(0, frames.shape[1], 1000):
            block = np.ascontiguousarray(frames[:, start : start + 1000])
            frame = av.AudioFrame.from_ndarray(block, format="fltp", layout=layout)
            frame.rate, frame.pts = rate, start
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


class FakeRecogniser:
    """Predicts sad for every file, and adds the file's hash so that tests can identify it."""

    def label(self, path, on_error):
        row = {"path": path, "predicted": "sad", "p_happy": 0.1, "p_sad": 0.9, "ambiguous": False}
        return pd.DataFrame([row | {"start": 0.0, "end": 1.0, "sha256": hash_file(path)}])
