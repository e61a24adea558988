"""The process group and the checkpoints of the training scripts in this directory."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def initialize_process_group() -> torch.device:
    """Join the process group, and return this rank's device: a GPU if each local rank can have one."""
    if not dist.is_torchelastic_launched():
        sys.exit("error: this script must be launched with torchrun")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
        dist.init_process_group("nccl", device_id=device)
        return device
    dist.init_process_group("gloo")
    return torch.device("cpu")


def save_checkpoint(path: Path | None, components: dict) -> None:
    """Atomically write the state of `components` to `path`. Only rank 0 writes: the loader's state is equal on all."""
    if path and dist.get_rank() == 0:
        temporary_path = path.with_suffix(".partial")
        torch.save({name: component.state_dict() for name, component in components.items()}, temporary_path)
        temporary_path.replace(path)


def load_checkpoint(path: Path | None, components: dict) -> None:
    """Restore the state of `components` from `path`, if that file exists."""
    if path and path.exists():
        for name, state in torch.load(path, map_location="cpu").items():
            components[name].load_state_dict(state)
