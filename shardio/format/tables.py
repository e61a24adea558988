"""The `.npy` tables of a corpus.

`frames/NAME` and `sample_rates/NAME` hold the lengths, which are all that the sampler needs. `pages` and `shards` map
a row id to the byte range that contains its row. `sidecars` lists the sidecars that the rows reference.
"""

import io
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardio.audio.arrays import read_npy_header
from shardio.audio.decode import MAX_FILE_BYTES, MAX_SAMPLE_RATE
from shardio.audio.types import BytesLike
from shardio.errors import CorpusError, CorruptDataError
from shardio.format import layout
from shardio.format.manifest import Counts, Manifest, TableFile, add_counts, has_multiple_sample_rates
from shardio.format.shard_index import ShardSummary, SidecarFile
from shardio.storage.ranges import compute_checksum
from shardio.storage.store import Store

MAX_CORPUS_SAMPLES = 2**32 - 1

SHARD_DTYPE = np.dtype(
    [
        ("tar", "S24"),
        ("size", "<u8"),
        ("xxh3", "S16"),
        ("rows", "S48"),
        ("rows_size", "<u8"),
        ("rows_xxh3", "S16"),
    ]
)
PAGE_DTYPE = np.dtype([("first_row", "<u4"), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u8"), ("xxh3", "S16")])
SIDECAR_DTYPE = np.dtype([("shard", "<u4"), ("file", "S56"), ("size", "<u8"), ("xxh3", "S16")])
_COLUMN_DTYPE = np.dtype("<u4")
_NPY_VERSION = (1, 0)

_ColumnChunks = list[tuple[int, NDArray[np.uint32]]]
"""The chunks of a per-sample table, each with the id of its first row."""


class CorpusTables(Protocol):
    """The manifest and tables of an existing corpus, which `write_tables` extends."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def shards(self) -> NDArray[Any]: ...

    @property
    def pages(self) -> NDArray[Any]: ...

    @property
    def sidecars(self) -> NDArray[Any]: ...

    def read_frame_counts(self, name: str) -> NDArray[np.uint32]: ...

    def read_sample_rates(self, name: str) -> NDArray[np.uint32]: ...


def parse_table(name: str, data: BytesLike, manifest: Manifest, shards: NDArray[Any] | None = None) -> NDArray[Any]:
    """Validate a table and return it as a view of `data`.

    Args:
        name: The table's name in `manifest.tables`.
        data: The content of its `.npy` file.
        manifest: The manifest, which determines the table's length.
        shards: The `shards` table, against which the `pages` table is validated.

    Raises:
        CorruptDataError: The table is malformed.
    """
    if name == "shards":
        table = view_table(data, SHARD_DTYPE, manifest.shard_count)
        _validate_shards(table)
    elif name == "pages":
        table = view_table(data, PAGE_DTYPE)
        if shards is not None:
            _validate_pages(table, shards, manifest.sample_count)
    elif name == "sidecars":
        table = view_table(data, SIDECAR_DTYPE)
        _validate_sidecars(table, manifest.shard_count)
    else:
        table = view_table(data, _COLUMN_DTYPE, manifest.sample_count)
        if name.startswith("sample_rates/") and not 0 < table.min() <= table.max() <= MAX_SAMPLE_RATE:
            raise CorruptDataError(f"has a sample rate outside the range 1 to {MAX_SAMPLE_RATE:,}")
    return table


def view_table(data: BytesLike, dtype: np.dtype[Any], expected_length: int | None = None) -> NDArray[Any]:
    """Return a one-dimensional view of a `.npy` file. An `expected_length` of None accepts any positive length."""
    if bytes(data[: np.lib.format.MAGIC_LEN]) != np.lib.format.magic(*_NPY_VERSION):
        raise CorruptDataError("is not a .npy file of version 1.0")
    header = read_npy_header(data)
    if not header:
        raise CorruptDataError("has an invalid .npy header")
    stored_shape, _, stored_dtype, data_offset = header
    if (len(data) - data_offset) % dtype.itemsize:
        raise CorruptDataError(f"has a data size that is not a multiple of the item size, {dtype.itemsize} bytes")
    table: NDArray[Any] = np.frombuffer(data, dtype, offset=data_offset)
    if expected_length is None:
        expected_length = max(len(table), 1)
    if stored_dtype != dtype or not stored_shape == table.shape == (expected_length,):
        raise CorruptDataError(
            f"has shape {stored_shape}, dtype {stored_dtype} and data for {len(table):,} items; "
            f"expected {expected_length:,} items of dtype {dtype}"
        )
    return table


def _validate_shards(shards: NDArray[Any]) -> None:
    for column in ("tar", "xxh3", "rows", "rows_xxh3"):
        if not re.fullmatch(rb"[\w./-]*", b"".join(shards[column].tolist())):
            raise CorruptDataError(f"has invalid characters in the column {column!r}")
    if shards["rows_size"].max() > MAX_FILE_BYTES:
        raise CorruptDataError(f"has a rows_size above the limit of {MAX_FILE_BYTES:,} bytes")


def _validate_sidecars(sidecars: NDArray[Any], shard_count: int) -> None:
    if not all(layout.SIDECAR_PATTERN.fullmatch(name.decode("latin-1")) for name in sidecars["file"].tolist()):
        raise CorruptDataError("has an invalid name in the column 'file'")
    if not sidecars["xxh3"].tobytes().isalnum():
        raise CorruptDataError("has invalid characters in the column 'xxh3'")
    shard_indices = sidecars["shard"]
    if shard_indices[-1] >= shard_count or (shard_indices[1:] < shard_indices[:-1]).any():
        raise CorruptDataError(f"has shard indices that are unsorted or not less than {shard_count:,}")


def _validate_pages(pages: NDArray[Any], shards: NDArray[Any], sample_count: int) -> None:
    first_rows = pages["first_row"]
    if first_rows[0] != 0 or first_rows[-1] >= sample_count or (first_rows[1:] <= first_rows[:-1]).any():
        raise CorruptDataError(f"has first_row values that do not increase from 0 to less than {sample_count:,}")

    shard_indices = pages["shard"]
    if shard_indices[-1] >= len(shards) or (shard_indices[1:] < shard_indices[:-1]).any():
        raise CorruptDataError(f"has shard indices that are unsorted or not less than {len(shards):,}")

    offsets = pages["offset"]
    sizes = pages["size"]
    is_same_shard = shard_indices[1:] == shard_indices[:-1]
    expected_offsets = np.where(is_same_shard, offsets[:-1] + sizes[:-1], 0)
    bytes_per_shard = np.bincount(shard_indices, sizes, len(shards))
    if offsets[0] != 0 or (offsets[1:] != expected_offsets).any() or (bytes_per_shard != shards["rows_size"]).any():
        raise CorruptDataError("has pages that do not cover the rows files exactly")


def write_tables(store: Store, shards: Iterable[ShardSummary], base: CorpusTables | None = None) -> Manifest:
    """Write the tables of a corpus. Readers do not see them until the returned manifest is written.

    Args:
        store: The corpus's directory.
        shards: The summaries of the new shards, in order of their ids.
        base: The existing corpus to which `shards` are appended.

    Raises:
        CorpusError: The corpus would have no samples, or more than `MAX_CORPUS_SAMPLES`.
    """
    builder = _TableBuilder(base)
    for shard in shards:
        if builder.sample_count + shard.sample_count > MAX_CORPUS_SAMPLES:
            raise CorpusError(
                f"{store}: the corpus would exceed the limit of {MAX_CORPUS_SAMPLES:,} samples. Split the input"
            )
        builder.add_shard(shard)
    if builder.sample_count == 0:
        raise CorpusError(f"{store}: the input has no usable samples, so no corpus was written")
    return builder.write_tables(store)


class _TableBuilder:
    """Concatenates the tables of `base`, if there is one, and those of the shards that are added."""

    def __init__(self, base: CorpusTables | None) -> None:
        self.sample_count = 0
        self._base_manifest = base.manifest if base else None
        self._shard_ids: list[int] = []
        self._counts: Counts = {"fields": {}, "media": {}}
        self._shard_chunks: list[NDArray[Any]] = []
        self._page_chunks: list[NDArray[Any]] = []
        self._sidecar_chunks: list[NDArray[Any]] = []
        self._frame_chunks: dict[str, _ColumnChunks] = defaultdict(list)
        self._rate_chunks: dict[str, _ColumnChunks] = defaultdict(list)
        if base is not None:
            self._add_base(base)

    def _add_base(self, base: CorpusTables) -> None:
        self._shard_chunks.append(base.shards)
        self._page_chunks.append(base.pages)
        self._sidecar_chunks.append(base.sidecars)
        for name in base.manifest.counts["media"]:
            frame_counts = base.read_frame_counts(name)
            sample_rates = np.where(frame_counts, base.read_sample_rates(name), 1)
            self._frame_chunks[name].append((0, frame_counts))
            self._rate_chunks[name].append((0, sample_rates))
        add_counts(self._counts, base.manifest.counts)
        self.sample_count = base.manifest.sample_count
        self._shard_ids.extend(base.manifest.shard_ids)

    def add_shard(self, shard: ShardSummary) -> None:
        record = (
            shard.tar_name,
            shard.size_bytes,
            shard.checksum,
            shard.rows_name,
            shard.rows_size_bytes,
            shard.rows_checksum,
        )
        first_row = self.sample_count
        self._shard_chunks.append(np.array([record], SHARD_DTYPE))
        self._page_chunks.append(build_page_table(shard, len(self._shard_ids), first_row))
        self._sidecar_chunks.append(build_sidecar_table(shard.sidecars, len(self._shard_ids)))
        for name in shard.frame_counts:
            self._frame_chunks[name].append((first_row, np.array(shard.frame_counts[name], _COLUMN_DTYPE)))
            self._rate_chunks[name].append((first_row, np.array(shard.sample_rates[name], _COLUMN_DTYPE)))
        add_counts(self._counts, shard.counts)
        self.sample_count += shard.sample_count
        self._shard_ids.append(shard.shard_id)

    def write_tables(self, store: Store) -> Manifest:
        shard_table = np.concatenate(self._shard_chunks)
        tables = {
            "shards": write_table(store, "shards", shard_table),
            "pages": write_table(store, "pages", np.concatenate(self._page_chunks)),
        }
        for name in self._frame_chunks:
            column = self._build_column(self._frame_chunks[name], fill_value=0)
            tables[f"frames/{name}"] = write_table(store, "frames", column)
            if has_multiple_sample_rates(self._counts, name):
                column = self._build_column(self._rate_chunks[name], fill_value=1)
                tables[f"sample_rates/{name}"] = write_table(store, "sample_rates", column)
        sidecar_table = np.concatenate(self._sidecar_chunks)
        if len(sidecar_table):
            tables["sidecars"] = write_table(store, "sidecars", sidecar_table)
        tar_names = enumerate(shard_table["tar"].astype(str).tolist(), self._shard_ids[0])
        return Manifest(
            id=compute_checksum(shard_table["xxh3"].tobytes()),
            sample_count=self.sample_count,
            size_bytes=int(shard_table["size"].sum()),
            sidecar_size_bytes=int(sidecar_table["size"].sum()),
            first_shard_id=self._shard_ids[0],
            shard_count=len(self._shard_ids),
            counts=self._counts,
            column_files=self._base_manifest.column_files if self._base_manifest else [],
            token_counts=self._base_manifest.token_counts if self._base_manifest else {},
            tables=tables,
            tar_names={
                str(shard_id): name
                for shard_id, name in tar_names
                if name not in ("", layout.format_tar_name(shard_id))
            },
        )

    def _build_column(self, chunks: _ColumnChunks, fill_value: int) -> NDArray[np.uint32]:
        column = np.full(self.sample_count, fill_value, _COLUMN_DTYPE)
        for first_row, chunk in chunks:
            column[first_row : first_row + len(chunk)] = chunk
        return column


def build_page_table(shard: ShardSummary, shard_index: int, first_row: int) -> NDArray[Any]:
    """Return the `pages` records of `shard`, whose position in the corpus is `shard_index` and `first_row`."""
    records = [(first_row + row, shard_index, offset, size, checksum) for row, offset, size, checksum in shard.pages]
    return np.array(records, PAGE_DTYPE)


def build_sidecar_table(sidecars: Iterable[SidecarFile], shard_index: int) -> NDArray[Any]:
    """Return the `sidecars` records of the shard at `shard_index`, sorted by name."""
    return np.array([(shard_index, *sidecar) for sidecar in sorted(sidecars)], SIDECAR_DTYPE)


def select_sidecars(sidecar_table: NDArray[Any], shard_index: int) -> list[SidecarFile]:
    """Return the sidecars that `sidecar_table` lists for the shard at `shard_index`."""
    shard_indices = sidecar_table["shard"]
    records = sidecar_table[bisect_left(shard_indices, shard_index) : bisect_right(shard_indices, shard_index)]
    return [SidecarFile(name.decode(), size, checksum.decode()) for _, name, size, checksum in records.tolist()]


def write_table(store: Store, kind: str, table: NDArray[Any]) -> TableFile:
    """Write `table` to a content-addressed file whose name starts with `kind`, and return its manifest entry."""
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, table, version=_NPY_VERSION, allow_pickle=False)
    data = buffer.getvalue()
    checksum = compute_checksum(data)
    file_name = layout.format_table_name(kind, checksum)
    store.write_file(file_name, data)
    return TableFile(file=file_name, size=len(data), xxh3=checksum)
