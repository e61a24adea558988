"""Make the ranks of a job wait for each other, through the launcher's key-value store.

A collective would time out, because ranks can finish hours apart. A working rank sends heartbeats instead.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from shardio.errors import MapError
from shardio.loading.distributed import DistributedInfo, get_distributed_info, has_process_group

_HEARTBEAT_INTERVAL_SECONDS = 5.0
_HEARTBEAT_TIMEOUT_SECONDS = 1800.0
"""The default timeout of a process group. It also covers a rank that is still loading its model."""
_MAX_POLL_SECONDS = 1.0


class RankGroup:
    """The ranks of one call of `map_batches`.

    Attributes:
        is_connected: Whether they share a store. The tasks of a job array do not, so they cannot wait for each other.
    """

    def __init__(self, distributed: DistributedInfo) -> None:
        self._rank, self._world_size = distributed
        self.is_connected = _has_launcher_store(distributed)
        if self.is_connected:
            store = dist.group.WORLD.get_group_store() if dist.group.WORLD else _connect_to_torchrun()
            # torchrun keeps its store when it restarts the ranks.
            prefix = f"shardio/map/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            call_index = store.add(f"{prefix}/calls/{self._rank}", 1)
            self._store = dist.PrefixStore(f"{prefix}/{call_index}", store)  # type: ignore[attr-defined]

    @contextmanager
    def run_phase(self, phase: str) -> Iterator[None]:
        """Run the block, and then wait until all ranks have left it. If it raises on one rank, all raise."""
        if not self.is_connected:
            yield
            return
        has_finished = threading.Event()
        threading.Thread(target=self._send_heartbeats, args=[has_finished], daemon=True).start()
        try:
            yield
        except BaseException as error:
            with suppress(dist.DistError):
                self._store.set("error", f"rank {self._rank} failed: {str(error) or type(error).__name__}")
            raise
        finally:
            has_finished.set()
        try:
            self._store.add(phase, 1)
            self._wait_for_ranks(phase)
            # Rank 0 may host the store, so it leaves last.
            self._store.add(f"{phase}/left", 1)
            if self._rank == 0:
                self._wait_for_ranks(f"{phase}/left")
        except dist.DistError as error:
            raise MapError("the connection to the other ranks was lost. Run the job again to resume it") from error

    def _send_heartbeats(self, has_finished: threading.Event) -> None:
        with suppress(dist.DistError):
            while not has_finished.wait(_HEARTBEAT_INTERVAL_SECONDS):
                self._store.add("heartbeats", 1)

    def _wait_for_ranks(self, counter: str) -> None:
        start_time = time.monotonic()
        heartbeat_time = start_time
        heartbeat_count = 0
        while self._store.add(counter, 0) < self._world_size:
            if self._store.check(["error"]):
                raise MapError(self._store.get("error").decode())
            now = time.monotonic()
            if (count := self._store.add("heartbeats", 0)) != heartbeat_count:
                heartbeat_count = count
                heartbeat_time = now
            if now - heartbeat_time > _HEARTBEAT_TIMEOUT_SECONDS:
                raise MapError(
                    f"a rank has exited or has not called map_batches for {_HEARTBEAT_TIMEOUT_SECONDS:g} seconds. Run "
                    "the job again to resume it. To run it on one rank only, build the dataset with world_size=1"
                )
            time.sleep(min(0.01 + (now - start_time) / 10, _MAX_POLL_SECONDS))


def _has_launcher_store(distributed: DistributedInfo) -> bool:
    """Return whether `distributed` describes all processes of a process group or of `torchrun`."""
    if distributed.world_size == 1 or not dist.is_available():
        return False
    has_store = has_process_group() or dist.is_torchelastic_launched()
    return has_store and distributed == get_distributed_info(None, None, replica_size=1)


@cache
def _connect_to_torchrun() -> Any:
    store, _, _ = next(rendezvous("env://"))
    return store
