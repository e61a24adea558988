"""Decode MP3 with miniaudio. libsndfile estimates the length of a file without a Xing header, and stops there."""

import re
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

from miniaudio import ffi, lib

from shardio.audio.decoders.base import AudioDecoder, find_id3_end
from shardio.audio.types import BytesLike, Waveform
from shardio.errors import BadSampleError

MP3_SYNC_WORD = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
"""The first two bytes of an MPEG Layer III packet."""

_HEADER_BYTES = 4
_MPEG1_KILOBIT_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBIT_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_SAMPLE_RATES = (44100, 48000, 32000, 0)
_NO_CRC_FLAG = 0x01

_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](?P<packet_count>....)", re.DOTALL)
# FFmpeg trims the encoder's delay and padding only for these encoders, whereas miniaudio does so for any.
_LAME_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0\x0f.{112}(?:LAME|Lavf|Lavc)", re.DOTALL)
_ANY_INFO_HEADER = re.compile(rb"Xing|Info|VBRI")
_INFO_SEARCH_BYTES = 64
_LAME_SEARCH_BYTES = 160
_MAX_MISSING_PACKETS = 2


class _PacketFormat(NamedTuple):
    sample_rate: int
    is_mono: bool


class Mp3Decoder(AudioDecoder):
    """Decodes an MP3 file from its start. It does not seek."""

    format = "mp3"
    is_lossy = True

    def __init__(self, data: BytesLike) -> None:
        self._buffer = ffi.from_buffer(data)  # The C decoder reads this memory, so it must stay referenced.
        self._handle = ffi.new("ma_dr_mp3 *")
        if not lib.ma_dr_mp3_init_memory(self._handle, self._buffer, len(data), ffi.NULL):
            raise BadSampleError("the MP3 file is truncated or corrupt: it contains no complete packet")
        self.sample_rate = self._handle.sampleRate
        self.channel_count = self._handle.channels

    def read(self, out: Waveform) -> int:
        max_frames = out.size // self.channel_count
        return int(lib.ma_dr_mp3_read_pcm_frames_f32(self._handle, max_frames, ffi.from_buffer("float[]", out)))

    def count_packets(self) -> int:
        """Return the number of audio packets that `read` decodes. It drops those whose bit reservoir is missing."""
        return int(lib.ma_dr_mp3_get_mp3_frame_count(self._handle))

    def validate_not_truncated(self, decoded_count: int) -> None:
        """`is_regular_mp3` has already validated the packet count."""

    def close(self) -> None:
        lib.ma_dr_mp3_uninit(self._handle)


def is_regular_mp3(data: bytes) -> bool:
    """Return whether `Mp3Decoder` reproduces FFmpeg's timeline for `data`, which starts with its first packet.

    Raises:
        BadSampleError: If the file has fewer packets than its Xing header declares.
    """
    xing_header = _XING_HEADER.search(data, 0, _INFO_SEARCH_BYTES)
    declared_count = int.from_bytes(xing_header["packet_count"], "big") if xing_header else 0
    with closing(Mp3Decoder(data)) as decoder:
        decodable_count = decoder.count_packets()
    is_free_format = not _parse_packet_header(data[:_HEADER_BYTES])  # FFmpeg does not support it.
    packet_count, formats = (decodable_count, set()) if is_free_format else _scan_packets(data)
    if packet_count < declared_count - _MAX_MISSING_PACKETS:
        raise BadSampleError(
            f"the MP3 file is truncated or corrupt: it has {packet_count:,} of {declared_count:,} packets"
        )
    if is_free_format:
        return True
    if len(formats) > 1:
        return False
    if not _ANY_INFO_HEADER.search(data, 0, _INFO_SEARCH_BYTES):
        return decodable_count == packet_count
    has_lame_header = bool(data[1] & _NO_CRC_FLAG and _LAME_HEADER.search(data, 0, _LAME_SEARCH_BYTES))
    return has_lame_header and decodable_count == declared_count == packet_count - 1  # One packet is the header.


def _scan_packets(data: bytes) -> tuple[int, set[_PacketFormat | None]]:
    """Return the number of packets and their distinct formats. None represents other bytes between two packets."""
    packet_count = 0
    formats: set[_PacketFormat | None] = set()
    offset = 0
    end_offset = 0
    while offset < len(data):
        if header := _parse_packet_header(data[offset : offset + _HEADER_BYTES]):
            size, packet_format = header
            formats.add(packet_format if offset == end_offset else None)
            packet_count += 1
            offset = end_offset = offset + size
        elif data.startswith(b"APETAGEX", offset):
            break
        else:
            match = MP3_SYNC_WORD.search(data, offset + max(1, find_id3_end(memoryview(data)[offset:])))
            offset = match.start() if match else len(data)
    return packet_count, formats


@lru_cache(1024)
def _parse_packet_header(header: bytes) -> tuple[int, _PacketFormat] | None:
    """Return the packet's size in bytes and its format, or None if `header` is invalid or has no bit rate."""
    if len(header) < _HEADER_BYTES or not MP3_SYNC_WORD.match(header):
        return None
    version = (header[1] >> 3) & 0b11  # 3 is MPEG-1, 2 is MPEG-2 and 0 is MPEG-2.5.
    is_mpeg1 = version == 3
    bit_rate = 1000 * (_MPEG1_KILOBIT_RATES if is_mpeg1 else _MPEG2_KILOBIT_RATES)[header[2] >> 4]
    sample_rate = _MPEG1_SAMPLE_RATES[(header[2] >> 2) & 0b11] // (4 - version)
    if not bit_rate or not sample_rate:
        return None
    frame_count = 1152 if is_mpeg1 else 576
    padding_size = (header[2] >> 1) & 1
    return frame_count * bit_rate // (8 * sample_rate) + padding_size, _PacketFormat(
        sample_rate, header[3] >> 6 == 0b11
    )
