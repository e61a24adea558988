"""Delete the files of a replaced corpus, and those of transactions that will not commit."""

from functools import partial

from shardio.corpus.session import Activity, Snapshot, WriteSession
from shardio.errors import CorruptIndexError
from shardio.format import layout
from shardio.storage.local import PARTIAL_PREFIX
from shardio.storage.store import Store

_DIRECTORIES = (
    "",
    layout.INDEX_DIRECTORY,
    layout.SIDECAR_DIRECTORY,
    layout.STAGING_DIRECTORY,
    layout.TRANSACTION_DIRECTORY,
)


def list_stored_files(store: Store) -> set[str]:
    """Return the names of the files in all directories that shardio writes to."""
    return {name for directory in _DIRECTORIES for name in store.list_file_sizes(directory)}


def delete_unreferenced_files(session: WriteSession, replacement_id: str | None = None) -> None:
    """Delete what the current version does not reference. Files that another writer may publish are left to it.

    Args:
        session: A closed session, so that the last of several writers to finish sees none of the others.
        replacement_id: The id of the corpus if it was just created or overwritten. Earlier tables are then deleted
            too; after an append, open readers still use them.
    """
    store = session.store
    session.delete_files(partial(_select_unreferenced_files, store, list_stored_files(store), replacement_id))
    # The marker is deleted last, so that the next transaction completes an interrupted cleanup.
    if not session.read_activity().shard_writers:
        store.remove_files([layout.TRANSACTION_MARKER_FILE])


def _select_unreferenced_files(
    store: Store, names: set[str], replacement_id: str | None, activity: Activity
) -> set[str]:
    index = activity.current.open_index(store)
    manifest = index.manifest
    try:
        referenced_names = index.list_files()
    except CorruptIndexError:  # The session is closed, so another writer may have replaced and deleted these tables.
        current = Snapshot.read(store)
        if current == activity.current:
            raise
        return _select_unreferenced_files(store, names, replacement_id, activity._replace(current=current))
    unreferenced_names = names - referenced_names
    orphan_rows_names = set(map(layout.to_rows_name, filter(layout.TAR_PATTERN.fullmatch, unreferenced_names)))
    is_replacement = manifest.id == replacement_id and not any(map(layout.is_annotated, referenced_names))
    # The finished parts of a job array have no process, but the last part will publish their shards.
    has_pending_parts = not is_replacement and any(map(layout.PART_PATTERN.fullmatch, activity.transaction_files))
    has_pending_shards = has_pending_parts or bool(activity.shard_writers)

    def is_deletable(name: str) -> bool:
        shard_id = layout.parse_shard_id(name)
        if shard_id is not None and shard_id < manifest.first_shard_id:
            return True
        if layout.TAR_PATTERN.fullmatch(name) or layout.TRANSACTION_FILE_PATTERN.fullmatch(name):
            return not has_pending_shards
        if shard_id is not None and not layout.is_annotated(name):
            # Other rows files belong to versions before an annotation, and expire with the annotation log.
            is_uncommitted = shard_id not in manifest.shard_ids or name in orphan_rows_names
            return is_uncommitted and not has_pending_shards
        if activity.writers:
            return False
        if layout.is_table_or_column_file(name) or name == layout.ANNOTATION_LOG_FILE:
            return is_replacement
        if layout.STAGING_PATTERN.fullmatch(name) or name.startswith(layout.SELECTION_PREFIX):
            return is_replacement
        return name.startswith(PARTIAL_PREFIX) or bool(layout.COMMIT_LOCK_PATTERN.fullmatch(name))

    return set(filter(is_deletable, unreferenced_names))
