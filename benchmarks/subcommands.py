"""The run time of each CLI subcommand, including startup, on three kinds of corpus at a base size and ten times it."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from benchmarks.corpora import DATA_DIRECTORY, cache_on_disk
from benchmarks.harness import SAMPLE_RATE, print_table


class CorpusSpec(NamedTuple):
    sample_count: int
    timed_word_count: int = 0
    shard_size: str = "256MB"


CORPUS_SPECS = {
    "half-second clips": CorpusSpec(10_000),
    "clips with 100 timed words": CorpusSpec(1_000, timed_word_count=100),
    "shards of one clip": CorpusSpec(200, shard_size="1kB"),
}
COMMAND_TEMPLATES = {
    "--help": "--help",
    "pack": "pack {manifest} corpus --shard-size {shard_size}",
    "index": "index {manifest} index",
    "info": "info corpus",
    "info --html": "info corpus --html page.html",
    "verify": "verify corpus",
    "ls": "ls corpus",
    "extract": "extract corpus extracted",
    "annotate": "annotate corpus {scores}",
    "bins": "bins corpus",
    "plan": "plan corpus --batch-duration 360 --world-size 8",
}
"""They run in this order in one directory, because `pack` creates the corpus that the later ones read."""
CLIP_COUNT = 1000
SIZE_FACTOR = 10


def main(round_count: int) -> None:
    header = ["seconds"]
    table_rows = {name: [f"`{name}`"] for name in COMMAND_TEMPLATES}
    for description, small_spec in CORPUS_SPECS.items():
        large_spec = small_spec._replace(sample_count=SIZE_FACTOR * small_spec.sample_count)
        small_seconds = _measure_median_seconds(small_spec, round_count)
        large_seconds = _measure_median_seconds(large_spec, round_count)
        header.append(f"{small_spec.sample_count:,} and {large_spec.sample_count:,} {description}")
        for name, cells in table_rows.items():
            ratio = large_seconds[name] / small_seconds[name]
            cells.append(f"{small_seconds[name]:.2f}, {large_seconds[name]:.2f} ({ratio:.1f}x)")
    print_table(header, table_rows.values())


def _measure_median_seconds(spec: CorpusSpec, round_count: int) -> dict[str, float]:
    rounds = [measure_commands(spec) for _ in range(round_count)]
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in COMMAND_TEMPLATES}


def measure_commands(spec: CorpusSpec) -> dict[str, float]:
    """Run each of `COMMAND_TEMPLATES` once, and return its time in seconds."""
    manifest_directory = build_manifests(spec.sample_count, spec.timed_word_count)
    substitutions = {
        "manifest": manifest_directory / "all.jsonl",
        "scores": manifest_directory / "scores.jsonl",
        "shard_size": spec.shard_size,
    }
    seconds = {}
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as working_directory:
        for name, template in COMMAND_TEMPLATES.items():
            arguments = [argument.format(**substitutions) for argument in template.split()]
            command = [sys.executable, "-m", "shardio", *arguments]
            os.sync()
            start_time = time.perf_counter()
            subprocess.run(command, cwd=working_directory, stdout=subprocess.DEVNULL, check=True)
            seconds[name] = time.perf_counter() - start_time
    return seconds


@cache_on_disk("clips")
def build_clips(directory: Path) -> None:
    """Write `CLIP_COUNT` FLAC files, each with about 0.5 s of low-amplitude noise."""
    rng = np.random.default_rng(0)
    for index in range(CLIP_COUNT):
        frame_count = round(rng.uniform(0.4, 0.6) * SAMPLE_RATE)
        soundfile.write(directory / f"{index}.flac", rng.integers(-20, 20, frame_count, np.int16), SAMPLE_RATE)


@cache_on_disk("clip_lists")
def build_manifests(directory: Path, sample_count: int, timed_word_count: int) -> None:
    """Write `all.jsonl` for `pack` and `index`, and `scores.jsonl` for `annotate`."""
    clip_directory = build_clips()
    fields = {"text": "a few words", "speaker": "s1"}
    if timed_word_count:
        fields["words"] = [
            {"word": f"word{index}", "start": index / 250, "end": (index + 1) / 250, "score": 0.987}
            for index in range(timed_word_count)
        ]
    with (directory / "all.jsonl").open("w") as manifest, (directory / "scores.jsonl").open("w") as scores:
        for index in range(sample_count):
            key = f"utt-{index}"
            path = f"{clip_directory}/{index % CLIP_COUNT}.flac"
            print(json.dumps({"key": key, "audio_filepath": path, **fields}), file=manifest)
            print(json.dumps({"key": key, "score": index / sample_count}), file=scores)
