"""The promises of the packer, on lengths alone."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio.sampling.constraints import CATEGORY_KEY, TOKEN_COUNT_KEY, BatchConstraints, LengthBudget, TokenRate
from shardio.sampling.sampler import BatchSampler, SamplerState
from shardio.sampling.shuffle import BlockShuffle

MAX_LENGTH = 48

CONSTRAINTS = st.fixed_dictionaries(
    {
        "world_size": st.integers(1, 9),
        "batch_tokens": st.integers(MAX_LENGTH, 400),
        "audio_budget": st.none() | st.integers(MAX_LENGTH, 400),
        "flat_audio": st.booleans(),
        "batch_size": st.none() | st.integers(1, 9),
        "sequence_multiple": st.sampled_from([None, 8]),
    }
)


def create_sampler(
    lengths, batch_tokens, audio_budget=None, flat_audio=False, shuffle=True, buffer_size=10_000, **rest
):
    audio_budgets = [LengthBudget("audio", audio_budget)] if audio_budget else []
    constraints = BatchConstraints(
        bucket_fields=("tokens",),
        budgets=(*audio_budgets, LengthBudget(TOKEN_COUNT_KEY, batch_tokens)),
        token_rates=(TokenRate("tokens", 1, 1),),
        packed_fields=(TOKEN_COUNT_KEY, "audio") if audio_budget and flat_audio else (TOKEN_COUNT_KEY,),
        **rest,
    )

    def get_lengths(epoch, sample_ids):
        return {name: values[sample_ids] for name, values in lengths.items()}

    return BatchSampler(
        BlockShuffle(len(lengths["tokens"]), None, 0, shuffle), get_lengths, buffer_size, 4, constraints
    )


def iterate_steps(sampler, state):
    for cursor in sampler.iterate_buffers(state):
        ranks = range(sampler.constraints.world_size)
        yield from zip(*(sampler.iterate_batches(cursor, rank) for rank in ranks), strict=True)


def assert_within_limits(lengths, sample_ids, options):
    multiple = options["sequence_multiple"] or 1
    audio_lengths = lengths["audio"][sample_ids]
    audio_cost = audio_lengths.sum() if options["flat_audio"] else len(sample_ids) * audio_lengths.max()
    assert (-(-lengths["tokens"][sample_ids] // multiple) * multiple).sum() <= options["batch_tokens"]
    assert audio_cost <= (options["audio_budget"] or np.inf)
    assert 0 < len(sample_ids) <= (options["batch_size"] or np.inf)
    assert len(set(lengths[CATEGORY_KEY][sample_ids])) == 1


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    sample_count=st.integers(1, 150),
    category_count=st.integers(1, 3),
    shuffle=st.booleans(),
    buffer_size=st.integers(15, 150),
    runs=st.lists(st.tuples(CONSTRAINTS, st.integers(1, 6)), min_size=1, max_size=3),
)
def test_epoch_is_exactly_once_and_within_budget_across_resumes(
    sample_count, category_count, shuffle, buffer_size, runs
):
    rng = np.random.default_rng(sample_count)
    lengths = {name: rng.integers(0, MAX_LENGTH + 1, sample_count) for name in ("tokens", "audio")}
    lengths[CATEGORY_KEY] = rng.integers(0, category_count, sample_count)
    state = SamplerState(0)
    consumed_ids = []
    for options, step_count in [*runs, (runs[-1][0], None)]:
        sampler = create_sampler(lengths, shuffle=shuffle, buffer_size=buffer_size, **options)
        expected_step_count = sampler.count_steps(state)
        for batches in islice(iterate_steps(sampler, state), step_count):
            [state] = {batch.next_state for batch in batches}
            for batch in batches:
                assert_within_limits(lengths, batch.sample_ids, options)
                consumed_ids += [] if batch.is_repeat else batch.sample_ids.tolist()
    assert state.step == expected_step_count
    assert sorted(consumed_ids) == list(range(sample_count))


def test_drop_last_replaces_repeats():
    sampler = create_sampler({"tokens": np.full(11, 9)}, 10, world_size=4, drop_last=True)
    batches = [batch for step in iterate_steps(sampler, SamplerState(0)) for batch in step]
    assert len({int(batch.sample_ids[0]) for batch in batches if not batch.is_repeat}) == len(batches) == 8


@pytest.mark.parametrize("batch_tokens", [2048, 8192])
def test_packs_are_full_balanced_and_in_random_order(batch_tokens):
    lengths = np.random.default_rng(0).lognormal(4, 1.1, 40_000).clip(1, 2000).astype(np.int64)
    steps = iterate_steps(create_sampler({"tokens": lengths}, batch_tokens, world_size=8), SamplerState(0))
    costs = np.array([[(lengths[batch.sample_ids] ** 2).sum() for batch in step] for step in steps])
    fewest_steps = -(-lengths.sum() // (8 * batch_tokens))
    assert len(costs) == fewest_steps or lengths.sum() >= 0.99 * costs.size * batch_tokens
    assert costs.max(axis=1).sum() <= 1.05 * costs.mean(axis=1).sum()
    assert abs(np.corrcoef(np.arange(len(costs)), costs.mean(axis=1))[0, 1]) < 0.4
