"""The decoder interface, and the functions that several decoders use."""

import io
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from shardio.audio.types import BytesLike, Waveform
from shardio.errors import BadSampleError

_SKIP_CHUNK_FRAMES = 2**14
_MAX_FILE_POSITION = 2**62 - 1
_ID3_HEADER_BYTES = 10
_ID3_FOOTER_FLAG = 0x10


class AudioDecoder(ABC):
    """Decodes one in-memory file sequentially. The constructor and the methods raise `BadSampleError` if it is invalid.

    Attributes:
        format: The conventional file extension.
        sample_rate: The sample rate in Hz.
        channel_count: The number of channels.
        is_lossy: Whether the codec is lossy.
        is_int16: Whether `read` can also fill an int16 array, without loss.
        is_sequential: Whether only FFmpeg, decoding from the first packet, gives this waveform. It is final after the
            file has been read to its end and validated.
    """

    format: str
    sample_rate: int
    channel_count: int
    is_lossy: bool = False
    is_int16: bool = False
    is_sequential: bool = False

    @abstractmethod
    def read(self, out: Waveform) -> int:
        """Decode the next frames into the contiguous `out` and return their count. Only the last read is short."""

    def reduce_sample_rate(self, target_rate: int) -> bool:
        """Set `sample_rate` to `target_rate` if the codec can decode at it, and return whether so. Call it first."""
        return False

    def skip_frames(self, frame_count: int) -> None:
        """Skip `frame_count` frames before the first `read`. This decodes them; decoders that can seek override it."""
        chunk = np.empty((_SKIP_CHUNK_FRAMES, self.channel_count), np.float32)
        while frame_count and (decoded_count := self.read(chunk[:frame_count])):
            frame_count -= decoded_count

    def count_frames(self, max_frames: int = sys.maxsize) -> int:
        """Decode the remaining frames and return their count. Decoding may stop once it reaches `max_frames`."""
        chunk = np.empty((_SKIP_CHUNK_FRAMES, self.channel_count), np.float32)
        frame_count = 0
        while frame_count < max_frames and (decoded_count := self.read(chunk)):
            frame_count += decoded_count
        return frame_count

    @abstractmethod
    def validate_not_truncated(self, decoded_count: int) -> None:
        """Raise if the file's metadata shows that it has more than the `decoded_count` frames that were read."""

    def close(self) -> None:  # noqa: B027 (not every decoder has resources)
        """Release the decoder's resources."""


class MemoryFile(io.RawIOBase):
    """A read-only file over `data`. Unlike `BytesIO` it does not copy `data`, which may be a large mapped file."""

    def __init__(self, data: BytesLike) -> None:
        self._data = memoryview(data)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Return -1 on failure, as in C: libsndfile follows corrupt sizes, and an exception cannot pass through it."""
        origins = (0, self._position, len(self._data))
        position = origins[whence] + offset
        if not 0 <= position <= _MAX_FILE_POSITION:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = self._data[self._position : self._position + len(buffer)]
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)


def validate_frame_count(decoded_count: int, expected_count: int, tolerance: int = 0) -> None:
    """Raise `BadSampleError` if `decoded_count` is more than `tolerance` frames below `expected_count`."""
    if decoded_count < expected_count - tolerance:
        raise BadSampleError(
            f"the audio is truncated or corrupt: decoded {decoded_count:,} of {expected_count:,} frames"
        )


def find_id3_end(data: BytesLike) -> int:
    """Return the offset after the ID3v2 tags at the start of `data`, or 0 if there are none."""
    offset = 0
    while data[offset : offset + 3] == b"ID3" and len(data) >= offset + _ID3_HEADER_BYTES:
        tag_size = 0
        for size_byte in data[offset + 6 : offset + _ID3_HEADER_BYTES]:  # A "syncsafe" integer has 7 bits per byte.
            tag_size = (tag_size << 7) | (size_byte & 0x7F)
        footer_size = _ID3_HEADER_BYTES if data[offset + 5] & _ID3_FOOTER_FLAG else 0
        offset += _ID3_HEADER_BYTES + tag_size + footer_size
    return offset
