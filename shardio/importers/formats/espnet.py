"""ESPnet `path,name,type` triples. Each names a file of `key value` lines, and the files are joined on the key."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardio.errors import BadSampleError, SettingsError, ShardioError, StorageError
from shardio.format.rows import Row
from shardio.importers.input_path import InputPath
from shardio.importers.parsers import ark
from shardio.importers.parsers.kaldi_tables import (
    KaldiTable,
    parse_ark_location,
    parse_audio_entry,
    parse_matrix_entry,
    read_kaldi_table,
    read_key_file,
)
from shardio.importers.record import Array, Audio, DerivedBlob, Operation, Problem, Records, SampleParts
from shardio.importers.streams import SMALL_READ_BYTES, open_file_range
from shardio.redaction import redact_credentials

type _ValueParser = Callable[[InputPath, str], Audio | Array | str]


class Triple(NamedTuple):
    """A parsed `path,name,type` argument.

    Attributes:
        source: The file of `key value` lines.
        name: The name of the field, waveform or array that its values become.
        type: ESPnet's name for the type of its values, such as `sound` or `text_int`.
    """

    source: InputPath
    name: str
    type: str


def parse_triple(argument: str) -> tuple[str, str, str] | None:
    """Split `argument` into path, name and type, or return None if it is not a triple.

    Raises:
        SettingsError: The path exists, but the type is unknown.
    """
    match = re.fullmatch(r"(.+), ?(\w+), ?(\w+)", argument)
    if not match or os.path.exists(argument):
        return None
    path, name, value_type = match.groups()
    if value_type in _PARSERS_BY_TYPE:
        return path, name, value_type
    if not os.path.exists(path):
        return None
    raise SettingsError(
        f"{redact_credentials(argument)}: the type must be one of {', '.join(_PARSERS_BY_TYPE)}, got {value_type!r}",
        parameter="sources",
    )


def read_records(triples: Sequence[Triple]) -> Records:
    """Return a record for each key of the key file or, if there is none, of the first triple.

    A `utt2category` file next to the first triple's file provides the `category` field.

    Raises:
        SettingsError: Two triples have the same name.
        ShardioError: A file is empty, or the first entry of a `kaldi_ark` file cannot be read.
    """
    _validate_unique_names(triples)
    main_source = triples[0].source
    tables = [read_kaldi_table(triple.source) for triple in triples]
    parsers = [_select_parser(triple, table) for triple, table in zip(triples, tables, strict=True)]
    category_file = main_source.parent / "utt2category"
    categories = read_kaldi_table(category_file) if category_file.exists() else None

    def convert_key(key: str) -> SampleParts:
        media: dict[str, Audio | Array] = {}
        fields: Row = {}
        for (source, name, _), table, parse_value in zip(triples, tables, parsers, strict=True):
            if key not in table:
                raise BadSampleError(f"{key!r} is not in {source.redacted_url}")
            value = parse_value(source, table[key])
            if isinstance(value, str):
                fields[name] = value
            elif name == source.options.audio_field:
                media["audio"] = value
            else:
                media[name] = value
        if categories is not None:
            if key not in categories:
                raise BadSampleError(f"{key!r} is not in {category_file.redacted_url}")
            fields["category"] = categories[key]
        return key, media, fields

    if key_selection := read_key_file(main_source):
        key_file, numbered_keys = key_selection
        return key_file.records(numbered_keys, convert_key)
    records = main_source.records(tables[0].iterate_numbered_keys(), convert_key)
    return chain(records, _report_unmatched_keys(triples, tables))


def _validate_unique_names(triples: Sequence[Triple]) -> None:
    names = [triple.name for triple in triples]
    if duplicates := {name for name in names if names.count(name) > 1}:
        raise SettingsError(f"two triples have the name {min(duplicates)!r}. Rename one of them", parameter="sources")


def _report_unmatched_keys(triples: Sequence[Triple], tables: Sequence[KaldiTable]) -> Iterator[Problem]:
    """Yield a problem for each key of a later triple that is not in the first."""
    main_url = triples[0].source.redacted_url
    main_table = tables[0]
    for triple, table in zip(triples[1:], tables[1:], strict=True):
        for line_number, key in table.iterate_numbered_keys():
            if key not in main_table:
                cause = f"{key!r} is not in {main_url}. To import a subset of the keys, pass --key-file"
                yield Problem(triple.source.redacted_url, line_number, None, cause)


def _select_parser(triple: Triple, table: KaldiTable) -> _ValueParser:
    if not table:
        raise ShardioError(f"{triple.source.redacted_url} is empty")
    if triple.type == "kaldi_ark" and _is_audio_table(triple.source, table):
        return _parse_audio
    return _PARSERS_BY_TYPE[triple.type]


def _is_audio_table(source: InputPath, table: KaldiTable) -> bool:
    """Read the first entry of a `kaldi_ark` table: ESPnet uses that type for both audio and matrices."""
    entry = next(iter(table.values()))
    if entry.endswith("|"):
        return True
    location = f"{source.redacted_url}:{table.line_numbers[0]}"
    try:
        ark_file, offset, _ = parse_ark_location(source, entry)
        with open_file_range(source.resolver, ark_file, SMALL_READ_BYTES) as stream:
            stream.seek(offset)
            return ark.is_audio_entry(stream)
    except BadSampleError as error:
        raise ShardioError(f"{location}: {error}") from None
    except StorageError as error:
        raise ShardioError(
            f"{location}: {error}. If paths are relative to another directory, pass --audio-root"
        ) from None


def _parse_audio(source: InputPath, value: str) -> Audio:
    return Audio(parse_audio_entry(source, value))


def _parse_numbers(number_type: type, separator: str | None, source: InputPath, value: str) -> Array:
    try:
        numbers = [number_type(token) for token in value.split(separator)] if value else []
    except ValueError:
        raise BadSampleError(
            f"the values in {source.name} must be of type {number_type.__name__}, got {value!r:.60}"
        ) from None
    dtype = "int64" if number_type is int else "float32"
    return Array(DerivedBlob(Operation.NUMBERS, [numbers, dtype]))


_PARSERS_BY_TYPE: dict[str, _ValueParser] = {
    "sound": _parse_audio,
    "kaldi_ark": lambda source, value: Array(parse_matrix_entry(source, value)),
    "npy": lambda source, value: Array(source.locate(value)),
    "text_int": partial(_parse_numbers, int, None),
    "csv_int": partial(_parse_numbers, int, ","),
    "text_float": partial(_parse_numbers, float, None),
    "csv_float": partial(_parse_numbers, float, ","),
    "text": lambda source, value: value,
}
