"""Bucketing, decoding and collation for the peers that have no such stage, or a slower one."""

import io
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch

from benchmarks.harness import BATCH_SECONDS, FEATURE_FRAME_RATE, SAMPLE_RATE, SHUFFLE_BUFFER_SIZE

Row = dict
"""A row of a manifest."""
Sample = tuple[bytes, Row]
"""The payload, which is the content of an audio or feature file, and its row."""

MEL_BIN_COUNT = 80
METADATA_FIELDS = ("text", "words")
"""The fields that a batch must contain if its rows do."""


def get_payload_path(row: Row) -> Path:
    return Path(row.get("audio_filepath") or row["features"])


def read_payload(row: Row) -> bytes:
    return get_payload_path(row).read_bytes()


def repeat_epochs(loader: Iterable[dict], epoch_count: int) -> Iterator[dict]:
    for _ in range(epoch_count):
        yield from loader


def compute_worker_buffer_size(worker_count: int) -> int:
    """Return the buffer size per worker at which all workers together hold `SHUFFLE_BUFFER_SIZE` samples."""
    return SHUFFLE_BUFFER_SIZE // max(1, worker_count)


def bucket_samples(
    samples: Iterable[Sample], worker_count: int, batch_seconds: float = BATCH_SECONDS
) -> Iterator[list[Sample]]:
    """Group `samples` into batches, one buffer at a time. Payloads stay encoded: durations come from the rows."""
    samples = iter(samples)
    buffer_size = compute_worker_buffer_size(worker_count)
    while buffer := list(islice(samples, buffer_size)):
        yield from drain_buffer(buffer, batch_seconds)


def drain_buffer(buffer: list[Sample], batch_seconds: float = BATCH_SECONDS) -> Iterator[list[Sample]]:
    """Move all samples of `buffer` into batches of similar durations, and yield the batches in random order."""
    buffer.sort(key=lambda sample: sample[1]["duration"])
    batches = []
    while buffer:
        _, longest_row = buffer[-1]
        batch_size = int(batch_seconds / longest_row["duration"])
        batches.append(buffer[-batch_size:])
        del buffer[-batch_size:]
    random.shuffle(batches)
    while batches:
        yield batches.pop()  # Popping frees each batch's payloads once it is consumed.


def collate_samples(samples: list[Sample]) -> dict:
    """Decode `samples` directly into a padded float32 batch."""
    rows = [row for _, row in samples]
    is_audio = "audio_filepath" in rows[0]
    if is_audio:
        field_name = "audio"
        frame_rate = SAMPLE_RATE
        frame_shape = ()
    else:
        field_name = "features"
        frame_rate = FEATURE_FRAME_RATE
        frame_shape = (MEL_BIN_COUNT,)
    lengths = [round(row["duration"] * frame_rate) for row in rows]
    padded_batch = np.zeros((len(rows), max(lengths), *frame_shape), np.float32)
    for (payload, row), padded_row, length in zip(samples, padded_batch, lengths, strict=True):
        out = padded_row[:length]
        if is_audio:
            _decode_audio(payload, row, out)
        else:
            header_bytes = len(payload) - out.nbytes
            out[:] = np.frombuffer(payload, np.float32, offset=header_bytes).reshape(-1, MEL_BIN_COUNT)

    batch = {field_name: torch.from_numpy(padded_batch), f"{field_name}_lens": torch.tensor(lengths)}
    for field in METADATA_FIELDS:
        if field in rows[0]:
            batch[field] = [row[field] for row in rows]
    return batch


def _decode_audio(payload: bytes, row: Row, out: np.ndarray) -> None:
    """Decode `payload` into `out`, as mono at `SAMPLE_RATE`."""
    if row["sample_rate"] == SAMPLE_RATE and row["channels"] == 1:
        # For WAV, reading int16 and scaling it is several times faster than reading float32.
        pcm, _ = soundfile.read(io.BytesIO(payload), dtype="int16")
        np.multiply(pcm, np.float32(2**-15), out)
        return
    audio, sample_rate = soundfile.read(io.BytesIO(payload), dtype="float32")
    if audio.ndim == 2:
        audio = (audio[:, 0] + audio[:, 1]) / 2
    audio = soxr.resample(audio, sample_rate, SAMPLE_RATE)[: len(out)]
    out[: len(audio)] = audio
