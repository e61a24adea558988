"""Determine this process's rank and the world size."""

import os
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardio.errors import SettingsError, ShardioError
from shardio.loading.trainer_hooks import find_wrapped_instances

# The variables with a process's rank and world size. An inner launcher precedes those that can have started it.
# Slurm sets SLURM_STEP_NUM_TASKS only for the tasks of `srun`, not for the lone process of a batch script.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_WORLD_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)


class DistributedInfo(NamedTuple):
    rank: int
    world_size: int


def get_distributed_info(rank: int | None, world_size: int | None, replica_size: int | None = None) -> DistributedInfo:
    """Return `rank` and `world_size`, taking those that are None from `torch.distributed`, else the environment.

    `replica_size` is the number of consecutive ranks that hold one replica of the model, and so need the same batches.
    It defaults to that of Accelerate's tensor and context parallelism.
    """
    detected_rank: int | None
    if has_process_group():
        replica_size = replica_size or _get_accelerate_replica_size()
        detected_rank = dist.get_rank() // replica_size
        detected_world_size = dist.get_world_size() // replica_size
    else:
        detected_rank, detected_world_size = _get_launcher_rank_and_size()
    world_size = world_size or detected_world_size
    if rank is None:
        rank = 0 if world_size == 1 else detected_rank
    if rank is None:
        raise SettingsError(
            f"world_size={world_size}, but the rank of this process is unknown. "
            "Call torch.distributed.init_process_group before iterating, set RANK, or pass rank="
        )
    if not 0 <= rank < world_size:
        raise SettingsError(
            f"rank must be less than world_size={world_size}, got {rank}. Pass both rank= and world_size=",
            parameter="rank",
        )
    return DistributedInfo(rank, world_size)


def get_local_world_size() -> int:
    """Return the number of ranks on this node."""
    world_size = dist.get_world_size() if has_process_group() else _get_launcher_rank_and_size()[1]
    for name in _LOCAL_WORLD_SIZE_VARIABLES:
        if local_world_size := _get_environment_int(name):
            return 1 if name.startswith("SLURM") and world_size == 1 else local_world_size
    if world_size == 1:
        return 1
    # Other launchers, such as Lightning's, start one rank per GPU.
    return min(world_size, torch.cuda.device_count() or world_size)


def validate_not_resharded(iterable: object, world_size: int) -> None:
    """Raise if Accelerate is iterating a prepared `DataLoader` over `iterable`, which is already split by rank.

    Accelerate either lets only rank 0 read an iterable dataset, or makes each rank drop most of what it reads.
    """
    if world_size == 1 or "accelerate.data_loader" not in sys.modules:
        return
    from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
    from accelerate.state import GradientState

    dataloader = GradientState().active_dataloader
    dataset = getattr(dataloader, "dataset", None)
    is_resharding = isinstance(dataloader, DataLoaderDispatcher) or isinstance(dataset, IterableDatasetShard)
    if is_resharding and iterable in find_wrapped_instances(dataset, type(iterable)):
        raise ShardioError(
            f"Accelerate would split this dataset across {world_size} ranks a second time, which drops most samples. "
            "Use shardio.Loader instead of the DataLoader, or shardio.trainers.transformers.Trainer instead of "
            "transformers.Trainer"
        )


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _get_launcher_rank_and_size() -> tuple[int | None, int]:
    for rank_name, size_name in _LAUNCHER_VARIABLES:
        is_interactive_shell = rank_name == "SLURM_PROCID" and "SLURM_PTY_PORT" in os.environ  # `srun --pty bash`.
        if (world_size := _get_environment_int(size_name)) and not is_interactive_shell:
            return _get_environment_int(rank_name), world_size
    return _get_environment_int("RANK"), 1


def _get_accelerate_replica_size() -> int:
    state_module = sys.modules.get("accelerate.state")
    if not state_module or not state_module.is_initialized():
        return 1
    config = state_module.AcceleratorState().parallelism_config
    return config.tp_size * config.cp_size if config else 1


def _get_environment_int(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None
