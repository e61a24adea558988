"""tools/transcribe_and_score.py, with an untrained model."""

import runpy
import sys

import torch
import transformers

import shardio
from tests.support.corpora import REPOSITORY_ROOT, write_corpus
from tests.support.workspace import write_whisper_model


def test_stores_word_error_rates_and_trains_on_a_filter(tmp_path, monkeypatch, capsys):
    launcher_variables = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    launcher_variables |= {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0"}
    for name, value in launcher_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "tools")
    model_directory = tmp_path / "model"
    corpus = write_corpus(tmp_path / "corpus", 3)
    shardio.annotate(corpus, {"utt-0": {"text": ""}})
    arguments = ["transcribe_and_score.py", corpus, "--model", model_directory, "--max-wer", 100, "--epochs", 1]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        write_whisper_model(model_directory)
        transformers.WhisperFeatureExtractor().save_pretrained(model_directory)
        runpy.run_path(str(REPOSITORY_ROOT / "tools/transcribe_and_score.py"), run_name="__main__")

    log = capsys.readouterr().out
    assert "transcribed 3 of 3 samples" in log
    assert "epoch 0: 2 samples" in log
    no_reference, *word_error_rates = shardio.Corpus(corpus).to_arrow(["wer"])["wer"].to_pylist()
    assert no_reference is None
    assert min(word_error_rates) >= 1
