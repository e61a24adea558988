"""Lhotse's stored features and custom arrays, sliced to the time range of a cut.

The `resolve_*` functions run at import time and read no array. `decompress_chunks` and `slice_frames` run at packing
time and compute the arrays that they describe.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.audio.arrays import decode_array
from shardio.audio.decode import validate_file_size
from shardio.audio.frames import round_seconds_to_frames
from shardio.errors import BadSampleError, require_package
from shardio.format.rows import Row
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.kaldi_tables import parse_matrix_entry
from shardio.importers.record import Array, DerivedBlob, FileRange, Operation

TIME_TOLERANCE_SECONDS = 1e-3
"""Times in Lhotse's manifests that differ by less than this are treated as equal."""

_LILCOM_CHUNK_FRAMES = 500
"""The chunk size of Lhotse's `LilcomChunkyWriter`."""
_HINTS_BY_STORAGE_TYPE = {
    "shar": ". Its tar must be in the same directory as the cuts",
    "kaldiio": " through an scp file. Pack the Kaldi data directory instead",
}


def resolve_features(source: InputPath, cut: Row) -> Array:
    """Return the frames of `cut["features"]` that the cut spans, rounded as Lhotse rounds them."""
    features = cut["features"]
    if isinstance(features, Array):
        return features
    sample_rate = features["sampling_rate"]
    hop_length = round(features["frame_shift"] * sample_rate)
    if cut["start"] < features["start"] - TIME_TOLERANCE_SECONDS:
        raise BadSampleError(f"the cut starts at {cut['start']} s, before its features at {features['start']} s")
    first_frame = (
        round_seconds_to_frames(cut["start"] - features["start"], sample_rate) + hop_length // 2
    ) // hop_length
    frame_count = (round_seconds_to_frames(cut["duration"], sample_rate) + hop_length // 2) // hop_length
    return _resolve_frames(source, features, max(first_frame, 0), frame_count, features["num_frames"])


def resolve_custom_array(source: InputPath, cut: Row, name: str, manifest: Row) -> Array:
    """Return the custom field `name`: all of an `Array` manifest, or the cut's frames of a `TemporalArray`."""
    if "width" in manifest:
        raise BadSampleError(f"the custom field {name!r} is an image, and images are not supported")
    if "temporal_dim" not in manifest:
        return _resolve_frames(source, manifest, first_frame=0, frame_count=0, total_frame_count=0)
    time_axis = manifest["temporal_dim"]
    total_frame_count = manifest["array"]["shape"][time_axis]
    first_frame = round_seconds_to_frames((cut["start"] - manifest["start"]) / manifest["frame_shift"], 1)
    frame_count = round_seconds_to_frames(cut["duration"] / manifest["frame_shift"], 1)
    if first_frame < 0:
        raise BadSampleError(f"the cut starts at {cut['start']} s, before its {name!r} at {manifest['start']} s")
    frame_count = min(frame_count, total_frame_count - first_frame)
    return _resolve_frames(source, manifest["array"], first_frame, frame_count, total_frame_count, time_axis)


def resolve_complete_array(source: InputPath, manifest: Row) -> Array:
    """Return all frames of an array in a Shar tar, which Lhotse has already sliced to its cut."""
    storage = manifest.get("array", manifest)
    time_axis = manifest.get("temporal_dim", 0)
    frame_count = storage["shape"][time_axis] if time_axis else 0
    return _resolve_frames(source, storage, 0, frame_count, frame_count, time_axis)


def _resolve_frames(
    source: InputPath, storage: Row, first_frame: int, frame_count: int, total_frame_count: int, time_axis: int = 0
) -> Array:
    """Return `frame_count` frames from `first_frame` of the array in `storage`, with time as the first axis.

    Equal counts, with `first_frame` and `time_axis` 0, select the stored array unchanged.
    """
    storage_type = storage["storage_type"]
    path = storage["storage_path"]
    key = storage["storage_key"]
    is_complete = first_frame == 0 and frame_count == total_frame_count and not time_axis

    origin: FileRange | DerivedBlob
    if isinstance(key, FileRange):  # A member of a Shar tar, whose extension is the storage type.
        origin = _create_lilcom_blob([key]) if storage_type == "llc" else key
    elif storage_type in ("numpy_files", "lilcom_files", "lilcom_url"):
        file_range = source.locate(f"{path.rstrip('/')}/{key.lstrip('/')}" if path else key)
        origin = file_range if storage_type == "numpy_files" else _create_lilcom_blob([file_range])
    elif storage_type == "lilcom_chunky":
        chunks = _parse_chunk_ranges(source.locate(path), key)
        if not is_complete and not time_axis:  # Decompress only the chunks that contain the frames.
            first_chunk = first_frame // _LILCOM_CHUNK_FRAMES
            last_chunk = (first_frame + frame_count) // _LILCOM_CHUNK_FRAMES
            chunks = chunks[first_chunk : last_chunk + 1]
            first_frame %= _LILCOM_CHUNK_FRAMES
        origin = _create_lilcom_blob(chunks)
    elif storage_type == "kaldiio" and not path.endswith(".scp"):
        origin = parse_matrix_entry(source, path)
    else:
        hint = _HINTS_BY_STORAGE_TYPE.get(storage_type, "")
        raise BadSampleError(f"an array with storage_type={storage_type!r} cannot be read{hint}")

    if is_complete:
        return Array(origin)
    return Array(DerivedBlob(Operation.ROWS, [origin, time_axis, first_frame, frame_count], origin.path))


def _parse_chunk_ranges(file_range: FileRange, storage_key: str) -> list[FileRange]:
    """Parse a `lilcom_chunky` key: the offset of the first chunk in `file_range`, then the size of each chunk."""
    offset, *sizes = map(int, storage_key.split(","))
    offset += file_range.offset
    chunks = []
    for size in sizes:
        chunks.append(FileRange(file_range.path, offset, size))
        offset += size
    return chunks


def _create_lilcom_blob(chunks: list[FileRange]) -> DerivedBlob:
    # Report a missing package now, before packing starts.
    with require_package("lilcom", "reading Lhotse's compressed features"):
        import lilcom  # noqa: F401
    return DerivedBlob(Operation.LILCOM, [chunks], chunks[0].path)


def decompress_chunks(chunks: list[bytes]) -> NDArray[Any]:
    """Decompress lilcom `chunks` and concatenate them along the first axis. This implements `Operation.LILCOM`.

    Raises:
        BadSampleError: The shapes in the chunk headers exceed the size limit of an array.
    """
    import lilcom

    value_count = sum(math.prod(lilcom.get_shape(chunk)) for chunk in chunks)
    validate_file_size(value_count * np.dtype(np.float32).itemsize)
    return np.concatenate([lilcom.decompress(chunk) for chunk in chunks])


def slice_frames(npy_bytes: bytes, time_axis: int, first_frame: int, frame_count: int) -> NDArray[Any]:
    """Return a slice of a `.npy` file, with `time_axis` moved to the front. This implements `Operation.ROWS`.

    If the array is one frame too short, its last frame is repeated, as in Lhotse.

    Raises:
        BadSampleError: The slice is empty.
    """
    array = np.moveaxis(decode_array(npy_bytes), time_axis, 0)
    frames: NDArray[Any] = array[first_frame : first_frame + frame_count]
    if not len(frames):
        raise BadSampleError(f"the array ends before frame {first_frame:,}, where the cut starts")
    if len(frames) == frame_count - 1:
        return np.concatenate([frames, frames[-1:]])
    return frames
