"""Fuzz tests: randomly mutated input gives a correct result or a `ShardioError`, in bounded memory."""

import json
import os
import re
import resource
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardio
from shardio.audio.decode import decode_into, probe_audio
from shardio.cli.annotation_files import open_annotation_files, read_annotations
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.operations.describe import describe_corpus
from shardio.corpus.operations.extract import extract_samples
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.corpus.operations.verify import verify
from shardio.dataset.state import compute_state_checksum
from shardio.packing.pack import PackSettings, pack
from shardio.storage import open_store
from tests.importers.reading import RESOLVER
from tests.support.corpora import encode_audio_file, generate_tone, read_directory, write_corpus
from tests.support.crafted_corpora import craft_invalid_files
from tests.support.files import write_files
from tests.support.fuzzing import FUZZ_ROUNDS, assert_only_shardio_errors
from tests.support.media import ENCODERS
from tests.support.media_corpora import to_comparable_samples, write_media_corpus
from tests.support.mutations import mutate_content, mutate_json, mutate_one_file
from tests.support.sources import COMPANION_FILES, MATRIX, SOURCES, TINY_WAV

MAX_ADDITIONAL_MEMORY_BYTES = 2**30

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def disabled_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def memory_limit():
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(FileNotFoundError):
        used_bytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + MAX_ADDITIONAL_MEMORY_BYTES, hard_limit))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


def replace_files(directory, files):
    shutil.rmtree(directory)
    write_files(directory, files)


def open_index(corpus):
    return ConcatIndex(corpus, None, shardio.RemoteOptions())


@pytest.mark.parametrize("source_type", SOURCES)
def test_packing_mutated_sources_gives_a_readable_corpus(tmp_path, source_type):
    files, import_options = SOURCES[source_type]
    source_directory = tmp_path / "source"
    corpus = tmp_path / "corpus"
    sources = [f"{source_directory}/{name}" for index, name in enumerate(files) if index == 0 or "," in name]
    write_files(source_directory, COMPANION_FILES)

    def generate_case(rng):
        mutated_files = mutate_one_file(rng, files)
        in_place = rng.random() < 0.3
        return mutated_files, in_place

    def pack_and_read(case):
        mutated_files, in_place = case
        shutil.rmtree(corpus, ignore_errors=True)
        source_files = {name.partition(",")[0]: content for name, content in (files | mutated_files).items()}
        write_files(source_directory, source_files)
        settings = PackSettings(
            import_options=shardio.ImportOptions(**import_options), in_place=in_place, skip_bad=True, jobs=1
        )
        result = pack(sources, str(corpus), settings)
        try:
            assert len(list(shardio.Corpus(corpus))) == result.manifest.sample_count
        except shardio.ShardioError as error:
            raise AssertionError(f"the packed corpus cannot be read: {error}") from None
        return result.problems

    assert pack_and_read(({}, False)) == []
    assert_only_shardio_errors(generate_case, pack_and_read)


@pytest.mark.parametrize("audio_format", ENCODERS)
def test_mutated_audio_that_passes_the_probe_decodes_identically(audio_format):
    valid_data = ENCODERS[audio_format](generate_tone(0.1))

    def probe_and_decode(data):
        chunks = []
        info = probe_audio(data, chunks.append)
        waveform = np.empty((info.frame_count, info.channel_count), np.float32)
        try:
            decode_into(waveform, data, info.frame_count, info.sample_rate, "all", is_sequential=info.is_sequential)
        except shardio.ShardioError as error:
            raise AssertionError(f"the probed audio cannot be decoded: {error}") from None
        np.testing.assert_allclose(waveform, np.concatenate(chunks), atol=1e-4)

    rounds = 5 * FUZZ_ROUNDS
    assert_only_shardio_errors(lambda rng: valid_data[: rng.randrange(100)], probe_and_decode, min(100, rounds))
    assert_only_shardio_errors(lambda rng: mutate_content(rng, valid_data), probe_and_decode, rounds)


@pytest.mark.parametrize("is_annotated", [False, True])
def test_mutated_corpus_never_returns_incorrect_samples(tmp_path, is_annotated):
    corpus = write_corpus(tmp_path / "corpus", 3, shard_size="10kB")
    if is_annotated:
        shardio.annotate(corpus, {"utt-1": {"score": 1}})
    files = read_directory(corpus)
    expected_samples = to_comparable_samples(shardio.Corpus(corpus))

    def read_and_rebuild(mutated_files):
        replace_files(corpus, files | mutated_files)
        report = verify(corpus, jobs=1)
        try:
            assert to_comparable_samples(shardio.Corpus(corpus)) == expected_samples
        except shardio.ShardioError:
            assert not report.ok
        rebuild_index(open_store(corpus), jobs=1)
        assert to_comparable_samples(shardio.Corpus(corpus)) == expected_samples

    assert_only_shardio_errors(lambda rng: mutate_one_file(rng, files), read_and_rebuild, 2 * FUZZ_ROUNDS)


@pytest.mark.parametrize("corpus_type", ["packed", "external"])
def test_invalid_corpus_with_valid_checksums_raises_only_shardio_errors(tmp_path, corpus_type):
    """Another implementation of the format could write such a corpus."""
    corpus = tmp_path / "corpus"
    if corpus_type == "packed":
        with shardio.Writer(corpus, shard_size="8kB") as writer:
            writer.write("first", TINY_WAV, codes=MATRIX)
            writer.write("8-khz", encode_audio_file(generate_tone(0.01), sample_rate=8000), codes=MATRIX)
            writer.write("last", TINY_WAV, codes=MATRIX, text="hello")
    else:
        corpus = write_media_corpus(corpus_type, corpus)
    annotated_key = shardio.Corpus(corpus)[0]["key"]
    shardio.annotate(corpus, {annotated_key: {"score": 1}})
    files = read_directory(corpus)

    def read_and_extract():
        samples = shardio.Corpus(corpus)
        keys = samples.to_arrow(["key"])["key"]
        assert len(keys) == len(samples) == len(list(samples))
        extract_samples(open_index(corpus), [0], open_store(tmp_path / "extracted"), overwrite=True)

    def rebuild_and_read():
        rebuild_index(open_store(corpus), jobs=1)
        shardio.Corpus(corpus).to_arrow()

    def run_all_operations(crafted_files):
        replace_files(corpus, files | crafted_files)
        for operation in (
            lambda: verify(corpus, jobs=1),
            lambda: describe_corpus(open_index(corpus)),
            read_and_extract,
            lambda: shardio.annotate(corpus, {annotated_key: {"score": 2}}),
            rebuild_and_read,
        ):
            with suppress(shardio.ShardioError):
                operation()

    read_and_extract()
    assert_only_shardio_errors(lambda rng: craft_invalid_files(rng, files), run_all_operations, 5 * FUZZ_ROUNDS)


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("new.jsonl", [{"key": "utt-0", "text": "hello", "words": [{"start": 0.5}]}, {"key": "utt-1", "n": 1}], []),
        ("new.csv", 'key;snr;n;more\nutt-0;1,5;7;"{""a"": 1}"\n', ["snr:float", "n:int", "more:json"]),
        ("new.km", "utt-0 1 2 3\nutt-1 4\n", ["km:ints"]),
    ],
)
def test_mutated_annotation_file_is_applied_or_changes_nothing(tmp_path, name, content, fields):
    corpus = write_corpus(tmp_path / "corpus", 2)
    files = read_directory(corpus)

    def annotate_from_file(data):
        replace_files(corpus, files)
        path = write_files(tmp_path, {name: data})
        try:
            with open_annotation_files([str(path)], RESOLVER) as sources:
                shardio.annotate(corpus, read_annotations(sources, fields, None, ["text"]))
        except shardio.ShardioError:
            assert read_directory(corpus) == files
        assert shardio.Corpus(corpus).to_arrow()["key"].to_pylist() == ["utt-0", "utt-1"]

    assert_only_shardio_errors(lambda rng: mutate_content(rng, content), annotate_from_file)


def test_mutated_loader_state_resumes_correctly_or_raises(corpus):
    def resume_loader(state, batch_duration):
        dataset = shardio.Dataset(corpus, batch_duration=batch_duration, shuffle_buffer_size=50)
        loader = shardio.Loader(dataset, num_threads=1)
        loader.load_state_dict(loader.state_dict() if state is None else state)
        return loader

    def read_remaining_keys(state):
        return [key for batch in resume_loader(state, 3) for key in batch["key"]]

    def update_checksum(state):
        with suppress(KeyError):
            state["xxh3"] = compute_state_checksum(state)
        return state

    def assert_same_remaining_keys(state):
        assert read_remaining_keys(state) == expected_keys

    def assert_unique_remaining_keys(state):
        keys = read_remaining_keys(state)
        assert len(keys) == len(set(keys))

    state = None
    for batch_duration in (2, 1.5):
        loader = resume_loader(state, batch_duration)
        list(islice(loader, 2))
        state = loader.state_dict()
    expected_keys = read_remaining_keys(json.loads(json.dumps(state, sort_keys=True)))

    rounds = 4 * FUZZ_ROUNDS
    assert_only_shardio_errors(lambda rng: mutate_json(rng, state), assert_same_remaining_keys, rounds)
    constraints, *other_items = state["legs"][0]
    for changes in ({"limits": [["audio", 1, None]]}, {"pad_to_bin": True}, {"world_size": 0}):
        invalid_state = update_checksum(state | {"legs": [[constraints | changes, *other_items]]})
        with pytest.raises(shardio.ResumeError):
            read_remaining_keys(invalid_state)
    assert_only_shardio_errors(
        lambda rng: update_checksum(mutate_json(rng, state)), assert_unique_remaining_keys, rounds
    )
