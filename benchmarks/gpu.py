"""On one GPU: the speed of the transforms, and how much a `Loader` slows the step of a Conformer."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
import torchaudio
from torch import nn

from benchmarks import augmentation, corpora
from benchmarks.harness import BATCH_SECONDS, SAMPLE_RATE, Metrics, compare_jobs, print_table
from shardio import Dataset, Loader, transforms
from shardio.corpus.reader import SampleReader
from shardio.loading.decode import decode_batch
from shardio.loading.device import use_expandable_segments
from shardio.loading.planning import iterate_batch_plans, iterate_shuffle_buffers
from shardio.loading.stages import BatchResult, StageResources
from shardio.loading.transfer import create_transfer
from shardio.sampling.sampler import SamplerState

CPU_COUNT = 4
MEL_BIN_COUNT = 80
VOCABULARY_SIZE = 1024
SUBSAMPLING_FACTOR = 4
FRAMES_PER_LABEL = 6
MAX_DURATION = 17.1


class BenchmarkConfig(NamedTuple):
    """The corpora, the device and the sizes. With the defaults, the model has about 100 million parameters."""

    speech_corpus: Path
    noise_corpus: Path
    large_noise_corpus: Path
    """Too large for the loader to keep in device memory."""
    impulse_response_corpus: Path
    short_speech_corpus: Path
    device: str = "cuda"
    hidden_size: int = 512
    layer_count: int = 17
    step_count: int = 60
    batch_seconds: float = BATCH_SECONDS
    max_batch_size: int = 4096


def restrict_cpus() -> None:
    """Limit this thread, and the threads that it starts, to `CPU_COUNT` cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CPU_COUNT])
    torch.set_num_threads(1)


def create_transforms(config: BenchmarkConfig) -> list[object]:
    return [
        transforms.Speed(),
        transforms.Reverb(source=config.impulse_response_corpus),
        transforms.AddNoise(source=config.noise_corpus),
        transforms.LogMel(),
        transforms.NormalizeFeatures(),
        transforms.SpecAugment(),
    ]


def create_dataset(config: BenchmarkConfig, **settings: object) -> Dataset:
    return Dataset(
        config.speech_corpus,
        sample_rate=SAMPLE_RATE,
        max_duration=MAX_DURATION,
        transforms=create_transforms(config),
        **settings,
    )


def create_training_step(config: BenchmarkConfig) -> Callable[[dict], float]:
    """Return a function that trains a Conformer on one batch, with a CTC loss on random labels, in bfloat16."""
    use_expandable_segments()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for each new shape.
    subsampling = nn.Conv1d(MEL_BIN_COUNT, config.hidden_size, 5, stride=SUBSAMPLING_FACTOR, padding=2)
    head = nn.Linear(config.hidden_size, VOCABULARY_SIZE)
    conformer = torchaudio.models.Conformer(
        input_dim=config.hidden_size,
        num_heads=8,
        ffn_dim=4 * config.hidden_size,
        num_layers=config.layer_count,
        depthwise_conv_kernel_size=31,
    )
    modules = nn.ModuleList([subsampling, conformer, head]).to(config.device)
    optimizer = torch.optim.AdamW(modules.parameters(), lr=1e-4)

    def run_step(batch: dict) -> float:
        optimizer.zero_grad()
        frame_counts = (batch["features_lens"] - 1) // SUBSAMPLING_FACTOR + 1
        with torch.autocast(config.device, torch.bfloat16):
            embeddings = subsampling(batch["features"].mT).mT
            hidden_states, _ = conformer(embeddings, frame_counts)
            log_probs = head(hidden_states).float().log_softmax(-1)
        batch_size, max_frame_count, _ = embeddings.shape
        labels_shape = (batch_size, max_frame_count // FRAMES_PER_LABEL + 1)
        labels = torch.randint(1, VOCABULARY_SIZE, labels_shape, device=config.device)
        loss = nn.functional.ctc_loss(
            log_probs.transpose(0, 1), labels, frame_counts, frame_counts // FRAMES_PER_LABEL, zero_infinity=True
        )
        loss.backward()
        optimizer.step()
        return loss.item()  # This synchronizes, so time spent waiting for a batch is GPU idle time.

    return run_step


def measure_step_slowdown(config: BenchmarkConfig) -> Metrics:
    """Return how much longer steps take if a `Loader` feeds them than if the same batches are in device memory."""
    restrict_cpus()
    run_step = create_training_step(config)
    dataset = create_dataset(config, batch_duration=config.batch_seconds)
    step_count = config.step_count

    def time_steps(batches: Iterable[dict]) -> float:
        start_time = time.perf_counter()
        for batch in batches:
            run_step(batch)
        return time.perf_counter() - start_time

    # The first `step_count` batches warm the loader up, and the following ones are timed.
    with closing(Loader(dataset, device=config.device)) as loader:
        stored_batches = list(islice(loader.stream(), step_count, 2 * step_count))
    time_steps(stored_batches)  # The model's first step on each shape selects its kernels.
    with closing(Loader(dataset, device=config.device)) as loader:
        batches = loader.stream()
        for _ in islice(batches, step_count - 1):
            pass
        run_step(next(batches))  # Meanwhile the loader prefetches, and then it is idle.
        # Half of the baseline runs before the loader's steps and half after them, which cancels a linear drift.
        baseline_seconds = time_steps(stored_batches[::2])
        loader_seconds = time_steps(islice(batches, step_count))
    baseline_seconds += time_steps(stored_batches[1::2])
    return {"slowdown": loader_seconds / baseline_seconds - 1, "step_seconds": baseline_seconds / step_count}


def measure_transforms(config: BenchmarkConfig) -> Metrics:
    """Time only the transform stage, on batches that are already on the device. The stage waits for its kernels."""
    dataset = create_dataset(config, batch_duration=config.batch_seconds)
    transfer = create_transfer(dataset.spec, torch.device(config.device), pin_memory=False)
    sampler = dataset.index.create_sampler(1)
    buffers = iterate_shuffle_buffers(sampler, SamplerState(0), is_continuous=True)
    plans = iterate_batch_plans(buffers, dataset.index, sampler, rank=0, worker_index=0, worker_count=1)
    with SampleReader(dataset.spec.corpus) as reader, closing(plans):
        resources = StageResources(dataset.spec, reader, transfer.create_buffer_pool(), transfer.transforms_on_device)
        results = [
            transfer.copy_to_device(decode_batch(BatchResult.from_plan(plan), resources), resources)
            for plan in islice(plans, config.step_count)
        ]
    warmup_count = config.step_count // 3
    for result in results[:warmup_count]:  # Their shapes differ from those of the timed batches.
        transfer.apply_transforms(result, resources)
    timed_results = results[warmup_count:]
    start_time = time.perf_counter()
    for result in timed_results:
        transfer.apply_transforms(result, resources)
    elapsed_seconds = time.perf_counter() - start_time
    return {"speed": sum(result.stats["audio_seconds"] for result in timed_results) / elapsed_seconds}


def run_benchmark(config: BenchmarkConfig, round_count: int) -> None:
    configs = {
        "long samples": config,
        "short samples": config._replace(speech_corpus=config.short_speech_corpus),
        "long samples, noise on the host": config._replace(noise_corpus=config.large_noise_corpus),
    }
    jobs = {name: partial(measure_step_slowdown, case_config) for name, case_config in configs.items()}
    results = compare_jobs({"transforms": partial(measure_transforms, config), **jobs}, round_count)
    print(f"Augmentation and log-mel only: {results['transforms']['speed']:,.0f} audio s/s\n")
    print_table(
        [f"on {CPU_COUNT} cores", "step from device memory", "slowdown with Loader"],
        ([name, f"{results[name]['step_seconds'] * 1000:.0f} ms", f"{results[name]['slowdown']:.1%}"] for name in jobs),
    )


def build_config() -> BenchmarkConfig | None:
    """Print the GPU's name and build the corpora, or return None if there is no GPU."""
    if not torch.cuda.is_available():
        print("Skipped: CUDA is not available.")
        return None
    print(torch.cuda.get_device_name(), "\n")
    return BenchmarkConfig(
        speech_corpus=corpora.build_shardio_corpus("long", "flac", 1),
        short_speech_corpus=corpora.build_shardio_corpus("short", "flac", 1),
        noise_corpus=augmentation.build_noise_corpus(),
        large_noise_corpus=augmentation.build_large_noise_corpus(),
        impulse_response_corpus=augmentation.build_impulse_response_corpus(),
    )


def main(round_count: int) -> None:
    if config := build_config():
        run_benchmark(config, round_count)
