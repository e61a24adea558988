"""Access by URL to the files that a corpus is built from or refers to, which may be in any number of stores."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from shardio.concurrency import ThreadPool, map_ordered
from shardio.errors import (
    BadSampleError,
    IsDirectoryError,
    MissingFileError,
    MissingSampleFileError,
    ShardioError,
    StorageError,
)
from shardio.storage import StorageOptions, urls
from shardio.storage.local import LocalStore, get_local_status
from shardio.storage.options import RemoteOptions
from shardio.storage.retry import Retrier
from shardio.storage.store import Store

_MAX_CACHED_STORES = 4096
_THREAD_COUNT = 16
_TIMED_CALL_COUNT = 5
_SLOW_CALL_SECONDS = 100e-6


class StoreResolver:
    """Resolves file URLs to stores, and classifies storage failures. It can be pickled.

    A missing file raises `MissingSampleFileError`, and a directory or an unreadable local file `BadSampleError`; their
    messages do not contain the URL. Any other remote failure stays a `StorageError`, so that an outage never causes
    samples to be skipped.

    Args:
        dest: The corpus being written, or "". If it is remote, `storage_options` apply only to URLs with its scheme.
        storage_options: Passed to fsspec.
        remote: The timeout, retry and cache settings of remote stores.

    Example:
        resolver = StoreResolver("", storage_options)
        header = resolver.read_bytes("s3://bucket/audio/1.wav", size=44)
    """

    def __init__(
        self, dest: str | os.PathLike[str], storage_options: StorageOptions | None, remote: RemoteOptions | None = None
    ) -> None:
        self._dest_scheme = urls.get_scheme(os.fspath(dest))
        self._storage_options = storage_options
        self._remote = remote
        self._stores: dict[str, Store] = {}
        self._retriers: dict[str, Retrier] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_stores": {}}

    def resolve_url(self, url: str) -> tuple[Store, str]:
        """Return the store for the directory that contains the file `url`, and the file's name in it."""
        directory, name = urls.split(urls.to_absolute(url))
        store = self._stores.get(directory)
        if store is None:
            if len(self._stores) >= _MAX_CACHED_STORES:
                self._stores.clear()
            store = self._open_remote_store(directory) if urls.get_scheme(directory) else LocalStore(directory)
            self._stores[directory] = store
        return store, name

    def get_status(self, url: str) -> tuple[int, str]:
        """Return the size and version of the file `url`."""
        try:
            if url.startswith("/"):
                return get_local_status(url)
            store, name = self.resolve_url(url)
            return store.get_status(name)
        except StorageError as error:
            raise self._classify_error(error, url) from None

    def read_bytes(self, url: str, offset: int = 0, size: int | None = None) -> bytes:
        """Return `size` bytes from `offset`, or fewer only at the end of the file. With no `size`, the entire file."""
        store, name = self.resolve_url(url)
        if size == 0:
            return b""
        try:
            return store.read_file(name) if size is None else store.read_range(name, offset, size)
        except StorageError as error:
            raise self._classify_error(error, url) from None

    @staticmethod
    def map_urls[T](function: Callable[[str], T], file_urls: Sequence[str]) -> list[T]:
        """Return `function(url)` for each of `file_urls`, using threads if a URL is remote or the first calls are slow.

        Threads hide the latency of an object store or a network file system, but only add overhead on a local disk.
        """
        results = []
        slow_call_count = 0
        for url in file_urls[:_TIMED_CALL_COUNT]:
            start_time = time.perf_counter()
            results.append(function(url))
            if time.perf_counter() - start_time > _SLOW_CALL_SECONDS:
                slow_call_count += 1
        remaining_urls = file_urls[_TIMED_CALL_COUNT:]
        if slow_call_count < _TIMED_CALL_COUNT / 2 and "://" not in "".join(remaining_urls):
            return results + list(map(function, remaining_urls))
        with ThreadPool(_THREAD_COUNT, "resolve") as pool:
            return results + list(map_ordered(pool, function, remaining_urls, lookahead=4 * _THREAD_COUNT))

    def _open_remote_store(self, directory: str) -> Store:
        """The directories of a bucket or host share one retrier, which knows whether that host has responded."""
        from shardio.storage.remote import RemoteStore  # fsspec is slow to import.

        storage_options = self._storage_options if self._dest_scheme in ("", urls.get_scheme(directory)) else None
        origin = "/".join(urls.to_canonical(directory).split("/")[:3])
        store = RemoteStore(
            directory, storage_options or {}, self._remote or RemoteOptions(), self._retriers.get(origin)
        )
        self._retriers[origin] = store.retrier
        return store

    def _classify_error(self, error: StorageError, url: str) -> ShardioError:
        if isinstance(error, MissingFileError):
            return MissingSampleFileError(error.reason)
        store, _ = self.resolve_url(url)
        if isinstance(error, IsDirectoryError) or isinstance(store, LocalStore):
            return BadSampleError(error.reason)
        return error
