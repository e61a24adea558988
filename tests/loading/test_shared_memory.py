"""The zero-copy transfer of batches from worker processes."""

import os
import pickle
from itertools import islice
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from shardio import Dataset
from shardio.loading.device import map_tensors
from shardio.loading.shared_memory import SharedBufferPool
from tests.support.corpora import get_expected_pcm


def acquire_tensor(pool, fill_value):
    return torch.from_numpy(pool.acquire((4, 1000))).fill_(fill_value)


def send_batch(pool, batch):
    """Return `batch` as the training process would receive it from a worker."""
    return pickle.loads(ForkingPickler.dumps(pool.export_batch(batch)))


def test_buffer_is_reused_only_after_its_last_view_is_released():
    pool = SharedBufferPool()
    audio = acquire_tensor(pool, 1).cumsum_(1)
    address = audio.data_ptr()
    received_batch = send_batch(pool, {"audio": audio, "view": audio[2, 5:9], "unpooled": torch.ones(2)})

    del audio, received_batch["audio"]
    assert acquire_tensor(pool, 2).data_ptr() != address
    assert received_batch["view"].tolist() == [6, 7, 8, 9]
    assert received_batch["unpooled"].tolist() == [1, 1]

    del received_batch
    tensors = [acquire_tensor(pool, 3), acquire_tensor(pool, 3)]
    assert address in {tensor.data_ptr() for tensor in tensors}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_cannot_release_a_buffer_that_its_parent_holds():
    pool = SharedBufferPool()
    received_batches = [send_batch(pool, acquire_tensor(pool, 1))]
    child_id = os.fork()
    if child_id == 0:
        received_batches.clear()
        os._exit(0)
    os.waitpid(child_id, 0)
    acquire_tensor(pool, 2)
    assert received_batches[0].eq(1).all()


def test_map_tensors_reaches_tensors_nested_in_metadata():
    batch = {"text": ["a"], "words": [None, [{"start": 0.5, "scores": [1, torch.ones(1)]}]]}
    result = map_tensors(batch, len)
    assert result == {"text": ["a"], "words": [None, [{"start": 0.5, "scores": [1, 1]}]]}
    assert type(result["words"][1][0]["scores"][1]) is int


class DuplicatingDataset(IterableDataset):
    """Modifies each batch in the worker, as a user's wrapper might, and yields it twice."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for batch in self.dataset:
            batch["view"] = batch["audio"][0, :800]
            yield batch
            yield batch


def test_data_loader_yields_plain_dicts_that_are_never_overwritten(corpus):
    data_loader = DataLoader(DuplicatingDataset(Dataset(corpus, batch_duration=2)), batch_size=None, num_workers=1)
    retained_batches = list(islice(data_loader, 1, None, 6))
    assert {type(batch) for batch in retained_batches} == {dict}
    for batch in retained_batches:
        assert (batch["view"].numpy() * 2**15 == get_expected_pcm(batch["key"][0])[:800]).all()
