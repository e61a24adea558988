"""Transcribe a corpus with Whisper, store each sample's word error rate, and train on the samples where it is low.

    torchrun --standalone --nproc-per-node 2 tools/transcribe_and_score.py CORPUS

It adds the fields `hypothesis` and `wer`. A killed run resumes on any number of ranks, and a later run transcribes only
appended samples. This requires the `transformers` extra.
"""

import argparse
import re
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torchaudio
from evaluate import Recognizer, create_dataset, split_words
from train_ctc import BASE_CONFIG_PATH, train_model
from training_setup import initialize_process_group

import shardio
from shardio.mapping.map_batches import MapReport

WHISPER_MAX_SECONDS = 30


def compute_wer(reference: str | None, hypothesis: str) -> float | None:
    """Return the word error rate, or None if there is no reference."""
    reference_words = split_words(reference)
    if not reference_words:
        return None
    return torchaudio.functional.edit_distance(reference_words, split_words(hypothesis)) / len(reference_words)


def score_batch(recognizer: Recognizer, batch: dict) -> dict:
    hypotheses = [hypothesis.strip() for hypothesis in recognizer.transcribe_batch(batch["inputs"])]
    return {"hypothesis": hypotheses, "wer": list(map(compute_wer, batch["text"], hypotheses, strict=True))}


def score_corpus(corpus: str, model_name: str, device: torch.device, overwrite: bool) -> MapReport:
    """Store the fields of `score_batch`. A sample that is too long for Whisper gets none."""
    recognizer = Recognizer(model_name, device)
    dataset = create_dataset(corpus, recognizer, max_duration=WHISPER_MAX_SECONDS)
    job_name = "wer-" + re.sub(r"[^A-Za-z0-9.]", "-", Path(model_name).name)[:60]
    loader = shardio.Loader(dataset, device=device)
    return shardio.map_batches(loader, partial(score_batch, recognizer), name=job_name, overwrite=overwrite)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", help="the path or URL of the corpus")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a model name on the Hugging Face Hub")
    parser.add_argument("--overwrite", action="store_true", help="replace `hypothesis` and `wer` from another source")
    parser.add_argument("--max-wer", type=float, default=0.3, help="train on the samples up to this word error rate")
    parser.add_argument("--epochs", type=int, default=6)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = initialize_process_group()
    report = score_corpus(arguments.corpus, arguments.model, device, arguments.overwrite)
    print(f"rank {dist.get_rank()}: transcribed {report.computed} of {report.selected} samples", flush=True)

    # A dataset is a snapshot, so only one that is built after the job has the new fields.
    filters = [f"wer <= {arguments.max_wer}"]
    loader = shardio.load_config(BASE_CONFIG_PATH).loader(arguments.corpus, filters=filters, device=device)
    if dist.get_rank() == 0:
        for condition, sample_count, hours in loader.dataset.removed:
            print(f"dropped {sample_count} samples ({hours:.2f} h) by {condition}", flush=True)
    train_model(loader, device, arguments.epochs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
