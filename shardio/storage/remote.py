"""The `Store` for a key prefix in an object store or on an HTTP server, accessed through fsspec."""

import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import IO, Any, NamedTuple

import fsspec

from shardio.concurrency import ThreadPool, map_ordered
from shardio.errors import (
    ExistingFileError,
    IsDirectoryError,
    MissingFileError,
    StorageError,
    UnsupportedRequestError,
    require_package,
)
from shardio.storage import urls
from shardio.storage.conditional_write import swap_object, validate_preconditions
from shardio.storage.library_errors import get_http_status
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import request_identity_encoding
from shardio.storage.retry import Retrier
from shardio.storage.store import ChunkConsumer, FileStatus, RequestContext, Store

_PACKAGE_BY_SCHEME = {
    "s3": "botocore",
    "s3a": "botocore",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "hf": "huggingface_hub",
    "http": "aiohttp",
    "https": "aiohttp",
}
_CONDITIONAL_WRITE_PACKAGES = ("botocore", "gcsfs")
# The keys under which file systems report a file's version, in order of preference.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime")
# An entire response would not fit the CPU cache, and its memory would stay allocated in each thread that received one.
_CHUNK_BYTES = 2**19
_TIMEOUT_BYTES_PER_SECOND = 1e6
# The size of a listing is unknown, so its timeout is that of a response of this size.
_LISTING_BYTES = 100_000_000
_REMOVE_THREAD_COUNT = 16
_HTTP_RANGE_NOT_SATISFIABLE = 416
_RANGE_UNSUPPORTED_MESSAGE = "the server ignores Range requests. Use a server that supports them, or a local copy"


class _Connection(NamedTuple):
    process_id: int
    filesystem: Any
    root_path: str

    @property
    def is_reusable(self) -> bool:
        """No file system survives a fork, and fsspec caches a separate synchronous one for each thread."""
        return self.process_id == os.getpid() and (_takes_timeout(self.filesystem) or self.filesystem.protocol == "hf")


class _FileRequest(NamedTuple):
    """One attempt's access to the file at `path` in an fsspec `filesystem`, with a `timeout` in seconds."""

    filesystem: Any
    path: str
    timeout: float

    def call_method(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Return `filesystem.method(path, *args, **kwargs)`."""
        return getattr(self.filesystem, method)(self.path, *args, **kwargs, **self._get_timeout_options())

    def read_bytes(self, **kwargs: Any) -> bytes:
        """Return the file, or its range from the keyword `start` to `end`."""
        if self.filesystem.protocol == "hf":
            kwargs["timeout"] = self.timeout
        elif not _takes_timeout(self.filesystem):
            kwargs["cache_type"] = "none"  # Otherwise each range would trigger megabytes of readahead.
        data: bytes = self.call_method("cat_file", **kwargs)
        return data

    def upload_file(self, local_path: str, **options: str) -> None:
        self.filesystem.put_file(local_path, self.path, **options, **self._get_timeout_options())

    def _get_timeout_options(self) -> dict[str, float]:
        return {"timeout": self.timeout} if _takes_timeout(self.filesystem) else {}


class RemoteStore(Store):
    """A key prefix in an object store. Each request has a timeout and is retried. `Store` documents the methods.

    Args:
        root: The prefix's URL, which may contain credentials.
        storage_options: Passed to fsspec.
        options: The timeout and retry settings.
        retrier: The retrier of another store on the same bucket or host. The default is a new one.
    """

    def __init__(
        self, root: str, storage_options: Mapping[str, Any], options: RemoteOptions, retrier: Retrier | None = None
    ) -> None:
        super().__init__(root)
        self.options = options
        self._storage_options = dict(storage_options)
        self._package = _PACKAGE_BY_SCHEME.get(urls.get_scheme(root))
        self.retrier = retrier or Retrier(options.retry_seconds, self._storage_options)
        self._connection: _Connection | None = None
        self._needs_precondition_probe = self._package == "botocore"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_connection": None}

    def read_range(self, name: str, offset: int, size: int, context: RequestContext | None = None) -> bytes:
        return self._run_request(name, lambda request: _read_range(request, offset, size), size, context)

    def stream_range(
        self, name: str, offset: int, size: int, consume_chunk: ChunkConsumer, context: RequestContext
    ) -> None:
        def stream_chunks(request: _FileRequest) -> None:
            chunk_offset = offset
            for chunk in request.call_method("iterate_chunks", offset, offset + size, _CHUNK_BYTES):
                consume_chunk(chunk_offset, chunk)
                chunk_offset += len(chunk)

        if self._package == "botocore":
            self._run_request(name, stream_chunks, size, context)
        else:
            super().stream_range(name, offset, size, consume_chunk, context)

    def read_file(self, name: str) -> bytes:
        return bytes(self._run_request(name, _FileRequest.read_bytes))

    @contextmanager
    def open_file(self, name: str) -> Iterator[IO[bytes]]:
        with self._open_temporary_file(name) as (file, local_path):
            self.call_method(name, "get_file", local_path, size=self.get_status(name).size)
            file.seek(0)
            yield file

    def get_status(self, name: str) -> FileStatus:
        info = self.call_method(name, "info")
        if info["type"] == "directory":
            raise IsDirectoryError("is a directory, not a file", url=self.get_url(name))
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return FileStatus(info["size"] or 0, version)

    def list_directory(self) -> list[str]:
        names = []
        for entry in self._list_entries(""):
            if entry["name"].endswith("/"):  # Some tools mark a directory with an empty object of such a name.
                continue
            name = posixpath.basename(entry["name"])
            names.append(f"{name}/" if entry["type"] == "directory" else name)
        return names

    def list_file_sizes(self, directory: str = "") -> dict[str, int]:
        try:
            entries = self._list_entries(directory)
        except MissingFileError:
            return {}
        files = (entry for entry in entries if entry["type"] == "file")
        return {posixpath.join(directory, posixpath.basename(file["name"])): file["size"] for file in files}

    @contextmanager
    def create_file(self, name: str, *, exclusive: bool = False) -> Iterator[IO[bytes]]:
        with self._open_temporary_file(name) as (file, local_path):
            yield file

            size = file.tell()

            def upload_file(request: _FileRequest, **options: str) -> None:
                file.seek(0)
                request.upload_file(local_path, **options)

            if exclusive:
                with suppress(UnsupportedRequestError):
                    self._run_request(name, lambda request: upload_file(request, mode="create"), size)
                    return
                with suppress(MissingFileError):
                    self.get_status(name)
                    raise ExistingFileError("the file exists", url=self.get_url(name))
            self._run_request(name, upload_file, size)

    def compare_and_swap(self, name: str, expected: bytes | None, data: bytes) -> bool:
        if self._package not in _CONDITIONAL_WRITE_PACKAGES:
            raise UnsupportedRequestError("the store has no conditional write", url=self.get_url(name))
        if self._needs_precondition_probe:
            validate_preconditions(self)
            self._needs_precondition_probe = False
        return swap_object(self, name, expected, data)

    def remove_files(self, names: Iterable[str]) -> None:
        def remove_file(name: str) -> None:
            with suppress(MissingFileError):
                self.call_method(name, "rm_file")

        with ThreadPool(_REMOVE_THREAD_COUNT, "remove") as pool:
            list(map_ordered(pool, remove_file, names, lookahead=4 * _REMOVE_THREAD_COUNT))

    def call_method(self, name: str, method: str, *args: Any, size: int = 0, **kwargs: Any) -> Any:
        """Call a `method` of the file system for the file `name`, with retries. It transfers about `size` bytes."""
        return self._run_request(name, lambda request: request.call_method(method, *args, **kwargs), size)

    def _list_entries(self, directory: str) -> list[dict[str, Any]]:
        return list(self.call_method(directory, "ls", detail=True, size=_LISTING_BYTES))

    @contextmanager
    def _open_temporary_file(self, name: str) -> Iterator[tuple[IO[bytes], str]]:
        """Yield a local file for a copy of `name`, and a path to it. It is unlinked, so even SIGKILL cannot leak it."""
        try:
            with tempfile.TemporaryFile() as file:
                yield file, f"/dev/fd/{file.fileno()}"
        except OSError as error:
            reason = f"cannot use a temporary copy in {tempfile.gettempdir()}: {error}. Set TMPDIR to another directory"
            raise StorageError(reason, url=self.get_url(name)) from None

    def _run_request[T](
        self,
        name: str,
        operation: Callable[[_FileRequest], T],
        size: int = 0,
        context: RequestContext | None = None,
    ) -> T:
        """Run `operation` on the file `name`, with retries, and a timeout that allows for transferring `size` bytes."""

        def send_request(timeout: float) -> T:
            connection = self._get_connection()
            return operation(_FileRequest(connection.filesystem, urls.join(connection.root_path, name), timeout))

        initial_timeout = self.options.timeout_seconds + size / _TIMEOUT_BYTES_PER_SECOND
        return self.retrier.run_request(send_request, self.get_url(name), initial_timeout, context)

    def _get_connection(self) -> _Connection:
        connection = self._connection
        if connection is None or not connection.is_reusable:
            connection = _Connection(os.getpid(), *self._create_filesystem())
            self._connection = connection
        return connection

    def _create_filesystem(self) -> tuple[Any, str]:
        """Return the fsspec file system, and the store's path in it."""
        if self._package:
            with require_package(self._package, str(self)):
                import_module(self._package)
        options = {"use_listings_cache": False, **self._storage_options}
        root_path = self._root.partition("://")[2]
        match self._package:
            case "botocore":
                from shardio.storage.s3 import get_s3_filesystem

                return get_s3_filesystem(options), root_path
            case "gcsfs":
                from shardio.storage.gcs import GcsFileSystem

                return GcsFileSystem(**options), root_path
            case "huggingface_hub":
                from shardio.storage.hub import get_hub_filesystem

                return get_hub_filesystem(options), root_path
            case "aiohttp":
                # Its retries would multiply the retrier's, and log the URL with its credentials.
                options = request_identity_encoding(options) | {"retries": 0}
        try:
            fsspec.get_filesystem_class(urls.get_scheme(self._root))
        except (ImportError, ValueError) as error:
            raise StorageError(str(error), url=str(self)) from None
        filesystem, root_path = fsspec.url_to_fs(self._root, **options)
        return filesystem, root_path


def _takes_timeout(filesystem: Any) -> bool:
    """Return whether each method of `filesystem` has a `timeout` keyword. The others have their own timeouts."""
    return bool(filesystem.async_impl) or filesystem.protocol == ("s3", "s3a")


def _read_range(request: _FileRequest, offset: int, size: int) -> bytes:
    """Make one attempt to read a range, and distinguish the end of the file from an invalid response."""
    try:
        data = request.read_bytes(start=offset, end=offset + size)
    except Exception as error:
        if get_http_status(error) == _HTTP_RANGE_NOT_SATISFIABLE:
            return b""
        # This is how fsspec's HTTP client reports that it received the entire file. aiohttp raises only subclasses.
        if type(error) is ValueError and offset and "http" in request.filesystem.protocol:
            raise NotImplementedError(_RANGE_UNSUPPORTED_MESSAGE) from None
        raise
    if len(data) == size:
        return data
    file_size = request.call_method("info")["size"]
    if len(data) > size or (offset and len(data) == file_size):
        raise NotImplementedError(_RANGE_UNSUPPORTED_MESSAGE)
    if file_size is None or offset + len(data) < file_size:
        raise ConnectionError(f"the response is truncated at {len(data):,} of {size:,} bytes")
    return data
