"""Decode Ogg Opus (RFC 7845) with libopus.

Stored frame counts and segment offsets depend on this timeline, which is that of libsndfile: the sample rate is the
lowest that covers the header's input rate, and the pre-skip counts from granule position 0.

Decoding at a reduced rate differs from resampling the 48 kHz output. In the speech modes it bypasses libopus's
upsampler, whose phase is not linear, so it is closer to the encoded signal. In the music mode it differs only near the
Nyquist frequency, where a resampler attenuates.
"""

import struct
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from shardio.audio.decoders.base import AudioDecoder, validate_frame_count
from shardio.audio.decoders.libopus import (
    MAX_PACKET_FRAMES,
    ChannelMapping,
    PacketDecoder,
    count_packet_frames,
    merge_packets,
)
from shardio.audio.decoders.ogg import (
    VORBIS_CHANNEL_INDICES,
    Page,
    build_header_page,
    has_contiguous_packets,
    iterate_page_packets,
    iterate_pages,
)
from shardio.audio.types import BytesLike, Waveform
from shardio.errors import BadSampleError

OPUS_SAMPLE_RATES = (8000, 12000, 16000, 24000, 48000)

_GRANULE_RATE = 48000
_HEADER = struct.Struct("<8xBBHIhB")
"""The version, channel count, pre-skip, input rate, output gain and mapping family."""
_HEADER_PACKET_COUNT = 2
_EMPTY_COMMENT_HEADER = b"OpusTags" + bytes(8)
_MAX_VERSION = 15
_GAIN_STEPS_PER_DECIBEL = 256
# The decoder's state converges slowly after the 80 ms that RFC 7845 recommends.
_PREROLL_GRANULES = _GRANULE_RATE // 5
# Below this rate, libopus would downsample speech with a short filter, which aliases more than that of soxr.
_MIN_REDUCED_RATE = 16000


class OpusDecoder(AudioDecoder):
    """Decodes the file `data`, whose `pages` are a single Opus stream. The channels are in WAV order."""

    format = "opus"
    is_lossy = True

    def __init__(self, data: BytesLike, pages: list[Page]) -> None:
        self._data = data
        self._pages = pages
        self._page_packets = iterate_page_packets(data, pages)
        header, first_page, self._first_packets = _read_first_packets(self._page_packets)
        version, self.channel_count, self._pre_skip, self._input_rate, gain, family = _HEADER.unpack_from(header)
        if version > _MAX_VERSION:
            raise BadSampleError(f"the Opus header has the unsupported version {version}")
        self._mapping = _parse_channel_mapping(header[_HEADER.size :], family, self.channel_count)
        self._gain = np.float32(10 ** (gain / _GAIN_STEPS_PER_DECIBEL / 20))
        self.sample_rate = next((rate for rate in OPUS_SAMPLE_RATES if rate >= self._input_rate), _GRANULE_RATE)

        start_position = first_page.granule_position - count_packet_frames(self._first_packets)
        # The granule position of the last page excludes the encoder's padding.
        if start_position < 0 and not first_page.is_last:
            raise BadSampleError("the Opus file is corrupt: its first packet has a negative granule position")
        self._start_position = max(0, start_position)
        end_position = next((page.granule_position for page in reversed(pages) if page.granule_position != -1), 0)
        self._frame_count = self._to_frames(max(0, end_position - self._start_position - self._pre_skip))
        self._next_frame = 0
        self._discard_count = self._to_frames(max(0, self._pre_skip - self._start_position))
        self._unread_frames = np.empty((0, self.channel_count), np.float32)

    def reduce_sample_rate(self, target_rate: int) -> bool:
        is_pre_skip_aligned = self._discard_count * target_rate % self.sample_rate == 0
        is_supported = target_rate in OPUS_SAMPLE_RATES and _MIN_REDUCED_RATE <= target_rate < self.sample_rate
        if not is_pre_skip_aligned or not is_supported:
            return False
        self._frame_count = -(-self._frame_count * target_rate // self.sample_rate)
        self._discard_count = self._discard_count * target_rate // self.sample_rate
        self.sample_rate = target_rate
        return True

    def read(self, out: Waveform) -> int:
        stop = self._discard_count + max(0, min(len(out), self._frame_count - self._next_frame))
        decoded = self._unread_frames
        if len(decoded) < stop:
            buffer = np.empty((stop + MAX_PACKET_FRAMES, self.channel_count), np.float32)
            buffer[: len(decoded)] = decoded
            decoded = buffer[: len(decoded) + self._decoder.decode_packets(self._packets, buffer[len(decoded) :])]
        frames = decoded[self._discard_count : stop]
        np.multiply(frames, self._gain, out[: len(frames)])
        self._unread_frames = decoded[stop:]
        self._discard_count = 0
        self._next_frame += len(frames)
        return len(frames)

    def skip_frames(self, frame_count: int) -> None:
        # An excerpt of a longer stream is decoded from its start, because its stored offset was verified that way.
        page_index = 0 if self._start_position else self._find_seek_page(frame_count)
        if page_index:
            self._page_packets = iterate_page_packets(self._data, self._pages[page_index:])
            self._first_packets = []
            page, _ = next(self._page_packets)  # The next packet starts at the granule position of this page.
            self._next_frame = self._to_frames(page.granule_position) - self._discard_count
            self._discard_count = 0
        super().skip_frames(frame_count - self._next_frame)

    def validate_not_truncated(self, decoded_count: int) -> None:
        validate_frame_count(decoded_count, self._frame_count, tolerance=self.sample_rate // 50)

    def is_regular(self) -> bool:
        """Return whether this decoder reproduces FFmpeg's timeline."""
        if self._start_position or not self._input_rate:  # A rate of 0 means unspecified, and would select 8 kHz.
            return False
        return has_contiguous_packets(self._data, _GRANULE_RATE, self._frame_count * _GRANULE_RATE // self.sample_rate)

    @cached_property
    def _decoder(self) -> PacketDecoder:
        """Created by the first `read`, when the sample rate is final."""
        return PacketDecoder(self.sample_rate, self._mapping)

    @cached_property
    def _packets(self) -> Iterator[bytes]:
        """Created by the first `read`, when the start page is final. Empty packets have no duration."""
        later_packets = chain.from_iterable(packets for _, packets in self._page_packets)
        packets = filter(None, chain(self._first_packets, later_packets))
        return merge_packets(packets) if self._mapping.stream_count == 1 else packets

    def _find_seek_page(self, target_frame: int) -> int:
        """Return the index of the last page that ends after the pre-skip and before the pre-roll, or else 0."""
        max_position = self._pre_skip + target_frame * _GRANULE_RATE // self.sample_rate - _PREROLL_GRANULES
        for page_index in reversed(range(len(self._pages))):
            if self._pre_skip < self._pages[page_index].granule_position <= max_position:
                return page_index
        return 0

    def _to_frames(self, granule_count: int) -> int:
        return granule_count * self.sample_rate // _GRANULE_RATE


def build_minimal_opus_header(data: bytes) -> bytes:
    """Return the header pages of the file `data` without its comments, which may contain cover art."""
    page = next(iterate_pages(data))
    return data[page.offset : page.end_offset] + build_header_page(_EMPTY_COMMENT_HEADER, page)


def _read_first_packets(page_packets: Iterator[tuple[Page, list[bytes]]]) -> tuple[bytes, Page, list[bytes]]:
    """Return the identification header, and the first page on which an audio packet ends with those packets."""
    packets: list[bytes] = []
    for page, completed_packets in page_packets:
        packets += completed_packets
        if len(packets) > _HEADER_PACKET_COUNT and len(packets[0]) >= _HEADER.size:
            return packets[0], page, packets[_HEADER_PACKET_COUNT:]
    raise BadSampleError("the Opus file is truncated or corrupt: it has no complete header and audio packet")


def _parse_channel_mapping(table: bytes, family: int, channel_count: int) -> ChannelMapping:
    """Parse the channel mapping `table`. `family` is 0 (mono or stereo), 1 (surround), 2 (ambisonics) or 255."""
    if family == 0 and channel_count in (1, 2):
        return ChannelMapping(1, channel_count - 1, bytes(range(channel_count)))
    indices = table[2 : 2 + channel_count]
    if family not in (1, 2, 255) or not 0 < channel_count == len(indices):
        raise BadSampleError(
            f"the Opus header is corrupt or unsupported: it has {channel_count} channel(s) in mapping family {family}"
        )
    if family == 1 and channel_count in VORBIS_CHANNEL_INDICES:
        indices = bytes(indices[index] for index in VORBIS_CHANNEL_INDICES[channel_count])
    return ChannelMapping(table[0], table[1], indices)
