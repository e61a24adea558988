"""Bin packing of random mixtures, vectorized over all packs of several ranks.

1. The rows, in their random order, are split into packs by next-fit. That leaves a gap in each pack.
2. The last packs of each rank are dissolved into a *pool*.
3. In a few rounds, the other packs close their gaps: each adds the best-fitting row of the pool, or exchanges one of
   its rows for a longer one.
4. The rest of the pool is packed in the same way.

Rows can share a pack only within a *segment*: the rows of one rank that have the same group.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.partition import BatchPartitioner, Capacities, Offsets
from shardio.sampling.rng import argsort_uint32

Integers = NDArray[np.int64]

_POOL_DIVISOR = 4
_POOL_GAP_RATIO = 8
_ROUND_COUNT = 6
_TOLERANCE_DIVISOR = 1024
"""A pack is full if its gap is at most this fraction of the budget."""


class PackRows(NamedTuple):
    """The rows to pack, sorted by segment.

    Attributes:
        costs: For each budget on a sum, the cost of each row, at least 1. Gaps are closed in the first budget.
        max_costs: The limit of each of those budgets.
        capacities: The largest row count of a pack that holds each row, or None if there is no such limit.
        segment_ids: The segment of each row.
    """

    costs: list[NDArray[np.int64]]
    max_costs: list[int]
    capacities: Capacities | None
    segment_ids: Integers

    def take(self, indices: NDArray[np.integer]) -> PackRows:
        capacities = None if self.capacities is None else self.capacities[indices]
        return PackRows([costs[indices] for costs in self.costs], self.max_costs, capacities, self.segment_ids[indices])


def split_next_fit(rows: PackRows) -> Offsets:
    """Return the boundaries of the packs that result from closing a pack when the next row does not fit."""
    row_count = len(rows.segment_ids)
    segment_edges = rows.segment_ids.searchsorted(np.arange(rows.segment_ids[-1] + 2))
    max_ends = [] if rows.capacities is None else [BatchPartitioner(rows.capacities, None, row_count).max_batch_ends]
    cumulative_costs = [np.concatenate([[0], costs.cumsum()]) for costs in rows.costs]
    is_boundary = np.zeros(row_count + 1, bool)
    starts = segment_edges[:-1]
    stops = segment_edges[1:]
    stop_bytes = stops.tobytes()  # Comparing bytes is faster than np.array_equal.
    is_boundary[segment_edges] = True
    while starts.tobytes() != stop_bytes:
        ends = stops
        for totals, max_cost in zip(cumulative_costs, rows.max_costs, strict=True):
            ends = np.minimum(ends, totals[1:].searchsorted(totals[starts] + max_cost, "right"))
        for row_ends in max_ends:
            ends = np.minimum(ends, row_ends[starts])
        is_boundary[ends] = True
        starts = ends
    return np.flatnonzero(is_boundary)


def assign_packs(rows: PackRows) -> Integers:
    """Return a pack id for each row. The ids are consecutive from 0, and are not sorted by segment."""
    pack_ids = np.empty(len(rows.segment_ids), np.int64)
    row_indices = np.arange(len(pack_ids))
    first_pack_id = 0
    while len(row_indices):
        packs = _OpenPacks(rows, split_next_fit(rows))
        for round_index in range(_ROUND_COUNT):
            packs.fill_gaps(round_index)
        pack_ids[row_indices] = first_pack_id + packs.pack_ids
        first_pack_id += packs.pack_count
        pool = np.flatnonzero(packs.pack_ids < 0)
        row_indices = row_indices[pool]
        rows = rows.take(pool)
    return pack_ids


class _OpenPacks:
    """The packs that `boundaries` delimit, except the last ones of each segment, whose rows form the pool.

    Attributes:
        pack_ids: The pack of each row, or -1 for a row in the pool.
    """

    def __init__(self, rows: PackRows, boundaries: Offsets) -> None:
        starts = boundaries[:-1]
        sizes = np.diff(boundaries)
        segment_ids = rows.segment_ids[starts]
        segment_pack_counts = np.bincount(segment_ids)
        pool_pack_counts = np.minimum(-(-segment_pack_counts // _POOL_DIVISOR), segment_pack_counts - 1)
        segment_stops = segment_pack_counts.cumsum()[segment_ids]
        segment_starts = segment_stops - segment_pack_counts[segment_ids]
        pack_indices = np.arange(len(starts))
        is_kept = pack_indices < segment_stops - pool_pack_counts[segment_ids]
        # The pool must also be large enough to close the gaps of the packs that are kept.
        loads = [np.add.reduceat(costs, starts) for costs in rows.costs]
        total_loads = np.concatenate([[0], loads[0].cumsum()])
        kept_loads = total_loads[pack_indices] - total_loads[segment_starts]
        kept_gaps = (pack_indices - segment_starts) * rows.max_costs[0] - kept_loads
        is_kept &= _POOL_GAP_RATIO * kept_gaps <= total_loads[segment_stops] - total_loads[pack_indices]

        self.pack_ids = np.repeat(is_kept.cumsum() * is_kept - 1, sizes)
        self.pack_count = int(is_kept.sum())
        self._rows = rows
        self._starts = starts[is_kept]
        self._initial_sizes = sizes[is_kept]
        self._sizes = sizes[is_kept]
        self._gaps = [max_cost - load[is_kept] for load, max_cost in zip(loads, rows.max_costs, strict=True)]
        self._capacities = None if rows.capacities is None else np.minimum.reduceat(rows.capacities, starts)[is_kept]
        self._pool = np.flatnonzero(self.pack_ids < 0)

    def fill_gaps(self, round_index: int) -> None:
        """Let each pack that is not full add a row of the pool, or in odd rounds exchange one of its own for it."""
        rows = self._rows
        packs = np.flatnonzero(self._gaps[0] > rows.max_costs[0] // _TOLERANCE_DIVISOR)
        if not len(packs) or not len(self._pool):
            return
        own_rows = self._starts[packs] + round_index // 2 % self._initial_sizes[packs]
        is_exchange = (self.pack_ids[own_rows] == packs) & bool(round_index % 2)
        limits = self._gaps[0][packs] + rows.costs[0][own_rows] * is_exchange
        matched, pool_positions = _match_best_fit(
            rows.segment_ids[own_rows], limits, rows.segment_ids[self._pool], rows.costs[0][self._pool]
        )
        packs = packs[matched]
        own_rows = own_rows[matched]
        is_exchange = is_exchange[matched]
        new_rows = self._pool[pool_positions]

        increases = [costs[new_rows] - costs[own_rows] * is_exchange for costs in rows.costs]
        is_valid = increases[0] > 0
        for gaps, increase in zip(self._gaps, increases, strict=True):
            is_valid &= increase <= gaps[packs]
        if rows.capacities is not None and self._capacities is not None:
            capacities = np.minimum(self._capacities[packs], rows.capacities[new_rows])
            is_valid &= self._sizes[packs] + ~is_exchange <= capacities
            self._capacities[packs[is_valid]] = capacities[is_valid]
            self._sizes[packs] += is_valid & ~is_exchange
        for gaps, increase in zip(self._gaps, increases, strict=True):
            gaps[packs] -= increase * is_valid
        released_rows = own_rows[is_valid & is_exchange]
        self.pack_ids[new_rows[is_valid]] = packs[is_valid]
        self.pack_ids[released_rows] = -1
        self._pool = np.concatenate([self._pool[self.pack_ids[self._pool] < 0], released_rows])


def _match_best_fit(
    limit_segments: Integers, limits: Integers, cost_segments: Integers, costs: Integers
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Give each limit, from the largest down, the largest unassigned cost of its segment that does not exceed it.

    Returns:
        The indices of the limits that have a match, and the index of each one's cost.
    """
    scale = int(max(limits.max(), costs.max())) + 1
    limit_keys = limit_segments * scale + limits
    cost_keys = cost_segments * scale + costs
    limit_order = _argsort_stably(limit_keys)
    cost_order = _argsort_stably(cost_keys)
    best_positions = cost_keys[cost_order].searchsorted(limit_keys[limit_order], "right") - 1
    # This evaluates `positions[i] = min(best_positions[i], positions[i + 1] - 1)`, and restarts in each segment.
    sorted_segments = limit_segments[limit_order]
    shifts = np.arange(len(limits)) - sorted_segments * len(limits)
    positions = np.minimum.accumulate((best_positions - shifts)[::-1])[::-1] + shifts
    cost_indices = cost_order.take(positions, mode="clip")
    is_matched = (positions >= 0) & (cost_segments[cost_indices] == sorted_segments)
    return limit_order[is_matched], cost_indices[is_matched]


def _argsort_stably(keys: Integers) -> NDArray[np.integer]:
    return argsort_uint32(keys) if keys.max() < 2**32 else keys.argsort(kind="stable")
