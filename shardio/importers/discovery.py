"""Detect the format of a file, and discover the manifests or shards in a directory or an archive."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from shardio.errors import SettingsError, ShardioError
from shardio.format import layout
from shardio.importers.archives import is_archive
from shardio.importers.file_names import (
    ARCHIVE_PATTERN,
    compile_patterns,
    create_path_filter,
    get_extension,
    is_audio,
    split_at_first_dot,
    strip_extension,
)
from shardio.importers.formats import public_corpora, segment_lists
from shardio.importers.input_path import InputPath
from shardio.importers.options import FormatName
from shardio.importers.parsers.json_rows import is_json, is_single_object
from shardio.importers.registry import IMPORTERS, PRIORITIES
from shardio.importers.splits import find_split_names

_MANIFEST_PATTERN = re.compile(r"\.(jsonl?|csv|tsv|scp|list|trans\.txt|parquet|arrow|stm)(\.gz)?$", re.IGNORECASE)
_TABLE_PATTERN = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)
_SHARD_NAME_PATTERN = re.compile(r"(?P<prefix>.*\D|)(?P<index>\d+)-of-(?P<count>\d+)[^/]*\.(parquet|arrow|tar|tar\.gz)")
_TOKEN_PATTERN = re.compile(r'[^\s,;|:"/\\]+')
_MAX_LISTED_CORPORA = 20

_FORMATS_WITH_TARS = (FormatName.LHOTSE_SHAR, FormatName.NEMO_TARRED)
"""Their importers read the tars that belong to a manifest, so those are not inputs of their own."""
_TAR_FORMATS = (FormatName.TAR, FormatName.WEBDATASET, FormatName.SHARE_GPT_WEBDATASET)
_FORMATS_WITH_EMBEDDED_AUDIO = {FormatName.TAR, FormatName.PARQUET, FormatName.ARROW}

DetectedInput = tuple[str, InputPath]
"""A format name, and an input of that format."""


def detect_named_format(input_path: InputPath) -> str:
    """Return the format of a file that the user passed as a source.

    Raises:
        SettingsError: If the format is unknown or ambiguous.
        ShardioError: If the file is empty.
    """
    requested_format = input_path.options.format
    if requested_format:
        if requested_format not in _FORMATS_WITH_TARS and is_archive(input_path):
            return FormatName.TAR  # The requested format applies to the archive's content.
        return requested_format
    if format_name := _detect_format(input_path):
        return format_name
    if not input_path.head.strip():
        raise ShardioError(f"{input_path.redacted_url} is empty")
    # These two importers give the most specific errors for a malformed JSON file or table.
    if is_json(input_path):
        return FormatName.NEMO
    if _TABLE_PATTERN.search(input_path.name):
        return FormatName.CSV
    raise SettingsError(
        f"{input_path.redacted_url}: the format cannot be detected. A text file must be UTF-8. "
        f"Pass --format with one of {', '.join(IMPORTERS)}",
        parameter="format",
    )


def detect_discovered_format(input_path: InputPath) -> str | None:
    """Return the format of a file that was discovered in a directory, or None if the file is to be ignored."""
    requested_format = input_path.options.format
    if not requested_format:
        return _detect_format(input_path)
    if ARCHIVE_PATTERN.search(input_path.name) and requested_format not in _FORMATS_WITH_TARS:
        return FormatName.TAR if requested_format in _TAR_FORMATS else None
    return requested_format if IMPORTERS[requested_format].detect(input_path) else None


def _detect_format(input_path: InputPath) -> str | None:
    """Return the format of the highest-priority importer that detects `input_path`."""
    for priority in PRIORITIES:
        matches = [
            name
            for name, importer in IMPORTERS.items()
            if importer.priority == priority and importer.detect(input_path)
        ]
        if len(matches) > 1:
            raise SettingsError(
                f"{input_path.redacted_url} may be {' or '.join(matches)}. Select one with --format", parameter="format"
            )
        if matches:
            return matches[0]
    return None


def discover_inputs(directory: InputPath) -> list[DetectedInput] | None:
    """Return the manifests or shards of the requested splits under `directory`, or None if it has none of any split.

    Raises:
        SettingsError: If they belong to several corpora, a numbered shard is missing, or a manifest has an unknown
            format.
    """
    options = directory.options
    if options.format == FormatName.FOLDER:
        return None
    paths = list(directory.walk_files())
    candidates = _find_candidates(directory, paths)
    if _is_public_corpus(directory, candidates, paths):
        return [(FormatName.PUBLIC_CORPUS, directory)]
    formats_by_path = {}
    for path in candidates:
        if format_name := detect_discovered_format(directory / path):
            formats_by_path[path] = format_name

    if not formats_by_path:
        if not options.format:
            _validate_no_unknown_manifest(directory, candidates, paths)
        elif not (directory.archive and options.format == FormatName.TAR):
            raise SettingsError(
                f"{directory.redacted_url}: no {options.format} manifest was detected. Pass the file as the source"
            )
        return None

    formats_by_path = _select_inputs(directory, formats_by_path)
    splits_by_path = _find_splits(directory, formats_by_path)
    if not options.include and not options.splits:
        _validate_no_missing_shard(directory, formats_by_path, paths)
    selected_paths = directory.select_splits(list(splits_by_path), list(splits_by_path.values()))
    formats_by_path = {path: formats_by_path[path] for path in selected_paths}
    if not options.include and options.splits:  # Only the requested splits have to be complete.
        _validate_no_missing_shard(directory, formats_by_path, paths)
    _validate_single_corpus(directory, formats_by_path, paths, bool(options.splits) and any(splits_by_path.values()))
    # `include` has selected the inputs. It must not also filter the members of those that are archives.
    directory = replace(directory, options=replace(options, include=()))
    split_directory = replace(directory, is_in_split=True)
    return [
        (format_name, (split_directory if splits_by_path[path] else directory) / path)
        for path, format_name in formats_by_path.items()
    ]


def _is_public_corpus(directory: InputPath, candidates: Sequence[str], paths: Sequence[str]) -> bool:
    """Return whether to read `directory` by its known layout. A manifest that was added to it takes precedence."""
    if directory.options.format:
        return directory.options.format == FormatName.PUBLIC_CORPUS
    if not public_corpora.matches_directory(directory, paths):
        return False
    top_level_formats = {_detect_format(directory / path) for path in candidates if "/" not in path}
    return top_level_formats <= {None, FormatName.TAR}


def _find_splits(directory: InputPath, formats_by_path: dict[str, str]) -> dict[str, str | None]:
    detected_names = find_split_names(list(formats_by_path))
    return {
        path: name or IMPORTERS[format_name].get_split(directory / path)
        for (path, format_name), name in zip(formats_by_path.items(), detected_names, strict=True)
    }


def _find_candidates(directory: InputPath, paths: Sequence[str]) -> list[str]:
    """Return those of `paths` that could be manifests or shards."""
    if layout.MANIFEST_FILE in paths:
        raise SettingsError(
            f"{directory.redacted_url} is a shardio corpus. Pass it as a source of its own, outside any archive"
        )
    corpus_prefixes = _find_corpus_prefixes(paths)  # The output directory can be inside the source directory.
    sample_keys = {split_at_first_dot(path)[0] for path in paths if is_audio(path) or get_extension(path) == "npy"}
    is_excluded = compile_patterns(directory.options.exclude)

    def is_json_sidecar(path: str) -> bool:
        if get_extension(path) != "json":
            return False
        key, _ = split_at_first_dot(path)
        if key in sample_keys or not directory.archive:
            return key in sample_keys
        return is_single_object(directory / path) and not segment_lists.is_gigaspeech(directory / path)

    return [
        path
        for path in paths
        if (_MANIFEST_PATTERN.search(path) or ARCHIVE_PATTERN.search(path))
        and not (is_excluded(path) or path.startswith(corpus_prefixes) or is_json_sidecar(path))
    ]


def _find_corpus_prefixes(paths: Sequence[str]) -> tuple[str, ...]:
    """Return the subdirectories that are finished or unfinished shardio corpora, each with a trailing `/`."""
    prefixes: list[str] = []
    for marker in (layout.MANIFEST_FILE, layout.TRANSACTION_MARKER_FILE):
        suffix = f"/{marker}"
        prefixes.extend(path.removesuffix(marker) for path in paths if path.endswith(suffix))
    return tuple(prefixes)


def _select_inputs(directory: InputPath, formats_by_path: dict[str, str]) -> dict[str, str]:
    """Apply `include` and `exclude`, and drop the inputs that are derived from others, as Kaldi's `split4/` is."""
    is_selected = create_path_filter(directory.options)
    selected = {path: format_name for path, format_name in formats_by_path.items() if is_selected(path)}
    if not selected:
        raise SettingsError(
            f"{directory.redacted_url}: --include selects among its manifests, and matches none. "
            "To ignore the manifests and select among the audio files, pass --format folder",
            parameter="include",
        )
    if not directory.options.include:
        originals = {
            path: name for path, name in selected.items() if not IMPORTERS[name].is_redundant(directory / path)
        }
        selected = originals or selected
    kaldi_directories = {posixpath.dirname(path) for path, name in selected.items() if name == FormatName.KALDI}
    return {
        path: format_name
        for path, format_name in selected.items()
        if not any(_is_in_subdirectory(path, kaldi_directory) for kaldi_directory in kaldi_directories)
    }


def _is_in_subdirectory(path: str, directory: str) -> bool:
    prefix = posixpath.join(directory, "")
    return path.startswith(prefix) and "/" in path[len(prefix) :]


def _validate_single_corpus(
    directory: InputPath, formats_by_path: dict[str, str], paths: Sequence[str], are_requested_splits: bool
) -> None:
    """Raise if the inputs belong to several corpora, or if reading them would ignore standalone audio files."""
    descriptions_by_corpus: dict[tuple[str, str], str] = {}
    for path, format_name in formats_by_path.items():
        corpus_id = "" if are_requested_splits else IMPORTERS[format_name].get_corpus_id(directory / path)
        descriptions_by_corpus.setdefault((format_name, corpus_id), f"{path} ({format_name})")
    descriptions = list(descriptions_by_corpus.values())

    if (
        formats_by_path
        and not directory.options.format
        and set(formats_by_path.values()) <= _FORMATS_WITH_EMBEDDED_AUDIO
    ):
        is_selected = create_path_filter(directory.options)
        if any(is_audio(path) and is_selected(path) for path in paths):
            descriptions.append(f"audio files ({FormatName.FOLDER})")

    if len(descriptions) > 1:
        summary = ", ".join(sorted(descriptions)[:_MAX_LISTED_CORPORA])
        if len(descriptions) > _MAX_LISTED_CORPORA:
            summary += ", ..."
        raise SettingsError(
            f"{directory.redacted_url} contains {summary}. Pass the files to read, or --format, or --include"
        )


def _validate_no_missing_shard(directory: InputPath, formats_by_path: dict[str, str], paths: Sequence[str]) -> None:
    """Raise if there are fewer shards than a name such as `train-00002-of-00009.parquet` declares."""
    matches = [_SHARD_NAME_PATTERN.fullmatch(path) for path in paths if "-of-" in path]
    shards = [match for match in matches if match]
    indices_by_series = defaultdict(set)
    for shard in shards:
        indices_by_series[shard["prefix"], shard["count"]].add(shard["index"])
    for shard in shards:
        path = shard.string
        actual_count = len(indices_by_series[shard["prefix"], shard["count"]])
        expected_count = int(shard["count"])
        if path in formats_by_path and actual_count < expected_count:
            raise SettingsError(
                f"{directory.redacted_url} has only {actual_count} of the {expected_count} files like {path}. "
                "To import the incomplete set, pass --include '*'"
            )


def _validate_no_unknown_manifest(directory: InputPath, candidates: Sequence[str], paths: Sequence[str]) -> None:
    """Raise if a candidate of unknown format names an audio file in `paths`, because ignoring it would lose data."""
    if not candidates:
        return
    audio_names = {posixpath.basename(path) for path in paths if is_audio(path)}
    audio_names |= {strip_extension(name) for name in audio_names}
    for path in candidates:
        candidate = directory / path
        tokens = _TOKEN_PATTERN.findall(candidate.head)
        if any(token in audio_names and not token.isdecimal() for token in tokens):
            raise SettingsError(
                f"{candidate.redacted_url} refers to audio in this directory, but its format cannot be detected. "
                "Pass it as the source, with --audio-field if necessary, or pass --format folder to ignore it"
            )
