"""From stored rows to the metadata, arrays and tokens of each row of a batch."""

from contextlib import suppress
from itertools import pairwise

import numpy as np

from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.batch_spec import BatchSpec
from shardio.dataset.chat import LABELS_FIELD
from shardio.dataset.config import Sample
from shardio.dataset.mix import apply_source_overrides
from shardio.dataset.tokenizer import TOKEN_FIELDS
from shardio.errors import SettingsError
from shardio.length_transforms.aligned_fields import TimeTransform
from shardio.length_transforms.lengths import Lengths
from shardio.length_transforms.supervisions import concatenate_samples, retime_supervisions
from shardio.loading.batch_layout import BatchLayout
from shardio.loading.clips import ClipLayout


def apply_overrides(rows: list[Sample], plan: BatchPlan, spec: BatchSpec) -> list[Sample]:
    """Apply `Source.tags`, `Source.rename` and `alt_text` to the stored `rows` of `plan`."""
    if not spec.sources:
        return rows
    origins = zip(rows, plan.source_ids.tolist(), plan.alternative_indices.tolist(), strict=True)
    return [
        apply_source_overrides(row, spec.sources[source_id], alternative) for row, source_id, alternative in origins
    ]


def build_batch_rows(
    samples: list[Sample], plan: BatchPlan, spec: BatchSpec, layout: BatchLayout, clips: ClipLayout | None
) -> list[Sample]:
    """Retime, tokenize and concatenate the `samples` of `plan`, and return one dict per row of the batch."""
    _retime_samples(samples, plan, spec, layout)
    if spec.length_transforms.windows:
        for sample, window_index in zip(samples, plan.window_indices.tolist(), strict=True):
            sample["key"] += f"#{window_index}"
    if spec.chat:
        _encode_conversations(samples, plan, spec, clips)
    else:
        for token_field in spec.schema.token_fields:
            _tokenize_samples(samples, token_field, plan, spec)
    return _concatenate_rows(samples, plan, spec, layout)


def _retime_samples(samples: list[Sample], plan: BatchPlan, spec: BatchSpec, layout: BatchLayout) -> None:
    if not (crops := plan.crops):
        return
    length_transforms = spec.length_transforms
    sample_rate = spec.schema.duration_sample_rate
    keep_excessive = all(crop.keep_excessive_supervisions is not False for crop in length_transforms.crop_transforms)
    for index in np.flatnonzero(layout.is_changed).tolist():
        transform = TimeTransform(
            start=int(crops.start_frames[index]) / sample_rate,
            speed=float(length_transforms.speed_factors[crops.speed_ids[index]]),
            duration=int(crops.output_lengths[index]) / sample_rate,
            is_cropped=bool(layout.is_cropped[index]),
        )
        retime_supervisions(samples[index], transform, spec.aligned_fields, keep_excessive)


def _tokenize_samples(samples: list[Sample], token_field: str, plan: BatchPlan, spec: BatchSpec) -> None:
    assert spec.tokenizer
    for sample in samples:
        sample[token_field] = np.asarray(spec.tokenizer.tokenize_sample(sample, token_field), np.int64)
    if token_field in plan.stored_lengths:
        _validate_token_counts(samples, token_field, plan.stored_lengths[token_field], spec)


def _encode_conversations(samples: list[Sample], plan: BatchPlan, spec: BatchSpec, clips: ClipLayout | None) -> None:
    assert spec.chat
    clip_token_counts = clips.list_token_counts() if clips else [[]] * len(samples)
    conversations = spec.chat.encode_samples(samples, clip_token_counts)
    for sample, conversation in zip(samples, conversations, strict=True):
        sample["tokens"] = conversation.tokens
        sample[LABELS_FIELD] = conversation.labels
    if clips:
        clips.set_token_starts([conversation.clip_starts for conversation in conversations])
    expected_counts = plan.stored_lengths["tokens"] + np.array(list(map(sum, clip_token_counts)))
    _validate_token_counts(samples, "tokens", expected_counts, spec)


def _validate_token_counts(samples: list[Sample], token_field: str, expected_counts: Lengths, spec: BatchSpec) -> None:
    for sample, expected_count in zip(samples, expected_counts.tolist(), strict=True):
        if len(sample[token_field]) != expected_count:
            for path in spec.token_cache_paths:
                with suppress(OSError):
                    path.unlink()
            raise SettingsError(
                f"sample {sample['key']!r} has {len(sample[token_field])} {token_field}, but had {expected_count} when "
                "they were counted: the tokenizer has changed. Build the dataset again"
            )


def _concatenate_rows(samples: list[Sample], plan: BatchPlan, spec: BatchSpec, layout: BatchLayout) -> list[Sample]:
    concatenate = spec.length_transforms.concatenate
    if not concatenate or not plan.crops:
        return samples
    output_fields = {"key", "segments", *spec.schema.metadata_fields, *spec.schema.array_dtypes}
    samples = [{name: value for name, value in sample.items() if name in output_fields} for sample in samples]
    offsets = (layout.offsets / spec.schema.duration_sample_rate).tolist()
    durations = (plan.crops.output_lengths / spec.schema.duration_sample_rate).tolist()
    return [
        concatenate_samples(
            samples[start:stop],
            offsets[start:stop],
            durations[start:stop],
            spec.aligned_fields,
            TOKEN_FIELDS,
            concatenate.merge_supervisions,
        )
        for start, stop in pairwise([*layout.row_starts.tolist(), len(samples)])
    ]
