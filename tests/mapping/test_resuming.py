"""`map_batches` with kills, several ranks, and concurrent changes to the corpus."""

import itertools
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import shardio
from shardio.corpus.operations.verify import verify
from shardio.errors import MapError
from shardio.loading.distributed import DistributedInfo
from shardio.mapping import job, ranks
from shardio.storage import open_store
from tests.support.corpora import REPOSITORY_ROOT, build_torchrun_command, copy_corpus, flip_bit, write_corpus
from tests.support.crashes import SimulatedCrashError, crash_at_store_operation


def copy_audio(batch):
    return {"codes": batch["audio"], "codes_lens": batch["audio_lens"]}


def run_job(corpus, function=copy_audio, name="job", **settings):
    return shardio.map_batches(shardio.Dataset(corpus, batch_size=2, **settings), function, name=name)


def count_results(corpus, storage_options=None):
    samples = [sample for sample in shardio.Corpus(corpus, storage_options) if "codes" in sample]
    assert all(np.array_equal(sample["codes"], sample["audio"]) for sample in samples)
    return len(samples)


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_crash_at_any_store_operation_leaves_the_old_or_the_new_version(storage, tmp_path, request, monkeypatch):
    monkeypatch.setattr(job, "_MAX_BUFFER_SAMPLES", 1)
    root = request.getfixturevalue("s3_url") if storage == "s3" else tmp_path
    options = request.getfixturevalue("minio").options if storage == "s3" else None
    template = write_corpus(tmp_path / "template", 4)
    outcomes = set()
    for operation_index in itertools.count():
        corpus = copy_corpus(template, f"{root}/{operation_index}", options)
        try:
            with crash_at_store_operation(operation_index):
                run_job(corpus, storage_options=options)
            break
        except SimulatedCrashError:
            pass
        outcomes.add((count_results(corpus, options), run_job(corpus, storage_options=options).computed))
        assert count_results(corpus, options) == 4
        assert not open_store(corpus, options).list_file_sizes("staging")
    assert outcomes == {(0, 4), (0, 2), (0, 0), (4, 0)}


def test_killed_torchrun_job_resumes_on_another_world_size(corpus_copy, tmp_path):
    command = build_torchrun_command(2, Path(__file__).with_name("rank_script.py"), corpus_copy, tmp_path)
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "SIGKILL" in result.stderr, result.stderr
    assert (tmp_path / "0.log").read_text() == repr([60, 0, "job 'raise_on_one_rank'"])
    assert (tmp_path / "1.log").read_text() == repr([60, 0, "rank 0 failed"])
    assert count_results(corpus_copy) == 0

    # These ranks run one after the other, like the tasks of a job array.
    reports = [run_job(corpus_copy, name="second", rank=rank, world_size=3) for rank in range(3)]
    assert sum(report.computed for report in reports) == 120 - 60 - 20
    assert [report.is_published for report in reports] == [False, False, True]
    assert count_results(corpus_copy) == 120
    assert verify(corpus_copy).ok


def test_rank_waits_only_while_another_sends_heartbeats(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(ranks, "_has_launcher_store", lambda distributed: True)
    monkeypatch.setattr(ranks, "_connect_to_torchrun", lambda: store)
    monkeypatch.setattr(ranks, "_HEARTBEAT_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(ranks, "_HEARTBEAT_TIMEOUT_SECONDS", 0.5)

    def run_phase(rank, seconds):
        with ranks.RankGroup(DistributedInfo(rank, 2)).run_phase("compute"):
            threading.Event().wait(seconds)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_phase, [0, 1], [0, 1]))
    with pytest.raises(MapError, match="has not called map_batches"):
        run_phase(0, 0)


@pytest.mark.parametrize("offset", [20, -20])
def test_corrupt_staging_file_is_recomputed(tmp_path, offset):
    corpus = write_corpus(tmp_path / "corpus", 4)
    run_job(corpus, rank=0, world_size=2)
    flip_bit(next(corpus.glob("staging/*")), offset)
    if offset < 0:  # A body is not read until it is published.
        with pytest.raises(MapError, match="checksum"):
            run_job(corpus)
    assert run_job(corpus).computed == (2 if offset < 0 else 4)
    assert count_results(corpus) == 4


def test_staged_results_survive_an_append_but_not_an_overwrite(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", 4)
    run_job(corpus, rank=0, world_size=2)
    shutil.copytree(corpus / "staging", tmp_path / "staging")
    write_corpus(corpus, 2, start=4, append=True)
    assert run_job(corpus).computed == 4

    write_corpus(corpus, 4, overwrite=True)
    shutil.copytree(tmp_path / "staging", corpus / "staging")
    assert run_job(corpus).computed == 4
    assert not (corpus / "staging").exists()


def test_overwrite_during_a_job_discards_its_results(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", 2)

    def overwrite_corpus(batch):
        write_corpus(corpus, 2, overwrite=True)
        return copy_audio(batch)

    with pytest.raises(MapError, match="overwritten"):
        run_job(corpus, overwrite_corpus)
    assert count_results(corpus) == 0
    assert not (corpus / "staging").exists()
