"""The serialized form of a shard summary, which the checkpoints of unfinished packs contain."""

import json

from shardio.format.rows import encode_json
from shardio.format.shard_index import ShardIndexBuilder, ShardSummary

STORED_KEYS = [
    *("number", "samples", "tar", "size", "xxh3", "rows", "rows_size", "rows_xxh3"),
    *("pages", "frames", "sample_rates", "counts"),
]


def test_summary_round_trips_with_fixed_key_order():
    builder = ShardIndexBuilder(3)
    entry = {"format": "wav", "sample_rate": 8000, "channels": 1, "frames": 80}
    builder.add_row({"key": "a", "text": "b", "_media": {"audio": entry}})
    summary = builder.finish(2048, "0123456789abcdef")

    document = json.loads(encode_json(summary.to_json()))
    assert list(document) == STORED_KEYS
    assert ShardSummary.from_json(document) == summary
