"""Resolve the `sources` of `pack` to files, corpora and Python objects, and read them as one stream of records."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.corpus import Corpus, get_corpus_index
from shardio.corpus.expressions import Expression
from shardio.corpus.metadata import list_metadata_names, scan_listing
from shardio.errors import SettingsError, StorageError
from shardio.format import layout
from shardio.importers import objects
from shardio.importers.corpus_source import CorpusSource, create_corpus_sources
from shardio.importers.file_names import ARCHIVE_PATTERN, get_extension, is_audio
from shardio.importers.globs import expand_glob
from shardio.importers.input_path import InputPath
from shardio.importers.options import ImportOptions
from shardio.importers.record import Records
from shardio.redaction import redact_credentials
from shardio.storage import StorageOptions, urls
from shardio.storage.options import RemoteOptions
from shardio.storage.resolver import StoreResolver
from shardio.validation import format_suggestion, raise_invalid_value

_FILE_EXTENSIONS = ("jsonl", "json", "gz", "csv", "tsv", "txt", "scp", "parquet", "arrow")


class ObjectSource(NamedTuple):
    """An iterable of samples, and its name in messages."""

    name: str
    samples: Iterable[Any]


type Source = str | CorpusSource | ObjectSource
"""A string is a path or pattern for the importers."""


@dataclass(frozen=True, slots=True)
class _OpenCorpora:
    index: ConcatIndex
    urls: list[str]


def list_sources(sources: Any) -> list[str | Corpus | ObjectSource]:
    """Return the argument `sources`, which is one source or an iterable of them, as a list."""
    source = _parse_source(sources)
    if not isinstance(source, ObjectSource) or objects.is_hugging_face_dataset(sources):
        return [source]
    iterator = iter(sources)
    first_items = list(islice(iterator, 1))
    items = chain(first_items, iterator)
    if first_items and (objects.is_sample(first_items[0]) or isinstance(first_items[0], tuple)):
        return [source._replace(samples=items)]
    return list(map(_parse_source, items))


def _parse_source(source: Any) -> str | Corpus | ObjectSource:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Corpus):
        return source
    if isinstance(source, Mapping):
        raise SettingsError(
            f"a source must be an iterable of samples, got a {type(source).__name__} with the keys "
            f"{list(source)[:10]}. Select one split of a DatasetDict, or put one sample in a list",
            parameter="sources",
        )
    if isinstance(source, bytes) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise_invalid_value("sources", source, "a path, a URL, a corpus or an iterable of samples, or a list of those")
    return ObjectSource(f"<{type(source).__name__}>", source)


def resolve_sources(
    sources: Sequence[str | Corpus | ObjectSource],
    dest: str,
    *,
    storage_options: StorageOptions | None,
    import_options: ImportOptions,
    where: str | None,
    prefix_keys: bool,
) -> list[Source]:
    """Open those of `sources` that are corpora, and apply `where` and `prefix_keys` to them.

    Raises:
        SettingsError: An option does not apply to the sources, or `where` is invalid or selects nothing.
    """
    resolver = StoreResolver(dest, storage_options)

    def open_corpora(source: str | Corpus | ObjectSource) -> str | ObjectSource | _OpenCorpora:
        if isinstance(source, Corpus):
            index = get_corpus_index(source)
            return _OpenCorpora(index, [str(corpus.store) for corpus in index.corpora])
        if isinstance(source, str) and (corpus_urls := _find_corpus_urls(source, dest, resolver)):
            applies_options = urls.get_scheme(dest) in ("", urls.get_scheme(source))  # As in `StoreResolver`.
            index = ConcatIndex(corpus_urls, storage_options if applies_options else None, RemoteOptions())
            return _OpenCorpora(index, corpus_urls)
        return source

    opened = list(map(open_corpora, sources))
    indexes = [source.index for source in opened if isinstance(source, _OpenCorpora)]
    others = [source for source in opened if not isinstance(source, _OpenCorpora)]
    if others and where is not None:
        name = redact_credentials(others[0]) if isinstance(others[0], str) else others[0].name
        raise SettingsError(
            f"where (--where) selects samples of corpora, but the source {name} is not a corpus. "
            "Pack or index it first, and then select from the result",
            parameter="where",
        )
    if prefix_keys and not indexes:
        raise SettingsError("prefix_keys (--prefix-keys) applies to corpora, and no source is one", parameter="sources")
    if indexes and not others and import_options != ImportOptions():
        raise SettingsError(
            "import options do not apply to corpora, whose samples are copied unchanged. Select with --where",
            parameter="import_options",
        )

    masks = iter(select_rows(indexes, where))
    resolved: list[Source] = []
    for source in opened:
        if isinstance(source, _OpenCorpora):
            resolved += create_corpus_sources(source.index, source.urls, next(masks))
        else:
            resolved.append(source)
    return _add_key_prefixes(resolved) if prefix_keys else resolved


def find_corpus_resolver(sources: Sequence[object]) -> StoreResolver | None:
    """Return the resolver of the first remote `Corpus` among `sources`. It has that object's storage options."""
    indexes = (get_corpus_index(source) for source in sources if isinstance(source, Corpus))
    return next((index.resolver for index in indexes if index.is_remote), None)


def select_rows(indexes: Sequence[ConcatIndex], where: str | None) -> list[NDArray[np.bool_]]:
    """Return, for each of `indexes`, the mask of the rows that satisfy `where`. None selects all rows."""
    if where is None:
        return [np.ones(index.sample_count, bool) for index in indexes]

    condition = Expression(where)
    valid_names = list(dict.fromkeys(chain.from_iterable(map(list_metadata_names, indexes))))
    for name in sorted(condition.names.difference(valid_names)):
        suggestion = format_suggestion(name, valid_names)
        raise SettingsError(f"where={where!r}: no sample has the field {name!r}. {suggestion}", parameter="where")
    masks = [np.concatenate(list(scan_listing(index, condition.evaluate_batch))) for index in indexes]
    if not any(mask.any() for mask in masks):
        raise SettingsError(f"where={where!r} selects no sample, so nothing was written", parameter="where")
    return masks


def _find_corpus_urls(pattern: str, dest: str, resolver: StoreResolver) -> list[str]:
    """Return the expansion of `pattern` if all of it is corpora, and otherwise an empty list."""

    def is_corpus(path: InputPath) -> bool:
        # An unfinished corpus counts, so that it is rejected instead of being read as a directory of tars.
        is_dest = urls.to_canonical(path.url) == urls.to_canonical(dest)
        names = [layout.MANIFEST_FILE] if is_dest else [layout.MANIFEST_FILE, layout.TRANSACTION_MARKER_FILE]
        return any((path / name).exists() for name in names)

    name = urls.split(urls.to_absolute(pattern))[1]
    if ARCHIVE_PATTERN.search(name) or is_audio(name) or get_extension(name) in _FILE_EXTENSIONS:
        return []  # Thousands of remote files must not cost a request each.
    corpus_urls = []
    with suppress(StorageError):  # The importers report it.
        for url in urls.expand_braces(pattern):
            input_path = InputPath(urls.to_absolute(url.rstrip("/") or "/"), ImportOptions(), resolver, Path())
            for path in expand_glob(input_path):
                if not is_corpus(path):
                    return []
                corpus_urls.append(path.url)
        return corpus_urls
    return []


def _add_key_prefixes(sources: list[Source]) -> list[Source]:
    """Prefix each corpus's keys with its name, and with as many parent directories as tell the corpora apart."""
    paths = [os.path.normpath(f"/{source.index.store}") for source in sources if isinstance(source, CorpusSource)]
    parent_path = os.path.commonpath(map(os.path.dirname, paths))
    prefixes = (f"{os.path.relpath(path, parent_path)}/" for path in paths)
    return [
        replace(source, key_prefix=next(prefixes)) if isinstance(source, CorpusSource) else source for source in sources
    ]


def chain_records(
    sources: Sequence[Source], read_files: Callable[[list[str]], Records], read_object: Callable[..., Records]
) -> Records:
    """Return a lazy iterator over the records of `sources`, in order. Consecutive files are imported together."""
    streams: list[Iterator[Any]] = []
    for is_file, group in groupby(sources, lambda source: isinstance(source, str)):
        items: list[Any] = list(group)
        if is_file:
            streams.append(read_files(items))
        else:
            streams += [item.read_records() if isinstance(item, CorpusSource) else read_object(*item) for item in items]
    return chain.from_iterable(streams) if sources else read_files([])
