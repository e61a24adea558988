"""The callback that Lightning loads through its entry point: wrapped loaders, and trainers without a shardio loader."""

import pickle
import subprocess
import sys
from importlib import import_module
from itertools import islice

import pytest
import torch

from shardio import Dataset, Loader, ShardioError
from shardio.loading.trainer_hooks import active_runs, find_wrapped_instances
from shardio.trainers.lightning import LoaderCallback, create_callback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")

EPOCH_COUNT = 3


class UnsizedWrapper:
    def __init__(self, loader):
        self.inner = {"loader": loader}

    def __iter__(self):
        yield from self.inner["loader"]


class PassThroughWrapper(UnsizedWrapper):
    def __len__(self):
        return len(self.inner["loader"])


class StatefulWrapper(PassThroughWrapper):
    def state_dict(self):
        return {"inner": self.inner["loader"].state_dict()}

    def load_state_dict(self, state):
        self.inner["loader"].load_state_dict(state["inner"])


def wrap_in_closure(loader):
    class ClosureWrapper:
        def __init__(self):
            self.get_loader = lambda: loader

        def __iter__(self):
            return iter(self.get_loader())

        def __len__(self):
            return len(self.get_loader())

    return ClosureWrapper()


def create_loader(corpus):
    """Its epochs have different step counts."""
    return Loader(Dataset(corpus, batch_duration=1.5, shuffle_buffer_size=17), num_threads=1)


def run_fit(dataloader, checkpoint_directory=None, checkpoint_path=None, package="lightning.pytorch", fail=False):
    """Return the keys of each step, by epoch."""
    lightning = import_module(package)
    keys_by_epoch = {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            if fail:
                raise ZeroDivisionError
            keys_by_epoch.setdefault(self.current_epoch, []).append(batch["key"])
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callbacks = []
    if checkpoint_directory:
        callbacks = [
            lightning.callbacks.ModelCheckpoint(checkpoint_directory, "{step}", save_top_k=-1),
            lightning.callbacks.ModelCheckpoint(checkpoint_directory, "{step}", save_top_k=-1, every_n_train_steps=19),
        ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCH_COUNT,
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(Module(), dataloader, ckpt_path=checkpoint_path)
    return list(keys_by_epoch.values())


def flatten_epochs(keys_by_epoch):
    return [keys for epoch in keys_by_epoch for keys in epoch]


@pytest.fixture(scope="module")
def expected_epochs(corpus):
    loader = create_loader(corpus)
    keys_by_epoch = [[batch["key"] for batch in loader] for _ in range(EPOCH_COUNT)]
    assert len(set(map(len, keys_by_epoch))) > 1
    return keys_by_epoch


@pytest.mark.parametrize("wrap", [PassThroughWrapper, StatefulWrapper, UnsizedWrapper, wrap_in_closure])
def test_wrapped_loader_has_complete_epochs_and_resumes(corpus, expected_epochs, tmp_path, wrap):
    assert run_fit(wrap(create_loader(corpus)), tmp_path) == expected_epochs
    for step in (19, len(expected_epochs[0]), 57):
        resumed = run_fit(wrap(create_loader(corpus)), checkpoint_path=tmp_path / f"step={step}.ckpt")
        assert flatten_epochs(resumed) == flatten_epochs(expected_epochs)[step:]


@pytest.mark.parametrize("wrap", [lambda loader: loader, PassThroughWrapper])
def test_resume_with_a_changed_dataset_finishes_the_epoch(corpus, expected_epochs, tmp_path, wrap):
    run_fit(wrap(Loader(Dataset(corpus, batch_size=2, max_duration=0.4), num_threads=1)), tmp_path)
    consumed_batches = islice(Dataset(corpus, batch_size=2, max_duration=0.4), 19)
    consumed = {key for batch in consumed_batches for key in batch["key"]}
    loader = Loader(create_loader(corpus).dataset, num_threads=1, allow_changes=True)
    first_epoch, *later_epochs = run_fit(wrap(loader), checkpoint_path=tmp_path / "step=19.ckpt")
    expected = {key for keys in expected_epochs[0] for key in keys} - consumed
    assert sorted(key for keys in first_epoch for key in keys) == sorted(expected)
    assert later_epochs == expected_epochs[1:]


def test_wrapper_with_a_constant_length_raises(corpus):
    loader = create_loader(corpus)
    step_count = len(loader)

    class CachingWrapper(PassThroughWrapper):
        def __len__(self):
            return step_count

    with pytest.raises(ShardioError, match=r"__len__ must call len\(loader\)"):
        run_fit(CachingWrapper(loader))


def test_standalone_pytorch_lightning_package(corpus, expected_epochs):
    assert run_fit(create_loader(corpus), package="pytorch_lightning") == expected_epochs


@pytest.mark.parametrize("drift", [-2, 0, 2])
def test_checkpoint_of_release_0_1_resumes(corpus, expected_epochs, tmp_path, drift):
    """The release had only the state that Lightning saves, and its epochs ended near those of the loader."""
    run_fit(create_loader(corpus), tmp_path)
    step_count = len(expected_epochs[0])
    loader = create_loader(corpus)
    list(islice(loader.stream(), step_count + drift))
    path = tmp_path / f"step={step_count}.ckpt"
    checkpoint = torch.load(path)
    del checkpoint["shardio"]
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [loader.state_dict()]
    torch.save(checkpoint, path)
    resumed = run_fit(create_loader(corpus), checkpoint_path=path)
    assert flatten_epochs(resumed) == flatten_epochs(expected_epochs)[step_count + drift :]
    assert resumed[-1] == expected_epochs[-1]


def test_failed_fit_leaves_no_active_run(corpus):
    with pytest.raises(ZeroDivisionError):
        run_fit(create_loader(corpus), fail=True)
    assert active_runs == []


def test_checkpoint_is_unchanged_without_a_shardio_loader(tmp_path):
    run_fit(torch.utils.data.DataLoader([{"key": "a"}]), tmp_path)
    checkpoint = torch.load(tmp_path / "step=1.ckpt")
    assert "shardio" not in repr(checkpoint).replace(str(tmp_path), "")
    assert not any(LoaderCallback.__name__ in name for name in checkpoint["callbacks"])


def test_entry_point_imports_no_other_part_of_shardio():
    script = "import sys, shardio.trainers.lightning; print(*sorted(sys.modules))"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "torch", "shardio.loading.loader", "shardio.dataset"}.isdisjoint(modules)


def test_callback_can_be_pickled_for_spawned_ranks():
    callback = pickle.loads(pickle.dumps(create_callback()))
    assert isinstance(callback, LoaderCallback)
    assert isinstance(callback, import_module("lightning.pytorch").Callback)


def test_search_handles_cycles_and_skips_large_containers(corpus):
    loader = create_loader(corpus)
    wrapper = PassThroughWrapper(loader)
    wrapper.cycle = wrapper
    wrapper.samples = [create_loader(corpus)] * 100_000
    assert find_wrapped_instances(wrapper, Loader) == [loader]
