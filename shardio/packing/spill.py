"""A disk-backed list of records, with a few statistics per record.

Records are serialized as plain tuples with `marshal`, which is several times faster than JSON or pickle. The layout of
those tuples is part of each shard's input fingerprint: changing it invalidates the checkpoints of unfinished packs.
"""

import json
import marshal
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardio.errors import StorageError
from shardio.format.rows import MAX_NESTING_DEPTH, Row, encode_json, hash_key
from shardio.importers.file_names import is_audio
from shardio.importers.record import Array, Audio, DerivedBlob, ErrorCode, FileRange, Media, Problem, Record, Stored
from shardio.redaction import redact_credentials

RECORD_STATS_DTYPE = np.dtype(
    [
        ("key_hash", "S16"),
        ("known_bytes", "i8"),  # The part of the sample's size in a shard that is known before decoding.
        ("estimated_bytes", "i8"),  # The size of media that have yet to be computed, cut or converted.
        ("version_hash", "u8"),  # Changes when any of the record's files does.
        ("recording_id", "u8"),  # A hash of the files that the record is a segment of, or 0.
        ("is_bad", "?"),
    ]
)

RecordIds = NDArray[np.int64]
"""Positions of records in the spill file."""
OriginTuple = tuple[Any, ...]
"""`(path, offset, size)` for a `FileRange`, or `(path or "", operation, arguments as JSON)` for a `DerivedBlob`."""
SelectionTuple = tuple[Any, ...]
"""`(offset, duration, in_frames, channels)` for an `Audio`, `(entry,)` for a `Stored`, or `()` for an `Array`."""
MediaTuple = tuple[str, OriginTuple, SelectionTuple]
"""`(name, origin, selection)`."""
RecordTuple = tuple[str, int, str, list[MediaTuple], Any]
"""`(source, line, key, media, fields)`."""

# Larger blocks are written slightly faster, but each record of a shuffled shard requires loading its entire block.
_RECORDS_PER_BLOCK = 16
_KEY_HASH_BYTES = RECORD_STATS_DTYPE["key_hash"].itemsize


class RecordLocations(NamedTuple):
    """The positions of some records in the spill file `path`. Each array has one item per record."""

    path: Path
    block_starts: NDArray[np.int64]
    block_ends: NDArray[np.int64]
    indices_in_block: NDArray[np.int64]
    key_suffixes: dict[int, str]
    """By index in the arrays."""

    def read_records(self) -> list[RecordTuple]:
        """Return the records in order, loading each block once."""
        records: list[Any] = [None] * len(self.block_starts)
        columns = (self.block_starts.tolist(), self.block_ends.tolist(), self.indices_in_block.tolist())
        locations = sorted(zip(*columns, range(len(records)), strict=True))
        with open(self.path, "rb", buffering=0) as file:
            for (start, end), block_locations in groupby(locations, itemgetter(0, 1)):
                block_records = load_block(os.pread(file.fileno(), end - start, start))
                for _, _, index_in_block, index in block_locations:
                    source, line, key, media, fields = block_records[index_in_block]
                    key += self.key_suffixes.get(index, "")
                    records[index] = (source, line, key, media, serialize_deterministically(fields))
        return records


class RecordSpillFile:
    """Records in the new file `path`, and their statistics in a file beside it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = open(path, "xb", buffering=2**20)  # noqa: SIM115
        self._block_offsets = array("q", [0])
        self._block_first_ids = array("q", [0])
        self._stats_file = open(path.with_suffix(".stats"), "xb+")  # noqa: SIM115
        self._key_suffixes: dict[int, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self._stats_file.close()

    @cached_property
    def stats(self) -> NDArray[Any]:
        """One `RECORD_STATS_DTYPE` item per record. Access it only after the last `append_stats`."""
        if not self._stats_file.tell():
            return np.empty(0, RECORD_STATS_DTYPE)
        return np.asarray(np.memmap(self._stats_file, RECORD_STATS_DTYPE, "r"))

    def append_stats(self, stats: NDArray[Any]) -> None:
        """Add the statistics of the next records, in the order in which those were written."""
        with _translate_write_errors():
            self._stats_file.write(stats.tobytes())
            self._stats_file.flush()

    def write_records(self, records: Iterable[Record | Problem], problems: list[Problem]) -> Iterator[bytes]:
        """Write `records` lazily, yielding each serialized block. Bad rows are appended to `problems` instead."""
        record_tuples = _to_tuples(records, problems)
        while block_records := list(islice(record_tuples, _RECORDS_PER_BLOCK)):
            try:
                block = marshal.dumps(block_records)
            except ValueError:
                block_records = list(_drop_unserializable(block_records, problems))
                block = marshal.dumps(block_records)
            with _translate_write_errors():
                self._file.write(block)
            self._block_offsets.append(self._block_offsets[-1] + len(block))
            self._block_first_ids.append(self._block_first_ids[-1] + len(block_records))
            yield block

    def read_records(self, record_ids: RecordIds) -> list[RecordTuple]:
        """Return the records in the order of `record_ids`. Their fields stay serialized: see `load_fields`."""
        return self.locate_records(record_ids).read_records()

    def locate_records(self, record_ids: RecordIds) -> RecordLocations:
        """Return what another process needs to read these records."""
        self._file.flush()
        block_offsets = np.frombuffer(self._block_offsets, np.int64)
        block_first_ids = np.frombuffer(self._block_first_ids, np.int64)
        block_indices = block_first_ids.searchsorted(record_ids, "right") - 1
        key_suffixes = {}
        if self._key_suffixes:
            key_suffixes = dict(enumerate(self._key_suffixes.get(record_id, "") for record_id in record_ids.tolist()))
        return RecordLocations(
            path=self._path,
            block_starts=block_offsets[block_indices],
            block_ends=block_offsets[block_indices + 1],
            indices_in_block=record_ids - block_first_ids[block_indices],
            key_suffixes=key_suffixes,
        )

    def deduplicate_keys(self, existing_keys: Iterable[str]) -> tuple[RecordIds, list[Problem]]:
        """Return the ids of the valid records with unique keys, and a problem for each duplicate.

        Different rows over the same audio are not duplicates if their key was generated from its path. The second
        gets the key suffix `#2`, and so on.

        `existing_keys` are the keys of the corpus that is being appended to.
        """
        valid_ids = np.flatnonzero(~self.stats["is_bad"])
        key_hashes = bytearray()
        for key in existing_keys:
            key_hashes += hash_key(key)
        existing_count = len(key_hashes) // _KEY_HASH_BYTES
        key_hashes += self.stats["key_hash"][valid_ids].data

        # Fast path: sorting 64-bit prefixes as integers is many times faster than sorting byte strings.
        prefixes = np.sort(np.frombuffer(key_hashes, "u8")[::2])
        if (prefixes[1:] != prefixes[:-1]).all():
            return valid_ids, []

        hashes = np.frombuffer(key_hashes, RECORD_STATS_DTYPE["key_hash"])
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        # For each valid record, the index in `valid_ids` of the first one with its key. Negative for an existing key.
        original_indices = first_indices[inverse[existing_count:]] - existing_count
        is_first = original_indices == np.arange(len(valid_ids))
        problems = []
        variants_by_index: dict[int, set[int]] = defaultdict(set)
        for position in np.flatnonzero(~is_first).tolist():
            record_id = int(valid_ids[position])
            index = int(original_indices[position])
            original_id = int(valid_ids[index]) if index >= 0 else None
            if original_id is not None and self._add_variant(record_id, original_id, variants_by_index[index]):
                is_first[position] = True
            else:
                problems.append(self._create_duplicate_problem(record_id, original_id))
        return valid_ids[is_first], problems

    def _add_variant(self, record_id: int, original_id: int, content_hashes: set[int]) -> bool:
        """Give a record a key suffix if it is a new row over the audio of `original_id`, and return whether it is."""
        record, original = self.read_records(np.array([record_id, original_id]))
        content_hashes.add(hash(serialize_deterministically(original[3:])))
        content_hash = hash(serialize_deterministically(record[3:]))
        if content_hash in content_hashes or not _has_generated_key(record):
            return False
        content_hashes.add(content_hash)
        self._key_suffixes[record_id] = f"#{len(content_hashes)}"
        return True

    def _create_duplicate_problem(self, record_id: int, original_id: int | None) -> Problem:
        if original_id is None:
            [record] = map(to_record, self.read_records(np.array([record_id])))
            location = "in the corpus"
        else:
            record, original = map(to_record, self.read_records(np.array([record_id, original_id])))
            location = f"at {original.source}:{original.line}".removesuffix(":0")
        path = next((reference.origin.path for reference in record.media.values()), None)
        cause = f"duplicate key {record.key!r}: it is already {location}"
        return Problem(record.source, record.line, path and redact_credentials(path), cause, ErrorCode.DUPLICATE_KEY)


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"{error.strerror}. Set TMPDIR to a directory with free space"
        raise StorageError(reason, url=tempfile.gettempdir()) from None


def load_block(block: bytes) -> list[RecordTuple]:
    """Deserialize a block that `RecordSpillFile.write_records` yielded."""
    return marshal.loads(block)  # type: ignore[no-any-return]


def load_fields(record: RecordTuple) -> Row:
    """Deserialize the fields of a record that `RecordSpillFile.read_records` returned."""
    return marshal.loads(record[-1])  # type: ignore[no-any-return]


def serialize_deterministically(value: Any) -> bytes:
    """Serialize `value` with `marshal` version 2. The output of later versions depends on object identity."""
    return marshal.dumps(value, 2)


def is_stored(selection: SelectionTuple) -> bool:
    """Return whether `selection` is that of a `Stored`."""
    return len(selection) == 1


def to_record(record: RecordTuple) -> Record:
    """Convert a tuple to a `Record` without its fields, which take several times more memory when deserialized."""
    source, line, key, media_tuples, _ = record
    media: dict[str, Media] = {}
    for name, origin_tuple, selection in media_tuples:
        if is_stored(selection):
            media[name] = Stored(FileRange(*origin_tuple), *selection)
            continue
        origin: FileRange | DerivedBlob
        if isinstance(origin_tuple[1], str):
            path, operation, arguments = origin_tuple
            origin = DerivedBlob(operation, json.loads(arguments), path or None)
        else:
            origin = FileRange(*origin_tuple)
        media[name] = Audio(origin, *selection) if selection else Array(origin)
    return Record(source, line, key, media, {})


def _has_generated_key(record: RecordTuple) -> bool:
    """Return whether the key of `record` is the path in its audio field, with any prefix and `@offset`."""
    _, _, key, media, _ = record
    if any(is_stored(selection) for _, _, selection in media):
        return False  # A corpus's keys are final.
    values = load_fields(record).values()
    paths = ("+".join(map(str, value)) if isinstance(value, list) else value for value in values)
    key_forms = (key, key.rpartition("@")[0])
    return bool(media) and any(
        isinstance(path, str) and is_audio(path) and form.endswith(path) for path in paths for form in key_forms
    )


def _to_tuples(records: Iterable[Record | Problem], problems: list[Problem]) -> Iterator[RecordTuple]:
    for record in records:
        if isinstance(record, Problem):
            problems.append(record)
            continue
        source, line, key, media, fields = record
        media_tuples: list[MediaTuple] = []
        for name, reference in media.items():
            # Slicing a named tuple gives a plain tuple, which `marshal` requires.
            origin = reference[0]
            if isinstance(origin, FileRange):
                origin_tuple: OriginTuple = origin[:]
            else:
                origin_tuple = (origin.path or "", origin.operation, encode_json(origin.arguments).decode())
            media_tuples.append((name, origin_tuple, reference[1:]))
        yield source, line, key, media_tuples, fields


def _drop_unserializable(records: list[RecordTuple], problems: list[Problem]) -> Iterator[RecordTuple]:
    for record in records:
        try:
            marshal.dumps([record])
        except ValueError:
            source, line, *_ = record
            cause = f"the fields are not JSON values, or are nested more than {MAX_NESTING_DEPTH} levels deep"
            problems.append(Problem(source, line, None, cause))
        else:
            yield record
