"""`Dataset` on its own, and inside torch's `DataLoader` and torchdata's `StatefulDataLoader`."""

import copy
import pickle
import re
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardio import BadSampleError, CorpusError, Dataset, Loader, ResumeError, SettingsError, Writer
from tests.support.corpora import SAMPLE_RATE, generate_keys, get_expected_pcm, read_index_rows, write_corpus
from tests.support.invariants import assert_audio_matches_source, get_non_repeat_keys, to_comparable


def get_batch_keys(batches):
    return [batch["key"] for batch in batches]


def corrupt_samples(corpus, keys):
    """Overwrite the start of the audio of each of `keys`, so that reading it raises."""
    for shard_id, tar_path in enumerate(sorted(corpus.glob("*.tar"))):
        with open(tar_path, "r+b") as tar_file:
            for row in read_index_rows(corpus, shard_id):
                if row["key"] in keys:
                    tar_file.seek(row["_media"]["audio"]["offset"])
                    tar_file.write(b"XXXX")


def test_batch_has_the_documented_keys_and_dtypes(corpus):
    batch = next(iter(Dataset(corpus, batch_size=3, shuffle=False)))
    assert list(batch) == ["key", "audio", "audio_lens", "is_repeat", "text"]
    assert batch["key"] == generate_keys(3)
    assert batch["text"] == [f"text of {key}" for key in generate_keys(3)]
    assert batch["audio"].dtype == torch.float32
    assert batch["audio_lens"].dtype == torch.int64
    assert batch["is_repeat"].dtype == torch.bool
    assert batch["audio"].is_contiguous()
    assert_audio_matches_source([batch])


@pytest.mark.parametrize(("start_method", "persistent_workers"), [("fork", False), ("fork", True), ("spawn", True)])
def test_data_loader_workers_yield_the_batches_of_each_epoch(http_server, start_method, persistent_workers):
    dataset = Dataset([http_server.url], batch_duration=2, rank=1, world_size=2, shuffle_buffer_size=20)
    data_loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=2,
        multiprocessing_context=start_method,
        persistent_workers=persistent_workers,
    )
    batches_by_epoch = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        batches = to_comparable(data_loader)
        assert len(batches) == len(dataset)
        assert batches == to_comparable(dataset)
        batches_by_epoch.append(batches)
    assert batches_by_epoch[0] != batches_by_epoch[1]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_stateful_data_loader_resumes_without_reading_consumed_samples(corpus_copy, worker_count):
    def create_data_loader(world_size=1):
        dataset = Dataset(corpus_copy, batch_size=5, shuffle_buffer_size=30, rank=0, world_size=world_size)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=worker_count)

    data_loader = create_data_loader()
    data_loader.dataset.set_epoch(3)
    batches = []
    states = []
    for batch in data_loader:
        batches.append(batch)
        states.append(data_loader.state_dict())

    for consumed_steps in (1, 6, 7, 23):
        corrupt_samples(corpus_copy, set(get_non_repeat_keys(batches[:consumed_steps])))
        resumed_loader = create_data_loader()
        resumed_loader.load_state_dict(states[consumed_steps - 1])
        assert to_comparable(resumed_loader) == to_comparable(batches[consumed_steps:])

    if worker_count:
        resumed_loader = create_data_loader(world_size=2)
        resumed_loader.load_state_dict(states[3])
        with pytest.raises(ResumeError, match="world_size=1"):
            list(resumed_loader)


def test_dataset_has_no_position_and_its_copies_are_independent(corpus):
    dataset = Dataset(corpus, batch_duration=2)
    expected_keys = get_batch_keys(dataset)
    next(iter(dataset))
    for dataset_copy in (copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert get_batch_keys(dataset_copy) == expected_keys
        dataset_copy.set_epoch(1)
        assert get_batch_keys(dataset_copy) != expected_keys
    assert get_batch_keys(dataset) == expected_keys


def test_rank_is_resolved_lazily_from_arguments_then_the_environment(corpus, monkeypatch):
    dataset = Dataset(corpus, batch_duration=2)
    monkeypatch.setenv("WORLD_SIZE", "3")
    dataset.set_epoch(4)
    with pytest.raises(SettingsError, match="the rank of this process is unknown"):
        iter(dataset)

    monkeypatch.setenv("RANK", "2")
    assert dataset.distributed == (2, 3)
    assert dataset.epoch == 4
    assert Dataset(corpus, batch_duration=2, rank=0, world_size=5).distributed == (0, 5)
    assert Dataset(corpus, batch_duration=2, world_size=1).distributed == (0, 1)


@pytest.mark.parametrize("quadratic_duration", [None, 1.0])
def test_samples_over_the_budget_raise_and_the_suggested_max_duration_drops_them(corpus, quadratic_duration):
    durations = np.array([len(get_expected_pcm(key)) / SAMPLE_RATE for key in generate_keys(120)])
    costs = durations + durations**2 / (quadratic_duration or np.inf)
    outlier_count = (costs > 0.4).sum()
    budget = {"batch_duration": 0.4, "quadratic_duration": quadratic_duration}
    with pytest.raises(SettingsError, match=f"{outlier_count} of 120 samples cannot fit") as error:
        Dataset(corpus, **budget)

    max_duration = float(re.search(r"max_duration=([\d.]+)", str(error.value))[1])
    keys = get_non_repeat_keys(Dataset(corpus, **budget, max_duration=max_duration))
    assert len(keys) == (durations <= max_duration).sum() >= 119 - outlier_count


def test_mixed_sample_rates_and_channel_counts_require_valid_settings(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write("mono", np.full(100, 0.5), sample_rate=SAMPLE_RATE)
        writer.write("stereo", np.full((2, 80), 0.25), sample_rate=8000)
    with pytest.raises(SettingsError, match=r"\[8000, 16000\]. Pass sample_rate="):
        Dataset(tmp_path, batch_size=2)
    with pytest.raises(SettingsError, match="1 samples have no channel 1"):
        Dataset(tmp_path, batch_size=2, sample_rate=SAMPLE_RATE, channel_selector=1)

    [batch] = Dataset(tmp_path, batch_size=2, sample_rate=SAMPLE_RATE, channel_selector="all", shuffle=False)
    assert batch["audio_lens"].tolist() == [100, 160]
    assert batch["audio_channels"].tolist() == [1, 2]
    assert batch["audio"].count_nonzero(dim=2).tolist() == [[100, 0], [160, 160]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "a batch budget is required: set batch_duration"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_duration": float("nan")}, "batch_duration must be"),
        ({"batch_duration": "360"}, "batch_duration must be"),
        ({"quadratic_duration": 30}, "quadratic_duration requires batch_duration"),
        ({"rank": 2, "world_size": 2}, "rank must be less than world_size=2, got 2"),
        ({"min_duration": 9}, "the filters drop all 120 samples"),
        ({"channel_selector": "left"}, "channel_selector has the invalid field name 'left'"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_invalid_settings_raise(corpus, options, message):
    with pytest.raises(SettingsError, match=message):
        Dataset(corpus, **{"batch_size": 1, **options})


def test_missing_corpus_raises(tmp_path):
    with pytest.raises(CorpusError, match="there is no corpus here"):
        Dataset(tmp_path / "absent", batch_size=1)


def test_brace_pattern_concatenates_corpora(tmp_path):
    for index in range(3):
        write_corpus(tmp_path / f"part-{index}", 20, start=20 * index)
    batches = list(Loader(Dataset(tmp_path / "part-{0..2}", batch_duration=2)))
    assert sorted(get_non_repeat_keys(batches)) == sorted(generate_keys(60))
    assert_audio_matches_source(batches)


def test_preprocess_can_change_fields_and_shorten_audio(corpus):
    def decimate_and_split_words(sample, rng):
        return {"key": sample["key"], "audio": sample["audio"].numpy()[::2], "words": sample["text"].split()}

    for batch in islice(Dataset(corpus, batch_size=5, preprocess=decimate_and_split_words), 3):
        assert "text" not in batch
        assert batch["words"] == [["text", "of", key] for key in batch["key"]]
        for key, row, length in zip(batch["key"], batch["audio"], batch["audio_lens"], strict=True):
            assert np.array_equal(row[:length].numpy() * 2**15, get_expected_pcm(key)[::2])
            assert not row[length:].any()


def test_preprocess_that_lengthens_audio_raises(corpus):
    def repeat_audio(sample, rng):
        return {**sample, "audio": sample["audio"].repeat(2)}

    with pytest.raises(BadSampleError, match="stays within its budget"):
        list(Loader(Dataset(corpus, batch_size=5, preprocess=repeat_audio)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"audio_lens": 3}, "returned 'audio_lens'"),
        ({"audio": np.ones(3, np.int16)}, "floating-point audio, got torch.int16"),
    ],
)
def test_preprocess_that_returns_an_invalid_field_raises(corpus, overrides, message):
    with pytest.raises(BadSampleError, match=message):
        next(iter(Dataset(corpus, batch_size=5, preprocess=lambda sample, rng: sample | overrides)))


def test_batch_level_value_from_a_transform_is_broadcast_to_each_sample(corpus):
    dataset = Dataset(corpus, batch_size=5, transforms=[lambda batch, rng: batch | {"bands": [1, 2]}], collate_fn=list)
    assert [sample["bands"] for sample in next(iter(dataset))] == [[1, 2]] * 5


def test_rows_larger_than_a_cache_page_are_read_completely(tmp_path):
    texts = {key: key * 30_000 for key in generate_keys(5)}
    with Writer(tmp_path) as writer:
        for key, text in texts.items():
            writer.write(key, get_expected_pcm(key), sample_rate=SAMPLE_RATE, text=text)
    [batch] = Dataset(tmp_path, batch_size=5)
    assert dict(zip(batch["key"], batch["text"], strict=True)) == texts
