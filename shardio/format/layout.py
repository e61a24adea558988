"""The names of a corpus's files, relative to its directory."""

import re
import secrets
from collections.abc import Iterable

MANIFEST_FILE = "shardio.json"
ANNOTATION_LOG_FILE = "shardio-annotations.json"
INDEX_DIRECTORY = "index"
SIDECAR_DIRECTORY = "sidecars"
STAGING_DIRECTORY = "staging"
BAD_SAMPLES_FILE = "bad-samples.jsonl"
TRANSACTION_DIRECTORY = "unfinished"
TRANSACTION_MARKER_FILE = f"{TRANSACTION_DIRECTORY}/draft.json"

MAX_SHARD_SAMPLES = 50_000
"""Bounds the memory that is needed to write a shard of very small samples."""

WRITER_PREFIX = f"{TRANSACTION_DIRECTORY}/writer-"
DELETION_PREFIX = f"{TRANSACTION_DIRECTORY}/deletion-"
PURGE_PREFIX = f"{TRANSACTION_DIRECTORY}/purge-"
SELECTION_PREFIX = f"{INDEX_DIRECTORY}/selection-"
"""An empty file with this prefix and a checksum records a selection that `delete` has accepted."""

TAR_PATTERN = re.compile(r"shard-(\d{6,})(?:-[0-9a-f]{6})?\.tar")
ROWS_PATTERN = re.compile(rf"{INDEX_DIRECTORY}/shard-(\d{{6,}})(?:(-[0-9a-f]{{16}})|-[0-9a-f]{{6}})?\.jsonl")
SIDECAR_PATTERN = re.compile(rf"{SIDECAR_DIRECTORY}/shard-(\d{{6,}})-[0-9a-f]{{16}}\.sidecar")
TABLE_PATTERN = re.compile(rf"{INDEX_DIRECTORY}/([a-z_]+)-([0-9a-f]{{16}})\.npy")
COLUMN_FILE_PATTERN = re.compile(rf"{INDEX_DIRECTORY}/columns-[0-9a-f]{{16}}\.bin")
COMMIT_LOCK_PATTERN = re.compile(rf"{INDEX_DIRECTORY}/turn-[0-9a-f]{{16}}-\d+")
"""A killed writer of release 0.1 may have left such a file."""
STAGING_PATTERN = re.compile(rf"{STAGING_DIRECTORY}/.+=[0-9a-f]{{16}}-\d+")
PART_PATTERN = re.compile(rf"{TRANSACTION_DIRECTORY}/part-[\w-]+")
TRANSACTION_FILE_PATTERN = re.compile(rf"{TRANSACTION_DIRECTORY}/shard-[\w-]+\.json|{PART_PATTERN.pattern}")
WRITER_PATTERN = re.compile(rf"{WRITER_PREFIX}(\w+)-(\d{{1,9}})-(\w+)-(\w+)-(\w+)")
DELETION_PATTERN = re.compile(rf"{DELETION_PREFIX}(\w+)-(\d{{1,9}})-\w+")

_REWRITTEN_NAME_PATTERN = re.compile(r"shard-\d{6,}-d([0-9a-f]{5})\.")
_FIRST_REWRITE_SUFFIX = 0xD00000


def create_shard_suffix() -> str:
    """Return a random suffix that separates the shard names of concurrent writers."""
    return f"-{secrets.randbelow(_FIRST_REWRITE_SUFFIX):06x}"


def format_rewrite_suffix(rewrite_number: int) -> str:
    """Return the suffix of the shards that one run of `delete` rewrites. Later runs have higher numbers."""
    return f"-{_FIRST_REWRITE_SUFFIX + rewrite_number:06x}"


def parse_rewrite_number(name: str) -> int:
    """Return the number in the name of a tar or rows file that `delete` has rewritten, or 0 for any other name."""
    match = _REWRITTEN_NAME_PATTERN.search(name)
    return int(match[1], 16) if match else 0


def format_tar_name(shard_id: int, suffix: str = "") -> str:
    """Return the name of a shard's tar file."""
    return f"shard-{shard_id:06}{suffix}.tar"


def format_rows_name(shard_id: int, suffix: str = "") -> str:
    """Return the name of a shard's rows file, as it is packed."""
    return f"{INDEX_DIRECTORY}/shard-{shard_id:06}{suffix}.jsonl"


def to_rows_name(tar_name: str) -> str:
    """Return the name of the rows file that was packed with the tar `tar_name`."""
    return f"{INDEX_DIRECTORY}/{tar_name.removesuffix('.tar')}.jsonl"


def format_annotated_rows_name(shard_id: int, checksum: str) -> str:
    """Return the name of a shard's annotated rows file, whose content has `checksum`."""
    return f"{INDEX_DIRECTORY}/shard-{shard_id:06}-{checksum}.jsonl"


def format_sidecar_name(shard_id: int, checksum: str) -> str:
    """Return the name of a sidecar. It does not end in `.tar`, so that not even `**/*.tar` takes it for a shard."""
    return f"{SIDECAR_DIRECTORY}/shard-{shard_id:06}-{checksum}.sidecar"


def format_table_name(kind: str, checksum: str) -> str:
    """Return the name of a table file. It is content-addressed, so a commit never overwrites a table in use."""
    return f"{INDEX_DIRECTORY}/{kind}-{checksum}.npy"


def format_column_file_name(checksum: str) -> str:
    """Return the name of a column file, which is content-addressed like a table."""
    return f"{INDEX_DIRECTORY}/columns-{checksum}.bin"


def is_table_or_column_file(name: str) -> bool:
    """Return whether `name` is that of a file that a manifest can list."""
    return bool(TABLE_PATTERN.fullmatch(name) or COLUMN_FILE_PATTERN.fullmatch(name))


def format_checkpoint_name(shard_id: int, suffix: str = "") -> str:
    """Return the name of the checkpoint that marks a shard of an uncommitted transaction as complete."""
    return f"{TRANSACTION_DIRECTORY}/shard-{shard_id:06}{suffix}.json"


def format_part_name(run_id: str, part: int | str) -> str:
    """Return the name of a file with which the parts of a distributed pack run coordinate."""
    return f"{TRANSACTION_DIRECTORY}/part-{run_id}-{part}"


def is_annotated(rows_name: str) -> bool:
    """Return whether `rows_name` is the name of an annotated rows file."""
    match = ROWS_PATTERN.fullmatch(rows_name)
    return match is not None and match[2] is not None


def parse_shard_id(name: str) -> int | None:
    """Return the shard id in the name of a tar file, rows file or sidecar, or None for any other name."""
    match = TAR_PATTERN.fullmatch(name) or ROWS_PATTERN.fullmatch(name) or SIDECAR_PATTERN.fullmatch(name)
    return int(match[1]) if match else None


def parse_shard_ids(names: Iterable[str]) -> list[int]:
    """Return the shard id of each tar file, rows file and sidecar in `names`, sorted and with duplicates."""
    return sorted(shard_id for shard_id in map(parse_shard_id, names) if shard_id is not None)
