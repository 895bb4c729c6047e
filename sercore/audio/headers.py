"""Parsing of the data size that an audio file's header declares.

libsndfile and FFmpeg decode a truncated file of these formats without an error.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

TAG_SIGNATURE = re.compile(rb"ID3|TAG|APETAGEX|LYRICSBEGIN")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


class DataExtent(NamedTuple):
    """The offset and the declared size of a file's audio data, in bytes."""

    offset: int
    size: int


def read_data_extent(file: BinaryIO) -> DataExtent | None:
    """Parse a WAV, RF64, W64, AIFF, AU, SPHERE, SoX, CAF, AVI or ASF header, if it has a size."""
    file.seek(0)
    header, extent = file.read(1024), None
    match header[:4]:
        case b"RIFF" if header[8:12] == b"AVI ":
            *_, (_, extent) = (chunk for chunk in _read_chunks(file, 0) if chunk[0] == b"RIFF")
        case b"RIFF" | b"RIFX" | b"FORM" as signature:
            chunks = _read_chunks(file, 12, "little" if signature == b"RIFF" else "big")
            extent = next((extent for name, extent in chunks if name in (b"data", b"SSND")), None)
        case b"RF64":  # The ds64 chunk, which comes first, holds the data chunk's size.
            chunks = _read_chunks(file, 12)
            offset = next((data.offset for name, data in chunks if name == b"data"), 0)
            extent = DataExtent(offset, int.from_bytes(header[28:36], "little"))
        case b"riff":
            extent = _read_w64_extent(file)
        case b"caff":
            extent = _read_caf_extent(file)
        case b"0&\xb2u" if (index := header.find(_ASF_FILE_PROPERTIES)) > 0:
            extent = DataExtent(0, int.from_bytes(header[index + 40 : index + 48], "little"))
        case b".snd":
            extent = DataExtent(int.from_bytes(header[4:8]), int.from_bytes(header[8:12]))
        case b".SoX":
            sample_count = int.from_bytes(header[8:16], "little")
            extent = DataExtent(int.from_bytes(header[4:8], "little"), 4 * sample_count)
        case b"NIST":
            extent = _parse_sphere_extent(header)
    return None if extent is None or _is_placeholder(extent.size) else extent


def read_mp3_frame_count(file: BinaryIO) -> int | None:
    """Return the number of frames that an MP3's Xing header declares, if it has one."""
    offset = file.seek(0)
    while (header := file.read(64)).startswith(b"ID3"):
        tag_size = sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:10])))
        offset = file.seek(offset + 10 + tag_size)
    match = re.search(rb"(?:Xing|Info)\0{3}(.)(.{4})", header, re.DOTALL)
    return int.from_bytes(match[2]) if match and match[1][0] & 1 else None


def _is_placeholder(size: int) -> bool:
    """Return whether `size` is near an integer type's maximum, as written to a pipe."""
    return 0x7F00_0000 <= size < 0x8001_0000 or 0xFFFF_0000 <= size < 1 << 32 or size >= 1 << 62


def _read_chunks(
    file: BinaryIO, offset: int, byte_order: Literal["little", "big"] = "little"
) -> Iterator[tuple[bytes, DataExtent]]:
    file.seek(offset)
    while len(header := file.read(8)) == 8 and any(header):
        size = int.from_bytes(header[4:], byte_order)
        yield header[:4], DataExtent(offset + 8, size)
        offset = file.seek(offset + 8 + size + size % 2)


def _read_w64_extent(file: BinaryIO) -> DataExtent | None:
    """W64 chunks are 8-byte aligned, and their size includes a 24-byte header."""
    offset = file.seek(40)
    while len(header := file.read(24)) == 24:
        size = int.from_bytes(header[16:], "little")
        if header.startswith(b"data"):
            return DataExtent(offset + 24, size - 24)
        if not 24 <= size < 1 << 32:
            break
        offset = file.seek(offset + size + -size % 8)
    return None


def _read_caf_extent(file: BinaryIO) -> DataExtent | None:
    offset = file.seek(8)
    while len(header := file.read(12)) == 12:
        size = int.from_bytes(header[4:])
        if header.startswith(b"data"):
            return DataExtent(offset + 12, size)
        if not 0 < size < 1 << 32:
            break
        offset = file.seek(offset + 12 + size)
    return None


def _parse_sphere_extent(header: bytes) -> DataExtent | None:
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -\w+ (\d+)\s", header)}
    header_size = re.match(rb"NIST_1A\s+(\d+)", header)
    if not header_size or b"sample_count" not in fields or b"embedded-" in header:  # Compressed.
        return None
    frame_size = fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
    return DataExtent(int(header_size[1]), fields[b"sample_count"] * frame_size)
