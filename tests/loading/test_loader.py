"""The position, state, resources and shutdown of a `Loader`."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import UserDict, namedtuple
from dataclasses import dataclass, field
from itertools import islice
from subprocess import PIPE

import psutil
import pytest

from shardio import Dataset, Loader, ResumeError
from shardio.concurrency import get_cpu_count
from shardio.loading.distributed import get_local_world_size
from tests.support.corpora import generate_keys, get_expected_pcm, write_corpus
from tests.support.invariants import assert_audio_matches_source, get_non_repeat_keys, to_comparable


def create_loader(corpus, **dataset_options):
    return Loader(Dataset(corpus, batch_duration=2, **dataset_options))


def read_epoch(corpus, epoch):
    """Return the expected batches of `epoch`, from a `Dataset` without a `Loader`."""
    dataset = Dataset(corpus, batch_duration=2)
    dataset.set_epoch(epoch)
    return to_comparable(dataset)


def test_shuffled_loader_continues_across_loops_and_advances_its_epoch(corpus):
    loader = create_loader(corpus)
    step_count = len(loader)
    iter(loader)
    batches = list(islice(loader, 3))
    assert len(loader) == step_count
    batches += islice(loader, step_count - 3)  # Like Lightning, this stops before StopIteration is raised.
    assert to_comparable(batches) == read_epoch(corpus, 0)
    assert loader.epoch == 1
    assert to_comparable(loader) == read_epoch(corpus, 1)


@pytest.mark.parametrize("shuffle", [True, False])
def test_stream_continues_across_epochs(corpus, shuffle):
    reference_loader = create_loader(corpus, shuffle=shuffle)
    expected_batches = [batch for _ in range(3) for batch in reference_loader]
    loader = create_loader(corpus, shuffle=shuffle)
    batches = list(islice(loader.stream(), 3))
    batches += islice(loader.stream(), len(expected_batches) - 3)
    assert to_comparable(batches) == to_comparable(expected_batches)


def test_unshuffled_loader_restarts_at_each_loop(corpus):
    loader = create_loader(corpus, shuffle=False)
    next(iter(loader))
    for _ in range(2):
        assert get_non_repeat_keys(loader) == generate_keys(120)


@pytest.mark.parametrize(
    "set_epoch", [Loader.set_epoch, lambda loader, epoch: loader.dataset.set_epoch(epoch)], ids=["loader", "dataset"]
)
def test_set_epoch_seeks_to_another_epoch_and_keeps_the_position_in_the_current_one(corpus, set_epoch):
    loader = create_loader(corpus)
    set_epoch(loader, 5)
    first_batches = list(islice(loader, 2))

    resumed_loader = create_loader(corpus)
    resumed_loader.load_state_dict(loader.state_dict())
    resumed_loader.load_state_dict(loader.state_dict())  # Loading is idempotent.
    set_epoch(resumed_loader, 5)
    assert to_comparable([*first_batches, *resumed_loader]) == read_epoch(corpus, 5)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("consumed_step_count", [0, 2, -1])
def test_peeks_before_training_consume_nothing(corpus, shuffle, consumed_step_count):
    reference_loader = create_loader(corpus, shuffle=shuffle)
    loader = create_loader(corpus, shuffle=shuffle)
    expected_batches = to_comparable(create_loader(corpus, shuffle=shuffle))[consumed_step_count:]
    if consumed_step_count:
        list(islice(reference_loader, consumed_step_count % len(reference_loader)))
        loader.load_state_dict(reference_loader.state_dict())
    assert to_comparable([next(iter(loader))]) == expected_batches[:1]
    assert loader.epoch == 0
    assert consumed_step_count or loader.state_dict() == reference_loader.state_dict()
    retained_iterator = iter(loader)
    next(retained_iterator)
    loader.set_epoch(0)
    assert to_comparable(loader) == expected_batches


def test_peek_between_epochs_consumes_nothing(corpus):
    loader = create_loader(corpus)
    for epoch in range(5):
        next(iter(loader))
        assert to_comparable(loader) == read_epoch(corpus, epoch)


def test_training_with_one_loop_per_step_makes_progress(corpus):
    loader = create_loader(corpus)
    first_epoch = read_epoch(corpus, 0)
    batches = [next(iter(loader)) for _ in range(3 + len(first_epoch) + 2)]
    assert to_comparable(batches[3:]) == first_epoch + read_epoch(corpus, 1)[:2]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("is_dataset_call", [True, False])
def test_set_epoch_after_a_state_of_the_last_step_does_not_repeat_the_epoch(corpus, shuffle, is_dataset_call):
    reference_loader = create_loader(corpus, shuffle=shuffle)
    states = [reference_loader.state_dict() for _ in reference_loader]
    loader = create_loader(corpus, shuffle=shuffle)
    loader.load_state_dict(states[-1])
    next(iter(loader))
    batches_by_epoch = []
    for epoch in range(2):
        (loader.dataset if is_dataset_call else loader).set_epoch(epoch)
        batches_by_epoch.append(to_comparable(loader))
    assert batches_by_epoch == [[], to_comparable(reference_loader)]


def test_count_remaining_steps_includes_a_changed_budget(corpus):
    first_loader = create_loader(corpus)
    list(islice(first_loader, 5))
    loader = Loader(Dataset(corpus, batch_duration=1))
    loader.load_state_dict(first_loader.state_dict())
    step_count = loader.count_remaining_steps(3)
    assert step_count == sum(1 for _ in range(3) for _ in loader)
    assert loader.count_remaining_steps(3) == 0


def test_dataset_set_epoch_rewinds_a_loader_to_epoch_zero(corpus):
    loader = create_loader(corpus)
    first_epoch = to_comparable(loader)
    loader.dataset.set_epoch(0)
    assert to_comparable(loader) == first_epoch


def test_stale_iterator_raises_instead_of_repeating_batches(corpus):
    loader = create_loader(corpus)
    stale_iterator = iter(loader)
    list(islice(stale_iterator, 2))
    next(iter(loader))
    with pytest.raises(RuntimeError, match="position was changed"):
        next(stale_iterator)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_retained_views_of_batches_are_never_overwritten(corpus, worker_count):
    loader = Loader(Dataset(corpus, batch_duration=2), num_workers=worker_count)
    views = [(batch["key"][0], batch["audio"][0, :800].numpy()) for batch in islice(loader.stream(), 0, 40, 3)]
    assert_audio_matches_source(loader)
    assert all((view * 2**15 == get_expected_pcm(key)[:800]).all() for key, view in views)


def test_drop_last_with_fewer_samples_than_ranks_gives_empty_epochs(corpus):
    loader = create_loader(corpus, rank=0, world_size=200, drop_last=True)
    assert len(loader) == 0
    assert list(loader) == []
    assert loader.epoch == 1
    assert list(loader.stream()) == []


def test_state_is_small_and_resumes_on_a_moved_corpus(corpus, corpus_copy):
    loader = create_loader(corpus)
    first_batches = list(islice(loader, 4))
    state_json = json.dumps(loader.state_dict())
    assert len(state_json) < 1000

    resumed_loader = create_loader(corpus_copy)
    resumed_loader.load_state_dict(json.loads(state_json))
    assert to_comparable([*first_batches, *resumed_loader]) == read_epoch(corpus, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 3}, "seed=0 is now seed=3"),
        ({"max_duration": 0.3}, r"had the filters \[\] and now has \[max_duration=0.3\]"),
        ({"shuffle": False}, "shuffle=True is now shuffle=False"),
    ],
)
def test_state_with_different_settings_raises_with_both_values(corpus, options, message):
    state = create_loader(corpus).state_dict()
    with pytest.raises(ResumeError, match=message):
        create_loader(corpus, **options).load_state_dict(state)


def test_state_of_a_different_corpus_raises(corpus, tmp_path):
    state = create_loader(corpus).state_dict()
    other_corpus = write_corpus(tmp_path, 120, start=1)
    with pytest.raises(ResumeError, match=r"was added, with 120 samples; .* was removed"):
        create_loader(other_corpus).load_state_dict(state)


@pytest.mark.parametrize(
    "overrides",
    [
        {"version": 2},
        {"version": 3},
        {"dataset": None},
        {"epoch": "1"},
        {"window_start": 121},
        {"legs": [[0] * 7]},
        {"legs": [[1]]},
    ],
)
def test_corrupt_or_newer_state_raises(corpus, overrides):
    state = create_loader(corpus).state_dict() | overrides
    with pytest.raises(ResumeError):
        create_loader(corpus).load_state_dict(state)


Pair = namedtuple("Pair", "first rest")


@dataclass
class CustomBatch:
    contents: object
    label: str = field(init=False, default="")


def test_nested_containers_of_a_custom_batch_are_moved_to_the_device(corpus):
    def collate_samples(samples):
        pair = Pair(samples[0]["audio"], [samples[1]["audio"], samples[1]["text"]])
        batch = CustomBatch(UserDict(pair=pair))
        batch.label = "set after init"
        return batch

    batch = next(iter(Loader(Dataset(corpus, batch_size=2, collate_fn=collate_samples), device="meta")))
    pair = batch.contents["pair"]
    assert batch.label == "set after init"
    assert pair.first.is_meta
    assert pair.rest[0].is_meta
    assert pair.rest[1].startswith("text of")


def test_default_thread_count_is_the_cpu_count_per_local_rank(corpus, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert get_cpu_count(get_local_world_size()) == 1
    thread_ids = set()

    def record_thread_id(sample, rng):
        thread_ids.add(threading.get_ident())
        return sample

    list(create_loader(corpus, preprocess=record_thread_id))
    assert len(thread_ids) == 1


@pytest.mark.parametrize("worker_count", [0, 2])
def test_breaking_out_of_loops_leaks_no_threads_files_or_processes(corpus, worker_count):
    def count_resources():
        process = psutil.Process()
        return {
            "threads": sum(thread.name.startswith("shardio") for thread in threading.enumerate()),
            "files": sum(str(corpus) in file.path for file in process.open_files()),
            # Workers are children of the fork server.
            "processes": len(process.children(recursive=True)),
        }

    # The pipeline keeps running between loops, so the counts are stable only after `close`.
    loader = Loader(Dataset(corpus, batch_size=1), num_workers=worker_count)
    list(islice(loader, 12))
    loader.close()
    initial_counts = count_resources()

    for _ in range(5):
        list(islice(loader, 12))
    loader.close()
    for resource, count in count_resources().items():
        assert count <= initial_counts[resource], resource


# Reads two batches. Then it reads the rest of the epoch or exits, depending on the line that it receives.
TRAINING_SCRIPT = """
import sys, shardio
loader = shardio.Loader(shardio.Dataset(sys.argv[1], batch_size=20, shuffle=False), num_workers=int(sys.argv[2]))
batches = iter(loader)
next(batches)
next(batches)
print("running", flush=True)
if sys.stdin.readline() == "continue\\n":
    list(batches)
"""


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("is_interrupted", [False, True], ids=["exit", "SIGINT"])
def test_exit_and_sigint_do_not_wait_for_a_stalled_request(http_server, is_interrupted, worker_count):
    http_server.faults = ["stall"]
    http_server.fault_path_filter = "shard-000003.tar"
    command = [sys.executable, "-c", TRAINING_SCRIPT, http_server.url, str(worker_count)]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True, start_new_session=True) as process:
        assert process.stdout.readline() == "running\n"
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.stdin.write("continue\n" if is_interrupted else "exit\n")
        process.stdin.flush()
        if is_interrupted:
            time.sleep(1)
            os.killpg(process.pid, signal.SIGINT)
        _, stderr = process.communicate(timeout=14)

    assert "stall" in http_server.injected_faults
    assert process.returncode == (-signal.SIGINT if is_interrupted else 0), stderr
    _, running_descendants = psutil.wait_procs(descendants, timeout=5)
    assert not running_descendants


def test_workers_exit_when_the_training_process_is_killed(corpus):
    command = [sys.executable, "-c", TRAINING_SCRIPT, corpus, "2"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        assert process.stdout.readline() == "running\n"
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    _, remaining = psutil.wait_procs(descendants, timeout=5)
    assert len(descendants) >= 2
    assert all(descendant.status() == psutil.STATUS_ZOMBIE for descendant in remaining)
