"""Explicit buckets, categories, concatenation and the estimation of bucket boundaries."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio.sampling.bin_estimation import estimate_2d_bucket_boundaries, estimate_bucket_boundaries
from shardio.sampling.concat import ConcatConfig
from shardio.sampling.constraints import CATEGORY_KEY, BatchConstraints, LengthBudget
from shardio.sampling.partition import BatchPartitioner
from shardio.sampling.sampler import BatchSampler
from shardio.sampling.shuffle import BlockShuffle
from tests.sampling.samplers import iterate_steps, list_batches, list_non_repeat_ids

GAP_FRAMES = 5


def create_multi_field_sampler(lengths, constraints, buffer_size=10_000, concat_config=None, shuffle=True):
    def compute_lengths(epoch, sample_ids):
        return {field: column[sample_ids] for field, column in lengths.items()}

    block_shuffle = BlockShuffle(len(lengths["audio"]), filter_mask=None, seed=0, shuffle=shuffle)
    return BatchSampler(block_shuffle, compute_lengths, buffer_size, 3, constraints, concat_config)


def generate_lengths(sample_count, seed=0):
    rng = np.random.default_rng(seed)
    audio_lengths = rng.integers(1, 1000, sample_count)
    token_lengths = audio_lengths // 20 + rng.integers(1, 20, sample_count)
    return {"audio": audio_lengths, "tokens": token_lengths, CATEGORY_KEY: rng.integers(0, 3, sample_count)}


def compute_row_lengths(batch, lengths):
    """Return the audio and token lengths of each row of `batch`, after any concatenation."""
    samples_per_row = np.ones(len(batch.sample_ids), int) if batch.samples_per_row is None else batch.samples_per_row
    row_starts = samples_per_row.cumsum() - samples_per_row
    row_lengths = {
        field: np.add.reduceat(lengths[field][batch.sample_ids], row_starts) for field in ("audio", "tokens")
    }
    row_lengths["audio"] += GAP_FRAMES * (samples_per_row - 1)
    return row_lengths


def test_sample_is_assigned_to_the_first_bucket_that_it_fits():
    constraints = BatchConstraints(
        world_size=1, bucket_fields=("audio", "tokens"), bucket_boundaries=((10, 1), (10, 2), (20, 2), (20, 4))
    )
    lengths = {"audio": np.array([15, 15, 10, 5, 21, 5]), "tokens": np.array([3, 1, 1, 3, 1, 5])}
    assert constraints.compute_bucket_ids(lengths).tolist() == [3, 2, 0, 3, 4, 4]
    assert (constraints.compute_capacities(lengths) > 0).tolist() == [True] * 4 + [False] * 2


@settings(max_examples=120)
@given(
    sample_count=st.integers(1, 12) | st.integers(1, 500),
    world_size=st.sampled_from([1, 2, 5, 64]),
    buffer_size=st.sampled_from([1, 7, 10_000]),
    has_bucket_batch_sizes=st.booleans(),
    concat_percent=st.sampled_from([0, 100, 300]),
    shuffle=st.booleans(),
)
def test_batch_has_one_bucket_and_category_and_is_within_both_budgets(
    sample_count, world_size, buffer_size, has_bucket_batch_sizes, concat_percent, shuffle
):
    lengths = generate_lengths(sample_count, seed=sample_count)
    boundaries = tuple(estimate_2d_bucket_boundaries(lengths["audio"], lengths["tokens"], 4, 2))
    constraints = BatchConstraints(
        world_size=world_size,
        bucket_fields=("audio", "tokens"),
        budgets=(LengthBudget("audio", 5000), LengthBudget("tokens", 300)),
        bucket_boundaries=boundaries,
        bucket_batch_sizes=tuple(range(len(boundaries), 0, -1)) if has_bucket_batch_sizes else (),
    )
    concat_config = ConcatConfig("audio", {"audio": GAP_FRAMES}, concat_percent, 2000) if concat_percent else None
    steps = list(iterate_steps(create_multi_field_sampler(lengths, constraints, buffer_size, concat_config, shuffle)))

    for batch in list_batches(steps):
        row_lengths = compute_row_lengths(batch, lengths)
        row_count = len(row_lengths["audio"])
        [bucket_id] = set(constraints.compute_bucket_ids(row_lengths).tolist())
        assert len(set(lengths[CATEGORY_KEY][batch.sample_ids].tolist())) == 1
        if has_bucket_batch_sizes:
            assert row_count <= constraints.bucket_batch_sizes[bucket_id]
        assert row_count * row_lengths["audio"].max() <= 5000
        assert row_count * row_lengths["tokens"].max() <= 300
    assert sorted(list_non_repeat_ids(steps)) == list(range(sample_count))


@pytest.mark.parametrize("world_size", [1, 8])
def test_bucket_batch_sizes_are_reached_and_ranks_have_similar_lengths(world_size):
    lengths = generate_lengths(10_000 * world_size)
    boundaries = estimate_bucket_boundaries(lengths["audio"], 10)
    constraints = BatchConstraints(
        world_size=world_size,
        bucket_boundaries=tuple((boundary,) for boundary in boundaries),
        bucket_batch_sizes=tuple(20_000 // boundary for boundary in boundaries),
    )
    steps = list(iterate_steps(create_multi_field_sampler(lengths, constraints)))

    batch_lengths = [lengths["audio"][batch.sample_ids] for batch in list_batches(steps)]
    is_full = [len(audio) == constraints.compute_capacities({"audio": audio})[0] for audio in batch_lengths]
    assert np.mean(is_full) > 0.85
    max_lengths = np.reshape([audio.max() for audio in batch_lengths], (len(steps), world_size))
    assert np.median(max_lengths.max(axis=1) / max_lengths.min(axis=1)) < 1.1


@given(st.lists(st.integers(1, 12) | st.just(4000), min_size=1, max_size=80))
def test_greedy_batches_are_valid_and_maximal(capacities):
    partitioner = BatchPartitioner(np.array(capacities, np.int32), None, len(capacities))
    for start, stop in pairwise(partitioner.partition_all_greedily().tolist()):
        assert stop - start <= min(capacities[start:stop])
        assert stop == len(capacities) or stop + 1 - start > min(capacities[start : stop + 1])


def test_estimated_buckets_have_equal_total_lengths():
    lengths = generate_lengths(50_000)["audio"]
    boundaries = estimate_bucket_boundaries(lengths, 10)
    total_lengths = np.bincount(np.searchsorted(boundaries, lengths), lengths)
    assert len(boundaries) == 10
    assert boundaries[-1] == lengths.max()
    assert total_lengths.max() / total_lengths.min() < 1.05


def test_equal_lengths_give_one_estimated_bucket():
    assert estimate_bucket_boundaries(np.full(9, 25), 10) == [25]
