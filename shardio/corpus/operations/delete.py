"""`delete`: remove samples from a corpus, and their data from all of its files."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.cleanup import list_stored_files
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.expressions import Expression
from shardio.corpus.index import CorpusIndex
from shardio.corpus.metadata import iterate_keys, iterate_metadata, resolve_columns
from shardio.corpus.operations.delete_purge import list_purge_markers, purge_files
from shardio.corpus.operations.delete_rewrite import CorpusRewriter, list_affected_shards
from shardio.corpus.session import Activity, Snapshot, WriteSession, create_conflict_error
from shardio.errors import CorpusError, ExistingFileError, SettingsError, ShardioError
from shardio.format import layout
from shardio.format.manifest import Manifest
from shardio.format.media import ARRAY_FORMAT, MEDIA_KEY, MediaEntry
from shardio.format.rows import Row, encode_json
from shardio.storage import StorageOptions, open_store
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import compute_checksum
from shardio.validation import validate_value

_MAX_EXAMPLES = 5


@dataclass(kw_only=True, slots=True)
class DeletionReport:
    """The result of `delete`, or in a dry run what it would do.

    Attributes:
        deleted: The number of deleted samples.
        remaining: The number of remaining samples.
        examples: The keys of the first five deleted samples.
        rewritten_shards: The number of shards that contained deleted samples.
        removed_files: The number of removed files. It is 0 in a dry run.
        unknown_keys: The requested keys that no sample has.
        external_files: The files outside the corpus that deleted samples referenced. They are not modified.
        shared_keys: The remaining samples that store the same audio bytes as a deleted sample.
    """

    deleted: int
    remaining: int
    examples: list[str] = field(default_factory=list)
    rewritten_shards: int = 0
    removed_files: int = 0
    unknown_keys: list[str] = field(default_factory=list)
    external_files: list[str] = field(default_factory=list)
    shared_keys: list[str] = field(default_factory=list)

    def format_remaining_audio(self) -> str:
        """Return where the data of deleted samples remains, or "" if no such location is known."""
        locations = []
        if self.external_files:
            locations.append(f"the external files {format_examples(self.external_files)}")
        if self.shared_keys:
            locations.append(f"the samples {format_examples(self.shared_keys)}, which store the same audio bytes")
        return ", and in ".join(locations)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `shardio delete --json` prints."""
        return asdict(self)


def delete(
    corpus: str | os.PathLike[str],
    *,
    keys: str | Iterable[str] | None = None,
    where: str | None = None,
    dry_run: bool = False,
    skip_unknown: bool = False,
    allow_remaining_audio: bool = False,
    storage_options: StorageOptions | None = None,
    on_progress: Callable[[str, int | None, int], None] = lambda *_: None,
) -> DeletionReport:
    """Remove samples permanently and atomically, and remove every file of the corpus that contained their data.

    Only the shards with selected samples are rewritten. The other samples keep their order, annotations and bytes.
    Earlier versions and the unpublished work of killed jobs are removed too. After a kill, repeat the call.

    Args:
        corpus: The corpus directory, as a path or URL.
        keys: Select the samples with these keys.
        where: Select the samples that satisfy this condition. With `keys`, a sample must match both.
        dry_run: Only return the report.
        skip_unknown: Skip keys that no sample has, instead of raising an error. A repeated call always skips them.
        allow_remaining_audio: Delete even if the audio remains in external files, or in other samples.
        storage_options: Keyword arguments for the fsspec file system of `corpus`.
        on_progress: Called with the name of a stage, its sample count or None, and the number of samples processed
            since the previous call.

    Returns:
        The counts of deleted and remaining samples, and the locations in which deleted audio remains.

    Raises:
        SettingsError: There is no selection, it is invalid, it matches every sample, or its audio would remain.
        CorruptShardError: A sample that must be copied is corrupt. The corpus is unchanged.
        CorpusError: Another writer committed first, or prevents the removal of the old files.

    Example:
        report = shardio.delete("corpus", where='speaker == "s12"', dry_run=True)
        print(report.deleted, report.examples)
    """
    if keys is None and where is None:
        raise SettingsError("no samples are selected. Use --where, --key or --key-file (where= or keys=)")
    keys = validate_value("keys", keys, tuple[str, ...] | None)
    where = validate_value("where", where, str | None)
    store = open_store(corpus, storage_options)
    base = Snapshot.read(store)
    # Without a cache, this operation does not copy the rows that it deletes to the node's disk.
    corpora = ConcatIndex([corpus], storage_options, RemoteOptions(cache_size=0))
    index, *other_indexes = corpora.corpora
    if other_indexes:
        raise SettingsError(f"corpus must be one directory, got a pattern that matches {corpora}", parameter="corpus")
    if index.manifest != base.manifest:
        raise create_conflict_error(store)

    markers = list_purge_markers(store)
    selection_id = compute_checksum(encode_json([index.manifest.first_shard_id, keys and sorted(keys), where]))
    is_rerun = store.read_optional_file(layout.SELECTION_PREFIX + selection_id) is not None
    is_deleted, unknown_keys = _select_samples(corpora, keys, where, is_rerun, partial(on_progress, "Selecting"))
    report = _build_report(index, is_deleted, partial(on_progress, "Checking"))
    report.unknown_keys = unknown_keys
    _check_selection(corpora, report, skip_unknown or is_rerun or dry_run, allow_remaining_audio or dry_run)
    if dry_run or not (report.deleted or markers):
        return report

    # A run that only purges registers for no version, so it obstructs no other writer if it is killed.
    session = WriteSession(store, base.generation, (base if report.deleted else Snapshot(None, None)).exact_plan_id)
    with closing(session):
        if report.deleted:
            _commit_deletion(session, base, index, is_deleted, selection_id, partial(on_progress, "Rewriting"))
    report.removed_files = purge_files(session)
    return report


def format_examples(names: list[str]) -> str:
    """Return the first of `names` as text, followed by the count of the others."""
    text = ", ".join(map(repr, names[:_MAX_EXAMPLES]))
    return f"{text} and {len(names) - _MAX_EXAMPLES:,} more" if len(names) > _MAX_EXAMPLES else text


def _select_samples(
    corpora: ConcatIndex,
    keys: Iterable[str] | None,
    where: str | None,
    is_rerun: bool,
    on_progress: Callable[[int | None, int], None],
) -> tuple[NDArray[np.bool_], list[str]]:
    """Return whether each row is selected, and those of `keys` that no sample has."""
    is_selected = np.full(corpora.sample_count, keys is None)
    unknown_keys = dict.fromkeys(keys or ())
    for row_id, key in enumerate(iterate_keys(corpora) if unknown_keys else ()):
        if key in unknown_keys:
            is_selected[row_id] = True
            del unknown_keys[key]
        on_progress(corpora.sample_count, 1)
    if where is not None:
        condition = Expression(where)
        is_match = np.zeros_like(is_selected)
        try:
            resolve_columns(corpora, condition.names)
        except SettingsError:
            if not is_rerun:  # Otherwise only the deleted samples had the field.
                raise
        else:
            for sample in iterate_metadata(corpora, None, condition, None, condition.evaluate_batch):
                is_match[sample.row_id] = True
        is_selected &= is_match
    return is_selected, list(unknown_keys)


def _build_report(
    index: CorpusIndex, is_deleted: NDArray[np.bool_], on_progress: Callable[[int | None, int], None]
) -> DeletionReport:
    shard_indices = list_affected_shards(index, is_deleted)
    deleted_count = int(is_deleted.sum())
    report = DeletionReport(
        deleted=deleted_count, remaining=len(is_deleted) - deleted_count, rewritten_shards=len(shard_indices)
    )
    external_files: set[str] = set()
    checksums = array("Q")
    for row in _iterate_rows(index, shard_indices, is_deleted):
        if len(report.examples) < _MAX_EXAMPLES:
            report.examples.append(row["key"])
        external_files.update(entry["file"] for entry in row[MEDIA_KEY].values() if "file" in entry)
        checksums.extend(int(entry["xxh3"], 16) for entry in _list_stored_audio(row))
    report.external_files = sorted(external_files)
    if not checksums:
        return report

    sorted_checksums = np.unique(checksums)
    for row in _iterate_rows(index, list_affected_shards(index, ~is_deleted), ~is_deleted):
        for entry in _list_stored_audio(row):
            checksum = np.uint64(int(entry["xxh3"], 16))
            if sorted_checksums[sorted_checksums.searchsorted(checksum, "right") - 1] == checksum:
                report.shared_keys.append(row["key"])
                break
        on_progress(report.remaining, 1)
    return report


def _iterate_rows(index: CorpusIndex, shard_indices: list[int], mask: NDArray[np.bool_]) -> Iterator[Row]:
    """Yield the rows of the shards at `shard_indices` for which `mask`, indexed by row id, is true."""
    for shard_index, rows in zip(shard_indices, index.iterate_rows_by_shard(shard_indices), strict=True):
        yield from compress(rows, mask[index.shard_first_rows[shard_index] :])


def _list_stored_audio(row: Row) -> list[MediaEntry]:
    return [entry for entry in row[MEDIA_KEY].values() if entry["format"] != ARRAY_FORMAT and "file" not in entry]


def _check_selection(
    corpora: ConcatIndex, report: DeletionReport, skip_unknown: bool, allow_remaining_audio: bool
) -> None:
    if report.unknown_keys and not skip_unknown:
        cause = (
            f"No sample has the key {format_examples(report.unknown_keys)}. To skip unknown or already deleted keys, "
            "use --skip-unknown (skip_unknown=True)"
        )
    elif not report.remaining:
        cause = (
            f"All {report.deleted:,} samples are selected, and a corpus cannot be empty. To delete them all, remove "
            "the directory"
        )
    elif (locations := report.format_remaining_audio()) and not allow_remaining_audio:
        cause = (
            f"The selected audio would remain in {locations}. `--dry-run --json` lists them all. To delete the "
            "samples regardless, use --allow-remaining-audio (allow_remaining_audio=True)"
        )
    else:
        return
    raise SettingsError(f"{corpora}: nothing was deleted. {cause}")


def _commit_deletion(
    session: WriteSession,
    base: Snapshot,
    index: CorpusIndex,
    is_deleted: NDArray[np.bool_],
    selection_id: str,
    on_progress: Callable[[int, int], None],
) -> None:
    """Replace `base` with a version without the deleted rows. It is never rebased, because the selection may change."""
    store = session.store

    def check_no_conflict() -> None:
        if Snapshot.read(store).data != base.data:
            raise create_conflict_error(store) from None

    def get_manifest(current: Snapshot) -> Manifest:
        # If the response to a conditional write is lost, its retry can fail although the write succeeded.
        if current.data != base.data and current.manifest != manifest:
            raise create_conflict_error(store)
        return manifest

    def select_uncommitted_names(activity: Activity) -> set[str]:
        return set() if activity.writers else rewriter.written_names - activity.current.open_index(store).list_files()

    used_names = [*list_stored_files(store), *index.list_files(), *session.read_activity().deleted_names]
    suffix = layout.format_rewrite_suffix(1 + max(map(layout.parse_rewrite_number, used_names)))
    rewriter = CorpusRewriter(index, is_deleted, suffix, check_no_conflict)
    try:
        manifest = rewriter.write_version(on_progress)
        store.write_file(layout.SELECTION_PREFIX + selection_id, b"")
        store.write_file(layout.PURGE_PREFIX + selection_id, b"")
        session.commit(get_manifest)
    except ShardioError as error:
        if session.is_in_doubt:
            raise
        # The new files may contain samples that a concurrent `delete` has removed.
        with suppress(ShardioError):
            session.delete_files(select_uncommitted_names)
        check_no_conflict()
        if isinstance(error, ExistingFileError):
            raise CorpusError(f"{store}: another `delete` is running, so nothing was deleted. Run it again") from None
        raise
