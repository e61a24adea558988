"""Turn one shuffle buffer into the same number of packs for every rank. A *pack* is a batch that costs its sum.

1. The rows are split into one contiguous partition of equal cost per rank, so that a rank reads complete blocks.
2. Each partition is shuffled and bin-packed by `pack_filling`. Without shuffling, it is packed in order.
3. The step count is the largest pack count of any rank. The other ranks split some packs to reach it.
4. Each rank's packs are sorted by attention cost, the sum of squared sequence lengths, so that ranks have similar
   costs at each step. If that is not enough, the ranks exchange their costliest packs.
5. The steps are shuffled with one permutation for all ranks.

As in `bucketing`, the packs of the complete buffer are assigned round-robin if step 3 is impossible.
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardio.sampling.buffer import RngFactory, ShuffleBuffer
from shardio.sampling.concat import BufferRows
from shardio.sampling.constraints import MAX_BATCH_SIZE, BatchConstraints
from shardio.sampling.pack_filling import PackRows, assign_packs, split_next_fit
from shardio.sampling.partition import Offsets, partition_cumulative_costs, split_batches
from shardio.sampling.rng import RngStream, argsort_uint32, generate_permutation, generate_uint32

_CHUNK_ROWS = 2**16
_PACKING_CHUNK_ROWS = 2**18
"""The approximate number of rows that are packed together. It bounds memory."""
_FULL_PACK_COST = 2**30
_LONG_ROW_DIVISOR = 2
_MAX_IMBALANCE_PERCENT = 104
_EXCHANGE_DIVISORS = (32, 16, 8, 4, 2, 1)


class PackedBuffer(ShuffleBuffer):
    """A shuffle buffer for constraints that have `packed_fields`.

    Args:
        rows: The rows of all ranks, in the epoch's order.
        constraints: The world size and the limits of a batch.
        rng_factory: Creates this buffer's generators. If None, rows keep their order within each group.
    """

    def __init__(self, rows: BufferRows, constraints: BatchConstraints, rng_factory: RngFactory | None) -> None:
        self._rows = rows
        self._constraints = constraints
        self._rng_factory = rng_factory
        self._compute_row_keys()
        world_size = constraints.world_size
        self._edges = self._pack_rows(len(rows), world_size)
        self.step_count = int(np.diff(self._boundaries.searchsorted(self._edges)).max())
        self._is_round_robin = np.diff(self._edges).min() < self.step_count
        if self._is_round_robin:
            self._pack_rows(len(rows), -(-len(rows) // _CHUNK_ROWS))
            self.step_count = -(-(len(self._boundaries) - 1) // world_size)
            if constraints.drop_last and self.step_count * world_size > len(rows):
                self.step_count = len(rows) // world_size
                self._row_order = np.arange(self.step_count * world_size, dtype=np.uint32)

    def _compute_row_keys(self) -> None:
        """Compute each row's sequence length, costs, capacity and group in chunks, and store them in small dtypes."""
        constraints = self._constraints
        budgets = {budget.field: budget for budget in constraints.budgets}
        packed_budgets = [budgets.pop(field) for field in constraints.packed_fields]
        padded_constraints = replace(constraints, budgets=tuple(budgets.values()))
        has_capacities = bool(budgets or constraints.batch_size or constraints.bucket_batch_sizes)

        row_count = len(self._rows)
        self._max_costs = [budget.max_cost for budget in packed_budgets]
        self._costs = [np.empty(row_count, np.min_scalar_type(max_cost)) for max_cost in self._max_costs]
        self._sequence_lengths = np.empty_like(self._costs[0])
        self._capacities = np.empty(row_count, np.int32) if has_capacities else None
        group_id_chunks = []
        for start in range(0, row_count, _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            lengths = self._rows.get_lengths(chunk)
            budget_lengths = constraints.compute_budget_lengths(lengths)
            self._sequence_lengths[chunk] = budget_lengths[constraints.packed_fields[0]]
            for costs, budget in zip(self._costs, packed_budgets, strict=True):
                # The dataset has rejected larger costs. A row that fitted in no pack would never be consumed.
                costs[chunk] = np.minimum(budget.compute_costs(budget_lengths[budget.field]), budget.max_cost)
            if self._capacities is not None:
                self._capacities[chunk] = padded_constraints.compute_capacities(lengths)
            group_ids = constraints.compute_group_ids(lengths)
            if group_ids is not None:
                group_id_chunks.append(group_ids.astype(np.uint32))
        self._group_ids = np.concatenate(group_id_chunks) if group_id_chunks else None

    def _pack_rows(self, row_count: int, partition_count: int) -> Offsets:
        """Pack `partition_count` partitions separately, and return their edges.

        Sets `_row_order`, in which each pack is contiguous, and the `_boundaries` of all packs in it.
        """
        edges = self._partition_rows(partition_count)
        self._row_order = np.arange(row_count, dtype=np.uint32)
        rng = self._rng_factory(RngStream.TIE_BREAK) if self._rng_factory else None
        for start, stop in pairwise(edges.tolist()):
            order = self._row_order[start:stop]
            if rng is not None:
                # Long rows go first, because only shorter rows can close the gaps that they leave.
                is_short = self._costs[0][start:stop] <= self._max_costs[0] // _LONG_ROW_DIVISOR
                sort_keys = generate_uint32(rng, stop - start) >> 1 | is_short.astype(np.uint64) << 31
                order[:] = start + argsort_uint32(sort_keys)
            if self._group_ids is not None:
                order[:] = order[argsort_uint32(self._group_ids[order])]

        stride = max(1, _PACKING_CHUNK_ROWS * partition_count // row_count)
        chunk_edges = [np.unique(edges[first : first + stride + 1]) for first in range(0, partition_count, stride)]
        pack_starts = [self._pack_partitions(chunk) for chunk in chunk_edges if len(chunk) > 1]
        self._boundaries = np.concatenate([*pack_starts, [row_count]])
        return edges

    def _partition_rows(self, partition_count: int) -> Offsets:
        """Return the edges of partitions of equal cost. A row costs the largest fraction that it uses of any limit."""
        row_count = len(self._rows)
        cumulative_costs = np.zeros(row_count + 1, np.int64)
        for start in range(0, row_count, _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            fractions = cumulative_costs[1:][chunk]
            fractions[:] = _FULL_PACK_COST // (MAX_BATCH_SIZE if self._capacities is None else self._capacities[chunk])
            for costs, max_cost in zip(self._costs, self._max_costs, strict=True):
                np.maximum(fractions, costs[chunk].astype(np.int64) * _FULL_PACK_COST // max_cost, out=fractions)
        cumulative_costs.cumsum(out=cumulative_costs)
        return partition_cumulative_costs(cumulative_costs, np.array([0]), np.array([row_count]), partition_count)[:, 0]

    def _pack_partitions(self, edges: Offsets) -> Offsets:
        """Reorder the partitions between `edges` by pack, and return the start of each pack."""
        order = self._row_order[edges[0] : edges[-1]]
        segment_ids = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        if self._group_ids is not None:
            group_ids = self._group_ids[order]
            segment_ids[1:] += (group_ids[1:] != group_ids[:-1]).cumsum()
        capacities = None if self._capacities is None else self._capacities.take(order)
        costs = [costs.take(order).astype(np.int64) for costs in self._costs]
        rows = PackRows(costs, self._max_costs, capacities, segment_ids)
        if self._rng_factory is None:
            return np.asarray(edges[0] + split_next_fit(rows)[:-1])

        pack_ids = assign_packs(rows)
        # Each pack is identified by one of its rows, so that sorting by that id keeps the partitions contiguous.
        last_rows = np.zeros(pack_ids.max() + 1, np.int64)
        np.maximum.at(last_rows, pack_ids, np.arange(len(order)))
        order[:] = order.take(argsort_uint32(last_rows.take(pack_ids)))
        sizes = np.bincount(pack_ids)[argsort_uint32(last_rows)]
        return np.asarray(edges[0] + sizes.cumsum() - sizes)

    @cached_property
    def _batch_ranges(self) -> tuple[Offsets, Offsets]:
        shape = (self.step_count, self._constraints.world_size)
        batch_count = self.step_count * self._constraints.world_size
        if batch_count >= len(self._row_order):
            starts = np.arange(batch_count).reshape(shape)  # One row per batch.
            return starts, starts + 1
        if self._is_round_robin:
            packs = self._arrange_packs(self._boundaries, batch_count).reshape(-1, *shape)
        else:
            first_packs = self._boundaries.searchsorted(self._edges).tolist()
            packs_by_rank = [
                self._arrange_packs(self._boundaries[first : last + 1], self.step_count)
                for first, last in pairwise(first_packs)
            ]
            packs = np.stack(packs_by_rank, axis=-1)
        if self._rng_factory:
            _exchange_costliest_packs(packs)
            packs = packs[:, generate_permutation(self._rng_factory(RngStream.STEP_ORDER), self.step_count)]
        return packs[0], packs[1]

    def _arrange_packs(self, boundaries: Offsets, pack_count: int) -> Offsets:
        """Split the packs at `boundaries` into `pack_count`, and return their starts, stops and attention costs."""
        if len(boundaries) <= pack_count:
            boundaries = split_batches(boundaries, pack_count)
        lengths = self._sequence_lengths.take(self._row_order[boundaries[0] : boundaries[-1]]).astype(np.int64)
        attention_costs = np.add.reduceat(lengths * lengths, boundaries[:-1] - boundaries[0])
        packs = np.array([boundaries[:-1], boundaries[1:], attention_costs])
        return packs[:, attention_costs.argsort(kind="stable")] if self._rng_factory else packs


def _exchange_costliest_packs(packs: Offsets) -> None:
    """Sort the last steps of `packs`, `[start/stop/cost, step, rank]`, across ranks until the costs are balanced.

    With heavy-tailed lengths, a few samples make some partitions costlier than others. As few packs as possible are
    moved, because their rows lie in another rank's blocks.
    """
    costs = packs[2]
    step_count, world_size = costs.shape
    for divisor in _EXCHANGE_DIVISORS:
        if 100 * world_size * int(costs.max(axis=1).sum()) <= _MAX_IMBALANCE_PERCENT * int(costs.sum()):
            return
        last_steps = packs[:, step_count - step_count // divisor :]
        order = last_steps[2].argsort(axis=None, kind="stable")
        last_steps[:] = last_steps.reshape(len(packs), -1)[:, order].reshape(last_steps.shape)
