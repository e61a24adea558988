"""`shardio.Corpus`: random access to a corpus's samples, and its metadata as an Arrow table."""

import operator
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex, PathOrUrl
from shardio.corpus.duplicates import check_no_duplicates
from shardio.corpus.metadata import iterate_keys, resolve_columns, scan_listing
from shardio.corpus.reader import LazySample, SampleReader, decode_entry, request_samples
from shardio.errors import CorpusError
from shardio.format.media import ARRAY_FORMAT, MediaEntry, read_array
from shardio.format.rows import hash_key, omit_job_markers
from shardio.storage import StorageOptions
from shardio.storage.options import RemoteOptions

_MAX_REPR_FIELDS = 12


class Corpus:
    """A read-only sequence of samples, indexed by position or by key. Use it for inspection, and `Dataset` to train.

    A sample is a dict with its `key`, its metadata fields, and its audio and arrays as NumPy arrays. Audio is float32
    at its stored rate, with shape `[frames]` if it is mono and `[channels, frames]` otherwise. The rate of `audio` is
    in `sample_rate`, and that of any other audio field in `<name>_sample_rate`.

    A `Corpus` is a snapshot of the version that was committed when it was opened. It can be pickled, and used in
    `DataLoader` workers.

    Args:
        place: The directory or URL of a corpus, or a list of them to concatenate. Brace patterns are expanded.
        storage_options: Keyword arguments for the fsspec file system.
        remote: The cache and timeout settings for object stores.

    Raises:
        CorpusError: A corpus is missing, unfinished, corrupt, or of a newer format version.
        SettingsError: Two corpora of the list share samples.

    Example:
        >>> corpus = shardio.Corpus("corpus")
        >>> sample = corpus["utt-0"]
        >>> duration = sample["audio"].shape[-1] / sample["sample_rate"]
    """

    def __init__(
        self,
        place: PathOrUrl | Sequence[PathOrUrl],
        storage_options: StorageOptions | None = None,
        *,
        remote: RemoteOptions | None = None,
    ) -> None:
        self._index = ConcatIndex(place, storage_options, remote or RemoteOptions())
        check_no_duplicates(self._index, [len(self._index.corpora)])
        self._readers_by_pid: dict[int, SampleReader] = {}

    def __repr__(self) -> str:
        """Summarize the manifest, without any I/O. Durations are omitted, because only the tables have them."""
        index = self._index
        names = list(dict.fromkeys([*index.media, *omit_job_markers(index.fields)]))
        if len(names) > _MAX_REPR_FIELDS:
            names[_MAX_REPR_FIELDS:] = ["..."]
        return (
            f"<Corpus {index}: samples={len(self):,}, shards={index.shard_count:,}, "
            f"bytes={index.size_bytes:,}, fields=[{', '.join(names)}]>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_readers_by_pid": {}}

    def __len__(self) -> int:
        """Return the number of samples."""
        return self._index.sample_count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield every sample, in stored order."""
        for sample in request_samples(self._reader, range(len(self))):
            yield _decode_sample(sample)

    def __contains__(self, key: object) -> bool:
        """Return whether a sample has `key`."""
        return isinstance(key, str) and bool(self._find_row_ids(key))

    def __getitem__(self, key_or_position: str | SupportsIndex) -> dict[str, Any]:
        """Read and decode one sample. The first lookup by key scans all keys, and keeps 12 bytes for each.

        Args:
            key_or_position: A sample's key, or its position. A negative position counts from the end.

        Raises:
            KeyError: No sample has the key.
            IndexError: The position is out of range.
            CorpusError: The key occurs in more than one of the concatenated corpora.
            CorruptShardError: The sample's bytes are corrupt.
        """
        if isinstance(key_or_position, str):
            row_id = self._resolve_key(key_or_position)
        else:
            row_id = self._resolve_position(operator.index(key_or_position))
        return _decode_sample(next(request_samples(self._reader, [row_id])))

    def to_arrow(self, columns: Iterable[str] | None = None) -> Any:
        """Return the metadata as a table with one row for each sample. No audio is read.

        Args:
            columns: The columns to return. The default is `key`, the stored fields, `duration`, `<name>_duration` for
                other audio fields and `<name>_frames` for arrays. `<name>_lens` and `<name>_channels` are also valid.

        Returns:
            A `pyarrow.Table`. A missing value is null, and a column of integers and floats is float64. A column that
            no Arrow type represents exactly has the type `arrow.json`, with each value as JSON text.

        Raises:
            SettingsError: A column is neither a stored field nor a derived one.

        Example:
            >>> table = shardio.Corpus("corpus").to_arrow(["key", "duration"])
        """
        import pyarrow as pa

        from shardio.corpus.arrow import build_column

        column_names = resolve_columns(self._index, columns)
        batches = list(scan_listing(self._index, lambda batch: list(map(batch.get_values, column_names))))
        return pa.table(dict(zip(column_names, map(build_column, zip(*batches, strict=True)), strict=True)))

    @property
    def _reader(self) -> SampleReader:
        """The reader of the current process. A forked `DataLoader` worker cannot use its parent's."""
        pid = os.getpid()
        if pid not in self._readers_by_pid:
            reader = SampleReader(self._index)
            self._readers_by_pid[pid] = reader
            weakref.finalize(self, reader.__exit__)
        return self._readers_by_pid[pid]

    @cached_property
    def _key_index(self) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        """The sorted hashes of all keys, and the row id of each hash."""
        key_hashes = map(_compute_key_hash, iterate_keys(self._index))
        hashes = np.fromiter(key_hashes, np.uint64, len(self))
        row_ids = hashes.argsort().astype(np.uint32)
        hashes.sort()
        return hashes, row_ids

    def _resolve_position(self, position: int) -> int:
        if not -len(self) <= position < len(self):
            raise IndexError(f"{self._index}: position {position:,} is out of range for {len(self):,} samples")
        return position % len(self)

    def _resolve_key(self, key: str) -> int:
        row_ids = self._find_row_ids(key)
        if not row_ids:
            raise KeyError(key)
        if len(row_ids) > 1:
            raise CorpusError(
                f"{self._index}: the samples at positions {row_ids} all have the key {key!r}. Index by position"
            )
        return row_ids[0]

    def _find_row_ids(self, key: str) -> list[int]:
        """Return the ids of the rows with `key`. Candidates are read and compared, because hashes may collide."""
        hashes, row_ids = self._key_index
        key_hash = np.uint64(_compute_key_hash(key))
        candidates = np.sort(row_ids[hashes.searchsorted(key_hash) : hashes.searchsorted(key_hash, "right")])
        rows, _ = self._reader.read_rows(candidates)
        return [row_id for row_id, row in zip(candidates.tolist(), rows, strict=True) if row["key"] == key]


def _compute_key_hash(key: str) -> int:
    return int.from_bytes(hash_key(key)[:8])


def get_corpus_index(corpus: Corpus) -> ConcatIndex:
    """Return the version that `corpus` reads. It is a function, because `ConcatIndex` is not public."""
    return corpus._index


def _decode_sample(sample: LazySample) -> dict[str, Any]:
    sample_rates = {}
    for media_ref, _ in sample.media:
        if "sample_rate" in media_ref.entry:
            name = "sample_rate" if media_ref.name == "audio" else f"{media_ref.name}_sample_rate"
            sample_rates[name] = media_ref.entry["sample_rate"]
    return omit_job_markers(sample.row) | sample_rates | sample.read_media(_decode_media)


def _decode_media(data: bytes, entry: MediaEntry) -> NDArray[Any]:
    if entry["format"] == ARRAY_FORMAT:
        return read_array(data, entry).copy()
    waveform = decode_entry(data, entry)
    return waveform[:, 0] if entry["channels"] == 1 else np.ascontiguousarray(waveform.T)
