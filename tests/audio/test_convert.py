"""The conversion of input audio to stored audio: codec, bit depth, sample rate and channels."""

import io
import time

import numpy as np
import pytest
import soundfile
import soxr
import torch

from shardio import BadSampleError, SettingsError, Writer
from shardio.audio.convert import Conversion, Recording, encode_audio_array
from tests.support.corpora import SAMPLE_RATE, encode_audio_file, generate_tone, read_index_rows, read_samples_by_key

RNG = np.random.default_rng(0)
PCM_16 = np.concatenate([[-(2**15), 2**15 - 1], RNG.integers(-(2**15), 2**15, 999)]).astype(np.int16)
PCM_24 = np.concatenate([[-(2**23), 2**23 - 1], RNG.integers(-(2**23), 2**23, 999)]).astype(np.int32) << 8
LOUD_FLOATS = RNG.normal(0, 2, 1001).astype(np.float32)


def write_and_read_audio(directory, audio, input_rate=None, dataset_options=None, **writer_options):
    with Writer(directory, **writer_options) as writer:
        writer.write("a", audio, sample_rate=input_rate)
    return read_samples_by_key(directory, **(dataset_options or {}))["a"]["audio"].numpy()


@pytest.mark.parametrize("codec", [None, "wav", "flac"])
@pytest.mark.parametrize(
    ("audio", "expected"),
    [
        pytest.param(PCM_16, PCM_16 / 2**15, id="array"),
        pytest.param(torch.from_numpy(PCM_16)[None], PCM_16 / 2**15, id="tensor"),
        pytest.param(PCM_16[:1], PCM_16[:1] / 2**15, id="one frame"),
        pytest.param(encode_audio_file(PCM_16, "FLAC"), PCM_16 / 2**15, id="flac"),
        pytest.param(encode_audio_file(PCM_16, "NIST"), PCM_16 / 2**15, id="sphere"),
        pytest.param(encode_audio_file(PCM_24, "WAV", "PCM_24"), PCM_24 / 2**31, id="wav 24"),
        pytest.param(encode_audio_file(PCM_24, "FLAC", "PCM_24"), PCM_24 / 2**31, id="flac 24"),
    ],
)
def test_lossless_round_trip_is_bit_exact(tmp_path, audio, expected, codec):
    assert np.array_equal(write_and_read_audio(tmp_path, audio, SAMPLE_RATE, codec=codec), expected)


def test_floats_above_full_scale_round_trip_exactly(tmp_path):
    tensor = torch.tensor(LOUD_FLOATS, requires_grad=True)
    assert np.array_equal(write_and_read_audio(tmp_path, tensor, SAMPLE_RATE), LOUD_FLOATS)


def test_floats_encoded_as_flac_keep_24_bits_and_their_amplitude(tmp_path):
    actual = write_and_read_audio(tmp_path, LOUD_FLOATS, SAMPLE_RATE, codec="flac")
    np.testing.assert_allclose(actual, LOUD_FLOATS, atol=2e-6)


def test_resampling_overshoot_does_not_clip(tmp_path):
    square_wave = np.where(generate_tone(0.5) > 0, 2**15 - 1, -(2**15)).astype(np.int16)
    expected = soxr.resample(square_wave / 2**15, SAMPLE_RATE, 8000)
    assert expected.max() > 1.05
    actual = write_and_read_audio(tmp_path, encode_audio_file(square_wave), sample_rate=8000)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "conversion", [Conversion(), Conversion(codec="flac", sample_rate=SAMPLE_RATE, channel_selector=0)]
)
def test_file_that_matches_the_conversion_is_not_reencoded(conversion):
    data = encode_audio_file(PCM_16, "FLAC") + b"trailing tag"
    assert Recording(data, conversion).to_stored_audio().data == data


def test_bit_depth_is_reduced_on_request():
    stored = Recording(encode_audio_file(PCM_24, "WAV", "PCM_24"), Conversion(bit_depth=16)).to_stored_audio()
    assert soundfile.info(io.BytesIO(stored.data)).subtype == "PCM_16"


@pytest.mark.parametrize(("input_rate", "expected_rate"), [(16000, 16000), (22050, 24000), (44100, 48000)])
def test_opus_is_resampled_to_the_next_supported_rate(tmp_path, input_rate, expected_rate):
    stereo = np.stack([generate_tone(1, input_rate)] * 2)
    audio = write_and_read_audio(tmp_path, stereo, input_rate, codec="opus")
    assert read_index_rows(tmp_path, 0)[0]["_media"]["audio"]["sample_rate"] == len(audio) == expected_rate
    assert np.corrcoef(audio, generate_tone(1, expected_rate))[0, 1] > 0.98


def test_encoded_bytes_do_not_depend_on_the_time():
    def encode_with_each_codec():
        conversions = [Conversion(codec=codec) for codec in ("wav", "flac", "opus")]
        return [encode_audio_array(LOUD_FLOATS, SAMPLE_RATE, conversion).data for conversion in conversions]

    expected = encode_with_each_codec()
    time.sleep(1.1)
    assert encode_with_each_codec() == expected


@pytest.mark.parametrize("stage", ["packing", "loading"])
def test_channel_selector_averages_selects_or_keeps_channels(tmp_path, stage):
    stereo = np.stack([PCM_16 // 4 * 2, PCM_16[::-1] // 4 * 2]) / 2**15  # Even values make the mean exact.
    for selector, expected in [("average", stereo.mean(axis=0)), (1, stereo[1])]:
        options = {"channel_selector": selector}
        if stage == "loading":
            options = {"dataset_options": options}
        assert np.array_equal(write_and_read_audio(tmp_path / str(selector), stereo, SAMPLE_RATE, **options), expected)
    all_channels = write_and_read_audio(tmp_path / "all", stereo.T, SAMPLE_RATE, {"channel_selector": "all"})
    assert np.array_equal(all_channels, stereo)


def test_out_of_range_channel_selector_raises():
    with pytest.raises(BadSampleError, match="channel_selector=1 is out of range"):
        Recording(encode_audio_file(PCM_16), Conversion(channel_selector=1)).to_stored_audio()


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"codec": "mp3"}, "codec"),
        ({"bit_depth": 8}, "bit_depth"),
        ({"codec": "flac", "bit_depth": 32}, "bit_depth"),
        ({"codec": "opus", "bit_depth": 16}, "bit_depth"),
        ({"codec": "opus", "sample_rate": 44100}, "sample_rate"),
        ({"sample_rate": 0}, "sample_rate"),
        ({"channel_selector": -1}, "channel_selector"),
    ],
)
def test_invalid_conversion_names_the_parameter(options, parameter):
    with pytest.raises(SettingsError, match=f"^{parameter} must be") as raised:
        Conversion(**options)
    assert raised.value.parameter == parameter
