"""Run shard tasks in local worker processes or on a Dask cluster.

The CLI imports this module to start the fork server before its own slow imports, so it imports little at the top.
"""

import gc
import math
import multiprocessing
import operator
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, ForkServerProcess, SpawnContext, SpawnProcess
from types import ModuleType
from typing import TYPE_CHECKING

from shardio.concurrency import exit_with_parent
from shardio.errors import ShardioError, require_package
from shardio.redaction import redact_credentials

if TYPE_CHECKING:
    from shardio.packing.shard_task import ShardResult, ShardTask

# The fork server's socket path is 32 bytes longer than the temporary directory's, and may have at most 103 bytes.
_MAX_TEMP_PATH_BYTES = 70
# A worker holds all records of a shard, which the default threshold would make the garbage collector traverse often.
_WORKER_GC_THRESHOLD = 100_000
_ROWS_PER_PROGRESS_MESSAGE = 32

_main_module_lock = threading.Lock()
_progress_writer: Connection  # Set in worker processes only.


def run_locally(
    tasks: Iterable[ShardTask], task_count: int, job_count: int, process_count: int, on_progress: Callable[[int], None]
) -> Iterator[ShardResult]:
    """Run each task in one of `process_count` processes, and yield the results in any order.

    If there are fewer tasks or processes than `job_count`, the tasks use threads to occupy the remaining cores.
    """
    process_count = min(process_count, task_count)
    if process_count <= 1:
        for task in tasks:
            yield task.run(job_count, on_progress)
        return

    last_round_size = task_count % job_count or job_count

    def bind_task(task_index: int, task: ShardTask) -> Callable[[], ShardResult]:
        thread_count = 1
        if task_index >= task_count - last_round_size:
            # The last shard is usually smaller. The others need a second thread to use its core once it is written.
            thread_count = max(2, math.ceil(job_count / last_round_size))
        return partial(_run_in_worker, task, thread_count)

    calls = (bind_task(task_index, task) for task_index, task in enumerate(tasks))
    with create_process_pool(process_count, on_progress) as pool:
        yield from _run_unordered(pool, calls, get_max_pending=lambda: process_count + 1)


def run_on_dask(
    tasks: Iterable[ShardTask], scheduler: str, on_progress: Callable[[int], None]
) -> Iterator[ShardResult]:
    """Run the tasks on the Dask cluster at the address `scheduler`, and yield the results in any order."""

    with require_package("distributed", "--scheduler"):
        from distributed import Client
    try:
        client = Client(scheduler, set_as_default=False)
    except OSError, ValueError:
        raise ShardioError(
            f"cannot connect to a Dask scheduler at {redact_credentials(scheduler)}. Check the --scheduler address"
        ) from None

    def get_max_pending() -> int:
        """Return twice the cluster's current thread count: workers may join or leave."""
        return 2 * int(sum(client.nthreads().values())) + 1

    with client:
        calls = (task.run for task in tasks)
        for result in _run_unordered(client.get_executor(pure=False), calls, get_max_pending):
            on_progress(result.record_count)
            yield result


def get_process_limit(job_count: int) -> int:
    """Return how many of `job_count` jobs may be processes. A daemonic process, such as a pool worker, starts none."""
    return 1 if multiprocessing.current_process().daemon else job_count


def start_fork_server(process_count: int) -> None:
    """Start the fork server early, so that it imports the workers' modules while the caller does other work."""
    if process_count > 1 and _can_use_fork_server():
        forkserver.set_forkserver_preload(["shardio.packing.pack"])
        forkserver.ensure_running()


@contextmanager
def create_process_pool(
    process_count: int, on_progress: Callable[[int], None] = lambda row_count: None
) -> Iterator[Executor]:
    """Yield a pool whose workers do not import the main script and never outlive this process.

    `on_progress` is called on a background thread with the row counts that the workers report.
    """
    context = _ForkServerWorkerContext() if _can_use_fork_server() else _SpawnWorkerContext()
    parent_pipe_reader, parent_pipe_writer = context.Pipe(duplex=False)
    progress_reader, progress_writer = context.Pipe(duplex=False)
    threading.Thread(target=_forward_progress, args=(progress_reader, on_progress), daemon=True).start()
    pool = ProcessPoolExecutor(process_count, context, _initialize_worker, (parent_pipe_reader, progress_writer))
    try:
        yield pool
        pool.shutdown()
    except BrokenExecutor:
        raise ShardioError(
            "a packing worker process was killed, possibly because it ran out of memory. Run again with fewer --jobs"
        ) from None
    finally:
        parent_pipe_writer.close()  # After an error, this terminates the workers that are still running.
        pool.shutdown(cancel_futures=True)
        progress_writer.close()


def _run_unordered(
    executor: Executor, calls: Iterable[Callable[[], ShardResult]], get_max_pending: Callable[[], int]
) -> Iterator[ShardResult]:
    """Submit `calls` lazily, and yield their results. Pending calls are bounded because each holds its records."""
    pending: set[Future[ShardResult]] = set()
    for call in calls:
        pending.add(executor.submit(operator.call, call))
        if len(pending) >= get_max_pending():
            completed, pending = wait(pending, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in completed)
    yield from (future.result() for future in pending)


def _can_use_fork_server() -> bool:
    return len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES


@contextmanager
def _hide_main_script() -> Iterator[None]:
    """Make `__main__` look like an interactive session, which `multiprocessing` does not import in a new process.

    Otherwise each worker would execute the caller's script again, including its call of `pack` if that has no
    `if __name__ == "__main__"` guard. Workers need nothing from the script: importers run in the parent. The
    substitute module has the same members, so other threads can still pickle them.
    """
    with _main_module_lock:
        main_module = sys.modules["__main__"]
        substitute = ModuleType("__main__")
        vars(substitute).update(vars(main_module), __spec__=None, __file__=None)
        sys.modules["__main__"] = substitute
        try:
            yield
        finally:
            sys.modules["__main__"] = main_module


class _ForkServerWorker(ForkServerProcess):
    def start(self) -> None:
        with _hide_main_script():
            super().start()


class _SpawnWorker(SpawnProcess):
    def start(self) -> None:
        with _hide_main_script():
            super().start()


class _ForkServerWorkerContext(ForkServerContext):
    Process = _ForkServerWorker


class _SpawnWorkerContext(SpawnContext):
    Process = _SpawnWorker


def _forward_progress(progress_reader: Connection, on_progress: Callable[[int], None]) -> None:
    with progress_reader, suppress(EOFError):
        while True:
            on_progress(progress_reader.recv())


def _initialize_worker(parent_pipe_reader: Connection, progress_writer: Connection) -> None:
    """Set up a worker process. It exits when the parent's end of the pipe closes, even if the parent was killed."""
    global _progress_writer
    _progress_writer = progress_writer
    gc.set_threshold(_WORKER_GC_THRESHOLD)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    exit_with_parent(parent_pipe_reader)


def _run_in_worker(task: ShardTask, thread_count: int) -> ShardResult:
    unreported_count = 0

    def report_progress(row_count: int) -> None:
        nonlocal unreported_count
        unreported_count += row_count
        if unreported_count >= _ROWS_PER_PROGRESS_MESSAGE:
            _progress_writer.send(unreported_count)
            unreported_count = 0

    result = task.run(thread_count, report_progress)
    _progress_writer.send(unreported_count)
    return result
