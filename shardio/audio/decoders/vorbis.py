"""Decode Ogg Vorbis with libsndfile, which has less overhead than PyAV."""

from shardio.audio.decoders.base import AudioDecoder, validate_frame_count
from shardio.audio.decoders.ogg import VORBIS_CHANNEL_INDICES, Page, has_contiguous_packets
from shardio.audio.decoders.sndfile import SndfileDecoder
from shardio.audio.types import BytesLike, Waveform


class VorbisDecoder(SndfileDecoder):
    """Decodes the file `data`, whose `pages` are a single Vorbis stream. The channels are in WAV order."""

    is_lossy = True

    def __init__(self, data: BytesLike, pages: list[Page]) -> None:
        super().__init__(data, "ogg")
        self._channel_indices = VORBIS_CHANNEL_INDICES.get(self.channel_count)
        self._positions = [page.granule_position for page in pages if page.granule_position != -1]
        self._starts_at_zero = bool(self._positions) and abs(self._positions[-1] - self._file.frames) <= 1

    def read(self, out: Waveform) -> int:
        decoded_count = super().read(out)
        if self._channel_indices:
            out[:decoded_count] = out[:decoded_count, self._channel_indices]
        return decoded_count

    def skip_frames(self, frame_count: int) -> None:
        # libsndfile seeks incorrectly in an excerpt of a longer stream. It also counts back from a page's granule
        # position, and that of the last page excludes the encoder's padding.
        can_seek = self._starts_at_zero and len(self._positions) >= 3
        seek_frame = max(0, min(frame_count, self._positions[-3])) if can_seek else 0
        if seek_frame:
            super().skip_frames(seek_frame)
        AudioDecoder.skip_frames(self, frame_count - seek_frame)

    def validate_not_truncated(self, decoded_count: int) -> None:
        validate_frame_count(decoded_count, self._file.frames, tolerance=self.sample_rate // 50)

    def is_regular(self) -> bool:
        """Return whether this decoder reproduces FFmpeg's timeline."""
        return self._starts_at_zero and has_contiguous_packets(self._data, self.sample_rate, self._file.frames)
