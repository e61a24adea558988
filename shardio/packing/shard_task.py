"""Write one shard, or reuse its checkpoint. Local processes, job array parts and Dask workers all run this task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_64

from shardio.audio.convert import Conversion
from shardio.corpus.transaction import WriteTransaction
from shardio.errors import ExistingFileError
from shardio.importers.record import Problem
from shardio.packing.encode import SampleEncoder
from shardio.packing.pcm_cache import PcmCacheEntry
from shardio.packing.scratch import ScratchDirectory
from shardio.packing.spill import RecordTuple, serialize_deterministically


class ShardResult(NamedTuple):
    """The outcome of one `ShardTask`. `record_count` includes the bad rows."""

    shard_id: int
    input_fingerprint: str
    record_count: int
    problems: list[Problem]
    segment_count: int
    is_reused: bool


@dataclass(frozen=True, kw_only=True)
class ShardTask:
    """Everything that is needed to write one shard. It is pickled for worker processes.

    Attributes:
        transaction: The write that the shard belongs to.
        shard_id: The shard to write.
        records: Its records, in output order.
        input_fingerprint: The result of `compute_input_fingerprint`. It is stored in the shard's checkpoint.
        encoder: Converts the records to samples.
        scratch: Contains the files that importers unpacked.
        pcm_entries: The cached recordings, by index in `records`.
    """

    transaction: WriteTransaction
    shard_id: int
    records: list[RecordTuple]
    input_fingerprint: str
    encoder: SampleEncoder
    scratch: ScratchDirectory
    pcm_entries: dict[int, PcmCacheEntry]

    def run(self, thread_count: int = 1, on_progress: Callable[[int], None] = lambda row_count: None) -> ShardResult:
        """Write the shard, unless an earlier run wrote it from the same input."""
        checkpoint = self.transaction.shards.read_checkpoint(self.shard_id, self.input_fingerprint)
        if checkpoint:
            on_progress(len(self.records))
            metadata = checkpoint.metadata
        else:
            try:
                metadata = self._write_shard(thread_count, on_progress)
            except ExistingFileError:
                metadata = self._write_shard(thread_count, lambda row_count: None, is_retry=True)
        problems, segment_count = _parse_checkpoint_metadata(metadata)
        return ShardResult(
            shard_id=self.shard_id,
            input_fingerprint=self.input_fingerprint,
            record_count=len(self.records),
            problems=problems,
            segment_count=segment_count,
            is_reused=checkpoint is not None,
        )

    def _write_shard(
        self, thread_count: int, on_progress: Callable[[int], None], is_retry: bool = False
    ) -> dict[str, Any]:
        """Write the shard and its checkpoint, and return the checkpoint's metadata."""
        problems = []
        segment_count = 0
        metadata: dict[str, Any] = {}
        shards = self.transaction.shards
        open_writer = shards.write_external_shard if self.encoder.in_place else shards.write_shard
        with open_writer(self.shard_id, self.input_fingerprint, metadata, is_retry) as writer:
            for result in self.encoder.encode_records(self.records, self.pcm_entries, thread_count):
                if isinstance(result, Problem):
                    problems.append(result._replace(path=self.scratch.strip_paths(result.path or "")))
                else:
                    writer.add_sample(result.key, result.media, result.fields)
                    segment_count += result.is_segment
                on_progress(1)
            # The transaction stores `metadata` as it is when this block ends.
            metadata.update(_build_checkpoint_metadata(problems, segment_count))
        return metadata


def compute_input_fingerprint(
    records: list[RecordTuple], version_hashes: list[int], encoder: SampleEncoder, scratch: ScratchDirectory
) -> str:
    """Hash everything that determines a shard's bytes. `version_hashes` cover the files of each record."""
    digest = xxh3_64(_format_fingerprint_header(encoder.conversion, encoder.in_place, version_hashes))
    unpacked_prefix = scratch.unpacked_prefix.encode(errors="surrogatepass")
    for record in records:
        data = serialize_deterministically(record)
        if unpacked_prefix in data:
            # The record contains only built-in types, so its repr does not depend on any class name.
            data = scratch.strip_paths(repr(record)).encode()
        digest.update(data)
    return digest.hexdigest()


def _format_fingerprint_header(conversion: Conversion, in_place: bool, version_hashes: list[int]) -> bytes:
    """Return the settings as fingerprint input. Changing this text invalidates all stored checkpoints."""
    return (
        f"[Conversion(codec={conversion.codec!r}, sample_rate={conversion.sample_rate!r}, "
        f"channel_selector={conversion.channel_selector!r}, bit_depth={conversion.bit_depth!r}), "
        f"{in_place!r}, {version_hashes!r}]"
    ).encode()


def _build_checkpoint_metadata(problems: list[Problem], segment_count: int) -> dict[str, Any]:
    metadata = {
        "problems": [[problem.source, problem.line, problem.path, problem.cause] for problem in problems],
        "segments": segment_count,
    }
    # A separate, optional key keeps checkpoints compatible with release 0.1 in both directions.
    if any(problem.code for problem in problems):
        metadata["problem_codes"] = [problem.code for problem in problems]
    return metadata


def _parse_checkpoint_metadata(metadata: dict[str, Any]) -> tuple[list[Problem], int]:
    """Return the problems and the segment count."""
    rows = metadata["problems"]
    codes = metadata.get("problem_codes", [None] * len(rows))
    problems = [
        Problem(source, line, path, cause, code) for (source, line, path, cause), code in zip(rows, codes, strict=True)
    ]
    return problems, metadata["segments"]
