"""Divides the samples of a batch among threads, using only as many as the GIL lets run in parallel."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Literal

type Workload = Literal["audio", "arrays", "loudness", "preprocess"]
"""A pass over the samples of a batch. Each has its own cost per sample, and so its own thread count."""

# Reading and decoding a sample releases the GIL several times. Each release hands it to a waiting thread, which costs
# more than a short sample does. One more thread pays off only for this much time without the GIL per sample.
_NATIVE_SECONDS_PER_THREAD = 50e-6


class SampleExecutor:
    """Runs CPU-bound work in the `thread_count` threads of `pool`, or in the calling thread if it is None.

    Attributes:
        read_seconds: By workload, the mean time to read a sample in the latest batch. Slow storage needs more threads.
        is_cancelled: Set it to make the running calls of `run_for_each_index` raise `CancelledError`.
    """

    def __init__(self, pool: Executor | None = None, thread_count: int = 1) -> None:
        self._pool = pool
        self._thread_count = thread_count
        self._short_batch_lock = threading.RLock()
        self._useful_thread_counts: dict[Workload, int] = {}
        self.read_seconds: dict[Workload, float] = {}
        self.is_cancelled = False

    def limit_concurrent_batches(self) -> AbstractContextManager[object]:
        """Return the block in which to decode a batch. It is exclusive while a second thread would only contend."""
        is_single_threaded = set(self._useful_thread_counts.values()) == {1}
        return self._short_batch_lock if is_single_threaded else nullcontext()

    def map_items[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(self._pool.map(function, items) if self._pool else map(function, items))

    def run_for_each_index(
        self, workload: Workload, function: Callable[[int], None], count: int, decode_seconds: float = 1
    ) -> float:
        """Call `function` with each of `range(count)`, and return the sum of the threads' times.

        `decode_seconds` estimates the time that one call spends without the GIL, apart from reading.
        """
        indices = iter(range(count))  # The threads share it, so they finish together even if the work is uneven.

        def consume_indices(_: int) -> float:
            start_time = perf_counter()
            for index in indices:
                if self.is_cancelled:
                    raise CancelledError
                function(index)
            return perf_counter() - start_time

        native_seconds = decode_seconds + self.read_seconds.get(workload, 0)
        useful_thread_count = 1 + int(native_seconds / _NATIVE_SECONDS_PER_THREAD)
        self._useful_thread_counts[workload] = useful_thread_count
        if useful_thread_count >= max(2, self._thread_count):
            return sum(self.map_items(consume_indices, range(min(self._thread_count, count))))
        with self._short_batch_lock:  # Otherwise the idle threads would start on the following batches.
            if useful_thread_count == 1:
                return consume_indices(0)
            return sum(self.map_items(consume_indices, range(useful_thread_count)))
