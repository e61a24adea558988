"""The sample ids of a dataset.

A row of the corpus has one text, or several with `Fields(alt_text=True)`. A text has one sample, or several with
`Windows`. Rows, texts and samples are each numbered consecutively over all sources.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.column_cache import Column, ColumnCache
from shardio.corpus.concat_index import ConcatIndex, expand_urls
from shardio.corpus.duplicates import check_no_duplicates
from shardio.corpus.index import CorpusIndex
from shardio.corpus.metadata import derive_fields
from shardio.dataset.mix import Source, apply_source_overrides, get_alternative_texts
from shardio.errors import CorpusError, SettingsError
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row
from shardio.format.tables import MAX_CORPUS_SAMPLES
from shardio.packing.auto_index import resolve_corpus_urls
from shardio.sampling.blocks import FilterMask, SampleIds
from shardio.storage import StorageOptions
from shardio.storage.options import RemoteOptions
from shardio.validation import format_suggestion

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

_CHUNK_SIZE = 2**16


class OneToManyIndex:
    """Assigns consecutive ids to the children of `parent_count` parents. By default each parent has one child."""

    def __init__(self, parent_count: int, child_counts: NDArray[np.integer] | None = None) -> None:
        self._first_child_ids = None
        if child_counts is not None:
            self._first_child_ids = np.concatenate([[0], child_counts.cumsum(dtype=np.int64)])
        self.child_count = self.get_first_child_id(parent_count)
        if self.child_count > MAX_CORPUS_SAMPLES:
            raise SettingsError(
                f"the dataset would have {self.child_count:,} samples. The limit is {MAX_CORPUS_SAMPLES:,}"
            )

    def get_first_child_id(self, parent_id: int) -> int:
        return int(parent_id if self._first_child_ids is None else self._first_child_ids[parent_id])

    def count_children(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the child count of each parent from `start` to `stop`."""
        if self._first_child_ids is None:
            return np.ones(stop - start, np.int64)
        return np.diff(self._first_child_ids[start : stop + 1])

    def find_parents(self, child_ids: Any) -> tuple[Any, Any]:
        """Return the parent id of each of `child_ids`, an array or a slice, and its index within that parent."""
        if self._first_child_ids is None:
            return child_ids, 0
        if isinstance(child_ids, slice):
            child_ids = np.arange(child_ids.start, child_ids.stop)
        parent_ids = self._first_child_ids.searchsorted(child_ids, "right") - 1
        return parent_ids, child_ids - self._first_child_ids[parent_ids]


class SampleLocations(NamedTuple):
    """The origin of some samples. To save memory, ids may be a slice, and indices that are all 0 may be a scalar."""

    row_ids: Any
    text_ids: Any
    """The indices into a `Column`."""
    alternative_indices: Any
    """0 for the row's own text."""
    window_indices: Any

    def take_text_values(self, values: NDArray[Any], first_text_id: int) -> NDArray[Any]:
        """Return the value of each sample, given `values` for the texts from `first_text_id` on."""
        if isinstance(self.text_ids, slice):
            return values[self.text_ids.start - first_text_id : self.text_ids.stop - first_text_id]
        return np.asarray(values[self.text_ids - first_text_id])


class SampleIdMap:
    """Maps sample ids to the rows, texts and windows of `corpus`, which concatenates `sources`.

    Args:
        corpus_counts: The number of corpora that each source has in `corpus`.
        use_alt_text: Make a sample for each alternative text.

    Attributes:
        corpus_groups: The indices in `corpus.corpora` of the corpora of each source.
        corpus_source_indices: The index of the source of each corpus.
    """

    def __init__(
        self, corpus: ConcatIndex, sources: Sequence[Source], corpus_counts: list[int], use_alt_text: bool
    ) -> None:
        self.corpus = corpus
        self.sources = sources
        self.has_alt_text = use_alt_text and "alt_text" in corpus.fields
        self.has_overrides = self.has_alt_text or any(source.tags or source.rename for source in sources)
        corpus_bounds = np.cumsum([0, *corpus_counts]).tolist()
        self._first_row_ids = corpus.first_rows[corpus_bounds]
        self.corpus_groups = [range(start, stop) for start, stop in pairwise(corpus_bounds)]
        self.corpus_source_indices = [index for index, group in enumerate(self.corpus_groups) for _ in group]
        corpus_sources = (sources[source_index] for source_index in self.corpus_source_indices)
        self.sources_by_corpus: dict[CorpusIndex, Source] = dict(zip(corpus.corpora, corpus_sources, strict=True))
        self._cache_root = corpus.remote.cache_root if corpus.remote.cache_bytes else None
        self._texts = OneToManyIndex(corpus.sample_count)
        self._windows = OneToManyIndex(corpus.sample_count)

    def __len__(self) -> int:
        return self._windows.child_count

    @property
    def text_count(self) -> int:
        return self._texts.child_count

    @property
    def field_names(self) -> list[str]:
        """The metadata fields that samples can have after the overrides of their sources."""
        renamed = [name for source in self.sources for name in source.rename.values()]
        tagged = [name for source in self.sources for name in source.tags]
        from_alt_text = ["text", "lang"] if self.has_alt_text else []
        return list(dict.fromkeys([*self.corpus.fields, *renamed, *tagged, *from_alt_text]))

    @cached_property
    def corpus_locations(self) -> list[str]:
        """The redacted path or URL of each corpus. Manifests that are indexed together have that of the first."""
        locations = []
        for source, group in zip(self.sources, self.corpus_groups, strict=True):
            source_locations = source.list_locations()
            locations += source_locations if len(source_locations) == len(group) else source_locations[:1] * len(group)
        return locations

    @cached_property
    def source_names(self) -> list[str]:
        """The name or location of each source. Equal locations are numbered from their second occurrence."""
        counts = Counter[str]()
        names = []
        for name in map(str, self.sources):
            counts[name] += 1
            names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
        return names

    def select_source(self, source_index: int, corpora: list[CorpusIndex] | None = None) -> SampleIdMap:
        """Return the map of the texts of one source, or of other `corpora` with its overrides."""
        corpora = corpora or [self.corpus.corpora[corpus_index] for corpus_index in self.corpus_groups[source_index]]
        sources = [self.sources[source_index]]
        id_map = SampleIdMap(self.corpus.with_corpora(corpora), sources, [len(corpora)], self.has_alt_text)
        if id_map.has_alt_text:
            id_map.split_into_texts()
        return id_map

    def split_into_texts(self) -> None:
        """Give each row one sample per text. This scans the rows and reassigns the sample ids."""

        def count_texts() -> Iterator[NDArray[np.uint32]]:
            from shardio.corpus.column_scan import scan_batches

            return scan_batches(self.corpus, lambda batch: batch.map_distinct(_count_texts, ["alt_text"], np.uint32))

        cache = ColumnCache(self.corpus.revision, self._cache_root)
        [text_counts] = cache.compute_columns([Column("alt_text", count_texts, np.uint32, fingerprint="alt_text")])
        self._texts = OneToManyIndex(self.corpus.sample_count, text_counts)
        self._windows = OneToManyIndex(self.text_count)

    def split_into_windows(self, count_windows: Callable[[SampleLocations], NDArray[np.int64]]) -> None:
        """Give each text one sample per window of its audio. This reassigns the sample ids."""
        window_counts = [count_windows(self.locate_samples(chunk)) for chunk in self.iterate_chunks()]
        self._windows = OneToManyIndex(len(self), np.concatenate(window_counts))

    def get_source_ranges(self) -> list[range]:
        """Return the sample ids of each source."""
        return [range(*bounds) for bounds in pairwise(map(self.get_first_sample_id, self._first_row_ids.tolist()))]

    def get_corpus_ranges(self) -> list[range]:
        """Return the sample ids of each corpus."""
        return [range(*bounds) for bounds in pairwise(map(self.get_first_sample_id, self.corpus.first_rows.tolist()))]

    def get_first_text_id(self, row_id: int) -> int:
        return self._texts.get_first_child_id(row_id)

    def get_first_sample_id(self, row_id: int) -> int:
        return self._windows.get_first_child_id(self.get_first_text_id(row_id))

    def get_source_text_start(self, source_index: int | None) -> int:
        """Return the first text id of a source, or 0 for None."""
        return self.get_first_text_id(self._first_row_ids[source_index or 0])

    def iterate_chunks(self, sample_ids: range | None = None) -> Iterator[slice]:
        """Yield `sample_ids`, or all ids, in chunks that fit in the CPU cache."""
        if sample_ids is None:
            sample_ids = range(len(self))
        for start in sample_ids[::_CHUNK_SIZE]:
            yield slice(start, min(start + _CHUNK_SIZE, sample_ids.stop))

    def locate_samples(self, sample_ids: SampleIds | slice) -> SampleLocations:
        if not isinstance(sample_ids, slice):
            sample_ids = sample_ids.astype(np.uint32, copy=False)  # In a mix, the upper 32 bits are the pass index.
        text_ids, window_indices = self._windows.find_parents(sample_ids)
        row_ids, alternative_indices = self._texts.find_parents(text_ids)
        return SampleLocations(row_ids, text_ids, alternative_indices, window_indices)

    def get_source_ids(self, row_ids: NDArray[np.integer]) -> NDArray[np.intp]:
        return np.asarray(self._first_row_ids.searchsorted(row_ids, "right") - 1)

    def open_column_cache(self, duration_field: str | None) -> ColumnCache:
        """Return the cache of columns that are computed from the metadata with this `duration_field`."""
        overrides = [[source.tags, dict(source.rename)] for source in self.sources]
        cache_key = [self.corpus.revision, self._first_row_ids.tolist(), overrides, self.has_alt_text, duration_field]
        return ColumnCache(cache_key, self._cache_root)

    def scan_metadata[R](self, function: Callable[[MetadataBatch], R], duration_field: str | None) -> Iterator[R]:
        """Yield `function(batch)` for consecutive batches of the samples of `iterate_metadata`, computed in threads."""
        from shardio.corpus.column_scan import scan_batches
        from shardio.dataset.overrides import apply_batch_overrides

        def process_batch(batch: MetadataBatch) -> R:
            text_counts = None
            if self.has_alt_text:
                text_counts = self._texts.count_children(batch.first_row_id, batch.first_row_id + batch.length)
            return function(apply_batch_overrides(batch, self.sources_by_corpus[batch.segment.corpus], text_counts))

        stored_names = {name for name in self.field_names if name.endswith(("_duration", "_frames"))}
        return scan_batches(self.corpus, process_batch, duration_field, stored_names)

    def slice_mask(self, mask: FilterMask | None, batch: MetadataBatch) -> FilterMask:
        """Return the part of `mask`, which has a value per text or is None to select all, that `batch` covers."""
        first_text_id = self._texts.get_first_child_id(batch.first_row_id)
        return np.ones(batch.length, bool) if mask is None else mask[first_text_id : first_text_id + batch.length]

    def iterate_metadata(self, duration_field: str | None) -> Iterator[Row]:
        """Yield the metadata of each text, as filters see it. `duration` is that of the audio `duration_field`."""
        rows = self.corpus.iterate_rows()
        stored_fields = frozenset(self.field_names)
        for source, row_count in zip(self.sources, np.diff(self._first_row_ids).tolist(), strict=True):
            for _, row in zip(range(row_count), rows, strict=False):
                row |= derive_fields(row, duration_field, stored_fields)
                del row[MEDIA_KEY]
                if not self.has_overrides:
                    yield row
                    continue
                text_count = _count_texts(row) if self.has_alt_text else 1
                for alternative_index in range(text_count):
                    yield apply_source_overrides(row, source, alternative_index)


def _count_texts(row: Row) -> int:
    return 1 + len(get_alternative_texts(row))


def build_sample_id_map(
    sources: Sequence[Source], use_alt_text: bool, storage_options: StorageOptions | None, remote: RemoteOptions
) -> SampleIdMap:
    """Open `sources`, indexing those that are not corpora, and assign ids to their rows and texts."""
    corpus, urls_by_source = _open_sources(sources, storage_options, remote)
    for source in sources:
        if unknown_names := source.rename.keys() - corpus.fields.keys():
            name = min(unknown_names)
            suggestion = format_suggestion(name, corpus.fields)
            raise SettingsError(f"{source}: rename refers to {name!r}, but no sample has that field. {suggestion}")
    corpus_counts = list(map(len, urls_by_source))
    check_no_duplicates(corpus, corpus_counts)
    id_map = SampleIdMap(corpus, sources, corpus_counts, use_alt_text)
    if id_map.has_alt_text:
        id_map.split_into_texts()
    return id_map


def _open_sources(
    sources: Sequence[Source], storage_options: StorageOptions | None, remote: RemoteOptions
) -> tuple[ConcatIndex, list[list[str]]]:
    """Return the concatenation of `sources`, and the corpus URLs of each.

    A remote directory is first assumed to be a corpus. It is probed for other formats only if opening it fails.
    """
    name = str(sources[0]) if len(sources) == 1 else f"{sources[0]} and {len(sources) - 1} more"

    def resolve_urls(probe_stores: bool) -> list[list[str]]:
        return [
            resolve_corpus_urls(expand_urls(source.corpus), source.options, storage_options, remote, probe_stores)
            for source in sources
        ]

    assumed_urls = resolve_urls(probe_stores=False)
    try:
        return ConcatIndex(list(chain(*assumed_urls)), storage_options, remote, name), assumed_urls
    except CorpusError:
        probed_urls = resolve_urls(probe_stores=True)
        if probed_urls == assumed_urls:
            raise
    return ConcatIndex(list(chain(*probed_urls)), storage_options, remote, name), probed_urls
