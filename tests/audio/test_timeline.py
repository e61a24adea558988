"""Files that the fast decoders misread or reject, through `pack` and `index`. The ffmpeg program is the reference."""

import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile

import shardio
from shardio.audio.decode import decode_audio, probe_audio
from shardio.audio.encode import encode_audio
from shardio.transforms import Truncate, Windows
from tests.support.corpora import encode_audio_file, read_index_rows
from tests.support.ffmpeg import Job, decode_with_ffmpeg, run_ffmpeg, write_noise_bursts
from tests.support.media import ENCODERS, generate_chirp
from tests.support.waveforms import assert_similar, load_waveforms, pack_rows

GAP_FILTER = "-af aselect='not(between(t,1,2))'"
ENCODE_JOBS = [
    Job("mono.wav", "talk.ogg", "-c libvorbis"),
    Job("mono.wav", "talk.webm", "-c libopus"),
    Job("mono.wav", "talk.opus", "-c libopus"),
    Job("mono.wav", "talk.flac", "-c flac"),
    Job("mono.wav", "alac.m4a", "-c alac -ar 8000"),
    Job("stereo.wav", "talk.mp3", "-q:a 9"),
    Job("mono.wav", "mono.mp3", "-write_xing 0 -id3v2_version 0 -t 1"),
    Job("stereo.wav", "stereo.mp3", "-write_xing 0 -id3v2_version 0 -t 1"),
    Job("mono.wav", "48000.mp3", "-write_xing 0 -id3v2_version 0 -ar 48000"),
    Job("mono.wav", "gap.m4a", f"{GAP_FILTER} -ar 16000"),
    Job("mono.wav", "gap.webm", f"{GAP_FILTER} -c libvorbis"),
    Job("mono.wav", "clusters.webm", "-c libvorbis -cluster_time_limit 500"),
    Job("mono.wav", "long-gap.mka", "-af asetpts='PTS+gte(T,1)*1000/TB' -c flac"),
]
COPY_JOBS = [
    Job("talk.webm", "remuxed.opus"),
    Job("talk.opus", "cut.opus", input_options="-ss 1.5"),
    Job("talk.ogg", "one-page.ogg", input_options="-ss 0.5 -t 0.3"),
    Job("alac.m4a", "late-start.m4a", "-c copy -ss 0.6"),
    Job("talk.mp3", "cut.mp3", input_options="-ss 0.7 -t 2"),
    Job("talk.flac", "cut.flac", input_options="-ss 0.7 -t 2"),
]
REFERENCE_OPTIONS = {
    **dict.fromkeys(["talk.ogg", "remuxed.opus", "cut.opus", "cut.mp3", "cut.flac", "mono-then-stereo.mp3"], ""),
    **dict.fromkeys(["one-page.ogg", "late-start.m4a"], ""),
    "44100-then-48000.mp3": "-ar 44100",
    "gap.m4a": "-af aresample=async=1",
    "gap.webm": "-af aresample=async=1",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("timeline")
    write_noise_bursts(directory / "mono.wav", 3.6, 44100)
    write_noise_bursts(directory / "stereo.wav", 3.6, 44100, channel_count=2)
    run_ffmpeg(directory, ENCODE_JOBS)
    run_ffmpeg(directory, COPY_JOBS)
    for name, second_part in {"mono-then-stereo.mp3": "stereo.mp3", "44100-then-48000.mp3": "48000.mp3"}.items():
        (directory / name).write_bytes((directory / "mono.mp3").read_bytes() + (directory / second_part).read_bytes())
    return directory


@pytest.fixture(scope="module")
def references(directory):
    return decode_with_ffmpeg(directory, REFERENCE_OPTIONS)


@pytest.mark.parametrize("in_place", [False, True], ids=["pack", "index"])
@pytest.mark.parametrize("name", REFERENCE_OPTIONS)
def test_file_and_its_segments_match_ffmpeg(directory, references, tmp_path, name, in_place):
    expected, sample_rate = references[name]
    start = len(expected) - sample_rate // 3
    row = {"audio_filepath": str(directory / name)}
    rows = [
        row | {"key": "complete"},
        row | {"key": "late", "offset": start / sample_rate, "duration": 0.2},
        row | {"key": "to-end", "offset": start / sample_rate},
    ]
    samples = pack_rows(rows, tmp_path / "corpus", in_place=in_place)
    assert read_index_rows(tmp_path / "corpus", 0)[0]["_media"]["audio"]["sample_rate"] == sample_rate
    assert_similar(samples["complete"], expected, 1e-4)
    assert_similar(samples["late"], expected[start : start + sample_rate // 5], 1e-4)
    assert_similar(samples["to-end"], expected[start:], 1e-4)


@pytest.mark.parametrize("sample_rate", [44100, 16000, 48000])
def test_windows_and_truncate_in_the_last_vorbis_page_match_the_whole_file(directory, tmp_path, sample_rate):
    corpus = tmp_path / "corpus"
    pack_rows([{"audio_filepath": str(directory / "talk.ogg"), "name": "talk"}], corpus)
    expected = load_waveforms(corpus, sample_rate, [])["talk"]
    assert_similar(load_waveforms(corpus, sample_rate, [Windows(0.333)])["talk"], expected, 1e-9)
    end = load_waveforms(corpus, sample_rate, [Truncate(0.2, "end")])["talk"]
    assert_similar(end, expected[-sample_rate // 5 :], 1e-9)


@pytest.mark.parametrize("name", ["cut.opus", "remuxed.opus", "cut.mp3", "cut.flac", "gap.m4a", "gap.webm"])
def test_truncated_stream_copy_raises(directory, name):
    data = (directory / name).read_bytes()
    for size in (len(data) // 2, len(data) * 3 // 4):
        with pytest.raises(shardio.BadSampleError, match="truncated"):
            probe_audio(data[:size])


@pytest.mark.parametrize("name", ["talk.ogg", "cut.opus", "cut.mp3", "cut.flac", "clusters.webm"])
def test_lost_bytes_are_not_treated_as_a_gap(directory, name):
    data = bytearray((directory / name).read_bytes())
    size = len(data) // 5
    data[2 * size : 3 * size] = bytes(size)
    with pytest.raises(shardio.BadSampleError, match="corrupt"):
        probe_audio(bytes(data))


def test_gap_that_is_too_long_to_fill_is_named(directory):
    with pytest.raises(shardio.BadSampleError, match=r"gap of 1,000\.0\d+ s at 1\.\d+ s"):
        probe_audio((directory / "long-gap.mka").read_bytes())


def test_ogg_with_a_missing_page_raises():
    pages = [b"OggS" + page for page in ENCODERS["ogg"](generate_chirp(6)).split(b"OggS")[1:]]
    with pytest.raises(shardio.BadSampleError, match="a page is missing"):
        probe_audio(b"".join(pages[:4] + pages[5:]))


def test_vorbis_stream_that_starts_late_has_no_gap():
    data = ENCODERS["ogg"](generate_chirp(8))
    pages = [b"OggS" + page for page in data.split(b"OggS")[1:]]
    excerpt, _ = decode_audio(b"".join(pages[:2] + pages[4:]))
    assert_similar(excerpt, decode_audio(data)[0][-len(excerpt) :])


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_big_endian_wav_equals_little_endian_wav(tmp_path, subtype):
    for endian in ("BIG", "LITTLE"):
        soundfile.write(tmp_path / f"{endian}.wav", generate_chirp(0.2), 16000, subtype, endian)
    rows = [
        {"key": "complete", "audio_filepath": "BIG.wav"},
        {"key": "end", "audio_filepath": "BIG.wav", "offset": 0.1},
    ]
    expected, _ = decode_audio((tmp_path / "LITTLE.wav").read_bytes())
    for in_place in (False, True):
        samples = pack_rows(rows, tmp_path / str(in_place), in_place=in_place)
        np.testing.assert_equal(samples, {"complete": expected, "end": expected[1600:]})


def test_opus_with_unspecified_input_rate_is_decoded_at_48_khz():
    data = encode_audio_file(generate_chirp(1), "OGG", "OPUS", 48000)
    first_page = bytearray(data[: data.index(b"OggS", 4)])
    first_page[40:44] = bytes(4)
    first_page[22:26] = bytes(4)
    crc = 0
    for value in first_page:
        crc ^= value << 24
        for _ in range(8):
            crc = (crc << 1) ^ (0x104C11DB7 if crc >> 31 else 0)
    struct.pack_into("<I", first_page, 22, crc)
    waveform, info = decode_audio(bytes(first_page) + data[len(first_page) :])
    assert info.sample_rate == 48000
    assert_similar(waveform, decode_audio(data)[0], 1e-2)


@pytest.mark.parametrize("channel_count", range(3, 9))
def test_opus_keeps_the_channel_order_of_wav(channel_count):
    frequencies = 40 + 20 * np.arange(channel_count)  # The LFE channel keeps only low frequencies.
    waveform = 0.3 * np.sin(2 * np.pi * frequencies * np.arange(4000)[:, None] / 16000, dtype=np.float32)
    decoded, _ = decode_audio(encode_audio(waveform, 16000, "opus", 16))
    assert (decoded.T @ waveform).argmax(1).tolist() == list(range(channel_count))


def test_corpus_of_release_0_1_keeps_its_lengths_and_sample_rates():
    """Each sample's fields have the length, sample rate and energy per quarter that release 0.1 read from it."""
    corpus = shardio.Corpus(Path(__file__).parent / "golden")
    assert len(corpus) == 4
    for sample in corpus:
        audio = np.asarray(sample["audio"])
        assert (len(audio), sample["sample_rate"]) == (sample["frame_count"], sample["rate"])
        energies = [np.square(quarter).sum() for quarter in np.array_split(audio, 4)]
        np.testing.assert_allclose(energies, sample["energies"], rtol=1e-3)
