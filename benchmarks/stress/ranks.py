"""Ranks train from MinIO on an augmented mix, with kills, changes of world size and storage faults.

The parent process simulates the collective operations: it waits for all ranks at each step, and records the samples
that each checkpoint covers. The last third of the test is one uninterrupted run, in which resource usage must not grow.
"""

import os
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import s3fs

import shardio
from benchmarks.harness import SAMPLE_RATE, print_table
from benchmarks.stress.processes import StepReport, receive_reports, start_ranks
from shardio.storage.cache_directory import create_private_directory, lock_file
from shardio.transforms import AddNoise, Reverb, Speed
from tests.support.servers import TRANSIENT_FAULTS, FaultyServer, Minio, get_s3_options

SAMPLE_COUNTS = {"large": 3000, "medium": 700, "small": 60, "noise": 30}
SOURCE_WEIGHTS = {"large": 5, "medium": 3, "small": 2}
EPOCH_SIZE = 1000
CACHE_BYTES = 60_000_000
MEAN_STEP_SECONDS = 0.03
STORE_DOWNTIME_SECONDS = 3
CHECKPOINT_PROBABILITY = 0.2
REQUEST_FAULT_RATE = 0.01
MAX_USAGE_GROWTH = {
    "private MB": 30,
    "threads": 15,
    "sockets": 25,
    "other descriptors": 3,
    "mapped files": 2,
    "cache MB": 6,
}
"""The allowed increase of each median during the last run. Pools and the allocator retain their peak size."""


def create_dataset(root_url: str, **settings: object) -> shardio.Dataset:
    sources = [shardio.Source(f"{root_url}/{name}", weight=weight) for name, weight in SOURCE_WEIGHTS.items()]
    mix = shardio.Mix(sources, epoch_size=EPOCH_SIZE)
    transforms = [Speed(), AddNoise(source=f"{root_url}/noise"), Reverb()]
    return shardio.Dataset(mix, transforms=transforms, shuffle_buffer_size=150, **settings)


def create_loader(**settings: object) -> shardio.Loader:
    return shardio.Loader(create_dataset("s3://corpora", **settings))


class Coordinator:
    """Starts, synchronizes and kills the ranks, and keeps their checkpoint.

    Attributes:
        checkpoint: The last saved loader state.
        consumed_keys: For each epoch, how often each key occurred in the steps up to `checkpoint`.
    """

    def __init__(self, directory: Path, store_port: int, seed: int) -> None:
        self._rng = random.Random(seed)
        self._cache_root = directory / "cache"
        remote = shardio.RemoteOptions(cache_dir=self._cache_root, cache_size=CACHE_BYTES, timeout_seconds=2)
        self._storage_settings = {"storage_options": get_s3_options(store_port), "remote": remote}
        self.checkpoint: dict | None = None
        self.consumed_keys: dict[int, Counter] = defaultdict(Counter)
        self.kill_count = 0
        self.store_restart_count = 0
        self.step_count = 0

    def run_with_random_kills(self, total_seconds: float) -> None:
        """For `total_seconds`, start runs of random duration and world size."""
        deadline = time.monotonic() + total_seconds
        while time.monotonic() < deadline:
            self.run_ranks(run_seconds=self._rng.uniform(2, 30), world_size=self._rng.randint(1, 4))

    def run_ranks(self, run_seconds: float, world_size: int) -> np.ndarray:
        """Resume from the checkpoint, and kill all ranks after `run_seconds`.

        Returns:
            The resource usage, with one row per step and one column per key of `MAX_USAGE_GROWTH`.
        """
        unsaved_reports = []
        usage = []
        settings = {**self._storage_settings, "world_size": world_size, "batch_duration": self._rng.choice([8, 20, 45])}
        with start_ranks(create_loader, settings, self.checkpoint) as (pids, connections):
            deadline = time.monotonic() + run_seconds
            while time.monotonic() < deadline:
                unsaved_reports += receive_reports(connections)
                if self._rng.random() < CHECKPOINT_PROBABILITY:
                    self._save_checkpoint(unsaved_reports)
                    unsaved_reports.clear()
                max_rank_usage = np.max([measure_process_usage(pid) for pid in pids], axis=0)
                usage.append([*max_rank_usage, self._measure_cache_megabytes()])
                for connection in connections:
                    connection.send(None)
                time.sleep(self._rng.uniform(0, 2 * MEAN_STEP_SECONDS))
                self.step_count += 1
        self.kill_count += 1
        return np.array(usage)

    def restart_store_periodically(self, minio: Minio, mean_interval_seconds: float, stop: threading.Event) -> None:
        while not stop.wait(self._rng.uniform(0.5, 1.5) * mean_interval_seconds):
            minio.kill()
            time.sleep(STORE_DOWNTIME_SECONDS)
            minio.start()
            self.store_restart_count += 1

    def _save_checkpoint(self, reports: list[StepReport]) -> None:
        for report in reports:
            self.consumed_keys[report.epoch].update(report.keys)
        self.checkpoint = reports[-1].state

    def _measure_cache_megabytes(self) -> float:
        directory = create_private_directory(self._cache_root, "spans")
        with lock_file(directory / "usage"):  # While this lock is held, no cache file grows or is evicted.
            cache_bytes = sum(path.stat().st_size for path in directory.glob("*-*"))
        assert cache_bytes <= CACHE_BYTES, f"the cache has {cache_bytes:,} bytes, but cache_size={CACHE_BYTES:,}"
        return cache_bytes / 1e6


def measure_process_usage(pid: int) -> list[float]:
    """Return the private megabytes of `pid`, and its counts of threads, sockets, other descriptors and mapped files."""
    process = psutil.Process(pid)
    memory = process.memory_info()
    descriptor_targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            descriptor_targets.append(os.readlink(link))
    socket_count = sum(target.startswith("socket:") for target in descriptor_targets)
    mapped_file_count = sum("/" in line for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return [
        (memory.rss - memory.shared) / 1e6,
        process.num_threads(),
        socket_count,
        len(descriptor_targets) - socket_count,
        mapped_file_count,
    ]


def write_corpora(directory: Path, rng: np.random.Generator) -> None:
    for name, sample_count in SAMPLE_COUNTS.items():
        codec = "wav" if name == "medium" else "flac"
        with shardio.Writer(directory / name, shard_size="8MB", codec=codec) as writer:
            for index in range(sample_count):
                frame_count = rng.integers(SAMPLE_RATE // 2, 3 * SAMPLE_RATE)
                audio = rng.integers(-2000, 2000, frame_count, np.int16)
                writer.write(f"{name}-{index}", audio, sample_rate=SAMPLE_RATE)


def audit_samples(coordinator: Coordinator, local_directory: Path) -> dict[str, int]:
    """Compare the consumed keys with those of an uninterrupted run on one rank, and return the counts."""
    reference = create_dataset(str(local_directory), batch_size=500, fields=shardio.Fields(metadata_only=True))
    current_epoch = coordinator.checkpoint["epoch"]
    lost_count = 0
    repeated_count = 0
    for epoch in range(current_epoch + 1):
        reference.set_epoch(epoch)
        expected_keys = Counter(key for batch in reference for key in batch["key"])
        assert expected_keys.total() == EPOCH_SIZE
        consumed_keys = coordinator.consumed_keys[epoch]
        repeated_count += (consumed_keys - expected_keys).total()
        if epoch < current_epoch:  # The current epoch's missing samples are still pending.
            lost_count += (expected_keys - consumed_keys).total()
    return {
        "epochs": current_epoch,
        "samples": sum(keys.total() for keys in coordinator.consumed_keys.values()),
        "lost": lost_count,
        "repeated": repeated_count,
    }


def find_failures(counts: dict[str, int], early_usage: np.ndarray, late_usage: np.ndarray) -> Iterator[str]:
    for name, count in counts.items():
        if name in ("lost", "repeated"):
            if count:
                yield f"{count:,} samples were {name}"
        elif not count:
            yield f"the count of {name} is 0. Increase --minutes"
    for (name, max_growth), early, late in zip(MAX_USAGE_GROWTH.items(), early_usage, late_usage, strict=True):
        if late > early + max_growth:
            yield f"{name} increased from {early:.0f} to {late:.0f}, by more than the allowed {max_growth}"


def run_stress_test(directory: Path, seconds: float, seed: int) -> tuple[dict[str, int], np.ndarray]:
    """Return the event counts of the test, and the resource usage at each step of its last run."""
    local_directory = directory / "local"
    last_run_seconds = seconds / 3
    restart_interval_seconds = max(30, last_run_seconds / 5)
    with Minio(directory) as minio:
        write_corpora(local_directory, np.random.default_rng(seed))
        for corpus in local_directory.iterdir():
            s3fs.S3FileSystem(**minio.options).put(str(corpus), f"corpora/{corpus.name}", recursive=True)
        with FaultyServer(upstream_port=minio.port) as proxy, ThreadPoolExecutor(1) as executor:
            proxy.faults = TRANSIENT_FAULTS
            proxy.fault_rate = REQUEST_FAULT_RATE
            coordinator = Coordinator(directory, proxy.port, seed)
            stop = threading.Event()
            restarts = executor.submit(coordinator.restart_store_periodically, minio, restart_interval_seconds, stop)
            try:
                coordinator.run_with_random_kills(2 * last_run_seconds)
                usage = coordinator.run_ranks(last_run_seconds, world_size=2)
            finally:
                stop.set()
            restarts.result()
    counts = {
        "kills": coordinator.kill_count,
        "store restarts": coordinator.store_restart_count,
        "failed requests": len(proxy.injected_faults),
        "steps": coordinator.step_count,
        **audit_samples(coordinator, local_directory),
    }
    return counts, usage


def main(directory: Path, seconds: float, seed: int) -> list[str]:
    counts, usage = run_stress_test(directory, seconds, seed)
    quarters = np.array_split(usage, 4)
    early_usage = np.median(quarters[1], axis=0)
    late_usage = np.median(quarters[3], axis=0)
    usage_by_label = {
        "second quarter, median": early_usage,
        "last quarter, median": late_usage,
        "maximum": usage.max(axis=0),
    }
    print_table(counts, [[f"{count:,}" for count in counts.values()]])
    print_table(
        ["per rank, in the last run", *MAX_USAGE_GROWTH],
        ([label, *(f"{value:.0f}" for value in values)] for label, values in usage_by_label.items()),
    )
    return list(find_failures(counts, early_usage, late_usage))
