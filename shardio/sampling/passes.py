"""The order of one pass over a source, in a form that outlasts a change of the dataset.

Sample ids shift when a corpus is added, grows or moves. A `BlockOrder` therefore describes the blocks of one corpus and
their sort keys, and depends neither on the other corpora nor on the filters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.blocks import BlockTable, FilterMask, SampleIds, expand_blocks, select_samples
from shardio.sampling.rng import RngStream, create_rng, generate_uint32, hash_sample_ids


def compute_pass_keys(seed: int | None, first_ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the sort keys of the blocks of a mix, whose ids include the pass index. With no `seed`, ids are keys."""
    # The epoch is constant, because a pass must have the same order in each epoch that it spans.
    return first_ids if seed is None else hash_sample_ids(seed, RngStream.BLOCK_ORDER, 0, first_ids)


class BlockOrder(NamedTuple):
    """The blocks of one corpus in one pass.

    Attributes:
        is_epoch_order: Whether the pass is an epoch of `BlockShuffle`, instead of a pass of `WeightedBlockShuffle`.
        pass_index: The index of that epoch or pass.
        block_size: The number of ids in a block.
        first_block_id: The id at which the corpus's first block started, in the dataset that began the pass.
        offset: The number of ids in that block that belong to preceding corpora.
    """

    is_epoch_order: bool
    pass_index: int
    block_size: int
    first_block_id: int
    offset: int

    def is_comparable(self, other: BlockOrder) -> bool:
        """Return whether sorting the blocks of both by their keys interleaves them as one pass does."""
        return self[:3] == other[:3]

    def compute_keys(self, seed: int | None, sample_count: int) -> NDArray[np.uint64]:
        """Return the sort key of each block of a corpus that has `sample_count` samples."""
        stop_id = self.first_block_id + self.offset + sample_count
        first_ids = np.arange(self.first_block_id, stop_id, self.block_size, dtype=np.uint64)
        if seed is None or not self.is_epoch_order:
            return compute_pass_keys(seed, first_ids | np.uint64(self.pass_index % 2**32 << 32))
        # These keys are the random values that `generate_permutation` sorts. Ids break their ties.
        rng = create_rng(seed, RngStream.BLOCK_ORDER, self.pass_index)
        assert isinstance(rng.bit_generator, np.random.PCG64)
        rng.bit_generator.advance(self.first_block_id // self.block_size)
        return generate_uint32(rng, len(first_ids)) << np.uint64(32) | first_ids

    def compute_visited_mask(self, seed: int | None, sample_count: int, block_count: int) -> FilterMask:
        """Return which samples of the corpus are in its first `block_count` blocks."""
        keys = self.compute_keys(seed, sample_count)
        is_visited = np.zeros(len(keys), bool)
        if block_count:
            is_visited = keys <= np.partition(keys, block_count - 1)[block_count - 1]
        return is_visited.repeat(self.block_size)[self.offset : self.offset + sample_count]

    def split_into_blocks(self, sample_ids: range, filter_mask: FilterMask | None) -> BlockTable:
        """Return the blocks of the corpus that now has `sample_ids`, in the order of `compute_keys`."""
        starts = np.arange(-self.offset, len(sample_ids), self.block_size).clip(min=0)
        widths = np.diff(starts, append=len(sample_ids)).astype(np.uint32)
        selected_counts = widths
        if filter_mask is not None:
            selected_counts = np.add.reduceat(filter_mask[sample_ids.start : sample_ids.stop], starts, dtype=np.uint32)
        return BlockTable((sample_ids.start + starts).astype(np.uint64), widths, selected_counts)


def list_block_orders(
    corpus_ranges: Sequence[range], is_epoch_order: bool, pass_index: int, block_size: int
) -> list[BlockOrder]:
    """Return the order of each corpus in a pass over `corpus_ranges`, which are consecutive."""
    offsets = [(ids.start - corpus_ranges[0].start) % block_size for ids in corpus_ranges]
    return [
        BlockOrder(is_epoch_order, pass_index, block_size, ids.start - offset, offset)
        for ids, offset in zip(corpus_ranges, offsets, strict=True)
    ]


class OrderedPass:
    """The samples in `filter_mask` of the corpora `corpus_ranges`, in the order that `orders` gives them.

    Attributes:
        orders: The order of each corpus.
        blocks: The blocks that have a selected sample, in order.
    """

    def __init__(
        self,
        seed: int | None,
        corpus_ranges: Sequence[range],
        orders: Sequence[BlockOrder],
        filter_mask: FilterMask | None,
    ) -> None:
        corpora = list(zip(orders, corpus_ranges, strict=True))
        self.orders = orders
        self._filter_mask = filter_mask
        self._keys_by_corpus = [order.compute_keys(seed, len(ids)) for order, ids in corpora]
        blocks = BlockTable.concatenate(order.split_into_blocks(ids, filter_mask) for order, ids in corpora)
        keys = np.concatenate(self._keys_by_corpus)
        block_order = keys.argsort()
        sorted_keys = keys[block_order]
        # A block that spans corpora has one part in each, with one key. A stable sort would take five times as long.
        tied = np.flatnonzero(sorted_keys[1:] == sorted_keys[:-1])
        tied = np.union1d(tied, tied + 1)
        block_order[tied] = block_order[tied][np.lexsort((block_order[tied], sorted_keys[tied]))]
        block_order = block_order[blocks.selected_counts[block_order] > 0]
        self.blocks = blocks.take(block_order)
        self._keys = keys[block_order]

    def split_after(self, sample_count: int) -> tuple[list[int], SampleIds]:
        """Return the number of blocks of each corpus that the first `sample_count` samples reach, and their rest."""
        block_ends = self.blocks.selected_counts.cumsum(dtype=np.int64)
        last_key = self._keys[block_ends.searchsorted(sample_count)]
        block_counts = [int(np.count_nonzero(keys <= last_key)) for keys in self._keys_by_corpus]
        stop = int(block_ends[self._keys.searchsorted(last_key, "right") - 1])
        if stop == sample_count:
            return block_counts, np.empty(0, np.uint64)
        first_ids, widths, _ = self.blocks.slice_samples(sample_count, stop, self._filter_mask)
        return block_counts, select_samples(expand_blocks(first_ids, widths), self._filter_mask)
