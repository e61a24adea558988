"""The threads in which transforms run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch

from shardio import Dataset, Loader


@pytest.mark.parametrize("iterate_batches", [iter, Loader], ids=["dataset", "loader"])
def test_intra_op_thread_count_is_one_in_transforms_and_unchanged_elsewhere(corpus, iterate_batches):
    def record_thread_count(batch, rng):
        return {**batch, "thread_count": torch.get_num_threads()}

    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        dataset = Dataset(corpus, batch_size=9, transforms=[record_thread_count])
        assert {batch["thread_count"] for batch in iterate_batches(dataset)} == {1}
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original_thread_count)


def test_later_epochs_reuse_the_threads_of_the_first(corpus):
    def record_thread(batch, rng):
        return {**batch, "thread": threading.current_thread()}

    loader = Loader(Dataset(corpus, batch_size=9, transforms=[record_thread]))
    list(loader)
    existing_threads = set(threading.enumerate())
    assert {batch["thread"] for batch in islice(loader.stream(), 40)} <= existing_threads
