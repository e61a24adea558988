"""Assign groups of samples to the parts of a split. These are pure functions of hashes and weights."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_PART_COUNT = 256

_MAX_EXCHANGE_CANDIDATES = 4096
_MAX_EXCHANGE_COUNT = 100
_TOLERANCE = 1e-9


def group_samples(hashes: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Return each sample's group. Groups are numbered in order of their hashes, which is a random order."""
    order = hashes.argsort()
    sorted_hashes = hashes[order]
    group_ids = np.zeros(len(hashes), np.uint32)
    group_ids[order[1:]] = np.cumsum(sorted_hashes[1:] != sorted_hashes[:-1], dtype=np.uint32)
    return group_ids


def assign_groups(weights: NDArray[np.float64], shares: Sequence[float]) -> NDArray[np.uint8]:
    """Return each group's part, such that the parts' total `weights` are nearly proportional to `shares`.

    The parts choose from the smallest to the largest, which takes the rest. Each gets at least one group, so there
    must be as many groups as parts.
    """
    *smaller_parts, largest_part = np.argsort(shares, kind="stable").tolist()
    parts = np.full(len(weights), largest_part, np.uint8)
    remaining_share = sum(shares)
    for position, part in enumerate(smaller_parts):
        is_free = parts == largest_part
        target = weights.sum(where=is_free) * shares[part] / remaining_share
        max_count = int(is_free.sum()) - (len(smaller_parts) - position)
        is_chosen = _fill_in_order(weights, is_free, target, max_count)
        _exchange_groups(weights, is_free, is_chosen, target, max_count)
        parts[is_chosen] = part
        remaining_share -= shares[part]
    return parts


def _fill_in_order(
    weights: NDArray[np.float64], is_free: NDArray[np.bool_], target: float, max_count: int
) -> NDArray[np.bool_]:
    """Choose, in order, each free group that still fits into `target`. If none fits, choose the lightest."""
    is_chosen = np.zeros_like(is_free)
    while max_count and len(candidates := np.flatnonzero(is_free & ~is_chosen & (weights <= target))):
        totals = weights[candidates]
        np.cumsum(totals, out=totals)
        count = min(int(totals.searchsorted(target, "right")), max_count)
        is_chosen[candidates[:count]] = True
        target -= totals[count - 1]
        max_count -= count
    if not is_chosen.any():
        is_chosen[np.where(is_free, weights, np.inf).argmin()] = True
    return is_chosen


def _exchange_groups(
    weights: NDArray[np.float64],
    is_free: NDArray[np.bool_],
    is_chosen: NDArray[np.bool_],
    target: float,
    max_count: int,
) -> None:
    """Update `is_chosen` with the addition or exchange that gets nearest to `target`, until none gets nearer."""
    for _ in range(_MAX_EXCHANGE_COUNT):
        gap = target - weights.sum(where=is_chosen)
        chosen = np.flatnonzero(is_chosen)[:_MAX_EXCHANGE_CANDIDATES]
        others = np.flatnonzero(is_free & ~is_chosen)[:_MAX_EXCHANGE_CANDIDATES]
        others = others[weights[others].argsort(kind="stable")]
        can_add = np.count_nonzero(is_chosen) < max_count
        # The ideal weight of the group that replaces each chosen one, and then of an additional group.
        ideal_weights = gap + np.append(weights[chosen], [0] if can_add else [])
        upper = weights[others].searchsorted(ideal_weights)
        nearest = others[np.clip([upper - 1, upper], 0, len(others) - 1)]
        errors = np.abs(weights[nearest] - ideal_weights)
        side, position = np.unravel_index(errors.argmin(), errors.shape)
        if errors[side, position] >= abs(gap) - _TOLERANCE * target:
            return
        is_chosen[chosen[position : position + 1]] = False
        is_chosen[nearest[side, position]] = True
