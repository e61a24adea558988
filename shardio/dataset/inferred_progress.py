"""Migrate a state of release 0.1, which has no `progress`, by rebuilding the index that it was saved with.

That state has only checksums of its corpora, filters and weights. So the earlier index is searched among those that the
current one contains: a prefix of its samples, a subset of its filters, and either its weights or none.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import numpy as np

from shardio.dataset.filter_mask import AppliedFilter, apply_duration_bounds
from shardio.dataset.mix import Mix, Source
from shardio.dataset.mix_weights import apply_mix_weights
from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.state import list_setting_changes
from shardio.dataset.stored_progress import SavedProgress, record_progress
from shardio.errors import SettingsError
from shardio.format.rows import encode_json
from shardio.sampling.sampler import SamplerState
from shardio.sampling.shuffle import choose_block_size
from shardio.storage.ranges import compute_checksum

_MAX_FILTER_SUBSETS = 64


def infer_progress(index: SampleIndex, saved: Mapping[str, Any], state: SamplerState) -> SavedProgress | None:
    """Return the progress at `state` of the dataset that `saved` identifies, or None if that cannot be rebuilt."""
    prefix = _find_prefix(index, saved["corpus"])
    if not prefix:
        return None
    row_count, size_bytes = prefix
    sample_count = index.id_map.get_first_sample_id(row_count)
    settings = {
        name: saved[name] for name in ("seed", "shuffle", "shuffle_buffer_size", "min_duration", "max_duration")
    }
    transforms = index.lengths.length_transforms.with_duration_bounds(saved["min_duration"], saved["max_duration"])
    lengths = replace(index.lengths, length_transforms=transforms, seed=saved["seed"], copies_per_source=None)
    index = replace(index, config=replace(index.config, **settings), lengths=lengths, source_quotas=[], schedule=None)

    saved_index = next(_iterate_matching_selections(index, saved, sample_count), None)
    if saved_index and "mix" in saved:
        saved_index = _restore_weights(saved_index, saved["mix"], sample_count)
    if not saved_index or list_setting_changes(saved_index, saved, state).keys() - {"corpus", "filters", "mix"}:
        return None
    if "mix" in saved and not state.block_size:  # The passes of a mix continue from earlier epochs.
        block_size = choose_block_size(sample_count, len(saved_index), size_bytes, saved["shuffle_buffer_size"], 1)
        state = state._replace(block_size=block_size)
    return record_progress(saved_index, state)


def _find_prefix(index: SampleIndex, corpus_id: str) -> tuple[int, int] | None:
    """Return the row count and the size of the first shards of `index`, if they had `corpus_id`."""
    earlier_ids = ""
    earlier_bytes = 0
    for corpus, first_row_id in zip(index.corpus.corpora, index.corpus.first_rows.tolist(), strict=False):
        for shard_count in range(corpus.manifest.shard_count, 0, -1):
            shards = corpus.shards[:shard_count]
            prefix_id = compute_checksum(shards["xxh3"].tobytes())
            if corpus_id == (compute_checksum((earlier_ids + prefix_id).encode()) if earlier_ids else prefix_id):
                return first_row_id + int(corpus.shard_first_rows[shard_count]), earlier_bytes + int(
                    shards["size"].sum()
                )
        earlier_ids += corpus.manifest.id
        earlier_bytes += corpus.manifest.size_bytes
    return None


def _iterate_matching_selections(
    index: SampleIndex, saved: Mapping[str, Any], sample_count: int
) -> Iterator[SampleIndex]:
    """Yield `index` with the saved selection of its first `sample_count` samples, and with no later sample."""
    all_ids = range(len(index.id_map))
    is_earlier = np.arange(len(all_ids), dtype=np.uint32) < sample_count
    fixed_filters = [AppliedFilter("earlier samples", "other", None, all_ids, np.packbits(is_earlier))]
    if saved["min_duration"] or saved["max_duration"] is not None:
        fixed_filters.append(
            apply_duration_bounds(index.lengths, all_ids, saved["min_duration"], saved["max_duration"])
        )
    optional_filters = [item for item in index.applied_filters if item.kind != "duration" and item.source_index is None]
    sizes = dict.fromkeys([0, *range(len(optional_filters), 0, -1)])
    subsets = (subset for size in sizes for subset in combinations(optional_filters, size))
    for subset in islice(subsets, _MAX_FILTER_SUBSETS):
        applied_filters = [*fixed_filters, *subset]
        mask = np.logical_and.reduce([applied.get_mask(all_ids) for applied in applied_filters])
        saved_mask = mask[:sample_count]
        if saved.get("filters") == (None if saved_mask.all() else compute_checksum(saved_mask.data)):
            yield replace(index, filter_mask=mask, applied_filters=applied_filters)


def _restore_weights(index: SampleIndex, fingerprint: str, sample_count: int) -> SampleIndex | None:
    """Return `index` with the quotas that its weights give the earlier sources, if those have `fingerprint`."""
    mix = index.config.mix
    source_count = sum(sample_ids.start < sample_count for sample_ids in index.id_map.get_source_ranges())
    earlier_entries: list[Source | Mix] = []
    for entry in mix.entries:
        if source_count > 0:
            earlier_entries.append(entry)
            source_count -= 1 if isinstance(entry, Source) else len(list(entry.iterate_sources()))
    try:
        index = apply_mix_weights(index, replace(mix, sources=earlier_entries))
    except SettingsError:
        return None
    quotas = [(min(ids.stop, sample_count), quota) for ids, quota in index.source_quotas if ids.start < sample_count]
    return index if not index.schedule and compute_checksum(encode_json(quotas)) == fingerprint else None
