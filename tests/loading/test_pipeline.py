"""The lifetime of a loader's pipeline, and the separation of the sampler from decoding."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from itertools import islice

import psutil
import pytest

from shardio import CorruptShardError, Dataset, Loader, Source
from shardio.dataset.sample_index import SampleIndex
from shardio.transforms import LogMel, Speed
from tests.support.corpora import flip_bit, generate_keys
from tests.support.invariants import get_non_repeat_keys, to_comparable

TIMEOUT_SECONDS = 30


def add_process_id(sample, rng):
    return sample | {"process_id": os.getpid()}


def get_process_ids(batches):
    return {process_id for batch in batches for process_id in batch["process_id"]}


def test_workers_continue_across_epochs_and_loops(corpus):
    loader = Loader(Dataset(corpus, batch_size=8, preprocess=add_process_id), num_workers=2)
    worker_ids = get_process_ids(loader)
    assert len(worker_ids) == 2
    loader.set_epoch(1)
    assert get_process_ids(islice(loader, 4)) == worker_ids
    assert get_process_ids(loader) == get_process_ids(loader) == worker_ids


@pytest.mark.parametrize("shuffle", [True, False])
def test_next_epoch_is_prefetched_before_its_loop_starts(corpus, shuffle):
    call_count = threading.Semaphore(0)

    def count_call(sample, rng):
        call_count.release()
        return sample

    loader = Loader(Dataset(corpus, batch_size=8, shuffle=shuffle, preprocess=count_call), prefetch=2)
    assert sorted(get_non_repeat_keys(loader)) == sorted(generate_keys(120))
    assert all(call_count.acquire(timeout=TIMEOUT_SECONDS) for _ in range(120 + 2 * 8))
    assert (loader.epoch, loader.state_dict()["step"], loader.stats.samples) == (1, 0, 120)


@pytest.mark.parametrize("release", [Loader.close, lambda loader: None], ids=["close", "drop"])
def test_closing_or_dropping_a_loader_stops_its_workers(corpus, release):
    loader = Loader(Dataset(corpus, batch_size=8, preprocess=add_process_id), num_workers=2)
    workers = [psutil.Process(process_id) for process_id in get_process_ids(loader)]
    gc.disable()  # Reference counting alone must be enough.
    try:
        release(loader)
        if release is not Loader.close:
            del loader
        assert not psutil.wait_procs(workers, timeout=TIMEOUT_SECONDS)[1]
    finally:
        gc.enable()


@pytest.mark.parametrize("interrupt", [Loader.close, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_closed_or_pickled_loader_continues_at_its_position(corpus, interrupt):
    loader = Loader(dataset := Dataset(corpus, batch_duration=2))
    batches = list(islice(loader, 3))
    batches += interrupt(loader) or loader
    assert to_comparable(batches) == to_comparable(dataset)


def test_changing_the_world_size_between_loops_discards_prefetched_batches(corpus, monkeypatch):
    loader = Loader(Dataset(corpus, batch_duration=2))
    list(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    expected = Dataset(corpus, batch_duration=2, rank=1, world_size=2)
    expected.set_epoch(1)
    assert to_comparable(loader) == to_comparable(expected)


def test_interleaved_loops_over_an_unshuffled_loader_are_independent(corpus):
    loader = Loader(Dataset(corpus, batch_size=30, shuffle=False))
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert get_non_repeat_keys(first) == get_non_repeat_keys(second) == generate_keys(120)


def test_epochs_whose_last_buffer_is_dropped_keep_their_boundaries(corpus):
    settings = {"batch_size": 1, "shuffle_buffer_size": 1, "drop_last": True, "rank": 3, "world_size": 7}
    loader = Loader(Dataset(corpus, **settings))
    expected = Dataset(corpus, **settings)
    for epoch in range(3):
        expected.set_epoch(epoch)
        assert loader.epoch == epoch
        assert to_comparable(loader) == to_comparable(expected)


def test_forked_child_does_not_stop_the_workers_of_its_parent(corpus):
    loader = Loader(Dataset(corpus, batch_size=8, preprocess=add_process_id), num_workers=2)
    worker_ids = get_process_ids(loader)
    child = multiprocessing.get_context("fork").Process(target=loader.close)
    child.start()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0
    assert get_process_ids(loader) == worker_ids


@pytest.mark.parametrize("worker_count", [0, 2])
def test_exit_with_a_running_pipeline_prints_nothing(corpus, worker_count):
    script = f"""
import shardio
loader = shardio.Loader(shardio.Dataset({str(corpus)!r}, batch_size=8), num_workers={worker_count})
list(loader)
batches = iter(loader)
next(batches)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_len_and_state_dict_have_no_side_effects(corpus):
    loader = Loader(Dataset(corpus, batch_duration=2))
    list(islice(loader, 3))
    expected_state = loader.state_dict()
    loader.dataset.set_epoch(5)
    assert (len(loader), loader.state_dict()["epoch"]) == (len(loader.dataset), 5)
    loader.dataset.set_epoch(0)
    assert loader.state_dict() == expected_state


@pytest.mark.parametrize("worker_count", [0, 2])
def test_corruption_error_has_the_shard_and_the_key(corpus_copy, worker_count):
    shard = corpus_copy / "shard-000000.tar"
    flip_bit(shard, 1000)
    with pytest.raises(CorruptShardError) as raised:
        list(Loader(Dataset(corpus_copy, batch_size=8), num_workers=worker_count))
    assert (raised.value.url, raised.value.key) == (str(shard), "utt-0")


def test_workers_receive_no_sampler_state(corpus):
    dataset = Dataset(corpus, batch_duration=2, max_duration=0.4, transforms=[Speed()])
    assert SampleIndex.__name__.encode() in pickle.dumps(dataset.index)
    assert SampleIndex.__name__.encode() not in pickle.dumps(dataset.spec)


def test_reprs_show_the_settings_and_the_position(corpus):
    dataset = Dataset(corpus, batch_duration=2, seed=3, transforms=[Speed(), LogMel()], preprocess=add_process_id)
    expected = (
        f"Dataset('{corpus}', samples=120, batch_duration=2.0, seed=3, preprocess=add_process_id, "
        "transforms=[Speed, LogMel])"
    )
    assert repr(dataset) == expected
    loader = Loader(dataset, num_threads=2)
    next(loader.stream())
    assert repr(loader) == f"Loader({expected}, device='cpu', num_threads=2, prefetch=3, epoch=0, step=1)"


def test_reprs_hold_no_credentials(http_server):
    url = f"{http_server.url.replace('//', '//user:secret@')}?token=secret"
    dataset = Dataset(Source(url), batch_size=8, storage_options={"headers": {"X-Token": "secret"}})
    assert "secret" not in repr(Loader(dataset))
