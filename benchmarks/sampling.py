"""shardio's sampler against Lhotse's, without audio: padding with 2D buckets, and the speed of a mix of 100 sources."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import lhotse
import numpy as np
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.sampling.base import TimeConstraint

import shardio
from benchmarks import corpora
from benchmarks.harness import BATCH_SECONDS, SAMPLE_RATE, SHUFFLE_BUFFER_SIZE, Metrics, compare_jobs, print_table
from benchmarks.peers import lhotse_shar
from shardio.sampling.bin_estimation import estimate_2d_bucket_boundaries, estimate_bucket_boundaries
from shardio.sampling.sampler import SamplerState

TRANSCRIPT_COUNT = 100_000
DURATION_BUCKET_COUNT = 30
TOKEN_BUCKET_COUNT = 2
SOURCE_COUNT = 100
SAMPLES_PER_SOURCE = 2000
MIX_EPOCH_SIZE = 500_000
STORED_SAMPLE_RATE = 100
"""Only lengths matter, so the corpora store silence at the lowest rate. The sampler uses lengths at `SAMPLE_RATE`."""


def main(round_count: int) -> None:
    bucket_label = f"{DURATION_BUCKET_COUNT} x {TOKEN_BUCKET_COUNT} buckets"
    print_table(
        [bucket_label, "audio padding", "token padding", "batches", "batches exceeding their bucket"],
        _compare_2d_bucketing(),
    )
    print_table([f"a mix of {SOURCE_COUNT} sources", "samples/s", "speedup over Lhotse"], _compare_mixing(round_count))


def tokenize_text(text: str) -> list[int]:
    return list(text.encode())


def _compare_2d_bucketing() -> Iterator[list[str]]:
    durations, texts = _load_transcripts()
    frame_counts = corpora.to_frame_counts(durations)
    token_counts = np.array([len(tokenize_text(text)) for text in texts])
    boundaries = estimate_2d_bucket_boundaries(frame_counts, token_counts, DURATION_BUCKET_COUNT, TOKEN_BUCKET_COUNT)
    frame_limits, token_limits = np.array(boundaries).T
    batch_sizes = BATCH_SECONDS * SAMPLE_RATE // frame_limits
    # Boolean, with the shape [sample, bucket].
    fits_bucket = (frame_counts[:, None] <= frame_limits) & (token_counts[:, None] <= token_limits)

    bins = [(frame_limit / SAMPLE_RATE, token_limit) for frame_limit, token_limit in boundaries]
    buckets = shardio.Buckets(bins=bins, batch_sizes=batch_sizes)
    dataset = shardio.Dataset(build_transcript_corpus(), tokens=tokenize_text, buckets=buckets, sample_rate=SAMPLE_RATE)
    batches_by_loader = {
        "shardio": list(_iterate_sample_ids(dataset)),
        "Lhotse": _sample_lhotse_2d_batches(durations, fits_bucket.argmax(axis=1), batch_sizes),
    }
    for loader_name, batches in batches_by_loader.items():
        violation_count = 0
        for sample_ids in batches:
            is_valid_bucket = fits_bucket[sample_ids].all(axis=0) & (len(sample_ids) <= batch_sizes)
            if not is_valid_bucket.any():
                violation_count += 1
        yield [
            loader_name,
            f"{_compute_padding_fraction(frame_counts, batches):.1%}",
            f"{_compute_padding_fraction(token_counts, batches):.1%}",
            f"{len(batches):,}",
            str(violation_count),
        ]


def _compute_padding_fraction(lengths: np.ndarray, batches: Sequence[np.ndarray | list[int]]) -> float:
    padded_total = sum(len(sample_ids) * lengths[sample_ids].max() for sample_ids in batches)
    return 1 - lengths.sum() / padded_total


def _load_transcripts() -> tuple[np.ndarray, list[str]]:
    """Return the durations and texts of LibriSpeech test-clean, repeated to `TRANSCRIPT_COUNT` samples."""
    _header, *lines = (corpora.DURATIONS_DIRECTORY / "librispeech_test_clean.tsv").read_text().splitlines()
    durations = []
    texts = []
    for line in islice(cycle(lines), TRANSCRIPT_COUNT):
        *_, duration, text = line.split("\t")
        durations.append(round(float(duration) * STORED_SAMPLE_RATE) / STORED_SAMPLE_RATE)
        texts.append(text)
    return np.array(durations), texts


@corpora.cache_on_disk("transcribed")
def build_transcript_corpus(directory: Path) -> None:
    _write_silent_corpus(directory, *_load_transcripts())


def _write_silent_corpus(directory: Path, durations: Iterable[float], texts: Iterable[str]) -> None:
    with shardio.Writer(directory, codec="wav") as writer:
        for index, (duration, text) in enumerate(zip(durations, texts, strict=True)):
            silence = np.zeros(round(duration * STORED_SAMPLE_RATE), np.int16)
            writer.write(str(index), silence, sample_rate=STORED_SAMPLE_RATE, text=text)


def _iterate_sample_ids(dataset: shardio.Dataset) -> Iterator[np.ndarray]:
    """Yield the sample ids of each batch of the first epoch, on a single rank."""
    sampler = dataset.index.create_sampler(1)
    for cursor in sampler.iterate_buffers(SamplerState(0)):
        for batch in sampler.iterate_batches(cursor, rank=0):
            yield batch.sample_ids


def _sample_lhotse_2d_batches(
    durations: np.ndarray, bucket_indices: np.ndarray, batch_sizes: np.ndarray
) -> list[list[int]]:
    """Bucket as NeMo does: sample `i` is queued in bucket `bucket_indices[i]` until that bucket holds a full batch."""

    class BucketSizeConstraint(TimeConstraint):
        def add(self, cut: lhotse.MonoCut) -> None:
            self.num_cuts += 1
            self.max_cuts = batch_sizes[bucket_indices[int(cut.id)]]

        def exceeded(self) -> bool:
            return self.num_cuts > self.max_cuts

        def close_to_exceeding(self) -> bool:
            return self.num_cuts >= self.max_cuts

        def select_bucket(self, buckets: list, example: lhotse.MonoCut, example_len: None = None) -> int:
            return bucket_indices[int(example.id)]

    sampler = DynamicBucketingSampler(
        corpora.create_cut_set(corpora.create_placeholder_rows(durations)),
        constraint=BucketSizeConstraint(max_cuts=1),
        duration_bins=list(range(1, len(batch_sizes))),  # This only sets the bucket count.
        buffer_size=SHUFFLE_BUFFER_SIZE,
        shuffle=True,
        rank=0,
        world_size=1,
    )
    return [[int(cut.id) for cut in batch] for batch in sampler]


def _compare_mixing(round_count: int) -> Iterator[list[str]]:
    directory = build_mix_sources()
    frame_limits = estimate_bucket_boundaries(corpora.to_frame_counts(_load_mix_durations()), DURATION_BUCKET_COUNT)
    bucket_boundaries = [frame_limit / SAMPLE_RATE for frame_limit in frame_limits[:-1]]
    jobs = {
        "shardio": partial(measure_shardio_mix, directory),
        "Lhotse": partial(measure_lhotse_mix, bucket_boundaries),
    }
    results = compare_jobs(jobs, round_count, [directory])
    for name, metrics in results.items():
        yield [name, f"{metrics['speed']:,.0f}", f"{metrics['speed'] / results['Lhotse']['speed']:.0f}"]


def _load_mix_durations() -> np.ndarray:
    return np.resize(corpora.load_durations("long"), (SOURCE_COUNT, SAMPLES_PER_SOURCE))


@corpora.cache_on_disk("sources")
def build_mix_sources(directory: Path) -> None:
    for source_index, durations in enumerate(_load_mix_durations()):
        _write_silent_corpus(directory / str(source_index), durations, [""] * SAMPLES_PER_SOURCE)


def measure_shardio_mix(directory: Path) -> Metrics:
    """Return the speed in samples per second, including the time to open the sources."""
    start_time = time.perf_counter()
    sources = [shardio.Source(directory / str(index), weight=1 + index) for index in range(SOURCE_COUNT)]
    mix = shardio.Mix(sources, epoch_size=MIX_EPOCH_SIZE)
    dataset = shardio.Dataset(mix, batch_duration=BATCH_SECONDS, sample_rate=SAMPLE_RATE)
    sample_count = sum(map(len, _iterate_sample_ids(dataset)))
    return {"speed": sample_count / (time.perf_counter() - start_time)}


def measure_lhotse_mix(bucket_boundaries: list[float]) -> Metrics:
    """Return the speed in samples per second. The cuts are in memory before the timer starts, so nothing is parsed."""
    cut_sets = [
        corpora.create_cut_set(corpora.create_placeholder_rows(durations, key_prefix=f"{source_index}-"))
        for source_index, durations in enumerate(_load_mix_durations())
    ]
    start_time = time.perf_counter()
    repeated_cut_sets = [cuts.repeat(preserve_id=True) for cuts in cut_sets]
    mix = lhotse.CutSet.mux(*repeated_cut_sets, weights=list(range(1, SOURCE_COUNT + 1)))
    cuts = (cut for batch in lhotse_shar.create_sampler(mix, bucket_boundaries) for cut in batch)
    sample_count = sum(1 for _ in islice(cuts, MIX_EPOCH_SIZE))
    return {"speed": sample_count / (time.perf_counter() - start_time)}
