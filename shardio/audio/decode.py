"""Decode audio files: completely, to validate them when they are packed, or into a row of a batch."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any, Literal, NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

from shardio.audio.decoders.base import AudioDecoder, validate_frame_count
from shardio.audio.decoders.detect import open_decoder, open_probing_decoder
from shardio.audio.types import BytesLike, Int64Array, Waveform
from shardio.errors import BadSampleError
from shardio.validation import NonNegativeInt

ChannelSelector = NonNegativeInt | Literal["average", "all"]
"""A channel index, the mean of the channels, or all channels."""

MAX_FILE_BYTES = 2**31 - 2**12
"""The most that one `read` system call returns on Linux."""
MAX_PCM_VALUES = 2**30
"""The maximum of frames times channels in one file: 18 hours of mono at 16 kHz, or 3 hours of stereo at 48 kHz."""
MAX_CHANNELS = 256
MIN_SAMPLE_RATE = 100
MAX_SAMPLE_RATE = 1_000_000

_CHUNK_VALUES = 2**16
# Releases of a lossy decoder differ in how much of the encoder's padding they trim.
_LOSSY_TOLERANCE_FRAMES = 4096
# Half the length of soxr's filter, at the lower of the two rates.
_RESAMPLER_MARGIN_FRAMES = 128


class AudioInfo(NamedTuple):
    """The properties of an audio file, as measured by decoding it.

    Attributes:
        format: The conventional file extension, such as "flac".
        sample_rate: The sample rate in Hz.
        channel_count: The number of channels.
        frame_count: The number of frames that decode.
        is_lossy: Whether the codec is lossy.
        is_int16: Whether the file can be decoded directly to int16 without loss.
        is_sequential: Whether only FFmpeg, decoding from the first packet, gives this waveform.
    """

    format: str
    sample_rate: int
    channel_count: int
    frame_count: int
    is_lossy: bool
    is_int16: bool
    is_sequential: bool = False


def probe_audio(data: bytes, on_chunk: Callable[[Waveform], None] | None = None) -> AudioInfo:
    """Validate and measure the file `data` by decoding all of it in bounded memory. Its header is not trusted.

    Args:
        data: An encoded audio file.
        on_chunk: Called with each decoded chunk, which it may keep.

    Raises:
        BadSampleError: If the file is not audio, is truncated, corrupt or empty, or exceeds a limit of this module.
    """
    validate_file_size(len(data))
    with closing(open_probing_decoder(data)) as decoder:
        channel_count = decoder.channel_count
        validate_audio_format(decoder.sample_rate, channel_count)
        max_frames = MAX_PCM_VALUES // channel_count
        if decoder.is_int16 and not on_chunk:  # Integers are finite, so nothing needs the values.
            frame_count = decoder.count_frames(max_frames + 1)
        else:
            frame_count = _read_chunks(decoder, max_frames + 1, on_chunk)
        if frame_count > max_frames:
            raise BadSampleError(
                f"the audio exceeds the limit of {MAX_PCM_VALUES:,} values (frames x channels). Split the recording"
            )
        decoder.validate_not_truncated(frame_count)
        if not frame_count:
            raise BadSampleError("the audio has no frames")
        return AudioInfo(
            format=decoder.format,
            sample_rate=decoder.sample_rate,
            channel_count=channel_count,
            frame_count=frame_count,
            is_lossy=decoder.is_lossy,
            is_int16=decoder.is_int16 and not decoder.is_sequential,
            is_sequential=decoder.is_sequential,
        )


def _read_chunks(decoder: AudioDecoder, max_frames: int, on_chunk: Callable[[Waveform], None] | None) -> int:
    """Like `decoder.count_frames`, but validate the values of each chunk and pass it to `on_chunk`."""
    frame_count = 0
    while frame_count < max_frames:
        chunk = np.empty((_CHUNK_VALUES // decoder.channel_count, decoder.channel_count), np.float32)
        chunk = chunk[: decoder.read(chunk)]
        if not len(chunk):
            break
        frame_count += len(chunk)
        if not decoder.is_int16:
            validate_finite(chunk)
        if on_chunk:
            on_chunk(chunk)
    return frame_count


def decode_audio(data: bytes) -> tuple[Waveform, AudioInfo]:
    """Return the complete waveform of the file `data` and its properties. It is validated as in `probe_audio`."""
    chunks: list[Waveform] = []
    info = probe_audio(data, chunks.append)
    return np.concatenate(chunks), info


def decode_into(
    out: NDArray[Any],
    data: BytesLike,
    frame_count: int,
    sample_rate: int,
    channel_selector: ChannelSelector,
    start_frame: int = 0,
    channels: list[int] | None = None,
    *,
    is_sequential: bool = False,
    margin_frames: int = 0,
) -> None:
    """Decode a range of a file into `out`. Mono audio that needs no resampling is decoded directly into it.

    Args:
        out: A contiguous array of shape `[frames, channels]`, no longer than the resampled range. It is float32, or
            int16 if the file is decoded directly and `is_int16`.
        data: A file that `probe_audio` has validated.
        frame_count: The length of the range, at the file's sample rate.
        sample_rate: The sample rate of `out`.
        channel_selector: The selection among `channels`.
        start_frame: The start of the range, at the file's sample rate.
        channels: The channels of the file that belong to the sample. Defaults to all.
        is_sequential: The file's `AudioInfo.is_sequential`.
        margin_frames: The number of resampled frames to discard before `out`. See `find_source_range`.

    Raises:
        BadSampleError: If the range cannot be decoded, or the selected channel does not exist.
    """
    decoder = open_decoder(data, is_sequential)
    try:  # Faster than `closing`, and this runs once per sample.
        source_rate = decoder.sample_rate
        # A segment that starts between two frames of `sample_rate` must be resampled, or it would be shifted.
        is_reducible = source_rate > sample_rate and start_frame * sample_rate % source_rate == 0
        if is_reducible and decoder.reduce_sample_rate(sample_rate):
            start_frame = start_frame * sample_rate // source_rate + margin_frames
            frame_count = len(out)
            margin_frames = 0
            source_rate = sample_rate
        is_direct = decoder.channel_count == 1 and source_rate == sample_rate
        if start_frame:
            decoder.skip_frames(start_frame)
        if is_direct:
            waveform = out
            decoded_count = decoder.read(out)
        else:
            waveform = _allocate_padded(frame_count, decoder.channel_count, source_rate, sample_rate)
            decoded_count = decoder.read(waveform[:frame_count])
        if decoded_count < frame_count:
            tolerance = _LOSSY_TOLERANCE_FRAMES if decoder.is_lossy else 0
            validate_frame_count(decoded_count, frame_count, tolerance=tolerance)
            waveform[decoded_count:] = 0
    finally:
        decoder.close()
    if is_direct:
        return
    if channels:
        waveform = waveform[:, channels]
    waveform = select_channels(waveform, channel_selector)
    if source_rate != sample_rate:
        waveform = soxr.resample(waveform, source_rate, sample_rate)
    stop_frame = min(margin_frames + len(out), compute_resampled_length(frame_count, source_rate, sample_rate))
    out[:] = waveform[margin_frames:stop_frame]


def find_source_range(start: int, length: int, source_rate: int, target_rate: int) -> tuple[int, int, int]:
    """Find the source frames that resample to the same `length` frames from `start` as the complete waveform does.

    The range has a margin for the resampler's filter, and starts at an instant at which both rates have a frame.

    Returns:
        The start and stop of the range at `source_rate`, and the number of resampled frames that precede `start`.
    """
    if source_rate == target_rate:
        return start, start + length, 0
    margin = compute_resampled_length(_RESAMPLER_MARGIN_FRAMES, min(source_rate, target_rate), target_rate)
    period = target_rate // math.gcd(source_rate, target_rate)
    aligned_start = max(0, start - margin) // period * period
    source_stop = compute_resampled_length(start + length + margin, target_rate, source_rate)
    return aligned_start * source_rate // target_rate, source_stop, start - aligned_start


def select_channels(waveform: Waveform, channel_selector: ChannelSelector) -> Waveform:
    """Apply `channel_selector` to `waveform`. The result keeps the channel axis."""
    channel_count = waveform.shape[1]
    if isinstance(channel_selector, int):
        if channel_selector >= channel_count:
            raise BadSampleError(
                f"channel_selector={channel_selector} is out of range for audio with {channel_count} channel(s). "
                "Channel indices start at 0"
            )
        return waveform[:, channel_selector : channel_selector + 1]
    if channel_selector == "all" or channel_count == 1:
        return waveform
    # Add column by column: NumPy is many times slower at reducing over a short last axis.
    mean = waveform[:, :1] + waveform[:, 1:2]
    for channel in range(2, channel_count):
        mean += waveform[:, channel : channel + 1]
    mean /= channel_count
    return mean


def compute_resampled_length[N: (int, Int64Array)](frame_count: N, source_rate: N | int, target_rate: int) -> N:
    """Return the length after resampling, rounded up so that it is never 0. The sampler and the decoder both use it."""
    return -(-frame_count * target_rate // source_rate)


def resample_waveform(waveform: Waveform, source_rate: int, target_rate: int) -> Waveform:
    """Resample `waveform` to exactly `compute_resampled_length` frames."""
    if source_rate == target_rate:
        return waveform
    padded = _allocate_padded(len(waveform), waveform.shape[1], source_rate, target_rate)
    padded[: len(waveform)] = waveform
    resampled: Waveform = soxr.resample(padded, source_rate, target_rate)
    return resampled[: compute_resampled_length(len(waveform), source_rate, target_rate)]


def _allocate_padded(frame_count: int, channel_count: int, source_rate: int, target_rate: int) -> Waveform:
    """Return `frame_count` uninitialized frames, followed by zeros that make soxr round its output length up."""
    padded = np.empty((frame_count + source_rate // target_rate + 1, channel_count), np.float32)
    padded[frame_count:] = 0
    return padded


def validate_file_size(size_bytes: int) -> None:
    """Raise `BadSampleError` if `size_bytes` exceeds `MAX_FILE_BYTES`."""
    if size_bytes > MAX_FILE_BYTES:
        raise BadSampleError(f"the file has {size_bytes:,} bytes, but the limit is 2 GiB. Split the recording")


def validate_audio_format(sample_rate: int, channel_count: int) -> None:
    """Raise `BadSampleError` if `sample_rate` or `channel_count` is outside the supported range."""
    if not channel_count:  # The FFmpeg decoder takes the channel count from the first frame.
        raise BadSampleError("the audio has no frames")
    if channel_count > MAX_CHANNELS:
        raise BadSampleError(f"the audio has {channel_count:,} channels, but the limit is {MAX_CHANNELS}")
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise BadSampleError(
            f"the sample rate must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE:,} Hz, got {sample_rate:,}"
        )


def validate_finite(waveform: Waveform) -> None:
    """Raise `BadSampleError` if `waveform` contains NaN or infinity."""
    if not np.isfinite(waveform).all():
        raise BadSampleError("the audio contains NaN or infinity")
