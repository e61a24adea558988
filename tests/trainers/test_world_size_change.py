"""Lightning and transformers jobs in real processes, killed and resumed on another world size."""

import pytest

from benchmarks.stress import trainers
from benchmarks.stress.trainers import Attempt


@pytest.mark.parametrize("trainer_name", trainers.TRAINERS)
def test_each_sample_is_trained_on_once_per_epoch(tmp_path, trainer_name):
    corpus = trainers.write_corpus(tmp_path / "corpus", seed=0)
    assert trainers.run_attempt(trainer_name, corpus, tmp_path, Attempt(1, 25, kill_step=20)) is None
    counts = trainers.run_attempt(trainer_name, corpus, tmp_path, Attempt(2, 25, kill_step=None))
    assert counts.tolist() == trainers.SAMPLE_COUNT * [trainers.EPOCH_COUNT]
