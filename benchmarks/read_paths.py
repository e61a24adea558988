"""Each shardio loader against the fastest peer: on each input, from disk and from an object store, at two sizes.

At the base size, each peer runs with each of `PEER_WORKER_COUNTS`. At ten times that size, it runs with the fastest.
Only the `FINALIST_COUNT` fastest peer configurations of the first round run in the later rounds.
`$SHARDIO_BENCHMARK_INPUTS` selects cases: it is a regular expression that is searched for in "STORAGE: INPUT".
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import chart, loaders, peers
from benchmarks.corpora import DATA_DIRECTORY
from benchmarks.harness import PEER_WORKER_COUNTS, Job, Metrics, compute_medians, measure_epoch, print_table, run_job
from benchmarks.inputs import INPUTS, InputSpec
from benchmarks.object_store import run_with_cold_cache, serve_object_store

LOADER_FACTORIES = {
    "threads": loaders.create_thread_loader,
    "processes": loaders.create_process_loader,
    "DataLoader": loaders.create_data_loader,
    "StatefulDataLoader": loaders.create_stateful_data_loader,
    "Lightning": loaders.run_lightning_epoch,
}
LOADERS_BY_STORAGE = {"disk": list(LOADER_FACTORIES), "store": ["threads", "processes"]}
SIZE_FACTORS = (1, 10)
FINALIST_COUNT = 2
DURATION_TOLERANCE = 0.001
"""The relative difference between the duration of a corpus and of its epoch that counts as rounding."""


class PeerConfig(NamedTuple):
    name: str
    worker_count: int


class WarmJob(NamedTuple):
    job: Job
    warm_directory: Path
    """Read into the page cache before the job runs."""


class ComparisonResult(NamedTuple):
    """The metrics for one input at one size. `paths.json` stores it as a list."""

    loader_metrics: dict[str, Metrics]
    """By the name of the shardio loader."""
    peer_metrics: dict[str, Metrics]
    """By the name of the peer, fastest first. "workers" is the peer's fastest worker count."""

    def get_tuned_peer_configs(self) -> list[PeerConfig]:
        return [PeerConfig(name, metrics["workers"]) for name, metrics in self.peer_metrics.items()]

    def get_fastest_peer(self) -> str:
        return next(iter(self.peer_metrics))

    def get_fastest_peer_speed(self) -> float:
        return self.peer_metrics[self.get_fastest_peer()]["speed"]

    def compute_speedup(self, loader_name: str) -> float:
        return self.loader_metrics[loader_name]["speed"] / self.get_fastest_peer_speed()


class Comparison:
    """Measures one input at one size. The corpus is written to `directory` in each format on first use."""

    def __init__(self, directory: Path, spec: InputSpec, size_factor: int, round_count: int) -> None:
        self._directory = directory
        self._spec = spec
        self._rows = spec.create_rows(size_factor)
        self._round_count = round_count
        self._peers = peers.import_installed_peers()

    def measure_from_disk(self, peer_configs: list[PeerConfig]) -> ComparisonResult:
        corpus = self.build_shardio_corpus()
        loader_jobs = {}
        for name in LOADERS_BY_STORAGE["disk"]:
            job = partial(measure_epoch, LOADER_FACTORIES[name], corpus, **self._spec.dataset_settings)
            loader_jobs[name] = WarmJob(job, corpus)
        peer_jobs = {}
        for config in peer_configs:
            directory = self.build_peer_corpus(config.name)
            peer_jobs[config] = WarmJob(self._create_peer_job(config, str(directory)), directory)
        return self.run_jobs(loader_jobs, peer_jobs)

    def measure_from_object_store(self, peer_configs: list[PeerConfig]) -> ComparisonResult:
        with serve_object_store() as store:
            upload_once = cache(store.upload_directory)
            storage_options = store.proxy.storage_options
            settings = {"storage_options": storage_options, **self._spec.dataset_settings}
            url, backing_directory = upload_once(self.build_shardio_corpus())
            loader_jobs = {}
            for name in LOADERS_BY_STORAGE["store"]:
                job = partial(run_with_cold_cache, measure_epoch, LOADER_FACTORIES[name], url, **settings)
                loader_jobs[name] = WarmJob(job, backing_directory)
            peer_jobs = {}
            for config in peer_configs:
                url, backing_directory = upload_once(self.build_peer_corpus(config.name))
                peer_jobs[config] = WarmJob(self._create_peer_job(config, url, storage_options), backing_directory)
            return self.run_jobs(loader_jobs, peer_jobs)

    def build_shardio_corpus(self) -> Path:
        directory = self._directory / "shardio"
        directory.mkdir()
        self._spec.pack_rows(directory, self._rows)
        return directory

    def build_peer_corpus(self, peer_name: str) -> Path:
        write_corpus = self._peers[peer_name].write_corpus
        directory = self._directory / write_corpus.__module__  # Peers with the same writer use the same files.
        if not directory.exists():
            directory.mkdir()
            write_corpus(directory, self._rows, self._spec.count_shards(self._rows))
        return directory

    def _create_peer_job(self, config: PeerConfig, url: str, storage_options: dict | None = None) -> Job:
        return partial(
            measure_epoch,
            self._peers[config.name].create_loader,
            url,
            worker_count=config.worker_count,
            batch_seconds=self._spec.batch_seconds,
            storage_options=storage_options,
        )

    def run_jobs(self, loader_jobs: dict[str, WarmJob], peer_jobs: dict[PeerConfig, WarmJob]) -> ComparisonResult:
        rounds = []
        finalists = list(peer_jobs)
        for _ in range(self._round_count):
            loader_results = {name: run_job(job, [directory]) for name, (job, directory) in loader_jobs.items()}
            peer_results = {config: _run_peer_job(config.name, *peer_jobs[config]) for config in finalists}
            rounds.append(loader_results | peer_results)
            finalists = sorted(finalists, key=lambda config: -peer_results[config]["speed"])[:FINALIST_COUNT]
        results = compute_medians(rounds)
        self._validate_durations(results)

        peer_metrics: dict[str, Metrics] = {}
        for config in sorted(peer_jobs, key=lambda config: results[config]["speed"], reverse=True):
            peer_metrics.setdefault(config.name, {**results[config], "workers": config.worker_count})
        return ComparisonResult({name: results[name] for name in loader_jobs}, peer_metrics)

    def _validate_durations(self, results: dict[str | PeerConfig, Metrics]) -> None:
        """Exit if a loader dropped or repeated audio, because its speed would not be comparable."""
        expected_hours = sum(row["duration"] for row in self._rows) / 3600
        for name, metrics in results.items():
            if abs(metrics["hours"] / expected_hours - 1) > DURATION_TOLERANCE:
                sys.exit(f"{name} yielded {metrics['hours']:.4f} hours in one epoch, expected {expected_hours:.4f}")


def _run_peer_job(peer_name: str, job: Job, warm_directory: Path) -> Metrics:
    """Run `job`, and retry it once: LitData's threads intermittently fail on a chunk from S3."""
    try:
        return run_job(job, [warm_directory])
    except Exception as error:
        print(f"  retrying {peer_name}, which raised {error!r}", file=sys.stderr)
    return run_job(job, [warm_directory])


def main(round_count: int) -> None:
    """Measure the selected cases. Each result is added to `paths.json` at once, so a run can be split into parts."""
    results_path = DATA_DIRECTORY / "paths.json"
    saved_results = {storage: {} for storage in LOADERS_BY_STORAGE}
    if results_path.exists():
        saved_results = json.loads(results_path.read_text())
    case_pattern = re.compile(os.environ.get("SHARDIO_BENCHMARK_INPUTS", ""))

    speedups = {}
    for storage, loader_names in LOADERS_BY_STORAGE.items():
        results_by_input = {}
        for input_name, spec in INPUTS.items():
            if case_pattern.search(f"{storage}: {input_name}"):
                saved_results[storage][input_name] = _measure_input(spec, storage == "store", round_count)
                results_path.write_text(json.dumps(saved_results))
            if input_name in saved_results[storage]:
                stored_results = saved_results[storage][input_name]
                results_by_input[input_name] = [ComparisonResult(*result) for result in stored_results]
        print_table(
            [f"from {storage}: base size / 10x", "fastest peer", "peer audio s/s", *loader_names],
            (_format_row(input_name, loader_names, results) for input_name, results in results_by_input.items()),
        )
        speedups[storage] = {name: _collect_speedups(name, results_by_input) for name in loader_names}
    chart.plot_speedups(speedups, DATA_DIRECTORY / "paths.svg")


def _measure_input(spec: InputSpec, is_remote: bool, round_count: int) -> list[ComparisonResult]:
    """Return one result for each of `SIZE_FACTORS`."""
    peer_names = [name for name, peer in peers.import_installed_peers().items() if peer.SUPPORTS_S3 or not is_remote]
    peer_configs = [PeerConfig(name, worker_count) for name in peer_names for worker_count in PEER_WORKER_COUNTS]
    results = []
    for size_factor in SIZE_FACTORS:
        with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory:
            comparison = Comparison(Path(directory), spec, size_factor, round_count)
            measure = comparison.measure_from_object_store if is_remote else comparison.measure_from_disk
            result = measure(peer_configs)
        results.append(result)
        peer_configs = result.get_tuned_peer_configs()
    return results


def _collect_speedups(loader_name: str, results_by_input: dict[str, list[ComparisonResult]]) -> dict[str, float]:
    """Return the speedup of `loader_name` on each input, at the largest size."""
    return {input_name: results[-1].compute_speedup(loader_name) for input_name, results in results_by_input.items()}


def _format_row(input_name: str, loader_names: Iterable[str], results: list[ComparisonResult]) -> list[str]:
    distinct_peer_names = dict.fromkeys(result.get_fastest_peer() for result in results)
    peer_speeds = [f"{result.get_fastest_peer_speed():,.0f}" for result in results]
    cells = [input_name, " / ".join(distinct_peer_names), " / ".join(peer_speeds)]
    for loader_name in loader_names:
        cells.append(" / ".join(f"{result.compute_speedup(loader_name):.1f}" for result in results))
    return cells
