"""Convert input audio to the audio that is stored. Only the properties that a `Conversion` sets are changed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np

from shardio.audio.arrays import to_numpy
from shardio.audio.decode import (
    MAX_SAMPLE_RATE,
    MIN_SAMPLE_RATE,
    AudioInfo,
    ChannelSelector,
    decode_audio,
    probe_audio,
    resample_waveform,
    select_channels,
    validate_audio_format,
    validate_finite,
)
from shardio.audio.decoders.opus import OPUS_SAMPLE_RATES
from shardio.audio.decoders.wav import WAV_SIGNATURE, fix_wav_sizes
from shardio.audio.encode import (
    FLOAT_BIT_DEPTH,
    MAX_COMPRESSED_CHANNELS,
    Codec,
    compute_clipping_gain,
    encode_audio,
    find_lossless_bit_depth,
)
from shardio.audio.types import Waveform
from shardio.errors import BadSampleError
from shardio.validation import Bounds, raise_invalid_value, validate_fields

SampleRate = Annotated[int, Bounds(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)]

_BIT_DEPTHS_BY_CODEC = {"wav": (16, 24, FLOAT_BIT_DEPTH, None), "flac": (16, 24, None), "opus": (None,)}


class StoredAudio(NamedTuple):
    """An audio file as it is written to a shard.

    Attributes:
        data: The encoded file.
        info: The result of decoding `data`.
        gain: Audio that would clip is divided by this factor before it is encoded, and multiplied by it when read.
    """

    data: bytes
    info: AudioInfo
    gain: float = 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Conversion:
    """The properties of the stored audio. The defaults keep those of the input.

    Attributes:
        codec: The output codec. If it is None and the audio must be re-encoded, a lossless codec is chosen.
        sample_rate: The output sample rate in Hz.
        channel_selector: A channel index, "average" or "all".
        bit_depth: 16, 24, or 32 for float32. FLAC has no 32, and Opus has no bit depth.

    Raises:
        SettingsError: If an attribute is invalid, or `codec` does not support it.
    """

    codec: Codec | None = None
    sample_rate: SampleRate | None = None
    channel_selector: ChannelSelector = "all"
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        validate_fields(self, prefix="")  # Users pass these as keywords of `Writer` and `pack`.
        bit_depths = _BIT_DEPTHS_BY_CODEC[self.codec or "wav"]
        if self.bit_depth not in bit_depths:
            expected = " or ".join(map(str, bit_depths))
            raise_invalid_value("bit_depth", self.bit_depth, f"{expected} with codec={self.codec!r}")
        if self.codec == "opus" and self.sample_rate not in (None, *OPUS_SAMPLE_RATES):
            raise_invalid_value("sample_rate", self.sample_rate, f"one of {OPUS_SAMPLE_RATES} with codec='opus'")

    @property
    def is_default(self) -> bool:
        """Whether no conversion is requested."""
        return not (self.codec or self.sample_rate or self.bit_depth) and self.channel_selector == "all"

    def is_passthrough(self, info: AudioInfo) -> bool:
        """Return whether a file with `info` can be stored without re-encoding."""
        selects_only_channel = info.channel_count == 1 and self.channel_selector in ("average", 0)
        return (
            self.codec in (None, info.format)
            and self.sample_rate in (None, info.sample_rate)
            and (self.channel_selector == "all" or selects_only_channel)
            and self.bit_depth is None
        )


class Recording:
    """An input audio file, whose waveform is decoded once for any number of segments.

    Args:
        data: The encoded file, or a function that reads it. With `decoded`, the function is called only if the
            encoded bytes are needed.
        conversion: The conversion that `to_stored_audio` applies.
        decoded: The result of `decode_audio`, if the caller already has it.

    Raises:
        BadSampleError: If the file is invalid.
    """

    def __init__(
        self,
        data: bytes | Callable[[], bytes],
        conversion: Conversion,
        decoded: tuple[Waveform, AudioInfo] | None = None,
    ) -> None:
        self._data_or_reader = data
        self._conversion = conversion
        if decoded is None and conversion.is_default:
            self.info = probe_audio(self.data)  # The waveform is probably not needed, so do not keep it in memory.
        else:
            self.waveform, self.info = decoded or decode_audio(self.data)

    @cached_property
    def data(self) -> bytes:
        """The encoded input file."""
        return self._data_or_reader() if callable(self._data_or_reader) else self._data_or_reader

    @cached_property
    def waveform(self) -> Waveform:
        """The decoded input file."""
        return decode_audio(self.data)[0]

    def to_stored_audio(self, segment: slice | None = None, channels: list[int] | None = None) -> StoredAudio:
        """Convert the frames `segment` of `channels`. Both default to all, which may avoid re-encoding."""
        if segment is None and channels is None and self._conversion.is_passthrough(self.info):
            data = fix_wav_sizes(self.data) if WAV_SIGNATURE.match(self.data) else self.data
            return StoredAudio(data, self.info)
        waveform = self.waveform[segment or slice(None), channels or slice(None)]
        # A lossy file has no bit depth, and 16 bits exceed the precision that its encoder kept.
        bit_depth = 16 if self.info.is_lossy or self.info.is_int16 else find_lossless_bit_depth(waveform)
        is_wav = self.info.format == "wav"
        return _convert_waveform(waveform, self.info.sample_rate, bit_depth, self._conversion, prefer_wav=is_wav)


def encode_audio_array(array: Any, sample_rate: int, conversion: Conversion) -> StoredAudio:
    """Convert and encode an int16 or float array or tensor. If it has two axes, the shorter one is the channel axis.

    Raises:
        BadSampleError: If the dtype, the shape, a value or `sample_rate` is invalid.
    """
    array = to_numpy(array)
    is_int16 = array.dtype == np.int16
    if not is_int16 and array.dtype.kind != "f":
        raise BadSampleError(f"an audio array must be int16 or float, got {array.dtype}")
    if array.ndim not in (1, 2) or not array.size:
        raise BadSampleError(f"an audio array must have frames and one or two axes, got shape {array.shape}")
    array = array.reshape(len(array), -1)
    if array.shape[0] < array.shape[1]:
        array = array.T
    waveform = array.astype(np.float32)
    if is_int16:
        waveform /= 2**15
    validate_audio_format(sample_rate, waveform.shape[1])
    validate_finite(waveform)
    bit_depth = 16 if is_int16 else find_lossless_bit_depth(waveform)
    return _convert_waveform(waveform, sample_rate, bit_depth, conversion, prefer_wav=False)


def _convert_waveform(
    waveform: Waveform, source_rate: int, source_bit_depth: int, conversion: Conversion, *, prefer_wav: bool
) -> StoredAudio:
    waveform = select_channels(waveform, conversion.channel_selector)
    bit_depth = conversion.bit_depth or source_bit_depth
    sample_rate = conversion.sample_rate or source_rate
    requires_wav = bit_depth == FLOAT_BIT_DEPTH or waveform.shape[1] > MAX_COMPRESSED_CHANNELS
    codec = conversion.codec or ("wav" if prefer_wav or requires_wav else "flac")
    if codec != "wav":
        bit_depth = min(bit_depth, 24)
    if codec == "opus":
        sample_rate = min((rate for rate in OPUS_SAMPLE_RATES if rate >= sample_rate), default=OPUS_SAMPLE_RATES[-1])

    waveform = resample_waveform(waveform, source_rate, sample_rate)
    gain = compute_clipping_gain(waveform, bit_depth)
    if gain != 1:
        waveform = waveform / np.float32(gain)
    data = encode_audio(waveform, sample_rate, codec, bit_depth)
    # The index must describe what a decoder produces, so the output is probed like any other file.
    return StoredAudio(data, probe_audio(data), gain)
