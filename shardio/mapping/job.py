"""A job over all corpora of a dataset: it checks the types of new results, and stages them in the background."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import ThreadPool
from shardio.dataset.sample_index import SampleIndex
from shardio.errors import MapError
from shardio.format.layout import STAGING_DIRECTORY
from shardio.mapping.corpus_job import CorpusJob, RowMask
from shardio.mapping.results import SampleResult, ValueType, ValueTypes, list_value_types
from shardio.mapping.staging import StagingBuffer
from shardio.packing.progress import ProgressCallback

_MAX_BUFFER_BYTES = 16 * 2**20
_MAX_BUFFER_SAMPLES = 50_000
# The interval grows with the elapsed time, so that a kill loses little work and a long job has few files.
_MIN_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_SECONDS = 60.0
_INTERVAL_FRACTION = 0.05


class Job:
    """The job `name` over the selected rows of `index`. Call `read_state` first. Masks have a value per row."""

    def __init__(self, name: str, index: SampleIndex, overwrite: bool) -> None:
        self._name = name
        self._first_rows = index.corpus.first_rows
        self.is_selected = np.ones(index.corpus.sample_count, bool) if index.filter_mask is None else index.filter_mask
        masks = np.split(self.is_selected, self._first_rows[1:-1])
        self._corpus_jobs = [
            CorpusJob(name, index, corpus, mask, overwrite)
            for corpus, mask in zip(index.corpus.corpora, masks, strict=True)
        ]
        self._map_corpora = index.corpus.map_corpora
        self._value_types: ValueTypes = {}
        self._buffers = defaultdict[int, StagingBuffer](StagingBuffer)
        self._upload: Future[None] | None = None
        self._start_time = time.monotonic()
        self._flush_time = self._start_time

    def read_state(self) -> None:
        """Read which samples have published or staged results, and check the names and types of those results."""
        self._map_corpora(CorpusJob.read_state, self._corpus_jobs)
        self._value_types = {}
        self._check_value_types(chain.from_iterable(job.iterate_value_types() for job in self._corpus_jobs))

    def compute_unpublished_mask(self) -> RowMask:
        """Return the selected rows that have no published result."""
        return np.concatenate([job.is_unpublished for job in self._corpus_jobs])

    def compute_pending_mask(self, *, include_skipped: bool = True) -> RowMask:
        """Return the selected rows that have neither a published nor a staged result."""
        return np.concatenate([job.compute_pending_mask(include_skipped=include_skipped) for job in self._corpus_jobs])

    @contextmanager
    def open_staging(self) -> Iterator[None]:
        """Allow `add_results` in the block, and stage all of its results when it ends, even by an exception."""
        with ThreadPool(1, "staging") as self._pool:
            try:
                yield
            finally:
                self._flush_buffers()
                self._wait_for_upload()

    def add_results(
        self, row_ids: NDArray[np.uint32], results: list[SampleResult], skipped_row_ids: NDArray[np.uint32]
    ) -> None:
        """Buffer the results of one batch, or raise `MapError` if one has an invalid name or type."""
        self._check_value_types(list_value_types(results))
        for (corpus_index, row_id), result in zip(self._locate_rows(row_ids), results, strict=True):
            self._buffers[corpus_index].add_result(row_id, result)
        for corpus_index, row_id in self._locate_rows(skipped_row_ids):
            self._buffers[corpus_index].skipped_row_ids.append(row_id)
        now = time.monotonic()
        interval = min(max(_INTERVAL_FRACTION * (now - self._start_time), _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        if (
            now - self._flush_time >= interval
            or sum(buffer.size_bytes for buffer in self._buffers.values()) >= _MAX_BUFFER_BYTES
            or sum(len(buffer.row_ids) for buffer in self._buffers.values()) >= _MAX_BUFFER_SAMPLES
        ):
            self._flush_buffers()

    def publish_if_complete(self, on_progress: ProgressCallback) -> bool:
        """Publish the staged results if no selected sample is pending, and return whether that is so."""
        self.read_state()
        if self.compute_pending_mask(include_skipped=False).any():
            return False
        for job in self._corpus_jobs:
            job.publish_results(on_progress)
        return True

    def _locate_rows(self, row_ids: NDArray[np.uint32]) -> Iterator[tuple[int, int]]:
        corpus_indices = self._first_rows.searchsorted(row_ids, "right") - 1
        return zip(corpus_indices.tolist(), (row_ids - self._first_rows[corpus_indices]).tolist(), strict=True)

    def _check_value_types(self, value_types: Iterable[tuple[str, ValueType]]) -> None:
        known_types = dict(self._value_types)  # Those of a rejected batch must not be staged.
        for name, value_type in value_types:
            if name not in known_types:
                for job in self._corpus_jobs:
                    job.check_name_is_writable(name, value_type)
            known_type = known_types.setdefault(name, value_type)
            if value_type.description != known_type.description:
                raise MapError(
                    f"job {self._name!r}: {name!r} is {value_type.description} for the sample {value_type.key!r}, but "
                    f"{known_type.description} for {known_type.key!r}. Return one type, or None. To discard the "
                    f"earlier results, use a new job name, and delete {STAGING_DIRECTORY}/{self._name}=*",
                    keys=[value_type.key, known_type.key],
                )
        self._value_types = known_types

    def _flush_buffers(self) -> None:
        """At most one upload is in flight, which bounds memory."""
        self._wait_for_upload()
        self._upload = self._pool.submit(self._write_buffers, self._buffers, self._value_types)
        self._buffers = defaultdict(StagingBuffer)
        self._flush_time = time.monotonic()

    def _write_buffers(self, buffers: dict[int, StagingBuffer], value_types: ValueTypes) -> None:
        self._map_corpora(
            lambda index: self._corpus_jobs[index].stage_results(buffers[index], value_types), list(buffers)
        )

    def _wait_for_upload(self) -> None:
        if upload := self._upload:
            self._upload = None
            upload.result()
