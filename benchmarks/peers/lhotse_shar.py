"""Lhotse in its most common setup: Shar that is read sequentially, and batched by `DynamicBucketingSampler`."""

from collections.abc import Iterable
from pathlib import Path

import lhotse
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper
from lhotse.dataset.collation import collate_audio
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets
from torch.utils.data import DataLoader, Dataset

from benchmarks import corpora
from benchmarks.harness import BATCH_SECONDS, SHUFFLE_BUFFER_SIZE
from benchmarks.peers.shared_stages import Row, compute_worker_buffer_size

BUCKET_COUNT = 30


class AudioDataset(Dataset):
    """Maps a batch of cuts to tensors with Lhotse's `collate_audio`."""

    def __getitem__(self, cuts: lhotse.CutSet) -> dict:
        audio, lengths = collate_audio(cuts)
        return {"audio": audio, "audio_lens": lengths, "text": [cut.supervisions[0].text for cut in cuts]}


def estimate_bucket_boundaries(rows: list[Row]) -> list[float]:
    """Precompute the sampler's `duration_bins`, as Lhotse recommends, so that its startup time excludes them."""
    return estimate_duration_buckets(corpora.create_cut_set(rows), num_buckets=BUCKET_COUNT)


def create_sampler(
    cuts: lhotse.CutSet,
    bucket_boundaries: list[float],
    *,
    buffer_size: int = SHUFFLE_BUFFER_SIZE,
    rank: int = 0,
    world_size: int = 1,
) -> DynamicBucketingSampler:
    return DynamicBucketingSampler(
        cuts,
        max_duration=BATCH_SECONDS,
        duration_bins=bucket_boundaries,
        buffer_size=buffer_size,
        shuffle=True,
        rank=rank,
        world_size=world_size,
    )


def create_loader(directory: Path, bucket_boundaries: list[float], worker_count: int) -> Iterable[dict]:
    cuts = lhotse.CutSet.from_shar(in_dir=directory, shuffle_shards=True, split_for_dataloading=True)
    sampler = create_sampler(cuts, bucket_boundaries, buffer_size=compute_worker_buffer_size(worker_count))
    return DataLoader(IterableDatasetWrapper(AudioDataset(), sampler), batch_size=None, num_workers=worker_count)
