"""The speed of an epoch, relative to its upper bound: decoding and resampling with no other work."""

import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import corpora, loaders
from benchmarks.harness import SAMPLE_RATE, Metrics, compare_jobs, measure_epoch, print_table
from shardio.audio.decode import compute_resampled_length, decode_into
from shardio.concurrency import get_cpu_count
from shardio.corpus.index import CorpusIndex
from shardio.format.media import MEDIA_KEY
from shardio.storage import open_store

COPY_COUNTS = {"flac": 1, "wav": 1, "mp3": 10, "opus": 10, "opus48": 10}
"""By codec."""
SETUP_SECONDS = 3
"""The time that the processes get to read their files, after which they start decoding simultaneously."""


def main(round_count: int) -> None:
    print_table(["audio s/s", "shardio", "decoding only", "ratio"], _compare_codecs(round_count))


def _compare_codecs(round_count: int) -> Iterator[list[str]]:
    for codec, copy_count in COPY_COUNTS.items():
        for distribution in ("long", "short"):
            corpus = corpora.build_shardio_corpus(distribution, codec, copy_count)
            jobs = {
                "epoch": partial(measure_epoch, loaders.create_thread_loader, corpus),
                "decoding": partial(measure_decoding, corpus),
            }
            results = compare_jobs(jobs, round_count, [corpus])
            epoch_speed = results["epoch"]["speed"]
            decoding_speed = results["decoding"]["speed"]
            yield [
                f"{codec}, {distribution}",
                f"{epoch_speed:,.0f}",
                f"{decoding_speed:,.0f}",
                f"{epoch_speed / decoding_speed:.0%}",
            ]


def measure_decoding(corpus: Path) -> Metrics:
    """Run one process per core, which decodes and resamples bytes from memory into one reused buffer."""
    process_count = get_cpu_count()
    with ProcessPoolExecutor(process_count) as executor:
        start_timestamp = time.time() + SETUP_SECONDS
        decode_partition = partial(_decode_partition, corpus, process_count, start_timestamp)
        return {"speed": sum(executor.map(decode_partition, range(process_count)))}


def _decode_partition(corpus: Path, partition_count: int, start_timestamp: float, partition_index: int) -> float:
    """Decode every `partition_count`-th sample, and return the speed in audio seconds per second."""
    rows = list(CorpusIndex(open_store(corpus)).iterate_rows())[partition_index::partition_count]
    payloads = [Path(row["audio_filepath"]).read_bytes() for row in rows]
    entries = [row[MEDIA_KEY]["audio"] for row in rows]
    frame_counts = [entry["frames"] for entry in entries]
    output_lengths = [compute_resampled_length(entry["frames"], entry["sample_rate"], SAMPLE_RATE) for entry in entries]
    out = np.ones((max(output_lengths), 1), np.float32)

    time.sleep(max(0, start_timestamp - time.time()))
    start_time = time.perf_counter()
    for payload, frame_count, output_length in zip(payloads, frame_counts, output_lengths, strict=True):
        decode_into(out[:output_length], payload, frame_count, SAMPLE_RATE, "average")
    return sum(output_lengths) / SAMPLE_RATE / (time.perf_counter() - start_time)
