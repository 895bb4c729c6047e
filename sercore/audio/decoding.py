"""Validation and streaming decoding of audio files to mono blocks.

libsndfile reads WAV, AIFF, FLAC and simple Ogg, and FFmpeg the rest: it takes far longer to open a
PCM file. A file's signature selects the decoder, since browsers and phones save WebM and M4A under
other extensions.
"""

import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from sercore.audio import mixing, ogg
from sercore.audio.headers import read_data_extent
from sercore.audio.mixing import Waveform as Waveform
from sercore.audio.tracks import DURATION_TOLERANCE_SECONDS, Segment, Track, open_tracks
from sercore.errors import AudioError

MAX_CHANNELS = 32
SAMPLE_RATE_RANGE = range(4_000, 384_001)

_SNDFILE_SIGNATURE = re.compile(rb"RIFF....(?!AVI )|RIFX|RF64|riff|FORM|fLaC|NIST|\.snd", re.DOTALL)
_FLAC_WITHOUT_LENGTH = re.compile(rb"fLaC.{18}\x00{4}", re.DOTALL)
_UNKNOWN_FRAME_COUNT = 1 << 62
_MAX_MISSING_BYTES = 8  # Some writers count a chunk's header or padding in its size.


@contextmanager
def open_audio(path: str | Path, *, max_seconds: float) -> Iterator[tuple[int, Iterator[Waveform]]]:
    """Yield the sample rate and mono blocks of a file of at most `max_seconds` seconds.

    All channels and tracks are mixed on one timeline, at the highest of their rates.
    """
    duration_error = AudioError(
        path, f"it is longer than the limit of {max_seconds / 60:g} minutes"
    )

    def check_blocks(blocks: Iterator[Waveform]) -> Iterator[Waveform]:
        sample_count = 0
        for block in filter(len, blocks):
            if (sample_count := sample_count + len(block)) > max_seconds * rate:
                raise duration_error
            if not np.abs(block).max() < 1e12:
                raise AudioError(path, "it contains samples that are NaN or infinite")
            yield block
        if not sample_count:
            raise AudioError(path, "it contains no samples")

    with open_audio_tracks(path, max_seconds) as tracks:
        for track in tracks:
            _check_rate(path, track.sample_rate)
            if track.seconds > max_seconds:
                raise duration_error
        rate = max(track.sample_rate for track in tracks)
        yield rate, check_blocks(_mix_to_mono(path, tracks, rate))


def _check_rate(path: str | Path, rate: int) -> None:
    if rate not in SAMPLE_RATE_RANGE:
        limits = f"{SAMPLE_RATE_RANGE[0]} to {SAMPLE_RATE_RANGE[-1]} Hz"
        raise AudioError(path, f"its sample rate of {rate} Hz is outside the range {limits}")


def _mix_to_mono(path: str | Path, tracks: list[Track], output_rate: int) -> Iterator[Waveform]:
    def convert_segment(segment: Segment) -> Iterator[Waveform]:
        rate, channel_count, blocks = segment
        _check_rate(path, rate)
        if channel_count > MAX_CHANNELS:
            raise AudioError(
                path, f"it has {channel_count} channels, and the limit is {MAX_CHANNELS}"
            )
        mono_blocks = mixing.downmix_channels(mixing.rechunk_blocks(blocks), rate)
        return mixing.resample_blocks(mono_blocks, rate, output_rate)

    mono_tracks = [chain.from_iterable(map(convert_segment, track.segments)) for track in tracks]
    return mixing.mix_tracks(mono_tracks, output_rate)


def open_audio_tracks(name: str | Path, max_seconds: float) -> AbstractContextManager[list[Track]]:
    """Check the file's header, and choose its decoder."""
    if not (path := Path(name)).is_file():
        raise AudioError(name, "it is not a file")
    try:
        with path.open("rb") as file:
            header, extent = file.read(64), read_data_extent(file)
            file_size = file.seek(0, io.SEEK_END)
    except OSError as error:
        raise AudioError(name, f"it cannot be opened ({error.strerror})") from error
    if not header:
        raise AudioError(name, "it is empty")
    if header.startswith(b"version https://git-lfs"):
        raise AudioError(name, "it is a Git LFS pointer, not audio; run `git lfs pull`")
    if extent and file_size + _MAX_MISSING_BYTES < sum(extent):
        raise AudioError(name, f"it is truncated, at {file_size:,} of {sum(extent):,} bytes")
    if header.startswith(b"OggS"):
        return _open_ogg(path, max_seconds)
    # An interrupted recorder leaves a length of 0 in the header. Only FFmpeg reads past it.
    is_unfinished = _FLAC_WITHOUT_LENGTH.match(header) or (
        header[8:12] == b"WAVE" and extent and not extent.size and extent.offset < file_size
    )
    if _SNDFILE_SIGNATURE.match(header) and not is_unfinished:
        with suppress(AudioError):  # libsndfile lacks codecs such as G.722, G.726 and Shorten.
            return _open_sndfile(path, path)
    return open_tracks(path, lambda: path.open("rb"), max_seconds=max_seconds)


@contextmanager
def _open_ogg(path: Path, max_seconds: float) -> Iterator[list[Track]]:
    """Open an Ogg file. The links of a chained one become the segments of a single track."""
    links = ogg.find_links(path)

    def open_link_file(link: ogg.Link) -> BinaryIO:
        if len(links) == 1:
            return path.open("rb")
        with path.open("rb") as file:
            file.seek(link.start)
            return io.BytesIO(file.read(link.stop - link.start))

    def open_link(link: ogg.Link) -> AbstractContextManager[list[Track]]:
        if link.is_simple:
            return _open_sndfile(path, path if len(links) == 1 else open_link_file(link))
        return open_tracks(path, partial(open_link_file, link), max_seconds=max_seconds)

    def read_segments() -> Iterator[Segment]:
        for link, rate in zip(links, rates, strict=True):
            with open_link(link) as tracks:
                blocks = _mix_to_mono(path, tracks, rate)
                yield Segment(rate, 1, (block[:, np.newaxis] for block in blocks))

    if len(links) == 1:
        with open_link(links[0]) as tracks:
            yield tracks
        return
    rates, seconds = [], 0.0
    for link in links:
        with open_link(link) as tracks:
            rates.append(max(track.sample_rate for track in tracks))
            seconds += max(track.seconds for track in tracks)
    yield [Track(max(rates), seconds, read_segments())]


def _open_sndfile(path: Path, source: Path | BinaryIO) -> AbstractContextManager[list[Track]]:
    with _translate_sndfile_errors(path):
        return _read_sndfile(path, soundfile.SoundFile(source))


@contextmanager
def _read_sndfile(path: Path, file: soundfile.SoundFile) -> Iterator[list[Track]]:
    def read_blocks() -> Iterator[mixing.Frames]:
        # libsndfile converts a few kilobytes at a time, so 16-bit PCM is faster in NumPy.
        dtype, scale = ("int16", 2**-15) if file.subtype == "PCM_16" else ("float32", 1)
        frame_count = 0
        with _translate_sndfile_errors(path):
            while len(block := file.read(mixing.BLOCK_FRAMES, dtype=dtype, always_2d=True)):
                frame_count += len(block)
                yield block * np.float32(scale)
        if frame_count < (seconds - DURATION_TOLERANCE_SECONDS) * rate:
            raise AudioError(
                path, f"it is truncated, at {frame_count / rate:.1f} of {seconds:.1f} s"
            )

    with file:
        rate = file.samplerate
        seconds = file.frames / rate if file.frames < _UNKNOWN_FRAME_COUNT else 0
        yield [Track(rate, seconds, iter([Segment(rate, file.channels, read_blocks())]))]


@contextmanager
def _translate_sndfile_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"it is truncated or damaged ({error.error_string})") from error
