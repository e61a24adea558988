"""Decode with the FFmpeg that PyAV bundles. Its output is the reference that the faster decoders must reproduce."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, groupby
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from shardio.audio.decoders.base import AudioDecoder, MemoryFile, validate_frame_count
from shardio.audio.types import BytesLike, Waveform
from shardio.errors import BadSampleError

MAX_TIMESTAMP_JITTER_SECONDS = 0.1
"""Audio that lags its timestamps by more has a gap. FFmpeg's `aresample=async=1` has the same threshold."""

_MAX_GAP_SECONDS = 600
# In a format that allows discontinuities, the ffmpeg program treats a larger jump as a new time origin.
_DISCONTINUITY_SECONDS = 10
_EXTENSIONS_BY_DEMUXER = {"mov": "m4a", "matroska": "webm", "asf": "wma", "nistsphere": "sph"}
# For other containers, FFmpeg only estimates the duration from the bit rate.
_FORMATS_WITH_DECLARED_DURATION = {"m4a", "webm", "wma", "wv", "sph", "ape", "tta"}
# Without this, a playlist would make FFmpeg open the files and URLs that it lists.
_OPEN_OPTIONS = {"protocol_whitelist": "none"}
_MAX_BLOCK_OVERHEAD_BYTES = 512
_MIN_SEEK_SECONDS = 10
_CHUNK_FRAMES = 2**15


class PacketTiming(NamedTuple):
    """A packet's byte offset, if it is known, and the timestamps of its start and end in frames."""

    offset: int | None
    start_frame: int
    stop_frame: int


class FFmpegDecoder(AudioDecoder):
    """Decodes the first audio stream of any container. `sample_rate` and `channel_count` are 0 if it has no frames.

    If the stream's sample rate or channels change, the later audio is converted to those of the first packet.

    Args:
        data: The encoded file.
        fill_gaps: Whether to insert silence where the timestamps skip ahead.
        is_mp3: Whether `data` is known to be MP3. FFmpeg's own detection needs more packets than a short clip has.
    """

    _unread_frames: Waveform

    def __init__(self, data: BytesLike, *, fill_gaps: bool = False, is_mp3: bool = False) -> None:
        self._container = _open_container(data, "mp3" if is_mp3 else None)
        demuxer = self._container.format.name.partition(",")[0]
        self.format = _EXTENSIONS_BY_DEMUXER.get(demuxer, demuxer)
        audio_streams = self._container.streams.audio
        if not audio_streams or audio_streams[0].codec_context is None:
            self.close()
            raise BadSampleError(f"the {self.format} file has no audio stream with a supported codec")
        self._stream = audio_streams[0]
        codec = self._stream.codec_context.codec
        if (self.format, codec.name) == ("ogg", "opus"):
            self.format = "opus"
        self.is_lossy = codec.lossy
        self._fill_gaps = fill_gaps
        self._is_mp3 = is_mp3
        self._has_skipped_bytes = False
        # A header can have the wrong rate and channel count (HE-AAC), so the first decoded packet sets both.
        self.sample_rate = 0
        self.channel_count = 0
        self._start_decoding()
        # An exact seek needs timestamps in frames. Those of WebM are rounded to milliseconds.
        self._can_seek = self.format == "m4a" and self._stream.time_base == Fraction(1, self.sample_rate or 1)
        self.is_sequential = not self._can_seek

    def read(self, out: Waveform) -> int:
        decoded_count = 0
        while decoded_count < len(out):
            if not len(self._unread_frames):
                chunk = next(self._chunks, None)
                if chunk is None:
                    break
                self._unread_frames = chunk
            frames, self._unread_frames = np.split(self._unread_frames, [len(out) - decoded_count])
            out[decoded_count : decoded_count + len(frames)] = frames
            decoded_count += len(frames)
        return decoded_count

    def skip_frames(self, frame_count: int) -> None:
        is_far = frame_count > _MIN_SEEK_SECONDS * self.sample_rate
        if is_far and self._can_seek and not self._fill_gaps and self._first_pts is not None:
            target_pts = self._first_pts + frame_count
            preroll_frames = self.sample_rate // 4  # A lossy decoder depends on earlier packets.
            self._container.seek(target_pts - preroll_frames, stream=self._stream)
            self._start_decoding()
            frame_count = target_pts - self._first_pts
            if frame_count < 0:
                raise BadSampleError(f"the m4a timestamp table is corrupt: a seek passed its target, {target_pts:,}")
        super().skip_frames(frame_count)

    def validate_not_truncated(self, decoded_count: int) -> None:
        if self.format in _FORMATS_WITH_DECLARED_DURATION:
            if self._has_skipped_bytes and self.format != "m4a" and len(self._container.streams) == 1:
                # The gaps are lost audio: the demuxer resynchronized after corrupt bytes. That of M4A has an index.
                decoded_count -= round(self._silence_seconds * self.sample_rate)
            declared_count = int(self._get_declared_seconds() * self.sample_rate)
            validate_frame_count(decoded_count, declared_count, tolerance=self.sample_rate // 4)

    def close(self) -> None:
        self._container.close()

    def _get_declared_seconds(self) -> float:
        """Return the duration in the file's metadata, or 0 if it is unknown."""
        # MP4 and Matroska measure the duration from timestamp 0, even if the first packet is later.
        start_time = max(0, self._stream.start_time or 0) if self.format in ("m4a", "webm") else 0
        tick_seconds = float(self._stream.time_base or 0)
        if self._stream.duration:
            return (self._stream.duration - start_time) * tick_seconds
        if len(self._container.streams) > 1:
            return 0  # The container's duration may be that of a longer video stream.
        return (self._container.duration or 0) / av.time_base - start_time * tick_seconds

    def _start_decoding(self) -> None:
        """Decode the first packet at the container's current position, which sets `_first_pts`."""
        self._first_pts: int | None = None
        self._silence_seconds = 0.0
        self._chunks = self._iterate_chunks()
        self._unread_frames = next(self._chunks, np.empty((0, 1), np.float32))

    def _iterate_chunks(self) -> Iterator[Waveform]:
        """Yield the audio as float32. Each run of packets that has one format and no gap has its own converter."""
        if self._fill_gaps:
            decoded_packets = self._track_timestamps(self._decode_packets(self._demux_packets()))
        else:
            decoded_packets = self._container.decode(self._stream)
        silence_count = 0
        converter = None
        try:
            first_packet = next(decoded_packets, None)
            if first_packet is None:
                return
            self._first_pts = first_packet.pts
            # The MP3 decoder labels its first output with the rate of a later packet. Its context is correct.
            self.sample_rate = self._stream.codec_context.sample_rate
            self.channel_count = first_packet.layout.nb_channels
            for _, run in groupby(chain([first_packet], decoded_packets), self._get_run_key):
                if converter:
                    self.is_sequential = True
                gap_count = round(self._silence_seconds * self.sample_rate) - silence_count
                if gap_count:
                    yield np.broadcast_to(np.float32(0), (gap_count, self.channel_count))
                silence_count += gap_count
                converter = av.AudioResampler("flt", first_packet.layout, self.sample_rate)
                for chunk in _merge_packets(run):
                    yield from map(self._to_waveform, converter.resample(chunk))
            if converter:  # Like the ffmpeg program, flush only the last converter.
                yield from map(self._to_waveform, converter.resample(None))
        except (av.FFmpegError, OSError, ValueError) as error:
            raise BadSampleError(f"the {self.format} file is truncated or corrupt: {error}") from None

    def _to_waveform(self, chunk: av.AudioFrame) -> Waveform:
        return np.asarray(chunk.to_ndarray(), np.float32).reshape(-1, self.channel_count)

    def _get_run_key(self, decoded: av.AudioFrame) -> tuple[float, int, av.AudioLayout]:
        return self._silence_seconds, decoded.sample_rate, decoded.layout

    def _demux_packets(self) -> Iterator[av.Packet[av.AudioStream]]:
        """Yield the encoded packets, and set `_has_skipped_bytes`. Packets of one page or block have its offset."""
        first_offset = None
        block_offset = None
        end_offset = 0
        for packet in self._container.demux(self._stream):
            offset = packet.pos
            if offset is not None and offset != block_offset:
                if first_offset is None:
                    first_offset = offset
                elif offset > end_offset + _MAX_BLOCK_OVERHEAD_BYTES:
                    self._has_skipped_bytes = True
                block_offset = offset
                end_offset = offset
            end_offset += packet.size
            if offset == first_offset and self.format == "ogg":
                packet.pts = None  # FFmpeg starts the first page at 0 even if the stream starts later, which is no gap.
            yield packet

    def _decode_packets(self, packets: Iterator[av.Packet[av.AudioStream]]) -> Iterator[av.AudioFrame]:
        for packet in packets:
            try:
                yield from self._stream.decode(packet)
            except av.InvalidDataError:
                if not self._is_mp3:  # The MP3 demuxer passes on the tags between concatenated files.
                    raise

    def _track_timestamps(self, decoded_packets: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
        """Yield `decoded_packets`, and add the gap before each to `_silence_seconds`. Overlapping audio is kept."""
        tick_seconds = float(self._stream.time_base or 0)
        allows_discontinuities = self._container.format.flags & av.format.Flags.ts_discont.value
        has_origin = False
        end_seconds = 0.0
        for decoded in decoded_packets:
            pts = decoded.pts
            if pts is not None:
                gap_seconds = pts * tick_seconds - end_seconds
                if not has_origin or (allows_discontinuities and abs(gap_seconds) > _DISCONTINUITY_SECONDS):
                    has_origin = True
                    end_seconds += gap_seconds
                elif gap_seconds > MAX_TIMESTAMP_JITTER_SECONDS:
                    _validate_gap(end_seconds, gap_seconds)
                    self._silence_seconds += gap_seconds
                    end_seconds += gap_seconds
                elif abs(gap_seconds) > tick_seconds / 2:
                    self.is_sequential = True
            end_seconds += decoded.samples / decoded.sample_rate
            yield decoded


def read_packet_timings(data: BytesLike, demuxer: str, sample_rate: int) -> list[PacketTiming]:
    """Demux `data` without decoding it. Frames are counted at `sample_rate`, from the first that is not trimmed.

    The list is empty if FFmpeg cannot demux the file.
    """
    try:
        with _open_container(data, demuxer) as container:
            stream = container.streams.audio[0]
            start_pts = stream.start_time or 0
            tick_frames = float((stream.time_base or 1) * sample_rate)
            timings = []
            for packet in container.demux(stream):
                if packet.pts is not None:
                    start = packet.pts - start_pts
                    stop = start + (packet.duration or 0)
                    timings.append(PacketTiming(packet.pos, round(start * tick_frames), round(stop * tick_frames)))
            return timings
    except av.FFmpegError, BadSampleError, IndexError:
        return []


def _open_container(data: BytesLike, demuxer: str | None) -> InputContainer:
    try:
        return av.open(MemoryFile(data), "r", demuxer, options=_OPEN_OPTIONS)
    except av.FFmpegError, OSError, ValueError:
        raise BadSampleError(
            f"not audio in a supported format, or truncated: the file starts with {bytes(data[:12])!r}"
        ) from None


def _merge_packets(decoded_packets: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Yield `decoded_packets` merged into large chunks, because converting one costs more than decoding it.

    The first packet is yielded alone, because opening the file needs no more.
    """
    fifo = av.AudioFifo()
    for packet_index, decoded in enumerate(decoded_packets):
        decoded.pts = None  # The FIFO rejects timestamps that are rounded or do not start at 0.
        fifo.write(decoded)
        if (packet_index == 0 or fifo.samples >= _CHUNK_FRAMES) and (chunk := fifo.read()):
            yield chunk
    if chunk := fifo.read():
        yield chunk


def _validate_gap(start_seconds: float, gap_seconds: float) -> None:
    if gap_seconds > _MAX_GAP_SECONDS:
        raise BadSampleError(
            f"the timestamps have a gap of {gap_seconds:,.3f} s at {start_seconds:,.3f} s, but at most "
            f"{_MAX_GAP_SECONDS} s is filled with silence. Close the gap with `ffmpeg -i FILE OUTPUT.flac`, "
            "or fill it by adding `-af aresample=async=1`"
        )
