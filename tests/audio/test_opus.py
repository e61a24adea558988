"""The Opus decoder. The reference is libsndfile, whose timeline stored corpora depend on."""

import io
import struct
from functools import cache

import av
import numpy as np
import pytest
import soundfile
import soxr

from shardio import BadSampleError
from shardio.audio.convert import Conversion, Recording
from shardio.audio.decode import compute_resampled_length, decode_audio, decode_into
from shardio.audio.decoders.libopus import merge_packets
from shardio.audio.decoders.ogg import iterate_page_packets, iterate_pages
from shardio.audio.segment_range import SegmentRangeFinder
from shardio.format.media import read_audio
from tests.support.waveforms import assert_similar

ENCODER_OPTIONS = {
    "celt": {"b": "64000"},
    "silk": {"b": "12000", "application": "voip"},
    "hybrid": {"b": "24000", "application": "voip"},
    "constant bit rate": {"b": "24000", "application": "voip", "vbr": "off"},
    "2.5 ms": {"b": "64000", "frame_duration": "2.5"},
    "two-byte frame sizes": {"b": "200000"},
    "packets that span pages": {"b": "250000", "frame_duration": "120"},
    "stereo": {"b": "64000"},
    "two streams": {"b": "64000", "mapping_family": "255"},
}
FRAME_COUNT = 120_001
PRE_SKIP_OFFSET = 38
OUTPUT_GAIN_OFFSET = 44
MAPPING_FAMILY_OFFSET = 46


def generate_signal(channel_count):
    """Return `[frames, channels]` of noise below 3 kHz, at 48 kHz."""
    noise = np.random.default_rng(0).normal(0, 0.1, (FRAME_COUNT // 8 + 1, channel_count)).astype(np.float32)
    return soxr.resample(noise, 6000, 48000)[:FRAME_COUNT]


@cache
def encode_signal(name, comment=""):
    layout = "stereo" if name in ("stereo", "two streams", "packets that span pages") else "mono"
    signal = generate_signal(av.AudioLayout(layout).nb_channels)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(signal).reshape(1, -1), "flt", layout)
    frame.sample_rate = 48000
    frame.pts = 0
    file = io.BytesIO()
    with av.open(file, "w", "opus", options={"fflags": "+bitexact", "page_duration": "500000"}) as container:
        if comment:
            container.metadata["comment"] = comment
        options = {"compression_level": "3", **ENCODER_OPTIONS[name]}
        stream = container.add_stream("libopus", 48000, options, layout=layout, format="flt")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def read_range(data, sample_rate, start=0, length=None, channel_count=1):
    entry = {"sample_rate": 48000, "frames": FRAME_COUNT}
    length = length or compute_resampled_length(FRAME_COUNT, 48000, sample_rate) - start
    out = np.full((length, channel_count), np.nan, np.float32)
    read_audio(out, memoryview(data), entry, sample_rate, "all", start)
    return out


@pytest.mark.parametrize("name", ENCODER_OPTIONS)
def test_file_and_excerpt_match_libsndfile(name):
    data = encode_signal(name)
    waveform, info = decode_audio(data)
    assert (info.frame_count, info.sample_rate, info.is_sequential) == (FRAME_COUNT, 48000, False)
    np.testing.assert_allclose(waveform, soundfile.read(io.BytesIO(data), always_2d=True)[0], rtol=0, atol=1e-6)
    assert_similar(read_range(data, 48000, 100_000, 3000, info.channel_count), waveform[100_000:103_000], 1e-4)

    pages = list(iterate_pages(data))
    excerpt = data[: pages[2].offset] + data[pages[-3].offset :]
    expected = soundfile.SoundFile(io.BytesIO(excerpt)).read(always_2d=True)
    actual = read_range(excerpt, 48000, 0, len(expected), info.channel_count)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_packet_that_spans_pages_is_joined_or_dropped_if_its_start_is_missing():
    def build_page(flags, segment_sizes, body):
        return struct.pack("<5sBq12xB", b"OggS", flags, 0, len(segment_sizes)) + bytes(segment_sizes) + body

    def read_packets(data):
        return [packets for _, packets in iterate_page_packets(data, iterate_pages(data))]

    first = build_page(0, [1, 255], b"a" + 255 * b"b")
    later = build_page(1, [255], 255 * b"b") + build_page(1, [0, 2], b"cc")
    assert read_packets(first + later) == [[b"a"], [], [510 * b"b", b"cc"]]
    assert read_packets(later) == [[], [b"cc"]]


@pytest.mark.parametrize("sample_rate", [16000, 24000])
@pytest.mark.parametrize("name", ["celt", "silk", "hybrid", "stereo"])
def test_reduced_rate_is_as_close_to_the_encoded_signal_as_resampling(name, sample_rate):
    data = encode_signal(name)
    waveform, info = decode_audio(data)
    actual = read_range(data, sample_rate, channel_count=info.channel_count)
    signal = soxr.resample(generate_signal(info.channel_count), 48000, sample_rate)[:39_000]
    resampled = soxr.resample(waveform, 48000, sample_rate)[:39_000]
    assert np.square(actual[:39_000] - signal).sum() <= 1.01 * np.square(resampled - signal).sum()
    assert actual[-1].all()
    for start in (1, len(actual) - 3000):
        assert_similar(read_range(data, sample_rate, start, 3000, info.channel_count), actual[start:][:3000], 1e-4)


@pytest.mark.parametrize(("pre_skip", "segment_start"), [(312, 60_000), (312, 60_001), (312, 60_002), (356, 60_000)])
def test_segment_is_not_shifted_by_a_fraction_of_a_frame(pre_skip, segment_start):
    data = bytearray(encode_signal("celt"))
    struct.pack_into("<H", data, PRE_SKIP_OFFSET, pre_skip)
    actual = np.empty((1000, 1), np.float32)
    read_audio(actual, bytes(data), {"sample_rate": 48000, "frames": 9000, "start": segment_start}, 16000, "all", 500)
    expected = soxr.resample(read_range(bytes(data), 48000, segment_start, 9000), 48000, 16000)
    assert_similar(actual, expected[500:1500], 1e-4)


def test_segment_range_omits_a_large_comment_header():
    data = encode_signal("celt", comment="a" * 100_000)
    recording = Recording(data, Conversion())
    header, offset, size, start_frame = SegmentRangeFinder(recording).find_range(slice(100_000, 103_000))
    assert len(header) + size < 20_000
    excerpt = header + data[offset : offset + size]
    assert_similar(read_range(excerpt, 48000, start_frame, 3000), recording.waveform[100_000:103_000], 1e-4)
    assert soundfile.info(io.BytesIO(excerpt)).subtype == "OPUS"


def test_output_gain_is_applied():
    data = bytearray(encode_signal("celt"))
    struct.pack_into("<h", data, OUTPUT_GAIN_OFFSET, -20 * 256)
    assert_similar(10 * read_range(bytes(data), 16000), read_range(encode_signal("celt"), 16000), 1e-12)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (MAPPING_FAMILY_OFFSET, 3, "mapping family 3"),
        (MAPPING_FAMILY_OFFSET + 1, 0, "mapping is invalid"),
        (MAPPING_FAMILY_OFFSET + 3, 9, "mapping is invalid"),
        (MAPPING_FAMILY_OFFSET + 1, 3, "rejected a packet"),
    ],
)
def test_invalid_channel_mapping_raises(offset, value, message):
    data = bytearray(encode_signal("two streams"))
    data[offset] = value
    with pytest.raises(BadSampleError, match=message):
        decode_into(np.empty((100, 2), np.float32), bytes(data), 100, 48000, "all")


def test_packets_of_one_mode_are_merged_up_to_120_ms():
    celt_20_ms = b"\xf8"
    silk_20_ms = b"\x48"
    merged = list(merge_packets(7 * [celt_20_ms + b"ab"] + [silk_20_ms + b"c"]))
    assert merged == [b"\xfb\x86" + 5 * b"\2" + 6 * b"ab", b"\xfb\x81ab", b"\x4b\x81c"]
    with pytest.raises(BadSampleError, match="exceeds 1,275 bytes"):
        list(merge_packets([celt_20_ms + bytes(1276)]))
