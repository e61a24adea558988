"""Estimate bucket boundaries, so that every bucket holds about the same total length."""

import numpy as np
from numpy.typing import NDArray


def estimate_bucket_boundaries(lengths: NDArray[np.int64], bucket_count: int) -> list[int]:
    """Return up to `bucket_count` ascending, inclusive upper bounds. The last one is the maximum of `lengths`."""
    unique_lengths, sample_counts = np.unique(lengths, return_counts=True)
    cumulative_totals = (unique_lengths * sample_counts).cumsum()
    total_length = int(cumulative_totals[-1])
    quantiles = [total_length * index // bucket_count for index in range(1, bucket_count)]
    inner_boundaries = unique_lengths[cumulative_totals.searchsorted(quantiles)].tolist()
    return sorted({*inner_boundaries, int(unique_lengths[-1])})


def estimate_2d_bucket_boundaries(
    lengths: NDArray[np.int64], token_lengths: NDArray[np.int64], bucket_count: int, token_bucket_count: int
) -> list[tuple[int, int]]:
    """Return `(max_length, max_tokens)` boundaries that cover every sample.

    `lengths` are divided into up to `bucket_count` buckets, and each of those into up to `token_bucket_count` by
    `token_lengths`.
    """
    length_boundaries = estimate_bucket_boundaries(lengths, bucket_count)
    bucket_ids = np.searchsorted(length_boundaries, lengths)
    boundaries: list[tuple[int, int]] = []
    for bucket_id, max_length in enumerate(length_boundaries):
        token_boundaries = estimate_bucket_boundaries(token_lengths[bucket_ids == bucket_id], token_bucket_count)
        boundaries += [(max_length, max(1, max_tokens)) for max_tokens in token_boundaries]
    return boundaries
