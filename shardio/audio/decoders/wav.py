"""Parse and decode WAV. Linear PCM and float need only a type conversion; libsndfile decodes the other encodings."""

import re
import struct

from miniaudio import ffi, lib

from shardio.audio.decoders.base import AudioDecoder
from shardio.audio.decoders.sndfile import SndfileDecoder
from shardio.audio.types import BytesLike, Waveform
from shardio.errors import BadSampleError

WAV_SIGNATURE = re.compile(rb"RIFF....WAVE", re.DOTALL)

_CHUNK_HEADER = struct.Struct("<4sI")
"""The chunk's id and the size of its body."""
_CHUNK_SIZE = struct.Struct("<I")
_FORMAT_CHUNK = struct.Struct("<HHI4xHH")
"""The format tag, channel count, sample rate, bytes per frame and bit depth."""
_RIFF_HEADER_BYTES = 12

_PCM_TAG = 1
_FLOAT_TAG = 3
_EXTENSIBLE_TAG = 0xFFFE
_UNCOMPRESSED_TAGS = {_PCM_TAG, _FLOAT_TAG, 0x06, 0x07}  # With A-law and µ-law.
_SNDFILE_TAGS = {0x02, 0x11, 0x31, 0x38, 0x40}  # Microsoft and IMA ADPCM, GSM, NMS ADPCM and G.721.
_MINIAUDIO_FORMATS = {
    (_PCM_TAG, 16): lib.ma_format_s16,
    (_PCM_TAG, 24): lib.ma_format_s24,
    (_PCM_TAG, 32): lib.ma_format_s32,
    (_FLOAT_TAG, 32): lib.ma_format_f32,
}
_BYTES_PER_VALUE = {pcm_format: bit_depth // 8 for (_, bit_depth), pcm_format in _MINIAUDIO_FORMATS.items()}
# A program that writes to a pipe cannot seek back to fill in the size. It declares about 2 GiB, about 4 GiB, or 0.
_MIN_PLACEHOLDER_SIZE = 0x7FF00000


def open_wav(data: BytesLike) -> AudioDecoder:
    """Return the fastest decoder that supports the encoding of the WAV file `data`."""
    format_offset, audio_offset, audio_size = _find_chunks(data)
    format_tag, channel_count, sample_rate, frame_size, bit_depth = _FORMAT_CHUNK.unpack_from(data, format_offset)
    if format_tag == _EXTENSIBLE_TAG:
        format_tag = _read_subformat_tag(data, format_offset)
    # Some recorders declare 24 bits and store 32. libsndfile handles such inconsistent headers.
    is_consistent = channel_count > 0 and 8 * frame_size == bit_depth * channel_count
    if is_consistent and (format_tag, bit_depth) in _MINIAUDIO_FORMATS:
        pcm_format = _MINIAUDIO_FORMATS[format_tag, bit_depth]
        return _PcmWavDecoder(data, audio_offset, audio_size, pcm_format, channel_count, sample_rate)
    return _SndfileWavDecoder(fix_wav_sizes(data), "wav")


def is_regular_wav(data: BytesLike) -> bool:
    """Return whether `open_wav` should decode the encoding of the WAV file `data`, rather than FFmpeg."""
    format_offset, _, _ = _find_chunks(data)
    format_tag, *_ = _FORMAT_CHUNK.unpack_from(data, format_offset)
    if format_tag == _EXTENSIBLE_TAG:
        return _read_subformat_tag(data, format_offset) in _UNCOMPRESSED_TAGS
    return format_tag in _UNCOMPRESSED_TAGS or format_tag in _SNDFILE_TAGS


def fix_wav_sizes[B: BytesLike](data: B) -> B | bytes:
    """Replace the placeholder sizes of a WAV file that was written to a pipe. Other files are returned unchanged."""
    _, audio_offset, audio_size = _find_chunks(data)
    size_offset = audio_offset - _CHUNK_SIZE.size
    [declared_size] = _CHUNK_SIZE.unpack_from(data, size_offset)
    if declared_size == audio_size:
        return data
    riff_header = _CHUNK_HEADER.pack(b"RIFF", len(data) - _CHUNK_HEADER.size)
    other_chunks = data[_CHUNK_HEADER.size : size_offset]
    return b"".join([riff_header, other_chunks, _CHUNK_SIZE.pack(audio_size), data[audio_offset:]])


def find_wav_segment_range(data: BytesLike, segment: slice) -> tuple[bytes, int, int]:
    """Return a header, and the offset and size of the bytes that follow it in a WAV file of the frames `segment`.

    The result is correct only for encodings with a constant frame size, so the caller must verify it.
    """
    format_offset, audio_offset, _ = _find_chunks(data)
    [format_size] = _CHUNK_SIZE.unpack_from(data, format_offset - _CHUNK_SIZE.size)
    _, _, _, frame_size, _ = _FORMAT_CHUNK.unpack_from(data, format_offset)
    segment_size = (segment.stop - segment.start) * frame_size
    format_chunk = data[format_offset - _CHUNK_HEADER.size : format_offset + format_size + format_size % 2]
    riff_body = b"".join([b"WAVE", format_chunk, _CHUNK_HEADER.pack(b"data", segment_size % 2**32)])
    header = _CHUNK_HEADER.pack(b"RIFF", (len(riff_body) + segment_size) % 2**32) + riff_body
    return header, audio_offset + segment.start * frame_size, segment_size


def _find_chunks(data: BytesLike) -> tuple[int, int, int]:
    """Return the offset of the format chunk's body, and the offset and size of the data chunk's body."""
    offset = _RIFF_HEADER_BYTES
    format_offset = 0
    while offset + _CHUNK_HEADER.size <= len(data):
        chunk_id, size = _CHUNK_HEADER.unpack_from(data, offset)
        offset += _CHUNK_HEADER.size
        if chunk_id == b"fmt " and size >= _FORMAT_CHUNK.size:
            format_offset = offset
        elif chunk_id == b"data" and format_offset:
            available_size = len(data) - offset
            if size > max(available_size, _MIN_PLACEHOLDER_SIZE) or (size == 0 and not _has_correct_riff_size(data)):
                size = available_size
            if size > available_size:
                raise BadSampleError(f"the WAV file is truncated: it has {available_size:,} of {size:,} bytes of audio")
            return format_offset, offset, size
        offset += size + size % 2  # Chunks are padded to an even size.
    raise BadSampleError("the WAV header is truncated or corrupt: it has no 'fmt ' chunk followed by a 'data' chunk")


def _read_subformat_tag(data: BytesLike, format_offset: int) -> int:
    """Return the actual format tag of an extensible WAV file, which is the start of the subformat GUID."""
    return int.from_bytes(data[format_offset + 24 : format_offset + 26], "little")


def _has_correct_riff_size(data: BytesLike) -> bool:
    """Distinguishes an empty data chunk from a placeholder size of 0."""
    riff_size: int = _CHUNK_HEADER.unpack_from(data)[1]
    return riff_size == len(data) - _CHUNK_HEADER.size


class _PcmWavDecoder(AudioDecoder):
    format = "wav"

    def __init__(
        self, data: BytesLike, audio_offset: int, audio_size: int, pcm_format: int, channel_count: int, sample_rate: int
    ) -> None:
        self.channel_count = channel_count
        self.sample_rate = sample_rate
        self.is_int16 = pcm_format == lib.ma_format_s16
        self._pcm_format = pcm_format
        self._frame_size = _BYTES_PER_VALUE[pcm_format] * channel_count
        self._buffer = ffi.from_buffer(data)
        self._offset = audio_offset
        self._end_offset = audio_offset + audio_size

    def read(self, out: Waveform) -> int:
        frame_count = min(out.size // self.channel_count, (self._end_offset - self._offset) // self._frame_size)
        out_format = lib.ma_format_s16 if out.itemsize == 2 else lib.ma_format_f32
        source = self._buffer + self._offset
        value_count = frame_count * self.channel_count
        lib.ma_pcm_convert(
            ffi.from_buffer(out), out_format, source, self._pcm_format, value_count, lib.ma_dither_mode_none
        )
        self._offset += frame_count * self._frame_size
        return frame_count

    def skip_frames(self, frame_count: int) -> None:
        self._offset = min(self._offset + frame_count * self._frame_size, self._end_offset)

    def validate_not_truncated(self, decoded_count: int) -> None:
        """`open_wav` has already validated the size."""


class _SndfileWavDecoder(SndfileDecoder):
    def validate_not_truncated(self, decoded_count: int) -> None:
        """`open_wav` has already validated the size."""
