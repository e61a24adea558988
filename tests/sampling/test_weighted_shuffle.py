"""The order of a mix: quotas, passes and proportions."""

from collections import Counter
from fractions import Fraction
from itertools import batched

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio.sampling.quotas import SourceQuota, apportion_quotas
from shardio.sampling.weighted_shuffle import WeightedBlockShuffle


def read_epoch_in_two_ranges(block_shuffle, epoch, block_size):
    split_position = len(block_shuffle) // 3
    head = block_shuffle.get_sample_ids(epoch, block_size, 0, split_position)
    tail = block_shuffle.get_sample_ids(epoch, block_size, split_position, len(block_shuffle))
    return np.append(head, tail)


def strip_pass_indices(sample_ids):
    return sample_ids.astype(np.uint32).tolist()


@settings(max_examples=150)
@given(
    sources=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 150)), min_size=1, max_size=5),
    block_size=st.integers(1, 20),
    filter_stride=st.integers(1, 4),
    shuffle=st.booleans(),
)
def test_source_finishes_a_pass_before_it_repeats_a_sample(sources, block_size, filter_stride, shuffle):
    quotas = []
    sample_count = 0
    for source_size, samples_per_epoch in sources:
        quotas.append(SourceQuota(range(sample_count, sample_count + source_size), samples_per_epoch))
        sample_count += source_size
    is_selected = np.arange(sample_count) % filter_stride == 0
    is_selected[[quota.sample_ids.start for quota in quotas]] = True  # No source may be empty.
    filter_mask = is_selected if filter_stride > 1 else None
    block_shuffle = WeightedBlockShuffle(sample_count, filter_mask, 3, shuffle, quotas)
    epochs = [read_epoch_in_two_ranges(block_shuffle, epoch, block_size) for epoch in range(4)]

    assert len(set(np.concatenate(epochs).tolist())) == 4 * len(block_shuffle)
    for quota in quotas:
        source_stream = []
        for epoch_ids in epochs:
            source_ids = [sample_id for sample_id in strip_pass_indices(epoch_ids) if sample_id in quota.sample_ids]
            assert len(source_ids) == quota.samples_per_epoch
            source_stream += source_ids
        selected_ids = [sample_id for sample_id in quota.sample_ids if is_selected[sample_id]]
        for pass_ids in batched(source_stream, len(selected_ids), strict=False):
            assert len(set(pass_ids) & set(selected_ids)) == len(pass_ids)
            assert shuffle or list(pass_ids) == selected_ids[: len(pass_ids)]


def test_every_range_of_an_epoch_has_the_mix_proportions():
    source_size = 50_000
    quota_sizes = [60_000, 30_000, 9_000, 1_000]
    quotas = [
        SourceQuota(range(source_id * source_size, (source_id + 1) * source_size), quota_size)
        for source_id, quota_size in enumerate(quota_sizes)
    ]
    block_shuffle = WeightedBlockShuffle(4 * source_size, None, 0, True, quotas)
    for start in range(0, 100_000, 10_000):
        sample_ids = strip_pass_indices(block_shuffle.get_sample_ids(2, 33, start, start + 10_000))
        counts_by_source = Counter(sample_id // source_size for sample_id in sample_ids)
        for source_id, quota_size in enumerate(quota_sizes):
            assert abs(counts_by_source[source_id] - quota_size / 10) <= 70


@given(
    weights=st.lists(st.sampled_from([0, 1, 7, 1000, 10**9]), min_size=1, max_size=30).filter(any),
    total=st.integers(30, 5000),
)
def test_quotas_are_proportional_and_sum_to_the_total(weights, total):
    quotas = apportion_quotas([Fraction(weight) for weight in weights], total)
    assert sum(quotas) == total
    for quota, weight in zip(quotas, weights, strict=True):
        assert bool(quota) == bool(weight)
        assert abs(quota - total * weight / sum(weights)) < len(weights)
