"""Format detection, decoding, seeking and the detection of truncated or corrupt audio."""

import csv
import io
import json
import struct

import numpy as np
import pytest
import soundfile
import soxr

from shardio import BadSampleError, Writer
from shardio.audio.decode import compute_resampled_length, decode_audio, decode_into, probe_audio, resample_waveform
from shardio.audio.decoders.wav import fix_wav_sizes
from tests.support.corpora import (
    SAMPLE_RATE,
    encode_audio_file,
    generate_tone,
    get_expected_pcm,
    read_index_rows,
    read_samples_by_key,
    run_cli,
    write_jsonl,
)
from tests.support.media import (
    ENCODERS,
    assert_waveforms_match,
    clear_flac_frame_count,
    encode_with_ffmpeg,
    generate_chirp,
)

NOISY_TONE = generate_tone(4) * np.random.default_rng(0).uniform(0.5, 1, 4 * SAMPLE_RATE).astype(np.float32)


def encode_noisy_tone(encoder_name):
    return ENCODERS[encoder_name](NOISY_TONE)


def decode_range(data, start_frame, frame_count, sample_rate=SAMPLE_RATE, channel_count=1):
    waveform = np.empty((frame_count, channel_count), np.float32)
    decode_into(waveform, data, frame_count, sample_rate, "all", start_frame)
    return waveform


def decode_with_libsndfile(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


@pytest.mark.parametrize("encoder_name", ENCODERS)
def test_each_format_decodes_and_raises_if_truncated(encoder_name, tmp_path):
    data = encode_noisy_tone(encoder_name)
    with Writer(tmp_path) as writer:
        writer.write("a", data)
    audio = read_samples_by_key(tmp_path, sample_rate=SAMPLE_RATE)["a"]["audio"].numpy()
    assert probe_audio(data).format == encoder_name.split()[0]
    assert 0 <= len(audio) - len(NOISY_TONE) <= 1024
    assert np.corrcoef(audio[: len(NOISY_TONE)], NOISY_TONE)[0, 1] > 0.95
    for truncated_size in (3, 30, len(data) // 2, len(data) * 3 // 4):
        with pytest.raises(BadSampleError):
            probe_audio(data[:truncated_size])


@pytest.mark.parametrize("encoder_name", [*ENCODERS, "flac of unknown length"])
def test_each_decoder_starts_at_any_frame(encoder_name):
    if encoder_name in ENCODERS:
        data = ENCODERS[encoder_name](generate_chirp(6))
    else:
        data = clear_flac_frame_count(ENCODERS["flac"](generate_chirp(6)))
    waveform, info = decode_audio(data)
    for start_frame in (1, 4095, 4096, 50_001, info.frame_count - 3000):
        actual = decode_range(memoryview(data), start_frame, 3000, info.sample_rate)
        assert_waveforms_match(actual, waveform[start_frame : start_frame + 3000], encoder_name)


@pytest.mark.parametrize(("codec", "max_relative_error"), [("alac", 0), ("aac", 0.02)])
def test_m4a_decoder_seeks_instead_of_decoding_earlier_packets(codec, max_relative_error):
    """AAC has a tolerance because it can fill a band with random noise, which differs after a seek."""
    data = encode_with_ffmpeg(generate_chirp(20), "ipod", codec)
    waveform, _ = decode_audio(data)
    data_with_corrupt_start = data[:20_000] + bytes(5000) + data[25_000:]
    actual = decode_range(data_with_corrupt_start, 250_001, 3000)
    assert np.square(actual - waveform[250_001:253_001]).sum() <= max_relative_error * np.square(actual).sum()


@pytest.mark.parametrize("encoder_name", ["ogg", "opus"])
def test_ogg_stream_with_nonzero_start_position_starts_at_any_frame(encoder_name):
    pages = [b"OggS" + page for page in ENCODERS[encoder_name](generate_chirp(12)).split(b"OggS")[1:]]
    data = b"".join(pages[:2] + pages[5:])
    waveform = soundfile.SoundFile(io.BytesIO(data)).read(dtype="float32", always_2d=True)
    max_error = 1e-6 if encoder_name == "opus" else 0  # libsndfile has another libopus build, which rounds differently.
    np.testing.assert_allclose(decode_range(data, 0, len(waveform)), waveform, rtol=0, atol=max_error)
    assert_waveforms_match(decode_range(data, 50_000, 3000), waveform[50_000:53_000], encoder_name)


def test_flac_without_frame_count_decodes_completely():
    data = encode_noisy_tone("flac")
    assert np.array_equal(decode_audio(clear_flac_frame_count(data))[0], decode_audio(data)[0])


@pytest.mark.parametrize(("subtype", "channel_count"), [("PCM_S8", 1), ("PCM_24", 8)])
def test_flac_bit_depths_and_channel_counts_match_libsndfile(subtype, channel_count):
    data = encode_audio_file(NOISY_TONE[: 800 * channel_count].reshape(-1, channel_count), "FLAC", subtype)
    assert np.array_equal(decode_audio(data)[0], decode_with_libsndfile(data))


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
def test_each_wav_encoding_matches_libsndfile(container, subtype):
    data = encode_audio_file(np.append(NOISY_TONE[:2997], [-1, 0, 1]).reshape(-1, 3), container, subtype)
    expected = decode_with_libsndfile(data)
    assert np.array_equal(decode_audio(data)[0], expected)
    assert np.array_equal(decode_range(memoryview(data), 100, 900, channel_count=3), expected[100:])


def test_mp3_with_overstated_packet_count_reports_the_decoded_length():
    data = bytearray(encode_noisy_tone("mp3"))
    count_offset = data.index(b"Xing") + 8
    [packet_count] = struct.unpack_from(">I", data, count_offset)
    struct.pack_into(">I", data, count_offset, packet_count + 1)
    waveform, info = decode_audio(bytes(data))
    assert info.frame_count == len(waveform) <= len(NOISY_TONE) + 576


@pytest.mark.parametrize("sample_rate", [16000, 48000])
def test_opus_rate_and_length_in_the_index_match_the_batch(tmp_path, sample_rate):
    with Writer(tmp_path) as writer:
        writer.write("a", encode_audio_file(generate_tone(1.01, sample_rate), "OGG", "OPUS", sample_rate))
    entry = read_index_rows(tmp_path, 0)[0]["_media"]["audio"]
    assert entry["sample_rate"] == sample_rate
    assert entry["frames"] == len(read_samples_by_key(tmp_path)["a"]["audio"]) == round(1.01 * sample_rate)


def test_format_is_detected_from_content_and_stereo_is_downmixed(tmp_path):
    left_channel = get_expected_pcm("utt-1") // 4 * 2
    (tmp_path / "a.MP3").write_bytes(encode_audio_file(left_channel, "FLAC"))
    (tmp_path / "b.flac").write_bytes(encode_audio_file(np.stack([left_channel, 0 * left_channel], 1)))
    manifest = write_jsonl(tmp_path / "m.jsonl", [{"audio_filepath": name} for name in ("a.MP3", "b.flac")])
    corpus = tmp_path / "corpus"
    run_cli("pack", manifest, corpus)
    assert [row["_media"]["audio"]["format"] for row in read_index_rows(corpus, 0)] == ["flac", "wav"]
    assert np.array_equal(read_samples_by_key(corpus)["b.flac"]["audio"] * 2**16, left_channel)
    assert np.array_equal(read_samples_by_key(corpus, channel_selector=0)["b.flac"]["audio"] * 2**15, left_channel)


def test_real_files_match_their_reference_lengths(data_directory, tmp_path):
    with open(data_directory / "audio_truth.tsv") as table:
        references = {str(data_directory / row["path"]): row for row in csv.DictReader(table, delimiter="\t")}
    manifest = write_jsonl(tmp_path / "all.jsonl", [{"audio_filepath": path} for path in references])
    corpus = tmp_path / "corpus"
    run_cli("pack", manifest, corpus, "--skip-bad")

    skipped_paths = {json.loads(line)["path"] for line in (corpus / "bad-samples.jsonl").read_text().splitlines()}
    assert skipped_paths == {path for path, row in references.items() if row["frames"] in ("NA", "0")}
    samples = read_samples_by_key(corpus, sample_rate=SAMPLE_RATE, channel_selector="all")
    assert samples.keys() == references.keys() - skipped_paths
    for path, sample in samples.items():
        reference = references[path]
        frame_count = int(reference["frames"])
        sample_rate = int(reference["sample_rate"])
        channel_count = int(reference["channels"])
        resampled_length = compute_resampled_length(frame_count, sample_rate, SAMPLE_RATE)
        assert sample["audio"].shape == (channel_count, resampled_length), path
        with open(path, "rb") as file:
            waveform, info = decode_audio(file.read())
        assert (info.frame_count, info.sample_rate, info.channel_count) == (frame_count, sample_rate, channel_count), (
            path
        )
        if reference["decoded_by"] == "both":
            expected = soundfile.read(path, dtype="float32", always_2d=True)[0]
            assert np.abs(waveform - expected.clip(-1, 1)).max() <= (1e-4 if info.is_lossy else 0), path


def test_variable_bit_rate_mp3_without_xing_header_decodes_completely():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, SAMPLE_RATE)
    data = encode_audio_file(np.concatenate([noise, np.zeros(9 * SAMPLE_RATE)]), "MP3")
    second_packet_offset = data.index(b"\xff\xf3", 100)
    assert b"Xing" in data[:second_packet_offset]
    assert probe_audio(data[second_packet_offset:]).frame_count >= 10 * SAMPLE_RATE


def test_concatenated_mp3_files_decode_completely():
    assert probe_audio(encode_noisy_tone("mp3") * 2).frame_count >= 2 * len(NOISY_TONE)


def test_concatenated_ogg_files_decode_completely():
    # Each file is encoded separately, so that the two streams have different serial numbers.
    data = encode_noisy_tone("ogg") + encode_noisy_tone("ogg")
    assert probe_audio(data).frame_count > 1.99 * len(NOISY_TONE)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
@pytest.mark.parametrize("placeholder_size", [0xFFFFFFFF, 0x7FFFF000, 0])
def test_wav_with_placeholder_sizes_is_decoded_and_fixed(placeholder_size, subtype):
    valid_data = encode_audio_file(NOISY_TONE, "WAV", subtype)
    size_field = struct.pack("<I", placeholder_size)
    piped_data = valid_data[:4] + size_field + valid_data[8:40] + size_field + valid_data[44:]
    assert np.array_equal(decode_audio(piped_data)[0], decode_audio(valid_data)[0])
    assert fix_wav_sizes(piped_data) == valid_data


def test_id3_tag_before_flac_is_skipped():
    id3_tag = b"ID3\4\0\0\0\0\1\0" + bytes(128)
    assert probe_audio(id3_tag + encode_noisy_tone("flac")).frame_count == len(NOISY_TONE)


def test_metadata_with_invalid_utf8_is_ignored():
    data = encode_with_ffmpeg(NOISY_TONE, "ipod", "aac")
    data_with_invalid_tag = data.replace(b"Lavf", b"\xe9t\xe9\xff")
    assert data_with_invalid_tag != data
    assert probe_audio(data_with_invalid_tag).frame_count == probe_audio(data).frame_count


def test_flac_with_a_corrupt_packet_raises():
    data = bytearray(encode_noisy_tone("flac"))
    data[len(data) // 2] ^= 1
    with pytest.raises(BadSampleError, match="truncated or corrupt"):
        probe_audio(bytes(data))


def test_unsupported_sphere_coding_error_suggests_sph2pipe():
    header = b"NIST_1A\n   1024\nsample_coding -s27 ulaw,embedded-shorten-v2.00\nsample_rate -i 8000\nend_head\n"
    with pytest.raises(BadSampleError, match=r"ulaw,embedded-shorten.*sph2pipe"):
        probe_audio(header.ljust(2048))


def test_playlist_does_not_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encode_noisy_tone("wav"))
    with pytest.raises(BadSampleError):
        probe_audio(b"ffconcat version 1.0\nfile other.wav\n")


def test_nan_raises():
    with pytest.raises(BadSampleError, match="NaN"):
        probe_audio(encode_audio_file(np.array([0, np.nan]), "WAV", "FLOAT"))


@pytest.mark.parametrize(("source_rate", "target_rate"), [(48000, 16000), (44100, 16000), (8000, 22050), (16000, 8000)])
@pytest.mark.parametrize("frame_count", [1, 2, 100, 4411])
def test_resampled_waveform_has_the_computed_length(source_rate, target_rate, frame_count):
    waveform = generate_tone(frame_count / source_rate, source_rate)[:, None]
    actual = resample_waveform(waveform, source_rate, target_rate)
    expected = soxr.resample(waveform, source_rate, target_rate)
    assert len(actual) == compute_resampled_length(frame_count, source_rate, target_rate)
    np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-6)
