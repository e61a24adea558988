"""A corpus as a source. Its rows already describe their media, so packing copies the bytes without decoding them."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, compress, pairwise

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.index import CorpusIndex, get_rows_range, translate_corruption
from shardio.errors import CorruptDataError
from shardio.format.external_rows import make_entries_external
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row
from shardio.format.schema import parse_row_lines
from shardio.importers.record import FileRange, Media, Record, Records, Stored
from shardio.storage import urls
from shardio.storage.fetcher import Fetcher
from shardio.storage.options import RemoteOptions

_ROWS_PER_CHUNK = 128


@dataclass(frozen=True, slots=True)
class CorpusSource:
    """Samples of one version of a corpus.

    Attributes:
        url: The absolute path or URL of the corpus. It can contain credentials.
        index: The version to read.
        mask: For each row, whether it is selected.
        key_prefix: Prepended to each key.
    """

    url: str
    index: CorpusIndex
    mask: NDArray[np.bool_]
    key_prefix: str = ""

    def read_records(self) -> Records:
        """Yield a record for each selected row. Its `line` is the row's one-based position in the corpus."""
        source = str(self.index.store)
        row_ids = np.flatnonzero(self.mask)
        rows = chain.from_iterable(read_located_rows(self.url, self.index, row_ids))
        for line, row in zip(map(int, row_ids + 1), rows, strict=True):
            media: dict[str, Media] = {
                name: Stored(FileRange(entry.pop("file"), entry.pop("offset"), entry["size"]), entry)
                for name, entry in row.pop(MEDIA_KEY).items()
            }
            yield Record(source, line, self.key_prefix + row.pop("key"), media, row)


def create_corpus_sources(index: ConcatIndex, corpus_urls: list[str], mask: NDArray[np.bool_]) -> list[CorpusSource]:
    """Return a source for each corpus of `index`, with its slice of `mask`."""
    corpora = zip(corpus_urls, index.corpora, pairwise(index.first_rows), strict=True)
    return [CorpusSource(urls.to_absolute(url), corpus, mask[start:stop]) for url, corpus, (start, stop) in corpora]


def read_located_rows(url: str, index: CorpusIndex, row_ids: NDArray[np.intp]) -> Iterator[list[Row]]:
    """Yield the rows with the ascending `row_ids` of the corpus at `url` in chunks. Other rows are not parsed.

    Each media entry has an absolute `file`.

    Raises:
        CorruptIndexError: A rows file is corrupt, or was removed after `index` was opened.
    """
    to_url = cache(partial(urls.join, url))
    first_rows = index.shard_first_rows
    boundaries = row_ids.searchsorted(first_rows)
    with Fetcher(RemoteOptions()) as fetcher:
        for shard_index in np.flatnonzero(np.diff(boundaries)).tolist():
            shard = index.shards[shard_index]
            tar_name = shard["tar"].decode()
            mask = np.zeros(first_rows[shard_index + 1] - first_rows[shard_index], bool)
            mask[row_ids[boundaries[shard_index] : boundaries[shard_index + 1]] - first_rows[shard_index]] = True
            rows_range = get_rows_range(index.store, shard)
            with translate_corruption(rows_range):
                file = io.BytesIO(fetcher.request_range(rows_range)())
                lines = list(compress(file, np.trim_zeros(mask, "b").tolist()))
                if len(lines) != np.count_nonzero(mask):
                    raise CorruptDataError(f"has fewer than {len(mask)} rows")
                for start in range(0, len(lines), _ROWS_PER_CHUNK):
                    rows = parse_row_lines(lines[start : start + _ROWS_PER_CHUNK])
                    make_entries_external(rows, tar_name, to_url)
                    yield rows
