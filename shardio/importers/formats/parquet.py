"""Parquet files, as Hugging Face `datasets` writes them.

An audio column holds paths, or embeds the audio: an encoded file's bytes, with or without its path, or decoded floats
with a sample rate. Importing reads only the paths of embedded columns. Packing reads their audio, through `read_cell`.
"""

import datetime
import decimal
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np
from pydantic_core import from_json

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers.fields import AUDIO_FIELD_NAMES, find_field_name
from shardio.importers.file_names import compile_patterns, get_extension
from shardio.importers.input_path import InputPath
from shardio.importers.options import ImportOptions
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.manifest import read_manifest
from shardio.importers.parsers.markers import CLIP_FIELDS
from shardio.importers.parsers.turns import TURN_FIELDS
from shardio.importers.record import DerivedBlob, FileRange, Operation, Problem, Records
from shardio.importers.rendering import encode_wav
from shardio.importers.streams import SMALL_READ_BYTES, open_file_range, translate_parse_errors
from shardio.redaction import redact_credentials
from shardio.storage.resolver import StoreResolver

_ENCODED_AUDIO_TYPE = re.compile(r"(large_)?binary(_view)?$|struct<(path: \w+, )?bytes: \w*binary")
_DECODED_AUDIO_TYPE = re.compile(r"struct<(?=.*\bsampling_rate: u?int).*\barray: (\w*list<\w+: ){1,2}(float|double)\b")
_ARRAY_TYPE = re.compile(r"(?:\w*list<\w+: )+(bool|u?int\d+|halffloat|float|double)\b")
_FLOAT_DTYPES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_JSON_TYPE = "extension<arrow.json>"
_FLEURS_COLUMNS = {"id", "transcription", "raw_transcription"}
_CORRUPT_FILE_MESSAGE = "the Parquet file is truncated or corrupt"
_MAX_METADATA_ROW_BYTES = 4096
"""A row group whose mean row size exceeds this is assumed to embed audio."""

_column_cache_lock = threading.Lock()

type _ParquetFile = Any
"""`pyarrow.parquet.ParquetFile`, which is imported lazily and has no type stubs."""


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has Parquet's extension or magic bytes."""
    return get_extension(source.name) == "parquet" or source.head.startswith("PAR1\x15")


def read_records(source: InputPath) -> Records:
    """Yield a record for each row, without the columns that match `exclude`.

    Raises:
        ShardioError: The file is corrupt, or a binary column has an unsupported type.
    """
    with (
        source.open(SMALL_READ_BYTES) as stream,
        translate_parse_errors(ShardioError, f"{source.redacted_url}: {_CORRUPT_FILE_MESSAGE}"),
    ):
        file_size = stream.seek(0, os.SEEK_END)
        parquet_file = _open_parquet_file(stream)
        column_types = get_column_types(source, parquet_file.schema_arrow)
        embedded_columns = find_embedded_columns(source, column_types)
        rows = _iterate_rows(source, parquet_file, column_types, embedded_columns, file_size)
        yield from convert_rows(source, rows, column_types, embedded_columns)


def get_column_types(source: InputPath, schema: Any) -> dict[str, str]:
    """Return the type of each column of the Arrow `schema` that does not match `exclude`."""
    is_excluded = compile_patterns(source.options.exclude)
    return {field.name: str(field.type) for field in schema if not is_excluded(field.name)}


def convert_rows(
    source: InputPath, rows: Iterator[Row], column_types: dict[str, str], embedded_columns: list[str]
) -> Records:
    """Yield a record for each of `rows`, whose embedded columns hold a path or `{"path": ..., "origin": ...}`."""
    columns = _build_manifest_columns(source.options, column_types, embedded_columns)
    for record in read_manifest(source, enumerate(rows, 1), columns, partial(_locate_audio, source)):
        for name in embedded_columns:  # The field keeps the cell's path, not its origin.
            if not isinstance(record, Problem) and isinstance(cell := record.fields.get(name), dict):
                record.fields[name] = cell["path"] and redact_credentials(cell["path"])
        yield record


def _open_parquet_file(stream: IO[bytes]) -> _ParquetFile:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)


def find_embedded_columns(source: InputPath, column_types: dict[str, str]) -> list[str]:
    """Return the columns that embed audio. Raise `ShardioError` for one that might, but has an unsupported type."""
    embedded_columns = []
    has_turns = not column_types.keys().isdisjoint(TURN_FIELDS)
    for name, arrow_type in column_types.items():
        resembles_decoded_audio = (
            arrow_type.startswith("struct<") and "array: " in arrow_type and "sampling_rate: " in arrow_type
        )
        if _ENCODED_AUDIO_TYPE.match(arrow_type) or _DECODED_AUDIO_TYPE.match(arrow_type):
            embedded_columns.append(name)
        elif has_turns and name in (*TURN_FIELDS, *CLIP_FIELDS):
            continue  # The clips in such a column are read with the metadata, and copied to scratch files.
        elif "binary" in arrow_type or resembles_decoded_audio:
            raise ShardioError(
                f"{source.redacted_url}: column {name!r} has the unsupported type {arrow_type:.100}. "
                f"Cast it to `datasets.Audio`, or drop it with --exclude {name!r}"
            )
    return embedded_columns


def _build_manifest_columns(
    options: ImportOptions, column_types: dict[str, str], embedded_columns: list[str]
) -> ManifestColumns:
    """Select the main audio column. Every other embedded column is an additional waveform."""
    candidates = embedded_columns or list(column_types)
    main_column = find_field_name(candidates, options.audio_field, [*AUDIO_FIELD_NAMES, *embedded_columns])
    extra_audio = [
        (name, name) for name in embedded_columns if name != main_column and name not in options.extra_audio_fields
    ]
    array_dtypes = [
        (name, _FLOAT_DTYPES.get(match[1], match[1]))
        for name, arrow_type in column_types.items()
        if (match := _ARRAY_TYPE.match(arrow_type))
    ]
    columns = ManifestColumns(audio=[main_column or "audio"], extra_audio=extra_audio, array_dtypes=array_dtypes)
    if column_types.keys() >= _FLEURS_COLUMNS:
        columns = columns._replace(key=["key"])  # Its `id` identifies a sentence, which several speakers read.
    if embedded_columns and (main_column or not options.audio_field):
        # The cell is the complete sample. An offset column refers to the recording that it was extracted from.
        return columns._replace(start=[], duration=[], start_is_ambiguous=False)
    return columns._replace(start_is_ambiguous="offset" not in column_types)


def _iterate_rows(
    source: InputPath,
    parquet_file: _ParquetFile,
    column_types: dict[str, str],
    embedded_columns: list[str],
    file_size: int,
) -> Iterator[Row]:
    """Yield each row as JSON values. An embedded column's value is a path, or a cell from `_build_cells`."""
    metadata_columns = [name for name in column_types if name not in embedded_columns]
    metadata_columns += [f"{name}.path" for name in embedded_columns if "path: " in column_types[name]]
    for row_group in range(parquet_file.num_row_groups):
        rows = _read_metadata_rows(parquet_file, row_group, metadata_columns, file_size)
        for name in embedded_columns:
            paths = [(row.get(name) or {}).get("path") for row in rows]
            is_external = (
                "bytes: " in column_types[name] and any(paths) and _has_only_paths(parquet_file, row_group, name)
            )
            values = paths if is_external else _build_cells(source, row_group, name, paths)
            for row, value in zip(rows, values, strict=True):
                is_null = "path: " in column_types[name] and row[name] is None
                row[name] = None if is_null else value
        yield from rows


def _read_metadata_rows(parquet_file: _ParquetFile, row_group: int, columns: list[str], file_size: int) -> list[Row]:
    row_count = parquet_file.metadata.row_group(row_group).num_rows
    rows: list[Row] = []
    if columns:
        rows = to_rows(parquet_file.read_row_group(row_group, columns))
    elif row_count > file_size:  # No column is read, so nothing else would detect a corrupt count.
        raise ValueError(f"row group {row_group} declares {row_count:,} rows in a file of {file_size:,} bytes")
    return rows or [{} for _ in range(row_count)]


def to_rows(table: Any) -> list[Row]:
    """Return the rows of an Arrow table or record batch as JSON values."""
    rows: list[Row] = _to_json_value(table.to_pylist())
    for field in table.schema:
        if _JSON_TYPE in str(field.type):
            for row in rows:
                row[field.name] = _parse_json_values(row[field.name], field.type)
    return rows


def _parse_json_values(value: Any, arrow_type: Any) -> Any:
    """Parse the strings of Arrow's JSON type in `value`. `datasets` uses it for values whose type varies."""
    if isinstance(value, dict):
        return {field.name: _parse_json_values(value[field.name], field.type) for field in arrow_type}
    if isinstance(value, list):
        return [_parse_json_values(item, arrow_type.value_type) for item in value]
    return from_json(value) if value is not None and str(arrow_type) == _JSON_TYPE else value


def _to_json_value(value: Any) -> Any:
    """Convert dates, times, durations and decimals to strings, and tuples to lists, recursively."""
    if isinstance(value, dict):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta):
        return str(value)
    return value


def _has_only_paths(parquet_file: _ParquetFile, row_group: int, column: str) -> bool:
    """Return whether no cell of `column` in `row_group` has bytes."""
    # The column statistics would answer without a read, but pyarrow aborts the process if they are corrupt.
    metadata = parquet_file.metadata.row_group(row_group)
    if metadata.total_byte_size > _MAX_METADATA_ROW_BYTES * metadata.num_rows:
        return False
    cells = parquet_file.read_row_group(row_group, [column]).column(0).to_pylist()
    return not any(cell and cell["bytes"] for cell in cells)


def _build_cells(source: InputPath, row_group: int, column: str, paths: list[Any]) -> list[Row]:
    """Return `{"path": ..., "origin": ...}` for each cell of `column` in `row_group`."""
    file_range = source.file_range
    _, version = source.resolver.get_status(file_range.path)
    cell_arguments: list[list[Any]] = [
        [file_range, version, row_group, column, row_index, path and source.resolve_path(path)]
        for row_index, path in enumerate(paths)
    ]
    origins: list[FileRange | DerivedBlob] = [
        DerivedBlob(Operation.PARQUET, arguments, file_range.path) for arguments in cell_arguments
    ]
    if source.is_random_access:
        # In random order, each cell would cost a read of its entire row group. Copy the cells to a scratch file.
        with source.create_scratch_file() as scratch_file:
            for row_index, arguments in enumerate(cell_arguments):
                with suppress(BadSampleError):  # Packing reads the cell again and reports the error.
                    data = read_cell(source.resolver, *arguments)
                    offset = scratch_file.tell()
                    scratch_file.write(data)
                    origins[row_index] = FileRange(scratch_file.name, offset, len(data))
    return [{"path": path, "origin": origin} for path, origin in zip(paths, origins, strict=True)]


def _locate_audio(source: InputPath, value: Any, row: Row) -> FileRange | DerivedBlob:
    if isinstance(value, str):
        return source.locate(value)
    origin = value.get("origin")
    if not isinstance(origin, FileRange | DerivedBlob):
        raise BadSampleError(f"the audio must be a path, bytes, or floats with a sample rate, got {value!r:.60}")
    return origin


def read_cell(
    resolver: StoreResolver,
    file_range: FileRange,
    version: str,
    row_group: int,
    column: str,
    row_index: int,
    fallback_url: str | None,
) -> bytes:
    """Return the audio of one cell as an encoded file. This implements `Operation.PARQUET`.

    Args:
        resolver: Opens the Parquet file and `fallback_url`.
        file_range: The Parquet file, or the equivalent list after a JSON round trip.
        version: The file's version, which is part of the row group's cache key.
        row_group: The index of the row group.
        column: The name of the embedded column.
        row_index: The index of the row within the row group.
        fallback_url: The audio file to read if the cell has no audio.

    Raises:
        BadSampleError: The cell is empty or invalid, or the file is corrupt.
    """
    with _column_cache_lock:  # Threads that need the same row group wait for one read of it.
        cell = _read_column(resolver, FileRange(*file_range), version, row_group, column)[row_index]
    if data := encode_cell(cell):
        return data
    if not fallback_url:
        raise BadSampleError(f"the row's `{column}` is empty")
    return resolver.read_bytes(fallback_url)


def get_cell_fields(cell: Any) -> dict[str, Any]:
    """Return the Arrow scalars of an embedded cell by name. A plain binary cell has only `bytes`."""
    return dict(cell.items()) if hasattr(cell, "items") else {"bytes": cell}


def encode_cell(cell: Any) -> bytes | None:
    """Return the audio of an embedded cell as an encoded file, or None if it has none."""
    cell_fields = get_cell_fields(cell)
    if "array" in cell_fields and cell_fields["array"].is_valid:
        return _encode_float_array(cell_fields["array"].values, cell_fields["sampling_rate"].as_py() or 0)
    if "bytes" in cell_fields and (data := cell_fields["bytes"].as_py()):
        return bytes(data)
    return None


@lru_cache(4)
def _read_column(resolver: StoreResolver, file_range: FileRange, version: str, row_group: int, column: str) -> Any:
    with (
        open_file_range(resolver, file_range, SMALL_READ_BYTES) as stream,
        translate_parse_errors(BadSampleError, _CORRUPT_FILE_MESSAGE),
    ):
        return _open_parquet_file(stream).read_row_group(row_group, [column], use_threads=False).column(0)


def _encode_float_array(arrow_array: Any, sample_rate: int) -> bytes:
    """Return a WAV file for a mono waveform, or for the one list per channel that `datasets` writes otherwise."""
    values = arrow_array.to_numpy(zero_copy_only=False)
    if values.dtype != object:
        channels = values[None]
    elif len({np.shape(channel) for channel in values}) == 1:
        channels = np.stack(values)
    else:
        raise BadSampleError("the audio's channels are missing or differ in length")
    return encode_wav(channels.T.astype(np.float32), sample_rate)
