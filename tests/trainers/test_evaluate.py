"""tools/evaluate.py: pretrained models give the same transcripts through shardio as from the original files."""

import json
import os
import re
import subprocess
import sys

import pytest
import soundfile
import torch
import transformers

import shardio
from tests.support.corpora import REPOSITORY_ROOT

LIBRISPEECH_DIRECTORY = "hf_datasets/librispeech/dummy_data"
TRANSCRIPTS_BY_PATH = {
    f"{LIBRISPEECH_DIRECTORY}/dev-clean.tar.gz/LibriSpeech/dev-clean/1272/128104/1272-128104-0000.flac": None,
    "wenet/test/resources/librispeech-1995-1837-0001.wav": (
        "IT WAS THE FIRST GREAT SORROW OF HIS LIFE IT WAS NOT SO MUCH THE LOSS OF THE COTTON ITSELF "
        "BUT THE FANTASY THE HOPES THE DREAMS BUILT AROUND IT"
    ),
    "mfa/tests/data/wav/61-70968-0000.flac": None,
}


def transcribe_files(model_name, paths):
    """Yield the transcript of each file, computed without shardio."""
    processor = transformers.AutoProcessor.from_pretrained(model_name)
    is_whisper = "whisper" in model_name
    model_class = transformers.WhisperForConditionalGeneration if is_whisper else transformers.Wav2Vec2ForCTC
    model = model_class.from_pretrained(model_name)
    for path in paths:
        audio, sample_rate = soundfile.read(path, dtype="float32")
        inputs = processor(audio=audio, sampling_rate=sample_rate, return_tensors="pt")
        with torch.inference_mode():
            token_ids = model.generate(**inputs) if is_whisper else model(**inputs).logits.argmax(-1)
        yield processor.batch_decode(token_ids, skip_special_tokens=is_whisper)[0]


@pytest.mark.parametrize("model_name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_transcripts_match_those_of_the_original_files(model_name, data_directory, tmp_path):
    corpus = tmp_path / "corpus"
    with shardio.Writer(corpus) as writer:
        for path, text in TRANSCRIPTS_BY_PATH.items():
            writer.write(path, data_directory / path, text=text)
    output_path = tmp_path / "transcripts.json"
    script_path = REPOSITORY_ROOT / "tools/evaluate.py"
    command = [sys.executable, script_path, corpus, "--model", model_name, "--output", output_path]
    # Only the subprocess can download. This process then loads the model from the Hugging Face cache.
    environment = os.environ | {"HF_HUB_OFFLINE": "0", "PYTHONPATH": str(REPOSITORY_ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    if result.returncode and "from_pretrained" in result.stderr and not os.environ.get("CI"):
        pytest.skip(f"cannot download {model_name}: {result.stderr.splitlines()[-1]}")
    assert result.returncode == 0, result.stderr

    expected_transcripts = transcribe_files(model_name, [data_directory / path for path in TRANSCRIPTS_BY_PATH])
    assert json.loads(output_path.read_text()) == dict(zip(TRANSCRIPTS_BY_PATH, expected_transcripts, strict=True))
    assert float(re.search(r"word error rate ([\d.]+)%", result.stdout)[1]) < 10
