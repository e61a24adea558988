"""Arrow IPC streams, as `save_to_disk` of Hugging Face `datasets` writes them. Columns are read as in `parquet`.

An uncompressed stream stores each embedded file verbatim, so a record refers to its byte range and can be indexed.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers.file_names import get_extension
from shardio.importers.formats import parquet
from shardio.importers.input_path import InputPath
from shardio.importers.record import FileRange, Records
from shardio.importers.streams import translate_parse_errors

type _Body = tuple[Any, FileRange]
"""The buffer of a message's body, and its location."""


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has the extension `.arrow`."""
    return get_extension(source.name) == "arrow"


def is_cache_file(source: InputPath) -> bool:
    """Return whether `source` is a result that `Dataset.map` has cached next to the saved dataset."""
    return source.name.startswith("cache-")


def read_records(source: InputPath) -> Records:
    """Yield a record for each row. Raise `ShardioError` if the file is corrupt."""
    import pyarrow.ipc

    message = f"{source.redacted_url}: the Arrow stream is truncated or corrupt"
    with source.open() as stream, translate_parse_errors(ShardioError, message):
        schema = pyarrow.ipc.read_schema(pyarrow.ipc.read_message(stream))

        def iterate_batches() -> Iterator[tuple[Any, _Body]]:
            for batch_message in pyarrow.ipc.MessageReader.open_stream(stream):
                batch = pyarrow.ipc.read_record_batch(batch_message, schema)
                batch.validate(full=True)
                body_offset = source.file_range.offset + stream.tell() - batch_message.body.size
                yield batch, (batch_message.body, FileRange(source.file_range.path, body_offset))

        yield from convert_batches(
            source, schema, iterate_batches(), lambda data: source.copy_to_scratch(io.BytesIO(data))
        )


def convert_batches(
    source: InputPath,
    schema: Any,
    batches: Iterable[tuple[Any, _Body | None]],
    write_blob: Callable[[bytes], FileRange],
) -> Records:
    """Yield a record for each row of `batches`.

    Args:
        source: Provides the import options, and resolves relative paths.
        schema: The schema of the batches.
        batches: Each record batch or table, with its message body if that is stored in a file.
        write_blob: Stores embedded audio that no file contains verbatim.
    """
    column_types = parquet.get_column_types(source, schema)
    embedded_columns = parquet.find_embedded_columns(source, column_types)
    metadata_columns = [name for name in column_types if name not in embedded_columns]

    def iterate_rows() -> Iterator[Row]:
        for batch, body in batches:
            rows = parquet.to_rows(batch.select(metadata_columns))
            for name in embedded_columns:
                file_ranges = _find_file_ranges(batch[name], *body) if body else [None] * len(rows)
                for row, cell, file_range in zip(rows, batch[name], file_ranges, strict=True):
                    row[name] = _build_cell(cell, file_range, write_blob)
            yield from rows

    return parquet.convert_rows(source, iterate_rows(), column_types, embedded_columns)


def _find_file_ranges(column: Any, body: Any, body_range: FileRange) -> list[FileRange | None]:
    """Return the location of each cell's bytes, or None if the message `body` does not store them verbatim."""
    import pyarrow

    if pyarrow.types.is_struct(column.type) and "bytes" in column.type.names:
        column = column.field("bytes")
    offset_dtype = {"binary": np.int32, "large_binary": np.int64}.get(str(column.type))
    if not offset_dtype:
        return [None] * len(column)
    _, offsets_buffer, data = column.buffers()
    if not data or not 0 <= data.address - body.address < body.size:
        return [None] * len(column)
    base = body_range.offset + data.address - body.address
    offsets: list[int] = np.frombuffer(offsets_buffer, offset_dtype, len(column) + 1).tolist()
    return [
        FileRange(body_range.path, base + start, end - start) if end > start else None
        for start, end in pairwise(offsets)
    ]


def _build_cell(cell: Any, file_range: FileRange | None, write_blob: Callable[[bytes], FileRange]) -> Row | str | None:
    """Return `{"path": ..., "origin": ...}` for embedded audio, or else its path."""
    cell_fields = parquet.get_cell_fields(cell)
    path: str | None = cell_fields["path"].as_py() if "path" in cell_fields else None
    with suppress(BadSampleError):  # The row is then reported as lacking audio.
        if not file_range and (encoded_file := parquet.encode_cell(cell)):
            file_range = write_blob(encoded_file)
    return {"path": path, "origin": file_range} if file_range else path
