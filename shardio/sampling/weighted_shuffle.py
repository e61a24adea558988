"""`WeightedBlockShuffle`: the order of a mix."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.blocks import BlockTable, FilterMask, remove_pass_indices
from shardio.sampling.passes import compute_pass_keys
from shardio.sampling.quotas import ShareSchedule, SourceQuota
from shardio.sampling.resumption import Resumption
from shardio.sampling.rng import RngStream, argsort_uint32, hash_sample_ids
from shardio.sampling.shuffle import BlockShuffle


class WeightedBlockShuffle(BlockShuffle):
    """Each source is an infinite stream of shuffled passes over its samples.

    An epoch takes the next samples of each stream, as many as `quotas` or `schedule` say. A pass can therefore span
    several epochs, and a source finishes a pass before it repeats a sample.
    """

    def __init__(
        self,
        sample_count: int,
        filter_mask: FilterMask | None,
        seed: int,
        shuffle: bool,
        quotas: Sequence[SourceQuota],
        schedule: ShareSchedule | None = None,
        resumption: Resumption | None = None,
    ) -> None:
        super().__init__(sample_count, filter_mask, seed, shuffle, resumption)
        self._quotas = quotas
        self._schedule = schedule
        self._epoch_size = sum(quota.samples_per_epoch for quota in quotas)

    def choose_block_size(self, corpus_bytes: int, buffer_size: int, world_size: int) -> int:
        """Ignore `world_size`: a pass continues into the next epoch, which may run on a different number of ranks."""
        return super().choose_block_size(corpus_bytes, buffer_size, 1)

    def list_schedule_points(self, epoch: int) -> Sequence[int]:
        """Return the ascending positions in `epoch` at which the proportions of the sources can change abruptly."""
        epoch_range = self.get_epoch_range(epoch)
        points = self._schedule.points if self._schedule else ()
        return [point - epoch_range.start for point in points if point in epoch_range]

    def limit_buffer_size(self, epoch: int, start: int, size: int) -> int:
        """Return how many of the `size` samples from position `start` of `epoch` have nearly equal proportions."""
        if not self._schedule:
            return size
        return self._schedule.limit_blended_size(self.get_epoch_range(epoch).start + start, size)

    def count_draws(self, epoch: int, block_size: int, position: int) -> list[int]:
        """Return how many samples of each source's stream precede `position` of `epoch`."""
        draw_counts = self._count_earlier_draws(epoch)
        if not position:
            return draw_counts
        first_ids, _, block_positions = self._get_epoch_layout(epoch, block_size)
        block_count = block_positions.searchsorted(position)
        sample_counts = np.diff(block_positions[:block_count], append=position)
        plain_ids = remove_pass_indices(first_ids[:block_count])
        if self._resumption:
            source_indices = self._resumption.find_sources(plain_ids)
        else:
            source_indices = np.searchsorted([quota.sample_ids.stop for quota in self._quotas], plain_ids, "right")
        epoch_counts = np.bincount(source_indices, sample_counts, len(self._quotas))
        return [count + int(epoch_count) for count, epoch_count in zip(draw_counts, epoch_counts, strict=True)]

    def _count_first_epoch_samples(self) -> int:
        return max(0, self._epoch_size - self._start.epoch_sample_count)

    def _count_earlier_draws(self, epoch: int) -> list[int]:
        """Return the position of each source's stream at the start of `epoch`."""
        start = self._start.sample_count
        stop = self.get_epoch_range(epoch).start
        if self._schedule:
            counts = np.subtract(self._schedule.count_draws(stop), self._schedule.count_draws(start)).tolist()
        else:
            # Only the epoch of a change is partial. Rounding running totals splits it without a remainder.
            epoch_count, partial_size = divmod(stop - start, self._epoch_size)
            totals = accumulate((quota.samples_per_epoch for quota in self._quotas), initial=0)
            partial_bounds = pairwise(total * partial_size // self._epoch_size for total in totals)
            counts = [
                epoch_count * quota.samples_per_epoch + high - low
                for quota, (low, high) in zip(self._quotas, partial_bounds, strict=True)
            ]
        positions = self._resumption.source_positions if self._resumption else [0] * len(counts)
        return [position + count for position, count in zip(positions, counts, strict=True)]

    def _order_blocks(self, epoch: int, block_size: int) -> BlockTable:
        """Spread each source's blocks over the epoch, so that every shuffle buffer has the mix's proportions.

        A block's sort key is the fraction of its source's samples in the epoch that precedes a random point inside the
        block, in 32-bit fixed point. A schedule maps that fraction to the one at which it draws that sample. The blocks
        of one source therefore keep their order.
        """
        map_fractions = self._schedule and self._schedule.create_position_map(self.get_epoch_range(epoch))
        tables = []
        sort_keys = []
        draws = zip(self._count_earlier_draws(epoch), self._count_earlier_draws(epoch + 1), strict=True)
        for source_index, (start, stop) in enumerate(draws):
            if start >= stop:
                continue
            blocks = self._select_source_blocks(source_index, start, stop, block_size)
            jitter: NDArray[np.uint64] | int = 2**31  # The middle of the block.
            if self.shuffle:
                jitter = hash_sample_ids(self.seed, RngStream.MIX_POSITION, epoch, blocks.first_ids) >> 32
            sample_counts = blocks.selected_counts.astype(np.uint64)
            preceding_counts = sample_counts.cumsum() - sample_counts
            fractions = ((preceding_counts << 32) + sample_counts * jitter) // (stop - start)
            sort_keys.append((map_fractions(source_index, fractions) if map_fractions else fractions).astype(np.uint32))
            tables.append(blocks)
        blocks = BlockTable.concatenate(tables)
        del tables  # With a hundred million samples, each copy takes 60 MB.
        return blocks.take(argsort_uint32(np.concatenate(sort_keys)))

    def _select_source_blocks(self, source_index: int, start: int, stop: int, block_size: int) -> BlockTable:
        """Return the blocks that hold exactly the positions `start:stop` of one source's stream."""
        if not self._resumption:
            return self._select_complete_passes(source_index, 0, start, stop, block_size)
        interrupted = self._resumption.passes[source_index]
        size = interrupted.size
        tables = []
        if start < size:
            tables.append(self._resumption.select_blocks(source_index, start, min(stop, size), block_size))
        if stop > size:
            first_pass = interrupted.pass_index + interrupted.is_started
            start = max(0, start - size)
            tables.append(self._select_complete_passes(source_index, first_pass, start, stop - size, block_size))
        return BlockTable.concatenate(tables)

    def _select_complete_passes(
        self, source_index: int, first_pass: int, start: int, stop: int, block_size: int
    ) -> BlockTable:
        """Return the blocks at the positions `start:stop` of the passes from `first_pass` on."""
        blocks = BlockTable.from_range(self._quotas[source_index].sample_ids, self._filter_mask, block_size)
        pass_size = int(blocks.selected_counts.sum())
        skipped_passes = start // pass_size
        start -= skipped_passes * pass_size
        stop -= skipped_passes * pass_size
        pass_indices = np.arange(-(-stop // pass_size), dtype=np.uint64) + (first_pass + skipped_passes) % 2**32
        first_ids = pass_indices[:, None] << 32 | blocks.first_ids  # [pass_count, block_count]
        block_order = compute_pass_keys(self.seed if self.shuffle else None, first_ids).argsort(axis=1)
        first_ids = np.take_along_axis(first_ids, block_order, axis=1)
        blocks = blocks.take(block_order.ravel())._replace(first_ids=first_ids.ravel())
        return blocks.slice_samples(start, stop, self._filter_mask)
