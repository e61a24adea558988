"""The speed of an epoch of FLAC with each augmentation, in shardio and in Lhotse."""

import random
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import lhotse
import numpy as np
import soundfile
import torchaudio  # noqa: F401  # Fbank imports it on first use, and imports must not be timed.
from lhotse.dataset import CutConcatenate, IterableDatasetWrapper, ReverbWithImpulseResponse
from lhotse.dataset.collation import collate_audio, collate_matrices
from torch.utils.data import DataLoader, Dataset

import shardio
from benchmarks import corpora, loaders
from benchmarks.harness import SAMPLE_RATE, Metrics, compare_jobs, measure_epoch, print_table, tune_worker_count
from benchmarks.peers import lhotse_shar
from benchmarks.peers.shared_stages import Row, compute_worker_buffer_size
from shardio import transforms

SPEECH_HOURS = 3
NOISE_CLIP_COUNT = 240
NOISE_CLIP_SECONDS = 30
TRUNCATED_SECONDS = 6.0
IMPULSE_RESPONSE_PATHS = sorted((corpora.TEST_DATA_DIRECTORY / "speechbrain/tests/samples/RIRs").glob("*.wav"))
"""Four room impulse responses of 0.5 to 2 s."""

CASES = [
    ("long", ["noise"]),
    ("long", ["speed"]),
    ("long", ["reverberation"]),
    ("long", ["loudness"]),
    ("long", ["truncation"]),
    ("short", ["concatenation"]),
    ("long", ["speed", "noise", "reverberation"]),
    ("long", ["speed", "noise", "reverberation", "filterbanks"]),
]
"""The duration distribution and the augmentations of each table row."""


def main(round_count: int) -> None:
    header = ["audio s/s", "shardio", "Lhotse Shar", "Lhotse workers", "speedup"]
    print_table(header, (_compare_case(*case, round_count) for case in CASES))


def _compare_case(distribution: str, augmentations: list[str], round_count: int) -> list[str]:
    warm_directories = [
        build_speech_corpus(distribution),
        build_speech_shar(distribution),
        build_noise_files(),
        build_noise_corpus(),
        build_impulse_response_corpus(),
    ]
    bucket_boundaries = lhotse_shar.estimate_bucket_boundaries(load_speech_rows(distribution))
    lhotse_job = partial(measure_lhotse_epoch, distribution, augmentations, bucket_boundaries)
    jobs = {
        "shardio": partial(measure_shardio_epoch, distribution, augmentations),
        "Lhotse": tune_worker_count(lhotse_job, warm_directories),
    }
    results = compare_jobs(jobs, round_count, warm_directories)
    shardio_speed = results["shardio"]["speed"]
    lhotse_speed = results["Lhotse"]["speed"]
    return [
        ", ".join(augmentations),
        f"{shardio_speed:,.0f}",
        f"{lhotse_speed:,.0f}",
        str(jobs["Lhotse"].keywords["worker_count"]),
        f"{shardio_speed / lhotse_speed:.2f}",
    ]


def load_speech_rows(distribution: str) -> list[Row]:
    """Return the first `SPEECH_HOURS` of the FLAC rows."""
    rows = corpora.load_rows(distribution, "flac")
    row_count = np.cumsum([row["duration"] for row in rows]).searchsorted(SPEECH_HOURS * 3600)
    return rows[:row_count]


@corpora.cache_on_disk("shardio_speech")
def build_speech_corpus(directory: Path, distribution: str) -> None:
    with shardio.Writer(directory) as writer:
        for row in load_speech_rows(distribution):
            writer.write(row["key"], row["audio_filepath"], text=row["text"], speaker=row["speaker"])


@corpora.cache_on_disk("shar_speech")
def build_speech_shar(directory: Path, distribution: str) -> None:
    corpora.write_shar(directory, load_speech_rows(distribution), "flac")


@corpora.cache_on_disk("noise_files")
def build_noise_files(directory: Path) -> None:
    """Write babble noise as WAV, the format of MUSAN. It is too large for shardio's host cache of decoded clips."""
    shape = (2, NOISE_CLIP_COUNT, NOISE_CLIP_SECONDS * SAMPLE_RATE)
    first_voice, second_voice = np.resize(corpora.load_speech(), shape)
    for index, clip in enumerate(first_voice // 2 + second_voice // 2):
        soundfile.write(directory / f"{index:03}.wav", clip, SAMPLE_RATE)


@corpora.cache_on_disk("shardio_noise")
def build_noise_corpus(directory: Path) -> None:
    _pack_files(directory, sorted(build_noise_files().iterdir()))


@corpora.cache_on_disk("shardio_large_noise")
def build_large_noise_corpus(directory: Path) -> None:
    _pack_files(directory, 2 * sorted(build_noise_files().iterdir()))


@corpora.cache_on_disk("shardio_impulse_responses")
def build_impulse_response_corpus(directory: Path) -> None:
    _pack_files(directory, IMPULSE_RESPONSE_PATHS)


def _pack_files(directory: Path, paths: Iterable[Path]) -> None:
    with shardio.Writer(directory) as writer:
        for index, path in enumerate(paths):
            writer.write(str(index), path)


def measure_shardio_epoch(distribution: str, augmentations: list[str]) -> Metrics:
    transforms_by_name = {
        "speed": transforms.Speed(),
        "truncation": transforms.Truncate(duration=TRUNCATED_SECONDS, keep_excessive_supervisions=True),
        "concatenation": transforms.Concatenate(gap_seconds=0.1, duration_factor=2, lufs=None),
        "noise": transforms.AddNoise(source=build_noise_corpus()),
        "reverberation": transforms.Reverb(source=build_impulse_response_corpus()),
        "loudness": transforms.NormalizeLoudness(),
        "filterbanks": transforms.Fbank(snip_edges=False, high_hz=-400),
    }
    selected_transforms = [transforms_by_name[name] for name in augmentations]
    corpus = build_speech_corpus(distribution)
    return measure_epoch(loaders.create_thread_loader, corpus, transforms=selected_transforms)


def measure_lhotse_epoch(
    distribution: str, augmentations: list[str], bucket_boundaries: list[float], worker_count: int
) -> Metrics:
    return measure_epoch(create_lhotse_loader, distribution, augmentations, bucket_boundaries, worker_count)


def create_lhotse_loader(
    distribution: str, augmentations: list[str], bucket_boundaries: list[float], worker_count: int
) -> Iterable[dict]:
    shar_directory = build_speech_shar(distribution)
    cuts = lhotse.CutSet.from_shar(in_dir=shar_directory, shuffle_shards=True, split_for_dataloading=True)
    if "speed" in augmentations:  # This precedes the noise, so that the noise is not resampled.
        cuts = cuts.map(_perturb_speed)
    if "truncation" in augmentations:
        cuts = cuts.truncate(TRUNCATED_SECONDS, offset_type="random")
    if "noise" in augmentations:
        cuts = cuts.mix(_load_noise_cuts(), snr=(10, 20), mix_prob=0.5, random_mix_offset=True)
    if "loudness" in augmentations:
        cuts = cuts.normalize_loudness(-25)

    sampler = lhotse_shar.create_sampler(cuts, bucket_boundaries, buffer_size=compute_worker_buffer_size(worker_count))
    if "concatenation" in augmentations:
        sampler = sampler.map(CutConcatenate(gap=0.1, duration_factor=2))
    if "reverberation" in augmentations:
        impulse_responses = [lhotse.Recording.from_file(path).move_to_memory() for path in IMPULSE_RESPONSE_PATHS]
        sampler = sampler.map(ReverbWithImpulseResponse(impulse_responses, p=0.5))

    dataset = LhotseFbankDataset() if "filterbanks" in augmentations else lhotse_shar.AudioDataset()
    return DataLoader(IterableDatasetWrapper(dataset, sampler), batch_size=None, num_workers=worker_count)


def _perturb_speed(cut: lhotse.MonoCut) -> lhotse.MonoCut:
    factor = random.choice([0.9, 1, 1.1])
    return cut if factor == 1 else cut.perturb_speed(factor)


def _load_noise_cuts() -> lhotse.CutSet:
    rows = [
        {"key": path.stem, "audio_filepath": str(path), "duration": NOISE_CLIP_SECONDS}
        for path in build_noise_files().iterdir()
    ]
    return corpora.create_cut_set(rows).drop_supervisions().to_eager()


class LhotseFbankDataset(Dataset):
    """Extracts filterbanks one cut at a time, which on a CPU is faster than Lhotse's batched extraction."""

    def __init__(self) -> None:
        self._extractor = lhotse.Fbank()

    def __getitem__(self, cuts: lhotse.CutSet) -> dict:
        audio, lengths = collate_audio(cuts)
        features = [
            self._extractor.extract(waveform[None, :length], SAMPLE_RATE)
            for waveform, length in zip(audio, lengths, strict=True)
        ]
        return {"features": collate_matrices(features), "audio_lens": lengths}
