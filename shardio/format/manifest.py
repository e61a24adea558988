"""The manifest, `shardio.json`. It lists a corpus's tables and counts, and writing it commits the corpus."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from shardio.errors import CorpusError, CorruptDataError, CorruptIndexError, StorageError
from shardio.format import layout, schema
from shardio.format.derived_files import DERIVED_FILES_VALIDATOR, ColumnFile, DerivedFile, TokenCountFile
from shardio.format.media import ARRAY_FORMAT, MAX_MEDIA_COUNT, MEDIA_KEY
from shardio.format.rows import Row, add_checksum, parse_checksummed_json
from shardio.storage import urls
from shardio.storage.ranges import ByteRange
from shardio.storage.store import Store

FORMAT_VERSION = 2
"""The latest version. A corpus without sidecars is written as version 1, so that earlier releases read it."""
UNFINISHED_MESSAGE = "the corpus is unfinished: its write was never committed. Rerun the command that was writing it"

_VERSION_PATTERN = re.compile(rb'"version": *(\d{1,9})')
_MAX_TABLE_HEADER_BYTES = 4096
_MAX_TABLE_ENTRY_BYTES = 256

Counts = dict[str, Any]
"""Nested dicts of sample counts: `fields[name]`, and `media[name][attribute][value]`."""


class TableFile(TypedDict):
    """A table's entry in the manifest, with its stored keys."""

    file: str
    size: int
    xxh3: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Manifest:
    """The content of `shardio.json`.

    Attributes:
        id: The checksum of the shards' checksums. It does not change when the corpus is copied or annotated.
        sample_count: The number of samples.
        size_bytes: The total size of the shards. It determines the block size, so it excludes the sidecars.
        first_shard_id: The id of the first shard. Shard ids are consecutive.
        shard_count: The number of shards.
        counts: How many samples have each field, format, sample rate and so on.
        tables: The file of each table, by table name.
        tar_names: The names of the tars that concurrent writers did not name by their shard id, by that id.
        sidecar_size_bytes: The total size of the sidecars.
        column_files: The column files, in order of their shards. They need not cover all shards.
        token_counts: The tables of stored token counts, by token field and tokenizer fingerprint.
    """

    id: str
    sample_count: int
    size_bytes: int
    first_shard_id: int
    shard_count: int
    counts: Counts
    tables: dict[str, TableFile]
    tar_names: dict[str, str] = field(default_factory=dict)
    sidecar_size_bytes: int = 0
    column_files: list[ColumnFile] = field(default_factory=list)
    token_counts: dict[str, TokenCountFile] = field(default_factory=dict)

    @property
    def derived_files(self) -> list[DerivedFile]:
        """The entries of the column files and of the token counts."""
        return [*self.column_files, *self.token_counts.values()]

    @property
    def table_files(self) -> set[str]:
        """The names of the files that the manifest lists: the tables and `derived_files`."""
        return {table["file"] for table in self.tables.values()} | {file["file"] for file in self.derived_files}

    @property
    def shard_ids(self) -> range:
        """The ids of the shards, in order."""
        return range(self.first_shard_id, self.first_shard_id + self.shard_count)

    def get_tar_name(self, shard_id: int) -> str:
        """Return the name of a shard's tar, if it has one."""
        return self.tar_names.get(str(shard_id)) or layout.format_tar_name(shard_id)

    def get_table_range(self, store: Store, table_name: str) -> ByteRange:
        """Return the byte range of a table's file in `store`."""
        table = self.tables[table_name]
        return ByteRange(store, table["file"], 0, table["size"], table["xxh3"])

    @classmethod
    def read(cls, store: Store) -> Self:
        """Read and validate the manifest of the corpus in `store`.

        Raises:
            CorpusError: There is no manifest, or its format version is not supported.
            CorruptIndexError: The manifest is corrupt.
        """
        return cls.parse(store, store.read_optional_file(layout.MANIFEST_FILE))

    @classmethod
    def parse(cls, store: Store, data: bytes | None) -> Self:
        """Like `read`, for the `data` of the manifest file, which is None if the file is missing."""
        if data is None:
            raise CorpusError(f"{store}: {_diagnose_missing_manifest(store)}")
        _validate_version(store, data)
        try:
            document = parse_checksummed_json(data)
            if document is None:
                raise CorruptDataError("is not valid JSON or does not match its checksum")
            return cls.from_json(document)
        except CorruptDataError as error:
            url = store.get_url(layout.MANIFEST_FILE)
            raise CorruptIndexError(f"{url}: the manifest {error}. {format_rebuild_hint(store)}") from None

    def encode(self) -> bytes:
        """Return the content of `shardio.json`."""
        return json.dumps(add_checksum(self.to_json()), indent=1).encode() + b"\n"

    def write(self, store: Store) -> None:
        """Write the manifest unconditionally, to a directory that no other writer uses."""
        store.write_file(layout.MANIFEST_FILE, self.encode())

    def to_json(self) -> dict[str, Any]:
        """Return the content of `shardio.json`, without its checksum. The format fixes the keys and their order."""
        tables = {
            name: {"file": table["file"], "size": table["size"], "xxh3": table["xxh3"]}
            for name, table in self.tables.items()
        }
        return {
            "format": "shardio",
            "version": FORMAT_VERSION if "sidecars" in tables else 1,
            "id": self.id,
            "samples": self.sample_count,
            "size": self.size_bytes,
            "first_shard": self.first_shard_id,
            "shards": self.shard_count,
            "counts": self.counts,
            "tables": tables,
            **({"tars": self.tar_names} if self.tar_names else {}),
            **({"sidecar_size": self.sidecar_size_bytes} if self.sidecar_size_bytes else {}),
            **({"columns": self.column_files} if self.column_files else {}),
            **({"token_counts": self.token_counts} if self.token_counts else {}),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Validate the content of `shardio.json`, ignoring unknown keys, or raise `CorruptDataError`."""
        derived_files = schema.validate_document(document, DERIVED_FILES_VALIDATOR)
        document = schema.validate_document(document, schema.MANIFEST_VALIDATOR)
        manifest = cls(
            id=document["id"],
            sample_count=document["samples"],
            size_bytes=document["size"],
            first_shard_id=document["first_shard"],
            shard_count=document["shards"],
            counts=document["counts"],
            tables=document["tables"],
            tar_names=document.get("tars", {}),
            sidecar_size_bytes=document.get("sidecar_size", 0),
            column_files=derived_files.get("columns", []),
            token_counts=derived_files.get("token_counts", {}),
        )
        manifest._validate_table_names()
        manifest._validate_table_sizes()
        return manifest

    def _validate_table_names(self) -> None:
        expected_names = {"shards", "pages"}
        for name, media_counts in self.counts["media"].items():
            if "sidecars" in media_counts:
                expected_names.add("sidecars")
            expected_names.add(f"frames/{name}")
            if has_multiple_sample_rates(self.counts, name):
                expected_names.add(f"sample_rates/{name}")
        if self.tables.keys() != expected_names:
            raise CorruptDataError(f"does not list the tables that its counts require, {sorted(expected_names)!r:.200}")

    def _validate_table_sizes(self) -> None:
        """Reject implausible counts and sizes: memory is allocated from them before any table is read."""
        max_sidecar_count = MAX_MEDIA_COUNT * self.shard_count if "sidecars" in self.tables else 0
        max_entry_count = max(self.sample_count, self.shard_count, max_sidecar_count)
        max_table_bytes = _MAX_TABLE_HEADER_BYTES + _MAX_TABLE_ENTRY_BYTES * max_entry_count
        if (
            self.sample_count > layout.MAX_SHARD_SAMPLES * self.shard_count
            or self.shard_count > self.tables["shards"]["size"]
            or any(table["size"] > max_table_bytes for table in self.tables.values())
        ):
            raise CorruptDataError(
                f"has samples={self.sample_count} and shards={self.shard_count}, "
                "which are inconsistent with each other or with its table sizes"
            )


def count_row(counts: Counts, row: Row, row_count: int = 1) -> None:
    """Add the fields and media entries of `row_count` rows like `row` to `counts`, in place."""
    field_counts = counts.setdefault("fields", {})
    for name in row:
        if name not in ("key", MEDIA_KEY):
            field_counts[name] = field_counts.get(name, 0) + row_count
    for name, entry in row[MEDIA_KEY].items():
        if entry["format"] == ARRAY_FORMAT:
            attributes = {"dtypes": entry["dtype"], "axes": len(entry["shape"])}
        else:
            attributes = {"sample_rates": entry["sample_rate"], "channels": entry["channels"]}
        attributes["formats"] = entry["format"]
        if "file" in entry:
            attributes["elsewhere"] = urls.get_scheme(entry["file"]) or "file"
        elif "sidecar" in entry:
            attributes["sidecars"] = entry["format"]
        media_counts = counts.setdefault("media", {}).setdefault(name, {})
        for attribute, value in attributes.items():
            value_counts = media_counts.setdefault(attribute, {})
            value_text = str(value)
            value_counts[value_text] = value_counts.get(value_text, 0) + row_count


def get_count_signature(row: Row) -> tuple[object, ...]:
    """Return a value that is equal only for rows that `count_row` counts alike."""
    signature: tuple[object, ...] = tuple(row)
    for name, entry in row[MEDIA_KEY].items():
        is_array = entry["format"] == ARRAY_FORMAT
        attributes = (entry["dtype"], len(entry["shape"])) if is_array else (entry["sample_rate"], entry["channels"])
        signature += (attributes, name, entry["format"], entry.get("file"), "sidecar" in entry)
    return signature


def add_counts(total: Counts, increment: Counts) -> Counts:
    """Add `increment` to `total`, in place, and return `total`."""
    for name, count in increment.items():
        if isinstance(count, dict):
            total[name] = add_counts(total.get(name, {}), count)
        else:
            total[name] = total.get(name, 0) + count
    return total


def subtract_counts(total: Counts, decrement: Counts) -> Counts:
    """Return `total` minus `decrement`, without the keys that then count no sample."""
    difference = {
        name: subtract_counts(count, decrement.get(name, {}))
        if isinstance(count, dict)
        else count - decrement.get(name, 0)
        for name, count in total.items()
    }
    return {name: count for name, count in difference.items() if count}


def count_packed_samples(media_counts: Counts) -> int:
    """Return how many of the samples that `media_counts` counts have that media field outside a sidecar."""
    return int(sum(media_counts["formats"].values()) - sum(media_counts.get("sidecars", {}).values()))


def has_multiple_sample_rates(counts: Counts, name: str) -> bool:
    """Return whether the media field `name` has more than one sample rate, and so needs a `sample_rates` table."""
    return len(counts["media"][name].get("sample_rates", ())) > 1


def format_rebuild_hint(store: Store) -> str:
    """Return the remedy for a corrupt or missing index, as the last sentence of an error message."""
    return f"Run `shardio index {store}` to rebuild it from the shards"


def _validate_version(store: Store, data: bytes) -> None:
    # A later format may use another checksum scheme, so the version is read before the checksum is verified.
    match = _VERSION_PATTERN.search(data)
    if match and int(match[1]) > FORMAT_VERSION:
        raise CorpusError(
            f"{store}: the corpus has format version {int(match[1])}, and this release supports versions up to "
            f"{FORMAT_VERSION}. Upgrade shardio"
        )


def _diagnose_missing_manifest(store: Store) -> str:
    """Return the cause and the remedy, judging by the other files in `store`."""
    with suppress(StorageError):  # Not every store supports listing.
        if store.list_file_sizes(layout.TRANSACTION_DIRECTORY):
            return UNFINISHED_MESSAGE
        if layout.parse_shard_ids(store.list_file_sizes()):
            return f"there are shards here, but {layout.MANIFEST_FILE} is missing. {format_rebuild_hint(store)}"
    return f"there is no corpus here: {layout.MANIFEST_FILE} is missing. Check the path, or run `shardio pack`"
