"""Cached WAV copies of recordings, with a function applied to their waveforms."""

__lazy_modules__ = ["scipy.io.wavfile"]

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from pathlib import Path

import scipy.io.wavfile

from sercore.audio.files import read_recording
from sercore.audio.loading import SAMPLE_RATE, Waveform, hash_files
from sercore.utils.cache import get_or_create_entry, make_cache_key
from sercore.utils.progress import track_progress


def write_transformed_copies[T](
    paths: Sequence[str],
    transform: Callable[[Waveform, T], Waveform],
    argument: T,
    *,
    chunk_size: int,
    description: str,
) -> list[str]:
    """Return the paths of cached 16 kHz files of `transform(waveform, argument)` for `paths`.

    A cache entry holds `chunk_size` files, and `description` labels the progress bar.
    """

    def write_chunk(chunk: Sequence[str], directory: Path) -> None:
        directory.mkdir()
        for index, path in enumerate(chunk):
            waveform = transform(read_recording(path), argument)
            scipy.io.wavfile.write(directory / f"{index}.wav", SAMPLE_RATE, waveform)

    copies = []
    for chunk in track_progress(list(batched(paths, chunk_size)), description):
        key = make_cache_key("segments", transform, hash_files(chunk), argument)
        directory = get_or_create_entry(key, partial(write_chunk, chunk))
        copies += [str(directory / f"{index}.wav") for index in range(len(chunk))]
    return copies
