"""A run of N epochs trains on each sample N times, across resumes on other budgets. `test_recipes.py` varies ranks."""

from collections import Counter
from itertools import islice

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader

from shardio import Dataset, Loader
from shardio.trainers import forecast
from shardio.trainers.transformers import Trainer
from tests.support.corpora import generate_keys
from tests.trainers.recording_model import SimulatedPreemption, collate_model_inputs

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

EPOCH_COUNT = 3
ALL_KEYS = sorted(generate_keys(120))
# The budget of each part of a run. Every part but the last is preempted.
BUDGET_SEQUENCES = [(3, 6, 3), (6, 1.5, 12)]


def create_loader(corpus, batch_duration, **settings):
    return Loader(Dataset(corpus, batch_duration=batch_duration, shuffle_buffer_size=25, **settings), num_threads=1)


class LedgerModule(lightning.LightningModule):
    """Its checkpoints hold the epoch and the keys of each step. Its scheduler raises if it is stepped too often."""

    def __init__(self, preemption_step=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.preemption_step = preemption_step
        self.steps = []
        self.validated_epochs = []

    def training_step(self, batch):
        if len(self.steps) == self.preemption_step:
            raise SimulatedPreemption
        batches = batch if isinstance(batch, list) else [batch]
        self.steps.append((self.current_epoch, [batch and batch["key"] for batch in batches]))
        return self.weight * 1

    def validation_step(self, batch):
        self.validated_epochs.append(self.current_epoch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ledger"] = (list(self.steps), list(self.validated_epochs))

    def on_load_checkpoint(self, checkpoint):
        self.steps, self.validated_epochs = checkpoint["ledger"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        step_count = self.trainer.estimated_stepping_batches
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=step_count)
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def get_sorted_keys_by_epoch(self, loader_index=0):
        return [
            sorted(key for epoch, batches in self.steps if epoch == expected for key in batches[loader_index] or ())
            for expected in range(EPOCH_COUNT)
        ]


class LateRestoringStrategy(SingleDeviceStrategy):
    """Like FSDP and DeepSpeed, it loads a checkpoint after `configure_optimizers`."""

    restore_checkpoint_after_setup = True


def fit_module(module, loaders, checkpoint_path=None, callbacks=(), **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCH_COUNT,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        num_sanity_val_steps=0,
        **options,
    )
    trainer.fit(module, loaders, [0], ckpt_path=checkpoint_path)
    return module


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("budgets", BUDGET_SEQUENCES)
def test_lightning_resumed_on_other_budgets(corpus, tmp_path, budgets, accumulation):
    def run_training(batch_duration, preemption_step=None):
        checkpointer = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_last=True, enable_version_counter=False)
        loader = create_loader(corpus, batch_duration)
        module = LedgerModule(preemption_step)
        return fit_module(module, loader, "last", [checkpointer], accumulate_grad_batches=accumulation)

    for batch_duration, preemption_step in zip(budgets, (5, 19), strict=False):
        with pytest.raises(SimulatedPreemption):
            run_training(batch_duration, preemption_step)
    module = run_training(budgets[-1])
    assert module.get_sorted_keys_by_epoch() == EPOCH_COUNT * [ALL_KEYS]
    assert module.validated_epochs == list(range(EPOCH_COUNT))
    assert module.scheduler.total_steps == module.global_step == module.scheduler.last_epoch


@pytest.mark.parametrize("batch_duration", [1.5, 12])
@pytest.mark.parametrize("save_trigger", ["last step", "epoch end", "validation end", "exception"])
def test_lightning_checkpoint_of_any_kind_resumed_on_another_budget(corpus, tmp_path, save_trigger, batch_duration):
    loader = create_loader(corpus, 4)
    options = {
        "last step": {"every_n_train_steps": len(loader)},
        "epoch end": {"save_on_train_epoch_end": True},
        "validation end": {"save_on_train_epoch_end": False},
        "exception": {"save_on_exception": True},
    }[save_trigger]
    checkpointer = ModelCheckpoint(tmp_path, "saved", enable_version_counter=False, **options)
    with pytest.raises(SimulatedPreemption):
        fit_module(LedgerModule(preemption_step=len(loader) + 2), loader, callbacks=[checkpointer])
    module = fit_module(LedgerModule(), create_loader(corpus, batch_duration), tmp_path / "saved.ckpt")
    assert module.get_sorted_keys_by_epoch() == EPOCH_COUNT * [ALL_KEYS]


def test_lightning_strategy_that_restores_after_the_data_setup(corpus, tmp_path):
    checkpointer = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=20)
    with pytest.raises(SimulatedPreemption):
        fit_module(LedgerModule(preemption_step=21), create_loader(corpus, 1.5), callbacks=[checkpointer])
    loader = create_loader(corpus, 12)
    module = fit_module(LedgerModule(), loader, tmp_path / "saved.ckpt", strategy=LateRestoringStrategy())
    assert module.get_sorted_keys_by_epoch() == EPOCH_COUNT * [ALL_KEYS]
    assert module.validated_epochs == list(range(EPOCH_COUNT))


def test_lightning_hooks_that_read_the_training_loader_consume_nothing(corpus):
    class PeekingModule(LedgerModule):
        def peek_at_loader(self, *_):
            next(iter(self.trainer.train_dataloader))

        def on_train_start(self):
            assert len(list(self.trainer.train_dataloader)) == self.trainer.num_training_batches

        on_fit_start = on_train_epoch_start = on_train_batch_end = on_train_epoch_end = peek_at_loader

    assert fit_module(PeekingModule(), create_loader(corpus, 6)).steps == (
        fit_module(LedgerModule(), create_loader(corpus, 6)).steps
    )


def test_lightning_hook_that_sets_the_epoch(corpus):
    class EpochSettingModule(LedgerModule):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.set_epoch(self.current_epoch + 1)

    module = fit_module(EpochSettingModule(), create_loader(corpus, 30))
    assert module.get_sorted_keys_by_epoch() == EPOCH_COUNT * [ALL_KEYS]


@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle", "min_size"])
@pytest.mark.parametrize("budgets", [(4, 9), (6, 6)])
def test_combined_loader_resumes_like_an_uninterrupted_run(corpus, tmp_path, mode, budgets):
    def create_combined_loader():
        return CombinedLoader([create_loader(corpus, budget, seed=seed) for seed, budget in enumerate(budgets)], mode)

    checkpointer = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    expected = fit_module(LedgerModule(), create_combined_loader(), callbacks=[checkpointer])
    assert expected.validated_epochs == list(range(EPOCH_COUNT))
    for seed, budget in enumerate(budgets):
        keys = [batches[seed] for _, batches in expected.steps if batches[seed]]
        assert keys == [batch["key"] for batch in islice(create_loader(corpus, budget, seed=seed).stream(), len(keys))]
        assert mode != "max_size" or expected.get_sorted_keys_by_epoch(seed) == EPOCH_COUNT * [ALL_KEYS]
    first_epoch_length = sum(epoch == 0 for epoch, _ in expected.steps)
    for step in (2, first_epoch_length - 1, first_epoch_length, first_epoch_length + 2):
        resumed = fit_module(LedgerModule(), create_combined_loader(), tmp_path / f"step={step}.ckpt")
        assert resumed.steps == expected.steps


class CountingModel(torch.nn.Module):
    """Its checkpoints hold the number of times that it has trained on each sample."""

    def __init__(self, preemption_step=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("counts", torch.zeros(120, dtype=torch.int64))
        self.preemption_step = preemption_step
        self.step_count = 0

    def forward(self, audio, labels):
        if self.step_count == self.preemption_step:
            raise SimulatedPreemption
        self.step_count += 1
        self.counts[labels] += 1
        return {"loss": self.weight * 1}


def create_transformers_trainer(corpus, directory, batch_duration, preemption_step=None, **options):
    options = {"num_train_epochs": EPOCH_COUNT, "save_steps": 2, "use_cpu": True, "disable_tqdm": True} | options
    loader = create_loader(corpus, batch_duration, collate_fn=collate_model_inputs)
    model = CountingModel(preemption_step)
    return Trainer(model, transformers.TrainingArguments(directory, **options), train_dataset=loader)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("budgets", BUDGET_SEQUENCES)
def test_transformers_resumed_on_other_budgets(corpus, tmp_path, budgets, accumulation):
    options = {"gradient_accumulation_steps": accumulation}
    for batch_duration, preemption_step in zip(budgets, (5, 13), strict=False):
        trainer = create_transformers_trainer(corpus, tmp_path, batch_duration, preemption_step, **options)
        with pytest.raises(SimulatedPreemption):
            trainer.train(resume_from_checkpoint=any(tmp_path.glob("checkpoint-*")))
    trainer = create_transformers_trainer(corpus, tmp_path, budgets[-1], **options)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.model.counts.tolist() == 120 * [EPOCH_COUNT]
    assert trainer.state.global_step == trainer.state.max_steps
    assert trainer.state.epoch == trainer.state.num_train_epochs == EPOCH_COUNT
    assert set(trainer.lr_scheduler.get_last_lr()) == {0}

    finished_trainer = create_transformers_trainer(corpus, tmp_path, 1.5, **options)
    finished_trainer.train(resume_from_checkpoint=True)
    assert finished_trainer.model.step_count == 0


def test_transformers_epoch_ends_and_fractional_epochs(corpus, tmp_path):
    trainer = create_transformers_trainer(corpus, tmp_path, 3, num_train_epochs=2.5, save_strategy="no")
    counts_by_epoch = []

    class RecordingCallback(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            counts_by_epoch.append(Counter(trainer.model.counts.tolist()))

    trainer.add_callback(RecordingCallback)
    trainer.train()
    assert counts_by_epoch[:2] == [{1: 120}, {2: 120}]
    assert counts_by_epoch[2].keys() == {2, 3}
    assert trainer.state.epoch == pytest.approx(2.5, abs=0.05)


def test_run_that_is_too_long_to_plan_has_complete_epochs(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "_MAX_PLANNED_EPOCHS", 1)
    module = fit_module(LedgerModule(), create_loader(corpus, 3))
    assert module.get_sorted_keys_by_epoch() == EPOCH_COUNT * [ALL_KEYS]
    trainer = create_transformers_trainer(corpus, tmp_path, 3, save_steps=1000)
    trainer.train()
    assert trainer.model.counts.tolist() == 120 * [EPOCH_COUNT]
    assert (tmp_path / f"checkpoint-{trainer.state.global_step}").exists()
