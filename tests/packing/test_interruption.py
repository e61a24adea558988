"""`shardio pack` when it is killed or interrupted."""

import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import time

import psutil
import pytest

from shardio import CorpusError
from shardio.format.shard import ShardWriter
from shardio.packing.pack import pack
from shardio.storage.local import LocalStore
from shardio.storage.remote import RemoteStore
from tests.support.cli import invoke_cli
from tests.support.corpora import (
    build_cli_command,
    generate_keys,
    read_samples_by_key,
    read_stored_files,
    write_jsonl,
    write_manifest,
)


def run_with_kill_point(kill_index, arguments):
    """Run the command, and kill this process at the event with `kill_index`.

    An event is a change to the store, or the end of a shard that is still being written.
    """
    event_counter = itertools.count()

    def add_kill_point(cls, method_name):
        original = getattr(cls, method_name)

        def call_or_kill(*arguments, **options):
            if next(event_counter) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        setattr(cls, method_name, call_or_kill)

    add_kill_point(ShardWriter, "finish")
    for store_class in (LocalStore, RemoteStore):
        for method_name in ("create_file", "compare_and_swap", "remove_files"):
            add_kill_point(store_class, method_name)
    invoke_cli(*arguments)


def pack_uninterrupted(manifest, dest, storage_options=None):
    return pack(manifest, dest, shard_size="50kB", jobs=1, storage_options=storage_options)


def pack_until_killed(kill_index, manifest, dest, storage_options, *extra_options):
    """Return whether the command was killed: it completes if it has at most `kill_index` events."""
    options = ["--shard-size", "50kB", "-j1", "--storage-options", json.dumps(storage_options), *extra_options]
    arguments = (kill_index, ["pack", manifest, dest, *options])
    process = multiprocessing.Process(target=run_with_kill_point, args=arguments)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "s3"])
def test_resume_after_a_kill_at_every_event_gives_identical_bytes(tmp_path, request, is_remote):
    manifest = write_manifest(tmp_path, 12)
    pack_uninterrupted(manifest, tmp_path / "reference")
    root = request.getfixturevalue("s3_url") if is_remote else tmp_path
    storage_options = request.getfixturevalue("minio").options if is_remote else {}
    stride = 3 if is_remote else 1  # A remote run is much slower.
    kill_index = 0
    while pack_until_killed(kill_index, manifest, dest := f"{root}/{kill_index}", storage_options):
        file_names = list(read_stored_files(dest, storage_options))
        if "shardio.json" in file_names:
            with pytest.raises(CorpusError, match="already"):
                pack_uninterrupted(manifest, dest, storage_options)
        else:
            with pytest.raises(CorpusError):
                read_samples_by_key(dest, storage_options=storage_options)
            checkpoint_names = [name for name in file_names if name.startswith("unfinished/shard")]
            assert pack_uninterrupted(manifest, dest, storage_options).reused_shard_count == len(checkpoint_names)
        assert read_stored_files(dest, storage_options) == read_stored_files(tmp_path / "reference")
        kill_index += stride
    assert kill_index >= 20


@pytest.mark.parametrize(("option", "new_keys"), [("--overwrite", generate_keys(3, 5)), ("--append", generate_keys(8))])
def test_overwrite_and_append_are_atomic(tmp_path, option, new_keys):
    old_manifest = write_manifest(tmp_path, 5, name="old.jsonl")
    new_manifest = write_manifest(tmp_path, 3, start=5, name="new.jsonl")
    observed_keys = set()
    for kill_index in range(100):
        dest = tmp_path / str(kill_index)
        pack_uninterrupted(old_manifest, dest)
        if not pack_until_killed(kill_index, new_manifest, dest, {}, option):
            break
        observed_keys.add(tuple(read_samples_by_key(dest)))
    assert observed_keys == {tuple(generate_keys(5)), tuple(new_keys)}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_workers_exit_with_their_parent(tmp_path, signal_number):
    write_manifest(tmp_path, 2)
    rows = [{"key": str(index), "audio_filepath": f"audio/utt-{index % 2}.flac"} for index in range(20_000)]
    manifest = write_jsonl(tmp_path / "m.jsonl", rows)
    command = build_cli_command("pack", manifest, tmp_path / "corpus", "--codec=opus", "--shard-size=200kB", "-j2")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "corpus/shard-000001.tar").exists():
            assert process.poll() is None
            time.sleep(0.05)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=20)
        assert "Traceback" not in stderr
    assert len(descendants) >= 2
    _, remaining = psutil.wait_procs(descendants, timeout=5)
    assert all(descendant.status() == psutil.STATUS_ZOMBIE for descendant in remaining)
