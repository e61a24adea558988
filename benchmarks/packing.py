"""The time to pack FLAC with shardio and with Lhotse on the same cores, and how it scales with the sample count."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import soundfile

from benchmarks import corpora
from benchmarks.harness import SAMPLE_RATE, Metrics, compare_jobs, print_table
from benchmarks.peers.shared_stages import Row
from shardio.concurrency import get_cpu_count

LHOTSE_FORMATS = ("flac", "original")
SCALING_SAMPLE_COUNTS = (100_000, 1_000_000)
CLIP_COUNT = 1000
CLIP_FRAME_COUNT = 800

# A child inherits its parent's peak RSS, so the command runs under this small process, which prints the peak in KiB.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def main(round_count: int) -> None:
    print_table(["15 hours of FLAC", "shardio pack", "Lhotse to_shar", "speedup"], _compare_with_lhotse(round_count))
    print_table(["50 ms samples", "time", "per sample", "peak memory of the largest process"], _measure_scaling())


def measure_shardio_pack(manifest_path: Path) -> Metrics:
    """Time the `shardio pack` command, including its startup, validation and fsync."""
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as output_directory:
        pack_command = [sys.executable, "-m", "shardio", "pack", manifest_path, output_directory]
        command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *pack_command]
        start_time = time.perf_counter()
        process = subprocess.run(command, check=True, capture_output=True)
        elapsed_seconds = time.perf_counter() - start_time
    return {"seconds": elapsed_seconds, "peak_bytes": 1024 * int(process.stdout.split()[-1])}


def measure_lhotse_pack(rows: list[Row], audio_format: str) -> Metrics:
    """Time only the call of `to_shar`, without importing Lhotse and creating the cuts."""
    cuts = corpora.create_cut_set(rows)
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as output_directory:
        start_time = time.perf_counter()
        cuts.to_shar(
            output_directory,
            {"recording": audio_format},
            shard_size=corpora.compute_peer_shard_size(rows),
            num_jobs=get_cpu_count(),
            create_index=False,
        )
        return {"seconds": time.perf_counter() - start_time}


def _compare_with_lhotse(round_count: int) -> Iterator[list[str]]:
    for distribution in ("long", "short"):
        source_directory = corpora.build_source_files(distribution, "flac")
        rows = corpora.load_rows(distribution, "flac")
        jobs = {"shardio": partial(measure_shardio_pack, source_directory / "all.jsonl")}
        for audio_format in LHOTSE_FORMATS:
            jobs[audio_format] = partial(measure_lhotse_pack, rows, audio_format)
        results = compare_jobs(jobs, round_count, [source_directory])
        shardio_seconds = results["shardio"]["seconds"]
        lhotse_seconds = min(results[audio_format]["seconds"] for audio_format in LHOTSE_FORMATS)
        yield [
            distribution,
            f"{shardio_seconds:.1f} s",
            f"{lhotse_seconds:.1f} s",
            f"{lhotse_seconds / shardio_seconds:.1f}",
        ]


def _measure_scaling() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as directory:
        clips = corpora.load_speech()[: CLIP_COUNT * CLIP_FRAME_COUNT].reshape(CLIP_COUNT, CLIP_FRAME_COUNT)
        for index, clip in enumerate(clips):
            soundfile.write(f"{directory}/{index}.wav", clip, SAMPLE_RATE)
        for sample_count in SCALING_SAMPLE_COUNTS:
            rows = [
                {"key": f"utt-{index}", "audio_filepath": f"{index % CLIP_COUNT}.wav", "text": "a word"}
                for index in range(sample_count)
            ]
            manifest_path = corpora.write_manifest(Path(directory, "clips.jsonl"), rows)
            os.sync()
            metrics = measure_shardio_pack(manifest_path)
            yield [
                f"{sample_count:,}",
                f"{metrics['seconds']:.1f} s",
                f"{metrics['seconds'] / sample_count * 1e6:.0f} µs",
                f"{metrics['peak_bytes'] / 1e6:.0f} MB",
            ]
