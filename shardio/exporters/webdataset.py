"""WebDataset tars, whose JSON members have the current fields, and which include the media of sidecars."""

import re
from collections.abc import Iterable
from typing import IO

from shardio.corpus.operations.extract import encode_file
from shardio.corpus.reader import LazySample
from shardio.errors import BadSampleError, require_package
from shardio.exporters.base import Exporter, MediaEntries, Sample
from shardio.format.media import ARRAY_FORMAT
from shardio.format.rows import Row, encode_json

with require_package("webdataset", "exporting WebDataset tars"):
    from webdataset import TarWriter

_MAX_KEY_LENGTH = 80
_UNSAFE_KEY_PATTERN = re.compile(r"[^\w-]|^[_-]|^$", re.ASCII)
"""WebDataset ends a key at its first dot, and skips the members whose names start with `__`."""

type _File = tuple[str, bytes]
"""An extension and a content."""


class WebDatasetExporter(Exporter[_File]):
    """Members are named as in shardio's own shards, but after the sample's key."""

    shard_extension = "tar"
    separates_text_samples = True  # `shardio pack` takes a sample without media, among others, for a mistake.

    def inspect_sample(self, row: Row, entries: MediaEntries) -> None:
        if len(set(map(str.lower, entries))) < len(entries):
            raise BadSampleError(
                f"has the media fields {list(entries)}, which collide because WebDataset ignores case. "
                "Pass --exclude for one of them"
            )

    def convert_sample(self, sample: LazySample, stem: str) -> dict[str, _File]:
        return sample.read_media(encode_file)

    def write_samples(self, file: IO[bytes], samples: Iterable[Sample[_File]]) -> None:
        with TarWriter(file, encoder=False, mtime=0, format="PAX_FORMAT") as writer:
            for sample in samples:
                members = {"__key__": _format_key(sample), "json": encode_json(sample.row)}
                for name, (extension, data) in sample.media.items():
                    is_main_audio = name == "audio" and extension != ARRAY_FORMAT
                    members[extension if is_main_audio else f"{name}.{extension}"] = data
                writer.write(members)

    def get_pack_options(self) -> list[str]:
        return ["--format", "webdataset", "--key-field", "key", "--audio-field", "audio"]


def _format_key(sample: Sample[_File]) -> str:
    """Return the sample's key if it is valid in a member name. Any other gets a unique suffix, after a `~`."""
    key = sample.row["key"]
    safe_key = _UNSAFE_KEY_PATTERN.sub("_", key[-_MAX_KEY_LENGTH:])
    return safe_key if safe_key == key else f"{safe_key}~{sample.row_id}"
