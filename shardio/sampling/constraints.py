"""The constraints that a valid batch satisfies. They may change when a run is resumed.

The rest of the sampler sees them only as two integers per sample: its *capacity*, the size of the largest batch that it
may be in, and its *group id*. A batch is valid if its samples have one group id and its size exceeds no capacity.
A packed batch is instead limited by the sum of its samples' costs in each of the `packed_fields`.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_BATCH_SIZE = 2**22
MAX_LENGTH = 2**31

LengthsByField = dict[str, NDArray[np.int64]]
"""The length that each sample has in a batch, by field name. It may also hold ids under the `GROUP_KEYS`."""

CATEGORY_KEY = "_category"
"""Samples can be in the same batch only if their category ids are equal."""
DUPLICATE_KEY = "_copy"
"""Distinguishes samples that have the same audio. The sampler tries to put them in different batches."""
SPEED_KEY = "_speed"
"""Samples can be concatenated only if their speed ids are equal."""
GROUP_KEYS = (CATEGORY_KEY, DUPLICATE_KEY, SPEED_KEY)
TOKEN_COUNT_KEY = "_token_count"
"""The field of a `LengthBudget` that limits the result of `BatchConstraints.count_tokens`."""
CLIPS_FIELD = "audio"
"""The field of all audio clips of a conversation. Its length is their sum, and a batch has one row for each clip."""
CLIP_COUNT_KEY = "_clip_count"
LONGEST_CLIP_KEY = "_longest_clip"
_CLIP_COUNT_GROUPS = 257  # A sample has at most 256 clips.


def format_audio_token_key(field: str) -> str:
    """Return the key under which `LengthsByField` holds the result of `audio_token_count` for `field`."""
    return f"{field} in tokens"


class LengthBudget(NamedTuple):
    """Requires `batch_size * cost(longest sample) <= max_cost`.

    Attributes:
        field: The field whose lengths are limited.
        max_cost: The budget, in the field's unit: frames or tokens.
        quadratic_length: If set, a length `n` costs `n + n² / quadratic_length`, rounded up. Otherwise it costs `n`.
    """

    field: str
    max_cost: int
    quadratic_length: int | None = None

    def compute_costs(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the cost of each of `lengths`, at least 1."""
        costs = np.maximum(lengths, 1)
        if self.quadratic_length:
            costs = costs - (costs * -costs) // self.quadratic_length  # n + ceil(n² / quadratic_length)
        return costs


class TokenRate(NamedTuple):
    """Each `length` frames or tokens of `field` count as `token_count` tokens."""

    field: str
    token_count: int
    length: int

    def count_tokens(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return `lengths` of `field` in tokens, rounded up."""
        return lengths if self.token_count == self.length else -(-lengths * self.token_count // self.length)


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchConstraints:
    """The batching settings of a dataset, in frames and tokens.

    Attributes:
        world_size: The number of ranks, each of which takes one batch per step.
        bucket_fields: One or two fields. Samples are sorted by the first and bucketed by all.
        frames_per_token: If set, a text-only sample among audio samples is sorted by its token count times this.
        budgets: Limits on the padded size of a batch.
        batch_size: The maximum number of rows in a batch.
        bucket_boundaries: For each bucket, the inclusive upper bound of each of `bucket_fields`. A sample belongs to
            the first bucket that it fits in.
        bucket_batch_sizes: For each bucket, the maximum number of rows in a batch.
        pad_to_bucket: Whether batches are padded to their bucket's boundaries.
        pad_multiples: `(field, multiple)` pairs. The field's padded length is rounded up to the multiple.
        drop_last: Whether to drop the last rows of an epoch, instead of repeating rows to equalize step counts.
        token_rates: The fields that make up a sample's token count. If set, samples are sorted by that count.
        counts_input_only: Whether only the first non-empty field of `token_rates` counts, instead of their sum.
        buckets_in_tokens: Whether `bucket_boundaries` limit the token count, instead of `bucket_fields`.
        packed_fields: The fields of the `budgets` that limit the sum of a batch's costs, instead of its padded size.
            If there are any, the first is `TOKEN_COUNT_KEY`.
        sequence_multiple: In a packed batch, each sample's token count is rounded up to a multiple of this.
    """

    world_size: int
    bucket_fields: tuple[str, ...] = ("audio",)
    frames_per_token: int | None = None
    budgets: tuple[LengthBudget, ...] = ()
    batch_size: int | None = None
    bucket_boundaries: tuple[tuple[int, ...], ...] = ()
    bucket_batch_sizes: tuple[int, ...] = ()
    pad_to_bucket: bool = False
    pad_multiples: tuple[tuple[str, int], ...] = ()
    drop_last: bool = False
    token_rates: tuple[TokenRate, ...] = ()
    counts_input_only: bool = False
    buckets_in_tokens: bool = False
    packed_fields: tuple[str, ...] = ()
    sequence_multiple: int | None = None

    @property
    def budget_fields(self) -> list[str]:
        """The fields whose lengths count against a budget."""
        fields = [budget.field for budget in self.budgets if budget.field != TOKEN_COUNT_KEY]
        return fields + [rate.field for rate in self.token_rates]

    @property
    def constrained_fields(self) -> set[str]:
        """The fields whose lengths the sampler needs."""
        fields = {*self.bucket_fields, *self.budget_fields}
        if self.frames_per_token:
            fields.add("tokens")
        return fields

    def compute_sort_lengths(self, lengths: LengthsByField) -> NDArray[np.int64]:
        """Return the length by which each sample is sorted."""
        if self.token_rates and not self.counts_input_only:
            return self.count_tokens(lengths)
        return self.compute_bucket_lengths(lengths)

    def compute_bucket_lengths(self, lengths: LengthsByField) -> NDArray[np.int64]:
        """Return the length of each sample that the first bound of a bucket limits."""
        if self.buckets_in_tokens:
            return self.count_tokens(lengths)
        main_lengths = lengths[self.bucket_fields[0]]
        if not self.frames_per_token:
            return main_lengths
        return np.where(main_lengths, main_lengths, lengths["tokens"] * self.frames_per_token)

    def count_tokens(self, lengths: LengthsByField) -> NDArray[np.int64]:
        """Return the length of each sample in tokens, by `token_rates`. Each field is rounded up to a whole token."""
        totals = np.zeros(len(lengths[self.bucket_fields[0]]), np.int64)
        for rate in self.token_rates:
            counts = rate.count_tokens(lengths[rate.field])
            totals += counts * (totals == 0) if self.counts_input_only else counts
        return np.minimum(totals, MAX_LENGTH)

    def compute_capacities(self, lengths: LengthsByField) -> NDArray[np.int32]:
        """Return the size of the largest batch that each sample may be in, or 0 if it fits in no batch."""
        max_batch_size = min(self.batch_size or MAX_BATCH_SIZE, MAX_BATCH_SIZE)
        capacities = np.full(len(lengths[self.bucket_fields[0]]), max_batch_size, np.int32)
        if self.bucket_boundaries:
            batch_sizes = self.bucket_batch_sizes or [max_batch_size] * len(self.bucket_boundaries)
            bucket_capacities = np.array([*batch_sizes, 0])  # The last entry is for samples that fit in no bucket.
            np.minimum(
                capacities, bucket_capacities[self.compute_bucket_ids(lengths)], out=capacities, casting="unsafe"
            )
        budget_lengths = self.compute_budget_lengths(lengths)
        for budget in self.budgets:
            costs = budget.compute_costs(budget_lengths[budget.field])
            np.minimum(capacities, budget.max_cost // costs, out=capacities, casting="unsafe")
        return capacities

    def compute_budget_lengths(self, lengths: LengthsByField) -> LengthsByField:
        """Return the lengths that count against `budgets`: with padding, and with the token count."""
        budget_lengths = self.compute_padded_lengths(lengths)
        if self.token_rates:
            token_counts = self.count_tokens(lengths if self.packed_fields else budget_lengths)
            if multiple := self.sequence_multiple:
                token_counts = -(-token_counts // multiple) * multiple
            budget_lengths[TOKEN_COUNT_KEY] = token_counts
        if self._limits_padded_clips(lengths):
            widths = self.compute_padded_lengths({CLIPS_FIELD: lengths[LONGEST_CLIP_KEY]})[CLIPS_FIELD]
            budget_lengths[CLIPS_FIELD] = lengths[CLIP_COUNT_KEY] * widths
        return budget_lengths

    def compute_group_ids(self, lengths: LengthsByField) -> NDArray[np.int64] | None:
        """Return an id for each sample's category, bucket and clip count, or None if none of them applies."""
        group_ids = lengths.get(CATEGORY_KEY)
        if self.bucket_boundaries:
            group_ids = lengths.get(CATEGORY_KEY, 0) * len(self.bucket_boundaries) + self.compute_bucket_ids(lengths)
        if self._limits_padded_clips(lengths):  # A capacity bounds the padded clips only among equal clip counts.
            outer_ids = 0 if group_ids is None else group_ids
            group_ids = outer_ids * _CLIP_COUNT_GROUPS + np.maximum(1, lengths[CLIP_COUNT_KEY])
        return group_ids

    def _limits_padded_clips(self, lengths: LengthsByField) -> bool:
        is_padded = CLIP_COUNT_KEY in lengths and CLIPS_FIELD not in self.packed_fields
        return is_padded and any(budget.field == CLIPS_FIELD for budget in self.budgets)

    def compute_padded_lengths(self, lengths: LengthsByField) -> LengthsByField:
        """Return, for each sample, the minimum padded length of a batch that contains it."""
        padded_lengths = dict(lengths)
        if self.pad_to_bucket:
            boundaries = np.array(self.bucket_boundaries).take(self.compute_bucket_ids(lengths), axis=0, mode="clip")
            padded_lengths.update(zip(self.bucket_fields, boundaries.T, strict=True))
        for field, multiple in self.pad_multiples:
            if field in padded_lengths:
                padded_lengths[field] = -(-padded_lengths[field] // multiple) * multiple
        return padded_lengths

    def compute_bucket_ids(self, lengths: LengthsByField) -> NDArray[np.int64]:
        """Return the index of each sample's bucket, or `len(bucket_boundaries)` if it fits in none."""
        edges_by_axis, bucket_grid = _build_bucket_grid(self.bucket_boundaries)
        lengths_by_axis = [self.compute_bucket_lengths(lengths), *(lengths[name] for name in self.bucket_fields[1:])]
        cells = tuple(map(np.searchsorted, edges_by_axis, lengths_by_axis, strict=False))
        bucket_ids: NDArray[np.int64] = bucket_grid[cells]
        return bucket_ids


@lru_cache(8)
def _build_bucket_grid(boundaries: tuple[tuple[int, ...], ...]) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
    """Return the distinct bounds along each axis, and the bucket id of each cell of the grid that they form.

    With the grid, finding a sample's bucket takes one binary search per axis instead of a scan of all buckets.
    """
    edges_by_axis = [np.unique(bounds) for bounds in zip(*boundaries, strict=True)]
    bucket_grid = np.full([len(edges) + 1 for edges in edges_by_axis], len(boundaries))
    # Buckets overlap and the first one has priority, so it is written last.
    for bucket_id in reversed(range(len(boundaries))):
        axes = zip(edges_by_axis, boundaries[bucket_id], strict=True)
        covered_cells = tuple(slice(edges.searchsorted(bound) + 1) for edges, bound in axes)
        bucket_grid[covered_cells] = bucket_id
    return edges_by_axis, bucket_grid
