"""Transforms inside a `Dataset` and a `Loader`."""

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

import shardio
from shardio.collators import PadTokens
from shardio.transforms import AddNoise, NormalizeFeatures, Reverb, SpecAugment, WhisperLogMel
from tests.support.corpora import SAMPLE_RATE, get_expected_pcm, write_corpus
from tests.support.signals import compute_snr_db, generate_noise


def test_add_noise_reads_clips_from_a_corpus(corpus, tmp_path):
    transforms = [AddNoise(source=write_corpus(tmp_path / "noise", 3, start=500), snr_db=5, probability=1)]
    for batch in shardio.Loader(shardio.Dataset(corpus, batch_size=40, transforms=transforms, collate_fn=list)):
        for sample in batch:
            clean = get_expected_pcm(sample["key"]) / 2**15
            assert compute_snr_db(clean, sample["audio"].numpy() - clean) == pytest.approx(5, abs=0.01)


def test_reverb_resamples_impulse_responses_from_a_corpus(corpus, tmp_path):
    with shardio.Writer(tmp_path / "responses") as writer:
        writer.write("delay", np.eye(1, 480, 300)[0] / 2, sample_rate=3 * SAMPLE_RATE)
    transforms = [Reverb(source=tmp_path / "responses", probability=1)]
    for sample in next(iter(shardio.Dataset(corpus, batch_size=9, transforms=transforms, collate_fn=list))):
        assert np.corrcoef(sample["audio"], get_expected_pcm(sample["key"]))[0, 1] > 0.95


def test_feature_transforms_work_without_audio(tmp_path):
    with shardio.Writer(tmp_path / "corpus") as writer:
        for length in (50, 90, 200):
            writer.write(f"utt-{length}", features=(generate_noise(length, 40) + 3).astype(np.float16))
    (batch,) = shardio.Dataset(tmp_path / "corpus", batch_size=3, transforms=[NormalizeFeatures(), SpecAugment()])
    assert sorted(batch["features_lens"].tolist()) == [50, 90, 200]
    for row, length in zip(batch["features"], batch["features_lens"], strict=True):
        assert abs(row[:length].mean()) < 0.05
        assert 0 < (row[:length].abs() < 1e-5).float().mean() < 1
        assert not row[length:].any()


def test_whisper_padding_is_preserved_by_a_collator(tmp_path):
    with shardio.Writer(tmp_path / "corpus") as writer:
        writer.write("utt-1", get_expected_pcm("utt-1"), sample_rate=SAMPLE_RATE, ids="4 5")
    collate = PadTokens(pad_id=-100, field="ids")
    (batch,) = shardio.Dataset(tmp_path / "corpus", batch_size=1, transforms=[WhisperLogMel()], collate_fn=collate)
    expected = WhisperFeatureExtractor()(
        get_expected_pcm("utt-1") / 2**15, sampling_rate=SAMPLE_RATE, return_tensors="pt"
    )
    torch.testing.assert_close(batch["features"].mT, expected.input_features, atol=1e-3, rtol=0)
