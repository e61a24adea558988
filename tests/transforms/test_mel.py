"""Mel features, compared with torchaudio, transformers and Lhotse."""

import lhotse
import numpy as np
import pytest
import torch
import torchaudio
from torchaudio.compliance import kaldi
from transformers import WhisperFeatureExtractor

from shardio import SettingsError
from shardio.transforms import Fbank, LogMel, WhisperLogMel
from tests.support.corpora import SAMPLE_RATE
from tests.support.signals import apply_transform, build_batch, generate_noise, load_speech


def extract_features(transform, waveforms, sample_rate=SAMPLE_RATE):
    batch = apply_transform(transform, build_batch(waveforms), sample_rate=sample_rate)
    return [features[:length] for features, length in zip(batch["features"], batch["features_lens"], strict=True)]


def assert_close(actual, expected, max_error):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < max_error
    assert (actual - expected).abs().mean() < 1e-4


@pytest.mark.parametrize(
    ("sample_rate", "settings", "reference_settings"),
    [
        (16000, {}, {}),
        (16000, {"snip_edges": False, "high_hz": -400}, {"snip_edges": False, "high_freq": -400}),
        (16000, {"scale": 32768, "window": "hamming"}, {"window_type": "hamming"}),
        (8000, {"bins": 23, "preemphasis": 0}, {"num_mel_bins": 23, "preemphasis_coefficient": 0}),
        (22050, {"snip_edges": False, "window": "hanning"}, {"snip_edges": False, "window_type": "hanning"}),
        (16000, {"window_seconds": 0.032, "hop_seconds": 0.016}, {"frame_length": 32, "frame_shift": 16}),
    ],
)
def test_fbank_matches_kaldi(data_directory, sample_rate, settings, reference_settings):
    fbank = Fbank(**settings)
    waveforms = [
        *load_speech(data_directory, sample_rate),
        generate_noise(600) + 0.3,
        generate_noise(1040),
        np.zeros(999, np.float32),
    ]
    for waveform, features in zip(waveforms, extract_features(fbank, waveforms, sample_rate), strict=True):
        audio = torch.from_numpy(waveform)[None] * fbank.scale
        expected = kaldi.fbank(audio, sample_frequency=sample_rate, **{"num_mel_bins": 80, **reference_settings})
        assert_close(features, expected, 0.02)


@pytest.mark.parametrize(
    ("sample_rate", "settings", "reference_settings"),
    [
        (16000, {}, {"n_fft": 512, "win_length": 400, "hop_length": 160, "norm": "slaney", "mel_scale": "slaney"}),
        (16000, {"mel_scale": "htk", "fft_size": 400, "low_hz": 60}, {"hop_length": 160, "f_min": 60}),
        (22050, {"mel_scale": "htk"}, {"n_fft": 1024, "win_length": 551, "hop_length": 220}),
    ],
)
def test_log_mel_matches_torchaudio(data_directory, sample_rate, settings, reference_settings):
    waveforms = [*load_speech(data_directory, sample_rate), generate_noise(1600), generate_noise(1599)]
    reference = torchaudio.transforms.MelSpectrogram(sample_rate, n_mels=80, **reference_settings)
    for waveform, features in zip(waveforms, extract_features(LogMel(**settings), waveforms, sample_rate), strict=True):
        assert_close(features, (reference(torch.from_numpy(waveform)) + 2**-24).log().T, 0.02)


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("max_length", [160_001, 479_900, 480_000])
def test_whisper_log_mel_matches_transformers(data_directory, bins, max_length):
    waveforms = [
        *load_speech(data_directory, count=2),
        generate_noise(max_length),
        generate_noise(0),
        generate_noise(500, std=1e-5),
    ]
    expected = WhisperFeatureExtractor(bins)(waveforms, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    actual = apply_transform(WhisperLogMel(bins=bins), build_batch(waveforms, extra_padding=max_length % 7))
    assert_close(actual["features"].mT, expected.input_features, 1e-3)
    assert (actual["features_lens"] == 3000).all()


def test_unpadded_whisper_log_mel_matches_transformers_per_sample(data_directory):
    waveforms = [*load_speech(data_directory), generate_noise(31 * SAMPLE_RATE)]
    extractor = WhisperFeatureExtractor()
    for waveform, features in zip(
        waveforms, extract_features(WhisperLogMel(pad_to_30_seconds=False), waveforms), strict=True
    ):
        expected = extractor(
            waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt", padding="longest", truncation=False
        )
        assert_close(features.T, expected.input_features[0], 1e-3)


@pytest.mark.parametrize(
    ("transform", "waveform", "sample_rate", "message"),
    [
        (WhisperLogMel(), generate_noise(30 * SAMPLE_RATE + 1), SAMPLE_RATE, "exceeds the maximum of 30 s"),
        (WhisperLogMel(), generate_noise(100), 8000, "requires sample_rate=16000"),
        (Fbank(), generate_noise(2, 1000), SAMPLE_RATE, "channel_selector"),
        (Fbank(high_hz=7600), generate_noise(1000), 8000, "20 to 7600 Hz is invalid at sample_rate=8000"),
        (
            LogMel(fft_size=256),
            generate_noise(1000),
            SAMPLE_RATE,
            "fft_size must be even and >= the window size of 400",
        ),
    ],
)
def test_incompatible_audio_raises_settings_error(transform, waveform, sample_rate, message):
    with pytest.raises(SettingsError, match=message):
        extract_features(transform, [waveform], sample_rate)


def test_fbank_matches_lhotse(data_directory):
    waveforms = load_speech(data_directory)
    for waveform, features in zip(
        waveforms, extract_features(Fbank(snip_edges=False, high_hz=-400), waveforms), strict=True
    ):
        assert_close(features, torch.from_numpy(lhotse.Fbank().extract(waveform, SAMPLE_RATE)), 0.02)
