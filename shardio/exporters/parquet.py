"""Parquet files with embedded audio, and with the features of Hugging Face `datasets` in their metadata."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import cached_property
from typing import IO, Any

import numpy as np
import pyarrow as pa

from shardio.corpus.arrow import TypeInferrer, build_array, is_utf8_encodable
from shardio.corpus.operations.extract import encode_file, prefix_fields
from shardio.corpus.reader import LazySample
from shardio.errors import BadSampleError, require_package
from shardio.exporters.base import Exporter, MediaEntries, Sample
from shardio.format.media import ARRAY_FORMAT, MediaEntry, read_array
from shardio.format.messages import MESSAGES_FIELD, is_clip_name, iterate_audio_parts, select_clip_names
from shardio.format.rows import Row, encode_json
from shardio.storage.store import Store

with require_package("datasets", "exporting Parquet files"):
    import datasets
    from datasets.arrow_writer import ParquetWriter

_CLIPS_COLUMN = "audios"
_ROW_GROUP_BYTES = 16 * 2**20
_MAX_ROW_GROUP_ROWS = 1000
_INFERENCE_BATCH_ROWS = 64
_MAX_CELL_BYTES = 2**30
"""A Parquet page holds less than 2 GiB, and has other cells too."""


class ParquetExporter(Exporter[Any]):
    """Every file has the same schema, which is inferred from all samples as in `Corpus.to_arrow`."""

    shard_extension = "parquet"

    def __init__(self, store: Store, media_kinds: dict[str, bool]) -> None:
        super().__init__(store, media_kinds)
        self._inferrers: dict[str, TypeInferrer] = defaultdict(TypeInferrer)
        self._pending_rows: list[Row] = []
        self._media_types: dict[str, str] = {}
        self._media_features: dict[str, Any] = {}
        self._all_samples_have_audio = True
        self._reserved_names = {_CLIPS_COLUMN if is_clip_name(name) else name for name in media_kinds}

    def inspect_sample(self, row: Row, entries: MediaEntries) -> None:
        if not is_utf8_encodable("".join([row["key"], *row])):
            raise BadSampleError("has a lone surrogate in its key or in a field name. Use the format webdataset")
        for name, value in row.items():
            if _has_oversized_integer(value):
                raise BadSampleError(
                    f"has an integer of more than 64 bits in {name!r}, which `datasets` cannot read. "
                    f"Pass --exclude {name!r}, or use another format"
                )
        for name, entry in entries.items():
            self._inspect_entry(name, entry)
        self._all_samples_have_audio &= "sample_rate" in entries.get("audio", {})
        self._pending_rows.append(self._convert_fields(row, entries))
        if len(self._pending_rows) == _INFERENCE_BATCH_ROWS:
            self._infer_pending_rows()

    def convert_sample(self, sample: LazySample, stem: str) -> dict[str, Any]:
        return sample.read_media(lambda data, entry: _convert_media(data, entry, stem))

    def write_samples(self, file: IO[bytes], samples: Iterable[Sample[Any]]) -> None:
        features = {
            name: datasets.Json() if arrow_type is None else _get_feature(arrow_type)
            for name, arrow_type in self._field_types.items()
        }
        writer = ParquetWriter(features=datasets.Features(features | self._media_features), stream=file)
        try:
            for row_group in _split_row_groups(samples):
                writer.write_table(self._build_table(row_group))
        finally:
            writer.finalize(close_stream=False)

    def get_pack_options(self) -> list[str]:
        options = [] if self._all_samples_have_audio else ["--audio-field", ""]
        for name, media_type in self._media_types.items():
            if media_type != "audio":
                options += ["--array-field", name]
        return options

    def _inspect_entry(self, name: str, entry: MediaEntry) -> None:
        remedy = f"Pass --exclude {name!r}, or use the format webdataset"
        if entry["size"] > _MAX_CELL_BYTES:
            raise BadSampleError(f"has more than {_MAX_CELL_BYTES:,} bytes in {name!r}, too many for a cell. {remedy}")
        media_type = "audio"
        if entry["format"] == ARRAY_FORMAT:
            dtype = np.dtype(entry["dtype"])
            media_type = f"{len(entry['shape'])}-dimensional {dtype.name}"
            if dtype.kind == "c" or dtype.itemsize > 8:
                raise BadSampleError(f"has {dtype.name} values in {name!r}, for which Arrow has no type. {remedy}")
        if name not in self._media_types:
            self._media_types[name] = media_type
            self._media_features[_CLIPS_COLUMN if is_clip_name(name) else name] = _create_media_feature(name, entry)
        elif media_type != self._media_types[name]:
            earlier_type = self._media_types[name]
            raise BadSampleError(f"has {media_type} in {name!r}, but an earlier sample has {earlier_type}. {remedy}")

    def _convert_fields(self, row: Row, entries: MediaEntries) -> Row:
        """Return the fields to write. As in Hugging Face's chat layout, an audio part takes the next of `audios`."""
        fields = prefix_fields(row, self._reserved_names)
        if MESSAGES_FIELD in fields and any(map(is_clip_name, entries)):
            fields[MESSAGES_FIELD] = deepcopy(fields[MESSAGES_FIELD])
            for part in iterate_audio_parts(fields[MESSAGES_FIELD]):
                part.pop("audio", None)
        return fields

    def _infer_pending_rows(self) -> None:
        for name in dict.fromkeys(name for row in self._pending_rows for name in row):
            self._inferrers[name].add_values([row.get(name) for row in self._pending_rows])
        self._pending_rows.clear()

    @cached_property
    def _field_types(self) -> dict[str, Any]:
        """The Arrow type of each field, or None for JSON text."""
        self._infer_pending_rows()
        types = {name: inferrer.infer_type() for name, inferrer in self._inferrers.items()}
        if MESSAGES_FIELD in types and _CLIPS_COLUMN in self._media_features:
            types[MESSAGES_FIELD] = None  # A struct would give each part the keys of all others.
        return types

    def _build_table(self, samples: list[Sample[Any]]) -> Any:
        rows = [self._convert_fields(sample.row, sample.entries) for sample in samples]
        columns = {
            name: build_array([row.get(name) for row in rows], arrow_type)
            for name, arrow_type in self._field_types.items()
        }
        for field in datasets.Features(self._media_features).arrow_schema:
            if field.name in self._media_types:
                cells = [sample.media.get(field.name) for sample in samples]
            else:
                cells = [[sample.media[name] for name in select_clip_names(sample.media)] for sample in samples]
            columns[field.name] = _build_media_column(cells, field.type)
        return pa.table(columns)


def _has_oversized_integer(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_oversized_integer, value.values()))
    if isinstance(value, list):
        return any(map(_has_oversized_integer, value))
    return isinstance(value, int) and not -(2**63) <= value < 2**64


def _get_feature(arrow_type: Any) -> Any:
    return datasets.Features.from_arrow_schema(pa.schema({"value": arrow_type}))["value"]


def _create_media_feature(name: str, entry: MediaEntry) -> Any:
    if entry["format"] != ARRAY_FORMAT:
        return datasets.List(datasets.Audio()) if is_clip_name(name) else datasets.Audio()
    feature = datasets.Value(np.dtype(entry["dtype"]).name)
    for _ in entry["shape"]:
        feature = datasets.List(feature)
    return feature


def _convert_media(data: bytes, entry: MediaEntry, stem: str) -> Any:
    """Return a cell of `datasets.Audio`, or an array as an Arrow array of its rows."""
    if entry["format"] != ARRAY_FORMAT:
        extension, content = encode_file(data, entry)
        return {"bytes": content, "path": f"{stem}.{extension}"}
    array = read_array(data, entry)
    values = pa.array(array.astype(array.dtype.newbyteorder("="), copy=False).ravel())
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        values = pa.ListArray.from_arrays(offsets, values)
    return values


def _build_media_column(cells: list[Any], arrow_type: Any) -> Any:
    """Arrays are joined as Arrow buffers, because `pa.array` would convert each of their values to Python."""
    if not any(isinstance(cell, pa.Array) for cell in cells):
        return pa.array(cells, arrow_type)
    chunks = [
        pa.nulls(1, arrow_type) if cell is None else pa.ListArray.from_arrays([0, len(cell)], cell) for cell in cells
    ]
    return pa.concat_arrays(chunks)


def _split_row_groups(samples: Iterable[Sample[Any]]) -> Iterator[list[Sample[Any]]]:
    row_group = []
    size_bytes = 0
    for sample in samples:
        row_group.append(sample)
        size_bytes += len(encode_json(sample.row))
        for cell in sample.media.values():
            size_bytes += len(cell["bytes"]) if isinstance(cell, dict) else cell.nbytes
        if size_bytes >= _ROW_GROUP_BYTES or len(row_group) == _MAX_ROW_GROUP_ROWS:
            yield row_group
            row_group = []
            size_bytes = 0
    if row_group:
        yield row_group
