"""SpeechBrain's batch format, in which each padded field is paired with its relative lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardio.collators.samples import Sample, collate_identity_fields, has_time_last, pad_column, to_columns
from shardio.transforms.padded import relative_lengths
from shardio.validation import validate_fields


class PaddedData(NamedTuple):
    """A padded field of a `PaddedBatch`.

    Attributes:
        data: The zero-padded values, `[B, T, ...]`.
        lengths: The length of each row as a fraction of `T`, float32 `[B]`.
    """

    data: Tensor
    lengths: Tensor

    def to(self, device: torch.device | str, non_blocking: bool = False) -> PaddedData:
        """Return both tensors on `device`."""
        return PaddedData(*(tensor.to(device, non_blocking=non_blocking) for tensor in self))


class PaddedBatch(dict[str, Any]):
    """A dict whose items are also attributes, as SpeechBrain recipes expect.

    Example:
        wavs, lengths = batch.to(device).sig
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the batch has no field {name!r}. Available fields: {', '.join(self)}")
        return self[name]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> PaddedBatch:
        """Move all tensors to `device`, in place, and return this batch."""
        for name, value in self.items():
            if isinstance(value, Tensor | PaddedData):
                self[name] = value.to(device, non_blocking=non_blocking)
        return self


@dataclass(frozen=True, kw_only=True, slots=True)
class SpeechBrainBatch:
    """Collate samples into a batch with the interface of SpeechBrain's `PaddedBatch`.

    Attributes:
        aliases: A mapping from the recipe's names to sample fields. The batch has each such field under both names.

    Example:
        for batch in shardio.Dataset("corpus", batch_size=8, collate_fn=SpeechBrainBatch()):
            wavs, relative_lengths = batch.sig
    """

    aliases: Mapping[str, str] = field(default_factory=lambda: {"id": "key", "sig": "audio"})

    def __post_init__(self) -> None:
        validate_fields(self)

    def __call__(self, samples: Sequence[Sample]) -> PaddedBatch:
        """Collate `samples`.

        Args:
            samples: The unpadded samples of one batch.

        Returns:
            A dict whose items are also attributes. A tensor field is a pair of `data` (`[B, T, ...]`, with time before
            channels) and `lengths` (float32 `[B]`, fractions of `T`). A numeric field is a tensor `[B]`, and any other
            field is a list.
        """
        batch = collate_identity_fields(samples)
        columns = to_columns(samples)
        for name, values in columns.items():
            batch[name] = _collate_column(values, has_time_last(name, columns))
        aliased_fields = {alias: batch[name] for alias, name in self.aliases.items() if name in batch}
        return PaddedBatch(batch | aliased_fields)


def _collate_column(values: list[Any], is_time_last: bool) -> Any:
    """Pad tensors and stack scalars. Return `values` unchanged if neither is possible."""
    if padded_column := pad_column(values, is_time_last):
        data, lengths = padded_column
        return PaddedData(data, relative_lengths(lengths, data.shape[1]))
    if all(isinstance(value, Tensor) and not value.ndim for value in values):
        return torch.stack(values)
    if all(isinstance(value, int) and abs(value) < 2**63 for value in values):
        return torch.tensor(values)
    if all(isinstance(value, int | float) for value in values) and any(isinstance(value, float) for value in values):
        return torch.tensor(values, dtype=torch.float64)
    return values
