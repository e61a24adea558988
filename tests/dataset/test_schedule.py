"""Weights and temperatures that change with the number of samples drawn."""

import json
from itertools import islice

import numpy as np
import pytest

import shardio
from shardio import Mix, Schedule, SettingsError, Source
from shardio.dataset.config import DatasetConfig
from shardio.dataset.sample_index import build_sample_index
from shardio.loading.planning import iterate_shuffle_buffers
from shardio.sampling.sampler import SamplerState
from tests.support.cli import invoke_cli

STRETCH_SIZE = 100_000
RUN_SIZE = 500_000


def draw_sources(mix, world_size, sample_count):
    """Return the source of each sample, in the order in which the steps deliver them."""
    index = build_sample_index(DatasetConfig(mix, batch_size=250))
    sampler = index.create_sampler(world_size)
    batches = (
        cursor.buffer.get_batch(step, rank)[0]
        for cursor in iterate_shuffle_buffers(sampler, SamplerState(0), is_continuous=True)
        for step in cursor.remaining_steps
        for rank in range(world_size)
    )
    sample_ids = np.concatenate(list(islice(batches, sample_count // 200)))[:sample_count]
    return index.id_map.get_source_ids(sample_ids.astype(np.uint32))


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("interpolate", [False, True])
def test_shares_follow_the_schedule(corpus, world_size, interpolate):
    weight = Schedule({0: 0, 130_000: 4, 410_000: 1}, interpolate=interpolate)
    temperature = Schedule({0: 1, 300_000: 0.5}, interpolate=interpolate)
    sources = [Source(corpus, weight=2), Source(corpus, weight=weight)]
    drawn = draw_sources(Mix(sources, temperature=temperature, epoch_size=170_001), world_size, RUN_SIZE)

    positions = range(50, RUN_SIZE, 100)
    odds = np.array([(weight.get_value(position) / 2) ** temperature.get_value(position) for position in positions])
    expected_shares = (odds / (1 + odds)).repeat(100)
    errors = np.cumsum(drawn - expected_shares)
    assert np.abs(errors[STRETCH_SIZE:] - errors[:-STRETCH_SIZE]).max() < 0.01 * STRETCH_SIZE


def test_epochs_have_their_size_and_finish_their_passes(corpus):
    weights = [Schedule({0: 1, 333: 0}, interpolate=True), Schedule({100: 0, 250: 3}), 1]
    index = build_sample_index(
        DatasetConfig(Mix([Source(corpus, weight=weight) for weight in weights], epoch_size=7), batch_size=1)
    )
    sample_ids = np.concatenate([index.shuffle.get_sample_ids(epoch, 3, 0, 7) for epoch in range(150)])
    assert len(set(sample_ids.tolist())) == 1050
    pass_indices, plain_ids = np.divmod(sample_ids, 2**32)
    assert sorted(plain_ids[(pass_indices == 1) & (plain_ids >= 120)]) == list(range(120, 360))


@pytest.mark.parametrize(
    ("create_setting", "message"),
    [
        (
            lambda: Mix([Source("a", weight=Schedule({0: 1, 5000: 0})), Source("b", weight=0)]),
            "all weights are 0 after 5,000",
        ),
        (
            lambda: Mix(["a"], temperature=Schedule({0: 1, 9: 11})),
            "temperature must be a number >= 0 and <= 10, got 11",
        ),
        (lambda: Schedule({}), "1 to 1,000 entries"),
        (lambda: Schedule({0.5: 1}), "each key of points must be an integer"),
        (lambda: Schedule({0: -1}), "each value is a number >= 0"),
    ],
)
def test_invalid_schedules_are_rejected(create_setting, message):
    with pytest.raises(SettingsError, match=message):
        create_setting()


def test_plan_shows_a_schedule_from_yaml(corpus, tmp_path):
    config = tmp_path / "mix.yaml"
    config.write_text(f"""
        batch_size: 10
        corpus:
          epoch_size: 600
          sources:
            - {{corpus: {corpus}, name: english, weight: 1, filters: [duration > 0]}}
            - {{corpus: {corpus}, name: "<german>", weight: {{0: 1, 1_200: 3, 2e3: 3}}}}
    """)
    loaded = shardio.load_config(config)
    (tmp_path / "copy.yaml").write_text(loaded.to_yaml())
    for path in (config, tmp_path / "copy.yaml"):
        assert shardio.load_config(path).build_index().id_map.sources[1].weight == Schedule({0: 1, 1200: 3, 2000: 3})

    run = json.loads(invoke_cli("plan", "--config", config, "--json").stdout)["run"]
    assert [(source["samples"], source["passes"]) for source in run["sources"]] == [(900, 7.5), (1500, 12.5)]
    output = invoke_cli(
        "plan", "--config", config, "--epochs", 5, "--html", tmp_path / "plan.html", "--samples", 0
    ).stdout
    assert "50.0% → 50.0% → 75.0% → 75.0% → 75.0%, 16.25 passes" in output
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<polyline") == 2
    assert "<german>" not in page
