"""Random access to samples by row id.

`SampleReader` returns rows and the byte ranges of their media, from which the loader decodes batches.
`request_samples` builds on it to read one sample at a time, for inspection and export.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched, compress
from operator import not_
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardio.audio.types import Waveform
from shardio.concurrency import ThreadPool
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.index import CorpusIndex, create_index_error
from shardio.errors import BadSampleError, CorruptDataError, CorruptShardError
from shardio.format.media import MEDIA_KEY, MediaEntry, locate_media, read_audio
from shardio.format.rows import Row
from shardio.format.schema import parse_row_lines
from shardio.storage.fetcher import Fetcher
from shardio.storage.ranges import ByteRange

_PAGE_CACHE_SIZE = 1024
_URL_CACHE_SIZE = 1024
_MAX_CACHED_PAGE_BYTES = 2**16
"""A larger page, which has a very long row, is reread on each use. This bounds the memory of the page cache."""
_PREFETCH_PARSE_BYTES = 2**17
"""The bytes of rows that prefetching parses at once. A shuffle buffer's rows may take gigabytes as Python objects."""
_MAX_PAGE_GAP_BYTES = 2**18
"""Prefetching downloads the pages in a gap of up to this size too, which costs less CPU time than another request."""
_PREFETCH_SAMPLE_COUNT = 32


@dataclass(slots=True)
class MediaRef:
    """A reference to one audio field or array of a row.

    Attributes:
        row_index: The index of the row in the result of `SampleReader.read_rows`.
        name: The name of the media field.
        entry: Its entry in the row.
        byte_range: Its bytes, in the shard's tar, in a sidecar or in an external file.
    """

    row_index: int
    name: str
    entry: MediaEntry
    byte_range: ByteRange

    @property
    def url(self) -> str:
        """The redacted URL of the file that contains the bytes."""
        return self.byte_range.store.get_url(self.byte_range.name)

    def format_error(self, key: str, error: Exception) -> str:
        """Return the message for an `error` in reading or decoding this media field of the sample `key`."""
        cause = error if isinstance(error, CorruptDataError) else f"cannot be decoded: {error}"
        if "file" in self.entry:
            remedy = "The file has changed since it was indexed. Restore it, or index it again"
        else:
            remedy = (
                f"Run `shardio verify {self.byte_range.store}` to list the corrupt samples, or reopen the corpus if "
                "it was modified after it was opened"
            )
        return f"{self.url}: sample {key!r} {cause}. {remedy}"


type _ParsedRow = tuple[Row, list[MediaRef]]
"""A row without `MEDIA_KEY`, and the references to its media. `read_rows` sets their `row_index`."""


class _Page:
    """A page of rows. Constructing it starts the request, unless it is too large to be cached.

    Attributes:
        lines: Its lines, once `read_lines` has cached them.
        prefetched_rows: By line index, the rows that prefetching has parsed and that no batch has taken, each
            with the references to its media.
    """

    def __init__(self, fetcher: Fetcher, corpus: CorpusIndex, page_index: int) -> None:
        self.tar_name, self.byte_range = corpus.locate_page(page_index)
        self.store = corpus.store
        self.is_cacheable = self.byte_range.size <= _MAX_CACHED_PAGE_BYTES
        self.lines: list[bytes] = []
        self.prefetched_rows: dict[int, _ParsedRow] = {}
        self._fetcher = fetcher
        self._request = fetcher.request_range(self.byte_range) if self.is_cacheable else None

    def read_lines(self) -> list[bytes]:
        """Block until the page's bytes have arrived."""
        wait_for_data = self._request or self._fetcher.request_range(self.byte_range)
        try:
            lines = wait_for_data().splitlines()
        except CorruptDataError as error:
            raise create_index_error(self.byte_range, error) from None
        if self.is_cacheable:
            self.lines = lines
            self._request = None
        return lines


type _RowLocation = tuple[_Page, int]
"""A page, and the index of a line in it."""


class SampleReader:
    """Reads rows by id, fetching only the index pages that contain them.

    A reader is thread-safe, but each process needs its own. Use it as a context manager.

    Args:
        index: The corpora to read.
        names: The media fields to return references to. The default is all of them.
        fetcher: The fetcher of another reader, which remains responsible for closing it. The default is a new one.
        keep_prefetched_rows: Keep the rows that `prefetch` parses until `read_rows` returns them. Use it only if this
            reader will read them all.
    """

    def __init__(
        self,
        index: ConcatIndex,
        names: Container[str] | None = None,
        fetcher: Fetcher | None = None,
        *,
        keep_prefetched_rows: bool = False,
    ) -> None:
        self.fetcher = fetcher or Fetcher(index.remote)
        self._index = index
        self._keep_prefetched_rows = keep_prefetched_rows
        self._media_names = index.media if names is None else names
        self._request_page = lru_cache(_PAGE_CACHE_SIZE)(partial(_Page, self.fetcher))
        self._resolve_url = lru_cache(_URL_CACHE_SIZE)(index.resolver.resolve_url)
        self._prefetch_pool = ThreadPool(1, "index-prefetch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._prefetch_pool.shutdown(wait=False)
        self.fetcher.__exit__(*exc_info)
        self._request_page.cache_clear()

    def read_rows(self, row_ids: NDArray[np.uint32]) -> tuple[list[Row], list[MediaRef]]:
        """Read the rows with `row_ids`.

        Returns:
            The key and fields of each row, as new objects, and the references to their media, in row order.

        Raises:
            CorruptIndexError: A page that contains one of the rows is corrupt.
        """
        rows: list[Row] = []
        media_refs = []
        for row, row_media_refs in self._take_rows(self._request_pages(row_ids)):
            for media_ref in row_media_refs:
                media_ref.row_index = len(rows)
                media_refs.append(media_ref)
            rows.append(row)
        return rows, media_refs

    def prefetch(self, row_ids: NDArray[np.uint32], partition_index: int = 0, partition_count: int = 1) -> None:
        """Start fetching remote rows and their media into the cache, and return immediately.

        Args:
            row_ids: The rows of a shuffle buffer.
            partition_index: The partition of `row_ids` that this reader fetches.
            partition_count: The number of equal partitions.
        """
        # Anything beyond the cache's capacity would be evicted before it is read, and fetched twice.
        budget_bytes = self._index.remote.cache_bytes // 2
        corpus_bytes = self._index.size_bytes + self._index.sidecar_size_bytes
        max_row_count = budget_bytes * self._index.sample_count // max(1, corpus_bytes)
        partitions = np.array_split(np.unique(row_ids)[:max_row_count], partition_count)
        future = self._prefetch_pool.submit(self._prefetch_rows, partitions[partition_index])
        future.add_done_callback(self.fetcher.log_prefetch_failure)

    def _prefetch_rows(self, row_ids: NDArray[np.uint32]) -> None:
        with self.fetcher.announce_prefetch():
            corpora, page_indices, _ = self._locate_rows(row_ids)
            page_keys = dict.fromkeys(zip(corpora, page_indices, strict=True))
            page_ranges = [corpus.locate_page(page_index)[1] for corpus, page_index in page_keys]
            wait(self.fetcher.prefetch_ranges(page_ranges, _MAX_PAGE_GAP_BYTES))
            chunk_count = 1 + sum(page_range.size for page_range in page_ranges) // _PREFETCH_PARSE_BYTES
            self.fetcher.prefetch_ranges(self._iterate_media_ranges(np.array_split(row_ids, chunk_count)))

    def _iterate_media_ranges(self, chunks: list[NDArray[np.uint32]]) -> Iterator[ByteRange]:
        """Yield each chunk's distinct byte ranges, sorted by file and offset: one sample may use several files."""
        for row_ids in chunks:
            locations = self._request_pages(row_ids)
            parsed_rows = self._take_rows(locations)
            ranges = {media_ref.byte_range for _, media_refs in parsed_rows for media_ref in media_refs}
            for parsed_row, (page, line_index) in zip(parsed_rows, locations, strict=True):
                if self._keep_prefetched_rows and page.is_cacheable:
                    page.prefetched_rows[line_index] = parsed_row
            yield from sorted(ranges, key=lambda byte_range: (id(byte_range.store), byte_range.name, byte_range.offset))

    def _take_rows(self, locations: list[_RowLocation]) -> list[_ParsedRow]:
        """Return rows that the caller owns: those that prefetching has kept, and the others parsed anew."""
        prefetched_rows = [page.prefetched_rows.pop(line_index, None) for page, line_index in locations]
        missing_locations = list(compress(locations, map(not_, prefetched_rows)))
        new_rows = map(self._extract_media_refs, _parse_lines(missing_locations), missing_locations, strict=True)
        return [parsed_row or next(new_rows) for parsed_row in prefetched_rows]

    def _extract_media_refs(self, row: Row, location: _RowLocation) -> _ParsedRow:
        page, _ = location
        media_refs = []
        for name, entry in row.pop(MEDIA_KEY).items():
            if name in self._media_names:
                byte_range = locate_media(entry, page.store, page.tar_name, self._resolve_url)
                media_refs.append(MediaRef(0, name, entry, byte_range))
        return row, media_refs

    def _request_pages(self, row_ids: NDArray[np.uint32]) -> list[_RowLocation]:
        """Request the page of every row, and wait for none."""
        corpora, page_indices, line_indices = self._locate_rows(row_ids)
        return list(zip(map(self._request_page, corpora, page_indices, strict=True), line_indices, strict=True))

    def _locate_rows(self, row_ids: NDArray[np.uint32]) -> tuple[list[CorpusIndex], list[int], list[int]]:
        """Return each row's corpus, its page index in that corpus, and its line index in that page."""
        corpora = self._index.corpora
        corpus_indices = self._index.first_rows.searchsorted(row_ids, "right") - 1
        local_row_ids = (row_ids - self._index.first_rows[corpus_indices]).astype(np.uint32)
        page_indices = np.empty_like(corpus_indices)
        line_indices = np.empty_like(corpus_indices)
        for corpus_index in set(corpus_indices.tolist()):
            mask = corpus_indices == corpus_index
            page_first_rows = corpora[corpus_index].page_first_rows
            page_indices[mask] = page_first_rows.searchsorted(local_row_ids[mask], "right") - 1
            line_indices[mask] = local_row_ids[mask] - page_first_rows[page_indices[mask]]
        return [corpora[index] for index in corpus_indices.tolist()], page_indices.tolist(), line_indices.tolist()


def _parse_lines(locations: list[_RowLocation]) -> list[Row]:
    try:
        return parse_row_lines([(page.lines or page.read_lines())[line_index] for page, line_index in locations])
    except (CorruptDataError, IndexError) as error:
        if len(locations) > 1:  # Parse the lines separately, so that the error names the corrupt page.
            return [_parse_lines([location])[0] for location in locations]
        [(page, _)] = locations
        cause = error if isinstance(error, CorruptDataError) else CorruptDataError("has a page with too few rows")
        raise create_index_error(page.byte_range, cause) from None


class LazySample(NamedTuple):
    """A sample whose media has been requested, but not yet decoded.

    Attributes:
        row_id: The id of its row.
        row: Its key and fields.
        media: A reference to each media field, with a function that waits for its bytes.
    """

    row_id: int
    row: Row
    media: list[tuple[MediaRef, Callable[[], bytes]]]

    def read_media[T](self, convert: Callable[[bytes, MediaEntry], T]) -> dict[str, T]:
        """Return `convert(data, entry)` for each media field, by name.

        Raises:
            CorruptShardError: A media field is corrupt or cannot be decoded.
        """
        results = {}
        for media_ref, wait_for_data in self.media:
            try:
                results[media_ref.name] = convert(wait_for_data(), media_ref.entry)
            except (CorruptDataError, BadSampleError) as error:
                key = self.row["key"]
                raise CorruptShardError(media_ref.format_error(key, error), url=media_ref.url, key=key) from None
        return results


def request_samples(reader: SampleReader, row_ids: Iterable[int]) -> Iterator[LazySample]:
    """Yield the samples with `row_ids`, in order. Their media is requested a chunk of samples at a time."""
    for chunk in batched(row_ids, _PREFETCH_SAMPLE_COUNT, strict=False):
        rows, media_refs = reader.read_rows(np.array(chunk, np.uint32))
        samples = [LazySample(row_id, row, []) for row_id, row in zip(chunk, rows, strict=True)]
        for media_ref in media_refs:
            request = reader.fetcher.request_range(media_ref.byte_range)
            samples[media_ref.row_index].media.append((media_ref, request))
        yield from samples


def decode_entry(data: bytes, entry: MediaEntry) -> Waveform:
    """Return the audio of `entry` as float32 `[frames, channels]`, at its stored sample rate."""
    waveform = np.empty((entry["frames"], entry["channels"]), np.float32)
    read_audio(waveform, data, entry, entry["sample_rate"], "all")
    return waveform
