"""The transaction that creates a corpus, overwrites it or appends to it, under the commit protocol of `session`."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Literal, Self

from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.checkpoint import TransactionMarker
from shardio.corpus.cleanup import delete_unreferenced_files
from shardio.corpus.index import CorpusIndex
from shardio.corpus.pending_shards import PendingShards
from shardio.corpus.segments import write_column_files
from shardio.corpus.session import Snapshot, WriteSession, create_conflict_error
from shardio.errors import CorpusError, SettingsError, ShardioError
from shardio.format import layout
from shardio.format.manifest import Manifest
from shardio.format.rows import hash_key
from shardio.format.schema import parse_rows
from shardio.format.shard_index import ShardSummary
from shardio.format.tables import write_tables
from shardio.storage.ranges import compute_checksum
from shardio.storage.store import Store

WriteMode = Literal["create", "overwrite", "append"]

_CONCURRENT_CHECKPOINT_READS = 16

_logger = logging.getLogger("shardio")


def get_write_mode(overwrite: bool, append: bool) -> WriteMode:
    """Return the mode that the `overwrite` and `append` flags select."""
    if overwrite and append:
        raise SettingsError("overwrite and append are mutually exclusive. Set only one of them", parameter="append")
    if overwrite:
        return "overwrite"
    return "append" if append else "create"


class WriteTransaction:
    """Shards that are being written, and that become visible together on `commit`. It can be pickled.

    Call `begin`, then `register_input`, write the `shards`, and `commit`. In any case, call `close`.

    Attributes:
        store: The corpus directory.
        first_shard_id: The id of the first new shard.
        base_index: The index of the corpus that is appended to, or None if there is none.
        shards: Writes the new shards.
    """

    def __init__(self, session: WriteSession, base: Snapshot, first_shard_id: int, is_append: bool) -> None:
        self.store = session.store
        self.first_shard_id = first_shard_id
        self.base_index = base.open_index(self.store) if is_append and base.manifest else None
        self.shards = PendingShards(session, self._check_no_conflict)
        self._session = session
        self._base = base
        self._is_append = is_append
        self._part_prefix = ""

    @classmethod
    def begin(cls, store: Store, mode: WriteMode) -> Self:
        """Start a transaction in `store`, or join the unfinished one.

        Raises:
            CorpusError: `store` contains a corpus or shards, and `mode` does not permit that.
        """
        base = Snapshot.read(store)
        _resume_cleanup(store, base)
        if base.data is not None and mode == "create":
            raise CorpusError(f"{store}: a corpus already exists. Use overwrite or append, or another destination")

        if base.data is not None and mode == "append":
            Manifest.parse(store, base.data)  # It raises if the manifest is corrupt.
            session = WriteSession(store, base.generation)
            base = Snapshot.read(store)  # Only now are the files of the current version protected from deletion.
            first_shard_id = Manifest.parse(store, base.data).shard_ids.stop
        else:
            first_shard_id = _find_first_shard_id(store, base)
            if first_shard_id and mode != "overwrite":
                if Snapshot.read(store) != base:
                    return cls.begin(store, mode)
                raise CorpusError(
                    f"{store}: the directory contains shards but no {layout.MANIFEST_FILE}. Use overwrite to replace "
                    f"them, or run `shardio index {store}` to rebuild their index"
                )
            # An append that finds no corpus can extend the one that another writer creates in the meantime.
            session = WriteSession(store, "0" if mode == "append" else base.generation)

        transaction = cls(session, base, first_shard_id, is_append=mode == "append")
        with session.detect_replacement():
            TransactionMarker(base.checksum, first_shard_id, transaction.base_index is not None).write(store)
        return transaction

    def register_input(self, input_fingerprint: str) -> None:
        """Identify the input of all shards. Processes with the same input cooperate, and others use separate names."""
        plan_id = compute_checksum(f"{input_fingerprint} {self.first_shard_id}".encode())
        self._part_prefix = layout.format_part_name(input_fingerprint, "")
        self._session.set_plan_id(plan_id)
        activity = self._session.read_activity()
        foreign_names = [writer.file_name for writer in activity.shard_writers if writer.plan_id != plan_id]
        if self._is_append:  # The other modes supersede a job array that has no running part.
            part_names = filter(layout.PART_PATTERN.fullmatch, activity.transaction_files)
            foreign_names += [name for name in part_names if not name.startswith(self._part_prefix)]
        self.shards.select_names(activity, foreign_names)

    def commit(
        self, input_fingerprints: Mapping[int, str], keep_checkpoints: bool = False, with_columns: bool = True
    ) -> Manifest:
        """Make the new shards visible atomically, delete the files that are no longer needed, and return the manifest.

        An append is rebased on the appends and annotations that were committed since `begin`.

        Args:
            input_fingerprints: The expected input fingerprint of each new shard, by shard id.
            keep_checkpoints: Skip the cleanup, so that a later transaction can reuse the shards.
            with_columns: Whether to store column files. Without them, the first scan on each node builds them.

        Raises:
            CorpusError: A shard has no matching checkpoint, there are no samples, or another commit conflicts.
        """
        with self._session.detect_replacement():
            manifest = self._session.commit(
                partial(self._build_manifest, sorted(input_fingerprints.items()), with_columns, [])
            )
        if not keep_checkpoints:
            self.clean_up(manifest)
        return manifest

    def close(self) -> None:
        """Unregister this process. Finished shards that were not committed remain for a rerun."""
        self._session.close()

    def clean_up(self, committed: Manifest | None = None) -> None:
        """Close the transaction and delete unreferenced files. A failure is only logged, because a commit stands."""
        if self._session.is_in_doubt:
            return
        try:
            self.close()
            activity = self._session.read_activity()
            if committed:  # The remaining processes with this input cannot commit the same keys again.
                plan_id = self._session.registration.plan_id
                self.store.remove_files(peer.file_name for peer in activity.shard_writers if peer.plan_id == plan_id)
                self.remove_part_markers()
            if activity.current.manifest:
                delete_unreferenced_files(self._session, committed.id if committed and not self._is_append else None)
        except ShardioError as error:
            _logger.warning("%s: unreferenced files remain until the next write: %s", self.store, error)

    def remove_part_markers(self) -> None:
        """Delete the files that mark the parts of this transaction's job array as finished."""
        names = filter(layout.PART_PATTERN.fullmatch, self.store.list_file_sizes(layout.TRANSACTION_DIRECTORY))
        self.store.remove_files(name for name in names if name.startswith(self._part_prefix))

    def _check_no_conflict(self, current: Snapshot) -> None:
        """Raise unless `current` is the base version or, for an append, extends or annotates it."""
        self._session.check_generation(current)
        can_rebase = self._is_append and current.manifest is not None
        if current.data != self._base.data and not can_rebase:
            raise create_conflict_error(self.store)

    def _build_manifest(
        self, shard_inputs: list[tuple[int, str]], with_columns: bool, attempts: list[Manifest], current: Snapshot
    ) -> Manifest:
        """Write the tables that add the shards to `current`, and append their manifest to `attempts`."""
        base_index = self.base_index
        if current.manifest and current.data != self._base.data:
            base_index = current.open_index(self.store)
            # If the response to a conditional write is lost, its retry can fail although the write succeeded.
            if attempts and base_index.extends(attempts[-1]):
                return base_index.manifest
        self._check_no_conflict(current)
        if base_index:
            self._check_unique_keys(base_index, map(self._read_summary, shard_inputs))
        with ThreadPool(_CONCURRENT_CHECKPOINT_READS, "checkpoints") as pool:
            summaries = map_ordered(pool, self._read_summary, shard_inputs, _CONCURRENT_CHECKPOINT_READS)
            manifest = write_tables(self.store, summaries, base_index)
        if with_columns:
            manifest = write_column_files(self.store, manifest, base_index.manifest.shard_count if base_index else 0)
        attempts.append(manifest)
        return manifest

    def _read_summary(self, shard_input: tuple[int, str]) -> ShardSummary:
        if checkpoint := self.shards.read_checkpoint(*shard_input):
            return checkpoint.summary
        self._check_no_conflict(Snapshot.read(self.store))
        shard_id, _ = shard_input
        raise CorpusError(
            f"{self.store}: shard {shard_id} is missing, or was written from different input, so this operation was "
            "not committed. Run it again"
        )

    def _check_unique_keys(self, index: CorpusIndex, summaries: Iterable[ShardSummary]) -> None:
        """Raise if a new shard has a key that was appended to `index` since `begin`."""
        shard_indices = range(self.first_shard_id - index.manifest.first_shard_id, index.manifest.shard_count)
        if not shard_indices:
            return
        appended_hashes = {hash_key(row["key"]) for rows in index.iterate_rows_by_shard(shard_indices) for row in rows}
        for summary in summaries:
            data = self.store.read_file(summary.rows_name)
            for _, offset, size, _ in summary.pages:
                for row in parse_rows(data[offset : offset + size]):
                    if hash_key(row["key"]) in appended_hashes:
                        raise CorpusError(
                            f"{self.store}: another writer appended the key {row['key']!r} after this operation "
                            "started, so this one was not committed. Run it again without the duplicate keys"
                        )


def _resume_cleanup(store: Store, current: Snapshot) -> None:
    """Finish the cleanup of a writer that was killed after it had created or overwritten the corpus."""
    marker = TransactionMarker.read(store)
    if marker and current.manifest and marker.first_shard_id == current.manifest.first_shard_id:
        session = WriteSession(store, current.generation)
        session.close()
        delete_unreferenced_files(session, current.manifest.id)


def _find_first_shard_id(store: Store, base: Snapshot) -> int:
    """Return the first shard id of a new corpus: that of the unfinished transaction, or one after all others."""
    if base.manifest:
        last_shard_id = base.manifest.shard_ids[-1]
    else:
        # An external shard has a rows file but no tar.
        index_files = () if base.data is None else store.list_file_sizes(layout.INDEX_DIRECTORY)
        last_shard_id = max(layout.parse_shard_ids([*index_files, *store.list_file_sizes()]), default=-1)
    # If a concurrent process wrote one of the listed shards, it wrote its marker first.
    marker = TransactionMarker.read(store)
    if marker and marker.manifest_checksum == base.checksum and not marker.is_append:
        return marker.first_shard_id
    # One id is skipped, so that even the tars alone show that the new shards do not continue the old ones.
    return 0 if last_shard_id < 0 else last_shard_id + 2
