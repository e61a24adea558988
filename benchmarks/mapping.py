"""`map_batches` with a trivial function, against a bare `Loader` and against `datasets.map` on the same FLAC files."""

import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import datasets
import soundfile

import shardio
from benchmarks import corpora
from benchmarks.harness import BATCH_SECONDS, Metrics, compare_jobs, print_table, run_job
from benchmarks.inputs import INPUTS
from shardio.concurrency import get_cpu_count
from shardio.mapping.map_batches import map_batches

INPUT_NAMES = {"long": "FLAC, long", "short": "FLAC, short"}
LARGE_SIZE_FACTOR = 10
PEER_BATCH_SIZES = (16, 256)


def main(round_count: int) -> None:
    rows = []
    for distribution in INPUT_NAMES:
        ranked_settings = rank_peer_settings(build_inputs(distribution, 1))
        rows.append(compare_on_input(distribution, 1, ranked_settings[0], round_count))
        # At the large size, the start of the peer's processes is negligible, so they are always faster.
        settings = next(settings for settings in ranked_settings if settings["process_count"])
        rows.append(compare_on_input(distribution, LARGE_SIZE_FACTOR, settings, round_count=1))
    header = ["input", "samples", "`map_batches`, audio s/s", "of `Loader`", "over `datasets.map`", "memory, MB"]
    print_table(header, rows)


def rank_peer_settings(directory: Path) -> list[dict]:
    """Return the candidate keywords of `measure_datasets_map`, fastest first."""

    def measure_seconds(settings: dict) -> float:
        return run_job(partial(measure_datasets_map, directory / "arrow", **settings), [directory])["seconds"]

    candidates = [
        {"process_count": process_count, "batch_size": batch_size}
        for process_count in (None, get_cpu_count())
        for batch_size in PEER_BATCH_SIZES
    ]
    return sorted(candidates, key=measure_seconds)


def compare_on_input(distribution: str, size_factor: int, peer_settings: dict, round_count: int) -> list[str]:
    """Return a row of the table."""
    directory = build_inputs(distribution, size_factor)
    rows = INPUTS[INPUT_NAMES[distribution]].create_rows(size_factor)
    jobs = {
        "loader": partial(measure_loader, directory / "corpus"),
        "map": partial(measure_map_batches, directory / "corpus"),
        "peer": partial(measure_datasets_map, directory / "arrow", **peer_settings),
    }
    metrics = compare_jobs(jobs, round_count, [directory])
    seconds = metrics["map"]["seconds"]
    return [
        f"{INPUT_NAMES[distribution]}, {size_factor} h",
        f"{len(rows):,}",
        f"{sum(row['duration'] for row in rows) / seconds:,.0f}",
        f"{metrics['loader']['seconds'] / seconds:.0%}",
        f"{metrics['peer']['seconds'] / seconds:.1f}",
        f"{metrics['map']['memory']:.0f}",
    ]


@corpora.cache_on_disk("mapping")
def build_inputs(directory: Path, distribution: str, size_factor: int) -> None:
    """Write the same files as a shardio corpus and as a Hugging Face dataset."""
    spec = INPUTS[INPUT_NAMES[distribution]]
    rows = spec.create_rows(size_factor)
    (directory / "corpus").mkdir()
    spec.pack_rows(directory / "corpus", rows)
    columns = {name: [row[name] for row in rows] for name in ("key", "text")}
    columns["audio"] = [Path(row["audio_filepath"]).read_bytes() for row in rows]
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict(columns).save_to_disk(directory / "arrow")


def measure_loader(corpus: Path) -> Metrics:
    start_time = time.perf_counter()
    for batch in shardio.Loader(shardio.Dataset(corpus, batch_duration=BATCH_SECONDS)):
        get_first_value(batch)
    return {"seconds": time.perf_counter() - start_time}


def measure_map_batches(corpus: Path) -> Metrics:
    """The time includes staging and publishing, with their `fsync` calls."""
    with _copy_directory(corpus) as copy:
        start_time = time.perf_counter()
        report = map_batches(shardio.Dataset(copy, batch_duration=BATCH_SECONDS), get_first_value)
        seconds = time.perf_counter() - start_time
    assert report.computed == report.selected
    return {"seconds": seconds}


def measure_datasets_map(directory: Path, process_count: int | None, batch_size: int) -> Metrics:
    """It writes only the new column, because by default it would also rewrite the audio."""
    datasets.disable_progress_bars()
    with _copy_directory(directory) as copy:
        start_time = time.perf_counter()
        dataset = datasets.load_from_disk(copy)
        settings = {"batch_size": batch_size, "num_proc": process_count, "new_fingerprint": "first_value"}
        result = dataset.map(decode_first_value, batched=True, remove_columns=dataset.column_names, **settings)
        seconds = time.perf_counter() - start_time
    assert len(result) == len(dataset)
    return {"seconds": seconds}


def get_first_value(batch: dict) -> dict:
    return {"first_value": batch["audio"][:, 0]}


def decode_first_value(batch: dict) -> dict:
    """The `Audio` feature would require torchcodec and a system FFmpeg, so this decodes with libsndfile."""
    return {"first_value": [soundfile.read(io.BytesIO(data), dtype="float32")[0][0] for data in batch["audio"]]}


@contextmanager
def _copy_directory(directory: Path) -> Iterator[str]:
    """Yield a temporary copy that consists of hard links. Neither tool modifies a file in place."""
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as copy:
        shutil.copytree(directory, copy, copy_function=os.link, dirs_exist_ok=True)
        yield copy
