"""Small corpora whose audio and text are a function of the key, and helpers to read files and run commands."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import s3fs
import soundfile

import shardio
from shardio.storage import open_store

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = Path(os.environ.get("SHARDIO_TEST_DATA", REPOSITORY_ROOT.parent / "shared/data"))
SAMPLE_RATE = 16000


def get_expected_pcm(key):
    """Return the audio of the sample `key`: 0.05 to 0.5 s of int16 noise, seeded by the key's numeric suffix."""
    rng = np.random.default_rng(int(key.rpartition("-")[2]))
    frame_count = rng.integers(800, 8000)
    return rng.integers(-(2**15), 2**15, frame_count, np.int16)


def generate_keys(count, start=0):
    return [f"utt-{index}" for index in range(start, start + count)]


def encode_audio_file(waveform, format="WAV", subtype=None, sample_rate=SAMPLE_RATE):
    file = io.BytesIO()
    soundfile.write(file, waveform, sample_rate, subtype, format=format)
    return file.getvalue()


def generate_tone(seconds, sample_rate=SAMPLE_RATE, frequency=440, amplitude=0.5):
    phases = 2 * np.pi * frequency * np.arange(round(seconds * sample_rate)) / sample_rate
    return (amplitude * np.sin(phases)).astype(np.float32)


def write_corpus(dest, count, start=0, shard_size="200kB", **options):
    with shardio.Writer(dest, shard_size=shard_size, **options) as writer:
        for key in generate_keys(count, start):
            writer.write(key, get_expected_pcm(key), sample_rate=SAMPLE_RATE, text=f"text of {key}")
    return dest


def write_manifest(directory, count, start=0, name="train.jsonl"):
    """Write the samples of `write_corpus` as FLAC files and a JSON Lines manifest, and return the manifest's path."""
    (directory / "audio").mkdir(parents=True, exist_ok=True)
    rows = []
    for key in generate_keys(count, start):
        audio_path = f"audio/{key}.flac"
        soundfile.write(directory / audio_path, get_expected_pcm(key), SAMPLE_RATE)
        rows.append({"key": key, "audio_filepath": audio_path, "text": f"text of {key}"})
    return write_jsonl(directory / name, rows)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_samples_by_key(corpus, **settings):
    """Return each sample by its key, in corpus order."""
    batches = shardio.Dataset(corpus, batch_size=4, shuffle=False, collate_fn=list, **settings)
    return {sample["key"]: sample for batch in batches for sample in batch}


def read_directory(directory):
    """Return the content of every file under `directory`, by relative path."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def copy_corpus(directory, dest, storage_options=None):
    """Copy the files of a local corpus to a path or URL, with far fewer requests than `write_corpus` makes."""
    store = open_store(dest, storage_options)
    for name, data in read_directory(directory).items():
        store.write_file(name, data)
    return dest


def read_index_rows(corpus, shard_id):
    return [json.loads(line) for line in (corpus / f"index/shard-{shard_id:06}.jsonl").read_bytes().splitlines()]


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x04
    path.write_bytes(data)


def build_cli_command(*arguments):
    return [sys.executable, "-m", "shardio", *map(str, arguments)]


def run_cli(*arguments, expected_status=0):
    """Run `shardio` in a subprocess, and assert its exit status and that it prints no traceback."""
    result = subprocess.run(build_cli_command(*arguments), capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == expected_status, result.stderr
    return result


def build_torchrun_command(world_size, *arguments):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={world_size}",
        *rendezvous,
        *map(str, arguments),
    ]


def read_stored_files(dest, storage_options=None):
    """Like `read_directory`, but `dest` is an S3 URL if `storage_options` is set."""
    if not storage_options:
        return read_directory(dest)
    file_system = s3fs.S3FileSystem(**storage_options, use_listings_cache=False)
    prefix = dest.removeprefix("s3://") + "/"
    return {path.removeprefix(prefix): file_system.cat_file(path) for path in file_system.find(dest)}
