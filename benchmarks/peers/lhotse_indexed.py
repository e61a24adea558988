"""Lhotse 2.0: Shar with an index, read in random order and batched by `DynamicBucketingSampler`.

- The reader is lazy, which is its faster mode: the buffer holds pointers, and payloads are read batch by batch.
- Each worker has its own sampler and partition of the index. The 30 buckets are precomputed, as Lhotse recommends.
- `collate_samples` decodes the payloads, with less overhead per sample than Lhotse's `collate_audio`.
- It is not run on S3, because the indexed reader supports object stores only through AIStore.
"""

import json
import math
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path

import lhotse
import orjson
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper, make_worker_init_fn
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets
from lhotse.indexing import create_jsonl_index, create_tar_index
from lhotse.shar import JsonlShardWriter, LazyIndexedSharIterator, TarWriter
from lhotse.shar.lazy_pointer import read_payload
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import FEATURE_FRAME_RATE, SAMPLE_RATE
from benchmarks.peers.shared_stages import (
    MEL_BIN_COUNT,
    Row,
    Sample,
    collate_samples,
    compute_worker_buffer_size,
    get_payload_path,
    repeat_epochs,
)

SUPPORTS_S3 = False
BUCKET_COUNT = 30


class PayloadDataset(Dataset):
    """Maps a batch of cuts to tensors with `collate_samples`."""

    def __getitem__(self, cuts: lhotse.CutSet) -> dict:
        return collate_samples([_read_sample(cut) for cut in cuts])


def write_corpus(directory: Path, rows: list[Row], shard_count: int) -> None:
    """Write the layout of `SharWriter`, which is not used because it would decode and re-encode the audio."""
    cuts = [_create_cut(row) for row in rows]
    shard_size = math.ceil(len(rows) / shard_count)
    field = "recording" if cuts[0].has_recording else "features"
    shar_directory = directory / "shar"
    shar_directory.mkdir()
    cuts_pattern = f"{shar_directory}/cuts.%06d.jsonl"
    tar_pattern = f"{shar_directory}/{field}.%06d.tar"
    with (
        JsonlShardWriter(cuts_pattern, shard_size, on_shard_complete=create_jsonl_index) as cut_writer,
        TarWriter(tar_pattern, shard_size, on_shard_complete=create_tar_index) as tar_writer,
    ):
        for cut, row in zip(cuts, rows, strict=True):
            payload_path = get_payload_path(row)
            metadata = orjson.dumps(getattr(cut, field).to_dict())
            cut_writer.write(cut)
            tar_writer.write(cut.id + payload_path.suffix, BytesIO(payload_path.read_bytes()))
            tar_writer.write(f"{cut.id}.json", BytesIO(metadata), count=False)
    bucket_boundaries = estimate_duration_buckets(cuts, min(BUCKET_COUNT, len(cuts)))
    (directory / "bins.json").write_text(json.dumps(bucket_boundaries))


def create_sampler(directory: Path | str, worker_count: int, batch_seconds: float) -> DynamicBucketingSampler:
    cuts = lhotse.CutSet(LazyIndexedSharIterator(in_dir=Path(directory, "shar"), shuffle=True, lazy=True))
    return DynamicBucketingSampler(
        cuts,
        max_duration=batch_seconds,
        duration_bins=json.loads(Path(directory, "bins.json").read_text()),
        buffer_size=compute_worker_buffer_size(worker_count),
        shuffle=True,
        rank=0,
        world_size=1,
    )


def create_loader(
    url: str, worker_count: int, batch_seconds: float, storage_options: dict | None = None, epoch_count: int = 1
) -> Iterable[dict]:
    initialize_worker = make_worker_init_fn(rank=0, world_size=1)  # It partitions the index among the workers.
    dataset = IterableDatasetWrapper(PayloadDataset(), create_sampler(url, worker_count, batch_seconds))
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=worker_count,
        worker_init_fn=initialize_worker,
        persistent_workers=epoch_count > 1,
    )
    return repeat_epochs(loader, epoch_count)


def _create_cut(row: Row) -> lhotse.MonoCut:
    custom_fields = dict(row)
    key = custom_fields.pop("key")
    duration = custom_fields.pop("duration")
    text = custom_fields.pop("text")
    speaker = custom_fields.pop("speaker")
    supervision = lhotse.SupervisionSegment(key, key, 0, duration, text=text, speaker=speaker, custom=custom_fields)
    cut = lhotse.MonoCut(key, 0, duration, 0, [supervision])
    if "audio_filepath" in row:
        source = lhotse.AudioSource("shar", list(range(row["channels"])), "")
        sample_rate = row["sample_rate"]
        cut.recording = lhotse.Recording(key, [source], sample_rate, round(duration * sample_rate), duration)
    else:
        cut.features = lhotse.Features(
            type="fbank",
            num_frames=round(duration * FEATURE_FRAME_RATE),
            num_features=MEL_BIN_COUNT,
            frame_shift=1 / FEATURE_FRAME_RATE,
            sampling_rate=SAMPLE_RATE,
            start=0,
            duration=duration,
            storage_type="shar",
            storage_path="",
            storage_key="",
        )
    return cut


def _read_sample(cut: lhotse.MonoCut) -> Sample:
    pointer = cut.recording.sources[0].source if cut.has_recording else cut.features.storage_key
    supervision = cut.supervisions[0]
    return read_payload(pointer), {"duration": cut.duration, "text": supervision.text, **supervision.custom}
