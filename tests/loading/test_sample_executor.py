"""How `SampleExecutor` chooses the threads of each workload."""

import threading
from contextlib import nullcontext

from shardio.concurrency import ThreadPool
from shardio.loading.sample_executor import SampleExecutor


def collect_threads(executor, workload):
    threads = set()
    executor.run_for_each_index(workload, lambda _: threads.add(threading.current_thread()), 4, decode_seconds=0)
    return threads


def test_slow_reads_of_one_workload_do_not_change_the_threads_of_another():
    with ThreadPool(2, "test") as pool:
        executor = SampleExecutor(pool, 2)
        executor.read_seconds["arrays"] = 1
        assert collect_threads(executor, "audio") == {threading.current_thread()}
        assert not isinstance(executor.limit_concurrent_batches(), nullcontext)

        assert threading.current_thread() not in collect_threads(executor, "arrays")
        assert collect_threads(executor, "audio") == {threading.current_thread()}
        assert isinstance(executor.limit_concurrent_batches(), nullcontext)
