"""Convert the rows of a manifest, which name their audio by path, to records.

JSON, CSV and Parquet manifests all use this conversion. Their formats differ only in their `ManifestColumns`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardio.errors import BadSampleError, SettingsError
from shardio.format.rows import Row
from shardio.importers.fields import (
    MAX_SECONDS,
    as_seconds,
    find_field_name,
    parse_key,
)
from shardio.importers.file_names import is_absolute
from shardio.importers.input_path import InputPath, NumberedRows
from shardio.importers.parsers.columns import (
    ManifestColumns,
    RareColumns,
    Schema,
    find_key_names,
    infer_start_column,
    resolve_schema,
)
from shardio.importers.parsers.table_rows import find_header, read_table_rows
from shardio.importers.parsers.time_columns import (
    TimeUnit,
    UnusedTimesGuard,
    get_time_unit,
    parse_scaled_time,
)
from shardio.importers.parsers.turns import convert_conversation, is_conversation
from shardio.importers.record import Array, Audio, DerivedBlob, FileRange, Operation, Records, SampleParts
from shardio.redaction import redact_credentials

_PREVIEW_ROW_COUNT = 1000
_MAX_SCHEMA_COUNT = 1024
_FALSE_STRINGS = ("0", "false", "False", "FALSE")


AudioLocator = Callable[[Any, Row], FileRange | DerivedBlob | Audio]
"""Maps an audio field's value and its row to an origin, to which the row's times apply, or to a final `Audio`."""


def read_manifest(
    input_path: InputPath, rows: NumberedRows[Row], columns: ManifestColumns, locate: AudioLocator | None = None
) -> Records:
    """Convert the parsed `rows` of the manifest `input_path` to records. `locate` replaces `input_path.locate`."""

    def convert_rows() -> Iterator[Records]:
        lookahead, remaining_rows = itertools.tee(rows)
        first_rows = (row for _, row in itertools.islice(lookahead, _PREVIEW_ROW_COUNT) if isinstance(row, dict))
        converter = _RowConverter(input_path, infer_start_column(input_path, columns, first_rows), locate)
        del lookahead, first_rows  # Otherwise `tee` would keep every row.
        yield input_path.records(remaining_rows, converter.convert_row)

    return itertools.chain.from_iterable(convert_rows())  # Lazy, without a Python frame per row.


def read_table(
    input_path: InputPath, columns: ManifestColumns, locate: AudioLocator | None = None, tabs_are_quoted: bool = True
) -> Records:
    """Parse a CSV or TSV manifest with `read_table_rows`, and convert it with `read_manifest`.

    Raises:
        SettingsError: If the header has no audio column.
    """
    header = find_header(input_path)
    audio_field = input_path.options.audio_field
    if header and audio_field != "" and not find_field_name(header.names, audio_field, columns.audio):
        raise SettingsError(
            f"{input_path.redacted_url}:{header.line}: no audio column was detected among {header.names[:30]}. "
            "Name it with --audio-field, or pass --audio-field '' for text-only rows",
            parameter="audio_field",
        )
    # Spreadsheets separate cells with semicolons in the locales that have a decimal comma.
    columns = columns._replace(comma_is_decimal=header is not None and header.separator == ";")
    return read_manifest(input_path, read_table_rows(input_path, tabs_are_quoted), columns, locate)


class _RowConverter:
    """Converts the rows of one manifest. `convert_row` runs once per row, so field names are resolved per schema."""

    def __init__(self, input_path: InputPath, columns: ManifestColumns, locate: AudioLocator | None) -> None:
        self._input_path = input_path
        self._comma_is_decimal = columns.comma_is_decimal
        self._locate = locate
        self._array_fields = input_path.options.array_fields
        self._array_dtypes = dict(columns.array_dtypes)
        self._extra_audio = list(columns.extra_audio)
        self._extra_audio.extend((name, name) for name in input_path.options.extra_audio_fields)
        self._columns = columns
        self._scaled_units: dict[str, TimeUnit] = {}
        self._schemas: dict[tuple[str, ...], Schema] = {}
        self._guard = UnusedTimesGuard(input_path.redacted_url)
        self._generated_key_counter = itertools.count(1)

    def convert_row(self, row: Row) -> SampleParts | None:
        """Return the key, media and fields of `row`, or None if its `_skipme` field is true."""
        if "_skipme" in row and row["_skipme"] and row["_skipme"] not in _FALSE_STRINGS:
            return None
        if "messages" in row or "conversations" in row:
            return self._convert_row_with_turns(row)
        return self._convert_sample(row)

    def _convert_row_with_turns(self, row: Row) -> SampleParts | None:
        """Convert a row that may be a conversation. Its main waveform is then optional."""
        options = self._input_path.options
        audio_name = find_field_name(tuple(row), options.audio_field, self._columns.audio)
        if not is_conversation(row, audio_name, options):
            return self._convert_sample(row)
        if isinstance(row.get("custom"), dict) and row["custom"].get("_skipme"):
            return None
        locate = self._locate or (lambda path, _: self._input_path.locate(path))
        clips, has_waveform = convert_conversation(row, audio_name, self._input_path, lambda path: locate(path, row))
        if has_waveform:
            key, media, _ = self._convert_sample(row)
            return key, {**media, **clips}, row
        key_names = find_key_names(tuple(row), options, self._columns)
        return self._find_key(row, key_names, None, None), self._create_extra_media(row, None, None) | clips, row

    def _convert_sample(self, row: Row) -> SampleParts:
        schema = self._schemas.get(tuple(row)) or self._add_schema(row)
        audio_name, key_names, start_name, end_name, duration_name, rare_columns = schema

        offset = self._parse_seconds(row, start_name) if start_name else None
        end = self._parse_seconds(row, end_name) if end_name else None
        duration_selects_segment = offset is not None and end is None
        duration = self._parse_seconds(row, duration_name, duration_selects_segment) or None
        if end is not None:
            offset = offset or type(end)(0)
            duration = end - offset
            if duration <= 0:
                unit = " frames" if get_time_unit(end_name) == "frames" else " s"
                raise BadSampleError(f"the segment starts at {offset}{unit} and ends at {end}{unit}")

        media: dict[str, Audio | Array] = {}
        if audio_name:
            media["audio"] = self._create_audio(row, audio_name, offset, duration)
        if self._extra_audio or self._array_fields:
            media |= self._create_extra_media(row, offset, duration)
        if rare_columns:
            self._apply_rare_columns(row, media, audio_name, offset, rare_columns)
        return self._find_key(row, key_names, audio_name, offset), media, row

    def _find_key(self, row: Row, key_names: list[str], audio_name: str | None, offset: float | None) -> str:
        for key_name in key_names:
            key = row[key_name]
            if key is not None and (key != "" or key_name == "key"):
                return parse_key(key)
        return self._generate_key(row[audio_name] if audio_name else None, offset)

    def _add_schema(self, row: Row) -> Schema:
        if len(self._schemas) == _MAX_SCHEMA_COUNT:
            self._schemas.clear()
        schema = resolve_schema(self._input_path, self._columns, row)
        for name in schema[2:5]:
            unit = get_time_unit(name)
            if name and unit and unit != "seconds":
                self._scaled_units[name] = unit
        self._schemas[tuple(row)] = schema
        return schema

    def _apply_rare_columns(
        self, row: Row, media: dict[str, Audio | Array], audio_name: str, offset: float | None, columns: RareColumns
    ) -> None:
        if columns.unused_times and not offset and not isinstance(row[audio_name], dict):
            self._guard.validate_row(row, str(row[audio_name]), columns.text, columns.unused_times)
        if not (columns.times_are_frames or columns.has_channel_selector):
            return
        for name, audio in media.items():
            if not isinstance(audio, Audio):
                continue
            if columns.times_are_frames and audio.offset is offset:
                audio = audio._replace(in_frames=True)
            if columns.has_channel_selector and name == "audio":
                audio = audio._replace(channels=_parse_channels(row["channel_selector"]))
            media[name] = audio

    def _parse_seconds(self, row: Row, name: str | None, strict: bool = True) -> float | None:
        """Return the field `name` in seconds, or None if it is empty. A string in `row` is replaced by its number.

        Unless `strict` is set, an invalid value gives None and remains an ordinary field.
        """
        if name is None:
            return None
        value = row.get(name)
        if value is None or value == "":
            return None
        if type(value) is float and 0 <= value < MAX_SECONDS and not self._scaled_units:
            return value
        try:
            if name in self._scaled_units:
                return parse_scaled_time(value, name, self._scaled_units[name])
            seconds = as_seconds(value, name, self._comma_is_decimal)
        except BadSampleError:
            if strict:
                raise
            return None
        if type(value) is str:
            row[name] = seconds
        return seconds

    def _create_audio(self, row: Row, name: str, offset: float | None, duration: float | None) -> Audio:
        """Return the audio of the field `name`, and remove any credentials from that field."""
        value: Any = row.get(name)
        if type(value) is str:
            value = value.strip()
            if not value:
                raise BadSampleError(f"the row's `{name}` is empty")
            row[name] = redact_credentials(value)
        elif isinstance(value, list) and value and all(isinstance(path, str) for path in value):
            row[name] = [redact_credentials(path) for path in value]
            origins = [self._locate(path, row) if self._locate else self._input_path.locate(path) for path in value]
            return _stack_channels(origins, offset, duration)
        elif not (self._locate and isinstance(value, dict)):
            raise BadSampleError(
                f"the row lacks the required string field `{name}`. Its fields are {list(row)[:20]}. See --audio-field"
            )
        origin = self._locate(value, row) if self._locate else self._input_path.locate(value)
        return origin if isinstance(origin, Audio) else Audio(origin, offset, duration)

    def _create_extra_media(self, row: Row, offset: float | None, duration: float | None) -> dict[str, Audio | Array]:
        """Return the additional waveforms and arrays. A waveform without its own times uses the main segment's."""
        media: dict[str, Audio | Array] = {}
        for media_name, requested_name in self._extra_audio:
            if field_name := _find_nonempty_field(row, requested_name):
                extra_offset = self._parse_seconds(row, f"{media_name}_offset")
                extra_duration = self._parse_seconds(row, f"{media_name}_duration")
                if offset is not None and extra_offset is None and extra_duration is None:
                    extra_offset = offset
                    extra_duration = duration
                media[media_name] = self._create_audio(row, field_name, extra_offset, extra_duration)
        for media_name in self._array_fields:
            if field_name := _find_nonempty_field(row, media_name):
                media[media_name] = self._create_array(row, field_name)
        return media

    def _create_array(self, row: Row, name: str) -> Array:
        """Return the array of the field `name`. An inline list is removed from `row`."""
        value = row[name]
        if isinstance(value, list):
            dtype = self._array_dtypes.get(name)
            del row[name]
            return Array(DerivedBlob(Operation.NUMBERS, [value, dtype] if dtype else [value]))
        if not isinstance(value, str):
            raise BadSampleError(f"`{name}` must be the path of a .npy file or a list of numbers, not {value!r:.40}")
        row[name] = redact_credentials(value)
        return Array(self._input_path.locate(value.strip()))

    def _generate_key(self, audio_path: object, offset: float | None) -> str:
        """Return a key for a row without one: `path`, `path@offset`, or `manifest:N` if it has no audio path."""
        prefix = self._input_path.key_prefix
        if not isinstance(audio_path, str):
            if isinstance(audio_path, list):
                return self._generate_key("+".join(audio_path), offset)
            return f"{prefix}{self._input_path.name}:{next(self._generated_key_counter)}"
        key = prefix + audio_path if prefix and not is_absolute(audio_path) else audio_path
        return f"{key}@{offset}" if offset else key


def _stack_channels(
    origins: Sequence[FileRange | DerivedBlob | Audio], offset: float | None, duration: float | None
) -> Audio:
    """Return the audio whose channels are `origins`, as for a list of files in NeMo's `audio_filepath`."""
    channels = [origin if isinstance(origin, Audio) else Audio(origin) for origin in origins]
    first_origin = channels[0].origin
    if channels == [Audio(first_origin)]:
        return Audio(first_origin, offset, duration)
    return Audio(DerivedBlob(Operation.STACK, [channels, [], None], first_origin.path), offset, duration)


def _parse_channels(value: object) -> list[int] | None:
    """Return the channel indices of NeMo's `channel_selector`. None keeps all, which the loader averages by default."""
    if value in (None, "", "average"):
        return None
    indices = [str(index) for index in (value if isinstance(value, list) else [value])]
    if not all(index.isdecimal() and len(index) <= 3 for index in indices):
        raise BadSampleError(
            f"`channel_selector` must be a channel index, a list of them or 'average', got {value!r:.40}"
        )
    return list(map(int, indices))


def _find_nonempty_field(row: Row, requested_name: str) -> str | None:
    """Return the row's spelling of an optional media field, or None if it is absent or empty.

    An empty field is deleted, because its name would conflict with the media of that name in other rows.
    """
    name = requested_name if requested_name in row else find_field_name(tuple(row), requested_name)
    if name and row[name] in (None, ""):
        del row[name]
        return None
    return name
