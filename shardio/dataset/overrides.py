"""`apply_source_overrides` for a batch of columns. Importing this module imports pyarrow."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.column_scan import MetadataBatch
from shardio.dataset.mix import Source, apply_source_overrides
from shardio.format.rows import Row
from shardio.format.values import MISSING, Values


def apply_batch_overrides(batch: MetadataBatch, source: Source, text_counts: NDArray[np.int64] | None) -> MetadataBatch:
    """Return `batch` with `Source.rename` and `Source.tags` applied, and with `text_counts` samples for each row."""

    def read_values(name: str) -> Values:
        if name in source.tags:
            return Values.from_list([source.tags[name]]).take(np.zeros(batch.length, np.intp))
        values = batch.get_values(name)
        for old_name, new_name in source.rename.items():
            if new_name == name:
                values = batch.get_values(old_name).fill_missing(values)
        return values

    renamed_batch = batch.with_values(read_values, batch.length)
    if text_counts is None or text_counts.max() == 1:
        return renamed_batch
    row_indices = np.repeat(np.arange(batch.length), text_counts)
    alternative_indices = np.arange(len(row_indices)) - (text_counts.cumsum() - text_counts)[row_indices]

    @cache
    def read_rows() -> list[Row]:
        return batch.to_rows(["key", "alt_text", *source.rename])

    def read_text_values(name: str) -> Values:
        rows = [row | fields for row, fields in zip(read_rows(), batch.to_rows([name]), strict=True)]
        texts = zip(row_indices.tolist(), alternative_indices.tolist(), strict=True)
        samples = (apply_source_overrides(rows[row_index], source, index) for row_index, index in texts)
        return Values.from_list([sample.get(name, MISSING) for sample in samples])

    return batch.with_values(read_text_values, len(row_indices))
