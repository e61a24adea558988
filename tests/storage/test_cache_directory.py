"""Private cache directories, their locks and their LRU eviction."""

import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardio.storage.cache_directory import (
    create_private_directory,
    evict_entries,
    get_private_directory,
    list_entries,
    lock_entry,
    lock_file,
    lock_key,
    pin_entry,
)

LOCK_HOLDER_SCRIPT = """
import sys
from pathlib import Path
from shardio.storage.cache_directory import lock_entry, lock_file, pin_entry

directory = Path(sys.argv[1])
with lock_entry(directory / "released"):
    pass
with lock_entry(directory / "pinned"):
    pin_entry(directory / "pinned")
with lock_file(directory / "build.lock"):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def lock_holder(tmp_path):
    """A process that has pinned the entry `pinned` and holds `build.lock`."""
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def write_entries(directory, names):
    """Write a 10-byte file for each of `names`, from the least to the most recently used."""
    for mtime, name in enumerate(names):
        (directory / name).write_bytes(bytes(10))
        os.utime(directory / name, (mtime, mtime))


def list_entry_names(directory):
    return [entry.name for entry in list_entries(directory)]


def remove_unpinned_entry(entry):
    with lock_entry(entry, exclusive=True):
        entry.unlink()


def test_directory_is_created_with_or_reset_to_mode_0700(tmp_path):
    cache_root = tmp_path / "cache"
    directory = get_private_directory(cache_root, "columns")
    assert not cache_root.exists()
    for _ in range(2):
        assert create_private_directory(cache_root, "columns") == directory
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        directory.chmod(0o777)


def test_directory_of_another_user_is_rejected(tmp_path, monkeypatch):
    other_user_id = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_user_id)
    with pytest.raises(PermissionError, match="another user"):
        create_private_directory(tmp_path, "columns")


def test_file_lock_calls_on_wait_only_under_contention(tmp_path):
    path = tmp_path / "build.lock"
    is_waiting = threading.Event()

    def acquire_lock():
        with lock_file(path, on_wait=is_waiting.set):
            pass

    acquire_lock()
    assert not is_waiting.is_set()
    with ThreadPoolExecutor(1) as pool:
        with lock_file(path):
            future = pool.submit(acquire_lock)
            assert is_waiting.wait(10)
            assert not future.done()
        future.result(10)


def test_file_lock_is_released_despite_a_duplicate_descriptor(tmp_path):
    with lock_file(tmp_path / "build.lock"):
        [descriptor] = [file.fd for file in psutil.Process().open_files() if file.path == str(tmp_path / "build.lock")]
        duplicate = os.dup(descriptor)  # A forked worker inherits one.
    with lock_file(tmp_path / "build.lock", timeout=0):
        os.close(duplicate)


def test_key_lock_is_exclusive_and_leaves_no_file(tmp_path):
    counter_path = tmp_path / "counter"
    counter_path.write_text("0")

    def increment_counter(_):
        with lock_key(counter_path):
            counter_path.write_text(str(int(counter_path.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment_counter, range(400)))
    assert counter_path.read_text() == "400"
    assert os.listdir(tmp_path) == ["counter"]


def test_file_lock_is_released_when_its_process_is_killed(tmp_path, lock_holder):
    with pytest.raises(BlockingIOError), lock_file(tmp_path / "build.lock", timeout=0):
        pass
    lock_holder.kill()
    lock_holder.wait()
    with lock_file(tmp_path / "build.lock", timeout=0):
        pass


def test_entries_are_listed_most_recently_used_first_without_lock_files(tmp_path):
    write_entries(tmp_path, ["b", ".lock", "a", "build.lock", "c"])
    assert list_entry_names(tmp_path) == ["c", "a", "b"]
    assert list_entries(tmp_path, "a*") == [tmp_path / "a"]


@pytest.mark.parametrize(
    ("limits", "expected_names"),
    [
        ({"max_bytes": 30}, ["c", "b", "a"]),
        ({"max_bytes": 29}, ["c", "b"]),
        ({"max_bytes": 0}, []),
        ({"max_bytes": 30, "max_count": 1}, ["c"]),
    ],
)
def test_least_recently_used_entries_are_evicted(tmp_path, limits, expected_names):
    write_entries(tmp_path, ["a", "b", "c"])
    assert evict_entries(tmp_path, **limits) == 10 * len(expected_names)
    assert list_entry_names(tmp_path) == expected_names


def test_eviction_ignores_lock_files_and_names_outside_the_pattern(tmp_path):
    write_entries(tmp_path, ["usage", "a-0.lock", "a-1", "a-2"])
    assert evict_entries(tmp_path, max_bytes=10, pattern="*-*") == 10
    assert sorted(os.listdir(tmp_path)) == ["a-0.lock", "a-2", "usage"]


def test_size_of_a_directory_entry_is_that_of_its_contents(tmp_path):
    for mtime, name in enumerate(["old", "new"]):
        (tmp_path / name).mkdir()
        write_entries(tmp_path / name, ["a", "b"])
        os.utime(tmp_path / name, (mtime, mtime))
    assert evict_entries(tmp_path, max_bytes=39, remove_entry=shutil.rmtree) == 20
    assert list_entry_names(tmp_path) == ["new"]


def test_entry_pinned_by_this_process_is_not_evicted(tmp_path):
    write_entries(tmp_path, ["pinned", "unpinned"])
    pin_entry(tmp_path / "pinned")
    assert evict_entries(tmp_path, max_bytes=0, remove_entry=remove_unpinned_entry) == 10
    assert list_entry_names(tmp_path) == ["pinned"]


def test_entry_pinned_by_another_process_is_evicted_only_after_it_exits(tmp_path, lock_holder):
    write_entries(tmp_path, ["pinned", "released"])
    evict_entries(tmp_path, max_bytes=0, remove_entry=remove_unpinned_entry)
    assert list_entry_names(tmp_path) == ["pinned"]
    lock_holder.kill()
    lock_holder.wait()
    evict_entries(tmp_path, max_bytes=0, remove_entry=remove_unpinned_entry)
    assert list_entry_names(tmp_path) == []
