"""`ConcatIndex`: the indexes of several corpora, with one range of row ids."""

import os
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import batched, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import ThreadPool
from shardio.corpus.column_cache import Column, ColumnCache
from shardio.corpus.index import CorpusIndex
from shardio.errors import SettingsError
from shardio.format.manifest import Counts, add_counts, count_packed_samples
from shardio.format.rows import Row
from shardio.format.tables import MAX_CORPUS_SAMPLES
from shardio.storage import StorageOptions, open_store, urls
from shardio.storage.local import LocalStore
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import compute_checksum
from shardio.storage.resolver import StoreResolver

PathOrUrl = str | os.PathLike[str]

_CHUNK_ROWS = 2**16
_MAX_CONCURRENT_REQUESTS = 32
_MIN_CACHED_SAMPLES = 2**22

type _ColumnReader = Callable[[CorpusIndex, str], NDArray[np.uint32]]


class ConcatIndex:
    """The concatenation of one or more corpora, with consecutive row ids.

    Args:
        locations: The path or URL of each corpus. Brace patterns are expanded.
        storage_options: Keyword arguments for the fsspec file system.
        remote: The cache and timeout settings for object stores.
        name: The name in error messages. It defaults to the redacted URL of the first corpus.

    Attributes:
        corpora: The index of each corpus.
        resolver: Opens the external files to which rows refer.
        first_rows: The id of each corpus's first row, followed by `sample_count`.
        sample_count: The total number of samples.
        size_bytes: The total size of the shards.
        sidecar_size_bytes: The total size of the sidecars.
        fields: The number of samples that have each metadata field.
        media: Sample counts by media name, attribute and value, such as `media["audio"]["formats"]["flac"]`.
        id: A checksum of the shards. Annotation does not change it.
        revision: A checksum of the shards and their rows. Unlike `id`, it changes with any field.
    """

    def __init__(
        self,
        locations: PathOrUrl | Sequence[PathOrUrl],
        storage_options: StorageOptions | None,
        remote: RemoteOptions,
        name: str = "",
    ) -> None:
        stores = [open_store(url, storage_options, remote) for url in expand_urls(locations)]
        if not stores:
            raise SettingsError("no corpus was specified. Pass at least one path or URL")
        self.remote = remote
        self._name = name
        self._has_remote_index = not all(isinstance(store, LocalStore) for store in stores)
        open_index = partial(CorpusIndex, remote=remote, memory_map=len(stores) == 1)
        self.resolver = StoreResolver("", storage_options, remote)
        self._set_corpora(self.map_corpora(open_index, stores))

    def with_corpora(self, corpora: list[CorpusIndex]) -> ConcatIndex:
        """Return the concatenation of `corpora`, which are already open, with the settings of this one."""
        index = copy(self)
        index._set_corpora(corpora)
        return index

    def _set_corpora(self, corpora: list[CorpusIndex]) -> None:
        self.corpora = corpora
        manifests = [corpus.manifest for corpus in self.corpora]
        self.first_rows = np.cumsum([0, *(manifest.sample_count for manifest in manifests)])
        self.sample_count = int(self.first_rows[-1])
        if self.sample_count > MAX_CORPUS_SAMPLES:
            raise SettingsError(
                f"{self}: the corpora have {self.sample_count:,} samples, and the limit is {MAX_CORPUS_SAMPLES:,}"
            )
        self.size_bytes = sum(manifest.size_bytes for manifest in manifests)
        self.sidecar_size_bytes = sum(manifest.sidecar_size_bytes for manifest in manifests)

        counts: Counts = {}
        for manifest in manifests:
            add_counts(counts, manifest.counts)
        self.fields: dict[str, int] = counts["fields"]
        self.media: dict[str, dict[str, dict[str, int]]] = counts["media"]

        corpus_ids = [manifest.id for manifest in manifests]
        self.id = corpus_ids[0] if len(corpus_ids) == 1 else compute_checksum("".join(corpus_ids).encode())
        self.revision = compute_checksum("".join(manifest.tables["shards"]["xxh3"] for manifest in manifests).encode())
        self._column_cache: dict[tuple[_ColumnReader, str], NDArray[np.uint32]] = {}

    def __str__(self) -> str:
        if self._name:
            return self._name
        first, *others = self.corpora
        return f"{first.store} and {len(others)} more" if others else str(first.store)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached columns, which the receiving process loads itself."""
        return {**self.__dict__, "_column_cache": {}}

    @property
    def shard_count(self) -> int:
        """The total number of shards."""
        return sum(corpus.manifest.shard_count for corpus in self.corpora)

    @property
    def is_remote(self) -> bool:
        """Whether any index, shard or external file is outside the local file system."""
        schemes = {scheme for counts in self.media.values() for scheme in counts.get("elsewhere", ())}
        return self._has_remote_index or not schemes <= {"file"}

    def is_audio(self, name: str) -> bool:
        """Return whether the media field `name` is audio rather than an array."""
        return "sample_rates" in self.media[name]

    def select_main_field(self, names: Sequence[str]) -> str | None:
        """Return the media field in `names` that defines a sample's length, or None if `names` is empty.

        The order of preference is `audio`, any other audio field, `features`, any other array. Fields that are only in
        sidecars come last, so that annotating does not change the lengths of a dataset.
        """

        def get_sort_key(name: str) -> tuple[bool, ...]:
            is_added = not count_packed_samples(self.media[name])
            return is_added, name != "audio", not self.is_audio(name), name != "features"

        return min(names, key=get_sort_key, default=None)

    def read_frame_counts(self, name: str) -> NDArray[np.uint32]:
        """Return each sample's frame count for the media field `name`, or 0 where the sample lacks it."""
        return self._read_column(CorpusIndex.read_frame_counts, name)

    def read_sample_rates(self, name: str) -> NDArray[np.uint32]:
        """Return each sample's rate for the audio field `name`. It is never 0, even where the sample lacks it."""
        first_rate, *other_rates = self.media[name]["sample_rates"]
        if not other_rates:
            return np.broadcast_to(np.uint32(first_rate), self.sample_count)
        return self._read_column(CorpusIndex.read_sample_rates, name)

    def iterate_rows(self) -> Iterator[Row]:
        """Return an iterator over every row, in order."""
        return chain.from_iterable(corpus.iterate_rows() for corpus in self.corpora)

    def iterate_chunks(self) -> Iterator[slice]:
        """Yield slices that cover all row ids, each small enough for its columns to fit in the CPU cache."""
        for start in range(0, self.sample_count, _CHUNK_ROWS):
            yield slice(start, start + _CHUNK_ROWS)

    def iterate_durations(self, name: str) -> Iterator[tuple[slice, NDArray[np.float64]]]:
        """Yield each chunk of row ids, with the durations of the audio field `name` in seconds."""
        frame_counts = self.read_frame_counts(name)
        sample_rates = self.read_sample_rates(name)
        return ((chunk, frame_counts[chunk] / sample_rates[chunk]) for chunk in self.iterate_chunks())

    def _read_column(self, read_column: _ColumnReader, name: str) -> NDArray[np.uint32]:
        """Return the concatenation of `read_column(corpus, name)` over all corpora, and cache it."""
        cache_key = (read_column, name)
        if cache_key not in self._column_cache:
            is_single = len(self.corpora) == 1  # Concatenating a single column would copy its memory map.
            column = read_column(self.corpora[0], name) if is_single else self._concatenate_columns(read_column, name)
            self._column_cache[cache_key] = column
        return self._column_cache[cache_key]

    def _concatenate_columns(self, read_column: _ColumnReader, name: str) -> NDArray[np.uint32]:
        """A large result is mapped from the node's cache, so that the ranks of a node share one copy."""

        def read_parts() -> Iterator[NDArray[np.uint32]]:
            for corpora in batched(self.corpora, _MAX_CONCURRENT_REQUESTS, strict=False):
                yield from self.map_corpora(lambda corpus: read_column(corpus, name), list(corpora))

        is_cached = self.remote.cache_bytes and self.sample_count >= _MIN_CACHED_SAMPLES
        cache = ColumnCache(self.revision, self.remote.cache_root if is_cached else None)
        return cache.compute_column(Column(name, read_parts, np.uint32, f"{read_column.__name__} {name}"))

    def map_corpora[T, R](self, function: Callable[[T], R], corpora: list[T]) -> list[R]:
        """Apply `function`, concurrently if any corpus is remote: a thousand sequential requests take minutes."""
        if not self._has_remote_index:
            return list(map(function, corpora))
        with ThreadPool(_MAX_CONCURRENT_REQUESTS, "open") as pool:
            return list(pool.map(function, corpora))


def expand_urls(locations: PathOrUrl | Sequence[PathOrUrl]) -> list[str]:
    """Return one or several paths or URLs as a list, with brace patterns expanded."""
    patterns = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [url for pattern in patterns for url in urls.expand_braces(pattern)]
