"""`--format lhotse_shar`: Lhotse Shar directories.

Shard N consists of `cuts.N.jsonl.gz`, and a `FIELD.N.tar` or `FIELD.N.jsonl.gz` for each separately stored field. All
files of a shard list the same cuts in the same order.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import from_json

from shardio.errors import BadSampleError, MissingFileError, SettingsError, ShardioError
from shardio.format.rows import Row, encode_json
from shardio.importers import archives
from shardio.importers.file_names import expand_braces
from shardio.importers.formats.lhotse.arrays import TIME_TOLERANCE_SECONDS, resolve_complete_array
from shardio.importers.formats.lhotse.cuts import convert_cut, translate_schema_errors
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.json_rows import read_json_rows
from shardio.importers.record import Problem, Records, SampleParts
from shardio.storage import urls

_SHARD_FILE_PATTERN = re.compile(r"(?P<field>[^.]+)\.(?P<shard_id>\d+)\.(?P<extension>tar|jsonl|jsonl\.gz)")
_MEDIA_TAR_PATTERN = re.compile(r"(recording|features)\.\d{6}\.tar")


class _Field(NamedTuple):
    """A field that is stored in the files `{name}.N.{extension}`."""

    name: str
    extension: str


type _FieldFiles = dict[_Field, InputPath]
type _Entry = tuple[str, Any]
"""A cut's id and its value of one field, which is None if the cut lacks the field."""


def matches_format(source: InputPath) -> bool:
    """Return whether `source` is a file of a Shar shard.

    A media tar matches even without its cuts file. It is then an error, and not imported as a plain tar.
    """
    return _find_cuts_file(source) is not None or bool(_MEDIA_TAR_PATTERN.fullmatch(source.name))


def read_records(sources: Sequence[InputPath]) -> Records:
    """Return a record for each cut of each shard that has a file in `sources`.

    A shard with a missing or corrupt field file yields one problem and no records.

    Raises:
        ShardioError: A source has no cuts file.
    """
    if sources[0].options.shar_files or sources[0].options.shar_fields:
        files_by_url = _assign_field_files(sources)
        return archives.read_concurrently(lambda source: _read_shard(source, set(), files_by_url[source.url]), sources)
    cuts_files: dict[str, InputPath] = {}
    fields_by_directory: dict[str, set[_Field]] = {}
    for source in sources:
        cuts_file = _find_cuts_file(source)
        if not cuts_file:
            raise ShardioError(
                f"{source.redacted_url} has no Shar cuts file, such as cuts.000000.jsonl.gz. "
                "To import a tar without its cuts, pass --format tar"
            )
        cuts_files[cuts_file.url] = cuts_file
        directory = cuts_file.parent
        if directory.url not in fields_by_directory:
            fields_by_directory[directory.url] = _list_fields(directory)
    return archives.read_concurrently(
        lambda cuts_file: _read_shard(cuts_file, fields_by_directory[cuts_file.parent.url]), cuts_files.values()
    )


def _assign_field_files(cuts_files: Sequence[InputPath]) -> dict[str, _FieldFiles]:
    """Return the `shar_files` of each shard, by the URL of its cuts. They correspond by position."""
    options = cuts_files[0].options
    if len(options.shar_fields) != len(options.shar_files):
        raise SettingsError("shar_fields must have one name for each entry of shar_files", parameter="shar_fields")
    paths_by_name: dict[str, list[str]] = {}
    for name, pattern in zip(options.shar_fields, options.shar_files, strict=True):
        paths_by_name.setdefault(name, []).extend(expand_braces(pattern))
    files_by_url: dict[str, _FieldFiles] = {cuts_file.url: {} for cuts_file in cuts_files}
    for name, paths in paths_by_name.items():
        if len(paths) != len(cuts_files):
            raise SettingsError(
                f"the Shar field {name!r} has {len(paths):,} files, but there are {len(cuts_files):,} cuts files"
            )
        for cuts_file, path in zip(cuts_files, paths, strict=True):
            field_file = replace(cuts_file, url=urls.to_absolute(path))
            files_by_url[cuts_file.url][_Field(name, field_file.name.rpartition(".")[2])] = field_file
    return files_by_url


def _find_cuts_file(source: InputPath) -> InputPath | None:
    """Return the cuts file of the shard that `source` belongs to."""
    match = _SHARD_FILE_PATTERN.fullmatch(source.name)
    if not match:
        return None
    if match["field"] == "cuts":
        return source
    for extension in ("jsonl.gz", "jsonl"):
        cuts_file = source.parent / f"cuts.{match['shard_id']}.{extension}"
        if cuts_file.exists():
            return cuts_file
    return None


def _list_fields(directory: InputPath) -> set[_Field]:
    matches = map(_SHARD_FILE_PATTERN.fullmatch, directory.list_directory())
    return {_Field(match["field"], match["extension"]) for match in matches if match and match["field"] != "cuts"}


def _infer_tar_fields(cuts: Iterable[Row]) -> set[_Field]:
    """Return the fields whose value in any of `cuts` is a placeholder for a tar member."""
    names = set()
    for cut in cuts:
        values = {**cut, **(cut.get("custom") or {})}
        for name, value in values.items():
            if name != "custom" and b'type":"shar"' in encode_json(value):
                names.add(name)
    return {_Field(name, "tar") for name in names}


def _read_shard(cuts_file: InputPath, listed_fields: set[_Field], field_files: _FieldFiles | None = None) -> Records:
    rows = list(read_json_rows(cuts_file))
    if field_files is None:
        shard_id = cuts_file.name.split(".")[1]
        # An HTTP server has no directory listing, so `listed_fields` is empty there.
        fields = listed_fields or _infer_tar_fields(row for _, row in rows if isinstance(row, dict))
        field_files = {field: cuts_file.parent / f"{field.name}.{shard_id}.{field.extension}" for field in fields}
    entries_by_field = {}
    try:
        for field in sorted(field_files):
            entries_by_field[field] = _read_entries(field_files[field], field.name, cut_count=len(rows))
    except (archives.CorruptArchiveError, MissingFileError) as error:
        return iter([Problem.from_error(cuts_file.redacted_url, 0, None, error)])

    def convert_indexed_cut(indexed_cut: tuple[int, Row]) -> SampleParts:
        index, cut = indexed_cut
        cut_entries = {field: entries[index] for field, entries in entries_by_field.items()}
        with translate_schema_errors():
            _attach_entries(cuts_file, cut, cut_entries)
        return convert_cut(cuts_file, cut)

    indexed_cuts = (
        (line_number, (index, row) if isinstance(row, dict) else row) for index, (line_number, row) in enumerate(rows)
    )
    return cuts_file.records(indexed_cuts, convert_indexed_cut)


def _read_entries(field_file: InputPath, field_name: str, cut_count: int) -> list[_Entry]:
    """Return the `cut_count` entries of `field_file`, or raise `CorruptArchiveError`."""
    is_tar = field_file.name.endswith(".tar")
    try:
        entries = list(_iterate_tar_entries(field_file) if is_tar else _iterate_jsonl_entries(field_file, field_name))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise archives.CorruptArchiveError(f"{field_file.redacted_url} is not a valid Shar file: {error!r}") from None
    if len(entries) != cut_count:
        raise archives.CorruptArchiveError(
            f"{field_file.redacted_url} has {len(entries):,} entries, but its shard has {cut_count:,} cuts"
        )
    return entries


def _iterate_tar_entries(tar: InputPath) -> Iterator[_Entry]:
    """Yield each cut's manifest, pointing to its data. Each cut has two members: the data, then the manifest."""
    members = archives.scan_archive(tar)
    for data_member, manifest_member in zip(members[::2], members[1::2], strict=True):
        cut_id, _, extension = data_member.name.rpartition(".")
        if extension == "nodata":
            yield cut_id, None
            continue
        manifest = from_json(manifest_member.data or b"")
        if extension in ("npy", "llc"):
            storage = manifest.get("array", manifest)
            storage.update(storage_type=extension, storage_key=data_member.file_range)
        else:
            manifest["sources"][0]["source"] = data_member.file_range
        yield cut_id, manifest


def _iterate_jsonl_entries(field_file: InputPath, field_name: str) -> Iterator[_Entry]:
    for line_number, row in read_json_rows(field_file):
        if isinstance(row, BadSampleError):
            raise archives.CorruptArchiveError(f"{field_file.redacted_url}:{line_number}: {row}")
        yield row["cut_id"], row.get(field_name)


def _attach_entries(cuts_file: InputPath, cut: Row, entries: dict[_Field, _Entry]) -> None:
    """Replace the placeholders in `cut` with the values of its `entries`, in place."""
    tar_manifests = [value for field, (_, value) in entries.items() if field.extension == "tar" and value]
    # A cut may have been trimmed after its tars were written. Its arrays must then be sliced.
    is_trimmed = cut.get("start") or any(
        cut["duration"] < manifest.get("duration", 0) - TIME_TOLERANCE_SECONDS for manifest in tar_manifests
    )
    for (name, extension), (cut_id, value) in entries.items():
        if cut_id != cut["id"] and cut_id != archives.normalize_member_name(cut["id"]):
            raise BadSampleError(f"the `{name}` entry of the cut {cut['id']!r} has the id {cut_id!r}")
        if value is None:
            continue
        is_array = extension == "tar" and "sources" not in value
        if is_array and not is_trimmed:
            value = resolve_complete_array(cuts_file, value)
        if name in ("recording", "features"):
            cut[name] = value
        else:
            cut["custom"] = {**(cut.get("custom") or {}), name: value}
