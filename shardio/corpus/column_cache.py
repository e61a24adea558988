"""Columns with one value per sample, such as filter results, and their cache on the node."""

import logging
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64

from shardio.errors import StorageError
from shardio.format.rows import Row, encode_json
from shardio.storage.cache_directory import create_private_directory, evict_entries, get_private_directory, lock_key
from shardio.storage.fetcher import MIN_MAPPED_BYTES
from shardio.storage.local import LocalStore
from shardio.storage.mapping import is_node_local
from shardio.storage.ranges import compute_checksum

_CACHE_NAME = "columns"
_MAX_CACHED_COLUMNS = 256
_MAX_CACHED_BYTES = 8 * 10**9
_CHECKSUM_BYTES = 16

_logger = logging.getLogger("shardio")

type ChunkFunction = Callable[[], Iterable[NDArray[Any]]]


class Column(NamedTuple):
    name: str
    compute_chunks: ChunkFunction
    """Returns consecutive parts of the values. They are streamed to the cache, so no rank holds a private copy."""
    dtype: DTypeLike
    fingerprint: str | None
    """Identifies how the values are computed from the samples. With None, the column is not cached."""
    postprocess: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray
    """Applied to the values after they have been computed or read from the cache."""


class ColumnCache:
    """Computes columns, or reads them from the node's cache.

    Args:
        cache_key: A JSON value that changes whenever the samples do.
        cache_root: The root of the node's cache, or None to disable caching.
    """

    def __init__(self, cache_key: Any, cache_root: Path | None) -> None:
        self._cache_key = cache_key
        self._cache_root = cache_root

    def select_samples(self, mask: NDArray[np.bool_]) -> ColumnCache:
        """Return a cache for columns that are computed only for the samples in `mask`."""
        return ColumnCache([self._cache_key, compute_checksum(mask.data)], self._cache_root)

    def compute_columns(self, columns: Sequence[Column]) -> list[NDArray[Any]]:
        """Return the values of each column. A cache that cannot be read or written is not an error."""
        results = [self._read_cached_column(column) for column in columns]
        if missing_names := [column.name for column, values in zip(columns, results, strict=True) if values is None]:
            _logger.info("Scanning the index for: %s", "; ".join(missing_names))
        return [
            column.postprocess(self.compute_column(column) if values is None else values)
            for column, values in zip(columns, results, strict=True)
        ]

    def get_cache_path(self, column: Column) -> Path | None:
        if not self._cache_root or column.fingerprint is None:
            return None
        key = [self._cache_key, column.fingerprint, np.dtype(column.dtype).str]
        return get_private_directory(self._cache_root, _CACHE_NAME) / compute_checksum(encode_json(key))

    def _read_cached_column(self, column: Column) -> NDArray[Any] | None:
        path = self.get_cache_path(column)
        return _read_column(path, column.dtype) if path and self._create_directory() else None

    def compute_column(self, column: Column) -> NDArray[Any]:
        """Return the values of one column, without its `postprocess`."""
        path = self.get_cache_path(column)
        if not (path and self._create_directory()):
            return _scan_column(column)
        log_wait = partial(_logger.info, "Waiting for another process that is scanning the index for: %s", column.name)
        with ExitStack() as stack:  # One rank scans while the others wait.
            with suppress(OSError):
                stack.enter_context(lock_key(path, on_wait=log_wait))
            values = _read_column(path, column.dtype)
            if values is None:
                with suppress(OSError, StorageError):
                    _write_column(path, column.compute_chunks(), column.dtype)
                    evict_entries(path.parent, max_bytes=_MAX_CACHED_BYTES, max_count=_MAX_CACHED_COLUMNS)
                values = _read_column(path, column.dtype)
        return _scan_column(column) if values is None else values

    def _create_directory(self) -> Path | None:
        with suppress(OSError):
            return self._cache_root and create_private_directory(self._cache_root, _CACHE_NAME)
        return None


def share_row_scan(samples: Iterable[Row], predicates: Sequence[Callable[[Row], bool]]) -> list[ChunkFunction]:
    """Return a `Column.compute_chunks` for each of `predicates`. The first call of any evaluates all, in one pass."""

    @cache
    def evaluate_predicates() -> NDArray[np.bool_]:
        return np.fromiter((predicate(sample) for sample in samples for predicate in predicates), bool)

    def compute_chunks(index: int) -> list[NDArray[np.bool_]]:
        return [evaluate_predicates()[index :: len(predicates)]]

    return [partial(compute_chunks, index) for index in range(len(predicates))]


def _scan_column(column: Column) -> NDArray[Any]:
    data = bytearray()
    for chunk in column.compute_chunks():
        data += np.ascontiguousarray(chunk, column.dtype).data
    return np.frombuffer(data, column.dtype)


def _read_column(path: Path, dtype: DTypeLike) -> NDArray[Any] | None:
    """Return None if the file is missing or fails its checksum. The ranks of a node share a large file's pages."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        is_mapped = status.st_size >= MIN_MAPPED_BYTES and is_node_local(status.st_dev)
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_mapped else file.read())
        if data[-_CHECKSUM_BYTES:] == compute_checksum(data[:-_CHECKSUM_BYTES]).encode():
            os.utime(path)
            return np.frombuffer(data[:-_CHECKSUM_BYTES], dtype)
    return None


def _write_column(path: Path, chunks: Iterable[NDArray[Any]], dtype: DTypeLike) -> None:
    hasher = xxh3_64()
    with LocalStore(str(path.parent)).create_file(path.name) as file:
        for chunk in chunks:
            data = np.ascontiguousarray(chunk, dtype).data
            hasher.update(data)
            file.write(data)
        file.write(hasher.hexdigest().encode())
