"""The audio tracks of a container, decoded by FFmpeg and aligned by their timestamps."""

__lazy_modules__ = ["av"]  # Slow to import, and most corpora never need it.

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from math import inf
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np

from sercore.audio.headers import TAG_SIGNATURE, read_mp3_frame_count
from sercore.audio.mixing import BLOCK_FRAMES, Frames
from sercore.errors import AudioError

logger = logging.getLogger(__name__)

MAX_TRACKS = 32
MAX_GAP_SECONDS = 3600
"""A longer forward jump in the timestamps is a discontinuity, and is not filled with silence."""
DURATION_TOLERANCE_SECONDS = 0.2

_JITTER_SECONDS, _MAX_CODEC_DELAY_SECONDS = 0.1, 0.3
_CHUNK_FRAMES = BLOCK_FRAMES // 8
# No playlist formats (concat, hls, dash), which open other files or addresses.
_DEMUXERS = (
    "aac,ac3,adx,aiff,amr,ape,asf,ast,au,avi,caf,dsf,dss,dts,eac3,flac,flv,ircam,loas,matroska,mlp,"
    "mmf,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,sox,spdif,swf,tak,"
    "truehd,tta,voc,w64,wav,wtv,wv,xwma"
)
# For the other formats, FFmpeg estimates the duration from the bit rate or the last packet.
_DEMUXERS_WITH_DURATION = {
    "ape", "asf", "ast", "caf", "dsf", "flac", "flv", "matroska", "mov", "mpc", "mpc8", "mxf",
    "tak", "tta", "wv",
}  # fmt: skip
# FFmpeg generates their timestamps, incorrectly if the sample rate changes.
_DEMUXERS_WITHOUT_TIMESTAMPS = {"aac", "ac3", "eac3", "mp3"}


class Segment(NamedTuple):
    """A part of a track that has one sample rate and one channel count."""

    sample_rate: int
    channel_count: int
    blocks: Iterator[Frames]


class Track(NamedTuple):
    """An audio track, padded with silence to start at the beginning of the file."""

    sample_rate: int
    seconds: float
    """The declared duration, or 0 if it is unknown before decoding."""
    segments: Iterator[Segment]


@contextmanager
def open_tracks(
    path: Path, open_file: Callable[[], BinaryIO], *, max_seconds: float
) -> Iterator[list[Track]]:
    """Open every audio track. Each has a separate demuxer, so that no packets are buffered.

    `open_file` returns a new file object on each call; `path` is used in messages.
    """

    def open_container() -> "av.container.InputContainer":
        file = stack.enter_context(open_file())
        return stack.enter_context(av.open(file, "r", options={"format_whitelist": _DEMUXERS}))

    with ExitStack() as stack:
        with _translate_errors(path):
            container, tracks = open_container(), list[Track]()
            indices = _find_decodable_tracks(container, path)
            for index in indices:
                container = open_container() if tracks else container
                stream = container.streams.audio[index]
                seconds = _get_declared_seconds(stream, path)
                if seconds > max_seconds:  # A timestamp discontinuity inflates the duration.
                    packets = open_container().demux(audio=index)
                    ticks = sum(packet.duration or 0 for packet in packets)
                    seconds = float(ticks * (stream.time_base or 0))
                tracks.append(Track(stream.cctx.rate, seconds, _decode_segments(stream, path)))
        yield tracks


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except AudioError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise AudioError(path, "it is not audio, or is truncated or damaged") from error


def _find_decodable_tracks(container: "av.container.InputContainer", path: Path) -> list[int]:
    streams = container.streams.audio
    if not streams:
        raise AudioError(path, "it has no audio track")
    if len(streams) > MAX_TRACKS:
        raise AudioError(path, f"it has {len(streams)} audio tracks, and the limit is {MAX_TRACKS}")
    indices = [index for index, stream in enumerate(streams) if stream.cctx and stream.cctx.rate]
    if not indices:
        raise AudioError(path, "it is truncated or damaged, or its audio codec has no decoder")
    for index in sorted({*range(len(streams))} - {*indices}):
        logger.warning("Skipped audio track %d of %s: it cannot be decoded.", index + 1, path)
    return indices


def _get_declared_seconds(stream: "av.AudioStream", path: Path) -> float:
    """Return the duration that the header declares for `stream`, or 0."""
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    demuxer = container.format.name.partition(",")[0]
    # An MP3's Xing header, which holds the duration, also sets a start time.
    if demuxer not in _DEMUXERS_WITH_DURATION and not (demuxer == "mp3" and stream.start_time):
        return 0
    if stream.duration and stream.time_base:
        seconds = float(stream.duration * stream.time_base)
        if demuxer != "mp3":
            return seconds
        # If a large tag follows the audio, FFmpeg ignores the Xing header and overestimates.
        with path.open("rb") as file:
            frame_count = read_mp3_frame_count(file) or inf
        rate = stream.cctx.rate
        return min(seconds, frame_count * (1152 if rate >= 32000 else 576) / rate)
    file_seconds = (container.duration or 0) / av.time_base
    if len(container.streams) == 1:
        return file_seconds
    tag = re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", ""))  # Matroska
    return min(file_seconds, 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])) if tag else 0


def _decode_segments(stream: "av.AudioStream", path: Path) -> Iterator[Segment]:
    def convert_frames(frames: Iterable[av.AudioFrame]) -> Iterator[Frames]:
        converter = av.AudioResampler("flt", frame_size=_CHUNK_FRAMES)
        with _translate_errors(path):
            for frame in chain(frames, [None]):
                for chunk in converter.resample(frame):
                    yield chunk.to_ndarray().astype(np.float32).reshape(chunk.samples, -1)

    with _translate_errors(path):
        for (rate, layout, _), group in groupby(
            _fill_gaps(stream, path), lambda frame: (frame.rate, frame.layout, frame.format.name)
        ):
            yield Segment(rate, layout.nb_channels, convert_frames(group))


def _fill_gaps(stream: "av.AudioStream", path: Path) -> Iterator["av.AudioFrame"]:
    """Yield every frame of `stream`, with silence wherever the timestamps skip forward.

    After a backward jump or a discontinuity, the audio continues without a gap. Raise
    `AudioError` if the stream ends before its declared duration.
    """
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    start_time = (container.start_time or 0) / av.time_base
    # Several tracks are aligned exactly. A single one is not padded for its codec's delay.
    is_only_track = len(container.streams.audio) == 1
    applied_offset, tolerance = start_time, _MAX_CODEC_DELAY_SECONDS if is_only_track else 0
    max_gap = 0 if container.format.name in _DEMUXERS_WITHOUT_TIMESTAMPS else MAX_GAP_SECONDS
    length = end_time = 0.0
    declared_seconds = _get_declared_seconds(stream, path)
    frames = _decode_frames(stream, has_declared_duration=declared_seconds > 0)
    for frame, duration, offset in _measure_offsets(frames, start_time):
        if abs(gap := offset - applied_offset) > tolerance:
            applied_offset = offset
            if 0 < gap <= max_gap:
                yield from _make_silence(frame, round(gap * frame.rate))
                length += gap
        elif not length:
            applied_offset = offset
        tolerance, length = _JITTER_SECONDS, length + duration
        end_time = max(end_time, (frame.time or 0) + duration)
        yield frame
    # Matroska declares the last timestamp, and the other formats the length.
    decoded_seconds = max(length, end_time)
    if decoded_seconds < declared_seconds - DURATION_TOLERANCE_SECONDS:
        raise AudioError(
            path, f"it is truncated, at {decoded_seconds:.1f} of {declared_seconds:.1f} s"
        )


def _decode_frames(
    stream: "av.AudioStream", *, has_declared_duration: bool
) -> Iterator["av.AudioFrame"]:
    """Decode `stream`. In a raw stream such as MP3, skip the invalid packets that are not audio.

    These are tags, and trailing data if the caller can check the duration. Any other is an error.
    """
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    is_raw = container.format.name in _DEMUXERS_WITHOUT_TIMESTAMPS
    is_in_tag, pending_error = False, None
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            is_in_tag = is_in_tag or bool(TAG_SIGNATURE.match(bytes(packet)))
            if not (is_raw and (is_in_tag or has_declared_duration)):
                raise
            pending_error = pending_error if is_in_tag else error
            continue
        if frames and pending_error:
            raise pending_error
        is_in_tag = is_in_tag and not frames
        yield from frames


def _measure_offsets(
    frames: Iterable["av.AudioFrame"], start_time: float
) -> Iterator[tuple["av.AudioFrame", float, float]]:
    """Yield each frame, its duration, and its timestamp minus the duration of those before it.

    The offset is median-filtered over three frames, so one corrupt timestamp has no effect.
    """
    elapsed, previous_offset, offset, pending = 0.0, start_time, start_time, None
    for frame in frames:
        next_offset = offset if (time := frame.time) is None else time - elapsed
        if pending:
            yield *pending, sorted([previous_offset, offset, next_offset])[1]
        pending = frame, frame.samples / frame.rate
        elapsed, previous_offset, offset = elapsed + pending[1], offset, next_offset
    if pending:
        yield *pending, min(previous_offset, offset)


def _make_silence(template: "av.AudioFrame", sample_count: int) -> Iterator["av.AudioFrame"]:
    zero = b"\x80" if template.format.bytes == 1 else b"\0"  # 8-bit samples are unsigned.
    for start in range(0, sample_count, _CHUNK_FRAMES):
        size = min(_CHUNK_FRAMES, sample_count - start)
        frame = av.AudioFrame(template.format.name, template.layout, size)
        frame.rate, frame.time_base = template.rate, template.time_base
        for plane in frame.planes:
            plane.update(zero * plane.buffer_size)
        yield frame
