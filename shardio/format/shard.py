"""Write one shard: its tar file, or rows that refer to external files."""

import tarfile
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

from xxhash import xxh3_64

from shardio.audio.types import Int64Array
from shardio.format import layout
from shardio.format.media import MEDIA_KEY, MediaEntry, StoredMedia, build_media_entry
from shardio.format.rows import Row, encode_json
from shardio.format.shard_index import ShardIndexBuilder
from shardio.storage.options import parse_size
from shardio.storage.ranges import compute_checksum
from shardio.validation import raise_invalid_value

_TAR_BLOCK_BYTES = tarfile.BLOCKSIZE
_TAR_TRAILER = bytes(2 * _TAR_BLOCK_BYTES)
# Its mtime and owner are zero, so the same samples always produce the same bytes.
_TAR_HEADER_TEMPLATE = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_ESTIMATED_ROW_OVERHEAD_BYTES = 50
_ESTIMATED_ENTRY_BYTES = 170


class TarWriter:
    """Writes the tar of a shard or of a sidecar to `file`.

    A sample is one member for each audio field and array, followed by its checksummed row. The index can therefore be
    rebuilt from the tars alone.

    Attributes:
        size_bytes: The bytes written so far.
    """

    def __init__(self, file: IO[bytes], shard_tar_name: str) -> None:
        self.size_bytes = 0
        self._file = file
        self._member_prefix = shard_tar_name.removeprefix("shard-").removesuffix(".tar")
        self._hasher = xxh3_64()

    @property
    def data_offset(self) -> int:
        """The offset that the data of the next member will have."""
        return self.size_bytes + _TAR_BLOCK_BYTES

    def write_media(self, row_index: int, name: str, media_format: str, data: bytes) -> None:
        """Append the member of the media field `name` of the shard's sample `row_index`."""
        self._write_member(row_index, media_format if name == "audio" else f"{name}.{media_format}", data)

    def write_row(self, row_index: int, line: bytes) -> None:
        """Append the last member of a sample, whose encoded row is `line`."""
        self._write_member(row_index, "json", add_line_checksum(line))

    def write_trailer(self) -> str:
        """Write the end-of-archive marker, and return the checksum of the tar."""
        self._write_bytes(_TAR_TRAILER)
        return self._hasher.hexdigest()

    def _write_member(self, row_index: int, extension: str, data: bytes) -> None:
        self._write_bytes(_build_tar_header(f"{self._member_prefix}-{row_index:05}.{extension}", len(data)))
        self._write_bytes(data)
        self._write_bytes(bytes(-len(data) % _TAR_BLOCK_BYTES))

    def _write_bytes(self, data: bytes) -> None:
        self._file.write(data)
        self._hasher.update(data)
        self.size_bytes += len(data)


class ChecksummedMedia(NamedTuple):
    """Media, and the checksum against which its bytes were verified when they were read."""

    media: StoredMedia
    checksum: str


class ShardWriter(TarWriter):
    """Writes a shard's tar to `file`, and accumulates its rows.

    Attributes:
        index: The rows written so far.
        sample_count: The samples written so far.
    """

    def __init__(self, file: IO[bytes], shard_id: int, suffix: str = "") -> None:
        super().__init__(file, layout.format_tar_name(shard_id, suffix))
        self.index = ShardIndexBuilder(shard_id, suffix)
        self.sample_count = 0

    def add_sample(self, key: str, media: Mapping[str, StoredMedia | ChecksummedMedia], fields: Row) -> None:
        """Append a sample. The caller has validated `key`, `fields` and the names in `media`."""
        entries = {}
        for name, item in media.items():
            stored, checksum = item if isinstance(item, ChecksummedMedia) else (item, compute_checksum(item.data))
            entries[name] = build_media_entry(stored, self.data_offset, checksum)
            self.write_media(self.sample_count, name, entries[name]["format"], stored.data)
        line = self.index.add_row({"key": key, **fields, MEDIA_KEY: entries})
        self.write_row(self.sample_count, line)
        self.sample_count += 1

    def finish(self) -> None:
        """Write the end-of-archive marker and complete `index.summary`."""
        checksum = self.write_trailer()
        self.index.finish(self.size_bytes, checksum)


class ExternalShardWriter:
    """Builds a shard that has no tar, because its rows refer to external files.

    Attributes:
        index: The rows added so far.
    """

    def __init__(self, shard_id: int, suffix: str = "") -> None:
        self.index = ShardIndexBuilder(shard_id, suffix)
        self.index.summary.tar_name = ""
        self._hasher = xxh3_64()
        self._metadata_bytes = 0
        self._range_sizes: dict[str, int] = {}

    def add_sample(self, key: str, entries: Mapping[str, MediaEntry], fields: Row) -> None:
        """Append a sample whose `entries` each have a `file`."""
        self.index.add_row({"key": key, **fields, MEDIA_KEY: entries})
        # Paths are not hashed, so that the corpus id does not depend on where the data is mounted.
        entries_without_paths = {name: {**entry, "file": None} for name, entry in entries.items()}
        metadata = encode_json([key, fields, entries_without_paths])
        self._hasher.update(metadata)
        self._metadata_bytes += len(metadata)
        for entry in entries.values():
            # Keyed by checksum, so that a byte range to which several segments refer is counted once.
            self._range_sizes[entry["xxh3"]] = entry["size"]

    def add_selection(self, chunks: Iterable[list[Row]], checksum: str, metadata_bytes: int) -> None:
        """Append rows of another corpus. `checksum` and `metadata_bytes` must not depend on its location."""
        self._hasher.update(checksum.encode())
        self._metadata_bytes += metadata_bytes
        for rows in chunks:
            self.index.add_rows(rows)
            self._range_sizes |= {entry["xxh3"]: entry["size"] for row in rows for entry in row[MEDIA_KEY].values()}

    def finish(self) -> None:
        """Complete `index.summary`."""
        size_bytes = self._metadata_bytes + sum(self._range_sizes.values())
        self.index.finish(size_bytes, self._hasher.hexdigest())


def add_line_checksum(line: bytes) -> bytes:
    """Return the tar member for a row: its encoded `line`, with the checksum of that line as the last key."""
    return b'%b,"_xxh3":"%b"}' % (line[:-1], compute_checksum(line).encode())


def _build_tar_header(name: str, size: int) -> bytes:
    """Fill in a ustar header. With `tarfile`, headers take a third of the time spent writing a short sample."""
    header = bytearray(_TAR_HEADER_TEMPLATE)
    header[: len(name)] = name.encode()
    header[124:135] = b"%011o" % size
    header[148:156] = b" " * 8  # The header checksum is computed with its own field set to spaces.
    header[148:155] = b"%06o\0" % sum(header.translate(None, b"\0"))
    return bytes(header)


def parse_shard_capacity(shard_size: int | str) -> int:
    """Return the bytes available for samples in a shard of `shard_size`, such as "256MB", or raise `SettingsError`."""
    size_bytes = parse_size(shard_size, "shard_size")
    if size_bytes == 0:
        raise_invalid_value("shard_size", shard_size, "at least 1 byte")
    return size_bytes - len(_TAR_TRAILER)


def pad_to_tar_block[N: (int, Int64Array)](size: N) -> N:
    """Round `size` up to a multiple of the tar block size."""
    return -(-size // _TAR_BLOCK_BYTES) * _TAR_BLOCK_BYTES


def compute_member_bytes[N: (int, Int64Array)](size: N) -> N:
    """Return the size of a tar member with `size` bytes of data, including its header and padding."""
    return _TAR_BLOCK_BYTES + pad_to_tar_block(size)


def estimate_row_bytes[N: (int, Int64Array)](text_size: N, media_count: N) -> N:
    """Estimate the size of a row's tar member. `text_size` is the size of its key and fields in bytes."""
    json_bytes = text_size + _ESTIMATED_ROW_OVERHEAD_BYTES + _ESTIMATED_ENTRY_BYTES * media_count
    return _TAR_BLOCK_BYTES + pad_to_tar_block(json_bytes)


def estimate_sample_bytes(media: Mapping[str, StoredMedia], text_size: int) -> int:
    """Estimate the size of all of a sample's tar members. `text_size` is the size of its key and fields in bytes."""
    media_bytes = sum(compute_member_bytes(len(stored.data)) for stored in media.values())
    return media_bytes + estimate_row_bytes(text_size, len(media))
