"""`shardio annotate` with arrays and audio."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardio
from tests.support.cli import invoke_cli
from tests.support.corpora import encode_audio_file, get_expected_pcm

CODES = {"utt-0": np.arange(6, dtype=np.int16).reshape(3, 2), "utt-2": np.full((1, 2), 7, np.int16)}
AUDIO_FILES = {key: encode_audio_file(get_expected_pcm(key), "FLAC", sample_rate=8000) for key in CODES}


@pytest.fixture
def corpus_with_inputs(small_corpus):
    """Write `CODES` and `AUDIO_FILES` in each input format to `in/`. `utt-1` has neither."""
    Path("in/files").mkdir(parents=True)
    Path("in/files/README.md").write_text("not a sample")
    for key, codes in CODES.items():
        np.save(f"in/files/{key}.npy", codes)
        Path(f"in/files/{key}.flac").write_bytes(AUDIO_FILES[key])
    np.savez_compressed("in/codes.npz", **CODES)
    rows = [f"{key},files/{key}.npy,files/{key}.flac" for key in CODES]
    Path("in/paths.csv").write_text("\n".join(["key,codes,clean", *rows, "utt-1,,"]))
    Path("in/lists.jsonl").write_text("\n".join(json.dumps({"id": key, "codes": CODES[key].tolist()}) for key in CODES))
    columns = {
        "key": [*CODES, "utt-1"],
        "codes": pa.array([*(codes.tolist() for codes in CODES.values()), None], pa.list_(pa.list_(pa.int16()))),
        "clean": [*({"bytes": data, "path": "x.flac"} for data in AUDIO_FILES.values()), None],
        "ragged": [[[1], [2, 3]]] * 3,
    }
    pq.write_table(pa.table(columns), "in/table.parquet", row_group_size=2)
    return small_corpus


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("codes.npz", "codes"),
        ("files", "codes:array"),
        ("paths.csv", "codes:array"),
        ("lists.jsonl", "codes:array-int16"),
        ("table.parquet", "codes:array"),
    ],
)
def test_arrays_are_read_from_each_format(corpus_with_inputs, path, field):
    invoke_cli("annotate", corpus_with_inputs, f"in/{path}", "--field", field)
    arrays = {sample["key"]: sample["codes"] for sample in shardio.Corpus(corpus_with_inputs) if "codes" in sample}
    assert arrays.keys() == CODES.keys()
    for key, array in arrays.items():
        np.testing.assert_array_equal(array, CODES[key], strict=True)


@pytest.mark.parametrize("path", ["files", "paths.csv", "table.parquet"])
def test_audio_is_read_from_each_format(corpus_with_inputs, path):
    invoke_cli("annotate", corpus_with_inputs, f"in/{path}", "--field", "clean:audio")
    sample = shardio.Corpus(corpus_with_inputs)["utt-2"]
    assert sample["clean_sample_rate"] == 8000
    assert (sample["clean"] * 2**15 == get_expected_pcm("utt-2")).all()


def test_text_is_parsed_as_an_array_and_unmarked_lists_stay_json(corpus_with_inputs):
    Path("km").write_text("utt-0 5 5 17\nutt-1 [ 1 2 ]\nutt-2 [3, 4]\n")
    invoke_cli("annotate", corpus_with_inputs, "km", "--field", "km:array-uint8")
    invoke_cli("annotate", corpus_with_inputs, "in/table.parquet", "--field", "ragged")
    samples = list(shardio.Corpus(corpus_with_inputs))
    assert [sample["km"].tobytes() for sample in samples] == [b"\5\5\21", b"\1\2", b"\3\4"]
    assert samples[0]["ragged"] == [[1], [2, 3]]


@pytest.mark.parametrize(
    ("path", "text", "field", "message"),
    [
        ("in/codes.npz", None, "n:int", "pass one --field NAME for its arrays"),
        ("in/codes.npz", None, "x:audio", "has no sample rates"),
        ("in/files", None, "x", "'x' is a 2-D array of int16 in sample 'utt-0', but audio in sample 'utt-0'"),
        ("in/table.parquet", None, "ragged:array", "table.parquet:1: expected .* rows of equal length"),
        ("in/table.parquet", None, "codes:audio", "expected the path or the bytes of an audio file"),
        ("a.npz", "text", "x", "a.npz: File is not a zip file"),
        ("a.parquet", "text", "x", "a.parquet: .*Nothing was changed"),
        ("km", "utt-0 5 300", "x:array-int8", "km:1: the value 300 cannot be stored as int8"),
        ("km", "utt-0 0.5", "x:array-int8", "the value 0.5 cannot be stored as int8"),
        ("km", "utt-0 1e9", "x:array-float16", "cannot be stored as float16"),
        ("km", "utt-0 five", "x:array", "expected the path of a .npy file"),
        ("wav.scp", "utt-0 missing.wav", "x:audio", "wav.scp:1: .*missing.wav: no such file"),
    ],
)
def test_invalid_media_is_reported_with_its_location(corpus_with_inputs, path, text, field, message):
    if text:
        Path(path).write_text(text)
    with pytest.raises(shardio.ShardioError, match=message):
        invoke_cli("annotate", corpus_with_inputs, path, "--field", field)
