"""Tells the processes of a node which ranges are about to arrive in their cache.

A `Loader` prefetches in its own process and decodes in its workers. A worker that requested each cache miss would send
hundreds of requests per batch for bytes that are already being downloaded. So each download holds a shared lock on its
bytes in an empty file, in which a hash of the URL selects a region. Readers only test those locks, and the kernel
releases them when a process dies. They are hints: without them, or after a hash collision, reading is only slower.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from shardio.storage.open_file import OpenFile
from shardio.storage.range_cache import hash_url
from shardio.storage.ranges import ByteRange

_FILE_NAME = "downloads.lock"
# Planning locks one byte for each second of Unix time in which it applies, so the lock of a suspended process expires.
_MAX_PLANNING_SECONDS = 10
_FIRST_DOWNLOAD_OFFSET = 2**40
_FLOCK_STRUCT = struct.Struct("hhqqi4x")  # Type, whence, start, length and process id.


class DownloadRegistry:
    """The locks of one `Downloader`. They belong to an open file description, which is specific to Linux.

    Args:
        directory: The cache directory, or "" if there is no cache.
    """

    def __init__(self, directory: str) -> None:
        self._path = f"{directory}/{_FILE_NAME}" if directory and hasattr(fcntl, "F_OFD_SETLK") else ""
        self._lock_file = self._open_file()
        self._test_file = self._open_file()  # A description never conflicts with its own locks.

    def add_download(self, ranges: Sequence[ByteRange]) -> None:
        """Announce a download of the coalesced `ranges`."""
        _set_lock(self._lock_file, fcntl.F_RDLCK, _locate_lock(ranges[0]), ranges[-1].end - ranges[0].offset)

    def remove_download(self, ranges: Sequence[ByteRange]) -> None:
        """Undo `add_download`."""
        _set_lock(self._lock_file, fcntl.F_UNLCK, _locate_lock(ranges[0]), ranges[-1].end - ranges[0].offset)

    def close(self) -> None:
        """Remove all downloads. Closing the file is not enough: a forked worker may hold a duplicate."""
        lock_file = self._lock_file
        self._lock_file = None
        _set_lock(lock_file, fcntl.F_UNLCK, 0, 2**63 - 1)

    @contextmanager
    def announce_planning(self) -> Iterator[None]:
        """Make every range pending during the block that determines the downloads, for at most 10 seconds."""
        file = self._open_file()
        start_time = int(time.time())
        _set_lock(file, fcntl.F_RDLCK, start_time, _MAX_PLANNING_SECONDS)
        try:
            yield
        finally:
            _set_lock(file, fcntl.F_UNLCK, start_time, _MAX_PLANNING_SECONDS)

    def is_pending(self, byte_range: ByteRange) -> bool:
        """Return whether a download on this node contains `byte_range`, or may soon."""
        # In this order, a download that is added between the two tests is not missed.
        return self._is_locked(int(time.time())) or self._is_locked(_locate_lock(byte_range))

    def _is_locked(self, offset: int) -> bool:
        if self._test_file:
            with suppress(OSError):
                query = _FLOCK_STRUCT.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
                lock_type, *_ = _FLOCK_STRUCT.unpack(fcntl.fcntl(self._test_file.descriptor, fcntl.F_OFD_GETLK, query))
                return bool(lock_type != fcntl.F_UNLCK)
        return False

    def _open_file(self) -> OpenFile | None:
        with suppress(OSError):
            return OpenFile(self._path, os.O_RDWR | os.O_CREAT)
        return None


def _set_lock(file: OpenFile | None, lock_type: int, offset: int, size: int) -> None:
    if file and size:  # A size of 0 would extend to the end of the file.
        with suppress(OSError):
            fcntl.fcntl(file.descriptor, fcntl.F_OFD_SETLK, _FLOCK_STRUCT.pack(lock_type, os.SEEK_SET, offset, size, 0))


def _locate_lock(byte_range: ByteRange) -> int:
    """Return the offset of the first byte of `byte_range` in the lock file. It fits a signed 64-bit integer."""
    url_hash = int(hash_url(byte_range.store, byte_range.name), 16)
    return _FIRST_DOWNLOAD_OFFSET + (url_hash + byte_range.offset) % 2**62
