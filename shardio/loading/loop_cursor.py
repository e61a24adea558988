"""The position of a `Loader` between its loops: peeks, resumes and requests for an epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardio.dataset.sample_index import SampleIndex
from shardio.loading.dataset import Dataset
from shardio.loading.iterator import BatchIterator
from shardio.sampling.sampler import SamplerState

# A program that peeks more often than this in a row is training with `next(iter(loader))`, and must make progress.
_MAX_CONSECUTIVE_PEEKS = 3


@dataclass(slots=True)
class _Peek:
    """A loop that has not requested a second batch, and what is needed to undo it."""

    position: SamplerState
    was_resume_pending: bool
    has_ended: bool = False


class LoopCursor:
    """Moves `batches` to where each loop starts. The docstring of `Loader` has the rules."""

    def __init__(self, dataset: Dataset, batches: BatchIterator) -> None:
        self._dataset = dataset
        self._batches = batches
        self._seen_dataset_epoch = (dataset.epoch, dataset.set_epoch_count)
        self._loaded_state: SamplerState | None = None  # The last state that was loaded in the current epoch.
        self._is_resume_pending = False
        self._is_next_loop_empty = False
        self._peek: _Peek | None = None
        self._consecutive_peek_count = 0

    @property
    def position(self) -> SamplerState:
        # This applies no request, so that a program can read the lengths of other epochs and then return to its own.
        epoch = self._dataset.epoch
        if (epoch, self._dataset.set_epoch_count) != self._seen_dataset_epoch and self._requires_seek(epoch):
            return SamplerState(epoch)
        return self._peek.position if self._peek and self._peek.has_ended else self._batches.state

    def get_index(self, position: SamplerState) -> SampleIndex:
        """Return the index that has the order at `position`. Before the run's last change, that is the dataset's."""
        index = self._batches.index
        is_before_change = index.origin and position[:2] < index.origin.position[:2]
        return self._dataset.index if is_before_change else index

    def get_counting_position(self) -> SamplerState:
        """Return the position from which the steps of the current epoch are counted."""
        epoch = self.position.epoch
        # A resume on another world size or budget changes the count of the epoch in which it happens.
        loaded_state = self._loaded_state
        if loaded_state and loaded_state.epoch == epoch and not self._restarts_epoch():
            return loaded_state
        return SamplerState(epoch)

    def iterate_loop(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Move to the start of a `for` loop, and yield from `batches`, a generator that has not started."""
        self.undo_peek()
        if self._is_next_loop_empty:
            self._is_next_loop_empty = False
            return
        if self._restarts_epoch():
            self.seek_to(SamplerState(self.position.epoch))
        if self.position.step == 0 or self._is_resume_pending:
            yield from self._iterate_possible_peek(batches)
        yield from batches

    def start_stream(self) -> None:
        self.undo_peek()
        self._is_next_loop_empty = False

    def start_epoch(self) -> None:
        self.apply_dataset_epoch()
        self._is_resume_pending = False

    def resume_at(self, position: SamplerState, index: SampleIndex) -> None:
        self.seek_to(position, index)
        self._is_resume_pending = True

    def set_epoch(self, epoch: int) -> None:
        self.apply_dataset_epoch()
        if self._peek and self._peek.has_ended:
            self.undo_peek()
        if self._requires_seek(epoch):
            self.seek_to(SamplerState(epoch))
        self._is_next_loop_empty = self._was_saved_at_end_of(epoch)

    def seek_to(self, position: SamplerState, index: SampleIndex | None = None) -> None:
        self.apply_dataset_epoch()
        self._batches.seek_to(position, self.get_index(position) if index is None else index)
        if self._batches.is_end_of_epoch:
            self._batches.start_next_epoch()
        self._loaded_state = self._batches.state
        self._is_resume_pending = False
        self._is_next_loop_empty = False
        self._peek = None

    def undo_peek(self) -> None:
        self.apply_dataset_epoch()
        if self._peek:
            self._batches.seek_to(self._peek.position)
            self._is_resume_pending = self._peek.was_resume_pending
            self._peek = None

    def apply_dataset_epoch(self) -> None:
        """A call of the dataset's `set_epoch` counts as a call of the loader's."""
        request = (self._dataset.epoch, self._dataset.set_epoch_count)
        if request != self._seen_dataset_epoch:
            self._seen_dataset_epoch = request
            self.set_epoch(request[0])

    def _iterate_possible_peek(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the first of `batches`, and keep it undoable until the loop requests another."""
        peek = _Peek(self.position, self._is_resume_pending)
        for batch in islice(batches, 1):
            self._consecutive_peek_count += 1
            if self._consecutive_peek_count <= _MAX_CONSECUTIVE_PEEKS:
                self._peek = peek
            try:
                yield batch
            finally:
                peek.has_ended = True
        self._peek = None
        self._consecutive_peek_count = 0

    def _requires_seek(self, epoch: int) -> bool:
        is_peeked_epoch = self._peek is not None and self._peek.position.epoch == epoch
        return epoch != self._batches.state.epoch and not is_peeked_epoch and not self._was_saved_at_end_of(epoch)

    def _was_saved_at_end_of(self, epoch: int) -> bool:
        is_resume_pending = self._peek.was_resume_pending if self._peek else self._is_resume_pending
        return is_resume_pending and self._loaded_state == SamplerState(epoch + 1)

    def _restarts_epoch(self) -> bool:
        return not self._dataset.config.shuffle and not self._is_resume_pending
