"""The plan and prefetch stages. Both run one shuffle buffer before the batches that are being decoded."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import ThreadPool
from shardio.corpus.reader import SampleReader
from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.sample_index import SampleIndex
from shardio.sampling.sampler import BatchSampler, BufferCursor, SamplerState

# The delay keeps the planning of the second buffer from competing with the first batch.
_STEPS_BEFORE_NEXT_BUFFER = 4


def iterate_shuffle_buffers(sampler: BatchSampler, state: SamplerState, is_continuous: bool) -> Iterator[BufferCursor]:
    """Yield the shuffle buffers from `state` to the end of its epoch, or of all epochs if `is_continuous`."""
    while True:
        is_empty_epoch = state.step == 0  # `drop_last` can leave an epoch without steps.
        for cursor in sampler.iterate_buffers(state):
            is_empty_epoch = is_empty_epoch and not cursor.remaining_steps
            yield cursor
        if is_empty_epoch or not is_continuous:
            return
        state = SamplerState(state.epoch + 1)


def prefetch_ranges(
    buffers: Iterator[BufferCursor],
    index: SampleIndex,
    reader: SampleReader,
    rank: int,
    worker_index: int,
    worker_count: int,
) -> Iterator[BufferCursor]:
    """Yield `buffers`, and start to download this worker's part of the rows that `rank` reads in each."""
    previous_row_ids: NDArray[Any] = np.empty(0, np.uint32)
    for cursor in buffers:
        if index.corpus.is_remote:
            sample_ids = cursor.buffer.get_rank_sample_ids(rank, cursor.remaining_steps.start)
            # Consecutive buffers overlap across an epoch boundary, and those downloads may still be in flight.
            row_ids = np.setdiff1d(index.id_map.locate_samples(sample_ids).row_ids, previous_row_ids)
            if len(row_ids):
                reader.prefetch(row_ids, worker_index, worker_count)
            previous_row_ids = row_ids
        yield cursor


def iterate_batch_plans(
    buffers: Iterator[BufferCursor],
    index: SampleIndex,
    sampler: BatchSampler,
    rank: int,
    worker_index: int,
    worker_count: int,
) -> Generator[BatchPlan]:
    """Yield the plan of every `worker_count`-th step, while a background thread advances `buffers`."""
    with ThreadPool(1, "plan") as planner:
        cursor = next(buffers, None)
        while cursor is not None:
            next_cursor = None
            for step_count, batch in enumerate(sampler.iterate_batches(cursor, rank)):
                if step_count == _STEPS_BEFORE_NEXT_BUFFER:
                    next_cursor = planner.submit(next, buffers, None)
                if (batch.next_state.step - 1) % worker_count == worker_index:
                    yield index.build_batch_plan(batch)
            cursor = next_cursor.result() if next_cursor else next(buffers, None)
