"""Start the stress tests' processes from a fork server, so that a restart does not import torch again."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import NamedTuple

import shardio
from benchmarks.harness import SAMPLE_RATE

STEP_TIMEOUT_SECONDS = 180

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["shardio.loading.loader", "shardio.storage.s3", "benchmarks.stress.trainers"])


class StepReport(NamedTuple):
    """What a rank sends to the coordinator after each batch."""

    epoch: int
    keys: list[str]
    """The keys of the samples that are not marked in `is_repeat`."""
    state: dict


@contextmanager
def start_ranks(
    create_loader: Callable[..., shardio.Loader], settings: dict, state: dict | None
) -> Iterator[tuple[list[int], list[Connection]]]:
    """Start `settings["world_size"]` ranks at `state`, yield their process ids and connections, and kill them."""
    processes = []
    connections = []
    try:
        for rank in range(settings["world_size"]):
            parent_connection, child_connection = PROCESS_CONTEXT.Pipe()
            arguments = (child_connection, create_loader, {**settings, "rank": rank}, state)
            process = PROCESS_CONTEXT.Process(target=_run_rank, args=arguments)
            process.start()
            child_connection.close()
            processes.append(process)
            connections.append(parent_connection)
        yield [process.pid for process in processes], connections
    finally:
        for process in processes:
            process.kill()
            process.join()


def receive_reports(connections: list[Connection]) -> list[StepReport]:
    """Wait for the next report of each rank, and check that their loader states are equal."""
    for rank, connection in enumerate(connections):
        assert connection.poll(STEP_TIMEOUT_SECONDS), f"rank {rank} sent no report within {STEP_TIMEOUT_SECONDS} s"
    reports = [connection.recv() for connection in connections]
    for rank, report in enumerate(reports):
        assert report.state == reports[0].state, f"rank {rank} has state {report.state}, rank 0 has {reports[0].state}"
    return reports


def _run_rank(
    coordinator: Connection, create_loader: Callable[..., shardio.Loader], settings: dict, state: dict | None
) -> None:
    """Read batches from `state` on, until the process is killed. After each, report to `coordinator` and wait."""
    loader = create_loader(**settings)
    if state:
        loader.load_state_dict(state)
    epoch = loader.epoch
    for batch in loader.stream():
        assert batch["audio"].numel() <= settings["batch_duration"] * SAMPLE_RATE
        assert batch["audio"].isfinite().all()
        keys = [key for key, is_repeat in zip(batch["key"], batch["is_repeat"], strict=True) if not is_repeat]
        coordinator.send(StepReport(epoch, keys, loader.state_dict()))
        epoch = loader.epoch  # The epoch of the next batch.
        coordinator.recv()
