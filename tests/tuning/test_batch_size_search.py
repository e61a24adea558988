"""`find_batch_sizes`, with training steps that simulate running out of memory."""

import weakref

import pytest
import torch
import yaml

from shardio import Buckets, Dataset, SettingsError, Tokens
from shardio.transforms import AddNoise, LogMel, SpecAugment, Speed
from shardio.tuning.batch_size_search import find_batch_sizes
from tests.support.corpora import SAMPLE_RATE, generate_keys
from tests.support.invariants import get_non_repeat_keys


def create_training_step(max_cost):
    """Return a step that raises `OutOfMemoryError` if the batch's seconds, plus 0.01 per token, exceed `max_cost`."""

    def run_step(batch):
        token_count = batch["tokens"].numel() if "tokens" in batch else 0
        if batch["audio"].numel() / SAMPLE_RATE + token_count / 100 > max_cost:
            raise torch.OutOfMemoryError

    return run_step


@pytest.mark.parametrize(
    ("bins", "expected_sizes", "tokens"),
    [
        ([0.125, 0.25, 0.5], (26, 13, 6), None),
        ([[0.25, 14], [0.5, 13], [0.5, 20]], (8, 5, 4), Tokens(lambda text: list(text.encode()))),
    ],
    ids=["1D bins", "2D bins"],
)
def test_saved_config_has_the_largest_sizes_that_fit(corpus, tmp_path, bins, expected_sizes, tokens):
    run_step = create_training_step(max_cost=3.3)
    config_path = tmp_path / "buckets.yaml"
    buckets = find_batch_sizes(run_step, bins, device="cpu", save_to=config_path)
    assert buckets.batch_sizes == expected_sizes

    config = yaml.safe_load(config_path.read_text())
    assert config == {"buckets": {"bins": bins, "batch_sizes": list(expected_sizes)}}
    batches = list(Dataset(corpus, buckets=Buckets(**config["buckets"]), tokens=tokens))
    for batch in batches:
        run_step(batch)
    assert sorted(get_non_repeat_keys(batches)) == sorted(generate_keys(120))


@pytest.mark.parametrize("max_batch_size", [1, 2, 7, 8, 9, 10, 100])
def test_max_batch_size_caps_the_result(max_batch_size):
    buckets = find_batch_sizes(create_training_step(max_cost=9), [1], device="cpu", max_batch_size=max_batch_size)
    assert buckets.batch_sizes == (min(9, max_batch_size),)


def test_synthetic_batch_has_the_same_tensors_as_a_dataset_batch(corpus):
    def get_tensor_types(batch):
        return {name: (value.dtype, value.ndim) for name, value in batch.items() if torch.is_tensor(value)}

    transforms = [Speed(), AddNoise(source=corpus), LogMel(), SpecAugment()]
    synthetic_batches = []
    find_batch_sizes(synthetic_batches.append, [[0.5, 20]], device="cpu", transforms=transforms, max_batch_size=1)
    dataset_batch = next(iter(Dataset(corpus, batch_size=1, transforms=transforms, tokens=Tokens(lambda text: [1]))))

    assert get_tensor_types(synthetic_batches[0]) == get_tensor_types(dataset_batch)
    assert synthetic_batches[0]["features"].shape == (1, 51, 80)
    assert synthetic_batches[0]["tokens"].shape == (1, 20)


def test_tensors_of_a_failed_step_are_freed_before_the_next_step():
    live_tensors = weakref.WeakSet()
    check_memory = create_training_step(max_cost=5)

    def run_step(batch):
        assert not live_tensors
        activations = batch["audio"] * 2
        live_tensors.add(activations)
        check_memory({"audio": activations})

    assert find_batch_sizes(run_step, [1], device="cpu").batch_sizes == (5,)


def test_errors_other_than_out_of_memory_propagate():
    with pytest.raises(RuntimeError, match="must match"):
        find_batch_sizes(lambda batch: batch["audio"] + torch.ones(3), [1], device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": [1, 20]}, r"single sample of the bin \[20.0\]"),
        ({"bins": [2, 1]}, "bins must be ascending"),
        ({"bins": []}, "at least one bin"),
        ({"headroom": 1}, "headroom must be"),
        ({"save_to": "missing/buckets.yaml"}, "save_to must be a path in an existing directory"),
    ],
)
def test_invalid_settings_raise(options, message):
    with pytest.raises(SettingsError, match=message):
        find_batch_sizes(create_training_step(max_cost=9), **{"bins": [1], "device": "cpu", **options})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_headroom_stays_free_on_a_gpu():
    free_bytes, total_bytes = torch.cuda.mem_get_info()

    def allocate_one_percent_per_sample(batch):
        torch.empty(len(batch["key"]) * (total_bytes // 100), dtype=torch.uint8, device="cuda")

    [batch_size] = find_batch_sizes(allocate_one_percent_per_sample, [1], headroom=0.25).batch_sizes
    assert batch_size == pytest.approx(100 * free_bytes / total_bytes - 25, abs=3)
