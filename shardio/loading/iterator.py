"""The iterator that owns the position and the bad-sample count, for both `Dataset` and `Loader`."""

import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardio.dataset.batch_spec import BatchSpec
from shardio.dataset.resume import load_state
from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.state import State, format_constraints, serialize_state
from shardio.errors import CorruptShardError, ResumeError
from shardio.loading.pipeline import PipelineOptions, run_pipeline
from shardio.loading.stages import BatchResult
from shardio.loading.stats import SourceTotals, StatsAccumulator
from shardio.sampling.sampler import SamplerState

_logger = logging.getLogger("shardio")

# The pipelines that a forked child has inherited. Closing one there would stop the workers of the parent.
_inherited_pipelines: list[Generator[BatchResult]] = []


class BatchIterator(Iterator[Any]):
    """Yields the batches from `state` to the end of its epoch.

    It starts its pipeline at the first `next`, and does no I/O before that. After an error or `close`, the following
    `next` starts a new pipeline at the same position.

    Attributes:
        index: The samples and their order.
        state: The position after the last batch that was returned. Prefetched batches do not move it.
        stats: The totals of the batches that were returned.
        source_totals: The same, by source.
        on_exhausted: Called before `StopIteration` is raised.
    """

    def __init__(self, index: SampleIndex, spec: BatchSpec, state: SamplerState, options: PipelineOptions) -> None:
        self.index = index
        self._spec = spec
        self._options = options
        self._bad_samples = BadSampleCounter(spec.max_bad_samples)
        self._pipeline: _RunningPipeline | None = None
        self.state = state
        self.stats = StatsAccumulator()
        self.source_totals = SourceTotals(len(index.id_map.sources))
        self.on_exhausted: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The options can hold a CUDA stream. A `Loader` sets them again at the start of each loop."""
        return {**self.__dict__, "_pipeline": None, "_options": PipelineOptions()}

    def __next__(self) -> Any:
        if not self._pipeline or self._pipeline.process_id != os.getpid():
            self._pipeline = _RunningPipeline(run_pipeline(self.index, self._spec, self.state, self._options))
        try:
            result = self._pipeline.get_next_result(self.state.epoch)
            if result is None:
                if self.on_exhausted:
                    self.on_exhausted()
                raise StopIteration
            self._bad_samples.record_errors(self.state.epoch, result.errors)
            batch = self._options.transfer.receive_batch(result.batch)
        except BaseException as error:
            if not (isinstance(error, StopIteration) and self._pipeline.has_next_epoch):
                self.close()
            raise
        self.state = result.next_state
        self.stats.add(**result.stats, batches=1, skipped_samples=len(result.errors))
        self.source_totals.add_batch(*result.source_seconds)
        return batch

    @property
    def is_end_of_epoch(self) -> bool:
        return self.state.buffer_start == len(self.index.shuffle.get_epoch_range(self.state.epoch))

    def set_options(self, options: PipelineOptions) -> None:
        if options != self._options:
            self.close()
            self._options = options

    def seek_to(self, state: SamplerState, index: SampleIndex | None = None) -> None:
        """Move to `state`, in `index` if that is given. Prefetched batches are kept only if nothing changes."""
        index = self.index if index is None else index
        if state != self.state or index is not self.index:
            self.close()
            self.index = index
            self.state = state

    def start_next_epoch(self) -> None:
        """Move from the end of an epoch to the start of the next. A continuous pipeline keeps running."""
        self.state = SamplerState(self.state.epoch + 1)

    def close(self) -> None:
        """Stop the pipeline's threads and workers, and close its files."""
        if self._pipeline:
            self._pipeline.close()
            self._pipeline = None

    def state_dict(self) -> State:
        """Return the state that torchdata's `StatefulDataLoader` saves for each worker."""
        return {**serialize_state(self.index, self.state), "batching": self._format_constraints(self.index)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        index, sampler_state, _ = load_state(self.index, state)
        if index.origin:
            raise ResumeError("the state is of a run that has changed its dataset. Only shardio.Loader can resume it")
        # Each worker knows only its own last step, so under other constraints the workers would plan different epochs.
        expected = self._format_constraints(index)
        if self._options.worker_count > 1 and state.get("batching") != expected:
            per_field_index = index.with_per_field_budgets()
            if state.get("batching") != self._format_constraints(per_field_index):
                raise ResumeError(
                    f"the state was saved with {state.get('batching')}, and this dataset has {expected}. "
                    "Only shardio.Loader, or a StatefulDataLoader with at most one worker, resumes across such a change"
                )
            index = per_field_index  # Finish this epoch as it was planned.
        self.seek_to(sampler_state, index)

    def _format_constraints(self, index: SampleIndex) -> str:
        return format_constraints(replace(index.constraints, world_size=self._options.distributed.world_size))


class _RunningPipeline:
    """Closes `results` when it is dropped, and at exit before the interpreter tears down the modules that it uses."""

    def __init__(self, results: Generator[BatchResult]) -> None:
        self._results = results
        self._next_epoch_result: BatchResult | None = None
        self.process_id = os.getpid()
        self.close = weakref.finalize(self, _close_pipeline, results, self.process_id)

    @property
    def has_next_epoch(self) -> bool:
        return self._next_epoch_result is not None

    def get_next_result(self, epoch: int) -> BatchResult | None:
        """Return the next result, or None if `epoch` has no more. One from a later epoch is kept for a later call."""
        result = self._next_epoch_result or next(self._results, None)
        if result is not None and result.next_state.epoch != epoch:
            self._next_epoch_result = result
            return None
        self._next_epoch_result = None
        return result


def _close_pipeline(results: Generator[BatchResult], owner_process_id: int) -> None:
    if os.getpid() != owner_process_id:
        _inherited_pipelines.append(results)
        return
    with suppress(ValueError):  # At exit, a daemon thread can still be inside the generator.
        results.close()


class BadSampleCounter:
    """Enforces `max_bad_samples`. It counts when a batch is returned, so the count does not depend on timing."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._epoch = -1
        self._skipped_samples: set[tuple[str | None, str | None]] = set()

    def record_errors(self, epoch: int, errors: list[CorruptShardError]) -> None:
        """A sample counts once per epoch, even if an unshuffled loop restarts and reads it again."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._skipped_samples = set()
        for error in errors:
            sample = (error.url, error.key)
            if sample not in self._skipped_samples and len(self._skipped_samples) == self._limit:
                message = f"{error}. This epoch has more than max_bad_samples={self._limit} corrupt samples"
                raise CorruptShardError(message, url=error.url, key=error.key)
            self._skipped_samples.add(sample)
            _logger.warning("Skipping (%d of %d allowed): %s", len(self._skipped_samples), self._limit, error)
