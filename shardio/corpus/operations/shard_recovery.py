"""Determine which tars were committed, in a directory whose manifest is lost.

The directory may also contain the shards of an abandoned overwrite, or of a writer that lost. Shard tables tell them
apart, because a writer stores its tables only immediately before it commits, and deletes its checkpoints
immediately after.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardio.corpus.checkpoint import ShardCheckpoint, TransactionMarker
from shardio.corpus.scan import compute_file_checksum
from shardio.errors import CorpusError, CorruptDataError, CorruptShardError
from shardio.format import layout
from shardio.format.manifest import UNFINISHED_MESSAGE
from shardio.format.tables import PAGE_DTYPE, SHARD_DTYPE, view_table
from shardio.storage.ranges import compute_checksum
from shardio.storage.store import Store

REINDEX_HINT = (
    "If the corpus references external files, index its sources again with --overwrite, and repeat any `annotate`"
)


class StoredTar(NamedTuple):
    """A shard's tar. `name` is empty for an external shard, and `checksum` is empty if it is unknown."""

    name: str
    checksum: str = ""


def recover_tars(store: Store) -> dict[int, StoredTar]:
    """Return the tars of the last committed version, by shard id.

    Raises:
        CorpusError: No version was committed, or the files do not determine which one was last.
    """
    tar_names = set(filter(layout.TAR_PATTERN.fullmatch, store.list_file_sizes()))
    index_names = store.list_file_sizes(layout.INDEX_DIRECTORY).keys()
    marker = TransactionMarker.read(store)
    if marker and not marker.manifest_checksum and not marker.first_shard_id:
        raise CorpusError(f"{store}: {UNFINISHED_MESSAGE}")
    if not tar_names:
        detail = f", only an index. {REINDEX_HINT}" if layout.parse_shard_ids(index_names) else ""
        raise CorpusError(f"{store}: the directory contains no shards{detail}")

    versions = {
        tuple(StoredTar(*fields) for fields in table[["tar", "xxh3"]].astype("U24, U16").tolist()): name
        for name, table in _read_tables(store, index_names, "shards", SHARD_DTYPE).items()
    }
    page_tables = _read_tables(store, index_names, "pages", PAGE_DTYPE).values()
    max_shard_count = max(map(len, versions), default=0)
    # A longer page table shows that the shard table of a later version is lost.
    if not versions or any(pages["shard"][-1] >= max_shard_count for pages in page_tables):
        if marker:
            raise CorpusError(f"{store}: {UNFINISHED_MESSAGE}")
        return _list_consecutive_tars(store, tar_names, index_names)
    pending_tars = _read_pending_tars(store)
    discarded_tars = {tar for tar in pending_tars if tar.name not in tar_names}
    versions = {tars: name for tars, name in versions.items() if discarded_tars.isdisjoint(tars)} or versions
    tars = _select_last_version(store, versions, tar_names)
    if not all(tar.name for tar in tars):
        raise CorpusError(f"{store}: the manifest is lost, and some shards have no tar. {REINDEX_HINT}")
    if pending_names := [tar.name for tar in tars if tar in pending_tars]:
        raise CorpusError(
            f"{store}: the manifest is lost, so it is unknown whether an interrupted write committed "
            f"{', '.join(pending_names)}. To omit those tars, move them to another directory. To include them, move "
            f"{layout.TRANSACTION_DIRECTORY}/ instead. Then run the command again"
        )
    return dict(enumerate(tars, layout.parse_shard_id(tars[0].name) or 0))


def find_rewritten_rows(store: Store, tars: dict[int, StoredTar], rows_names: Collection[str]) -> dict[int, str]:
    """Return, by shard id, the rows file that replaces each of `rows_names` whose tar `delete` has rewritten.

    The annotation log lists such outdated files if `delete` was killed before it updated the log.
    """
    if not any(layout.parse_rewrite_number(tar.name) for tar in tars.values()):
        return {}
    tables = _read_tables(store, store.list_file_sizes(layout.INDEX_DIRECTORY), "shards", SHARD_DTYPE).values()
    pairs = {pair for table in tables for pair in table[["tar", "rows"]].astype("U24, U48").tolist()}
    tar_by_rows = {rows_name: tar_name for tar_name, rows_name in pairs}
    rows_by_tar = dict(pairs)
    replacements = {}
    for rows_name in rows_names:
        shard_id = layout.parse_shard_id(rows_name)
        if shard_id in tars and rows_name in tar_by_rows and (tars[shard_id].name, rows_name) not in pairs:
            replacements[shard_id] = rows_by_tar.get(tars[shard_id].name, "")
    return replacements


def _read_pending_tars(store: Store) -> set[StoredTar]:
    """Return the tars that still have a checkpoint. Their writer may have stopped before or after its commit."""
    names = filter(layout.TRANSACTION_FILE_PATTERN.fullmatch, store.list_file_sizes(layout.TRANSACTION_DIRECTORY))
    checkpoints = filter(None, (ShardCheckpoint.read(store, name) for name in names))
    return {StoredTar(checkpoint.summary.tar_name, checkpoint.summary.checksum) for checkpoint in checkpoints}


def _read_tables(store: Store, names: Collection[str], kind: str, dtype: Any) -> dict[str, NDArray[Any]]:
    """Return the intact tables of `kind`, by file name."""
    tables = {}
    for name in names:
        match = layout.TABLE_PATTERN.fullmatch(name)
        if match and match[1] == kind and compute_checksum(data := store.read_file(name)) == match[2]:
            with suppress(CorruptDataError):
                tables[name] = view_table(data, dtype)
    return tables


def _select_last_version(
    store: Store, versions: dict[tuple[StoredTar, ...], str], tar_names: set[str]
) -> tuple[StoredTar, ...]:
    """Return the version that no other extends. Of several, return the one whose own tars are still stored."""
    candidates: dict[tuple[StoredTar, ...], set[StoredTar]] = {}
    for tars in sorted(versions, key=len, reverse=True):
        if not any(longer_tars.issuperset(tars) for longer_tars in candidates.values()):
            candidates[tars] = set(tars)
    shared_tars = set.intersection(*candidates.values())

    @cache
    def is_stored(tar: StoredTar) -> bool:
        if tar.name not in tar_names:
            return False
        with store.open_file(tar.name) as file:
            return compute_file_checksum(file) == tar.checksum

    # The cleanup after a commit deletes all the tars of the versions that it supersedes.
    stored_versions = [tars for tars in candidates if any(map(is_stored, set(tars) - shared_tars))] or list(candidates)
    # The version that `delete` wrote supersedes the one whose tars it had not yet removed.
    latest_tars = max(stored_versions, key=_get_rewrite_number)
    stored_versions = [
        tars
        for tars in stored_versions
        if _get_rewrite_number(tars) == _get_rewrite_number(latest_tars) or len(tars) > len(latest_tars)
    ]
    if len(stored_versions) > 1:
        choices = "; ".join(f"{versions[tars]} lists {tars[0].name} to {tars[-1].name}" for tars in stored_versions)
        raise CorpusError(
            f"{store}: the manifest is lost, and the directory contains several versions: {choices}. Move the tars "
            "that only the unwanted versions list to another directory, and run the command again"
        )
    return stored_versions[0]


def _get_rewrite_number(tars: tuple[StoredTar, ...]) -> int:
    return max(layout.parse_rewrite_number(tar.name) for tar in tars)


def _list_consecutive_tars(store: Store, tar_names: set[str], index_names: Collection[str]) -> dict[int, StoredTar]:
    # A remaining rows file shows that its shard existed, even if the tar is missing.
    shard_ids = layout.parse_shard_ids([*tar_names, *index_names])
    tars = {
        shard_id: StoredTar(layout.format_tar_name(shard_id)) for shard_id in range(shard_ids[0], shard_ids[-1] + 1)
    }
    rewritten_names = sorted(filter(layout.parse_rewrite_number, tar_names), key=layout.parse_rewrite_number)
    suffixed_names = tar_names.difference(rewritten_names, (tar.name for tar in tars.values()))
    tars |= {layout.parse_shard_id(name) or 0: StoredTar(name) for name in rewritten_names}
    if suffixed_names:
        raise CorpusError(
            f"{store}: the manifest and the shard table are lost, so it is unknown whether {min(suffixed_names)}, of a "
            "concurrent writer, was committed. Pack the tars that belong to the corpus into a new directory"
        )
    for tar in tars.values():
        if tar.name not in tar_names:
            url = store.get_url(tar.name)
            raise CorruptShardError(
                f"{url}: the shard is missing. Restore it from a backup. If the later shards are those of an "
                "interrupted overwrite, move them and their files in index/ to another directory",
                url=url,
            )
    return tars
