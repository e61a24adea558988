"""The order of an epoch's samples before bucketing.

Samples are shuffled in *blocks* of consecutive ids, so that reads stay sequential and the order takes memory per block,
not per sample. `BlockShuffle` orders one pass over a dataset. `WeightedBlockShuffle` interleaves the sources of a mix.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.blocks import BlockTable, FilterMask, SampleIds, count_selected, expand_blocks, select_samples
from shardio.sampling.resumption import Resumption, RunPosition
from shardio.sampling.rng import RngStream, create_rng

_TARGET_BLOCK_BYTES = 8_000_000
_MIN_BLOCKS_PER_PARTITION = 300
_MAX_BLOCK_COUNT = 2**22
_CHUNK_SAMPLES = 2**18


class BlockShuffle:
    """A random-access permutation of the selected samples for each epoch. Its `len` is the size of a complete epoch.

    Args:
        sample_count: The number of sample ids, including those that the filters remove.
        filter_mask: The selected samples, or None for all.
        seed: The dataset's seed.
        shuffle: If False, every epoch is in id order.
        resumption: If the run has changed its dataset, where the order starts. The epoch of the change has only its
            remaining samples, and earlier epochs do not exist.
    """

    def __init__(
        self,
        sample_count: int,
        filter_mask: FilterMask | None,
        seed: int,
        shuffle: bool,
        resumption: Resumption | None = None,
    ) -> None:
        self.seed = seed
        self.shuffle = shuffle
        self._sample_count = sample_count
        self._filter_mask = filter_mask
        self._resumption = resumption
        self._start = resumption.start if resumption else RunPosition()
        self._epoch_size = count_selected(range(sample_count), filter_mask)
        self._get_epoch_layout = lru_cache(2)(self._build_epoch_layout)

    def __len__(self) -> int:
        return self._epoch_size

    def get_epoch_range(self, epoch: int) -> range:
        """Return the positions that `epoch` covers in the sequence of all samples of the run."""
        first_stop = self._start.sample_count + self._count_first_epoch_samples()
        stop = first_stop + (epoch - self._start.epoch) * self._epoch_size
        return range(self._start.sample_count if epoch == self._start.epoch else stop - self._epoch_size, stop)

    def list_schedule_points(self, epoch: int) -> Sequence[int]:
        """Return the ascending positions in `epoch` at which the proportions of the sources can change abruptly."""
        return ()

    def limit_buffer_size(self, epoch: int, start: int, size: int) -> int:
        """Return how many of the `size` samples from position `start` of `epoch` have nearly equal proportions."""
        return size

    def count_draws(self, epoch: int, block_size: int, position: int) -> list[int]:
        """Return how many samples of each source precede `position` of `epoch`. Here, one pass is one epoch."""
        return [position]

    def choose_block_size(self, corpus_bytes: int, buffer_size: int, world_size: int) -> int:
        """Return the number of samples per block."""
        return choose_block_size(self._sample_count, self._epoch_size, corpus_bytes, buffer_size, world_size)

    def get_sample_ids(self, epoch: int, block_size: int, start: int, stop: int) -> SampleIds:
        """Return the ids at positions `start:stop` of `epoch`. Only the blocks that overlap them are expanded."""
        first_ids, widths, block_positions = self._get_epoch_layout(epoch, block_size)
        first_block = block_positions.searchsorted(start, "right") - 1
        stop_block = int(block_positions.searchsorted(stop))
        first_position = block_positions[first_block]
        sample_ids: SampleIds = np.empty(block_positions[stop_block] - first_position, first_ids.dtype)
        # In chunks, because the blocks hold many times more ids than a selective filter keeps.
        blocks_per_chunk = 1 + _CHUNK_SAMPLES // block_size
        select = self._resumption.resolve_sample_ids if self._resumption else select_samples
        for block in range(first_block, stop_block, blocks_per_chunk):
            next_block = min(block + blocks_per_chunk, stop_block)
            block_ids = expand_blocks(first_ids[block:next_block], widths[block:next_block])
            chunk_start, chunk_stop = block_positions[[block, next_block]] - first_position
            sample_ids[chunk_start:chunk_stop] = select(block_ids, self._filter_mask)
        return sample_ids[start - first_position : stop - first_position]

    def _count_first_epoch_samples(self) -> int:
        interrupted = self._resumption and self._resumption.passes[0]
        return interrupted.size if interrupted and interrupted.is_started else self._epoch_size

    def _build_epoch_layout(
        self, epoch: int, block_size: int
    ) -> tuple[SampleIds, NDArray[np.uint32], NDArray[np.int64]]:
        """Return the first id and the width of each block of `epoch`, and the position at which it starts."""
        blocks = self._order_blocks(epoch, block_size)
        block_positions = np.concatenate([[0], blocks.selected_counts.cumsum(dtype=np.int64)])
        return blocks.first_ids, blocks.widths, block_positions

    def _order_blocks(self, epoch: int, block_size: int) -> BlockTable:
        if self._resumption and self._resumption.passes[0].is_started and epoch == self._start.epoch:
            return self._resumption.select_blocks(0, 0, self._count_first_epoch_samples(), block_size)
        rng = create_rng(self.seed, RngStream.BLOCK_ORDER, epoch) if self.shuffle else None
        return BlockTable.from_range(range(self._sample_count), self._filter_mask, block_size, rng)


def choose_block_size(sample_count: int, epoch_size: int, corpus_bytes: int, buffer_size: int, world_size: int) -> int:
    """Return the number of samples per block.

    A block is large enough for an efficient read, unless a rank's partition of a shuffle buffer would then have too few
    blocks to be well mixed. A limit on the block count, which bounds memory, overrides both.
    """
    buffer_count = -(-epoch_size // (buffer_size * world_size))
    partition_size = epoch_size // (buffer_count * world_size)
    efficient_read_size = _TARGET_BLOCK_BYTES * sample_count // max(1, corpus_bytes)
    well_mixed_size = partition_size // _MIN_BLOCKS_PER_PARTITION
    min_block_size = -(-max(sample_count, epoch_size) // _MAX_BLOCK_COUNT)
    return max(min(efficient_read_size, well_mixed_size), min_block_size)
