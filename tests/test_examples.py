"""The demo scripts in tools/, and the error for a missing optional package."""

import re
import runpy
import subprocess
import sys

import pytest
import torch

import shardio
from shardio.errors import require_package
from tests.support.chats import write_chat_model, write_conversations
from tests.support.corpora import REPOSITORY_ROOT, build_torchrun_command, run_cli
from tests.support.workspace import write_whisper_model

TOOLS_DIRECTORY = REPOSITORY_ROOT / "tools"


def test_demo_training_reduces_the_loss_and_resumes_on_more_ranks(tmp_path):
    manifest = tmp_path / "manifest.jsonl"
    corpus = tmp_path / "corpus"
    subprocess.run([sys.executable, TOOLS_DIRECTORY / "make_demo_corpus.py", manifest, "--samples=400"], check=True)
    run_cli("pack", manifest, corpus)

    def run_training(world_size, epoch_count):
        arguments = [corpus, "--checkpoint", tmp_path / "last.pt", "--epochs", epoch_count]
        command = build_torchrun_command(world_size, TOOLS_DIRECTORY / "train_ctc.py", *arguments)
        return subprocess.check_output(command, text=True)

    log = run_training(world_size=1, epoch_count=1)
    log += run_training(world_size=2, epoch_count=4)
    epochs, sample_counts, losses = zip(*re.findall(r"epoch (\d): (\d+) samples, loss ([\d.]+)", log), strict=True)
    assert epochs == ("0", "1", "2", "3")
    assert set(sample_counts) == {"400"}
    assert float(losses[-1]) < float(losses[0]) / 2


def test_speech_llm_training_reduces_the_loss_and_resumes(tmp_path, monkeypatch, capsys):
    """It runs in this process with torchrun's variables, because importing transformers takes most of the time."""
    launcher_variables = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    launcher_variables |= {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}
    for name, value in launcher_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(TOOLS_DIRECTORY)
    write_whisper_model(tmp_path / "encoder")
    write_chat_model(tmp_path / "llm")
    corpus = write_conversations(tmp_path / "corpus", sample_count=6)

    def run_training(epoch_count):
        models = ["--encoder", tmp_path / "encoder", "--llm", tmp_path / "llm"]
        options = ["--checkpoint", tmp_path / "last.pt", "--epochs", epoch_count, "--batch-tokens", 100]
        monkeypatch.setattr(sys, "argv", list(map(str, ["train_speech_llm.py", corpus, *models, *options])))
        with torch.random.fork_rng():
            runpy.run_path(str(TOOLS_DIRECTORY / "train_speech_llm.py"), run_name="__main__")
        return capsys.readouterr().out

    log = run_training(epoch_count=1) + run_training(epoch_count=3)
    epochs, label_counts, losses = zip(*re.findall(r"epoch (\d): (\d+) labels, loss ([\d.]+)", log), strict=True)
    assert epochs == ("0", "1", "2")
    assert len(set(label_counts)) == 1
    assert float(losses[2]) < float(losses[1]) < float(losses[0])


def test_missing_package_error_has_the_install_command():
    with (
        pytest.raises(shardio.ShardioError, match=r"^this requires an optional package: pip install absent-package$"),
        require_package("absent-package", "this"),
    ):
        import absent_package  # noqa: F401
