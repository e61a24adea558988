"""Throughput on 1 to 16 cores, against webdataset. Each corpus is proportional to the core count."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from benchmarks import corpora, loaders
from benchmarks.harness import Metrics, compare_jobs, measure_epoch, print_table
from benchmarks.peers import webdataset
from shardio.concurrency import get_cpu_count

CORE_COUNTS = (1, 2, 4, 8, 16)
HOURS_PER_CORE = {"flac": 1.5, "opus": 0.2}
SHARDIO_LOADERS = {"threads": loaders.create_thread_loader, "processes": loaders.create_process_loader}


def measure_on_cores(core_count: int, create_loader: Callable[..., Iterable[dict]], *arguments: object) -> Metrics:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    return measure_epoch(create_loader, *arguments)


def write_webdataset_shards(directory: Path, rows: list[dict], worker_count: int) -> None:
    """Give each worker an equal share of `rows`. The shards are hard links to one tar, which is faster to write."""
    directory.mkdir()
    webdataset.write_corpus(directory, rows[::worker_count], shard_count=1)
    [shard] = directory.iterdir()
    for index in range(1, worker_count):
        shard.with_stem(f"link-{index}").hardlink_to(shard)


def measure_speeds(codec: str, core_count: int, round_count: int) -> dict[str, float]:
    """Return the audio seconds per second of each of `SHARDIO_LOADERS`, and of webdataset's best worker count."""
    source_rows = corpora.load_rows("long", codec)
    mean_seconds = sum(row["duration"] for row in source_rows) / len(source_rows)
    row_count = round(HOURS_PER_CORE[codec] * core_count * 3600 / mean_seconds)
    rows = [row | {"key": str(index)} for index, row in zip(range(row_count), itertools.cycle(source_rows))]
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as directory:
        corpus = Path(directory, "shardio")
        corpus.mkdir()
        corpora.pack_rows(corpus, rows)
        jobs = {name: partial(measure_on_cores, core_count, create, corpus) for name, create in SHARDIO_LOADERS.items()}
        peer_names = []
        for worker_count in (core_count, core_count + 1):
            tars = Path(directory, f"webdataset-{worker_count}")
            write_webdataset_shards(tars, rows, worker_count)
            jobs[tars.name] = partial(measure_on_cores, core_count, webdataset.create_loader, str(tars), worker_count)
            peer_names.append(tars.name)
        speeds = {name: metrics["speed"] for name, metrics in compare_jobs(jobs, round_count).items()}
    return {name: speeds[name] for name in SHARDIO_LOADERS} | {"webdataset": max(map(speeds.get, peer_names))}


def main(round_count: int) -> None:
    table_rows = []
    for codec in HOURS_PER_CORE:
        core_counts = [core_count for core_count in CORE_COUNTS if core_count <= get_cpu_count()]
        speeds_by_core_count = {count: measure_speeds(codec, count, round_count) for count in core_counts}
        for core_count, speeds in speeds_by_core_count.items():
            cells = [codec, core_count, f"{speeds['webdataset']:,.0f}"]
            for name in SHARDIO_LOADERS:
                linear_speed = core_count * speeds_by_core_count[1][name]
                cells += [f"{speeds[name] / speeds['webdataset']:.1f}", f"{speeds[name] / linear_speed:.0%}"]
            table_rows.append(cells)
    columns = [f"{name}: {column}" for name in SHARDIO_LOADERS for column in ("speedup", "share of linear")]
    print_table(["codec", "cores", "webdataset audio s/s", *columns], table_rows)
