"""The time that a `Loader` spends on a sample, on clips so short that decoding them costs almost nothing."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import xxhash
from miniaudio import ffi, lib

import shardio
from benchmarks import corpora
from benchmarks.harness import SAMPLE_RATE, Metrics, compare_jobs, print_table
from shardio.corpus.index import CorpusIndex
from shardio.format.media import MEDIA_KEY
from shardio.storage import open_store

SAMPLE_COUNT = 50_000
CLIP_FRAMES = SAMPLE_RATE // 100
BATCH_SIZE = 64
THREAD_COUNTS = (1, 2, 8)


def main(round_count: int) -> None:
    corpus = build_clip_corpus()
    jobs = {"bare loop": partial(measure_bare_loop, corpus), "`Loader`": partial(measure_loader, corpus, None)}
    for thread_count in THREAD_COUNTS:
        jobs[f"`Loader`, `num_threads={thread_count}`"] = partial(measure_loader, corpus, thread_count)
    times = {name: metrics["microseconds"] for name, metrics in compare_jobs(jobs, round_count, [corpus]).items()}
    rows = (
        [name, f"{microseconds:.1f}", f"{microseconds / times['bare loop']:.2f}"]
        for name, microseconds in times.items()
    )
    print_table(["10 ms FLAC clips", "µs per sample", "ratio"], rows)


@corpora.cache_on_disk("shardio-10ms")
def build_clip_corpus(directory: Path) -> None:
    clips = corpora.load_speech()[: SAMPLE_COUNT * CLIP_FRAMES].reshape(SAMPLE_COUNT, CLIP_FRAMES)
    with shardio.Writer(directory, codec="flac") as writer:
        for index, clip in enumerate(clips):
            writer.write(
                f"{index:07}", clip, sample_rate=SAMPLE_RATE, text="words of a transcript", speaker=f"s{index // 100}"
            )


def measure_loader(corpus: Path, thread_count: int | None) -> Metrics:
    return _time_epoch(lambda: shardio.Loader(shardio.Dataset(corpus, batch_size=BATCH_SIZE), num_threads=thread_count))


def measure_bare_loop(corpus: Path) -> Metrics:
    """The lower bound in one thread. Its index is parsed and in memory before the timer starts."""
    index = CorpusIndex(open_store(corpus))
    table = pa.Table.from_pylist([row.pop(MEDIA_KEY)["audio"] | row for row in index.iterate_rows()])
    [tar_name] = index.shards["tar"]
    with (corpus / tar_name.decode()).open("rb") as tar:
        return _time_epoch(partial(_iterate_bare_batches, table, tar.fileno()))


def _iterate_bare_batches(table: pa.Table, descriptor: int) -> Iterator[dict]:
    table = table.select(["key", "text", "speaker", "offset", "size", "xxh3", "frames"])
    order = np.random.default_rng(0).permutation(len(table))
    for start in range(0, len(order), BATCH_SIZE):
        batch = table.take(order[start : start + BATCH_SIZE]).to_pydict()
        audio = np.zeros((len(batch["key"]), max(batch["frames"])), np.float32)
        for row, offset, size, checksum in zip(audio, batch["offset"], batch["size"], batch["xxh3"], strict=True):
            data = os.pread(descriptor, size, offset)
            assert xxhash.xxh3_64_hexdigest(data) == checksum
            decoder = lib.ma_dr_flac_open_memory(data, size, ffi.NULL)
            lib.ma_dr_flac_read_pcm_frames_f32(decoder, len(row), ffi.from_buffer("float[]", row))
            lib.ma_dr_flac_close(decoder)
        yield batch | {"audio": torch.from_numpy(audio), "audio_lens": torch.tensor(batch["frames"])}


def _time_epoch(create_batches: Callable[[], Iterable[dict]]) -> Metrics:
    start_time = time.perf_counter()
    sample_count = sum(len(batch["key"]) for batch in create_batches())
    assert sample_count == SAMPLE_COUNT
    return {"microseconds": 1e6 * (time.perf_counter() - start_time) / sample_count}
