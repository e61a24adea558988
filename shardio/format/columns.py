"""A column file: the metadata of consecutive shards, as a header line followed by one Arrow stream per column."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import SchemaValidator, core_schema

from shardio.errors import CorruptDataError
from shardio.format import schema
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row, add_checksum, encode_json, parse_checksummed_json
from shardio.format.values import Values
from shardio.storage.ranges import compute_checksum

_MEDIA_ATTRIBUTES = ("frames", "sample_rate", "channels")
# Rows are parsed in chunks of this size, because they take several times as much memory as Python objects.
_CHUNK_BYTES = 2**18
_RANGE_SCHEMA = core_schema.tuple_schema(
    [schema.build_integer_schema(), schema.build_integer_schema(1), schema.STRING_SCHEMA]
)
_HEADER_VALIDATOR = SchemaValidator(
    schema.build_object_schema({"columns": core_schema.dict_schema(schema.STRING_SCHEMA, _RANGE_SCHEMA)})
)

ColumnRanges = dict[str, tuple[int, int, str]]
"""The offset, size and checksum of each column, by name."""


class SparseColumns(Mapping[str, Values]):
    """The columns of rows, by name. Each is expanded when it is accessed, because a corpus can have many rare fields.

    The columns are `field/NAME` for the key and each field, and `frames/NAME`, `sample_rate/NAME` and `channels/NAME`
    for each media entry.

    Args:
        validate: If False, which is faster, the rows must be known to be well-formed.
    """

    def __init__(self, validate: bool) -> None:
        self._parse_rows = schema.parse_rows if validate else _parse_valid_rows
        self._row_count = 0
        self._chunks: dict[str, list[tuple[NDArray[np.int32], Values]]] = {}

    def add_rows(self, data: bytes, row_count: int) -> None:
        """Add the JSON Lines `data`, or raise `CorruptDataError` unless it has `row_count` valid rows."""
        first_row_index = self._row_count
        start = 0
        while start < len(data):
            end = data.find(b"\n", start + _CHUNK_BYTES) + 1 or len(data)
            rows = self._parse_rows(data[start:end])
            for name, items in _transpose_rows(enumerate(rows, self._row_count)):
                chunk = (np.fromiter(items, np.int32), Values.from_list(list(items.values())))
                self._chunks.setdefault(name, []).append(chunk)
            self._row_count += len(rows)
            start = end
        if (actual_count := self._row_count - first_row_index) != row_count:
            raise CorruptDataError(f"has {actual_count} rows; expected {row_count}")

    def __getitem__(self, name: str) -> Values:
        row_indices, chunks = zip(*self._chunks[name], strict=True)
        values = Values.concatenate(chunks)
        if values.length == self._row_count:
            return values
        indices = np.ma.masked_all(self._row_count, np.int32)  # A masked index selects a null.
        indices[np.concatenate(row_indices)] = np.arange(values.length)
        return values.take(indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self._chunks)

    def __len__(self) -> int:
        return len(self._chunks)


def encode_column_file(columns: Mapping[str, Values]) -> bytes:
    """Return the content of the file that stores `columns`."""
    streams = []
    ranges = {}
    offset = 0
    for name, values in columns.items():
        stream = values.encode()
        streams.append(stream)
        ranges[name] = [offset, len(stream), compute_checksum(stream)]
        offset += len(stream)
    return b"".join([encode_json(add_checksum({"columns": ranges})), b"\n", *streams])


def parse_header(line: bytes, file_size: int) -> ColumnRanges:
    """Return the ranges that the first `line` of a column file lists, or raise `CorruptDataError`."""
    header = schema.validate_document(parse_checksummed_json(line), _HEADER_VALIDATOR)
    ranges = {name: (len(line) + offset, size, xxh3) for name, (offset, size, xxh3) in header["columns"].items()}
    if any(offset + size > file_size for offset, size, _ in ranges.values()):
        raise CorruptDataError(f"has a column that ends after the file's {file_size:,} bytes")
    return ranges


def _parse_valid_rows(lines: bytes) -> Any:
    return schema.parse_json(b"[%b]" % lines[:-1].replace(b"\n", b","))


def _transpose_rows(rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yield the name of each column, and its values by row index."""
    fields = _transpose_objects(rows)
    media = _transpose_objects(fields.pop(MEDIA_KEY).items())
    for name, items in fields.items():
        yield f"field/{name}", items
    for name, entries in media.items():
        for attribute in _MEDIA_ATTRIBUTES:
            if items := {row_index: entry[attribute] for row_index, entry in entries.items() if attribute in entry}:
                yield f"{attribute}/{name}", items


def _transpose_objects(objects: Iterable[tuple[int, Row]]) -> dict[str, dict[int, Any]]:
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    for row_index, members in objects:
        for name, value in members.items():
            columns[name][row_index] = value
    return columns
