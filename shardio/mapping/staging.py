"""Staging files, which hold the results of a job until they are published.

A file is immutable, and is named `staging/JOB=TOKEN-HEADER_SIZE`. It has a checksummed JSON header, one JSON line that
lists its results, and the bytes of their media in that order.
"""

import json
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.audio.arrays import StoredArray
from shardio.audio.convert import StoredAudio
from shardio.audio.decode import AudioInfo
from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.index import CorpusIndex
from shardio.errors import MapError, MissingFileError
from shardio.format.layout import STAGING_DIRECTORY
from shardio.format.manifest import Manifest
from shardio.format.media import StoredMedia
from shardio.format.rows import add_checksum, encode_json, parse_checksummed_json
from shardio.mapping.results import SampleResult, ValueType, ValueTypes
from shardio.storage.ranges import compute_checksum
from shardio.storage.store import Store

_FORMAT_VERSION = 1
_CONCURRENT_REQUESTS = 32
_MAX_WRITE_ATTEMPTS = 10

_logger = logging.getLogger("shardio")


class StagedFile(NamedTuple):
    """The header of a staging file.

    Attributes:
        name: The file's name in the corpus directory.
        shards: The attributes of the manifest that identify the shards in which `row_ids` count.
        row_ids: The row of each result.
        skipped_row_ids: The corrupt samples that the loader skipped.
        value_types: The type of each name that the job had returned.
        header_size: The offset of the body.
        body_checksum: The checksum of the body.
    """

    name: str
    shards: dict[str, Any]
    row_ids: NDArray[np.uint32]
    skipped_row_ids: list[int]
    value_types: ValueTypes
    header_size: int
    body_checksum: str

    def is_valid_in(self, index: CorpusIndex) -> bool:
        """Return whether `index` still has the samples of the results. A deletion or an overwrite changes them."""
        return index.extends(replace(index.manifest, **self.shards))


@dataclass(slots=True)
class StagingBuffer:
    """The content of the next staging file."""

    size_bytes: int = 0
    row_ids: list[int] = field(default_factory=list)
    skipped_row_ids: list[int] = field(default_factory=list)
    _records: list[bytes] = field(default_factory=list)
    _media_bytes: list[bytes] = field(default_factory=list)

    def add_result(self, row_id: int, result: SampleResult) -> None:
        """Append a copy of `result`."""
        media = {name: [len(stored.data), *stored[1:]] for name, stored in result.media.items()}
        record = encode_json([result.key, result.fields, media])
        self.row_ids.append(row_id)
        self._records.append(record)
        self.size_bytes += len(record)
        for stored in result.media.values():
            self._media_bytes.append(stored.data)
            self.size_bytes += len(stored.data)

    def write_file(self, store: Store, job_name: str, manifest: Manifest, value_types: ValueTypes) -> str:
        """Store the results, whose row ids count in the version `manifest`, and return the file's name."""
        body = b"".join([b"[", b",".join(self._records), b"]\n", *self._media_bytes])
        document = {
            "version": _FORMAT_VERSION,
            "shards": {
                "id": manifest.id,
                "first_shard_id": manifest.first_shard_id,
                "shard_count": manifest.shard_count,
            },
            "rows": self.row_ids,
            "skipped": self.skipped_row_ids,
            "types": value_types,
            "body_xxh3": compute_checksum(body),
        }
        header = encode_json(add_checksum(document)) + b"\n"
        name = f"{STAGING_DIRECTORY}/{job_name}={secrets.token_hex(8)}-{len(header)}"
        # The cleanup of a concurrent writer may remove the partial file.
        for _ in range(_MAX_WRITE_ATTEMPTS - 1):
            with suppress(MissingFileError):
                store.write_file(name, header + body)
                return name
        store.write_file(name, header + body)
        return name


def list_staged_files(store: Store, job_name: str) -> list[StagedFile]:
    """Return the headers of a job's files. A file with a corrupt header is deleted."""
    pattern = re.compile(rf"{STAGING_DIRECTORY}/{re.escape(job_name)}=\w+-\d+")
    names = sorted(filter(pattern.fullmatch, store.list_file_sizes(STAGING_DIRECTORY)))
    with ThreadPool(_CONCURRENT_REQUESTS, "staging") as pool:
        return list(filter(None, map_ordered(pool, partial(_read_header, store), names, _CONCURRENT_REQUESTS)))


def read_staged_results(store: Store, files: list[StagedFile]) -> Iterator[tuple[int, SampleResult]]:
    """Yield each row id and result of `files`.

    Raises:
        MapError: A file is corrupt. It has been deleted.
    """
    with ThreadPool(2, "staging") as pool:
        for file, data in zip(files, map_ordered(pool, store.read_file, [file.name for file in files], 1), strict=True):
            if compute_checksum(memoryview(data)[file.header_size :]) != file.body_checksum:
                store.remove_files([file.name])
                raise MapError(
                    f"{store.get_url(file.name)} did not match its checksum, and was deleted. Run the job again to "
                    f"recompute its {len(file.row_ids):,} samples"
                )
            offset = data.index(b"\n", file.header_size) + 1
            records = json.loads(data[file.header_size : offset])
            for row_id, (key, fields, media) in zip(file.row_ids.tolist(), records, strict=True):
                for name, (size, *attributes) in media.items():
                    media[name] = _restore_media(data[offset : offset + size], attributes)
                    offset += size
                yield row_id, SampleResult(key, fields, media)


def _read_header(store: Store, name: str) -> StagedFile | None:
    header_size = int(name.rpartition("-")[2])
    try:
        header = parse_checksummed_json(store.read_range(name, 0, header_size))
    except MissingFileError:  # Another process has published it.
        return None
    if header is None or header["version"] != _FORMAT_VERSION:
        _logger.warning("%s is corrupt or of another release, so its samples are recomputed", store.get_url(name))
        store.remove_files([name])
        return None
    value_types = {field_name: ValueType(*values) for field_name, values in header["types"].items()}
    row_ids = np.array(header["rows"], np.uint32)
    return StagedFile(name, header["shards"], row_ids, header["skipped"], value_types, header_size, header["body_xxh3"])


def _restore_media(data: bytes, attributes: list[Any]) -> StoredMedia:
    match attributes:
        case [list() as info, gain]:
            return StoredAudio(data, AudioInfo(*info), gain)
    return StoredArray(data, *attributes)
