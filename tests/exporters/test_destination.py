"""An export that is killed is unreadable until it is run again, and no export destroys other data."""

import itertools
import shutil
import tarfile
from functools import partial

import pyarrow as pa
import pytest
import s3fs

import shardio
from shardio import Audio, Corpus, SettingsError
from shardio.errors import CorruptShardError
from shardio.exporters import base
from tests.support.cli import invoke_cli
from tests.support.crashes import SimulatedCrashError, crash_at_store_operation
from tests.support.exports import FORMATS, assert_contains_samples, generate_pcm, read_export

READ_ERRORS = (OSError, ValueError, tarfile.ReadError, pa.ArrowInvalid)


@pytest.fixture(scope="module")
def small_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    with shardio.Writer(directory) as writer:
        for index in range(3):
            writer.write(f"utt-{index}", Audio(generate_pcm(index, 400), 16000), text=f"text {index}")
    return directory


def read_texts(format, directory):
    """Return what the format's tool reads, or None if it fails."""
    try:
        return [sample["text"] for sample in read_export(format, directory)]
    except READ_ERRORS:
        return None


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("format", FORMATS)
def test_overwrite_killed_at_every_write_leaves_the_old_export_or_none(format, small_corpus, tmp_path, monkeypatch):
    # Through the store, each media file is a crash point too.
    monkeypatch.setattr(base, "write_loose_file", lambda store, name, data: store.write_file(name, data))
    output_directory = tmp_path / "out"
    run_export = partial(shardio.export, small_corpus, output_directory, format=format, shard_size=1, overwrite=True)
    run_export(where="key != 'utt-0'")
    expected_files = list_files(output_directory)
    for operation_index in itertools.count():
        run_export()
        try:
            with crash_at_store_operation(operation_index):
                run_export(where="key != 'utt-0'")
            break
        except SimulatedCrashError:
            if list_files(output_directory):
                expected_texts = ["text 0", "text 1", "text 2"] if operation_index == 0 else None
                assert read_texts(format, output_directory) == expected_texts
        run_export(where="key != 'utt-0'")
        assert list_files(output_directory) == expected_files
    assert operation_index >= 6
    assert read_texts(format, output_directory) == ["text 1", "text 2"]


@pytest.mark.parametrize("format", FORMATS)
def test_export_to_s3_killed_at_every_write_resumes(format, small_corpus, minio, s3_url, tmp_path):
    file_system = s3fs.S3FileSystem(**minio.options, use_listings_cache=False)
    file_system.put(str(small_corpus), f"{s3_url}/corpus", recursive=True)
    for operation_index in itertools.count():
        url = f"{s3_url}/out-{operation_index}"
        options = {"format": format, "shard_size": 1, "storage_options": minio.options}
        try:
            with crash_at_store_operation(operation_index):
                shardio.export(f"{s3_url}/corpus", url, **options)
            break
        except SimulatedCrashError:
            if operation_index:
                file_system.get(url, str(tmp_path / str(operation_index)), recursive=True)
                assert read_texts(format, tmp_path / str(operation_index)) is None
        resumed_url, result = url, shardio.export(f"{s3_url}/corpus", url, **options)
    assert operation_index >= 4
    assert all(file_url.startswith(resumed_url) for file_url in result.files)
    shardio.pack(result.files, tmp_path / "packed", jobs=1, storage_options=minio.options)
    assert_contains_samples(list(Corpus(tmp_path / "packed")), list(Corpus(small_corpus)))


def test_rerun_keeps_finished_shards_but_not_those_of_another_export(small_corpus, tmp_path):
    corpus = shutil.copytree(small_corpus, tmp_path / "corpus")
    run_export = partial(shardio.export, corpus, format="webdataset", shard_size=1)
    for name in ("same", "changed"):
        with pytest.raises(SimulatedCrashError), crash_at_store_operation(2):
            run_export(tmp_path / name)
    finished_shard = tmp_path / "same/data-00001-of-00003.tar"
    inode = finished_shard.stat().st_ino
    (tmp_path / "same/.shardio-partial-0").touch()
    run_export(tmp_path / "same")
    assert finished_shard.stat().st_ino == inode
    assert len(list_files(tmp_path / "same")) == 3

    shardio.annotate(corpus, {"utt-1": {"text": "new"}})
    with pytest.raises(SettingsError, match="is not empty"):
        run_export(tmp_path / "changed")
    run_export(tmp_path / "changed", overwrite=True)
    assert read_texts("webdataset", tmp_path / "changed") == ["text 0", "new", "text 2"]


@pytest.mark.parametrize("format", FORMATS)
def test_corrupt_sample_leaves_an_export_that_pack_rejects(format, small_corpus, tmp_path):
    corpus = shutil.copytree(small_corpus, tmp_path / "corpus")
    data = bytearray((corpus / "shard-000000.tar").read_bytes())
    data[600] ^= 1
    (corpus / "shard-000000.tar").write_bytes(data)
    with pytest.raises(CorruptShardError, match="'utt-0'"):
        shardio.export(corpus, tmp_path / "out", format=format, shard_size=1)
    with pytest.raises(shardio.ShardioError):
        shardio.pack([tmp_path / "out"], tmp_path / "packed", jobs=1)


def test_overwrite_is_required_and_deletes_only_a_previous_export(small_corpus, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SettingsError, match=r"contains 'notes\.txt'"):
        shardio.export(small_corpus, tmp_path, format="nemo")
    shardio.export(small_corpus, tmp_path, format="nemo", overwrite=True)
    shardio.export(small_corpus, tmp_path, format="webdataset", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data-00000-of-00001.tar", "notes.txt"]


def test_source_is_never_overwritten(small_corpus, tmp_path):
    (tmp_path / "link").symlink_to(small_corpus)
    shutil.copytree(small_corpus, tmp_path / "other")
    for dest in (small_corpus, tmp_path / "link/out", tmp_path / "other"):
        with pytest.raises(SettingsError, match="Use a separate output directory"):
            shardio.export(small_corpus, dest, format="nemo", overwrite=True)

    [manifest] = shardio.export(small_corpus, tmp_path / "out", format="nemo").files
    invoke_cli("index", manifest, tmp_path / "indexed", "--jobs", 1)
    with pytest.raises(SettingsError, match="contains the media of sample 'utt-0'"):
        shardio.export(tmp_path / "indexed", tmp_path / "out", format="nemo", overwrite=True)
    assert len(list(Corpus(tmp_path / "indexed"))) == 3
