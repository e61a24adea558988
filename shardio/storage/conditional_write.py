"""Compare-and-swap of an object in S3 or GCS, whose result is exact even if a response is lost.

A write that succeeded without a response is retried, and the retry fails its precondition. To recognize that case, each
write stores a random id in the object's metadata, followed by the ids of the writes that preceded it.
"""

import secrets
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from shardio.errors import ExistingFileError, MissingFileError, UnsupportedRequestError
from shardio.storage.local import PARTIAL_PREFIX

if TYPE_CHECKING:
    from shardio.storage.remote import RemoteStore

_WRITE_IDS_KEY = "shardio-write-ids"
_MAX_WRITE_IDS = 32  # S3 allows 2 kB of metadata.
_MAX_ATTEMPTS = 8
_UNUSED_TAG = "1"


class ObjectVersion(NamedTuple):
    """The `tag` of an object (its ETag or generation, or None if it does not exist), and its custom `metadata`."""

    tag: str | None
    metadata: dict[str, str]

    @property
    def write_ids(self) -> list[str]:
        """The ids of the latest conditional writes, newest first."""
        return self.metadata.get(_WRITE_IDS_KEY, "").split()


def swap_object(store: RemoteStore, name: str, expected: bytes | None, data: bytes) -> bool:
    """Implement `Store.compare_and_swap` for a `store` that is known to check preconditions."""
    write_id = secrets.token_hex(8)
    version = _read_version(store, name)
    for _ in range(_MAX_ATTEMPTS):
        contents = store.read_optional_file(name) if version.tag else None
        if contents != expected:
            return False
        metadata = {_WRITE_IDS_KEY: " ".join([write_id, *version.write_ids][:_MAX_WRITE_IDS])}
        if _write_if_match(store, name, None if expected is None else version.tag, data, metadata):
            return True
        version = _read_version(store, name)
        if write_id in version.write_ids:
            return True
    raise UnsupportedRequestError("the store rejects conditional writes that match", url=store.get_url(name))


def validate_preconditions(store: RemoteStore) -> None:
    """Raise `UnsupportedRequestError` if `store` ignores preconditions, as some implementations of S3 do."""
    name = PARTIAL_PREFIX + secrets.token_hex(16)
    if not _write_if_match(store, name, _UNUSED_TAG, b"", {}):
        return
    try:  # Some stores ignore the precondition only if the object does not exist.
        if _write_if_match(store, name, _UNUSED_TAG, b"", {}):
            raise UnsupportedRequestError("the store ignores the precondition of a write", url=str(store))
    finally:
        store.remove_files([name])


def _read_version(store: RemoteStore, name: str) -> ObjectVersion:
    with suppress(MissingFileError):
        version: ObjectVersion = store.call_method(name, "read_version")
        return version
    return ObjectVersion(None, {})


def _write_if_match(store: RemoteStore, name: str, tag: str | None, data: bytes, metadata: dict[str, str]) -> bool:
    try:
        store.call_method(name, "write_if_match", tag, data, metadata, size=len(data))
    except ExistingFileError:
        return False
    except MissingFileError:
        if tag is None:  # The bucket is missing.
            raise
        return False
    return True
