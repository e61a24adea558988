"""Write synthetic audio and its manifest. Each character is a pair of tones, which a model learns in seconds."""

import argparse
import json
from pathlib import Path

import numpy as np
import soundfile

SAMPLE_RATE = 16000
ALPHABET = " abcdefghijklmnopqrstuvwxyz"
WORDS = ["pack", "shard", "stream", "bucket", "train", "rank", "epoch", "batch", "voice", "window", "index", "quick"]


def synthesize_character(character: str, rng: np.random.Generator) -> np.ndarray:
    """Return 80 to 160 ms of the two tones that encode `character`."""
    frame_count = int(rng.uniform(0.08, 0.16) * SAMPLE_RATE)
    times = np.arange(frame_count) / SAMPLE_RATE
    low_index, high_index = divmod(ALPHABET.index(character), 6)
    low_hz = 300 + 200 * low_index
    high_hz = 1800 + 500 * high_index
    tones = np.sin(2 * np.pi * low_hz * times) + np.sin(2 * np.pi * high_hz * times)
    return tones * np.hanning(frame_count)


def synthesize_text(text: str, rng: np.random.Generator) -> np.ndarray:
    """Return the waveform for `text`, with a random gain and added noise."""
    waveform = np.concatenate([synthesize_character(character, rng) for character in text])
    gain = rng.uniform(0.1, 0.4)
    return gain * waveform + rng.normal(0, 0.005, len(waveform))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="the output file; the audio goes into audio/ in its directory")
    parser.add_argument("--samples", type=int, default=600, help="the number of samples")
    arguments = parser.parse_args()

    output_directory = arguments.manifest.parent
    (output_directory / "audio").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with arguments.manifest.open("w") as manifest:
        for index in range(arguments.samples):
            word_count = rng.integers(1, 7)
            text = " ".join(rng.choice(WORDS, word_count))
            relative_path = f"audio/{index:04}.flac"
            soundfile.write(output_directory / relative_path, synthesize_text(text, rng), SAMPLE_RATE)
            print(json.dumps({"audio_filepath": relative_path, "text": text}), file=manifest)


if __name__ == "__main__":
    main()
