"""The size-limited disk cache of remote byte ranges, shared by one user's processes.

Each cache file is a sparse copy of one segment of a remote file, and stores the ranges that start in that segment.
Nothing records which parts are filled: a range is cached if the bytes at its offset match its checksum. A hole, a write
interrupted by SIGKILL or a full disk, and the bytes of a replaced corpus are therefore all cache misses, and a read
needs no lock.
"""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from itertools import dropwhile, groupby
from pathlib import Path
from typing import NamedTuple

from shardio.storage.cache_directory import create_private_directory, evict_entries, get_private_directory, lock_file
from shardio.storage.open_file import OpenFile
from shardio.storage.ranges import ByteRange, compute_checksum
from shardio.storage.store import ChunkConsumer, Store

_CACHE_NAME = "spans"
_SEGMENT_BYTES = 4 * 2**20
_SEGMENT_FILE_PATTERN = "*-*"
# This file stores the total size of the segment files as a little-endian integer. Its lock guards their growth.
_USAGE_FILE_NAME = "usage"
_USAGE_FILE_BYTES = 8
_FRACTION_KEPT_ON_EVICTION = 0.9
# Updating the usage file costs more than a small download, so a process reserves up to this much more than it needs.
_MAX_RESERVED_FRACTION = 1 / 4096
_MAX_OPEN_FILES = 128
_PROBE_BYTES = 64
# A holder that exceeds these is probably suspended. The waiter then proceeds without the lock.
_USAGE_LOCK_TIMEOUT_SECONDS = 1.0
_RANGE_LOCK_TIMEOUT_SECONDS = 60.0

_logger = logging.getLogger("shardio")


class _SegmentExtent(NamedTuple):
    """The bytes from `start` to `end` of a remote file, which are cached at `cache_offset` in the file `cache_path`."""

    start: int
    end: int
    cache_path: str
    cache_offset: int

    @property
    def file_size(self) -> int:
        """The size that the cache file needs for these bytes."""
        return self.cache_offset + self.end - self.start


class RangeCache:
    """A disk cache with LRU eviction. It never raises `OSError`: an unusable cache only makes reading slower.

    Args:
        cache_root: The directory that contains all of shardio's caches.
        capacity_bytes: The size limit for all processes together. 0 disables the cache.

    Attributes:
        directory: The cache directory, or "" if the cache is disabled.
        device: The `st_dev` of the cache directory, or 0 if the cache is disabled.
    """

    def __init__(self, cache_root: Path, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._usage_thread_lock = threading.Lock()
        self._usage_lock_timeout = _USAGE_LOCK_TIMEOUT_SECONDS
        self._reserved_bytes = 0
        self._added_bytes = 0
        self._open_files: dict[tuple[Store, str, int], OpenFile] = {}
        self.directory = ""  # A string, because joining `Path` objects for each sample is slow.
        self.device = 0
        if capacity_bytes:
            try:
                self.directory = str(create_private_directory(cache_root, _CACHE_NAME))
                self.device = os.stat(self.directory).st_dev
            except OSError as error:
                _logger.warning("The disk cache is disabled: %s. Set cache_dir to a writable directory", error)
                self._capacity_bytes = 0

    def locate_range(self, byte_range: ByteRange) -> tuple[str, int]:
        """Return the path of the cache file for `byte_range`, and the range's offset in that file."""
        segment_index, offset = divmod(byte_range.offset, _SEGMENT_BYTES)
        return f"{self.directory}/{hash_url(byte_range.store, byte_range.name)}-{segment_index}", offset

    def read_range(self, byte_range: ByteRange) -> bytes | None:
        """Return the verified bytes of `byte_range`, or None on a cache miss."""
        store, name, offset, size, checksum = byte_range
        data = self._read_bytes(byte_range, 0, size)
        if data is None or compute_checksum(data) == checksum:
            return data
        # A file that was kept open may have been evicted and created again.
        file = self._open_files.pop((store, name, offset // _SEGMENT_BYTES), None)
        if not file or not file.is_deleted():
            return None
        data = self._read_bytes(byte_range, 0, size)
        return data if data and byte_range.matches_checksum(data) else None

    def is_probably_cached(self, byte_range: ByteRange) -> bool:
        """Return whether the end of `byte_range` has been written. Ranges are written forwards, and holes are zeros."""
        start = max(0, byte_range.size - _PROBE_BYTES)
        return any(self._read_bytes(byte_range, start, byte_range.size - start) or b"")

    def close_files(self) -> None:
        """Close the files that reads keep open."""
        self._open_files = {}

    def strip_cached(self, ranges: Sequence[ByteRange]) -> list[ByteRange]:
        """Return the coalesced `ranges` without the cached ones at their start and end, and mark those as used."""
        has_files = False
        for extent in self._split_by_segment(ranges) if self._capacity_bytes else []:
            with suppress(OSError):
                os.utime(extent.cache_path)
                has_files = True
        if not has_files:
            return list(ranges)
        remaining_ranges = list(dropwhile(self.read_range, ranges))
        while len(remaining_ranges) > 1 and self.read_range(remaining_ranges[-1]):
            remaining_ranges.pop()
        return remaining_ranges

    def can_store(self, byte_range: ByteRange) -> bool:
        """Return whether the cache is large enough for `byte_range`."""
        _, offset = self.locate_range(byte_range)
        return self._can_store_file(offset + byte_range.size)

    def create_writer(self, ranges: Sequence[ByteRange]) -> ChunkConsumer:
        """Return a function that writes the chunks of a response for the coalesced `ranges` to the cache."""
        extents = [extent for extent in self._split_by_segment(ranges) if self._can_store_file(extent.file_size)]
        files: dict[_SegmentExtent, OpenFile] = {}

        def write_chunk(chunk_offset: int, chunk: bytes) -> None:
            for extent in extents:
                start = max(extent.start, chunk_offset)
                end = min(extent.end, chunk_offset + len(chunk))
                if start >= end:
                    continue
                with suppress(OSError):
                    if extent not in files:
                        files[extent] = self._open_for_writing(extent)
                    data = memoryview(chunk)[start - chunk_offset : end - chunk_offset]
                    os.pwrite(files[extent].descriptor, data, extent.cache_offset + start - extent.start)
                if end == extent.end:
                    files.pop(extent, None)

        return write_chunk

    @contextmanager
    def lock_range(self, byte_range: ByteRange) -> Iterator[None]:
        """Exclude the node's other threads and processes, so that a large range that all need is downloaded once."""
        with ExitStack() as stack:
            if self._capacity_bytes:
                path, _ = self.locate_range(byte_range)
                with suppress(OSError):
                    stack.enter_context(lock_file(path, timeout=_RANGE_LOCK_TIMEOUT_SECONDS))
            yield

    def _read_bytes(self, byte_range: ByteRange, start: int, size: int) -> bytes | None:
        """Return `size` unverified bytes from `start` in `byte_range`, or None if its cache file cannot be read."""
        store, name, offset, range_size, _ = byte_range
        segment_key = (store, name, offset // _SEGMENT_BYTES)
        file = self._open_files.get(segment_key)
        try:  # This runs for each sample, and context managers would double its cost.
            if not file:
                if not self._capacity_bytes:
                    return None
                file = OpenFile(self.locate_range(byte_range)[0])
                if len(self._open_files) >= _MAX_OPEN_FILES:
                    self.close_files()
                if range_size <= _SEGMENT_BYTES:  # An open file occupies the disk even after its eviction.
                    self._open_files[segment_key] = file
            return os.pread(file.descriptor, size, offset % _SEGMENT_BYTES + start)
        except OSError:
            self._open_files.pop(segment_key, None)
            return None

    def _split_by_segment(self, ranges: Sequence[ByteRange]) -> list[_SegmentExtent]:
        extents = []
        for _, group in groupby(ranges, lambda byte_range: byte_range.offset // _SEGMENT_BYTES):
            segment_ranges = list(group)
            first_range = segment_ranges[0]
            extents.append(_SegmentExtent(first_range.offset, segment_ranges[-1].end, *self.locate_range(first_range)))
        return extents

    def _can_store_file(self, file_size: int) -> bool:
        return file_size <= self._capacity_bytes * _FRACTION_KEPT_ON_EVICTION

    def _open_for_writing(self, extent: _SegmentExtent) -> OpenFile:
        """Open the cache file of `extent`, and account for the bytes by which it will grow."""
        file = OpenFile(extent.cache_path, os.O_WRONLY | os.O_CREAT)
        added_bytes = extent.file_size - os.fstat(file.descriptor).st_size
        if added_bytes > 0:
            with self._usage_thread_lock:
                self._added_bytes += added_bytes
                if added_bytes <= self._reserved_bytes:
                    self._reserved_bytes -= added_bytes
                else:
                    self._extend_file(file.descriptor, extent.file_size)
        return file

    def _extend_file(self, descriptor: int, file_size: int) -> None:
        """Extend a cache file to at least `file_size` bytes and renew the reservation, evicting files if necessary."""
        with self._open_usage_file() as usage_descriptor:
            reserved_bytes = min(4 * self._added_bytes, int(self._capacity_bytes * _MAX_RESERVED_FRACTION))
            added_bytes = max(0, file_size - os.fstat(descriptor).st_size) + reserved_bytes
            usage_record = os.pread(usage_descriptor, _USAGE_FILE_BYTES, 0)
            used_bytes = int.from_bytes(usage_record, "little")
            if not usage_record or used_bytes + added_bytes > self._capacity_bytes:
                max_bytes = int(self._capacity_bytes * _FRACTION_KEPT_ON_EVICTION) - added_bytes
                used_bytes = evict_entries(Path(self.directory), max_bytes=max_bytes, pattern=_SEGMENT_FILE_PATTERN)
            # Record the usage first, so that a process killed between these two calls leaves an overestimate.
            os.pwrite(usage_descriptor, (used_bytes + added_bytes).to_bytes(_USAGE_FILE_BYTES, "little"), 0)
            self._reserved_bytes = reserved_bytes
            # Without the lock, another process may have extended the file, which `ftruncate` would shrink.
            if os.fstat(descriptor).st_size < file_size:
                os.pwrite(descriptor, b"\0", file_size - 1)

    @contextmanager
    def _open_usage_file(self) -> Iterator[int]:
        """Yield its descriptor, locked if possible. Unlocked updates may be lost, which the next eviction corrects."""
        path = f"{self.directory}/{_USAGE_FILE_NAME}"
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_file(path, timeout=self._usage_lock_timeout))
                self._usage_lock_timeout = _USAGE_LOCK_TIMEOUT_SECONDS
            except BlockingIOError:
                self._usage_lock_timeout = 0  # Do not wait for the same holder again.
            descriptor = os.open(path, os.O_RDWR)
            stack.callback(os.close, descriptor)
            yield descriptor


def remove_cached_files(cache_root: Path, store: Store, names: Iterable[str]) -> None:
    """Remove the cached ranges of the files `names` of `store`. The usage file is corrected at the next eviction."""
    url_hashes = {hash_url(store, name) for name in names}
    with suppress(OSError):
        for path in get_private_directory(cache_root, _CACHE_NAME).iterdir():
            if path.name.partition("-")[0] in url_hashes:
                path.unlink(missing_ok=True)


@lru_cache(4096)
def hash_url(store: Store, name: str) -> str:
    """Return the hexadecimal hash that identifies the file `name` of `store` in the cache."""
    return compute_checksum(store.get_url(name).encode(errors="surrogatepass"))
