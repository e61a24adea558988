"""Padding of token sequences to the shape that a model requires."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from shardio.collators.samples import (
    Sample,
    collate_identity_fields,
    has_time_last,
    pad_column,
    parse_integer_sequence,
    to_columns,
)
from shardio.transforms.base import Batch
from shardio.validation import Bounds, NonNegativeInt, PositiveInt, raise_invalid_value, validate_fields

_TokenId = Annotated[int, Bounds(-(2**63))]


@dataclass(frozen=True, kw_only=True, slots=True)
class PadTokens:
    """Pad a field of token ids. Sequences are never truncated, and added tokens do not count against a token budget.

    Attributes:
        pad_id: The padding value.
        field: The name of the token ids in the sample and in the batch.
        side: The side on which to pad.
        length: The minimum width.
        multiple: The width is rounded up to a multiple of this.
        batch_size: The minimum number of token rows. Added rows have length 0, and other fields get no added rows.
        eos_id: A token that is appended to each sequence that does not end with it.
        decoder_input: Whether to add `decoder_input`: each sequence with its final `eos_id` moved to the front.

    Example:
        collate = PadTokens(pad_id=0, eos_id=2)
        collate([{"key": "a", "tokens": [5, 6]}, {"key": "b", "tokens": [7]}])["tokens"]  # [[5, 6, 2], [7, 2, 0]]
    """

    pad_id: _TokenId
    field: str = "tokens"
    side: Literal["left", "right"] = "right"
    length: NonNegativeInt = 0
    multiple: PositiveInt = 1
    batch_size: NonNegativeInt = 0
    eos_id: _TokenId | None = None
    decoder_input: bool = False

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.decoder_input and self.eos_id is None:
            raise_invalid_value("eos_id", self.eos_id, "set when decoder_input=True", prefix="PadTokens: ")

    @property
    def host_fields(self) -> list[str]:
        """The fields whose values it reads. A loader passes them on the host."""
        return [self.field]

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        """Collate `samples`.

        Args:
            samples: The unpadded samples of one batch.

        Returns:
            A dict with the tokens (int64 `[B, width]`) and their lengths under `field` and `{field}_lens`. Every other
            tensor field `x` is zero-padded and has `x_lens`, and the remaining fields are lists.

        Raises:
            BadSampleError: If a sample's `field` is missing or is not a sequence of integers.
        """
        batch = self._collate_other_fields(samples)
        # A length depends on whether the last token is `eos_id`, so the tokens are processed on the host.
        sequences = [self._append_eos(parse_integer_sequence(sample, self.field).tolist()) for sample in samples]
        sequences.extend([] for _ in range(self.batch_size - len(samples)))
        batch[self.field] = self._pad_sequences(sequences)
        batch[f"{self.field}_lens"] = torch.tensor([len(tokens) for tokens in sequences])
        if self.decoder_input:
            batch["decoder_input"] = self._pad_sequences([tokens[-1:] + tokens[:-1] for tokens in sequences])
        return batch

    def _collate_other_fields(self, samples: Sequence[Sample]) -> Batch:
        """Return the batch with `field` still a list."""
        batch = collate_identity_fields(samples)
        columns = to_columns(samples)
        for name, values in columns.items():
            is_time_last = has_time_last(name, columns)
            padded_column = None if name == self.field else pad_column(values, is_time_last)
            if padded_column is None:
                batch[name] = values
                continue
            padded, lengths = padded_column
            batch[name] = padded.movedim(1, -1).contiguous() if is_time_last else padded
            batch[f"{name}_lens"] = lengths
        return batch

    def _append_eos(self, tokens: list[int]) -> list[int]:
        if self.eos_id is None or tokens[-1:] == [self.eos_id]:
            return tokens
        return [*tokens, self.eos_id]

    def _pad_sequences(self, sequences: list[list[int]]) -> Tensor:
        width = max(self.length, *map(len, sequences))
        width += -width % self.multiple
        padding = [self.pad_id] * width
        if self.side == "left":
            rows = [padding[len(tokens) :] + tokens for tokens in sequences]
        else:
            rows = [tokens + padding[len(tokens) :] for tokens in sequences]
        return torch.tensor(rows, dtype=torch.int64)
