"""Read a corpus's tars as its index describes them: with their annotations, and without the unlisted ones."""

import logging
import os
from functools import lru_cache
from pathlib import Path

from shardio.corpus.index import CorpusIndex
from shardio.errors import BadSampleError, CorpusError, StorageError
from shardio.format import layout
from shardio.format.manifest import Manifest, format_rebuild_hint
from shardio.format.media import ARRAY_FORMAT, MEDIA_KEY, MediaEntry
from shardio.importers.input_path import InputPath
from shardio.importers.record import Array, Audio, DerivedBlob, FileRange, Operation, Problem, Record
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.storage.ranges import compute_checksum
from shardio.storage.resolver import StoreResolver

_logger = logging.getLogger("shardio")


def apply_corpus_index(tar: InputPath, records: list[Record | Problem]) -> list[Record | Problem]:
    """Return the `records` of the shardio shard `tar` with their annotations and sidecars, if it is in a corpus.

    Raises:
        CorpusError: The corpus's index is corrupt, or it was annotated and its manifest is missing.
    """
    url = tar.url if urls.get_scheme(tar.url) else os.path.realpath(tar.url)
    directory_url, tar_name = urls.split(url)
    if tar.archive or not layout.TAR_PATTERN.fullmatch(tar_name):
        return records
    index = _open_index(tar.resolver, directory_url, tar.scratch_directory)
    if index is None:
        return records
    tar.on_read(urls.join(directory_url, layout.MANIFEST_FILE))

    shard_indices = (index.shards["tar"] == tar_name.encode()).nonzero()[0].tolist()
    if not shard_indices:
        _logger.warning("%s is skipped: it was never committed, or its corpus was overwritten", tar.redacted_url)
        return []
    rows = {row["key"]: row for shard_rows in index.iterate_rows_by_shard(shard_indices) for row in shard_rows}

    def apply_row(record: Record) -> Record | Problem:
        if record.key not in rows:
            cause = f"the corpus's index has no key {record.key!r} in this shard. Run `shardio verify {index.store}`"
            return Problem(record.source, record.line, None, cause)
        fields = {name: value for name, value in rows[record.key].items() if name not in ("key", MEDIA_KEY)}
        media = dict(record.media)
        for name, entry in rows[record.key][MEDIA_KEY].items():
            if "sidecar" in entry:
                file_range = FileRange(urls.join(directory_url, entry["sidecar"]), entry["offset"], entry["size"])
                member_name = f"the member at byte {file_range.offset:,}"
                try:
                    media[name] = reference_member(tar.resolver, file_range, entry, member_name)
                except BadSampleError as error:
                    return Problem.from_error(record.source, record.line, redact_credentials(file_range.path), error)
        return record._replace(fields=fields, media=media)

    return [apply_row(record) if isinstance(record, Record) else record for record in records]


def reference_member(resolver: StoreResolver, file_range: FileRange, entry: MediaEntry, name: str) -> Audio | Array:
    """Return a reference to the member of a shard or sidecar that `entry` describes.

    Raises:
        BadSampleError: The member does not match its checksum. The message calls it `name`.
    """
    if compute_checksum(resolver.read_bytes(*file_range)) != entry["xxh3"]:
        raise BadSampleError(f"{name} does not match its checksum")
    if entry["format"] == ARRAY_FORMAT:
        return Array(file_range)
    if "gain" in entry:  # The audio was attenuated to avoid clipping. Restore its amplitude.
        arguments = [[Audio(file_range)], [["Volume", entry["gain"]]], None]
        return Audio(DerivedBlob(Operation.STACK, arguments, file_range.path))
    return Audio(file_range)


@lru_cache(8)
def _open_index(resolver: StoreResolver, directory_url: str, scratch_directory: Path) -> CorpusIndex | None:
    """Return the index in `directory_url`, or None. `scratch_directory` limits the cache entry to one run."""
    manifest_url = urls.join(directory_url, layout.MANIFEST_FILE)
    store, name = resolver.resolve_url(manifest_url)
    try:
        data = store.read_optional_file(name)
    except StorageError as error:
        if manifest_url == redact_credentials(manifest_url):
            raise
        _logger.warning("The URL is signed for one tar, so any annotations are not read: %s", error)
        return None
    if data is not None:
        return CorpusIndex(store, memory_map=False, manifest=Manifest.parse(store, data))
    if store.read_optional_file(layout.ANNOTATION_LOG_FILE) is not None:
        raise CorpusError(f"{store}: the corpus has annotations, but no manifest. {format_rebuild_hint(store)}")
    return None
