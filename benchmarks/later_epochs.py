"""Epochs of an hour after the first, in worker processes that every loader keeps between epochs."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import loaders, peers
from benchmarks.corpora import DATA_DIRECTORY
from benchmarks.harness import PEER_WORKER_COUNTS, Metrics, count_audio_seconds, print_table
from benchmarks.inputs import INPUTS
from benchmarks.peers.shared_stages import repeat_epochs
from benchmarks.read_paths import Comparison, PeerConfig, WarmJob

INPUT_NAMES = ("FLAC, long", "FLAC, short", "WAV, long", "WAV, short", "features")
EPOCH_COUNT = 4


def main(round_count: int) -> None:
    header = ["input", "fastest peer", "peer audio s/s", "shardio audio s/s", "ratio"]
    print_table(header, (_compare_on_input(name, round_count) for name in INPUT_NAMES))


def measure_later_epochs(
    create_batches: Callable[..., Iterable[dict]], *arguments: object, **settings: object
) -> Metrics:
    """Time all epochs but the first, from the arrival of its last batch to that of the last epoch's last batch."""
    arrivals = [
        (time.perf_counter(), count_audio_seconds(batch))
        for batch in create_batches(*arguments, epoch_count=EPOCH_COUNT, **settings)
    ]
    epoch_seconds = sum(audio_seconds for _, audio_seconds in arrivals) / EPOCH_COUNT
    later_seconds = 0.0
    end_time, _ = arrivals[-1]
    while later_seconds < (EPOCH_COUNT - 1) * epoch_seconds - 1e-3:
        later_seconds += arrivals.pop()[1]
    start_time, _ = arrivals[-1]
    return {"speed": later_seconds / (end_time - start_time), "hours": epoch_seconds / 3600}


def iterate_shardio_epochs(corpus: Path, epoch_count: int, **settings: object) -> Iterator[dict]:
    return repeat_epochs(loaders.create_process_loader(corpus, **settings), epoch_count)


def _compare_on_input(input_name: str, round_count: int) -> list[str]:
    spec = INPUTS[input_name]
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory:
        comparison = Comparison(Path(directory), spec, 1, round_count)
        corpus = comparison.build_shardio_corpus()
        job = partial(measure_later_epochs, iterate_shardio_epochs, corpus, **spec.dataset_settings)
        peer_jobs = {}
        for peer_name, peer in peers.import_installed_peers().items():
            peer_corpus = comparison.build_peer_corpus(peer_name)
            for worker_count in PEER_WORKER_COUNTS:
                settings = {"worker_count": worker_count, "batch_seconds": spec.batch_seconds}
                peer_job = partial(measure_later_epochs, peer.create_loader, str(peer_corpus), **settings)
                peer_jobs[PeerConfig(peer_name, worker_count)] = WarmJob(peer_job, peer_corpus)
        result = comparison.run_jobs({"processes": WarmJob(job, corpus)}, peer_jobs)
    speeds = [result.get_fastest_peer_speed(), result.loader_metrics["processes"]["speed"]]
    return [
        input_name,
        result.get_fastest_peer(),
        *(f"{speed:,.0f}" for speed in speeds),
        f"{result.compute_speedup('processes'):.1f}",
    ]
