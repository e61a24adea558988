"""The recipes of docs/trainers.md, on two ranks in separate processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.corpora import REPOSITORY_ROOT, build_torchrun_command, generate_keys, get_expected_pcm, write_corpus
from tests.support.servers import find_free_port
from tests.trainers.recording_model import find_seed_with_uneven_epochs, get_expected_batches

SCRIPT_PATH = Path(__file__).with_name("run_recipes.py")
WORLD_SIZE = 2
VALIDATION_SAMPLE_COUNT = 7


def compute_expected_loss(sample_count):
    first_frames = [get_expected_pcm(key)[0] for key in generate_keys(sample_count)]
    return pytest.approx(np.mean(first_frames) / 2**15, abs=1e-6)


def launch_ranks(command, directory):
    """Run `command` and return the results of each rank."""
    write_corpus(directory / "validation", VALIDATION_SAMPLE_COUNT)
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "PYTHONPATH": str(REPOSITORY_ROOT),
        "ACCELERATE_USE_CPU": "true",
    }
    subprocess.run(list(map(str, command)), env=environment, check=True)
    return [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(WORLD_SIZE)]


def assert_resume_matches_uninterrupted_run(results_by_rank, heading, corpus, seed, step_count):
    for rank, results in enumerate(results_by_rank):
        uninterrupted = results[heading]["uninterrupted"]
        preempted = results[heading]["preempted"]
        resumed = results[heading]["resumed"]
        assert uninterrupted["batches"] == get_expected_batches(corpus, seed, step_count, rank, WORLD_SIZE)
        checkpoint_step = step_count - len(resumed["batches"])
        assert checkpoint_step > 8
        assert 0 <= len(preempted["batches"]) - checkpoint_step <= 8
        assert preempted["batches"][:checkpoint_step] + resumed["batches"] == uninterrupted["batches"]
        assert resumed["weight"] == uninterrupted["weight"] != 0
        assert uninterrupted["validation_loss"] == compute_expected_loss(VALIDATION_SAMPLE_COUNT)
        assert resumed["validation_loss"] == compute_expected_loss(VALIDATION_SAMPLE_COUNT)


def test_recipes_resume_under_torchrun(corpus, tmp_path, subtests):
    seed, epoch_step_counts = find_seed_with_uneven_epochs(corpus, WORLD_SIZE)
    step_count = sum(epoch_step_counts)
    headings = ["Plain DDP", "Accelerate", "transformers"]
    command = build_torchrun_command(WORLD_SIZE, SCRIPT_PATH, tmp_path, corpus, seed, *headings)
    results_by_rank = launch_ranks(command, tmp_path)
    for heading in headings:
        with subtests.test(heading):
            assert_resume_matches_uninterrupted_run(results_by_rank, heading, corpus, seed, step_count)
    for results in results_by_rank:
        with subtests.test("the Accelerate scheduler takes one step per batch, and ends at 0"):
            for run_name in ("uninterrupted", "resumed"):
                assert results["Accelerate"][run_name]["schedule"] == [step_count, 0]
        with subtests.test("transformers gives tensor-parallel ranks the same batches"):
            assert results["tensor_parallel_trainer"]["batches"] == get_expected_batches(corpus, 0, 3)
            assert sorted(results["tensor_parallel_trainer"]["labels"]) == list(range(120))
        with subtests.test("double sharding raises"):
            assert all("a second time" in message for message in results["double_sharding_errors"])
        with subtests.test("transformers predicts each sample once"):
            assert sorted(results["predictions"]["labels"]) == list(range(120))
            assert results["predictions"]["loss"] == compute_expected_loss(120)
    with subtests.test("tensor-parallel ranks get the same batches"):
        first_rank_keys, second_rank_keys = (results["tensor_parallel_keys"] for results in results_by_rank)
        assert first_rank_keys == second_rank_keys
        assert sorted(key for batch_keys in first_rank_keys for key in batch_keys) == sorted(generate_keys(120))


def test_lightning_recipe_resumes_under_its_subprocess_launcher(corpus, tmp_path):
    seed, epoch_step_counts = find_seed_with_uneven_epochs(corpus, WORLD_SIZE)
    results_by_rank = launch_ranks([sys.executable, SCRIPT_PATH, tmp_path, corpus, seed, "Lightning"], tmp_path)
    step_count = sum(epoch_step_counts)
    assert_resume_matches_uninterrupted_run(results_by_rank, "Lightning", corpus, seed, step_count)
