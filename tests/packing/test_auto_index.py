"""Sources that are indexed into the cache when they are opened."""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from dataclasses import fields, replace
from importlib import import_module
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import s3fs
import soundfile

from shardio import BadSampleError, Dataset, ImportOptions, Loader, Mix, RemoteOptions, SettingsError, StorageError
from shardio.corpus.concat_index import expand_urls
from shardio.format.manifest import Manifest
from shardio.importers.registry import IMPORTERS, Importer, each
from shardio.packing import auto_index, index_cache, sharding
from shardio.storage import open_store
from tests.support.corpora import SAMPLE_RATE, generate_keys, get_expected_pcm, read_directory, run_cli, write_corpus
from tests.support.foreign import SOURCE_WRITERS, write_nemo_manifest, write_webdataset
from tests.support.invariants import assert_audio_matches_source, get_non_repeat_keys
from tests.support.media import read_corpus_media
from tests.support.servers import FaultyServer


def resolve_corpora(paths, storage_options=None, **options):
    import_options = ImportOptions(**options)
    return auto_index.resolve_corpus_urls(expand_urls(paths), import_options, storage_options, RemoteOptions())


def read_indexed_samples(source, **options):
    return read_corpus_media(resolve_corpora(source, **options))


def format_resolve_script(source):
    """Return a script that prints the cached corpus of `source`. It has no `__main__` guard."""
    return f"""
import sys
from shardio import RemoteOptions
from shardio.packing.auto_index import resolve_corpus_urls
print(*resolve_corpus_urls([{str(source)!r}], None, None, RemoteOptions()))
assert "torch" not in sys.modules
"""


def resolve_in_subprocess(source):
    return subprocess.check_output([sys.executable, "-c", format_resolve_script(source)], text=True).strip()


def test_complete_and_incomplete_corpora_are_not_indexed(corpus, corpus_copy, tmp_path, cache_dir):
    shutil.rmtree(corpus_copy / "index")
    (corpus_copy / "shardio.json").unlink()
    (tmp_path / "empty").mkdir()
    (tmp_path / "uncommitted/unfinished").mkdir(parents=True)
    corpus_with_file_name = write_corpus(tmp_path / "train.json", 1)
    paths = [corpus, corpus_copy, corpus_with_file_name]
    paths += [tmp_path / name for name in ("empty", "uncommitted", "missing")]
    assert resolve_corpora(paths) == list(map(str, paths))
    assert not cache_dir.exists()


def test_detecting_a_remote_corpus_makes_no_extra_request(corpus):
    with FaultyServer(corpus) as server:
        Dataset(Mix([server.url] * 20), batch_size=1)
        assert sum(path.endswith("shardio.json") for path, _ in server.requests) == 20


@pytest.mark.parametrize("source_format", SOURCE_WRITERS)
def test_source_is_indexed_once_with_the_same_id_on_every_node(tmp_path, source_format, corpus, capsys, monkeypatch):
    source = SOURCE_WRITERS[source_format](tmp_path / "data", 20)
    first, entry, last = resolve_corpora([corpus, source, corpus])
    assert first == last == str(corpus)
    assert list(read_corpus_media(entry)) == generate_keys(20)
    assert not list(Path(entry).glob("*.tar"))
    assert "Indexing" in capsys.readouterr().err
    assert resolve_corpora(source) == [entry]
    assert not capsys.readouterr().err

    monkeypatch.setenv("SHARDIO_CACHE_DIR", str(tmp_path / "other cache"))
    shutil.copytree(tmp_path / "data", tmp_path / "other mount")
    [other_entry] = resolve_corpora(source.replace("/data", "/other mount"))
    assert Manifest.read(open_store(other_entry)).id == Manifest.read(open_store(entry)).id


@pytest.mark.parametrize("source_format", ["webdataset", "shar"])
def test_remote_source_is_indexed_once(tmp_path, minio, s3_url, source_format):
    source = SOURCE_WRITERS[source_format](tmp_path / "data", 20).replace(str(tmp_path), s3_url)
    s3fs.S3FileSystem(**minio.options).put(f"{tmp_path}/data", f"{s3_url}/data", recursive=True)
    [entry] = resolve_corpora(source, minio.options)
    assert list(read_corpus_media(entry, minio.options)) == generate_keys(20)
    assert resolve_corpora(source, minio.options) == [entry]
    assert len(Dataset(source, batch_size=1, storage_options=minio.options)) == 20


def test_signed_url_is_packed_and_its_query_is_not_stored(tmp_path, cache_dir):
    write_webdataset(tmp_path, 10)
    with FaultyServer(tmp_path) as server:
        [entry] = resolve_corpora(f"{server.url}/shard-000000.tar?signature=s3cr3t")
    assert list(read_corpus_media(entry)) == generate_keys(10)
    assert b"s3cr3t" not in b"".join(read_directory(cache_dir).values())


def test_loader_state_over_tars_resumes_on_another_node(tmp_path, monkeypatch):
    source = write_webdataset(tmp_path / "data", 30)
    loader = Loader(Dataset(source, batch_size=4))
    batches = list(islice(loader, 3))
    monkeypatch.setenv("SHARDIO_CACHE_DIR", str(tmp_path / "other cache"))
    (tmp_path / "data").rename(tmp_path / "other mount")
    resumed_loader = Loader(Dataset(source.replace("/data", "/other mount"), batch_size=4))
    resumed_loader.load_state_dict(loader.state_dict())
    batches += resumed_loader
    assert sorted(get_non_repeat_keys(batches)) == sorted(generate_keys(30))
    assert_audio_matches_source(batches)


def test_only_one_of_several_concurrent_ranks_builds_the_index(tmp_path):
    script_path = tmp_path / "train.py"
    script_path.write_text(format_resolve_script(write_nemo_manifest(tmp_path / "data", 60)))
    command = [sys.executable, script_path]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    stdouts, stderrs = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(set(stdouts)) == 1
    assert "".join(stderrs).count("Indexing") == 1


def test_changed_manifest_or_audio_invalidates_the_entry(tmp_path):
    manifest = Path(write_nemo_manifest(tmp_path, 3))
    [first_entry] = resolve_corpora(manifest)
    manifest.write_text(manifest.read_text().replace("text of", "TEXT OF"))
    assert read_indexed_samples(manifest)["utt-0"]["text"] == "TEXT OF utt-0"
    assert read_corpus_media(first_entry)["utt-0"]["text"] == "text of utt-0", "a pinned entry must not be removed"

    new_pcm = get_expected_pcm("utt-9")
    soundfile.write(tmp_path / "audio/utt-1.flac", new_pcm, SAMPLE_RATE)
    assert np.array_equal(read_indexed_samples(manifest)["utt-1"]["audio"][:, 0] * 2**15, new_pcm)

    (tmp_path / "audio/utt-2.flac").unlink()
    with pytest.raises(BadSampleError, match=r"(?s)1 bad row,.*bad-samples.*jsonl:3: .*utt-2.*audio_root.*--skip-bad"):
        resolve_corpora(manifest)


def test_added_or_removed_tar_invalidates_the_entry(tmp_path):
    write_webdataset(tmp_path, 10)
    assert list(read_indexed_samples(tmp_path)) == generate_keys(10)
    write_webdataset(tmp_path, 10, start=10, first_shard_id=1)
    assert list(read_indexed_samples(tmp_path)) == generate_keys(20)
    (tmp_path / "shard-000000.tar").unlink()
    assert list(read_indexed_samples(tmp_path)) == generate_keys(10, 10)


def test_cache_key_covers_every_import_option():
    valid_values = {"media": "audio", "allow_commands": True, "format": "nemo"}
    all_options = [ImportOptions()]
    for field in fields(ImportOptions):
        all_options.append(replace(ImportOptions(), **{field.name: valid_values.get(field.name, "value")}))
    cache_keys = {auto_index.compute_cache_key(["/data/a.tar"], options, None) for options in all_options}
    assert len(cache_keys) == len(all_options)


def test_cache_key_depends_on_the_release_and_on_custom_importers(tmp_path, monkeypatch):
    def compute_key():
        return auto_index.compute_cache_key(["/data/a.tar"], ImportOptions(), None)

    keys = [compute_key()]
    monkeypatch.setattr("shardio.__version__", "0.1.0")
    keys.append(compute_key())
    monkeypatch.syspath_prepend(tmp_path)
    module_path = tmp_path / "custom_importer.py"
    module_path.write_text("def read(source): yield from ()")
    monkeypatch.setitem(IMPORTERS, "custom", Importer(bool, each(import_module("custom_importer").read)))
    keys.append(compute_key())
    module_path.write_text("def read(source): yield from source.lines()")
    assert len({*keys, compute_key()}) == 4


def test_unchanged_shards_are_hard_linked_into_the_new_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "MAX_SHARD_SAMPLES", 10)
    write_webdataset(tmp_path, 20)
    [old_entry] = resolve_corpora(tmp_path)
    write_webdataset(tmp_path, 5, start=20, first_shard_id=2)
    [new_entry] = resolve_corpora(tmp_path)
    assert old_entry != new_entry
    assert os.path.samefile(f"{old_entry}/index/shard-000001.jsonl", f"{new_entry}/index/shard-000001.jsonl")


def test_source_that_cannot_be_indexed_is_packed(tmp_path):
    write_nemo_manifest(tmp_path / "data", 3)
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(tmp_path / "data", "data")
    assert list(read_indexed_samples(tmp_path / "a.tgz")) == generate_keys(3)

    (tmp_path / "tokens").write_text("a 1 2 3\n")
    assert read_indexed_samples(f"{tmp_path}/tokens,tokens,text_int")["a"]["tokens"].tolist() == [1, 2, 3]

    (tmp_path / "a.txt").write_text("one\ntwo\n")
    samples = read_indexed_samples(tmp_path / "a.txt", format="txt")
    assert [sample["text"] for sample in samples.values()] == ["one", "two"]


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_INDEXED_BYTES", 150_000), ("MAX_SAMPLES", 29)])
def test_limit_error_contains_a_working_command(tmp_path, monkeypatch, limit_name, limit):
    monkeypatch.setattr(auto_index, limit_name, limit)
    monkeypatch.chdir(tmp_path)
    source = write_webdataset(tmp_path / "my data", 30)
    with pytest.raises(SettingsError, match="exceeds the limit for automatic indexing") as error:
        resolve_corpora(source, exclude=["*.md"])
    command = shlex.split(str(error.value).splitlines()[-1])
    assert command == ["shardio", "index", source, "DEST", "--exclude", "*.md"]
    assert "30 samples" in run_cli(*command[1:]).stdout


def test_oversized_directory_is_rejected_before_any_tar_is_opened(tmp_path):
    with open(tmp_path / "recording.000000.tar", "wb") as sparse_file:
        sparse_file.truncate(auto_index.MAX_INDEXED_BYTES + 1)
    with pytest.raises(SettingsError, match="automatic indexing, 20 GB"):
        resolve_corpora(tmp_path)


def test_outdated_and_least_recently_used_entries_are_evicted_unless_pinned(tmp_path, monkeypatch):
    manifests = [Path(write_nemo_manifest(tmp_path / str(index), 1)) for index in range(4)]
    outdated_entry = resolve_in_subprocess(manifests[0])
    manifests[0].touch()
    [pinned_entry] = resolve_corpora(manifests[0])
    assert not os.path.exists(outdated_entry)

    older_entry = resolve_in_subprocess(manifests[1])
    newer_entry = resolve_in_subprocess(manifests[2])
    monkeypatch.setattr(index_cache, "MAX_ENTRY_COUNT", 2)
    resolve_corpora(manifests[3])
    assert os.path.exists(pinned_entry)
    assert not os.path.exists(older_entry)
    assert os.path.exists(newer_entry)


def test_unwritable_cache_error_names_the_environment_variable(tmp_path, cache_dir):
    cache_dir.touch()
    with pytest.raises(StorageError, match="SHARDIO_CACHE_DIR"):
        resolve_corpora(write_nemo_manifest(tmp_path, 1))
