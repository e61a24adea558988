"""The settings of sequence packing, from `Tokens` and configs to batch plans."""

import math

import numpy as np
import pytest

import shardio
from shardio import Buckets, Dataset, Mix, Source, Tokens
from shardio.config import translate_nemo_config
from shardio.config.nemo import translate_nemo_layer
from shardio.dataset.audio_tokens import AudioTokenCounter, Subsampling
from shardio.errors import ResumeError, SettingsError
from shardio.sampling.sampler import SamplerState
from shardio.transforms import Concatenate, Speed, Truncate
from shardio.tuning.preview import preview_epoch

QWEN2_AUDIO = Subsampling([[159, 160], [1, 2], [0, 2]])


def count_qwen2_tokens(frame_count):
    return ((math.ceil(frame_count / 160) - 1) // 2 + 1 - 2) // 2 + 1


def list_plans(index):
    sampler = index.create_sampler(1)
    cursors = sampler.iterate_buffers(SamplerState(0))
    return [index.build_batch_plan(batch) for cursor in cursors for batch in sampler.iterate_batches(cursor, 0)]


def compute_sequence_lengths(index, plan):
    return index.constraints.count_tokens(index.lengths.compute_lengths(plan.epoch, plan.sample_ids))


@pytest.mark.parametrize("function", [count_qwen2_tokens, QWEN2_AUDIO])
def test_scalar_and_vectorized_functions_give_the_encoder_count(function):
    counts = AudioTokenCounter(function)(np.arange(20_000))
    assert counts[0] == 0
    assert counts[400:].tolist() == list(map(count_qwen2_tokens, range(400, 20_000)))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("tokenizer", "transforms"), [(str.encode, [Speed()]), (None, [Speed(), Truncate(0.7)])])
def test_plans_have_the_lengths_of_the_decoded_batches(multi_field_corpus, packed, tokenizer, transforms):
    tokens = Tokens(tokenizer, batch_tokens=400, packed=packed, audio_token_count=count_qwen2_tokens)
    dataset = Dataset(multi_field_corpus, tokens=tokens, fields=["audio"], transforms=transforms)
    plans = list_plans(dataset.index)
    for plan in plans:
        expected_counts = np.array(list(map(count_qwen2_tokens, plan.crops.output_lengths)))
        text_counts = sum(plan.stored_lengths[name] for name in dataset.index.schema.token_fields)
        sequence_lengths = compute_sequence_lengths(dataset.index, plan)
        assert np.array_equal(sequence_lengths, expected_counts + text_counts)
        assert (sequence_lengths.sum() if packed else len(plan) * sequence_lengths.max()) <= 400
    assert [len(batch["key"]) for batch in dataset] == list(map(len, plans))


@pytest.mark.parametrize(
    ("options", "divisor"), [({"array_fields": ["features"]}, 1), ({"audio_token_count": lambda rows: rows // 4}, 4)]
)
def test_stored_arrays_are_packed(multi_field_corpus, options, divisor):
    dataset = Dataset(multi_field_corpus, tokens=Tokens(batch_tokens=600, packed=True, **options), fields=["features"])
    for plan in list_plans(dataset.index):
        sequence_lengths = compute_sequence_lengths(dataset.index, plan)
        assert np.array_equal(sequence_lengths, plan.stored_lengths["features"] // divisor)
        assert sequence_lengths.sum() <= 600


def test_mix_is_weighted_by_tokens(multi_field_corpus, text_corpus):
    mix = Mix([Source(multi_field_corpus, weight=1), Source(text_corpus, weight=3)], by="tokens", epoch_size=2000)
    index = Dataset(mix, tokens=Tokens(str.encode, batch_tokens=2000, packed=True, audio_token_count=QWEN2_AUDIO)).index
    totals = sum(np.bincount(plan.source_ids, compute_sequence_lengths(index, plan), 2) for plan in list_plans(index))
    assert totals[1] / totals.sum() == pytest.approx(0.75, abs=0.01)
    report = preview_epoch(index, world_size=2)
    assert report["packing"]["fill"] == pytest.approx(totals.sum() / (report["steps"] * 2 * 2000))
    assert 1 <= report["packing"]["attention_imbalance"] < 1.2


def test_long_samples_are_rejected_unless_dropped(text_corpus):
    tokens = Tokens(str.encode, batch_tokens=30, packed=True, sequence_multiple=8)
    with pytest.raises(SettingsError, match=r"\d+ of 40 samples cannot fit.*drop_outliers=True"):
        Dataset(text_corpus, tokens=tokens)
    batches = Dataset(text_corpus, tokens=tokens, buckets=Buckets(drop_outliers=True))
    assert max(batch["sequence_lens"].max() for batch in batches) <= 24


@pytest.mark.parametrize(
    ("options", "transforms", "message"),
    [
        ({}, [], "would not limit the audio"),
        ({"audio_token_count": lambda frames: frames / 640}, [], "must return an integer"),
        ({"audio_token_count": lambda frames: frames % 7}, [], "must not decrease"),
        ({"audio_token_count": QWEN2_AUDIO, "token_equivalent_duration": 1}, [], "mutually exclusive"),
        ({"audio_token_count": QWEN2_AUDIO}, [Concatenate()], "Remove Concatenate"),
        ({"packed": False, "flat_audio": True}, [], "flat_audio requires packed"),
    ],
)
def test_invalid_settings_are_rejected(corpus, options, transforms, message):
    with pytest.raises(SettingsError, match=message):
        Dataset(
            corpus, tokens=Tokens(str.encode, batch_tokens=900, **{"packed": True} | options), transforms=transforms
        )


def test_state_is_rejected_with_another_audio_token_count(corpus):
    def create_loader(function):
        return shardio.Loader(Dataset(corpus, tokens=Tokens(batch_tokens=99, packed=True, audio_token_count=function)))

    loader = create_loader(QWEN2_AUDIO)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ResumeError, match="audio_token_count is different"):
        create_loader(lambda frames: frames // 1000).load_state_dict(loader.state_dict())


def test_nemo_packing_keys_are_translated(corpus):
    estimator = {
        "preprocessor": {"n_fft": 512, "hop_length": 160, "stft_pad_amount": 256},
        "subsampling": {"kernel_size": 3, "stride": 2, "padding": 1, "repeat": 3},
        "chunk_size_seconds": 15,
    }
    nemo = {"manifest_filepath": str(corpus), "use_multimodal_sampling": True, "use_packed_sequence_sampling": True}
    nemo |= {"batch_tokens": 500, "max_tokens": 500, "audio_token_estimator": estimator}
    config = translate_nemo_config(nemo).dataset(tokenizer=str.encode).config
    assert config.tokens.packed
    assert config.buckets.drop_outliers
    assert config.tokens.audio_token_count(30 * 16000) == 376


@pytest.mark.parametrize("entry_type", ["share_gpt", "multimodal_conversation", "share_gpt_webdataset"])
def test_nemo_conversation_types_select_their_importer(entry_type):
    entry = {"type": entry_type, "data_dir" if "webdataset" in entry_type else "manifest_filepath": "/data/chat"}
    layer = translate_nemo_layer({"input_cfg": [entry], "batch_size": 2})
    assert f"'format': '{entry_type}'" in repr(layer[-1])
