"""On an object store: the latency of a resume, and the bytes fetched per epoch. The `paths` section has the speeds."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import corpora, loaders, resuming
from benchmarks.harness import compare_jobs, measure_epoch, print_table, run_job
from benchmarks.object_store import LatencyProxy, run_with_cold_cache, serve_object_store

SHUFFLE_BUFFER_SIZES = {1: 6000, 2: 3000}
"""By world size. In both cases an epoch has five shuffle buffers."""


def main(round_count: int) -> None:
    corpus = corpora.build_shardio_corpus("long", "flac", resuming.COPY_COUNT)
    shard_bytes = sum(path.stat().st_size for path in corpus.glob("*.tar"))
    table_rows = []
    with serve_object_store() as store:
        url = store.upload_directory(corpus).url
        state = resuming.capture_shardio_state(corpus)
        resume_job = partial(
            run_with_cold_cache,
            resuming.measure_shardio_resume,
            url,
            state,
            storage_options=store.proxy.storage_options,
        )
        resume_seconds = compare_jobs({"resume": resume_job}, round_count)["resume"]["first_batch_seconds"]
        print(f"First batch after a resume at {resuming.CONSUMED_FRACTION:.0%}: {resume_seconds:.2f} s\n")
        for world_size in SHUFFLE_BUFFER_SIZES:
            fetched_bytes = _count_fetched_bytes(store.proxy, url, world_size)
            table_rows.append([f"world size {world_size}, five shuffle buffers", f"{fetched_bytes / shard_bytes:.2f}"])
    print_table(["one epoch", "bytes fetched / shard bytes"], table_rows)


def iterate_single_epoch(url: str, **settings: object) -> Iterator[dict]:
    """Yield the first epoch. A plain loop over a `Loader` would also fetch the start of the second."""
    return loaders.create_thread_loader(url, **settings).replay_first_epoch()


def _count_fetched_bytes(proxy: LatencyProxy, url: str, world_size: int) -> int:
    """Run one epoch on all ranks concurrently. Each rank has its own cache, as on separate nodes."""
    proxy.response_chunk_sizes.clear()
    job = partial(
        run_with_cold_cache,
        measure_epoch,
        iterate_single_epoch,
        url,
        storage_options=proxy.storage_options,
        world_size=world_size,
        shuffle_buffer_size=SHUFFLE_BUFFER_SIZES[world_size],
    )
    with ThreadPoolExecutor(world_size) as executor:
        list(executor.map(run_job, [partial(job, rank=rank) for rank in range(world_size)]))
    return sum(proxy.response_chunk_sizes)
