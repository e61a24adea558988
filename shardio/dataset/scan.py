"""The metadata scans for filter results, token counts and categories. Most datasets need none of these."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardio.corpus.column_cache import Column
from shardio.dataset.config import DatasetConfig, Tokens
from shardio.dataset.filter_columns import FilterResult, evaluate_filters
from shardio.dataset.sample_ids import SampleIdMap
from shardio.dataset.schema import BatchSchema, get_sample_channel, validate_field_names
from shardio.dataset.token_counts import TokenCounter
from shardio.dataset.tokenizer import create_tokenizer
from shardio.errors import SettingsError
from shardio.format.rows import Row, encode_json
from shardio.length_transforms.lengths import LengthTransforms
from shardio.sampling.blocks import FilterMask
from shardio.sampling.constraints import CATEGORY_KEY, BatchConstraints

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch


class DerivedColumns(NamedTuple):
    """Each array has one value per text id."""

    filter_results: list[FilterResult]
    bucketing_columns: dict[str, NDArray[Any]]
    """Token counts by token field, and category ids under `CATEGORY`."""
    token_cache_paths: list[Path]


def scan_metadata(
    id_map: SampleIdMap,
    schema: BatchSchema,
    config: DatasetConfig,
    constraints: BatchConstraints,
    length_transforms: LengthTransforms,
) -> DerivedColumns:
    """Compute the columns that `config` requires, and validate each sample's channel index."""
    corpus = id_map.corpus
    cache = id_map.open_column_cache(schema.stored_duration_field)
    filter_results = evaluate_filters(config.filters, id_map, schema.stored_duration_field)
    for source_index, source in enumerate(config.mix.iterate_sources()):
        try:
            filter_results += evaluate_filters(source.filters, id_map, schema.stored_duration_field, source_index)
        except SettingsError as error:
            raise SettingsError(f"{source}: {error}", parameter=error.parameter) from None
    # A filter may exist to exclude what the tokenizer rejects, such as an unsupported language.
    mask = _combine_results(filter_results, id_map)
    if mask is not None:
        cache = cache.select_samples(mask)

    columns: dict[str, Column] = {}
    if tokens := config.token_options:
        columns |= _build_token_columns(id_map, mask, tokens, schema, constraints, length_transforms)
    token_cache_paths = [path for column in columns.values() if (path := cache.get_cache_path(column))]
    if category := config.bucket_options.category:
        validate_field_names(corpus, "category", [category], schema.available_fields)
        compute_ids = partial(_iterate_category_ids, id_map, mask, schema.stored_duration_field, category)
        columns[CATEGORY_KEY] = Column("category", compute_ids, np.uint32, f"category {category}")
    validation_columns = []
    if schema.channel_field:
        stored_audio = list(dict.fromkeys([*schema.audio_fields, *schema.clip_fields]))
        validate_channels = partial(_validate_channels, id_map, mask, schema.channel_field, stored_audio)
        fingerprint = repr(["channel", schema.channel_field, stored_audio])
        scan = partial(id_map.scan_metadata, validate_channels, schema.stored_duration_field)
        validation_columns.append(Column("channel", scan, bool, fingerprint))
    values = cache.compute_columns([*columns.values(), *validation_columns])

    return DerivedColumns(
        filter_results=filter_results,
        bucketing_columns=dict(zip(columns, values, strict=False)),
        token_cache_paths=token_cache_paths,
    )


def _combine_results(filter_results: list[FilterResult], id_map: SampleIdMap) -> FilterMask | None:
    """Return which texts pass all filters, or None if there are no filters."""
    if not filter_results:
        return None
    if len(filter_results) == 1 and filter_results[0].source_index is None:
        return filter_results[0].passes  # The ranks of a node share its memory.
    mask = np.ones(id_map.text_count, bool)
    for result in filter_results:
        mask[id_map.get_source_text_start(result.source_index) :][: len(result.passes)] &= result.passes
    return mask


def _build_token_columns(
    id_map: SampleIdMap,
    mask: FilterMask | None,
    tokens: Tokens,
    schema: BatchSchema,
    constraints: BatchConstraints,
    length_transforms: LengthTransforms,
) -> dict[str, Column]:
    """Return a column for each token field whose length a budget, a bin or a rate bound depends on."""
    token_fields = schema.token_fields
    filtered_fields = token_fields[:1] if tokens.has_rate_bounds or tokens.filter_bins else []
    counted_fields = [name for name in token_fields if name in {*constraints.constrained_fields, *filtered_fields}]
    if not counted_fields:
        return {}
    if length_transforms.crop_transforms:
        raise SettingsError(
            f"{type(length_transforms.crop_transforms[0]).__name__} changes the text at load time, so token counts "
            "cannot be computed in advance. Remove batch_tokens, min_tps, max_tps, filter_bins and bins of tokens"
        )
    counter = TokenCounter(id_map, create_tokenizer(tokens.tokenizer, schema.clip_fields), mask)
    return {
        name: Column(name, partial(counter.iterate_counts, name), np.uint32, counter.format_fingerprint(name))
        for name in counted_fields
    }


def _iterate_category_ids(
    id_map: SampleIdMap, mask: FilterMask | None, duration_field: str | None, name: str
) -> Iterator[NDArray[np.uint32]]:
    """A category's id is the rank of its value's hash. A text outside `mask` has the hash 0."""

    def encode_batch(batch: MetadataBatch) -> tuple[NDArray[np.uint64], NDArray[Any]]:
        """Return the hashes that occur in `batch`, and each sample's index into them, in as few bytes as possible."""
        group_ids, first_indices = batch.group_samples([name])
        hashes = np.array([0, *map(_hash_value, batch.get_values(name).take(first_indices).to_list(None))], np.uint64)
        codes = (group_ids + 1) * id_map.slice_mask(mask, batch)
        is_used = np.bincount(codes, minlength=len(hashes)) > 0
        return hashes[is_used], (is_used.cumsum() - 1).astype(np.min_scalar_type(len(hashes)))[codes]

    batches = list(id_map.scan_metadata(encode_batch, duration_field))
    all_hashes = np.unique(np.concatenate([hashes for hashes, _ in batches]))
    for hashes, codes in batches:
        yield all_hashes.searchsorted(hashes).astype(np.uint32)[codes]


def _hash_value(value: Any) -> int:
    if isinstance(value, float) and value.is_integer():  # 1 and 1.0 are one category.
        value = int(value)
    return xxh3_64_intdigest(encode_json(value))


def _validate_channels(
    id_map: SampleIdMap, mask: FilterMask | None, channel_field: str, audio_fields: list[str], batch: MetadataBatch
) -> NDArray[np.bool_]:
    """Raise if a sample selects a channel that it lacks. The empty result is a column, so that a success is cached."""
    selected = batch.take(np.flatnonzero(id_map.slice_mask(mask, batch)))
    names = [channel_field, *(f"{name}_channels" for name in audio_fields)]
    return selected.map_distinct(partial(_validate_channel, channel_field, audio_fields), names, bool)[:0]


def _validate_channel(channel_field: str, audio_fields: list[str], sample: Row) -> None:
    channel = get_sample_channel(sample, channel_field)
    for name in audio_fields:
        channel_count = sample.get(f"{name}_channels")
        if channel_count and channel != "average" and not (type(channel) is int and 0 <= channel < channel_count):
            raise SettingsError(
                f"sample {sample['key']!r}: {channel_field} is {channel!r:.40}, but {name!r} has only channels 0 to "
                f"{channel_count - 1}"
            )
