"""The invariants that every loader configuration must satisfy.

`create_loader(rank, world_size, **overrides)` returns a new `Loader`. `overrides` are keywords of its `Dataset`.
"""

import json
from itertools import islice

import numpy as np
import torch

from tests.support.corpora import get_expected_pcm

_AUDIO_FIELDS = ("audio", "clean")


def to_comparable(batches):
    """Return `batches` with each tensor replaced by its shape and bytes, so that `==` compares them exactly."""

    def convert_value(value):
        return (value.shape, value.numpy().tobytes()) if isinstance(value, torch.Tensor) else value

    return [{name: convert_value(value) for name, value in batch.items()} for batch in batches]


def get_non_repeat_keys(batches):
    """Return the sample keys of the rows whose `is_repeat` is false. A concatenated row has several."""
    keys = []
    for batch in batches:
        for row_key, is_repeat in zip(batch["key"], batch["is_repeat"], strict=True):
            if not is_repeat:
                keys += row_key.split("+")
    return keys


def assert_audio_matches_source(batches):
    """Assert that each row holds the PCM that was written for its key, followed by zero padding."""
    for batch in batches:
        for key, row, length in zip(batch["key"], batch["audio"], batch["audio_lens"], strict=True):
            assert np.array_equal(row[:length].numpy() * 2**15, get_expected_pcm(key))
            assert not row[length:].any()


def assert_within_budget(batch, dataset):
    """Assert that `batch`, padding included, satisfies every budget and bucketing option of `dataset`."""
    config = dataset.config
    buckets = config.bucket_options
    tokens = config.token_options
    row_count = len(batch["key"])
    assert 0 < row_count <= (config.batch_size or row_count)

    is_packed = bool(tokens and tokens.packed)
    if is_packed:
        assert batch["sequence_lens"].sum() <= batch["cu_seqlens"][-1] <= len(batch["position_ids"])
        assert len(batch["position_ids"]) <= tokens.batch_tokens
    if "audio_offsets" in batch:
        assert batch["audio"].shape[-1] <= (config.batch_duration or np.inf) * dataset.sample_rate

    widths = _get_padded_widths(batch)
    for name, width in widths.items():
        lengths = batch[f"{name}_lens"]
        is_per_clip = name == "audio" and "clip_sample_indices" in batch
        assert len(batch[name]) == (len(batch["clip_sample_indices"]) if is_per_clip else row_count)
        padded_size = len(batch[name]) * width
        assert width == max(lengths, default=0) or buckets.pad_to_bin or buckets.pad_to_multiple
        if name in _AUDIO_FIELDS:
            assert padded_size <= (config.batch_duration or np.inf) * dataset.sample_rate
            assert not any(row[..., length:].any() for row, length in zip(batch[name], lengths, strict=True))
            if tokens and tokens.token_equivalent_duration and not (is_packed or is_per_clip):
                assert padded_size / dataset.sample_rate / tokens.token_equivalent_duration <= tokens.batch_tokens
        elif name.endswith("tokens") and not is_packed:
            assert padded_size <= (tokens.batch_tokens or np.inf)

    assert row_count * widths.get(dataset.spec.schema.length_field, 0) <= (config.batch_frames or np.inf)
    if buckets.category:
        assert len(set(batch[buckets.category])) == 1


def _get_padded_widths(batch):
    """Return the size of the time axis of each padded field of `batch`."""
    widths = {}
    for name in batch:
        if f"{name}_lens" in batch and f"{name}_offsets" not in batch:
            time_axis = -1 if name in _AUDIO_FIELDS else 1
            widths[name] = batch[name].shape[time_axis]
    return widths


def assert_epoch_invariants(create_loader, expected_keys, world_size):
    """Assert that an epoch has each of `expected_keys` once, equal step counts on all ranks, and no oversized batch."""
    keys = []
    step_counts = set()
    for rank in range(world_size):
        loader = create_loader(rank, world_size)
        step_counts.add(len(loader))
        batches = list(loader)
        step_counts.add(len(batches))
        keys += get_non_repeat_keys(batches)
        for batch in batches:
            assert_within_budget(batch, loader.dataset)
    assert len(step_counts) == 1
    assert sorted(keys) == sorted(expected_keys)


def assert_resume_matches_at_every_step(create_loader, stride=1):
    """Assert that the ranks' states are equal, and that every `stride`-th one resumes with the same three batches.

    The states span two epochs, so some resumed loaders cross an epoch boundary.
    """
    loader = create_loader(1, 2)
    batches = []
    states = []
    for _ in range(2):
        for batch in loader:
            batches.append(batch)
            states.append(json.dumps(loader.state_dict()))

    other_rank_loader = create_loader(0, 2)
    other_rank_states = [json.dumps(other_rank_loader.state_dict()) for _ in range(2) for _ in other_rank_loader]
    assert other_rank_states == states

    for consumed_steps in range(1, len(states) - 2, stride):
        resumed_loader = create_loader(1, 2)
        resumed_loader.load_state_dict(json.loads(states[consumed_steps - 1]))
        next_batches = islice((batch for _ in range(3) for batch in resumed_loader), 3)
        assert to_comparable(next_batches) == to_comparable(batches[consumed_steps : consumed_steps + 3])


def assert_exactly_once_across_world_sizes(create_loader, expected_keys):
    """Assert that an epoch has each of `expected_keys` once if it is resumed with other world sizes and budgets."""
    state = None
    keys = []
    for world_size, step_count, overrides in [(2, 2, {}), (3, 1, {"batch_size": 3}), (1, None, {})]:
        for rank in range(world_size):
            loader = create_loader(rank, world_size, **overrides)
            if state:
                loader.load_state_dict(state)
            keys += get_non_repeat_keys(islice(loader, step_count))
        state = json.loads(json.dumps(loader.state_dict()))
    assert sorted(keys) == sorted(expected_keys)
