"""The batch sampler and its resumable state.

An epoch's order is divided into consecutive shuffle buffers. A buffer's batches are a pure function of the state and
the constraints, so the state needs no sample ids: only the start of the current buffer and the steps taken in it.

If a run is resumed with other constraints, such as another world size, the sampler recomputes the buffer under the old
constraints, removes the samples of the consumed steps, and batches the remainder under the new ones. That can happen
several times within one buffer, so the state keeps a history of constraints until the buffer is finished.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shardio.sampling.blocks import SampleIds
from shardio.sampling.bucketing import BucketedBuffer
from shardio.sampling.buffer import RngFactory, ShuffleBuffer
from shardio.sampling.concat import BufferRows, ConcatConfig, ConcatenatedRows, IndexArray
from shardio.sampling.constraints import BatchConstraints, LengthsByField
from shardio.sampling.rng import RngStream, create_rng
from shardio.sampling.sequence_packing import PackedBuffer
from shardio.sampling.shuffle import BlockShuffle

# A small buffer has more padding. A point of a schedule shrinks one buffer, and a slope many, by at most these factors.
_MAX_POINT_REDUCTION = 50
_MAX_SLOPE_REDUCTION = 4


class ConsumedSteps(NamedTuple):
    """The steps that were taken in the current shuffle buffer under one set of constraints.

    Attributes:
        constraints: The constraints of these steps.
        buffer_stop: The position in the epoch's order at which the buffer ended under them.
        step_count: The number of steps.
    """

    constraints: BatchConstraints
    buffer_stop: int
    step_count: int


class SamplerState(NamedTuple):
    """A position in the sequence of batches. It is equal on all ranks.

    Attributes:
        epoch: The epoch index.
        step: The number of steps taken in this epoch.
        buffer_start: The position in the epoch's order at which the current shuffle buffer starts. All earlier samples
            have been consumed.
        resume_history: The steps taken in the current buffer, oldest first. Empty between two buffers.
        block_size: Chosen for the world size that starts the epoch and constant until its end. 0 before the start.
    """

    epoch: int
    step: int = 0
    buffer_start: int = 0
    resume_history: tuple[ConsumedSteps, ...] = ()
    block_size: int = 0


class SampledBatch(NamedTuple):
    """One batch of one rank.

    Attributes:
        sample_ids: The batch's samples, grouped by row.
        samples_per_row: The number of samples in each row, or None without concatenation.
        is_repeat: Whether the batch only repeats a row, to give all ranks an equal step count.
        next_state: The state after every rank has taken this step.
    """

    sample_ids: SampleIds
    samples_per_row: IndexArray | None
    is_repeat: bool
    next_state: SamplerState


class BufferCursor(NamedTuple):
    """A shuffle buffer and the state from which to iterate over it.

    Attributes:
        buffer: The batches under the current constraints.
        start_state: A state whose last `resume_history` entry counts the consumed steps of `buffer`.
    """

    buffer: ShuffleBuffer
    start_state: SamplerState

    @property
    def remaining_steps(self) -> range:
        """The indices of the steps of `buffer` that have not been consumed."""
        return range(self.start_state.resume_history[-1].step_count, self.buffer.step_count)

    @property
    def end_state(self) -> SamplerState:
        """The state after the last step of `buffer`."""
        return self.get_state_after(self.buffer.step_count)

    def get_state_after(self, step_count: int) -> SamplerState:
        """Return the state after the first `step_count` steps of `buffer`."""
        state = self.start_state
        current = state.resume_history[-1]
        step = state.step + step_count - current.step_count
        if step_count == self.buffer.step_count:
            return SamplerState(state.epoch, step, current.buffer_stop, (), state.block_size)
        history = (*state.resume_history[:-1], ConsumedSteps(current.constraints, current.buffer_stop, step_count))
        return SamplerState(state.epoch, step, state.buffer_start, history, state.block_size)


@dataclass(frozen=True, slots=True)
class BatchSampler:
    """Computes the batches of any rank from any state. The sampler itself is immutable.

    Attributes:
        block_shuffle: The order of each epoch.
        compute_lengths: Maps an epoch and sample ids to the samples' lengths in that epoch.
        buffer_size: The maximum number of samples per rank in a shuffle buffer.
        block_size: The block size of the epochs that this sampler starts. A resumed epoch keeps its own.
        constraints: The world size and the limits of a batch.
        concat_config: If set, short samples are concatenated into rows.

    Example:
        for cursor in sampler.iterate_buffers(SamplerState(epoch=0)):
            for batch in sampler.iterate_batches(cursor, rank):
                print(batch.sample_ids)
    """

    block_shuffle: BlockShuffle
    compute_lengths: Callable[[int, SampleIds], LengthsByField]
    buffer_size: int
    block_size: int
    constraints: BatchConstraints
    concat_config: ConcatConfig | None = None

    def is_end_of_epoch(self, state: SamplerState) -> bool:
        """Return whether all samples of the epoch of `state` have been consumed."""
        return state.buffer_start == self._get_epoch_size(state.epoch)

    def find_unconsumed_samples(self, state: SamplerState) -> tuple[int, SampleIds]:
        """Return the position in the epoch's order at which the buffer of `state` ends, and its unconsumed samples."""
        if not state.resume_history:
            return state.buffer_start, np.empty(0, np.uint64)
        constraints, buffer_stop, step_count = state.resume_history[-1]
        cursor = replace(self, constraints=constraints).build_cursor(state)
        return buffer_stop, cursor.buffer.get_unconsumed_sample_ids(step_count)

    def count_steps(self, state: SamplerState) -> int:
        """Return the step count of the epoch of `state`, including the steps already taken."""
        # Unlike a loop over `iterate_buffers`, this frees each buffer before it builds the next.
        while not self.is_end_of_epoch(state):
            state = self.build_cursor(state).end_state
        return state.step

    def iterate_buffers(self, state: SamplerState) -> Iterator[BufferCursor]:
        """Yield a cursor for each shuffle buffer from `state` to the end of its epoch."""
        while not self.is_end_of_epoch(state):
            cursor = self.build_cursor(state)
            yield cursor
            state = cursor.end_state

    def iterate_batches(self, cursor: BufferCursor, rank: int) -> Iterator[SampledBatch]:
        """Yield the batches of `rank` for the remaining steps of `cursor`."""
        for step in cursor.remaining_steps:
            sample_ids, samples_per_row, is_repeat = cursor.buffer.get_batch(step, rank)
            yield SampledBatch(sample_ids, samples_per_row, is_repeat, cursor.get_state_after(step + 1))

    def build_cursor(self, state: SamplerState) -> BufferCursor:
        """Build the shuffle buffer that contains `state`, by replaying its `resume_history` on the lengths."""
        block_size = state.block_size or self.block_size
        history = list(state.resume_history)
        if not history:
            history.append(ConsumedSteps(self.constraints, self._choose_buffer_stop(state), 0))

        sample_ids: SampleIds = np.empty(0, np.uint32)
        position = state.buffer_start
        history_index = 0
        while True:
            entry = history[history_index]
            sample_ids = np.concatenate(
                [sample_ids, self.block_shuffle.get_sample_ids(state.epoch, block_size, position, entry.buffer_stop)]
            )
            position = entry.buffer_stop
            buffer = self._build_buffer(sample_ids, entry.constraints, state, history_index)
            history_index += 1
            is_last_entry = history_index == len(history)
            if is_last_entry and entry.constraints == self.constraints:
                return BufferCursor(buffer, state._replace(resume_history=tuple(history), block_size=block_size))

            sample_ids = buffer.get_unconsumed_sample_ids(entry.step_count)
            del buffer  # On a thousand ranks, two buffers at once would take hundreds of megabytes.
            if is_last_entry:
                buffer_stop = self._extend_buffer_stop(state.epoch, position, len(sample_ids))
                history.append(ConsumedSteps(self.constraints, buffer_stop, 0))

    def _build_buffer(
        self, sample_ids: SampleIds, constraints: BatchConstraints, state: SamplerState, history_index: int
    ) -> ShuffleBuffer:
        def create_buffer_rng(stream: RngStream) -> np.random.Generator:
            return create_rng(self.block_shuffle.seed, stream, state.epoch, state.buffer_start, history_index)

        rng_factory: RngFactory | None = create_buffer_rng if self.block_shuffle.shuffle else None
        rows = BufferRows(sample_ids, partial(self.compute_lengths, state.epoch))
        if self.concat_config:
            concat_rng = rng_factory(RngStream.CONCAT) if rng_factory else None
            rows = ConcatenatedRows(rows, self.concat_config, constraints, concat_rng)
        if constraints.packed_fields:
            return PackedBuffer(rows, constraints, rng_factory)
        is_single_buffer = constraints.world_size == 1 and len(sample_ids) == self._get_epoch_size(state.epoch)
        return BucketedBuffer(rows, constraints, rng_factory, is_single_buffer)

    def _get_epoch_size(self, epoch: int) -> int:
        return len(self.block_shuffle.get_epoch_range(epoch))

    def _choose_buffer_stop(self, state: SamplerState) -> int:
        """Return the end of the buffer that starts at `state`.

        The rest of the epoch is divided into buffers of nearly equal size, so that the last one is not tiny. All but
        the last hold a multiple of `world_size * batch_size` samples, so that only the last can need repeats. A buffer
        blends the proportions of its range, so it ends at a point of a schedule, and is smaller on a steep slope.
        """
        batch_size = self.constraints.batch_size or 1
        has_length_limit = self.constraints.budgets or self.constraints.bucket_batch_sizes
        if has_length_limit and batch_size > self.buffer_size:
            batch_size = 1  # The batch size is only a loose upper bound, so there is no reason to align to it.
        samples_per_step = self.constraints.world_size * batch_size
        max_steps_per_buffer = max(1, self.buffer_size // batch_size)

        buffer_start = state.buffer_start
        epoch_size = self._get_epoch_size(state.epoch)
        margin = samples_per_step * -(-max_steps_per_buffer // _MAX_POINT_REDUCTION)
        size_limit = self.block_shuffle.limit_buffer_size(
            state.epoch, buffer_start, max_steps_per_buffer * samples_per_step
        )
        max_steps_per_buffer = max(size_limit // samples_per_step, -(-max_steps_per_buffer // _MAX_SLOPE_REDUCTION))
        points = self.block_shuffle.list_schedule_points(state.epoch)
        stop = next((point for point in points if buffer_start + margin <= point <= epoch_size - margin), epoch_size)
        remaining_steps = (stop - buffer_start) // samples_per_step
        buffer_count = -(-remaining_steps // max_steps_per_buffer)
        if buffer_count <= 1 and stop == epoch_size:
            return epoch_size
        steps_per_buffer = -(-remaining_steps // buffer_count)
        return buffer_start + steps_per_buffer * samples_per_step

    def _extend_buffer_stop(self, epoch: int, buffer_stop: int, unconsumed_count: int) -> int:
        """Return the end of a resumed buffer, extended so that its sample count is a multiple of the new world size.

        If that leaves fewer samples in the epoch than there are ranks, the buffer takes those too.
        """
        world_size = self.constraints.world_size
        epoch_size = self._get_epoch_size(epoch)
        buffer_stop += -unconsumed_count % world_size
        return buffer_stop if epoch_size - buffer_stop >= world_size else epoch_size
