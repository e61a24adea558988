"""The run time and peak memory of `shardio export` in each format, at a base size and ten times it."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.corpora import DATA_DIRECTORY, cache_on_disk, run_cli
from benchmarks.harness import Metrics, print_table
from benchmarks.operations import measure_command
from benchmarks.subcommands import SIZE_FACTOR, build_manifests

FORMATS = ("lhotse", "nemo", "parquet", "webdataset")
BASE_SAMPLE_COUNT = 4000
BASE_MEMORY_LIMIT_BYTES = 500e6
MEMORY_LIMIT_BYTES_PER_SAMPLE = 50


def main(round_count: int, base_sample_count: int = BASE_SAMPLE_COUNT) -> None:
    table_rows = []
    for sample_count in (base_sample_count, SIZE_FACTOR * base_sample_count):
        corpus = build_corpus(sample_count)
        limit_bytes = BASE_MEMORY_LIMIT_BYTES + MEMORY_LIMIT_BYTES_PER_SAMPLE * sample_count
        for format in FORMATS:
            rounds = [measure_export(corpus, format) for _ in range(round_count)]
            seconds = statistics.median(metrics["seconds"] for metrics in rounds)
            memory_cells = [f"{max(metrics['memory'] for metrics in rounds):.0f}", f"{limit_bytes / 1e6:.0f}"]
            table_rows.append([format, f"{sample_count:,}", f"{seconds:.1f}", *memory_cells])
    print_table(["format", "half-second clips", "seconds", "peak private MB", "limit, MB"], table_rows)


def measure_export(corpus: Path, format: str) -> Metrics:
    """Return the seconds and the peak private megabytes of one command. Both include its imports."""
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory:
        return measure_command(sys.executable, "-m", "shardio", "export", corpus, directory, "--format", format)


@cache_on_disk("export_source")
def build_corpus(directory: Path, sample_count: int) -> None:
    """Pack `sample_count` clips, and annotate each with a score."""
    manifest_directory = build_manifests(sample_count, 0)
    run_cli("pack", manifest_directory / "all.jsonl", directory)
    run_cli("annotate", directory, manifest_directory / "scores.jsonl")
