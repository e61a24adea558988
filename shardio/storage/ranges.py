"""Checksummed byte ranges, which are all that a reader requests from a store, and range coalescing."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from shardio.errors import CorruptDataError
from shardio.storage.store import Store

compute_checksum = xxhash.xxh3_64_hexdigest
"""Return the XXH3-64 hash of a buffer as 16 hexadecimal digits."""

IDENTITY_ENCODING = {"Accept-Encoding": "identity"}
"""A header of each range request. Without it, a server may apply the range to a compressed form of the file."""

_MAX_REQUEST_BYTES = 10_000_000
# A request may include the tar headers and metadata between two samples, but few other unrequested bytes.
MAX_REQUEST_GAP_BYTES = 4095
_MAX_REQUEST_GAP_FRACTION = 1 / 8


class ByteRange(NamedTuple):
    """A range of a file, with the checksum that its bytes must have.

    Attributes:
        store: The store that contains the file.
        name: The file's name in `store`.
        offset: The offset of the first byte.
        size: The number of bytes.
        checksum: The expected result of `compute_checksum`.
    """

    store: Store
    name: str
    offset: int
    size: int
    checksum: str

    @property
    def end(self) -> int:
        """The offset after the last byte."""
        return self.offset + self.size

    def matches_checksum(self, data: bytes | memoryview) -> bool:
        """Return whether `data` has the range's checksum."""
        return compute_checksum(data) == self.checksum

    def verify_checksum(self, data: bytes) -> None:
        """Raise `CorruptDataError` if `data` is truncated or does not have the range's checksum."""
        if len(data) < self.size:
            raise CorruptDataError(f"ends after {len(data):,} of {self.size:,} bytes")
        if compute_checksum(data) != self.checksum:
            raise CorruptDataError("does not match its checksum")


@dataclass(slots=True)
class CoalescedRead[T]:
    """Items whose bytes one read covers.

    Attributes:
        items: The items, in file order.
        start: The offset of the first item.
        end: The offset after the last item.
    """

    items: list[T]
    start: int = 0
    end: int = 0


def coalesce_ranges[T](
    items: Iterable[T],
    get_extent: Callable[[T], tuple[Hashable, int, int] | None],
    *,
    max_read_bytes: int,
    max_gap_bytes: int,
    max_gap_fraction: float = 0.0,
    interleaved: bool = False,
) -> Iterator[CoalescedRead[T]]:
    """Group `items` that are close together in one file into reads, in the order of each read's first item.

    An item extends a read only forwards: one that overlaps or precedes it starts a new read.

    Args:
        items: The items to group.
        get_extent: Returns an item's `(file, offset, size)`. None gives the item its own read, with `start == end`.
        max_read_bytes: The maximum size of a read of several items, including its gaps.
        max_gap_bytes: The maximum number of unrequested bytes before an item.
        max_gap_fraction: Raises `max_gap_bytes` by this fraction of the item's size.
        interleaved: If True, an item may extend the latest read of its file, so `items` is consumed before the first
            read is yielded. If False, it may extend only the previous item's read, and reads are yielded lazily.
    """
    reads: deque[CoalescedRead[T]] = deque()
    latest_reads: dict[Hashable, CoalescedRead[T]] = {}
    for item in items:
        extent = get_extent(item)
        file, offset, size = extent or (None, 0, 0)
        end = offset + size
        read = latest_reads.get(file) if extent else None
        max_gap = max_gap_bytes + size * max_gap_fraction
        if read and 0 <= offset - read.end <= max_gap and end - read.start <= max_read_bytes:
            read.items.append(item)
            read.end = end
            continue
        if reads and not interleaved:
            latest_reads.clear()
            yield reads.popleft()
        reads.append(CoalescedRead([item], offset, end))
        latest_reads[file] = reads[-1]
    latest_reads.clear()
    while reads:  # Keep no reference to a yielded read, so that the caller controls when its items are freed.
        yield reads.popleft()


def group_by_request(
    ranges: Iterable[ByteRange], max_gap_bytes: int = MAX_REQUEST_GAP_BYTES
) -> Iterator[list[ByteRange]]:
    """Lazily group `ranges`, which are in file order, into lists that one request of up to 10 MB can fetch."""
    reads = coalesce_ranges(
        ranges,
        lambda byte_range: ((byte_range.store, byte_range.name), byte_range.offset, byte_range.size),
        max_read_bytes=_MAX_REQUEST_BYTES,
        max_gap_bytes=max_gap_bytes,
        max_gap_fraction=_MAX_REQUEST_GAP_FRACTION,
    )
    return (read.items for read in reads)


def request_identity_encoding(http_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return aiohttp's `http_options` with `IDENTITY_ENCODING` among their `headers`."""
    headers = dict(http_options.get("headers") or {})
    other_headers = {name: value for name, value in headers.items() if name.lower() != "accept-encoding"}
    return {**http_options, "headers": other_headers | IDENTITY_ENCODING}
