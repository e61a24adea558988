"""`ShuffleBuffer`: the batches of all ranks for one range of an epoch."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shardio.sampling.blocks import SampleIds
from shardio.sampling.concat import BufferRows, IndexArray
from shardio.sampling.partition import Offsets
from shardio.sampling.rng import RngStream

RngFactory = Callable[[RngStream], np.random.Generator]


class ShuffleBuffer(ABC):
    """A subclass permutes the buffer's rows so that each batch is a contiguous range of `_row_order`."""

    step_count: int
    _rows: BufferRows
    _row_order: NDArray[np.uint32]

    @property
    @abstractmethod
    def _batch_ranges(self) -> tuple[Offsets, Offsets]:
        """The start and stop of each batch in `_row_order`, as `[step, rank]`. A start past its end is a repeat."""

    def get_batch(self, step: int, rank: int) -> tuple[SampleIds, IndexArray | None, bool]:
        """Return the `sample_ids`, `samples_per_row` and `is_repeat` of the batch of `rank` at `step`."""
        starts, stops = self._batch_ranges
        start = starts[step, rank]
        row_count = len(self._row_order)
        is_repeat = bool(start >= row_count)
        # Repeats are counted from the end of the order, where bucketing puts the shortest rows.
        positions = [-1 - start % row_count] if is_repeat else slice(start, stops[step, rank])
        return *self._rows.get_samples(self._row_order[positions]), is_repeat

    def get_rank_sample_ids(self, rank: int, first_step: int) -> SampleIds:
        """Return the ids of all samples that `rank` reads from `first_step` on, in order."""
        batches = (self.get_batch(step, rank)[0] for step in range(first_step, self.step_count))
        empty_ids = self._rows.sample_ids[:0]  # Supplies the dtype if there are no batches.
        return np.concatenate([empty_ids, *batches])

    def get_unconsumed_sample_ids(self, step_count: int) -> SampleIds:
        """Return the samples that are in no rank's first `step_count` batches, in the order of their rows."""
        row_count = len(self._row_order)
        starts, stops = (np.minimum(offsets[:step_count].ravel(), row_count) for offsets in self._batch_ranges)
        # Batches are disjoint, so the prefix sum of this difference array is 1 inside them and 0 elsewhere.
        differences = np.zeros(row_count + 1, np.int8)
        differences[starts] += 1
        differences[stops] -= 1
        is_consumed = differences.cumsum(dtype=np.int8)[:-1].view(bool)
        is_unconsumed = np.ones(len(self._rows), bool)
        is_unconsumed[self._row_order[is_consumed]] = False
        return self._rows.get_samples(is_unconsumed)[0]
