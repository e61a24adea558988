"""Decode FLAC with miniaudio, which is nearly twice as fast as libsndfile and supports every bit depth."""

import re
import sys
from contextlib import closing
from itertools import pairwise

from miniaudio import ffi, lib

from shardio.audio.decoders.base import AudioDecoder
from shardio.audio.types import BytesLike, Waveform
from shardio.errors import BadSampleError

_FFMPEG_VENDOR_STRING = re.compile(rb"\0\0\0(?:Lavf|ffmpeg)")
_READERS_BY_ITEM_SIZE = {
    2: (lib.ma_dr_flac_read_pcm_frames_s16, ffi.typeof("short[]")),
    4: (lib.ma_dr_flac_read_pcm_frames_f32, ffi.typeof("float[]")),
}


class FlacDecoder(AudioDecoder):
    """Decodes a native FLAC file, and seeks to any frame if its header has the frame count."""

    format = "flac"

    def __init__(self, data: BytesLike) -> None:
        self._data = data
        self._buffer = ffi.from_buffer(data)  # The C decoder reads this memory, so it must stay referenced.
        self._handle = lib.ma_dr_flac_open_memory(self._buffer, len(data), ffi.NULL)
        if not self._handle:
            raise BadSampleError("the FLAC header is truncated or corrupt")
        # STREAMINFO bit fields: sample rate (20), channels - 1 (3), bit depth - 1 (5), frame count (36, 0 if unknown).
        bit_fields = data[20]
        self.sample_rate = data[18] << 12 | data[19] << 4 | bit_fields >> 4
        self.channel_count = (bit_fields >> 1 & 0b111) + 1
        self.is_int16 = not bit_fields & 1

    @property
    def _declared_frame_count(self) -> int:
        return int.from_bytes(self._data[21:26]) & (2**36 - 1)

    def read(self, out: Waveform) -> int:
        read_frames, array_type = _READERS_BY_ITEM_SIZE[out.itemsize]
        frame_count: int = read_frames(self._handle, out.size // self.channel_count, ffi.from_buffer(array_type, out))
        return frame_count

    def count_frames(self, max_frames: int = sys.maxsize) -> int:
        # Without an output buffer, miniaudio still decodes each packet and verifies its CRC, but converts nothing.
        frame_count = 0
        while decoded_count := lib.ma_dr_flac_read_pcm_frames_s16(self._handle, max_frames - frame_count, ffi.NULL):
            frame_count += decoded_count
        return frame_count

    def skip_frames(self, frame_count: int) -> None:
        if not self._declared_frame_count:  # miniaudio does not seek past the declared length.
            super().skip_frames(frame_count)
        elif not lib.ma_dr_flac_seek_to_pcm_frame(self._handle, frame_count):
            raise BadSampleError(f"the FLAC file is truncated or corrupt: seeking to frame {frame_count:,} failed")

    def validate_not_truncated(self, decoded_count: int) -> None:
        if self._declared_frame_count in (0, decoded_count):
            return
        # `ffmpeg -c copy` keeps the frame count and the packet numbers of its first input, so a seek would be wrong.
        self.is_sequential = True
        is_truncated = decoded_count < self._declared_frame_count and not _FFMPEG_VENDOR_STRING.search(self._data)
        if is_truncated or not _has_only_complete_packets(self._data, decoded_count):
            raise BadSampleError(
                f"the FLAC file is truncated or corrupt: decoded {decoded_count:,} frames, "
                f"but its header declares {self._declared_frame_count:,}"
            )

    def close(self) -> None:
        lib.ma_dr_flac_close(self._handle)


def _has_only_complete_packets(data: BytesLike, decoded_count: int) -> bool:
    """Return whether no packet is missing between two others, and FFmpeg also decodes `decoded_count` frames.

    miniaudio drops a packet that is incomplete or has an incorrect CRC, whereas FFmpeg counts it.
    """
    from shardio.audio.decoders.ffmpeg import FFmpegDecoder, read_packet_timings  # Slow to import.

    with closing(FFmpegDecoder(data, fill_gaps=True)) as decoder:
        packets = read_packet_timings(data, "flac", decoder.sample_rate)
        has_gap = any(second.start_frame > first.stop_frame for first, second in pairwise(packets))
        return not has_gap and decoder.count_frames() == decoded_count


def build_minimal_flac_header(data: BytesLike) -> bytes:
    """Return a header that makes any range of packets of the FLAC file `data` decodable.

    It has only STREAMINFO, marked as the last metadata block, with the frame count and the MD5 set to 0: unknown.
    """
    # The frame count occupies the low 4 bits of byte 21 and the next 4 bytes. The MD5 occupies the following 16.
    return b"fLaC\x80" + bytes(data[5:21]) + bytes([data[21] & 0xF0]) + bytes(20)
