"""Run a loader without a training step, and identify what limits its throughput."""

from contextlib import closing
from time import perf_counter, process_time
from typing import NamedTuple

from shardio.errors import SettingsError
from shardio.loading.loader import Loader
from shardio.loading.stats import Stats

# The names of bottlenecks are values in the output of `shardio bench --json`.
GIL_BOTTLENECK = "the interpreter's lock"
_BOTTLENECK_BY_STAGE = {
    "read": "storage",
    "decode": "decoding",
    "transform": "transforms",
    "collate": "collation",
    "transfer": "transfer",
}
ADVICE = {
    "storage": "Increase loader.prefetch and loader.num_threads. For an object store, put remote.cache_dir on a local "
    "disk that holds two shuffle buffers. Individual files are read faster after `shardio pack`.",
    "decoding": "Give each rank more cores, or pack at the training sample rate with a codec that is cheaper to "
    "decode: WAV is the cheapest, then FLAC. See `shardio pack --help`.",
    "transforms": "Set loader.device=cuda, which moves augmentation and features to the GPU, or give each rank more "
    "cores.",
    "collation": "List only what the model needs in `fields`, or set loader.num_workers. Avoid a collate_fn if you "
    "can: it splits the padded batch into samples and pads them again.",
    "transfer": "Copy less to the device: list only what the model needs in `fields`.",
    GIL_BOTTLENECK: "Threads wait for the GIL while cores are idle. Set loader.num_workers to the core count, which "
    "uses processes. CPU contention from other programs has the same symptoms.",
}


class BenchmarkResult(NamedTuple):
    first_batch_seconds: float
    stats: Stats
    """It excludes the first batch."""
    cores_used: float
    """It excludes worker processes."""
    epoch_count: int


def benchmark_loader(loader: Loader, seconds: float) -> BenchmarkResult:
    """Iterate `loader` for `seconds` after its first batch."""
    with closing(loader):
        batches = loader.stream()
        start_time = perf_counter()
        if next(batches, None) is None:
            raise SettingsError("the dataset has no batches: it has fewer samples than ranks, and drop_last=True")
        initial_stats = loader.stats
        first_batch_time = perf_counter()
        initial_cpu_seconds = process_time()
        for _ in batches:
            if perf_counter() - first_batch_time >= seconds:
                break
        return BenchmarkResult(
            first_batch_seconds=first_batch_time - start_time,
            stats=loader.stats - initial_stats,
            cores_used=(process_time() - initial_cpu_seconds) / (perf_counter() - first_batch_time),
            epoch_count=loader.epoch,
        )


def find_bottleneck(result: BenchmarkResult, core_count: int) -> str:
    """Return a key of `ADVICE`.

    Under GIL contention about one core is busy, most are idle, and threads spend much more time inside their stages
    than on a CPU. With worker processes, the measured process has no busy core.
    """
    stage_seconds = result.stats.stage_seconds
    slowest_stage = max(stage_seconds, key=stage_seconds.__getitem__)
    active_threads = sum(stage_seconds.values()) / result.stats.elapsed_seconds
    has_idle_cores = 0.8 < result.cores_used < 0.6 * core_count
    if slowest_stage != "read" and has_idle_cores and active_threads > 1.5 * result.cores_used:
        return GIL_BOTTLENECK
    return _BOTTLENECK_BY_STAGE[slowest_stage]
