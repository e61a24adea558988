"""Compute the bytes of a `DerivedBlob`, for audio and arrays that no file stores verbatim.

Each operation is called as `function(resolver, *blob.arguments)`. The arguments have been through JSON, so a nested
`FileRange`, `DerivedBlob` or `Audio` arrives as a list.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardio.audio.arrays import encode_array
from shardio.audio.decode import validate_file_size
from shardio.errors import BadSampleError, StorageError
from shardio.importers import commands, rendering
from shardio.importers.formats import parquet
from shardio.importers.formats.lhotse import arrays as lhotse_arrays
from shardio.importers.parsers import ark
from shardio.importers.record import DerivedBlob, FileRange, Operation
from shardio.importers.streams import (
    LARGE_READ_BYTES,
    SMALL_READ_BYTES,
    InputFileError,
    open_file_range,
    translate_parse_errors,
)
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.storage.resolver import StoreResolver


def materialize_blob(blob: DerivedBlob, resolver: StoreResolver) -> bytes:
    """Compute `blob`: an audio file if it is the origin of an `Audio`, or a `.npy` file for an `Array`.

    Raises:
        BadSampleError: If an input file is missing, unreadable or corrupt. The message omits `blob.path`, which the
            caller reports.
        StorageError: If a remote store is unavailable, which does not make the sample invalid.
    """
    blob_url = redact_credentials(blob.path) if blob.path else None
    try:
        with translate_parse_errors(InputFileError, "the data cannot be read", url=blob_url), np.errstate(over="raise"):
            result = _OPERATIONS[blob.operation](resolver, *blob.arguments)
    except (InputFileError, StorageError) as error:
        is_remote_failure = type(error) is StorageError and urls.get_scheme(error.url or "")
        if is_remote_failure:
            raise
        raise BadSampleError(error.reason if error.url == blob_url else str(error)) from None
    except OSError as error:
        raise BadSampleError(f"the data cannot be read: {redact_credentials(str(error))}") from None
    return result if isinstance(result, bytes) else encode_array(result)


def _read_origin(resolver: StoreResolver, origin: Any) -> bytes:
    """Return the bytes of a `FileRange` or a `DerivedBlob` in its JSON form."""
    is_derived_blob = isinstance(origin[1], list)
    if is_derived_blob:
        return materialize_blob(DerivedBlob(*origin), resolver)
    path, offset, size = origin
    try:
        if size is None:
            validate_file_size(resolver.get_status(path)[0])
        elif size < 0 or (size > LARGE_READ_BYTES and offset + size > resolver.get_status(path)[0]):
            raise BadSampleError(f"the range of {size:,} bytes at offset {offset:,} is outside the file")
        return resolver.read_bytes(path, offset, size)
    except BadSampleError as error:
        # A blob can have several input files, so the error must identify this one.
        raise InputFileError(str(error), url=redact_credentials(path)) from None


@contextmanager
def _open_ark_entry(resolver: StoreResolver, ark_range: Any, offset: int) -> Iterator[IO[bytes]]:
    with open_file_range(resolver, FileRange(*ark_range), SMALL_READ_BYTES) as stream:
        stream.seek(offset)
        yield stream


def _read_ark_audio(resolver: StoreResolver, ark_range: Any, offset: int) -> bytes:
    with _open_ark_entry(resolver, ark_range, offset) as stream:
        return ark.read_audio(stream)


def _read_ark_matrix(resolver: StoreResolver, ark_range: Any, offset: int, ranges: str) -> NDArray[Any]:
    with _open_ark_entry(resolver, ark_range, offset) as stream:
        return ark.slice_matrix(ark.read_matrix(stream), ranges)


def _run_command(resolver: StoreResolver, command: str, working_directory: str | None) -> bytes:
    return commands.run_command(command, working_directory)


def _create_array(resolver: StoreResolver, values: list[Any], dtype: str | None = None) -> NDArray[Any]:
    """Convert `values` to an array of `dtype`. Without that, floats become float32, and an empty list is int64."""
    array = np.array(values, None if values else "int64")
    if array.dtype.kind not in ("biuf" if dtype else "bif"):
        raise BadSampleError(f"an array must contain numbers of up to 64 bits, got {values!r:.60}")
    if dtype:
        return np.array(values, dtype)  # `array` may have rounded large integers to floats.
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _decompress_lilcom(resolver: StoreResolver, chunk_origins: list[Any]) -> NDArray[Any]:
    chunks = [_read_origin(resolver, origin) for origin in chunk_origins]
    return lhotse_arrays.decompress_chunks(chunks)


def _slice_frames(resolver: StoreResolver, origin: Any, *arguments: Any) -> NDArray[Any]:
    return lhotse_arrays.slice_frames(_read_origin(resolver, origin), *arguments)


def _stack_channels(resolver: StoreResolver, *arguments: Any) -> bytes:
    return rendering.stack_channels(partial(_read_origin, resolver), *arguments)


def _mix_tracks(resolver: StoreResolver, *arguments: Any) -> bytes:
    return rendering.mix_tracks(partial(_read_origin, resolver), *arguments)


_OPERATIONS: dict[str, Callable[..., bytes | NDArray[Any]]] = {
    Operation.ARK_AUDIO: _read_ark_audio,
    Operation.ARK_MATRIX: _read_ark_matrix,
    Operation.COMMAND: _run_command,
    Operation.LILCOM: _decompress_lilcom,
    Operation.MIX: _mix_tracks,
    Operation.NUMBERS: _create_array,
    Operation.PARQUET: parquet.read_cell,
    Operation.ROWS: _slice_frames,
    Operation.STACK: _stack_channels,
}
