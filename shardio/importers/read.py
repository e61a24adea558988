"""The entry point of importing: read the sources that the user passed as one stream of records."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from shardio.concurrency import ThreadPool, map_ordered
from shardio.errors import SettingsError
from shardio.importers import objects
from shardio.importers.archive_index import ArchiveIndex
from shardio.importers.archives import SCAN_THREAD_COUNT, CorruptArchiveError, scan_archive
from shardio.importers.discovery import DetectedInput, detect_named_format, discover_inputs
from shardio.importers.fields import normalize_field_names
from shardio.importers.file_names import expand_braces, get_extension, restore_braces
from shardio.importers.formats import directory, espnet, shardio_shards, tars, wenet
from shardio.importers.globs import expand_glob
from shardio.importers.input_path import InputPath
from shardio.importers.options import FormatName, ImportOptions
from shardio.importers.record import Problem, Record, Records
from shardio.importers.registry import IMPORTERS
from shardio.importers.splits import SplitSelector, find_split_names, parse_split_name
from shardio.redaction import redact_credentials
from shardio.storage.resolver import StoreResolver
from shardio.validation import raise_invalid_value

_BRACE_LIST_PATTERN = re.compile(r"(?<=[{,])[^{},]+(?=[^{}]*\})")
_FILTERABLE_FORMATS = {
    FormatName.ARROW,
    FormatName.FOLDER,
    FormatName.PARQUET,
    FormatName.SHARD_LIST,
    FormatName.TAR,
    FormatName.WEBDATASET,
}
"""The formats whose files have members or columns that `include` and `exclude` can select."""


def read_sources(
    sources: Sequence[str],
    options: ImportOptions,
    resolver: StoreResolver,
    scratch_directory: Path,
    on_read: Callable[[str], None] = lambda url: None,
    is_random_access: bool = False,
) -> Records:
    """Detect the format of each source, and return a lazy iterator over the records of all, in order.

    Args:
        sources: Paths, URLs, globs, brace patterns or ESPnet triples. `-` is standard input.
        options: The import options.
        resolver: Maps URLs to stores.
        scratch_directory: Where compressed tars, zips and standard input are unpacked. Records can refer to its files.
        on_read: Called with the URL of each manifest or tar that is read, and of each directory that is listed, which
            ends in `/`. It can be called more than once for a URL, and from several threads.
        is_random_access: Whether the records will be used out of order. If so, Parquet audio is unpacked too.

    Raises:
        MissingFileError: If a source does not exist. This call raises it, before any record is read.
        SettingsError: If a format cannot be detected, an option does not apply to the sources, or they mix training
            and evaluation splits. For splits in an archive or a column, iteration raises it.
    """
    format_names = (FormatName.ESPNET, *IMPORTERS)
    if options.format not in (None, *format_names):
        raise_invalid_value("format", options.format, f"one of {', '.join(format_names)}")
    if not sources:
        raise SettingsError("there are no sources. Pass at least one manifest, directory or tar", parameter="sources")

    arguments = [os.fspath(source) for source in sources]
    location = redact_credentials(arguments[0]) + (" with the other sources" if len(arguments) > 1 else "")
    # A pattern such as `{train,dev}.jsonl` is an explicit request for both splits.
    brace_items = [item for pattern in arguments for item in _BRACE_LIST_PATTERN.findall(restore_braces(pattern))]
    split_selector = SplitSelector(options.splits, filter(None, map(parse_split_name, brace_items)))

    def create_input_path(path: str) -> InputPath:
        input_path = InputPath.from_argument(path, options, resolver, scratch_directory)
        return replace(input_path, on_read=on_read, is_random_access=is_random_access, split_selector=split_selector)

    triples = [triple for triple in map(espnet.parse_triple, arguments) if triple]
    if triples or options.format == FormatName.ESPNET:
        if len(triples) < len(arguments):
            raise SettingsError("for ESPnet, every source must be a triple, such as wav.scp,speech,sound")
        records = espnet.read_records(
            [espnet.Triple(create_input_path(path), name, type_name) for path, name, type_name in triples]
        )
    else:
        patterns = [create_input_path(url) for pattern in arguments for url in expand_braces(pattern)]
        input_paths = _select_sources(location, [path for pattern in patterns for path in expand_glob(pattern)])
        with ThreadPool(SCAN_THREAD_COUNT, "detect") as pool:
            inputs = list(chain.from_iterable(map_ordered(pool, _detect_inputs, input_paths, SCAN_THREAD_COUNT)))
        if not inputs:
            split_selector.validate_selection(location)
        _validate_options_apply(options, input_paths, {format_name for format_name, _ in inputs})
        records = _read_inputs(inputs)
    return normalize_field_names(records, options, split_selector, location)


def read_object(
    name: str, samples: Iterable[Any], options: ImportOptions, resolver: StoreResolver, scratch_directory: Path
) -> Records:
    """Return a lazy iterator over the records of a Python object. Relative paths start at the working directory."""
    split_selector = SplitSelector(options.splits)
    input_path = InputPath(os.path.abspath(name), options, resolver, scratch_directory, split_selector=split_selector)
    return normalize_field_names(objects.read_records(input_path, samples), options, split_selector, name)


def _select_sources(location: str, sources: list[InputPath]) -> list[InputPath]:
    """Return the `sources` in the requested splits. They are checked together, because a shell expands globs."""
    selector = sources[0].split_selector
    source_urls = [source.redacted_url for source in sources]
    names = find_split_names(source_urls, includes_common_directory=False) if len(sources) > 1 else [None]
    if not any(names):
        return [replace(source, is_in_split=selector.match_source(source.redacted_url)) for source in sources]
    # A directory without a split in its name can contain splits, so it is selected from later.
    containers = [not name and source.is_directory for source, name in zip(sources, names, strict=True)]
    indices = [index for index, is_container in enumerate(containers) if not is_container]
    mask = selector.select_paths(location, [source_urls[i] for i in indices], [names[i] for i in indices])
    selected_indices = set(compress(indices, mask))
    return [
        replace(source, is_in_split=bool(names[index]))
        for index, source in enumerate(sources)
        if containers[index] or index in selected_indices
    ]


def _detect_inputs(input_path: InputPath) -> list[DetectedInput]:
    """Return the inputs that one source stands for. A directory without manifests is read as audio files."""
    if input_path.is_directory:
        inputs = discover_inputs(input_path)
        return [(FormatName.FOLDER, input_path)] if inputs is None else inputs
    return [(detect_named_format(input_path), input_path)]


def _validate_options_apply(options: ImportOptions, input_paths: Sequence[InputPath], format_names: set[str]) -> None:
    """Raise if an option would be silently ignored for sources of `format_names`."""
    is_filterable = format_names & _FILTERABLE_FORMATS or any(path.is_directory for path in input_paths)
    if (options.include or options.exclude) and not is_filterable:
        raise SettingsError("--include and --exclude select files in a directory or an archive, not rows of a manifest")
    if options.key_file and format_names != {FormatName.KALDI}:
        raise SettingsError("--key-file applies only to Kaldi directories and ESPnet triples", parameter="key_file")


def _read_inputs(inputs: list[DetectedInput]) -> Records:
    """Pass each run of consecutive inputs of one format to its importer."""
    groups = groupby(_add_key_prefixes(inputs), itemgetter(0))
    # Unlike `yield from`, `chain` adds no Python frame per record.
    return chain.from_iterable(
        _read_format(format_name, [input_path for _, input_path in group]) for format_name, group in groups
    )


def _read_format(format_name: str, input_paths: list[InputPath]) -> Records:
    if read := IMPORTERS[format_name].read:
        return read(input_paths)
    if format_name == FormatName.SHARD_LIST:
        return _read_archives(wenet.read_shard_lists(input_paths))
    return _read_archives(input_paths)


def _add_key_prefixes(inputs: list[DetectedInput]) -> Iterator[DetectedInput]:
    """Extend each `key_prefix` with the input's directory, relative to the common ancestor of all `inputs`.

    Otherwise the same relative path in two directories would give two samples the same key.
    """
    base_paths = []
    for format_name, input_path in inputs:
        is_audio_directory = format_name in (FormatName.FOLDER, FormatName.PUBLIC_CORPUS) and input_path.is_directory
        base_directory = input_path if is_audio_directory else input_path.parent
        base_paths.append(os.path.normpath(base_directory.redacted_url).lstrip("/"))
    common_path = os.path.commonpath(base_paths or [""])
    for (format_name, input_path), base_path in zip(inputs, base_paths, strict=True):
        relative_path = base_path.removeprefix(common_path).lstrip("/")
        uses_audio_root = format_name != FormatName.FOLDER and input_path.options.audio_root
        if relative_path and not uses_audio_root:
            input_path = replace(input_path, key_prefix=f"{input_path.key_prefix}{relative_path}/")
        yield format_name, input_path


def _read_archives(archive_paths: Sequence[InputPath]) -> Records:
    """Scan archives concurrently, and yield their records in order."""
    first_keys: dict[str, str] = {}
    with ThreadPool(SCAN_THREAD_COUNT, "scan") as pool:
        results = map_ordered(pool, _read_archive, archive_paths, SCAN_THREAD_COUNT)
        for archive_path, records in zip(archive_paths, results, strict=True):
            if isinstance(records, list):
                yield from tars.disambiguate_keys(archive_path, records, first_keys)
            else:
                yield from records


def _read_archive(archive_path: InputPath) -> Records | list[Record | Problem]:
    """Read an archive as a directory of manifests, as a directory of audio files, or as a shard of samples.

    Only the records of a shard are returned as a list, because their keys can collide with those of other shards.
    """
    url = archive_path.redacted_url
    requested_format = archive_path.options.format
    try:
        members = scan_archive(archive_path)
    except CorruptArchiveError as error:
        return [Problem(url, 0, None, error.reason)]
    root = replace(archive_path, url=url, archive=ArchiveIndex(url, members, archive_path.archive))
    is_shard = requested_format in (FormatName.WEBDATASET, FormatName.SHARE_GPT_WEBDATASET)
    if not is_shard and (inputs := discover_inputs(root)) is not None:
        return _read_inputs(inputs)
    if requested_format == FormatName.FOLDER or get_extension(archive_path.name) == "zip":
        return directory.read_records(root)
    records = list(tars.read_records(archive_path, members))
    return shardio_shards.apply_corpus_index(archive_path, records) if tars.is_shardio_shard(members) else records
