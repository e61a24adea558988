"""The time from a saved state to the next batch, at 90% of an epoch of 105 hours of FLAC."""

from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks import corpora, loaders
from benchmarks.harness import BATCH_SECONDS, Metrics, compare_jobs, measure_epoch, print_table
from benchmarks.peers import lhotse_indexed

COPY_COUNT = 7
CONSUMED_FRACTION = 0.9


def main(round_count: int) -> None:
    corpus = corpora.build_shardio_corpus("long", "flac", COPY_COUNT)
    shar_directory = build_indexed_shar()
    jobs = {
        "shardio": partial(measure_shardio_resume, corpus, capture_shardio_state(corpus)),
        "Lhotse, indexed": partial(measure_lhotse_resume, shar_directory, capture_lhotse_state(shar_directory)),
    }
    results = compare_jobs(jobs, round_count, [shar_directory, corpus])
    shardio_seconds = results["shardio"]["first_batch_seconds"]
    table_rows = []
    for name, metrics in results.items():
        seconds = metrics["first_batch_seconds"]
        table_rows.append([name, f"{seconds:.3f} s", f"{seconds / shardio_seconds:.1f}"])
    print_table(["", "time to the next batch", "relative to shardio"], table_rows)


def capture_shardio_state(corpus: Path) -> dict:
    """Return the loader's state after `CONSUMED_FRACTION` of an epoch."""
    with closing(loaders.create_thread_loader(corpus)) as loader:
        for _ in islice(loader, int(CONSUMED_FRACTION * len(loader))):
            pass
        return loader.state_dict()


def measure_shardio_resume(corpus: loaders.PathOrUrl, state: dict, **settings: object) -> Metrics:
    def read_next_batch() -> list[dict]:
        with closing(loaders.create_thread_loader(corpus, **settings)) as loader:
            loader.load_state_dict(state)
            return [next(iter(loader))]

    return measure_epoch(read_next_batch)


@corpora.cache_on_disk("indexed_shar")
def build_indexed_shar(directory: Path) -> None:
    """Write a Shar with an index, because Lhotse saves no state for one that it reads sequentially."""
    lhotse_indexed.write_corpus(directory, corpora.load_rows("long", "flac", COPY_COUNT), corpora.PEER_SHARD_COUNT)


def capture_lhotse_state(shar_directory: Path) -> dict:
    """Return the sampler's state after `CONSUMED_FRACTION` of an epoch."""
    step_count = sum(1 for _ in lhotse_indexed.create_sampler(shar_directory, 0, BATCH_SECONDS))
    sampler = lhotse_indexed.create_sampler(shar_directory, 0, BATCH_SECONDS)
    for _ in islice(sampler, int(CONSUMED_FRACTION * step_count)):
        pass
    return sampler.state_dict()


def measure_lhotse_resume(shar_directory: Path, state: dict) -> Metrics:
    def read_next_batch() -> list[dict]:
        sampler = lhotse_indexed.create_sampler(shar_directory, 0, BATCH_SECONDS)
        sampler.load_state_dict(state)
        cuts = next(iter(sampler))
        return [lhotse_indexed.PayloadDataset()[cuts]]

    return measure_epoch(read_next_batch)
