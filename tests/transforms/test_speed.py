"""The resampler of `Speed`, compared with soxr."""

import math
from fractions import Fraction

import numpy as np
import pytest
import soxr
import torch

from shardio.transforms.speed import change_speed
from tests.support.corpora import SAMPLE_RATE, generate_tone
from tests.support.signals import build_batch, compute_snr_db, generate_noise, load_speech

FACTORS = [Fraction(9, 10), Fraction(11, 10), Fraction(19, 20), Fraction(103, 100), Fraction(1, 2), Fraction(2)]


def resample_rows(rows, factor):
    lengths = torch.tensor([math.ceil(row.shape[-1] / factor) for row in rows])
    out = torch.full((len(rows), *rows[0].shape[:-1], int(lengths.max()) + 7), torch.nan)
    change_speed(build_batch(rows)["audio"], factor, rows=torch.arange(len(rows)), new_lengths=lengths, out=out)
    assert not any(row[..., length:].any() for row, length in zip(out, lengths, strict=True))
    return [row[..., :length].numpy() for row, length in zip(out, lengths, strict=True)]


@pytest.mark.parametrize("factor", FACTORS)
def test_passband_matches_soxr_within_60_db(data_directory, factor):
    band_limited_rate = int(0.8 * SAMPLE_RATE / max(1, factor))
    rows = [
        soxr.resample(row, band_limited_rate, SAMPLE_RATE) for row in load_speech(data_directory, band_limited_rate)
    ]
    for row, actual in zip(rows, resample_rows(rows, factor), strict=True):
        expected = soxr.resample(row, factor.numerator, factor.denominator)
        assert compute_snr_db(expected, actual[: len(expected)] - expected) > 60


def test_frequencies_above_nyquist_are_removed():
    tone = generate_tone(1, frequency=7700)
    assert compute_snr_db(tone, resample_rows([tone], Fraction(11, 10))[0][100:-100]) > 65


@pytest.mark.parametrize("factor", [Fraction(9, 10), Fraction(1), Fraction(11, 10)])
def test_rows_and_channels_are_independent(factor):
    rows = [generate_noise(2, length) for length in (0, 1, 50, 3000)]
    for row, batched in zip(rows, resample_rows(rows, factor), strict=True):
        np.testing.assert_allclose(batched[1], resample_rows([row[1]], factor)[0], atol=1e-6)


@pytest.mark.parametrize("factor", [*FACTORS, Fraction(1), Fraction(1, 4), Fraction(399, 100)])
def test_filter_ringing_does_not_reach_the_padding(factor):
    lengths = torch.arange(300)
    audio = build_batch([generate_noise(math.ceil(length * factor)) for length in range(300)])["audio"]
    out = torch.empty(300, 299)
    change_speed(audio, factor, rows=lengths, new_lengths=lengths, out=out)
    assert (out != 0).equal(torch.arange(299) < lengths[:, None])


def test_in_place_resampling_changes_only_the_selected_rows():
    audio = build_batch([generate_noise(900), generate_noise(1000), generate_noise(800)])["audio"]
    original = audio.clone()
    lengths = torch.tensor([1000, 1000, 889])
    change_speed(audio, Fraction(9, 10), rows=torch.tensor([2, 0]), new_lengths=lengths, out=audio)
    assert torch.equal(audio[1], original[1])
    np.testing.assert_allclose(audio[0], resample_rows([generate_noise(900)], Fraction(9, 10))[0], atol=1e-6)


def test_change_speed_reads_no_device_values():
    audio = torch.empty(3, 1000, device="meta")
    rows = torch.arange(3, device="meta")
    change_speed(audio, Fraction(9, 10), rows=rows, new_lengths=rows, out=audio)
    assert audio.shape == (3, 1000)
