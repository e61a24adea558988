"""One rank of a DDP job that trains for two epochs, and checkpoints its loader state and consumed keys at every step.

Usage: rank_script.py CORPUS OUTPUT_DIRECTORY [KILL_STEP]

With KILL_STEP, rank 0 kills itself at that step. A later run resumes from the checkpoint in OUTPUT_DIRECTORY.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardio


def assert_spawned_worker_inherits_rank(dataset):
    data_loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert [batch["key"] for batch in data_loader] == [batch["key"] for batch in dataset]


def gather_keys(batch, state):
    """Return the non-repeat keys of this step on all ranks, and assert that every rank has the same `state`."""
    local_keys = [key for key, is_repeat in zip(batch["key"], batch["is_repeat"], strict=True) if not is_repeat]
    rank_results = [None] * dist.get_world_size()
    dist.all_gather_object(rank_results, (local_keys, state))
    assert all(rank_state == state for _, rank_state in rank_results)
    return [key for rank_keys, _ in rank_results for key in rank_keys]


def run_training(corpus, checkpoint_path, kill_step):
    dataset = shardio.Dataset(corpus, batch_duration=1.5, shuffle_buffer_size=15)
    loader = shardio.Loader(dataset)
    dist.init_process_group("gloo")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]  # The loader must get both from the process group.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))

    consumed_samples = []
    if checkpoint_path.exists():
        checkpoint = json.loads(checkpoint_path.read_text())
        loader.load_state_dict(checkpoint["loader"])
        consumed_samples = checkpoint["consumed_samples"]
    elif kill_step is None:
        assert_spawned_worker_inherits_rank(dataset)

    while loader.epoch < 2:
        epoch = loader.epoch
        for step, batch in enumerate(loader):
            model(batch["audio"].mean(dim=1, keepdim=True)).sum().backward()
            if step == kill_step and dist.get_rank() == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            state = loader.state_dict()
            consumed_samples += [[epoch, key] for key in gather_keys(batch, state)]
            if dist.get_rank() == 0:
                checkpoint_path.write_text(json.dumps({"loader": state, "consumed_samples": consumed_samples}))
    dist.destroy_process_group()


if __name__ == "__main__":
    run_training(
        corpus=sys.argv[1],
        checkpoint_path=Path(sys.argv[2], "checkpoint.json"),
        kill_step=int(sys.argv[3]) if len(sys.argv) > 3 else None,
    )
