"""NeMo tarred datasets: tars that contain only audio, and manifests whose rows name the tar members."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from shardio.corpus.clips import is_turn_list
from shardio.errors import BadSampleError, ShardioError
from shardio.format.rows import Row
from shardio.importers import archives
from shardio.importers.file_names import ARCHIVE_PATTERN, expand_braces, is_audio, strip_extension
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.columns import ManifestColumns
from shardio.importers.parsers.json_rows import get_representative_row, read_json_rows
from shardio.importers.parsers.manifest import read_manifest
from shardio.importers.record import FileRange, Problem, Records
from shardio.redaction import escape_control_characters
from shardio.storage import urls

_COMBINED_MANIFEST_NAME = "tarred_audio_manifest.json"
_SHARDED_MANIFESTS_DIRECTORY = "sharded_manifests"
_DEFAULT_TAR_PATTERN = re.compile(r"audio_\d+\.tar")
_SHARD_ID_PATTERN = re.compile(r"(\d+)\D*\.tar")
_SEGMENT_SUFFIX_PATTERN = re.compile(r"-sub\d+(?=(\.[^./]*)?$)")
"""NeMo appends `-subN` to the member's stem in each additional row that refers to the same member."""
_NO_SHARD_ID = "-1"
"""The shard id of rows that are in no tar, including rows that cannot be parsed."""

_logger = logging.getLogger("shardio")

type _NumberedRows = list[tuple[int, Row | BadSampleError]]


class _Shard(NamedTuple):
    """The `rows` of `manifest` that have the same `shard_id`, and the `tars` that contain their audio."""

    manifest: InputPath
    tars: list[InputPath]
    rows: _NumberedRows


class _UnusedMembers(NamedTuple):
    """The members of one shard that no row refers to."""

    example: str
    member_count: int


def matches_format(source: InputPath) -> bool:
    """Return whether `source` is a tar or a manifest of a tarred dataset."""
    if _DEFAULT_TAR_PATTERN.fullmatch(source.name):
        manifest_names = (_COMBINED_MANIFEST_NAME, _SHARDED_MANIFESTS_DIRECTORY)
        if source.options.format or any((source.parent / name).exists() for name in manifest_names):
            return True
        manifest = source.parent / f"manifest_{source.name.removeprefix('audio_').removesuffix('.tar')}.jsonl"
        return manifest.exists() and is_conversation_manifest(manifest)
    if is_conversation_manifest(source):
        return True
    row = get_representative_row(source)
    if "audio_filepath" not in row:
        return False
    if source.options.tarred_audio_filepaths or source.name == _COMBINED_MANIFEST_NAME:
        return True
    return "shard_id" in row and (_get_dataset_directory(source) / f"audio_{row['shard_id']}.tar").exists()


def is_conversation_manifest(source: InputPath) -> bool:
    """Return whether `source` has conversations whose clips are in tars, as `manifest_N.jsonl` and `audio_N.tar`."""
    row = get_representative_row(source)
    if "audio_filepath" in row or not is_turn_list(row.get("conversations")):
        return False
    return bool(source.options.tarred_audio_filepaths) or (source.parent / f"audio_{_get_number(source)}.tar").exists()


def read_records(sources: Sequence[InputPath]) -> Records:
    """Yield a record for each manifest row, then a problem for each tar in `sources` that no row refers to.

    Members that no row refers to are logged as a warning.

    Raises:
        ShardioError: `sources` contains no manifest.
    """
    shards = _iterate_shards(_select_manifests(sources))
    scanned_tar_urls: set[str] = set()
    unused_members: list[_UnusedMembers] = []
    yield from archives.read_concurrently(partial(_read_shard, scanned_tar_urls, unused_members), shards)

    for source in sources:
        if ARCHIVE_PATTERN.search(source.name) and source.url not in scanned_tar_urls:
            yield Problem(source.redacted_url, 0, None, "no manifest has a row for this tar")
    if unused_members:
        total_count = sum(unused.member_count for unused in unused_members)
        example = escape_control_characters(min(unused_members).example)
        _logger.warning("%d tar members, such as %s, have no manifest row", total_count, example)


def _select_manifests(sources: Sequence[InputPath]) -> list[InputPath]:
    """Return the manifests among `sources`, without sharded manifests that duplicate a combined one."""
    manifests = [source for source in sources if not ARCHIVE_PATTERN.search(source.name)]
    if not manifests:
        raise ShardioError(
            f"{sources[0].redacted_url} contains only the audio of a NeMo tarred dataset. "
            "Pass its manifest or its directory, or pass --format tar to import the audio without transcripts"
        )
    combined_urls = {manifest.parent.url for manifest in manifests if manifest.name == _COMBINED_MANIFEST_NAME}
    return [
        manifest
        for manifest in manifests
        if not _is_sharded_manifest(manifest) or _get_dataset_directory(manifest).url not in combined_urls
    ]


def _get_number(manifest: InputPath) -> str | None:
    """Return the last number in the name of `manifest`, without leading zeros."""
    numbers = re.findall(r"\d+", manifest.name)
    return str(int(numbers[-1])) if numbers else None


def _is_sharded_manifest(manifest: InputPath) -> bool:
    return manifest.parent.name == _SHARDED_MANIFESTS_DIRECTORY


def _get_dataset_directory(manifest: InputPath) -> InputPath:
    return manifest.parent.parent if _is_sharded_manifest(manifest) else manifest.parent


def _iterate_shards(manifests: Sequence[InputPath]) -> Iterator[_Shard]:
    tar_finder = _TarFinder(manifests[0].options.tarred_audio_filepaths)
    for manifest in manifests:
        rows_by_shard_id: dict[str | None, _NumberedRows] = defaultdict(list)
        # Conversations have no `shard_id`: each manifest has one tar.
        default_shard_id = _get_number(manifest) if is_conversation_manifest(manifest) else None
        for line_number, row in read_json_rows(manifest):
            shard_id = row.get("shard_id", default_shard_id) if isinstance(row, dict) else _NO_SHARD_ID
            rows_by_shard_id[None if shard_id is None else str(shard_id)].append((line_number, row))
        directory = _get_dataset_directory(manifest)
        for shard_id, rows in rows_by_shard_id.items():
            yield _Shard(manifest, tar_finder.find_tars(directory, shard_id), rows)


class _TarFinder:
    """Maps a shard id to its tars: those in the `tarred_audio_filepaths` `patterns`, or else NeMo's default name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._urls = [urls.to_absolute(url) for pattern in patterns for url in expand_braces(pattern)]
        self._urls_by_shard_id: dict[str, list[str]] = defaultdict(list)
        for url in self._urls:
            if match := _SHARD_ID_PATTERN.search(urls.split(url)[1]):
                self._urls_by_shard_id[str(int(match[1]))].append(url)
        # A single tar serves every shard id, unless its name identifies it as one shard of several.
        is_unsharded = len(self._urls) == 1 and not _DEFAULT_TAR_PATTERN.search(self._urls[0])
        self._fallback_urls = self._urls if is_unsharded else []

    def find_tars(self, directory: InputPath, shard_id: str | None) -> list[InputPath]:
        """Return the tars of `shard_id` for the dataset in `directory`. A row without an id may be in any tar."""
        if shard_id == _NO_SHARD_ID:
            return []
        if self._urls:
            tar_urls = self._urls if shard_id is None else self._urls_by_shard_id.get(shard_id, self._fallback_urls)
            tars = [directory.with_url(url) for url in tar_urls]
            # Each bucket of a bucketed dataset has its own audio_0.tar, so prefer the manifest's directory.
            return [tar for tar in tars if tar.parent.url == directory.url] or tars
        if shard_id is None:
            return [directory / name for name in directory.list_directory() if name.endswith(".tar")]
        return [directory / f"audio_{shard_id}.tar"]


def _read_shard(scanned_tar_urls: set[str], unused_members: list[_UnusedMembers], shard: _Shard) -> Records:
    """Yield the records of `shard`, and add its entries to `scanned_tar_urls` and `unused_members`."""
    manifest, tars, rows = shard
    scanned_tar_urls.update(tar.url for tar in tars)
    try:
        locator = _MemberLocator(shard)
    except archives.CorruptArchiveError as error:
        first_line_number, _ = rows[0]
        yield Problem.from_error(manifest.redacted_url, first_line_number, None, error)
        return
    yield from read_manifest(manifest, rows, ManifestColumns(), locator.locate_audio)
    if unused_names := locator.get_unused_names():
        unused_members.append(_UnusedMembers(f"{min(unused_names)!r} of {manifest.redacted_url}", len(unused_names)))


class _MemberLocator:
    """Scans the tars of `shard`, and maps each row's `audio_filepath` to a member."""

    def __init__(self, shard: _Shard) -> None:
        self._shard = shard
        self._ranges_by_name: dict[str, list[FileRange]] = defaultdict(list)
        for tar in shard.tars:
            for member in archives.scan_archive(tar):
                self._ranges_by_name[member.name].append(member.file_range)
        self._member_names_by_stem = _group_by_stem(filter(is_audio, self._ranges_by_name))
        paths = (str(row.get("audio_filepath")).removeprefix("./") for _, row in shard.rows if isinstance(row, dict))
        self._row_paths_by_stem = _group_by_stem(_SEGMENT_SUFFIX_PATTERN.sub("", path) for path in paths)
        self._used_names: set[str] = set()

    def locate_audio(self, audio_filepath: str, row: Row) -> FileRange:
        """Return the member that `audio_filepath` refers to. Raise `BadSampleError` if it is missing or ambiguous."""
        if str(row.get("shard_id")) == _NO_SHARD_ID:
            raise BadSampleError(
                "shard_id=-1 marks a row whose audio is in no tar. To read it from its original file, "
                "move the row to a separate manifest"
            )
        if not self._shard.tars:
            raise BadSampleError(f"no tar matches shard_id={row.get('shard_id')}. Check --tarred-audio-filepaths")
        path = str(audio_filepath).removeprefix("./")
        name = self._find_member_name(path) or self._find_member_name(_SEGMENT_SUFFIX_PATTERN.sub("", path))
        if not name:
            raise BadSampleError(f"{path!r} is not in {self._describe_tars()}")
        file_ranges = self._ranges_by_name[name]
        if len(file_ranges) > 1:
            contents = {self._shard.manifest.resolver.read_bytes(*file_range) for file_range in file_ranges}
            if len(contents) > 1:
                raise BadSampleError(f"members with different contents are named {name!r} in {self._describe_tars()}")
        self._used_names.add(name)
        return file_ranges[0]

    def get_unused_names(self) -> set[str]:
        """Return the names of the members that `locate_audio` has not returned."""
        unused_names = self._ranges_by_name.keys() - self._used_names
        # The tars of conversations have a Lhotse recording manifest beside each clip.
        return unused_names - {f"{strip_extension(name)}.json" for name in self._used_names}

    def _find_member_name(self, path: str) -> str | None:
        """Match `path` exactly, or else by its stem if that is unique among both the members and the rows."""
        if path in self._ranges_by_name:
            return path
        stem = strip_extension(path)
        candidates = self._member_names_by_stem[stem]
        if len(candidates) == 1 and len(self._row_paths_by_stem[stem]) <= 1:
            return next(iter(candidates))
        return None

    def _describe_tars(self) -> str:
        first_tar, *other_tars = self._shard.tars
        return f"{first_tar.redacted_url} or the other tars" if other_tars else first_tar.redacted_url


def _group_by_stem(paths: Iterable[str]) -> defaultdict[str, set[str]]:
    paths_by_stem = defaultdict(set)
    for path in paths:
        paths_by_stem[strip_extension(path)].add(path)
    return paths_by_stem
