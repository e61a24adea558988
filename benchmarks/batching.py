"""Batch quality, computed from durations alone: padding, budget utilization and shuffle quality."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from benchmarks import corpora
from benchmarks.harness import BATCH_SECONDS, SAMPLE_RATE, SHUFFLE_BUFFER_SIZE, print_table
from benchmarks.peers import lhotse_shar
from shardio.sampling.constraints import BatchConstraints, LengthBudget
from shardio.sampling.sampler import BatchSampler, SamplerState
from shardio.sampling.shuffle import BlockShuffle

WORLD_SIZE = 8
FLAC_BYTES_PER_SECOND = 18_000
CORPUS_NAMES = {"long": "LibriSpeech", "short": "AMI"}
SPEAKER_CASES = [(28_539, 251, 1), (28_539, 251, 8), (281_241, 2338, 1), (281_241, 2338, 8)]
"""Sample count, speaker count and world size. The counts are LibriSpeech's: train-clean-100, and all training sets."""
REPEATED_PAIR_CASES = [("long", 500, 1), ("long", 10_000, 1), ("long", 10_000, 2), ("short", 10_000, 1)]
"""Duration distribution, sample count and world size."""

Batches = Sequence[np.ndarray | list[int]]
"""The sample ids of each batch."""


def main(round_count: int) -> None:
    """Print the tables. Nothing is timed, so `round_count` is ignored."""
    print_table([f"{WORLD_SIZE} ranks", "padding", "budget not used for audio", "largest batch"], _compare_padding())
    print_table(["sorted by speaker", "speakers per batch", "with a full shuffle", "ratio"], _measure_speaker_mixing())
    print_table(["one shuffle buffer", "sample pairs repeated in the next epoch", "padding"], _measure_repeated_pairs())


def sample_shardio_batches(durations: np.ndarray, world_size: int, epoch: int = 0) -> Batches:
    """Return the batches of all ranks in `epoch`."""
    frame_counts = corpora.to_frame_counts(durations)
    shuffle = BlockShuffle(len(frame_counts), None, seed=0, shuffle=True)
    corpus_bytes = int(durations.sum() * FLAC_BYTES_PER_SECOND)
    block_size = shuffle.choose_block_size(corpus_bytes, SHUFFLE_BUFFER_SIZE, world_size)
    constraints = BatchConstraints(world_size=world_size, budgets=(LengthBudget("audio", BATCH_SECONDS * SAMPLE_RATE),))

    def get_lengths(epoch: int, sample_ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"audio": frame_counts[sample_ids]}

    sampler = BatchSampler(shuffle, get_lengths, SHUFFLE_BUFFER_SIZE, block_size, constraints)
    batches = []
    for cursor in sampler.iterate_buffers(SamplerState(epoch)):
        for rank in range(world_size):
            batches += [batch.sample_ids for batch in sampler.iterate_batches(cursor, rank)]
    return batches


def sample_lhotse_batches(durations: np.ndarray, world_size: int) -> Batches:
    """Return the batches of all ranks in one epoch."""
    rows = corpora.create_placeholder_rows(durations)
    cuts = corpora.create_cut_set(rows)
    bucket_boundaries = lhotse_shar.estimate_bucket_boundaries(rows)
    batches = []
    for rank in range(world_size):
        for batch in lhotse_shar.create_sampler(cuts, bucket_boundaries, rank=rank, world_size=world_size):
            # Lhotse appends a suffix to the id of a cut that it duplicates to fill the last step.
            batches.append([int(cut.id.partition("_")[0]) for cut in batch])
    return batches


def _compare_padding() -> Iterator[list[str]]:
    for distribution, corpus_name in CORPUS_NAMES.items():
        durations = corpora.load_durations(distribution)
        for loader_name, sample_batches in [("shardio", sample_shardio_batches), ("Lhotse", sample_lhotse_batches)]:
            batches = sample_batches(durations, WORLD_SIZE)
            audio_seconds = _sum_audio_seconds(durations, batches)
            padded_seconds = _compute_padded_seconds(durations, batches)
            yield [
                f"{corpus_name}, {loader_name}",
                f"{1 - audio_seconds / padded_seconds.sum():.1%}",
                f"{1 - audio_seconds / (len(batches) * BATCH_SECONDS):.1%}",
                f"{padded_seconds.max():.0f} s",
            ]


def _measure_speaker_mixing() -> Iterator[list[str]]:
    for sample_count, speaker_count, world_size in SPEAKER_CASES:
        durations = np.resize(corpora.load_durations("long"), sample_count)
        batches = sample_shardio_batches(durations, world_size)
        speaker_ids = np.arange(sample_count) * speaker_count // sample_count
        shuffled_speaker_ids = np.random.default_rng(sample_count).permutation(speaker_ids)
        block_shuffle_mean = _compute_mean_speaker_count(speaker_ids, batches)
        full_shuffle_mean = _compute_mean_speaker_count(shuffled_speaker_ids, batches)
        yield [
            f"{sample_count:,} samples, world size {world_size}",
            f"{block_shuffle_mean:.1f}",
            f"{full_shuffle_mean:.1f}",
            f"{block_shuffle_mean / full_shuffle_mean:.0%}",
        ]


def _measure_repeated_pairs() -> Iterator[list[str]]:
    for distribution, sample_count, world_size in REPEATED_PAIR_CASES:
        durations = corpora.load_durations(distribution)[:sample_count]
        batches = sample_shardio_batches(durations, world_size, epoch=0)
        pairs = _collect_sample_pairs(batches)
        next_epoch_pairs = _collect_sample_pairs(sample_shardio_batches(durations, world_size, epoch=1))
        audio_seconds = _sum_audio_seconds(durations, batches)
        padded_seconds = _compute_padded_seconds(durations, batches)
        yield [
            f"{sample_count:,} samples of {CORPUS_NAMES[distribution]}, world size {world_size}",
            f"{len(pairs & next_epoch_pairs) / len(pairs):.0%}",
            f"{1 - audio_seconds / padded_seconds.sum():.1%}",
        ]


def _sum_audio_seconds(durations: np.ndarray, batches: Batches) -> float:
    return sum(durations[sample_ids].sum() for sample_ids in batches)


def _compute_padded_seconds(durations: np.ndarray, batches: Batches) -> np.ndarray:
    """Return the duration of each batch, including its padding."""
    return np.array([len(sample_ids) * durations[sample_ids].max() for sample_ids in batches])


def _compute_mean_speaker_count(speaker_ids: np.ndarray, batches: Batches) -> float:
    return np.mean([len(set(speaker_ids[sample_ids])) for sample_ids in batches])


def _collect_sample_pairs(batches: Batches) -> set[tuple[int, int]]:
    """Return each pair of sample ids that are in the same batch."""
    pairs = set()
    for sample_ids in batches:
        pairs.update(combinations(np.sort(sample_ids).tolist(), 2))
    return pairs
