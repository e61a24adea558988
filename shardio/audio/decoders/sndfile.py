"""Decode SPHERE, AIFF and the less common WAV encodings with libsndfile."""

import re

import soundfile

from shardio.audio.decoders.base import AudioDecoder, MemoryFile, validate_frame_count
from shardio.audio.types import BytesLike, Waveform
from shardio.errors import BadSampleError

SPHERE_HEADER_BYTES = 1024

_SIZE_TOLERANCE_BYTES = 16
# A program that writes to a pipe declares a placeholder size of about 2 GiB or more.
_MIN_PLACEHOLDER_SIZE = 2**31 - 2**25


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Return False. Otherwise soundfile seeks after each read, which is inexact in some formats."""
        return False

    def can_seek(self) -> bool:
        return bool(super().seekable())


class SndfileDecoder(AudioDecoder):
    """Decodes any format that libsndfile supports. `format` is the name that is stored and used in error messages."""

    def __init__(self, data: BytesLike, format: str) -> None:
        self.format = format
        self._data = data
        try:
            self._file = _SequentialSoundFile(MemoryFile(data))
        except soundfile.LibsndfileError as error:
            raise BadSampleError(f"the {format} file cannot be opened: {error.error_string}") from None
        self.sample_rate = self._file.samplerate
        self.channel_count = self._file.channels

    def read(self, out: Waveform) -> int:
        try:
            return len(self._file.read(out=out))
        except soundfile.LibsndfileError as error:
            raise BadSampleError(f"the {self.format} file cannot be decoded: {error.error_string}") from None

    def skip_frames(self, frame_count: int) -> None:
        if self._file.can_seek():
            self._file.seek(min(frame_count, self._file.frames))
        else:
            super().skip_frames(frame_count)

    def validate_not_truncated(self, decoded_count: int) -> None:
        # libsndfile reduces the frame count of a truncated file to what is present, and reports that only in its log.
        for declared_size, actual_size in re.findall(r"(\d+) \(should be (\d+)\)", self._file.extra_info):
            if int(actual_size) + _SIZE_TOLERANCE_BYTES < int(declared_size) < _MIN_PLACEHOLDER_SIZE:
                raise BadSampleError(
                    f"the {self.format} file is truncated: it has {actual_size} of {declared_size} bytes"
                )

    def close(self) -> None:
        self._file.close()


class SphereDecoder(SndfileDecoder):
    """Decodes uncompressed NIST SPHERE."""

    def validate_not_truncated(self, decoded_count: int) -> None:
        declared_count = re.search(rb"sample_count -i (\d{1,18})", self._data[:SPHERE_HEADER_BYTES])
        if declared_count:
            validate_frame_count(decoded_count, int(declared_count[1]))
