"""Read local and remote input files as seekable byte streams, decompress them, and split them into lines."""

import errno
import io
import re
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zstd
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, compress
from typing import IO, Any

from shardio.errors import ShardioError
from shardio.format.rows import MAX_ROW_BYTES
from shardio.importers.record import FileRange
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.storage.resolver import StoreResolver
from shardio.storage.store import Store

SMALL_READ_BYTES = 2**16
LARGE_READ_BYTES = 2**22

_BYTE_ORDER_MARK = "\ufeff"
_SIGNATURE_BYTES = 10
_DECOMPRESSORS_BY_SIGNATURE: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}

TextOpener = Callable[[], AbstractContextManager[IO[str]]]


class InputFileError(ShardioError):
    """An input file is corrupt or unreadable.

    Attributes:
        reason: The message without the URL.
        url: The file's path or URL, without credentials.
    """

    def __init__(self, reason: str, *, url: str | None = None) -> None:
        super().__init__(reason if url is None else f"{url}: {reason}")
        self.reason = reason
        self.url = url


@contextmanager
def translate_parse_errors(
    error_type: Callable[..., ShardioError], message: str, *, url: str | None = None
) -> Iterator[None]:
    """Convert the arbitrary exceptions that a library raises on corrupt bytes to `error_type`.

    A `ShardioError` or an I/O error propagates unchanged, because it does not show that the bytes are corrupt.

    Args:
        error_type: The class of the error to raise.
        message: The start of the error message. The library's message is appended.
        url: The file's URL, without credentials. If it is set, `error_type` must be an `InputFileError`.
    """
    try:
        yield
    except Exception as error:
        # EINVAL comes from a seek to an invalid offset, which corrupt bytes can cause.
        is_io_error = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_io_error or isinstance(error, ShardioError):
            raise
        if type(error) is MemoryError:
            # The bytes may be valid, so this must not become an error that `--skip-bad` skips.
            location = "" if url is None else f"{url}: "
            raise ShardioError(f"{location}{message}, or it needs more memory than is available") from None
        reason = f"{message}: {redact_credentials(str(error)):.200}"
        if url is None:
            raise error_type(reason) from None
        raise error_type(reason, url=url) from None


class _RangeReader(io.RawIOBase):
    """A seekable raw stream over a `FileRange`. Each read is one range request to the store."""

    def __init__(self, store: Store, name: str, file_range: FileRange) -> None:
        self._store = store
        self._name = name
        self._start = file_range.offset
        self._size = file_range.size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            if self._size is None:
                self._size = self._store.get_status(self._name).size
            offset += self._size
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        requested_size = len(buffer)
        if self._size is not None:
            requested_size = min(requested_size, self._size - self._position)
        if requested_size <= 0:
            return 0
        data = self._store.read_range(self._name, self._start + self._position, requested_size)
        buffer[: len(data)] = data
        self._position += len(data)
        if 0 < len(data) < requested_size:
            self._size = self._position  # A short read reveals the end of the file, which saves another request.
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(LARGE_READ_BYTES), b""))


def open_file_range(
    resolver: StoreResolver, file_range: FileRange, buffer_size: int = LARGE_READ_BYTES
) -> AbstractContextManager[IO[bytes]]:
    """Open `file_range` as a seekable stream. A remote file is fetched on demand, in requests of `buffer_size`."""
    store, name = resolver.resolve_url(file_range.path)
    if urls.get_scheme(file_range.path):
        return io.BufferedReader(_RangeReader(store, name, file_range), buffer_size)
    if file_range.size is None:
        return store.open_file(name)
    return io.BufferedReader(_RangeReader(store, name, file_range), SMALL_READ_BYTES)


@contextmanager
def open_decompressed(
    stream: IO[bytes], redacted_url: str, error_type: type[InputFileError] = InputFileError
) -> Iterator[IO[bytes]]:
    """Yield a stream of the decompressed content, or `stream` itself if it is not gzip, bzip2, xz or zstd.

    Corrupt compressed data raises `error_type`.
    """
    signature = stream.read(_SIGNATURE_BYTES)
    stream.seek(0)
    for pattern, open_compressed in _DECOMPRESSORS_BY_SIGNATURE.items():
        if re.match(pattern, signature):
            with translate_parse_errors(error_type, "the compressed file is truncated or corrupt", url=redacted_url):
                yield open_compressed(stream)
            return
    yield stream


def read_up_to[S: (bytes, str)](stream: IO[S], size: int) -> S:
    """Read at most `size` items in chunks. Unlike `stream.read`, this does not allocate a corrupt file's `size`."""
    chunk = stream.read(min(size, LARGE_READ_BYTES))
    chunks = [chunk]
    remaining_size = size - len(chunk)
    while chunk and remaining_size:
        chunk = stream.read(min(remaining_size, LARGE_READ_BYTES))
        chunks.append(chunk)
        remaining_size -= len(chunk)
    return chunk[:0].join(chunks)


def read_numbered_lines(open_text: TextOpener, redacted_url: str, keep_blank: bool) -> Iterator[tuple[int, str]]:
    """Return the one-based number and the text of each line. Blank lines are skipped unless `keep_blank` is set.

    Lines are processed in blocks by C iterators, so that no Python code runs per line.
    """

    def enumerate_block(block: tuple[int, list[str]]) -> Iterator[tuple[int, str]]:
        first_line_number, lines = block
        numbered_lines = enumerate(lines, first_line_number)
        return numbered_lines if keep_blank else compress(numbered_lines, map(str.strip, lines))

    return chain.from_iterable(map(enumerate_block, _read_line_blocks(open_text, redacted_url)))


def validate_utf8(text: str, redacted_url: str, first_line_number: int = 1) -> str:
    """Return `text`, or raise a `ShardioError` if it has invalid bytes that `surrogateescape` preserved."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line_number = first_line_number + text.count("\n", 0, error.start)
        raise ShardioError(f"{redacted_url}:{line_number}: the file is not UTF-8. Save it as UTF-8") from None
    return text


def _read_line_blocks(open_text: TextOpener, redacted_url: str) -> Iterator[tuple[int, list[str]]]:
    """Yield blocks of complete lines, each with the number of its first line."""
    with open_text() as stream:
        first_line_number = 1
        while block := stream.read(SMALL_READ_BYTES) + stream.readline(MAX_ROW_BYTES + 1):
            if not block.isascii():
                validate_utf8(block, redacted_url, first_line_number)
                # Concatenated files have a byte-order mark at the start of each part.
                block = block.removeprefix(_BYTE_ORDER_MARK).replace("\n" + _BYTE_ORDER_MARK, "\n")
            lines = block.removesuffix("\n").split("\n")
            if len(lines[-1]) > MAX_ROW_BYTES:
                line_number = first_line_number + len(lines) - 1
                raise ShardioError(f"{redacted_url}:{line_number}: the line is longer than 16 MiB")
            yield first_line_number, lines
            first_line_number += len(lines)
