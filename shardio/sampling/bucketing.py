"""Turn one shuffle buffer into the same number of batches for every rank.

1. The rows are split into one contiguous partition of equal cost per rank, so that a rank reads complete blocks.
2. Each partition is sorted by group and length, so that adjacent rows need little padding.
3. The step count is the greedy batch count of the rank that needs the most batches.
4. Every partition is split into exactly that many batches.
5. The steps are shuffled with one permutation for all ranks, so that ranks have similar lengths at each step.

Step 4 is impossible if a partition has fewer rows than there are steps. The buffer is then sorted and split as a single
partition, and its batches are assigned to ranks round-robin. Only if there are fewer rows than batches are rows
repeated, or dropped with `drop_last`.
"""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.buffer import RngFactory, ShuffleBuffer
from shardio.sampling.concat import BufferRows, IndexArray
from shardio.sampling.constraints import DUPLICATE_KEY, BatchConstraints
from shardio.sampling.partition import BatchPartitioner, Capacities, Offsets, partition_by_cost, split_batches
from shardio.sampling.rng import RngStream, argsort_uint32, generate_permutation, generate_uint32

_CHUNK_ROWS = 2**16


class _RowKeys(NamedTuple):
    """The values by which rows are sorted and split. The dtypes are small, because there can be ten million rows."""

    capacities: Capacities
    sort_lengths: NDArray[np.uint32]
    group_ids: NDArray[np.unsignedinteger] | None
    duplicate_ids: NDArray[np.uint8] | None


class BucketedBuffer(ShuffleBuffer):
    """A shuffle buffer of padded batches.

    The constructor computes `step_count`. Batch boundaries are computed on first use, so counting steps is cheaper.

    Args:
        rows: The rows of all ranks, in the epoch's order.
        constraints: The world size and the limits of a batch.
        rng_factory: Creates this buffer's generators. If None, rows keep their order within each bucket and category.
        is_single_buffer: Whether one rank has the complete epoch in this buffer, and so the same rows in every epoch.
    """

    def __init__(
        self, rows: BufferRows, constraints: BatchConstraints, rng_factory: RngFactory | None, is_single_buffer: bool
    ) -> None:
        self._rows = rows
        self._constraints = constraints
        self._rng_factory = rng_factory
        self._is_single_buffer = is_single_buffer
        edges = self._sort_rows(len(rows), partition_count=constraints.world_size)
        self._greedy_boundaries = self._partitioner.partition_greedily(edges[:-1], edges[1:])
        self.step_count = len(self._greedy_boundaries) - 1
        self._is_round_robin = np.diff(edges).min() < self.step_count
        if self._is_round_robin:
            self._switch_to_round_robin()

    def _switch_to_round_robin(self) -> None:
        """Sort the buffer as a single partition, and recompute `step_count`."""
        row_count = len(self._rows)
        world_size = self._constraints.world_size
        self._sort_rows(row_count, partition_count=1)
        self._greedy_boundaries = self._partitioner.partition_all_greedily()
        batch_count = len(self._greedy_boundaries) - 1
        self.step_count = -(-batch_count // world_size)
        if self._constraints.drop_last and self.step_count * world_size > row_count:
            self.step_count = row_count // world_size
            self._sort_rows(self.step_count * world_size, partition_count=1)

    def _sort_rows(self, row_count: int, partition_count: int) -> Offsets:
        """Split the first `row_count` rows into partitions of equal cost, sort each, and return their edges.

        Sets `_row_order`, the row index at each sorted position; `_partitioner`; and `_grouped_lengths`, the length at
        each sorted position if the rows have groups.
        """
        self._row_order = np.arange(row_count, dtype=np.uint32)
        keys = self._compute_row_keys(row_count)
        edges = partition_by_cost(keys.capacities, np.array([0]), np.array([row_count]), partition_count)[:, 0]
        tie_break_rng = self._rng_factory(RngStream.TIE_BREAK) if self._rng_factory else None
        for start, stop in pairwise(edges.tolist()):
            order = self._sort_partition(start, stop, keys, tie_break_rng)
            self._row_order[start:stop] = order
            keys.capacities[start:stop] = keys.capacities.take(order)  # Permuted in place, to save memory.
            if keys.group_ids is not None:
                keys.group_ids[start:stop] = keys.group_ids.take(order)
                keys.sort_lengths[start:stop] = keys.sort_lengths.take(order)

        self._partitioner = BatchPartitioner(keys.capacities, keys.group_ids, int(np.diff(edges).max()))
        self._grouped_lengths = None if keys.group_ids is None else keys.sort_lengths
        return edges

    def _sort_partition(
        self, start: int, stop: int, keys: _RowKeys, tie_break_rng: np.random.Generator | None
    ) -> NDArray[np.uint32]:
        """Return the row indices `start:stop` in the order in which they are batched."""
        if self._rng_factory is None:
            return _sort_by_group(self._row_order[start:stop], keys.group_ids)
        # `~` sorts longest first. Ties are shuffled, or the equally long samples of a block would form one batch.
        order = start + argsort_uint32(~keys.sort_lengths[start:stop], tie_break_rng)
        order = _sort_by_group(order, keys.group_ids)
        if self._is_single_buffer:
            order = order[_jitter_order(keys.capacities[order], self._rng_factory(RngStream.SORT_JITTER))]
            order = _sort_by_group(order, keys.group_ids)
        if keys.duplicate_ids is not None:
            order = order[_spread_duplicates(keys.capacities[order], keys.duplicate_ids[order])]
            order = _sort_by_group(order, keys.group_ids)
        return order

    def _compute_row_keys(self, row_count: int) -> _RowKeys:
        """Compute the keys in chunks, so that the int64 lengths of all rows are never in memory together."""
        capacities = np.empty(row_count, np.int32)
        sort_lengths = np.empty(row_count, np.uint32)
        group_id_chunks = []
        duplicate_id_chunks = []
        for start in range(0, row_count, _CHUNK_ROWS):
            chunk = slice(start, min(start + _CHUNK_ROWS, row_count))
            lengths = self._rows.get_lengths(chunk)
            capacities[chunk] = self._constraints.compute_capacities(lengths)
            sort_lengths[chunk] = self._constraints.compute_sort_lengths(lengths)
            group_ids = self._constraints.compute_group_ids(lengths)
            if group_ids is not None:
                group_id_chunks.append(group_ids.astype(np.min_scalar_type(group_ids.max())))
            if DUPLICATE_KEY in lengths:
                duplicate_id_chunks.append(lengths[DUPLICATE_KEY].astype(np.uint8))
        return _RowKeys(
            capacities,
            sort_lengths,
            np.concatenate(group_id_chunks) if group_id_chunks else None,
            np.concatenate(duplicate_id_chunks) if duplicate_id_chunks else None,
        )

    @cached_property
    def _batch_ranges(self) -> tuple[Offsets, Offsets]:
        boundaries = self._compute_batch_boundaries()
        shape = (self.step_count, self._constraints.world_size)
        starts = boundaries[:-1].reshape(shape)
        stops = boundaries[1:].reshape(shape)
        if self._rng_factory is None:
            return starts, stops
        if self._grouped_lengths is not None:
            # Each rank's batches are ordered by group. Order them by length, so that the ranks match at each step.
            length_order = self._grouped_lengths.take(starts, mode="clip").argsort(axis=0, kind="stable")
            starts = np.take_along_axis(starts, length_order, 0)
            stops = np.take_along_axis(stops, length_order, 0)
        step_order = generate_permutation(self._rng_factory(RngStream.STEP_ORDER), self.step_count)
        return starts[step_order], stops[step_order]

    def _compute_batch_boundaries(self) -> Offsets:
        """Return a matrix with one column per rank, or a vector if the batches are assigned round-robin."""
        batch_count = self.step_count * self._constraints.world_size
        if batch_count >= len(self._row_order):
            return np.arange(batch_count + 1)  # One row per batch.
        if self._is_round_robin:
            return split_batches(self._greedy_boundaries, batch_count)
        if self._grouped_lengths is not None:
            # Each group ends with a partial batch anyway, so split a few batches and keep the others full.
            return np.array(
                [split_batches(np.unique(column), self.step_count) for column in self._greedy_boundaries.T]
            ).T
        return self._partitioner.partition_evenly(self._greedy_boundaries, self.step_count)


def _sort_by_group(order: NDArray[np.uint32], group_ids: IndexArray | None) -> NDArray[np.uint32]:
    """Return the row indices `order`, stably sorted by their groups."""
    return order if group_ids is None else order[argsort_uint32(group_ids[order])]


def _jitter_order(capacities: Capacities, rng: np.random.Generator) -> NDArray[np.uint32]:
    """Return a permutation that moves each sorted row later by a random distance of up to two batches.

    An exact sort of the same rows would form the same batches in every epoch.
    """
    max_shifts = np.minimum(2 * capacities, len(capacities)).astype(np.uint64)
    shifts = (generate_uint32(rng, len(max_shifts)) * max_shifts) >> np.uint64(32)
    return argsort_uint32(np.arange(len(max_shifts), dtype=np.uint64) + shifts)


def _spread_duplicates(capacities: Capacities, duplicate_ids: IndexArray) -> NDArray[np.uint32]:
    """Return a permutation that separates duplicates, which are equally long and therefore adjacent after sorting.

    Duplicate `n` moves `2n` batches earlier, among longer rows, where it adds padding only to itself. The distance is
    limited to a sixth of the rows, because with few batches it would otherwise undo the sort.
    """
    shifts = (2 * capacities.astype(np.int64) * duplicate_ids) % max(1, len(duplicate_ids) // 6)
    return argsort_uint32(abs(np.arange(len(duplicate_ids)) - shifts))
