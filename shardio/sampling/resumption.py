"""The passes that a change of the dataset interrupted. A shuffle finishes them before it starts complete ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.blocks import BlockTable, FilterMask, SampleIds, remove_pass_indices
from shardio.sampling.passes import BlockOrder, OrderedPass, list_block_orders

# As a pass index, this marks the blocks of an interrupted pass until they are expanded.
_INTERRUPTED_PASS = np.uint64(2**31)
# Orders that replace that of an interrupted pass are numbered from here, so that they equal no complete pass.
_FIRST_NEW_ORDER = 2**31


class RunPosition(NamedTuple):
    """A position in a run, which does not depend on the dataset.

    Attributes:
        epoch: The epoch index.
        step: The number of steps taken in that epoch.
        epoch_sample_count: The number of samples delivered in that epoch.
        sample_count: The number of samples delivered in all epochs.
    """

    epoch: int = 0
    step: int = 0
    epoch_sample_count: int = 0
    sample_count: int = 0


class InterruptedPass(NamedTuple):
    """The rest of a pass over one source: first `pending_ids`, and then `remaining_count` samples in block order.

    Attributes:
        pass_index: The index of the pass.
        is_started: If False, the pass is not interrupted: its `size` is 0, and it is the source's first complete pass.
        corpus_ranges: The sample ids of each corpus of the source.
        orders: The order in which the pass continues, or None if it needs a new one, which spreads the samples that
            have joined it over its rest.
        pending_ids: The samples that had been drawn into a shuffle buffer but not delivered, with their pass indices.
        remaining_count: The number of the source's samples in `Resumption.remaining_mask`.
    """

    pass_index: int
    is_started: bool
    corpus_ranges: Sequence[range]
    orders: Sequence[BlockOrder] | None
    pending_ids: NDArray[np.uint64]
    remaining_count: int

    @property
    def size(self) -> int:
        """The number of samples in the rest of the pass."""
        return len(self.pending_ids) + self.remaining_count


@dataclass(frozen=True, kw_only=True, eq=False)
class Resumption:
    """Where the order of a changed dataset starts. All corpora of an unweighted dataset count as one source.

    Attributes:
        start: The position of the run.
        seed: The dataset's seed, or None if it is not shuffled.
        change_count: The number of times that the run has changed its dataset.
        passes: The interrupted pass of each source.
        source_positions: The number of samples that had been drawn from each source at `start`, counted from the
            start of its entry in `passes`.
        remaining_mask: The samples that `passes` have yet to draw. Pending samples are not consecutive, so they get
            additional ids that are: the mask has a true value for each, after those of the dataset's samples.
    """

    start: RunPosition
    seed: int | None
    change_count: int
    passes: Sequence[InterruptedPass]
    source_positions: Sequence[int]
    remaining_mask: FilterMask

    def order_remaining(self, source_index: int, block_size: int) -> OrderedPass:
        """Return the samples that follow the pending ones in the interrupted pass of a source."""
        interrupted = self.passes[source_index]
        orders = interrupted.orders or list_block_orders(
            interrupted.corpus_ranges, False, _FIRST_NEW_ORDER + self.change_count, block_size
        )
        return OrderedPass(self.seed, interrupted.corpus_ranges, orders, self.remaining_mask)

    def select_blocks(self, source_index: int, start: int, stop: int, block_size: int) -> BlockTable:
        """Return the blocks at the positions `start:stop` of the interrupted pass of a source."""
        pending_range = range(*self._pending_bounds[source_index : source_index + 2])
        pending_blocks = BlockTable.from_range(pending_range, None, block_size)
        blocks = BlockTable.concatenate([pending_blocks, self.order_remaining(source_index, block_size).blocks])
        blocks = blocks.slice_samples(start, stop, self.remaining_mask)
        return blocks._replace(first_ids=blocks.first_ids | _INTERRUPTED_PASS << np.uint64(32))

    def resolve_sample_ids(self, sample_ids: SampleIds, filter_mask: FilterMask | None) -> SampleIds:
        """Return the selected samples among `sample_ids`, which are all ids of blocks from any kind of pass."""
        is_interrupted = sample_ids.astype(np.uint64, copy=False) >> np.uint64(32) == _INTERRUPTED_PASS
        plain_ids = remove_pass_indices(sample_ids)
        is_selected = self.remaining_mask[plain_ids]
        is_selected[~is_interrupted] = True if filter_mask is None else filter_mask[plain_ids[~is_interrupted]]
        sample_ids = sample_ids[is_selected]
        is_interrupted = is_interrupted[is_selected]

        plain_ids = remove_pass_indices(sample_ids[is_interrupted])
        pass_bits = np.array([interrupted.pass_index % 2**32 << 32 for interrupted in self.passes], np.uint64)
        resolved_ids = pass_bits[self.find_sources(plain_ids)] | plain_ids
        is_pending = plain_ids >= self._pending_bounds[0]
        resolved_ids[is_pending] = self._pending_ids[plain_ids[is_pending] - self._pending_bounds[0]]
        sample_ids[is_interrupted] = resolved_ids
        return sample_ids

    def find_sources(self, plain_ids: NDArray[np.uint32]) -> NDArray[np.intp]:
        """Return the index of the source of each id. The additional ids of pending samples are valid."""
        starts = [interrupted.corpus_ranges[0].start for interrupted in self.passes] + self._pending_bounds[:-1]
        return np.asarray((np.array(starts, np.uint32).searchsorted(plain_ids, "right") - 1) % len(self.passes))

    @cached_property
    def _pending_ids(self) -> NDArray[np.uint64]:
        return np.concatenate([interrupted.pending_ids for interrupted in self.passes])

    @cached_property
    def _pending_bounds(self) -> list[int]:
        """The first additional id of each source, followed by the end of those ids."""
        sample_count = self.passes[-1].corpus_ranges[-1].stop
        bounds: list[int] = np.cumsum([sample_count, *(len(item.pending_ids) for item in self.passes)]).tolist()
        return bounds
