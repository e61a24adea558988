"""Transcribe a shardio corpus with a pretrained CTC or Whisper model, and print the word error rate.

    python tools/evaluate.py CORPUS --model facebook/wav2vec2-base-960h
    torchrun --standalone --nproc-per-node 2 tools/evaluate.py CORPUS --model openai/whisper-tiny

This requires the `transformers` extra.
"""

import argparse
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torchaudio
import transformers

import shardio


class Transcript(NamedTuple):
    key: str
    reference: str | None
    hypothesis: str


class Recognizer:
    """A pretrained model from the Hugging Face Hub, with its processor."""

    def __init__(self, model_name: str, device: torch.device) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(model_name)
        self.sample_rate = self.processor.feature_extractor.sampling_rate
        self.is_seq2seq = transformers.AutoConfig.from_pretrained(model_name).is_encoder_decoder
        model_class = transformers.AutoModelForSpeechSeq2Seq if self.is_seq2seq else transformers.AutoModelForCTC
        self.model = model_class.from_pretrained(model_name).to(device).eval()

    def collate_samples(self, samples: list[dict]) -> dict:
        waveforms = [sample["audio"].numpy() for sample in samples]
        batch = {"inputs": self.processor(audio=waveforms, sampling_rate=self.sample_rate, return_tensors="pt")}
        for field in ("key", "text", "is_repeat"):
            batch[field] = [sample.get(field) for sample in samples]
        return batch

    @torch.inference_mode()
    def transcribe_batch(self, inputs: dict) -> list[str]:
        if self.is_seq2seq:
            return self.processor.batch_decode(self.model.generate(**inputs), skip_special_tokens=True)
        return self.processor.batch_decode(self.model(**inputs).logits.argmax(-1))


def create_dataset(corpus: str, recognizer: Recognizer, **settings: object) -> shardio.Dataset:
    settings |= {"sample_rate": recognizer.sample_rate, "shuffle": False, "collate_fn": recognizer.collate_samples}
    if recognizer.is_seq2seq:
        # Whisper truncates its input to 30 s. With this bucket, a longer sample is an error instead.
        return shardio.Dataset(corpus, buckets=shardio.Buckets(bins=[30], batch_sizes=[16]), **settings)
    # wav2vec 2.0 base takes no attention mask, so padding would change its output.
    return shardio.Dataset(corpus, batch_size=1, **settings)


def transcribe_dataset(dataset: shardio.Dataset, recognizer: Recognizer, device: torch.device) -> list[Transcript]:
    """Transcribe this rank's samples, except the repeats that equalize the ranks' step counts."""
    transcripts = []
    for batch in shardio.Loader(dataset, device=device):
        hypotheses = recognizer.transcribe_batch(batch["inputs"])
        rows = zip(batch["key"], batch["text"], hypotheses, batch["is_repeat"], strict=True)
        for key, reference, hypothesis, is_repeat in rows:
            if not is_repeat:
                transcripts.append(Transcript(key, reference, hypothesis))
    return transcripts


def gather_transcripts(transcripts: list[Transcript]) -> list[Transcript]:
    """Return the `transcripts` of all ranks."""
    dist.init_process_group("gloo")
    transcripts_by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(transcripts_by_rank, transcripts)
    dist.destroy_process_group()
    return [transcript for rank_transcripts in transcripts_by_rank for transcript in rank_transcripts]


def split_words(text: str | None) -> list[str]:
    return re.findall(r"[\w']+", (text or "").lower())


def format_summary(transcripts: list[Transcript]) -> str:
    """Return the sample count, and the word error rate of the samples that have a reference."""
    error_count = 0
    word_count = 0
    for transcript in transcripts:
        reference_words = split_words(transcript.reference)
        if reference_words:
            error_count += torchaudio.functional.edit_distance(reference_words, split_words(transcript.hypothesis))
            word_count += len(reference_words)
    summary = f"{len(transcripts)} samples"
    if word_count:
        summary += f", word error rate {error_count / word_count:.1%} of {word_count} words"
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", help="the path or URL of the corpus")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a model name on the Hugging Face Hub")
    parser.add_argument("--output", type=Path, help="write the transcripts to this JSON file")
    arguments = parser.parse_args()

    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    recognizer = Recognizer(arguments.model, device)
    dataset = create_dataset(arguments.corpus, recognizer)
    transcripts = transcribe_dataset(dataset, recognizer, device)
    if dataset.distributed.world_size > 1:
        transcripts = gather_transcripts(transcripts)

    if dataset.distributed.rank == 0:
        if arguments.output:
            hypotheses = {transcript.key: transcript.hypothesis for transcript in transcripts}
            arguments.output.write_text(json.dumps(hypotheses, indent=1))
        print(format_summary(transcripts))


if __name__ == "__main__":
    main()
