"""`Loader`: runs a `Dataset` in parallel over many epochs, and saves and restores its position."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from time import perf_counter
from typing import Any

import torch

from shardio.concurrency import get_cpu_count
from shardio.dataset.resume import ResumePoint, format_items, load_state, save_state, validate_restart_sources
from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.state import State
from shardio.loading import trainer_hooks
from shardio.loading.dataset import Dataset
from shardio.loading.device import MovableBatch
from shardio.loading.distributed import get_local_world_size
from shardio.loading.iterator import BatchIterator
from shardio.loading.loop_cursor import LoopCursor
from shardio.loading.pipeline import PipelineOptions
from shardio.loading.stats import Stats
from shardio.loading.transfer import create_transfer
from shardio.sampling.sampler import SamplerState
from shardio.validation import NonNegativeInt, PositiveInt, validate_value

# Additional threads mostly wait for the GIL.
_MAX_DEFAULT_THREADS = 16

_logger = logging.getLogger("shardio")


class Loader:
    """Decodes and prefetches the batches of a `Dataset` in parallel, counts epochs, and saves its position.

    A new `for` loop over a shuffled loader continues where the previous one stopped, and moves to the next epoch after
    the last batch. An unshuffled loader restarts its epoch in each loop, except directly after `load_state_dict`.
    A peek with `next(iter(loader))`, at the start of an epoch or directly after `load_state_dict`, consumes nothing.
    Threads, workers and prefetching continue from one loop to the next, until the loader is closed or dropped.

    Args:
        dataset: The dataset to load. If a config built it, the config's `loader` settings are the defaults below.
        device: The device of each batch's tensors. The default is the CPU. On a CUDA device, the copy overlaps the
            training step and transforms run on the device.
        pin_memory: Return batches in pinned memory, for a trainer that moves them itself. It requires a GPU to have
            any effect.
        num_threads: The number of decoding threads. The default is the CPU count divided by the ranks on this node, up
            to 16.
        num_workers: Decode in this many processes instead of in threads. Use it if `preprocess`, `collate_fn` or the
            training loop holds the GIL for much of the time.
        prefetch: The number of batches that are prepared in advance. The default is 3.
        allow_changes: The default of that argument of `load_state_dict`, for a trainer that calls it.
        restart_sources: The default of that argument of `load_state_dict`.

    Example:
        loader = shardio.Loader(shardio.Dataset("corpus", batch_duration=360), device="cuda")
        for epoch in range(loader.epoch, 2):
            for batch in loader:
                train_step(batch)
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        num_threads: int | None = None,
        num_workers: int | None = None,
        prefetch: int | None = None,
        allow_changes: bool | None = None,
        restart_sources: bool | Sequence[str] | None = None,
    ) -> None:
        self.dataset: Dataset = validate_value("dataset", dataset, Dataset)
        device = dataset.get_loader_setting("device", device)
        pin_memory = dataset.get_loader_setting("pin_memory", pin_memory)
        num_threads = dataset.get_loader_setting("num_threads", num_threads)
        num_workers = dataset.get_loader_setting("num_workers", num_workers, default=0)
        prefetch = dataset.get_loader_setting("prefetch", prefetch, default=3)
        self._device = None if device is None else torch.device(device)
        self._pin_memory = bool(pin_memory) and (self._device is None or self._device.type == "cpu")
        self._thread_count: int | None = validate_value("num_threads", num_threads, PositiveInt | None)
        self._process_count: int = validate_value("num_workers", num_workers, NonNegativeInt)
        self._prefetch: int = validate_value("prefetch", prefetch, NonNegativeInt)
        self._allow_changes = dataset.get_loader_setting("allow_changes", allow_changes, default=False)
        self._restart_sources = dataset.get_loader_setting("restart_sources", restart_sources, default=())
        self._resolve_change_options(None, None)
        self._last_load: tuple[tuple[Any, ...], ResumePoint] | None = None
        # Not named `_iterator`: Lightning sets an attribute with that name to None on any data loader.
        self._batches = self._create_iterator(SamplerState(dataset.epoch))
        self._cursor = LoopCursor(dataset, self._batches)

    def __repr__(self) -> str:
        state = self.position
        parallelism = (
            f"num_workers={self._process_count}" if self._process_count else f"num_threads={self._count_threads()}"
        )
        return (
            f"{type(self).__name__}({self.dataset!r}, device='{self._device or 'cpu'}', {parallelism}, "
            f"prefetch={self._prefetch}, epoch={state.epoch}, step={state.step})"
        )

    def __len__(self) -> int:
        """Return the number of steps in the current epoch, including those taken. It is the same on all ranks."""
        if (step_count := trainer_hooks.count_trainer_steps(self)) is not None:
            return step_count
        return self.count_steps(self._cursor.get_counting_position())

    def __iter__(self) -> Iterator[Any]:
        # As a generator, this does nothing before the first `next`. Lightning discards some iterators unused.
        if (trainer_batches := trainer_hooks.start_trainer_loop(self)) is not None:
            yield from map(self._make_movable, trainer_batches)
            return
        yield from self._cursor.iterate_loop(self._iterate_epoch())

    def stream(self) -> Iterator[Any]:
        """Yield batches from the current position through all following epochs, for training that counts steps."""
        while (trainer_batches := trainer_hooks.start_trainer_loop(self)) is not None:
            if not self.dataset.count_steps(SamplerState(0)):
                return
            yield from map(self._make_movable, trainer_batches)
        yield from self.iterate_epochs()

    def iterate_epochs(self) -> Iterator[Any]:
        self._cursor.start_stream()
        while True:
            # `drop_last` can leave an epoch without steps. That of a change can be shorter than the later ones.
            origin = self._batches.index.origin
            is_empty_epoch = self.position.step == 0 and not (origin and origin.position.epoch == self.epoch)
            for batch in self._iterate_epoch():
                is_empty_epoch = False
                yield batch
            if is_empty_epoch:
                return

    def replay_first_epoch(self) -> Iterator[Any]:
        iterator = self._create_iterator(SamplerState(0))
        iterator.stats = self._batches.stats
        iterator.source_totals = self._batches.source_totals
        iterator.set_options(self.build_pipeline_options(is_continuous=False))
        with closing(iterator):
            yield from _measure_loop(iterator)

    @property
    def position(self) -> SamplerState:
        return self._cursor.position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self.position.epoch

    @property
    def stats(self) -> Stats:
        """A snapshot of the counters and timers of the batches that this rank has received."""
        totals: dict[str, Any] = self._batches.stats
        world_size = self.dataset.distributed.world_size if totals else 1  # The launcher may not have provided it yet.
        return Stats(**totals, sources=self._batches.source_totals.build_stats(self.dataset.index, world_size))

    def count_steps(self, position: SamplerState) -> int:
        return self.get_index(position).count_steps(position, self.dataset.distributed.world_size)

    def count_remaining_steps(self, epoch_count: int) -> int:
        """Return the number of steps from the current position to the end of a run of `epoch_count` epochs.

        Use it as the length of a learning rate schedule. It plans each remaining epoch, and reads no audio.
        """
        epoch_count = validate_value("epoch_count", epoch_count, NonNegativeInt)
        position = self.position
        if position.epoch >= epoch_count:
            return 0
        starts = [position, *map(SamplerState, range(position.epoch + 1, epoch_count))]
        return sum(map(self.count_steps, starts)) - position.step

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless it is the current epoch. A resumed loop can therefore call this.

        After loading a state that was saved at the last step of `epoch`, the next loop is empty.
        """
        self._cursor.set_epoch(validate_value("epoch", epoch, NonNegativeInt))

    def seek_to(self, position: SamplerState) -> None:
        self._cursor.seek_to(position)

    def undo_peek(self) -> None:
        self._cursor.undo_peek()

    def state_dict(self) -> State:
        """Return the position after the last batch that was received, as plain JSON. It is equal on all ranks."""
        position = self.position
        if position.step:  # A resumed job that leaves its loop after one step and saves its state has not peeked.
            position = self._batches.state
        return self.save_position(position)

    def save_position(self, position: SamplerState) -> State:
        return save_state(self.get_index(position), position)

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        allow_changes: bool | None = None,
        restart_sources: bool | Sequence[str] | None = None,
    ) -> list[str]:
        """Continue from the result of `state_dict`, on any world size and budget, without reading consumed audio.

        Args:
            state: The saved state.
            allow_changes: Also continue if the sources, their samples, their weights or the filters have changed. Each
                source continues its pass, so that no sample is repeated or skipped. The default is the loader's.
            restart_sources: With `allow_changes`, the names or locations of sources that may start a new pass if theirs
                cannot be continued, or True for all. It has no effect on a source that can be continued.

        Returns:
            A sentence for each change of the dataset. They are also logged.

        Raises:
            ResumeError: If `state` is corrupt, or has a change that these arguments do not allow.
        """
        arguments = (state, *self._resolve_change_options(allow_changes, restart_sources))
        if not self._last_load or self._last_load[0] != arguments:  # Lightning loads one state up to three times.
            resume_point = load_state(self.dataset.index, *arguments)
            self._last_load = (deepcopy(arguments), resume_point)
            if resume_point.changes:
                _logger.warning("Resuming with a changed dataset: %s", format_items(resume_point.changes))
        index, position, changes = self._last_load[1]
        self._cursor.resume_at(position, index)
        return list(changes)

    def close(self) -> None:
        """Stop the threads and workers and free the prefetched batches. A later loop continues at the same position."""
        self._batches.close()

    def get_index(self, position: SamplerState) -> SampleIndex:
        return self._cursor.get_index(position)

    def build_pipeline_options(self, is_continuous: bool) -> PipelineOptions:
        self.dataset.validate_ranks(self)
        return PipelineOptions(
            distributed=self.dataset.distributed,
            transfer=create_transfer(self.dataset.spec, self._device, self._pin_memory),
            thread_count=self._count_threads(),
            process_count=self._process_count,
            prefetch=self._prefetch,
            is_continuous=is_continuous,
        )

    def _iterate_epoch(self) -> Iterator[Any]:
        """Yield the rest of the current epoch."""
        self._cursor.start_epoch()
        iterator = self._batches
        iterator.set_options(self.build_pipeline_options(is_continuous=True))
        for batch in _measure_loop(iterator):
            # This precedes the yield, because a trainer that knows the length never asks for one more batch.
            is_last_batch = iterator.is_end_of_epoch
            if is_last_batch:
                iterator.start_next_epoch()
            expected_state = iterator.state
            yield batch
            if is_last_batch:
                return
            self._cursor.apply_dataset_epoch()
            if iterator.state != expected_state and self.dataset.config.shuffle:
                raise RuntimeError("the loader's position was changed during this loop. Start a new loop")
            iterator.seek_to(expected_state)  # Loops over an unshuffled loader are independent.
        iterator.start_next_epoch()

    def _resolve_change_options(self, allow_changes: Any, restart_sources: Any) -> tuple[bool, bool | Sequence[str]]:
        """Return the validated arguments of `load_state_dict`, or the loader's defaults for those that are None."""
        allow_changes = self._allow_changes if allow_changes is None else allow_changes
        restart_sources = self._restart_sources if restart_sources is None else restart_sources
        restart_sources = validate_value("restart_sources", restart_sources, bool | Sequence[str])
        validate_restart_sources(self.dataset.index, restart_sources)
        return validate_value("allow_changes", allow_changes, bool), restart_sources

    def _create_iterator(self, state: SamplerState) -> BatchIterator:
        return BatchIterator(self.dataset.index, self.dataset.spec, state, PipelineOptions())

    def _count_threads(self) -> int:
        return self._thread_count or min(get_cpu_count(get_local_world_size()), _MAX_DEFAULT_THREADS)

    def _make_movable(self, batch: Any) -> Any:
        return batch if self.dataset.config.collate_fn else MovableBatch(batch)


def _measure_loop(iterator: BatchIterator) -> Iterator[Any]:
    """Yield from `iterator`, and add the time spent waiting for it and the time in the loop body to its stats."""
    get_time = perf_counter  # The `finally` block can run at exit, after this module's globals have been cleared.
    request_time = get_time()
    for batch in iterator:
        receive_time = get_time()
        iterator.stats.add(wait_seconds=receive_time - request_time, elapsed_seconds=receive_time - request_time)
        try:
            yield batch
        finally:
            request_time = get_time()
            iterator.stats.add(elapsed_seconds=request_time - receive_time)
