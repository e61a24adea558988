"""Hold the arrays and audio of annotations, which arrive in any order, until they are written shard by shard."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardio.audio.convert import Conversion
from shardio.corpus.operations.media_checks import format_type_conflict, get_media_type
from shardio.corpus.writer import Audio, encode_media, is_array
from shardio.errors import BadSampleError, StorageError
from shardio.format.media import MediaEntry, StoredMedia, build_media_entry
from shardio.storage.ranges import compute_checksum
from shardio.storage.resolver import StoreResolver

_BUFFER_BYTES = 2**18
_JSON_DTYPE_KINDS = ("U", "T", "O")
"""Arrays of strings and of objects are stored as JSON lists."""
_DISK_DIRECTORY = "/var/tmp"
"""The default directory, which SQLite also prefers: `/tmp` is often in memory."""


def is_media_value(value: Any) -> bool:
    """Return whether `value` is stored as media: audio, or a numeric array or tensor with at least one axis."""
    if isinstance(value, Audio | StoredMedia):
        return True
    return is_array(value) and getattr(value.dtype, "kind", None) not in _JSON_DTYPE_KINDS


class MediaSpool:
    """An unnamed temporary file of encoded media, which not even SIGKILL leaks. Call `close` to delete it.

    Args:
        resolver: Reads the audio files that are given by path or URL.

    Attributes:
        first_samples: For each media name, the key and the entry of the first sample that was added.
    """

    def __init__(self, resolver: StoreResolver) -> None:
        self.first_samples: dict[str, tuple[str, MediaEntry]] = {}
        self._resolver = resolver
        self._size_bytes = 0
        use_default = "TMPDIR" in os.environ or not os.access(_DISK_DIRECTORY, os.W_OK)
        with _translate_os_errors():
            self._file = tempfile.TemporaryFile(buffering=_BUFFER_BYTES, dir=None if use_default else _DISK_DIRECTORY)  # noqa: SIM115

    def add_value(self, key: str, name: str, value: Any) -> MediaEntry:
        """Encode and append a media value, and return its entry, whose `offset` counts in this file.

        Raises:
            BadSampleError: `value` is invalid, or its type differs from that of an earlier value for `name`.
        """
        try:
            stored = value if isinstance(value, StoredMedia) else encode_media(value, self._resolver, Conversion())
        except BadSampleError as error:
            raise BadSampleError(f"sample {key!r}, {name}: {error}") from None
        entry = build_media_entry(stored, self._size_bytes, compute_checksum(stored.data))
        first_key, first_entry = self.first_samples.setdefault(name, (key, entry))
        if get_media_type(entry) != get_media_type(first_entry):
            cause = format_type_conflict(name, (key, entry), (first_key, first_entry))
            raise BadSampleError(f"{cause}. Give all of its values the same dtype and number of axes")
        with _translate_os_errors():
            self._size_bytes += self._file.write(stored.data)
        return entry

    def flush(self) -> None:
        """Make all values readable."""
        with _translate_os_errors():
            self._file.flush()

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return the bytes of an entry. It is thread-safe."""
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        """Delete the file."""
        with suppress(OSError):  # Closing repeats a failed write.
            self._file.close()


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"the temporary file of arrays and audio failed: {error}. Set TMPDIR to a larger disk"
        ) from None
