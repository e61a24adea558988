"""Batches with several audio fields, and with arrays."""

import math
import shutil

import numpy as np
import pytest
import torch

from shardio import Audio, BadSampleError, Buckets, CorruptShardError, Dataset, Fields, Loader, SettingsError, Writer
from tests.support.corpora import SAMPLE_RATE, flip_bit, generate_tone, read_index_rows, read_samples_by_key
from tests.support.feature_corpora import MULTI_FIELD_SAMPLE_COUNT, get_frame_count
from tests.support.invariants import get_non_repeat_keys


def test_each_audio_field_has_its_own_sample_rate_length_and_budget(tmp_path):
    target_rate = 24000
    targets = {str(index): generate_tone((21 - index) / 10, target_rate) for index in range(1, 21) if index != 7}
    with Writer(tmp_path) as writer:
        for index in range(1, 21):
            key = str(index)
            fields = {"target": Audio(targets[key], target_rate)} if key in targets else {}
            writer.write(key, generate_tone(index / 10), sample_rate=SAMPLE_RATE, **fields)

    for batch in Dataset(tmp_path, batch_duration={"audio": 8, "target": 4}):
        assert batch["audio"].numel() <= 8 * SAMPLE_RATE
        assert batch["target"].numel() <= 4 * target_rate
        for key, row, length in zip(batch["key"], batch["target"], batch["target_lens"], strict=True):
            assert np.array_equal(row[:length], targets.get(key, []))
            assert not row[length:].any()

    samples = read_samples_by_key(tmp_path, sample_rate={"target": 8000})
    assert len(samples["1"]["audio"]) == 1600
    assert len(samples["1"]["target"]) == 16000
    assert samples["7"]["target"] is None


def test_arrays_are_padded_and_converted_to_the_requested_dtypes(tmp_path):
    with Writer(tmp_path) as writer:
        codes = torch.tensor([7, 300], dtype=torch.int16)
        writer.write("a", features=np.ones((3, 2)), codes=codes, mask=np.ones(1, bool))
        writer.write("b", features=np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)))

    [batch] = Dataset(tmp_path, batch_frames=6, shuffle=False)
    assert batch["features"].tolist() == [[[1, 1, 0]] * 3, [[0, 1, 2], [3, 4, 5], [0, 0, 0]]]
    assert batch["codes"].tolist() == [[7, 300], [0, 0]]
    assert batch["codes_lens"].tolist() == [2, 0]
    assert [batch[name].dtype for name in ("features", "codes", "mask")] == [torch.float32, torch.int64, torch.bool]

    [batch] = Dataset(tmp_path, batch_size=2, fields=Fields(float_dtype=torch.bfloat16, int_dtype=np.int32))
    assert batch["features"].dtype == torch.bfloat16
    assert batch["codes"].dtype == torch.int32

    samples = read_samples_by_key(tmp_path)
    assert samples["a"]["features"].shape == (3, 2)
    assert samples["b"]["features"].shape == (2, 3)
    assert samples["b"]["codes"] is None

    with pytest.raises(BadSampleError, match="'a': codes has values that int_dtype=int8 cannot hold"):
        list(Dataset(tmp_path, batch_size=2, fields=Fields(int_dtype="int8")))


def test_state_resumes_without_the_budget_of_a_second_audio_field(multi_field_corpus):
    loader = Loader(Dataset(multi_field_corpus, batch_duration=5))
    first_batch = next(iter(loader))
    resumed_loader = Loader(Dataset(multi_field_corpus, batch_size=7))
    resumed_loader.load_state_dict(loader.state_dict())
    assert len(set(get_non_repeat_keys([first_batch, *resumed_loader]))) == MULTI_FIELD_SAMPLE_COUNT


def test_features_are_bucketed_by_frame_count(multi_field_corpus):
    batches = list(Dataset(multi_field_corpus, fields=["features"], batch_frames=500, world_size=2, rank=0))
    assert batches[0].keys() == {"key", "features", "features_lens", "is_repeat"}
    feature_frames = sum(batch["features_lens"].sum() for batch in batches)
    padded_frames = sum(batch["features"][..., 0].numel() for batch in batches)
    assert feature_frames > 0.85 * padded_frames


def test_only_requested_fields_are_read_and_each_has_its_checksum_verified(multi_field_corpus, tmp_path):
    corpus = shutil.copytree(multi_field_corpus, tmp_path / "corpus")
    rows = read_index_rows(corpus, 0)
    flip_bit(corpus / "shard-000000.tar", rows[1]["_media"]["clean"]["offset"] + 99)
    flip_bit(corpus / "shard-000000.tar", rows[2]["_media"]["features"]["offset"] + 199)

    assert len(read_samples_by_key(corpus, fields=["audio", "text"])) == MULTI_FIELD_SAMPLE_COUNT
    for field_name, key in [("clean", "utt-1"), ("features", "utt-2")]:
        with pytest.raises(CorruptShardError, match=f"shard-000000.tar: sample '{key}' does not match"):
            read_samples_by_key(corpus, fields=[field_name])
    assert len(get_non_repeat_keys(Dataset(corpus, batch_size=60, max_bad_samples=2))) == MULTI_FIELD_SAMPLE_COUNT - 2


@pytest.mark.parametrize(
    ("buckets", "expected_widths"),
    [
        (Buckets(pad_to_multiple=8000), {8000, 16000, 24000, 32000}),
        (Buckets(bins=[0.7, 2], pad_to_bin=True), {11200, 32000}),
    ],
    ids=["pad_to_multiple", "pad_to_bin"],
)
def test_padding_options_limit_the_set_of_batch_widths(multi_field_corpus, buckets, expected_widths):
    dataset = Dataset(multi_field_corpus, batch_duration=4, buckets=buckets)
    assert {batch["audio"].shape[1] for batch in dataset} == expected_widths


def test_preprocess_can_shorten_every_audio_field_and_array(multi_field_corpus):
    def shorten_fields(sample, rng):
        return {**sample, "clean": sample["clean"][:100], "features": sample["features"][::2].repeat(1, 2)}

    for batch in Dataset(multi_field_corpus, batch_duration=5, preprocess=shorten_fields):
        assert batch["clean"].shape[1] == 100
        assert batch["features"].shape[2] == 6
        assert batch["features_lens"].tolist() == [math.ceil(get_frame_count(key) // 160 / 2) for key in batch["key"]]


def test_tensors_that_preprocess_adds_are_padded_and_get_lengths(multi_field_corpus):
    def add_tensors(sample, rng):
        length = len(sample["features"]) % 5
        codes = torch.full((length, 2), 1.5, dtype=torch.bfloat16) if length else None
        return sample | {"codes": codes, "ids": np.arange(1, length + 2, dtype=np.int32), "score": torch.tensor(1)}

    batch = next(iter(Dataset(multi_field_corpus, batch_size=16, preprocess=add_tensors)))
    lengths = batch["features_lens"] % 5
    assert 0 in lengths
    assert (batch["codes"].dtype, batch["ids"].dtype) == (torch.bfloat16, torch.int32)
    assert batch["codes_lens"].equal(lengths)
    assert batch["codes"].sum((1, 2)).equal(3 * lengths.bfloat16())
    assert batch["ids_lens"].equal(lengths + 1)
    assert batch["ids"].count_nonzero(1).equal(lengths + 1)
    assert batch["score"] == [1] * len(lengths)


def test_added_tensor_whose_lengths_key_is_taken_raises(multi_field_corpus):
    def add_tensor(sample, rng):
        return sample | {"ids": torch.ones(3), "ids_lens": 3}

    with pytest.raises(BadSampleError, match="rename the field 'ids_lens'"):
        list(Dataset(multi_field_corpus, batch_size=4, preprocess=add_tensor))


def test_preprocess_that_lengthens_an_array_raises(multi_field_corpus):
    def lengthen_features(sample, rng):
        return {**sample, "features": np.ones(999)}

    dataset = Dataset(multi_field_corpus, fields=["features"], batch_frames=999, preprocess=lengthen_features)
    with pytest.raises(BadSampleError, match=r"preprocess changed features .* stays within its budget"):
        list(dataset)


def test_channel_selector_can_name_a_metadata_field(tmp_path):
    stereo = np.array([[1000, 3000]] * 50, np.int16)
    with Writer(tmp_path) as writer:
        for key, fields in {"a": {"mic": 1, "invalid_mic": 2}, "b": {"mic": "0"}, "c": {}}.items():
            writer.write(key, stereo, sample_rate=SAMPLE_RATE, **fields)
    samples = read_samples_by_key(tmp_path, channel_selector="mic")
    assert [sample["audio"][0] * 2**15 for sample in samples.values()] == [3000, 1000, 2000]
    with pytest.raises(SettingsError, match="sample 'a': invalid_mic is 2, but 'audio' has only channels 0 to 1"):
        read_samples_by_key(tmp_path, channel_selector="invalid_mic")


def test_name_that_is_both_an_array_and_a_metadata_field_raises(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write("a", labels=[1, 2], text="a")
        writer.write("b", labels=np.array([1, 2]))
    with pytest.raises(SettingsError, match="batch key 'labels' would hold both a tensor and another field"):
        read_samples_by_key(tmp_path)
    assert len(read_samples_by_key(tmp_path, fields=["text"])) == 2
