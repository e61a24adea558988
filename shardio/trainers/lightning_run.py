"""Make each epoch of Lightning one epoch of the loader, although their step counts vary.

Lightning reads a loader's length when it sets up its data, and never takes more steps in an epoch than that. So the
loader first reports the length of the run's longest epoch, and each epoch then lowers the trainer's step count to its
own.

Lightning imports this module wherever shardio is installed, so it imports the rest of shardio only when it is in use.
"""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardio.errors import ShardioError
from shardio.trainers.epoch_tracker import MAX_UNTRAINED_BATCHES, EpochTracker
from shardio.trainers.lightning_loaders import (
    TrainingLoaders,
    count_first_epoch_steps,
    find_loaders,
    flatten_dataloaders,
)
from shardio.trainers.lightning_schedule import RunSchedule

if TYPE_CHECKING:
    from shardio.loading.loader import Loader


class LightningRun:
    """Implements `TrainerRun` for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, loaders: TrainingLoaders) -> None:
        self._trainer = trainer
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._loaders = loaders
        self.schedule = RunSchedule(trainer, loaders)

        self._max_epoch_length: float = 0
        self._stops_at_shortest_loader = False
        self._epoch_length: float | None = None
        self._is_epoch_running = False
        self._wrapper_may_prefetch = False
        # The steps of the current epoch before the checkpoint, and those that have started since.
        self._resumed_step_count = 0
        self._started_step_count = 0

    def count_steps(self, loader: Loader) -> int | None:
        self._set_replica_size(loader)
        if self._is_replaying(loader):
            return count_first_epoch_steps(loader)
        if not (tracker := self._find_tracker(loader)):
            return None
        if self._has_batch_limit():
            return count_first_epoch_steps(loader)
        if self._is_epoch_running:
            return self._resumed_step_count + tracker.count_epoch_batches(self._trainer.current_epoch)
        length = self.schedule.forecast_longest_epoch(tracker)
        if tracker is self._loaders.trackers[0] and self._get_other_lengths(loader) == {length}:
            return length + 1  # Only unequal lengths let `_record_data_setup` tell how Lightning combines the loaders.
        return length

    def start_loop(self, loader: Loader) -> Iterator[Any] | None:
        self._set_replica_size(loader)
        if self._is_replaying(loader):
            return loader.replay_first_epoch()
        if not (tracker := self._find_tracker(loader)):
            return None
        self._loaders.finish_restore()
        if tracker.is_exhausted and (self._started_step_count or tracker.batch_count <= 1):
            return tracker.iterate_batches()
        if self._started_step_count and tracker.batch_count:  # This is a hook's loop, beside the trainer's.
            return loader.replay_first_epoch()
        tracker.rewind()  # Any earlier loop was a hook's.
        if self._is_epoch_running:
            self._set_epoch_length()
        else:
            tracker.batch_limit = loader.count_remaining_steps(loader.epoch + 1)
        return tracker.iterate_batches()

    def write_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._loaders.write_checkpoint(checkpoint, *self._count_trained_and_untrained())

    def read_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        self._loaders.read_checkpoint(checkpoint)
        self.schedule.resumed_global_step = checkpoint.get("global_step", 0)

    def start_training(self) -> bool:
        """Start the first epoch, which can be a resumed one. Return whether the trainer has a shardio loader."""
        if not self._loaders.update_trackers():
            return False
        self._loaders.finish_restore()
        self.schedule.resize_schedulers()
        progress = self._epoch_loop.batch_progress
        if self._epoch_loop.restarted_on_train_batch_end and progress.is_last_batch:
            # Lightning has moved to the next epoch, but would reset these counters only if that epoch is not longer.
            progress.reset_on_run()
            progress.current.completed = -1  # It is about to count the checkpoint's step as completed.
        fit_loop = self._trainer.fit_loop
        if fit_loop.restarted_on_epoch_end:  # With `max_steps`, Lightning would count that epoch twice.
            fit_loop.epoch_progress.current.processed -= 1
            fit_loop.epoch_progress.total.processed -= 1
        self.start_epoch()
        return True

    def start_epoch(self) -> None:
        if not self._loaders.update_trackers():
            return
        trainer = self._trainer
        self._is_epoch_running = False
        if trainer.num_training_batches != self._epoch_length:
            self._record_data_setup()
        progress = self._epoch_loop.batch_progress.current
        self._resumed_step_count = progress.processed if self._epoch_loop.restarting else 0
        self._is_epoch_running = True
        self._set_epoch_length()
        if trainer.num_training_batches > self._max_epoch_length:
            self._repeat_data_setup()

    def start_step(self) -> None:
        self._started_step_count += 1
        progress = self._epoch_loop.batch_progress
        if self._loaders.trackers and progress.current.ready == self._trainer.num_training_batches:
            progress.is_last_batch = True  # In the first epoch, Lightning's fetcher expects the longest one.

    def end_epoch(self) -> None:
        epoch = self._trainer.current_epoch
        if all(tracker.is_exhausted for tracker in self._loaders.trackers):
            self._wrapper_may_prefetch = False  # Batches that had no step were dropped by the wrapper.
        for tracker in self._loaders.trackers:
            tracker.rewind(*self._count_trained_and_untrained())
            if tracker.loader.epoch > tracker.get_final_epoch(epoch + 1, epoch):  # It has cycled.
                tracker.epoch_offset = None
        self._started_step_count = 0
        self._is_epoch_running = False

    def close(self) -> None:
        self.schedule.close()
        self._loaders.close(*self._count_trained_and_untrained())

    def _find_tracker(self, loader: Loader) -> EpochTracker | None:
        trackers = self._loaders.update_trackers() if self._trainer.state.fn == "fit" else []
        return next((tracker for tracker in trackers if tracker.loader is loader), None)

    def _is_replaying(self, loader: Loader) -> bool:
        """Return whether every loop over `loader` must yield the same batches."""
        trainer = self._trainer
        # After a `fit`, `val_dataloaders` still returns the loaders of that call instead of those of `validate`.
        if trainer.state.fn in ("validate", "predict"):
            return True
        if trainer.testing or trainer.validating or trainer.sanity_checking:
            dataloaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            if loader in find_loaders(trainer, dataloaders):
                return True
        return bool(trainer.overfit_batches and self._find_tracker(loader))

    def _set_replica_size(self, loader: Loader) -> None:
        if sampler_options := self._trainer.distributed_sampler_kwargs:
            loader.dataset.replica_size = self._trainer.world_size // sampler_options["num_replicas"]

    def _has_batch_limit(self) -> bool:
        """Return whether `limit_train_batches` makes each epoch a fixed number of steps of the loaders' streams."""
        limit = self._trainer.limit_train_batches
        if isinstance(limit, float):
            return limit < 1
        return any(limit < count_first_epoch_steps(tracker.loader) for tracker in self._loaders.trackers)

    def _record_data_setup(self) -> None:
        self._max_epoch_length = self._trainer.num_training_batches
        lengths = self._get_iterable_lengths()
        # Lightning does not expose the mode of its `CombinedLoader`.
        self._stops_at_shortest_loader = 2 * self._max_epoch_length < min(lengths) + max(lengths)

    def _repeat_data_setup(self) -> None:
        """Make Lightning read the lengths again. Its first reading can precede the loading of the checkpoint."""
        trainer = self._trainer
        reload_interval = trainer.reload_dataloaders_every_n_epochs
        trainer.reload_dataloaders_every_n_epochs = -1  # A reload is due in any epoch.
        try:
            trainer.fit_loop.setup_data()
        finally:
            trainer.reload_dataloaders_every_n_epochs = reload_interval
        self._max_epoch_length = trainer.num_training_batches

    def _set_epoch_length(self) -> None:
        trainer = self._trainer
        for tracker in self._loaders.trackers:
            tracker.batch_limit = len(tracker.loader) - self._resumed_step_count
        self._wrapper_may_prefetch = self._has_length_preserving_wrappers()
        if self._has_batch_limit() or trainer.num_training_batches == math.inf:
            return
        self._validate_wrapper_length()
        lengths = self._get_iterable_lengths()
        self._epoch_length = min(lengths) if self._stops_at_shortest_loader else max(lengths)
        trainer.fit_loop.max_batches = self._epoch_length
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(self._epoch_length * trainer.val_check_interval))

    def _get_iterable_lengths(self) -> list[float]:
        limit = self._trainer.limit_train_batches
        return [
            min(_get_length(iterable), limit if isinstance(limit, int) else math.inf)
            for iterable in flatten_dataloaders(self._trainer.train_dataloader)
        ]

    def _get_other_lengths(self, loader: Loader) -> set[float]:
        iterables = flatten_dataloaders(self._trainer.train_dataloader)
        return {_get_length(iterable) for iterable in iterables if loader not in find_loaders(self._trainer, iterable)}

    def _has_length_preserving_wrappers(self) -> bool:
        """Return whether there are wrappers, and each makes one step of each batch of its loaders."""
        length_matches = {
            _get_length(iterable) == len(loader)
            for iterable in flatten_dataloaders(self._trainer.train_dataloader)
            for loader in find_loaders(self._trainer, iterable)
            if loader is not iterable
        }
        return length_matches == {True}

    def _validate_wrapper_length(self) -> None:
        wrapper = self._trainer.train_dataloader
        loader, *other_loaders = (tracker.loader for tracker in self._loaders.trackers)
        is_wrapper = not other_loaders and not isinstance(wrapper, dict | list | tuple)
        if is_wrapper and len(loader) != _get_length(wrapper) == count_first_epoch_steps(loader):
            raise ShardioError(
                f"len({type(wrapper).__name__}) is {len(wrapper)}, but this epoch of its loader has {len(loader)} "
                "steps. Its __len__ must call len(loader) each time, because the step count varies between epochs"
            )

    def _count_trained_and_untrained(self) -> tuple[int, int]:
        """Return this epoch's finished steps since the checkpoint, and the most batches that are untrained."""
        progress = self._epoch_loop.batch_progress.current
        unfinished_count = min(self._started_step_count, progress.ready - progress.processed)
        trained_count = self._started_step_count - unfinished_count
        if self._wrapper_may_prefetch:
            return trained_count, MAX_UNTRAINED_BATCHES
        prefetched_count = int(self._trainer.num_training_batches == math.inf)
        return trained_count, unfinished_count + prefetched_count


def _get_length(iterable: Any) -> float:
    try:
        return len(iterable)
    except TypeError, NotImplementedError:
        return math.inf
