"""Corpus operations: merge and subset against `cp -r`, and `split --index-only`, with their peak memory."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil

import shardio
from benchmarks import corpora
from benchmarks.harness import SAMPLE_RATE, Metrics, compute_medians, print_table, read_private_bytes
from shardio.audio.convert import Conversion, encode_audio_array
from shardio.corpus.transaction import WriteTransaction
from shardio.format.layout import MAX_SHARD_SAMPLES
from shardio.storage import open_store

MERGE_CASES = (("long", 1), ("short", 1), ("short", 10))
"""The distribution and the number of copies of 15 hours of FLAC. Ten copies need 10.5 GB of free disk space.

Only the distribution with more samples per byte, which is the slower one, is measured at that size.
"""
SPLIT_SAMPLE_COUNTS = (100_000, 1_000_000)
SPEAKER_COUNT = 2000
_MEMORY_POLL_SECONDS = 0.1
_SHARDIO = (sys.executable, "-m", "shardio")


def main(round_count: int) -> None:
    header = ["FLAC", "operation", "time", "`cp -r`", "`cp -r` and `sync`", "speed over each", "peak memory"]
    print_table(header, _compare_with_copy(round_count))
    print_table(["samples", "`split --index-only`", "time", "peak memory"], _measure_splits())


def measure_command(*command: object) -> Metrics:
    """Return the seconds of `command` with its startup, and the peak private megabytes of all of its processes."""
    os.sync()
    peak_bytes = 0
    start_time = time.perf_counter()
    arguments = list(map(str, command))
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL) as process, ThreadPoolExecutor(1) as pool:
        # A blocking wait in a thread, because polling would round the time up.
        exit_future = pool.submit(lambda: (process.wait(), time.perf_counter()))
        while not wait([exit_future], _MEMORY_POLL_SECONDS).done:
            peak_bytes = max(peak_bytes, _sum_private_bytes(process))
    status, end_time = exit_future.result()
    if status:
        raise subprocess.CalledProcessError(status, arguments)
    seconds = end_time - start_time
    return {"seconds": seconds, "memory": peak_bytes / 1e6}


@corpora.cache_on_disk("speakers")
def build_speaker_corpus(directory: Path, sample_count: int) -> None:
    """Write samples that all have one 10 ms clip. `Writer` would take minutes to probe it a million times."""
    clip = encode_audio_array(np.zeros(SAMPLE_RATE // 100, np.int16), SAMPLE_RATE, Conversion())
    transaction = WriteTransaction.begin(open_store(directory), "create")
    transaction.register_input("benchmark")
    first_rows = range(0, sample_count, MAX_SHARD_SAMPLES)
    for shard_id, first_row in enumerate(first_rows):
        with transaction.shards.write_shard(shard_id, "benchmark", {}) as writer:
            for row_id in range(first_row, min(first_row + MAX_SHARD_SAMPLES, sample_count)):
                fields = {"text": f"the words of transcript {row_id}", "speaker": f"s{row_id % SPEAKER_COUNT}"}
                writer.add_sample(f"utt-{row_id}", {"audio": clip}, fields)
    transaction.commit(dict.fromkeys(range(len(first_rows)), "benchmark"))
    for path in directory.glob("*.tar"):  # An index-only split reads none, and the merges need their 2.5 GB.
        path.unlink()


def _compare_with_copy(round_count: int) -> Iterator[list[str]]:
    for distribution, copy_count in MERGE_CASES:
        corpus = corpora.build_shardio_corpus(distribution, "flac", 1)
        median_seconds = np.median(shardio.Corpus(corpus).to_arrow(["duration"])["duration"])
        with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as directory:
            # Hard links: both tools then read from the page cache at either size.
            sources = [Path(directory, f"source-{index}") for index in range(copy_count)]
            for source in sources:
                shutil.copytree(corpus, source, copy_function=os.link)
            rounds = range(round_count if copy_count == 1 else 1)
            where = f"duration <= {median_seconds}"
            results = compute_medians([_measure_round(sources, Path(directory, "out"), where) for _ in rounds])
        for operation in ("merge", "subset"):
            metrics = results[operation]
            copy_seconds = [results[name]["seconds"] * metrics["fraction"] for name in ("cp", "cp and sync")]
            yield [
                f"{distribution}, {corpora.FILE_FORMATS['flac'].hours * copy_count:g} hours",
                operation,
                f"{metrics['seconds']:.1f} s",
                *(f"{seconds:.1f} s" for seconds in copy_seconds),
                ", ".join(f"{seconds / metrics['seconds']:.2f}" for seconds in copy_seconds),
                f"{metrics['memory']:.0f} MB",
            ]


def _measure_round(sources: Sequence[Path], output: Path, where: str) -> dict[str, Metrics]:
    """`pack` syncs its output and `cp` does not. "fraction" scales the time of `cp` to the bytes that `pack` wrote."""
    output.mkdir()
    subprocess.run(["cat", *sources[0].glob("*.tar")], stdout=subprocess.DEVNULL, check=True)
    results = {"cp": measure_command("cp", "-r", "--reflink=never", *sources, output)}
    start_time = time.perf_counter()
    os.sync()
    results["cp and sync"] = {"seconds": results["cp"]["seconds"] + time.perf_counter() - start_time}
    source_bytes = sum(map(_count_tar_bytes, sources))
    for operation, options in (("merge", ()), ("subset", ("--where", where))):
        shutil.rmtree(output)
        results[operation] = measure_command(*_SHARDIO, "pack", *sources, output, "--prefix-keys", *options)
        results[operation]["fraction"] = _count_tar_bytes(output) / source_bytes
    shutil.rmtree(output)
    return results


def _measure_splits() -> Iterator[list[str]]:
    for sample_count in SPLIT_SAMPLE_COUNTS:
        corpus = build_speaker_corpus(sample_count)
        for label, options in (("by sample", ()), ("by speaker", ("--by", "speaker"))):
            with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as output:
                arguments = ("--into", "train=90,dev=5,test=5", "--index-only", *options)
                metrics = measure_command(*_SHARDIO, "split", corpus, output, *arguments)
            yield [f"{sample_count:,}", label, f"{metrics['seconds']:.1f} s", f"{metrics['memory']:.0f} MB"]


def _count_tar_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("*.tar"))


def _sum_private_bytes(process: psutil.Process) -> int:
    try:
        return sum(read_private_bytes(member.pid) for member in (process, *process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0
