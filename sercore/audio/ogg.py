"""The page structure of an Ogg file (RFC 3533), of which libsndfile reads only one stream."""

import mmap
import re
import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sercore.audio.headers import TAG_SIGNATURE
from sercore.errors import AudioError

_PAGE_HEADER = struct.Struct("<5xBqII4xB")
_CONTINUED, _BEGINS_STREAM, _ENDS_STREAM = 1, 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_TRAILER = re.compile(TAG_SIGNATURE.pattern + rb"|\0+\Z")
_GAP_TOLERANCE_SECONDS = 0.2
_OPUS_RATE = 48_000
# Samples per frame, by the configuration number in a packet's first byte (RFC 6716, 3.1).
_OPUS_FRAME_SAMPLES = [480, 960, 1920, 2880] * 3 + [480, 960] * 2 + [120, 240, 480, 960] * 4


class Link(NamedTuple):
    """The byte range of one of a chained file's consecutive recordings."""

    start: int
    stop: int
    is_simple: bool
    """Whether it is a single Vorbis or Opus stream without timestamp gaps."""


class _Page(NamedTuple):
    flags: int
    granule_position: int
    serial_number: int
    sequence_number: int
    segment_sizes: bytes
    start: int
    body_start: int
    stop: int


def find_links(path: Path) -> list[Link]:
    """Split an Ogg file into its links. Raise `AudioError` if a page is corrupt or missing.

    The end-of-stream flag is optional, since recorders and messaging apps omit it.
    """
    links: list[list[_Page]] = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for page in _read_pages(data, path):
            if not links or page.flags & ~links[-1][-1].flags & _BEGINS_STREAM:
                links.append([])
            links[-1].append(page)
        return [Link(pages[0].start, pages[-1].stop, _is_simple(data, pages)) for pages in links]


def _read_pages(data: mmap.mmap, path: Path) -> Iterator[_Page]:
    start, previous_pages = 0, dict[int, _Page]()
    while 0 <= start < len(data):
        header = data[start : start + _PAGE_HEADER.size]
        *fields, segment_count = _PAGE_HEADER.unpack(header.ljust(_PAGE_HEADER.size, b"\0"))
        body_start = start + _PAGE_HEADER.size + segment_count
        segment_sizes = data[start + _PAGE_HEADER.size : body_start]
        stop = body_start + sum(segment_sizes)
        page = _Page._make([*fields, segment_sizes, start, body_start, stop])
        previous = previous_pages.get(page.serial_number)
        is_intact = header.startswith(b"OggS") and _has_valid_checksum(data[start:stop])
        if not is_intact or (previous and _is_page_missing(previous, page)):
            raise AudioError(path, f"it is truncated or damaged at byte {start:,}")
        previous_pages[page.serial_number] = page
        yield page
        # Taggers append data after the last page, and recorders leave preallocated zeros there.
        has_ended = page.flags & _ENDS_STREAM or _TRAILER.match(data, stop)
        start = data.find(b"OggS\0", stop) if has_ended else stop


def _has_valid_checksum(page: bytes) -> bool:
    """Ogg's CRC-32 is zlib's with the bit order reversed, and without its two inversions."""
    page = page.translate(_REVERSED_BITS)
    checksum = zlib.crc32(page[:22] + bytes(4) + page[26:], 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return checksum.to_bytes(4) == page[22:26]


def _is_page_missing(previous: _Page, page: _Page) -> bool:
    """A capture of a live stream skips pages after the headers, whose granule position is 0."""
    return previous.granule_position != 0 and page.sequence_number > previous.sequence_number + 1


def _is_simple(data: mmap.mmap, pages: list[_Page]) -> bool:
    header = data[pages[0].body_start : pages[0].stop].ljust(30, b"\0")
    is_opus = header.startswith(b"OpusHead")
    if not (is_opus or header.startswith(b"\x01vorbis")):
        return False
    if len({page.serial_number for page in pages}) > 1:
        return False
    rate = _OPUS_RATE if is_opus else int.from_bytes(header[12:16], "little")
    max_vorbis_packet_samples = (1 << (header[28] >> 4)) // 2
    gap_samples = 0
    for previous, page in pairwise(pages):
        if previous.granule_position <= 0:
            continue
        if is_opus:
            sample_count = _count_opus_samples(data[page.body_start : page.stop], page)
        else:
            packet_count = len(page.segment_sizes) - page.segment_sizes.count(255)
            sample_count = packet_count * max_vorbis_packet_samples
        elapsed_samples = page.granule_position - previous.granule_position
        gap_samples = max(0, gap_samples + elapsed_samples - sample_count)
        if gap_samples > _GAP_TOLERANCE_SECONDS * rate:
            return False
    return True


def _count_opus_samples(body: bytes, page: _Page) -> int:
    """Return the duration, at 48 kHz, of the packets that start on `page`."""
    sample_count, offset, is_packet_start = 0, 0, not page.flags & _CONTINUED
    for size in page.segment_sizes:
        if is_packet_start and size:
            code = body[offset] & 3
            frame_count = body[offset + 1] & 63 if code == 3 and size > 1 else 1 + (code > 0)
            sample_count += frame_count * _OPUS_FRAME_SAMPLES[body[offset] >> 3]
        offset, is_packet_start = offset + size, size < 255
    return sample_count
