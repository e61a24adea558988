"""Describe in a few bytes which samples of a corpus the filters select, and recompute that after they have changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np

from shardio.corpus.expressions import Expression
from shardio.corpus.index import CorpusIndex
from shardio.dataset.filter_mask import AppliedFilter, apply_duration_bounds
from shardio.dataset.lengths import LengthCalculator
from shardio.errors import CorruptIndexError, MissingFileError, SettingsError
from shardio.sampling.blocks import FilterMask
from shardio.storage.ranges import compute_checksum

MAX_STORED_RUNS = 400_000
"""Enough for any result on that many samples, or for half as many keys. Compressed, it takes up to about 400 kB."""
_MAX_FILTER_SUBSETS = 64

DurationBounds = tuple[float | None, float | None]


class Selection(NamedTuple):
    """The samples of one corpus that a dataset selected. Its fields are stored in states, in this order.

    Attributes:
        sample_count: The number of sample ids that the corpus had.
        checksum: Verifies a recomputed mask.
        duration_bounds: `min_duration` and `max_duration`.
        conditions: The text of each condition.
        version: With conditions, the version of the corpus that they saw: its row count, its shard count, and the
            manifest entries of its `shards` and `pages` tables.
        other_filters: The names of the filters that cannot be stored, such as functions and key lists.
        other_runs: Their combined result, as the lengths of alternating runs of passing and failing samples. It is
            None if the dataset has more than `MAX_STORED_RUNS`.
    """

    sample_count: int
    checksum: str
    duration_bounds: DurationBounds
    conditions: tuple[str, ...]
    version: tuple[Any, ...] | None
    other_filters: tuple[str, ...]
    other_runs: list[int] | None

    def format_filters(self) -> str:
        bounds = zip(("min_duration", "max_duration"), self.duration_bounds, strict=True)
        names = [*(f"{name}={bound}" for name, bound in bounds if bound is not None), *self.conditions]
        return f"[{', '.join([*names, *self.other_filters])}]"


class Selections:
    """The selection of each corpus of a dataset.

    Attributes:
        current: Those of this dataset.
        filters_by_source: The filters of each source by its index, and under None those of all sources.
    """

    def __init__(
        self,
        lengths: LengthCalculator,
        filter_mask: FilterMask | None,
        applied_filters: list[AppliedFilter],
        duration_bounds: DurationBounds,
    ) -> None:
        self._lengths = lengths
        self._id_map = lengths.id_map
        self._filter_mask = filter_mask
        self._duration_bounds = duration_bounds
        self._corpus_ranges = self._id_map.get_corpus_ranges()
        self.filters_by_source: defaultdict[int | None, list[AppliedFilter]] = defaultdict(list)
        for applied in applied_filters:
            self.filters_by_source[applied.source_index].append(applied)
        self._remaining_run_count = MAX_STORED_RUNS
        self.current = [self._describe_corpus(corpus_index) for corpus_index in range(len(self._corpus_ranges))]

    def get_mask(self, corpus_index: int) -> FilterMask:
        """Return the samples of a corpus that this dataset selects."""
        sample_ids = self._corpus_ranges[corpus_index]
        if self._filter_mask is None:
            return np.ones(len(sample_ids), bool)
        return self._filter_mask[sample_ids.start : sample_ids.stop]

    def recompute_mask(self, corpus_index: int, selection: Selection) -> FilterMask | None:
        """Return the mask that an earlier `selection` of a corpus describes, or None if it cannot be recomputed."""
        candidates = self._iterate_candidate_masks(corpus_index, selection)
        return next((mask for mask in candidates if _compute_mask_checksum(mask) == selection.checksum), None)

    def _describe_corpus(self, corpus_index: int) -> Selection:
        sample_ids = self._corpus_ranges[corpus_index]
        conditions = tuple(applied.name for applied in self._list_filters(corpus_index, "condition"))
        other_filters = self._list_filters(corpus_index, "other")
        other_runs = None
        if other_filters:
            run_starts = np.flatnonzero(np.diff(_combine_filters(other_filters, sample_ids), prepend=True))
            if len(run_starts) <= self._remaining_run_count:
                self._remaining_run_count -= len(run_starts)
                other_runs = np.diff(run_starts, prepend=0, append=len(sample_ids)).tolist()
        return Selection(
            sample_count=len(sample_ids),
            checksum=_compute_mask_checksum(self.get_mask(corpus_index)),
            duration_bounds=self._duration_bounds,
            conditions=conditions,
            version=_describe_version(self._id_map.corpus.corpora[corpus_index]) if conditions else None,
            other_filters=tuple(applied.name for applied in other_filters),
            other_runs=other_runs,
        )

    def _list_filters(self, corpus_index: int, kind: str) -> list[AppliedFilter]:
        source_index = self._id_map.corpus_source_indices[corpus_index]
        filters = self.filters_by_source[None] + self.filters_by_source[source_index]
        return [applied for applied in filters if applied.kind == kind]

    def _iterate_candidate_masks(self, corpus_index: int, selection: Selection) -> Iterator[FilterMask]:
        """Yield the masks that `selection` can describe, the cheapest first."""
        yield self.get_mask(corpus_index)[: selection.sample_count]
        for mask in self._iterate_other_masks(corpus_index, selection):
            yield from self._apply_stored_filters(corpus_index, selection, mask)

    def _iterate_other_masks(self, corpus_index: int, selection: Selection) -> Iterator[FilterMask]:
        """Yield the possible results of `selection.other_filters`. Their names are ambiguous, such as `<lambda>`."""
        if selection.other_runs is not None:
            yield (np.arange(len(selection.other_runs)) % 2 == 0).repeat(selection.other_runs)
            return
        sample_ids = self._corpus_ranges[corpus_index][: selection.sample_count]
        filters = [item for item in self._list_filters(corpus_index, "other") if item.name in selection.other_filters]
        for subset in islice(combinations(filters, len(selection.other_filters)), _MAX_FILTER_SUBSETS):
            yield _combine_filters(subset, sample_ids)

    def _apply_stored_filters(self, corpus_index: int, selection: Selection, mask: FilterMask) -> Iterator[FilterMask]:
        """Yield `mask` with the bounds and conditions of `selection`, for each version of the corpus that exists."""
        sample_ids = self._corpus_ranges[corpus_index][: selection.sample_count]
        if any(bound is not None for bound in selection.duration_bounds):
            mask &= apply_duration_bounds(self._lengths, sample_ids, *selection.duration_bounds).get_mask(sample_ids)
        if not selection.version:
            yield mask
            return

        corpus = self._id_map.corpus.corpora[corpus_index]
        if selection.version != _describe_version(corpus):
            with suppress(MissingFileError, CorruptIndexError):  # The files of that version have expired.
                yield mask & self._evaluate_conditions(
                    corpus_index, _open_version(corpus, *selection.version), selection
                )
        with suppress(SettingsError):  # A field has changed its type.
            yield mask & self._evaluate_conditions(corpus_index, corpus, selection)

    def _evaluate_conditions(self, corpus_index: int, corpus: CorpusIndex, selection: Selection) -> FilterMask:
        """Return which samples pass the conditions of `selection` in `corpus`, a version of that at `corpus_index`."""
        sample_ids = self._corpus_ranges[corpus_index][: selection.sample_count]
        is_current = corpus is self._id_map.corpus.corpora[corpus_index]
        applied_filters = self._list_filters(corpus_index, "condition") if is_current else []
        known_filters = {applied.name: applied for applied in applied_filters if applied.name in selection.conditions}
        mask = _combine_filters(known_filters.values(), sample_ids)
        id_map = self._id_map.select_source(self._id_map.corpus_source_indices[corpus_index], [corpus])
        locations = self._id_map.locate_samples(slice(sample_ids.start, sample_ids.stop))
        first_text_id = self._id_map.get_first_text_id(self._id_map.corpus.first_rows[corpus_index])
        for condition in set(selection.conditions) - known_filters.keys():
            chunks = id_map.scan_metadata(
                Expression(condition).evaluate_batch, self._lengths.schema.stored_duration_field
            )
            mask &= locations.take_text_values(np.concatenate(list(chunks)), first_text_id)
        return mask


def _combine_filters(applied_filters: Iterable[AppliedFilter], sample_ids: range) -> FilterMask:
    mask = np.ones(len(sample_ids), bool)
    for applied in applied_filters:
        mask &= applied.get_mask(sample_ids)
    return mask


def _compute_mask_checksum(mask: FilterMask) -> str:
    """It has only 32 bits, because a state can hold one for each corpus and each change."""
    return "" if mask.all() else compute_checksum(mask.data)[:8]


def _describe_version(corpus: CorpusIndex) -> tuple[Any, ...]:
    manifest = corpus.manifest
    return manifest.sample_count, manifest.shard_count, manifest.tables["shards"], manifest.tables["pages"]


def _open_version(corpus: CorpusIndex, row_count: int, shard_count: int, shards: Any, pages: Any) -> CorpusIndex:
    """Return an earlier version of `corpus`, with only the tables that a scan of its metadata needs."""
    tables = {"shards": shards, "pages": pages}
    return corpus.open_version(replace(corpus.manifest, sample_count=row_count, shard_count=shard_count, tables=tables))
