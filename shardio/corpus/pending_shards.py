"""Store the shards of a transaction, and reuse those of its earlier runs.

A shard's files are created conditionally and never replaced. They have plain names, such as `shard-000007.tar`, unless
another writer may use those: then they have a random suffix. A checkpoint marks each complete shard.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardio.corpus.checkpoint import ShardCheckpoint
from shardio.corpus.scan import compute_file_checksum
from shardio.corpus.session import Activity, Snapshot, WriteSession
from shardio.errors import ExistingFileError, MissingFileError
from shardio.format import layout
from shardio.format.shard import ExternalShardWriter, ShardWriter
from shardio.format.shard_index import ShardIndexBuilder

_logger = logging.getLogger("shardio")


class PendingShards:
    """The uncommitted shards of one transaction. It can be pickled.

    Args:
        session: The transaction's session.
        check_no_conflict: Raises if the transaction can no longer commit to a version. It is called before a shard is
            stored, so that a writer that has lost stops early.
    """

    def __init__(self, session: WriteSession, check_no_conflict: Callable[[Snapshot], None]) -> None:
        self._session = session
        self._store = session.store
        self._check_no_conflict = check_no_conflict
        self._suffix = ""
        self._deleted_names: set[str] = set()

    def select_names(self, activity: Activity, foreign_names: list[str]) -> None:
        """Avoid the files that `activity` is deleting, and all plain names if there are files of other transactions."""
        self._deleted_names = set(activity.deleted_names)
        if foreign_names:
            self._suffix = layout.create_shard_suffix()
            _logger.warning(
                "%s belongs to another writer, so the new shards get unique names. If that writer was killed and will "
                "not be resumed, delete the file, and the next write will delete its shards",
                self._store.get_url(foreign_names[0]),
            )

    @contextmanager
    def write_shard(
        self, shard_id: int, input_fingerprint: str, metadata: dict[str, Any], is_retry: bool = False
    ) -> Iterator[ShardWriter]:
        """Yield the writer of a shard's tar. When the block ends, store the tar, its rows and its checkpoint.

        The checkpoint records `input_fingerprint`, and the content that `metadata` has at the end of the block.

        Raises:
            ExistingFileError: Another process stored other bytes under the name. `is_retry` selects a unique name.
        """
        suffix = self._select_suffix(shard_id, input_fingerprint, is_retry)
        tar_name = layout.format_tar_name(shard_id, suffix)
        try:
            with self._session.detect_replacement(), self._store.create_file(tar_name, exclusive=True) as file:
                writer = ShardWriter(file, shard_id, suffix)
                yield writer
                writer.finish()
                self._check_no_conflict(Snapshot.read(self._store))
        except ExistingFileError:
            if self._read_checksum(tar_name) != writer.index.summary.checksum:
                raise
        self._write_rows_and_checkpoint(writer.index, suffix, input_fingerprint, metadata)

    @contextmanager
    def write_external_shard(
        self, shard_id: int, input_fingerprint: str, metadata: dict[str, Any], is_retry: bool = False
    ) -> Iterator[ExternalShardWriter]:
        """Like `write_shard`, for a shard that has no tar because its rows reference external files."""
        suffix = self._select_suffix(shard_id, input_fingerprint, is_retry)
        writer = ExternalShardWriter(shard_id, suffix)
        yield writer
        writer.finish()
        self._check_no_conflict(Snapshot.read(self._store))
        self._write_rows_and_checkpoint(writer.index, suffix, input_fingerprint, metadata)

    def read_checkpoint(self, shard_id: int, input_fingerprint: str) -> ShardCheckpoint | None:
        """Return a shard's checkpoint, if it has `input_fingerprint` and the shard's files have their recorded size."""
        for suffix in ("", f"-{input_fingerprint}"):
            checkpoint = ShardCheckpoint.read(self._store, layout.format_checkpoint_name(shard_id, suffix))
            if (
                checkpoint
                and checkpoint.input_fingerprint == input_fingerprint
                and self._deleted_names.isdisjoint([checkpoint.summary.tar_name, checkpoint.summary.rows_name])
                and checkpoint.has_shard_files(self._store)
            ):
                return checkpoint
        return None

    def _select_suffix(self, shard_id: int, input_fingerprint: str, is_retry: bool) -> str:
        if self._suffix and not is_retry:
            return self._suffix
        if not is_retry and self._free_plain_names(shard_id, input_fingerprint):
            return ""
        return layout.create_shard_suffix()

    def _free_plain_names(self, shard_id: int, input_fingerprint: str) -> bool:
        """Delete what an earlier run left under a shard's plain names, and return whether they can be used."""
        checkpoint_name = layout.format_checkpoint_name(shard_id)
        names = {layout.format_tar_name(shard_id), layout.format_rows_name(shard_id), checkpoint_name}
        if names & self._deleted_names:
            return False
        if not any(map(self._exists, names)):
            return True
        plan_id = self._session.registration.plan_id

        def select_names(activity: Activity) -> set[str]:
            # These reads precede that of the manifest, because a commit precedes the deletion of its checkpoints.
            is_stale = self._exists(checkpoint_name) and not self.read_checkpoint(shard_id, input_fingerprint)
            manifest = Snapshot.read(self._store).manifest
            is_published = manifest is not None and shard_id < manifest.shard_ids.stop
            # A process with the same plan has no use for a stale shard, but may be about to checkpoint any other.
            is_in_use = any(writer.plan_id != plan_id or not is_stale for writer in activity.shard_writers)
            return set() if is_published or is_in_use or names & activity.deleted_names.keys() else names

        if self._session.delete_files(select_names):
            return True
        # Files without a checkpoint may be those of a killed run of this plan, and then have the expected bytes.
        has_peers = any(writer.plan_id == plan_id for writer in self._session.read_activity().shard_writers)
        return has_peers and not self._exists(checkpoint_name)

    def _write_rows_and_checkpoint(
        self, index: ShardIndexBuilder, suffix: str, input_fingerprint: str, metadata: dict[str, Any]
    ) -> None:
        summary = index.summary
        try:
            with self._session.detect_replacement(), self._store.create_file(summary.rows_name, exclusive=True) as file:
                file.write(index.encoded_rows)
        except ExistingFileError:
            if self._read_checksum(summary.rows_name) != summary.rows_checksum:
                raise
        checkpoint = ShardCheckpoint(input_fingerprint=input_fingerprint, summary=summary, metadata=metadata)
        # Other processes do not know the random suffix, so they find the checkpoint by its input.
        checkpoint_suffix = f"-{input_fingerprint}" if suffix else ""
        with self._session.detect_replacement():
            checkpoint.write(self._store, layout.format_checkpoint_name(summary.shard_id, checkpoint_suffix))

    def _read_checksum(self, name: str) -> str:
        with self._store.open_file(name) as file:
            return compute_file_checksum(file)

    def _exists(self, name: str) -> bool:
        with suppress(MissingFileError):
            self._store.read_range(name, 0, 1)  # For a missing object, `get_status` takes two requests.
            return True
        return False
