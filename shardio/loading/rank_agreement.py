"""Detect ranks whose datasets differ, through the process group's key-value store instead of a collective.

Each rank publishes every dataset that it has built, and the last one that it started to read. Two ranks disagree if
each is reading a dataset that the other has not built. That is not the case if they read their datasets in another
order, or if one rank has an additional dataset. A rank compares itself with its two neighbours: if any ranks disagree,
so do two neighbours, and the later of them raises before its first batch.
"""

import json
import os
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardio.dataset.sample_index import SampleIndex
from shardio.dataset.state import describe_batches
from shardio.errors import SettingsError
from shardio.loading.distributed import DistributedInfo, has_process_group
from shardio.storage.ranges import compute_checksum

# A neighbour that takes longer than this makes the comparison itself, when it arrives.
_TIMEOUT_SECONDS = 3.0
_POLL_SECONDS = 0.02

_built_checksums: set[str] = set()


class RankAgreement:
    """Publishes one dataset of this process, and compares it with those of other ranks."""

    def __init__(self, index: SampleIndex) -> None:
        self._corpus_name = str(index.corpus)
        self._description = json.dumps(describe_batches(index))
        self._checksum = compute_checksum(self._description.encode())
        self._has_explicit_world_size = index.config.world_size is not None
        self._is_validated = False
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _is_validated=False)
        self._register()

    def validate(self, distributed: DistributedInfo) -> None:
        """Raise `SettingsError` if a neighbouring rank is reading another dataset instead of this one."""
        worker = get_worker_info()
        if self._is_validated or distributed.world_size == 1 or not has_process_group() or (worker and worker.id):
            return
        rank = dist.get_rank()
        # The ranks of a data-parallel subgroup are unknown, and other subgroups can have other corpora.
        scope = "" if distributed.world_size == dist.get_world_size() else self._corpus_name
        neighbours = _get_neighbours(rank, dist.get_world_size())
        with suppress(dist.DistError):  # The store's server is gone if rank 0 has exited.
            store = _open_store()
            for checksum in _built_checksums:
                store.set(f"{rank}/built/{checksum}", "")
            store.set(f"{rank}/reading/{scope}", self._description)
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            if scope and self._has_explicit_world_size and self._wait_for_subgroup(store, distributed, deadline):
                neighbours = []  # They can belong to a subgroup that trains another model, with another seed.
            for neighbour in neighbours:
                if not _wait_for_key(store, f"{neighbour}/built/{self._checksum}", deadline):
                    self._validate_neighbour(store, neighbour, scope)
        self._is_validated = True

    def _register(self) -> None:
        _built_checksums.add(self._checksum)
        if has_process_group() and not get_worker_info():
            with suppress(dist.DistError):
                _open_store().set(f"{dist.get_rank()}/built/{self._checksum}", "")

    def _wait_for_subgroup(self, store: Any, distributed: DistributedInfo, deadline: float) -> bool:
        """Return whether, by `deadline`, some processes read this dataset as the neighbouring data-parallel ranks."""
        prefix = f"subgroup/{self._checksum}/{distributed.world_size}"
        store.set(f"{prefix}/{distributed.rank}", "")
        return all(_wait_for_key(store, f"{prefix}/{rank}", deadline) for rank in _get_neighbours(*distributed))

    def _validate_neighbour(self, store: Any, neighbour: int, scope: str) -> None:
        key = f"{neighbour}/reading/{scope}"
        if not store.check([key]):
            return
        description = store.get(key)
        if compute_checksum(description) in _built_checksums:
            return
        rank = dist.get_rank()
        own_values = json.loads(self._description)
        other_values = json.loads(description)
        differences = [
            f"{name} is {own_values.get(name)} on rank {rank} and {other_values.get(name)} on rank {neighbour}"
            for name in own_values | other_values
            if own_values.get(name) != other_values.get(name)
        ]
        raise SettingsError(
            f"{self._corpus_name}: the ranks have different datasets, so they would lose samples and take unequal "
            f"steps: {'; '.join(differences)}. Use the same seed and settings on all ranks, and restart the job if the "
            "corpus changed while it started. For a dataset that only one rank reads, pass world_size=1"
        )


def _get_neighbours(rank: int, world_size: int) -> list[int]:
    return sorted({(rank - 1) % world_size, (rank + 1) % world_size})


def _open_store() -> Any:
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    if get_worker_info():  # A forked worker must not use its parent's connection.
        store = store.clone()
    # torchrun keeps its store when it restarts the ranks.
    prefix = f"shardio/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _wait_for_key(store: Any, key: str, deadline: float) -> bool:
    """Return whether `key` exists by `deadline`. `Store.wait` would log a stack trace on a timeout."""
    while not store.check([key]):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
