"""Read the arrays and audio of `shardio annotate`: from directories, `.npz` files, sidecars and table cells."""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.audio.arrays import decode_array, probe_array
from shardio.audio.convert import Conversion, Recording, StoredAudio
from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.operations.matching import Annotation
from shardio.corpus.scan import Corruption, scan_shard
from shardio.errors import BadSampleError, SettingsError
from shardio.format.media import ARRAY_FORMAT, MEDIA_KEY, StoredMedia
from shardio.importers.file_names import get_extension, is_audio, strip_extension
from shardio.importers.input_path import InputPath
from shardio.redaction import redact_credentials

_ARRAY_DTYPES = (
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "float16",
    "float32",
    "float64",
)
MEDIA_TYPES = ("audio", "array", *(f"array-{dtype}" for dtype in _ARRAY_DTYPES))

_CONCURRENT_READS = 8


class MediaFile(NamedTuple):
    """The value of a field that is in the file `url`, and has one of `MEDIA_TYPES`. `load_media_files` reads it."""

    url: str
    type_name: str


def has_one_media_field(input_path: InputPath) -> bool:
    """Return whether `input_path` holds one array or audio file per key, and no name for them."""
    return input_path.is_directory or get_extension(input_path.name) == "npz"


def read_media_field(input_path: InputPath, name: str, type_name: str | None) -> Iterator[Annotation]:
    """Yield the files of a directory or the arrays of a `.npz` file as `name`. A key is a path without extension."""
    if not input_path.is_directory:
        yield from _read_npz(input_path, name, type_name or "array")
        return
    for path in input_path.walk_files():
        file_type = "audio" if is_audio(path) else "array" if get_extension(path) == ARRAY_FORMAT else None
        if file_type and (type_name or file_type).startswith(file_type):
            file = input_path / path
            yield Annotation(
                strip_extension(path), {name: MediaFile(file.url, type_name or file_type)}, file.redacted_url
            )


def read_sidecar(input_path: InputPath) -> Iterator[Annotation]:
    """Yield the values of a sidecar, under their stored names."""
    with input_path.open() as file:
        for line in scan_shard(file, input_path.redacted_url):
            if isinstance(line, Corruption):
                raise BadSampleError(f"{line}. Nothing was changed")
            for name, entry in line.row[MEDIA_KEY].items():
                file.seek(entry["offset"])
                media = _parse_file(file.read(entry["size"]), "array" if entry["format"] == ARRAY_FORMAT else "audio")
                if isinstance(media, StoredAudio):
                    media = media._replace(gain=entry.get("gain", 1))
                yield Annotation(line.row["key"], {name: media}, input_path.redacted_url)


def parse_media_cell(value: Any, type_name: str, input_path: InputPath) -> Any:
    """Return the array, audio or `MediaFile` in a table's cell, or raise `BadSampleError`.

    A cell has a path, the bytes of a file, or either in a dict as Hugging Face `datasets` stores audio. The cell of an
    array may also have its numbers, as nested lists or as text.
    """
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return _parse_file(value, type_name)
    if isinstance(value, str) and (type_name == "audio" or get_extension(value.partition("?")[0]) == ARRAY_FORMAT):
        return MediaFile(input_path.resolve_path(value), type_name)
    if type_name == "audio":
        raise BadSampleError(f"expected the path or the bytes of an audio file, got {value!r:.60}")
    try:
        array = np.asarray(_parse_numbers(value) if isinstance(value, str) else value)
    except ValueError, RecursionError:
        array = None
    if array is None or not array.ndim or array.dtype.kind not in "biuf":
        raise BadSampleError(f"expected the path of a .npy file, or numbers in rows of equal length, got {value!r:.60}")
    return _convert_dtype(array, type_name)


def load_media_files(annotations: Iterable[Annotation], read_file: Callable[[str], bytes]) -> Iterator[Annotation]:
    """Yield `annotations` with the content of each `MediaFile`. The files are read and validated in threads."""

    def load_annotation(annotation: Annotation) -> Annotation:
        for name, value in annotation.fields.items():
            if isinstance(value, MediaFile):
                try:
                    annotation.fields[name] = _parse_file(read_file(value.url), value.type_name)
                except BadSampleError as error:
                    location = ": ".join(dict.fromkeys([annotation.origin, redact_credentials(value.url)]))
                    raise BadSampleError(f"{location}: {error}. Nothing was changed") from None
        return annotation

    with ThreadPool(_CONCURRENT_READS, "annotation-files") as pool:
        yield from map_ordered(pool, load_annotation, annotations, _CONCURRENT_READS)


def _read_npz(input_path: InputPath, name: str, type_name: str) -> Iterator[Annotation]:
    location = input_path.redacted_url
    if type_name == "audio":
        raise SettingsError(f"{location}: a .npz file has no sample rates. Pass audio as a directory of audio files")
    try:
        with input_path.open() as file, zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                location = f"{input_path.redacted_url}/{member.filename}"
                array = _parse_file(archive.read(member), type_name)
                yield Annotation(member.filename.removesuffix(".npy"), {name: array}, location)
    except (BadSampleError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BadSampleError(f"{location}: {error}. Nothing was changed") from None


def _parse_file(data: bytes, type_name: str) -> StoredMedia | NDArray[Any]:
    if type_name == "audio":
        return Recording(data, Conversion()).to_stored_audio()
    if type_name == "array":
        return probe_array(data)
    return _convert_dtype(decode_array(data), type_name)


def _parse_numbers(text: str) -> Any:
    """Parse a JSON list, or numbers that are separated by whitespace."""
    try:
        return json.loads(text if text.lstrip().startswith("[") else f"[{','.join(text.split())}]")
    except ValueError:  # Kaldi writes vectors as `[ 1 2 ]`.
        return json.loads(f"[{','.join(text.strip(' []').split())}]")


def _convert_dtype(array: NDArray[Any], type_name: str) -> NDArray[Any]:
    """Convert `array` to the dtype that `type_name` has, if any. Only rounding to a float dtype may change a value."""
    dtype = type_name.partition("-")[2]
    if not dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.real.astype(dtype)
    is_rounded = converted.dtype.kind == "f" and array.dtype.kind != "c"
    is_valid = np.isfinite(converted) == np.isfinite(array) if is_rounded else converted == array
    if not is_valid.all():
        raise BadSampleError(f"the value {array[~is_valid][0]} cannot be stored as {dtype}. Use a wider dtype")
    return converted
