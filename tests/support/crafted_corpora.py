"""Craft corpora with invalid content and valid checksums, to test the validation that follows the checksums."""

import io
import json
import tarfile

import numpy as np

from shardio.format.layout import ANNOTATION_LOG_FILE, MANIFEST_FILE
from shardio.format.rows import add_checksum, encode_json, parse_checksummed_json
from shardio.format.shard import add_line_checksum
from shardio.storage.ranges import compute_checksum
from tests.support.files import build_tar, encode_npy
from tests.support.mutations import EDGE_CASE_BYTES, mutate_content, mutate_json

EDGE_CASE_INTEGERS = np.array([0, 1, 2, 99, 10**5, 2**32 - 1, 2**63, 2**64 - 1], np.uint64)


def craft_invalid_files(rng, files):
    """Mutate one file of a corpus, and update every checksum that covers it.

    Args:
        rng: A `random.Random`.
        files: The content of each file of an annotated corpus, by name. Each shard must have exactly one page.

    Returns:
        The content of the files that changed, by name.
    """
    manifest = parse_checksummed_json(files[MANIFEST_FILE])
    table_files = {name: table["file"] for name, table in manifest["tables"].items()}
    shards = np.load(io.BytesIO(files[table_files["shards"]]))
    pages = np.load(io.BytesIO(files[table_files["pages"]]))
    tar_files = [name.decode() for name in shards["tar"] if name]
    rows_files = [name.decode() for name in shards["rows"]]
    # Rows files are listed twice to double their probability.
    file_groups = [
        [MANIFEST_FILE],
        [ANNOTATION_LOG_FILE],
        list(table_files.values()),
        tar_files or rows_files,
        rows_files,
        rows_files,
    ]
    name = rng.choice(rng.choice(file_groups))

    if name.endswith(".json"):
        document = mutate_json(rng, parse_checksummed_json(files[name]))
        return {name: encode_json(add_checksum(document))}
    if name in tar_files:
        return {name: mutate_tar_row(rng, files[name])}
    if name in rows_files:
        data = mutate_rows(rng, files[name])
        shard_index = rows_files.index(name)
        size_and_checksum = (len(data), compute_checksum(data))
        shards[["rows_size", "rows_xxh3"]][shard_index] = size_and_checksum
        pages[["size", "xxh3"]][shard_index] = size_and_checksum
        changed_files = {name: data, table_files["shards"]: encode_npy(shards), table_files["pages"]: encode_npy(pages)}
    else:
        changed_files = {name: mutate_table(rng, files[name])}
    update_table_checksums(manifest, changed_files)
    return changed_files | {MANIFEST_FILE: encode_json(add_checksum(manifest))}


def mutate_table(rng, data):
    """Mutate the bytes of a `.npy` table, or replace one of its values."""
    if rng.random() < 0.4:
        return mutate_content(rng, data)
    table = np.load(io.BytesIO(data))
    column = table[rng.choice(table.dtype.names)] if table.dtype.names else table
    edge_cases = EDGE_CASE_BYTES if column.dtype.kind == "S" else EDGE_CASE_INTEGERS.astype(column.dtype)
    column[rng.randrange(len(column))] = rng.choice([*column, *edge_cases])
    return encode_npy(table)


def mutate_rows(rng, data):
    """Mutate the bytes of a JSON Lines file, or the values in its rows."""
    if rng.random() < 0.2:
        return mutate_content(rng, data)
    rows = mutate_json(rng, [json.loads(line) for line in data.splitlines()])
    return b"".join(encode_json(row) + b"\n" for row in rows)


def mutate_tar_row(rng, data):
    """Mutate one row member of a tar, and update the checksum that the member embeds."""
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    member_name = rng.choice([name for name in members if name.endswith(".json")])
    line = encode_json(parse_checksummed_json(members[member_name])) + b"\n"
    members[member_name] = add_line_checksum(mutate_rows(rng, line)[:-1])
    return build_tar(members, tarfile.USTAR_FORMAT)


def update_table_checksums(manifest, changed_files):
    """Update the size and checksum that `manifest` records for each table in `changed_files`."""
    for table in manifest["tables"].values():
        if table["file"] in changed_files:
            data = changed_files[table["file"]]
            table.update(size=len(data), xxh3=compute_checksum(data))
