"""Split sorted rows into valid batches, vectorized over ranks.

A *partition* is a contiguous range of rows, `starts[i]:stops[i]`; normally each rank has one. Batches are returned as a
matrix of *boundaries* with one column per partition: batch `k` of partition `i` is
`boundaries[k, i]:boundaries[k + 1, i]`. Python loops run once per batch of a partition, never per row or per rank.
"""

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.constraints import MAX_BATCH_SIZE

Offsets = NDArray[np.int64]
"""Row indices that delimit partitions or batches."""
Capacities = NDArray[np.int32]
"""For each row, the size of the largest batch that it may be in."""

_CHUNK_ROWS = 2**16
_TARGET_PARTITION_COUNT = 1024


class BatchPartitioner:
    """Splits rows into batches that contain one group and are no larger than any of their rows' capacities.

    Args:
        capacities: The capacity of each row, at least 1.
        group_ids: The group of each row, or None if there is one group.
        max_partition_size: The number of rows in the largest partition.
    """

    def __init__(self, capacities: Capacities, group_ids: NDArray[np.integer] | None, max_partition_size: int) -> None:
        self._capacities = capacities
        self.max_batch_ends = _compute_max_batch_ends(capacities, group_ids, max_partition_size)

    def partition_greedily(self, starts: Offsets, stops: Offsets) -> Offsets:
        """Return the boundaries that make each batch as large as possible, which minimizes the batch count.

        Partitions that need fewer batches than the others end with empty ones.
        """
        boundaries = [starts]
        stop_bytes = stops.tobytes()  # Comparing bytes is faster than np.array_equal.
        while boundaries[-1].tobytes() != stop_bytes:
            boundaries.append(np.minimum(self.max_batch_ends[boundaries[-1]], stops))
        return np.array(boundaries)

    def partition_evenly(self, greedy_boundaries: Offsets, batch_count: int) -> Offsets:
        """Return the boundaries of exactly `batch_count` non-empty batches per partition, of nearly equal cost.

        Each boundary starts at its equal-cost target, but no later than its greedy counterpart, so that the preceding
        batches can hold the preceding rows. Then, from last to first, it is moved just enough to make the batch that
        it starts non-empty and valid.

        Args:
            greedy_boundaries: The result of `partition_greedily`.
            batch_count: At least the greedy batch count, and at most the row count of the smallest partition.
        """
        starts = greedy_boundaries[0]
        stops = greedy_boundaries[-1]
        batch_indices = np.arange(batch_count + 1)
        targets = partition_by_cost(self._capacities, starts, stops, batch_count)
        targets = np.maximum(targets, starts + batch_indices[:, None])  # Each preceding batch needs a row.
        # With the dtype of `max_batch_ends`, searchsorted does not convert that array on each call.
        boundaries = np.minimum(targets, greedy_boundaries.take(batch_indices, axis=0, mode="clip")).astype(np.int32)
        for batch_index in range(batch_count - 1, 0, -1):
            batch_ends = boundaries[batch_index + 1]
            earliest_starts = self.max_batch_ends.searchsorted(batch_ends)
            boundaries[batch_index] = np.maximum(np.minimum(boundaries[batch_index], batch_ends - 1), earliest_starts)
        return np.asarray(boundaries, np.int64)

    def partition_all_greedily(self) -> Offsets:
        """Return the greedy boundaries of all rows as a single partition, as a vector.

        A single partition takes one Python iteration per batch. But a row of capacity 1 always starts a batch, so the
        rows can be split at such rows, and those partitions processed in parallel, without changing the result.
        """
        row_count = len(self._capacities)
        singleton_rows = np.flatnonzero(self._capacities == 1)
        # The matrix has as many rows as the longest partition has batches, so partitions must be of similar size.
        stride = max(1, len(singleton_rows) // _TARGET_PARTITION_COUNT, row_count - len(singleton_rows))
        edges = np.concatenate([[0], singleton_rows[::stride], [row_count]])
        is_boundary = np.zeros(row_count + 1, bool)
        is_boundary[self.partition_greedily(edges[:-1], edges[1:])] = True
        return np.flatnonzero(is_boundary)


def partition_by_cost(capacities: Capacities, starts: Offsets, stops: Offsets, slice_count: int) -> Offsets:
    """Return the boundaries that split each partition into `slice_count` slices of nearly equal cost.

    A row costs the fraction of a full batch that it occupies, `1 / capacity`, in fixed point.
    """
    cumulative_costs = np.zeros(len(capacities) + 1, np.int64)
    np.floor_divide(MAX_BATCH_SIZE, capacities, out=cumulative_costs[1:])
    cumulative_costs.cumsum(out=cumulative_costs)
    return partition_cumulative_costs(cumulative_costs, starts, stops, slice_count)


def partition_cumulative_costs(
    cumulative_costs: NDArray[np.int64], starts: Offsets, stops: Offsets, slice_count: int
) -> Offsets:
    """Like `partition_by_cost`, for any positive costs. `cumulative_costs[row]` is the cost of the rows before it."""
    # This is `total_cost * slice_index // slice_count`, without a product that could overflow.
    slice_costs, remainders = np.divmod(cumulative_costs[stops] - cumulative_costs[starts], slice_count)
    slice_indices = np.arange(slice_count + 1)[:, None]
    target_costs = cumulative_costs[starts] + slice_costs * slice_indices + remainders * slice_indices // slice_count
    # Transposed, the targets are ascending, which makes searchsorted several times faster.
    return cumulative_costs.searchsorted(target_costs.T, "right").T - 1


def split_batches(boundaries: Offsets, batch_count: int) -> Offsets:
    """Add evenly spaced boundaries to the vector `boundaries` until it delimits `batch_count` batches."""
    candidates = np.delete(np.arange(boundaries[0], boundaries[-1] + 1), boundaries - boundaries[0])
    missing_count = batch_count + 1 - len(boundaries)
    # Take the midpoint of each of `missing_count` equal ranges of the candidates.
    midpoints = (2 * np.arange(missing_count) + 1) * len(candidates) // max(1, 2 * missing_count)
    return np.sort(np.concatenate([boundaries, candidates[midpoints]]))


def _compute_max_batch_ends(
    capacities: Capacities, group_ids: NDArray[np.integer] | None, max_partition_size: int
) -> NDArray[np.int32]:
    """Return the end of the largest valid batch that starts at each row and at `len(capacities)`. It is ascending."""
    row_count = len(capacities)
    batch_ends = np.arange(row_count + 1, dtype=np.int32)
    # A sample of a few frames has a capacity of millions. Cap the lookahead, because memory use grows with it.
    lookahead = min(max_partition_size, int(capacities.max(initial=0)))
    chunk_size = max(_CHUNK_ROWS, lookahead)
    for start in range(0, row_count, chunk_size):
        chunk_capacities = np.minimum(capacities[start : start + chunk_size + lookahead], lookahead)
        batch_sizes = _compute_max_batch_sizes(chunk_capacities)[:chunk_size]
        batch_ends[start : start + len(batch_sizes)] += batch_sizes
    np.minimum(batch_ends, row_count, out=batch_ends)
    if group_ids is not None:
        group_ends = np.append(np.flatnonzero(group_ids[1:] != group_ids[:-1]) + 1, row_count).astype(np.int32)
        group_sizes = np.diff(group_ends, prepend=0)
        np.minimum(batch_ends[:-1], group_ends.repeat(group_sizes), out=batch_ends[:-1])
    return batch_ends


def _compute_max_batch_sizes(capacities: Capacities) -> Capacities:
    """Return, for each row, the largest `size` with `size <= min(capacities[row : row + size])`.

    This is binary lifting over a sparse table of range minima: each size is built from its highest bit to its lowest.
    The size may extend past the last row.
    """
    range_minima = [capacities]  # range_minima[level][row] is min(capacities[row : row + 2**level]).
    for level in range(int(capacities.max()).bit_length()):
        width = 2**level
        doubled_minima = range_minima[level].copy()
        np.minimum(doubled_minima[:-width], range_minima[level][width:], out=doubled_minima[:-width])
        range_minima.append(doubled_minima)

    # The result is a row's own capacity unless a smaller capacity follows it closely, which is rare in sorted rows.
    limited_rows = np.flatnonzero(range_minima[-1] < capacities)
    sizes = np.zeros(len(limited_rows), np.int32)
    min_capacities = capacities[limited_rows]
    for level in reversed(range(len(range_minima))):
        extended_minima = np.minimum(min_capacities, range_minima[level].take(limited_rows + sizes, mode="clip"))
        can_extend = extended_minima >= sizes + 2**level
        sizes = sizes + can_extend * np.int32(2**level)
        min_capacities = np.where(can_extend, extended_minima, min_capacities)

    batch_sizes = capacities.copy()
    batch_sizes[limited_rows] = sizes
    return batch_sizes
