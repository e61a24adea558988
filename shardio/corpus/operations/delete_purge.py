"""The purge, which follows the commit of `delete` and removes every file that may still contain a deleted sample.

A marker in the transaction directory exists from before the commit until the purge is complete, so that a rerun
finishes it.
"""

from contextlib import suppress

from shardio.corpus.cleanup import list_stored_files
from shardio.corpus.operations.annotation_log import update_annotation_log
from shardio.corpus.segments import COLUMN_FILE_CACHE_NAME
from shardio.corpus.session import Activity, WriteSession
from shardio.errors import CorpusError
from shardio.format import layout
from shardio.storage.cache_directory import evict_entries, get_private_directory
from shardio.storage.local import PARTIAL_PREFIX
from shardio.storage.options import RemoteOptions
from shardio.storage.range_cache import remove_cached_files
from shardio.storage.store import Store


def list_purge_markers(store: Store) -> set[str]:
    """Return the markers of the deletions that have not finished."""
    names = store.list_file_sizes(layout.TRANSACTION_DIRECTORY)
    return {name for name in names if name.startswith(layout.PURGE_PREFIX)}


def purge_files(session: WriteSession) -> int:
    """Remove the files of shardio that the current version does not reference, and return their count.

    Args:
        session: A closed session.

    Raises:
        CorpusError: Another writer is registered. It may publish those files, or write more from an earlier version.
    """
    store = session.store
    markers = list_purge_markers(store)
    stored_names = list_stored_files(store)
    if layout.ANNOTATION_LOG_FILE in stored_names or any(map(layout.is_annotated, stored_names)):
        update_annotation_log(store)
    candidate_names = set(filter(_is_purgeable, stored_names))

    def select_names(activity: Activity) -> set[str]:
        if activity.writers:
            raise CorpusError(
                f"{store}: the deletion is incomplete. The samples are no longer in the corpus, but the files that "
                "contain them cannot be removed while another writer is registered. Run this command again when that "
                f"writer has finished. If it was killed, first delete {store.get_url(activity.writers[0].file_name)}"
            )
        names = candidate_names - activity.current.open_index(store).list_files()
        _purge_caches(store, names)  # A rerun after a kill cannot list the files that were already removed.
        return names

    removed_names = session.delete_files(select_names)
    _purge_caches(store, removed_names)  # A running reader may have cached them again.
    store.remove_files(markers)
    return len(removed_names)


def _purge_caches(store: Store, names: set[str]) -> None:
    """Remove this node's cached ranges of `names`, and all its column files, whose names identify no corpus."""
    cache_root = RemoteOptions().cache_root
    remove_cached_files(cache_root, store, names)
    with suppress(OSError):
        evict_entries(get_private_directory(cache_root, COLUMN_FILE_CACHE_NAME), max_bytes=0)


def _is_purgeable(name: str) -> bool:
    """Return whether shardio writes a file called `name` with data of samples. The user's own files are kept."""
    return (
        layout.parse_shard_id(name) is not None
        or layout.is_table_or_column_file(name)
        or name.startswith(PARTIAL_PREFIX)
        or name in (layout.BAD_SAMPLES_FILE, layout.TRANSACTION_MARKER_FILE)
        or bool(layout.TRANSACTION_FILE_PATTERN.fullmatch(name) or layout.STAGING_PATTERN.fullmatch(name))
    )
