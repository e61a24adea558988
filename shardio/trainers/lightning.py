"""The callback that makes `trainer.fit(model, loader)` correct in Lightning.

Lightning adds it to every `Trainer` through the `callbacks_factory` entry point. It does nothing unless one of the
trainer's data loaders is, or wraps, a shardio `Loader`. `LightningRun` has the logic.
"""

import sys
from importlib import import_module
from typing import Any

from shardio.errors import ShardioError
from shardio.loading.trainer_hooks import active_runs
from shardio.trainers.lightning_loaders import TrainingLoaders, flatten_dataloaders
from shardio.trainers.lightning_run import LightningRun


def create_callback(package: str = "lightning.pytorch") -> Any:
    """Return the callback as a subclass of the `Callback` of `package`. This is the entry point."""
    base_class = import_module(package).Callback
    return type(LoaderCallback.__name__, (LoaderCallback, base_class), {})(package)


def create_pytorch_lightning_callback() -> Any:
    """The entry point for the standalone `pytorch_lightning` distribution."""
    return create_callback("pytorch_lightning")


class LoaderCallback:
    """Forwards Lightning's hooks to the `LightningRun` that `setup` creates."""

    def __init__(self, package: str) -> None:
        self._package = package
        # It outlives `teardown` and `on_exception`, because a checkpoint can be saved after either.
        self._run: LightningRun | None = None
        self._loaders: TrainingLoaders | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return create_callback, (self._package,)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()
        self._loaders = self._loaders or TrainingLoaders(trainer)
        self._run = LightningRun(trainer, self._loaders)
        active_runs.append(self._run)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_run()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run:
            self._run.write_checkpoint(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run and trainer.state.fn == "fit":
            self._run.read_checkpoint(checkpoint)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.schedule.start_fit()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _validate_no_bare_dataset(trainer)
        if self._run and self._run.start_training():
            # A progress bar reads the epoch's length in its own `on_train_epoch_start`.
            trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.start_epoch()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.start_step()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_epoch()

    def _end_run(self) -> None:
        if self._run and self._run in active_runs:
            active_runs.remove(self._run)
            self._run.close()


def _validate_no_bare_dataset(trainer: Any) -> None:
    """Lightning calls `set_epoch` only on samplers, and a `DataLoader` over an iterable dataset has none."""
    if "shardio.loading.dataset" not in sys.modules or trainer.max_epochs == 1:
        return
    from torch.utils.data import DataLoader

    from shardio.loading.dataset import Dataset

    for iterable in flatten_dataloaders(trainer.train_dataloader):
        dataset = iterable.dataset if isinstance(iterable, DataLoader) else iterable
        if isinstance(dataset, Dataset) and dataset.config.shuffle:
            raise ShardioError(
                f"Lightning does not call set_epoch on a dataset, so with max_epochs={trainer.max_epochs} every epoch "
                "would have the same batches. Use shardio.Loader instead of the DataLoader"
            )
