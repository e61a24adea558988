"""Detect samples that occur in more than one corpus of a list.

Equal keys alone are no evidence, because independent corpora often number their samples from 0. The check compares the
checksums of all shards, and the rows of a bounded number of pages: all pages of a small list, and otherwise those in
which the two copies of a sample are most likely to be found together. A list that passes is recorded in the
disk cache, so that a node checks each revision once.
"""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.index import CorpusIndex, translate_corruption
from shardio.errors import SettingsError
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row
from shardio.format.schema import parse_rows
from shardio.storage.cache_directory import create_private_directory, evict_entries
from shardio.storage.fetcher import Fetcher
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import compute_checksum

_CACHE_NAME = "distinct-corpora"
_MAX_CACHE_ENTRIES = 256
_LOCAL_PAGE_BUDGET = 2048
_REMOTE_PAGE_BUDGET = 512
_MIN_PAGE_BUDGET = 64
_PROBE_COUNT = 512
_FREQUENCY_SAMPLE_COUNT = 2**20
_LENGTH_MASK = 2**20 - 1
_CHUNK_ROWS = 2**16
# Without equal audio bytes, a few rows can agree by chance, such as one-second clips of the same word.
_MIN_DISTINCT_MATCHES = 3
_MIN_MATCH_FRACTION = 0.8


def check_no_duplicates(index: ConcatIndex, corpus_counts: Sequence[int]) -> None:
    """Raise `SettingsError` if two corpora of one list share samples.

    Args:
        index: The corpora of all lists, concatenated.
        corpus_counts: The number of corpora in each list. Different lists may share samples.
    """
    lists = [range(start, stop) for start, stop in pairwise(accumulate(corpus_counts, initial=0)) if stop - start > 1]
    if not lists:
        return
    cache_entry = None
    if index.remote.cache_bytes:
        cache_key = compute_checksum(f"{index.revision} {list(corpus_counts)}".encode())
        with suppress(OSError):  # The entry is missing, or the cache is unusable.
            cache_entry = create_private_directory(index.remote.cache_root, _CACHE_NAME) / cache_key
            os.utime(cache_entry)
            return
    _check_lists(index, lists)
    if cache_entry:
        with suppress(OSError):
            cache_entry.touch()
            evict_entries(cache_entry.parent, max_bytes=math.inf, max_count=_MAX_CACHE_ENTRIES)


def _check_lists(index: ConcatIndex, lists: Sequence[range]) -> None:
    total_page_budget = _REMOTE_PAGE_BUDGET if index.is_remote else _LOCAL_PAGE_BUDGET
    for corpus_indices in lists:
        corpora = [index.corpora[corpus_index] for corpus_index in corpus_indices]
        _check_shards(corpora)
        page_budget = max(_MIN_PAGE_BUDGET, total_page_budget // len(lists))
        _check_rows(_read_pages(_select_pages(index, corpus_indices, page_budget), index.remote))


def _check_shards(corpora: Sequence[CorpusIndex]) -> None:
    corpora_by_checksum: dict[bytes, CorpusIndex] = {}
    for corpus in corpora:
        for checksum in corpus.shards["xxh3"][corpus.shards["rows_size"] > 0].tolist():
            first_corpus = corpora_by_checksum.setdefault(checksum, corpus)
            if checksum and first_corpus is not corpus:
                _raise_duplicate_error(first_corpus, corpus, "an identical shard")


def _select_pages(index: ConcatIndex, corpus_indices: range, page_budget: int) -> dict[CorpusIndex, NDArray[np.intp]]:
    """Return the indices of about `page_budget` pages in total, by corpus."""
    page_counts = {position: len(index.corpora[position].pages) for position in corpus_indices}
    if sum(page_counts.values()) <= page_budget:
        return {index.corpora[position]: np.arange(count) for position, count in page_counts.items()}

    first_rows = index.first_rows[corpus_indices.start : corpus_indices.stop + 1]
    row_ids = np.empty(0, np.intp)
    if name := index.select_main_field(list(index.media)):
        row_ids = _select_rows_by_length(index.read_frame_counts(name), first_rows, page_budget // 2)
    # Evenly spaced pages, starting with the first, find the copies that have no lengths or other lengths.
    spaced_count = max(1, page_budget // 2 // len(corpus_indices))
    pages = {}
    for (position, page_count), (start, stop) in zip(page_counts.items(), pairwise(first_rows), strict=True):
        corpus = index.corpora[position]
        own_row_ids = (row_ids[(start <= row_ids) & (row_ids < stop)] - start).astype(np.uint32)
        matching_pages = corpus.page_first_rows.searchsorted(own_row_ids, "right") - 1
        pages[corpus] = np.union1d(matching_pages, np.arange(spaced_count) * page_count // spaced_count)
    return pages


def _select_rows_by_length(
    frame_counts: NDArray[np.uint32], first_rows: NDArray[np.int64], row_budget: int
) -> NDArray[np.intp]:
    """Return all rows that have one of a few rare lengths. A sample is thus selected in every corpus or in none."""
    probe_count = max(1, _PROBE_COUNT // (len(first_rows) - 1))
    probe_rows = np.linspace(first_rows[:-1], first_rows[1:] - 1, probe_count, dtype=np.int64)
    probe_lengths = np.unique(frame_counts[probe_rows] & _LENGTH_MASK)

    start = int(first_rows[0])
    frame_counts = frame_counts[start : first_rows[-1]]
    stride = -(-len(frame_counts) // _FREQUENCY_SAMPLE_COUNT)
    frequencies = np.bincount(frame_counts[::stride] & _LENGTH_MASK, minlength=_LENGTH_MASK + 1)
    estimated_counts = (frequencies[probe_lengths] + 1) * stride
    order = estimated_counts.argsort(kind="stable")
    is_selected = np.zeros(_LENGTH_MASK + 1, bool)
    is_selected[probe_lengths[order[estimated_counts[order].cumsum() <= row_budget]]] = True

    chunks = [
        offset + np.flatnonzero(is_selected.take(frame_counts[offset : offset + _CHUNK_ROWS] & _LENGTH_MASK))
        for offset in range(0, len(frame_counts), _CHUNK_ROWS)
    ]
    row_ids = np.concatenate(chunks)
    # The estimates may be too low. Truncating in order of length keeps the copies of a sample together.
    return start + row_ids[frame_counts[row_ids].argsort(kind="stable")[: 2 * row_budget]]


def _read_pages(
    page_indices: dict[CorpusIndex, NDArray[np.intp]], remote: RemoteOptions
) -> Iterator[tuple[CorpusIndex, list[Row]]]:
    pages = [(corpus, corpus.locate_page(index)[1]) for corpus, indices in page_indices.items() for index in indices]
    with Fetcher(remote) as fetcher:
        fetcher.prefetch_ranges(page_range for _, page_range in pages)
        for corpus, page_range in pages:
            with translate_corruption(page_range):
                rows = parse_rows(fetcher.request_range(page_range)())
            yield corpus, rows


def _check_rows(pages: Iterator[tuple[CorpusIndex, list[Row]]]) -> None:
    """Raise for a key with the same audio bytes in two corpora, or if most of their shared keys look converted."""
    keys: dict[CorpusIndex, set[str]] = defaultdict(set)
    corpora_by_audio: dict[tuple[str, Hashable], CorpusIndex] = {}
    first_copies: dict[tuple[str, Hashable], tuple[CorpusIndex, Hashable]] = {}
    matches: dict[tuple[CorpusIndex, CorpusIndex], dict[str, Hashable]] = defaultdict(dict)
    for corpus, rows in pages:
        for row in rows:
            key = row["key"]
            keys[corpus].add(key)
            audio, encoding, description = _summarize_row(row)
            if audio and (first_corpus := corpora_by_audio.setdefault((key, audio), corpus)) is not corpus:
                _raise_duplicate_error(first_corpus, corpus, f"the sample {key!r}")
            first_corpus, first_encoding = first_copies.setdefault((key, description), (corpus, encoding))
            # In one encoding, different bytes are different audio.
            if first_corpus is not corpus and (encoding != first_encoding or not audio):
                matches[first_corpus, corpus][key] = description

    for (first_corpus, corpus), descriptions in matches.items():
        if len(set(descriptions.values())) < _MIN_DISTINCT_MATCHES:
            continue
        if len(descriptions) >= _MIN_MATCH_FRACTION * len(keys[first_corpus] & keys[corpus]):
            evidence = f"samples with the same key, text and duration, such as {next(iter(descriptions))!r}"
            _raise_duplicate_error(first_corpus, corpus, evidence)


def _summarize_row(row: Row) -> tuple[Hashable, Hashable, Hashable]:
    """Return what identifies a row's stored audio, its encoding, and the content that a conversion preserves."""
    media = row.pop(MEDIA_KEY)
    entry = media.get("audio") or next((entry for entry in media.values() if "sample_rate" in entry), None)
    if entry is None:
        del row["key"]
        return None, None, (repr(row.get("text", row)), *(entry["xxh3"] for entry in media.values()))
    audio = (entry["xxh3"], entry.get("start"), entry["frames"], *entry.get("select", ()))
    encoding = (entry["format"], entry["sample_rate"], entry["channels"], "int16" in entry, "start" in entry)
    centiseconds = round(100 * entry["frames"] / entry["sample_rate"])
    return audio, encoding, (repr(row.get("text")), centiseconds)


def _raise_duplicate_error(first_corpus: CorpusIndex, corpus: CorpusIndex, evidence: str) -> NoReturn:
    raise SettingsError(
        f"the corpora {first_corpus.store} and {corpus.store} both contain {evidence}, so the list has duplicate "
        "samples. Remove one corpus from it. To train on repeated samples, make the corpora separate sources of a Mix",
        parameter="corpus",
    )
