"""`shardio.trainers.transformers.Trainer` in one process. `test_recipes.py` covers two ranks."""

import json

import pytest
import transformers

from shardio import Dataset, Loader, ResumeError, SettingsError
from shardio.trainers.transformers import Trainer
from tests.trainers.recording_model import (
    DATASET_SETTINGS,
    TransformersModel,
    collate_model_inputs,
    get_expected_batches,
)

STEP_COUNT = 30


class SpeechTrainer(Trainer, transformers.Seq2SeqTrainer):
    pass


@pytest.fixture
def create_trainer(corpus, tmp_path):
    def create_trainer(**overrides):
        options = {"max_steps": STEP_COUNT, "save_steps": 12, "use_cpu": True, "disable_tqdm": True} | overrides
        arguments = transformers.Seq2SeqTrainingArguments(tmp_path, **options)
        loader = Loader(Dataset(corpus, collate_fn=collate_model_inputs, **DATASET_SETTINGS))
        eval_datasets = {"short": Dataset(corpus, batch_size=7, shuffle=False, collate_fn=collate_model_inputs)}
        return SpeechTrainer(TransformersModel(), arguments, train_dataset=loader, eval_dataset=eval_datasets)

    return create_trainer


def test_resume_reads_no_consumed_batch(corpus, create_trainer, tmp_path):
    create_trainer(eval_strategy="steps", eval_steps=5).train()
    expected_batches = get_expected_batches(corpus, seed=0, step_count=STEP_COUNT)
    for step in (12, 24):
        trainer = create_trainer()
        trainer.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert trainer.model.recorded_batches == expected_batches[step:]
        assert trainer.train_dataset.stats.batches == STEP_COUNT - step


def test_checkpoint_without_loader_state_requires_ignore_data_skip(corpus, create_trainer, tmp_path):
    create_trainer(max_steps=12).train()
    state_path = tmp_path / "checkpoint-12/trainer_state.json"
    state = json.loads(state_path.read_text())
    del state["stateful_callbacks"]["shardio"]
    state_path.write_text(json.dumps(state))
    with pytest.raises(ResumeError, match="ignore_data_skip"):
        create_trainer().train(resume_from_checkpoint=True)
    trainer = create_trainer(ignore_data_skip=True)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.model.recorded_batches == get_expected_batches(corpus, seed=0, step_count=STEP_COUNT - 12)


def test_compute_metrics_receives_each_sample_once(create_trainer):
    trainer = create_trainer()
    trainer.compute_metrics = lambda output: {"labels": output.label_ids.tolist()}
    assert trainer.evaluate()["eval_short_labels"] == list(range(120))


def test_batch_eval_metrics_raises(create_trainer):
    with pytest.raises(SettingsError, match="batch_eval_metrics"):
        create_trainer(batch_eval_metrics=True).evaluate()


def test_evaluating_the_training_loader_reads_all_samples_and_keeps_its_position(corpus, create_trainer):
    trainer = create_trainer(eval_strategy="steps", eval_steps=7)
    trainer.eval_dataset = trainer.train_dataset
    trainer.compute_metrics = lambda output: {"samples": len(output.label_ids)}
    trainer.train()
    assert {entry["eval_samples"] for entry in trainer.state.log_history if "eval_loss" in entry} == {120}
    assert trainer.model.recorded_batches == get_expected_batches(corpus, seed=0, step_count=STEP_COUNT)


def test_accelerator_prepare_does_not_wrap_a_loader(create_trainer):
    trainer = create_trainer()
    assert trainer.accelerator.prepare(trainer.train_dataset) is trainer.train_dataset


def test_resume_with_a_changed_dataset_finishes_the_epoch(corpus, create_trainer, tmp_path):
    trainer = create_trainer(max_steps=-1, num_train_epochs=1, save_steps=3)
    trainer.train()
    consumed = {first_value for batch in trainer.model.recorded_batches[:3] for first_value in batch}
    dataset = Dataset(corpus, collate_fn=collate_model_inputs, filters="duration > 0.2", **DATASET_SETTINGS)
    selected = {first_value for batch in dataset for first_value in batch["audio"][:, 0].tolist()}

    trainer = create_trainer(max_steps=-1, num_train_epochs=2)
    trainer.train_dataset = Loader(dataset, allow_changes=True)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    trained = [first_value for batch in trainer.model.recorded_batches for first_value in batch]
    assert sorted(trained) == sorted([*selected - consumed, *selected])
