"""How many samples a mix draws from each source."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[np.float64]
"""The fraction of the samples that comes from each source."""

_MAX_SHARE_ERROR = 0.001
_EPOCH_INTERVAL_COUNT = 512
# Either bound keeps the shares of any 100,000 samples within 1% of the schedule.
_MAX_BLENDED_SHARE_CHANGE = 0.01
_MAX_DISPLACED_SAMPLES = 250


class SourceQuota(NamedTuple):
    """The contribution of one source of a mix to each epoch.

    Attributes:
        sample_ids: The source's ids, including those that the filters remove.
        samples_per_epoch: The number of samples that an epoch takes from the source. With a schedule, it is that of
            the first epoch.
    """

    sample_ids: range
    samples_per_epoch: int


def apportion_quotas(weights: Sequence[Fraction], total: int) -> list[int]:
    """Split `total` into integers in proportion to `weights`, by the largest remainder method.

    Every non-zero weight gets at least 1, so `total` must be at least their count.
    """
    weight_sum = sum(weights)
    exact_quotas = [weight * total / weight_sum for weight in weights]
    # A quota that is rounded up to 1 must stay the bool True: the mix fingerprint in saved states hashes it as `true`.
    quotas = [max(int(exact_quota), exact_quota > 0) for exact_quota in exact_quotas]
    while excess := sum(quotas) - total:
        adjustment = -1 if excess > 0 else 1
        adjustable = [index for index, quota in enumerate(quotas) if quota > 0 and quota + adjustment > 0]
        # Decrement the quotas that most exceed their exact value, or increment those that are furthest below it.
        adjustable.sort(key=lambda index: (exact_quotas[index] - quotas[index]) * excess)
        for index in adjustable[: abs(excess)]:
            quotas[index] += adjustment
    return quotas


class ShareSchedule:
    """The shares of the sources, as a piecewise linear function of the number of samples drawn from the mix.

    It uses only elementwise `+ - * /` and running sums of floats, which give the same bits on every machine.

    Args:
        points: The ascending positions, from 0, at which the shares can jump or bend. They are constant after the last.
        compute_shares: Returns the exact shares at a position.

    Attributes:
        points: As given.
        positions: The first position of each linear piece.
        shares: The shares at those positions, as `[piece, source]`.
        slopes: Their change per sample.
    """

    def __init__(self, points: Sequence[int], compute_shares: Callable[[int], Shares]) -> None:
        self.points = points
        pieces = []

        def add_pieces(first: int, first_shares: Shares, last: int, last_shares: Shares) -> None:
            slopes = (last_shares - first_shares) / max(1, last - first)
            # Two positions are tested, because an S-shaped curve meets the line in the middle.
            for position in ((2 * first + last) // 3, (first + last) // 2) if slopes.any() else ():
                shares = compute_shares(position)
                if np.abs(first_shares + slopes * (position - first) - shares).max() > _MAX_SHARE_ERROR:
                    add_pieces(first, first_shares, position, shares)
                    add_pieces(position + 1, compute_shares(position + 1), last, last_shares)
                    return
            pieces.append((first, first_shares, slopes))

        for start, stop in pairwise([*points, points[-1] + 1]):
            add_pieces(start, compute_shares(start), stop - 1, compute_shares(stop - 1))
        self.positions, self.shares, self.slopes = map(np.array, zip(*pieces, strict=True))
        lengths = np.diff(self.positions, prepend=0)[:, None]
        previous_pieces = np.arange(len(pieces)) - 1
        self._totals = self._integrate_pieces(previous_pieces, lengths).cumsum(axis=0)

    def count_draws(self, sample_count: int) -> list[int]:
        """Return how many of the mix's first `sample_count` samples come from each source. No count ever decreases."""

        def round_totals(position: int) -> NDArray[np.int64]:
            return np.asarray(self.integrate_shares(np.array([position]))[0] + 0.5).astype(np.int64)

        # Rounded totals do not add up to their position, so find the position at which they pass `sample_count`.
        low = 0
        high = 2 * sample_count + self.shares.shape[1] + 1
        while high - low > 1:
            middle = (low + high) // 2
            if round_totals(middle).sum() <= sample_count:
                low = middle
            else:
                high = middle
        counts = round_totals(low)
        increments = np.minimum((round_totals(high) - counts).cumsum(), sample_count - counts.sum())
        draw_counts: list[int] = (counts + np.diff(increments, prepend=0)).tolist()
        return draw_counts

    def limit_blended_size(self, start: int, size: int) -> int:
        """Return how many of the `size` samples from `start` can be shuffled together without blurring the shares."""
        first_piece, stop_piece = self.positions.searchsorted([start, start + size], "right")
        slope = float(np.abs(self.slopes[first_piece - 1 : stop_piece]).max())
        if slope * size <= _MAX_BLENDED_SHARE_CHANGE:
            return size
        # Shuffling `n` samples moves up to `slope * n**2 / 8` of a source's across a position.
        limit = max(int(_MAX_BLENDED_SHARE_CHANGE / slope), math.isqrt(int(8 * _MAX_DISPLACED_SAMPLES / slope)))
        return min(size, limit)

    def create_position_map(self, epoch_range: range) -> Callable[[int, NDArray[np.uint64]], NDArray[np.uint64]]:
        """Return a function from a source and fractions of its samples in an epoch to fractions of the epoch.

        Both are in 32-bit fixed point.
        """
        grid = epoch_range.start + np.arange(_EPOCH_INTERVAL_COUNT + 1) * len(epoch_range) // _EPOCH_INTERVAL_COUNT
        grid = np.union1d(grid, self.positions.clip(epoch_range.start, epoch_range.stop))
        totals = self.integrate_shares(grid)
        grid_fractions = (grid - epoch_range.start) / len(epoch_range)

        def map_fractions(source_index: int, fractions: NDArray[np.uint64]) -> NDArray[np.uint64]:
            source_totals = np.maximum.accumulate(totals[:, source_index] - totals[0, source_index])
            targets = fractions / 2**32 * source_totals[-1]
            intervals = source_totals[:-1].searchsorted(targets, "right") - 1
            interval_totals = np.diff(source_totals)[intervals]
            offsets = (targets - source_totals[intervals]) / np.where(interval_totals, interval_totals, 1)
            mapped = grid_fractions[intervals] + offsets * np.diff(grid_fractions)[intervals]
            return np.asarray(np.maximum.accumulate(mapped * (2**32 - 1)).astype(np.uint64))

        return map_fractions

    def integrate_shares(self, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the sum of the shares before each of `positions`, as `[position, source]`."""
        pieces = self.positions.searchsorted(positions, "right") - 1
        lengths = (positions - self.positions[pieces])[:, None]
        return np.asarray(self._totals[pieces] + self._integrate_pieces(pieces, lengths))

    def _integrate_pieces(self, pieces: NDArray[np.intp], lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray((self.shares[pieces] + self.slopes[pieces] * ((lengths - 1) / 2)) * lengths)
