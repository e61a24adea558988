"""`SampleIndex`: which samples a dataset has and how long each is. It is the sampler's only input."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardio.corpus.concat_index import ConcatIndex
from shardio.dataset.alignment import resolve_aligned_fields, validate_aligned_rows
from shardio.dataset.batch_plan import BatchPlan
from shardio.dataset.budgets import (
    build_constraints,
    create_audio_token_counter,
    select_encoded_fields,
    validate_samples_fit_batch,
)
from shardio.dataset.config import DatasetConfig
from shardio.dataset.filter_mask import AppliedFilter, FilterStats, compute_filter_mask
from shardio.dataset.lengths import LengthCalculator
from shardio.dataset.mix_weights import SourceSize, apply_mix_weights, measure_sources
from shardio.dataset.progress import CorpusDescription, Origin, describe_corpora
from shardio.dataset.sample_ids import SampleIdMap, build_sample_id_map
from shardio.dataset.scan import scan_metadata
from shardio.dataset.schema import BatchSchema, build_batch_schema
from shardio.dataset.selections import Selections
from shardio.dataset.tokenizer import TOKEN_FIELDS
from shardio.format.rows import encode_json
from shardio.length_transforms.lengths import LengthTransforms
from shardio.sampling.blocks import FilterMask, count_selected
from shardio.sampling.constraints import CATEGORY_KEY, BatchConstraints
from shardio.sampling.quotas import ShareSchedule, SourceQuota
from shardio.sampling.resumption import Resumption
from shardio.sampling.rng import RngStream, create_rng, generate_uint32
from shardio.sampling.sampler import BatchSampler, SampledBatch, SamplerState
from shardio.sampling.shuffle import BlockShuffle
from shardio.sampling.weighted_shuffle import WeightedBlockShuffle
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import compute_checksum

MAX_FALLBACK_SAMPLES = 200

_MAX_CACHED_STEP_COUNTS = 1024
# The key of each bucketing column's fingerprint in a saved state.
_COLUMN_STATE_KEYS = {"tokens": "tokens", "target_tokens": "target_tokens", CATEGORY_KEY: "category"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SampleIndex:
    config: DatasetConfig
    """It has no filters: they have been applied, so a worker process need not be able to unpickle them."""
    lengths: LengthCalculator
    constraints: BatchConstraints
    """For one rank."""
    filter_mask: FilterMask | None
    """Which sample ids are selected, or None if all are."""
    applied_filters: list[AppliedFilter]
    filter_stats: list[FilterStats]
    token_cache_paths: list[Path]
    source_quotas: list[SourceQuota] = field(default_factory=list)
    """Empty unless the corpus is a weighted mix."""
    schedule: ShareSchedule | None = None
    origin: Origin | None = None
    """Set in the index of a loader whose run has changed its dataset."""
    resumption: Resumption | None = None
    """The order that `origin` implies."""

    def __len__(self) -> int:
        """Return the number of samples in an epoch."""
        return len(self.shuffle)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("shuffle", "selections")}

    @property
    def id_map(self) -> SampleIdMap:
        return self.lengths.id_map

    @property
    def corpus(self) -> ConcatIndex:
        return self.lengths.id_map.corpus

    @property
    def schema(self) -> BatchSchema:
        return self.lengths.schema

    @cached_property
    def shuffle(self) -> BlockShuffle:
        arguments = (len(self.id_map), self.filter_mask, self.config.seed, self.config.shuffle)
        if self.source_quotas:
            return WeightedBlockShuffle(*arguments, self.source_quotas, self.schedule, self.resumption)
        return BlockShuffle(*arguments, self.resumption)

    @property
    def shuffle_seed(self) -> int | None:
        return self.config.seed if self.config.shuffle else None

    @property
    def corpus_groups(self) -> list[range]:
        """The indices of the corpora that share a pass: those of each source, or all if there are no weights."""
        return self.id_map.corpus_groups if self.source_quotas else [range(len(self.corpus.corpora))]

    @cached_property
    def selections(self) -> Selections:
        bounds = (self.config.min_duration or None, self.config.max_duration)
        return Selections(self.lengths, self.filter_mask, self.applied_filters, bounds)

    @cached_property
    def corpus_descriptions(self) -> list[CorpusDescription]:
        return describe_corpora(self)

    @cached_property
    def source_sample_counts(self) -> list[int]:
        """The number of selected samples of each source."""
        return [count_selected(sample_ids, self.filter_mask) for sample_ids in self.id_map.get_source_ranges()]

    def describe_mix(self) -> dict[str, str]:
        """Return the settings that apply to all sources, as text."""
        return self.config.mix.format_settings() | ({"the epoch size": f"{len(self):,}"} if self.source_quotas else {})

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Checksums of the non-default settings that determine an epoch's samples and lengths. States store them."""
        inputs: dict[str, Any] = {
            _COLUMN_STATE_KEYS[name]: column.data for name, column in self.lengths.columns.items()
        }
        if self.filter_mask is not None:
            inputs["filters"] = self.filter_mask.data
        if self.source_quotas:
            inputs["mix"] = encode_json([(ids.stop, quota) for ids, quota in self.source_quotas])
        if schedule := self.schedule:
            inputs["mix"] += b"".join(map(np.ndarray.tobytes, (schedule.positions, schedule.shares, schedule.slopes)))
        if self.lengths.length_transforms:
            inputs["edits"] = encode_json(self.lengths.length_transforms.fingerprint_values)
        if counter := self.lengths.audio_token_counter:
            inputs["audio_tokens"] = counter.probe_counts.data
        if self.id_map.has_alt_text:
            inputs["alt_text"] = encode_json(self.id_map.text_count)
        return {key: compute_checksum(data) for key, data in inputs.items()}

    def create_sampler(self, world_size: int) -> BatchSampler:
        buffer_size = self.config.shuffle_buffer_size
        return BatchSampler(
            self.shuffle,
            self.lengths.compute_lengths,
            buffer_size,
            self.shuffle.choose_block_size(self.corpus.size_bytes, buffer_size, world_size),
            replace(self.constraints, world_size=world_size),
            self.lengths.build_concat_config(),
        )

    def count_steps(self, state: SamplerState, world_size: int) -> int:
        """Return the step count of the epoch of `state`, including the steps already taken."""
        cache_key = (state, world_size)
        if cache_key not in self._step_counts:
            if len(self._step_counts) == _MAX_CACHED_STEP_COUNTS:
                self._step_counts.clear()
            self._step_counts[cache_key] = self.create_sampler(world_size).count_steps(state)
        return self._step_counts[cache_key]

    @cached_property
    def _step_counts(self) -> dict[tuple[SamplerState, int], int]:
        return {}

    def with_per_field_budgets(self) -> SampleIndex:
        """Return this index with `cost_mode="per_field"`, under which release 0.1 saved all of its states."""
        tokens = self.config.token_options
        if not tokens or tokens.is_per_field or tokens.requires_total or self.constraints.buckets_in_tokens:
            return self
        config = replace(self.config, tokens=replace(tokens, cost_mode="per_field"))
        return replace(self, config=config, constraints=build_constraints(config, self.schema, self.corpus))

    def build_batch_plan(self, batch: SampledBatch) -> BatchPlan:
        """Resolve the sample ids of `batch` to rows, lengths and crops."""
        sample_ids = batch.sample_ids
        locations = self.id_map.locate_samples(sample_ids)
        stored_lengths = {
            name: self.lengths.get_stored_lengths(name, locations) for name in self.schema.measured_fields
        }
        for name in TOKEN_FIELDS.keys() & self.lengths.columns.keys():
            stored_lengths[name] = self.lengths.columns[name][locations.text_ids]
        crops = None
        if self.lengths.length_transforms:
            crops = self.lengths.compute_crops(batch.next_state.epoch, sample_ids, locations)
        return BatchPlan(
            sample_ids=sample_ids,
            row_ids=locations.row_ids,
            source_ids=self.id_map.get_source_ids(locations.row_ids),
            alternative_indices=np.full(len(sample_ids), locations.alternative_indices),
            window_indices=np.full(len(sample_ids), locations.window_indices),
            stored_lengths=stored_lengths,
            crops=crops,
            clips=self.lengths.plan_clips(locations, crops) if self.schema.clip_fields else None,
            samples_per_row=batch.samples_per_row,
            is_repeat=batch.is_repeat,
            next_state=batch.next_state,
        )

    def iterate_fallback_plans(self, failed_plan: BatchPlan) -> Iterator[BatchPlan]:
        """Yield candidates to replace a batch whose samples are all corrupt. Each repeats one random sample."""
        state = failed_plan.next_state
        rng = create_rng(self.config.seed, RngStream.FALLBACK, state.epoch, int(failed_plan.sample_ids[0]))
        epoch_size = len(self.shuffle.get_epoch_range(state.epoch))
        for position in (generate_uint32(rng, MAX_FALLBACK_SAMPLES) % epoch_size).tolist():
            sample_ids = self.shuffle.get_sample_ids(state.epoch, state.block_size, position, position + 1)
            yield self.build_batch_plan(SampledBatch(sample_ids, None, True, state))

    def compute_source_sizes(self) -> list[SourceSize]:
        return measure_sources(self)


def build_sample_index(config: DatasetConfig) -> SampleIndex:
    """Open the corpus of `config` and apply its filters and weights.

    Raises:
        SettingsError: If `config` cannot work on this corpus. No such error is left for the middle of an epoch.
    """
    remote = config.remote or RemoteOptions()
    remote = replace(remote, cache_dir=remote.cache_root)  # Workers from a fork server have an older environment.
    config.mix.validate_names()
    mix = config.mix.remove_filters()
    sources = list(mix.iterate_sources())
    id_map = build_sample_id_map(sources, config.field_options.alt_text, config.storage_options, remote)
    corpus = id_map.corpus

    schema = build_batch_schema(corpus, id_map.field_names, config)
    constraints = build_constraints(config, schema, corpus)
    length_transforms = LengthTransforms(
        config.transforms, schema.duration_sample_rate, config.min_duration, config.max_duration
    )
    aligned_fields = resolve_aligned_fields(corpus, schema, config.field_options, length_transforms)

    columns = scan_metadata(id_map, schema, config, constraints, length_transforms)
    tokens = config.token_options
    lengths = LengthCalculator(
        id_map,
        schema,
        length_transforms,
        aligned_fields,
        columns.bucketing_columns,
        config.seed,
        audio_token_counter=create_audio_token_counter(tokens, schema),
        encoded_fields=select_encoded_fields(tokens, schema),
    )
    if length_transforms.windows:
        id_map.split_into_windows(
            lambda locations: length_transforms.count_windows(lengths.get_original_lengths(locations))
        )

    filter_mask, applied_filters, filter_stats = compute_filter_mask(
        lengths, config, constraints, columns.filter_results
    )
    validate_aligned_rows(lengths, filter_mask)
    validate_samples_fit_batch(lengths, config, constraints, filter_mask)

    index = SampleIndex(
        config=replace(config, corpus=mix, filters=(), remote=remote),
        lengths=lengths,
        constraints=constraints,
        filter_mask=filter_mask,
        applied_filters=applied_filters,
        filter_stats=filter_stats,
        token_cache_paths=columns.token_cache_paths,
    )
    return apply_mix_weights(index, mix) if mix.is_weighted else index
