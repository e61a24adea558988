"""How a run divides its samples among the sources, from their weights alone."""

from itertools import pairwise
from typing import Any

import numpy as np

from shardio.dataset.sample_index import SampleIndex

_INTERVAL_COUNT = 200


def preview_run(index: SampleIndex, epoch_count: int | None = None) -> dict[str, Any]:
    """Return each source's share in consecutive intervals of `epoch_count` epochs, and its passes in all of them.

    The default is one epoch, or enough to include the last point of a schedule.
    """
    schedule = index.schedule
    epoch_count = epoch_count or 1 + (schedule.points[-1] // len(index) if schedule else 0)
    sample_count = epoch_count * len(index)
    if schedule:
        points = [point for point in schedule.points if point < sample_count]
        positions = np.union1d(np.arange(_INTERVAL_COUNT + 1) * sample_count // _INTERVAL_COUNT, points)
        totals = schedule.integrate_shares(positions)
        draw_counts = schedule.count_draws(sample_count)
    else:
        quotas = [quota.samples_per_epoch for quota in index.source_quotas] or index.source_sample_counts
        draw_counts = [epoch_count * quota for quota in quotas]
        positions = np.array([0, sample_count])
        totals = np.array([[0] * len(quotas), draw_counts], np.float64)
    shares = np.diff(totals, axis=0) / np.diff(positions)[:, None]
    sources = zip(index.id_map.source_names, draw_counts, index.source_sample_counts, shares.T, strict=True)
    return {
        "epochs": epoch_count,
        "samples": sample_count,
        "intervals": list(pairwise(positions.tolist())),
        "sources": [
            {"source": name, "samples": count, "passes": count / max(1, size), "shares": values.round(6).tolist()}
            for name, count, size, values in sources
        ],
    }
