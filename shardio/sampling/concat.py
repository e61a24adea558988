"""The rows that a shuffle buffer batches: single samples, or short samples concatenated into longer rows.

Concatenation works within *pools* of about one batch of samples. In each pool, the longest remaining sample starts a
row, and the shortest remaining samples are appended to it while they fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.blocks import SampleIds
from shardio.sampling.constraints import GROUP_KEYS, BatchConstraints, LengthsByField
from shardio.sampling.rng import generate_uint32

IndexArray = NDArray[np.integer]

_CONCAT_POOL_SIZE = 64
# A pool is drawn from this many consecutive samples of the buffer, so that each rank still reads complete blocks.
_POOL_LOCALITY_SAMPLES = 2048


class ConcatConfig(NamedTuple):
    """The settings of the `Concatenate` transform, in frames.

    Attributes:
        duration_field: The audio field that defines a sample's length.
        gap_lengths: The gap between two samples, for each field that has one.
        max_length_percent: The maximum length of a row, as a percentage of the longest sample in its pool.
        max_length: The absolute maximum length of a row.
    """

    duration_field: str
    gap_lengths: dict[str, int]
    max_length_percent: int
    max_length: int

    def concatenate_lengths(self, row_lengths: LengthsByField, appended_lengths: LengthsByField) -> LengthsByField:
        """Return `row_lengths` after one sample with `appended_lengths` is appended to each row."""
        return row_lengths | {
            field: row_lengths[field] + self.gap_lengths.get(field, 0) + appended_lengths[field]
            for field in row_lengths
            if field not in GROUP_KEYS
        }


@dataclass(frozen=True)
class BufferRows:
    """The rows of a shuffle buffer, with one sample per row. Lengths are computed on demand, to save memory."""

    sample_ids: SampleIds
    compute_lengths: Callable[[SampleIds], LengthsByField]

    def __len__(self) -> int:
        return len(self.sample_ids)

    def get_lengths(self, rows: slice) -> LengthsByField:
        """Return the lengths and group keys of `rows`."""
        return self.compute_lengths(self.sample_ids[rows])

    def get_samples(self, rows: IndexArray | NDArray[np.bool_]) -> tuple[SampleIds, IndexArray | None]:
        """Return the sample ids of `rows`, and the sample count of each row, or None without concatenation."""
        return self.sample_ids[rows], None


class ConcatenatedRows(BufferRows):
    """The rows that result from concatenating the samples of `single_rows`. `sample_ids` is grouped by row.

    Without `rng`, each pool consists of consecutive samples.
    """

    def __init__(
        self,
        single_rows: BufferRows,
        config: ConcatConfig,
        constraints: BatchConstraints,
        rng: np.random.Generator | None,
    ) -> None:
        sample_lengths = single_rows.get_lengths(slice(None))
        pooled_samples, pool_starts = _group_into_pools(sample_lengths, config, rng)
        anchors, row_lengths = _concatenate_pools(sample_lengths, pooled_samples, pool_starts, config, constraints)
        is_anchor = anchors == np.arange(len(anchors))
        self._row_lengths = {field: column[is_anchor] for field, column in row_lengths.items()}
        del sample_lengths, row_lengths  # Reduces the peak memory of the sort below.
        self._samples_per_row = np.bincount(anchors)[np.flatnonzero(is_anchor)]
        self._row_starts = self._samples_per_row.cumsum() - self._samples_per_row
        super().__init__(single_rows.sample_ids[anchors.argsort(kind="stable")], single_rows.compute_lengths)

    def __len__(self) -> int:
        return len(self._samples_per_row)

    def get_lengths(self, rows: slice) -> LengthsByField:
        return {field: column[rows] for field, column in self._row_lengths.items()}

    def get_samples(self, rows: IndexArray | NDArray[np.bool_]) -> tuple[SampleIds, IndexArray]:
        samples_per_row = self._samples_per_row[rows]
        # Gather ragged ranges: shift each output index by the distance between its row's source and output starts.
        output_starts = samples_per_row.cumsum() - samples_per_row
        shifts = np.repeat(self._row_starts[rows] - output_starts, samples_per_row)
        return self.sample_ids[np.arange(len(shifts)) + shifts], samples_per_row


def _group_into_pools(
    lengths: LengthsByField, config: ConcatConfig, rng: np.random.Generator | None
) -> tuple[IndexArray, IndexArray]:
    """Return the indices of the samples that have audio, sorted by pool and longest first, and each pool's start.

    The samples of a pool are near each other in the buffer and have equal group keys.
    """
    audio_lengths = lengths[config.duration_field]
    samples = np.flatnonzero(audio_lengths)
    group_keys = np.array(
        [samples // _POOL_LOCALITY_SAMPLES, *(lengths[key][samples] for key in GROUP_KEYS if key in lengths)]
    )
    # np.lexsort sorts by its last key first.
    order = np.lexsort([samples if rng is None else generate_uint32(rng, len(samples)), *group_keys])
    samples = samples[order]

    positions = np.arange(len(samples))
    is_group_start = np.diff(group_keys[:, order], prepend=-1).any(axis=0)
    positions -= np.maximum.accumulate(positions * is_group_start)  # Now relative to the start of the group.
    is_pool_start = positions % _CONCAT_POOL_SIZE == 0
    pool_ids = is_pool_start.cumsum()
    return samples[np.lexsort([-audio_lengths[samples], pool_ids])], np.flatnonzero(is_pool_start)


def _concatenate_pools(
    sample_lengths: LengthsByField,
    pooled_samples: IndexArray,
    pool_starts: IndexArray,
    config: ConcatConfig,
    constraints: BatchConstraints,
) -> tuple[IndexArray, LengthsByField]:
    """Assign samples to rows with two pointers per pool, vectorized over pools.

    `front` points at the *anchor* of the current row, its longest sample, and `back` at the shortest unassigned sample.
    If that sample fits, it is appended and `back` moves. Otherwise the row is complete and `front` moves.

    Returns:
        The index of each sample's anchor, and a copy of `sample_lengths` in which each anchor has its row's lengths.
    """
    lengths = {field: column.copy() for field, column in sample_lengths.items()}
    audio_lengths = lengths[config.duration_field]
    anchors = np.arange(len(audio_lengths))
    front = pool_starts
    # The slice makes the result empty if there are no pools.
    back = np.append(pool_starts[1:], len(pooled_samples))[: len(pool_starts)] - 1
    max_lengths = np.minimum(audio_lengths[pooled_samples[front]] * config.max_length_percent // 100, config.max_length)
    while (is_active := front < back).any():
        front = front[is_active]
        back = back[is_active]
        max_lengths = max_lengths[is_active]
        longest = pooled_samples[front]
        shortest = pooled_samples[back]
        combined = config.concatenate_lengths(_take_lengths(lengths, longest), _take_lengths(lengths, shortest))
        fits = (combined[config.duration_field] <= max_lengths) & (constraints.compute_capacities(combined) > 0)
        for field, column in lengths.items():
            column[longest[fits]] = combined[field][fits]
        anchors[shortest[fits]] = longest[fits]
        front = front + ~fits
        back = back - fits
    return anchors, lengths


def _take_lengths(lengths: LengthsByField, indices: IndexArray) -> LengthsByField:
    return {field: column[indices] for field, column in lengths.items()}
