"""The file operations of a `RemoteStore` on S3, configured with the options of s3fs.

s3fs itself is not used: importing it and creating its client takes longer than a short epoch, again in each worker
process, and it receives all responses in one thread. `python -m benchmarks clients` compares the alternatives.
"""

import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from botocore import UNSIGNED
from botocore.exceptions import ClientError
from botocore.session import Session
from fsspec import AbstractFileSystem
from fsspec.utils import tokenize

from shardio.concurrency import ThreadPool
from shardio.storage.conditional_write import ObjectVersion
from shardio.storage.library_errors import get_http_status
from shardio.storage.s3_client import S3Client, create_session

# A bucket is a name, or the ARN of an access point, which contains slashes.
_PATH_PATTERN = re.compile(r"/*(?P<bucket>arn:.*?[:/]accesspoint[:/][^/]+|[^/]*)/?(?P<key>.*)", re.DOTALL)
_CREDENTIALS_PATTERN = re.compile(r"(?!arn:)[^/]*:.*@")
_DOWNLOAD_CHUNK_BYTES = 2**20
_MIN_PART_BYTES = 32 * 2**20
_MAX_PART_COUNT = 10_000
_SESSION_OPTIONS = {"profile", "session_vars", "event_hooks", "include_builtin_handlers"}
# These configure s3fs's buffered files, its caches and its event loop, none of which exist here.
_IGNORED_OPTIONS = {
    "asynchronous",
    "cache_regions",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "fixed_upload_size",
    "listings_expiry_time",
    "local_expiry_check",
    "loop",
    "max_paths",
    "use_listings_cache",
}
_IGNORED_CONFIG_OPTIONS = {"connector_args", "http_session_cls"}


class S3FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Takes the options of `s3fs.S3FileSystem`, also from fsspec's configuration. It is thread-safe.

    Each `path` is `bucket/key`, and each `timeout` is the socket timeout in seconds.
    """

    protocol = ("s3", "s3a")
    cachable = False

    def __init__(
        self,
        *,
        anon: bool = False,
        key: str | None = None,
        secret: str | None = None,
        token: str | None = None,
        username: str | None = None,
        password: str | None = None,
        endpoint_url: str | None = None,
        use_ssl: bool = True,
        requester_pays: bool = False,
        version_aware: bool = False,
        max_concurrency: int = 10,
        session: Session | None = None,
        client_kwargs: dict[str, Any] | None = None,
        config_kwargs: dict[str, Any] | None = None,
        s3_additional_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown_names := sorted(options.keys() - _SESSION_OPTIONS - _IGNORED_OPTIONS):
            raise ValueError(f"storage_options has the unknown keys {unknown_names}. Use the keywords of s3fs")
        if session and (not isinstance(session, Session) or type(session).create_client is not Session.create_client):
            raise ValueError(f"session must be a botocore.session.Session, got {type(session).__name__}")
        client_options = {
            "aws_access_key_id": key or username,
            "aws_secret_access_key": secret or password,
            "aws_session_token": token,
            "endpoint_url": endpoint_url,
            "use_ssl": use_ssl,
        }
        client_options |= {name: value for name, value in (client_kwargs or {}).items() if value is not None}
        config = {name: value for name, value in (config_kwargs or {}).items() if name not in _IGNORED_CONFIG_OPTIONS}
        if anon:
            config["signature_version"] = UNSIGNED
        self._parameters = dict(s3_additional_kwargs or {})
        if requester_pays:
            self._parameters["RequestPayer"] = "requester"
        session = session or create_session(**{name: options[name] for name in options.keys() & _SESSION_OPTIONS})
        self._client = S3Client(session, client_options, config, self._parameters)
        self._is_version_aware = version_aware
        self._upload_thread_count = max_concurrency

    def iterate_chunks(
        self, path: str, start: int | None, end: int | None, chunk_size: int | None, timeout: float
    ) -> Iterator[bytes]:
        """Yield the bytes from `start` to `end`, or all if `end` is None, in chunks of at most `chunk_size`."""
        headers = {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        response = self._client.open_download(self._parse_path(path), headers, timeout)
        return response.stream(chunk_size, decode_content=False)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, *, timeout: float) -> bytes:
        """Return the object `path`, or its bytes from `start` to `end`."""
        return b"".join(self.iterate_chunks(path, start, end, None, timeout))

    def get_file(self, path: str, local_path: str, *, timeout: float) -> None:
        """Download the object `path` to `local_path`."""
        with open(local_path, "wb") as file:
            file.writelines(self.iterate_chunks(path, None, None, _DOWNLOAD_CHUNK_BYTES, timeout))

    def info(self, path: str, *, timeout: float) -> dict[str, Any]:
        """Return the type, size and ETag of the object `path`, or the type "directory" if it is a prefix of keys."""
        if self._parse_path(path)["Key"]:
            try:
                response = self._call_operation("head_object", path, timeout)
                return {"type": "file", "size": response["ContentLength"], "ETag": response.get("ETag")}
            except ClientError as error:
                if get_http_status(error) != 404:
                    raise
        next(self._iterate_entries(path, timeout, MaxKeys=1), None)
        return {"type": "directory", "size": 0}

    def ls(self, path: str, detail: bool = True, *, timeout: float) -> list[dict[str, Any]]:
        """Return the name, type and size of each entry directly in the directory `path`."""
        return list(self._iterate_entries(path, timeout))

    def rm_file(self, path: str, *, timeout: float) -> None:
        """Delete the object `path`, if it exists."""
        self._call_operation("delete_object", path, timeout)

    def put_file(self, local_path: str, path: str, mode: str = "overwrite", *, timeout: float) -> None:
        """Upload `local_path` as the object `path`. With the `mode` "create", fail if that exists."""
        precondition = {"IfNoneMatch": "*"} if mode == "create" else {}
        with open(local_path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= 2 * _MIN_PART_BYTES:
                self._call_operation("put_object", path, timeout, Body=file.read(), **precondition)
            else:
                self._upload_parts(file.fileno(), size, path, precondition, timeout)

    def read_version(self, path: str, *, timeout: float) -> ObjectVersion:
        """Return the ETag and the user metadata of the object `path`."""
        response = self._call_operation("head_object", path, timeout)
        return ObjectVersion(response["ETag"], {name.lower(): value for name, value in response["Metadata"].items()})

    def write_if_match(
        self, path: str, tag: str | None, data: bytes, metadata: dict[str, str], *, timeout: float
    ) -> None:
        """Write the object `path` if its ETag is `tag`, or with None if it does not exist."""
        precondition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        metadata = self._parameters.get("Metadata", {}) | metadata
        self._call_operation("put_object", path, timeout, Body=data, Metadata=metadata, **precondition)

    def _upload_parts(
        self, descriptor: int, size: int, path: str, precondition: dict[str, str], timeout: float
    ) -> None:
        """Run a multipart upload, and abort it after a failure, because S3 bills its parts."""
        part_bytes = max(_MIN_PART_BYTES, math.ceil(size / _MAX_PART_COUNT))
        upload_id = self._call_operation("create_multipart_upload", path, timeout)["UploadId"]
        receipt_names = ["ETag"]
        if algorithm := self._parameters.get("ChecksumAlgorithm"):
            receipt_names.append(f"Checksum{algorithm.upper()}")

        def upload_part(part_index: int) -> dict[str, Any]:
            data = os.pread(descriptor, part_bytes, part_index * part_bytes)
            part = {"PartNumber": part_index + 1}
            response = self._call_operation("upload_part", path, timeout, UploadId=upload_id, Body=data, **part)
            return part | {name: response[name] for name in receipt_names}

        try:
            with ThreadPool(self._upload_thread_count, "upload") as pool:
                parts = list(pool.map(upload_part, range(math.ceil(size / part_bytes))))
            completion = {"UploadId": upload_id, "MultipartUpload": {"Parts": parts}, **precondition}
            self._call_operation("complete_multipart_upload", path, timeout, **completion)
        except BaseException:
            with suppress(Exception):
                self._call_operation("abort_multipart_upload", path, timeout, UploadId=upload_id)
            raise

    def _iterate_entries(self, path: str, timeout: float, **parameters: Any) -> Iterator[dict[str, Any]]:
        """Yield the entries of the directory `path`. A prefix without keys raises `FileNotFoundError`."""
        location = self._parse_path(path.rstrip("/"))
        prefix = location["Key"] and location["Key"] + "/"
        parameters |= {"Bucket": location["Bucket"], "Prefix": prefix, "Delimiter": "/"}
        is_missing = bool(prefix)
        while True:
            page = self._client.call_operation("list_objects_v2", timeout, **parameters)
            for entry in page.get("CommonPrefixes", []):
                is_missing = False
                yield {"name": entry["Prefix"][:-1], "type": "directory", "size": 0}
            for entry in page.get("Contents", []):
                is_missing = False
                entry_type = "directory" if entry["Key"].endswith("/") else "file"
                yield {"name": entry["Key"], "type": entry_type, "size": entry["Size"]}
            if not page.get("IsTruncated"):
                break
            parameters["ContinuationToken"] = page["NextContinuationToken"]
        if is_missing:
            raise FileNotFoundError(path)

    def _call_operation(self, method: str, path: str, timeout: float, **parameters: Any) -> Any:
        return self._client.call_operation(method, timeout, **self._parse_path(path), **parameters)

    def _parse_path(self, path: str) -> dict[str, str]:
        """Return the request parameters that identify the object `path`."""
        if _CREDENTIALS_PATTERN.match(path):  # botocore's error would contain them.
            raise ValueError("an S3 URL cannot contain credentials. Pass them as `key` and `secret` in storage_options")
        match = _PATH_PATTERN.fullmatch(path)
        assert match is not None
        key, _, version_id = match["key"].partition("?versionId=")
        if version_id and self._is_version_aware:
            return {"Bucket": match["bucket"], "Key": key, "VersionId": version_id}
        return {"Bucket": match["bucket"], "Key": match["key"]}


class _FileSystemCache:
    """The file systems of this process. A forked child must share neither their connections nor their locks."""

    def __init__(self) -> None:
        self._clear_filesystems()
        os.register_at_fork(after_in_child=self._clear_filesystems)

    def _clear_filesystems(self) -> None:
        self._lock = threading.Lock()
        self._filesystems: dict[str, S3FileSystem] = {}

    def get_filesystem(self, options: dict[str, Any]) -> S3FileSystem:
        """Return the file system for `options`. Concurrent callers wait for one of them to create it."""
        cache_key = tokenize(options)
        with self._lock:
            if cache_key not in self._filesystems or options.get("skip_instance_cache"):
                self._filesystems[cache_key] = S3FileSystem(**options)
            return self._filesystems[cache_key]


get_s3_filesystem = _FileSystemCache().get_filesystem
