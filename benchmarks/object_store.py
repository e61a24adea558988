"""A local MinIO server behind a proxy that adds 50 ms to each request. Both share the CPU cores with the loader."""

import fcntl
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import s3fs

from benchmarks.corpora import DATA_DIRECTORY
from benchmarks.harness import Metrics
from shardio import RemoteOptions
from tests.support.servers import Minio, get_s3_options

LATENCY_SECONDS = 0.05
_PIPE_BYTES = 2**20


class LatencyProxy:
    """A TCP proxy that delays each request by `LATENCY_SECONDS`, and counts the bytes of the responses.

    Attributes:
        storage_options: The S3 options for connecting through the proxy.
        response_chunk_sizes: The size in bytes of each forwarded chunk. It is a list because `append` is thread-safe.
    """

    def __init__(self, upstream_port: int) -> None:
        self._upstream_port = upstream_port
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.storage_options = get_s3_options(self._listener.getsockname()[1])
        self.response_chunk_sizes: list[int] = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self) -> None:
        while True:
            client, _ = self._listener.accept()
            upstream = socket.create_connection(("127.0.0.1", self._upstream_port))
            for connection in (client, upstream):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for forward in (self._forward_requests, self._forward_responses):
                threading.Thread(target=forward, args=(client, upstream), daemon=True).start()

    def _forward_requests(self, client: socket.socket, upstream: socket.socket) -> None:
        with suppress(OSError):
            while request := client.recv(2**16):
                time.sleep(LATENCY_SECONDS)
                upstream.sendall(request)
            upstream.shutdown(socket.SHUT_RDWR)

    def _forward_responses(self, client: socket.socket, upstream: socket.socket) -> None:
        """Splice the responses through a pipe, so that they are not copied to user space."""
        read_descriptor, write_descriptor = os.pipe()
        fcntl.fcntl(write_descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with suppress(OSError), client, upstream:
            while pending_bytes := os.splice(upstream.fileno(), write_descriptor, _PIPE_BYTES):
                self.response_chunk_sizes.append(pending_bytes)
                while pending_bytes:
                    pending_bytes -= os.splice(read_descriptor, client.fileno(), pending_bytes)
        os.close(read_descriptor)
        os.close(write_descriptor)


class UploadedDirectory(NamedTuple):
    url: str
    backing_directory: Path
    """The local directory in which MinIO stores the objects."""


class ObjectStore:
    """The bucket `corpora`. `storage_options` connect directly to MinIO, and the loaders read through `proxy`."""

    def __init__(self, minio: Minio) -> None:
        self.proxy = LatencyProxy(minio.port)
        self.storage_options = minio.options
        self._file_system = s3fs.S3FileSystem(**minio.options)
        self._bucket_directory = minio.directory / "data/corpora"

    def upload_directory(self, directory: Path) -> UploadedDirectory:
        url = f"s3://corpora/{directory.name}"
        self._file_system.put(str(directory), url, recursive=True, batch_size=4)
        return UploadedDirectory(url, self._bucket_directory / directory.name)


@contextmanager
def serve_object_store() -> Iterator[ObjectStore]:
    """Run MinIO on a temporary directory."""
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory, Minio(directory) as minio:
        yield ObjectStore(minio)


def run_with_cold_cache(measure: Callable[..., Metrics], *arguments: object, **settings: object) -> Metrics:
    """Call `measure` with an additional `remote` setting that points to an empty cache directory."""
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY, ignore_cleanup_errors=True) as cache_directory:
        return measure(*arguments, remote=RemoteOptions(cache_dir=cache_directory), **settings)
