"""Golden tests of format version 1. Existing corpora and checkpoints depend on `golden/`, so it never changes."""

import io
import json
import math
import re
import shutil
import time
from itertools import islice
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import shardio
from shardio.cli import app
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.corpus.operations.verify import verify_store
from shardio.format.manifest import Manifest
from shardio.storage import open_store
from tests.support.corpora import REPOSITORY_ROOT, read_directory
from tests.support.media_corpora import to_comparable_samples

GOLDEN = Path(__file__).parent / "golden"
SOURCES_URL = "memory://golden"
"""An index stores absolute URLs, and this one is the same on every machine."""

RAMP = (np.arange(16000, dtype=np.float32) % 200 * 100 - 10000) / 2**15
STEREO = np.stack([RAMP[:80], -RAMP[:80]])
CODES = np.arange(6, dtype="<i2").reshape(3, 2)
OUT_OF_RANGE_AUDIO = np.array([-2, 1, 0.5], np.float32)
EDGE_CASE_FIELDS = {"text": 'é語\n"\0\udcff', "nested": [{"a": None, "b": True}, 1e-07, 2**70, -math.inf]}
PACKED_SAMPLES = [
    {"key": "flac", "text": "annotated", "score": 0.5, "sample_rate": 16000, "audio": RAMP},
    {
        "key": "../a.b\udcff",
        **EDGE_CASE_FIELDS,
        "sample_rate": 8000,
        "audio": STEREO,
        "clean_sample_rate": 16000,
        "clean": RAMP,
    },
    {"key": "a full page", "text": "word " * 3300},
    {"key": "array", "codes": CODES},
    {"key": "gain", "sample_rate": 16000, "audio": OUT_OF_RANGE_AUDIO},
]
INDEXED_SAMPLES = [
    {"key": "segment", "sample_rate": 16000, "audio": RAMP[9600:11200], "codes": CODES},
    {"key": "right", "sample_rate": 8000, "audio": STEREO[1, 40:]},
    {"key": "member", "text": "from a tar", "sample_rate": 16000, "audio": RAMP[:50]},
]


@pytest.fixture(autouse=True)
def source_files():
    """Copy `golden/sources` to `SOURCES_URL`."""
    file_system = fsspec.filesystem("memory")
    file_system.pipe({f"{SOURCES_URL}/{name}": data for name, data in read_directory(GOLDEN / "sources").items()})
    yield
    file_system.rm(SOURCES_URL, recursive=True)


def write_packed_corpus(directory):
    flac_path = GOLDEN / "sources/long.flac"
    wav_path = GOLDEN / "sources/stereo.wav"
    with shardio.Writer(directory) as writer:
        writer.write("flac", flac_path, text="packed")
        writer.write("../a.b\udcff", wav_path, **EDGE_CASE_FIELDS, clean=shardio.Audio(flac_path))
    with shardio.Writer(directory, append=True, codec="wav", bit_depth=16) as writer:
        writer.write("a full page", text="word " * 3300)
        writer.write("array", codes=CODES)
        writer.write("gain", OUT_OF_RANGE_AUDIO, sample_rate=16000)
    with mock.patch.object(time, "time", return_value=1e9):
        shardio.annotate(directory, {"flac": {"text": "annotated", "score": 0.5}})


def write_indexed_corpus(directory):
    options_by_source = {"rows.jsonl": ["--array-field", "codes"], "kaldi": ["--append"], "foreign.tar": ["--append"]}
    for source, options in options_by_source.items():
        command = ["index", f"{SOURCES_URL}/{source}", str(directory), "-j1", *options]
        assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize(("name", "write_corpus"), [("packed", write_packed_corpus), ("indexed", write_indexed_corpus)])
def test_written_bytes_match_golden_corpus(tmp_path, name, write_corpus):
    write_corpus(tmp_path)
    assert read_directory(tmp_path) == read_directory(GOLDEN / name)


def test_packed_corpus_reads_verifies_and_loads():
    assert to_comparable_samples(shardio.Corpus(GOLDEN / "packed")) == to_comparable_samples(PACKED_SAMPLES)
    assert not list(verify_store(open_store(GOLDEN / "packed"), 1))

    fields = shardio.Fields(["audio"])
    [batch] = shardio.Dataset(GOLDEN / "packed", batch_size=5, sample_rate=16000, shuffle=False, fields=fields)
    lengths = dict(zip(batch["key"], batch["audio_lens"].tolist(), strict=True))
    keys = [sample["key"] for sample in PACKED_SAMPLES]
    assert lengths == dict(zip(keys, [16000, 160, 0, 0, 3], strict=True))


def test_index_of_external_files_reads_and_verifies():
    samples = to_comparable_samples(shardio.Corpus(GOLDEN / "indexed"))
    for sample, expected in zip(samples, to_comparable_samples(INDEXED_SAMPLES), strict=True):
        assert {name: sample[name] for name in expected} == expected
    assert not list(verify_store(open_store(GOLDEN / "indexed"), 1))


def test_index_is_rebuilt_from_tars_and_annotations(tmp_path):
    corpus = shutil.copytree(GOLDEN / "packed", tmp_path / "corpus")
    for path in [corpus / "shardio.json", *corpus.glob("index/*.npy"), *corpus.glob("index/shard-??????.jsonl")]:
        path.unlink()
    assert rebuild_index(open_store(corpus), 1) == Manifest.read(open_store(GOLDEN / "packed"))


def decode_with_soundfile(data, entry):
    """Decode a media entry as docs/format.md specifies, without shardio."""
    if entry["format"] == "npy":
        return np.load(io.BytesIO(data))
    start = entry.get("start", 0)
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        file.seekable = lambda: False  # A segment of a FLAC file does not declare its length.
        waveform = file.read(start + entry["frames"], "float32", always_2d=True)
    waveform = waveform[start:, entry.get("select", slice(None))] * entry.get("gain", 1)
    return waveform.T.squeeze()


def test_reference_reader_in_docs_reads_golden_corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "memory:").mkdir()  # This makes the index's URLs valid relative paths.
    shutil.copytree(GOLDEN / "sources", SOURCES_URL)
    shutil.copytree(GOLDEN / "indexed", "corpus")
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/format.md").read_text(), re.DOTALL):
        exec(code, namespace)
    assert sorted(namespace["table"]["key"]) == sorted(sample["key"] for sample in INDEXED_SAMPLES)

    read_sample = namespace["read_sample"]
    for corpus_name, expected_samples in (("packed", PACKED_SAMPLES), ("indexed", INDEXED_SAMPLES)):
        for row_id, expected in enumerate(expected_samples):
            row, files = read_sample(GOLDEN / corpus_name, row_id)
            sample = row | {name: decode_with_soundfile(files[name], entry) for name, entry in row["_media"].items()}
            for name in expected.keys() - {"sample_rate", "clean_sample_rate"}:
                np.testing.assert_equal(sample[name], expected[name])


def write_variable_length_corpus(directory):
    with shardio.Writer(directory, codec="wav") as writer:
        for index in range(90):
            writer.write(str(index), np.zeros(100 + index * 7919 % 900, np.int16), sample_rate=1000)
    return directory


def create_loader(corpus, world_size, rank=0, **batch_options):
    options = {"seed": 7, "shuffle_buffer_size": 20, "max_duration": 0.95, "world_size": world_size, "rank": rank}
    return shardio.Loader(shardio.Dataset(corpus, **options, **batch_options), num_threads=1)


def create_resumed_state(corpus):
    """Return the state after two steps on two ranks, then one step on three ranks with other batch settings."""
    first_loader = create_loader(corpus, 2, batch_duration=3, quadratic_duration=5)
    first_loader.set_epoch(1)
    list(islice(first_loader, 2))
    second_loader = create_loader(corpus, 3, batch_size=2, buckets=shardio.Buckets(bins=[0.5, 1]))
    second_loader.load_state_dict(first_loader.state_dict())
    next(iter(second_loader))
    return second_loader.state_dict()


def read_remaining_batches(corpus, state):
    """Resume from `state` on two ranks, and return the keys of each rank's batches."""
    loaders = [create_loader(corpus, 2, rank, batch_duration=4) for rank in range(2)]
    for loader in loaders:
        loader.load_state_dict(state)
    return [[" ".join(batch["key"]) for batch in loader] for loader in loaders]


def test_saved_state_and_resumed_batches_match_golden_file(tmp_path):
    corpus = write_variable_length_corpus(tmp_path)
    golden = json.loads((GOLDEN / "resume.json").read_text())
    assert len(golden["state"]["legs"]) == 2
    state = create_resumed_state(corpus)
    assert state == golden["state"] | {"progress": state["progress"]}  # Release 0.1 had no such key.
    assert read_remaining_batches(corpus, golden["state"]) == golden["batches"]
