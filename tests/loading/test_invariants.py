"""Every feature goes through the same invariants. Add a new one to `BASIC_CONFIGS` or `MULTI_FIELD_CONFIGS`."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from shardio import Buckets, Dataset, Fields, Loader, Mix, RemoteOptions, Source, Tokens
from shardio.transforms import (
    AddNoise,
    Concatenate,
    Fbank,
    NormalizeLoudness,
    Reverb,
    SpecAugment,
    Speed,
    Truncate,
    Windows,
)
from tests.support.chats import CONVERSATION_KEYS, create_chat_tokens
from tests.support.corpora import SAMPLE_RATE, generate_keys, get_expected_pcm, write_corpus
from tests.support.feature_corpora import MULTI_FIELD_SAMPLE_COUNT, tokenize_text
from tests.support.invariants import (
    assert_audio_matches_source,
    assert_epoch_invariants,
    assert_exactly_once_across_world_sizes,
    assert_resume_matches_at_every_step,
    get_non_repeat_keys,
    to_comparable,
)
from tests.support.sidecars import write_sidecar_corpus


def apply_random_crop(sample, rng):
    audio = sample["audio"][rng.integers(400) :] * rng.uniform()
    return {**sample, "audio": audio, "random_value": rng.uniform()}


def add_random_value(sample, rng):
    return {**sample, "random_value": rng.uniform()}


def apply_random_gain(batch, rng):
    return {**batch, "audio": batch["audio"] * rng.uniform(1, 2)}


# Options for the `corpus` fixture. Those with `remote` read it over HTTP.
BASIC_CONFIGS = {
    "default": {},
    "several shuffle buffers": {"shuffle_buffer_size": 13},
    "unshuffled": {"shuffle": False, "shuffle_buffer_size": 25},
    "batch size": {"batch_duration": None, "batch_size": 7},
    "quadratic duration and batch size": {"quadratic_duration": 0.5, "batch_size": 6},
    "duration bounds": {"min_duration": 0.1, "max_duration": 0.4, "shuffle_buffer_size": 20},
    "resampling": {"sample_rate": 22050},
    "all channels": {"channel_selector": "all"},
    "preprocess": {"preprocess": apply_random_crop},
    "worker processes": {"num_workers": 2},
    "http": {"remote": RemoteOptions(), "shuffle_buffer_size": 20},
    "http without cache": {"remote": RemoteOptions(cache_size=0)},
}

ALIGNED_FIELDS = Fields(aligned={"clean": True, "features": 100, "km": 50})
BINS_2D = [[0.8, 5], [0.8, 12], [1.5, 15], [1.5, 20], [2.5, 40]]
# Options for the `multi_field_corpus` fixture.
MULTI_FIELD_CONFIGS = {
    "several audio fields and arrays": {},
    "features only": {"fields": ["features", "text"], "batch_duration": None, "batch_frames": 700},
    "metadata only": {"fields": Fields(metadata_only=True)},
    "bins": {"buckets": Buckets(bins=[0.5, 1, 2], batch_sizes=[5, 4, 2], pad_to_bin=True)},
    "2D bins": {"tokens": tokenize_text, "buckets": Buckets(bins=BINS_2D), "shuffle_buffer_size": 11},
    "categories": {"buckets": Buckets(category="speaker", pad_to_multiple=4000)},
    "unshuffled categories": {"buckets": Buckets(category="speaker"), "shuffle": False},
    "token budget": {"tokens": Tokens(tokenize_text, batch_tokens=60, quadratic_factor=100)},
    "packed": {"tokens": Tokens(tokenize_text, batch_tokens=400, packed=True, token_equivalent_duration=0.04)},
    "packed with augmentation": {
        "fields": ["audio", "speaker"],
        "tokens": Tokens(tokenize_text, batch_tokens=400, packed=True, audio_token_count=lambda frames: frames // 640),
        "buckets": Buckets(category="speaker"),
        "transforms": [Speed(), Reverb()],
        "shuffle_buffer_size": 11,
    },
    "speed": {"fields": ALIGNED_FIELDS, "transforms": [Speed()]},
    "truncation": {"fields": ["audio", "text", "segments"], "transforms": [Speed(), Truncate(0.7)]},
    "concatenation": {
        "fields": ALIGNED_FIELDS,
        "transforms": [Concatenate(duration_factor=2), Speed()],
        "shuffle_buffer_size": 9,
    },
    "signal transforms": {
        "fields": ["audio"],
        "transforms": [Reverb(), NormalizeLoudness(), apply_random_gain, Fbank(), SpecAugment()],
    },
}

# Options for the same samples, with `clean` and `features` in sidecars.
SIDECAR_CONFIGS = {
    "default": {},
    "features only": MULTI_FIELD_CONFIGS["features only"],
    "concatenation": MULTI_FIELD_CONFIGS["concatenation"],
}


# The options of `create_chat_tokens`, or None for no tokens, and those of the dataset.
CONVERSATION_CONFIGS = {
    "without a chat": (None, {"batch_size": 8, "transforms": [Speed()]}),
    "padded": ({"packed": False}, {"batch_duration": None, "buckets": Buckets(pad_to_multiple={"tokens": 16})}),
    "packed with augmentation": ({}, {"transforms": [Speed(), Reverb()], "shuffle_buffer_size": 11}),
    "packed to a fixed size": ({"sequence_multiple": 8, "pad_to_budget": True, "flat_audio": True}, {}),
}


def assert_all_invariants(source, options, expected_keys):
    """`options` are keywords of `Dataset`, plus the `num_workers` of its `Loader`."""
    options = {"batch_duration": 2, **options}
    worker_count = options.pop("num_workers", 0)

    def create_loader(rank, world_size, **overrides):
        dataset = Dataset(source, rank=rank, world_size=world_size, **options | overrides)
        return Loader(dataset, num_workers=worker_count)

    assert_epoch_invariants(create_loader, expected_keys, world_size=3)
    assert_resume_matches_at_every_step(create_loader, stride=5 if worker_count else 2)
    assert_exactly_once_across_world_sizes(create_loader, expected_keys)


@pytest.mark.parametrize("config_name", BASIC_CONFIGS)
def test_invariants_hold_for_basic_configs(corpus, http_server, config_name):
    options = BASIC_CONFIGS[config_name]
    min_duration = options.get("min_duration", 0)
    max_duration = options.get("max_duration", 1)
    expected_keys = [
        key for key in generate_keys(120) if min_duration <= len(get_expected_pcm(key)) / SAMPLE_RATE <= max_duration
    ]
    source = http_server.url if "remote" in options else corpus
    assert_all_invariants(source, options, expected_keys)


@pytest.mark.parametrize("config_name", MULTI_FIELD_CONFIGS)
def test_invariants_hold_for_multi_field_configs(multi_field_corpus, config_name):
    options = {"batch_duration": 5, **MULTI_FIELD_CONFIGS[config_name]}
    assert_all_invariants(multi_field_corpus, options, generate_keys(MULTI_FIELD_SAMPLE_COUNT))


@pytest.fixture(scope="module")
def sidecar_corpus(tmp_path_factory, multi_field_corpus):
    return write_sidecar_corpus(tmp_path_factory.mktemp("sidecars") / "corpus", multi_field_corpus)


@pytest.mark.parametrize("config_name", SIDECAR_CONFIGS)
def test_invariants_hold_for_sidecars(sidecar_corpus, config_name):
    options = {"batch_duration": 5, **SIDECAR_CONFIGS[config_name]}
    assert_all_invariants(sidecar_corpus, options, generate_keys(MULTI_FIELD_SAMPLE_COUNT))


@pytest.mark.parametrize("config_name", CONVERSATION_CONFIGS)
def test_invariants_hold_for_conversations(conversation_corpus, config_name):
    token_options, options = CONVERSATION_CONFIGS[config_name]
    tokens = None if token_options is None else create_chat_tokens(**token_options)
    assert_all_invariants(conversation_corpus, {"tokens": tokens, **options}, CONVERSATION_KEYS)


def test_invariants_hold_for_a_mix_of_conversations_and_plain_samples(conversation_corpus, corpus):
    mix = Mix([Source(conversation_corpus, weight=2), Source(corpus, weight=1)], by="tokens", epoch_size=50)
    options = {"batch_duration": None, "tokens": create_chat_tokens(), "filters": ["key != 'chat-1'"]}
    assert_all_invariants(mix, options, get_non_repeat_keys(Dataset(mix, **options)))


def test_invariants_hold_for_mixed_audio_and_text_only_samples(multi_field_corpus, text_corpus):
    tokens = Tokens(tokenize_text, batch_tokens=160, token_equivalent_duration=0.04)
    expected_keys = generate_keys(MULTI_FIELD_SAMPLE_COUNT) + [f"text-{index}" for index in range(40)]
    assert_all_invariants([multi_field_corpus, text_corpus], {"batch_duration": None, "tokens": tokens}, expected_keys)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_invariants_hold_with_all_features_combined(multi_field_corpus, corpus, worker_count):
    sources = [
        Source(multi_field_corpus, weight=2, tags={"set": "a"}),
        Source(multi_field_corpus, weight=1, tags={"set": "b"}),
    ]
    mix = Mix(sources, epoch_size=90)
    length_transforms = [Speed(), Windows(1, 0.8, True), Concatenate()]
    signal_transforms = [AddNoise(source=corpus), Reverb(), apply_random_gain]
    options = {
        "batch_duration": 4,
        "filters": ["speaker != 's0'"],
        "fields": Fields(["audio", "text", "set", "km"], alt_text=True, aligned={"km": 50}),
        "tokens": tokenize_text,
        "buckets": Buckets(bins=[0.5], category="set", pad_to_multiple=160),
        "min_duration": 0.3,
        "transforms": length_transforms + signal_transforms,
        "preprocess": add_random_value,
        "shuffle_buffer_size": 16,
    }
    expected_keys = get_non_repeat_keys(Dataset(mix, **options))
    assert len(expected_keys) == 90
    assert_all_invariants(mix, {**options, "num_workers": worker_count}, expected_keys)


@settings(max_examples=15)
@given(
    sample_count=st.integers(1, 60),
    shard_size=st.sampled_from(["1kB", "50kB", "1GB"]),
    world_size=st.sampled_from([1, 2, 3, 7, 64]),
    worker_count=st.integers(0, 3),
    buffer_size=st.sampled_from([2, 9, 10_000]),
)
def test_invariants_hold_for_any_sample_shard_rank_and_worker_counts(
    tmp_path_factory, sample_count, shard_size, world_size, worker_count, buffer_size
):
    corpus = write_corpus(tmp_path_factory.mktemp("corpus"), sample_count, shard_size=shard_size)

    def create_loader(rank, world_size):
        dataset = Dataset(corpus, batch_duration=1, shuffle_buffer_size=buffer_size, rank=rank, world_size=world_size)
        return Loader(dataset)

    assert_epoch_invariants(create_loader, generate_keys(sample_count), world_size)
    loader = create_loader(world_size - 1, world_size)
    batches = list(DataLoader(loader.dataset, batch_size=None, num_workers=worker_count))
    assert_audio_matches_source(batches)
    assert to_comparable(batches) == to_comparable(loader)


def test_batches_are_independent_of_the_executor_and_leave_global_rngs_unchanged(corpus, http_server):
    def create_dataset(source=corpus, seed=0):
        return Dataset(source, batch_duration=2, shuffle_buffer_size=30, preprocess=apply_random_crop, seed=seed)

    def get_global_state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    initial_state = get_global_state()
    expected_batches = to_comparable(create_dataset())
    for options in [{"num_threads": 1, "prefetch": 0}, {"num_threads": 9}, {"num_workers": 3}]:
        assert to_comparable(Loader(create_dataset(), **options)) == expected_batches
    assert get_global_state() == initial_state
    assert to_comparable(Loader(create_dataset(http_server.url))) == expected_batches
    assert to_comparable(create_dataset(seed=1)) != expected_batches


@settings(max_examples=20)
@given(runs=st.lists(st.tuples(st.integers(1, 7), st.sampled_from([0.5, 1, 3]), st.integers(1, 4)), max_size=8))
def test_epoch_has_each_sample_once_across_changes_of_world_size_and_budget(corpus, runs):
    state = None
    keys = []
    final_run = (2, 2, None)
    for world_size, batch_duration, step_count in [*runs, final_run]:
        if state and state["epoch"]:
            break
        options = {"batch_duration": batch_duration, "shuffle_buffer_size": 10, "world_size": world_size}
        loaders = [Loader(Dataset(corpus, rank=rank, **options)) for rank in range(world_size)]
        states = []
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            batches = iter(loader)  # The state is saved inside the loop: one that ends after one batch is a peek.
            keys += get_non_repeat_keys(islice(batches, step_count))
            states.append(loader.state_dict())
        state = states[0]
        assert states == [state] * world_size
    assert sorted(keys) == sorted(generate_keys(120))
