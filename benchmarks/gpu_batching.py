"""Conformer training on one GPU, with bucketed against fixed batch sizes.

`python -m benchmarks.gpu_batching CORPUS` is a smoke test of this section and of `gpu`, on the CPU with a tiny model.
"""

import sys
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks import gpu
from benchmarks.gpu import CPU_COUNT, BenchmarkConfig, create_dataset, create_training_step, create_transforms
from benchmarks.harness import Metrics, compare_jobs, print_table, run_job
from shardio import Buckets, Loader
from shardio.tuning.batch_size_search import find_batch_sizes

BUCKET_BOUNDARIES = [3, 5, 7, 9, 11, 12, 13, 14, 15, 16, 17, 18, 19.1]
"""In seconds. The last bucket fits a sample of `gpu.MAX_DURATION` at speed 0.9."""


def measure_training(config: BenchmarkConfig, **settings: object) -> Metrics:
    """Train on `CPU_COUNT` cores with the dataset `settings`, and return the loader's statistics after a warmup."""
    gpu.restrict_cpus()
    run_step = create_training_step(config)
    with closing(Loader(create_dataset(config, **settings), device=config.device)) as loader:
        batches = loader.stream()
        for batch in islice(batches, config.step_count // 5):
            run_step(batch)
        warmup_stats = loader.stats
        for batch in islice(batches, config.step_count):
            run_step(batch)
        stats = loader.stats - warmup_stats
        return {
            "speed": stats.audio_seconds_per_second,
            "wait_fraction": stats.wait_share,
            "padding_fraction": stats.padding_share,
            "peak_gpu_bytes": torch.cuda.max_memory_allocated() if config.device == "cuda" else 0,
        }


def search_batch_sizes(config: BenchmarkConfig) -> Metrics:
    """Return the largest batch size by bucket boundary. Using only half of the GPU's memory shortens the search."""
    buckets = find_batch_sizes(
        create_training_step(config),
        BUCKET_BOUNDARIES,
        headroom=0.5,
        device=config.device,
        transforms=create_transforms(config),
        max_batch_size=config.max_batch_size,
    )
    return dict(zip(map(str, BUCKET_BOUNDARIES), buckets.batch_sizes, strict=True))


def run_benchmark(config: BenchmarkConfig, round_count: int) -> None:
    search_result = run_job(partial(search_batch_sizes, config))
    batch_sizes = [int(search_result[str(boundary)]) for boundary in BUCKET_BOUNDARIES]
    fixed_batch_size = batch_sizes[-1]
    baseline_name = f"{fixed_batch_size} samples, unshuffled"
    settings_by_name = {
        f"batch_duration={config.batch_seconds}": {"batch_duration": config.batch_seconds},
        # The remaining three have the same memory limit.
        "buckets, sized by find_batch_sizes": {"buckets": Buckets(bins=BUCKET_BOUNDARIES, batch_sizes=batch_sizes)},
        f"{fixed_batch_size} samples of similar length": {"batch_size": fixed_batch_size},
        baseline_name: {"batch_size": fixed_batch_size, "shuffle": False},
    }
    jobs = {name: partial(measure_training, config, **settings) for name, settings in settings_by_name.items()}
    results = compare_jobs(jobs, round_count)
    print_table(
        [f"batching, on {CPU_COUNT} cores", "audio s/s", "speedup", "wait time", "padding", "peak GPU memory"],
        (_format_row(name, results[name], results[baseline_name]["speed"]) for name in settings_by_name),
    )


def _format_row(name: str, metrics: Metrics, baseline_speed: float) -> list[str]:
    return [
        name,
        f"{metrics['speed']:,.0f}",
        f"{metrics['speed'] / baseline_speed:.2f}",
        f"{metrics['wait_fraction']:.2%}",
        f"{metrics['padding_fraction']:.1%}",
        f"{metrics['peak_gpu_bytes'] / 1e9:.1f} GB",
    ]


def main(round_count: int) -> None:
    if config := gpu.build_config():
        run_benchmark(config, round_count)


def run_smoke_test(corpus: Path) -> None:
    config = BenchmarkConfig(
        speech_corpus=corpus,
        short_speech_corpus=corpus,
        noise_corpus=corpus,
        large_noise_corpus=corpus,
        impulse_response_corpus=corpus,
        device="cpu",
        hidden_size=8,
        layer_count=1,
        step_count=5,
        batch_seconds=20,
        max_batch_size=2,
    )
    gpu.run_benchmark(config, round_count=1)
    run_benchmark(config, round_count=1)


if __name__ == "__main__":
    # Jobs are pickled by module name, which their processes must be able to import.
    from benchmarks import gpu_batching

    gpu_batching.run_smoke_test(Path(sys.argv[1]))
