"""The input bytes of a shard's records, grouped so that each blob is read once and in few requests."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardio.errors import BadSampleError
from shardio.importers.derived_blobs import materialize_blob
from shardio.importers.record import Audio, DerivedBlob, FileRange, Media, Record, Stored
from shardio.packing.pcm_cache import PcmCacheEntry
from shardio.storage.ranges import CoalescedRead, coalesce_ranges
from shardio.storage.resolver import StoreResolver

_MAX_REMOTE_READ_BYTES = 8 * 2**20
_MAX_LOCAL_READ_BYTES = 2**18  # A larger buffer costs more in page faults and copies than it saves in calls.
_MAX_GAP_BYTES = 256 * 2**10


@dataclass(slots=True)
class InputBlob:
    """One encoded audio file or array, and the media that use it.

    Attributes:
        origin: Where its bytes come from.
        pcm_entry: The cache for its decoded audio, if other shards have segments of it too.
        uses: The record index, media name and reference of each use.
    """

    origin: FileRange | DerivedBlob
    pcm_entry: PcmCacheEntry | None = None
    uses: list[tuple[int, str, Media]] = field(default_factory=list)


@dataclass(slots=True)
class BlobReader:
    """Reads the blobs of one coalesced read. The request is made on first use, and only once."""

    read: CoalescedRead[InputBlob]
    resolver: StoreResolver
    _buffer: bytes = b""

    def read_blob(self, origin: FileRange | DerivedBlob) -> bytes:
        """Return the bytes of `origin`, or raise `BadSampleError`."""
        if isinstance(origin, DerivedBlob):
            return materialize_blob(origin, self.resolver)
        if origin.size is None:
            return self.resolver.read_bytes(origin.path)[origin.offset :]
        if not self._buffer:
            self._buffer = self.resolver.read_bytes(origin.path, self.read.start, self.read.end - self.read.start)
        start = origin.offset - self.read.start
        data = self._buffer[start : start + origin.size]
        if len(data) < origin.size:
            raise BadSampleError(f"the file is truncated: read {len(data):,} of {origin.size:,} bytes")
        return data


def collect_blobs(records: Sequence[Record], pcm_entries: Mapping[int, PcmCacheEntry]) -> list[InputBlob]:
    """Return the distinct blobs of `records`, in order of first use. `pcm_entries` is keyed by record index."""
    blobs: dict[object, InputBlob] = {}
    for record_index, record in enumerate(records):
        for name, reference in record.media.items():
            origin = reference.origin
            # A derived blob has a list of arguments, so it is not hashable.
            blob_key: object = (type(reference), origin if isinstance(origin, FileRange) else repr(origin))
            if isinstance(reference, Stored):  # Two indexes may describe different versions of one file.
                blob_key = (reference.entry["xxh3"], origin)
            blob = blobs.get(blob_key)
            if blob is None:
                blob = blobs[blob_key] = InputBlob(origin)
            blob.uses.append((record_index, name, reference))
            if isinstance(reference, Audio) and reference.offset is not None:
                blob.pcm_entry = blob.pcm_entry or pcm_entries.get(record_index)
    return list(blobs.values())


def coalesce_blobs(blobs: list[InputBlob]) -> Iterator[CoalescedRead[InputBlob]]:
    """Group nearby members of one tar into reads, in order of first use. Any other blob is a read of its own."""
    is_local = all((blob.origin.path or "/").startswith("/") for blob in blobs)
    max_read_bytes = _MAX_LOCAL_READ_BYTES if is_local else _MAX_REMOTE_READ_BYTES
    return coalesce_ranges(
        blobs, _get_extent, max_read_bytes=max_read_bytes, max_gap_bytes=_MAX_GAP_BYTES, interleaved=True
    )


def _get_extent(blob: InputBlob) -> tuple[str, int, int] | None:
    origin = blob.origin
    if isinstance(origin, FileRange) and origin.size is not None:
        return origin.path, origin.offset, origin.size
    return None
