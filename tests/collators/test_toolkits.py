"""`SpeechBrainBatch` and `EspnetSamples`."""

import pickle

import numpy as np
import pytest
import torch

import shardio
from shardio import BadSampleError
from shardio.collators import EspnetSamples, PadTokens, SpeechBrainBatch
from tests.support.corpora import get_expected_pcm

SAMPLES = [
    {
        "key": "a",
        "audio": torch.ones(2, 4),
        "text": "hi",
        "age": 3,
        "snr": 1,
        "optional": 1,
        "tokens": torch.tensor([1]),
    },
    {"key": "b", "audio": torch.ones(2, 8), "text": "yo", "age": 4, "snr": 0.5, "tokens": torch.tensor([1, 2])},
]


def test_speechbrain_batch_has_relative_lengths_stacked_scalars_and_lists():
    batch = pickle.loads(pickle.dumps(SpeechBrainBatch()(SAMPLES)))
    wavs, lengths = batch.sig
    assert (wavs.shape, wavs.sum((1, 2)).tolist(), lengths.tolist()) == ((2, 8, 2), [8, 16], [0.5, 1])
    assert (batch.tokens.data.tolist(), batch.tokens.lengths.tolist()) == ([[1, 0], [1, 2]], [0.5, 1])
    assert (batch.age.tolist(), batch.snr.tolist()) == ([3, 4], [1, 0.5])
    assert (batch.id, batch["key"], batch.text, batch.optional) == (["a", "b"], ["a", "b"], ["hi", "yo"], [1, None])
    assert all(tensor.is_meta for tensor in [*batch.to("meta").sig, batch.is_repeat])
    assert not hasattr(batch, "absent")


def test_speechbrain_batch_passes_through_a_loader(corpus):
    dataset = shardio.Dataset(corpus, batch_size=60, collate_fn=SpeechBrainBatch())
    for batch in shardio.Loader(dataset, device="cpu"):
        lengths = (batch.sig.lengths * batch.sig.data.shape[1]).round()
        assert lengths.tolist() == [len(get_expected_pcm(key)) for key in batch.id]


def test_espnet_casts_after_preprocessing():
    def preprocess(key, data):
        return {**data, "speech": data["speech"].astype(float) * 2, "text": np.uint8([*map(ord, key + data["text"])])}

    fields = {"speech": "audio", "text": "text", "age": "age"}
    collate = EspnetSamples(fields=fields, preprocess=preprocess, float_dtype="float16", int_dtype="int32")
    (key, data), _ = collate(SAMPLES)
    assert key == "a"
    np.testing.assert_array_equal(data["speech"], np.full((4, 2), 2, np.float16), strict=True)
    np.testing.assert_array_equal(data["text"], np.int32([97, 104, 105]), strict=True)
    np.testing.assert_array_equal(data["age"], np.int32([3]), strict=True)


def test_espnet_dtypes_may_be_numpy_dtypes():
    assert EspnetSamples(float_dtype=np.dtype("float16")).float_dtype == "float16"


def test_espnet_passes_samples_to_collate_fn():
    assert list(EspnetSamples(fields={"text": "tokens"}, collate_fn=dict)(SAMPLES)) == ["a", "b"]


def test_espnet_raises_on_non_numeric_values():
    with pytest.raises(BadSampleError, match=r"'text' is 'hi'. Convert it in preprocess="):
        EspnetSamples()(SAMPLES)


def test_time_axis_is_detected_in_every_multichannel_field(tmp_path):
    with shardio.Writer(tmp_path) as writer:
        for frame_count in (400, 800):
            stereo = np.ones((frame_count, 2), np.int16)
            writer.write(
                str(frame_count), stereo, sample_rate=16000, far=shardio.Audio(stereo, 16000), tokens=np.ones(1, int)
            )

    def load_first_batch(collator):
        dataset = shardio.Dataset(tmp_path, batch_size=2, shuffle=False, channel_selector="all", collate_fn=collator)
        return next(iter(dataset))

    far, lengths = load_first_batch(SpeechBrainBatch()).far
    assert (far.shape, lengths.tolist()) == ((2, 800, 2), [0.5, 1])
    assert load_first_batch(EspnetSamples(fields={"speech": "far"}))[0][1]["speech"].shape == (400, 2)
    batch = load_first_batch(PadTokens(pad_id=0))
    assert batch["far"].shape == (2, 2, 800)
    assert batch["far_lens"].tolist() == [400, 800]
