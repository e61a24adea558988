"""Golden values for the JSON that writers store and that operations report. They are those of release 0.1."""

import json

import numpy as np

import shardio
from shardio.audio.arrays import encode_array, probe_array
from shardio.corpus.operations.verify import verify
from shardio.corpus.transaction import WriteTransaction
from shardio.storage import open_store
from tests.support.corpora import flip_bit, write_corpus

GOLDEN_MARKER = b'{"replaces":null,"first_shard":0,"appends":false,"_xxh3":"1b4f2a0511418393"}'
GOLDEN_CHECKPOINT = (
    b'{"source":"fingerprint","shard":{"number":0,"samples":1,"tar":"shard-000000.tar","size":3072,'
    b'"xxh3":"a42a4a02b43e46de","rows":"index/shard-000000.jsonl","rows_size":154,"rows_xxh3":"91169594ada336cf",'
    b'"pages":[[0,0,154,"91169594ada336cf"]],"frames":{"codes":[3]},"sample_rates":{"codes":[1]},'
    b'"counts":{"fields":{"text":1},"media":{"codes":{"dtypes":{"<i2":1},"axes":{"1":1},"formats":{"npy":1}}}}},'
    b'"notes":{"segments":0},"_xxh3":"ca0b152b3379d7b5"}'
)


def test_transaction_marker_and_shard_checkpoint(tmp_path):
    transaction = WriteTransaction.begin(open_store(tmp_path), "create")
    with transaction.shards.write_shard(0, "fingerprint", {"segments": 0}) as shard:
        shard.add_sample("utt-0", {"codes": probe_array(encode_array(np.arange(3, dtype=np.int16)))}, {"text": "hello"})
    assert (tmp_path / "unfinished/draft.json").read_bytes() == GOLDEN_MARKER
    assert (tmp_path / "unfinished/shard-000000.json").read_bytes() == GOLDEN_CHECKPOINT


def test_annotation_log(tmp_path):
    write_corpus(tmp_path, 2)
    shardio.annotate(tmp_path, {"utt-0": {"score": 1}})
    log = json.loads((tmp_path / "shardio-annotations.json").read_bytes())
    assert list(log) == ["rows", "unused_since", "_xxh3"]
    assert log["rows"] == [f"index/{path.name}" for path in tmp_path.glob("index/shard-000000-*.jsonl")]
    assert "index/shard-000000.jsonl" in log["unused_since"]


def test_annotation_report_and_mismatches(tmp_path):
    write_corpus(tmp_path, 2)
    mismatches = []
    annotations = {"utt-0": {"score": 1}, "utt-9": {"score": 2}}
    report = shardio.annotate(tmp_path, annotations, skip_unknown=True, on_mismatch=mismatches.append)
    expected = '{"changed": 1, "unknown": 1, "repeated": 0, "unannotated": 1, "removed_files": 0}'
    assert json.dumps(report.to_json()) == expected
    assert [json.dumps(mismatch.to_json()) for mismatch in mismatches] == [
        '{"kind": "unknown", "key": "utt-9", "origin": "annotation 2"}',
        '{"kind": "unannotated", "key": "utt-1", "origin": null}',
    ]


def test_verification_report(tmp_path):
    write_corpus(tmp_path, 2)
    assert json.dumps(verify(tmp_path).to_json()) == '{"ok": true, "damage": []}'
    shard_path = tmp_path / "shard-000000.tar"
    flip_bit(shard_path, 600)
    corruption = {"url": str(shard_path), "key": "utt-0", "cause": "does not match its checksum"}
    assert json.dumps(verify(tmp_path).to_json()) == json.dumps({"ok": False, "damage": [corruption]})
