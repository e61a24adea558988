"""The keys of every `--json` report, nested ones included. Scripts read them, so none changes after its release."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from typer.main import get_command

import shardio
from shardio.cli import app, main
from tests.support.cli import get_json_report
from tests.support.corpora import SAMPLE_RATE, flip_bit, write_jsonl


def build_key_tree(*scalar_keys, **subtrees):
    return dict.fromkeys(scalar_keys) | subtrees


def extract_key_tree(value):
    """Return the nested keys of a JSON value. A scalar becomes None, and a list the tree that all of its items have."""
    if isinstance(value, dict):
        return {key: extract_key_tree(item) for key, item in value.items()}
    if not isinstance(value, list) or not value:
        return None
    first_tree, *other_trees = map(extract_key_tree, value)
    assert all(tree == first_tree for tree in other_trees)
    return first_tree


RANGE_KEYS = build_key_tree("min", "mean", "max")
SAMPLE_HISTOGRAM_KEYS = build_key_tree("from", "to", "samples")
BATCH_DISTRIBUTION_KEYS = RANGE_KEYS | {"histogram": build_key_tree("from", "to", "batches")}
PACK_KEYS = build_key_tree("status", "samples", "shards", "size", "segments", "reused_shards", "bad_rows")
CORPUS_KEYS = build_key_tree("id", "revision", "shards", "bytes")
AUDIO_KEYS = build_key_tree(
    "samples",
    "hours",
    duration=RANGE_KEYS,
    histogram=SAMPLE_HISTOGRAM_KEYS,
    codecs=build_key_tree("flac"),
    sample_rates=build_key_tree("16000"),
    channels=build_key_tree("1"),
)
EXTERNAL_AUDIO_KEYS = AUDIO_KEYS | {"codecs": build_key_tree("wav"), "elsewhere": build_key_tree("file")}
ARRAY_KEYS = build_key_tree(
    "samples",
    frames=RANGE_KEYS,
    histogram=SAMPLE_HISTOGRAM_KEYS,
    dtypes=build_key_tree("float16"),
    axes=build_key_tree("2"),
)
INFO_KEYS = {
    **CORPUS_KEYS,
    **AUDIO_KEYS,
    "fields": build_key_tree("text"),
    "media": {"audio": AUDIO_KEYS, "features": ARRAY_KEYS},
}
EXTERNAL_INFO_KEYS = {
    **CORPUS_KEYS,
    **EXTERNAL_AUDIO_KEYS,
    "fields": build_key_tree("audio_filepath"),
    "media": {"audio": EXTERNAL_AUDIO_KEYS},
}
PLAN_KEYS = build_key_tree(
    *("world_size", "steps", "samples", "hours", "repeats", "estimated_from_samples", "rank_hours", "rank_idle"),
    batch_size=BATCH_DISTRIBUTION_KEYS,
    budget_use=BATCH_DISTRIBUTION_KEYS,
    padding=build_key_tree("audio"),
    sources=build_key_tree("source", "samples", "hours", "passes", "share_of_samples", "share_of_hours"),
    removed=build_key_tree("filter", "samples", "hours"),
)
BENCH_KEYS = build_key_tree(
    *("audio_seconds_per_second", "first_batch_seconds", "cores", "cores_used", "epochs_finished"),
    *("bottleneck", "advice"),
    stage_seconds=build_key_tree("read", "decode", "transform", "collate", "transfer"),
    stats=build_key_tree(
        *("batches", "samples", "repeats", "skipped_samples", "cache_hits", "cache_misses", "retries"),
        *("audio_seconds", "padded_seconds", "elapsed_seconds", "wait_seconds"),
        *("read_seconds", "decode_seconds", "transform_seconds", "collate_seconds", "transfer_seconds"),
    ),
)
PART_KEYS = build_key_tree("corpus", "samples", "hours", "groups", "share")
KEYS_BY_COMMAND = {
    "pack valid.jsonl out -j1": PACK_KEYS,
    "pack invalid.jsonl out -j1 --skip-bad": PACK_KEYS,
    "pack valid.jsonl out -j1 --part 0/2": PACK_KEYS,
    "index valid.jsonl out -j1": PACK_KEYS,
    "index corpus -j1": build_key_tree("corpus", "samples", "shards"),
    "info corpus": INFO_KEYS,
    "annotate corpus annotations.jsonl --skip-unknown": build_key_tree(
        "changed", "removed_files", "unknown", "repeated", "unannotated"
    ),
    "extract corpus out": build_key_tree("manifest", "samples", "pack"),
    "export corpus out --format nemo --exclude features": build_key_tree("files", "samples", "pack"),
    "split corpus out --into train=75,dev=25 -j1": dict.fromkeys(["train", "dev"], PART_KEYS),
    "delete corpus --key utt-0": build_key_tree(
        *("deleted", "remaining", "examples", "rewritten_shards", "removed_files"),
        *("unknown_keys", "external_files", "shared_keys"),
    ),
    f"map corpus {__name__}:count_words --batch-size 4": build_key_tree(
        "name", "selected", "computed", "skipped", "published"
    ),
    "verify corpus": build_key_tree("ok", "damage"),
    "bins corpus -n2": {"buckets": build_key_tree("bins")},
    "bins corpus -n2 --set buckets.bins=[1] --set buckets.batch_sizes=[2]": {
        "buckets": build_key_tree("bins", "batch_sizes")
    },
    "plan corpus --batch-size 2 --world-size 2 --max-duration 0.7": PLAN_KEYS,
    "bench corpus --batch-size 2 --seconds 0": BENCH_KEYS,
}


def count_words(batch):
    return {"word_count": [len(text.split()) for text in batch["text"]]}


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """Write the inputs of the commands to a new working directory."""
    monkeypatch.chdir(tmp_path)
    with shardio.Writer("corpus") as writer:
        for index in range(8):
            audio = np.zeros(1600 * (index + 1), np.int16)
            features = np.ones((index + 1, 2), np.float16)
            writer.write(f"utt-{index}", audio, sample_rate=SAMPLE_RATE, text="a b", features=features)
    soundfile.write("a.wav", np.zeros(1600), SAMPLE_RATE)
    valid_row = {"key": "a", "audio_filepath": "a.wav"}
    write_jsonl(Path("valid.jsonl"), [valid_row])
    write_jsonl(Path("invalid.jsonl"), [valid_row, {"key": "b", "audio_filepath": "absent.wav"}])
    write_jsonl(Path("annotations.jsonl"), [{"key": "utt-0", "text": "x"}, {"key": "absent", "text": "x"}])


@pytest.mark.parametrize("command", KEYS_BY_COMMAND)
def test_report_keys(command):
    assert extract_key_tree(get_json_report(*command.split())) == KEYS_BY_COMMAND[command]


def test_pack_report_keys_when_bad_rows_prevent_the_commit(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["shardio", "pack", "invalid.jsonl", "out", "-j1", "--json"])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert extract_key_tree(json.loads(capsys.readouterr().out)) == PACK_KEYS


def test_info_report_keys_for_external_audio():
    get_json_report("index", "valid.jsonl", "out", "-j1")
    assert extract_key_tree(get_json_report("info", "out")) == EXTERNAL_INFO_KEYS


def test_verify_report_keys_for_a_corrupt_shard():
    [shard_path] = Path("corpus").glob("*.tar")
    flip_bit(shard_path, 520)
    report = get_json_report("verify", "corpus", expected_status=1)
    assert extract_key_tree(report) == build_key_tree("ok", damage=build_key_tree("url", "key", "cause"))


def test_every_subcommand_with_a_json_option_is_covered():
    subcommands = {
        name
        for name, command in get_command(app).commands.items()
        if any("--json" in parameter.opts for parameter in command.params)
    }
    assert subcommands == {command.split()[0] for command in KEYS_BY_COMMAND}
