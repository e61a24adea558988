"""Checksum-verified reads of byte ranges: directly from local files, or from object stores through the disk cache."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Self

from shardio.errors import CorpusError, CorruptDataError, StorageError
from shardio.storage.downloads import MISSING_FILE_REASON, Downloader, translate_missing_file
from shardio.storage.local import LocalStore
from shardio.storage.mapping import RangeMapper, is_node_local, lease_file
from shardio.storage.open_file import OpenFile
from shardio.storage.options import RemoteOptions
from shardio.storage.range_cache import RangeCache
from shardio.storage.ranges import MAX_REQUEST_GAP_BYTES, ByteRange, compute_checksum
from shardio.storage.store import RequestContext, Store

MIN_MAPPED_BYTES = 4 * 2**20
"""`read_mapped` copies smaller ranges, because each mapping holds a file descriptor."""

_MAX_OPEN_FILES = 128
# Below this size, a second system call for a cached range costs more than its page faults.
_MIN_DEFERRED_BYTES = 2**13

_logger = logging.getLogger("shardio")


class Fetcher:
    """Reads byte ranges for the threads of one process, and verifies their checksums.

    Exiting its `with` block cancels the queued requests and all retries. A range that is truncated, fails its checksum
    or is in a missing file raises `CorruptDataError`. Any other failure raises `StorageError`.

    Args:
        options: The cache settings.

    Attributes:
        request_context: Counts cache hits, cache misses and retries.

    Example:
        with Fetcher(RemoteOptions()) as fetcher:
            fetcher.prefetch_ranges(ranges)
            get_data = fetcher.request_range(ranges[0])
            data = get_data()
    """

    def __init__(self, options: RemoteOptions) -> None:
        self.request_context = RequestContext()
        self._options = options
        self._downloader: Downloader | None = None
        self._downloader_lock = threading.Lock()
        self._get_open_file = lru_cache(_MAX_OPEN_FILES)(_open_local_file)
        self._mapper = RangeMapper()
        self._has_logged_prefetch_failure = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.request_context.cancelled.set()
        self._get_open_file.cache_clear()
        if self._downloader:
            self._downloader.registry.close()
            self._downloader.range_cache.close_files()

    def request_range(self, byte_range: ByteRange) -> Callable[[], bytes]:
        """Return a function that returns the bytes of `byte_range`. A network request starts in the background.

        The function may be kept: it does not cache an error.
        """
        if type(byte_range.store) is LocalStore:
            return partial(self._read_local, byte_range)
        downloader = self._get_downloader()
        data = downloader.range_cache.read_range(byte_range)
        self.request_context.increment_count("cache_misses" if data is None else "cache_hits")
        return downloader.request_range(byte_range) if data is None else partial(bytes, data)

    def request_ranges(self, ranges: Mapping[int, ByteRange]) -> Callable[[int], bytes]:
        """Fetch the remote `ranges` that are not cached concurrently, and wait for them.

        Returns:
            A thread-safe function that returns the bytes for a key of `ranges`, once per key. It reads local ranges and
            large cached ones on demand, so that each reuses the memory of the previous one while that is in the CPU
            cache. Holding those of an entire batch would cost a page fault for each 4 kB.
        """
        remote_ranges = {
            key: byte_range for key, byte_range in ranges.items() if type(byte_range.store) is not LocalStore
        }
        read_local = self._read_local
        if not remote_ranges:
            return lambda key: read_local(ranges[key])
        data_by_key = self._fetch_batch(remote_ranges)
        downloader = self._get_downloader()

        def read_range(key: int) -> bytes:
            if key in data_by_key:
                return data_by_key.pop(key)
            if key in remote_ranges:
                return downloader.range_cache.read_range(ranges[key]) or downloader.fetch_range(ranges[key])
            return read_local(ranges[key])

        return read_range

    def prefetch_ranges(
        self, ranges: Iterable[ByteRange], max_gap_bytes: int = MAX_REQUEST_GAP_BYTES
    ) -> list[Future[None]]:
        """Start to download the remote `ranges`, which are in file order, to the cache. Return a future per request.

        Ranges that are at most `max_gap_bytes` apart share a request.
        """
        remote_ranges: Iterator[ByteRange] = (
            byte_range for byte_range in ranges if type(byte_range.store) is not LocalStore
        )
        first_range = next(remote_ranges, None)
        if first_range is None:
            return []
        remote_ranges = chain([first_range], remote_ranges)
        return self._get_downloader().prefetch_ranges(remote_ranges, max_gap_bytes, self.log_prefetch_failure)

    def announce_prefetch(self) -> AbstractContextManager[None]:
        """Return a block in which to determine ranges and prefetch them. Cache misses on this node wait for it."""
        return self._get_downloader().registry.announce_planning()

    def log_prefetch_failure(self, future: Future[None]) -> None:
        """Log the error of a finished prefetch, as a warning the first time. A read of its ranges tries again."""
        if future.cancelled() or self.request_context.cancelled.is_set():
            return
        error = future.exception()
        if error is None or isinstance(error, CorruptDataError | CorpusError):  # The read reports which sample it is.
            return
        level = logging.DEBUG if self._has_logged_prefetch_failure else logging.WARNING
        self._has_logged_prefetch_failure = True
        traceback = None if isinstance(error, StorageError) else error
        _logger.log(level, "A prefetch failed, so its data is read on demand: %s", error, exc_info=traceback)

    def read_mapped(self, byte_range: ByteRange) -> bytes | memoryview:
        """Return the bytes of `byte_range`, memory-mapped if possible when there are at least `MIN_MAPPED_BYTES`.

        The result may be kept, because the mapping is of a copy in the cache. The processes of a node share that copy.
        """
        # On a network file system, another node could evict the copy during the lifetime of the mapping.
        if byte_range.size < MIN_MAPPED_BYTES or not is_node_local(self._get_downloader().range_cache.device):
            return self.request_range(byte_range)()
        return self._map_cached_copy(byte_range)

    @contextmanager
    def open_mapped(self, byte_range: ByteRange) -> Iterator[bytes | memoryview]:
        """Yield the bytes of `byte_range` for the duration of a short block, in which a slice costs only its size.

        Unlike `read_mapped`, this makes no copy of a local file that can be leased.
        """
        if byte_range.size < MIN_MAPPED_BYTES:
            yield self.request_range(byte_range)()
            return
        if type(byte_range.store) is LocalStore:
            with lease_file(byte_range.store.get_url(byte_range.name)) as file:
                if file:
                    yield self._mapper.map_leased_file(byte_range, file) or self._read_local(byte_range)
                    return
        yield self._map_cached_copy(byte_range)

    def _map_cached_copy(self, byte_range: ByteRange) -> bytes | memoryview:
        """Map the copy of `byte_range` in the cache. If that fails, read it, which raises if it is corrupt."""
        range_cache = self._get_downloader().range_cache
        if not range_cache.can_store(byte_range):
            return self.request_range(byte_range)()
        if type(byte_range.store) is LocalStore:
            with translate_missing_file():
                return self._mapper.map_local_copy(range_cache, byte_range) or self._read_local(byte_range)
        fetch_range = partial(self._get_downloader().fetch_range, byte_range)
        return self._mapper.map_copy(range_cache, byte_range, fetch_range) or fetch_range()

    def _fetch_batch(self, ranges: Mapping[int, ByteRange]) -> dict[int, bytes]:
        """Return the bytes of the remote `ranges`, except those that can be left in the cache and the corrupt ones."""
        downloader = self._get_downloader()
        range_cache = downloader.range_cache
        data_by_key = {}
        missing_ranges = {}
        for key, byte_range in ranges.items():
            if byte_range.size >= _MIN_DEFERRED_BYTES and range_cache.is_probably_cached(byte_range):
                continue
            if (data := range_cache.read_range(byte_range)) is None:
                missing_ranges[key] = byte_range
            else:
                data_by_key[key] = data
        self.request_context.increment_count("cache_hits", len(ranges) - len(missing_ranges))
        self.request_context.increment_count("cache_misses", len(missing_ranges))
        requests = downloader.request_ranges(list(missing_ranges.values()))
        for key, byte_range in missing_ranges.items():
            if byte_range in requests:
                with suppress(CorruptDataError):  # It is raised again when this key is read.
                    data_by_key[key] = requests[byte_range]()
        return data_by_key

    def _get_downloader(self) -> Downloader:
        """It is created lazily, so that a local corpus needs no cache directory."""
        if self._downloader:
            return self._downloader
        with self._downloader_lock:
            if self._downloader is None:
                range_cache = RangeCache(self._options.cache_root, self._options.cache_bytes)
                self._downloader = Downloader(range_cache, self.request_context)
            return self._downloader

    def _read_local(self, byte_range: ByteRange) -> bytes:
        store, name, offset, size, checksum = byte_range
        try:
            file = self._get_open_file(store, name)  # This reference keeps the descriptor open during the read.
            data = os.pread(file.descriptor, size, offset)
        except FileNotFoundError:
            raise CorruptDataError(MISSING_FILE_REASON) from None
        except OSError as error:
            raise StorageError(error.strerror or str(error), url=store.get_url(name)) from None
        if compute_checksum(data) != checksum:
            byte_range.verify_checksum(data)
        return data


def _open_local_file(store: Store, name: str) -> OpenFile:
    return OpenFile(store.get_url(name))
