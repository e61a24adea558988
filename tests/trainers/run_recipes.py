"""One of two ranks that run the recipes of docs/trainers.md: `run_recipes.py DIRECTORY CORPUS SEED HEADING...`.

Each recipe runs three times: without interruption, until a simulated preemption, and resumed from that run's last
checkpoint. Each rank writes its results to DIRECTORY/rank-N.json.
"""

import json
import os
import re
import sys
from contextlib import chdir, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardio
from tests.support.corpora import REPOSITORY_ROOT
from tests.trainers.recording_model import (
    DATASET_SETTINGS,
    EPOCH_COUNT,
    RecordingModel,
    SimulatedPreemption,
    TransformersModel,
    collate_model_inputs,
)


def read_recipe(heading):
    """Return the first Python block under `heading`."""
    page = (REPOSITORY_ROOT / "docs/trainers.md").read_text()
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]


def run_recipe(heading, corpus, seed, run_name, preemption_step=None):
    """Runs with the same `heading` and `run_name` share a checkpoint directory."""
    if heading == "transformers":
        model = TransformersModel(preemption_step)
        collate_fn = collate_model_inputs
    else:
        model = RecordingModel(preemption_step)
        collate_fn = None
    namespace = {
        "shardio": shardio,
        "torch": torch,
        "Path": Path,
        "model": model,
        "epochs": EPOCH_COUNT,
        "save_every": 4,
        "train": shardio.Dataset(corpus, seed=seed, collate_fn=collate_fn, **DATASET_SETTINGS),
        # It has 7 samples, so one rank gets a repeat.
        "validation": shardio.Dataset(Path.cwd() / "validation", batch_size=1, shuffle=False, collate_fn=collate_fn),
    }
    checkpoint_directory = f"{heading}-{run_name}"
    os.makedirs(checkpoint_directory, exist_ok=True)
    with chdir(checkpoint_directory), suppress(SimulatedPreemption):
        exec(read_recipe(heading), namespace)
    dist.barrier()
    scheduler = namespace.get("scheduler")
    return {
        "schedule": scheduler and [scheduler.state_dict()["last_epoch"], *scheduler.get_last_lr()],
        "batches": model.recorded_batches,
        "weight": model.weight.item(),
        "validation_loss": float(namespace.get("validation_loss", "nan")),
    }


def run_recipe_with_preemption(heading, corpus, seed):
    uninterrupted = run_recipe(heading, corpus, seed, "uninterrupted")
    preemption_step = len(uninterrupted["batches"]) * 3 // 8
    preempted = run_recipe(heading, corpus, seed, "preempted", preemption_step)
    resumed = run_recipe(heading, corpus, seed, "preempted")
    return {"uninterrupted": uninterrupted, "preempted": preempted, "resumed": resumed}


def capture_error_message(function):
    try:
        function()
    except shardio.ShardioError as error:
        return str(error)
    return None


def collect_double_sharding_errors(corpus):
    """Return the error message for each way in which Accelerate would split an already distributed dataset."""
    import accelerate
    import transformers

    dataset = shardio.Dataset(corpus, collate_fn=collate_model_inputs, **DATASET_SETTINGS)

    def iterate_prepared_loader(dispatch_batches, **loader_options):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch_batches)
        accelerator = accelerate.Accelerator(dataloader_config=config)
        list(accelerator.prepare(DataLoader(dataset, batch_size=None, **loader_options)))

    arguments = transformers.TrainingArguments("output", use_cpu=True)
    return [
        capture_error_message(lambda: iterate_prepared_loader(None)),
        capture_error_message(lambda: iterate_prepared_loader(False)),
        capture_error_message(lambda: iterate_prepared_loader(None, num_workers=1, multiprocessing_context="spawn")),
        capture_error_message(transformers.Trainer(TransformersModel(), arguments, train_dataset=dataset).train),
    ]


def predict_corpus(corpus):
    """Run `Trainer.predict` on batches whose sizes differ between the ranks."""
    import transformers

    from shardio.trainers.transformers import Trainer

    dataset = shardio.Dataset(corpus, collate_fn=collate_model_inputs, **DATASET_SETTINGS)
    trainer = Trainer(TransformersModel(), transformers.TrainingArguments("output", use_cpu=True))
    output = trainer.predict(dataset)
    return {"labels": output.label_ids.tolist(), "loss": output.metrics["test_loss"]}


def get_tensor_parallel_batch_keys(corpus):
    """Return this rank's batches if both ranks are parts of one model replica."""
    mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))["data"]
    dataset = shardio.Dataset(corpus, rank=mesh.get_local_rank(), world_size=mesh.size(), **DATASET_SETTINGS)
    return [batch["key"] for batch in shardio.Loader(dataset)]


def run_tensor_parallel_trainer(corpus):
    """Return the training batches and the predicted labels if both ranks are parts of one model replica."""
    import transformers

    from shardio.trainers.transformers import Trainer

    class TensorParallelTrainer(Trainer):
        def get_tp_size(self):  # transformers shards a model only on accelerators.
            return 2

    dataset = shardio.Dataset(corpus, collate_fn=collate_model_inputs, **DATASET_SETTINGS)
    arguments = transformers.TrainingArguments("output", max_steps=3, save_strategy="no", use_cpu=True)
    trainer = TensorParallelTrainer(TransformersModel(), arguments, train_dataset=dataset)
    trainer.train()
    return {"batches": trainer.model.recorded_batches, "labels": trainer.predict(dataset).label_ids.tolist()}


def main():
    working_directory, corpus, seed, *headings = sys.argv[1:]
    os.chdir(working_directory)
    is_torchrun = "RANK" in os.environ
    if is_torchrun:
        dist.init_process_group("gloo")
    results = {heading: run_recipe_with_preemption(heading, corpus, int(seed)) for heading in headings}
    if is_torchrun:
        results["double_sharding_errors"] = collect_double_sharding_errors(corpus)
        results["predictions"] = predict_corpus(corpus)
        results["tensor_parallel_keys"] = get_tensor_parallel_batch_keys(corpus)
        results["tensor_parallel_trainer"] = run_tensor_parallel_trainer(corpus)
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
