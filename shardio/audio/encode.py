"""Encode waveforms as WAV, FLAC or Opus. The output is deterministic: equal waveforms give equal bytes."""

import io
from typing import Any, Literal

import numpy as np
import soundfile
from numpy.typing import NDArray

from shardio.audio.types import Waveform
from shardio.errors import BadSampleError

Codec = Literal["wav", "flac", "opus"]

FLOAT_BIT_DEPTH = 32
"""A bit depth of 32 always means float32."""
MAX_COMPRESSED_CHANNELS = 8
"""The channel limit of FLAC and Opus."""

_OPUS_CHANNEL_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")
_PEAK_TIMESTAMP_OFFSET = 12


def find_lossless_bit_depth(waveform: Waveform) -> int:
    """Return the smallest of 16, 24 and `FLOAT_BIT_DEPTH` that represents `waveform` exactly."""
    for bit_depth in (16, 24):
        scaled = waveform * np.float32(2 ** (bit_depth - 1))
        if compute_clipping_gain(waveform, bit_depth) == 1 and np.array_equal(scaled, np.rint(scaled)):
            return bit_depth
    return FLOAT_BIT_DEPTH


def compute_clipping_gain(waveform: Waveform, bit_depth: int) -> float:
    """Return the factor by which `waveform` must be divided so that it does not clip at `bit_depth`: at least 1."""
    if bit_depth == FLOAT_BIT_DEPTH:
        return 1
    max_positive_value = 1 - 2.0 ** (1 - bit_depth)
    return max(1, -float(waveform.min()), float(waveform.max()) / max_positive_value)


def encode_audio(waveform: Waveform, sample_rate: int, codec: Codec, bit_depth: int) -> bytes:
    """Return `waveform` as a file. Integer bit depths clip at full scale, and Opus ignores `bit_depth`.

    Raises:
        BadSampleError: If `codec` does not support the channel count or `sample_rate`.
    """
    channel_count = waveform.shape[1]
    if codec != "wav" and channel_count > MAX_COMPRESSED_CHANNELS:
        raise BadSampleError(
            f"codec={codec!r} supports at most {MAX_COMPRESSED_CHANNELS} channels, got {channel_count}. Use codec='wav'"
        )
    if codec == "opus":
        return _encode_opus(waveform, sample_rate)
    file = io.BytesIO()
    try:
        if bit_depth == FLOAT_BIT_DEPTH:
            soundfile.write(file, waveform, sample_rate, "FLOAT", format=codec)
            _clear_peak_timestamp(file)
        else:
            soundfile.write(file, _quantize(waveform, bit_depth), sample_rate, f"PCM_{bit_depth}", format=codec)
    except soundfile.LibsndfileError as error:
        raise BadSampleError(f"the audio cannot be encoded as {codec}: {error.error_string}") from None
    return file.getvalue()


def _quantize(waveform: Waveform, bit_depth: int) -> NDArray[Any]:
    """Return `waveform` as int16, or as 24 bits in the upper bytes of int32.

    libsndfile's own conversion would not round-trip: it scales by one level less when it writes than when it reads.
    """
    full_scale = 2 ** (bit_depth - 1)
    levels: Waveform = waveform * np.float32(full_scale)
    np.rint(levels, out=levels)
    levels.clip(-full_scale, full_scale - 1, out=levels)
    return levels.astype(np.int16) if bit_depth == 16 else levels.astype(np.int32) << 8


def _clear_peak_timestamp(file: io.BytesIO) -> None:
    """Zero the current time that libsndfile writes into the PEAK chunk of a float WAV file."""
    offset = file.getvalue().index(b"PEAK") + _PEAK_TIMESTAMP_OFFSET
    file.getbuffer()[offset : offset + 4] = bytes(4)


def _encode_opus(waveform: Waveform, sample_rate: int) -> bytes:
    """Encode with FFmpeg, because libsndfile gives each Ogg stream a random serial number."""
    import av  # Slow to import.

    channel_count = waveform.shape[1]
    layout = _OPUS_CHANNEL_LAYOUTS[channel_count - 1]
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(waveform).reshape(1, -1), "flt", layout)
    frame.sample_rate = sample_rate
    frame.pts = 0
    # FFmpeg's default mapping permutes 5 and 7 channels incorrectly. Family 255 stores channels in the given order.
    options = {"mapping_family": "255"} if channel_count in (5, 7) else {}
    file = io.BytesIO()
    with av.open(file, "w", "opus", options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream("libopus", sample_rate, options, layout=layout, format="flt")
        stream.codec_context.bit_rate = channel_count * (32_000 if sample_rate <= 24000 else 64_000)
        container.mux([*stream.encode(frame), *stream.encode(None)])  # None flushes the encoder.
    return file.getvalue()
