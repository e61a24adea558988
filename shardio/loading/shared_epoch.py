"""A `Dataset`'s epoch, in shared memory: the only way to reach a `DataLoader`'s persistent workers, or to hear back."""

import warnings
from typing import Any

import torch

from shardio.loading.distributed import DistributedInfo

# Ranks that are started from one process share the memory too, so each has its own slot.
_SLOT_COUNT = 256
_EPOCH, _IS_FINISHED, _HAS_WARNED = range(3)


class SharedEpoch:
    """Each method takes the caller's rank. A process that is not yet one of several ranks owns all slots."""

    def __init__(self) -> None:
        self._slots = torch.zeros(_SLOT_COUNT, 3, dtype=torch.int64, device="cpu").share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._slots.share_memory_()

    def get_epoch(self, distributed: DistributedInfo | None) -> int:
        return int(self._get_slots(distributed)[0, _EPOCH])

    def set_epoch(self, distributed: DistributedInfo | None, epoch: int) -> None:
        slots = self._get_slots(distributed)
        slots[:, _EPOCH] = epoch
        slots[:, _IS_FINISHED] = False

    def mark_finished(self, distributed: DistributedInfo, epoch: int) -> None:
        """Record that a loop has reached the end of `epoch`, unless another epoch has been set since."""
        slots = self._get_slots(distributed)
        slots[:, _IS_FINISHED] = slots[:, _EPOCH] == epoch

    def warn_if_finished(self, distributed: DistributedInfo) -> None:
        """Warn, once, if a loop has finished the epoch since the last call of `set_epoch`."""
        slots = self._get_slots(distributed)
        if slots[0, _IS_FINISHED] and not slots[0, _HAS_WARNED]:
            slots[:, _HAS_WARNED] = True
            warnings.warn(
                f"this loop repeats the shuffled batches of epoch {slots[0, _EPOCH]}. "
                "Call dataset.set_epoch(epoch) before each loop, or use shardio.Loader, which counts epochs",
                stacklevel=3,
            )

    def _get_slots(self, distributed: DistributedInfo | None) -> Any:
        slots = self._slots.numpy()
        if not distributed or distributed.world_size == 1:
            return slots
        slot_index = distributed.rank % _SLOT_COUNT
        return slots[slot_index : slot_index + 1]
