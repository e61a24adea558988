"""Look up and parse the fields of a row, and normalize field names across formats."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, count
from typing import Any, NamedTuple

from shardio.corpus.operations.extract import is_extracted_path
from shardio.errors import BadSampleError, SettingsError
from shardio.format.media import get_batch_keys
from shardio.format.rows import RESERVED_NAMES, Row, is_timed_list
from shardio.importers.options import ImportOptions
from shardio.importers.record import Problem, Record, Records
from shardio.importers.splits import SPLIT_FIELD_NAMES, SplitSelector
from shardio.redaction import redact_fields

AUDIO_FIELD_NAMES = (
    "audio_filepath",
    "audio",
    "wav",
    "path",
    "file_name",
    "audio_path",
    "audio_file",
    "wav_path",
    "wav_filename",
    "filepath",
    "file_path",
    "filename",
    "file",
)
TEXT_FIELD_NAMES = (
    "text",
    "txt",
    "sentence",
    "transcript",
    "transcription",
    "wrd",
    "words",
    "src_text",
    "lab",
    "normalized_text",
    "text_normalized",
)
SOURCE_FIELD_PREFIX = "source_"
"""Stored in corpora, before the name of a field that conflicts with a reserved name."""

_FIELD_ALIASES = {
    "text": TEXT_FIELD_NAMES,
    "lang": ("lang", "language", "locale", "src_lang", "source_lang"),
    "speaker": ("speaker", "speaker_id", "spk_id", "spk", "speaker_name", "client_id"),
    "target_text": ("target_text", "tgt_text"),
    "target_lang": ("target_lang", "tgt_lang"),
}
"""Each standard field, with the source fields that it is copied from, in order of precedence."""

MAX_SECONDS = 1e7
_CLOCK_TIME_PATTERN = re.compile(r"\s*(?:(\d{1,3}):)?(\d{1,4}):([0-5]\d(?:\.\d+)?)\s*")
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"\s*[1-9]\d{0,2},\d{3}\s*")


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with each run of whitespace and hyphens replaced by an underscore."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find_field_name(names: Sequence[str], requested_name: str | None, default_names: Iterable[str] = ()) -> str | None:
    """Find a field among `names`. An exact match takes precedence over one after `normalize_name`.

    Args:
        names: The field names of a row.
        requested_name: The name that the user passed. None tries `default_names`, and "" matches nothing.
        default_names: The candidate names, in order of precedence.

    Returns:
        The matching element of `names`, or None.
    """
    if requested_name == "":
        return None
    candidates = default_names if requested_name is None else [requested_name]
    original_names = {normalize_name(name): name for name in reversed(names)}  # The first spelling wins.
    for candidate in candidates:
        name = candidate if candidate in names else original_names.get(normalize_name(candidate))
        if name:
            return name
    return None


def parse_key(value: object) -> str:
    """Return a string or an integer as a sample key. Any other `value` raises `BadSampleError`."""
    if type(value) not in (str, int):
        raise BadSampleError(f"a key must be a string or an integer, got {value!r:.40}")
    return str(value)


def as_seconds(value: Any, name: str, comma_is_decimal: bool = False) -> float:
    """Parse a field's value as a time in seconds.

    Args:
        value: A number, or a string with a decimal point or a decimal comma, or `[HH:]MM:SS.sss`.
        name: The field's name, for the error message.
        comma_is_decimal: Whether to read a value such as `1,500` as 1.5. By default it is rejected as ambiguous.

    Returns:
        The time, which is at least 0 and less than 10,000,000.

    Raises:
        BadSampleError: If `value` is not a number in that range, or its comma is ambiguous.

    Example:
        start = as_seconds("1,25", "start")  # 1.25
    """
    if type(value) is str and "," in value:
        if _AMBIGUOUS_COMMA_PATTERN.fullmatch(value) and not comma_is_decimal:
            raise BadSampleError(
                f"`{name}` is {value!r}, whose comma may mark decimals or thousands. Use a decimal point"
            )
        value = value.replace(",", ".", 1)
    try:
        seconds = float(value)
        if 0 <= seconds < MAX_SECONDS and type(value) is not bool:
            return seconds
    except TypeError, ValueError, OverflowError:
        if type(value) is str and (match := _CLOCK_TIME_PATTERN.fullmatch(value)):
            return 3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3])
    raise BadSampleError(f"`{name}` must be a number of seconds, not {value!r:.40}")


def rename_conflicting_field(fields: Row, name: str) -> None:
    """Rename the field `name` to `source_<name>`, repeating the prefix until the new name is unused."""
    new_name = SOURCE_FIELD_PREFIX + name
    while new_name in fields:
        new_name = SOURCE_FIELD_PREFIX + new_name
    fields[new_name] = fields.pop(name)


def join_segment_texts(segments: Iterable[Row]) -> str | None:
    """Join the stripped texts of `segments` with spaces. A single text is returned verbatim, and none gives None."""
    texts = [segment["text"] for segment in segments if isinstance(segment.get("text"), str)]
    if len(texts) > 1:
        return " ".join(filter(None, map(str.strip, texts)))
    return texts[0] if texts else None


def normalize_field_names(
    records: Records, options: ImportOptions, split_selector: SplitSelector, location: str
) -> Records:
    """Yield `records` with the field names that batches use. No value is lost.

    This adds `text`, `lang`, `speaker` and the other standard fields from their aliases, applies `options.key_field`,
    and renames the fields that conflict with reserved names. It modifies `Record.fields` in place. Rows whose split
    column `split_selector` does not select are dropped; `location` names the sources in its errors.

    Raises:
        SettingsError: After the last record, if no row had a field that `options` names, or the splits are invalid.
    """
    planner = _RenamePlanner(options)
    requested_names = planner.requested_names
    get_plan = lru_cache(1024)(planner.create_plan)  # Rows rarely differ in their field names.
    key_field = options.key_field
    row_numbers = count(1)
    for record in records:
        if isinstance(record, Record):
            fields = record.fields
            key_name, split_names, copies, conflicting_names = get_plan(tuple(fields), tuple(record.media))
            if split_names and not split_selector.select_row(map(fields.get, split_names)):
                continue
            if key_field:
                record = _replace_key(record, key_name, key_field)
                if isinstance(record, Problem):
                    yield record
                    continue
            if "://" in record.key:
                record = record._replace(key=redact_fields(record.key))
            if key_field == "":
                record = record._replace(key=f"{record.key}#{next(row_numbers)}")
            standard_fields = {}
            for standard_name, alias in copies:
                value = fields[alias]
                if type(value) in (str, int) or requested_names.get(standard_name):
                    standard_fields[standard_name] = value
            for name in conflicting_names:
                is_key = name == "key" and redact_fields(str(fields[name])) == record.key
                if is_key or is_extracted_path(fields, name, name):
                    del fields[name]
                else:
                    rename_conflicting_field(fields, name)
            fields |= standard_fields
            if fields.get("segments") is not None:
                _normalize_segments(fields)
        yield record
    split_selector.validate_selection(location)
    planner.validate_requested_fields_exist()


class _RenamePlan(NamedTuple):
    """The changes to the rows that have one set of field and media names."""

    key_name: str | None
    """The field that `key_field` matches."""
    split_names: list[str]
    copies: list[tuple[str, str]]
    """Pairs of a standard name and the field to copy to it."""
    conflicting_names: list[str]


class _RenamePlanner:
    """Creates a `_RenamePlan` for each row schema, and tracks the requested fields that no row has had."""

    def __init__(self, options: ImportOptions) -> None:
        self.requested_names = {
            "text": options.text_field,
            "lang": options.lang_field,
            "speaker": options.speaker_field,
        }
        self._key_field = options.key_field
        self._unseen_fields = {name for name in self.requested_names.values() if name}
        self._unseen_media = {*options.extra_audio_fields, *options.array_fields}
        self._first_row_names: tuple[str, ...] | None = None

    def create_plan(self, field_names: tuple[str, ...], media_names: tuple[str, ...]) -> _RenamePlan:
        self._first_row_names = self._first_row_names or field_names
        self._unseen_fields -= {name for name in self._unseen_fields if find_field_name(field_names, name)}
        self._unseen_media.difference_update(media_names)

        copies = []
        reserved_names = {*RESERVED_NAMES, *chain.from_iterable(map(get_batch_keys, media_names))}
        for standard_name, aliases in _FIELD_ALIASES.items():
            requested_name = self.requested_names.get(standard_name)
            alias = find_field_name(field_names, requested_name, aliases)
            if alias == standard_name:
                continue
            if alias and standard_name not in media_names:
                copies.append((standard_name, alias))
            if requested_name:
                reserved_names.add(standard_name)
        conflicting_names = [name for name in field_names if name in reserved_names]
        split_names = [name for name in field_names if normalize_name(name) in SPLIT_FIELD_NAMES]
        return _RenamePlan(find_field_name(field_names, self._key_field), split_names, copies, conflicting_names)

    def validate_requested_fields_exist(self) -> None:
        missing_names = self._unseen_fields | self._unseen_media
        if missing_names and self._first_row_names is not None:
            raise SettingsError(
                f"no row has the field {min(missing_names)!r}. The first one has {list(self._first_row_names)[:30]}"
            )


def _replace_key(record: Record, key_name: str | None, key_field: str) -> Record | Problem:
    """Take the key of `record` from the field `key_name`, which is the row's spelling of the option `key_field`."""
    try:
        if key_name is None:
            raise BadSampleError(
                f"the row lacks the key field `{key_field}`. Its fields are {list(record.fields)[:20]}"
            )
        return record._replace(key=parse_key(record.fields[key_name]))
    except BadSampleError as error:
        return Problem.from_error(record.source, record.line, None, error)


def _normalize_segments(fields: Row) -> None:
    """Add each segment's `duration` and the sample's `text` if they are absent. Invalid `segments` are renamed."""
    segments = fields["segments"]
    if not is_timed_list(segments):
        rename_conflicting_field(fields, "segments")
        return
    for segment in segments:
        if "duration" not in segment:
            segment["duration"] = round(segment["end"] - segment["start"], 9)
    if "text" not in fields:
        text = join_segment_texts(segments)
        if text is not None:
            fields["text"] = text
