"""Data in other formats: streaming indexed tars, reading a large manifest, and packing segments of a long recording."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr
from webdataset import ShardWriter

from benchmarks import corpora, loaders
from benchmarks.harness import SAMPLE_RATE, Metrics, compare_jobs, measure_epoch, print_table, tune_worker_count
from benchmarks.peers import lhotse_shar, webdataset
from shardio.audio.decode import probe_audio
from shardio.audio.encode import encode_audio
from shardio.importers.options import ImportOptions
from shardio.importers.read import read_sources
from shardio.storage.resolver import StoreResolver

MANIFEST_ROW_COUNT = 1_000_000
MANIFEST_FILE_COUNT = 100_000
LINKS_PER_INODE = 10_000
"""File systems limit the number of hard links to one inode."""
RECORDING_SECONDS = 3600
SEGMENT_COUNT = 1000
SEGMENT_PACK_OPTIONS = {"in order": (), "shuffled into small shards": ("--shuffle", "--shard-size", "20MB")}

_PACK_SETUP_SCRIPT = """
import sys

import shardio

def exit_when_packing_starts(stage, total, increment):
    if stage == "Packing":
        sys.exit()

shardio.pack(sys.argv[1], sys.argv[2], on_progress=exit_when_packing_starts)
"""


def main(round_count: int) -> None:
    print_table(
        ["FLAC, long", "audio s/s", "relative to shardio's format", "speedup over the native loader"],
        _compare_streaming(round_count),
    )
    print_table([f"a manifest of {MANIFEST_ROW_COUNT:,} rows", "time"], _measure_large_manifest(round_count))
    print_table(
        [f"{SEGMENT_COUNT:,} segments of Opus as WAV", "decoding once", "packing", "ratio"],
        _compare_segment_packing(round_count),
    )


def _compare_streaming(round_count: int) -> Iterator[list[str]]:
    """Compare shardio on an index of each format with that format's native loader, and with shardio's own format."""
    corpus = corpora.build_shardio_corpus("long", "flac", 1)
    webdataset_directory = corpora.build_webdataset_corpus("long", "flac")
    shar_directory = corpora.build_shar_corpus("long", "flac")
    bucket_boundaries = lhotse_shar.estimate_bucket_boundaries(corpora.load_rows("long", "flac"))
    sources = {"webdataset tars": build_flac_tars(), "Lhotse Shar": shar_directory}
    native_jobs = {
        "webdataset tars": partial(measure_epoch, webdataset.create_loader, str(webdataset_directory)),
        "Lhotse Shar": partial(measure_epoch, lhotse_shar.create_loader, shar_directory, bucket_boundaries),
    }
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as scratch_directory:
        jobs = {"shardio": partial(measure_epoch, loaders.create_thread_loader, corpus)}
        for name, source in sources.items():
            index_directory = Path(scratch_directory, name)
            corpora.run_cli("index", source, index_directory)
            jobs[name] = partial(measure_epoch, loaders.create_thread_loader, index_directory)
            jobs[f"{name}, native"] = tune_worker_count(native_jobs[name], [webdataset_directory, shar_directory])
        results = compare_jobs(jobs, round_count, [corpus, webdataset_directory, *sources.values()])

    shardio_speed = results["shardio"]["speed"]
    yield ["shardio's format", f"{shardio_speed:,.0f}", "", ""]
    for name in sources:
        indexed_speed = results[name]["speed"]
        native_speed = results[f"{name}, native"]["speed"]
        yield [
            f"{name}, indexed",
            f"{indexed_speed:,.0f}",
            f"{indexed_speed / shardio_speed:.0%}",
            f"{indexed_speed / native_speed:.2f}",
        ]
        yield [f"{name}, native loader", f"{native_speed:,.0f}", f"{native_speed / shardio_speed:.0%}", ""]


@corpora.cache_on_disk("named_tars")
def build_flac_tars(directory: Path) -> None:
    """Write the tars of `corpora.build_webdataset_corpus`, with the extension `.flac` instead of `.payload`."""
    rows = corpora.load_rows("long", "flac")
    with ShardWriter(f"{directory}/%03d.tar", maxcount=corpora.compute_peer_shard_size(rows), verbose=0) as writer:
        for row in rows:
            writer.write({"__key__": row["key"], "flac": Path(row["audio_filepath"]).read_bytes(), "json": row})


def _measure_large_manifest(round_count: int) -> Iterator[list[str]]:
    manifest_path = build_large_manifest(MANIFEST_ROW_COUNT) / "all.jsonl"
    jobs = {
        "parsing": partial(measure_parsing, manifest_path),
        "startup, parsing, stat calls and shard assignment": partial(measure_pack_setup, manifest_path),
    }
    for name, metrics in compare_jobs(jobs, round_count).items():
        yield [name, f"{metrics['seconds']:.1f} s"]


@corpora.cache_on_disk("long_manifest")
def build_large_manifest(directory: Path, row_count: int) -> None:
    """Write `all.jsonl`. A path recurs only every `MANIFEST_FILE_COUNT` rows, so each row costs one stat call."""
    first_path = directory / "0.wav"
    soundfile.write(first_path, corpora.load_speech()[:800], SAMPLE_RATE)
    link_target = first_path
    for index in range(1, min(row_count, MANIFEST_FILE_COUNT)):
        path = directory / f"{index}.wav"
        if index % LINKS_PER_INODE:
            os.link(link_target, path)
        else:
            path.write_bytes(first_path.read_bytes())
            link_target = path
    with (directory / "all.jsonl").open("w") as manifest:
        for index in range(row_count):
            row = {
                "key": f"utt-{index}",
                "audio_filepath": f"{index % MANIFEST_FILE_COUNT}.wav",
                "duration": 0.05,
                "text": "words of a transcript " * 4,
            }
            print(json.dumps(row), file=manifest)


def measure_parsing(manifest_path: Path) -> Metrics:
    start_time = time.perf_counter()
    records = read_sources([str(manifest_path)], ImportOptions(), StoreResolver("", None), manifest_path.parent)
    record_count = sum(1 for _ in records)
    assert record_count == MANIFEST_ROW_COUNT, f"parsed {record_count:,} rows, expected {MANIFEST_ROW_COUNT:,}"
    return {"seconds": time.perf_counter() - start_time}


def measure_pack_setup(manifest_path: Path) -> Metrics:
    """Time `shardio.pack` from the start of its process until it is ready to write the first shard."""
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as output_directory:
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-c", _PACK_SETUP_SCRIPT, manifest_path, output_directory], check=True)
        return {"seconds": time.perf_counter() - start_time}


def _compare_segment_packing(round_count: int) -> Iterator[list[str]]:
    for sample_rate in (16000, 48000):
        directory = build_long_recording(RECORDING_SECONDS, sample_rate)
        jobs = {"decoding": partial(measure_recording_decode, directory)}
        for name, options in SEGMENT_PACK_OPTIONS.items():
            jobs[name] = partial(measure_segment_packing, directory, *options)
        results = compare_jobs(jobs, round_count, [directory])
        decode_seconds = results["decoding"]["seconds"]
        for name in SEGMENT_PACK_OPTIONS:
            pack_seconds = results[name]["seconds"]
            yield [
                f"{sample_rate // 1000} kHz, {name}",
                f"{decode_seconds:.1f} s",
                f"{pack_seconds:.1f} s",
                f"{pack_seconds / decode_seconds:.2f}",
            ]


@corpora.cache_on_disk("long_recording")
def build_long_recording(directory: Path, duration: int, sample_rate: int) -> None:
    """Write `long.opus`, and the manifest `segments.jsonl` that divides it into `SEGMENT_COUNT` segments."""
    speech = np.resize(corpora.load_speech(), duration * SAMPLE_RATE).astype(np.float32) / 2**15
    audio = soxr.resample(speech, SAMPLE_RATE, sample_rate)[:, None]
    (directory / "long.opus").write_bytes(encode_audio(audio, sample_rate, "opus", 16))
    segment_seconds = duration / SEGMENT_COUNT
    rows = [
        {"audio_filepath": "long.opus", "offset": index * segment_seconds, "duration": segment_seconds}
        for index in range(SEGMENT_COUNT)
    ]
    corpora.write_manifest(directory / "segments.jsonl", rows)


def measure_recording_decode(directory: Path) -> Metrics:
    start_time = time.perf_counter()
    probe_audio((directory / "long.opus").read_bytes())  # It decodes the complete file.
    return {"seconds": time.perf_counter() - start_time}


def measure_segment_packing(directory: Path, *options: str) -> Metrics:
    """Time the `shardio pack` command, including its startup, validation and fsync."""
    with tempfile.TemporaryDirectory(dir=corpora.DATA_DIRECTORY) as output_directory:
        start_time = time.perf_counter()
        corpora.run_cli("pack", directory / "segments.jsonl", output_directory, "--codec", "wav", *options)
        return {"seconds": time.perf_counter() - start_time}
