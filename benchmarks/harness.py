"""Run each measurement in a new process, and sample its memory usage from the parent."""

import gc
import logging
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks import peers
from shardio.concurrency import get_cpu_count

Metrics = dict[str, float]
Job = partial[Metrics]
"""One measurement. It is pickled, so its function must be importable."""

SAMPLE_RATE = 16000
FEATURE_FRAME_RATE = 100
BATCH_SECONDS = 360
SHUFFLE_BUFFER_SIZE = 10_000
PEER_WORKER_COUNTS = (get_cpu_count(), get_cpu_count() + 1)
_MEMORY_POLL_SECONDS = 0.03

# The fork server only imports these modules, so each job starts from the same state and does not pay for imports.
multiprocessing.set_forkserver_preload(["benchmarks.loaders", "benchmarks.peers.lhotse_shar", *peers.MODULES.values()])
_PROCESS_CONTEXT = multiprocessing.get_context("forkserver")


def run_job(job: Job, warm_directories: Sequence[Path] = ()) -> Metrics:
    """Run `job` in a new process, after reading `warm_directories` into the page cache.

    Returns:
        The job's metrics, and "memory": the peak private megabytes of its process and that process's children,
        excluding what the imports allocated.
    """
    os.sync()
    for directory in warm_directories:
        _warm_page_cache(directory)
    with ProcessPoolExecutor(1, _PROCESS_CONTEXT) as executor:
        job_pid = executor.submit(_prepare_process, job.func.__module__).result()
        baseline_bytes = read_private_bytes(job_pid)
        peak_bytes = 0
        future = executor.submit(job)
        while wait([future], timeout=_MEMORY_POLL_SECONDS).not_done:
            pids = [job_pid, *_list_child_pids(job_pid)]
            added_bytes = sum(max(0, read_private_bytes(pid) - baseline_bytes) for pid in pids)
            peak_bytes = max(peak_bytes, added_bytes)
        metrics = {"memory": peak_bytes / 1e6, **future.result()}
    print(f"  {_describe_job(job)}: {metrics}", file=sys.stderr)
    return metrics


def compare_jobs(
    jobs: Mapping[str, Job], round_count: int, warm_directories: Sequence[Path] = ()
) -> dict[str, Metrics]:
    """Return the median metrics of each job. The runs are interleaved, so that drift affects all jobs equally."""
    rounds = []
    for _ in range(round_count):
        rounds.append({name: run_job(job, warm_directories) for name, job in jobs.items()})
    return compute_medians(rounds)


def compute_medians[Key](rounds: Sequence[Mapping[Key, Metrics]]) -> dict[Key, Metrics]:
    """Return the median of each metric of each job, over the `rounds` in which it ran."""
    medians = {}
    for key, metric_names in rounds[0].items():
        runs = [results[key] for results in rounds if key in results]
        medians[key] = {name: statistics.median(metrics[name] for metrics in runs) for name in metric_names}
    return medians


def tune_worker_count(job: Job, warm_directories: Sequence[Path]) -> Job:
    """Run `job` with each of `PEER_WORKER_COUNTS`, and return it with the fastest `worker_count` bound."""
    candidates = [partial(job, worker_count=worker_count) for worker_count in PEER_WORKER_COUNTS]
    return max(candidates, key=lambda candidate: run_job(candidate, warm_directories)["speed"])


def measure_epoch(create_loader: Callable[..., Iterable[dict]], *arguments: object, **settings: object) -> Metrics:
    """Time the construction of `create_loader(*arguments, **settings)`, one epoch of it, and its shutdown.

    Returns:
        "speed" in audio seconds per second, "first_batch_seconds", and the "hours" of audio. Padding is not counted.
    """
    start_time = time.perf_counter()
    first_batch_seconds = 0.0
    audio_seconds = 0.0
    # The loader is not bound to a name, so it is dropped, and its workers stop, before the timer does.
    for batch in create_loader(*arguments, **settings):
        if not first_batch_seconds:
            first_batch_seconds = time.perf_counter() - start_time
        audio_seconds += count_audio_seconds(batch)
    elapsed_seconds = time.perf_counter() - start_time
    return {
        "speed": audio_seconds / elapsed_seconds,
        "first_batch_seconds": first_batch_seconds,
        "hours": audio_seconds / 3600,
    }


def count_audio_seconds(batch: dict) -> float:
    if "audio_lens" in batch:
        return int(batch["audio_lens"].sum()) / SAMPLE_RATE
    return int(batch["features_lens"].sum()) / FEATURE_FRAME_RATE


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table."""
    header = list(header)
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print()


def _warm_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.read(2**20):
                pass


def _prepare_process(module_name: str) -> int:
    """Do the setup that must not be timed in a job's process, and return its process id."""
    import_module(module_name)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    gc.collect()  # Otherwise the job would pay for collecting the imports' garbage.
    multiprocessing.set_start_method("fork", force=True)  # The fastest way for any loader to start its workers.
    return os.getpid()


def _describe_job(job: Job) -> str:
    """Return the name of the innermost function that `job` calls, and its worker count if it has one."""
    function = [job.func, *filter(callable, job.args)][-1]
    if isinstance(function, partial):
        function = function.func
    return f"{function.__module__}.{function.__name__} {job.keywords.get('worker_count', '')}".rstrip()


def _list_child_pids(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return []


def read_private_bytes(pid: int) -> int:
    """Return the anonymous resident memory of `pid`, or 0 if the process has exited."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        kilobytes = status.split("RssAnon:")[1].split()[0]
        return 1024 * int(kilobytes)
    return 0
