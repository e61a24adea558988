"""Decide how each field follows the length transforms, and reject a dataset in which one would become misaligned."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardio.corpus.column_cache import Column, share_row_scan
from shardio.corpus.concat_index import ConcatIndex
from shardio.dataset.config import Fields
from shardio.dataset.lengths import LengthCalculator
from shardio.dataset.schema import BatchSchema, validate_field_names
from shardio.errors import SettingsError
from shardio.format.rows import Row, is_timed_list
from shardio.length_transforms.aligned_fields import AlignedFields
from shardio.length_transforms.lengths import LengthTransforms
from shardio.length_transforms.supervisions import has_untimed_text
from shardio.sampling.blocks import FilterMask

# Metadata fields that are known to depend on the timeline, and so must be listed in `Fields(aligned=)`.
_FRAME_LABEL_FIELDS = ("km", "kmeans")
_TRANSCRIPT_FIELDS = ("target_text", "ltr", "wrd")
# These are retimed where they are lists of timed items. Some corpora have plain text under these names.
_OPTIONALLY_TIMED_FIELDS = ("words", "alignment")
# Feature extractors drop or add a few frames at the ends.
_LABEL_TOLERANCE_SECONDS = 0.1
_LABEL_TOLERANCE_FRAMES = 2
_MAX_DURATION_DIFFERENCE_SECONDS = 0.05


class _RowCheck(NamedTuple):
    is_invalid: Callable[[Row], bool]
    message: str
    """Completes the sentence "N samples, such as KEY, ..."."""
    only_if_cropped: bool = False


def resolve_aligned_fields(
    corpus: ConcatIndex, schema: BatchSchema, options: Fields, length_transforms: LengthTransforms
) -> AlignedFields:
    """Return the fields that follow the main audio. Without length transforms there are none."""
    validate_field_names(corpus, "aligned", options.aligned, [*schema.available_fields, *corpus.media])
    aligned_fields = AlignedFields()
    if not length_transforms:
        return aligned_fields
    if not schema.length_field or not schema.sample_rate:
        raise SettingsError(f"{corpus}: {length_transforms.display_name} requires audio, but the batches have none")
    has_aligned_audio = any(options.aligned.get(name) is True for name in schema.audio_fields)
    if schema.clip_fields and (length_transforms.crop_transforms or length_transforms.concatenate or has_aligned_audio):
        raise SettingsError(
            f"{corpus}: conversations cannot be cropped or concatenated, and no other audio can be aligned with their "
            "clips. Use only Speed, and drop long samples with max_duration",
            parameter="transforms",
        )
    aligned_fields.audio_fields.append(schema.length_field)

    metadata_fields = set(schema.metadata_fields)
    if _has_text(schema) and "segments" in schema.available_fields:  # A cropped text is rebuilt from its segments.
        metadata_fields.add("segments")
    explicit_fields = _FRAME_LABEL_FIELDS + (_TRANSCRIPT_FIELDS if length_transforms.crop_transforms else ())
    for name in [*schema.audio_fields, *schema.array_fields, *sorted(metadata_fields)]:
        if name == schema.length_field:
            continue
        is_audio = name in schema.audio_fields
        is_metadata = name in schema.available_fields
        is_timed_by_default = name in metadata_fields and name in ("segments", *_OPTIONALLY_TIMED_FIELDS)
        can_be_unaligned = is_metadata or not length_transforms.concatenate
        match options.aligned.get(name, True if is_timed_by_default else None):
            case None if is_metadata and name not in explicit_fields:
                pass
            case False if can_be_unaligned:
                pass
            case True if is_audio:
                _validate_audio_is_aligned(corpus, schema, name, schema.length_field)
                aligned_fields.audio_fields.append(name)
            case True if is_metadata:
                aligned_fields.timed_list_fields.append(name)
            case float() as frame_rate if not is_audio:
                aligned_fields.label_rates[name] = frame_rate
            case _:
                choices = ["True if it is aligned with that audio" if is_audio else "its frame rate in Hz"]
                if is_metadata:
                    choices.append("True if it is a list of timed items")
                if can_be_unaligned:
                    choices.append("False if it is not time-aligned")
                raise SettingsError(
                    f"{corpus}: {name!r} might no longer match {schema.length_field!r} after "
                    f"{length_transforms.display_name}. In Fields(aligned=), set it to {', or '.join(choices)}. "
                    "Or exclude it with fields="
                )
    return aligned_fields


def validate_aligned_rows(calculator: LengthCalculator, filter_mask: FilterMask | None) -> None:
    """Raise if a selected sample has a field that cannot be retimed. This scans the rows only if one could."""
    id_map = calculator.id_map
    duration_field = calculator.schema.stored_duration_field
    checks = list(_iterate_row_checks(calculator.aligned_fields, calculator.schema, calculator.length_transforms))
    chunk_functions = share_row_scan(id_map.iterate_metadata(duration_field), [check.is_invalid for check in checks])
    for check, compute_chunks in zip(checks, chunk_functions, strict=True):
        column = Column(check.message, compute_chunks, bool, fingerprint=check.message)
        [is_invalid] = id_map.open_column_cache(duration_field).compute_columns([column])
        if not is_invalid.any():
            continue
        invalid_count = 0
        first_text_id = 0
        for chunk in id_map.iterate_chunks():
            locations = id_map.locate_samples(chunk)
            lengths = calculator.get_original_lengths(locations)
            is_affected = (
                calculator.length_transforms.compute_croppable_mask(lengths) if check.only_if_cropped else lengths > 0
            )
            if filter_mask is not None:
                is_affected &= filter_mask[chunk]
            indices = np.flatnonzero(is_invalid[locations.text_ids] * is_affected)
            if len(indices) and not invalid_count:
                first_text_id = int(id_map.locate_samples(chunk.start + indices[:1]).text_ids[0])
            invalid_count += len(indices)
        if invalid_count:
            sample = next(islice(id_map.iterate_metadata(duration_field), first_text_id, None))
            raise SettingsError(
                f"{id_map.corpus}: {invalid_count:,} samples, such as {sample['key']!r}, {check.message}"
            )


def _validate_audio_is_aligned(corpus: ConcatIndex, schema: BatchSchema, name: str, main_field: str) -> None:
    mismatch_count = 0
    for (_, main_seconds), (_, seconds) in zip(
        corpus.iterate_durations(main_field), corpus.iterate_durations(name), strict=True
    ):
        is_mismatch = (abs(main_seconds - seconds) > _MAX_DURATION_DIFFERENCE_SECONDS) & (seconds > 0)
        mismatch_count += int(np.count_nonzero(is_mismatch))
    if mismatch_count:
        cause = f"their durations differ in {mismatch_count:,} samples"
    elif schema.sample_rates[name] != schema.sample_rates[main_field]:
        cause = f"their sample rates differ ({schema.sample_rates[name]} and {schema.sample_rates[main_field]} Hz)"
    else:
        return
    raise SettingsError(f"{corpus}: {name!r} cannot be aligned with {main_field!r}: {cause}")


def _has_text(schema: BatchSchema) -> bool:
    return "text" in schema.metadata_fields or "tokens" in schema.token_fields


def _iterate_row_checks(
    aligned_fields: AlignedFields, schema: BatchSchema, length_transforms: LengthTransforms
) -> Iterator[_RowCheck]:
    for name in sorted(set(aligned_fields.timed_list_fields) - set(_OPTIONALLY_TIMED_FIELDS)):
        yield _RowCheck(
            partial(_has_untimed_items, name),
            f"have {name} that are not all of the form {{'start': seconds, 'duration': seconds}}, so they cannot be "
            f"retimed for {length_transforms.display_name}. Fix them, or set {name!r} to False in Fields(aligned=)",
        )
    for name, frame_rate in aligned_fields.label_rates.items():
        yield _RowCheck(
            partial(_has_wrong_label_count, name, frame_rate),
            f"have {name} whose length does not match the frame rate of {frame_rate:g} Hz in Fields(aligned=)",
        )
        if length_transforms.concatenate:
            yield _RowCheck(
                partial(_is_missing_labels, name),
                f"have no {name}, so they cannot be concatenated with samples that do",
            )
    if _has_text(schema) and any(
        crop.keep_excessive_supervisions is None for crop in length_transforms.crop_transforms
    ):
        has_segments = "segments" in aligned_fields.timed_list_fields
        yield _RowCheck(
            has_untimed_text if has_segments else lambda sample: bool(sample.get("text")),
            "would be cropped, but their `text` has no timed `segments` that are aligned, so it would no longer match "
            "the audio. Exclude the text with fields=, or set keep_excessive_supervisions: True keeps the complete "
            "text, and False empties it",
            only_if_cropped=True,
        )


def _has_untimed_items(name: str, sample: Row) -> bool:
    return sample.get(name) is not None and not is_timed_list(sample[name])


def _count_labels(name: str, sample: Row) -> int | None:
    """Return the length of an array, a list or a space-separated string, or None if the sample has no such field."""
    labels = sample.get(name)
    if labels is None:
        return sample.get(f"{name}_lens")
    if isinstance(labels, str):
        return len(labels.split())
    return len(labels) if isinstance(labels, list) else 0


def _is_missing_labels(name: str, sample: Row) -> bool:
    return _count_labels(name, sample) is None


def _has_wrong_label_count(name: str, frame_rate: float, sample: Row) -> bool:
    label_count = _count_labels(name, sample)
    if label_count is None:
        return False
    tolerance = _LABEL_TOLERANCE_SECONDS * frame_rate + _LABEL_TOLERANCE_FRAMES
    return not label_count or bool(abs(label_count - sample.get("duration", 0) * frame_rate) > tolerance)
