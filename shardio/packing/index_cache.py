"""The on-disk cache of automatic indexes, and the input versions that decide whether an entry is still valid.

An entry is an immutable corpus directory named `{cache key}-{checksum of its input versions}`. It is built in
`{cache key}-{builder}-draft` and then renamed. A process pins each entry that it uses, so that no other process evicts
it. The builder is the host, because a lock may not extend to other hosts, or one build if there are no locks.
"""

import os
import shutil
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardio.errors import BadSampleError, StorageError
from shardio.format import layout
from shardio.importers.options import ImportOptions
from shardio.redaction import redact_credentials
from shardio.storage import StorageOptions, urls
from shardio.storage.cache_directory import (
    create_private_directory,
    evict_entries,
    list_entries,
    lock_entry,
    lock_key,
    pin_entry,
)
from shardio.storage.local import LocalStore
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import compute_checksum
from shardio.storage.resolver import StoreResolver

MAX_ENTRY_COUNT = 100
MAX_CACHE_BYTES = 10 * 10**9

_INPUT_VERSIONS_NAME = "inputs.json"
_BUILD_SUFFIX = "-draft"


class IndexCache:
    """The cache entries of one `cache_key`: one for each version of the same sources. Methods raise `OSError`."""

    def __init__(self, cache_root: Path, cache_key: str) -> None:
        self._directory = create_private_directory(cache_root.absolute(), "indexes")
        self._cache_key = cache_key
        self._build_directory = self._get_build_directory(socket.gethostname())

    def find_entry(self, is_valid: Callable[[bytes], bool]) -> Path | None:
        """Return and pin the most recently used entry whose serialized input versions satisfy `is_valid`."""
        for entry in self._list_versions():
            with suppress(FileNotFoundError, BlockingIOError), lock_entry(entry):
                if is_valid((entry / _INPUT_VERSIONS_NAME).read_bytes()):
                    os.utime(entry)
                    pin_entry(entry)
                    return entry
        return None

    @contextmanager
    def lock_build(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the exclusive lock that `prepare_build_directory` and `commit_entry` require."""
        with lock_key(self._directory / self._cache_key, on_wait=on_wait) as is_locked:
            if not is_locked:
                self._build_directory = self._get_build_directory(uuid.uuid4().hex)
            try:
                yield
            finally:
                if not is_locked:  # No later build can reuse it.
                    shutil.rmtree(self._build_directory, ignore_errors=True)

    def prepare_build_directory(self) -> Path:
        """Evict old entries, and return the directory to build in.

        It contains the shards of the previous attempt or version, because most of them may be reusable.
        """
        evict_entries(
            self._directory,
            max_bytes=MAX_CACHE_BYTES,
            max_count=MAX_ENTRY_COUNT - 1,
            pattern="*-*",
            remove_entry=_remove_entry,
        )
        if not self._build_directory.exists() and (versions := self._list_versions()):
            ignore = shutil.ignore_patterns(_INPUT_VERSIONS_NAME, "*.npy")
            try:
                shutil.copytree(versions[0], self._build_directory, ignore=ignore, copy_function=os.link)
            except OSError:  # Not every file system supports hard links.
                shutil.rmtree(self._build_directory, ignore_errors=True)
        (self._build_directory / layout.MANIFEST_FILE).unlink(missing_ok=True)
        return self._build_directory

    def commit_entry(self, input_versions: bytes) -> Path:
        """Turn the build directory into a pinned entry, and remove the older versions that are not in use."""
        entry = self._directory / f"{self._cache_key}-{compute_checksum(input_versions)}"
        (self._build_directory / _INPUT_VERSIONS_NAME).write_bytes(input_versions)
        with lock_entry(entry, blocking=True):
            # A rename is atomic, so an entry with other input versions is corrupt or partly deleted.
            if entry.exists() and _read_stored_versions(entry) != input_versions:
                shutil.rmtree(entry, ignore_errors=True)
            try:
                self._build_directory.rename(entry)
            except OSError:
                if _read_stored_versions(entry) != input_versions:
                    raise
                shutil.rmtree(self._build_directory)  # Another process has built the same entry.
            os.utime(entry)
            pin_entry(entry)
        for version in self._list_versions():
            with suppress(OSError):
                _remove_entry(version)
        return entry

    def _list_versions(self) -> list[Path]:
        entries = list_entries(self._directory, f"{self._cache_key}-*")
        return [entry for entry in entries if not entry.name.endswith(_BUILD_SUFFIX)]

    def _get_build_directory(self, builder: str) -> Path:
        return self._directory / f"{self._cache_key}-{compute_checksum(os.fsencode(builder))}{_BUILD_SUFFIX}"


def _read_stored_versions(entry: Path) -> bytes | None:
    return LocalStore(str(entry)).read_optional_file(_INPUT_VERSIONS_NAME)


def _remove_entry(entry: Path) -> None:
    """Delete an entry or a build directory, or raise `OSError` if it is in use."""
    with ExitStack() as locks:
        locks.enter_context(lock_entry(entry, exclusive=True))
        if entry.name.endswith(_BUILD_SUFFIX):
            cache_key = entry.name.partition("-")[0]
            locks.enter_context(lock_key(entry.with_name(cache_key), timeout=0))
        # Invalidate it first, in case this process dies during the deletion.
        (entry / _INPUT_VERSIONS_NAME).unlink(missing_ok=True)
        shutil.rmtree(entry)


class InputTracker(StoreResolver):
    """A resolver that records the version of each input of an index, and enforces size limits.

    Args:
        storage_options: Keywords for the fsspec file system.
        remote: Timeouts and retries.
        validate_totals: Receives the total bytes and the number of remote files so far, and raises to abort.

    Attributes:
        versions: The version of each file and directory, by redacted URL. A directory's URL ends in "/".
    """

    def __init__(
        self,
        storage_options: StorageOptions | None,
        remote: RemoteOptions,
        validate_totals: Callable[[int, int], None],
    ) -> None:
        super().__init__("", storage_options, remote)
        self.versions: dict[str, str] = {}
        self._validate_totals = validate_totals
        self._totals_lock = threading.Lock()
        self._total_bytes = 0
        self._remote_file_count = 0

    def get_status(self, url: str) -> tuple[int, str]:
        """Return a file's size and version, and record both."""
        size, version = super().get_status(url)
        redacted_url = redact_credentials(url)
        with self._totals_lock:
            if redacted_url not in self.versions:
                self.versions[redacted_url] = _format_file_version(size, version)
                self._total_bytes += size
                if not url.startswith("/"):
                    self._remote_file_count += 1
        self.validate_limits()
        return size, version

    def validate_limits(self) -> None:
        """Raise if the inputs so far exceed a limit."""
        self._validate_totals(self._total_bytes, self._remote_file_count)

    def record_version(self, url: str) -> None:
        """Record the version of a file or directory. Errors are ignored: the importer reports them with context."""
        redacted_url = redact_credentials(url)
        if redacted_url in self.versions:
            return
        with suppress(BadSampleError, StorageError):
            if redacted_url.endswith("/"):
                self.versions[redacted_url] = _read_version(url, self)
            else:
                self.get_status(url)

    def record_source_files(self, sources: Sequence[str]) -> None:
        """Record the version of each of `sources` that is a file."""
        self.map_urls(self.record_version, [urls.to_absolute(url) for url in sources if not url.endswith("/")])


def read_input_versions(input_urls: Sequence[str], resolver: StoreResolver) -> dict[str, str]:
    """Return the current versions of `input_urls`, in the form of `InputTracker.versions`."""
    versions = resolver.map_urls(lambda url: _read_version(url, resolver), input_urls)
    return dict(zip(input_urls, versions, strict=True))


def list_source_directory(url: str, resolver: StoreResolver) -> list[str]:
    """Return the names in a directory, as importers list them."""
    from shardio.importers.input_path import InputPath  # Not needed to open a corpus.

    return InputPath(url, ImportOptions(), resolver, Path()).list_directory()


def _read_version(url: str, resolver: StoreResolver) -> str:
    if url.endswith("/"):
        return compute_checksum(ascii(list_source_directory(url, resolver)).encode())
    return _format_file_version(*resolver.get_status(url))


def _format_file_version(size: int, version: str) -> str:
    return f"{size} {version}"
