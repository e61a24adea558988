"""Startup time and memory on a synthetic index of 100 million samples in 100,000 shards, as rank 517 of 1,024.

A filter or category is measured with an empty node cache, on column files that repeat every 16 segments.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corpora
from benchmarks.harness import BATCH_SECONDS, SAMPLE_RATE, Metrics, compare_jobs, print_table
from shardio import Buckets, Dataset, RemoteOptions
from shardio.corpus.index import CorpusIndex
from shardio.corpus.segments import list_segments, write_column_file
from shardio.format.columns import encode_column_file
from shardio.format.shard_index import ShardSummary
from shardio.format.tables import write_tables
from shardio.format.values import Values
from shardio.sampling.sampler import SampledBatch, SamplerState
from shardio.storage import open_store

SHARD_COUNT = 100_000
SHARD_BYTES = 240_000_000
SAMPLES_PER_SHARD = 1000
ROWS_PER_PAGE = 50
ROW_BYTES = 330
RANK = 517
WORLD_SIZE = 1024
RESIZED_WORLD_SIZE = 768
RESUME_BUFFER_STATE = SamplerState(3, buffer_start=71_680_000)
RESUME_STEP_INDEX = 200
DISTINCT_SEGMENT_COUNT = 16
LANGUAGES = ["en", "de", "fr", "es", "zh", "ja", "hi", "sw"]


def main(round_count: int) -> None:
    corpus = build_synthetic_index()
    resume_state = _compute_resume_state(corpus)
    jobs = {
        "open, and plan the first step": partial(measure_first_step, corpus, SamplerState(0), WORLD_SIZE),
        "resume late in an epoch": partial(measure_first_step, corpus, resume_state, WORLD_SIZE),
        f"resume on {RESIZED_WORLD_SIZE} ranks": partial(measure_first_step, corpus, resume_state, RESIZED_WORLD_SIZE),
        "open, and `len()`": partial(measure_len, corpus),
        "first step with a filter on a float": partial(measure_scan, corpus, filters=["wer < 0.2"]),
        "first step with a filter on a string": partial(measure_scan, corpus, filters=["lang == 'en'"]),
        "first step with `category`": partial(measure_scan, corpus, buckets=Buckets(category="lang")),
        "first step with a filter and `category`": partial(
            measure_scan, corpus, filters=["wer < 0.2"], buckets=Buckets(category="lang")
        ),
        "`shardio info`": partial(measure_info_command, corpus),
    }
    table_rows = []
    for name, metrics in compare_jobs(jobs, round_count, [corpus]).items():
        memory = f"{metrics['memory']:.0f} MB" if metrics["memory"] else "not measured"
        row_microseconds = 1e6 * metrics["seconds"] / (SHARD_COUNT * SAMPLES_PER_SHARD)
        table_rows.append([name, f"{metrics['seconds']:.2f} s", f"{row_microseconds:.3f} µs", memory])
    print_table(["", "time", "per sample", "private memory"], table_rows)


@corpora.cache_on_disk("synthetic_index_with_columns")
def build_synthetic_index(directory: Path) -> None:
    write_synthetic_index(directory, SHARD_COUNT, seed=1)


def write_synthetic_index(directory: Path, shard_count: int, seed: int) -> None:
    """Write the tables, the column files and the manifest of a corpus, without its rows and audio."""
    store = open_store(directory)
    manifest = write_tables(store, _generate_shard_summaries(shard_count, seed))
    segments = list_segments(CorpusIndex(store, memory_map=False, manifest=manifest))
    seeds = cycle(range(DISTINCT_SEGMENT_COUNT))
    files = [
        write_column_file(segment, _generate_column_file(len(segment.row_ids), next(seeds))) for segment in segments
    ]
    replace(manifest, column_files=files).write(store)


@cache
def _generate_column_file(row_count: int, seed: int) -> bytes:
    rng = np.random.default_rng(seed)
    fields = {"wer": rng.random(row_count), "lang": rng.choice(LANGUAGES, row_count)}
    return encode_column_file({f"field/{name}": Values.from_list(items.tolist()) for name, items in fields.items()})


def _generate_shard_summaries(shard_count: int, seed: int) -> Iterator[ShardSummary]:
    frame_counts = corpora.to_frame_counts(corpora.load_durations("long"))
    rng = np.random.default_rng(seed)
    page_starts = range(0, SAMPLES_PER_SHARD, ROWS_PER_PAGE)
    audio_counts = {
        "formats": {"flac": SAMPLES_PER_SHARD},
        "sample_rates": {str(SAMPLE_RATE): SAMPLES_PER_SHARD},
        "channels": {"1": SAMPLES_PER_SHARD},
    }
    for shard_id in range(shard_count):
        yield ShardSummary(
            shard_id=shard_id,
            sample_count=SAMPLES_PER_SHARD,
            checksum=f"{seed:08x}{shard_id:08x}",
            size_bytes=SHARD_BYTES,
            rows_size_bytes=ROW_BYTES * SAMPLES_PER_SHARD,
            pages=[(first_row, ROW_BYTES * first_row, ROW_BYTES * ROWS_PER_PAGE, "") for first_row in page_starts],
            frame_counts={"audio": rng.choice(frame_counts, SAMPLES_PER_SHARD).tolist()},
            sample_rates={"audio": [SAMPLE_RATE] * SAMPLES_PER_SHARD},
            counts={"fields": dict.fromkeys(["wer", "lang"], SAMPLES_PER_SHARD), "media": {"audio": audio_counts}},
        )


def measure_first_step(corpus: Path, state: SamplerState, world_size: int, **options: Any) -> Metrics:
    """Time opening `corpus` and planning the step that follows `state`."""
    start_time = time.perf_counter()
    next(_iterate_batches(corpus, state, world_size, **options))
    return {"seconds": time.perf_counter() - start_time}


def measure_len(corpus: Path) -> Metrics:
    start_time = time.perf_counter()
    len(Dataset(corpus, batch_duration=BATCH_SECONDS, rank=RANK, world_size=WORLD_SIZE))
    return {"seconds": time.perf_counter() - start_time}


def measure_scan(corpus: Path, **options: Any) -> Metrics:
    """Time the first step with an empty node cache, so that the scan is included."""
    with tempfile.TemporaryDirectory() as cache_directory:
        remote = RemoteOptions(cache_dir=cache_directory)
        return measure_first_step(corpus, SamplerState(0), WORLD_SIZE, remote=remote, **options)


def measure_info_command(corpus: Path) -> Metrics:
    """Time `shardio info`. Its memory is not measured: the process is smaller than the harness's baseline."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "shardio", "info", corpus], check=True, capture_output=True)
    return {"seconds": time.perf_counter() - start_time, "memory": 0}


def _compute_resume_state(corpus: Path) -> SamplerState:
    """Return a state that is late in an epoch, and in the middle of a shuffle buffer."""
    batches = _iterate_batches(corpus, RESUME_BUFFER_STATE, WORLD_SIZE)
    return next(islice(batches, RESUME_STEP_INDEX, None)).next_state


def _iterate_batches(corpus: Path, state: SamplerState, world_size: int, **options: Any) -> Iterator[SampledBatch]:
    sampler = Dataset(corpus, batch_duration=BATCH_SECONDS, **options).index.create_sampler(world_size)
    return sampler.iterate_batches(sampler.build_cursor(state), RANK)
