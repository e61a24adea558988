"""`ThreadPool` and `map_ordered`."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import wait

import pytest

from shardio import concurrency
from shardio.concurrency import ThreadPool, map_ordered

TIMEOUT_SECONDS = 30

FORK_SCRIPT = """
import os, signal
from shardio.concurrency import ThreadPool

with ThreadPool(1, "test") as pool:
    pool.submit(int).result()
child_pid = os.fork()
if child_pid == 0:
    signal.alarm(20)
    with ThreadPool(1, "test") as pool:
        os._exit(pool.submit(int, "7").result())
print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
"""

EXIT_SCRIPT = """
import threading, time
from shardio.concurrency import ThreadPool

barrier = threading.Barrier(3)

def run_task(seconds):
    barrier.wait()
    time.sleep(seconds)
    print(seconds, flush=True)

pool = ThreadPool(2, "test")
for seconds in (3600, 0.2):
    pool.submit(run_task, seconds)
pool.submit(print, "queued")
barrier.wait()
"""


@pytest.fixture
def pool_name(request):
    """A name that no other test's pools have, so that there are no idle threads at first."""
    return request.node.name


def run_script(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TIMEOUT_SECONDS)


def submit_blocked_task(pool):
    """Start a task that blocks until the returned event is set. Return its future and that event."""
    started = threading.Event()
    release = threading.Event()

    def wait_for_release():
        started.set()
        return release.wait(TIMEOUT_SECONDS)

    future = pool.submit(wait_for_release)
    assert started.wait(TIMEOUT_SECONDS)
    return future, release


def collect_threads(thread_count, name, on_start=None):
    """Return the threads of a new pool, in which `thread_count` tasks must run concurrently, twice."""
    barrier = threading.Barrier(thread_count, timeout=TIMEOUT_SECONDS)

    def get_thread():
        barrier.wait()
        return threading.current_thread()

    with ThreadPool(thread_count, name, on_start) as pool:
        futures = [pool.submit(get_thread) for _ in range(2 * thread_count)]
        return {future.result() for future in futures}


def test_submit_passes_arguments_and_returns_the_result(pool_name):
    with ThreadPool(1, pool_name) as pool:
        assert pool.submit(int, "ff", base=16).result() == 255


def test_task_exception_is_stored_and_the_thread_continues(pool_name):
    with ThreadPool(1, pool_name) as pool:
        assert isinstance(pool.submit(int, "x").exception(TIMEOUT_SECONDS), ValueError)
        assert isinstance(pool.submit(sys.exit).exception(TIMEOUT_SECONDS), SystemExit)
        assert pool.submit(int, "1").result(TIMEOUT_SECONDS) == 1


def test_pool_uses_exactly_thread_count_threads(pool_name):
    assert [thread.name for thread in collect_threads(3, pool_name)] == 3 * [f"shardio-{pool_name}"]


def test_threads_are_reused_only_for_the_same_name_and_on_start(pool_name):
    started_threads = []

    def record_thread():
        started_threads.append(threading.current_thread())

    threads = collect_threads(2, pool_name, record_thread)
    assert collect_threads(2, pool_name, record_thread) == threads
    assert len(started_threads) == 2
    assert set(started_threads) == threads
    assert threads.isdisjoint(collect_threads(2, pool_name))
    assert threads.isdisjoint(collect_threads(2, f"{pool_name}-other", record_thread))


def test_waiting_thread_does_not_keep_its_last_result_alive(pool_name):
    is_freed = threading.Event()
    with ThreadPool(1, pool_name) as pool:
        weakref.finalize(pool.submit(set).result(), is_freed.set)
        assert is_freed.wait(TIMEOUT_SECONDS)


def test_shutdown_cancels_queued_tasks_and_completes_running_ones(pool_name):
    pool = ThreadPool(1, pool_name)
    running_future, release = submit_blocked_task(pool)
    queued_future = pool.submit(int)
    pool.shutdown(wait=False)
    release.set()
    assert not wait([running_future, queued_future], TIMEOUT_SECONDS).not_done
    assert running_future.result() is True
    assert queued_future.cancelled()


def test_submit_after_shutdown_returns_a_cancelled_future(pool_name):
    pool = ThreadPool(1, pool_name)
    pool.shutdown()
    future = pool.submit(int)
    assert future.cancelled()
    assert wait([future], timeout=0).done == {future}


def test_shutdown_waits_for_a_running_task(pool_name, monkeypatch):
    monkeypatch.setattr(concurrency, "_JOIN_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    with ThreadPool(1, pool_name) as pool:
        future, release = submit_blocked_task(pool)
        threading.Timer(0.1, release.set).start()
    assert future.done()


def test_shutdown_stops_waiting_for_a_stalled_task_after_the_timeout(pool_name, monkeypatch):
    monkeypatch.setattr(concurrency, "_JOIN_TIMEOUT_SECONDS", 0.05)
    with ThreadPool(1, pool_name) as pool:
        future, release = submit_blocked_task(pool)
    assert future.running()
    release.set()


def test_shutdown_from_a_pool_thread_does_not_wait_for_itself(pool_name, monkeypatch):
    monkeypatch.setattr(concurrency, "_JOIN_TIMEOUT_SECONDS", 2 * TIMEOUT_SECONDS)
    pool = ThreadPool(1, pool_name)
    pool.submit(pool.shutdown).result(TIMEOUT_SECONDS)


def test_forked_child_does_not_use_the_idle_threads_of_its_parent():
    assert run_script(FORK_SCRIPT) == "7\n"


def test_exit_waits_for_a_short_task_but_not_for_stalled_or_queued_ones():
    assert run_script(EXIT_SCRIPT) == "0.2\n"


def test_map_ordered_yields_in_input_order_when_tasks_complete_in_reverse(pool_name):
    completion_events = [threading.Event() for _ in range(5)]
    completion_events[-1].set()

    def complete_after_successor(index):
        assert completion_events[index + 1].wait(TIMEOUT_SECONDS)
        completion_events[index].set()
        return index

    with ThreadPool(4, pool_name) as pool:
        assert list(map_ordered(pool, complete_after_successor, range(4), lookahead=3)) == [0, 1, 2, 3]


@pytest.mark.parametrize("lookahead", [0, 1, 4, 20])
def test_map_ordered_consumes_lookahead_items_beyond_each_result(pool_name, lookahead):
    consumed_items = []

    def generate_items():
        for item in range(10):
            consumed_items.append(item)
            yield item

    with ThreadPool(2, pool_name) as pool:
        results = map_ordered(pool, str, generate_items(), lookahead)
        assert consumed_items == []
        consumed_counts = [len(consumed_items) for _ in results]
    assert consumed_counts == [min(index + 1 + lookahead, 10) for index in range(10)]


def test_map_ordered_raises_at_the_position_of_the_failed_item(pool_name):
    with ThreadPool(3, pool_name) as pool:
        results = map_ordered(pool, int, ["1", "x", "3"], lookahead=2)
        assert next(results) == 1
        with pytest.raises(ValueError, match="'x'"):
            next(results)
