"""`Store`, the interface to a directory on a file system or a key prefix in an object store."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import IO, NamedTuple

from shardio.errors import MissingFileError
from shardio.redaction import redact_credentials
from shardio.storage import urls

type ChunkConsumer = Callable[[int, bytes], None]
"""Called with the file offset of a chunk and its bytes."""


class FileStatus(NamedTuple):
    """The metadata of a file.

    Attributes:
        size: The size in bytes.
        version: An opaque string that changes when the file does. It is empty if the store reports no version.
    """

    size: int
    version: str


class RequestContext:
    """The thread-safe counters and the cancellation flag that all requests of one reader have in common.

    Attributes:
        cancelled: Once it is set, a failed request is not retried.
    """

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._counts = Counter[str]()
        self._lock = threading.Lock()

    def increment_count(self, name: str, amount: int = 1) -> None:
        """Add `amount` to the counter `name`: "cache_hits", "cache_misses" or "retries"."""
        if amount:
            with self._lock:
                self._counts[name] += amount

    def pop_counts(self) -> Counter[str]:
        """Return the counters, and reset them."""
        with self._lock:
            counts = self._counts
            self._counts = Counter()
        return counts


class Store(ABC):
    """A directory, local or remote. `open_store` creates one. It can be pickled.

    Each `name` is a path relative to the directory. A failure raises `StorageError`, whose URL has no credentials.

    Example:
        store = open_store("corpus")
        store.write_file("notes.txt", b"hello")
        store.read_range("notes.txt", offset=1, size=3)  # b"ell"
    """

    def __init__(self, root: str) -> None:
        self._root = root

    def __str__(self) -> str:
        return redact_credentials(self._root)

    def get_url(self, name: str) -> str:
        """Return the path or URL of the file `name`, without credentials."""
        return urls.join(str(self), name)

    @abstractmethod
    def read_range(self, name: str, offset: int, size: int, context: RequestContext | None = None) -> bytes:
        """Return `size` bytes from `offset`, or fewer only at the end of the file. `context` counts the retries."""

    def stream_range(
        self, name: str, offset: int, size: int, consume_chunk: ChunkConsumer, context: RequestContext
    ) -> None:
        """Pass `size` bytes from `offset` to `consume_chunk`, in one or more chunks.

        A retry passes the same chunks again. The caller must detect a truncated range.
        """
        consume_chunk(offset, self.read_range(name, offset, size, context))

    @abstractmethod
    def read_file(self, name: str) -> bytes:
        """Return the contents of the file `name`."""

    def read_optional_file(self, name: str) -> bytes | None:
        """Return the contents of the file `name`, or None if it does not exist."""
        try:
            return self.read_file(name)
        except MissingFileError:
            return None

    @abstractmethod
    def open_file(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open the file `name` for reading. It need not fit in memory."""

    @abstractmethod
    def get_status(self, name: str) -> FileStatus:
        """Return the size and version of the file `name`.

        Raises:
            MissingFileError: `name` does not exist.
            IsDirectoryError: `name` is a directory.
        """

    @abstractmethod
    def list_directory(self) -> list[str]:
        """Return the names in the store's directory, in arbitrary order. Subdirectory names end in `/`."""

    @abstractmethod
    def list_file_sizes(self, directory: str = "") -> dict[str, int]:
        """Return the size of each file directly in `directory`, by its name in the store; `{}` if it does not exist."""

    @abstractmethod
    def create_file(self, name: str, *, exclusive: bool = False) -> AbstractContextManager[IO[bytes]]:
        """Open the file `name` for writing. It appears atomically and durably if the block exits without an error.

        Raises:
            ExistingFileError: `exclusive` is set, and `name` exists when the block exits. The check is atomic if the
                store has a conditional write or hard links. A retried write may find its own file.
        """

    def write_file(self, name: str, data: bytes) -> None:
        """Create or replace the file `name` with `data`, atomically and durably."""
        with self.create_file(name) as file:
            file.write(data)

    @abstractmethod
    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        """Write `data` to the file `name` if it contains `expected`, atomically and durably.

        No lock is held, so a caller that stalls or is killed neither blocks the others nor overwrites their data.

        Args:
            name: A file that no other method writes concurrently.
            expected: The required contents, or None if the file must not exist.
            data: The new contents.

        Returns:
            Whether `data` was written. That includes a write whose response was lost.

        Raises:
            UnsupportedRequestError: The store has no conditional write.
        """

    @abstractmethod
    def remove_files(self, names: Iterable[str]) -> None:
        """Remove the files `names`, ignoring those that do not exist."""
