"""Find the shardio loaders of a Lightning trainer, and carry their positions across checkpoints, reloads and fits.

Lightning does not load a loader's state from an end-of-epoch checkpoint, after `estimated_stepping_batches` has been
read, or through a wrapper that has no `load_state_dict`. It also starts each reloaded loader at epoch 0.
"""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardio.errors import ResumeError
from shardio.loading.trainer_hooks import find_wrapped_instances
from shardio.trainers.epoch_tracker import EpochTracker

if TYPE_CHECKING:
    from shardio.loading.loader import Loader

_CHECKPOINT_KEY = "shardio"

_logger = logging.getLogger("shardio")


class TrainingLoaders:
    """The `EpochTracker` of each loader that `trainer` trains on, or last trained on."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._saved_positions: list[Mapping[str, Any]] = []
        self.trackers: list[EpochTracker] = []

    def update_trackers(self) -> list[EpochTracker]:
        """Return `trackers`. A new loader continues from the checkpoint, or else from the loader that it replaces."""
        if self._trainer.train_dataloader is None:
            return []
        loaders = find_loaders(self._trainer, self._trainer.train_dataloader)
        if loaders != [tracker.loader for tracker in self.trackers]:
            previous_positions = [tracker.save_position() for tracker in self.trackers]
            self.close()
            self.trackers = [EpochTracker(loader) for loader in loaders]
            self._load_positions(self._saved_positions or previous_positions)
        return self.trackers

    def close(self, trained_step_count: int = 0, max_untrained_batches: int = 0) -> None:
        """Stop each loader at the first batch that was not trained on."""
        for tracker in self.trackers:
            tracker.rewind(trained_step_count, max_untrained_batches)
            tracker.loader.close()

    def write_checkpoint(self, checkpoint: dict[str, Any], trained_step_count: int, max_untrained_batches: int) -> None:
        self.update_trackers()
        if self.trackers:
            checkpoint[_CHECKPOINT_KEY] = [
                tracker.save_position(trained_step_count, max_untrained_batches) for tracker in self.trackers
            ]

    def read_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """A checkpoint of release 0.1 has only the states that Lightning saved."""
        self.close()
        self.trackers = []
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
        self._saved_positions = checkpoint.get(_CHECKPOINT_KEY) or [
            {"state": state, "epoch_offset": 0}
            for state in fit_loop.get("state_dict", {}).get("combined_loader", [])
            if isinstance(state, Mapping) and {"dataset", "legs"} <= state.keys()
        ]
        if self._saved_positions and fit_loop:
            _reopen_stopped_epoch(fit_loop)

    def finish_restore(self) -> None:
        """Load the checkpoint's positions for the last time, over any that Lightning has loaded."""
        self._load_positions(self._saved_positions)
        self._saved_positions = []

    def _load_positions(self, saved_positions: Sequence[Mapping[str, Any]]) -> None:
        for tracker, saved_position in zip(self.trackers, saved_positions, strict=False):
            if not self._saved_positions and (tracker.loader.epoch or tracker.loader.position.step):
                continue  # The user has chosen the position of this replacement.
            try:
                tracker.load_position(saved_position)
            except ResumeError as error:
                is_mid_epoch = self._trainer.fit_loop.restarting
                if is_mid_epoch and not self._trainer.reload_dataloaders_every_n_epochs:
                    raise
                _logger.info("The next Lightning epoch uses a different dataset, which starts at step 0: %s", error)


def _reopen_stopped_epoch(fit_loop: dict[str, Any]) -> None:
    """Edit a checkpoint's counters: Lightning counts an epoch as finished if `max_time` or `max_steps` stopped it."""
    if fit_loop["epoch_loop.batch_progress"]["is_last_batch"]:
        return
    for counters in fit_loop["epoch_progress"].values():
        if counters["ready"] == counters["processed"] > 0:
            counters["processed"] = counters["completed"] = counters["ready"] - 1


def flatten_dataloaders(dataloaders: Any) -> Iterator[Any]:
    """Yield the iterables in a nested collection, in Lightning's order."""
    if isinstance(dataloaders, dict | list | tuple):
        for item in dataloaders.values() if isinstance(dataloaders, dict) else dataloaders:
            yield from flatten_dataloaders(item)
    elif dataloaders is not None:
        yield dataloaders


def find_loaders(trainer: Any, dataloaders: Any) -> list[Loader]:
    """Return the `Loader`s that are in `dataloaders`, directly or inside wrappers."""
    if "shardio.loading.loader" not in sys.modules:
        return []
    from torch.nn import Module

    from shardio.loading.loader import Loader

    opaque_classes = (type(trainer), Module)  # These can refer to loaders that the wrapper does not iterate.
    return [
        loader
        for iterable in flatten_dataloaders(dataloaders)
        for loader in find_wrapped_instances(iterable, Loader, opaque_classes)
    ]


def count_first_epoch_steps(loader: Loader) -> int:
    from shardio.sampling.sampler import SamplerState

    return loader.dataset.count_steps(SamplerState(0))
