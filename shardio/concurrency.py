"""The usable CPU count, a worker's lifetime, a bounded ordered map, and a thread pool that cannot block exit."""

import atexit
import math
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_JOIN_TIMEOUT_SECONDS = 2.0
_PROC_DIRECTORY = Path("/proc")
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# torchrun, Open MPI and MPICH set these in each process that they start.
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_LOCAL_RANK_PATTERN = re.compile(rb"(^|\0)(LOCAL_RANK|OMPI_COMM_WORLD_LOCAL_RANK|MPI_LOCALRANKID)=")


def get_cpu_count(process_count: int = 1) -> int:
    """Return this process's share of the CPUs, at least 1.

    The processes of a job on one node divide the job's CPUs and its cgroup quota equally. A CPU affinity that the
    launcher has set for each process, as `srun` does, limits the share but is not divided again.

    Args:
        process_count: The number of those processes, if it exceeds what the launcher's environment variables say.
    """
    launcher_counts = [int(value) for name in _LOCAL_SIZE_VARIABLES if (value := os.getenv(name, "")).isdecimal()]
    process_count = max(process_count, _count_slurm_tasks(), *launcher_counts)
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    job_cpu_count = max(affinity_count, _count_launcher_cpus())
    shared_count = min([job_cpu_count, *_iterate_cgroup_quotas()])
    return max(1, min(affinity_count, shared_count // process_count))


def _count_slurm_tasks() -> int:
    """Return the number of tasks that `srun` has started on this node. "4(x2),3" means 4, 4 and 3 on three nodes."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.getenv("SLURM_STEP_TASKS_PER_NODE", ""))
    task_counts = [int(task_count) for task_count, node_count in groups for _ in range(int(node_count or 1))]
    with suppress(IndexError, ValueError):
        return max(1, task_counts[int(os.getenv("SLURM_NODEID", "0"))])
    return 1


def _count_launcher_cpus() -> int:
    """Return the number of CPUs that the launcher had before it bound any process to a subset, or 0 if unknown."""
    with suppress(KeyError, ValueError):
        return int(os.environ["SLURM_CPUS_ON_NODE"])
    process_id = os.getpid()
    try:
        # The launcher is the closest ancestor without a rank. A wrapper script or a rank may be in between.
        while _LOCAL_RANK_PATTERN.search((_PROC_DIRECTORY / f"{process_id}/environ").read_bytes()):
            _, _, fields = (_PROC_DIRECTORY / f"{process_id}/stat").read_bytes().rpartition(b")")
            process_id = int(fields.split()[1])
        return len(os.sched_getaffinity(process_id))
    except OSError:
        return 0


def _iterate_cgroup_quotas() -> Iterator[int]:
    """Yield the CPU quotas, rounded up, of this process's cgroup and of its ancestors, in cgroup v1 and v2."""
    memberships = []
    with suppress(OSError):
        memberships = (_PROC_DIRECTORY / "self/cgroup").read_text(errors="surrogateescape").splitlines()
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, file_names = _CGROUP_DIRECTORY, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = _CGROUP_DIRECTORY / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            # A container may see only its own cgroup, at the mount point. No quota is "max" in v2, and -1 in v1.
            with suppress(OSError, ValueError):
                quota, period = " ".join((mount / ancestor / name).read_text() for name in file_names).split()
                if int(quota) > 0:
                    yield math.ceil(int(quota) / int(period))


@cache
def exit_with_parent(parent_pipe: Connection | None = None) -> None:
    """Make this worker process exit when the process that started it dies, even from SIGKILL.

    An orphan would keep its memory and its inherited file locks. Watching the parent process id, as torch does, is not
    enough: that may be the fork server's, and the fork server waits for its children.

    Args:
        parent_pipe: Also exit when the parent closes the other end of this pipe.
    """
    from multiprocessing import connection, parent_process  # Slow to import.

    parent = parent_process()
    assert parent is not None

    def wait_and_exit() -> None:
        connection.wait([parent_pipe or parent.sentinel])
        os._exit(1)

    threading.Thread(target=wait_and_exit, name="shardio-parent-watcher", daemon=True).start()


def map_ordered[T, R](pool: Executor, function: Callable[[T], R], items: Iterable[T], lookahead: int) -> Generator[R]:
    """Yield `function(item)` for each of `items`, in order, computed in `pool`.

    Nothing is submitted until the first result is requested. An exception is raised instead of its item's result.

    Args:
        pool: The executor that calls `function`.
        function: Called with one item.
        items: The inputs, which are consumed lazily.
        lookahead: The maximum number of items that are submitted beyond the one whose result is yielded.

    Example:
        with ThreadPool(4, "read") as pool:
            for data in map_ordered(pool, store.read_file, names, lookahead=8):
                ...
    """
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > lookahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


class ThreadPool(Executor):
    """An executor of reusable daemon threads that waits at most 2 seconds for running tasks, at shutdown and at exit.

    `ThreadPoolExecutor` waits until each task ends, which takes minutes for a stalled request.

    After shutdown, the threads serve the next pool with the same `name` and `on_start`. New threads in each epoch would
    rotate through glibc's malloc arenas and leave freed memory in each. A forked child must create its own pools.

    Args:
        thread_count: The maximum number of threads. They are started on demand.
        name: The threads are named `shardio-<name>`.
        on_start: Called once in each new thread, before its first task.

    Example:
        with ThreadPool(4, "read") as pool:
            data = pool.submit(store.read_file, name).result()
    """

    def __init__(self, thread_count: int, name: str, on_start: Callable[[], None] | None = None) -> None:
        self._thread_count = thread_count
        self._name = name
        self._on_start = on_start
        self._idle_threads = _idle_threads_by_key.setdefault((name, on_start), [])
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._done_events: _DoneEvents = {}
        self._lock = threading.RLock()
        self._is_shut_down = False
        _live_pools.add(self)

    def submit[R](self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        """Schedule `fn(*args, **kwargs)`. After shutdown, return a cancelled future."""
        future: Future[R] = Future()
        with self._lock:
            if self._is_shut_down:
                future.cancel()
                future.set_running_or_notify_cancel()  # `concurrent.futures.wait` ignores `cancel` alone.
                return future
            self._tasks.put((future, partial(fn, *args, **kwargs)))
            if len(self._done_events) < self._thread_count:
                self._add_thread()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Cancel the queued tasks, regardless of `cancel_futures`. With `wait`, wait up to 2 s for the running ones."""
        done_events = self._release_threads()
        if wait:
            _join_threads(done_events)

    def _add_thread(self) -> None:
        try:
            thread = self._idle_threads.pop()
        except IndexError:
            thread = _WorkerThread(self._name, self._on_start, self._idle_threads)
            thread.start()
        done_event = threading.Event()
        self._done_events[thread] = done_event
        thread.assignments.put((self._run_tasks, done_event))

    def _release_threads(self) -> _DoneEvents:
        """Mark the pool as shut down, and queue one stop sentinel for each of its threads."""
        with self._lock:
            self._is_shut_down = True
            done_events = self._done_events
            self._done_events = {}
        for _ in done_events:
            self._tasks.put(None)
        return done_events

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            self._run_task(*task)
            del task  # A waiting thread must not keep its last batch alive.

    def _run_task[R](self, future: Future[R], function: Callable[[], R]) -> None:
        if self._is_shut_down:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


class _WorkerThread(threading.Thread):
    """Runs the task loop of one pool at a time, and waits in `idle_threads` between pools."""

    def __init__(self, name: str, on_start: Callable[[], None] | None, idle_threads: list[_WorkerThread]) -> None:
        super().__init__(name=f"shardio-{name}", daemon=True)
        self._on_start = on_start
        self._idle_threads = idle_threads
        self.assignments: SimpleQueue[tuple[Callable[[], None], threading.Event]] = SimpleQueue()

    def run(self) -> None:
        if self._on_start:
            self._on_start()
        while True:
            run_tasks, done_event = self.assignments.get()
            run_tasks()
            del run_tasks  # The bound method references the pool.
            self._idle_threads.append(self)
            done_event.set()


type _DoneEvents = dict[_WorkerThread, threading.Event]
"""For each thread of a pool, the event that it sets when it leaves the pool."""

_live_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()
_idle_threads_by_key: dict[tuple[str, object], list[_WorkerThread]] = {}
os.register_at_fork(after_in_child=_live_pools.clear)
os.register_at_fork(after_in_child=_idle_threads_by_key.clear)


@atexit.register
def _shut_down_pools() -> None:
    # A thread that is still inside a decoder can crash the interpreter during finalization.
    done_events: _DoneEvents = {}
    for pool in list(_live_pools):
        done_events |= pool._release_threads()
    _join_threads(done_events)


def _join_threads(done_events: _DoneEvents) -> None:
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    for thread, done_event in done_events.items():
        if thread is not threading.current_thread():  # The garbage collector may shut a pool down from its own thread.
            done_event.wait(max(0, deadline - time.monotonic()))
