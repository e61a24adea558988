"""Join annotations to samples by key, in a temporary SQLite database so that neither has to fit in memory."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from types import TracebackType
from typing import Literal, NamedTuple, Self

from shardio.errors import StorageError
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row, encode_json
from shardio.format.schema import parse_json

MismatchKind = Literal["unknown", "repeated", "unannotated"]

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    PRAGMA cache_size = -200000;
    CREATE TABLE annotations (key, origin, fields);
    CREATE TABLE samples (key, shard_index, row_index);
"""


class Annotation(NamedTuple):
    """The `fields` to set on the sample with `key`. `origin` locates it in the input, such as a file and line."""

    key: str
    fields: Row
    origin: str


class Mismatch(NamedTuple):
    """A key for which the annotations and the samples do not correspond one to one.

    Attributes:
        kind: `"unknown"` if no sample has the key, `"repeated"` if two annotations set the same field of the sample,
            or `"unannotated"` if the sample has no annotation.
        key: The key.
        origin: The location of the annotations in the input, or None for an unannotated sample.
    """

    kind: MismatchKind
    key: str
    origin: str | None

    def __str__(self) -> str:
        return f"{self.key!r} ({self.origin})" if self.origin else repr(self.key)

    def to_json(self) -> dict[str, str | None]:
        """Return the object that `shardio annotate --report` writes for this mismatch."""
        return {"kind": self.kind, "key": self.key, "origin": self.origin}


class AnnotationMatcher:
    """A context manager that holds the database. Keys are stored as JSON, because SQLite requires valid UTF-8."""

    def __init__(self) -> None:
        # For an empty name, SQLite creates a file and unlinks it immediately, so not even SIGKILL leaks it.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise StorageError(f"the temporary annotation database failed: {error}. Set TMPDIR to a larger disk")

    def add_annotations(self, annotations: Iterable[Annotation]) -> int:
        """Insert all `annotations`, and return their count. Call it once."""
        records = (
            (encode_json(key), origin.encode(errors="replace"), encode_json(fields))
            for key, fields, origin in annotations
        )
        cursor = self._database.executemany("INSERT INTO annotations VALUES (?, ?, ?)", records)
        self._database.execute("CREATE INDEX annotation_keys ON annotations (key)")
        return cursor.rowcount

    def add_samples(self, rows_by_shard: Iterable[Iterable[Row]]) -> None:
        """Insert the key and position of every row of the corpus. Call it once."""
        records = (
            (encode_json(row["key"]), shard_index, row_index)
            for shard_index, rows in enumerate(rows_by_shard)
            for row_index, row in enumerate(rows)
        )
        self._database.executemany("INSERT INTO samples VALUES (?, ?, ?)", records)
        self._database.execute("CREATE INDEX sample_keys ON samples (key)")
        self._database.execute("CREATE INDEX sample_shards ON samples (shard_index)")

    def iterate_mismatches(self) -> Iterator[Mismatch]:
        """Yield the unknown keys, then the repeated keys, then the unannotated samples."""
        yield from self._iterate_unknown_keys()
        yield from self._iterate_repeated_keys()
        yield from self._iterate_unannotated_samples()

    def list_annotated_shards(self) -> list[int]:
        """Return the sorted indices of the shards that contain an annotated sample."""
        query = """
            SELECT DISTINCT shard_index FROM samples WHERE key IN (SELECT key FROM annotations) ORDER BY shard_index
        """
        return [shard_index for (shard_index,) in self._database.execute(query)]

    def read_shard_fields(self, shard_index: int) -> dict[int, Row]:
        """Return the fields to set in a shard, by row index. The last value of a repeated field takes precedence.

        The media entries to set are under `MEDIA_KEY`, if there are any.
        """
        query = """
            SELECT row_index, fields FROM samples CROSS JOIN annotations USING (key)
            WHERE shard_index = ? ORDER BY annotations.rowid
        """
        fields_by_row: dict[int, Row] = {}
        for row_index, data in self._database.execute(query, (shard_index,)):
            fields = parse_json(data)
            if earlier_fields := fields_by_row.get(row_index):
                fields = _merge_fields(earlier_fields, fields)
            fields_by_row[row_index] = fields
        return fields_by_row

    def _iterate_unknown_keys(self) -> Iterator[Mismatch]:
        query = "SELECT key, origin FROM annotations WHERE key NOT IN (SELECT key FROM samples)"
        for key, origin in self._database.execute(query):
            yield Mismatch("unknown", json.loads(key), origin.decode())

    def _iterate_repeated_keys(self) -> Iterator[Mismatch]:
        query = """
            SELECT key, origin, fields FROM annotations
            WHERE key IN (SELECT key FROM annotations GROUP BY key HAVING count(*) > 1) ORDER BY key, rowid
        """
        for key, records in groupby(self._database.execute(query), itemgetter(0)):
            origins_by_field: dict[str, bytes] = {}
            for _, origin, fields in records:
                values = json.loads(fields)
                field_names = [*values.pop(MEDIA_KEY, ()), *values]
                earlier_origins = [origins_by_field[name] for name in field_names if name in origins_by_field]
                if earlier_origins:
                    yield Mismatch("repeated", json.loads(key), f"{earlier_origins[0].decode()} and {origin.decode()}")
                origins_by_field |= dict.fromkeys(field_names, origin)

    def _iterate_unannotated_samples(self) -> Iterator[Mismatch]:
        query = "SELECT key FROM samples WHERE key NOT IN (SELECT key FROM annotations) ORDER BY rowid"
        for (key,) in self._database.execute(query):
            yield Mismatch("unannotated", json.loads(key.decode()), None)


def _merge_fields(earlier: Row, later: Row) -> Row:
    """Combine two annotations of one sample. A `later` value replaces both JSON and media with its name."""
    later_media = later.get(MEDIA_KEY, {})
    fields = {name: value for name, value in earlier.items() if name not in later_media}
    media = {name: entry for name, entry in earlier.get(MEDIA_KEY, {}).items() if name not in later}
    return fields | later | {MEDIA_KEY: media | later_media}
