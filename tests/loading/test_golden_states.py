"""States that release 0.1 saved are reproduced, with the added key `progress`, and resume with the same batches.

`golden/states.json` holds the results of `record_loader` and `record_stateful_dataloader` under that release.
"""

import json
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from shardio import Buckets, Dataset, Fields, Loader, Mix, Source, Tokens, Writer
from shardio.transforms import Concatenate, Speed, Truncate, Windows

GOLDEN_PATH = Path(__file__).parent / "golden/states.json"
STEPS_BEFORE_SAVE = 3
CONFIGS = {
    "default": {},
    "budgets": {"quadratic_duration": 2, "batch_size": 5, "drop_last": True, "shuffle_buffer_size": 9},
    "bins": {"buckets": Buckets(bins=[0.2, 0.6], batch_sizes=[4, 2], pad_to_bin=True, pad_to_multiple=160)},
    "tokens": {
        "tokens": Tokens(
            str.encode, batch_tokens=90, token_equivalent_duration=0.02, quadratic_factor=100, cost_mode="per_field"
        ),
        "buckets": Buckets(bins=[[0.3, 20], [0.6, 20]], category="speaker"),
    },
    "filters": {"filters": ["speaker != 's1'"], "min_duration": 0.1, "fields": Fields(alt_text=True)},
    "crops": {"transforms": [Speed(), Truncate(0.4), Windows(0.25, 0.2)], "fields": ["audio"], "seed": 5},
    "concatenation": {"transforms": [Concatenate(gap_seconds=0.01, duration_factor=1.5, lufs=None)]},
    "mix": {},
}


def write_wav_corpus(directory):
    """WAV keeps the corpus id independent of any encoder version."""
    with Writer(directory, codec="wav", shard_size="100kB") as writer:
        for index in range(70):
            audio = np.arange(900 + index * 7919 % 7000, dtype=np.int16)
            fields = {"text": "a" * (1 + index % 9), "speaker": f"s{index % 3}", "alt_text": {"de": {"text": "b"}}}
            writer.write(f"utt-{index}", audio, sample_rate=16000, **fields)
    return directory


def create_dataset(corpus, config_name, world_size=2, rank=1):
    if config_name == "mix":
        corpus = Mix([Source(corpus, weight=3), Source(corpus, weight=1, tags={"lang": "de"})], epoch_size=100)
    return Dataset(corpus, batch_duration=1.3, rank=rank, world_size=world_size, **CONFIGS[config_name])


def get_batch_keys(batches):
    return [" ".join(batch["key"]) for batch in batches]


def list_sample_keys(batch_keys):
    """Concatenated keys are split, because the shuffle buffer determines which samples share a row."""
    return sorted(" ".join(batch_keys).replace("+", " ").split())


def resume_on_three_ranks(corpus, config_name, state):
    loader = Loader(create_dataset(corpus, config_name, world_size=3))
    loader.load_state_dict(state)
    return loader


def remove_progress(state):
    return {key: value for key, value in state.items() if key != "progress"}


def record_loader(corpus, config_name):
    loader = Loader(create_dataset(corpus, config_name))
    list(islice(loader, STEPS_BEFORE_SAVE))
    resumed = resume_on_three_ranks(corpus, config_name, loader.state_dict())
    resumed_batches = iter(resumed)
    next(resumed_batches)
    iterator = iter(create_dataset(corpus, config_name))
    next(iterator)
    return {
        "state": remove_progress(loader.state_dict()),
        "resumed_state": remove_progress(resumed.state_dict()),
        "remaining_keys": get_batch_keys(resumed_batches),
        "iterator_state": iterator.state_dict(),
    }


def create_stateful_dataloader(corpus):
    return StatefulDataLoader(create_dataset(corpus, "tokens"), batch_size=None, num_workers=2)


def record_stateful_dataloader(corpus):
    loader = create_stateful_dataloader(corpus)
    batches = iter(loader)
    list(islice(batches, STEPS_BEFORE_SAVE))
    return {"state": loader.state_dict(), "remaining_keys": get_batch_keys(iter(lambda: next(batches, None), None))}


@pytest.fixture(scope="module")
def wav_corpus(tmp_path_factory):
    return write_wav_corpus(tmp_path_factory.mktemp("golden") / "corpus")


@pytest.fixture
def golden():
    return json.loads(GOLDEN_PATH.read_text())


@pytest.mark.parametrize("config_name", CONFIGS)
def test_states_and_batches_match_the_release(wav_corpus, golden, config_name):
    assert record_loader(wav_corpus, config_name) == golden[config_name]


@pytest.mark.parametrize("config_name", CONFIGS)
def test_released_loader_state_resumes(wav_corpus, golden, config_name):
    loader = resume_on_three_ranks(wav_corpus, config_name, golden[config_name]["resumed_state"])
    assert get_batch_keys(loader) == golden[config_name]["remaining_keys"]


@pytest.mark.parametrize("config_name", CONFIGS)
def test_released_loader_state_resumes_with_changes(wav_corpus, golden, monkeypatch, config_name):
    remaining_keys = list_sample_keys(golden[config_name]["remaining_keys"])
    loaders = [Loader(create_dataset(wav_corpus, config_name, world_size=1, rank=0))]
    monkeypatch.setitem(CONFIGS, config_name, CONFIGS[config_name] | {"shuffle_buffer_size": 11})
    loaders.append(Loader(create_dataset(wav_corpus, config_name, world_size=1, rank=0), allow_changes=True))
    changes = [loader.load_state_dict(golden[config_name]["resumed_state"]) for loader in loaders]
    expected_keys, keys = (list_sample_keys(get_batch_keys(loader)) for loader in loaders)

    assert [len(items) for items in changes] == [0, 1]
    if config_name == "mix":  # The rest of the epoch has the mix's proportions, whatever the consumed batches had.
        assert len(keys) == len(expected_keys)
    else:
        assert keys == expected_keys
        assert set(remaining_keys) <= set(keys)


@pytest.mark.parametrize("cost_mode", ["per_field", None])
def test_released_stateful_dataloader_state_resumes_with_two_workers(wav_corpus, golden, monkeypatch, cost_mode):
    monkeypatch.setitem(CONFIGS["tokens"], "tokens", replace(CONFIGS["tokens"]["tokens"], cost_mode=cost_mode))
    loader = create_stateful_dataloader(wav_corpus)
    loader.load_state_dict(golden["StatefulDataLoader"]["state"])
    assert get_batch_keys(loader) == golden["StatefulDataLoader"]["remaining_keys"]
