"""The rules for the arrays and audio that `annotate` sets: packed media is kept, and each name has one type."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shardio.corpus.index import CorpusIndex
from shardio.errors import BadSampleError
from shardio.format.manifest import Manifest, count_packed_samples
from shardio.format.media import ARRAY_FORMAT, MEDIA_KEY, MediaEntry, get_batch_keys
from shardio.format.messages import is_clip_name


def get_media_type(entry: MediaEntry) -> tuple[str, int] | None:
    """Return the dtype and the number of axes of an array's `entry`, or None for audio."""
    return (entry["dtype"], len(entry["shape"])) if entry["format"] == ARRAY_FORMAT else None


def format_type_conflict(name: str, *samples: tuple[str, MediaEntry]) -> str:
    """Return the cause of an error: the media field `name` has different types in `samples`, each a key and entry."""
    descriptions = []
    for key, entry in samples:
        media_type = "audio"
        if entry["format"] == ARRAY_FORMAT:
            media_type = f"a {len(entry['shape'])}-D array of {np.dtype(entry['dtype'])}"
        descriptions.append(f"{media_type} in sample {key!r}")
    return f"{name!r} is {', but '.join(descriptions)}"


def format_packed_media_error(key: str, name: str) -> str:
    """Return the message for an annotation that would replace the packed media field `name` of the sample `key`."""
    return (
        f"sample {key!r} was packed or indexed with {name!r}, and annotate replaces only the arrays and audio that it "
        f"has added. Use another name, such as '{name}_v2'"
    )


def check_new_media_name(manifest: Manifest, key: str, name: str, entry: MediaEntry) -> None:
    """Raise `BadSampleError` if no sample of the corpus can be given `entry` under `name`."""
    media_counts = manifest.counts["media"].get(name)
    if media_counts and count_packed_samples(media_counts) == manifest.sample_count:
        raise BadSampleError(format_packed_media_error(key, name))
    if is_clip_name(name):
        raise BadSampleError(f"the name {name!r} is reserved for the clips of conversations. Use another name")
    if name == "audio" and get_media_type(entry):
        raise BadSampleError("'audio' cannot name an array. Pass shardio.Audio(waveform, sample_rate)")


def check_annotated_version(
    index: CorpusIndex, changed_names: Collection[str], first_samples: Mapping[str, tuple[str, MediaEntry]]
) -> None:
    """Raise `BadSampleError` if the annotations conflict with the values that they leave unchanged.

    Args:
        index: The annotated version, which is not yet committed.
        changed_names: The fields and media fields that changed.
        first_samples: For each media field that was set, the key and the entry of one annotation.
    """
    counts = index.manifest.counts
    for name, media_counts in counts["media"].items():
        for batch_key in get_batch_keys(name):
            is_taken = batch_key in counts["fields"] or (batch_key != name and batch_key in counts["media"])
            if is_taken and (name in changed_names or batch_key in changed_names):
                raise BadSampleError(
                    f"{index.store}: {_format_name_conflict(index, name, batch_key)}. The corpus is unchanged"
                )
        if name in changed_names and name in first_samples and not _has_one_type(media_counts):
            expected_type = get_media_type(first_samples[name][1])
            samples = ((row["key"], row[MEDIA_KEY][name]) for row in index.iterate_rows() if name in row[MEDIA_KEY])
            other_sample = next(sample for sample in samples if get_media_type(sample[1]) != expected_type)
            raise BadSampleError(
                f"{index.store}: {format_type_conflict(name, first_samples[name], other_sample)}. Convert the new "
                f"values, or drop the previous ones with --remove {name} (remove={name!r}). The corpus is unchanged"
            )


def _has_one_type(media_counts: Mapping[str, Any]) -> bool:
    if "dtypes" not in media_counts:
        return True
    return "sample_rates" not in media_counts and len(media_counts["dtypes"]) == len(media_counts["axes"]) == 1


def _format_name_conflict(index: CorpusIndex, name: str, batch_key: str) -> str:
    if batch_key != name:
        return f"the field {batch_key!r} collides with a batch key of the media field {name!r}. Rename one of them"
    json_key = next(row["key"] for row in index.iterate_rows() if name in row)
    media_key = next(row["key"] for row in index.iterate_rows() if name in row[MEDIA_KEY])
    return (
        f"{name!r} would be JSON in sample {json_key!r}, but an array or audio in sample {media_key!r}. Set it in "
        f"every sample, or drop the previous values with --remove {name} (remove={name!r})"
    )
