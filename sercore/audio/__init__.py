"""Audio: decoding, voice activity detection, augmentation and spectral features."""

from sercore.audio.loading import (
    MAX_CLIP_SECONDS,
    MAX_RECORDING_SECONDS,
    MIN_CLIP_SECONDS,
    SAMPLE_RATE,
    SUFFIXES,
    Waveform,
    describe_defect,
    find_loud_frames,
    hash_files,
    load_audio,
    map_batches,
    read_audio,
    trim_silence,
)

__all__ = [
    "MAX_CLIP_SECONDS",
    "MAX_RECORDING_SECONDS",
    "MIN_CLIP_SECONDS",
    "SAMPLE_RATE",
    "SUFFIXES",
    "Waveform",
    "describe_defect",
    "find_loud_frames",
    "hash_files",
    "load_audio",
    "map_batches",
    "read_audio",
    "trim_silence",
]
