"""Random sequences of changes and world sizes, checked against a ledger of each source's passes."""

import json
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardio
from shardio import Keys, Mix, Schedule, Source
from shardio.dataset.config import DatasetConfig
from shardio.dataset.resume import load_state, save_state
from shardio.dataset.sample_index import build_sample_index
from shardio.dataset.state import list_setting_changes
from shardio.loading.planning import iterate_shuffle_buffers
from shardio.sampling.sampler import SamplerState

NAMES = ["a", "b", "c"]
SAMPLE_RATE = 1000
WEIGHTS = [0, 1, 2, 7, Schedule({0: 1, 90: 5}, interpolate=True)]
CHANGES = st.one_of(
    st.tuples(st.just("set_weight"), st.sampled_from(NAMES), st.sampled_from(WEIGHTS)),
    st.tuples(st.just("toggle_source"), st.sampled_from(NAMES)),
    st.tuples(st.just("append_samples"), st.sampled_from(NAMES), st.integers(1, 25)),
    st.tuples(st.just("annotate_scores"), st.sampled_from(NAMES), st.integers(0, 100)),
    st.tuples(st.just("set_source_filter"), st.sampled_from(NAMES), st.sampled_from([None, 2, 3])),
    st.tuples(st.just("reverse_sources")),
    st.tuples(st.just("set_option"), st.just("max_score"), st.sampled_from([None, 5, 8])),
    st.tuples(st.just("set_option"), st.just("max_duration"), st.sampled_from([None, 0.05, 0.08])),
    st.tuples(st.just("set_option"), st.just("excluded_number"), st.sampled_from([None, 1, 2])),
    st.tuples(st.just("set_option"), st.just("epoch_size"), st.sampled_from([None, 20, 150])),
    st.tuples(st.just("set_option"), st.just("temperature"), st.sampled_from([1.0, 0.5])),
    st.tuples(st.just("set_option"), st.just("batch_duration"), st.sampled_from([0.1, 0.3])),
    st.tuples(st.just("set_option"), st.just("block_size"), st.integers(1, 7)),
)
STAGES = st.tuples(st.lists(CHANGES, min_size=1, max_size=3), st.integers(1, 4), st.integers(0, 14))


def get_frame_count(number):
    return 10 + number * 37 % 90


class Experiment:
    """Corpora, the settings over them, and a model of the samples that those select. Sample 0 is always selected."""

    def __init__(self, directory, is_weighted, **dataset_options):
        self.directory = directory
        self.is_weighted = is_weighted
        self.dataset_options = dataset_options
        self.names = NAMES[:2]
        self.weights = dict.fromkeys(NAMES, 1)
        self.source_filters = dict.fromkeys(NAMES)
        self.scores = {name: [] for name in NAMES}
        self.options = defaultdict(lambda: None, temperature=1.0, batch_duration=0.2, block_size=3)
        for name, sample_count in zip(NAMES, (40, 9, 23), strict=True):
            self.append_samples(name, sample_count)

    def set_weight(self, name, weight):
        if weight != 0 or any(self.weights[other] != 0 for other in self.names if other != name):
            self.weights[name] = weight

    def toggle_source(self, name):
        names = [other for other in self.names if other != name] if name in self.names else [name, *self.names]
        if any(self.weights[other] != 0 for other in names):
            self.names = names

    def append_samples(self, name, count):
        scores = self.scores[name]
        with shardio.Writer(self.directory / name, codec="wav", append=True) as writer:
            for number in range(len(scores), len(scores) + count):
                scores.append(number * 7 % 10)
                audio = np.zeros(get_frame_count(number), np.int16)
                writer.write(f"{name}{number}", audio, sample_rate=SAMPLE_RATE, number=number, score=scores[-1])

    def annotate_scores(self, name, seed):
        self.scores[name] = [0, *np.random.default_rng(seed).integers(10, size=len(self.scores[name]) - 1).tolist()]
        annotations = {f"{name}{number}": {"score": score} for number, score in enumerate(self.scores[name])}
        shardio.annotate(self.directory / name, annotations)

    def set_source_filter(self, name, divisor):
        self.source_filters[name] = divisor

    def reverse_sources(self):
        self.names = self.names[::-1]

    def set_option(self, name, value):
        self.options[name] = value

    def list_selected_numbers(self, name):
        options = self.options
        return {
            number
            for number, score in enumerate(self.scores[name])
            if score <= (options["max_score"] or 10)
            and get_frame_count(number) <= (options["max_duration"] or 1) * SAMPLE_RATE
            and number != options["excluded_number"]
            and number % (self.source_filters[name] or 10**6) != (self.source_filters[name] or 0) - 1
        }

    def build_index(self):
        options = self.options
        sources = [self.create_source(name) for name in self.names]
        mix_options = {name: options[name] for name in ("epoch_size", "temperature")} if self.is_weighted else {}
        filters = [f"score <= {options['max_score']}"] if options["max_score"] else []
        if options["excluded_number"]:
            filters.append(Keys([f"{name}{options['excluded_number']}" for name in NAMES], exclude=True))
        limits = {name: options[name] for name in ("batch_duration", "max_duration")}
        return build_sample_index(
            DatasetConfig(Mix(sources, **mix_options), filters=filters, **limits, **self.dataset_options)
        )

    def create_source(self, name):
        divisor = self.source_filters[name]
        filters = [lambda sample: sample["number"] % divisor != divisor - 1] if divisor else []
        weight = self.weights[name] if self.is_weighted else None
        return Source(self.directory / name, name=name, weight=weight, filters=filters)


def iterate_steps(index, state, world_size):
    """Yield the `(source name, pass, number)` of each sample of each step, and the state after that step."""
    sampler = index.create_sampler(world_size)
    if sampler.is_end_of_epoch(state):
        state = SamplerState(state.epoch + 1)
    for cursor in iterate_shuffle_buffers(sampler, state, is_continuous=True):
        for batches in zip(*(sampler.iterate_batches(cursor, rank) for rank in range(world_size)), strict=True):
            state = batches[0].next_state
            sample_ids = np.concatenate([batch.sample_ids for batch in batches if not batch.is_repeat]).tolist()
            samples = []
            for sample_id in sample_ids:
                pass_index, row_id = divmod(sample_id, 2**32)
                source_index = int(index.id_map.get_source_ids(row_id))
                number = row_id - int(index.corpus.first_rows[source_index])
                samples.append(
                    (
                        index.id_map.sources[source_index].name,
                        pass_index if index.source_quotas else state.epoch,
                        number,
                    )
                )
            yield samples, SamplerState(state.epoch + 1) if sampler.is_end_of_epoch(state) else state


class Ledger:
    """The samples that each pass has delivered, and those that it must deliver."""

    def __init__(self):
        self.delivered = defaultdict(Counter)
        self.selections = defaultdict(list)

    def start_stage(self, experiment, current_passes):
        for name in NAMES:
            if name not in experiment.names:
                self.delivered = defaultdict(
                    Counter, {key: value for key, value in self.delivered.items() if key[0] != name}
                )
                self.selections.pop(name, None)
            elif name in current_passes:
                self.selections[name].append((current_passes[name], experiment.list_selected_numbers(name)))

    def record_samples(self, samples):
        for name, pass_index, number in samples:
            assert number in self.selections[name][-1][1], "an excluded sample was delivered"
            assert not self.delivered[name, pass_index][number], "a pass delivered a sample twice"
            self.delivered[name, pass_index][number] += 1

    def assert_passes_are_complete(self, name):
        """A pass has each sample that was selected from the last stage that it could join to the end of the run."""
        stages = self.selections[name]
        for pass_index in range(stages[0][0], stages[-1][0] + 2):
            first_stage = max(index for index, (current_pass, _) in enumerate(stages) if current_pass <= pass_index)
            expected = set.intersection(*(numbers for _, numbers in stages[first_stage:]))
            assert not expected - self.delivered[name, pass_index].keys(), (
                f"pass {pass_index} of {name} skipped samples"
            )


def get_current_passes(index, state, previous_passes):
    names = [source.name for source in index.id_map.sources]
    if not index.source_quotas:
        return dict.fromkeys(names, state.epoch)
    if index.origin and index.origin.change_count != previous_passes.get("change_count"):
        passes = {name: progress.pass_index for name, progress in zip(names, index.origin.corpora, strict=True)}
        return passes | {"change_count": index.origin.change_count}
    return {name: previous_passes.get(name, 0) for name in names} | {
        "change_count": previous_passes.get("change_count")
    }


@settings(max_examples=40)
@given(
    stages=st.lists(STAGES, min_size=2, max_size=6),
    is_weighted=st.booleans(),
    shuffle=st.sampled_from([True, True, False]),
    buffer_size=st.sampled_from([5, 30, 10_000]),
)
def test_no_pass_repeats_or_skips_a_sample(tmp_path_factory, stages, is_weighted, shuffle, buffer_size):
    experiment = Experiment(
        tmp_path_factory.mktemp("ledger"), is_weighted, shuffle=shuffle, shuffle_buffer_size=buffer_size
    )
    ledger = Ledger()
    saved = None
    passes = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardio.sampling.shuffle.choose_block_size", lambda *_: block_size)
        for changes, world_size, step_count in stages:
            for method_name, *arguments in changes:
                getattr(experiment, method_name)(*arguments)
            dataset_index = experiment.build_index()
            if not saved or not is_weighted or list_setting_changes(dataset_index, saved["dataset"], SamplerState(0)):
                block_size = experiment.options["block_size"]  # Small corpora would have blocks of one sample.
            index, state, _ = load_state(dataset_index, saved, True) if saved else (dataset_index, SamplerState(0), [])
            passes = get_current_passes(index, state, passes)
            ledger.start_stage(experiment, passes)
            if index.create_sampler(1).is_end_of_epoch(state):
                state = SamplerState(state.epoch + 1)

            steps = iterate_steps(index, state, world_size)
            for samples, state in islice(steps, step_count):  # noqa: B007
                ledger.record_samples(samples)
            saved = json.loads(json.dumps(save_state(index, state)))

            reloaded_index, reloaded_state, reported_changes = load_state(dataset_index, saved)
            assert not reported_changes
            assert save_state(reloaded_index, reloaded_state) == saved
            assert list(islice(iterate_steps(reloaded_index, reloaded_state, world_size), 12)) == list(
                islice(steps, 12)
            )

        names = [source.name for source in index.id_map.sources]
        last_pass = dict.fromkeys(names, 0)
        for samples, state in iterate_steps(index, state, 1):  # noqa: B020
            ledger.record_samples(samples)
            last_pass |= {name: max(last_pass[name], pass_index) for name, pass_index, _ in samples}
            if state.step == 0 and all(last_pass[name] >= passes[name] + 2 for name in names):
                break
    for name in names:
        ledger.assert_passes_are_complete(name)
