"""Rows and their JSON encoding. A row is one object with a sample's key, its fields and its media entries."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from shardio.errors import BadSampleError
from shardio.format.media import MEDIA_KEY
from shardio.redaction import redact_fields
from shardio.storage.ranges import compute_checksum

Row = dict[str, Any]

MAX_ROW_BYTES = 16 * 2**20
MAX_NESTING_DEPTH = 64

JOB_MARKER_PREFIX = "_map."
"""The field `_map.JOB` records what a `map_batches` job stored. Batches and listings have it only on request."""

_CHECKSUM_KEY = "_xxh3"
_CONTAINER_TYPES = (dict, list, tuple)

RESERVED_NAMES = frozenset({"key", "audio", "audio_lens", "audio_channels", "is_repeat", MEDIA_KEY, _CHECKSUM_KEY})
"""The keys that rows and batches use themselves, so that no field may have them."""


def _to_json_value(value: object) -> object:
    """Convert a NumPy or torch scalar, or a path, to a type that `json` can encode."""
    if isinstance(value, np.generic) or (getattr(value, "ndim", None) == 0 and hasattr(value, "item")):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a value of type {type(value).__name__} is not JSON serializable")


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_to_json_value)


def encode_json(document: object) -> bytes:
    """Return `document` as compact UTF-8 JSON. Stored checksums are computed over this encoding."""
    # A lone surrogate, as in an undecodable file name, has no UTF-8 form. Its Python escape is also a JSON escape.
    return _ENCODER.encode(document).encode(errors="backslashreplace")


def add_checksum(document: Row) -> Row:
    """Return a copy of `document` that embeds its own checksum, for a file whose checksum no other file records."""
    return {**document, _CHECKSUM_KEY: compute_checksum(encode_json(document))}


def parse_checksummed_json(data: bytes) -> Row | None:
    """Return the document that `add_checksum` was applied to, or None if `data` is corrupt."""
    try:
        document = json.loads(data)
    except ValueError, RecursionError:
        return None
    if not isinstance(document, dict):
        return None
    stored_checksum = document.pop(_CHECKSUM_KEY, None)
    return document if stored_checksum == compute_checksum(encode_json(document)) else None


def prepare_row_fields(fields: Row) -> int:
    """Validate that a row can store `fields`, redact their URLs in place, and return their encoded size in bytes.

    Raises:
        BadSampleError: A name is reserved, or the values are too deeply nested, too large or not JSON serializable.
    """
    if reserved_names := RESERVED_NAMES.intersection(fields):
        name = min(reserved_names)
        raise BadSampleError(f"the field name {name!r} is reserved. Rename it, for example to 'source_{name}'")
    _validate_nesting_depth(fields)
    try:
        encoded = encode_json(fields)
    except (TypeError, ValueError) as error:
        raise BadSampleError(f"the fields cannot be stored: {error}") from None
    size_bytes = len(encoded)
    if size_bytes > MAX_ROW_BYTES:
        raise BadSampleError(f"the fields take {size_bytes:,} bytes as JSON, and the limit is {MAX_ROW_BYTES:,}")
    if b"://" in encoded:
        fields.update(redact_fields(fields))
    return size_bytes


def _validate_nesting_depth(fields: Mapping[str, Any]) -> None:
    """Search breadth-first. Containers are deduplicated by identity, so cyclic references cannot multiply the work."""
    values = list(fields.values())
    for _ in range(MAX_NESTING_DEPTH):
        containers = {id(value): value for value in values if isinstance(value, _CONTAINER_TYPES)}
        values = []
        for container in containers.values():
            values.extend(container.values() if isinstance(container, dict) else container)
        if not values:
            return
    raise BadSampleError(f"the fields are nested more than {MAX_NESTING_DEPTH} deep")


def omit_job_markers[T](fields: Mapping[str, T]) -> dict[str, T]:
    """Return a copy of `fields` without the names that start with `JOB_MARKER_PREFIX`."""
    return {name: value for name, value in fields.items() if not name.startswith(JOB_MARKER_PREFIX)}


def hash_key(key: str) -> bytes:
    """Return a 16-byte digest of `key`, for sets of keys that are too large to hold as strings."""
    return xxh3_128_digest(key.encode(errors="surrogatepass"))


def has_time_range(item: Any) -> bool:
    """Return whether `item`, a segment or a word, is a dict with a finite `start` and a finite `duration` or `end`."""
    if not isinstance(item, dict):
        return False
    timestamps: list[Any] = [item.get("start"), item.get("duration", item.get("end"))]
    return all(type(value) in (int, float) and math.isfinite(value) for value in timestamps)


def is_timed_list(items: Any) -> bool:
    """Return whether `items` is a list in which every item has a time range."""
    return isinstance(items, list) and all(map(has_time_range, items))
