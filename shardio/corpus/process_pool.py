"""Run a CPU-bound Python function in forked processes, which inherit it, so that it need not be picklable."""

import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, Self

from shardio.concurrency import exit_with_parent, get_cpu_count

_MAX_PROCESSES = 32

_worker_function: Callable[[Any], Any]


class ProcessPool[T, R]:
    """A context manager whose `map` can be called from any thread. Enter it before those threads start.

    Args:
        function: It must not use a store, because network clients do not survive a fork.
        max_process_count: With 1 or less, `function` is called in this process, by one thread at a time.
    """

    def __init__(self, function: Callable[[T], R], max_process_count: int) -> None:
        self._function = function
        self._max_process_count = max_process_count
        self._executor: Executor | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        if self._max_process_count <= 1:
            return self
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        process_count = min(self._max_process_count, get_cpu_count(), _MAX_PROCESSES)
        if process_count > 1 and not multiprocessing.current_process().daemon:
            with suppress(OSError):  # A sandbox may have no semaphores, or no memory for a fork.
                context = multiprocessing.get_context("fork")
                executor = ProcessPoolExecutor(process_count, context, _initialize_worker, (self._function,))
                executor.submit(int)  # The first task forks all processes.
                self._executor = executor
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
            self._executor = None

    def map(self, items: Sequence[T]) -> list[R]:
        """Return the function's result for each of `items`."""
        if executor := self._executor:
            # After a failure, this process repeats the calls, so that the exception need not be picklable.
            with suppress(Exception):
                return list(executor.map(_call_worker_function, items))
        with self._lock:
            return list(map(self._function, items))


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
