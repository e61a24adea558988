"""Checkpointing, resuming and validation under Lightning, in one process. `test_recipes.py` covers two ranks."""

from collections import Counter

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardio import Dataset, Loader, ResumeError, ShardioError
from tests.support.corpora import generate_keys
from tests.trainers.recording_model import (
    DATASET_SETTINGS,
    EPOCH_COUNT,
    RecordingModel,
    find_seed_with_uneven_epochs,
    get_batch_signature,
    get_expected_batches,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class RecordingModule(lightning.LightningModule):
    """Records its training batches, and the keys of each validation run."""

    def __init__(self, reads_step_estimate=False):
        super().__init__()
        self.model = RecordingModel()
        self.reads_step_estimate = reads_step_estimate
        self.keys_by_validation_run = []
        self.step_counts_by_epoch = Counter()

    @property
    def recorded_batches(self):
        return self.model.recorded_batches

    def training_step(self, batch):
        self.step_counts_by_epoch[self.current_epoch] += 1
        return self.model(batch["audio"]).mean()

    def on_validation_start(self):
        self.keys_by_validation_run.append([])

    def validation_step(self, batch):
        self.keys_by_validation_run[-1] += batch["key"]

    def configure_optimizers(self):
        if self.reads_step_estimate:
            self.estimated_step_count = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class ReloadingDataModule(lightning.LightningDataModule):
    """Creates a new loader on each call of `train_dataloader`."""

    def __init__(self, create_loader, validation_loader=None):
        super().__init__()
        self.create_loader = create_loader
        self.validation_loader = validation_loader

    def train_dataloader(self):
        return self.create_loader()

    def val_dataloader(self):
        return [] if self.validation_loader is None else self.validation_loader


class StatefulDataModule(ReloadingDataModule):
    """Has one loader, and saves that loader's state as its own."""

    def __init__(self, create_loader, validation_loader):
        self.loader = create_loader()
        super().__init__(lambda: self.loader, validation_loader)

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state_dict):
        self.loader.load_state_dict(state_dict)


@pytest.fixture(scope="module")
def seed_and_step_counts(corpus):
    return find_seed_with_uneven_epochs(corpus, world_size=1)


@pytest.fixture
def seed(seed_and_step_counts):
    return seed_and_step_counts[0]


@pytest.fixture
def epoch_step_counts(seed_and_step_counts):
    return seed_and_step_counts[1]


@pytest.fixture
def create_loader(corpus, seed):
    def create_loader(**overrides):
        settings = DATASET_SETTINGS | {"seed": seed} | overrides
        return Loader(Dataset(corpus, **settings), num_threads=1)

    return create_loader


def fit_module(module, *data_sources, checkpoint_path=None, **trainer_options):
    """Train `module` on `data_sources`, which are loaders or one data module, and return it."""
    default_options = {
        "accelerator": "cpu",
        "max_epochs": EPOCH_COUNT,
        "enable_checkpointing": "callbacks" in trainer_options,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    lightning.Trainer(**default_options | trainer_options).fit(module, *data_sources, ckpt_path=checkpoint_path)
    return module


def get_epoch_batches(loader):
    return [get_batch_signature(batch["audio"]) for batch in loader]


@pytest.mark.parametrize("save_trigger", ["steps", "epoch end", "validation end"])
@pytest.mark.parametrize(
    "scenario",
    ["default", "step estimate", "max_steps", "batch limit", "accumulation", "unshuffled", "reload", "module state"],
)
def test_resume_from_any_checkpoint_matches_an_uninterrupted_run(
    create_loader, epoch_step_counts, tmp_path, save_trigger, scenario
):
    step_count = epoch_step_counts[0]
    trainer_options = {
        "max_steps": {"max_epochs": None, "max_steps": 3 * step_count + 2},
        "batch limit": {"limit_train_batches": step_count - 5},
        "accumulation": {"accumulate_grad_batches": 2},
        "reload": {"reload_dataloaders_every_n_epochs": 1},
    }.get(scenario, {})
    checkpoint_schedules = {
        "steps": [{"every_n_train_steps": step_count}, {"every_n_train_steps": step_count - 7}],
        "epoch end": [{"save_on_train_epoch_end": True}],
        "validation end": [{"save_on_train_epoch_end": False}],
    }[save_trigger]
    batch_counts_by_checkpoint_step = {}

    class RecordingCheckpoint(ModelCheckpoint):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            batch_counts_by_checkpoint_step[trainer.global_step] = len(module.recorded_batches)

    def run_training(**options):
        validation_loader = create_loader(max_duration=0.1)
        if scenario == "reload":
            data_sources = [ReloadingDataModule(create_loader, validation_loader)]
        elif scenario == "module state":
            data_sources = [StatefulDataModule(create_loader, validation_loader)]
        else:
            data_sources = [create_loader(shuffle=scenario != "unshuffled"), validation_loader]
        module = RecordingModule(reads_step_estimate=scenario == "step estimate")
        return fit_module(module, *data_sources, **trainer_options, **options).recorded_batches

    callbacks = [
        RecordingCheckpoint(tmp_path, "{step}", save_top_k=-1, **schedule) for schedule in checkpoint_schedules
    ]
    expected_batches = run_training(callbacks=callbacks)
    assert len(batch_counts_by_checkpoint_step) >= 2
    for step, batch_count in list(batch_counts_by_checkpoint_step.items())[:3]:
        assert run_training(checkpoint_path=tmp_path / f"step={step}.ckpt") == expected_batches[batch_count:]


def test_trainer_epochs_are_the_loader_epochs_and_each_is_validated(corpus, create_loader, seed, epoch_step_counts):
    shuffled_validation_loader = create_loader()
    module = fit_module(RecordingModule(reads_step_estimate=True), create_loader(), shuffled_validation_loader)
    assert module.recorded_batches == get_expected_batches(corpus, seed, sum(epoch_step_counts))
    assert list(module.step_counts_by_epoch.values()) == epoch_step_counts
    assert module.estimated_step_count == len(module.recorded_batches)
    _sanity_check, *validation_runs = module.keys_by_validation_run
    assert [sorted(keys) for keys in validation_runs] == EPOCH_COUNT * [sorted(generate_keys(120))]


def test_one_loader_can_be_used_for_training_and_validation(corpus, create_loader, seed, epoch_step_counts):
    loader = create_loader()
    module = fit_module(RecordingModule(), loader, loader, max_epochs=2, val_check_interval=0.5)
    assert module.recorded_batches == get_expected_batches(corpus, seed, sum(epoch_step_counts[:2]))


def test_reloaded_loader_continues_from_the_previous_position(corpus, create_loader, seed, epoch_step_counts):
    module = fit_module(RecordingModule(), ReloadingDataModule(create_loader), reload_dataloaders_every_n_epochs=1)
    assert module.recorded_batches == get_expected_batches(corpus, seed, sum(epoch_step_counts))


def test_reloaded_loader_with_another_seed_starts_at_its_first_batch(create_loader):
    seeds = iter(range(2))
    data_module = ReloadingDataModule(lambda: create_loader(seed=next(seeds)))
    module = fit_module(RecordingModule(), data_module, reload_dataloaders_every_n_epochs=1, max_epochs=2)
    expected_batches = get_epoch_batches(create_loader(seed=0)) + get_epoch_batches(create_loader(seed=1))
    assert module.recorded_batches == expected_batches


def test_resume_with_another_seed_is_allowed_only_at_an_epoch_boundary(create_loader, tmp_path):
    callbacks = [ModelCheckpoint(tmp_path, "end"), ModelCheckpoint(tmp_path, "middle", every_n_train_steps=3)]
    fit_module(RecordingModule(), create_loader(), callbacks=callbacks, max_epochs=1, limit_train_batches=4)

    module = fit_module(RecordingModule(), create_loader(seed=999), checkpoint_path=tmp_path / "end.ckpt", max_epochs=2)
    assert module.recorded_batches == get_epoch_batches(create_loader(seed=999))
    module = RecordingModule(reads_step_estimate=True)
    with pytest.raises(ResumeError, match="seed=999"):
        fit_module(module, create_loader(seed=999), checkpoint_path=tmp_path / "middle.ckpt")


def test_limit_train_batches_continues_from_the_previous_epoch(corpus, create_loader, seed):
    module = fit_module(RecordingModule(), create_loader(), limit_train_batches=9)
    assert module.recorded_batches == get_expected_batches(corpus, seed, EPOCH_COUNT * 9)


def test_overfit_batches_repeats_the_same_batches(corpus, create_loader, seed):
    module = fit_module(RecordingModule(), create_loader(), overfit_batches=2)
    assert module.recorded_batches == EPOCH_COUNT * get_expected_batches(corpus, seed, 2)


def test_loader_that_is_not_passed_to_the_trainer_is_unaffected(create_loader, epoch_step_counts):
    independent_loader = create_loader()
    step_counts = []

    class IteratingModule(RecordingModule):
        def on_train_epoch_end(self):
            step_counts.append(sum(1 for _ in independent_loader))

    fit_module(IteratingModule(), create_loader(), limit_train_batches=1)
    assert step_counts == epoch_step_counts


def test_device_transfer_returns_a_plain_dict_and_does_not_traverse_metadata(create_loader):
    class Graph:
        def to(self, device):
            return f"on {device}"

    class TransferringModule(RecordingModule):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            batch["graph"] = Graph()
            self.host_batch = batch
            self.device_batch = super().transfer_batch_to_device(batch, "meta", dataloader_idx)
            return batch

    module = fit_module(TransferringModule(), create_loader(), max_steps=1)
    assert type(module.device_batch) is dict
    assert module.device_batch["audio"].is_meta
    assert module.device_batch["graph"] == "on meta"
    assert module.device_batch["text"] is module.host_batch["text"]  # A recursive traversal would copy the list.


def test_torch_data_loader_raises_if_it_would_repeat_the_first_epoch(corpus):
    dataset = Dataset(corpus, batch_size=8)
    module = fit_module(RecordingModule(), torch.utils.data.DataLoader(dataset, batch_size=None), max_epochs=1)
    assert module.trainer.global_step == len(dataset)
    with pytest.raises(ShardioError, match=r"Use shardio\.Loader"):
        fit_module(RecordingModule(), torch.utils.data.DataLoader(dataset, batch_size=None), max_epochs=2)
