"""Processes append to and annotate one corpus concurrently, on disk and on MinIO, while they are stalled and killed.

An operation that reports success must be in the corpus. Any other must be there completely or not at all. A reader
reads the corpus throughout.
"""

import itertools
import logging
import os
import random
import signal
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np

import shardio
from benchmarks.harness import print_table
from benchmarks.stress.processes import PROCESS_CONTEXT
from tests.support.servers import Minio

SAMPLE_RATE = 8000
SAMPLES_PER_APPEND = 12
ANNOTATED_KEYS = [f"base-{index}" for index in range(SAMPLES_PER_APPEND)]
WRITER_KINDS = ("append", "append", "annotate", "annotate")
MAX_STALL_SECONDS = 15
COLUMNS = ["appends", "annotations", "conflicts", "kills", "stalls", "reads", "lost", "partial", "repeated", "corrupt"]


def append_samples(url: str, storage_options: dict | None, name: str, append: bool = True) -> None:
    rng = np.random.default_rng(0)
    with shardio.Writer(url, append=append, shard_size="100kB", storage_options=storage_options) as writer:
        for index in range(SAMPLES_PER_APPEND):
            writer.write(f"{name}-{index}", rng.integers(-99, 99, SAMPLE_RATE, np.int16), sample_rate=SAMPLE_RATE)


def annotate_samples(url: str, storage_options: dict | None, name: str) -> None:
    shardio.annotate(url, {key: {name: 1} for key in ANNOTATED_KEYS}, storage_options=storage_options)


def run_writer(kind: str, url: str, storage_options: dict | None, ledger_path: Path) -> None:
    """Run operations until the process is killed, and append the outcome of each to `ledger_path`."""
    logging.disable(logging.WARNING)  # Each append beside another writer logs one.
    operation = append_samples if kind == "append" else annotate_samples
    for index in itertools.count():
        name = f"{kind}_{os.getpid()}_{index}"
        try:
            operation(url, storage_options, name)
            outcome = "committed"
        except shardio.CorpusError as error:
            if isinstance(error, shardio.CorruptIndexError | shardio.CorruptShardError):
                raise
            outcome = "conflict"
        with ledger_path.open("a") as ledger:
            ledger.write(f"{outcome} {name}\n")
        time.sleep(random.uniform(0, 1))


def read_corpus(url: str, storage_options: dict | None) -> list[dict]:
    return list(shardio.Corpus(url, storage_options=storage_options, remote=shardio.RemoteOptions(cache_size=0)))


def disrupt_writers(url: str, storage_options: dict | None, ledger_path: Path, seconds: float, seed: int) -> Counter:
    """Keep one process of each of `WRITER_KINDS` running for `seconds`, and return the event counts."""

    def start_writer(kind: str) -> BaseProcess:
        process = PROCESS_CONTEXT.Process(target=run_writer, args=(kind, url, storage_options, ledger_path))
        process.start()
        return process

    rng = random.Random(seed)
    counts = Counter()
    processes = list(map(start_writer, WRITER_KINDS))
    resume_times = [0.0] * len(processes)
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            time.sleep(rng.uniform(0, 1))
            for process, resume_time in zip(processes, resume_times, strict=True):
                assert process.is_alive(), f"a writer exited with code {process.exitcode}"
                if resume_time < time.monotonic():
                    os.kill(process.pid, signal.SIGCONT)
            index = rng.randrange(len(processes))
            action = rng.choices(["kills", "stalls", "reads"], weights=[4, 1, 3])[0]
            counts[action] += 1
            if action == "kills":
                processes[index].kill()
                processes[index].join()
                processes[index] = start_writer(WRITER_KINDS[index])
            elif action == "stalls":
                os.kill(processes[index].pid, signal.SIGSTOP)
                resume_times[index] = time.monotonic() + rng.uniform(0, MAX_STALL_SECONDS)
            else:
                read_corpus(url, storage_options)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return counts


def audit_corpus(url: str, storage_options: dict | None, ledger_path: Path) -> dict[str, int]:
    entries = [line.split() for line in ledger_path.read_text().splitlines()]
    committed = [name for outcome, name in entries if outcome == "committed"]
    samples = read_corpus(url, storage_options)
    keys = [sample["key"] for sample in samples]
    sample_counts = Counter(key.rpartition("-")[0] for key in keys)
    sample_counts.update(name for sample in samples for name in sample if name.startswith("annotate_"))
    return {
        "appends": sum(name.startswith("append") for name in committed),
        "annotations": sum(name.startswith("annotate") for name in committed),
        "conflicts": len(entries) - len(committed),
        "lost": sum(name not in sample_counts for name in committed),
        "partial": sum(count != SAMPLES_PER_APPEND for count in sample_counts.values()),
        "repeated": len(keys) - len(set(keys)),
        "corrupt": len(shardio.verify(url, storage_options=storage_options).corruptions),
    }


def main(directory: Path, seconds: float, seed: int) -> list[str]:
    totals = {}
    with Minio(directory) as minio:
        stores = {"disk": (str(directory / "corpus"), None), "MinIO": ("s3://corpora/corpus", minio.options)}
        for name, (url, storage_options) in stores.items():
            ledger_path = directory / f"{name}.txt"
            append_samples(url, storage_options, "base", append=False)
            totals[name] = disrupt_writers(url, storage_options, ledger_path, seconds / len(stores), seed)
            totals[name].update(audit_corpus(url, storage_options, ledger_path))
    print_table(["store", *COLUMNS], ([name, *(f"{totals[name][key]:,}" for key in COLUMNS)] for name in totals))
    return [f"{name}: {totals[name][key]} {key}" for name in totals for key in COLUMNS[-4:] if totals[name][key]]
