"""Estimate bins for a dataset as it is sampled: after its filters, its mix weights and its length transforms."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.dataset.sample_index import SampleIndex
from shardio.sampling.bin_estimation import estimate_2d_bucket_boundaries, estimate_bucket_boundaries
from shardio.sampling.blocks import SampleIds
from shardio.sampling.constraints import BatchConstraints, LengthsByField

MAX_EXAMINED_SAMPLES = 2_000_000
"""Estimates for a longer epoch use this many of its samples."""

_SUBSAMPLE_RANGE_COUNT = 200
_UNITS_PER_SECOND = 100


def estimate_dataset_bins(index: SampleIndex, bin_count: int, token_bin_count: int | None = None) -> list[Any]:
    """Return a value for `Buckets.bins` that holds every sample under any random crop and speed.

    With `token_bin_count`, the bins are `[seconds, tokens]` pairs, and `index` must have been built with 2D bins.
    """
    sampled_lengths = index.lengths.compute_lengths(0, _subsample_epoch(index))
    lengths, *token_counts = _convert_to_bin_units(index, sampled_lengths)
    bins: list[tuple[int, ...]]
    if token_bin_count:
        bins = list(estimate_2d_bucket_boundaries(lengths, token_counts[0], bin_count, token_bin_count))
    else:
        bins = [(bound,) for bound in estimate_bucket_boundaries(lengths, bin_count)]
    bins = _extend_last_bins(index, bins)

    is_in_seconds = index.schema.sample_rate and not index.constraints.buckets_in_tokens
    bounds = [[first / _UNITS_PER_SECOND if is_in_seconds else first, *rest] for first, *rest in bins]
    return bounds if token_bin_count else [first for (first,) in bounds]


def _subsample_epoch(index: SampleIndex) -> SampleIds:
    """Return the sample ids of epoch 0, or evenly spaced ranges of it if it is long."""
    block_size = index.create_sampler(1).block_size
    range_count = _SUBSAMPLE_RANGE_COUNT if len(index) > MAX_EXAMINED_SAMPLES else 1
    range_size = min(len(index), MAX_EXAMINED_SAMPLES) // range_count
    starts = [len(index) * range_index // range_count for range_index in range(range_count)]
    return np.concatenate([index.shuffle.get_sample_ids(0, block_size, start, start + range_size) for start in starts])


def _convert_to_bin_units(index: SampleIndex, lengths: LengthsByField) -> list[NDArray[np.int64]]:
    """Return the lengths along each bin axis. Audio is rounded up to hundredths of a second."""
    sort_lengths = np.maximum(1, index.constraints.compute_bucket_lengths(lengths))
    sample_rate = index.schema.sample_rate
    if sample_rate and not index.constraints.buckets_in_tokens:
        sort_lengths = -(-sort_lengths * _UNITS_PER_SECOND // sample_rate)
    return [sort_lengths, *(lengths[name] for name in index.constraints.bucket_fields[1:])]


def _extend_last_bins(index: SampleIndex, bins: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Return `bins` with the last one enlarged to hold the maximum lengths of all samples that no bin holds."""
    axis_count = len(bins[0])
    constraints = BatchConstraints(
        world_size=1, bucket_fields=index.constraints.bucket_fields[:axis_count], bucket_boundaries=tuple(bins)
    )
    last_bounds = np.array(bins[-1])
    for chunk in index.id_map.iterate_chunks():
        max_lengths = index.lengths.get_max_lengths(index.id_map.locate_samples(chunk))
        lengths_by_axis = _convert_to_bin_units(index, max_lengths)[:axis_count]
        is_outlier = constraints.compute_bucket_ids(
            dict(zip(constraints.bucket_fields, lengths_by_axis, strict=True))
        ) == len(bins)
        if index.filter_mask is not None:
            is_outlier &= index.filter_mask[chunk]
        last_bounds = np.maximum(last_bounds, [lengths[is_outlier].max(initial=0) for lengths in lengths_by_axis])
    # All bins with the largest duration grow together, so that 2D bins remain a grid.
    extended = [(int(last_bounds[0]), *rest) if first == bins[-1][0] else (first, *rest) for first, *rest in bins]
    extended[-1] = tuple(last_bounds.tolist())
    return extended
