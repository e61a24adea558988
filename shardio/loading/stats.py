"""Counters and timers of a loader."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import sub
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shardio.dataset.sample_index import SampleIndex

STAGES = ("read", "decode", "transform", "collate", "transfer")


class SourceStats(NamedTuple):
    """The totals of one source.

    Attributes:
        samples: The number of samples that this rank has received.
        hours: The duration of their audio.
        passes: The passes that all ranks together have made over the source, estimated from this rank's `samples`.
    """

    samples: int = 0
    hours: float = 0.0
    passes: float = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats:
    """Totals over the batches that this rank has received. `later - earlier` gives the totals of an interval.

    Attributes:
        batches: The number of batches.
        samples: The number of samples, repeats included.
        repeats: The samples that were repeated to equalize step counts across ranks.
        audio_seconds: The duration of the audio, without padding.
        padded_seconds: The duration of the audio, with padding.
        elapsed_seconds: The time inside `for` loops over the loader, loop bodies included.
        wait_seconds: The part of `elapsed_seconds` in which a loop waited for its next batch.
        read_seconds: The time spent reading. Like the next four, it is summed over threads and workers.
        decode_seconds: The time spent decoding.
        transform_seconds: The time spent in `preprocess` and transforms.
        collate_seconds: The time spent collating.
        transfer_seconds: The time spent copying to pinned memory or to the device.
        cache_hits: The reads of a remote corpus that did not wait for the network.
        cache_misses: The reads that did.
        retries: The retried requests.
        skipped_samples: The corrupt samples that were skipped under `max_bad_samples`.
        sources: A `(samples, hours, passes)` named tuple for each source, by its name or location. `passes` is that of
            all ranks together, estimated from this rank's samples.
    """

    batches: int = 0
    samples: int = 0
    repeats: int = 0
    audio_seconds: float = 0.0
    padded_seconds: float = 0.0
    elapsed_seconds: float = 0.0
    wait_seconds: float = 0.0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0
    collate_seconds: float = 0.0
    transfer_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    retries: int = 0
    skipped_samples: int = 0
    sources: dict[str, SourceStats] = field(default_factory=dict, hash=False)

    def __sub__(self, earlier: Stats) -> Stats:
        totals = {name: total - getattr(earlier, name) for name, total in self.to_json().items()}
        sources = {
            name: SourceStats._make(map(sub, source, earlier.sources.get(name, SourceStats()), strict=True))
            for name, source in self.sources.items()
        }
        return Stats(**totals, sources=sources)

    def __str__(self) -> str:
        stages = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in self.stage_seconds.items())
        return (
            f"{self.batches:,} batches, {self.audio_seconds_per_second:,.0f} audio s/s, waited {self.wait_share:.1%}, "
            f"padding {self.padding_share:.1%}; {stages}; cache hits {self.cache_hits:,}, "
            f"misses {self.cache_misses:,}, retries {self.retries:,}, skipped {self.skipped_samples:,}"
        )

    def to_json(self) -> dict[str, float]:
        """Return the totals other than `sources` by attribute name, as `shardio bench --json` prints them."""
        return {name: getattr(self, name) for name in self.__slots__ if name != "sources"}

    @property
    def audio_seconds_per_second(self) -> float:
        """The throughput: `audio_seconds / elapsed_seconds`."""
        return _compute_ratio(self.audio_seconds, self.elapsed_seconds)

    @property
    def wait_share(self) -> float:
        """The fraction of `elapsed_seconds` in which the loop waited for a batch."""
        return _compute_ratio(self.wait_seconds, self.elapsed_seconds)

    @property
    def padding_share(self) -> float:
        """The fraction of `padded_seconds` that is padding."""
        return _compute_ratio(self.padded_seconds - self.audio_seconds, self.padded_seconds)

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The time of each stage. It is summed over threads and workers, so it can exceed `elapsed_seconds`."""
        return {stage: getattr(self, f"{stage}_seconds") for stage in STAGES}


class StatsAccumulator(dict[str, float]):
    """Running totals, keyed by the field names of `Stats`. It is not thread-safe."""

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self[name] = self.get(name, 0) + amount

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to `stage`. It costs about 2 µs, so use it per batch and not per sample."""
        start_time = perf_counter()
        try:
            yield
        finally:
            self.add(**{f"{stage}_seconds": perf_counter() - start_time})


class SourceTotals:
    """Running totals for each source of a dataset."""

    def __init__(self, source_count: int) -> None:
        self._sample_counts = np.zeros(source_count, np.int64)
        self._seconds = np.zeros(source_count)

    def add_batch(self, source_indices: Any, seconds: ArrayLike) -> None:
        np.add.at(self._sample_counts, source_indices, 1)
        np.add.at(self._seconds, source_indices, seconds)

    def build_stats(self, index: SampleIndex, world_size: int) -> dict[str, SourceStats]:
        totals = zip(self._sample_counts.tolist(), self._seconds.tolist(), index.source_sample_counts, strict=True)
        return {
            name: SourceStats(sample_count, seconds / 3600, _compute_ratio(sample_count * world_size, source_size))
            for name, (sample_count, seconds, source_size) in zip(index.id_map.source_names, totals, strict=True)
        }


def _compute_ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0
