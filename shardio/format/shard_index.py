"""Build one shard's rows file, and the summary from which the corpus's tables are built."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic_core import PydanticSerializationError, to_json

from shardio.audio.decode import MAX_FILE_BYTES
from shardio.errors import CorpusError
from shardio.format import layout
from shardio.format.manifest import Counts, count_row, get_count_signature
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row, encode_json
from shardio.storage.ranges import compute_checksum

_PAGE_BYTES = 16 * 2**10


class SidecarFile(NamedTuple):
    """The name, size and checksum of a sidecar."""

    name: str
    size_bytes: int
    checksum: str


@dataclass(kw_only=True)
class ShardSummary:
    """What one shard contributes to the corpus's tables and manifest.

    Attributes:
        shard_id: The shard id.
        sample_count: The number of samples.
        tar_name: The name of the tar file, or "" if the samples are in external files.
        size_bytes: The size of the shard in bytes.
        checksum: The checksum of the shard.
        rows_name: The name of the rows file.
        rows_size_bytes: The size of the rows file in bytes.
        rows_checksum: The checksum of the rows file.
        pages: The first row, offset, size and checksum of each page. A page is the unit in which rows are read.
        frame_counts: Each sample's frame count, by media name, up to the last sample that has that name.
        sample_rates: Each sample's rate, with the same layout as `frame_counts`.
        counts: The shard's contribution to `Manifest.counts`.
        sidecars: The sidecars that the rows reference.
    """

    shard_id: int
    sample_count: int = 0
    tar_name: str = ""
    size_bytes: int = 0
    checksum: str = ""
    rows_name: str = ""
    rows_size_bytes: int = 0
    rows_checksum: str = ""
    pages: list[tuple[int, int, int, str]] = field(default_factory=list)
    frame_counts: dict[str, list[int]] = field(default_factory=dict)
    sample_rates: dict[str, list[int]] = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)
    sidecars: list[SidecarFile] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Return the summary as shard checkpoints store it. The keys and their order are fixed."""
        return {
            "number": self.shard_id,
            "samples": self.sample_count,
            "tar": self.tar_name,
            "size": self.size_bytes,
            "xxh3": self.checksum,
            "rows": self.rows_name,
            "rows_size": self.rows_size_bytes,
            "rows_xxh3": self.rows_checksum,
            "pages": self.pages,
            "frames": self.frame_counts,
            "sample_rates": self.sample_rates,
            "counts": self.counts,
            **({"sidecars": self.sidecars} if self.sidecars else {}),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Return the summary that `to_json` serialized as `document`."""
        return cls(
            shard_id=document["number"],
            sample_count=document["samples"],
            tar_name=document["tar"],
            size_bytes=document["size"],
            checksum=document["xxh3"],
            rows_name=document["rows"],
            rows_size_bytes=document["rows_size"],
            rows_checksum=document["rows_xxh3"],
            pages=[tuple(page) for page in document["pages"]],
            frame_counts=document["frames"],
            sample_rates=document["sample_rates"],
            counts=document["counts"],
            sidecars=[SidecarFile(*sidecar) for sidecar in document.get("sidecars", [])],
        )


class ShardIndexBuilder:
    """Accumulates the rows of one shard and divides them into pages.

    Attributes:
        summary: The shard's summary. It is complete after `finish`.
        encoded_rows: The content of the rows file.
    """

    def __init__(self, shard_id: int, suffix: str = "") -> None:
        tar_name = layout.format_tar_name(shard_id, suffix)
        self.summary = ShardSummary(shard_id=shard_id, tar_name=tar_name, rows_name=layout.to_rows_name(tar_name))
        self.encoded_rows = bytearray()
        self._page_first_row = 0
        self._page_offset = 0

    def add_row(self, row: Row, line: bytes | None = None) -> bytes:
        """Append `row` and return its JSON, without a line feed. Pass `line` if the row is already encoded."""
        line = line or encode_json(row)
        count_row(self.summary.counts, row)
        self._append_row(row, line)
        return line

    def add_rows(self, rows: list[Row]) -> None:
        """Append rows whose bytes need not be those of `encode_json`. It takes half the time of `add_row`."""
        signatures = list(map(get_count_signature, rows))
        representatives = dict(zip(signatures, rows, strict=True))
        for signature, row_count in Counter(signatures).items():
            count_row(self.summary.counts, representatives[signature], row_count)
        for row in rows:
            try:
                line = to_json(row)
            except PydanticSerializationError:  # It rejects lone surrogates.
                line = encode_json(row)
            self._append_row(row, line)

    def _append_row(self, row: Row, line: bytes) -> None:
        self.encoded_rows += line + b"\n"
        summary = self.summary
        for name, entry in row[MEDIA_KEY].items():
            frame_counts = summary.frame_counts.setdefault(name, [])
            sample_rates = summary.sample_rates.setdefault(name, [])
            if missing_count := summary.sample_count - len(frame_counts):  # Preceding samples lack this media field.
                frame_counts += [0] * missing_count
                sample_rates += [1] * missing_count
            frame_counts.append(entry["frames"])
            sample_rates.append(entry.get("sample_rate", 1))
        summary.sample_count += 1
        if len(self.encoded_rows) - self._page_offset >= _PAGE_BYTES:
            self._close_page()

    def finish(self, tar_size: int = 0, tar_checksum: str = "") -> ShardSummary:
        """Close the last page, record the shard's size and checksum, and return the summary.

        Raises:
            CorpusError: The rows file is larger than 2 GiB.
        """
        self._close_page()
        summary = self.summary
        if len(self.encoded_rows) > MAX_FILE_BYTES:
            raise CorpusError(
                f"{summary.rows_name}: the shard's rows take {len(self.encoded_rows):,} bytes, and the limit is 2 GiB. "
                "Use a smaller shard_size"
            )
        summary.size_bytes = tar_size
        summary.checksum = tar_checksum
        summary.rows_size_bytes = len(self.encoded_rows)
        summary.rows_checksum = compute_checksum(self.encoded_rows)
        return summary

    def _close_page(self) -> None:
        page = self.encoded_rows[self._page_offset :]
        if page:
            self.summary.pages.append((self._page_first_row, self._page_offset, len(page), compute_checksum(page)))
            self._page_first_row = self.summary.sample_count
            self._page_offset = len(self.encoded_rows)
