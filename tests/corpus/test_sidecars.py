"""Arrays and audio that `annotate` stores in sidecars."""

import io
import itertools
import json
import re
import shutil
import tarfile
import tracemalloc

import numpy as np
import pytest
import torch

import shardio
from shardio import Audio, Corpus, Dataset, Loader, annotate, verify
from shardio.corpus.index import CorpusIndex
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.format.manifest import Manifest
from shardio.storage import open_store
from tests.support.cli import get_json_report, invoke_cli, list_samples
from tests.support.corpora import (
    REPOSITORY_ROOT,
    encode_audio_file,
    flip_bit,
    generate_keys,
    get_expected_pcm,
    read_directory,
    write_corpus,
)
from tests.support.crashes import SimulatedCrashError, crash_at_store_operation, stall_at_store_operation
from tests.support.invariants import to_comparable
from tests.support.media_corpora import MEDIA_CORPUS_TYPES, to_comparable_samples, write_media_corpus
from tests.support.sidecars import write_sidecar_corpus

KEYS = generate_keys(12)


def create_codes(key, version=0, dtype=np.int16):
    return np.full((1 + int(key.partition("-")[2]), 2), version, dtype)


def set_codes(corpus, version=0, keys=KEYS, dtype=np.int16, **options):
    return annotate(corpus, {key: {"codes": create_codes(key, version, dtype)} for key in keys}, **options)


def read_versions(corpus, storage_options=None):
    """Return the value in each sample's `codes`, or None if it has none."""
    return [int(sample["codes"][0, 0]) if "codes" in sample else None for sample in Corpus(corpus, storage_options)]


def read_manifest(corpus):
    return Manifest.read(open_store(corpus))


def list_sidecars(corpus):
    return sorted(corpus.glob("sidecars/*"))


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("templates")
    write_corpus(directory / "plain", len(KEYS), shard_size="50kB")
    set_codes(shutil.copytree(directory / "plain", directory / "coded"))
    return directory


@pytest.fixture
def plain_corpus(templates, tmp_path):
    return shutil.copytree(templates / "plain", tmp_path / "corpus")


@pytest.fixture
def coded_corpus(templates, tmp_path):
    return shutil.copytree(templates / "coded", tmp_path / "corpus")


def test_sidecars_are_read_like_packed_media(tmp_path, multi_field_corpus):
    corpus = write_sidecar_corpus(tmp_path / "original", multi_field_corpus).rename(tmp_path / "moved")
    assert to_comparable_samples(Corpus(corpus)) == to_comparable_samples(Corpus(multi_field_corpus))
    assert list_samples(corpus, "--where", "features_frames > 99") == list_samples(
        multi_field_corpus, "--where", "features_frames > 99"
    )
    for options in [{"batch_duration": 5}, {"fields": ["features"], "batch_frames": 700}]:
        options |= {"shuffle": False, "filters": ["clean_duration > 0.5"]}
        assert to_comparable(Dataset(corpus, **options)) == to_comparable(Dataset(multi_field_corpus, **options))
    report = get_json_report("info", corpus)
    assert report["sidecar_bytes"] == sum(path.stat().st_size for path in list_sidecars(corpus))
    assert report["media"]["features"] == get_json_report("info", multi_field_corpus)["media"]["features"] | {
        "sidecars": {"npy": 60}
    }
    for source, name in [(corpus, "actual"), (multi_field_corpus, "expected")]:
        invoke_cli("extract", source, tmp_path / name, "--limit", 3)
    assert read_directory(tmp_path / "actual") == read_directory(tmp_path / "expected")


def test_a_copy_on_s3_is_read_by_worker_processes(coded_corpus, s3_url, minio):
    store = open_store(s3_url, minio.options)
    for name, data in read_directory(coded_corpus).items():
        store.write_file(name, data)
    loader = Loader(Dataset(s3_url, batch_size=4, storage_options=minio.options), num_workers=1)
    assert to_comparable(loader) == to_comparable(Dataset(coded_corpus, batch_size=4))
    set_codes(s3_url, 1, KEYS[:1], storage_options=minio.options, keep_days=0)
    store.remove_files(["shardio.json", *store.list_file_sizes("index")])
    rebuild_index(store, jobs=2)
    assert read_versions(s3_url, minio.options) == [1, *[0] * 11]
    assert verify(s3_url, storage_options=minio.options).ok


def test_only_a_corpus_with_sidecars_has_version_2(plain_corpus):
    original_files = read_directory(plain_corpus)
    original_manifest = read_manifest(plain_corpus)
    set_codes(plain_corpus)
    assert json.loads((plain_corpus / "shardio.json").read_bytes())["version"] == 2
    assert [name for name, _ in original_files.items() - read_directory(plain_corpus).items()] == ["shardio.json"]
    assert {path.name for path in plain_corpus.rglob("*.tar")} == {name for name in original_files if ".tar" in name}

    annotate(plain_corpus, remove="codes", keep_days=0)
    assert not list_sidecars(plain_corpus)
    manifest = json.loads((plain_corpus / "shardio.json").read_bytes())
    assert (manifest["version"], manifest["counts"]) == (1, original_manifest.counts)
    assert manifest.keys() == json.loads(original_files["shardio.json"]).keys()


def test_a_sidecar_is_a_tar_with_the_member_names_of_its_shard(coded_corpus):
    with (
        tarfile.open(list_sidecars(coded_corpus)[1]) as sidecar,
        tarfile.open(coded_corpus / "shard-000001.tar") as tar,
    ):
        assert sidecar.getnames() == [name.replace(".flac", ".codes.npy") for name in tar.getnames()]


def test_the_reference_reader_reads_sidecars(coded_corpus):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/format.md").read_text(), re.DOTALL)[1], namespace)
    row, files = namespace["read_sample"](coded_corpus, 7)
    np.testing.assert_array_equal(np.load(io.BytesIO(files["codes"])), create_codes(row["key"]), strict=True)


def test_value_types_select_json_or_media(plain_corpus):
    json_values = {"a": np.float32(0.5), "b": np.array(2), "c": torch.tensor(3), "d": np.array(["x"]), "e": [1]}
    audio_path = plain_corpus.with_suffix(".flac")
    audio_path.write_bytes(encode_audio_file(get_expected_pcm("utt-1"), "FLAC", sample_rate=8000))
    media_values = {
        "tensor": torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True).T,
        "empty": np.zeros((0, 4), bool),
        "file": Audio(audio_path),
    }
    annotate(plain_corpus, {"utt-1": json_values | media_values, "utt-11": {"file": Audio(np.zeros(90), 9000)}})
    sample = Corpus(plain_corpus)["utt-1"]
    assert [sample[name] for name in json_values] == [0.5, 2, 3, ["x"], [1]]
    assert (sample["tensor"].dtype, sample["tensor"].shape, sample["empty"].shape) == (np.float32, (3, 2), (0, 4))
    assert (sample["file"] * 2**15 == get_expected_pcm("utt-1")).all()
    assert list_samples(plain_corpus, "-f", "file_duration")[11]["file_duration"] == 0.01
    expected_manifest = read_manifest(plain_corpus)
    assert rebuild_index(open_store(plain_corpus), jobs=1) == expected_manifest


def test_setting_a_name_replaces_it_only_in_the_given_samples(coded_corpus):
    previous_version = Corpus(coded_corpus)
    sidecar_count = len(list_sidecars(coded_corpus))
    assert set_codes(coded_corpus).changed == 0
    set_codes(coded_corpus, 1, ["utt-1"])
    assert read_versions(coded_corpus) == [0, 1, *[0] * 10]
    assert not previous_version["utt-1"]["codes"].any()
    assert len(list_sidecars(coded_corpus)) == sidecar_count + 1

    set_codes(coded_corpus, 2, dtype=np.float32, keep_days=0)
    assert len(list_sidecars(coded_corpus)) == sidecar_count
    set_codes(coded_corpus, 3, ["utt-2"], remove="codes", keep_days=0)
    assert read_versions(coded_corpus) == [None, None, 3, *[None] * 9]
    assert len(list_sidecars(coded_corpus)) == 1
    assert verify(coded_corpus).ok


def test_none_leaves_a_sample_without_the_array(coded_corpus):
    annotate(coded_corpus, {"utt-1": {"codes": None, "x": None}, "utt-2": {"x": np.ones(1)}})
    assert Corpus(coded_corpus)["utt-1"].keys() == {"key", "text", "audio", "sample_rate"}
    (coded_corpus / "shardio.json").unlink()
    for path in coded_corpus.glob("index/*"):
        path.unlink()
    rebuild_index(open_store(coded_corpus), jobs=1)
    assert read_versions(coded_corpus) == [0, None, *[0] * 10]
    annotate(coded_corpus, {key: {"codes": None, "x": None} for key in KEYS}, keep_days=0)
    assert not list_sidecars(coded_corpus)


def test_a_name_changes_between_json_and_array_if_every_sample_is_set(coded_corpus):
    annotate(coded_corpus, {key: {"codes": [1]} for key in KEYS})
    assert Corpus(coded_corpus)[0]["codes"] == [1]
    set_codes(coded_corpus, 2)
    assert read_versions(coded_corpus) == [2] * 12
    assert list(read_manifest(coded_corpus).counts["fields"]) == ["text"]


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        (
            {"utt-1": {"x": np.ones(2)}, "utt-2": {"x": np.ones(2, "i2")}},
            "int16 in sample 'utt-2', but.*64 in.*'utt-1'",
        ),
        ({"utt-1": {"x": np.ones(2)}, "utt-2": {"x": np.ones((2, 1))}}, "2-D array.*'utt-2', but a 1-D.*'utt-1'"),
        (
            {"utt-1": {"codes": np.ones((2, 2))}},
            "float64 in sample 'utt-1', but a 2-D array of int16 in sample 'utt-0'",
        ),
        ({"utt-1": {"codes": Audio(np.zeros(99), 8000)}}, "audio in sample 'utt-1', but a 2-D array.*--remove codes"),
        ({"utt-1": {"codes": [1]}}, "would be JSON in sample 'utt-1', but an array or audio in sample 'utt-0'"),
        ({"utt-1": {"text": np.ones(2)}}, "would be JSON in sample 'utt-0', but an array or audio in sample 'utt-1'"),
        ({"utt-1": {"codes_lens": 1}}, "'codes_lens' collides with a batch key of the media field 'codes'"),
        ({"utt-1": {"audio": Audio(np.zeros(99), 8000)}}, "'utt-1' was packed or indexed with 'audio'.*'audio_v2'"),
        ({"utt-1": {"x": Audio(np.zeros(99))}}, "sample 'utt-1', x: an audio array requires an integer sample_rate"),
        ({"utt-1": {"x": Audio("missing.wav")}}, "sample 'utt-1', x: no such file"),
        ({"utt-1": {"../x": np.ones(2)}}, "cannot name an audio field or array"),
        ({"utt-1": {"clip.0": Audio(np.zeros(99), 8000)}}, "reserved for the clips"),
        ([{"key": "utt-1", "x": np.ones(2)}] * 2, "set twice for 'utt-1'"),
    ],
)
def test_invalid_media_leaves_the_corpus_unchanged(coded_corpus, annotations, message):
    original_files = read_directory(coded_corpus)
    with pytest.raises(shardio.BadSampleError, match=message):
        annotate(coded_corpus, annotations)
    assert original_files.items() <= read_directory(coded_corpus).items()


def test_media_that_an_append_packed_is_neither_replaced_nor_removed(coded_corpus):
    with shardio.Writer(coded_corpus, append=True) as writer:
        writer.write("utt-12", codes=create_codes("utt-12", 5))
    set_codes(coded_corpus, 1)
    assert read_versions(coded_corpus) == [*[1] * 12, 5]
    with pytest.raises(shardio.BadSampleError, match="'utt-12' was packed"):
        set_codes(coded_corpus, 1, ["utt-12"])
    with pytest.raises(shardio.SettingsError, match="1 samples were packed or indexed with 'codes'"):
        annotate(coded_corpus, remove="codes")


def test_repeated_keys_are_merged_and_the_caller_may_reuse_its_buffer(plain_corpus):
    def generate_annotations():
        buffer = np.zeros(2, np.int8)
        for name in ("a", "b", "a"):
            buffer += 1
            yield {"key": "utt-1", name: buffer}

    annotate(plain_corpus, generate_annotations(), keep_last=True)
    assert [Corpus(plain_corpus)["utt-1"][name].tolist() for name in "ab"] == [[3, 3], [2, 2]]


def test_arrays_are_not_held_in_memory(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", 40, shard_size="1GB")
    tracemalloc.start()
    annotate(corpus, ({"key": key, "x": np.zeros(2**19, np.int8)} for key in reversed(generate_keys(40))))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20 * 2**19


@pytest.mark.parametrize("corpus_type", MEDIA_CORPUS_TYPES)
def test_every_corpus_type_gets_sidecars(tmp_path, corpus_type):
    corpus = write_media_corpus(corpus_type, tmp_path / "corpus")
    keys = [sample["key"] for sample in Corpus(corpus)]
    annotate(corpus, {key: {"codes": np.arange(index)} for index, key in enumerate(keys)})
    expected_manifest = read_manifest(corpus)
    (corpus / expected_manifest.tables["sidecars"]["file"]).unlink()
    assert [corruption.cause for corruption in verify(corpus).corruptions] == ["the file is missing"]
    assert rebuild_index(open_store(corpus), jobs=1) == expected_manifest
    assert [len(sample["codes"]) for sample in Corpus(corpus)] == list(range(len(keys)))
    assert verify(corpus).ok


def test_a_state_resumes_with_the_same_batches_and_the_new_arrays(plain_corpus):
    loader = Loader(Dataset(plain_corpus, batch_duration=1))
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    set_codes(plain_corpus)
    resumed_loader = Loader(Dataset(plain_corpus, batch_duration=1))
    resumed_loader.load_state_dict(state)
    for batch, old_batch in zip(resumed_loader, batches, strict=True):
        assert batch["key"] == old_batch["key"]
        assert batch["codes_lens"].tolist() == [len(create_codes(key)) for key in batch["key"]]


@pytest.mark.parametrize("corpus_type", MEDIA_CORPUS_TYPES)
def test_a_state_resumes_after_audio_is_added_and_removed(tmp_path, corpus_type):
    corpus = write_media_corpus(corpus_type, tmp_path / "corpus")
    keys = [sample["key"] for sample in Corpus(corpus)]
    changes = [{"annotations": {key: {"clean": Audio(np.zeros(800), 8000)} for key in keys}}]
    if corpus_type != "text":  # There, `clean` is the main field, which a state needs until its epoch ends.
        changes.append({"remove": "clean"})
    consumed_keys = []
    loader = Loader(Dataset(corpus, batch_size=2))
    for change in changes:
        batches = iter(loader)
        consumed_keys += next(batches)["key"]
        state = loader.state_dict()
        annotate(corpus, **change)
        loader = Loader(Dataset(corpus, batch_size=2))
        loader.load_state_dict(state)
    assert sorted(consumed_keys + [key for batch in loader for key in batch["key"]]) == sorted(keys)


def test_added_audio_does_not_become_the_main_field(tmp_path):
    corpus = write_media_corpus("features", tmp_path / "corpus")
    expected_keys = [batch["key"] for batch in Dataset(corpus, batch_frames=200)]
    annotate(corpus, {key: {"audio": Audio(get_expected_pcm(key), 16000)} for key in KEYS})
    assert [batch["key"] for batch in Dataset(corpus, batch_frames=200)] == expected_keys


def test_an_overwrite_deletes_the_sidecars_that_an_append_keeps(coded_corpus):
    set_codes(coded_corpus, 1)
    sidecar_paths = list_sidecars(coded_corpus)
    write_corpus(coded_corpus, 1, start=12, append=True)
    assert list_sidecars(coded_corpus) == sidecar_paths
    write_corpus(coded_corpus, 1, overwrite=True)
    assert not list_sidecars(coded_corpus)


def test_packing_the_tars_keeps_sidecars(coded_corpus, tmp_path):
    annotate(coded_corpus, {"utt-1": {"loud": Audio(np.linspace(-3, 3, 800), 8000)}})
    invoke_cli("pack", *sorted(coded_corpus.glob("*.tar")), tmp_path / "repacked")
    repacked_corpus = Corpus(tmp_path / "repacked")
    assert all((repacked_corpus[key]["codes"] == create_codes(key)).all() for key in KEYS)
    assert repacked_corpus["utt-1"]["loud"] == pytest.approx(np.linspace(-3, 3, 800), abs=1e-3)


def test_corruption_is_reported_with_its_key_and_repaired_by_annotating(coded_corpus):
    sidecar_path = list_sidecars(coded_corpus)[0]
    flip_bit(sidecar_path, 512 + 129)
    flip_bit(coded_corpus / "shard-000001.tar", 600)
    corruptions = verify(coded_corpus).corruptions
    assert (corruptions[0].url, corruptions[0].key, len(corruptions)) == (str(sidecar_path), "utt-0", 2)
    flip_bit(coded_corpus / "shard-000001.tar", 600)
    for read_corpus in (read_versions, lambda corpus: set_codes(corpus, 1, ["utt-1"])):
        with pytest.raises(shardio.CorruptShardError, match=rf"{sidecar_path.name}: sample 'utt-0'"):
            read_corpus(coded_corpus)
    with pytest.raises(shardio.CorruptShardError, match="Restore the sidecar"):
        rebuild_index(open_store(coded_corpus), jobs=1)
    set_codes(coded_corpus, 0, ["utt-0"])
    assert verify(coded_corpus).ok


@pytest.mark.parametrize("patterns", [["shardio.json"], ["index/*"], ["index/*", "shardio.json"]])
def test_rebuild_restores_the_current_sidecars(coded_corpus, patterns):
    annotate(coded_corpus, {key: {"a": np.ones(1), "removed": np.ones(1)} for key in KEYS})
    set_codes(coded_corpus, 1, ["utt-1"], remove="removed")
    expected_manifest = read_manifest(coded_corpus)
    for path in [path for pattern in patterns for path in coded_corpus.glob(pattern)]:
        path.unlink()
    assert rebuild_index(open_store(coded_corpus), jobs=2) == expected_manifest
    assert read_versions(coded_corpus) == [0, 1, *[0] * 10]


def test_rebuild_reports_a_missing_sidecar(coded_corpus):
    sidecar_path = list_sidecars(coded_corpus)[0]
    sidecar_path.unlink()
    assert [corruption.url for corruption in verify(coded_corpus).corruptions] == [str(sidecar_path)]
    with pytest.raises(shardio.CorpusError, match=f"annotations were lost with sidecars/{sidecar_path.name}"):
        rebuild_index(open_store(coded_corpus), jobs=1)
    assert set(read_versions(coded_corpus)) == {None, 0}
    assert verify(coded_corpus).ok


def test_sidecars_can_be_annotated_again_if_nothing_lists_them(coded_corpus):
    shutil.rmtree(coded_corpus / "index")
    for path in coded_corpus.glob("*.json"):
        path.unlink()
    with pytest.raises(shardio.CorpusError, match="`shardio annotate` can read both"):
        rebuild_index(open_store(coded_corpus), jobs=1)
    invoke_cli("annotate", coded_corpus, *list_sidecars(coded_corpus))
    assert read_versions(coded_corpus) == [0] * 12


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "minio"])
def test_crash_at_any_store_operation_leaves_the_old_or_the_new_version(request, tmp_path, is_remote):
    corpus = request.getfixturevalue("s3_url") if is_remote else tmp_path / "corpus"
    options = request.getfixturevalue("minio").options if is_remote else None
    keys = KEYS[:2]
    write_corpus(corpus, len(keys), storage_options=options)
    set_codes(corpus, 0, keys, storage_options=options)
    store = open_store(corpus, options)
    outcomes = set()
    for version in itertools.count(1):
        try:
            with crash_at_store_operation(version - 1):
                set_codes(corpus, version, keys, storage_options=options, keep_days=0)
            break
        except SimulatedCrashError:
            pass
        [observed_version] = set(read_versions(corpus, options))
        outcomes.add(version - observed_version)
        set_codes(corpus, version, keys, storage_options=options, keep_days=0)
        assert store.list_file_sizes("sidecars").keys() == {CorpusIndex(store).list_sidecars(0)[0].name}
    assert outcomes == {0, 1}
    assert verify(corpus, storage_options=options).ok


@pytest.mark.parametrize("other_operation", ["append", "annotate"])
def test_a_concurrent_writer_is_combined_before_and_after_the_commit(tmp_path, other_operation):
    original = write_corpus(tmp_path / "original", 2)
    set_codes(original, 0, KEYS[:2])
    for operation_index in itertools.count(1, 3):
        corpus = shutil.copytree(original, tmp_path / str(operation_index))

        def run_other_writer(corpus=corpus):
            if other_operation == "append":
                write_corpus(corpus, 1, start=2, append=True)
            else:
                set_codes(corpus, 2, ["utt-1"], keep_days=0)

        with stall_at_store_operation(operation_index, run_other_writer) as stall:
            set_codes(corpus, 1, ["utt-0"], keep_days=0)
        if not stall.has_occurred:
            break
        assert read_versions(corpus) == ([1, 0, None] if other_operation == "append" else [1, 2])
        assert verify(corpus).ok
