"""Count the tokens of every sample, and store the counts with a corpus so that other nodes do not count again."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched, chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.index import CorpusIndex
from shardio.corpus.metadata import derive_fields
from shardio.corpus.process_pool import ProcessPool
from shardio.corpus.segments import compute_rows_checksum, is_current, write_column_files
from shardio.corpus.session import Snapshot, WriteSession, create_conflict_error
from shardio.dataset.chat import Chat
from shardio.dataset.mix import Source
from shardio.dataset.sample_ids import SampleIdMap
from shardio.dataset.schema import select_clip_fields
from shardio.dataset.tokenizer import TOKEN_FIELDS, ChatTokenizer, Tokenizer, create_tokenizer
from shardio.errors import SettingsError
from shardio.format.derived_files import TokenCountFile
from shardio.format.manifest import Manifest
from shardio.format.tables import write_table
from shardio.sampling.blocks import FilterMask
from shardio.storage import StorageOptions, open_store
from shardio.storage.options import RemoteOptions
from shardio.validation import raise_invalid_value

if TYPE_CHECKING:
    from shardio.corpus.column_scan import MetadataBatch

_FINGERPRINT_SAMPLES = 256
_MAX_FINGERPRINT_ROWS = 10_000
_RECOUNTED_ROWS = 64
_SAMPLES_PER_CALL = 2048
_MIN_SAMPLES_PER_PROCESS = 10_000


class TokenCounter:
    """Counts the tokens of the texts of `id_map` that are in `mask`, or of all if it is None.

    Attributes:
        fingerprint: Changes whenever the counts can, or is None if a change of the tokenizer is undetectable.
    """

    def __init__(
        self, id_map: SampleIdMap, tokenizer: Tokenizer | ChatTokenizer, mask: FilterMask | None = None
    ) -> None:
        self._id_map = id_map
        self._tokenizer = tokenizer
        self._mask = mask
        samples = enumerate(islice(id_map.iterate_metadata(None), _MAX_FINGERPRINT_ROWS))
        selected_samples = (sample for text_id, sample in samples if mask is None or mask[text_id])
        self.fingerprint = tokenizer.compute_fingerprint(islice(selected_samples, _FINGERPRINT_SAMPLES))

    def format_fingerprint(self, token_field: str) -> str | None:
        """Return the key of the counts in the node's cache, or None if they cannot be cached."""
        return self.fingerprint and f"{token_field} {self.fingerprint}"

    def format_table_name(self, token_field: str) -> str:
        """Return the key of stored counts in the manifest. Unlike `fingerprint`, it does not depend on the samples."""
        return f"{token_field}/{self._tokenizer.fingerprint}"

    def iterate_counts(self, token_field: str) -> Iterator[NDArray[np.uint32]]:
        """Yield consecutive parts of the counts of `token_field`. A text outside the mask has 0."""
        input_fields = self._tokenizer.list_input_fields(token_field)
        stored_counts = self._read_stored_counts(token_field, input_fields)
        remaining_count = self._id_map.text_count - sum(map(len, stored_counts.values()))
        # A tokenizer without a fingerprint may hold a pipe, a socket or a lock, which forked processes would share.
        uses_processes = self.fingerprint is not None and not self._tokenizer.is_parallel
        process_count = remaining_count // _MIN_SAMPLES_PER_PROCESS if uses_processes else 1

        def count_batch(batch: MetadataBatch) -> NDArray[np.uint32]:
            counts = np.zeros(batch.length, np.uint32)
            is_selected = self._id_map.slice_mask(self._mask, batch)
            row_ids = batch.segment.row_ids
            known_counts = stored_counts.get(batch.segment.corpus, counts[:0])[row_ids.start : row_ids.stop]
            counts[: len(known_counts)] = known_counts
            indices = len(known_counts) + np.flatnonzero(is_selected[len(known_counts) :])
            if len(indices):
                samples = batch.take(indices).to_rows(["key", *input_fields])
                counts[indices] = list(chain(*pool.map(list(batched(samples, _SAMPLES_PER_CALL, strict=False)))))
            return np.where(is_selected, counts, 0)

        with ProcessPool(partial(self._tokenizer.count_tokens, token_field=token_field), process_count) as pool:
            yield from self._id_map.scan_metadata(count_batch, None)

    def _read_stored_counts(self, token_field: str, input_fields: list[str]) -> dict[CorpusIndex, NDArray[np.uint32]]:
        """Return the counts of the first rows of each corpus that has valid ones."""
        name = self.format_table_name(token_field)
        stored_counts = {}
        for corpus, source in self._id_map.sources_by_corpus.items():
            file = corpus.manifest.token_counts.get(name)
            is_overridden = self._id_map.has_alt_text or {*source.tags, *source.rename.values()} & {*input_fields}
            if file and not is_overridden and is_current(corpus, file):
                counts = corpus.read_token_counts(file)
                if self._reproduces_counts(corpus, token_field, counts[:_RECOUNTED_ROWS]):
                    stored_counts[corpus] = counts
        return stored_counts

    def _reproduces_counts(self, corpus: CorpusIndex, token_field: str, counts: NDArray[np.uint32]) -> bool:
        """Count the first rows again, because a fingerprint can miss a change, such as that of a lazily read file."""
        samples = [row | derive_fields(row, None) for row in corpus.iterate_selected_rows(np.arange(len(counts)))]
        return np.array_equal(self._tokenizer.count_tokens(samples, token_field), counts)


def count_tokens(
    corpus: str | os.PathLike[str],
    tokenizer: Chat | Callable[..., Any],
    *,
    storage_options: StorageOptions | None = None,
    on_progress: Callable[[str, int | None, int], None] = lambda *_: None,
) -> dict[str, int]:
    """Count the tokens of every sample, and store the counts in the corpus, atomically.

    A `Dataset` with the same tokenizer then reads them, instead of counting on each node. They stay valid until their
    text is annotated. After an append, only the new samples are counted.

    Args:
        corpus: The corpus directory, as a path or URL.
        tokenizer: The value of `Tokens.tokenizer`.
        storage_options: Keyword arguments for the fsspec file system of `corpus`.
        on_progress: Called with the name of a stage, its sample count, and the number of samples processed since the
            previous call.

    Returns:
        The total number of `tokens`, and of `target_tokens` if the corpus has `target_text`.

    Raises:
        SettingsError: The corpus has no text, or the tokenizer is invalid or depends on files or other external state.
        CorpusError: The corpus cannot be opened, or another writer annotated or overwrote it in the meantime.

    Example:
        totals = shardio.count_tokens("corpus", str.encode)
    """
    is_chat = isinstance(tokenizer, Chat)
    if not callable(tokenizer) and not is_chat:
        raise_invalid_value("tokenizer", tokenizer, "a function from a string to token ids")
    store = open_store(corpus, storage_options)
    session = WriteSession(store, str(Manifest.read(store).first_shard_id))
    with closing(session), session.detect_replacement():
        index = ConcatIndex(corpus, storage_options, RemoteOptions())
        adapter = create_tokenizer(tokenizer, select_clip_fields(index, list(index.fields), is_chat))
        token_fields = [name for name in TOKEN_FIELDS if adapter.list_input_fields(name)[0] in index.fields]
        if is_chat:
            token_fields = ["tokens"]
        if not token_fields:
            raise SettingsError(f"{store}: no sample has the field 'text' or 'target_text'. Add it with `annotate`")
        counter = TokenCounter(SampleIdMap(index, [Source(corpus)], [1], use_alt_text=False), adapter)
        if counter.fingerprint is None:
            raise SettingsError(
                "the counts cannot be stored, because a change of this tokenizer is undetectable. Pass a Hugging Face, "
                "SentencePiece or NeMo tokenizer, or a function that uses no files and imports nothing when called",
                parameter="tokenizer",
            )
        files = {}
        totals = {}
        for token_field in token_fields:
            chunks = []
            for chunk in counter.iterate_counts(token_field):
                chunks.append(chunk)
                on_progress(f"Counting {token_field}", index.sample_count, len(chunk))
            counts = np.concatenate(chunks, dtype="<u4")
            totals[token_field] = int(counts.sum())
            files[counter.format_table_name(token_field)] = TokenCountFile(
                **write_table(store, "tokens", counts),
                shard_start=0,
                shard_stop=index.shard_count,
                rows_xxh3=compute_rows_checksum(index.corpora[0].shards),
                fields=adapter.list_input_fields(token_field),
            )

        def build_manifest(current: Snapshot) -> Manifest:
            current_index = current.open_index(store)
            if not all(is_current(current_index, file) for file in files.values()):
                raise create_conflict_error(store)
            manifest = current_index.manifest
            return write_column_files(store, replace(manifest, token_counts=manifest.token_counts | files))

        session.commit(build_manifest)
    return totals
