"""Forecast a Lightning run's step count for `estimated_stepping_batches`, and make its schedulers end with the run."""

import math
from typing import Any

from shardio.trainers.epoch_tracker import EpochTracker
from shardio.trainers.lightning_loaders import TrainingLoaders, count_first_epoch_steps

# The attributes in which torch's schedulers keep the step count that they were built for.
_SCHEDULE_LENGTH_NAMES = ("total_steps", "T_max", "total_iters")
_MAX_FORECAST_EPOCHS = 10_000


class RunSchedule:
    """The remaining steps of one call of `fit`."""

    def __init__(self, trainer: Any, loaders: TrainingLoaders) -> None:
        self._trainer = trainer
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._loaders = loaders
        self._user_max_steps: int = trainer.max_steps
        self._is_configuring_optimizers = True
        self.resumed_global_step = 0
        self._new_scheduler_states: list[tuple[Any, str, dict[str, Any]]] = []

    def forecast_longest_epoch(self, tracker: EpochTracker) -> int:
        """Return a length that bounds each remaining epoch, and makes `estimated_stepping_batches` bound the run."""
        trainer = self._trainer
        step_counts = self._forecast_step_counts(tracker)
        if not step_counts:
            return count_first_epoch_steps(tracker.loader)
        if not (self._is_configuring_optimizers and 0 < trainer.max_epochs <= _MAX_FORECAST_EPOCHS):
            return max(step_counts)
        update_count = self.resumed_global_step + self._count_remaining_updates(tracker)
        is_limit_lower = 0 <= self._user_max_steps < update_count
        is_limit_replaced = trainer.max_steps != self._user_max_steps  # `Tuner.lr_find` sets its own.
        if trainer.train_dataloader is tracker.loader and not is_limit_lower and not is_limit_replaced:
            self._epoch_loop.max_steps = update_count  # This caps the estimate at its exact value, until `start_fit`.
        mean_length: int = math.ceil(update_count / trainer.max_epochs) * trainer.accumulate_grad_batches
        return max(*step_counts, mean_length)

    def start_fit(self) -> None:
        """Called after `configure_optimizers`, and before the schedulers load their states from a checkpoint."""
        self._is_configuring_optimizers = False
        if self._loaders.update_trackers():
            step_count = self._trainer.estimated_stepping_batches
            self._new_scheduler_states = [
                (config.scheduler, name, config.scheduler.state_dict())
                for config in self._trainer.lr_scheduler_configs
                for name in _SCHEDULE_LENGTH_NAMES
                if getattr(config.scheduler, name, None) == step_count
            ]
        self._epoch_loop.max_steps = self._user_max_steps

    def resize_schedulers(self) -> None:
        """Make each schedule end with the run, if a resume on another world size or budget has changed its length."""
        for scheduler, name, new_state in self._new_scheduler_states:
            if getattr(scheduler, name) != new_state[name]:
                step = scheduler.last_epoch
                if self._trainer.strategy.restore_checkpoint_after_setup:  # The estimate was that of a new run.
                    step = max(0, new_state[name] - max(map(self._count_remaining_updates, self._loaders.trackers)))
                scheduler.load_state_dict(new_state | {"last_epoch": step})

    def close(self) -> None:
        if self._is_configuring_optimizers:
            self._epoch_loop.max_steps = self._user_max_steps

    def _forecast_step_counts(self, tracker: EpochTracker) -> list[int]:
        from shardio.trainers.forecast import forecast_step_counts

        trainer = self._trainer
        position = tracker.loader.position
        last_epoch = position.epoch + _MAX_FORECAST_EPOCHS
        if trainer.max_epochs >= 0:
            last_epoch = min(last_epoch, tracker.get_final_epoch(trainer.max_epochs - 1, trainer.current_epoch))
        if self._user_max_steps >= 0:  # No epoch is less than half as long as another.
            batch_count = self._user_max_steps * trainer.accumulate_grad_batches
            epoch_count = 2 * batch_count // max(1, count_first_epoch_steps(tracker.loader))
            last_epoch = min(last_epoch, position.epoch + epoch_count + 1)
        return forecast_step_counts(tracker.loader, position, last_epoch)

    def _count_remaining_updates(self, tracker: EpochTracker) -> int:
        accumulation: int = self._trainer.accumulate_grad_batches
        update_counts = [math.ceil(step_count / accumulation) for step_count in self._forecast_step_counts(tracker)]
        return sum(update_counts) - tracker.loader.position.step // accumulation
