"""Benchmark corpora: real speech cut to the durations of real data sets, in each loader's format, cached on disk."""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from pathlib import Path
from typing import NamedTuple

import av
import lhotse
import numpy as np
import soundfile
import soxr

from benchmarks.harness import FEATURE_FRAME_RATE, SAMPLE_RATE
from benchmarks.peers import webdataset
from benchmarks.peers.shared_stages import MEL_BIN_COUNT, Row
from shardio.concurrency import get_cpu_count

DATA_DIRECTORY = Path(os.environ.get("SHARDIO_BENCHMARK_DATA", Path(__file__).parent / "data")).absolute()
TEST_DATA_DIRECTORY = Path(os.environ.get("SHARDIO_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
DURATIONS_DIRECTORY = TEST_DATA_DIRECTORY / "durations"
PROMPTS_DIRECTORY = Path("/usr/share/asterisk/sounds")

# A `distribution` names the durations of a corpus. It is a key of one of these two tables.
DURATION_FILES = {"long": "librispeech_train_clean_100.txt", "short": "ami_train_turns.txt"}
SYNTHETIC_MEAN_SECONDS = {"clips": 0.5, "recordings": 600}
SYNTHETIC_TOTAL_SECONDS = 5400

PEER_SHARD_COUNT = 24
"""Divisible by 2, 3 and 4, so that each worker reads the same number of shards."""


class FileFormat(NamedTuple):
    """How the source files of a corpus are encoded."""

    extension: str
    hours: float
    """The duration that is written. A larger corpus lists each file several times."""
    sample_rate: int = SAMPLE_RATE
    channel_count: int = 1
    subtype: str | None = None
    container: str | None = None


FILE_FORMATS = {
    "flac": FileFormat("flac", hours=15),
    "wav": FileFormat("wav", hours=15),
    "flac24": FileFormat("flac", hours=0.25, sample_rate=48000, channel_count=2, subtype="PCM_24"),
    "wav24": FileFormat("wav", hours=0.25, sample_rate=48000, channel_count=2, subtype="PCM_24"),
    "mp3": FileFormat("mp3", hours=0.5, sample_rate=48000),
    "opus": FileFormat("opus", hours=0.25, subtype="OPUS", container="OGG"),
    "opus48": FileFormat("opus", hours=0.25, sample_rate=48000, subtype="OPUS", container="OGG"),
    "features": FileFormat("npy", hours=1.5),
}
"""By `codec`."""


def cache_on_disk(name: str) -> Callable[[Callable[..., None]], Callable[..., Path]]:
    """Turn `build(directory, *arguments)` into a function of `arguments` that returns the populated directory.

    The directory is in `DATA_DIRECTORY`, and is named after `name` and `arguments`. It is built only once.
    """

    def decorate(build: Callable[..., None]) -> Callable[..., Path]:
        @wraps(build)
        def get_directory(*arguments: object) -> Path:
            directory = DATA_DIRECTORY / "-".join([name, *map(str, arguments)])
            completion_marker = directory.with_suffix(".done")
            if not completion_marker.exists():
                print(f"  building {directory.name}", file=sys.stderr)
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir(parents=True)
                build(directory, *arguments)
                completion_marker.touch()
            return directory

        return get_directory

    return decorate


def load_durations(distribution: str) -> np.ndarray:
    """Return the sample durations of `distribution`, in seconds."""
    if distribution in DURATION_FILES:
        return np.loadtxt(DURATIONS_DIRECTORY / DURATION_FILES[distribution])
    mean_seconds = SYNTHETIC_MEAN_SECONDS[distribution]
    sample_count = round(SYNTHETIC_TOTAL_SECONDS / mean_seconds)
    return np.random.default_rng(0).uniform(0.8 * mean_seconds, 1.2 * mean_seconds, sample_count).round(2)


def to_frame_counts(durations: np.ndarray) -> np.ndarray:
    """Convert `durations` from seconds to frames at `SAMPLE_RATE`."""
    return np.rint(durations * SAMPLE_RATE).astype(np.int64)


@cache
def load_speech() -> np.ndarray:
    """Return all Asterisk prompts as one int16 waveform at `SAMPLE_RATE`."""
    paths = {path.resolve() for path in PROMPTS_DIRECTORY.glob("*/**/*.g722") if "silence" not in path.parts}
    chunks = []
    for path in sorted(paths):
        with av.open(path, format="g722") as container:
            chunks += [frame.to_ndarray()[0] for frame in container.decode()]
    if not chunks:
        sys.exit(f"no .g722 files in {PROMPTS_DIRECTORY}. Install asterisk-core-sounds-{{en,es,fr,it,ru}}-g722")
    return np.concatenate(chunks)


@cache_on_disk("files")
def build_source_files(directory: Path, distribution: str, codec: str) -> None:
    """Write one file per sample, and the manifest `all.jsonl`."""
    file_format = FILE_FORMATS[codec]
    speech = load_speech()
    durations = load_durations(distribution)
    sample_count = durations.cumsum().searchsorted(file_format.hours * 3600) + 1
    frame_counts = to_frame_counts(durations[:sample_count])

    def write_sample(index: int, offset: int, frame_count: int) -> Row:
        offset %= len(speech) - frame_count
        path = directory / f"{index:06}.{file_format.extension}"
        waveform = speech[offset : offset + frame_count]
        row = _write_features(path, waveform) if codec == "features" else _write_audio(path, waveform, file_format)
        text = "words of a transcript " * int(1 + frame_count / SAMPLE_RATE * 0.7)
        return {**row, "text": text, "speaker": f"s{index // 100}"}

    with ThreadPoolExecutor(get_cpu_count()) as executor:
        rows = executor.map(write_sample, itertools.count(), frame_counts.cumsum(), frame_counts)
        write_manifest(directory / "all.jsonl", rows)


def _write_features(path: Path, waveform: np.ndarray) -> Row:
    """Write an array with the shape of the log-mel features of `waveform`. No loader depends on its values."""
    frame_count = len(waveform) * FEATURE_FRAME_RATE // SAMPLE_RATE
    features = waveform[: frame_count * MEL_BIN_COUNT].reshape(frame_count, MEL_BIN_COUNT)
    np.save(path, features.astype(np.float32))
    return {"features": str(path), "duration": frame_count / FEATURE_FRAME_RATE}


def _write_audio(path: Path, waveform: np.ndarray, file_format: FileFormat) -> Row:
    audio = waveform
    if file_format.sample_rate != SAMPLE_RATE:
        audio = soxr.resample(waveform.astype(np.float32) / 2**15, SAMPLE_RATE, file_format.sample_rate).clip(-1, 1)
    if file_format.channel_count == 2:  # A delayed and attenuated copy simulates a second microphone.
        audio = np.stack([audio, 0.8 * np.roll(audio, 40)], axis=1)
    soundfile.write(path, audio, file_format.sample_rate, file_format.subtype, format=file_format.container)
    return {"audio_filepath": str(path), "duration": len(waveform) / SAMPLE_RATE}


def load_rows(distribution: str, codec: str, copy_count: int = 1) -> list[Row]:
    """Return manifest rows that list each source file `copy_count` times, with unique keys."""
    lines = (build_source_files(distribution, codec) / "all.jsonl").read_text().splitlines()
    audio_fields = {}
    if codec != "features":
        file_format = FILE_FORMATS[codec]
        audio_fields = {"sample_rate": file_format.sample_rate, "channels": file_format.channel_count}
    return [{"key": f"{index:07}", **json.loads(line), **audio_fields} for index, line in enumerate(lines * copy_count)]


def create_placeholder_rows(durations: np.ndarray, key_prefix: str = "") -> list[Row]:
    """Return rows without audio, for benchmarks of samplers. A row's key is `key_prefix` and its index."""
    return [
        {"key": f"{key_prefix}{index}", "audio_filepath": "", "duration": duration}
        for index, duration in enumerate(durations.tolist())
    ]


def write_manifest(path: Path, rows: Iterable[Row]) -> Path:
    """Write `rows` as JSON Lines, and return `path`."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_cli(*arguments: object) -> None:
    """Run `shardio` in a subprocess. Its output goes to stderr, because stdout is reserved for the tables."""
    subprocess.run([sys.executable, "-m", "shardio", *map(str, arguments)], check=True, stdout=sys.stderr)


def pack_rows(directory: Path, rows: list[Row], *options: str) -> None:
    """Run `shardio pack` on `rows`, with the command-line `options`."""
    manifest_path = write_manifest(directory / "source.jsonl", rows)
    run_cli("pack", manifest_path, directory, *options)
    manifest_path.unlink()


def create_cut_set(rows: list[Row]) -> lhotse.CutSet:
    """Convert `rows` to Lhotse cuts, without opening the audio files."""
    return lhotse.CutSet.from_cuts(map(_create_cut, rows))


def _create_cut(row: Row) -> lhotse.MonoCut:
    key = row["key"]
    duration = row["duration"]
    source = lhotse.AudioSource("file", [0], row["audio_filepath"])
    recording = lhotse.Recording(key, [source], SAMPLE_RATE, round(duration * SAMPLE_RATE), duration)
    supervision = lhotse.SupervisionSegment(key, key, 0, duration, text=row.get("text"), speaker=row.get("speaker"))
    return lhotse.MonoCut(key, 0, duration, 0, [supervision], recording=recording)


def compute_peer_shard_size(rows: list[Row]) -> int:
    """Return the number of samples per shard that divides `rows` into `PEER_SHARD_COUNT` shards."""
    return math.ceil(len(rows) / PEER_SHARD_COUNT)


def write_shar(directory: Path, rows: list[Row], codec: str) -> None:
    """Write `rows` in Lhotse's Shar format."""
    create_cut_set(rows).to_shar(directory, {"recording": codec}, shard_size=compute_peer_shard_size(rows))


@cache_on_disk("shardio")
def build_shardio_corpus(directory: Path, distribution: str, codec: str, copy_count: int) -> None:
    pack_rows(directory, load_rows(distribution, codec, copy_count))


@cache_on_disk("tars")
def build_webdataset_corpus(directory: Path, distribution: str, codec: str) -> None:
    webdataset.write_corpus(directory, load_rows(distribution, codec), PEER_SHARD_COUNT)


@cache_on_disk("shar")
def build_shar_corpus(directory: Path, distribution: str, codec: str) -> None:
    write_shar(directory, load_rows(distribution, codec), codec)
