"""Automatic indexing: a source that is not a corpus is indexed into the node's cache when a `Dataset` opens it.

The importers and the packer are imported only on a cache miss, so that opening a corpus does not wait for them.
"""

import inspect
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Literal, NoReturn

import shardio
from shardio.errors import BadSampleError, MissingFileError, SettingsError, StorageError
from shardio.format import layout
from shardio.format.layout import BAD_SAMPLES_FILE
from shardio.importers.options import ImportOptions
from shardio.importers.registry import IMPORTERS
from shardio.packing.index_cache import IndexCache, InputTracker, list_source_directory, read_input_versions
from shardio.packing.progress import ProgressCallback, show_progress
from shardio.packing.report import format_missing_file_hint, format_problems, format_remedy
from shardio.redaction import redact_credentials
from shardio.storage import StorageOptions, open_store, urls
from shardio.storage.options import RemoteOptions
from shardio.storage.ranges import compute_checksum
from shardio.storage.resolver import StoreResolver

# Larger sources would leave a job's GPUs idle for too long, again on each node.
MAX_INDEXED_BYTES = 20 * 10**9
MAX_PACKED_BYTES = 2 * 10**9
MAX_SAMPLES = 500_000
MAX_REMOTE_FILES = 10_000

# The second alternative matches an ESPnet triple, `path,name,type`.
_SOURCE_FILE_PATTERN = re.compile(
    r"\.(tar|t[gbx]z|zip|gz|bz2|xz|zst|jsonl?|[ct]sv|scp|list|txt|parquet|arrow|stm)$|,\w+,\w+$", re.IGNORECASE
)
_NOT_INDEXABLE_PATTERN = re.compile(r"\.(tar\.\w+|t[gbx]z|zip|parquet)$", re.IGNORECASE)
_SHARD_FIRST_MEMBER_PATTERN = re.compile(rb"\d{6}-00000\.")

_Subcommand = Literal["index", "pack"]


def resolve_corpus_urls(
    paths: Sequence[str],
    options: ImportOptions | None,
    storage_options: StorageOptions | None,
    remote: RemoteOptions,
    probe_stores: bool = True,
) -> list[str]:
    """Return `paths` with each run of consecutive sources replaced by its cached corpus, which is built if necessary.

    Args:
        paths: Paths or URLs of corpora and sources, with braces already expanded.
        options: How to read the sources.
        storage_options: Keywords for the fsspec file system.
        remote: Timeouts, retries and the cache directory.
        probe_stores: Whether to spend one request on each remote directory to detect a source. If False, remote
            directories are assumed to be corpora.

    Raises:
        SettingsError: The sources exceed a limit of automatic indexing.
        BadSampleError: A source has bad rows.
        StorageError: The cache directory is not writable.
    """
    resolver = StoreResolver("", storage_options, remote)

    def is_remote_source_directory(url: str) -> bool:
        try:
            open_store(url, storage_options, remote).read_file(layout.MANIFEST_FILE)
        except MissingFileError:
            return _has_source_files(url, resolver)
        return False

    def is_source(path: str) -> bool:
        if urls.get_scheme(path):
            return _has_source_file_name(path) or (probe_stores and is_remote_source_directory(path))
        absolute_path = urls.to_absolute(path)
        if os.path.isdir(absolute_path):
            has_manifest = os.path.lexists(os.path.join(absolute_path, layout.MANIFEST_FILE))
            return not has_manifest and _has_source_files(absolute_path, resolver)
        return os.path.isfile(absolute_path) or _has_source_file_name(path)

    corpus_urls: list[str] = []
    for is_source_group, group in groupby(paths, is_source):
        if is_source_group:
            indexer = _AutoIndexer(list(group), options or ImportOptions(), storage_options, remote)
            corpus_urls.append(str(indexer.find_or_build_corpus()))
        else:
            corpus_urls += group
    return corpus_urls


def compute_cache_key(sources: Sequence[str], options: ImportOptions, working_directory: str | None) -> str:
    """Return the name under which the index of `sources` is cached. Another release can index them differently."""
    absolute_sources = list(map(urls.to_absolute, sources))
    identity = [shardio.__version__, _read_custom_importer_code(), absolute_sources, asdict(options), working_directory]
    return compute_checksum(json.dumps(identity).encode())


def _read_custom_importer_code() -> list[str]:
    """Return the source of each module that has added to `IMPORTERS`."""
    functions = [function for importer in IMPORTERS.values() for function in (importer.detect, importer.read)]
    modules = {inspect.getmodule(function) for function in functions}
    sources = []
    for module in modules:
        if module and module.__name__.partition(".")[0] != "shardio":
            with suppress(OSError, TypeError):  # A notebook has no source file.
                sources.append(inspect.getsource(module))
    return sorted(sources)


@dataclass(frozen=True, repr=False)
class _AutoIndexer:
    """Finds or builds the cached corpus of `sources`."""

    sources: list[str]
    options: ImportOptions
    storage_options: StorageOptions | None
    remote: RemoteOptions

    @property
    def _display_name(self) -> str:
        first, *others = _collapse_brace_range([redact_credentials(source) for source in self.sources])
        return f"{first} and {len(others):,} more" if others else first

    def find_or_build_corpus(self) -> Path:
        """Return an up-to-date cache entry. On a miss, one process builds it while the node's other processes wait."""
        # Options may contain relative paths.
        working_directory = None if self.options == ImportOptions() else os.getcwd()
        cache_key = compute_cache_key(self.sources, self.options, working_directory)
        is_up_to_date = cache(self._is_up_to_date)  # Validate each entry once, not again after taking the lock.
        try:
            index_cache = IndexCache(self.remote.cache_root, cache_key)
            if entry := index_cache.find_entry(is_up_to_date):
                return entry
            report_wait = partial(print, f"Waiting for the index of {self._display_name}", file=sys.stderr)
            with index_cache.lock_build(on_wait=report_wait):
                if entry := index_cache.find_entry(is_up_to_date):
                    return entry
                input_versions = self._build_corpus(index_cache.prepare_build_directory())
                return index_cache.commit_entry(input_versions)
        except OSError as error:
            raise StorageError(
                f"cannot cache its index in {self.remote.cache_root}: {error}. "
                "Set SHARDIO_CACHE_DIR to a writable directory",
                url=self._display_name,
            ) from None

    def _is_up_to_date(self, input_versions: bytes) -> bool:
        with suppress(ValueError, StorageError, BadSampleError):
            stored_versions = json.loads(input_versions)
            resolver = StoreResolver("", self.storage_options, self.remote)
            return bool(read_input_versions(list(stored_versions), resolver) == stored_versions)
        return False

    def _build_corpus(self, directory: Path) -> bytes:
        """Index the sources into `directory`, or pack them if they cannot be indexed. Return the input versions."""
        from shardio.packing.scan import NotIndexableError

        if not any(_NOT_INDEXABLE_PATTERN.search(redact_credentials(source)) for source in self.sources):
            with suppress(NotIndexableError):
                return self._run_subcommand("index", directory)
        return self._run_subcommand("pack", directory)

    def _run_subcommand(self, subcommand: _Subcommand, directory: Path) -> bytes:
        """Do the work of `shardio index` or `shardio pack` within the limits, and return the input versions."""
        from shardio.packing.pack import PackSettings, run_pack

        tracker = InputTracker(self.storage_options, self.remote, partial(self._validate_totals, subcommand))
        tracker.record_source_files(self.sources)
        if not (self.options.include or self.options.exclude):
            # Reject a large directory of tars before any of them is scanned.
            self._validate_totals(subcommand, sum(map(self._sum_tar_sizes, self.sources)), 0)

        print(f"{subcommand.title()}ing {self._display_name}, once, into {directory.parent}", file=sys.stderr)
        with show_progress("rows") as on_progress:
            result = run_pack(
                self.sources,
                str(directory),
                PackSettings(import_options=self.options, in_place=subcommand == "index"),
                on_progress=self._add_sample_limit(subcommand, on_progress),
                resolver=tracker,
                on_read=tracker.record_version,
                use_processes=False,  # The tracker must see every file access.
                keep_checkpoints=True,
            )
        tracker.validate_limits()  # An importer may have caught the limit error and reported it as a bad row.
        if result.problems:
            skip_command = f"--skip-bad to the equivalent command:\n  {self._format_command(subcommand)} --skip-bad"
            raise BadSampleError(
                f"{self._display_name}: {format_problems(result.problems, str(directory / BAD_SAMPLES_FILE))}\n"
                f"{format_missing_file_hint(result.problems, 'ImportOptions(audio_root=...)')}"
                f"{format_remedy(result.problems, 'ImportOptions(key_field=...)', skip_command)}"
            )
        return json.dumps(tracker.versions, sort_keys=True).encode()

    def _sum_tar_sizes(self, source: str) -> int:
        """Return the total size of the tars in the directory `source`, or 0 if it is not a directory."""
        if _has_source_file_name(source):
            return 0
        try:
            file_sizes = open_store(source, self.storage_options, self.remote).list_file_sizes()
        except StorageError:
            return 0
        return sum(size for name, size in file_sizes.items() if name.endswith(".tar"))

    def _validate_totals(self, subcommand: _Subcommand, total_bytes: int, remote_file_count: int) -> None:
        max_bytes = MAX_INDEXED_BYTES if subcommand == "index" else MAX_PACKED_BYTES
        if total_bytes > max_bytes:
            self._raise_limit_error(subcommand, f"{max_bytes / 1e9:g} GB")
        if remote_file_count > MAX_REMOTE_FILES:
            self._raise_limit_error(subcommand, f"{MAX_REMOTE_FILES:,} remote files")

    def _add_sample_limit(self, subcommand: _Subcommand, on_progress: ProgressCallback) -> ProgressCallback:
        """Wrap `on_progress` so that it raises as soon as the scan has read more than `MAX_SAMPLES` rows."""
        scanned_count = 0

        def count_rows(stage: str, total: int | None, increment: int) -> None:
            nonlocal scanned_count
            if total is None:  # Only the scan has no total.
                scanned_count += increment
                if scanned_count > MAX_SAMPLES:
                    self._raise_limit_error(subcommand, f"{MAX_SAMPLES:,} samples")
            on_progress(stage, total, increment)

        return count_rows

    def _raise_limit_error(self, subcommand: _Subcommand, limit: str) -> NoReturn:
        raise SettingsError(
            f"{self._display_name}: the source exceeds the limit for automatic {subcommand}ing, {limit}. "
            f"Run this command once, and pass its DEST to Dataset:\n  {self._format_command(subcommand)}"
        )

    def _format_command(self, subcommand: _Subcommand) -> str:
        """Return the equivalent shell command, without credentials."""
        arguments = ["shardio", subcommand, *_collapse_brace_range(self.sources), "DEST"]
        for name, value in asdict(self.options).items():
            flag = "--" + name.replace("_fields", "_field").replace("splits", "split").replace("_", "-")
            if value is True:
                arguments.append(flag)
            elif isinstance(value, str):
                arguments += [flag, value]
            elif value:
                for item in value:
                    arguments += [flag, item]
        return shlex.join(map(redact_credentials, arguments))


def _has_source_file_name(url: str) -> bool:
    return bool(_SOURCE_FILE_PATTERN.search(redact_credentials(url)))


def _has_source_files(directory: str, resolver: StoreResolver) -> bool:
    """Return whether a directory without a manifest contains data to import.

    An empty directory and an incomplete corpus do not: opening them as a corpus gives the more useful error.
    """
    try:
        names = list_source_directory(directory, resolver)
    except StorageError:
        return False
    tar_name = next(filter(layout.TAR_PATTERN.fullmatch, names), None)
    if tar_name and _SHARD_FIRST_MEMBER_PATTERN.match(resolver.read_bytes(urls.join(directory, tar_name), 0, 16)):
        return False
    corpus_subdirectories = {f"{layout.TRANSACTION_DIRECTORY}/", f"{layout.INDEX_DIRECTORY}/"}
    return bool(names) and corpus_subdirectories.isdisjoint(names)


def _collapse_brace_range(paths: list[str]) -> list[str]:
    """Return one pattern with a range such as `{000..099}` if it expands to exactly `paths`, and otherwise `paths`."""
    first_tokens = re.split(r"(\d+)", paths[0])
    last_tokens = re.split(r"(\d+)", paths[-1])
    pattern = ""
    for first, last in zip(first_tokens, last_tokens, strict=False):
        pattern += first if first == last else f"{{{first}..{last}}}"
    with suppress(SettingsError):
        if urls.expand_braces(pattern) == paths:
            return [pattern]
    return paths
