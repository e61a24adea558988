"""Generate audio files in every supported format, and read a corpus's audio and arrays as the loader does."""

import io

import av
import numpy as np

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.reader import SampleReader
from shardio.format.media import read_array, read_audio
from shardio.storage.options import RemoteOptions
from tests.support.corpora import SAMPLE_RATE, encode_audio_file, generate_tone


def read_corpus_media(corpus, storage_options=None):
    """Return each sample's fields and decoded media, by key. Audio has the shape `[frames, channels]`."""
    index = ConcatIndex(corpus, storage_options, RemoteOptions())
    with SampleReader(index) as reader:
        rows, media_refs = reader.read_rows(np.arange(index.sample_count, dtype=np.uint32))
        for media in media_refs:
            entry = media.entry
            data = reader.fetcher.request_range(media.byte_range)()
            if entry["format"] == "npy":
                values = read_array(data, entry)
            else:
                values = np.empty((entry["frames"], entry["channels"]), np.float32)
                read_audio(values, data, entry, entry["sample_rate"], "all")
            rows[media.row_index][media.name] = values
    return {row["key"]: row for row in rows}


def assert_same_media(actual, expected):
    """Assert that two results of `read_corpus_media` are equal, including their order."""
    assert list(actual) == list(expected)
    np.testing.assert_equal(actual, expected)


def assert_waveforms_match(actual, expected, format):
    """Assert equality within the seek tolerance of `format`. After a seek, Opus may round differently."""
    assert actual.shape == expected.shape
    if format == "opus":
        assert np.square(actual - expected).sum() <= 1e-4 * np.square(expected).sum()
    else:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-15 if format in ("mp3", "ogg") else 0)


def generate_chirp(seconds):
    """Return a waveform in which no two segments are equal, so that a wrong offset is detected."""
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    chirp = 0.3 * np.sin(2 * np.pi * (300 + 40 * times) * times)
    noise = np.random.default_rng(0).uniform(-0.05, 0.05, len(times))
    return (chirp + noise + generate_tone(seconds, amplitude=0.2)).astype(np.float32)


def encode_with_ffmpeg(waveform, container_format, codec):
    """Return the mono `waveform` as a file."""
    frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    frame.pts = 0
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream(codec, SAMPLE_RATE, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def clear_flac_frame_count(data):
    """Zero the frame count and the MD5 of a FLAC file, as an encoder that writes to a pipe does."""
    return data[:21] + bytes([data[21] & 0xF0]) + bytes(20) + data[42:]


# The first word of each key is the `format` that shardio detects.
ENCODERS = {
    "wav": encode_audio_file,
    "wav 24": lambda waveform: encode_audio_file(waveform, "WAVEX", "PCM_24"),
    "wav 16 extensible": lambda waveform: encode_audio_file(waveform, "WAVEX", "PCM_16"),
    "wav ulaw": lambda waveform: encode_audio_file(waveform, "WAV", "ULAW"),
    "flac": lambda waveform: encode_audio_file(waveform, "FLAC"),
    "mp3": lambda waveform: encode_audio_file(waveform, "MP3"),
    "ogg": lambda waveform: encode_audio_file(waveform, "OGG", "VORBIS"),
    "opus": lambda waveform: encode_audio_file(waveform, "OGG", "OPUS"),
    "sph": lambda waveform: encode_audio_file(waveform, "NIST"),
    "aiff": lambda waveform: encode_audio_file(waveform, "AIFF"),
    "au": lambda waveform: encode_audio_file(waveform, "AU"),
    "w64": lambda waveform: encode_audio_file(waveform, "W64"),
    "rf64": lambda waveform: encode_audio_file(waveform, "RF64"),
    "m4a": lambda waveform: encode_with_ffmpeg(waveform, "ipod", "aac"),
    "webm": lambda waveform: encode_with_ffmpeg(waveform, "webm", "libopus"),
}
