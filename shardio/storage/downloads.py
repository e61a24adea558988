"""Downloads of coalesced ranges into the disk cache, and reads of the ranges that the cache does not have yet.

What happens on a cache miss depends on the queued or running download that contains the range:

- There is none: the range is requested on its own.
- It is not much larger than the range: it is started immediately, so that no byte is transferred twice.
- It is much larger, belongs to another process or is still being planned: the reader waits for it, and after a
  timeout sends a hedged request for the range alone.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from shardio.concurrency import ThreadPool
from shardio.errors import CorruptDataError, MissingFileError, StorageError
from shardio.storage.download_registry import DownloadRegistry
from shardio.storage.range_cache import RangeCache
from shardio.storage.ranges import ByteRange, group_by_request
from shardio.storage.store import RequestContext

# The fixed cost of a request is about that of receiving this many bytes.
_REQUEST_OVERHEAD_BYTES = 1_000_000

_DEMAND_THREAD_COUNT = 64
_LARGE_PREFETCH_THREAD_COUNT = 12
_SMALL_PREFETCH_THREAD_COUNT = 64
# These three limit hedged requests to about 100 per second. Without a limit they would slow the prefetching, which
# would cause more cache misses and so more hedged requests.
_HEDGE_THREAD_COUNT = 32
_HEDGE_DELAY_SECONDS = 0.25
_HEDGE_BYTES_PER_SECOND = 100 * _REQUEST_OVERHEAD_BYTES
_POLL_SECONDS = 0.01

MISSING_FILE_REASON = "is in a file that is missing"


class _RequestPools:
    """The thread pools that all downloaders of a process use. Their threads start on demand."""

    def __init__(self) -> None:
        self._create_pools()
        os.register_at_fork(after_in_child=self._create_pools)

    def _create_pools(self) -> None:
        self.demand = ThreadPool(_DEMAND_THREAD_COUNT, "fetch")
        self.hedge = ThreadPool(_HEDGE_THREAD_COUNT, "fetch-hedge")
        self.large_prefetch = ThreadPool(_LARGE_PREFETCH_THREAD_COUNT, "fetch-prefetch")
        self.small_prefetch = ThreadPool(_SMALL_PREFETCH_THREAD_COUNT, "fetch-prefetch")


_pools = _RequestPools()


@dataclass(slots=True, eq=False)
class _Download:
    """Coalesced ranges to write to the cache. The first thread to acquire `lock` runs it, and completes `future`."""

    ranges: list[ByteRange]
    lock: threading.Lock = field(default_factory=threading.Lock)
    future: Future[None] = field(default_factory=Future)
    is_expedited: bool = False

    @property
    def size(self) -> int:
        return self.ranges[-1].end - self.ranges[0].offset

    def is_much_larger_than(self, byte_range: ByteRange) -> bool:
        return self.size > 2 * byte_range.size + _REQUEST_OVERHEAD_BYTES


class Downloader:
    """The network side of a `Fetcher`, which documents the errors. It is thread-safe.

    Args:
        range_cache: Receives everything that is downloaded.
        context: Counts the retries. Once it is cancelled, queued requests raise `CancelledError`.
    """

    def __init__(self, range_cache: RangeCache, context: RequestContext) -> None:
        self.range_cache = range_cache
        self.registry = DownloadRegistry(range_cache.directory)
        self._context = context
        self._in_flight: dict[ByteRange, _Download] = {}
        self._hedge_lock = threading.Lock()

    def prefetch_ranges(
        self, ranges: Iterable[ByteRange], max_gap_bytes: int, on_done: Callable[[Future[None]], None]
    ) -> list[Future[None]]:
        """Queue a download for each group of close `ranges`. `on_done` receives its outcome."""
        futures = []
        with self.registry.announce_planning():
            for coalesced_ranges in group_by_request(ranges, max_gap_bytes):
                download = self._register_download(coalesced_ranges)
                download.future.add_done_callback(on_done)
                pool = _pools.large_prefetch if download.size > _REQUEST_OVERHEAD_BYTES else _pools.small_prefetch
                futures.append(self._submit_task(pool, self._run_download, download))
        return futures

    def request_range(self, byte_range: ByteRange, may_wait: bool = True) -> Callable[[], bytes]:
        """Start to fetch a range after a cache miss, and return a function that waits for its bytes.

        With `may_wait`, a request for a range that another download will deliver is delayed.
        """
        if self._expedite_download(byte_range):
            return partial(self.fetch_range, byte_range)
        if may_wait and self._is_pending(byte_range):
            future = self._submit_task(_pools.hedge, self._fetch_hedged, byte_range)
        elif byte_range.size > _REQUEST_OVERHEAD_BYTES and self.range_cache.can_store(byte_range):
            # A download streams in chunks, so the pool's thread does not allocate the entire range.
            self._register_download([byte_range])
            self._expedite_download(byte_range)
            return partial(self.fetch_range, byte_range)
        else:
            future = self._submit_task(_pools.demand, self.fetch_range, byte_range)
        return partial(self._wait_for_range, byte_range, future)

    def request_ranges(self, ranges: Sequence[ByteRange]) -> dict[ByteRange, Callable[[], bytes]]:
        """Like `request_range` for all misses of a batch. This thread waits for the downloads that will deliver them.

        The timeout is proportional to the cost of the hedged requests, so hundreds of short clips wait for longer.
        The result omits the ranges that have arrived in the cache meanwhile.
        """
        requests = {}
        pending_ranges = []
        for byte_range in dict.fromkeys(ranges):
            if self._expedite_download(byte_range) or not self._is_pending(byte_range):
                requests[byte_range] = self.request_range(byte_range, may_wait=False)
            else:
                pending_ranges.append(byte_range)
        if pending_ranges:
            cost_bytes = sum(_REQUEST_OVERHEAD_BYTES + byte_range.size for byte_range in pending_ranges)
            with self._hedge_lock:
                self._wait_for_downloads(pending_ranges, cost_bytes / _HEDGE_BYTES_PER_SECOND)
        for byte_range in pending_ranges:
            if not self.range_cache.is_probably_cached(byte_range):
                requests[byte_range] = self.request_range(byte_range, may_wait=False)
        return requests

    def fetch_range(self, byte_range: ByteRange) -> bytes:
        """Return a range after a cache miss, through its in-flight download unless that is much larger."""
        download = self._in_flight.get(byte_range)
        if download and not download.is_much_larger_than(byte_range):
            self._run_download(download)
            download.future.result()
        data = self.range_cache.read_range(byte_range)
        if data is None:
            store, name, offset, size, _ = byte_range
            with translate_missing_file():
                data = store.read_range(name, offset, size, self._context)
            byte_range.verify_checksum(data)
            write_chunk = self.range_cache.create_writer([byte_range])
            write_chunk(offset, data)
        return data

    def _is_pending(self, byte_range: ByteRange) -> bool:
        return byte_range in self._in_flight or self.registry.is_pending(byte_range)

    def _wait_for_downloads(self, ranges: Sequence[ByteRange], timeout: float) -> None:
        """Poll, because the downloads may belong to another process. If that is suspended, another may deliver them."""
        deadline = time.monotonic() + timeout
        for byte_range in ranges:
            while not self._expedite_download(byte_range) and self._is_pending(byte_range):
                if self.range_cache.is_probably_cached(byte_range):
                    break
                if time.monotonic() >= deadline or self._context.cancelled.wait(_POLL_SECONDS):
                    return

    def _fetch_hedged(self, byte_range: ByteRange) -> bytes:
        self._wait_for_downloads([byte_range], _HEDGE_DELAY_SECONDS)
        return self.fetch_range(byte_range)

    def _wait_for_range(self, byte_range: ByteRange, future: Future[bytes]) -> bytes:
        """Return the result of `future`. If it failed before this call, the cause may have ended, so fetch again."""
        if future.done() and isinstance(future.exception(), StorageError):
            return self.fetch_range(byte_range)
        return future.result()

    def _register_download(self, ranges: list[ByteRange]) -> _Download:
        download = _Download(ranges)
        self._in_flight |= dict.fromkeys(ranges, download)
        self.registry.add_download(ranges)
        return download

    def _expedite_download(self, byte_range: ByteRange) -> bool:
        """Start the queued download of `byte_range` now. Return False if there is none, or if it is much larger."""
        download = self._in_flight.get(byte_range)
        if not download or download.is_much_larger_than(byte_range):
            return False
        if not download.is_expedited and not download.lock.locked():
            download.is_expedited = True
            self._submit_task(_pools.demand, self._run_download, download)
        return True

    def _run_download(self, download: _Download) -> None:
        """Run `download` unless another thread has.

        A failure is stored in its future, and is raised only for a cache miss that waits for it. A later miss retries.
        """
        with download.lock:
            if download.future.done():
                return
            try:
                self._stream_to_cache(download.ranges)
                download.future.set_result(None)
            except Exception as error:
                download.future.set_exception(error)
            self.registry.remove_download(download.ranges)
            for byte_range in download.ranges:
                self._in_flight.pop(byte_range, None)

    def _stream_to_cache(self, ranges: list[ByteRange]) -> None:
        uncached_ranges = self.range_cache.strip_cached(ranges)
        if not uncached_ranges:
            return
        store, name, offset, _, _ = uncached_ranges[0]
        size = uncached_ranges[-1].end - offset
        with translate_missing_file():
            store.stream_range(name, offset, size, self.range_cache.create_writer(uncached_ranges), self._context)

    def _submit_task[T](self, pool: ThreadPool, function: Callable[..., T], *arguments: object) -> Future[T]:
        def run_unless_cancelled() -> T:
            if self._context.cancelled.is_set():
                raise CancelledError
            return function(*arguments)

        return pool.submit(run_unless_cancelled)


@contextmanager
def translate_missing_file() -> Iterator[None]:
    """Raise `CorruptDataError` instead of `MissingFileError`: the index refers to the file, so it must exist."""
    try:
        yield
    except MissingFileError:
        raise CorruptDataError(MISSING_FILE_REASON) from None
