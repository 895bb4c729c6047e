"""WAV files of waveforms and of detected speech, for the code that reads clips from paths."""

__lazy_modules__ = ["scipy.io.wavfile"]

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from itertools import batched, chain
from pathlib import Path

import numpy as np
import scipy.io.wavfile

from sercore.audio import silero, vad
from sercore.audio.files import read_recording
from sercore.audio.loading import SAMPLE_RATE, Waveform, hash_files, map_batches
from sercore.utils.cache import get_or_create_entry, make_cache_key
from sercore.utils.progress import track_progress

_CHUNK_SIZE = 256


def write_waveform(path: Path, waveform: Waveform, sample_rate: int = SAMPLE_RATE) -> str:
    """Write a mono float32 WAV file, which decodes to the same samples, and return its path."""
    scipy.io.wavfile.write(path, sample_rate, np.asarray(waveform, np.float32))
    return str(path)


def extract_speech_files(paths: Sequence[str]) -> list[str]:
    """Return the paths of cached 16 kHz copies of `paths`, after `vad.trim_to_speech`."""

    def trim_batch(batch: Sequence[str]) -> list[Waveform]:
        return [vad.trim_to_speech(read_recording(path)) for path in batch]

    def write_chunk(chunk: Sequence[str], directory: Path) -> None:
        directory.mkdir()
        for index, speech in enumerate(chain.from_iterable(map_batches(trim_batch, chunk))):
            write_waveform(directory / f"{index}.wav", speech)

    copies, vad_version = [], version(silero.DISTRIBUTION)
    for chunk in track_progress(list(batched(paths, _CHUNK_SIZE)), "detecting speech"):
        key = make_cache_key("segments", extract_speech_files, hash_files(chunk), vad_version)
        directory = get_or_create_entry(key, partial(write_chunk, chunk))
        copies += [str(directory / f"{index}.wav") for index in range(len(chunk))]
    return copies
