"""The step counts of a run's remaining epochs, which a trainer needs before it starts."""

import math

from shardio.loading.loader import Loader
from shardio.sampling.sampler import SamplerState

# Planning either amount takes under a second.
_MAX_PLANNED_SAMPLES = 5_000_000
_MAX_PLANNED_EPOCHS = 100
# Step counts vary by less than this between the epochs of a large corpus, and 100 epochs cover those of a small one.
_MARGIN = 1.01


def forecast_step_counts(loader: Loader, position: SamplerState, last_epoch: int) -> list[int]:
    """Return the step count of each epoch from that of `position` through `last_epoch`, including the steps taken.

    The counts of a long run's later epochs are upper bounds: a schedule may end slightly late, but not early.
    """
    if position.epoch > last_epoch:
        return []
    later_epochs = range(position.epoch + 1, last_epoch + 1)
    planned_epoch_count = min(_MAX_PLANNED_EPOCHS, max(1, _MAX_PLANNED_SAMPLES // len(loader.dataset.index)))
    later_counts = [loader.count_steps(SamplerState(epoch)) for epoch in later_epochs[:planned_epoch_count]]
    upper_bound = math.ceil(max(later_counts, default=0) * _MARGIN)
    return [loader.count_steps(position), *later_counts, *[upper_bound] * (len(later_epochs) - len(later_counts))]
