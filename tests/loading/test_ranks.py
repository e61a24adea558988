"""How a process finds its rank, and how ranks detect that their datasets differ."""

import multiprocessing
import os
import pickle
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardio
from shardio import Dataset, Loader, SettingsError
from shardio.loading import rank_agreement
from shardio.loading.distributed import get_local_world_size
from tests.support.corpora import generate_keys, write_corpus
from tests.support.invariants import get_non_repeat_keys

SLURM_ALLOCATION = {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4", "SLURM_PROCID": "0"}
SRUN_TASK = SLURM_ALLOCATION | {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("environment", "expected", "local_world_size"),
    [
        (SRUN_TASK, (3, 4), 4),
        (SLURM_ALLOCATION, (0, 1), 1),
        (SRUN_TASK | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "1234"}, (0, 1), 1),
        (SRUN_TASK | {"RANK": "9", "WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "8"}, (9, 32), 8),
        ({"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, (5, 6), 3),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, (1, 2), 2),
    ],
)
def test_launcher_provides_the_rank(corpus, monkeypatch, environment, expected, local_world_size):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert Dataset(corpus, batch_size=4).distributed == expected
    assert get_local_world_size() == local_world_size


@pytest.mark.parametrize("worker_count", [0, 1])
def test_data_loader_warns_once_if_it_repeats_a_shuffled_epoch(corpus, worker_count, tmp_path):
    def record_warnings():
        def append_message(message, *_):
            with open(tmp_path / "warnings.txt", "a") as file:
                file.write(f"{message}\n" * ("set_epoch" in str(message)))

        warnings.simplefilter("always")
        warnings.showwarning = append_message

    dataset = Dataset(corpus, batch_size=10)
    options = {"num_workers": 1, "multiprocessing_context": "fork"} if worker_count else {}
    data_loader = DataLoader(dataset, batch_size=None, **options)
    (tmp_path / "warnings.txt").touch()
    with warnings.catch_warnings():
        record_warnings()
        next(iter(data_loader))
        list(data_loader)
        dataset.set_epoch(1)
        list(data_loader)
        assert (tmp_path / "warnings.txt").read_text() == ""
        list(data_loader)
        list(data_loader)
    (message,) = (tmp_path / "warnings.txt").read_text().splitlines()
    assert "repeats the shuffled batches of epoch 1" in message


def capture_error(iterable):
    """Return the message of the error that precedes the first batch, and wait for the other rank."""
    try:
        next(iter(iterable))
    except SettingsError as error:
        return str(error)
    finally:
        dist.barrier()
    return None


def run_rank(rank, directory, pickled_dataset):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank_agreement._TIMEOUT_SECONDS = 0.3
    corpus = directory / "corpus"
    early_dataset = pickle.loads(pickled_dataset)
    dist.init_process_group("gloo", init_method=f"file://{directory}/rendezvous", rank=rank, world_size=2)
    forking_options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    results = {"forked worker keys": get_non_repeat_keys(DataLoader(early_dataset, **forking_options))}

    validation_dataset = Dataset(corpus, batch_size=5, shuffle=False)
    if rank == 0:  # Neither of these is a disagreement, and neither waits for the other rank.
        list(Dataset(corpus, batch_size=9, world_size=1))
        next(iter(validation_dataset))
    dist.barrier()
    results["equal"] = capture_error(Loader(Dataset(corpus, batch_size=6)))
    results["seed"] = capture_error(Loader(Dataset(corpus, batch_size=6, seed=10 + rank)))
    results["batching"] = capture_error(DataLoader(Dataset(corpus, batch_size=20 + rank), **forking_options))
    if rank == 0:
        dataset = Dataset(corpus, batch_size=30)
        shardio.annotate(corpus, {"utt-0": {"text": "corrected"}})
    dist.barrier()
    results["annotations"] = capture_error(dataset if rank == 0 else Dataset(corpus, batch_size=30))
    dist.destroy_process_group()
    return results


def read_in_subgroup(rank, corpus, rendezvous_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank_agreement._TIMEOUT_SECONDS = 0.5
    dist.init_process_group("gloo", init_method=f"file://{rendezvous_path}", rank=rank, world_size=4)
    errors = []
    for seed in (rank // 2, 10 + rank):
        dataset = Dataset(corpus, batch_size=6, seed=seed, rank=rank % 2, world_size=2)
        dist.barrier()
        errors.append(capture_error(dataset))
    dist.destroy_process_group()
    return errors


def test_subgroups_can_have_different_seeds_but_their_ranks_cannot(corpus, tmp_path):
    with ProcessPoolExecutor(4, multiprocessing.get_context("forkserver")) as pool:
        results = pool.map(read_in_subgroup, range(4), 4 * [corpus], 4 * [tmp_path / "rendezvous"])
        subgroup_seed_errors, rank_seed_errors = zip(*results, strict=True)
    assert not any(subgroup_seed_errors)
    assert any(rank_seed_errors)


def test_two_ranks_split_an_early_pickle_and_detect_different_datasets(tmp_path):
    pickled_dataset = pickle.dumps(Dataset(write_corpus(tmp_path / "corpus", 40), batch_size=4))
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
        results = list(pool.map(run_rank, range(2), 2 * [tmp_path], 2 * [pickled_dataset]))
    assert sorted(key for result in results for key in result["forked worker keys"]) == sorted(generate_keys(40))
    assert [result["equal"] for result in results] == [None, None]
    for difference in ("seed", "batching", "annotations"):
        assert any(f"{difference} is " in (result[difference] or "") for result in results)
