"""The read path. `run_pipeline` lists every stage that a batch goes through, for threads, processes and devices."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from shardio.corpus.reader import SampleReader
from shardio.dataset.batch_spec import BatchSpec
from shardio.dataset.sample_index import MAX_FALLBACK_SAMPLES, SampleIndex
from shardio.errors import CorruptShardError
from shardio.loading.decode import decode_batch
from shardio.loading.distributed import DistributedInfo
from shardio.loading.executors import run_in_threads, run_in_transfer_thread, run_in_workers
from shardio.loading.planning import iterate_batch_plans, iterate_shuffle_buffers, prefetch_ranges
from shardio.loading.postprocess import apply_transforms, collate_batch
from shardio.loading.stages import BatchResult, Stage, StageResources, add_request_counts
from shardio.loading.transfer import SynchronousTransfer, Transfer
from shardio.sampling.sampler import SamplerState

_SINGLE_PROCESS = DistributedInfo(rank=0, world_size=1)


@dataclass(frozen=True, kw_only=True, slots=True)
class PipelineOptions:
    """Where the stages run. Apart from `distributed` and the `DataLoader` worker, no option changes a batch."""

    distributed: DistributedInfo = _SINGLE_PROCESS
    transfer: Transfer = field(default_factory=SynchronousTransfer)
    thread_count: int = 1
    process_count: int = 0
    """If positive, the host stages run in this many worker processes instead of in threads."""
    prefetch: int = 0
    is_continuous: bool = False
    """Continue into the following epochs, so that workers and prefetching are not restarted."""
    worker_index: int = 0
    worker_count: int = 1
    """Inside a torch `DataLoader` worker, which yields only every `worker_count`-th step."""


def run_pipeline(
    index: SampleIndex, spec: BatchSpec, state: SamplerState, options: PipelineOptions
) -> Generator[BatchResult]:
    """Yield this rank's batches from `state` on, in order. Closing the generator stops its threads and workers."""
    transfer = options.transfer
    worker = (options.worker_index, options.worker_count)
    with ExitStack() as stack:
        is_only_reader = not options.process_count and options.worker_count == 1
        reader = SampleReader(spec.corpus, spec.schema.loaded_fields, keep_prefetched_rows=is_only_reader)
        stack.enter_context(reader)

        # Plan: shuffle and bucket sample ids, from the index alone.
        sampler = index.create_sampler(options.distributed.world_size)
        buffers = iterate_shuffle_buffers(sampler, state, options.is_continuous)

        # Prefetch: download the remote byte ranges of each shuffle buffer into the node's cache.
        buffers = prefetch_ranges(buffers, index, reader, options.distributed.rank, *worker)
        plans = iterate_batch_plans(buffers, index, sampler, options.distributed.rank, *worker)
        stack.enter_context(closing(plans))

        # Decode, copy to the device, transform, collate. Where the last two run on the host, the copy comes last.
        host_stages: list[Stage]
        device_stages: list[Stage]
        if transfer.transforms_on_device:
            host_stages = [decode_batch]
            device_stages = [
                transfer.copy_to_device,
                transfer.apply_transforms,
                collate_batch,
                transfer.copy_new_tensors,
            ]
        else:
            host_stages = [decode_batch, apply_transforms, collate_batch]
            device_stages = [transfer.copy_to_device]

        resources = StageResources(spec, reader, transfer.create_buffer_pool(), transfer.transforms_on_device)
        if options.process_count:
            results = run_in_workers(host_stages, plans, resources, options.process_count, options.prefetch)
        else:
            results = run_in_threads(host_stages, plans, resources, options.thread_count, options.prefetch)
        stack.enter_context(closing(results))
        results = _replace_failed_batches(results, host_stages, index, resources)
        if transfer.is_async:
            results = run_in_transfer_thread(device_stages, results, resources, transfer, options.prefetch)
            stack.enter_context(closing(results))
        for result in results:
            yield add_request_counts(reader, result)


def _replace_failed_batches(
    results: Iterator[BatchResult], host_stages: Sequence[Stage], index: SampleIndex, resources: StageResources
) -> Generator[BatchResult]:
    """Replace a batch whose samples are all corrupt with a repeat of a valid sample: the other ranks expect a step."""
    for result in results:
        if result.failed_plan is None:
            yield result
            continue
        error = result.errors[0]
        if not resources.spec.max_bad_samples:
            raise error
        fallback_plans = index.iterate_fallback_plans(result.failed_plan)
        with closing(run_in_threads(host_stages, fallback_plans, resources, thread_count=1, prefetch=0)) as candidates:
            fallback = next((candidate for candidate in candidates if candidate.failed_plan is None), None)
        if fallback is None:
            raise CorruptShardError(
                f"{error}. All samples of its batch are corrupt, and so are {MAX_FALLBACK_SAMPLES} fallback samples",
                url=error.url,
                key=error.key,
            )
        fallback.stats.add(**result.stats)
        yield fallback._replace(errors=result.errors)
