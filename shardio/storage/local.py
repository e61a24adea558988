"""The `Store` for a directory on a local or mounted file system."""

import errno
import os
import random
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import IO

from shardio.concurrency import ThreadPool
from shardio.errors import ExistingFileError, IsDirectoryError, MissingFileError, StorageError
from shardio.storage.store import ChunkConsumer, FileStatus, RequestContext, Store

PARTIAL_PREFIX = ".shardio-partial-"
"""The name prefix of a file that is still being written. A killed writer leaves one behind."""

_WRITE_BUFFER_BYTES = 2**20
_READ_CHUNK_BYTES = 2**20
_SYNC_INTERVAL_SECONDS = 0.2
_SWAP_PREFIX = f"{PARTIAL_PREFIX}swap-"
_SWAP_BACKOFF_FACTOR = 4


class LocalStore(Store):
    """A directory on a local or mounted file system. `Store` documents the methods."""

    def get_url(self, name: str) -> str:
        return os.path.join(self._root, name)

    def read_range(self, name: str, offset: int, size: int, context: RequestContext | None = None) -> bytes:
        with self.open_file(name) as file:
            file.seek(offset)
            return file.read(size)

    def stream_range(
        self, name: str, offset: int, size: int, consume_chunk: ChunkConsumer, context: RequestContext
    ) -> None:
        with self.open_file(name) as file:
            file.seek(offset)
            for chunk_offset in range(offset, offset + size, _READ_CHUNK_BYTES):
                consume_chunk(chunk_offset, file.read(min(_READ_CHUNK_BYTES, offset + size - chunk_offset)))

    def read_file(self, name: str) -> bytes:
        with self.open_file(name) as file:
            return file.read()

    @contextmanager
    def open_file(self, name: str) -> Iterator[IO[bytes]]:
        with self.translate_os_errors(name) as path, open(path, "rb") as file:
            yield file

    def get_status(self, name: str) -> FileStatus:
        return FileStatus(*get_local_status(self.get_url(name)))

    def list_directory(self) -> list[str]:
        with self.translate_os_errors("") as path:
            return [f"{entry.name}/" if entry.is_dir() else entry.name for entry in os.scandir(path)]

    def list_file_sizes(self, directory: str = "") -> dict[str, int]:
        sizes = {}
        with suppress(MissingFileError), self.translate_os_errors(directory) as path:
            for entry in os.scandir(path):
                with suppress(FileNotFoundError):  # Another writer has just renamed the file.
                    if entry.is_file():
                        sizes[os.path.join(directory, entry.name)] = entry.stat().st_size
        return sizes

    @contextmanager
    def create_file(self, name: str, *, exclusive: bool = False) -> Iterator[IO[bytes]]:
        partial_path = self.get_url(PARTIAL_PREFIX + uuid.uuid4().hex)
        with self.translate_os_errors(name) as path:
            directory = os.path.dirname(path)
            os.makedirs(directory, exist_ok=True)
            try:
                with open(partial_path, "xb", buffering=_WRITE_BUFFER_BYTES) as file, _sync_while_writing(file):
                    yield file
                os.makedirs(directory, exist_ok=True)  # Another writer may have removed it while it was empty.
                if exclusive:
                    _link_exclusively(partial_path, path)
                else:
                    os.replace(partial_path, path)
                _sync_directory(directory)
            finally:
                with suppress(OSError):
                    os.unlink(partial_path)

    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        with self.translate_os_errors(name) as path:
            while self.read_optional_file(name) == expected:
                start_time = time.monotonic()
                if self._try_swap(name, expected, data):
                    _sync_directory(os.path.dirname(path))
                    return True
                # Concurrent attempts can abort each other, so the backoff must exceed the duration of an attempt.
                attempt_seconds = min(time.monotonic() - start_time, 1)
                time.sleep(random.SystemRandom().uniform(0, _SWAP_BACKOFF_FACTOR * attempt_seconds))
        return False

    def _try_swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        """Create a candidate file, delete those of all other writers, compare, and rename the candidate to `name`.

        Of two overlapping attempts, at least one lists the other's candidate. Either it deletes that candidate, whose
        rename then fails, or the rename came first and the comparison sees it. This needs only an atomic `rename`,
        whereas `flock` is missing or local to one node on some Lustre and NFS mounts.
        """
        path = self.get_url(name)
        directory = os.path.dirname(path)
        os.makedirs(directory, exist_ok=True)
        candidate_path = os.path.join(directory, _SWAP_PREFIX + uuid.uuid4().hex)
        try:
            with open(candidate_path, "xb") as file:  # While it is open, no other file can reuse its inode number.
                inode = os.fstat(file.fileno()).st_ino
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                _delete_other_candidates(candidate_path)
                if self.read_optional_file(name) != expected:
                    return False
                try:
                    os.replace(candidate_path, path)
                except FileNotFoundError:  # NFS also reports this for a successful rename that it retransmitted.
                    return self.read_optional_file(name) == data and os.stat(path).st_ino == inode
                return True
        except OSError as error:
            if error.errno != errno.ESTALE:  # Another NFS client has deleted the candidate.
                raise
            return False
        finally:
            with suppress(OSError):
                os.unlink(candidate_path)

    def remove_files(self, names: Iterable[str]) -> None:
        directories = set()
        for name in names:
            with suppress(MissingFileError), self.translate_os_errors(name) as path:
                os.unlink(path)
            directories.add(os.path.dirname(name))
        for directory in directories - {""}:
            with suppress(OSError):  # As in an object store, a subdirectory disappears with its last file.
                os.rmdir(self.get_url(directory))

    @contextmanager
    def translate_os_errors(self, name: str) -> Iterator[str]:
        """Yield the path of the file `name`, and convert an `OSError` in the block to a `StorageError`."""
        path = self.get_url(name)
        if "\0" in path:
            raise _create_invalid_path_error(path)
        try:
            yield path
        except OSError as error:
            raise _to_storage_error(error, path) from None


def get_local_status(path: str) -> tuple[int, str]:
    """Return the size and version of the file `path`, as `Store.get_status` does.

    Scanning a pack's input calls this millions of times, so it creates neither a store nor a `FileStatus`.
    """
    try:
        status = os.stat(path)
    except OSError as error:
        raise _to_storage_error(error, path) from None
    except ValueError:
        raise _create_invalid_path_error(path) from None
    if stat.S_ISDIR(status.st_mode):
        raise IsDirectoryError("is a directory, not a file", url=path)
    # Unlike mtime, ctime cannot be copied or set back, and it changes with the permissions.
    return status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}"


def _link_exclusively(source_path: str, path: str) -> None:
    try:
        os.link(source_path, path)
    except OSError:
        if os.path.lexists(path):
            raise ExistingFileError("the file exists", url=path) from None
        os.rename(source_path, path)  # Some file systems have no hard links.


def _delete_other_candidates(candidate_path: str) -> None:
    directory, own_name = os.path.split(candidate_path)
    # The last listing also makes an NFS client revalidate its cached directory entries before the comparison.
    while names := [name for name in os.listdir(directory) if name.startswith(_SWAP_PREFIX) and name != own_name]:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(directory, name))


def _to_storage_error(error: OSError, path: str) -> StorageError:
    if isinstance(error, FileNotFoundError):
        return MissingFileError("no such file", url=path)
    return StorageError(error.strerror or str(error), url=path)


def _create_invalid_path_error(path: str) -> MissingFileError:
    """Return the error for a `path` that no file can have. `repr` escapes its unprintable characters."""
    return MissingFileError("no such file", url=repr(path))


@contextmanager
def _sync_while_writing(file: IO[bytes]) -> Iterator[None]:
    """Call `fsync` on `file` when the block ends, and periodically before that, so that the last call is short."""
    writing_finished = Event()

    def sync_periodically() -> None:
        while not writing_finished.wait(_SYNC_INTERVAL_SECONDS):
            os.fsync(file.fileno())

    with ThreadPool(1, "sync") as pool:
        sync_future = pool.submit(sync_periodically)
        try:
            yield
        finally:
            writing_finished.set()
        sync_future.result()  # The kernel reports a failed write to only one `fsync` call.
    file.flush()
    os.fsync(file.fileno())


def _sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems do not support `fsync` on a directory.
        os.fsync(descriptor)
    os.close(descriptor)
