"""Rebuild a missing or corrupt index from the shards and sidecars, and from the annotations that are still intact."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.index import CorpusIndex, get_rows_range
from shardio.corpus.operations.annotation_log import AnnotationLog, update_annotation_log
from shardio.corpus.operations.shard_recovery import REINDEX_HINT, StoredTar, find_rewritten_rows, recover_tars
from shardio.corpus.operations.sidecar_recovery import ShardSidecars
from shardio.corpus.scan import Corruption, IndexLine, compute_file_checksum, scan_shard
from shardio.corpus.segments import write_column_files
from shardio.corpus.session import Snapshot, WriteSession, create_conflict_error
from shardio.errors import CorpusError, CorruptDataError, CorruptIndexError, CorruptShardError
from shardio.format import layout
from shardio.format.manifest import Manifest
from shardio.format.rows import hash_key
from shardio.format.schema import parse_rows
from shardio.format.shard_index import ShardIndexBuilder, ShardSummary
from shardio.format.tables import write_tables
from shardio.storage.ranges import compute_checksum
from shardio.storage.store import Store

_MAX_LISTED_FILES = 10
_LOG_LOST_MESSAGE = (
    "the corpus was annotated and the annotation log is lost, so its fields differ from those of the last version. "
    f"Any files {layout.INDEX_DIRECTORY}/shard-*-*.jsonl contain annotated rows, and "
    f"{layout.SIDECAR_DIRECTORY}/* added arrays and audio. `shardio annotate` can read both"
)


def rebuild_index(store: Store, jobs: int, on_progress: Callable[[int, int], None] = lambda *_: None) -> Manifest:
    """Rewrite the index and the manifest of the corpus in `store`, and return the manifest.

    The result is identical to the original index, so saved loader states still resume.

    Args:
        store: The corpus directory.
        jobs: The number of shards to read concurrently.
        on_progress: Called with the shard count, and the number of shards completed since the previous call.

    Raises:
        CorruptShardError: A shard is missing, or a shard or sidecar is corrupt. Nothing is committed.
        CorruptIndexError: The index of external files is lost. It cannot be rebuilt, because there are no tars.
        CorpusError: Annotations, which the tars do not contain, were lost. The rebuilt index is committed first.
    """
    base = Snapshot.read(store)
    recovered = _RecoveredIndex(store, base)
    recovered.check_tars_exist()
    annotation_losses: list[str] = []
    is_annotated = recovered.annotation_log is not None or bool(recovered.annotated_files)

    def iterate_summaries(pool: ThreadPool) -> Iterator[ShardSummary]:
        for summary, losses in map_ordered(pool, recovered.rebuild_shard, recovered.tars, 2 * jobs):
            on_progress(len(recovered.tars), 1)
            annotation_losses.extend(losses)
            yield summary

    def build_manifest(current: Snapshot) -> Manifest:
        if current.data != base.data:
            raise create_conflict_error(store)
        with ThreadPool(jobs, "index") as pool:
            manifest = write_tables(store, iterate_summaries(pool))
        if base.manifest and base.manifest.id != manifest.id:
            raise CorruptShardError(
                f"{store}: the shards have corpus id {manifest.id}, but the manifest has {base.manifest.id}. "
                f"Run `shardio verify {store}`"
            )
        return write_column_files(store, manifest)

    with closing(WriteSession(store, base.generation)) as session:
        manifest = session.commit(build_manifest)
        if is_annotated:
            update_annotation_log(store)

    if annotation_losses or recovered.has_untracked_annotation_loss(manifest):
        cause = _format_annotation_losses(annotation_losses) if annotation_losses else _LOG_LOST_MESSAGE
        raise CorpusError(f"{store}: the index is rebuilt and usable, but {cause}. Annotate again")
    return manifest


class _RebuiltShard(NamedTuple):
    summary: ShardSummary
    annotation_losses: list[str]
    """The missing sidecars, and the annotated rows file with the count of its lost rows, if any are lost."""


class _RowsFile(NamedTuple):
    name: str
    checksum: str


class _RecoveredIndex:
    """The parts of a corpus's index that are still readable.

    Attributes:
        manifest: The manifest, or None if it is missing or corrupt.
        annotation_log: The annotation log, or None if it is missing or corrupt.
        annotated_files: The annotated rows files, by shard id.
        tars: The tars of the corpus, by shard id.
    """

    def __init__(self, store: Store, base: Snapshot) -> None:
        self._store = store
        self._root_files = store.list_file_sizes()
        self.annotation_log = AnnotationLog.parse(store.read_optional_file(layout.ANNOTATION_LOG_FILE))
        self.manifest = base.manifest
        self._index: CorpusIndex | None = None
        self._shard_entries: dict[int, Any] = {}
        if base.data is not None:
            with suppress(CorruptIndexError):
                self._index = base.open_index(store)
                self._shard_entries = dict(enumerate(self._index.shards, self._index.manifest.first_shard_id))
        self.tars = self._list_tars()
        self.annotated_files = self._find_annotated_files()
        self._sidecar_names = self._find_sidecars()
        self._urls_by_key_hash: dict[bytes, str] = {}

    def check_tars_exist(self) -> None:
        """Raise an error if a shard that is not known to be external has no tar."""
        for tar in self.tars.values():
            if not tar.name or tar.name in self._root_files:
                continue
            if self.manifest and not self._shard_entries and not layout.parse_shard_ids(self._root_files):
                raise CorruptIndexError(
                    f"{self._store}: the shard table is corrupt, and there are no tars. {REINDEX_HINT}"
                )
            url = self._store.get_url(tar.name)
            raise CorruptShardError(f"{url}: the shard is missing. Restore it from a backup", url=url)

    def rebuild_shard(self, shard_id: int) -> _RebuiltShard:
        """Write a shard's rows file from its tar, preferring annotated rows where they are intact."""
        tar = self.tars[shard_id]
        sidecars = ShardSidecars(self._store, self._sidecar_names.get(shard_id, ()))
        if not tar.name:
            return _RebuiltShard(self._summarize_external_shard(shard_id, sidecars), sorted(sidecars.missing_names))
        annotated_file = self.annotated_files.get(shard_id)
        annotated_lines = self._read_intact_lines(shard_id, annotated_file) if annotated_file else {}

        builder = ShardIndexBuilder(shard_id)
        url = self._store.get_url(tar.name)
        with self._store.open_file(tar.name) as file:
            for row_index, result in enumerate(scan_shard(file, url)):
                if isinstance(result, Corruption):
                    message = f"{result}. Restore the shard from a backup, or pack again"
                    raise CorruptShardError(message, url=result.url, key=result.key)
                if not self.manifest and not tar.checksum:
                    self._check_unique_key(result.row["key"], url)
                annotated_line = annotated_lines.get(row_index)
                line = sidecars.check_line(annotated_line) if annotated_line else sidecars.restore_line(result)
                builder.add_row(line.row, line.data)
            tar_checksum = compute_file_checksum(file)
            summary = builder.finish(file.tell(), tar_checksum)
        if tar.checksum not in ("", tar_checksum):
            raise CorruptShardError(f"{url}: the shard does not match its checksum. Restore it from a backup", url=url)
        summary.tar_name = tar.name
        summary.rows_name = layout.to_rows_name(tar.name)
        summary.sidecars = list(sidecars.files)
        if annotated_lines or summary.sidecars:
            summary.rows_name = layout.format_annotated_rows_name(shard_id, summary.rows_checksum)
        self._store.write_file(summary.rows_name, bytes(builder.encoded_rows))

        losses = sorted(sidecars.missing_names)
        lost_count = summary.sample_count - len(annotated_lines)
        # If only arrays and audio were annotated, the sidecars restore the rows exactly.
        if annotated_file and lost_count > 0 and summary.rows_checksum != annotated_file.checksum:
            losses.append(f"{annotated_file.name} ({lost_count:,} of {summary.sample_count:,} samples)")
        return _RebuiltShard(summary, losses)

    def has_untracked_annotation_loss(self, rebuilt_manifest: Manifest) -> bool:
        """Return whether annotations may be lost although no annotated rows file is known to be missing or corrupt."""
        if self.manifest:
            return self.manifest.tables["shards"] != rebuilt_manifest.tables["shards"]
        if self.annotation_log:
            return False
        index_files = self._store.list_file_sizes(layout.INDEX_DIRECTORY)
        has_annotations = any(map(layout.is_annotated, index_files))
        has_sidecars = bool(self._store.list_file_sizes(layout.SIDECAR_DIRECTORY))
        return layout.ANNOTATION_LOG_FILE in self._root_files or has_annotations or has_sidecars

    def _list_tars(self) -> dict[int, StoredTar]:
        if self._shard_entries:
            entries = self._shard_entries.items()
            return {shard_id: StoredTar(entry["tar"].decode(), entry["xxh3"].decode()) for shard_id, entry in entries}
        if self.manifest:
            return {shard_id: StoredTar(self.manifest.get_tar_name(shard_id)) for shard_id in self.manifest.shard_ids}
        return recover_tars(self._store)

    def _check_unique_key(self, key: str, url: str) -> None:
        """Without any index, repeated keys are the only sign of an overwrite that release 0.1 abandoned."""
        first_url = self._urls_by_key_hash.setdefault(hash_key(key), url)
        if first_url != url:
            raise CorpusError(
                f"{first_url} and {url} both have the key {key!r}, so they belong to different versions of the corpus. "
                "Move the tars of the unwanted version and their files in index/ to another directory, and run again"
            )

    def _find_annotated_files(self) -> dict[int, _RowsFile]:
        """Return the annotated rows files by shard id, according to the shard table or else the annotation log."""
        names = [entry["rows"].decode() for entry in self._shard_entries.values()]
        if not names and self.annotation_log:
            logged_names = self.annotation_log.rows_files
            replacements = find_rewritten_rows(self._store, self.tars, logged_names)
            names = [name for name in logged_names if layout.parse_shard_id(name) not in replacements]
            names += replacements.values()
        files = {}
        for name in names:
            match = layout.ROWS_PATTERN.fullmatch(name)
            if match and match[2]:
                files[int(match[1])] = _RowsFile(name, checksum=match[2].removeprefix("-"))
        return files

    def _find_sidecars(self) -> dict[int | None, list[str]]:
        """Return the names of the sidecars by shard id, according to their table or else the annotation log."""
        names = self.annotation_log.sidecars if self.annotation_log else []
        if self._index:
            with suppress(CorruptIndexError):
                names = self._index.sidecars["file"].astype(str).tolist()
        names_by_shard = defaultdict(list)
        for name in names:
            names_by_shard[layout.parse_shard_id(name)].append(name)
        return names_by_shard

    def _summarize_external_shard(self, shard_id: int, sidecars: ShardSidecars) -> ShardSummary:
        """Summarize a shard that has no tar. Its rows file is the only record of its samples, and must be intact."""
        entry = self._shard_entries[shard_id]
        rows_range = get_rows_range(self._store, entry)
        data = self._store.read_optional_file(rows_range.name) or b""
        builder = ShardIndexBuilder(shard_id)
        try:
            rows_range.verify_checksum(data)
            for line in map(sidecars.check_line, _parse_lines(data)):
                builder.add_row(line.row, line.data)
        except CorruptDataError:
            url = self._store.get_url(rows_range.name)
            raise CorruptIndexError(f"{url}: the file is missing or corrupt. {REINDEX_HINT}") from None
        summary = builder.finish(int(entry["size"]), entry["xxh3"].decode())
        summary.tar_name = ""
        summary.rows_name = rows_range.name
        summary.sidecars = list(sidecars.files)
        if summary.rows_checksum != rows_range.checksum:
            summary.rows_name = layout.format_annotated_rows_name(shard_id, summary.rows_checksum)
            self._store.write_file(summary.rows_name, bytes(builder.encoded_rows))
        return summary

    def _read_intact_lines(self, shard_id: int, rows_file: _RowsFile) -> dict[int, IndexLine]:
        """Return the lines of `rows_file` by row index. If it is corrupt, return those of its intact pages."""
        data = self._store.read_optional_file(rows_file.name) or b""
        is_intact = compute_checksum(data) == rows_file.checksum
        pages = {0: data} if is_intact else self._select_intact_pages(shard_id, data)
        lines: dict[int, IndexLine] = {}
        for first_row_index, page in pages.items():
            with suppress(CorruptDataError):
                page_lines = list(_parse_lines(page))
                lines.update(enumerate(page_lines, first_row_index))
        return lines

    def _select_intact_pages(self, shard_id: int, data: bytes) -> dict[int, bytes]:
        """Return the pages of a shard's rows that match the page table, by the index of their first row."""
        if self._index is None:
            return {}
        try:
            page_table = self._index.pages
        except CorruptIndexError:
            return {}
        shard_pages = page_table[page_table["shard"] == shard_id - self._index.manifest.first_shard_id]
        pages = {}
        for first_row_id, _, offset, size, checksum in shard_pages.tolist():
            page = data[offset : offset + size]
            if compute_checksum(page).encode() == checksum:
                pages[first_row_id - int(shard_pages["first_row"][0])] = page
        return pages


def _parse_lines(data: bytes) -> Iterator[IndexLine]:
    for line in data.splitlines(keepends=True):
        for row in parse_rows(line):
            yield IndexLine(row, line[:-1])


def _format_annotation_losses(losses: list[str]) -> str:
    files = ", ".join(losses[:_MAX_LISTED_FILES])
    if len(losses) > _MAX_LISTED_FILES:
        files += f" and {len(losses) - _MAX_LISTED_FILES:,} more files"
    return f"annotations were lost with {files}. Those samples keep their packed fields and intact sidecars"
