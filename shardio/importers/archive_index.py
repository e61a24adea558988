"""The members of a tar or zip, presented as a directory tree."""

import posixpath
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from shardio.errors import ShardioError
from shardio.importers.record import FileRange

MAX_ARCHIVE_DEPTH = 4
MAX_DIRECTORY_DEPTH = 100


class ArchiveMember(NamedTuple):
    """A regular file in an archive.

    Attributes:
        name: The normalized path within the archive.
        file_range: The location of the uncompressed content.
        data: The content of a small text member of a tar, which is read during the scan. Otherwise None.
    """

    name: str
    file_range: FileRange
    data: bytes | None = None


class ArchiveIndex:
    """A read-only directory view of an archive. Nothing is extracted, so no member name is ever used as a disk path.

    Attributes:
        root_url: The archive's URL plus `/`. A member's URL is `root_url` plus its name.
        members: The members by name.
        depth: The nesting level, which is 1 for an archive that is not inside another.
    """

    def __init__(self, url: str, members: Iterable[ArchiveMember], parent: ArchiveIndex | None) -> None:
        self.depth: int = parent.depth + 1 if parent else 1
        if self.depth > MAX_ARCHIVE_DEPTH:
            raise ShardioError(f"{url}: archives are nested more than {MAX_ARCHIVE_DEPTH} deep. Extract the outer ones")
        self.root_url = url + "/"
        self.members = {member.name: member for member in members}
        for name in self.members:
            if name.count("/") > MAX_DIRECTORY_DEPTH:
                raise ShardioError(f"{url}: member {name!r:.80} is more than {MAX_DIRECTORY_DEPTH} directories deep")

    @cached_property
    def directories(self) -> dict[str, set[str]]:
        """The entry names of each directory. The root is `.`, and the names of subdirectories end in `/`."""
        directories: dict[str, set[str]] = {".": set()}
        for path in self.members:
            suffix = ""
            while path:
                path, _, name = path.rpartition("/")
                directories.setdefault(path or ".", set()).add(name + suffix)
                suffix = "/"
        return directories

    def get_member_name(self, url: str) -> str | None:
        """Return `url` as a normalized path within the archive, or None if it does not start with `root_url`."""
        if not f"{url}/".startswith(self.root_url):
            return None
        return posixpath.normpath(url[len(self.root_url) :])
