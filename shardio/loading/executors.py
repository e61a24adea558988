"""Run a list of stages on each batch, in threads or in worker processes. Results keep the order of their inputs."""

import math
import multiprocessing
import os
import threading
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from shardio.concurrency import ThreadPool, exit_with_parent, map_ordered
from shardio.corpus.reader import SampleReader
from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.batch_spec import BatchSpec
from shardio.loading.sample_executor import SampleExecutor
from shardio.loading.shared_memory import get_worker_buffer_pool
from shardio.loading.stages import BatchResult, Stage, StageResources, add_request_counts, run_stages
from shardio.loading.transfer import Transfer

_MALLOC_THRESHOLD_BYTES = 30 * 2**20

# Dropping torch's iterator waits 5 s for each stalled worker. At exit, `multiprocessing` terminates them instead.
_iterators_kept_at_exit: list[Iterator[BatchResult]] = []

_intra_op_lock = threading.Lock()
os.register_at_fork(
    before=_intra_op_lock.acquire, after_in_parent=_intra_op_lock.release, after_in_child=_intra_op_lock.release
)


def run_in_threads(
    stages: Sequence[Stage], plans: Iterator[BatchPlan], resources: StageResources, thread_count: int, prefetch: int
) -> Generator[BatchResult]:
    """Run `stages` with `prefetch` batches in flight beyond the one that is awaited.

    Each batch has a thread that mostly waits, and does its CPU-bound work in a shared pool of `thread_count` threads.
    All of those decode one batch together, so memory does not grow with their number. Transforms use one per batch.
    """
    spec = resources.spec
    transforms_on_host = spec.has_transforms and not resources.transforms_on_device
    if prefetch and transforms_on_host:
        prefetch = max(prefetch, thread_count)
    with (
        _create_thread_pool(spec, prefetch + 1, "batch") as batch_pool,
        _create_thread_pool(spec, thread_count, "decode") as decode_pool,
    ):
        resources = replace(resources, executor=SampleExecutor(decode_pool, thread_count))
        process_batch = partial(run_stages, stages, resources)
        inputs = map(BatchResult.from_plan, plans)
        try:
            if not transforms_on_host:  # The training loop is waiting for the first batch, so it gets all threads.
                yield from map_ordered(batch_pool, process_batch, islice(inputs, 1), 0)
            yield from map_ordered(batch_pool, process_batch, inputs, prefetch)
        finally:
            resources.executor.is_cancelled = True


def run_in_workers(
    stages: Sequence[Stage], plans: Iterator[BatchPlan], resources: StageResources, process_count: int, prefetch: int
) -> Generator[BatchResult]:
    """Run `stages` in torch's worker processes, which forward errors."""
    if multiprocessing.get_start_method() == "forkserver":  # Otherwise each worker imports torch again.
        multiprocessing.set_forkserver_preload(["__main__", "shardio.loading.pipeline"])
    dataloader = DataLoader(
        _WorkerStages(stages, resources.spec, resources.transforms_on_device),
        batch_size=None,
        sampler=plans,
        num_workers=process_count,
        prefetch_factor=max(1, math.ceil(prefetch / process_count)),
        collate_fn=_return_unchanged,
        worker_init_fn=_initialize_worker,
        generator=torch.Generator(),  # Otherwise it draws from the global generator.
    )
    iterator = iter(dataloader)
    try:
        yield from iterator
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # The workers live as long as any frame holds torch's iterator.
        raise
    finally:
        if not threading.current_thread().is_alive():  # This is true only in an exit handler.
            _iterators_kept_at_exit.append(iterator)
        del iterator


def run_in_transfer_thread(
    stages: Sequence[Stage],
    results: Iterator[BatchResult],
    resources: StageResources,
    transfer: Transfer,
    prefetch: int,
) -> Generator[BatchResult]:
    """Run `stages` in a background thread, for the next batch while the training loop uses the current one."""

    def process_batch(result: BatchResult) -> BatchResult:
        with transfer.activate_device():
            return run_stages(stages, resources, result)

    with _create_thread_pool(resources.spec, 1, "transfer") as pool:
        yield from map_ordered(pool, process_batch, islice(results, 1), 0)
        yield from map_ordered(pool, process_batch, results, min(prefetch, 1))


class _WorkerStages(Dataset[BatchResult]):
    """A map-style dataset whose keys are batch plans."""

    def __init__(self, stages: Sequence[Stage], spec: BatchSpec, transforms_on_device: bool) -> None:
        self._stages = stages
        self._spec = spec
        self._transforms_on_device = transforms_on_device

    def __getitem__(self, plan: BatchPlan) -> BatchResult:
        result = run_stages(self._stages, self._resources, BatchResult.from_plan(plan))
        add_request_counts(self._resources.reader, result)
        return result._replace(batch=get_worker_buffer_pool().export_batch(result.batch))

    @cached_property
    def _resources(self) -> StageResources:
        """Created in the worker, and released when it exits."""
        reader = SampleReader(self._spec.corpus, self._spec.schema.loaded_fields)
        return StageResources(self._spec, reader, get_worker_buffer_pool(), self._transforms_on_device)


def _initialize_worker(worker_index: int) -> None:
    exit_with_parent()


def _return_unchanged(result: Any) -> Any:
    return result


def _create_thread_pool(spec: BatchSpec, thread_count: int, name: str) -> ThreadPool:
    if not spec.has_transforms:
        return ThreadPool(thread_count, name)
    # glibc returns freed memory to the kernel, and faults it in again, until it has seen a larger block being freed.
    # Freeing this untouched block raises that threshold, so the temporaries of transforms are reused from the start.
    np.empty(_MALLOC_THRESHOLD_BYTES, np.uint8)
    return ThreadPool(thread_count, name, on_start=_disable_intra_op_threads)


def _disable_intra_op_threads() -> None:
    """Set this thread's intra-op thread count to 1.

    An OpenMP pool per loader thread oversubscribes the CPU, and rounds sums differently for each pool size. torch's
    setting is per thread, but also becomes the default of threads that have not used torch yet, so a temporary thread
    restores that default.
    """
    with _intra_op_lock:
        default_count = torch.get_num_threads()
        if default_count > 1:
            torch.set_num_threads(1)
            thread = threading.Thread(target=torch.set_num_threads, args=(default_count,))
            thread.start()
            thread.join()
