"""Ranks are killed, and resume on another world size after the weights, the sources, the corpora or the filters change.

The last run has no weights, so its first epoch finishes the pass of each source. All samples of a source that were
selected throughout must then have been delivered equally often, and no other sample more often.
"""

import logging
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np

import shardio
from benchmarks.harness import SAMPLE_RATE, print_table
from benchmarks.stress.processes import receive_reports, start_ranks

SAMPLE_COUNTS = {"large": 1500, "medium": 700, "small": 300, "late": 400}
MAX_DURATIONS = [None, 0.28, 0.25]
MAX_STEPS_PER_RUN = 60
CHECKPOINT_PROBABILITY = 0.3


def create_loader(**settings: object) -> shardio.Loader:
    logging.disable(logging.WARNING)
    return shardio.Loader(shardio.Dataset(shuffle_buffer_size=50, **settings), allow_changes=True)


class Experiment:
    """The corpora, the current settings, and the ledger of the samples that the last checkpoint covers."""

    def __init__(self, directory: Path, seed: int) -> None:
        self._directory = directory
        self._rng = random.Random(seed)
        self._samples: dict[str, dict] = {}
        self._names = list(SAMPLE_COUNTS)[:-1]
        self._checkpoint: dict | None = None
        for name, sample_count in SAMPLE_COUNTS.items():
            self._append_samples(name, sample_count)
        self.always_selected = set(self._samples)
        self.deliveries = Counter[str]()
        self.excluded_delivery_count = 0

    def change_corpora(self) -> None:
        name = self._rng.choice(self._names)
        self._append_samples(name, self._rng.randint(1, 40))
        keys = self._rng.sample([key for key in self._samples if key.startswith(name)], 5)
        for key in keys:
            self._samples[key]["score"] = self._rng.random()
        shardio.annotate(self._directory / name, {key: {"score": self._samples[key]["score"]} for key in keys})
        self._names = self._rng.sample(list(SAMPLE_COUNTS), len(SAMPLE_COUNTS))

    def run_ranks(self, is_last_run: bool = False) -> None:
        """Run with random settings, until a kill or, in the last run, until the end of the epoch."""
        settings, selected_keys = self._choose_settings(is_weighted=not is_last_run)
        self.always_selected &= selected_keys
        unsaved_keys = []
        with start_ranks(create_loader, settings, self._checkpoint) as (_, connections):
            for _ in range(10**9 if is_last_run else self._rng.randint(1, MAX_STEPS_PER_RUN)):
                reports = receive_reports(connections)
                keys = [key for report in reports for key in report.keys]
                self.excluded_delivery_count += len(set(keys) - selected_keys)
                unsaved_keys += keys
                if is_last_run or self._rng.random() < CHECKPOINT_PROBABILITY:
                    self._checkpoint = reports[0].state
                    self.deliveries.update(unsaved_keys)
                    unsaved_keys.clear()
                if is_last_run and not reports[0].state["step"]:
                    break
                for connection in connections:
                    connection.send(None)

    def _choose_settings(self, is_weighted: bool) -> tuple[dict, set[str]]:
        rng = self._rng
        weights = [1, *rng.choices([0, 1, 5, shardio.Schedule({0: 1, 20_000: 4}, interpolate=True)], k=3)]
        sources = [
            shardio.Source(self._directory / name, weight=weight if is_weighted else None)
            for name, weight in zip(self._names, weights, strict=False)
        ]
        mix_options = {"temperature": rng.choice([0.5, 1]), "epoch_size": rng.choice([None, 900])}
        max_score = rng.uniform(0.8, 1)
        max_duration = rng.choice(MAX_DURATIONS)
        excluded_keys = rng.sample(list(self._samples), 3)
        selected_keys = {
            key
            for key, sample in self._samples.items()
            if sample["score"] < max_score and sample["frames"] <= (max_duration or 1) * SAMPLE_RATE
        }
        settings = {
            "corpus": shardio.Mix(sources, **(mix_options if is_weighted else {})),
            "filters": [f"score < {max_score}", shardio.Keys(excluded_keys, exclude=True)],
            "max_duration": max_duration,
            "world_size": rng.randint(1, 4),
            "batch_duration": rng.choice([1, 3]),
        }
        return settings, selected_keys - set(excluded_keys)

    def _append_samples(self, name: str, count: int) -> None:
        with shardio.Writer(self._directory / name, codec="wav", append=True) as writer:
            for _ in range(count):
                key = f"{name}-{len(self._samples)}"
                sample = {"score": self._rng.random(), "frames": self._rng.randint(100, int(0.3 * SAMPLE_RATE))}
                writer.write(key, np.zeros(sample["frames"], np.int16), sample_rate=SAMPLE_RATE, score=sample["score"])
                self._samples[key] = sample


def main(directory: Path, seconds: float, seed: int) -> list[str]:
    experiment = Experiment(directory, seed)
    deadline = time.monotonic() + seconds
    change_count = 0
    while not change_count or time.monotonic() < deadline:
        experiment.run_ranks()
        experiment.change_corpora()
        change_count += 1
    experiment.run_ranks(is_last_run=True)

    errors = Counter(lost=0, repeated=0, excluded=experiment.excluded_delivery_count)
    for name in SAMPLE_COUNTS:
        counts = Counter(experiment.deliveries[key] for key in experiment.always_selected if key.startswith(name))
        [(pass_count, _)] = counts.most_common(1)
        errors["lost"] += sum(sample_count for count, sample_count in counts.items() if count < pass_count)
        errors["repeated"] += sum(
            count > pass_count for key, count in experiment.deliveries.items() if key.startswith(name)
        )
    totals = {"changes": change_count, "samples": experiment.deliveries.total(), **errors}
    print_table(totals, [[f"{count:,}" for count in totals.values()]])
    return [f"{count:,} samples were {name}" for name, count in errors.items() if count]
