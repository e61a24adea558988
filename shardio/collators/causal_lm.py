"""The keyword arguments of a causal language model of transformers, with or without audio."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from shardio.dataset.chat import IGNORED_LABEL
from shardio.errors import SettingsError
from shardio.transforms.base import Batch
from shardio.validation import PositiveInt, validate_fields


@dataclass(frozen=True, kw_only=True, slots=True)
class CausalLmInputs:
    """Convert a batch to the keyword arguments of a transformers model, so that `model(**batch).loss` is its loss.

    The labels are those of `Chat` or of a stored array `labels`, and otherwise every text token is trained.

    Attributes:
        audio_key: The model's name for the features, or for the waveforms if no transform computes features.
        audio_mask_key: The model's name for their mask.
        hop_length: The audio frames per feature frame. The mask has `ceil(length / hop_length)` ones for each clip, as
            in Whisper's feature extractor. With None, it follows `features_lens`.

    Example:
        dataset = shardio.Dataset("corpus", tokens=str.encode, batch_size=8, collate_fn=CausalLmInputs())
    """

    takes_batch: ClassVar[bool] = True

    audio_key: str = "input_features"
    audio_mask_key: str = "feature_attention_mask"
    hop_length: PositiveInt | None = 160

    def __post_init__(self) -> None:
        validate_fields(self)

    def __call__(self, batch: Batch) -> Batch:
        """Convert `batch` on its device, without synchronizing.

        Args:
            batch: A default batch of a dataset with `Tokens`, not a list of samples.

        Returns:
            For a packed batch, int64 `[1, T]` tensors `input_ids`, `labels` and `position_ids`, int32 `cu_seq_lens_q`
            and `cu_seq_lens_k`, the integers `max_length_q` and `max_length_k`, and `use_cache=False`. Otherwise int64
            `[B, T]` tensors `input_ids`, `labels` and `attention_mask`. If the batch has audio, there are also its
            features `[clips, bins, frames]` or waveforms `[clips, frames]`, and an int32 mask `[clips, frames]`.

        Raises:
            SettingsError: If the batch has no tokens, has flat audio without features, or its labels do not match.
        """
        inputs = _build_packed_inputs(batch) if "cu_seqlens" in batch else _build_padded_inputs(batch)
        return inputs | self._build_audio_inputs(batch)

    def _build_audio_inputs(self, batch: Batch) -> Batch:
        if "features" in batch and "features_offsets" not in batch:
            values = batch["features"].mT
            lengths = batch["features_lens"]
            if self.hop_length and "audio_lens" in batch:
                lengths = -(-batch["audio_lens"] // self.hop_length)
        elif "audio_offsets" in batch or "features_offsets" in batch:
            raise SettingsError("CausalLmInputs: models take padded audio. Remove flat_audio, or compute features")
        elif "audio" in batch:
            values = batch["audio"]
            lengths = batch["audio_lens"]
        else:
            return {}
        if not values.numel():
            return {}
        return {self.audio_key: values, self.audio_mask_key: _create_length_mask(values.shape[-1], lengths).int()}


def _build_packed_inputs(batch: Batch) -> Batch:
    input_ids = _get_token_ids(batch, "input_ids")
    positions = batch["position_ids"]
    cu_seqlens = batch["cu_seqlens"]
    is_trained = positions > 0  # Otherwise a sequence's last token would be trained to predict the next one's first.
    if "labels" not in batch:
        token_indices = torch.arange(len(input_ids), device=input_ids.device)
        sample_indices = torch.searchsorted(cu_seqlens, token_indices, right=True) - 1
        sample_indices = sample_indices.clamp(max=len(batch["sequence_lens"]) - 1)
        offsets = token_indices - cu_seqlens[sample_indices]
        is_trained &= offsets < batch["sequence_lens"][sample_indices]
        if "audio_token_counts" in batch:
            is_trained &= offsets >= batch["audio_token_counts"][sample_indices]

    padding_length = len(input_ids) - batch["packed_length"]
    if padding_length:  # Attention kernels leave the output undefined for tokens outside all sequences.
        cu_seqlens = torch.nn.functional.pad(cu_seqlens, (0, 1), value=len(input_ids))
    max_length = max(batch["max_seqlen"], padding_length)
    return {
        "input_ids": input_ids[None],
        "labels": _select_labels(batch, input_ids, is_trained)[None],
        "position_ids": positions[None],
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": max_length,
        "max_length_k": max_length,
        "use_cache": False,  # With a cache, transformers lets the sequences of a pack attend to each other.
    }


def _build_padded_inputs(batch: Batch) -> Batch:
    name = "tokens" if "tokens" in batch else "input_ids"
    input_ids = _get_token_ids(batch, name)
    mask = _create_length_mask(input_ids.shape[1], batch[f"{name}_lens"])
    return {"input_ids": input_ids, "labels": _select_labels(batch, input_ids, mask), "attention_mask": mask.long()}


def _get_token_ids(batch: Batch, name: str) -> Tensor:
    token_ids = batch.get(name) if isinstance(batch, dict) else None
    if not isinstance(token_ids, Tensor):
        raise SettingsError("CausalLmInputs: the batch has no tokens. Pass tokens=Tokens(tokenizer) to the dataset")
    return token_ids.long()


def _select_labels(batch: Batch, input_ids: Tensor, is_trained: Tensor) -> Tensor:
    labels = batch.get("labels", input_ids)
    if not isinstance(labels, Tensor) or labels.shape != input_ids.shape:
        raise SettingsError(
            "CausalLmInputs: the field 'labels' must be an array with one label per token. Exclude it with fields="
        )
    return labels.long().where(is_trained, IGNORED_LABEL)


def _create_length_mask(width: int, lengths: Tensor) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]
