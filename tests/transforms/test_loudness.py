"""Loudness measurement and normalization, compared with pyloudnorm."""

import numpy as np
import pyloudnorm
import pytest

from shardio.transforms.loudness import measure_loudness, normalize_loudness
from tests.support.corpora import SAMPLE_RATE, generate_tone
from tests.support.signals import build_batch, generate_noise, load_speech


def measure_waveforms(waveforms, sample_rate=SAMPLE_RATE):
    return measure_loudness(*build_batch(waveforms, extra_padding=999).values(), sample_rate).numpy()


@pytest.mark.parametrize("sample_rate", [8000, 11025, 16000, 48000])
def test_loudness_matches_pyloudnorm(data_directory, sample_rate):
    utterances = load_speech(data_directory, sample_rate)
    rumble = generate_tone(len(utterances[2]) / sample_rate, sample_rate, frequency=13) + 0.2
    partly_gated = np.concatenate(
        [utterances[1], utterances[3] / 30, np.zeros(sample_rate, np.float32), utterances[1] / 2]
    )
    waveforms = [
        utterances[0],
        utterances[1] / 100,
        utterances[2] / 10 + rumble,
        partly_gated,
        utterances[3][: int(0.47 * sample_rate)],
        generate_tone(1, sample_rate, frequency=50),
    ]
    expected = [pyloudnorm.Meter(sample_rate).integrated_loudness(row) for row in waveforms]
    np.testing.assert_allclose(measure_waveforms(waveforms, sample_rate), expected, atol=0.05)


def test_channel_energies_are_summed():
    waveforms = [generate_noise(2, SAMPLE_RATE) * np.float32([[1], [0.5]]), generate_noise(2, 2 * SAMPLE_RATE)]
    expected = [pyloudnorm.Meter(SAMPLE_RATE).integrated_loudness(row.T) for row in waveforms]
    np.testing.assert_allclose(measure_waveforms(waveforms), expected, atol=0.05)


def test_clip_shorter_than_a_block_has_the_loudness_of_a_long_one():
    np.testing.assert_allclose(
        measure_waveforms([generate_tone(0.05), generate_tone(0.3)]), measure_waveforms([generate_tone(2)])[0], atol=0.1
    )


def test_normalization_reaches_the_target_and_skips_silence():
    waveforms = [
        generate_noise(SAMPLE_RATE),
        generate_tone(0.1),
        generate_noise(SAMPLE_RATE, std=1e-6),
        np.zeros(500, np.float32),
        generate_noise(0),
    ]
    audio, lengths = build_batch(waveforms).values()
    original = audio.clone()
    normalize_loudness(audio, lengths, SAMPLE_RATE, -25)
    np.testing.assert_allclose(
        measure_loudness(audio, lengths, SAMPLE_RATE), [-25, -25, -np.inf, -np.inf, -np.inf], atol=1e-3
    )
    assert audio[2:].equal(original[2:])
