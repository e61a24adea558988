"""Read the rows of a Parquet file for `shardio annotate`, a few at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardio.errors import BadSampleError
from shardio.format.rows import Row
from shardio.importers.input_path import InputPath

_BATCH_BYTES = 2**22
_MAX_BATCH_ROWS = 1024
_LIST_ARRAY_TYPES = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def read_parquet_rows(
    input_path: InputPath, select_columns: Callable[[list[str]], dict[str, bool]]
) -> Iterator[tuple[int, Row]]:
    """Yield the one-based number and the values of each row.

    Args:
        input_path: The Parquet file.
        select_columns: Given the file's columns, returns those to read, each with whether its lists are arrays.
    """
    try:
        with input_path.open() as file:
            parquet_file = pq.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
            is_array_by_column = select_columns(parquet_file.schema_arrow.names)
            row_number = 1
            for group_index in range(parquet_file.num_row_groups):
                group = parquet_file.metadata.row_group(group_index)
                batch_size = min(1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size), _MAX_BATCH_ROWS)
                for batch in parquet_file.iter_batches(batch_size, [group_index], list(is_array_by_column), False):
                    columns = [
                        map(_convert_cell, batch[name]) if is_array else batch[name].to_pylist()
                        for name, is_array in is_array_by_column.items()
                    ]
                    for values in zip(*columns, strict=True):
                        yield row_number, dict(zip(is_array_by_column, values, strict=True))
                        row_number += 1
    except (pa.ArrowException, OSError, BadSampleError) as error:
        raise BadSampleError(f"{input_path.redacted_url}: {error}. Nothing was changed") from None


def _convert_cell(cell: Any) -> Any:
    """Return a tensor or rectangular nested lists as an array of the column's dtype, and any other value as Python."""
    if isinstance(cell, pa.FixedShapeTensorScalar) and cell.is_valid:
        return cell.to_numpy()
    if isinstance(cell, pa.ExtensionScalar) and cell.is_valid:
        cell = cell.value
    if not isinstance(cell, pa.ListScalar) or not cell.is_valid:
        return cell.as_py()
    values = cell.values
    shape = [len(values)]
    while isinstance(values, _LIST_ARRAY_TYPES):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or None in lengths:
            return cell.as_py()
        shape.append(max(lengths, default=0))
        values = values.flatten()
    return cell.as_py() if values.null_count else np.reshape(values.to_numpy(zero_copy_only=False), shape)
