"""Divide a loader's batches into the epochs of a trainer that drives it only through `len()` and `iter()`."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardio.loading.loader import Loader
    from shardio.sampling.sampler import SamplerState

# The most batches that can be taken back: those of the current step, and those that were prefetched.
MAX_UNTRAINED_BATCHES = 1000


class EpochTracker:
    """Yields one loader's batches for the trainer's current epoch, and takes back those that were not trained on.

    Attributes:
        loader: The training loader.
        epoch_offset: The trainer's epoch `n` ends with the loader's epoch `n + epoch_offset`. If it is None, the
            trainer's current epoch ends with the loader's.
        batch_limit: The number of batches that a loop yields in this epoch.
        batch_count: The number of batches yielded in this epoch.
        is_exhausted: Whether a loop has reached `batch_limit`.
    """

    def __init__(self, loader: Loader) -> None:
        loader.undo_peek()
        self.loader = loader
        self.epoch_offset: int | None = None
        self.batch_limit = 0
        self.batch_count = 0
        self.is_exhausted = False
        self._restart()

    def get_final_epoch(self, trainer_epoch: int, current_trainer_epoch: int) -> int:
        """Return the loader's epoch that ends with `trainer_epoch`."""
        if self.epoch_offset is None:
            return trainer_epoch + self._start_position.epoch - current_trainer_epoch
        return trainer_epoch + self.epoch_offset

    def count_epoch_batches(self, trainer_epoch: int) -> int:
        """Return `batch_count` plus the number of batches from the loader's position to the end of `trainer_epoch`."""
        if self._was_moved():
            self.rewind()
        final_epoch = self.get_final_epoch(trainer_epoch, trainer_epoch)
        self.epoch_offset = final_epoch - trainer_epoch
        if self._start_position.epoch > final_epoch:  # Any batch so far was prefetched from the next epoch.
            return 0
        # A loader that is combined with a shorter one falls behind, but needs at most two epochs to fill one.
        final_epoch = min(final_epoch, self.loader.epoch + 1)
        return self.batch_count + self.loader.count_remaining_steps(final_epoch + 1)

    def iterate_batches(self) -> Iterator[Any]:
        """Yield batches up to `batch_limit`. A loop after that has no limit: it cycles beside a longer loader."""
        is_cycling = self.is_exhausted
        positions = self._positions
        if is_cycling or self.batch_count < self.batch_limit:
            for batch in self.loader.iterate_epochs():
                self.batch_count += 1
                positions.append(self.loader.position)
                yield batch
                if positions is not self._positions:  # `rewind` has ended this loop.
                    return
                if not is_cycling and self.batch_count >= self.batch_limit:
                    break
        self.is_exhausted = True

    def rewind(self, trained_step_count: int = 0, max_untrained_batches: int = 0) -> None:
        """Move the loader back to the first batch that was not trained on, and count batches from there."""
        if self._was_moved():
            self.epoch_offset = None
        self.loader.seek_to(self._get_trained_position(trained_step_count, max_untrained_batches))
        self._restart()

    def save_position(self, trained_step_count: int = 0, max_untrained_batches: int = 0) -> dict[str, Any]:
        """Return the position to which `rewind` would move, as JSON."""
        position = self._get_trained_position(trained_step_count, max_untrained_batches)
        return {"state": self.loader.save_position(position), "epoch_offset": self.epoch_offset}

    def load_position(self, saved_position: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(saved_position["state"])
        self.epoch_offset = saved_position["epoch_offset"]
        self._restart()

    def _get_trained_position(self, trained_step_count: int, max_untrained_batches: int) -> SamplerState:
        """`max_untrained_batches` bounds the result's distance from the loader, because a wrapper can merge batches."""
        if self._was_moved():
            return self.loader.position
        if not trained_step_count:
            return self._start_position
        untrained_count = min(max(0, self.batch_count - trained_step_count), max_untrained_batches)
        return self._positions[-1 - untrained_count]

    def _was_moved(self) -> bool:
        """Return whether the user's `set_epoch` or `load_state_dict` has changed the loader's position."""
        return self.loader.position != self._positions[-1]

    def _restart(self) -> None:
        self.batch_count = 0
        self.is_exhausted = False
        self._start_position = self.loader.position
        self._positions: deque[SamplerState] = deque([self._start_position], MAX_UNTRAINED_BATCHES + 1)
