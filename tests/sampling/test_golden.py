"""A saved state is a position in the batch order. If these tests fail, an upgrade would reshuffle resumed runs."""

import json
from fractions import Fraction
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from shardio import Buckets, Fields, Mix, Source, Tokens, Writer
from shardio.dataset.config import DatasetConfig
from shardio.dataset.sample_index import build_sample_index
from shardio.length_transforms.lengths import Concatenate, Speed, Truncate, Windows
from shardio.sampling.constraints import BatchConstraints
from shardio.sampling.quotas import apportion_quotas
from shardio.sampling.sampler import SamplerState
from shardio.sampling.shuffle import BlockShuffle
from shardio.storage.ranges import compute_checksum
from tests.sampling.samplers import SAMPLE_RATE, create_budget_constraints, create_sampler, iterate_steps

BYTE_TOKENS = Tokens(lambda text: list(text.encode()), batch_tokens=300)
KEEP_CROPPED_TEXT = {"keep_excessive_supervisions": True}

# Each case has two digests: an epoch on one rank, and an epoch that starts on 3 ranks and resumes on 5, then on 2.
CASES = {
    "plain": ({}, "35bc8608 0317edd1"),
    "unshuffled": ({"shuffle": False}, "8e2756df b5db1e9d"),
    "small buffer": ({"shuffle_buffer_size": 100, "quadratic_duration": 0.1}, "c853ec52 005aad94"),
    "batch size": ({"batch_duration": None, "batch_size": 7, "shuffle_buffer_size": 100}, "16230338 913fa353"),
    "single samples": ({"batch_size": 1, "max_duration": 0.02}, "59b72a28 54a7c7df"),
    "drop last": ({"batch_size": 1, "max_duration": 0.02, "drop_last": True}, "59b72a28 12fa1666"),
    "filters": ({"filters": ["speaker != 2"], "min_duration": 0.03}, "e846ad9d 7500bfe6"),
    "alt text": ({"fields": Fields(alt_text=True)}, "5c5943ef 6e55e895"),
    "bins": (
        {"buckets": Buckets(bins=[0.03, 0.06, 0.1], batch_sizes=[30, 15, 8], pad_to_bin=True)},
        "d2417dc6 0ebee708",
    ),
    "2D bins": (
        {"buckets": Buckets(bins=[[0.05, 9], [0.05, 30], [0.1, 30]]), "tokens": BYTE_TOKENS},
        "e369c44f 3d363f66",
    ),
    "categories": ({"buckets": Buckets(category="speaker", pad_to_multiple=100)}, "9b9dec58 79f8bd04"),
    "speed": ({"transforms": [Speed()], "max_duration": 0.09}, "82aac621 682e11db"),
    "truncation": ({"transforms": [Speed(), Truncate(0.05, **KEEP_CROPPED_TEXT)]}, "ca1f64f5 2c9a55f1"),
    "windows": (
        {"transforms": [Speed(), Truncate(0.08, **KEEP_CROPPED_TEXT), Windows(0.04, 0.03, **KEEP_CROPPED_TEXT)]},
        "a24a8361 a11fc0a3",
    ),
    "concatenation": (
        {"transforms": [Speed(), Concatenate(gap_seconds=0.005, duration_factor=2)]},
        "2abc81b3 35d7bdfb",
    ),
    "mix": ({"mix": {"epoch_size": 1500}, "filters": ["speaker != 2"]}, "f8236be2 e4265f92"),
    "mix by hours": ({"mix": {"by": "hours", "temperature": 0.5}, "transforms": [Speed()]}, "36eb2e71 d10fc4e7"),
}


def write_golden_corpus(directory, sample_count):
    """Write samples of 0.01 to 0.1 s."""
    with Writer(directory, codec="wav") as writer:
        for index in range(sample_count):
            fields = {"text": "a" * (1 + index * 7 % 30), "speaker": index % 5}
            if index % 3 == 0:
                fields["alt_text"] = {"de": {"text": "b"}}
            pcm = np.ones(160 + index * 7919 % 1440, np.int16)
            writer.write(f"{sample_count}-{index}", pcm, sample_rate=SAMPLE_RATE, **fields)
    return directory


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    """Large enough for blocks of several samples."""
    return write_golden_corpus(tmp_path_factory.mktemp("golden") / "corpus", 1201)


@pytest.fixture(scope="module")
def small_corpus(tmp_path_factory):
    return write_golden_corpus(tmp_path_factory.mktemp("golden") / "corpus", 53)


@pytest.fixture(autouse=True)
def disable_generator_methods(monkeypatch):
    """NumPy may change the output of `Generator` methods between releases, so the sampler must use only raw bits."""
    monkeypatch.setattr(np.random, "Generator", lambda bit_generator: SimpleNamespace(bit_generator=bit_generator))


def compute_digest(value):
    return compute_checksum(str(value).encode())[:8]


def describe_batch(sample_index, batch):
    """Return the batch's repeat flag, sample ids, concatenation and crop parameters as built-in types."""
    arrays = [batch.sample_ids]
    if batch.samples_per_row is not None:
        arrays.append(batch.samples_per_row)
    arrays += sample_index.build_batch_plan(batch).crops or ()
    return [batch.is_repeat, *(array.tolist() for array in arrays)]


def compute_epoch_digest(sample_index, runs):
    """Return the digest of epoch 1. Each of `runs`, a `(world_size, max_steps)` pair, resumes from the previous one."""
    state = SamplerState(1)
    descriptions = []
    for world_size, max_steps in runs:
        for step in islice(iterate_steps(sample_index.create_sampler(world_size), state), max_steps):
            descriptions.append([describe_batch(sample_index, batch) for batch in step])
            state = step[0].next_state
    return compute_digest(descriptions)


@pytest.mark.parametrize("case", CASES)
def test_dataset_batch_order_is_unchanged(large_corpus, small_corpus, case):
    case_settings, expected_digests = CASES[case]
    settings = {"batch_duration": 1, "seed": 7} | case_settings
    corpus = large_corpus
    if mix_settings := settings.pop("mix", None):
        corpus = Mix([Source(large_corpus, weight=3), Source(small_corpus, weight=1)], **mix_settings)
    sample_index = build_sample_index(DatasetConfig(corpus, **settings))

    single_rank_digest = compute_epoch_digest(sample_index, [(1, None)])
    resumed_digest = compute_epoch_digest(sample_index, [(3, 5), (5, 2), (2, None)])
    assert f"{single_rank_digest} {resumed_digest}" == expected_digests


@pytest.mark.parametrize(
    ("world_size", "buffer_size", "expected_digest"),
    [(1, 50_000, "abb66e59"), (3, 4000, "601c9325"), (16, 10_000, "e15c7fa1")],
)
def test_order_of_large_buffers_and_resume_with_new_constraints_is_unchanged(world_size, buffer_size, expected_digest):
    lengths = np.arange(70_000) * 7919 % 250_000 + 8000
    constraints = create_budget_constraints(world_size, 360 * SAMPLE_RATE, 30 * SAMPLE_RATE)
    steps = list(iterate_steps(create_sampler(lengths, constraints, buffer_size, seed=7), SamplerState(1)))
    resumed_sampler = create_sampler(lengths, BatchConstraints(world_size=5, batch_size=24), buffer_size, seed=7)
    steps += iterate_steps(resumed_sampler, steps[50][0].next_state)
    assert compute_digest([[batch.sample_ids.tolist() for batch in step] for step in steps]) == expected_digest


@pytest.mark.parametrize(
    ("sample_count", "sample_bytes", "expected_block_size"),
    [(10**6, 500_000, 16), (10**6, 10_000, 33), (10**9, 500_000, 239)],
)
def test_block_size_is_unchanged(sample_count, sample_bytes, expected_block_size):
    block_shuffle = BlockShuffle(sample_count, filter_mask=None, seed=0, shuffle=True)
    assert block_shuffle.choose_block_size(sample_count * sample_bytes, 10_000, 4) == expected_block_size


def test_serialized_quotas_of_the_mix_fingerprint_are_unchanged():
    quotas = apportion_quotas([Fraction(weight) for weight in (10_000, 150, 1, 0)], 100)
    assert json.dumps(quotas) == "[98, 1, true, 0]"
