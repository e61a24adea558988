"""DDP under torchrun. Gradients are synchronized at every step without `join()`, so unequal step counts would hang."""

import json
import subprocess
from pathlib import Path

from tests.support.corpora import build_torchrun_command, generate_keys

RANK_SCRIPT = Path(__file__).with_name("rank_script.py")
EXPECTED_SAMPLES = sorted([epoch, key] for epoch in (0, 1) for key in generate_keys(120))


def read_consumed_samples(output_directory):
    """Return the sorted `[epoch, key]` pairs of the last checkpoint."""
    checkpoint = json.loads((output_directory / "checkpoint.json").read_text())
    return sorted(checkpoint["consumed_samples"])


def test_two_ranks_consume_each_sample_once_per_epoch(corpus, tmp_path):
    subprocess.run(build_torchrun_command(2, RANK_SCRIPT, corpus, tmp_path), check=True)
    assert read_consumed_samples(tmp_path) == EXPECTED_SAMPLES


def test_job_killed_mid_epoch_on_two_ranks_resumes_on_three(corpus, tmp_path):
    kill_step = 5
    result = subprocess.run(build_torchrun_command(2, RANK_SCRIPT, corpus, tmp_path, kill_step), capture_output=True)
    assert result.returncode != 0
    assert 0 < len(read_consumed_samples(tmp_path)) < 120

    subprocess.run(build_torchrun_command(3, RANK_SCRIPT, corpus, tmp_path), check=True)
    assert read_consumed_samples(tmp_path) == EXPECTED_SAMPLES
