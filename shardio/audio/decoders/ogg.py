"""The Ogg container (RFC 3533): its pages, their validation, and the packets in them."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

from shardio.audio.types import BytesLike
from shardio.errors import BadSampleError

_PAGE_HEADER = struct.Struct("<5xBqIIIB")
"""The flags, granule position, stream serial number, sequence number, CRC and segment count."""
_CAPTURE_PATTERN = re.compile(b"OggS\0")
_CONTINUED_PACKET_FLAG = 0x01
_START_OF_STREAM_FLAG = 0x02
_END_OF_STREAM_FLAG = 0x04
# Translates each segment size to whether the segment ends a packet.
_ENDS_PACKET_TABLE = bytes(size < 255 for size in range(256))
_BIT_REVERSAL_TABLE = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))

# By channel count: the index in Vorbis order (RFC 7845, section 5.1.1.2) of each channel in WAV order.
VORBIS_CHANNEL_INDICES = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}


class Page(NamedTuple):
    """A page's byte range and header. `granule_position` is the end of its last complete packet, or -1 for none."""

    offset: int
    body_offset: int
    end_offset: int
    flags: int
    granule_position: int
    serial_number: int
    sequence_number: int
    crc: int

    @property
    def is_last(self) -> bool:
        return bool(self.flags & _END_OF_STREAM_FLAG)


def count_streams(pages: list[Page]) -> int:
    """Return the number of logical streams, which are either chained or interleaved."""
    return sum(1 for page in pages if page.flags & _START_OF_STREAM_FLAG)


def iterate_page_packets(data: BytesLike, pages: Iterable[Page]) -> Iterator[tuple[Page, list[bytes]]]:
    """Yield each of the `pages` of one stream with the packets that end on it, except any whose start is missing."""
    packet_start = b""
    for page in pages:
        segment_sizes = bytes(data[page.offset + _PAGE_HEADER.size : page.body_offset])
        body = bytes(data[page.body_offset : page.end_offset])
        boundaries = [0, *compress(accumulate(segment_sizes), segment_sizes.translate(_ENDS_PACKET_TABLE)), len(body)]
        packets = [body[start:stop] for start, stop in pairwise(boundaries)]
        if page.flags & _CONTINUED_PACKET_FLAG:
            packets[:1] = [packet_start + packets[0]] if packet_start else []
        packet_start = packets.pop() if packets else b""
        yield page, packets


def has_contiguous_packets(data: BytesLike, granule_rate: int, end_position: int) -> bool:
    """Return whether the packets have no gap or overlap, and none starts after `end_position`."""
    from shardio.audio.decoders.ffmpeg import read_packet_timings  # Slow to import.

    packets = read_packet_timings(data, "ogg", granule_rate)
    is_contiguous = all(first.stop_frame == second.start_frame for first, second in pairwise(packets))
    # In a cut that has one page, the granule position excludes packets at the start, and only FFmpeg trims those.
    return is_contiguous and not any(packet.start_frame > end_position for packet in packets[-1:])


def validate_ogg_pages(data: BytesLike) -> None:
    """Raise `BadSampleError` if a page is corrupt or missing. The decoders would silently skip it."""
    previous_pages: dict[int, Page] = {}
    page = None
    for page in iterate_pages(data):
        if page.end_offset > len(data):
            raise BadSampleError(f"the Ogg file is truncated: its page at byte {page.offset:,} is incomplete")
        if _compute_page_crc(bytes(data[page.offset : page.end_offset])) != page.crc:
            raise BadSampleError(f"the Ogg file is corrupt: its page at byte {page.offset:,} has an incorrect CRC")
        previous = previous_pages.get(page.serial_number)
        # A capture of a live stream omits the pages between the headers, at position 0, and its first audio.
        if previous and previous.granule_position and page.sequence_number > previous.sequence_number + 1:
            raise BadSampleError(f"the Ogg file is corrupt: a page is missing before byte {page.offset:,}")
        previous_pages[page.serial_number] = page
    if not page or not page.is_last:
        raise BadSampleError("the Ogg file is truncated: its end-of-stream page is missing")


def iterate_pages(data: BytesLike) -> Iterator[Page]:
    """Yield the pages, skipping any other bytes. The last may extend past the end of `data`."""
    end_offset = 0
    while match := _CAPTURE_PATTERN.search(data, end_offset):
        offset = match.start()
        table_offset = offset + _PAGE_HEADER.size
        if table_offset > len(data):
            return
        *fields, segment_count = _PAGE_HEADER.unpack_from(data, offset)
        body_offset = table_offset + segment_count
        end_offset = body_offset + sum(data[table_offset:body_offset])
        yield Page(offset, body_offset, end_offset, *fields)


def build_header_page(packet: bytes, previous: Page) -> bytes:
    """Return the page after `previous` that contains only the header `packet`, which is shorter than 255 bytes."""
    fields = _PAGE_HEADER.pack(0, 0, previous.serial_number, previous.sequence_number + 1, 0, 1)
    page = b"OggS" + fields[4:] + bytes([len(packet)]) + packet
    return page[:22] + struct.pack("<I", _compute_page_crc(page)) + page[26:]


def _compute_page_crc(page: bytes) -> int:
    """Ogg's CRC has zlib's polynomial, but the opposite bit order and no inversion. Its own field counts as 0."""
    reversed_page = (page[:22] + bytes(4) + page[26:]).translate(_BIT_REVERSAL_TABLE)
    reversed_crc = zlib.crc32(reversed_page, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{reversed_crc:032b}"[::-1], 2)
