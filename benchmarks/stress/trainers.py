"""Lightning and transformers jobs are killed, and resumed on another world size and budget until they finish.

The model counts how often it has trained on each sample, on all ranks, so each checkpoint holds the ledger.
"""

import logging
import os
import random
import signal
import sys
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import lightning
import numpy as np
import torch
import torch.distributed as dist
import transformers

import shardio
from benchmarks.harness import print_table
from benchmarks.stress.processes import PROCESS_CONTEXT
from shardio.trainers.transformers import Trainer
from tests.support.servers import find_free_port

SAMPLE_COUNT = 400
SAMPLE_RATE = 1000
EPOCH_COUNT = 3
CHECKPOINT_INTERVAL = 3
ATTEMPT_TIMEOUT_SECONDS = 240


class Attempt(NamedTuple):
    """One start of a job. Its last rank is killed at `kill_step`, unless the job has finished."""

    world_size: int
    batch_duration: float
    kill_step: int | None


class LedgerModel(torch.nn.Module):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("counts", torch.zeros(SAMPLE_COUNT, dtype=torch.int64))
        self._attempt = attempt
        self._step = 0

    def forward(self, sample_indices: torch.Tensor) -> dict[str, torch.Tensor]:
        step_counts = torch.bincount(sample_indices, minlength=SAMPLE_COUNT)
        if dist.is_initialized():
            dist.all_reduce(step_counts)
        if self._step == self._attempt.kill_step and int(os.environ["RANK"]) == self._attempt.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        self._step += 1
        self.counts += step_counts
        return {"loss": self.weight * 1}


class LedgerModule(lightning.LightningModule):
    def __init__(self, model: LedgerModel) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict) -> dict:
        return self.model(**batch)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        # This scheduler raises if the run has more steps than were estimated.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_with_lightning(model: LedgerModel, loader: shardio.Loader, directory: Path, world_size: int) -> None:
    checkpointer = lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "saved", every_n_train_steps=CHECKPOINT_INTERVAL, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world_size,
        max_epochs=EPOCH_COUNT,
        callbacks=checkpointer,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(LedgerModule(model), loader, ckpt_path=next(directory.glob("saved.ckpt"), None))


def train_with_transformers(model: LedgerModel, loader: shardio.Loader, directory: Path, world_size: int) -> None:
    arguments = transformers.TrainingArguments(
        directory,
        num_train_epochs=EPOCH_COUNT,
        gradient_accumulation_steps=2,
        save_steps=CHECKPOINT_INTERVAL,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=loader)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=any(directory.glob("checkpoint-*")))


TRAINERS = {"Lightning": train_with_lightning, "transformers": train_with_transformers}


def collate_indices(samples: list[dict]) -> dict[str, torch.Tensor]:
    indices = [sample["index"] for sample in samples if not sample["is_repeat"]]
    return {"sample_indices": torch.tensor(indices, dtype=torch.int64)}


def run_rank(trainer_name: str, corpus: Path, directory: Path, attempt: Attempt, rank: int, port: int) -> None:
    world_size = str(attempt.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=world_size, LOCAL_WORLD_SIZE=world_size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.dup2(os.open(directory / f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    settings = {"batch_duration": attempt.batch_duration, "shuffle_buffer_size": 50, "collate_fn": collate_indices}
    model = LedgerModel(attempt)
    TRAINERS[trainer_name](model, shardio.Loader(shardio.Dataset(corpus, **settings)), directory, attempt.world_size)
    if rank == 0:
        np.save(directory / "counts.npy", model.counts.numpy())
    if dist.is_initialized():
        dist.barrier()


def run_attempt(trainer_name: str, corpus: Path, directory: Path, attempt: Attempt) -> np.ndarray | None:
    """Start or resume the job in `directory`. Return each sample's count if it finishes, or None if it is killed."""
    port = find_free_port()
    processes = [
        PROCESS_CONTEXT.Process(target=run_rank, args=(trainer_name, corpus, directory, attempt, rank, port))
        for rank in range(attempt.world_size)
    ]
    try:
        for process in processes:
            process.start()
        wait([process.sentinel for process in processes], ATTEMPT_TIMEOUT_SECONDS)
        processes[-1].join(5)
        exit_code = processes[-1].exitcode
    finally:
        for process in processes:
            process.kill()
            process.join()
    if (directory / "counts.npy").exists():
        return np.load(directory / "counts.npy")
    logs = "\n".join(path.read_text() for path in sorted(directory.glob("*.log")))
    assert exit_code == -signal.SIGKILL, f"{trainer_name}, {attempt}: exit code {exit_code}\n{logs}"
    return None


def write_corpus(directory: Path, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    with shardio.Writer(directory, codec="wav") as writer:
        for index in range(SAMPLE_COUNT):
            audio = np.zeros(rng.integers(SAMPLE_RATE // 2, 3 * SAMPLE_RATE), np.int16)
            writer.write(f"utt-{index}", audio, sample_rate=SAMPLE_RATE, index=index)
    return directory


def run_job(trainer_name: str, corpus: Path, directory: Path, rng: random.Random) -> Counter:
    """Run one job to its end, and return its event counts."""
    directory.mkdir()
    kill_count = 0
    while True:
        attempt = Attempt(rng.randint(1, 4), batch_duration=rng.choice([4, 10, 25]), kill_step=rng.randint(1, 50))
        counts = run_attempt(trainer_name, corpus, directory, attempt)
        if counts is not None:
            break
        kill_count += 1
    excess = counts - EPOCH_COUNT
    return Counter(
        jobs=1,
        kills=kill_count,
        samples=counts.sum(),
        lost=-excess[excess < 0].sum(),
        repeated=excess[excess > 0].sum(),
    )


def main(directory: Path, seconds: float, seed: int) -> list[str]:
    corpus = write_corpus(directory / "corpus", seed)
    rng = random.Random(seed)
    totals = {trainer_name: Counter() for trainer_name in TRAINERS}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for name, counts in totals.items():
            counts.update(run_job(name, corpus, directory / f"{name}-{counts['jobs']}", rng))
    columns = ["jobs", "kills", "samples", "lost", "repeated"]
    print_table(["trainer", *columns], ([name, *(f"{totals[name][key]:,}" for key in columns)] for name in totals))
    return [
        f"{name}: {totals[name][key]} samples were {key}" for name in totals for key in columns[3:] if totals[name][key]
    ]
