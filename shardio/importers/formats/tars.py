"""Tars whose members are samples: WebDataset, Emilia, WeNet, WeSpeaker, shardio's own shards, and ad hoc tars.

The members of a sample share a key. WebDataset ends the key at the first dot of the file name (`7.input.mp3` has the
key `7`), and most other writers at the last (`a.1.wav` has the key `a.1`). The convention is detected for each tar.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from shardio.corpus.clips import is_turn_list
from shardio.corpus.scan import parse_row_member
from shardio.errors import BadSampleError
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row
from shardio.importers.archive_index import ArchiveMember
from shardio.importers.file_names import (
    DOCUMENTATION_PATTERN,
    compile_patterns,
    create_path_filter,
    get_extension,
    is_audio,
    split_at_first_dot,
    strip_extension,
)
from shardio.importers.formats.shardio_shards import reference_member
from shardio.importers.input_path import InputPath
from shardio.importers.options import FormatName
from shardio.importers.parsers.markers import get_default_sound
from shardio.importers.parsers.sidecars import add_sidecar, match_sidecars
from shardio.importers.parsers.turns import TURN_FIELDS, convert_conversation, is_conversation
from shardio.importers.record import (
    Array,
    Audio,
    FileRange,
    Problem,
    Record,
    Records,
    SampleParts,
)
from shardio.redaction import redact_credentials

_WEBDATASET_SUFFIX_PATTERN = re.compile(r"([A-Za-z]\w*\.)*\w+", re.ASCII)
_DETECTION_MEMBER_COUNT = 300
"""The number of leading members that are searched for a shardio row, which is the last member of its sample."""

type _MemberGroup = list[tuple[str, ArchiveMember]]
"""The members of one sample, each with its suffix: the part of its name after the key and the dot."""


def read_records(tar: InputPath, members: Sequence[ArchiveMember]) -> Records:
    """Yield a record for each group of `members` that share a key. Documentation such as `README.txt` is skipped."""
    is_selected = create_path_filter(tar.options)
    is_excluded = compile_patterns(tar.options.exclude)
    members = [member for member in members if not is_excluded(member.name)]
    if not members:
        yield Problem(tar.redacted_url, 0, None, "the tar has no files")
        return
    groups = _group_members(tar, members)
    has_media = any(map(_is_media, members))
    main_audio_name = tar.options.audio_field or _infer_main_audio_name(groups)

    def convert_group(key: str) -> SampleParts:
        return convert_sample(tar, key, groups[key], main_audio_name, requires_media=has_media)

    keys_by_name = {}
    for key, group in groups.items():
        # Filters and error messages use the name of the first media member, or else of the first member.
        primary = next((member for _, member in group if _is_media(member)), group[0][1])
        if is_selected(primary.name) and (_is_media(primary) or not DOCUMENTATION_PATTERN.fullmatch(primary.name)):
            keys_by_name[primary.name] = key
    for name in tar.select_splits(list(keys_by_name)):
        yield from tar.records([(0, keys_by_name[name])], convert_group, f"{tar.redacted_url}/{name}")


def convert_sample(
    tar: InputPath, key: str, group: _MemberGroup, main_audio_name: str | None = None, requires_media: bool = False
) -> SampleParts:
    """Convert the members of one sample. The waveform `main_audio_name`, by default the only one, becomes `audio`."""
    main_audio_name = main_audio_name or tar.options.audio_field or _infer_main_audio_name({key: group})
    _, last_member = group[-1]
    if _is_shardio_row(last_member):
        return _convert_shardio_sample(tar, group)
    media: dict[str, Audio | Array] = {}
    fields: Row = {}
    seen_suffixes = set()
    for suffix, member in group:
        if suffix in seen_suffixes:
            raise BadSampleError(f"the tar has a duplicate member {member.name!r}")
        seen_suffixes.add(suffix)
        if not _is_media(member):
            add_sidecar(fields, member.name, suffix, member.data)
            continue
        name = _get_media_name(suffix)
        if name == main_audio_name:
            name = "audio"
        if name in media:
            name = suffix
        media[name] = Audio(member.file_range) if is_audio(member.name) else Array(member.file_range)
    has_turns = any(is_turn_list(fields.get(name)) for name in TURN_FIELDS)
    if has_turns and tar.options.format != FormatName.WEBDATASET:
        return key, _convert_conversation(tar, group, media, fields), fields
    if requires_media and not media:
        raise BadSampleError(
            "no audio member has the same key. If this file is not a sample, pass --exclude. If it holds "
            "transcripts, extract the archive and write a manifest with the columns path and text"
        )
    return key, media, fields


def is_shardio_shard(members: Sequence[ArchiveMember]) -> bool:
    """Return whether `members` are those of a tar that shardio wrote."""
    return any(map(_is_shardio_row, members[:_DETECTION_MEMBER_COUNT]))


def disambiguate_keys(tar: InputPath, records: Sequence[Record | Problem], first_keys: dict[str, str]) -> Records:
    """Yield `records`, with the tar's name as a key prefix if an earlier tar starts with the same key.

    Some writers restart the sample counter in each tar.

    Args:
        tar: The tar that `records` were read from.
        records: All records and problems of `tar`.
        first_keys: Maps the first key of each earlier tar to its URL. This function adds the entry for `tar`.
    """
    first_key = next((record.key for record in records if isinstance(record, Record)), None)
    needs_prefix = first_key is not None and first_keys.setdefault(first_key, tar.url) != tar.url
    if not needs_prefix:
        yield from records
        return
    prefix = f"{tar.key_prefix}{tar.name}/"
    for record in records:
        yield record._replace(key=prefix + record.key) if isinstance(record, Record) else record


def _is_media(member: ArchiveMember) -> bool:
    return is_audio(member.name) or get_extension(member.name) == "npy"


def _is_shardio_row(member: ArchiveMember) -> bool:
    """Return whether `member` ends with the checksum field of a row in a shardio shard."""
    return bool(member.data and b'"_xxh3"' in member.data[-32:])


def _get_media_name(suffix: str) -> str:
    """Return `input` for `input.mp3`. A bare extension has the name `features` if it is `npy`, and else `audio`."""
    if name := suffix.rpartition(".")[0]:
        return name
    return "features" if suffix.lower() == "npy" else "audio"


def _infer_main_audio_name(groups: dict[str, _MemberGroup]) -> str:
    """Return the name that all audio members share, or else `audio`."""
    names = {_get_media_name(suffix) for group in groups.values() for suffix, member in group if is_audio(member.name)}
    return names.pop() if len(names) == 1 else "audio"


def _group_members(tar: InputPath, members: Sequence[ArchiveMember]) -> dict[str, _MemberGroup]:
    """Group `members` by key, with the naming convention that `tar` uses."""
    groups = _group_by_first_dot(members)
    uses_first_dot = (
        tar.options.format == FormatName.WEBDATASET or is_shardio_shard(members) or _is_webdataset(members, groups)
    )
    return groups if uses_first_dot else _group_by_last_dot(members)


def _group_by_first_dot(members: Sequence[ArchiveMember]) -> dict[str, _MemberGroup]:
    groups = defaultdict(list)
    for member in members:
        key, suffix = split_at_first_dot(member.name)
        groups[key].append((suffix, member))
    return groups


def _group_by_last_dot(members: Sequence[ArchiveMember]) -> dict[str, _MemberGroup]:
    """Group media by stem, and add the matching sidecar files. An unmatched file is grouped by its own stem."""
    groups = defaultdict(list)
    sidecars_by_name = defaultdict(list)
    for member in members:
        if _is_media(member):
            groups[strip_extension(member.name)].append((get_extension(member.name), member))
        else:
            sidecars_by_name[member.name].append(member)
    names_by_key, unmatched_names = match_sidecars(groups, sidecars_by_name)
    for key, names in names_by_key.items():
        groups[key] += [(get_extension(name), member) for name in names for member in sidecars_by_name[name]]
    for name in unmatched_names:
        groups[strip_extension(name)] += [(get_extension(name), member) for member in sidecars_by_name[name]]
    return groups


def _is_webdataset(members: Sequence[ArchiveMember], first_dot_groups: dict[str, _MemberGroup]) -> bool:
    """Return whether the text between a name's dots is a field name, as in `7.input.mp3`, and not part of the key."""
    suffix_sets = [
        {suffix for suffix, _ in group}
        for key, group in first_dot_groups.items()
        if not DOCUMENTATION_PATTERN.fullmatch(key)
    ]
    all_suffixes = set().union(*suffix_sets)
    has_field_names = any("." in suffix for suffix in all_suffixes)
    if not has_field_names or not all(map(_WEBDATASET_SUFFIX_PATTERN.fullmatch, all_suffixes)):
        return False

    key_run_count = sum(1 for _ in groupby(split_at_first_dot(member.name)[0] for member in members))
    if key_run_count > len(first_dot_groups):
        return False  # In WebDataset, the members of a sample are adjacent.

    stems = {strip_extension(member.name) for member in members if not DOCUMENTATION_PATTERN.fullmatch(member.name)}
    audio_stems = {strip_extension(member.name) for member in members if is_audio(member.name)}
    if stems - audio_stems:
        return True  # Grouping by the last dot would leave a member without audio.

    audio_suffix_count = sum(is_audio(f".{suffix}") for suffix in all_suffixes)
    return audio_suffix_count > 1 and all(suffixes == all_suffixes for suffixes in suffix_sets)


def _convert_conversation(
    tar: InputPath, group: _MemberGroup, media: dict[str, Audio | Array], fields: Row
) -> dict[str, Audio | Array]:
    """If `fields` is a conversation, convert it in place. Return `media`, in which clips replace the members used."""
    audio_members = [(suffix, member) for suffix, member in group if is_audio(member.name)]
    default_fields = get_default_sound(fields, audio_members[0][1].name) if len(audio_members) == 1 else {}
    if not is_conversation(fields | default_fields, None, tar.options, has_audio=bool(media)):
        return media
    fields |= default_fields

    paths = set()

    def locate_member(path: str) -> FileRange:
        paths.add(path)
        # In NeMo's tars, `sound` is the path of the original file, whatever the name of the sample's only member.
        for suffix, member in audio_members:
            if len(audio_members) == len(paths) == 1 or posixpath.basename(path) in (
                suffix,
                posixpath.basename(member.name),
            ):
                return member.file_range
        raise BadSampleError(f"the clip {redact_credentials(path)!r} is not among the tar members of this sample")

    clips, _ = convert_conversation(fields, None, tar, locate_member)
    clip_origins = [clip.origin for clip in clips.values()]
    return {name: reference for name, reference in media.items() if reference.origin not in clip_origins} | clips


def _convert_shardio_sample(tar: InputPath, group: _MemberGroup) -> SampleParts:
    """Convert a sample of a shardio shard, and verify its checksums. Its last member is the row."""
    *media_members, row_member = (member for _, member in group)
    index_line = parse_row_member(row_member.data or b"")
    row = index_line.row if index_line else None
    if not row or len(row[MEDIA_KEY]) != len(media_members):
        raise BadSampleError(f"{row_member.name!r} is corrupt, or a member of its sample is missing")
    media: dict[str, Audio | Array] = {}
    for (name, entry), member in zip(row.pop(MEDIA_KEY).items(), media_members, strict=True):
        media[name] = reference_member(tar.resolver, member.file_range, entry, repr(member.name))
    return row.pop("key"), media, row
