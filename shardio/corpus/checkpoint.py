"""The files with which a rerun, or a process on another machine, joins an unfinished transaction."""

from dataclasses import dataclass
from typing import Any, Self

from shardio.errors import MissingFileError
from shardio.format import layout
from shardio.format.rows import Row, add_checksum, encode_json, parse_checksummed_json
from shardio.format.shard_index import ShardSummary
from shardio.storage.store import Store


@dataclass(frozen=True, kw_only=True, slots=True)
class ShardCheckpoint:
    """The record of a shard that is complete but not yet committed.

    Attributes:
        input_fingerprint: Identifies the input from which the shard was written.
        summary: The shard's entries for the corpus tables.
        metadata: JSON values that the caller needs when it reuses the shard.
    """

    input_fingerprint: str
    summary: ShardSummary
    metadata: dict[str, Any]

    @classmethod
    def read(cls, store: Store, name: str) -> Self | None:
        """Return the checkpoint in the file `name`, or None if it is missing or corrupt."""
        document = _read_document(store, name)
        if not document:
            return None
        summary = ShardSummary.from_json(document["shard"])
        return cls(input_fingerprint=document["source"], summary=summary, metadata=document["notes"])

    def write(self, store: Store, name: str) -> None:
        """Store the checkpoint in the file `name`."""
        document = {"source": self.input_fingerprint, "shard": self.summary.to_json(), "notes": self.metadata}
        _write_document(store, name, document)

    def has_shard_files(self, store: Store) -> bool:
        """Return whether the shard's files exist and have their recorded size."""
        summary = self.summary
        try:
            if summary.tar_name and store.get_status(summary.tar_name).size != summary.size_bytes:
                return False
            return store.get_status(summary.rows_name).size == summary.rows_size_bytes
        except MissingFileError:
            return False


@dataclass(frozen=True, slots=True)
class TransactionMarker:
    """The parameters of the latest transaction. It is written before any shard, and marks the shards as uncommitted.

    Attributes:
        manifest_checksum: The checksum of the manifest file at the start, or None if there was none.
        first_shard_id: The id of the first new shard.
        is_append: Whether the shards extend the corpus, rather than replace it.
    """

    manifest_checksum: str | None
    first_shard_id: int
    is_append: bool

    @classmethod
    def read(cls, store: Store) -> Self | None:
        """Return the marker in `store`, or None if it is missing or corrupt."""
        document = _read_document(store, layout.TRANSACTION_MARKER_FILE)
        if not document:
            return None
        return cls(document["replaces"], document["first_shard"], document["appends"])

    def write(self, store: Store) -> None:
        """Replace the marker in `store`."""
        document = {"replaces": self.manifest_checksum, "first_shard": self.first_shard_id, "appends": self.is_append}
        _write_document(store, layout.TRANSACTION_MARKER_FILE, document)


def _read_document(store: Store, name: str) -> Row | None:
    return parse_checksummed_json(store.read_optional_file(name) or b"")


def _write_document(store: Store, name: str, document: Row) -> None:
    store.write_file(name, encode_json(add_checksum(document)))
