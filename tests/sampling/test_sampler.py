"""The sampler's invariants, tested on lengths alone: exactly once, equal step counts, within budget, resumable."""

import tracemalloc
from itertools import combinations, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio.sampling.constraints import BatchConstraints
from shardio.sampling.sampler import SamplerState
from tests.sampling.samplers import (
    SAMPLE_RATE,
    create_budget_constraints,
    create_sampler,
    iterate_steps,
    list_batches,
    list_non_repeat_ids,
)

BATCH_FRAMES = 360 * SAMPLE_RATE


@pytest.fixture(scope="module", params=["librispeech_train_clean_100.txt", "ami_train_turns.txt"])
def real_lengths(request, data_directory):
    return np.rint(np.loadtxt(data_directory / "durations" / request.param) * SAMPLE_RATE).astype(np.int64)


def count_repeats(steps):
    return sum(batch.is_repeat for batch in list_batches(steps))


def assert_equal_states_and_within_budget(steps, constraints, lengths):
    for step in steps:
        assert len({batch.next_state for batch in step}) == 1
        for batch in step:
            batch_size = len(batch.sample_ids)
            max_length = int(lengths[batch.sample_ids].max())
            assert batch_size <= (constraints.batch_size or np.inf)
            for budget in constraints.budgets:
                quadratic_cost = max_length**2 / budget.quadratic_length if budget.quadratic_length else 0
                assert batch_size * (max_length + quadratic_cost) <= budget.max_cost


@st.composite
def draw_constraints(draw, max_length, drop_last=False):
    """Draw constraints under which a sample of `max_length` fits in a batch."""
    world_size = draw(st.sampled_from([1, 2, 3, 5, 8, 64]))
    batch_size = draw(st.sampled_from([None, None, 1, 2, 7, 1000]))
    if batch_size and draw(st.booleans()):
        return BatchConstraints(world_size=world_size, batch_size=batch_size, drop_last=drop_last)
    quadratic_length = draw(st.sampled_from([None, max_length]))
    max_sample_cost = 2 * max_length if quadratic_length else max_length
    max_frames = int(max_sample_cost * draw(st.floats(1, 30)))
    return create_budget_constraints(
        world_size, max_frames, quadratic_length, batch_size=batch_size, drop_last=drop_last
    )


@st.composite
def draw_corpus(draw, all_lengths):
    """Draw a slice of `all_lengths`, the keywords of `create_sampler`, and the ids that an epoch must contain."""
    start = draw(st.integers(0, 20_000))
    sample_count = draw(st.integers(1, 12) | st.integers(1, 600))
    filter_mask = None
    expected_ids = list(range(sample_count))
    if draw(st.booleans()):
        filter_mask = np.arange(sample_count) % draw(st.integers(2, 40)) == 0
        expected_ids = np.flatnonzero(filter_mask).tolist()
    options = {
        "buffer_size": draw(st.sampled_from([1, 3, 20, 100, 10_000])),
        "block_size": draw(st.integers(1, 40)),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**70)),
        "filter_mask": filter_mask,
    }
    return all_lengths[start : start + sample_count], options, expected_ids


@settings(max_examples=250)
@given(data=st.data(), drop_last=st.booleans())
def test_epoch_is_exactly_once_with_equal_step_counts_within_budget(real_lengths, data, drop_last):
    lengths, options, expected_ids = data.draw(draw_corpus(real_lengths))
    constraints = data.draw(draw_constraints(int(lengths.max()), drop_last))
    sampler = create_sampler(lengths, constraints, **options)
    steps = list(iterate_steps(sampler))
    sample_ids = list_non_repeat_ids(steps)

    assert len(steps) == sampler.count_steps(SamplerState(0))
    assert_equal_states_and_within_budget(steps, constraints, lengths)
    if drop_last:
        assert count_repeats(steps) == 0
        assert len(sample_ids) == len(set(sample_ids) & set(expected_ids))
        assert len(expected_ids) - len(sample_ids) in (0, len(expected_ids) % constraints.world_size)
    else:
        assert sorted(sample_ids) == expected_ids
        assert count_repeats(steps) in (0, -len(expected_ids) % constraints.world_size)


@settings(max_examples=150)
@given(data=st.data())
def test_resumes_with_any_world_sizes_and_budgets_are_exactly_once(real_lengths, data):
    lengths, options, expected_ids = data.draw(draw_corpus(real_lengths))
    state = SamplerState(2)
    sample_ids = []
    for max_steps in [*data.draw(st.lists(st.integers(0, 6), max_size=10)), None]:
        options["block_size"] = data.draw(st.integers(1, 40))
        constraints = data.draw(draw_constraints(int(lengths.max())))
        sampler = create_sampler(lengths, constraints, **options)
        predicted_step_count = sampler.count_steps(state)
        steps = list(islice(iterate_steps(sampler, state), max_steps))
        assert_equal_states_and_within_budget(steps, constraints, lengths)
        sample_ids += list_non_repeat_ids(steps)
        if len(sample_ids) < len(expected_ids):  # Only the last shuffle buffer of an epoch may have repeats.
            histories = [step[0].next_state.resume_history for step in steps if step[-1].is_repeat]
            assert all(history[-1].buffer_stop == len(expected_ids) for history in histories if history)
        if steps:
            state = steps[-1][0].next_state
    assert sorted(sample_ids) == expected_ids
    assert state.step == predicted_step_count


@pytest.mark.parametrize(
    ("sample_count", "world_size", "batch_size", "expected_repeats"),
    [(1, 64, 8, 63), (63, 64, 8, 1), (65, 64, 8, 0), (65, 64, 1, 63), (1000, 3, 1, 2), (999, 3, 1, 0), (7, 3, 2, 0)],
)
def test_repeat_count_is_minimal(sample_count, world_size, batch_size, expected_repeats):
    constraints = BatchConstraints(world_size=world_size, batch_size=batch_size)
    sampler = create_sampler(np.arange(1, sample_count + 1), constraints, buffer_size=10)
    assert count_repeats(iterate_steps(sampler)) == expected_repeats


def test_unbalanced_partitions_need_no_repeats():
    """One rank's partition has only long samples, and the other's has all the short ones."""
    sampler = create_sampler(np.array([100] * 3 + [1] * 4), create_budget_constraints(2, 100), shuffle=False)
    steps = list(iterate_steps(sampler))
    assert sorted(list_non_repeat_ids(steps)) == list(range(7))
    assert count_repeats(steps) == 0


def test_unshuffled_batches_are_in_corpus_order(real_lengths):
    constraints = create_budget_constraints(1, BATCH_FRAMES)
    sampler = create_sampler(real_lengths[:5000], constraints, buffer_size=700, shuffle=False)
    assert list_non_repeat_ids(iterate_steps(sampler)) == list(range(5000))


def test_batches_are_full_if_the_sample_count_is_divisible():
    constraints = BatchConstraints(world_size=3, batch_size=32)
    sampler = create_sampler(np.arange(1, 32 * 3 * 20 + 1), constraints, buffer_size=100)
    assert {len(batch.sample_ids) for batch in list_batches(iterate_steps(sampler))} == {32}


def test_ranks_have_similar_lengths_and_little_padding(real_lengths):
    steps = list(iterate_steps(create_sampler(real_lengths, create_budget_constraints(8, BATCH_FRAMES))))
    max_lengths = np.array([[real_lengths[batch.sample_ids].max() for batch in step] for step in steps])
    assert np.median(max_lengths.max(axis=1) / max_lengths.min(axis=1)) < 1.25
    assert real_lengths.sum() / (len(steps) * 8 * BATCH_FRAMES) > 0.94


def test_invariants_hold_on_1024_ranks(real_lengths):
    lengths = np.resize(real_lengths, 200_000)
    constraints = create_budget_constraints(1024, BATCH_FRAMES)
    steps = list(iterate_steps(create_sampler(lengths, constraints, buffer_size=100)))
    assert sorted(list_non_repeat_ids(steps)) == list(range(len(lengths)))
    assert_equal_states_and_within_budget(steps, constraints, lengths)


def test_one_frame_sample_does_not_inflate_peak_memory():
    """The last window of a recording can have one frame, which gives it a capacity of millions."""

    def measure_peak_bytes(min_length):
        lengths = np.append(np.full(500_000, 10 * SAMPLE_RATE), min_length)
        sampler = create_sampler(lengths, create_budget_constraints(64, BATCH_FRAMES))
        tracemalloc.start()
        sampler.build_cursor(SamplerState(0))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(1) < 1.5 * measure_peak_bytes(10 * SAMPLE_RATE)


@pytest.mark.parametrize("has_equal_lengths", [False, True])
def test_batch_composition_changes_between_epochs(real_lengths, has_equal_lengths):
    lengths = np.full(3000, 10 * SAMPLE_RATE) if has_equal_lengths else real_lengths[:3000]
    sampler = create_sampler(lengths, create_budget_constraints(1, BATCH_FRAMES))

    def find_same_batch_pairs(epoch):
        batches = list_batches(iterate_steps(sampler, SamplerState(epoch)))
        return {pair for batch in batches for pair in combinations(sorted(batch.sample_ids.tolist()), 2)}

    first_epoch_pairs = find_same_batch_pairs(0)
    assert len(first_epoch_pairs & find_same_batch_pairs(1)) < len(first_epoch_pairs) / 2


def test_ranks_read_complete_blocks(real_lengths):
    sampler = create_sampler(real_lengths, create_budget_constraints(4, BATCH_FRAMES), buffer_size=1000, block_size=30)
    block_read_count = 0
    for cursor in sampler.iterate_buffers(SamplerState(0)):
        for rank in range(4):
            block_read_count += len(set(cursor.buffer.get_rank_sample_ids(rank, 0) // 30))
    assert block_read_count < 1.05 * len(real_lengths) / 30
