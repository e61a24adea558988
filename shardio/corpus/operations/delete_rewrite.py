"""Write the version of a corpus that lacks some of its samples. Only the shards that contain them are rewritten."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, compress, repeat
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.index import CorpusIndex
from shardio.corpus.scan import Corruption, IndexLine, scan_shard
from shardio.corpus.segments import compute_rows_checksum, is_current, write_column_files
from shardio.errors import CorruptShardError, MissingFileError
from shardio.format import layout
from shardio.format.derived_files import TokenCountFile
from shardio.format.manifest import Counts, Manifest, add_counts, count_row, subtract_counts
from shardio.format.media import MEDIA_KEY, MediaEntry
from shardio.format.rows import Row, encode_json
from shardio.format.shard import ExternalShardWriter, TarWriter
from shardio.format.shard_index import ShardIndexBuilder, ShardSummary, SidecarFile
from shardio.format.sidecar import SidecarSample, write_sidecar
from shardio.format.tables import build_page_table, build_sidecar_table, write_table, write_tables
from shardio.storage.ranges import compute_checksum

_CONCURRENT_SHARDS = 4


def list_affected_shards(index: CorpusIndex, is_deleted: NDArray[np.bool_]) -> list[int]:
    """Return the indices of the shards that contain a row for which `is_deleted` is true."""
    return [position for position, mask in enumerate(np.split(is_deleted, index.shard_first_rows[1:-1])) if mask.any()]


class CorpusRewriter:
    """Writes the files of the new version. Every shard keeps its id, even if it becomes empty.

    Args:
        index: The version to delete from.
        is_deleted: Whether each of its rows is deleted.
        suffix: The suffix of the new tars' names, which no earlier file of the corpus had.
        check_no_conflict: Raises if `index` was replaced. It is called before a tar is stored.

    Attributes:
        written_names: The tars, rows files and sidecars that have been stored.
    """

    def __init__(
        self, index: CorpusIndex, is_deleted: NDArray[np.bool_], suffix: str, check_no_conflict: Callable[[], None]
    ) -> None:
        self.written_names: set[str] = set()
        self._index = index
        self._store = index.store
        self._is_kept = ~is_deleted
        self._suffix = suffix
        self._check_no_conflict = check_no_conflict

    def write_version(self, on_progress: Callable[[int, int], None]) -> Manifest:
        """Write shards and tables, and return their manifest. `on_progress` receives a row total and an increment."""
        index = self._index
        shard_indices = list_affected_shards(index, ~self._is_kept)
        row_counts = np.diff(index.shard_first_rows)
        total_row_count = int(row_counts[shard_indices].sum())
        shard_table = index.shards.copy()
        page_tables = np.split(index.pages.copy(), index.shard_first_pages[1:-1])
        sidecar_tables = np.split(index.sidecars, index.sidecars["shard"].searchsorted(range(1, len(shard_table))))
        deleted_counts: Counts = {}
        with ThreadPool(_CONCURRENT_SHARDS, "delete") as pool:
            results = map_ordered(pool, self._rewrite_shard, shard_indices, _CONCURRENT_SHARDS)
            for shard_index, (summary, counts) in zip(shard_indices, results, strict=True):
                on_progress(total_row_count, int(row_counts[shard_index]))
                tar_entry = (summary.tar_name, summary.size_bytes, summary.checksum)
                rows_entry = (summary.rows_name, summary.rows_size_bytes, summary.rows_checksum)
                shard_table[shard_index] = tar_entry + rows_entry
                page_tables[shard_index] = build_page_table(summary, shard_index, first_row=0)
                sidecar_tables[shard_index] = build_sidecar_table(summary.sidecars, shard_index)
                row_counts[shard_index] = summary.sample_count
                add_counts(deleted_counts, counts)
        for pages, first_row in zip(page_tables, np.cumsum(row_counts) - row_counts, strict=True):
            pages["first_row"] = pages["first_row"] - pages["first_row"][:1] + first_row

        manifest = replace(
            index.manifest,
            sample_count=int(row_counts.sum()),
            counts={"fields": {}, "media": {}} | subtract_counts(index.manifest.counts, deleted_counts),
            token_counts=self._write_token_counts(shard_table),
        )
        page_table = np.concatenate(page_tables)
        tables = _KeptTables(manifest, shard_table, page_table, np.concatenate(sidecar_tables), index, self._is_kept)
        return write_column_files(self._store, write_tables(self._store, (), tables))

    def _rewrite_shard(self, shard_index: int) -> tuple[ShardSummary, Counts]:
        """Store a shard without its deleted samples, and return its summary and their counts."""
        index = self._index
        shard_id = index.manifest.first_shard_id + shard_index
        old_tar_name = index.shards["tar"][shard_index].decode()
        is_kept = self._is_kept[slice(*index.shard_first_rows[shard_index : shard_index + 2])].tolist()
        builder = ShardIndexBuilder(shard_id, self._suffix)
        summary = builder.summary
        if not old_tar_name:
            summary.tar_name = ""
        deleted_counts: Counts = {}
        sidecar_entries = self._write_sidecars(summary, compress(self._iterate_rows(shard_index), is_kept))

        def iterate_kept_rows() -> Iterator[Row]:
            for row, is_row_kept in zip(self._iterate_rows(shard_index), is_kept, strict=True):
                if is_row_kept:
                    row[MEDIA_KEY].update(sidecar_entries.pop(row["key"], {}))
                    yield row
                else:
                    count_row(deleted_counts, row)

        if old_tar_name:
            self._write_tar(builder, old_tar_name, is_kept, iterate_kept_rows())
        else:
            _index_external_rows(builder, iterate_kept_rows())
        if summary.sample_count and layout.is_annotated(index.shards["rows"][shard_index].decode()):
            summary.rows_name = layout.format_annotated_rows_name(shard_id, summary.rows_checksum)
        with self._store.create_file(summary.rows_name, exclusive=not layout.is_annotated(summary.rows_name)) as file:
            file.write(builder.encoded_rows)
        self.written_names.add(summary.rows_name)
        return summary, deleted_counts

    def _iterate_rows(self, shard_index: int) -> Iterator[Row]:
        return chain.from_iterable(self._index.iterate_rows_by_shard([shard_index]))

    def _write_sidecars(self, summary: ShardSummary, rows: Iterator[Row]) -> dict[str, dict[str, MediaEntry]]:
        """Copy the sidecar values of `rows` to new sidecars of `summary`, and return their entries by key and name."""
        entries_by_key: dict[str, dict[str, MediaEntry]] = defaultdict(dict)
        samples_by_sidecar = defaultdict(list)
        for row_index, row in enumerate(rows if len(self._index.sidecars) else ()):
            for name, entry in row[MEDIA_KEY].items():
                if "sidecar" in entry:
                    entries_by_key[row["key"]][name] = entry
                    samples_by_sidecar[name, entry["sidecar"]].append(SidecarSample(row_index, row["key"], entry))
        for (name, old_name), samples in samples_by_sidecar.items():
            summary.sidecars.append(self._copy_sidecar(summary, name, old_name, samples))
            self.written_names.add(summary.sidecars[-1].name)
        return entries_by_key

    def _copy_sidecar(
        self, summary: ShardSummary, name: str, old_name: str, samples: list[SidecarSample]
    ) -> SidecarFile:
        old_entries = [(key, entry.copy()) for _, key, entry in samples]  # `write_sidecar` changes the entries.
        with self._open_source(old_name) as file:
            contents = (self._read_media(file, old_name, key, entry) for key, entry in old_entries)
            return write_sidecar(self._store, summary.shard_id, summary.tar_name, name, samples, contents)

    def _write_tar(self, builder: ShardIndexBuilder, old_name: str, is_kept: list[bool], rows: Iterator[Row]) -> None:
        """Copy the members of the kept samples, and add their current `rows` to `builder` with the new offsets."""
        tar_name = builder.summary.tar_name
        with ExitStack() as stack:
            writer = TarWriter(stack.enter_context(self._store.create_file(tar_name, exclusive=True)), tar_name)
            if any(is_kept):
                source = stack.enter_context(self._open_source(old_name))
                # A scan ends at a corrupt header. The corruption of a deleted sample is otherwise ignored.
                truncation = Corruption(self._store.get_url(old_name), None, "the shard is truncated or corrupt")
                results = compress(chain(scan_shard(source, truncation.url), repeat(truncation)), is_kept)
            for row_index, row in enumerate(rows):
                result = next(results)
                if not isinstance(result, IndexLine) or result.row["key"] != row["key"]:
                    raise self._create_corruption_error(old_name, row["key"])
                for name, entry in result.row[MEDIA_KEY].items():
                    data = self._read_media(source, old_name, row["key"], entry)
                    entry["offset"] = row[MEDIA_KEY][name]["offset"] = writer.data_offset
                    writer.write_media(row_index, name, entry["format"], data)
                writer.write_row(row_index, encode_json(result.row))
                builder.add_row(row)
            checksum = writer.write_trailer()
            builder.finish(writer.size_bytes, checksum)
            self._check_no_conflict()
        self.written_names.add(tar_name)

    @contextmanager
    def _open_source(self, name: str) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            try:
                file = stack.enter_context(self._store.open_file(name))
            except MissingFileError:
                url = self._store.get_url(name)
                message = f"{url}: the file is missing, so nothing was deleted. Restore it, or delete all its samples"
                raise CorruptShardError(message, url=url) from None
            yield file

    def _read_media(self, file: IO[bytes], file_name: str, key: str, entry: MediaEntry) -> bytes:
        file.seek(entry["offset"])
        data = file.read(entry["size"])
        if compute_checksum(data) != entry["xxh3"]:
            raise self._create_corruption_error(file_name, key)
        return data

    def _create_corruption_error(self, file_name: str, key: str) -> CorruptShardError:
        url = self._store.get_url(file_name)
        return CorruptShardError(
            f"{url}: sample {key!r} is corrupt and cannot be copied, so nothing was deleted. Restore the file from a "
            "backup, or delete that sample too",
            url=url,
            key=key,
        )

    def _write_token_counts(self, shard_table: NDArray[Any]) -> dict[str, TokenCountFile]:
        """Store the token counts of the kept samples, and return their manifest entries."""
        files = {}
        for name, file in self._index.manifest.token_counts.items():
            if not is_current(self._index, file):
                continue
            counts = self._index.read_token_counts(file)
            counts = counts[self._is_kept[: len(counts)]]
            if len(counts):
                table = write_table(self._store, "tokens", counts)
                rows_checksum = compute_rows_checksum(shard_table[: file["shard_stop"]])
                files[name] = file | {"file": table["file"], "size": table["size"], "xxh3": table["xxh3"]}
                files[name]["rows_xxh3"] = rows_checksum
        return files


def _index_external_rows(builder: ShardIndexBuilder, rows: Iterator[Row]) -> None:
    """Add `rows` to `builder`, and finish it with the size and checksum of a shard that has no tar."""
    writer = ExternalShardWriter(builder.summary.shard_id)
    for row in rows:
        builder.add_row(row)
        entries = {name: entry for name, entry in row.pop(MEDIA_KEY).items() if "file" in entry}
        writer.add_sample(row.pop("key"), entries, row)
    writer.finish()
    builder.finish(writer.index.summary.size_bytes, writer.index.summary.checksum)


@dataclass(frozen=True, slots=True)
class _KeptTables:
    """The `CorpusTables` of the rows of `index` for which `is_kept` is true."""

    manifest: Manifest
    shards: NDArray[Any]
    pages: NDArray[Any]
    sidecars: NDArray[Any]
    index: CorpusIndex
    is_kept: NDArray[np.bool_]

    def read_frame_counts(self, name: str) -> NDArray[np.uint32]:
        return self.index.read_frame_counts(name)[self.is_kept]

    def read_sample_rates(self, name: str) -> NDArray[np.uint32]:
        return self.index.read_sample_rates(name)[self.is_kept]
