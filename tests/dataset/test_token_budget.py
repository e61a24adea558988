"""What a sample costs under `batch_tokens`, and states that were saved when each field had its own limit.

`golden/token_states.json` holds states that release 0.1 saved after two steps on two ranks and two steps on one.
"""

import json
import math
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from shardio import Buckets, Dataset, Loader, SettingsError, Tokens, Writer, from_nemo_config
from shardio.tuning.bins import estimate_dataset_bins
from shardio.tuning.preview import preview_epoch

GOLDEN_PATH = Path(__file__).parent / "golden/token_states.json"
KEYS = [f"utt-{index}" for index in range(90)]
FRAMES_PER_TOKEN = 320


@pytest.fixture(scope="module")
def varied_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("token_budget") / "corpus"
    with Writer(directory, codec="wav") as writer:
        for index, key in enumerate(KEYS):
            audio = np.zeros(1600 + index * 7919 % 8000, np.int16)
            writer.write(key, audio, sample_rate=16000, text="a" * (1 + index * 13 % 40))
    return directory


def create_native_dataset(corpus, **settings):
    return Dataset(corpus, tokens=Tokens(str.encode, batch_tokens=200, token_equivalent_duration=0.02), **settings)


def create_nemo_dataset(corpus, nemo_settings=None, **settings):
    config = {
        "manifest_filepath": corpus,
        "use_multimodal_sampling": True,
        "shuffle": True,
        "token_equivalent_duration": 0.02,
        "cuda_expandable_segments": False,
    }
    config |= nemo_settings or {"bucket_duration_bins": [30, 80], "bucket_batch_size": [6, 3]}
    return from_nemo_config(config, tokenizer=str.encode, **settings)


def get_total_lengths(batch):
    lengths = zip(batch["audio_lens"].tolist(), batch["tokens_lens"].tolist(), strict=True)
    return [math.ceil(frame_count / FRAMES_PER_TOKEN) + token_count for frame_count, token_count in lengths]


@pytest.mark.parametrize(("cost_mode", "batch_size"), [(None, 4), ("sum", 4), ("input", 10), ("per_field", 6)])
def test_cost_mode_sets_the_batch_size(tmp_path, cost_mode, batch_size):
    with Writer(tmp_path, codec="wav") as writer:
        for key in KEYS[:60]:
            writer.write(key, np.zeros(100 * FRAMES_PER_TOKEN, np.int16), sample_rate=16000, text="a" * 150)
    tokens = Tokens(str.encode, batch_tokens=1000, token_equivalent_duration=0.02, cost_mode=cost_mode)
    assert {len(batch["key"]) for batch in Dataset(tmp_path, tokens=tokens)} == {batch_size}
    if cost_mode in ("sum", "input"):
        dataset = create_nemo_dataset(tmp_path, {"batch_tokens": 1000, "measure_total_length": cost_mode == "sum"})
        assert {len(batch["key"]) for batch in dataset} == {batch_size}


def test_quadratic_factor_applies_to_the_sum_and_the_preview_agrees(varied_corpus):
    dataset = create_nemo_dataset(varied_corpus, {"batch_tokens": 400, "quadratic_factor": 50})
    widths = [(len(batch["key"]), max(get_total_lengths(batch))) for batch in dataset]
    max_cost = max(size * (width + width**2 / 50) for size, width in widths)
    assert 350 < max_cost <= 400
    assert preview_epoch(dataset.index, 1)["budget_use"]["max"] == pytest.approx(max_cost / 400)


def test_sample_whose_sum_exceeds_the_budget_raises(varied_corpus):
    with pytest.raises(SettingsError, match="cannot fit in a batch with batch_tokens=45 and cost_mode='sum'"):
        Dataset(varied_corpus, tokens=Tokens(str.encode, batch_tokens=45, token_equivalent_duration=0.02))


def test_bins_in_tokens_bound_the_sum(varied_corpus):
    dataset = create_nemo_dataset(varied_corpus)
    for batch in dataset:
        [is_long] = {length > 30 for length in get_total_lengths(batch)}
        assert len(batch["key"]) <= (3 if is_long else 6)
    assert preview_epoch(dataset.index, 1)["budget_use"]["max"] == 1
    dataset = create_native_dataset(varied_corpus, buckets=Buckets(in_tokens=True))
    assert estimate_dataset_bins(dataset.index, 3)[-1] == max(max(get_total_lengths(batch)) for batch in dataset)


@pytest.mark.parametrize(("name", "create_dataset"), [("native", create_native_dataset), ("nemo", create_nemo_dataset)])
def test_released_state_resumes_with_each_sample_once(varied_corpus, name, create_dataset):
    golden = json.loads(GOLDEN_PATH.read_text())[name]
    keys = golden["consumed_keys"]
    state = golden["state"]
    for world_size, step_count in [(1, 2), (3, None)]:  # The second resume replays both kinds of budget.
        for rank in range(world_size):
            loader = Loader(create_dataset(varied_corpus, rank=rank, world_size=world_size))
            loader.load_state_dict(state)
            for batch in islice(loader, step_count):
                assert len(batch["key"]) * max(get_total_lengths(batch)) <= (200 if name == "native" else 240)
                keys += [] if batch["is_repeat"].any() else batch["key"]
        state = json.loads(json.dumps(loader.state_dict()))
    assert sorted(keys) == sorted(KEYS)
