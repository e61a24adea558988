"""Kaldi and ESPnet data directories: `wav.scp` or `feats.scp`, with `segments`, `text`, `utt2spk` and so on."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers.fields import as_seconds
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.kaldi_tables import (
    KaldiTable,
    parse_audio_entry,
    parse_matrix_entry,
    read_kaldi_table,
    read_key_file,
    redact_entry,
    split_entry,
)
from shardio.importers.record import Array, Audio, Problem, Records, SampleParts

_STANDARD_FILE_NAMES = ("wav.scp", "feats.scp", "segments", "text", "utt2spk", "utt2lang", "utt2dur", "spk2gender")
_FIELD_FILE_PATTERN = re.compile(
    r"(?P<key_type>utt|spk|reco)2(?!utt$)\w+"  # utt2spk or spk2gender, but not the inverse map spk2utt
    r"|text([._][\w.]+)?(?<!\.bak)"  # text or text.de
    r"|(?!wav\.)[\w-]+\.scp"
)
_FIELD_NAMES_BY_FILE = {"utt2spk": "speaker", "utt2dur": "duration", "reco2dur": "recording_duration"}
_END_OF_RECORDING_PATTERN = re.compile(r"-1(\.0*)?")
_CHANNEL_PATTERN = re.compile(r"[0-9]{1,3}")


class _Segment(NamedTuple):
    """A line of `segments`, in seconds. A `duration` of None extends to the end of the recording."""

    recording_id: str
    start: float | None = None
    duration: float | None = None
    channels: list[int] | None = None


class _FieldTable(NamedTuple):
    """A file that provides one field, such as `utt2spk`."""

    key_type: str
    """What the file's keys identify: `utt`, `spk` or `reco`."""
    field_name: str
    table: KaldiTable
    parse_value: Callable[[str], object]


def matches_format(source: InputPath) -> bool:
    """Return whether `source` is named `feats.scp` or `*wav*.scp`."""
    return source.name == "feats.scp" or (source.name.endswith(".scp") and "wav" in source.name)


def get_corpus_id(source: InputPath) -> str:
    """Return the directory's URL for a standard file name. Any other scp file is a separate corpus."""
    return source.parent.url if source.name in _STANDARD_FILE_NAMES else source.url


def read_records(sources: Sequence[InputPath]) -> Records:
    """Yield a record for each utterance in the data directory of each scp file in `sources`.

    Raises:
        ShardioError: A required file is missing, the utterance list is empty, or a file has a duplicate key.
    """
    # Reading a directory through its wav.scp includes its feats.scp.
    audio_directory_urls = {source.parent.url for source in sources if source.name == "wav.scp"}
    for source in sources:
        if source.name != "feats.scp" or source.parent.url not in audio_directory_urls:
            yield from _DataDirectory(source).read_records()


class _DataDirectory:
    """The tables of the directory that contains the scp file `source`."""

    def __init__(self, source: InputPath) -> None:
        self._source = source
        self._directory = source.parent
        options = source.options
        is_features_scp = source.name == "feats.scp"
        media_selection = options.media or ("features" if is_features_scp else "audio")
        wav_scp_name = "wav.scp" if is_features_scp else source.name

        self._audio_files = {} if media_selection == "features" else {"audio": wav_scp_name}
        self._audio_files |= {name: f"{name}.scp" for name in options.extra_audio_fields}
        self._array_files = {} if media_selection == "audio" else {"features": "feats.scp"}
        self._array_files |= {name: f"{name}.scp" for name in options.array_fields}
        self._tables = {name: read_kaldi_table(self._directory / name) for name in self._list_table_files()}

        # The keys of the main file are the utterances.
        if media_selection == "features":
            self._main_file_name = "feats.scp"
        elif "segments" in self._tables:
            self._main_file_name = "segments"
        else:
            self._main_file_name = wav_scp_name
        if not self._tables[self._main_file_name]:
            raise ShardioError(f"{(self._directory / self._main_file_name).redacted_url} is empty")

        other_tables = {name: table for name, table in self._tables.items() if name != wav_scp_name}
        self._field_tables = _build_field_tables(other_tables)

    def read_records(self) -> Records:
        """Yield a record for each key of the key file or, if there is none, of the main file."""
        if key_selection := read_key_file(self._source):
            key_file, numbered_keys = key_selection
            yield from key_file.records(numbered_keys, self._convert_utterance)
            return
        main_table = self._tables[self._main_file_name]
        if self._main_file_name == "segments":
            numbered_keys = _order_by_recording(main_table)
        else:
            numbered_keys = main_table.iterate_numbered_keys()
        yield from (self._directory / self._main_file_name).records(numbered_keys, self._convert_utterance)
        yield from self._report_unmatched_keys()

    def _list_table_files(self) -> list[str]:
        existing_names = self._directory.list_directory()
        if not existing_names:  # An HTTP server has no directory listing.
            existing_names = [name for name in _STANDARD_FILE_NAMES if (self._directory / name).exists()]
        optional_names = [name for name in existing_names if name == "segments" or _FIELD_FILE_PATTERN.fullmatch(name)]
        return list(dict.fromkeys([*self._audio_files.values(), *self._array_files.values(), *optional_names]))

    def _convert_utterance(self, key: str) -> SampleParts:
        media: dict[str, Audio | Array] = {}
        fields: Row = {}
        if "segments" in self._tables:
            recording_id, start, duration, channels = _parse_segment(self._get_entry("segments", key))
            fields["recording_id"] = recording_id
        else:
            recording_id = key
            start = duration = channels = None

        for name, file_name in self._audio_files.items():
            entry = self._get_entry(file_name, recording_id)
            media[name] = Audio(parse_audio_entry(self._source, entry), start, duration, False, channels)
            if name == "audio":
                fields["wav"] = redact_entry(entry)
        for name, file_name in self._array_files.items():
            media[name] = Array(parse_matrix_entry(self._source, self._get_entry(file_name, key)))

        for key_type, field_name, table, parse_value in self._field_tables:
            if key_type == "utt":
                table_key = key
            elif key_type == "reco":
                table_key = recording_id
            else:
                table_key = fields.get("speaker", key)
            if table_key in table:
                fields[field_name] = parse_value(table[table_key])
        return key, media, fields

    def _get_entry(self, file_name: str, key: str) -> str:
        entry = self._tables[file_name].get(key)
        if entry is None:
            raise BadSampleError(f"{key!r} is not in {file_name}")
        return entry

    def _report_unmatched_keys(self) -> Iterator[Problem]:
        """Yield a problem for each key of `text`, or else of `utt2spk`, that is not in the main file."""
        file_name = "text" if "text" in self._tables else "utt2spk"
        if file_name not in self._tables:
            return
        main_table = self._tables[self._main_file_name]
        redacted_url = (self._directory / file_name).redacted_url
        for line_number, key in self._tables[file_name].iterate_numbered_keys():
            if key not in main_table:
                yield Problem(redacted_url, line_number, None, f"{key!r} is not in {self._main_file_name}")


def _build_field_tables(tables: dict[str, KaldiTable]) -> list[_FieldTable]:
    """Return those of `tables` that provide a field. `spk2*` tables are last, because they need the `speaker` field."""
    field_tables = []
    for file_name, table in tables.items():
        match = _FIELD_FILE_PATTERN.fullmatch(file_name)
        if not match:
            continue
        default_name = file_name.partition("2")[2] if match["key_type"] else file_name.removesuffix(".scp")
        parse_value: Callable[[str], object]
        if default_name == "dur":
            parse_value = partial(as_seconds, name=file_name)
        elif ".scp" in file_name:
            parse_value = redact_entry
        else:
            parse_value = str
        field_name = _FIELD_NAMES_BY_FILE.get(file_name, default_name)
        field_tables.append(_FieldTable(match["key_type"] or "utt", field_name, table, parse_value))
    return sorted(field_tables, key=lambda field_table: field_table.key_type == "spk")


def _order_by_recording(segments: KaldiTable) -> Iterator[tuple[int, str]]:
    """Return the numbered keys with each recording's segments adjacent, so that packing decodes it only once."""
    keys_by_recording = defaultdict(list)
    for line_number, key in segments.iterate_numbered_keys():
        recording_id, _ = split_entry(segments[key])
        keys_by_recording[recording_id].append((line_number, key))
    return chain.from_iterable(keys_by_recording.values())


def _parse_segment(entry: str) -> _Segment:
    """Parse `recording [start end [channel]]`. An `end` of -1 is the end of the recording."""
    columns = entry.split()
    if len(columns) == 1:
        return _Segment(columns[0])
    if len(columns) not in (3, 4):
        raise BadSampleError(f"a segment must be `key recording start end [channel]`, got {len(columns) + 1} columns")
    start = as_seconds(columns[1], "start")
    duration = None
    if not _END_OF_RECORDING_PATTERN.fullmatch(columns[2]):
        duration = as_seconds(columns[2], "end") - start
        if duration <= 0:
            raise BadSampleError(f"the segment's end ({columns[2]} s) must be after its start ({columns[1]} s)")
    channels = None
    if len(columns) == 4:
        if not _CHANNEL_PATTERN.fullmatch(columns[3]):
            raise BadSampleError(f"the channel must be an integer from 0 to 999, got {columns[3]!r:.40}")
        channels = [int(columns[3])]
    return _Segment(columns[0], start, duration, channels)
