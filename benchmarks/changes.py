"""Resuming with `allow_changes` on a synthetic index of 1,000 sources and 100 million samples, on 8 ranks.

A run makes 100 changes within one epoch. Each sets new weights for all sources and does one more thing, in turn: add a
source, remove one, append to one, reorder all, or change the condition of one. Every twentieth
changes `max_duration` for all sources instead, alternately tighter and looser. The states are cached with the data.
"""

import json
import random
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import corpora
from benchmarks.harness import BATCH_SECONDS, Metrics, compare_jobs, print_table
from benchmarks.scale import write_synthetic_index
from shardio import Dataset, Loader, Mix, Source

SOURCE_COUNT = 1000
SHARDS_PER_SOURCE = 100
WORLD_SIZE = 8
CHANGE_COUNT = 100
SAMPLES_BETWEEN_CHANGES = 480_000
STEPS_INTO_BUFFER = 200
STAGES = ("open", "load", "plan", "save")
MAX_DURATIONS = [None, 16.5, 17.0, 16.0, 16.8, 15.5]


def main(round_count: int) -> None:
    states = build_states()
    jobs = {}
    for change_index in (1, CHANGE_COUNT):
        jobs[f"change {change_index}"] = partial(measure_resume, states, change_index - 1, change_index)
    jobs[f"no change, after {CHANGE_COUNT}"] = partial(measure_resume, states, CHANGE_COUNT, CHANGE_COUNT)
    jobs["no change, after none"] = partial(measure_resume, states, 0, 0)
    print_table(
        ["", "open", "`load_state_dict`", "plan the first step", "`state_dict`", "state", "private memory"],
        (
            [
                name,
                *(f"{metrics[key]:.1f} s" for key in STAGES),
                f"{metrics['kB']:.0f} kB",
                f"{metrics['memory']:.0f} MB",
            ]
            for name, metrics in compare_jobs(jobs, round_count, [build_sources()]).items()
        ),
    )


@corpora.cache_on_disk("synthetic_sources")
def build_sources(directory: Path) -> None:
    for number in range(SOURCE_COUNT + CHANGE_COUNT):
        write_synthetic_index(directory / str(number), SHARDS_PER_SOURCE, seed=number)
        if number < CHANGE_COUNT:
            write_synthetic_index(directory / f"{number}-appended", SHARDS_PER_SOURCE + 10, seed=number)


def create_loader(change_count: int) -> Loader:
    """Return the loader of the run after its first `change_count` changes."""
    directory = build_sources()
    rng = random.Random(0)
    sources = {number: Source(directory / str(number), name=str(number)) for number in range(SOURCE_COUNT)}
    for change in range(1, change_count + 1):
        number = change - 1
        match change % 5 if change % 20 else None:
            case 0:
                sources = dict(rng.sample(list(sources.items()), len(sources)))
            case 1:
                sources[SOURCE_COUNT + number] = Source(directory / str(SOURCE_COUNT + number))
            case 2:
                del sources[number]
            case 3:
                sources[number] = replace(sources[number], corpus=directory / f"{number}-appended")
            case 4:
                sources[3] = replace(sources[3], filters=f"wer < {rng.uniform(0.2, 0.9):.2f}")
    rng = random.Random(change_count)
    mix = Mix([replace(source, weight=rng.uniform(1, 2)) for source in sources.values()])
    max_duration = MAX_DURATIONS[change_count // 20]
    return Loader(Dataset(mix, batch_duration=BATCH_SECONDS, max_duration=max_duration, rank=0, world_size=WORLD_SIZE))


@corpora.cache_on_disk("changed_states")
def build_states(directory: Path) -> None:
    """Write the state after each change. It is saved in the middle of a shuffle buffer, where a state is largest."""
    state = None
    for change_count in range(CHANGE_COUNT + 1):
        loader = create_loader(change_count)
        if state:
            loader.load_state_dict(state, allow_changes=True)
        sampler = loader.get_index(loader.position).create_sampler(WORLD_SIZE)
        cursor = sampler.build_cursor(loader.position._replace(buffer_start=SAMPLES_BETWEEN_CHANGES))
        state = loader.save_position(cursor.get_state_after(STEPS_INTO_BUFFER))
        (directory / f"{change_count}.json").write_text(json.dumps(state))


def measure_resume(states: Path, saved_change_count: int, change_count: int) -> Metrics:
    state = json.loads((states / f"{saved_change_count}.json").read_text())
    times = [time.perf_counter()]
    loader = create_loader(change_count)
    times.append(time.perf_counter())
    loader.load_state_dict(state, allow_changes=True)
    times.append(time.perf_counter())
    sampler = loader.get_index(loader.position).create_sampler(WORLD_SIZE)
    batch = next(sampler.iterate_batches(sampler.build_cursor(loader.position), rank=0))
    times.append(time.perf_counter())
    loader.save_position(batch.next_state)
    times.append(time.perf_counter())
    seconds = {name: stop - start for name, start, stop in zip(STAGES, times, times[1:], strict=False)}
    return seconds | {"kB": (states / f"{change_count}.json").stat().st_size / 1000}
