"""Read and check a shard's tar without the index."""

import os
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from xxhash import xxh3_64

from shardio.errors import CorruptDataError
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import MAX_ROW_BYTES, Row
from shardio.format.schema import parse_rows
from shardio.format.shard import add_line_checksum, pad_to_tar_block
from shardio.storage.ranges import compute_checksum

_HEADER_BYTES = tarfile.BLOCKSIZE
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
_CHUNK_BYTES = 2**20
_MAX_MEMBER_BYTES = 2**32 - 1
_MAX_ROW_MEMBER_BYTES = 4 * MAX_ROW_BYTES


class Corruption(NamedTuple):
    """A corrupt or missing file or sample.

    Attributes:
        url: The path or URL of the file, without credentials.
        key: The key of the affected sample, or None if it is unknown or no single sample is affected.
        cause: A description for humans.
    """

    url: str
    key: str | None
    cause: str

    def __str__(self) -> str:
        if self.key is None:
            return f"{self.url}: {self.cause}"
        return f"{self.url}: sample {self.key!r} {self.cause}"

    def to_json(self) -> dict[str, str | None]:
        """Return the object that `shardio verify --json` prints for this corruption."""
        return {"url": self.url, "key": self.key, "cause": self.cause}


class IndexLine(NamedTuple):
    """A row and its bytes in the index, without the line feed. Encoding a parsed row may give different bytes."""

    row: Row
    data: bytes


def scan_shard(file: IO[bytes], url: str) -> Iterator[IndexLine | Corruption]:
    """Yield an `IndexLine` for each valid sample and a `Corruption` for each other, up to the first invalid header.

    `tarfile.open` is not used, because it treats a truncated or corrupt header as the end of the archive.
    """
    members_end = file.seek(0, os.SEEK_END) - len(_END_OF_ARCHIVE)
    offset = 0
    media_offsets: list[int] = []
    while offset < members_end or media_offsets:
        header = _read_header(file, offset)
        if header is None:
            yield Corruption(url, None, f"the shard is truncated or has a corrupt header, at or after byte {offset:,}")
            return
        if header.name.endswith(".json"):  # The row is the last member of a sample.
            line = _read_row_member(file, offset)
            if not line or [entry["offset"] for entry in line.row[MEDIA_KEY].values()] != media_offsets:
                yield Corruption(url, None, f"the member {header.name!r} is corrupt, or was not written by shardio")
            elif cause := _find_media_corruption(file, line.row):
                yield Corruption(url, line.row["key"], cause)
            else:
                yield line
            media_offsets = []
        else:
            media_offsets.append(offset + _HEADER_BYTES)
        offset += _HEADER_BYTES + pad_to_tar_block(header.size)
    file.seek(offset)
    if file.read(len(_END_OF_ARCHIVE) + 1) != _END_OF_ARCHIVE:
        yield Corruption(url, None, "the shard is truncated: the end-of-archive marker is missing")


def find_sample_corruption(file: IO[bytes], row: Row) -> str | None:
    """Check the members of the sample that `row` describes. Return the cause of a corruption, or None."""
    if cause := _find_media_corruption(file, row):
        return cause
    entries = list(row[MEDIA_KEY].values())
    if not entries:  # The row of a text-only sample contains no offset by which to locate its member.
        return None
    line = _read_row_member(file, entries[-1]["offset"] + pad_to_tar_block(entries[-1]["size"]))
    if not line or line.row[MEDIA_KEY] != row[MEDIA_KEY]:
        return "has corrupt metadata"
    return None


def parse_row_member(member: bytes) -> IndexLine | None:
    """Parse the content of a sample's `.json` member. Return None if its checksum or its structure is invalid."""
    line = member.rpartition(b",")[0] + b"}"
    if add_line_checksum(line) != member or b"\n" in line:
        return None
    try:
        return IndexLine(parse_rows(line + b"\n")[0], line)
    except CorruptDataError:
        return None


def compute_file_checksum(file: IO[bytes]) -> str:
    """Return the checksum of all of `file`, and leave its position at the end."""
    file.seek(0)
    hasher = xxh3_64()
    while chunk := file.read(_CHUNK_BYTES):
        hasher.update(chunk)
    return hasher.hexdigest()


def _find_media_corruption(file: IO[bytes], row: Row) -> str | None:
    for entry in row[MEDIA_KEY].values():
        file.seek(entry["offset"])
        data = file.read(entry["size"])
        if len(data) < entry["size"]:
            return f"ends after {len(data):,} of {entry['size']:,} bytes"
        if compute_checksum(data) != entry["xxh3"]:
            return "does not match its checksum"
    return None


def _read_header(file: IO[bytes], offset: int) -> tarfile.TarInfo | None:
    file.seek(offset)
    try:
        header = tarfile.TarInfo.frombuf(file.read(_HEADER_BYTES), "utf-8", "replace")
    except tarfile.HeaderError:
        return None
    return header if 0 <= header.size <= _MAX_MEMBER_BYTES else None


def _read_row_member(file: IO[bytes], header_offset: int) -> IndexLine | None:
    header = _read_header(file, header_offset)
    if header is None:
        return None
    return parse_row_member(file.read(min(header.size, _MAX_ROW_MEMBER_BYTES)))
