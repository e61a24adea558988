"""The packed form of a batch: all sequences in one row, and the offsets that variable-length attention takes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardio.dataset.batch_spec import BatchSpec
from shardio.dataset.chat import IGNORED_LABEL, LABELS_FIELD
from shardio.length_transforms.lengths import Lengths
from shardio.loading.batch_layout import AudioSlices
from shardio.sampling.constraints import format_audio_token_key
from shardio.transforms.base import Batch


class _SequencePart(NamedTuple):
    """The tokens that one field contributes to each sample's sequence."""

    field: str
    token_counts: Lengths
    is_audio: bool


def pack_sequences(batch: Batch, lengths: Mapping[str, list[int]], spec: BatchSpec) -> Batch:
    """Return `batch` with the `PACKING_KEYS`. `lengths` has the row lengths of every field that is counted."""
    assert spec.packing
    parts = _list_sequence_parts(batch, lengths, spec)
    sequence_lengths = np.sum([part.token_counts for part in parts], axis=0)
    multiple = spec.packing.sequence_multiple
    padded_lengths = -(-sequence_lengths // multiple) * multiple
    offsets = np.concatenate([[0], padded_lengths.cumsum()])
    packed_length = int(offsets[-1])
    total_length = spec.packing.total_length or packed_length

    # The padding after the last sample has the positions of one more sequence.
    positions = np.arange(total_length) - offsets.repeat([*padded_lengths, total_length - packed_length])
    cu_seqlens = offsets.astype(np.int32)
    if spec.packing.total_length and spec.constraints.batch_size:
        cu_seqlens = np.pad(cu_seqlens, (0, spec.constraints.batch_size + 1 - len(offsets)), "edge")
    packed = batch | {
        "position_ids": torch.from_numpy(positions),
        "cu_seqlens": torch.from_numpy(cu_seqlens),
        "sequence_lens": torch.from_numpy(sequence_lengths),
        "max_seqlen": int(padded_lengths.max()),
        "packed_length": packed_length,
    }
    packed |= {f"{part.field}_token_counts": torch.from_numpy(part.token_counts) for part in parts if part.is_audio}
    if (input_ids := _concatenate_parts(batch, parts, offsets[:-1], total_length, spec.pad_id)) is not None:
        packed["input_ids"] = input_ids
    if LABELS_FIELD in batch and lengths.get(LABELS_FIELD) == sequence_lengths.tolist():
        label_parts = [_SequencePart(LABELS_FIELD, sequence_lengths, is_audio=False)]
        packed[LABELS_FIELD] = _concatenate_parts(batch, label_parts, offsets[:-1], total_length, IGNORED_LABEL)
        del packed[f"{LABELS_FIELD}_lens"]
    if "clip_token_starts" in batch:
        sample_offsets = offsets[batch["clip_sample_indices"].numpy()]
        packed["clip_token_starts"] = batch["clip_token_starts"] + torch.from_numpy(sample_offsets)
    return packed


def _list_sequence_parts(batch: Batch, lengths: Mapping[str, list[int]], spec: BatchSpec) -> list[_SequencePart]:
    """Count as the sampler does, but from the decoded lengths, which `preprocess` can have reduced."""
    if spec.chat:  # Its tokens include those of the audio.
        return [_SequencePart("tokens", np.array(lengths["tokens"]), is_audio=False)]
    encoded_fields = {format_audio_token_key(name): name for name in lengths}
    parts: list[_SequencePart] = []
    for rate in spec.constraints.token_rates:
        field = encoded_fields.get(rate.field, rate.field)
        if field == rate.field:
            token_counts = rate.count_tokens(np.array(lengths[field]))
        elif "clip_token_counts" in batch:
            token_counts = np.zeros(len(batch["key"]), np.int64)
            np.add.at(token_counts, batch["clip_sample_indices"].numpy(), batch["clip_token_counts"].numpy())
        else:
            assert spec.audio_token_counter
            token_counts = spec.audio_token_counter(np.array(lengths[field]))
        if spec.constraints.counts_input_only:
            token_counts = token_counts * (sum(part.token_counts for part in parts) == 0)
        parts.append(_SequencePart(field, token_counts, field != rate.field or field in spec.schema.sample_rates))
    return parts


def _concatenate_parts(
    batch: Batch, parts: Sequence[_SequencePart], starts: Lengths, total_length: int, pad_value: int
) -> Tensor | None:
    """Audio positions hold `pad_value`. Return None if there are no tokens, or if their types cannot share a tensor."""
    tensors = [batch.get(part.field) for part in parts if not part.is_audio]
    token_types = {None if tensor is None else (tensor.shape[2:], tensor.dtype) for tensor in tensors}
    if len(token_types) != 1 or not (token_type := token_types.pop()) or token_type[1].is_floating_point:
        return None
    token_shape, dtype = token_type
    output = torch.full((total_length, *token_shape), pad_value, dtype=dtype)
    values = output.numpy()
    for field, token_counts, is_audio in parts:
        if not is_audio:
            for row, start, count in zip(batch[field].numpy(), starts.tolist(), token_counts.tolist(), strict=True):
                values[start : start + count] = row[:count]
        starts = starts + token_counts
    return output


def list_flat_fields(spec: BatchSpec) -> list[str]:
    """Return the fields that `flat_audio` applies to: the audio, or else the features that lengths refer to."""
    if not (spec.packing and spec.packing.flat_audio) or spec.collates_samples:
        return []
    schema = spec.schema
    names = dict.fromkeys([*schema.audio_fields, schema.length_field or ""])
    counted_arrays = {rate.field for rate in spec.constraints.token_rates} & {*schema.array_fields}
    return [name for name in names if name in schema.loaded_fields and name not in counted_arrays]


def to_single_row(slices: AudioSlices) -> AudioSlices:
    """Return the layout that decodes all samples of `slices`, which have no speed change, into one row."""
    *row_offsets, total_length = accumulate(slices.frame_counts, initial=0)
    return slices._replace(row_offsets=row_offsets, decoded_lengths=[total_length], lengths=[total_length])


def flatten_field(batch: Batch, name: str, lengths: list[int], is_audio: bool) -> Batch:
    """Return the rows of the field `name` without padding, concatenated along time, and their offsets."""
    time_axis = -1 if is_audio else 0
    padded: Tensor = batch[name]
    if len(padded) > 1:
        rows = [row.narrow(time_axis, 0, length) for row, length in zip(padded, lengths, strict=True)]
        flat = torch.cat(rows, time_axis)
    else:  # This includes all audio that was decoded by `to_single_row`.
        flat = padded[0].narrow(time_axis, 0, sum(lengths))
    offsets = torch.nn.functional.pad(batch[f"{name}_lens"].cumsum(0), (1, 0))
    return {name: flat, f"{name}_offsets": offsets}
