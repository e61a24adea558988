"""The annotation log, which supports index rebuilds and garbage collection. Readers do not use it."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

from shardio.corpus.index import CorpusIndex
from shardio.corpus.session import Activity, WriteSession, swap_file
from shardio.errors import CorruptDataError
from shardio.format import layout, schema
from shardio.format.rows import Row, add_checksum, encode_json, parse_checksummed_json
from shardio.storage.local import PARTIAL_PREFIX
from shardio.storage.store import Store

_SECONDS_PER_DAY = 86_400

_logger = logging.getLogger("shardio")


@dataclass(frozen=True, kw_only=True, slots=True)
class AnnotationLog:
    """The content of `shardio-annotations.json`.

    Attributes:
        rows_files: The annotated rows files of the current version. A rebuild needs their names if the manifest or
            the shard table is lost.
        sidecars: The sidecars of the current version, from which a rebuild restores their entries.
        unused_since: For each file that the current version does not reference, the Unix time at which that was first
            observed. Readers of earlier versions may still use these files.
    """

    rows_files: list[str] = field(default_factory=list)
    sidecars: list[str] = field(default_factory=list)
    unused_since: dict[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes | None) -> Self | None:
        """Return the log whose file contains `data`, or None if it is missing or corrupt."""
        try:
            validated = schema.validate_document(parse_checksummed_json(data or b""), schema.ANNOTATION_LOG_VALIDATOR)
        except CorruptDataError:
            return None
        return cls(
            rows_files=validated["rows"], sidecars=validated.get("sidecars", []), unused_since=validated["unused_since"]
        )

    def encode(self) -> bytes:
        """Return the content of the log's file."""
        document: Row = {"rows": self.rows_files, "unused_since": self.unused_since}
        if self.sidecars:
            document["sidecars"] = self.sidecars
        return encode_json(add_checksum(document))


def update_annotation_log(store: Store, replaced_files: Collection[str] = ()) -> AnnotationLog:
    """Make the log describe the committed version, and return it. `replaced_files` were in use until now.

    The log is read before the manifest and replaced conditionally, so a stalled process cannot restore an older state.
    """
    while True:
        old_data = store.read_optional_file(layout.ANNOTATION_LOG_FILE)
        old_log = AnnotationLog.parse(old_data) or AnnotationLog()
        index = CorpusIndex(store)
        used_files = index.list_files()
        timestamps = {name: timestamp for name, timestamp in old_log.unused_since.items() if name not in replaced_files}
        now = time.time()
        log = AnnotationLog(
            rows_files=sorted(filter(layout.is_annotated, used_files)),
            sidecars=sorted(filter(layout.SIDECAR_PATTERN.fullmatch, used_files)),
            unused_since={name: timestamps.get(name, now) for name in sorted(_list_index_files(index) - used_files)},
        )
        if log.encode() == old_data or swap_file(store, layout.ANNOTATION_LOG_FILE, old_data, log.encode()):
            return log


def delete_expired_files(session: WriteSession, log: AnnotationLog, keep_days: float) -> int:
    """Delete the files that have been unused for at least `keep_days`, and return their count."""
    cutoff_time = time.time() - keep_days * _SECONDS_PER_DAY
    expired_names = {name for name, timestamp in log.unused_since.items() if timestamp <= cutoff_time}
    if not expired_names:
        return 0

    def select_names(activity: Activity) -> set[str]:
        if activity.writers:  # Names are content-addressed, so any of them may be published again.
            _logger.warning(
                "%s belongs to another writer, so a later run will delete the files of earlier versions. If that "
                "writer was killed, delete the file",
                session.store.get_url(activity.writers[0].file_name),
            )
            return set()
        return expired_names - activity.current.open_index(session.store).list_files()

    return len(session.delete_files(select_names))


def _list_index_files(index: CorpusIndex) -> set[str]:
    """Return the rows files, sidecars, tables and partial files, except those of uncommitted shards."""
    names = {name for name in index.store.list_file_sizes() if name.startswith(PARTIAL_PREFIX)}
    for name in chain.from_iterable(
        map(index.store.list_file_sizes, (layout.INDEX_DIRECTORY, layout.SIDECAR_DIRECTORY))
    ):
        shard_id = layout.parse_shard_id(name)
        is_committed_shard = shard_id is not None and shard_id < index.manifest.shard_ids.stop
        if is_committed_shard or layout.is_table_or_column_file(name):
            names.add(name)
    return names
