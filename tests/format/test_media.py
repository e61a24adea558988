"""Samples with several audio fields, with arrays, and with text only."""

import gc
import io
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
import webdataset

from shardio import Audio, BadSampleError, Writer
from shardio.audio.arrays import encode_array, probe_array
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.corpus.operations.verify import verify_store
from shardio.storage import open_store
from tests.support.corpora import (
    SAMPLE_RATE,
    encode_audio_file,
    flip_bit,
    generate_keys,
    get_expected_pcm,
    read_directory,
    read_index_rows,
)
from tests.support.media import assert_same_media, read_corpus_media

AUDIO_NAMES = ["audio", "clean"]
MEDIA_NAMES = [*AUDIO_NAMES, "features", "tokens"]
LAYOUTS = {
    "all": [MEDIA_NAMES] * 12,
    "text": [[]] * 100,
    "mixed": [[], MEDIA_NAMES, ["features"], ["clean"], [], ["audio"], []] * 3,
}
"""For each corpus, the media names of each sample."""


def generate_media(key):
    pcm = get_expected_pcm(key)
    features = (pcm[:600].reshape(-1, 20) / 7).astype(np.float16)
    return {"audio": pcm, "clean": pcm[::2].copy(), "features": features, "tokens": pcm[:9].astype(np.int32)}


def write_samples(directory, layout):
    """Write the corpus `LAYOUTS[layout]`, and return the expected samples by key."""
    expected = {}
    with Writer(directory, shard_size="60kB") as writer:
        for key, names in zip(generate_keys(len(LAYOUTS[layout])), LAYOUTS[layout], strict=True):
            media = {name: values for name, values in generate_media(key).items() if name in names}
            waveforms = {name: media[name][:, None] / 2**15 for name in AUDIO_NAMES if name in media}
            expected[key] = {"key": key, "text": key} | media | waveforms

            audio = media.pop("audio", None)
            if "clean" in media:
                media["clean"] = Audio(media["clean"], 8000)
            writer.write(key, audio, sample_rate=SAMPLE_RATE, text=key, **media)
    return expected


def find_corruptions(directory):
    return list(verify_store(open_store(directory), 1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_media_round_trips_verifies_and_rebuilds(tmp_path, layout):
    expected = write_samples(tmp_path, layout)
    assert_same_media(read_corpus_media(tmp_path), expected)
    assert not find_corruptions(tmp_path)

    original_files = read_directory(tmp_path)
    shutil.rmtree(tmp_path / "index")
    (tmp_path / "shardio.json").unlink()
    rebuild_index(open_store(tmp_path), 1)
    assert read_directory(tmp_path) == original_files


@pytest.mark.parametrize("name", MEDIA_NAMES)
def test_verify_reports_key_of_corrupt_media(tmp_path, name):
    write_samples(tmp_path, "all")
    entry = read_index_rows(tmp_path, 0)[1]["_media"][name]
    flip_bit(tmp_path / "shard-000000.tar", entry["offset"] + 130)
    assert [corruption.key for corruption in find_corruptions(tmp_path)] == ["utt-1"]


def test_verify_detects_corrupt_text_only_sample(tmp_path):
    write_samples(tmp_path, "text")
    flip_bit(tmp_path / "shard-000000.tar", 520)
    assert [corruption.url for corruption in find_corruptions(tmp_path)] == [f"{tmp_path}/shard-000000.tar"]


def test_writer_accepts_audio_paths_audio_bytes_and_tensors(tmp_path):
    pcm = get_expected_pcm("utt-0")
    soundfile.write(tmp_path / "a.flac", pcm, SAMPLE_RATE)
    with Writer(tmp_path / "corpus") as writer:
        from_path = Audio(tmp_path / "a.flac")
        from_bytes = Audio(encode_audio_file(pcm))
        writer.write("a", from_path=from_path, from_bytes=from_bytes, codes=torch.eye(3))
    sample = read_corpus_media(tmp_path / "corpus")["a"]
    assert np.array_equal(sample["from_path"][:, 0] * 2**15, pcm)
    assert np.array_equal(sample["from_bytes"], sample["from_path"])
    assert np.array_equal(sample["codes"], np.eye(3))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a/b": np.ones(2)}, "cannot name"),
        ({"x": np.ones(2), "x_lens": 1}, "'x_lens' collides with a batch key"),
        ({"x": np.array([{}], object)}, "pickle"),
        ({"x": Audio(np.ones(2))}, "x: an audio array requires an integer sample_rate"),
    ],
)
def test_writer_rejects_invalid_media_and_remains_usable(tmp_path, fields, message):
    with Writer(tmp_path) as writer:
        with pytest.raises(BadSampleError, match=message):
            writer.write("a", **fields)
        writer.write("a", text="valid")


def test_webdataset_and_hugging_face_datasets_read_shards(tmp_path):
    import datasets

    write_samples(tmp_path / "corpus", "all")
    shards = sorted(map(str, tmp_path.glob("corpus/*.tar")))
    options = {"data_files": shards, "split": "train", "cache_dir": tmp_path}
    features = datasets.load_dataset("webdataset", streaming=True, **options).features
    for member in ("flac", "clean.flac"):
        assert isinstance(features[member], datasets.Audio)
        features[member] = datasets.Value("binary")  # `datasets.Audio` requires torchcodec and a system FFmpeg.
    raw_samples = webdataset.WebDataset(shards, shardshuffle=False)
    parsed_samples = datasets.load_dataset("webdataset", features=features, **options)

    for key, raw, parsed in zip(generate_keys(12), raw_samples, parsed_samples, strict=True):
        expected = generate_media(key)
        assert json.loads(raw["json"])["key"] == parsed["json"]["key"] == key
        for name, member in (("audio", "flac"), ("clean", "clean.flac")):
            assert raw[member] == parsed[member]
            pcm, _ = soundfile.read(io.BytesIO(raw[member]), dtype="int16")
            assert np.array_equal(pcm, expected[name])
        for name in ("features", "tokens"):
            assert np.array_equal(np.load(io.BytesIO(raw[f"{name}.npy"])), expected[name])
            assert np.array_equal(parsed[f"{name}.npy"], expected[name])


def test_npy_header_parsing_is_thread_safe():
    """A garbage collection inside the parser can switch to a thread that is parsing at another stack depth."""
    data = encode_array(np.zeros((3, 2)))
    original_thresholds = gc.get_threshold()

    def probe_shapes(stack_depth):
        if stack_depth:
            return probe_shapes(stack_depth - 1)
        return {tuple(probe_array(data).shape) for _ in range(200)}

    gc.callbacks.append(lambda *_: time.sleep(1e-4))
    gc.set_threshold(10, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as executor:
            assert list(executor.map(probe_shapes, range(4))) == [{(3, 2)}] * 4
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*original_thresholds)
