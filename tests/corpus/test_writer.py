"""`Writer`: compatibility of its shards, sample validation, and the create, overwrite and append modes."""

import io
import json
import math
import pickle
import re
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import soundfile
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from shardio import Audio, BadSampleError, CorpusError, Dataset, Writer
from shardio.format.rows import add_checksum, encode_json
from tests.support.corpora import (
    SAMPLE_RATE,
    encode_audio_file,
    generate_keys,
    get_expected_pcm,
    read_directory,
    read_samples_by_key,
    run_cli,
    write_corpus,
)
from tests.support.invariants import assert_audio_matches_source, get_non_repeat_keys

WAV_BYTES = encode_audio_file(np.arange(100, dtype=np.int16))


def test_tar_and_webdataset_read_the_shards(corpus, tmp_path):
    shard_paths = sorted(map(str, corpus.glob("*.tar")))
    assert len(shard_paths) > 3
    assert all(Path(shard).stat().st_size <= 200_000 for shard in shard_paths)
    samples = list(webdataset.WebDataset(shard_paths, shardshuffle=False))
    assert [json.loads(sample["json"])["key"] for sample in samples] == generate_keys(120)
    for shard in shard_paths:
        assert subprocess.run(["tar", "xf", shard, "-C", tmp_path], check=True, capture_output=True).stderr == b""
    for sample, key in zip(samples, generate_keys(120), strict=True):
        assert (tmp_path / f"{sample['__key__']}.flac").read_bytes() == sample["flac"]
        assert np.array_equal(soundfile.read(io.BytesIO(sample["flac"]), dtype="int16")[0], get_expected_pcm(key))


def test_hugging_face_datasets_reads_the_shards(corpus, tmp_path):
    import datasets

    shard_paths = sorted(map(str, corpus.glob("*.tar")))
    options = {"data_files": shard_paths, "split": "train", "cache_dir": tmp_path}
    features = datasets.load_dataset("webdataset", streaming=True, **options).features
    assert isinstance(features["flac"], datasets.Audio)
    features["flac"] = datasets.Value("binary")  # Its audio type needs torchcodec and a system FFmpeg.
    samples = list(datasets.load_dataset("webdataset", features=features, **options))
    assert [sample["json"]["text"] for sample in samples] == [f"text of {key}" for key in generate_keys(120)]
    assert all(sample["flac"].startswith(b"fLaC") for sample in samples)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=5,
)


@settings(max_examples=25)
@given(st.dictionaries(st.text(), st.dictionaries(st.sampled_from(["a", "self", "ü b"]), JSON_VALUES), max_size=6))
def test_arbitrary_keys_and_json_values_round_trip(tmp_path_factory, samples):
    samples |= {key: {} for key in ["", "../../a.b/c", "\0\n\r\u2028", "\udcff", "k" * 5000]}
    directory = tmp_path_factory.mktemp("keys")
    with Writer(directory, shard_size="8kB") as writer:
        for key, fields in samples.items():
            writer.write(key, WAV_BYTES, **fields)
    loaded_samples = read_samples_by_key(directory)
    assert list(loaded_samples) == list(samples)
    field_names = {name for fields in samples.values() for name in fields}
    for key, fields in samples.items():
        assert all(repr(loaded_samples[key][name]) == repr(fields.get(name)) for name in field_names)
    for shard in directory.glob("*.tar"):
        with tarfile.open(shard) as tar:
            assert all(re.fullmatch(r"\d+-\d+\.(wav|json)", name) for name in tar.getnames())


def test_numpy_scalars_paths_and_nan_are_valid_field_values(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write("a", WAV_BYTES, count=np.int64(3), source=Path("x/y"), score=math.nan)
    sample = read_samples_by_key(tmp_path)["a"]
    assert sample["count"] == 3
    assert sample["source"] == "x/y"
    assert math.isnan(sample["score"])


@pytest.mark.parametrize(
    ("key", "audio", "fields", "message"),
    [
        ("good", WAV_BYTES, {}, "'good': an earlier sample has the same key"),
        ("b", "absent.wav", {}, r"'b' \(absent.wav\): no such file"),
        ("b", b"", {}, "empty"),
        ("b", b"<html>", {}, "not audio"),
        ("b", WAV_BYTES, {"audio_lens": 1}, "the field name 'audio_lens' is reserved. Rename it"),
        ("b", WAV_BYTES, {"value": object()}, "not JSON"),
        ("b", WAV_BYTES, {"deep": json.loads("[" * 100 + "]" * 100)}, "nested more than 64 deep"),
        ("b", WAV_BYTES, {"sample_rate": 8000}, "the file has 16000 Hz"),
        ("b", np.zeros(9), {}, "requires an integer sample_rate"),
        ("b", np.zeros(9, np.int32), {"sample_rate": SAMPLE_RATE}, "int16 or float"),
        ("b", np.zeros(0), {"sample_rate": SAMPLE_RATE}, "must have frames"),
        (7, WAV_BYTES, {}, "must be a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_sample_raises_and_the_writer_remains_usable(tmp_path, key, audio, fields, message):
    with Writer(tmp_path) as writer:
        writer.write("good", WAV_BYTES)
        with pytest.raises(BadSampleError, match=message):
            writer.write(key, audio, **fields)
        writer.write("b", WAV_BYTES)
    assert list(read_samples_by_key(tmp_path)) == ["good", "b"]


def test_empty_corpus_raises(tmp_path):
    with pytest.raises(CorpusError, match="no usable samples"):
        write_corpus(tmp_path, 0)


def write_until_interrupted(dest, **options):
    with suppress(KeyboardInterrupt), Writer(dest, shard_size="1kB", **options) as writer:
        for index in range(20):
            writer.write(f"uncommitted-{index}", WAV_BYTES)
        raise KeyboardInterrupt
    with pytest.raises(CorpusError, match="aborted"):
        writer.close()


def test_unfinished_corpus_cannot_be_opened_and_a_rerun_deletes_its_files(tmp_path, corpus):
    write_until_interrupted(tmp_path)
    with pytest.raises(CorpusError, match="unfinished"):
        Dataset(tmp_path, batch_size=1)
    assert "unfinished" in run_cli("index", tmp_path, expected_status=1).stderr
    assert read_directory(write_corpus(tmp_path, 120)) == read_directory(corpus)


def test_existing_files_require_overwrite(corpus_copy):
    original_files = read_directory(corpus_copy)
    with pytest.raises(CorpusError, match="already"):
        Writer(corpus_copy)
    (corpus_copy / "shardio.json").unlink()
    with pytest.raises(CorpusError, match=r"contains shards but no shardio\.json"):
        Writer(corpus_copy)
    assert read_directory(corpus_copy).items() < original_files.items()
    assert len(read_directory(corpus_copy)) == len(original_files) - 1


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_interrupted_write_leaves_the_corpus_intact(corpus_copy, mode):
    original_files = read_directory(corpus_copy)
    write_until_interrupted(corpus_copy, **{mode: True})
    assert read_directory(corpus_copy) == original_files
    assert list(read_samples_by_key(corpus_copy)) == generate_keys(120)


def test_overwrite_deletes_only_the_files_of_the_old_corpus(corpus_copy):
    (corpus_copy / "notes.txt").write_text("unrelated")
    write_corpus(corpus_copy, 3, start=500, overwrite=True)
    assert list(read_samples_by_key(corpus_copy)) == generate_keys(3, 500)
    assert len(list(corpus_copy.glob("*.tar"))) == 1
    assert len(list(corpus_copy.glob("index/*"))) == 4
    assert (corpus_copy / "notes.txt").exists()


def test_open_readers_keep_their_version_during_an_append(corpus_copy):
    dataset = Dataset(corpus_copy, batch_size=8)
    pickled_dataset = pickle.dumps(dataset)
    batches = iter(dataset)
    first_batch = next(batches)
    write_corpus(corpus_copy, 30, start=120, append=True)
    assert sorted(get_non_repeat_keys([first_batch, *batches])) == sorted(generate_keys(120))
    assert sorted(get_non_repeat_keys(pickle.loads(pickled_dataset))) == sorted(generate_keys(120))
    assert list(read_samples_by_key(corpus_copy)) == generate_keys(150)
    assert_audio_matches_source(Dataset(corpus_copy, batch_size=8))
    with pytest.raises(BadSampleError, match="same key"):
        write_corpus(corpus_copy, 1, start=7, append=True)


def test_append_with_a_different_sample_rate(corpus_copy):
    with Writer(corpus_copy, append=True) as writer:
        writer.write("8-khz", np.zeros(800, np.int16), sample_rate=8000)
    samples = read_samples_by_key(corpus_copy, sample_rate=SAMPLE_RATE)
    assert len(samples["8-khz"]["audio"]) == 1600
    assert len(samples["utt-0"]["audio"]) == len(get_expected_pcm("utt-0"))


def test_key_and_audio_can_be_keywords(tmp_path):
    pcm = get_expected_pcm("utt-0")
    with Writer(tmp_path / "positional") as writer:
        writer.write("file", WAV_BYTES)
        writer.write("array", pcm, sample_rate=SAMPLE_RATE)
        writer.write("wrapped", pcm, sample_rate=SAMPLE_RATE)
    with Writer(tmp_path / "keywords") as writer:
        writer.write("file", audio=WAV_BYTES)
        writer.write(key="array", audio=pcm, sample_rate=SAMPLE_RATE)
        writer.write("wrapped", audio=Audio(pcm, SAMPLE_RATE))
    assert read_directory(tmp_path / "keywords") == read_directory(tmp_path / "positional")


def test_newer_format_version_raises_with_an_upgrade_hint(corpus_copy):
    manifest = json.loads((corpus_copy / "shardio.json").read_text())
    del manifest["_xxh3"]
    (corpus_copy / "shardio.json").write_bytes(encode_json(add_checksum({**manifest, "version": 3})))
    with pytest.raises(CorpusError, match=r"format version 3.*Upgrade shardio"):
        Dataset(corpus_copy, batch_size=1)
