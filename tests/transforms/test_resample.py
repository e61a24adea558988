"""`resample_batch`, compared with soxr."""

import math

import numpy as np
import pytest
import torch

from shardio.audio.decode import resample_waveform
from shardio.transforms.resample import resample_batch
from tests.support.signals import build_batch, compute_snr_db, generate_noise, load_speech

RATE_PAIRS = [(48000, 16000), (44100, 16000), (22050, 16000), (8000, 16000), (16000, 44100), (11127, 16000)]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("source_rate", "target_rate"), RATE_PAIRS)
def test_white_noise_matches_soxr_within_50_db(source_rate, target_rate, device):
    waveforms = [generate_noise(2, length, seed=length) for length in (30_001, 500, 9000)]
    audio = build_batch(waveforms)["audio"].to(device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            resampled = resample_batch(audio, source_rate, target_rate).cpu().numpy()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert resampled.shape == (3, 2, math.ceil(30_001 * target_rate / source_rate))
    for waveform, actual in zip(waveforms, resampled, strict=True):
        expected = resample_waveform(np.ascontiguousarray(waveform.T), source_rate, target_rate).T
        assert compute_snr_db(expected, actual[:, : expected.shape[1]] - expected) > 50


@pytest.mark.parametrize(("source_rate", "target_rate"), RATE_PAIRS)
def test_speech_matches_soxr_within_60_db(data_directory, source_rate, target_rate):
    [waveform] = load_speech(data_directory, source_rate, count=1)
    expected = resample_waveform(waveform[:, None], source_rate, target_rate)[:, 0]
    actual = resample_batch(torch.from_numpy(waveform), source_rate, target_rate).numpy()
    assert compute_snr_db(expected, actual - expected) > 60


@pytest.mark.parametrize("rates", [(44100, 16000), (8000, 16000)])
def test_output_is_independent_of_the_fft_shapes_of_a_gpu(rates, monkeypatch):
    audio = torch.from_numpy(generate_noise(3, 20_000))
    expected = resample_batch(audio, *rates).numpy()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    np.testing.assert_allclose(resample_batch(audio, *rates).numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("shape", "expected_shape"), [((0, 9), (0, 3)), ((2, 0), (2, 0)), ((1,), (1,)), ((7,), (3,))])
def test_output_length_is_rounded_up(shape, expected_shape, device):
    assert resample_batch(torch.ones(shape, device=device), 48000, 16000).shape == expected_shape
