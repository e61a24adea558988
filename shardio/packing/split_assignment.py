"""Assign each selected row of a corpus to one part of a split."""

import logging
from dataclasses import dataclass
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.metadata import resolve_columns, scan_listing
from shardio.errors import SettingsError
from shardio.format.rows import encode_json
from shardio.packing.partition import assign_groups, group_samples
from shardio.redaction import redact_credentials

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

_MAX_SHARE_ERROR = 0.25

_logger = logging.getLogger("shardio")


@dataclass(frozen=True, kw_only=True, slots=True)
class SplitPart:
    """One part that `split` wrote.

    Attributes:
        url: The path or URL of its corpus, without credentials.
        sample_count: The number of samples that were assigned to it.
        hours: Their duration.
        group_count: The number of distinct values of the field `by`, or `sample_count` without that.
        share: Its fraction of the selected samples or hours, whichever `unit` is.
    """

    url: str
    sample_count: int
    hours: float
    group_count: int
    share: float

    def to_json(self) -> dict[str, str | float]:
        """Return the object that `shardio split --json` prints for this part."""
        return {
            "corpus": self.url,
            "samples": self.sample_count,
            "hours": self.hours,
            "groups": self.group_count,
            "share": self.share,
        }


def assign_rows(
    index: ConcatIndex,
    mask: NDArray[np.bool_],
    shares: dict[str, float],
    part_urls: dict[str, str],
    by: str | None,
    unit: str,
    seed: int,
) -> tuple[NDArray[np.uint8], dict[str, SplitPart]]:
    """Return the index of each selected row's part, and the size of each part."""
    [group_field] = resolve_columns(index, [by or "key"])
    hashes = np.zeros(index.sample_count, np.uint64)
    seconds = np.zeros(index.sample_count, np.float32)

    def scan_batch(batch: MetadataBatch) -> None:
        selected = np.flatnonzero(mask[batch.first_row_id : batch.first_row_id + batch.length])
        row_ids = batch.first_row_id + selected
        if len(selected):
            samples = batch.take(selected)
            hashes[row_ids] = _hash_values(samples, group_field, seed)
            seconds[row_ids] = _read_seconds(samples, is_required=unit == "hours")

    for _ in scan_listing(index, scan_batch):
        pass
    hashes = hashes[mask]
    seconds = seconds[mask]
    group_ids = group_samples(hashes)
    hashes = hashes[:0].copy()  # Release the memory.
    weights = np.bincount(group_ids, seconds if unit == "hours" else None).astype(np.float64, copy=False)
    if len(weights) < len(shares):
        raise SettingsError(
            f"{index}: a part would be empty, because the selected samples have {len(weights)} distinct values of "
            f"{group_field!r} for {len(shares)} parts. Use fewer parts, or another field",
            parameter="into",
        )
    group_parts = assign_groups(weights, list(shares.values()))
    part_ids = group_parts[group_ids]

    parts = {}
    for part_id, (name, share) in enumerate(shares.items()):
        parts[name] = part = SplitPart(
            url=redact_credentials(part_urls[name]),
            sample_count=int(np.count_nonzero(part_ids == part_id)),
            hours=float(seconds.sum(where=part_ids == part_id, dtype=np.float64)) / 3600,
            group_count=int(np.count_nonzero(group_parts == part_id)),
            share=float(weights.sum(where=group_parts == part_id) / weights.sum()),
        )
        if abs(part.share - share) > _MAX_SHARE_ERROR * share:
            message = "The part %r has %.3g%% of the %s instead of %.3g%%, because %r has too few distinct values"
            _logger.warning(message, name, 100 * part.share, unit, 100 * share, group_field)
    return part_ids, parts


def _hash_values(samples: MetadataBatch, name: str, seed: int) -> NDArray[np.uint64]:
    """Hash the field `name` as text, so that the speakers 12 and "12" of merged corpora are one group."""
    values = samples.get_values(name).to_list(default=None)
    if None in values:
        [key] = samples.get_values("key").take(np.array([values.index(None)])).to_list()
        raise SettingsError(
            f"sample {key!r} has no value for by={name!r}, so it could belong to any part. Annotate such samples, "
            f"or omit them with --where '{name} is not None'",
            parameter="by",
        )
    texts = [value.encode("utf-8", "surrogatepass") if type(value) is str else encode_json(value) for value in values]
    return np.fromiter(map(xxh3_64_intdigest, texts, repeat(seed)), np.uint64, len(texts))


def _read_seconds(samples: MetadataBatch, is_required: bool) -> NDArray[np.float64]:
    """Return each sample's duration, or 0 if it has none."""
    seconds: NDArray[np.float64] = samples.get_values("duration").get_part("float").fill_null(0).to_numpy()
    if is_required and not (seconds > 0).all():
        [key] = samples.get_values("key").take(np.flatnonzero(~(seconds > 0))[:1]).to_list()
        raise SettingsError(
            f"unit='hours' requires audio, but sample {key!r} has none. Use unit='samples', or --where 'duration > 0'",
            parameter="unit",
        )
    return seconds
