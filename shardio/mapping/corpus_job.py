"""The state of a job in one corpus: which samples have results, which names it may write, and their publication.

A published sample has the *marker* field `_map.JOB`, which lists the names that the job stored in it. The marker is
committed with the results, and is copied with the sample by every operation on the corpus.
"""

from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex, expand_urls
from shardio.corpus.index import CorpusIndex
from shardio.corpus.operations.annotate import annotate
from shardio.corpus.operations.media_checks import check_new_media_name
from shardio.dataset.sample_index import SampleIndex
from shardio.errors import BadSampleError, CorpusError, MapError, MissingFileError, SettingsError
from shardio.format.manifest import count_packed_samples
from shardio.format.media import get_batch_keys, validate_media_names
from shardio.format.rows import JOB_MARKER_PREFIX, Row
from shardio.mapping.results import ValueType, ValueTypes, format_keys, get_value_type
from shardio.mapping.staging import StagedFile, StagingBuffer, list_staged_files, read_staged_results
from shardio.packing.progress import ProgressCallback
from shardio.storage import open_store

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

type RowMask = NDArray[np.bool_]

_MAX_REPORTED_KEYS = 5


class CorpusJob:
    """The job `name` in `corpus`, which is one of the corpora of `index`. Call `read_state` first.

    Masks have one value per row of `corpus`, the version that the dataset opened.

    Attributes:
        is_selected: The rows that pass the dataset's filters.
        is_unpublished: The selected rows that have no result in the committed version.
    """

    def __init__(
        self, name: str, index: SampleIndex, corpus: CorpusIndex, is_selected: RowMask, overwrite: bool
    ) -> None:
        self.store = corpus.store
        self.is_selected = is_selected
        self.is_unpublished = is_selected
        self._name = name
        self._marker = JOB_MARKER_PREFIX + name
        self._base_manifest = corpus.manifest
        self._overwrite = overwrite
        self._url = _find_corpus_url(index, corpus)
        self._storage_options = index.config.storage_options
        self._open_current = partial(ConcatIndex, self._url, self._storage_options, index.corpus.remote)
        self._current: ConcatIndex
        self._files: list[StagedFile] = []
        self._is_published = np.zeros(0, bool)
        self._example_row_ids: dict[str, int] = {}

    def read_state(self) -> None:
        """Read the staging files, and then the committed version, so that a concurrent publication hides no result."""
        files = list_staged_files(self.store, self._name)
        self._current = self._open_current()
        [current] = self._current.corpora
        self._files = [file for file in files if file.is_valid_in(current)]
        self.store.remove_files({file.name for file in files} - {file.name for file in self._files})
        self._check_samples_unchanged(current)
        self._example_row_ids = {}
        self._is_published = np.zeros(self._current.sample_count, bool)
        if self._marker in self._current.fields:
            self._is_published = self._scan_rows(self._compute_published_mask)
        self.is_unpublished = self.is_selected & ~self._is_published[: len(self.is_selected)]

    def compute_pending_mask(self, *, include_skipped: bool = True) -> RowMask:
        """Return the selected rows whose results are neither published nor staged."""
        is_staged = np.zeros(self._current.sample_count, bool)
        for file in self._files:
            is_staged[file.row_ids] = True
            if not include_skipped:
                is_staged[file.skipped_row_ids] = True
        return self.is_unpublished & ~is_staged[: len(self.is_selected)]

    def iterate_value_types(self) -> Iterator[tuple[str, ValueType]]:
        """Yield the names and types of the job's published and staged results."""
        for name, row_id in self._example_row_ids.items():
            [row] = self._read_rows(np.array([row_id]))
            if row.get(name, True) is not None:
                yield name, get_value_type(row, name)
        for file in self._files:
            yield from file.value_types.items()

    def check_name_is_writable(self, name: str, value_type: ValueType) -> None:
        """Raise `MapError` if the unpublished samples cannot store `name`, or would lose another writer's value."""
        if not self.is_unpublished.any():
            return
        media = self._current.media
        try:
            if value_type.entry:
                check_new_media_name(self._current.corpora[0].manifest, value_type.key, name, value_type.entry)
                validate_media_names({*media, name}, self._current.fields.keys() - {name})
            elif name not in media:
                validate_media_names([other for other in media if name in get_batch_keys(other)], [name])
        except BadSampleError as error:
            raise MapError(f"{self.store}: {error}", keys=[value_type.key]) from None
        is_foreign = self._find_rows_with_value(name) & self.is_unpublished
        if is_foreign.any() and name in media and count_packed_samples(media[name]):
            raise MapError(f"{self.store}: {name!r} is packed in the tars, so it cannot be replaced. Use another name")
        if self._overwrite:
            return
        if is_foreign.any():
            is_foreign &= ~self._find_rows_written_by(self._marker, [name])
        if is_foreign.any():
            keys = [row["key"] for row in self._read_rows(np.flatnonzero(is_foreign)[:_MAX_REPORTED_KEYS])]
            raise MapError(
                f"{self.store}: {is_foreign.sum():,} samples, such as {format_keys(keys)}, already have a {name!r} "
                f"that the job {self._name!r} did not write. Return another name, or use --overwrite (overwrite=True)",
                keys=keys,
            )

    def stage_results(self, buffer: StagingBuffer, value_types: ValueTypes) -> None:
        """Write `buffer` to a staging file."""
        file_name = buffer.write_file(self.store, self._name, self._base_manifest, value_types)
        try:
            self._check_samples_unchanged(CorpusIndex(self.store))
        except MapError:  # The file may hold data of deleted samples.
            self.store.remove_files([file_name])
            raise

    def publish_results(self, on_progress: ProgressCallback) -> None:
        """Commit the staged results of the unpublished rows, and delete the files that have no other results."""
        is_needed = np.zeros(self._current.sample_count, bool)
        is_needed[: len(self.is_unpublished)] = self.is_unpublished
        is_obsolete = self._is_published | is_needed
        files = [file for file in self._files if is_needed[file.row_ids].any()]
        if files:
            try:
                annotations = self._iterate_annotations(files, is_needed)
                annotate(self._url, annotations, storage_options=self._storage_options, on_progress=on_progress)
            except MissingFileError, BadSampleError, CorpusError:
                self.read_state()  # It raises if the cause is a deletion.
                if any(not self._is_published[file.row_ids].all() for file in files):
                    raise  # Otherwise another process has published the same files.
        self.store.remove_files([file.name for file in self._files if is_obsolete[file.row_ids].all()])

    def _iterate_annotations(self, files: list[StagedFile], is_needed: RowMask) -> Iterator[Row]:
        names = {name for file in files for name in file.value_types}
        markers = [name for name in self._current.fields if name.startswith(JOB_MARKER_PREFIX) and self._overwrite]
        superseded_rows = {marker: self._find_rows_written_by(marker, names) for marker in markers}
        find_rows_with_value = cache(self._find_rows_with_value)
        for row_id, (key, fields, media) in read_staged_results(self.store, files):
            if not is_needed[row_id]:
                continue
            is_needed[row_id] = False  # Concurrent runs can stage a row twice.
            values = {name: value for name, value in fields.items() if value is not None} | media
            annotation: Row = {marker: None for marker, mask in superseded_rows.items() if mask[row_id]}
            if self._overwrite:  # None is stored only to clear an earlier value.
                annotation |= {name: None for name in fields if find_rows_with_value(name)[row_id]}
            yield annotation | values | {self._marker: list(values), "key": key}
        # `annotate` has now registered as a writer, so it detects any later overwrite itself.
        self._check_samples_unchanged(CorpusIndex(self.store))

    def _check_samples_unchanged(self, current: CorpusIndex) -> None:
        if not current.extends(self._base_manifest):
            raise MapError(
                f"{self.store}: the corpus was overwritten, or samples were deleted, after the dataset was built. The "
                "unpublished results are discarded. Build the dataset again, and run the job again"
            )

    def _compute_published_mask(self, batch: MetadataBatch) -> RowMask:
        """A sample from which a listed name has been removed counts as unpublished."""
        group_ids, first_indices = batch.group_samples([self._marker])
        is_published = np.zeros(batch.length, bool)
        for group_id, names in enumerate(batch.get_values(self._marker).take(first_indices).to_list()):
            if not isinstance(names, list):
                continue
            mask = group_ids == group_id
            for name in names:
                mask &= self._compute_presence_mask(name, batch)
            if mask.any():
                self._example_row_ids.update(dict.fromkeys(names, batch.first_row_id + int(mask.argmax())))
            is_published |= mask
        return is_published

    def _compute_presence_mask(self, name: str, batch: MetadataBatch) -> RowMask:
        return batch.get_values(f"{name}_lens" if name in self._current.media else name).compute_presence_mask()

    def _find_rows_with_value(self, name: str) -> RowMask:
        if name not in self._current.fields and name not in self._current.media:
            return np.zeros(len(self.is_selected), bool)
        return self._scan_rows(partial(self._compute_presence_mask, name))[: len(self.is_selected)]

    def _find_rows_written_by(self, marker: str, names: Collection[str]) -> RowMask:
        def lists_any_name(row: Row) -> bool:
            return any(name in names for name in row.get(marker) or ())

        is_listed = self._scan_rows(lambda batch: batch.map_distinct(lists_any_name, [marker], bool))
        return is_listed[: len(self.is_selected)]

    def _scan_rows(self, compute_mask: Callable[[MetadataBatch], RowMask]) -> RowMask:
        from shardio.corpus.column_scan import scan_batches  # pyarrow is slow to import.

        return np.concatenate(list(scan_batches(self._current, compute_mask)))

    def _read_rows(self, row_ids: NDArray[Any]) -> list[Row]:
        return list(self._current.corpora[0].iterate_selected_rows(row_ids))


def _find_corpus_url(index: SampleIndex, corpus: CorpusIndex) -> str:
    """Return the URL of `corpus` with its credentials, which a store does not expose."""
    source = index.id_map.sources_by_corpus[corpus]
    url = str(corpus.store)
    if corpus.is_remote:
        return next(candidate for candidate in expand_urls(source.corpus) if str(open_store(candidate)) == url)
    if Path(url).is_relative_to(index.corpus.remote.cache_root):
        raise SettingsError(
            f"{source} is indexed automatically into the cache, so it cannot store results. Make a corpus of it with "
            "`shardio index` or `shardio pack`",
            parameter="dataset",
        )
    return url
