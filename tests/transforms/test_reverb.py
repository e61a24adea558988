"""`Reverb`, compared with SciPy's convolution."""

import numpy as np
import pytest
import scipy.signal
import soundfile

from shardio.transforms import Reverb
from tests.support.corpora import SAMPLE_RATE
from tests.support.signals import apply_transform, build_batch, compute_snr_db, generate_noise, load_speech

RECORDED_REVERB = Reverb(source="impulse_responses", probability=1)


def reverberate_with_scipy(waveform, response):
    wet = scipy.signal.fftconvolve(waveform.astype(float), response)[abs(response).argmax() :][: len(waveform)]
    return wet * np.linalg.norm(waveform) / np.linalg.norm(wet)


def test_recorded_responses_match_scipy_within_100_db(data_directory):
    paths = sorted(data_directory.glob("speechbrain/tests/samples/RIRs/*.wav"))
    responses = [soundfile.read(path, dtype="float32", always_2d=True)[0][:, 0] for path in paths]
    waveforms = [*load_speech(data_directory), generate_noise(3000), generate_noise(100)] * 3
    outputs = apply_transform(RECORDED_REVERB, build_batch(waveforms), clips=responses)["audio"].numpy()
    used_indices = set()
    for waveform, actual in zip(waveforms, outputs, strict=True):
        snrs_db = [
            compute_snr_db(waveform, actual[: len(waveform)] - reverberate_with_scipy(waveform, response))
            for response in responses
        ]
        assert max(snrs_db) > 100
        used_indices.add(np.argmax(snrs_db))
    assert len(used_indices) == len(responses) > 1


@pytest.mark.parametrize("tap_count", [1, 2, 511, 4097, 40_000])
@pytest.mark.parametrize("length", [1, 4096, 50_001])
def test_multichannel_output_matches_scipy_for_any_length_and_tap_count(tap_count, length):
    waveform = generate_noise(2, length)
    response = generate_noise(tap_count, seed=1)
    actual = apply_transform(RECORDED_REVERB, build_batch([waveform]), clips=[response])["audio"][0].numpy()
    expected = scipy.signal.fftconvolve(waveform, response[None])[:, abs(response).argmax() :][:, :length]
    assert (
        compute_snr_db(waveform, actual - expected * np.linalg.norm(waveform) / np.linalg.norm(expected) + 1e-12) > 90
    )


@pytest.mark.parametrize("response", [np.zeros(50, np.float32), generate_noise(0), np.float32([0, 0, 0.3, 0])])
def test_silent_or_pure_delay_response_is_the_identity(response):
    batch = build_batch([generate_noise(1000), np.zeros(500, np.float32)])
    np.testing.assert_allclose(
        apply_transform(RECORDED_REVERB, batch, clips=[response])["audio"], batch["audio"], atol=1e-6
    )


def test_synthetic_response_has_the_configured_decay_and_no_delay():
    impulse = np.zeros(SAMPLE_RATE, np.float32)
    impulse[1000] = 1
    reverb = Reverb(probability=1, rt60_seconds=0.5, direct_to_reverberant_db=3)
    for output in apply_transform(reverb, build_batch([impulse] * 3))["audio"].numpy():
        assert abs(output[:1000]).max() < 1e-6
        assert compute_snr_db(output[1000], output[1001:]) == pytest.approx(3, abs=0.01)
        assert compute_snr_db(output[1001:3000], output[5001:7000]) == pytest.approx(30, abs=1)


def test_probability_sets_the_fraction_of_changed_rows():
    batch = build_batch([generate_noise(100)] * 400)
    output = apply_transform(Reverb(probability=0.25, rt60_seconds=0.01), batch)["audio"]
    changed_row_count = (output != batch["audio"]).any(1).sum()
    assert 80 < changed_row_count < 120
