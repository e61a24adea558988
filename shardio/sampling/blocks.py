"""Blocks of consecutive sample ids, the unit of shuffling."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.rng import generate_permutation

SampleIds = NDArray[np.uint32 | np.uint64]
"""In a mix, ids are uint64 and the upper 32 bits hold the index of the pass over the sample's source."""
FilterMask = NDArray[np.bool_]
"""For each sample id, whether the sample passes the dataset's filters."""


class BlockTable(NamedTuple):
    """A sequence of blocks, stored by column.

    Attributes:
        first_ids: The first sample id of each block.
        widths: The number of consecutive ids in each block.
        selected_counts: The number of those ids that pass the filters.
    """

    first_ids: NDArray[Any]
    widths: NDArray[np.uint32]
    selected_counts: NDArray[np.uint32]

    @classmethod
    def from_range(
        cls, sample_ids: range, filter_mask: FilterMask | None, block_size: int, rng: np.random.Generator | None = None
    ) -> Self:
        """Split `sample_ids` into blocks, shuffle them if `rng` is set, and drop those with no selected sample."""
        block_count = -(-len(sample_ids) // block_size)
        block_order = np.arange(block_count, dtype=np.uint32) if rng is None else generate_permutation(rng, block_count)
        first_ids = sample_ids.start + block_order * block_size
        widths = np.minimum(sample_ids.stop - first_ids, block_size)
        if filter_mask is None:
            return cls(first_ids, widths, widths)
        range_mask = filter_mask[sample_ids.start : sample_ids.stop]
        full_blocks_mask, last_block_mask = np.split(range_mask, [(block_count - 1) * block_size])
        selected_counts = full_blocks_mask.reshape(-1, block_size).sum(axis=1, dtype=np.uint32)
        selected_counts = np.append(selected_counts, np.uint32(last_block_mask.sum()))[block_order]
        return cls(first_ids, widths, selected_counts).take(np.flatnonzero(selected_counts))

    @classmethod
    def concatenate(cls, tables: Iterable[BlockTable]) -> Self:
        """Return the blocks of all `tables`, in order."""
        return cls(*map(np.concatenate, zip(*tables, strict=True)))

    def take(self, indices: NDArray[np.integer] | slice) -> Self:
        """Return the blocks at `indices`."""
        return type(self)(*(column[indices] for column in self))

    def slice_samples(self, start: int, stop: int, filter_mask: FilterMask | None) -> BlockTable:
        """Return the blocks that hold exactly the selected samples `start:stop`, which must not be empty."""
        block_ends = self.selected_counts.cumsum(dtype=np.int64)
        first_block, last_block = block_ends.searchsorted([start, stop - 1], "right").tolist()
        first_block_start = block_ends[first_block] - self.selected_counts[first_block]
        last_block_start = block_ends[last_block] - self.selected_counts[last_block]
        blocks = BlockTable(*(column[first_block : last_block + 1].copy() for column in self))
        # Trim the end first: if both are the same block, trimming its start would shift the end's offset.
        blocks._trim_block(-1, slice(stop - last_block_start), filter_mask)
        blocks._trim_block(0, slice(start - first_block_start, None), filter_mask)
        return blocks

    def _trim_block(self, block_index: int, retained: slice, filter_mask: FilterMask | None) -> None:
        """Shrink one block in place to the slice `retained` of its selected samples."""
        offsets = np.arange(self.widths[block_index])
        if filter_mask is not None:
            first_id = int(self.first_ids[block_index]) % 2**32
            offsets = offsets[filter_mask[first_id + offsets]]
        offsets = offsets[retained]
        self.first_ids[block_index] += int(offsets[0])
        self.widths[block_index] = offsets[-1] + 1 - offsets[0]
        self.selected_counts[block_index] = len(offsets)


def expand_blocks(first_ids: SampleIds, widths: NDArray[np.uint32]) -> SampleIds:
    """Return all ids of the blocks, in order."""
    offsets = np.arange(widths.max(initial=0), dtype=np.uint32)
    sample_ids: SampleIds = (first_ids[:, None] + offsets)[offsets < widths[:, None]]
    return sample_ids


def select_samples(sample_ids: SampleIds, filter_mask: FilterMask | None) -> SampleIds:
    """Return those of `sample_ids` that are in `filter_mask`."""
    return sample_ids if filter_mask is None else sample_ids[filter_mask[remove_pass_indices(sample_ids)]]


def remove_pass_indices(sample_ids: SampleIds) -> NDArray[np.uint32]:
    """Return the lower 32 bits of `sample_ids`."""
    return sample_ids.astype(np.uint32, copy=False)


def count_selected(sample_ids: range, filter_mask: FilterMask | None) -> int:
    """Return how many of `sample_ids` are in `filter_mask`."""
    if filter_mask is None:
        return len(sample_ids)
    return int(np.count_nonzero(filter_mask[sample_ids.start : sample_ids.stop]))
