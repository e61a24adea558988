"""`CorpusIndex`: read the tables and rows of one corpus."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.errors import CorruptDataError, CorruptIndexError
from shardio.format.derived_files import TokenCountFile
from shardio.format.manifest import Manifest, format_rebuild_hint
from shardio.format.rows import Row
from shardio.format.schema import parse_rows
from shardio.format.shard_index import SidecarFile
from shardio.format.tables import SIDECAR_DTYPE, parse_table, select_sidecars, view_table
from shardio.storage.fetcher import MIN_MAPPED_BYTES, Fetcher
from shardio.storage.local import LocalStore
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import ByteRange, compute_checksum
from shardio.storage.store import Store

_PREFETCH_SHARD_COUNT = 8


class CorpusIndex:
    """A snapshot of one corpus's index: the version that was committed when it was opened.

    Opening takes a few requests, whatever the size of the corpus. Tables are loaded on first use, and raise
    `CorruptIndexError` if they are corrupt.

    Args:
        store: The corpus's directory.
        remote: The cache and timeout settings for object stores.
        memory_map: Memory-map large tables, so that a node holds one copy. Each mapping keeps a file descriptor open.
        manifest: The version to open. The default is the committed one.
    """

    def __init__(
        self,
        store: Store,
        remote: RemoteOptions | None = None,
        memory_map: bool = True,
        manifest: Manifest | None = None,
    ) -> None:
        self.store = store
        self.manifest = manifest or Manifest.read(store)
        self._remote = remote or RemoteOptions()
        self._memory_map = memory_map
        self._prefetch_small_tables()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached tables, which the receiving process loads itself."""
        return {name: self.__dict__[name] for name in ("store", "manifest", "_remote", "_memory_map")}

    @cached_property
    def shards(self) -> NDArray[Any]:
        """The `shards` table, of dtype `SHARD_DTYPE`."""
        return self._read_table("shards")

    @cached_property
    def pages(self) -> NDArray[Any]:
        """The `pages` table, of dtype `PAGE_DTYPE`."""
        return self._read_table("pages", self.shards)

    @cached_property
    def sidecars(self) -> NDArray[Any]:
        """The `sidecars` table, of dtype `SIDECAR_DTYPE`. It is empty if the corpus has none."""
        return self._read_table("sidecars") if "sidecars" in self.manifest.tables else np.empty(0, SIDECAR_DTYPE)

    @cached_property
    def shard_first_pages(self) -> NDArray[np.intp]:
        """The index of each shard's first page, followed by the page count."""
        return self.pages["shard"].searchsorted(np.arange(self.manifest.shard_count + 1, dtype=np.uint32))

    @cached_property
    def page_first_rows(self) -> NDArray[np.uint32]:
        """The id of each page's first row, contiguous in memory for binary search."""
        return np.ascontiguousarray(self.pages["first_row"])

    @cached_property
    def shard_first_rows(self) -> NDArray[np.int64]:
        """The id of each shard's first row, followed by the sample count."""
        first_pages = self.shard_first_pages
        first_rows = self.pages["first_row"][np.minimum(first_pages, len(self.pages) - 1)].astype(np.int64)
        return np.asarray(np.where(first_pages < len(self.pages), first_rows, self.manifest.sample_count))

    @property
    def is_remote(self) -> bool:
        """Whether the index is outside the local file system."""
        return not isinstance(self.store, LocalStore)

    def list_files(self) -> set[str]:
        """Return the names of the tables, tars, rows files and sidecars that this version references."""
        names = np.concatenate([self.shards["tar"], self.shards["rows"], self.sidecars["file"]]).astype(str).tolist()
        return self.manifest.table_files | set(filter(None, names))

    def list_sidecars(self, shard_index: int) -> list[SidecarFile]:
        """Return the sidecars that the rows of the shard at `shard_index` reference."""
        return select_sidecars(self.sidecars, shard_index)

    def extends(self, manifest: Manifest) -> bool:
        """Return whether this version starts with the shards of `manifest`. Annotations are not compared."""
        prefix_id = compute_checksum(self.shards["xxh3"][: manifest.shard_count].tobytes())
        return (self.manifest.first_shard_id, prefix_id) == (manifest.first_shard_id, manifest.id)

    def open_version(self, manifest: Manifest) -> CorpusIndex:
        """Return the version of this corpus that `manifest` describes."""
        return CorpusIndex(self.store, self._remote, self._memory_map, manifest)

    def read_frame_counts(self, name: str) -> NDArray[np.uint32]:
        """Return each sample's frame count for the media field `name`, or 0 where the sample lacks it."""
        return self._read_column(f"frames/{name}", default=0)

    def read_sample_rates(self, name: str) -> NDArray[np.uint32]:
        """Return each sample's rate for the audio field `name`. It is never 0, even where the sample lacks it."""
        sample_rates = self.manifest.counts["media"].get(name, {}).get("sample_rates", [1])
        return self._read_column(f"sample_rates/{name}", default=int(next(iter(sample_rates))))

    def read_token_counts(self, file: TokenCountFile) -> NDArray[np.uint32]:
        """Return the token count of each sample in the shards that `file` covers."""
        table_range = ByteRange(self.store, file["file"], 0, file["size"], file["xxh3"])
        row_count = int(self.shard_first_rows[file["shard_stop"]])
        with translate_corruption(table_range):
            return view_table(self._read_file(table_range), np.dtype("<u4"), row_count)

    def locate_page(self, page_index: int) -> tuple[str, ByteRange]:
        """Return the name of the tar file that a page describes, and the byte range of the page."""
        _, shard_index, offset, size, checksum = self.pages[page_index].item()
        tar_name, _, _, rows_name, _, _ = self.shards[shard_index].item()
        page_range = ByteRange(self.store, rows_name.decode(), offset, size, checksum.decode(errors="replace"))
        return tar_name.decode(), page_range

    def iterate_rows(self) -> Iterator[Row]:
        """Yield every row, in order."""
        for rows in self.iterate_rows_by_shard(range(self.manifest.shard_count)):
            yield from rows

    def iterate_rows_by_shard(
        self, shard_indices: Sequence[int], on_progress: Callable[[int], None] = lambda row_count: None
    ) -> Iterator[Iterator[Row]]:
        """Yield an iterator over the rows of each shard.

        Args:
            shard_indices: Indices into the `shards` table.
            on_progress: Called with the row count of each page, after its rows are consumed.
        """
        first_pages = self.shard_first_pages
        with Fetcher(self._remote) as fetcher:
            for group in batched(shard_indices, _PREFETCH_SHARD_COUNT, strict=False):
                ranges = [get_rows_range(self.store, self.shards[shard_index]) for shard_index in group]
                # An empty shard needs no request: `bytes()` is its content.
                requests = [fetcher.request_range(rows_range) if rows_range.size else bytes for rows_range in ranges]
                for shard_index, rows_range, wait_for_data in zip(group, ranges, requests, strict=True):
                    with translate_corruption(rows_range):
                        data = wait_for_data()
                    page_indices = range(first_pages[shard_index], first_pages[shard_index + 1])
                    yield self._parse_pages(rows_range, data, page_indices, on_progress)

    def iterate_selected_rows(self, row_ids: NDArray[np.integer]) -> Iterator[Row]:
        """Yield the rows with the ascending `row_ids`, reading only the pages that contain them."""
        page_indices = self.page_first_rows.searchsorted(row_ids.astype(np.uint32), "right") - 1
        unique_indices, starts = np.unique(page_indices, return_index=True)
        ranges = [self.locate_page(page_index)[1] for page_index in unique_indices.tolist()]
        ids_by_page = np.split(row_ids - self.page_first_rows[page_indices], starts[1:])
        with Fetcher(self._remote) as fetcher:
            fetcher.prefetch_ranges(ranges)
            for page_index, page_range, ids in zip(unique_indices.tolist(), ranges, ids_by_page, strict=False):
                with translate_corruption(page_range):
                    rows = self._parse_page(page_index, fetcher.request_range(page_range)())
                yield from (rows[row_index] for row_index in ids.tolist())

    def _parse_page(self, page_index: int, data: bytes) -> list[Row]:
        is_last_page = page_index + 1 == len(self.pages)
        end_row = self.manifest.sample_count if is_last_page else int(self.page_first_rows[page_index + 1])
        expected_count = end_row - int(self.page_first_rows[page_index])
        rows = parse_rows(data)
        if len(rows) != expected_count:
            raise CorruptDataError(f"has {len(rows)} rows in page {page_index}; expected {expected_count}")
        return rows

    def _parse_pages(
        self, rows_range: ByteRange, data: bytes, page_indices: range, on_progress: Callable[[int], None]
    ) -> Iterator[Row]:
        """Parse one page at a time, because all rows of a shard may take gigabytes as Python objects."""
        with translate_corruption(rows_range):
            for page_index in page_indices:
                _, _, offset, size, _ = self.pages[page_index].item()
                rows = self._parse_page(page_index, data[offset : offset + size])
                yield from rows
                on_progress(len(rows))

    def _prefetch_small_tables(self) -> None:
        """Fetch the small tables concurrently, so that they take one round trip to an object store in total."""
        ranges = [self.manifest.get_table_range(self.store, name) for name in self.manifest.tables]
        with Fetcher(self._remote) as fetcher:
            wait(fetcher.prefetch_ranges(table_range for table_range in ranges if table_range.size < MIN_MAPPED_BYTES))

    def _read_column(self, table_name: str, default: int) -> NDArray[np.uint32]:
        """Return a per-sample table, or a constant column of `default` if the corpus has no such table."""
        if table_name in self.manifest.tables:
            return self._read_table(table_name)
        return np.broadcast_to(np.uint32(default), self.manifest.sample_count)

    def _read_table(self, table_name: str, shards: NDArray[Any] | None = None) -> NDArray[Any]:
        table_range = self.manifest.get_table_range(self.store, table_name)
        with translate_corruption(table_range):
            return parse_table(table_name, self._read_file(table_range), self.manifest, shards)

    def _read_file(self, file_range: ByteRange) -> bytes | memoryview:
        with Fetcher(self._remote) as fetcher:
            return fetcher.read_mapped(file_range) if self._memory_map else fetcher.request_range(file_range)()


def get_rows_range(store: Store, shard: Any) -> ByteRange:
    """Return the byte range of the rows file of `shard`, a record of the `shards` table."""
    *_, rows_name, size, checksum = shard.item()
    return ByteRange(store, rows_name.decode(), 0, size, checksum.decode())


def create_index_error(byte_range: ByteRange, cause: CorruptDataError) -> CorruptIndexError:
    """Return the error to raise when the table or rows in `byte_range` are corrupt."""
    store = byte_range.store
    return CorruptIndexError(
        f"{store.get_url(byte_range.name)}: the index {cause}. If the corpus was modified after it was opened, for "
        f"example by `shardio delete`, reopen it. If it was not: {format_rebuild_hint(store)}"
    )


@contextmanager
def translate_corruption(byte_range: ByteRange) -> Iterator[None]:
    """Re-raise a `CorruptDataError` as a `CorruptIndexError` about `byte_range`."""
    try:
        yield
    except CorruptDataError as error:
        raise create_index_error(byte_range, error) from None
