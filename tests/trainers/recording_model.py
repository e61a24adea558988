"""A model that records its training batches, and the batch sequences that the trainer tests compare them with."""

from itertools import islice

import torch

import shardio

EPOCH_COUNT = 4
DATASET_SETTINGS = {"batch_duration": 2, "shuffle_buffer_size": 15}


class SimulatedPreemption(Exception):
    """Ends a training run before its last step."""


class RecordingModel(torch.nn.Module):
    """Has one weight, whose final value depends on the order of all batches.

    The evaluation loss of a sample is its first audio frame.

    Attributes:
        recorded_batches: The signature of each training batch, as `get_batch_signature` returns it.
        preemption_step: The step that raises `SimulatedPreemption`, or None.
    """

    def __init__(self, preemption_step=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.recorded_batches = []
        self.preemption_step = preemption_step

    def forward(self, audio):
        if not torch.is_grad_enabled():
            return audio[:, 0]
        if len(self.recorded_batches) == self.preemption_step:
            raise SimulatedPreemption
        self.recorded_batches.append(get_batch_signature(audio))
        return (self.weight - audio[:, 0]).square()


class TransformersModel(RecordingModel):
    """Has the inputs and outputs that `transformers.Trainer` requires."""

    def forward(self, audio, labels):
        return {"loss": super().forward(audio).mean(), "logits": audio[:, :2]}


def get_batch_signature(audio):
    """Return the first frame of each sample, which identifies a batch of the noise corpus."""
    return audio[:, 0].tolist()


def collate_model_inputs(samples):
    """Return the keyword arguments of `TransformersModel`. A sample's label is its index in the corpus."""
    labels = [int(sample["key"].removeprefix("utt-")) for sample in samples]
    return {"audio": torch.stack([sample["audio"][:2] for sample in samples]), "labels": torch.tensor(labels)}


def find_seed_with_uneven_epochs(corpus, world_size):
    """Return a seed for which later epochs are both longer and shorter than the first, and each epoch's step count."""
    for seed in range(200):
        dataset = shardio.Dataset(corpus, seed=seed, rank=0, world_size=world_size, **DATASET_SETTINGS)
        step_counts = []
        for epoch in range(EPOCH_COUNT):
            dataset.set_epoch(epoch)
            step_counts.append(len(dataset))
        if step_counts[1] > step_counts[0] > min(step_counts[2:]):
            return seed, step_counts
    raise AssertionError(f"no seed below 200 gives uneven epochs with world_size={world_size}")


def get_expected_batches(corpus, seed, step_count, rank=0, world_size=1):
    """Return the signatures of the first `step_count` batches of a plain training loop."""
    dataset = shardio.Dataset(corpus, seed=seed, rank=rank, world_size=world_size, **DATASET_SETTINGS)
    loader = shardio.Loader(dataset)
    signatures = (get_batch_signature(batch["audio"]) for _ in range(EPOCH_COUNT + 1) for batch in loader)
    return list(islice(signatures, step_count))
