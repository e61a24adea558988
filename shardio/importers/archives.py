"""List the members of a tar or zip, and verify that the list is complete."""

import posixpath
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from shardio.concurrency import ThreadPool, map_ordered
from shardio.format.rows import MAX_ROW_BYTES
from shardio.importers.archive_index import ArchiveIndex, ArchiveMember
from shardio.importers.file_names import (
    ARCHIVE_PATTERN,
    AUDIO_EXTENSIONS,
    HIDDEN_PATTERN,
    compile_patterns,
    get_extension,
)
from shardio.importers.input_path import InputPath
from shardio.importers.record import FileRange, Records
from shardio.importers.streams import (
    SMALL_READ_BYTES,
    InputFileError,
    open_decompressed,
    open_file_range,
    read_up_to,
    translate_parse_errors,
)

SCAN_THREAD_COUNT = 8

_MAX_LINK_CHAIN_LENGTH = 40
_MAX_LINK_TARGET_BYTES = 4096
_TAR_MAGIC = b"\0ustar"
_TAR_MAGIC_END = 263
_ZIP_MAGIC = b"PK\3\4"
_ZIP_SYSTEM_WINDOWS = 0
_ZIP_FLAG_UTF8 = 0x800
_BINARY_EXTENSIONS = {
    *AUDIO_EXTENSIONS,
    "npy",
    "llc",
    "original",
    "ark",
    "tar",
    "parquet",
    "arrow",
    "pth",
    "pt",
    "jpg",
    "png",
}


class CorruptArchiveError(InputFileError):
    """An archive is truncated or inconsistent. None of its samples is imported, because any could lack a member."""


class _Link(NamedTuple):
    target: str
    is_symbolic: bool


def is_archive(input_path: InputPath) -> bool:
    """Return whether `input_path` is a tar or zip, by its extension or its magic bytes."""
    if ARCHIVE_PATTERN.search(input_path.name):
        return True
    head = input_path.head.encode(errors="surrogateescape")
    return head.startswith(_ZIP_MAGIC) or _TAR_MAGIC in head[:_TAR_MAGIC_END]


def normalize_member_name(name: str) -> str:
    """Normalize `name` and strip any leading `/` and `../`, as `tar` does."""
    return posixpath.normpath("/" + name).lstrip("/")


def read_concurrently[T](read: Callable[[T], Records], shards: Iterable[T]) -> Records:
    """Yield the records of `read(shard)` for each shard, in order. Threads hide the latency of remote shards."""
    with ThreadPool(SCAN_THREAD_COUNT, "scan") as pool:
        for records in map_ordered(pool, lambda shard: list(read(shard)), shards, SCAN_THREAD_COUNT):
            yield from records


def scan_archive(input_path: InputPath) -> list[ArchiveMember]:
    """Return the non-hidden files of an archive in order, with links resolved.

    A zip or a compressed tar is decompressed into a single scratch file, which the members then refer to.

    Raises:
        CorruptArchiveError: If the archive is truncated or corrupt, or has a dangling link.
    """
    with _open_for_scan(input_path) as stream:
        is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        stream.seek(0)
        if is_zip:
            return _scan_zip(input_path, stream)
        with open_decompressed(stream, input_path.redacted_url, CorruptArchiveError) as decompressed_stream:
            if decompressed_stream is stream:
                return _scan_tar(input_path, stream, input_path.file_range)
            tar_range = input_path.copy_to_scratch(decompressed_stream)
    with open_file_range(input_path.resolver, tar_range) as stream:
        return _scan_tar(input_path, stream, tar_range)


def _open_for_scan(input_path: InputPath) -> AbstractContextManager[IO[bytes]]:
    if input_path.archive or input_path.pipe_copy or input_path.name.lower().endswith(".tar"):
        return input_path.open()
    # A compressed archive is read completely, so avoid range requests, which some HTTP servers do not support.
    input_path.on_read(input_path.url)
    store, name = input_path.resolver.resolve_url(input_path.url)
    return store.open_file(name)


def _scan_tar(input_path: InputPath, stream: IO[bytes], tar_range: FileRange) -> list[ArchiveMember]:
    """List the members of the uncompressed tar `stream`, whose bytes are at `tar_range`."""
    url = input_path.redacted_url
    message = "the tar is truncated or corrupt"
    members: list[ArchiveMember] = []
    links: dict[int, _Link] = {}
    end_offset = 0
    # With a plain `read`, `tarfile` would allocate the size that a corrupt extended header declares.
    bounded_stream: Any = SimpleNamespace(read=partial(read_up_to, stream), seek=stream.seek, tell=stream.tell)
    with (
        translate_parse_errors(CorruptArchiveError, message, url=url),
        suppress(tarfile.TarError),
        tarfile.open(fileobj=bounded_stream, mode="r:", encoding="utf-8") as tar,
    ):
        for header in tar:
            if header.size < 0:  # Some releases of `tarfile` would loop forever.
                break
            end_offset = tar.offset
            name = normalize_member_name(header.name)
            if header.issparse():
                raise CorruptArchiveError(f"{name!r} is a sparse file. Create the tar without --sparse", url=url)
            if header.islnk() or header.issym():
                links[len(members)] = _Link(header.linkname, header.issym())
            elif not header.isfile():
                continue
            is_small_text = header.size <= MAX_ROW_BYTES and get_extension(name) not in _BINARY_EXTENSIONS
            stream.seek(header.offset_data)
            data = stream.read(header.size) if is_small_text else None
            file_range = FileRange(tar_range.path, tar_range.offset + header.offset_data, header.size)
            members.append(ArchiveMember(name, file_range, data))
        if _is_end_of_tar(stream, end_offset):
            resolved_members = _resolve_links(input_path, members, links) if links else members
            return [member for member in resolved_members if not HIDDEN_PATTERN.search(member.name)]
    location = f"at or after {members[-1].name!r}" if members else "at its start"
    raise CorruptArchiveError(f"{message}, {location}", url=url)


def _is_end_of_tar(stream: IO[bytes], offset: int) -> bool:
    """Return whether only zeros follow `offset`, and at least one block of them.

    `tarfile` cannot tell: it treats a truncated or corrupt header as the end of the archive.
    """
    stream.seek(offset)
    zero_count = 0
    while chunk := stream.read(SMALL_READ_BYTES):
        if chunk.strip(b"\0"):
            return False
        zero_count += len(chunk)
    return zero_count >= tarfile.BLOCKSIZE


def _scan_zip(input_path: InputPath, stream: IO[bytes]) -> list[ArchiveMember]:
    """Decompress the members of the zip `stream` into one scratch file, and list them."""
    url = input_path.redacted_url
    members: list[ArchiveMember] = []
    links: dict[int, _Link] = {}
    checksums: dict[str, int] = {}
    is_excluded = compile_patterns(input_path.options.exclude)
    with (
        input_path.create_scratch_file() as scratch_file,
        translate_parse_errors(CorruptArchiveError, "the zip is truncated, corrupt or encrypted", url=url),
        zipfile.ZipFile(stream) as zip_file,
    ):
        # `zipfile` reads the last central directory. That is the wrong one if zips are concatenated, or if a truncated
        # zip contains another.
        if all(entry.header_offset for entry in zip_file.infolist()):
            raise ValueError("its central directory lacks the first member")
        for entry in zip_file.infolist():
            path = _decode_zip_path(entry)
            name = normalize_member_name(path)
            if path.endswith("/") or HIDDEN_PATTERN.search(name):
                continue
            if checksums.setdefault(name, entry.CRC) != entry.CRC and not is_excluded(name):
                raise CorruptArchiveError(f"the zip has two different members named {name!r}", url=url)
            offset = scratch_file.tell()
            with zip_file.open(entry) as member_stream:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    target = member_stream.read(_MAX_LINK_TARGET_BYTES).decode()
                    links[len(members)] = _Link(target, is_symbolic=True)
                shutil.copyfileobj(member_stream, scratch_file)
            file_range = FileRange(scratch_file.name, offset, scratch_file.tell() - offset)
            members.append(ArchiveMember(name, file_range))
    return list(_resolve_links(input_path, members, links)) if links else members


def _decode_zip_path(entry: zipfile.ZipInfo) -> str:
    path = entry.filename
    if not entry.flag_bits & _ZIP_FLAG_UTF8:
        with suppress(UnicodeError):
            path = path.encode("cp437").decode()  # macOS writes UTF-8 without setting the flag.
    if entry.create_system == _ZIP_SYSTEM_WINDOWS:
        path = path.replace("\\", "/")  # Some Windows tools write backslashes.
    return path


def _resolve_links(
    input_path: InputPath, members: list[ArchiveMember], links: dict[int, _Link]
) -> Iterator[ArchiveMember]:
    """Yield `members` with each link pointing at its target's bytes. Links to directories are dropped.

    `links` is keyed by the index in `members`.
    """
    targets = _find_link_targets(members, links)
    directories = ArchiveIndex(input_path.redacted_url, members, None).directories
    is_excluded = compile_patterns(input_path.options.exclude)
    for index, member in enumerate(members):
        target: int | str = index
        for _ in range(_MAX_LINK_CHAIN_LENGTH):
            if target not in targets:
                break
            target = targets[target]
        if isinstance(target, int) and target not in links:
            yield members[target]._replace(name=member.name)
        elif not (target in directories or HIDDEN_PATTERN.search(member.name) or is_excluded(member.name)):
            raise CorruptArchiveError(
                f"{member.name!r} is a link to no file in the archive. Add its target, or pass --exclude",
                url=input_path.redacted_url,
            )


def _find_link_targets(members: list[ArchiveMember], links: dict[int, _Link]) -> dict[int | str, int | str]:
    """Map the index of each link to the index of its target, or to the target's path if that is not a member.

    A symbolic link refers to the last member with the target's name, and a hard link to the latest preceding one.
    """
    final_indices = {member.name: index for index, member in enumerate(members)}
    preceding_indices: dict[str, int] = {}
    targets: dict[int | str, int | str] = {}
    for index, member in enumerate(members):
        link = links.get(index)
        if link and link.is_symbolic:
            path = posixpath.join(posixpath.dirname(member.name), link.target)
            path = posixpath.normpath(path).lstrip("/")
            targets[index] = final_indices.get(path, path)
        elif link:
            targets[index] = preceding_indices.get(normalize_member_name(link.target), link.target)
        preceding_indices[member.name] = index
    return targets
