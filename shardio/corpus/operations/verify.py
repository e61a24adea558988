"""`verify`: check every byte of a corpus, and report all corruption in one pass."""

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import ThreadPool, get_cpu_count, map_ordered
from shardio.corpus.concat_index import expand_urls
from shardio.corpus.index import get_rows_range
from shardio.corpus.scan import Corruption, compute_file_checksum, find_sample_corruption, scan_shard
from shardio.errors import CorruptDataError, CorruptIndexError, MissingFileError, SettingsError
from shardio.format import layout
from shardio.format.manifest import Manifest
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import Row
from shardio.format.schema import parse_rows
from shardio.format.shard_index import SidecarFile
from shardio.format.tables import SIDECAR_DTYPE, parse_table, select_sidecars
from shardio.storage import StorageOptions, open_store
from shardio.storage.ranges import ByteRange, group_by_request
from shardio.storage.resolver import StoreResolver
from shardio.storage.store import Store
from shardio.validation import PositiveInt, validate_value

_MISSING_FILE_CAUSE = "the file is missing"


@dataclass(frozen=True, slots=True)
class VerificationReport:
    """The result of `verify`.

    Attributes:
        corruptions: Each corrupt or missing file or sample, with its `url`, `key` and `cause`.
    """

    corruptions: list[Corruption]

    @property
    def ok(self) -> bool:
        """Whether no corruption was detected."""
        return not self.corruptions

    def to_json(self) -> dict[str, Any]:
        """Return the object that `shardio verify --json` prints."""
        return {"ok": self.ok, "damage": [corruption.to_json() for corruption in self.corruptions]}


def verify(
    corpus: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    jobs: int | None = None,
    storage_options: StorageOptions | None = None,
    on_progress: Callable[[str, int | None, int], None] | None = None,
) -> VerificationReport:
    """Check every byte of a corpus against its checksums, including sidecars and indexed external files.

    Files are read from their store, never from the cache. Corruption is reported in the result, not raised.

    Args:
        corpus: A path, a URL, a brace pattern such as `"part-{0..3}"`, or a list of these.
        jobs: The number of shards to check concurrently. The default is the number of available CPUs.
        storage_options: Keyword arguments for the fsspec file system.
        on_progress: Called with the name of a stage, its shard count, and the number of shards checked since the
            previous call. Each corpus is one stage.

    Returns:
        A report that lists all corruption.

    Raises:
        SettingsError: `jobs` is invalid, or `corpus` is an empty list.
        CorpusError: A corpus has no manifest, or has a newer format version.
        StorageError: A read failed for a reason other than a missing file.

    Example:
        for corruption in shardio.verify("s3://bucket/corpus").corruptions:
            print(corruption.url, corruption.key, corruption.cause)
    """
    thread_count = validate_value("jobs", jobs, PositiveInt | None) or get_cpu_count()
    stores = [open_store(url, storage_options) for url in expand_urls(corpus)]
    if not stores:
        raise SettingsError(f"corpus must contain at least one path or URL, got {corpus!r}", parameter="corpus")
    on_progress = on_progress or (lambda *_: None)
    corruptions: list[Corruption] = []
    for store in stores:
        corruptions += verify_store(store, thread_count, partial(on_progress, f"Verifying {store}"), storage_options)
    return VerificationReport(corruptions)


def verify_store(
    store: Store,
    jobs: int,
    on_progress: Callable[[int, int], None] = lambda *_: None,
    storage_options: StorageOptions | None = None,
) -> Iterator[Corruption]:
    """Yield the corruptions of the corpus in `store`: those of the manifest and tables, then those of each shard."""
    tables = yield from _verify_tables(store)
    tasks = []
    unindexed_names: list[str] = []  # These tars can still be checked against the checksums that they contain.
    if "shards" not in tables:
        unindexed_names += filter(layout.TAR_PATTERN.fullmatch, store.list_file_sizes())
    if "shards" not in tables or "sidecars" not in tables:
        unindexed_names += filter(layout.SIDECAR_PATTERN.fullmatch, store.list_file_sizes(layout.SIDECAR_DIRECTORY))
    resolver = StoreResolver("", storage_options)
    for shard_index, shard_entry in enumerate(tables.get("shards", ())):
        sidecars = select_sidecars(tables["sidecars"], shard_index) if "sidecars" in tables else []
        tasks.append(partial(_verify_shard, store, resolver, shard_entry, sidecars))
    tasks += [partial(_verify_unindexed_tar, store, name) for name in sorted(unindexed_names)]
    with ThreadPool(jobs, "verify") as pool:
        for corruptions in map_ordered(pool, lambda task: list(task()), tasks, 2 * jobs):
            yield from corruptions
            on_progress(len(tasks), 1)


def _verify_tables(store: Store) -> Generator[Corruption, None, dict[str, NDArray[Any]]]:
    """Yield the corruptions of the manifest and the files that it lists. Return the intact tables of files."""
    try:
        manifest = Manifest.read(store)
    except CorruptIndexError:
        yield Corruption(store.get_url(layout.MANIFEST_FILE), None, "the manifest is corrupt")
        return {}
    tables = {} if "sidecars" in manifest.tables else {"sidecars": np.empty(0, SIDECAR_DTYPE)}
    # The shard table is read first, because the page table is validated against it.
    for name in dict.fromkeys(["shards", *manifest.tables]):
        parse = partial(parse_table, name, manifest=manifest, shards=tables.get("shards"))
        table = _read_index_file(manifest.get_table_range(store, name), parse)
        if isinstance(table, Corruption):
            yield table
        elif name in ("shards", "sidecars"):
            tables[name] = table
    for file in manifest.derived_files:
        file_range = ByteRange(store, file["file"], 0, file["size"], file["xxh3"])
        if corruption := _read_index_file(file_range, parse=lambda data: None):
            yield corruption
    return tables


def _verify_shard(
    store: Store, resolver: StoreResolver, shard_entry: Any, sidecars: list[SidecarFile]
) -> Iterator[Corruption]:
    rows_range = get_rows_range(store, shard_entry)
    if tar_name := shard_entry["tar"].decode():
        # Only the checksum of the rows is needed, unless a tar is corrupt and its samples must be identified.
        if corruption := _read_index_file(rows_range, parse=lambda data: None):
            yield corruption
        yield from _verify_tar(tar_name, shard_entry["xxh3"].decode(), rows_range, is_sidecar=False)
    else:
        yield from _verify_external_shard(resolver, rows_range)
    for sidecar in sidecars:
        yield from _verify_tar(sidecar.name, sidecar.checksum, rows_range, is_sidecar=True)


def _verify_tar(name: str, checksum: str, rows_range: ByteRange, is_sidecar: bool) -> Iterator[Corruption]:
    url = rows_range.store.get_url(name)
    try:
        with rows_range.store.open_file(name) as file:
            if compute_file_checksum(file) != checksum:
                corruptions = _locate_corruptions(file, url, rows_range, name if is_sidecar else None)
                cause = f"the {'sidecar' if is_sidecar else 'shard'} is corrupt outside its samples"
                yield from corruptions or [Corruption(url, None, cause)]
    except MissingFileError:
        yield Corruption(url, None, _MISSING_FILE_CAUSE)


def _locate_corruptions(file: IO[bytes], url: str, rows_range: ByteRange, sidecar_name: str | None) -> list[Corruption]:
    """Identify a tar's corrupt samples. Intact rows also identify those after a truncation or a corrupt header."""
    rows = _read_index_file(rows_range, partial(_parse_media_rows, sidecar_name=sidecar_name))
    if isinstance(rows, Corruption):
        return _scan_for_corruptions(file, url)
    return [Corruption(url, row["key"], cause) for row in rows if (cause := find_sample_corruption(file, row))]


def _verify_unindexed_tar(store: Store, tar_name: str) -> Iterator[Corruption]:
    with store.open_file(tar_name) as file:
        yield from _scan_for_corruptions(file, store.get_url(tar_name))


def _scan_for_corruptions(file: IO[bytes], url: str) -> list[Corruption]:
    return [result for result in scan_shard(file, url) if isinstance(result, Corruption)]


def _verify_external_shard(resolver: StoreResolver, rows_range: ByteRange) -> Iterator[Corruption]:
    rows = _read_index_file(rows_range, _parse_external_rows)
    if isinstance(rows, Corruption):
        yield rows
        return
    for url, keys_by_range in _group_ranges_by_file(resolver, rows).items():
        try:
            yield from _verify_external_file(url, keys_by_range)
        except MissingFileError:
            yield Corruption(url, None, _MISSING_FILE_CAUSE)


def _group_ranges_by_file(resolver: StoreResolver, rows: Iterable[Row]) -> dict[str, dict[ByteRange, list[str]]]:
    """Return, for each external file, the keys of the samples that reference each of its byte ranges."""
    ranges_by_file: dict[str, dict[ByteRange, list[str]]] = defaultdict(lambda: defaultdict(list))
    resolve_url = cache(resolver.resolve_url)
    for row in rows:
        for entry in row[MEDIA_KEY].values():
            store, name = resolve_url(entry["file"])
            byte_range = ByteRange(store, name, entry["offset"], entry["size"], entry["xxh3"])
            ranges_by_file[entry["file"]][byte_range].append(row["key"])
    return ranges_by_file


def _verify_external_file(url: str, keys_by_range: Mapping[ByteRange, list[str]]) -> Iterator[Corruption]:
    for request_ranges in group_by_request(sorted(keys_by_range, key=lambda byte_range: byte_range.offset)):
        first_range = request_ranges[0]
        start = first_range.offset
        data = first_range.store.read_range(first_range.name, start, request_ranges[-1].end - start)
        for byte_range in request_ranges:
            try:
                byte_range.verify_checksum(data[byte_range.offset - start : byte_range.end - start])
            except CorruptDataError as error:
                for key in keys_by_range[byte_range]:
                    yield Corruption(url, key, str(error))


def _read_index_file[T](file_range: ByteRange, parse: Callable[[bytes], T]) -> T | Corruption:
    """Return `parse` of a file's content, or a `Corruption` if it is missing, fails its checksum or is malformed."""
    url = file_range.store.get_url(file_range.name)
    try:
        data = file_range.store.read_file(file_range.name)
        file_range.verify_checksum(data)
        return parse(data)
    except MissingFileError:
        return Corruption(url, None, _MISSING_FILE_CAUSE)
    except CorruptDataError as error:
        return Corruption(url, None, f"the index {error}")


def _parse_media_rows(data: bytes, sidecar_name: str | None = None) -> list[Row]:
    """Return each row's key, and its entries in one sidecar or by default in none. The other fields may be large."""
    rows = []
    for line in data.splitlines(keepends=True):
        for row in parse_rows(line):
            entries = {name: entry for name, entry in row[MEDIA_KEY].items() if entry.get("sidecar") == sidecar_name}
            rows.append({"key": row["key"], MEDIA_KEY: entries})
    return rows


def _parse_external_rows(data: bytes) -> list[Row]:
    rows = _parse_media_rows(data)
    if not all("file" in entry for row in rows for entry in row[MEDIA_KEY].values()):
        raise CorruptDataError("has a media entry without a file, in a shard that has no tar")
    return rows
