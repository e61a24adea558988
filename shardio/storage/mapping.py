"""Memory mappings of byte ranges that cannot raise SIGBUS.

Reading a mapping kills the process if its file has been truncated, which `cp` does to its destination. A file is
therefore mapped only if it is in the cache, whose files never shrink, or while a lease makes its writers wait.
"""

import fcntl
import mmap
import os
import signal
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from shardio.storage.range_cache import RangeCache
from shardio.storage.ranges import ByteRange
from shardio.storage.store import RequestContext

_MAX_VERIFIED_MAPPINGS = 16_384
_MOUNTS_PATH = Path("/proc/self/mountinfo")
_NODE_LOCAL_FILE_SYSTEMS = {
    "btrfs",
    "erofs",
    "ext2",
    "ext3",
    "ext4",
    "f2fs",
    "overlay",
    "squashfs",
    "tmpfs",
    "xfs",
    "zfs",
}


class RangeMapper:
    """Maps byte ranges and verifies their checksums. A checksum is computed again only if the file has changed."""

    def __init__(self) -> None:
        self._verified_mappings: set[tuple[ByteRange, Hashable]] = set()

    def map_leased_file(self, byte_range: ByteRange, file: BinaryIO) -> memoryview | None:
        """Map `byte_range` in its own `file`. Each method returns None if it fails or the checksum differs."""
        status = os.fstat(file.fileno())
        return self._map_range(byte_range, file, byte_range.offset, (status.st_ino, status.st_ctime_ns))

    def map_copy(
        self, range_cache: RangeCache, byte_range: ByteRange, write_copy: Callable[[], object]
    ) -> memoryview | None:
        """Map `byte_range` in the cache. On a miss, one of the node's processes calls `write_copy`."""
        if view := self._map_cache_file(range_cache, byte_range):
            return view
        with range_cache.lock_range(byte_range):
            if view := self._map_cache_file(range_cache, byte_range):
                return view
            write_copy()
        return self._map_cache_file(range_cache, byte_range)

    def map_local_copy(self, range_cache: RangeCache, byte_range: ByteRange) -> memoryview | None:
        """Like `map_copy`, for a local file. A copy is of one version of it, so that a change is detected."""
        store, name, offset, size, _ = byte_range
        versioned_range = byte_range._replace(name=f"{name} {store.get_status(name).version}")

        def write_copy() -> None:
            store.stream_range(name, offset, size, range_cache.create_writer([versioned_range]), RequestContext())

        return self.map_copy(range_cache, versioned_range, write_copy)

    def _map_cache_file(self, range_cache: RangeCache, byte_range: ByteRange) -> memoryview | None:
        path, offset = range_cache.locate_range(byte_range)
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            with suppress(OSError):  # Record the use in the access time. A new `st_mtime` would repeat the checksum.
                os.utime(file.fileno(), ns=(time.time_ns(), status.st_mtime_ns))
            return self._map_range(byte_range, file, offset, (status.st_ino, status.st_mtime_ns))
        return None

    def _map_range(
        self, byte_range: ByteRange, file: BinaryIO, offset: int, file_version: Hashable
    ) -> memoryview | None:
        padding = offset % mmap.ALLOCATIONGRANULARITY
        try:
            length = padding + byte_range.size
            mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset - padding)
        except OSError, ValueError:
            return None
        view = memoryview(mapping)[padding:]
        mapping_key = (byte_range, file_version)
        if mapping_key not in self._verified_mappings and not byte_range.matches_checksum(view):
            return None
        if len(self._verified_mappings) >= _MAX_VERIFIED_MAPPINGS:
            self._verified_mappings.clear()
        self._verified_mappings.add(mapping_key)
        return view


@contextmanager
def lease_file(path: str) -> Iterator[BinaryIO | None]:
    """Open `path` with a Linux read lease: a process that opens it for writing waits until the block ends.

    Yield None if there can be no lease: the file is unreadable, is open for writing, belongs to another user, or can
    be written by other nodes.
    """
    with ExitStack() as stack:
        leased_file = None
        with suppress(OSError):
            file = stack.enter_context(open(path, "rb", buffering=0))
            if hasattr(fcntl, "F_SETLEASE") and is_node_local(os.fstat(file.fileno()).st_dev):
                # The kernel announces a waiting writer with SIGIO, which is fatal. SIGURG is ignored by default.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                stack.callback(_release_lease, file)
                leased_file = file
        yield leased_file


@cache
def is_node_local(device: int) -> bool:
    """Return whether only this node can change the files whose `st_dev` is `device`."""
    with suppress(OSError):
        for mount in _MOUNTS_PATH.read_text(errors="replace").splitlines():
            fields = mount.split()
            if fields[2] == f"{os.major(device)}:{os.minor(device)}":
                return fields[fields.index("-") + 1] in _NODE_LOCAL_FILE_SYSTEMS
    return True  # A Btrfs subvolume or a layer of an overlay has a device number but no mount.


def _release_lease(file: BinaryIO) -> None:
    """Closing `file` is not enough: a mapping or a forked worker may hold a duplicate of its descriptor."""
    with suppress(BlockingIOError):  # The kernel revokes a lease after a writer has waited for 45 seconds.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
