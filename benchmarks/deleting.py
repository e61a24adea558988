"""The time and memory of `delete`, for a selection that affects every shard."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import shardio
from benchmarks import corpora
from benchmarks.harness import Metrics, compare_jobs, print_table

COPY_COUNTS = (1, 10)


def main(round_count: int) -> None:
    rows = []
    for copy_count in COPY_COUNTS:
        directory = corpora.build_shardio_corpus("short", "flac", copy_count)
        metrics = compare_jobs({"delete": partial(measure_delete, directory)}, round_count, [directory])["delete"]
        memory_limit = 500 + 50 * metrics["samples"] / 1e6
        counts = [f"{metrics[name]:,.0f}" for name in ("samples", "deleted", "shards")]
        rows.append([*counts, f"{metrics['seconds']:.1f}", f"{metrics['memory']:.0f}", f"{memory_limit:.0f}"])
    print_table(["samples", "deleted", "rewritten shards", "seconds", "memory, MB", "limit, MB"], rows)


def measure_delete(directory: Path) -> Metrics:
    """Delete every hundredth sample from a hard-linked copy of the corpus in `directory`."""
    with tempfile.TemporaryDirectory(dir=directory.parent) as scratch_directory:
        corpus = shutil.copytree(directory, Path(scratch_directory, "corpus"), copy_function=os.link)
        keys = shardio.Corpus(corpus).to_arrow(["key"])["key"][::100].to_pylist()
        start_time = time.perf_counter()
        # The input repeats its recordings, so other samples have the same audio.
        report = shardio.delete(corpus, keys=keys, allow_remaining_audio=True)
        return {
            "seconds": time.perf_counter() - start_time,
            "samples": report.deleted + report.remaining,
            "deleted": report.deleted,
            "shards": report.rewritten_shards,
        }
