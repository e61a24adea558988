"""Write a new version of a corpus's fields.

Changed rows, sidecars and tables are written to new, content-addressed files before the commit. Readers that opened the
previous version therefore keep reading it.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.index import CorpusIndex
from shardio.corpus.operations.matching import AnnotationMatcher
from shardio.corpus.operations.media_checks import check_annotated_version
from shardio.corpus.operations.media_spool import MediaSpool
from shardio.corpus.operations.sidecar_update import EntryChanges, ShardUpdate, write_shard_sidecars
from shardio.corpus.segments import compute_rows_checksum, is_current, write_column_files
from shardio.corpus.session import Snapshot, create_conflict_error
from shardio.errors import BadSampleError
from shardio.format import layout
from shardio.format.derived_files import TokenCountFile
from shardio.format.manifest import Counts, Manifest, add_counts, count_row, has_multiple_sample_rates, subtract_counts
from shardio.format.media import MAX_MEDIA_COUNT, MEDIA_KEY, sort_media_entries
from shardio.format.rows import MAX_ROW_BYTES, Row
from shardio.format.shard_index import ShardIndexBuilder, SidecarFile
from shardio.format.tables import build_page_table, build_sidecar_table, write_table

_CONCURRENT_UPLOADS = 8
_MAX_PENDING_ENTRIES = 2**16
"""Bounds the media entries of the shards whose sidecars are being written. Each takes about 1 kB of memory."""


@dataclass(kw_only=True, slots=True)
class _ShardChange:
    """The result of annotating the rows file with `base_checksum`. It has no `pages` if no row changed.

    `old_counts` and `new_counts` count the shard's rows, and `lengths` has the frame counts and sample rates of each
    media field that changed, up to the last sample that has it.
    """

    base_checksum: bytes
    changed_count: int = 0
    changed_fields: set[str] = field(default_factory=set)
    old_counts: Counts = field(default_factory=dict)
    new_counts: Counts = field(default_factory=dict)
    rows_entry: tuple[str, int, str] | None = None
    pages: NDArray[Any] | None = None
    sidecars: list[SidecarFile] = field(default_factory=list)
    lengths: dict[str, NDArray[np.uint32]] = field(default_factory=dict)


class Revision:
    """Applies annotations to a corpus, and again to each version that another writer commits first.

    Args:
        base_index: The version whose samples `matcher` contains.
        matcher: The fields to set, by shard and row.
        spool: The bytes of the arrays and audio to set.
        fields_to_remove: The fields to remove from every row.
        on_progress: Called with the number of rows to process or None, and the number since the previous call.

    Attributes:
        base_index: The version to which the annotations were last applied.
    """

    def __init__(
        self,
        base_index: CorpusIndex,
        matcher: AnnotationMatcher,
        spool: MediaSpool,
        fields_to_remove: set[str],
        on_progress: Callable[[int | None, int], None],
    ) -> None:
        self.base_index = base_index
        self._store = base_index.store
        self._matcher = matcher
        self._spool = spool
        self._fields_to_remove = fields_to_remove
        self._on_progress = on_progress
        self._changes: dict[int, _ShardChange] = {}

    @property
    def changed_count(self) -> int:
        """The number of rows that differ from `base_index`."""
        return sum(change.changed_count for change in self._changes.values())

    def build_manifest(self, current: Snapshot) -> Manifest:
        """Write the rows and tables of the annotated `current` version, and return their manifest.

        Raises:
            CorpusError: The corpus was overwritten.
            BadSampleError: The annotations conflict with the values that `current` has.
        """
        index = current.open_index(self._store)
        if not index.extends(self.base_index.manifest):
            raise create_conflict_error(self._store)
        self.base_index = index
        self._write_shards()
        if not self.changed_count:
            return index.manifest
        changed_names = {name for change in self._changes.values() for name in change.changed_fields}
        manifest = self._write_tables(changed_names)
        check_annotated_version(CorpusIndex(self._store, manifest=manifest), changed_names, self._spool.first_samples)
        return write_column_files(self._store, manifest)

    def _write_shards(self) -> None:
        """Annotate the shards, except those whose rows are the same as in the previous attempt."""
        index = self.base_index
        shard_count = index.manifest.shard_count
        checksums = index.shards["rows_xxh3"]
        shard_indices = [
            shard_index
            for shard_index in (range(shard_count) if self._fields_to_remove else self._matcher.list_annotated_shards())
            if shard_index not in self._changes or self._changes[shard_index].base_checksum != checksums[shard_index]
        ]
        row_count = index.manifest.sample_count if len(shard_indices) == shard_count else None
        rows_by_shard = index.iterate_rows_by_shard(shard_indices, partial(self._on_progress, row_count))
        shard_fields = ((shard_index, self._matcher.read_shard_fields(shard_index)) for shard_index in shard_indices)
        write_sidecars = partial(write_shard_sidecars, index, self._spool, self._fields_to_remove)
        with ThreadPool(_CONCURRENT_UPLOADS, "annotate") as pool:
            updates = map_ordered(pool, write_sidecars, shard_fields, self._count_concurrent_shards())
            builders = filter(None, map(self._update_shard, updates, rows_by_shard, strict=True))
            for _ in map_ordered(pool, self._write_rows, builders, _CONCURRENT_UPLOADS):
                pass

    def _count_concurrent_shards(self) -> int:
        entry_count = int(np.diff(self.base_index.shard_first_rows).max()) * len(self._spool.first_samples)
        return max(1, min(_MAX_PENDING_ENTRIES // entry_count, _CONCURRENT_UPLOADS)) if entry_count else 1

    def _update_shard(self, update: ShardUpdate, rows: Iterable[Row]) -> ShardIndexBuilder | None:
        """Record the change of a shard, and return its new index, or None if none of its rows changes."""
        index = self.base_index
        shard_index = update.shard_index
        shard_id = index.manifest.first_shard_id + shard_index
        change = _ShardChange(base_checksum=index.shards["rows_xxh3"][shard_index])
        self._changes[shard_index] = change
        builder = ShardIndexBuilder(shard_id)
        sidecar_names: set[str | None] = set()
        for row_index, row in enumerate(rows):
            count_row(change.old_counts, row)
            fields = update.fields_by_row.get(row_index, {})
            entries = update.entries_by_row.get(row_index, {})
            if changed_names := self._update_row(row, fields, entries):
                change.changed_count += 1
                change.changed_fields |= changed_names
            sidecar_names.update(entry.get("sidecar") for entry in row[MEDIA_KEY].values())
            _check_row_limits(row, builder.add_row(row))
        if not change.changed_count:
            return None
        summary = builder.finish()
        summary.rows_name = layout.format_annotated_rows_name(shard_id, summary.rows_checksum)
        change.rows_entry = (summary.rows_name, summary.rows_size_bytes, summary.rows_checksum)
        change.pages = build_page_table(summary, shard_index, int(index.shard_first_rows[shard_index]))
        change.new_counts = summary.counts
        sidecars = {*index.list_sidecars(shard_index), *update.sidecars}
        change.sidecars = [sidecar for sidecar in sidecars if sidecar.name in sidecar_names]
        for name in change.changed_fields & summary.frame_counts.keys():
            change.lengths[name] = np.array([summary.frame_counts[name], summary.sample_rates[name]], np.uint32)
        return builder

    def _update_row(self, row: Row, fields: Row, entries: EntryChanges) -> set[str]:
        """Set `fields` and media `entries`, each in place of any value with its name, and return the changed names."""
        media = row.pop(MEDIA_KEY)
        # Values are compared by repr, because 1 == 1.0 == True and NaN != NaN.
        changed_names = {name for name, value in fields.items() if name not in row or repr(row[name]) != repr(value)}
        changed_names.update(name for name, entry in entries.items() if media.get(name) != entry)
        for name in chain(self._fields_to_remove, entries):
            if name in row and name not in fields:
                del row[name]
                changed_names.add(name)
        for name in chain(self._fields_to_remove, fields):
            if "sidecar" in media.get(name, ()) and name not in entries:
                del media[name]
                changed_names.add(name)
        row.update(fields)
        if entries:
            media = sort_media_entries({name: entry for name, entry in (media | entries).items() if entry})
        row[MEDIA_KEY] = media  # The media entries remain the last key of the row.
        return changed_names

    def _write_rows(self, builder: ShardIndexBuilder) -> None:
        self._store.write_file(builder.summary.rows_name, bytes(builder.encoded_rows))

    def _write_tables(self, changed_names: set[str]) -> Manifest:
        """Write the changed tables, and return the manifest that references them."""
        index = self.base_index
        manifest = index.manifest
        shard_table = index.shards.copy()
        page_tables = np.split(index.pages, index.shard_first_pages[1:-1])
        sidecar_tables = np.split(index.sidecars, index.sidecars["shard"].searchsorted(range(1, manifest.shard_count)))
        counts = deepcopy(manifest.counts)
        old_counts: Counts = {}
        for shard_index, change in self._changes.items():
            if change.pages is None:
                continue
            shard_table[["rows", "rows_size", "rows_xxh3"]][shard_index] = change.rows_entry
            page_tables[shard_index] = change.pages
            sidecar_tables[shard_index] = build_sidecar_table(change.sidecars, shard_index)
            add_counts(counts, change.new_counts)
            add_counts(old_counts, change.old_counts)
        counts = {"fields": {}, "media": {}} | subtract_counts(counts, old_counts)

        tables = manifest.tables | {
            "shards": write_table(self._store, "shards", shard_table),
            "pages": write_table(self._store, "pages", np.concatenate(page_tables)),
        }
        for name in sorted(changed_names):
            tables.pop(f"frames/{name}", None)
            tables.pop(f"sample_rates/{name}", None)
            if name in counts["media"]:
                frame_counts, sample_rates = self._build_length_columns(name)
                tables[f"frames/{name}"] = write_table(self._store, "frames", frame_counts)
                if has_multiple_sample_rates(counts, name):
                    tables[f"sample_rates/{name}"] = write_table(self._store, "sample_rates", sample_rates)
        sidecar_table = np.concatenate(sidecar_tables)
        tables.pop("sidecars", None)
        if len(sidecar_table):
            tables["sidecars"] = write_table(self._store, "sidecars", sidecar_table)
        return replace(
            manifest,
            tables=tables,
            counts=counts,
            sidecar_size_bytes=int(sidecar_table["size"].sum()),
            token_counts=self._keep_token_counts(shard_table, changed_names),
        )

    def _build_length_columns(self, name: str) -> NDArray[np.uint32]:
        """Return the frame counts and the sample rates of the media field `name`, as two rows."""
        index = self.base_index
        frame_counts = index.read_frame_counts(name)
        columns = np.stack([frame_counts, np.where(frame_counts, index.read_sample_rates(name), 1)])
        for shard_index, change in self._changes.items():
            if name in change.changed_fields:
                start, stop = index.shard_first_rows[shard_index : shard_index + 2]
                columns[:, start:stop] = [[0], [1]]
                if name in change.lengths:
                    columns[:, start : start + change.lengths[name].shape[1]] = change.lengths[name]
        return columns

    def _keep_token_counts(self, shard_table: NDArray[Any], changed_fields: set[str]) -> dict[str, TokenCountFile]:
        """Return the stored token counts whose fields are unchanged, with the checksum of the new rows."""
        return {
            name: file | {"rows_xxh3": compute_rows_checksum(shard_table[: file["shard_stop"]])}
            for name, file in self.base_index.manifest.token_counts.items()
            if is_current(self.base_index, file) and changed_fields.isdisjoint(file["fields"])
        }


def _check_row_limits(row: Row, line: bytes) -> None:
    if len(line) > MAX_ROW_BYTES:
        cause = f"{len(line):,} bytes, and the limit is {MAX_ROW_BYTES // 2**20} MiB"
    elif len(row[MEDIA_KEY]) > MAX_MEDIA_COUNT:
        cause = f"{len(row[MEDIA_KEY])} audio fields and arrays, and the limit is {MAX_MEDIA_COUNT}"
    else:
        return
    raise BadSampleError(f"sample {row['key']!r}: the annotated row has {cause}. The corpus is unchanged")
