"""The commit protocol, with writers that overlap, stall at any store operation, or are killed."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import shardio
from shardio import CorpusError, StorageError, Writer
from shardio.corpus.operations.rebuild import rebuild_index
from shardio.errors import ExistingFileError
from shardio.format.manifest import Manifest
from shardio.storage import open_store
from shardio.storage.local import LocalStore
from tests.support.corpora import encode_audio_file, generate_tone, read_directory, read_stored_files, write_jsonl
from tests.support.crashes import SimulatedCrashError, crash_at_store_operation, stall_at_store_operation

STALLING_SCRIPT = """
import json, os, signal, sys
import shardio
from shardio.storage.local import LocalStore
from shardio.storage.remote import RemoteStore

corpus, storage_options, operation, method_name, file_prefix = sys.argv[1:]
options = {"storage_options": json.loads(storage_options)}
store_class = RemoteStore if "://" in corpus else LocalStore
method = getattr(store_class, method_name)

def stop_and_call(store, name, *arguments, **keywords):
    if name.startswith(file_prefix):
        setattr(store_class, method_name, method)
        os.kill(os.getpid(), signal.SIGSTOP)
    return method(store, name, *arguments, **keywords)

setattr(store_class, method_name, stop_and_call)
if operation == "annotate":
    shardio.annotate(corpus, {"base-0": {"stalled": 1}}, keep_days=0, **options)
else:
    with shardio.Writer(corpus, **{operation: True}, **options) as writer:
        writer.write(f"stalled-{operation}", text="words")
"""


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write_samples(corpus, prefix, count=2, **options):
    """Write one shard for each sample."""
    with Writer(corpus, shard_size=1, **options) as writer:
        for index in range(count):
            writer.write(f"{prefix}-{index}", text=prefix)
    return corpus


def pack_samples(corpus, prefix, count=2, text="", **options):
    audio_path = corpus.parent / "audio.wav"
    if not audio_path.exists():
        audio_path.write_bytes(encode_audio_file(generate_tone(0.01)))
    rows = [{"key": f"{prefix}-{index}", "audio_filepath": "audio.wav", "text": text} for index in range(count)]
    return shardio.pack(write_jsonl(corpus.parent / f"{prefix}.jsonl", rows), corpus, shard_size=1, jobs=1, **options)


def read_verified_samples(corpus, storage_options=None):
    assert shardio.verify(corpus, jobs=1, storage_options=storage_options).ok
    samples = list(shardio.Corpus(corpus, storage_options))
    assert len({sample["key"] for sample in samples}) == len(samples)
    return {sample["key"]: {name: value for name, value in sample.items() if name != "audio"} for sample in samples}


def get_prefixes(samples):
    return {key.partition("-")[0] for key in samples}


def assert_no_orphans(corpus):
    assert not (corpus / "unfinished").exists()
    assert len(list(corpus.glob("*.tar"))) == Manifest.read(open_store(corpus)).shard_count


OPERATIONS = {
    "append": lambda corpus, name: write_samples(corpus, name, 1, append=True),
    "pack": lambda corpus, name: pack_samples(corpus, name, 1, append=True),
    "overwrite": lambda corpus, name: write_samples(corpus, name, 1, overwrite=True),
    "annotate": lambda corpus, name: shardio.annotate(corpus, {"base-0": {name: 1}}, keep_days=0, skip_unknown=True),
    "rebuild": lambda corpus, name: rebuild_index(open_store(corpus), jobs=1),
}


@pytest.mark.parametrize(
    ("stalled", "other"),
    [
        ("append", "overwrite"),
        ("overwrite", "append"),
        ("overwrite", "overwrite"),
        ("append", "annotate"),
        ("annotate", "annotate"),
        ("pack", "append"),
        ("rebuild", "append"),
    ],
)
def test_stall_at_any_store_operation_loses_no_successful_write(tmp_path, stalled, other):
    original = write_samples(tmp_path / "original", "base", 1)
    for operation_index in itertools.count():
        corpus = shutil.copytree(original, tmp_path / str(operation_index))
        successes = {}

        def run_operation(operation, name, corpus=corpus, successes=successes):
            with suppress(CorpusError):
                OPERATIONS[operation](corpus, name)
                successes[name] = operation

        with stall_at_store_operation(operation_index, lambda: run_operation(other, "other")) as stall:
            run_operation(stalled, "stalled")
        if not stall.has_occurred:
            break
        samples = read_verified_samples(corpus)
        assert "other" in successes
        assert "stalled" in successes or "overwrite" in (stalled, other) or stalled == "rebuild"
        added_names = {name for name, operation in successes.items() if operation not in ("annotate", "rebuild")}
        if "overwrite" in successes.values():
            assert get_prefixes(samples) <= added_names
            assert get_prefixes(samples) >= ({"other"} & added_names) or successes.get("stalled") == "overwrite"
        else:
            assert get_prefixes(samples) == {"base", *added_names}
            assert all(name in samples["base-0"] for name, operation in successes.items() if operation == "annotate")
        if "rebuild" not in (stalled, other):
            (corpus / "shardio.json").unlink()
            rebuild_index(open_store(corpus), jobs=1)
            assert read_verified_samples(corpus) == samples
    assert operation_index > 4


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "s3"])
def test_stopped_processes_rebase_or_fail_after_other_commits(tmp_path, request, is_remote):
    corpus = request.getfixturevalue("s3_url") if is_remote else str(tmp_path)
    options = request.getfixturevalue("minio").options if is_remote else None
    write_samples(corpus, "base", storage_options=options)
    stop_points = [
        ("append", "create_file", "shard-"),
        ("annotate", "compare_and_swap", "shardio.json"),
        ("overwrite", "compare_and_swap", "shardio.json"),
    ]
    command = [sys.executable, "-c", STALLING_SCRIPT, corpus, json.dumps(options)]
    processes = [subprocess.Popen([*command, *point], stderr=subprocess.PIPE, text=True) for point in stop_points]
    try:
        for process in processes:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        write_samples(corpus, "other", append=True, storage_options=options)
        shardio.annotate(corpus, {"base-0": {"other": 1}}, keep_days=0, storage_options=options)
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 1], errors
    assert "another writer committed" in errors[2]
    samples = read_verified_samples(corpus, options)
    assert list(samples) == ["base-0", "base-1", "other-0", "other-1", "stalled-append"]
    assert samples["base-0"] == {"key": "base-0", "text": "base", "other": 1, "stalled": 1}
    assert sum(name.endswith(".tar") for name in read_stored_files(corpus, options)) == 5


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "s3"])
def test_exclusive_create_never_replaces_a_file(tmp_path, request, is_remote):
    url = request.getfixturevalue("s3_url") if is_remote else tmp_path
    store = open_store(url, request.getfixturevalue("minio").options if is_remote else None)
    with pytest.raises(ExistingFileError), store.create_file("file", exclusive=True) as late_file:  # noqa: PT012
        late_file.write(b"late")
        with store.create_file("file", exclusive=True) as file:
            file.write(b"first")
    assert store.read_file("file") == b"first"


def test_append_of_a_concurrently_appended_key_fails(tmp_path):
    write_samples(tmp_path, "base")
    late_writer = Writer(tmp_path, append=True)
    late_writer.write("new-1", text="late")
    write_samples(tmp_path, "new", append=True)
    with pytest.raises(CorpusError, match="another writer appended the key 'new-1'"):
        late_writer.close()
    assert read_verified_samples(tmp_path)["new-1"]["text"] == "new"
    assert_no_orphans(tmp_path)


@pytest.mark.parametrize("append", [False, True])
def test_second_writer_of_a_new_corpus_fails_unless_it_appends(tmp_path, append):
    late_writer = Writer(tmp_path, shard_size=1, append=append)
    for index in range(3):
        late_writer.write(f"late-{index}")
    write_samples(tmp_path, "first", append=append)
    with suppress(CorpusError):
        late_writer.close()
    assert get_prefixes(read_verified_samples(tmp_path)) == ({"first", "late"} if append else {"first"})
    assert_no_orphans(tmp_path)


def test_append_keeps_the_shards_of_a_waiting_job_array(tmp_path):
    corpus = write_samples(tmp_path / "corpus", "base")
    assert pack_samples(corpus, "array", append=True, part=(0, 2)).status == "waiting for other parts"
    part_files = read_directory(corpus)
    write_samples(corpus, "other", append=True)
    assert read_directory(corpus)["shard-000002.tar"] == part_files["shard-000002.tar"]
    assert pack_samples(corpus, "array", append=True, part=(1, 2)).status == "published"
    assert len(read_verified_samples(corpus)) == 6
    assert_no_orphans(corpus)


@pytest.mark.parametrize(("is_other_host", "text"), [(False, "changed"), (True, ""), (True, "changed")])
def test_rerun_after_a_crash_at_any_store_operation(tmp_path, is_other_host, text):
    pack_samples(tmp_path / "reference", "new", text=text)
    for operation_index in itertools.count():
        corpus = tmp_path / str(operation_index)
        with suppress(SimulatedCrashError), crash_at_store_operation(operation_index, is_other_host):
            pack_samples(corpus, "new")
        if (corpus / "shardio.json").exists():
            break
        pack_samples(corpus, "new", text=text)
        assert read_verified_samples(corpus) == read_verified_samples(tmp_path / "reference")
        assert_no_orphans(corpus)
        if not (is_other_host and text):
            assert read_directory(corpus) == read_directory(tmp_path / "reference")


def test_rerun_of_the_last_part_publishes_after_a_crash_at_any_store_operation(tmp_path):
    for operation_index in itertools.count():
        corpus = tmp_path / str(operation_index)
        pack_samples(corpus, "new", part=(0, 2))
        with suppress(SimulatedCrashError), crash_at_store_operation(operation_index, is_other_host=True):
            pack_samples(corpus, "new", part=(1, 2))
        if (corpus / "shardio.json").exists():
            break
        assert pack_samples(corpus, "new", part=(1, 2)).status == "published"
        assert_no_orphans(corpus)


def test_part_that_stalls_while_another_publishes_leaves_no_files(tmp_path, monkeypatch):
    corpus = tmp_path / "corpus"
    pack_samples(corpus, "new", part=(0, 2))
    create_file = LocalStore.create_file

    def publish_and_create_file(store, name, **options):
        if name.endswith("-last"):
            monkeypatch.setattr(LocalStore, "create_file", create_file)
            assert pack_samples(corpus, "new", part=(0, 2)).status == "published"
        return create_file(store, name, **options)

    monkeypatch.setattr(LocalStore, "create_file", publish_and_create_file)
    assert pack_samples(corpus, "new", part=(1, 2)).status == "waiting for other parts"
    assert_no_orphans(corpus)


def test_stalled_deletion_never_removes_a_file_that_is_published_again(tmp_path):
    original = write_samples(tmp_path / "original", "base", 1)
    shardio.annotate(original, {"base-0": {"score": 1}})
    for operation_index in itertools.count():
        corpus = shutil.copytree(original, tmp_path / str(operation_index))

        def restore_score(corpus=corpus):
            with suppress(CorpusError):
                shardio.annotate(corpus, {"base-0": {"score": 1}})

        with stall_at_store_operation(operation_index, restore_score) as stall:
            shardio.annotate(corpus, {"base-0": {"score": 2}}, keep_days=0)
        if not stall.has_occurred:
            break
        assert read_verified_samples(corpus)["base-0"]["score"] in (1, 2)


def test_commit_whose_response_is_lost_is_not_repeated(tmp_path, monkeypatch):
    write_samples(tmp_path, "base")

    def swap_and_report_failure(*arguments):
        monkeypatch.undo()
        LocalStore.compare_and_swap(*arguments)
        write_samples(tmp_path, "other", append=True)
        return False

    monkeypatch.setattr(LocalStore, "compare_and_swap", swap_and_report_failure)
    write_samples(tmp_path, "new", append=True)
    assert len(read_verified_samples(tmp_path)) == 6


def test_commit_that_times_out_and_arrives_later_keeps_its_shards(tmp_path, monkeypatch):
    write_samples(tmp_path, "base")
    requests = []

    def delay_request(*arguments):
        requests.append(arguments)
        raise StorageError("timed out")

    with monkeypatch.context() as patch, pytest.raises(StorageError):  # noqa: PT012
        patch.setattr(LocalStore, "compare_and_swap", delay_request)
        write_samples(tmp_path, "new", append=True)
    assert LocalStore.compare_and_swap(*requests[0])
    assert len(read_verified_samples(tmp_path)) == 4


def abandon_overwrite(corpus):
    writer = Writer(corpus, shard_size=1, overwrite=True)
    for index in range(3):
        writer.write(f"abandoned-{index}")
    shutil.rmtree(corpus / "unfinished")


def test_rebuild_omits_an_abandoned_overwrite(tmp_path):
    expected_samples = read_verified_samples(write_samples(tmp_path, "base"))
    abandon_overwrite(tmp_path)
    (tmp_path / "shardio.json").unlink()
    rebuild_index(open_store(tmp_path), jobs=1)
    assert read_verified_samples(tmp_path) == expected_samples

    (tmp_path / "shardio.json").unlink()
    shutil.rmtree(tmp_path / "index")
    with pytest.raises(CorpusError, match=r"shard-000002\.tar.*interrupted overwrite"):
        rebuild_index(open_store(tmp_path), jobs=1)


def test_rebuild_never_includes_an_append_that_crashed_before_its_commit(tmp_path):
    original = write_samples(tmp_path / "original", "base", 1)
    for operation_index in itertools.count():
        corpus = shutil.copytree(original, tmp_path / str(operation_index))
        with suppress(SimulatedCrashError), crash_at_store_operation(operation_index):
            write_samples(corpus, "new", 1, append=True)
        if len(shardio.Corpus(corpus)) == 2:
            break
        (corpus / "shardio.json").unlink()
        with suppress(CorpusError):
            assert rebuild_index(open_store(corpus), jobs=1).sample_count == 1

    (corpus / "shardio.json").unlink()
    for moved_name, sample_count in [("shard-000001.tar", 1), ("unfinished", 2)]:
        store = open_store(shutil.copytree(corpus, tmp_path / f"without-{moved_name}"))
        with pytest.raises(CorpusError, match=r"unknown whether an interrupted write committed shard-000001\.tar"):
            rebuild_index(store, jobs=1)
        shutil.move(store.get_url(moved_name), tmp_path)
        assert rebuild_index(store, jobs=1).sample_count == sample_count


def test_rebuild_from_tars_alone_rejects_repeated_keys(tmp_path):
    write_samples(tmp_path, "base")
    shutil.copy(tmp_path / "shard-000000.tar", tmp_path / "shard-000002.tar")
    (tmp_path / "shardio.json").unlink()
    shutil.rmtree(tmp_path / "index")
    with pytest.raises(CorpusError, match="both have the key 'base-0'"):
        rebuild_index(open_store(tmp_path), jobs=1)


def test_rebuild_does_not_revert_to_an_earlier_shard_table(tmp_path):
    write_samples(write_samples(tmp_path, "base"), "new", append=True)
    (tmp_path / Manifest.read(open_store(tmp_path)).tables["shards"]["file"]).unlink()
    (tmp_path / "shardio.json").unlink()
    assert rebuild_index(open_store(tmp_path), jobs=1).sample_count == 4


def test_shard_table_of_concurrent_appends_is_rebuilt_from_the_manifest(tmp_path):
    with Writer(write_samples(tmp_path, "base"), append=True) as writer:
        writer.write("late")
        write_samples(tmp_path, "new", append=True)
    manifest = Manifest.read(open_store(tmp_path))
    shutil.rmtree(tmp_path / "index")
    assert rebuild_index(open_store(tmp_path), jobs=1) == manifest


def test_packing_the_tars_keeps_annotations_and_skips_unlisted_shards(tmp_path):
    corpus = write_samples(tmp_path / "corpus", "base")
    shardio.annotate(corpus, {"base-1": {"score": 1}}, remove="text")
    abandon_overwrite(corpus)
    shardio.pack(sorted(corpus.glob("*.tar")), tmp_path / "repacked", jobs=1)
    assert read_verified_samples(tmp_path / "repacked") == read_verified_samples(corpus)

    (corpus / "shardio.json").unlink()
    with pytest.raises(CorpusError, match="has annotations, but no manifest"):
        shardio.pack(corpus / "shard-000000.tar", tmp_path / "other", jobs=1)
