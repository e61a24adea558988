"""Python objects as sources: Hugging Face datasets, and iterables of Lhotse cuts, WebDataset samples or dicts.

An object is iterated once. Audio and arrays that are in memory are written to scratch files, so that its records are
like those of any other source, and each kind of sample is converted by the importer of the corresponding files.
"""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import IO, Any

from shardio.audio.arrays import encode_array
from shardio.audio.convert import Conversion
from shardio.corpus import writer
from shardio.errors import BadSampleError, SettingsError
from shardio.format.rows import Row, encode_json
from shardio.format.schema import parse_json
from shardio.importers.archive_index import ArchiveMember
from shardio.importers.fields import AUDIO_FIELD_NAMES, as_seconds, find_field_name, parse_key
from shardio.importers.file_names import get_extension, is_audio
from shardio.importers.formats import arrow, tars
from shardio.importers.formats.lhotse.cuts import convert_cut
from shardio.importers.input_path import InputPath
from shardio.importers.record import Array, Audio, FileRange, Media, Problem, Record, Records, SampleParts

_MAX_SPOOL_FILE_BYTES = 64 * 2**20
_MAX_PENDING_RECORDS = 4096
_TABLE_ROW_COUNT = 64


def is_sample(value: object) -> bool:
    """Return whether `value` is one sample, as opposed to a source of samples."""
    return isinstance(value, Mapping) or _is_cut(value)


def is_hugging_face_dataset(value: object) -> bool:
    """Return whether `value` is a `datasets.Dataset` or `IterableDataset`, without importing that library."""
    datasets = sys.modules.get("datasets")
    return isinstance(value, tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset")))


def read_records(source: InputPath, samples: Iterable[Any]) -> Records:
    """Yield a record for each of `samples`, with `source.name` as its source and its one-based position as its line.

    Raises:
        SettingsError: An item is not a sample.
    """
    spool = _Spool(source)
    if is_hugging_face_dataset(samples):
        records = _read_dataset(source, spool, samples)
    else:
        numbered_samples = ((item[0], item) for item in enumerate(samples, 1))
        records = source.records(numbered_samples, partial(_convert_item, source, spool))
    pending: list[Record | Problem] = []
    with spool:
        for record in records:
            pending.append(record._replace(source=source.name))
            # The scan takes the checksum of a scratch file, which must therefore be complete before its records leave.
            if spool.size_bytes >= _MAX_SPOOL_FILE_BYTES or len(pending) >= _MAX_PENDING_RECORDS:
                spool.close()
                yield from pending
                pending = []
    yield from pending


class _Spool(ExitStack):
    """Appends blobs to a scratch file. After `close`, the next blob starts a new file."""

    def __init__(self, source: InputPath) -> None:
        super().__init__()
        self._source = source
        self._file: IO[bytes] | None = None

    @property
    def size_bytes(self) -> int:
        return self._file.tell() if self._file and not self._file.closed else 0

    def write_blob(self, data: bytes) -> FileRange:
        if not self._file or self._file.closed:
            self._file = self._source.open_scratch_file()
            self.callback(self._file.close)
        offset = self._file.tell()
        with self._source.translate_scratch_errors():
            self._file.write(data)
            self._file.flush()
        return FileRange(self._file.name, offset, len(data))


def _read_dataset(source: InputPath, spool: _Spool, dataset: Any) -> Records:
    """In the Arrow format, a dataset yields its audio undecoded."""
    tables = iter(dataset.with_format("arrow").iter(_TABLE_ROW_COUNT))
    if (first_table := next(tables, None)) is None:
        return iter(())
    batches = ((table, None) for table in chain([first_table], tables))
    return arrow.convert_batches(source, first_table.schema, batches, spool.write_blob)


def _convert_item(source: InputPath, spool: _Spool, item: tuple[int, Any]) -> SampleParts:
    position, sample = item
    if _is_cut(sample):
        return convert_cut(source, _spool_manifest(spool, sample.to_dict()))
    if not isinstance(sample, Mapping):
        raise SettingsError(
            f"sample {position} of the {source.name} must be a dict or a Lhotse cut, got {type(sample).__name__}. "
            "Pass the samples before they are batched or converted to tuples",
            parameter="sources",
        )
    if "__key__" in sample:
        return _convert_webdataset_sample(source, spool, sample)
    return _convert_dict(source, spool, dict(sample), position)


def _to_json_fields(fields: Row) -> Row:
    """Return a deep copy with only JSON types: a generator may modify the values that it has yielded."""
    try:
        return parse_json(encode_json(fields))  # type: ignore[no-any-return]
    except (TypeError, ValueError, RecursionError) as error:
        raise BadSampleError(f"the fields cannot be stored: {error}") from None


# Lhotse


def _is_cut(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("lhotse.cut"), "Cut", ()))


def _spool_manifest(spool: _Spool, value: Any) -> Any:
    """Return a Lhotse manifest in the form that the Shar importer uses: with a `FileRange` for data in memory."""
    if isinstance(value, list | tuple):
        return [_spool_manifest(spool, item) for item in value]
    if isinstance(value, bytes):
        return spool.write_blob(value)
    if writer.is_array(value):
        return Array(spool.write_blob(encode_array(value)))
    if not isinstance(value, dict):
        return value if type(value) in (str, int, float) else _to_json_fields({"value": value})["value"]
    if isinstance(data := value.get("storage_key"), bytes) and "storage_type" in value:
        from lhotse.features.io import get_reader

        array = get_reader(value["storage_type"])().read(data)
        value = {**value, "storage_type": "npy", "storage_path": "", "storage_key": encode_array(array)}
    return {name: _spool_manifest(spool, item) for name, item in value.items()}


# WebDataset


def _convert_webdataset_sample(source: InputPath, spool: _Spool, sample: Mapping[str, Any]) -> SampleParts:
    """Convert the sample to the tar members that it was read from. Values that a pipeline decoded are encoded again."""
    key = parse_key(sample["__key__"])
    group = []
    fields = {}
    for suffix, value in sample.items():
        if suffix.startswith("__"):
            continue
        if isinstance(value, bytes):
            data = value
        elif isinstance(value, tuple) and len(value) == 2 and writer.is_array(value[0]):  # A waveform and its rate.
            data = writer.encode_waveform(value[0], value[1], Conversion()).data
            suffix = suffix if is_audio(f".{suffix}") else f"{suffix}.wav"
        elif writer.is_array(value):
            if is_audio(f".{suffix}") or suffix == "audio":
                raise BadSampleError(f"`{suffix}` has no sample rate. Pass its bytes, or (waveform, sample_rate)")
            data = encode_array(value)
            suffix = suffix if get_extension(f".{suffix}") == "npy" else f"{suffix}.npy"
        elif get_extension(f".{suffix}") == "json":
            data = encode_json(_to_json_fields(value))
        elif isinstance(value, str):
            data = value.encode(errors="surrogatepass")
        else:
            fields[suffix] = value
            continue
        group.append((suffix, ArchiveMember(f"{key}.{suffix}", spool.write_blob(data), data)))
    key, media, member_fields = tars.convert_sample(source, key, group) if group else (key, {}, {})
    return key, media, member_fields | _to_json_fields(fields)


# Dicts


def _convert_dict(source: InputPath, spool: _Spool, fields: Row, position: int) -> SampleParts:
    """Convert the arguments of `Writer.write`, a sample of a `Corpus`, or a manifest row with a path."""
    options = source.options
    key = next((fields[name] for name in ("key", "id") if fields.get(name) is not None), position - 1)

    def create_audio(value: Any, sample_rate: Any, offset: Any = None, duration: Any = None) -> Audio:
        audio = writer.to_audio(value, sample_rate)
        if isinstance(audio.audio, str | os.PathLike):
            origin = source.locate(os.fspath(audio.audio))
        elif isinstance(audio.audio, bytes | bytearray | memoryview):
            origin = spool.write_blob(bytes(audio.audio))
        else:
            origin = spool.write_blob(writer.encode_waveform(audio.audio, audio.sample_rate, Conversion()).data)
        return Audio(origin, _parse_seconds(offset, "offset"), _parse_seconds(duration, "duration"))

    media: dict[str, Media] = {}
    sample_rate = fields.get("sample_rate", fields.get("sampling_rate"))
    audio_name = find_field_name(list(fields), options.audio_field or ("audio" if "audio" in fields else None))
    if options.audio_field is None and not audio_name:
        audio_name = find_field_name(list(fields), None, AUDIO_FIELD_NAMES)
    elif options.audio_field and not audio_name:
        raise BadSampleError(f"the sample lacks `{options.audio_field}`. Its fields are {list(fields)[:20]}")
    if audio_name and options.audio_field != "" and (value := fields.pop(audio_name)) is not None:
        if isinstance(value, str | os.PathLike):
            media["audio"] = create_audio(value, None, fields.get("offset"), fields.get("duration"))
            if audio_name != "audio":
                fields[audio_name] = value
        else:  # Audio in memory is the complete sample. An offset refers to the recording that it was cut from.
            media["audio"] = create_audio(value, sample_rate)

    for name, value in list(fields.items()):
        has_sample_rate = writer.is_array(value) and f"{name}_sample_rate" in fields
        if has_sample_rate or isinstance(value, writer.Audio) or (name in options.extra_audio_fields and value):
            media[name] = create_audio(fields.pop(name), fields.pop(f"{name}_sample_rate", sample_rate))
        elif writer.is_array(value):
            media[name] = Array(spool.write_blob(encode_array(fields.pop(name))))
        elif name in options.array_fields and value is not None:
            is_path = isinstance(fields.pop(name), str | os.PathLike)
            media[name] = Array(source.locate(os.fspath(value)) if is_path else spool.write_blob(encode_array(value)))
    for name, (value, offset, duration) in writer.detach_conversation(fields, media).items():
        media[name] = create_audio(value, sample_rate, offset, duration)
    if media:
        fields.pop("sample_rate", None)  # It describes the input, which a conversion may resample.
    return parse_key(key), media, _to_json_fields(fields)


def _parse_seconds(value: Any, name: str) -> float | None:
    return None if value is None else as_seconds(value, name)
