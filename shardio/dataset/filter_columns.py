"""Evaluate filters on the metadata of samples."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.column_cache import ChunkFunction, Column, share_row_scan
from shardio.corpus.expressions import Expression
from shardio.corpus.metadata import list_metadata_names
from shardio.dataset.field_condition import FieldCondition
from shardio.dataset.filters import Filter, Keys, OptionalFilter, read_keys
from shardio.dataset.mix import STORED_KEY
from shardio.dataset.sample_ids import SampleIdMap
from shardio.errors import SettingsError
from shardio.format.rows import encode_json
from shardio.storage.ranges import compute_checksum
from shardio.validation import format_suggestion

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

_logger = logging.getLogger("shardio")


class FilterResult(NamedTuple):
    name: str
    is_condition: bool
    """If so, `name` is its text."""
    source_index: int | None
    """The source that it applies to, or None for all."""
    passes: NDArray[Any]
    """Whether each text of those sources passes."""


def evaluate_filters(
    filters: Sequence[Filter], id_map: SampleIdMap, duration_field: str | None, source_index: int | None = None
) -> list[FilterResult]:
    """Return the results of `filters` on all texts of `id_map`, or on those of one source."""
    if not filters:
        return []
    if source_index is not None:
        id_map = id_map.select_source(source_index)
    valid_names = list(dict.fromkeys([*list_metadata_names(id_map.corpus), *id_map.field_names]))
    columns = list(_build_filter_columns(filters, valid_names, id_map, duration_field))
    masks = id_map.open_column_cache(duration_field).compute_columns(columns)
    conditions = {item for item in filters if isinstance(item, str)}
    return [
        FilterResult(column.name, column.name in conditions, source_index, mask)
        for column, mask in zip(columns, masks, strict=True)
    ]


def _build_filter_columns(
    filters: Sequence[Filter], valid_names: Collection[str], id_map: SampleIdMap, duration_field: str | None
) -> Iterator[Column]:
    """Yield one column per filter, which is true for the samples that pass. Conditions can use `valid_names`."""

    def scan_metadata(function: Callable[[MetadataBatch], NDArray[Any]]) -> ChunkFunction:
        return partial(id_map.scan_metadata, function, duration_field)

    functions = [item for item in filters if not isinstance(item, str | FieldCondition | Keys)]
    predicates = [partial(_call_filter, function, dict.fromkeys(valid_names)) for function in functions]
    row_scans = iter(share_row_scan(id_map.iterate_metadata(duration_field), predicates))
    for sample_filter in filters:
        if isinstance(sample_filter, str):
            condition = Expression(sample_filter)
            unknown_name = min(condition.names - set(valid_names), default=None)
            if unknown_name is None:
                compute_chunks = scan_metadata(condition.evaluate_batch)
                yield Column(str(sample_filter), compute_chunks, bool, fingerprint=f"condition {sample_filter}")
            elif not isinstance(sample_filter, OptionalFilter):
                suggestion = format_suggestion(unknown_name, valid_names)
                raise SettingsError(f"filter {sample_filter!r}: no sample has the field {unknown_name!r}. {suggestion}")
        elif isinstance(sample_filter, FieldCondition):
            if sample_filter.field not in valid_names:  # NeMo allows it, so that corpora can share a config.
                suggestion = format_suggestion(sample_filter.field, valid_names)
                _logger.warning("%s: no sample has that field. %s", sample_filter.description, suggestion)
            description = sample_filter.description
            yield Column(description, scan_metadata(sample_filter.evaluate_batch), bool, fingerprint=description)
        elif isinstance(sample_filter, Keys):
            keys = sample_filter.keys
            if isinstance(keys, str | os.PathLike):
                keys = read_keys(keys, id_map.corpus.resolver)
            yield _build_keys_column(sorted(set(keys)), sample_filter.exclude, scan_metadata)
        else:  # A function can read files or other external state, so its result is not cached.
            yield Column(_get_function_name(sample_filter), next(row_scans), bool, fingerprint=None)


def _get_function_name(function: object) -> str:
    """States store this name, so it is not the `repr`, which can have credentials or a memory address."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _build_keys_column(keys: list[str], exclude: bool, scan_metadata: Callable[..., ChunkFunction]) -> Column:
    """The cached value is the 1-based index of the sample's key, so that unmatched keys can be reported on a hit."""
    indices = {key: index for index, key in enumerate(keys, 1)}

    def find_key_indices(batch: MetadataBatch) -> NDArray[np.uint32]:
        key_indices = np.zeros(batch.length, np.uint32)
        for name in (STORED_KEY, "key"):  # An alternative text matches its own key, or else that of its row.
            if (values := batch.get_values(name)).parts:
                matches = np.fromiter(map(indices.get, values.to_list(), repeat(0)), np.uint32, batch.length)
                key_indices = np.where(matches, matches, key_indices)
        return key_indices

    def compute_mask(key_indices: NDArray[Any]) -> NDArray[Any]:
        is_matched = np.zeros(1 + len(keys), bool)
        is_matched[key_indices] = True
        unmatched = np.flatnonzero(~is_matched[1:])
        if len(unmatched):  # Held-out keys in a different format would silently exclude nothing.
            counts = f"{len(unmatched):,} of the {len(keys):,}"
            _logger.warning("%s keys in a filter match no sample, such as %r", counts, keys[unmatched[0]])
        return np.asarray(key_indices == 0 if exclude else key_indices != 0)

    name = f"{'none' if exclude else 'one'} of {len(keys):,} keys"
    return Column(name, scan_metadata(find_key_indices), np.uint32, compute_checksum(encode_json(keys)), compute_mask)


def _call_filter(function: Callable[[dict[str, Any]], Any], defaults: dict[str, None], sample: dict[str, Any]) -> bool:
    try:
        return bool(function(defaults | sample))
    except Exception as error:
        error.add_note(f"The filter was called with sample {sample['key']!r}. Its missing fields are None.")
        raise
