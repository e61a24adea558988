"""Sidecars. Each is a tar with one array or audio field that was added to the samples of one shard.

It has exactly the members that the shard's rows reference. Removing or replacing a field therefore frees its bytes, and
the names of a version's sidecars are enough to restore their entries.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_64

from shardio.format import layout
from shardio.format.media import MEDIA_KEY, MediaEntry
from shardio.format.rows import encode_json
from shardio.format.shard import TarWriter
from shardio.format.shard_index import SidecarFile
from shardio.storage.store import Store


class SidecarSample(NamedTuple):
    """A sample's index in its shard, its key, and its entry for the media field of a sidecar."""

    row_index: int
    key: str
    entry: MediaEntry


def write_sidecar(
    store: Store, shard_id: int, tar_name: str, name: str, samples: Sequence[SidecarSample], contents: Iterable[bytes]
) -> SidecarFile:
    """Store a sidecar, and set the `sidecar` and `offset` of each sample's entry, in place.

    The file name is a checksum of all that determines the content, so a rerun after a kill leaves no second copy.

    Args:
        store: The corpus directory.
        shard_id: The id of the shard.
        tar_name: The name of the shard's tar, after which the members are named, or "" if it has none.
        name: The name of the media field.
        samples: The shard's samples that have the field, in row order.
        contents: The verified bytes of each sample's entry. They are consumed one at a time.
    """
    tar_name = tar_name or layout.format_tar_name(shard_id)
    hasher = xxh3_64(encode_json([tar_name, name]))
    for row_index, key, entry in samples:
        entry.update({"offset": 0, "sidecar": ""})
        hasher.update(encode_json([row_index, key, entry]))
    file_name = layout.format_sidecar_name(shard_id, hasher.hexdigest())

    with store.create_file(file_name) as file:
        writer = TarWriter(file, tar_name)
        for (row_index, key, entry), data in zip(samples, contents, strict=True):
            entry.update({"offset": writer.data_offset, "sidecar": file_name})
            writer.write_media(row_index, name, entry["format"], data)
            writer.write_row(row_index, encode_json({"key": key, MEDIA_KEY: {name: entry}}))
        checksum = writer.write_trailer()
    return SidecarFile(file_name, writer.size_bytes, checksum)
