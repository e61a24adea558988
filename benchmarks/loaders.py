"""The loaders that can read a shardio dataset, with default settings. Those with worker processes get one per core."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import lightning
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.harness import BATCH_SECONDS, SAMPLE_RATE
from shardio import Dataset, Loader
from shardio.concurrency import get_cpu_count

PathOrUrl = Path | str


def create_dataset(corpus: PathOrUrl, **settings: object) -> Dataset:
    if "batch_frames" not in settings:
        settings = {"batch_duration": BATCH_SECONDS, "sample_rate": SAMPLE_RATE, **settings}
    return Dataset(corpus, **settings)


def create_thread_loader(corpus: PathOrUrl, **settings: object) -> Loader:
    return Loader(create_dataset(corpus, **settings))


def create_process_loader(corpus: PathOrUrl, **settings: object) -> Loader:
    return Loader(create_dataset(corpus, **settings), num_workers=get_cpu_count())


def create_data_loader(corpus: PathOrUrl, **settings: object) -> Iterable[dict]:
    return DataLoader(create_dataset(corpus, **settings), batch_size=None, num_workers=get_cpu_count())


def create_stateful_data_loader(corpus: PathOrUrl, **settings: object) -> Iterable[dict]:
    return StatefulDataLoader(create_dataset(corpus, **settings), batch_size=None, num_workers=get_cpu_count())


def run_lightning_epoch(corpus: PathOrUrl, **settings: object) -> Iterable[dict]:
    """Run `Trainer.fit` for one epoch, and return the length tensors of each batch."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = _LengthRecorder()
    # The trainer keeps a reference to the loader, whose threads would otherwise outlive the measurement.
    with closing(create_thread_loader(corpus, **settings)) as loader:
        trainer.fit(model, loader)
    return model.batch_lengths


class _LengthRecorder(lightning.LightningModule):
    """A model without parameters, whose training step only records the lengths of the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.batch_lengths: list[dict] = []

    def training_step(self, batch: dict) -> None:
        self.batch_lengths.append({name: value for name, value in batch.items() if name.endswith("_lens")})

    def configure_optimizers(self) -> None:
        return None
