"""`AddNoise`."""

import numpy as np
import pytest
import torch

from shardio.transforms import AddNoise
from tests.support.corpora import SAMPLE_RATE, generate_tone
from tests.support.signals import apply_transform, build_batch, compute_snr_db, generate_noise, load_speech

ADD_NOISE_7_DB = AddNoise(source="noise", snr_db=7, probability=1)


def extract_added_noise(transform, batch, clips, seed=0):
    return (apply_transform(transform, batch, clips=clips, seed=seed)["audio"] - batch["audio"]).numpy()


@pytest.mark.parametrize("clip_length", [1, 777, 30 * SAMPLE_RATE])
def test_snr_is_exact_and_noise_covers_the_sample(data_directory, clip_length):
    waveforms = load_speech(data_directory)
    for waveform, added_noise in zip(
        waveforms,
        extract_added_noise(ADD_NOISE_7_DB, build_batch(waveforms, 50), [generate_noise(clip_length)]),
        strict=True,
    ):
        assert compute_snr_db(waveform, added_noise) == pytest.approx(7, abs=0.01)
        assert (added_noise[: len(waveform)] != 0).mean() > 0.99


def test_snr_is_exact_for_a_ten_minute_sample():
    waveform = np.tile(generate_tone(1), 600)
    assert compute_snr_db(
        waveform, extract_added_noise(ADD_NOISE_7_DB, build_batch([waveform]), [generate_noise(5000)])
    ) == pytest.approx(7, abs=0.1)


def test_probability_and_snr_range_set_the_distribution():
    waveforms = [generate_tone(0.01)] * 1000
    noise_rows = extract_added_noise(AddNoise(source="noise"), build_batch(waveforms), [generate_noise(999)])
    snrs_db = [compute_snr_db(waveforms[0], noise_row) for noise_row in noise_rows if noise_row.any()]
    assert 450 < len(snrs_db) < 550
    np.testing.assert_allclose(np.percentile(snrs_db, [0, 50, 100]), [10, 15, 20], atol=0.5)


@pytest.mark.parametrize(("clip_length", "offset_count"), [(10, 10), (109, 10)])
def test_noise_is_contiguous_from_every_possible_offset(clip_length, offset_count):
    ramp = np.arange(1, clip_length + 1, dtype=np.float32)
    added_noise = extract_added_noise(ADD_NOISE_7_DB, build_batch([np.ones(100, np.float32)] * 200), [ramp])
    values = np.rint(added_noise / np.median(np.diff(added_noise), axis=1, keepdims=True))
    assert set(values[:, 0]) == set(ramp[:offset_count])
    assert (np.diff(values) % clip_length == 1).all()


@pytest.mark.parametrize("clip", [np.zeros(500, np.float32), generate_noise(0), generate_noise(500, std=1e-30)])
def test_silent_noise_adds_nothing(clip):
    assert not extract_added_noise(
        ADD_NOISE_7_DB, build_batch([generate_tone(0.1), np.zeros(99, np.float32)]), [clip]
    ).any()


def test_silent_sample_stays_silent():
    assert not extract_added_noise(ADD_NOISE_7_DB, build_batch([np.zeros(99, np.float32)]), [generate_noise(500)]).any()


def test_padding_channels_get_no_noise():
    waveforms = [generate_noise(2, 900), generate_noise(2, 1000) * np.float32([[1], [0]])]
    added_noise = extract_added_noise(
        ADD_NOISE_7_DB,
        {**build_batch(waveforms), "audio_channels": torch.tensor([2, 1])},
        [generate_noise(5000, seed=1)],
    )
    assert [compute_snr_db(*pair) for pair in zip(waveforms, added_noise, strict=True)] == pytest.approx(
        [7, 7], abs=0.01
    )
    assert not added_noise[1, 1].any()
