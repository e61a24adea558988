"""Epochs stay complete across repeated trainer calls, peeks, the tuner, and wrappers that prefetch or never end."""

from itertools import islice, pairwise

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from tests.trainers.recording_model import SimulatedPreemption
from tests.trainers.test_exactly_once import (
    ALL_KEYS,
    EPOCH_COUNT,
    LedgerModule,
    create_loader,
    create_transformers_trainer,
    fit_module,
)
from tests.trainers.test_lightning_callback import PassThroughWrapper

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

BATCH_DURATION = 6


class PrefetchingWrapper(PassThroughWrapper):
    def __iter__(self):
        batches = super().__iter__()
        buffer = list(islice(batches, 2))
        while buffer:
            buffer += islice(batches, 1)
            yield buffer.pop(0)


class UnscheduledModule(LedgerModule):
    learning_rate = 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate)

    def predict_step(self, batch):
        return batch["key"]


def create_trainer(**options):
    defaults = {"accelerator": "cpu", "max_epochs": EPOCH_COUNT, "num_sanity_val_steps": 0, "barebones": True}
    return lightning.Trainer(**(defaults | options))


def get_batch_keys(module):
    return [batches[0] for _, batches in module.steps]


@pytest.fixture
def loader(corpus):
    return create_loader(corpus, BATCH_DURATION)


@pytest.fixture(scope="module")
def expected_keys(corpus):
    loader = create_loader(corpus, BATCH_DURATION)
    return [batch["key"] for _ in range(EPOCH_COUNT) for batch in loader]


def test_second_fit_with_a_new_loader_continues_after_an_exception(corpus, loader, expected_keys):
    module = UnscheduledModule(preemption_step=len(loader) + 2)
    trainer = create_trainer()
    with pytest.raises(SimulatedPreemption):
        trainer.fit(module, loader)
    module.preemption_step = None
    trainer.fit(module, create_loader(corpus, BATCH_DURATION))
    assert get_batch_keys(module) == expected_keys


def test_checkpoint_saved_after_validate_has_the_position(corpus, loader, expected_keys, tmp_path):
    module = UnscheduledModule()
    trainer = create_trainer(max_epochs=1)
    trainer.fit(module, loader)
    trainer.validate(module, [0], verbose=False)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    resumed = fit_module(UnscheduledModule(), create_loader(corpus, BATCH_DURATION), tmp_path / "saved.ckpt")
    assert get_batch_keys(resumed) == expected_keys


def test_lr_find_takes_its_own_step_count_and_consumes_nothing(loader, expected_keys, tmp_path):
    module = UnscheduledModule()
    trainer = create_trainer(default_root_dir=tmp_path)
    finder = Tuner(trainer).lr_find(module, loader, num_training=4, early_stop_threshold=None, update_attr=False)
    assert len(finder.results["lr"]) == 4
    trainer.fit(module, loader)
    assert get_batch_keys(module) == expected_keys


def test_peek_whose_iterator_is_alive_consumes_nothing(loader, expected_keys):
    batches = iter(loader)
    next(batches)
    assert get_batch_keys(fit_module(LedgerModule(), loader)) == expected_keys


def test_training_step_that_takes_the_iterator(loader, expected_keys):
    class IteratingModule(LedgerModule):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    module = fit_module(IteratingModule(), loader)
    assert get_batch_keys(module) == expected_keys
    assert module.validated_epochs == list(range(EPOCH_COUNT))


def test_predict_reads_all_samples_of_a_partly_consumed_loader(loader):
    list(islice(loader, 3))
    predictions = create_trainer().predict(UnscheduledModule(), loader)
    assert sorted(key for keys in predictions for key in keys) == ALL_KEYS


@pytest.mark.parametrize("is_infinite", [False, True])
def test_prefetched_batches_are_trained_on_after_a_resume(corpus, expected_keys, tmp_path, is_infinite):
    def create_iterable():
        loader = create_loader(corpus, BATCH_DURATION)
        return loader.stream() if is_infinite else PrefetchingWrapper(loader)

    checkpointer = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=3)
    with pytest.raises(SimulatedPreemption):
        fit_module(UnscheduledModule(preemption_step=4), create_iterable(), callbacks=[checkpointer])
    resumed = fit_module(UnscheduledModule(), create_iterable(), tmp_path / "saved.ckpt", max_steps=len(expected_keys))
    assert get_batch_keys(resumed) == expected_keys


def test_epoch_end_checkpoint_with_max_steps_and_max_epochs(corpus, loader, expected_keys, tmp_path):
    checkpointer = ModelCheckpoint(tmp_path, "saved", save_on_train_epoch_end=True)
    with pytest.raises(SimulatedPreemption):
        fit_module(LedgerModule(preemption_step=len(loader) + 1), loader, callbacks=[checkpointer], max_steps=1000)
    resumed = fit_module(LedgerModule(), create_loader(corpus, BATCH_DURATION), tmp_path / "saved.ckpt", max_steps=1000)
    assert get_batch_keys(resumed) == expected_keys
    assert resumed.validated_epochs == list(range(EPOCH_COUNT))


@pytest.mark.parametrize("remaining_step_count", [2, 10])
def test_epoch_that_was_stopped_early_continues_after_a_resume(corpus, expected_keys, tmp_path, remaining_step_count):
    trainer = create_trainer(max_steps=len(expected_keys) - remaining_step_count)
    trainer.fit(UnscheduledModule(), create_loader(corpus, BATCH_DURATION))
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    resumed = fit_module(UnscheduledModule(), create_loader(corpus, BATCH_DURATION), tmp_path / "saved.ckpt")
    assert get_batch_keys(resumed) == expected_keys
    assert resumed.get_sorted_keys_by_epoch() == EPOCH_COUNT * [ALL_KEYS]


def test_min_size_beside_a_data_loader_as_long_as_the_longest_epoch(corpus):
    loader = create_loader(corpus, 3)
    totals = [loader.count_remaining_steps(epoch_count) for epoch_count in range(EPOCH_COUNT + 1)]
    step_counts = [end - start for start, end in pairwise(totals)]
    assert len(set(step_counts)) > 1
    data_loader = DataLoader([{"key": "text"}] * max(step_counts))
    module = fit_module(LedgerModule(), CombinedLoader([loader, data_loader], "min_size"))
    assert module.validated_epochs == list(range(EPOCH_COUNT))


def test_transformers_peeks_consume_nothing(corpus, tmp_path):
    trainer = create_transformers_trainer(corpus, tmp_path, BATCH_DURATION, save_strategy="no")

    class PeekingCallback(transformers.TrainerCallback):
        def peek_at_loader(self, *_, **__):
            next(iter(trainer.get_train_dataloader()))

        on_train_begin = on_epoch_begin = on_step_end = on_epoch_end = peek_at_loader

    PeekingCallback().peek_at_loader()
    trainer.add_callback(PeekingCallback)
    trainer.train()
    assert trainer.model.counts.tolist() == 120 * [EPOCH_COUNT]


def test_transformers_new_run_after_an_exception_has_whole_epochs(corpus, tmp_path):
    trainer = create_transformers_trainer(corpus, tmp_path, BATCH_DURATION, preemption_step=3, save_strategy="no")
    with pytest.raises(SimulatedPreemption):
        trainer.train()
    trainer.model.preemption_step = None
    trainer.model.counts.zero_()
    trainer.train()
    assert trainer.model.counts.tolist() == 120 * [EPOCH_COUNT]
