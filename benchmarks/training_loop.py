"""An epoch of FLAC with a simulated training step, which competes with the loader for the CPU cores and the GIL."""

import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from benchmarks import corpora, loaders
from benchmarks.harness import Metrics, compare_jobs, measure_epoch, print_table
from benchmarks.peers import webdataset
from shardio.concurrency import get_cpu_count

STEP_SECONDS = 0.03
_CALIBRATION_CALL_COUNT = 1000

Step = Callable[[], object]


def create_calibrated_loop(function: Step, target_seconds: float) -> Step:
    """Return a loop over `function` that takes `target_seconds` on an idle machine, and longer under contention."""
    calibration_seconds = min(timeit.repeat(function, number=_CALIBRATION_CALL_COUNT, repeat=20))
    call_count = round(_CALIBRATION_CALL_COUNT * target_seconds / calibration_seconds)
    return partial(timeit.timeit, function, number=call_count)


def create_sleep_step() -> Step:
    return partial(time.sleep, STEP_SECONDS)


def create_torch_step() -> Step:
    """Simulate kernel launches: each call releases the GIL and must reacquire it immediately."""
    return create_calibrated_loop(partial(torch.neg, torch.ones(2048)), STEP_SECONDS)


def create_gil_bound_step() -> Step:
    """Return a step that holds the GIL for half of its time, and sleeps for the other half."""
    run_python_code = create_calibrated_loop(lambda: sum(range(50)), STEP_SECONDS / 2)

    def run_step() -> None:
        run_python_code()
        time.sleep(STEP_SECONDS / 2)

    return run_step


STEP_FACTORIES = {
    "sleeps": create_sleep_step,
    "issues small torch calls": create_torch_step,
    "holds the GIL half the time": create_gil_bound_step,
}


def measure_training(create_step: Callable[[], Step], create_loader: Callable[[], Iterable[dict]]) -> Metrics:
    """Return the metrics of `measure_epoch`, the mean "step_seconds", and the "wait_fraction" outside the steps."""
    run_step = create_step()
    step_durations = []

    def iterate_with_steps() -> Iterator[dict]:
        for batch in create_loader():
            start_time = time.perf_counter()
            run_step()
            step_durations.append(time.perf_counter() - start_time)
            yield batch

    metrics = measure_epoch(iterate_with_steps)
    elapsed_seconds = metrics["hours"] * 3600 / metrics["speed"]
    return {
        **metrics,
        "step_seconds": sum(step_durations) / len(step_durations),
        "wait_fraction": 1 - sum(step_durations) / elapsed_seconds,
    }


def main(round_count: int) -> None:
    corpus = corpora.build_shardio_corpus("long", "flac", 1)
    webdataset_directory = corpora.build_webdataset_corpus("long", "flac")
    loader_factories = {
        "shardio, threads": partial(loaders.create_thread_loader, corpus),
        "shardio, processes": partial(loaders.create_process_loader, corpus),
        "webdataset, processes": partial(webdataset.create_loader, str(webdataset_directory), get_cpu_count()),
    }
    for description, create_step in STEP_FACTORIES.items():
        jobs = {name: partial(measure_training, create_step, factory) for name, factory in loader_factories.items()}
        results = compare_jobs(jobs, round_count, [webdataset_directory, corpus])
        print_table(
            [f"a step of {STEP_SECONDS * 1000:.0f} ms that {description}", "audio s/s", "wait time", "mean step time"],
            (_format_row(name, metrics) for name, metrics in results.items()),
        )


def _format_row(name: str, metrics: Metrics) -> list[str]:
    return [
        name,
        f"{metrics['speed']:,.0f}",
        f"{metrics['wait_fraction']:.0%}",
        f"{metrics['step_seconds'] * 1000:.0f} ms",
    ]
