"""Find the small byte range of a long recording from which a segment can be decoded.

An index of external files stores this range, so that reading a segment does not fetch its complete recording. Candidate
ranges are derived from the container's packet positions, and each is verified by decoding it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardio.audio.convert import Recording
from shardio.audio.decoders.base import AudioDecoder, find_id3_end
from shardio.audio.decoders.detect import open_decoder
from shardio.audio.decoders.flac import build_minimal_flac_header
from shardio.audio.decoders.opus import build_minimal_opus_header
from shardio.audio.decoders.wav import find_wav_segment_range
from shardio.errors import BadSampleError

# A lossy decoder depends on earlier packets, so it starts early: by the shortest pre-roll that reproduces the segment.
_PREROLL_SECONDS = {"flac": [0.0], "mp3": [0.15, 0.5, 2], "opus": [0.1, 1], "ogg": [0.1, 1]}
_MAX_LOSSY_ERROR = 2**-15
# After any seek, the speech mode of Opus may never again round exactly as it does when decoding from the start.
_MAX_OPUS_RELATIVE_ERROR_POWER = 1e-4
_MAX_HEADER_BYTES = 8192


class SegmentRange(NamedTuple):
    """`header + file[offset : offset + size]` is an audio file in which the segment starts at `start_frame`."""

    header: bytes
    offset: int
    size: int
    start_frame: int


class _SeekTable(NamedTuple):
    """The byte offsets at which a file can be split, including its end, and the frame index at each."""

    offsets: list[int]
    frames: list[int]


class SegmentRangeFinder:
    """Finds the byte ranges of the segments of one `recording`, which it demuxes at most once."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def find_range(self, segment: slice) -> SegmentRange:
        """Return a range that is verified to reproduce the frames `segment`, or else the complete file."""
        with suppress(BadSampleError):
            for candidate in self._iterate_candidates(segment):
                is_storable = len(candidate.header) <= _MAX_HEADER_BYTES and candidate.start_frame >= 0
                if is_storable and self._is_decoded_correctly(candidate, segment):
                    return candidate
        return SegmentRange(b"", 0, len(self._recording.data), segment.start)

    def _iterate_candidates(self, segment: slice) -> Iterator[SegmentRange]:
        """Yield candidate ranges, smallest first."""
        info = self._recording.info
        if info.format == "wav":
            header, offset, size = find_wav_segment_range(self._recording.data, segment)
            yield SegmentRange(header, offset, size, 0)
        for preroll_seconds in _PREROLL_SECONDS.get(info.format, ()):
            offsets, frames = self._seek_table
            if len(offsets) < 2:
                return
            start_index = max(0, bisect_right(frames, segment.start - preroll_seconds * info.sample_rate) - 1)
            stop_index = min(bisect_left(frames, segment.stop), len(frames) - 1)
            if start_index == 0 and info.is_lossy:
                # Include the file's own header, which specifies the encoder delay to drop.
                yield SegmentRange(b"", 0, offsets[stop_index], segment.start)
                return
            candidate = SegmentRange(
                header=self._build_header(first_packet_offset=offsets[0]),
                offset=offsets[start_index],
                size=offsets[stop_index] - offsets[start_index],
                start_frame=segment.start - frames[start_index],
            )
            if info.format != "mp3":
                yield candidate
            if info.is_lossy:
                # The decoder may drop the first packets, so also locate the segment relative to the range's end.
                frames_to_end = frames[stop_index] - segment.start
                yield candidate._replace(start_frame=self._count_frames(candidate) - frames_to_end)

    @cached_property
    def _seek_table(self) -> _SeekTable:
        """Empty if FFmpeg cannot demux the file."""
        from shardio.audio.decoders import ffmpeg  # Slow to import.

        data = self._recording.data
        info = self._recording.info
        packets = ffmpeg.read_packet_timings(data, "ogg" if info.format == "opus" else info.format, info.sample_rate)
        if not packets:
            return _SeekTable([], [])
        max_jitter_frames = ffmpeg.MAX_TIMESTAMP_JITTER_SECONDS * info.sample_rate
        offsets: list[int] = []
        frames: list[int] = []
        frame = packets[0].start_frame
        for packet in packets:
            # As in the decoder, a packet follows the previous one unless its timestamp shows a gap.
            if not info.is_sequential or packet.start_frame - frame > max_jitter_frames:
                frame = packet.start_frame
            # All packets of an Ogg page have the page's offset. Keep only the first.
            previous_offset = offsets[-1] if offsets else -1
            if packet.offset is not None and packet.offset > previous_offset:
                offsets.append(packet.offset)
                frames.append(frame)
            frame += packet.stop_frame - packet.start_frame
        return _SeekTable([*offsets, len(data)], [*frames, frame])

    def _build_header(self, first_packet_offset: int) -> bytes:
        """Return the bytes that a decoder needs before any packet."""
        data = self._recording.data
        match self._recording.info.format:
            case "flac":
                return build_minimal_flac_header(memoryview(data)[find_id3_end(data) :])
            case "mp3":
                return b""
            case "opus" if first_packet_offset > _MAX_HEADER_BYTES:
                return build_minimal_opus_header(data)
            case _:
                return data[:first_packet_offset]

    def _build_file(self, candidate: SegmentRange) -> bytes:
        return candidate.header + self._recording.data[candidate.offset : candidate.offset + candidate.size]

    def _open_decoder(self, candidate: SegmentRange) -> closing[AudioDecoder]:
        return closing(open_decoder(self._build_file(candidate), self._recording.info.is_sequential))

    def _count_frames(self, candidate: SegmentRange) -> int:
        with self._open_decoder(candidate) as decoder:
            return decoder.count_frames()

    def _is_decoded_correctly(self, candidate: SegmentRange, segment: slice) -> bool:
        """Decode `candidate` as a reader does, and compare it with `segment` of the complete waveform."""
        info = self._recording.info
        expected = self._recording.waveform[segment]
        actual = np.empty(expected.shape, np.float32)
        try:
            with self._open_decoder(candidate) as decoder:
                if (decoder.sample_rate, decoder.channel_count) != (info.sample_rate, info.channel_count):
                    return False
                if candidate.start_frame:
                    decoder.skip_frames(candidate.start_frame)
                if decoder.read(actual) < len(expected):
                    return False
        except BadSampleError:
            return False
        error = np.subtract(actual, expected, out=actual)
        if info.format == "opus" and np.vdot(error, error) <= _MAX_OPUS_RELATIVE_ERROR_POWER * np.vdot(
            expected, expected
        ):
            return True
        max_error = _MAX_LOSSY_ERROR if info.is_lossy else 0
        return bool(np.abs(error).max() <= max_error)
