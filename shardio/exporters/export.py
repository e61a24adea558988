"""`shardio.export`: write a corpus in another tool's format."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal

from shardio.concurrency import ThreadPool, get_cpu_count, map_ordered
from shardio.corpus.concat_index import ConcatIndex, PathOrUrl
from shardio.corpus.reader import LazySample, SampleReader, request_samples
from shardio.errors import SettingsError
from shardio.exporters.base import Exporter, Sample
from shardio.exporters.destination import format_shard_names, start_export, validate_outside_corpora
from shardio.exporters.planning import RowIds, drop_fields, plan_shards, select_row_ids
from shardio.format.messages import MESSAGES_FIELD, is_clip_name
from shardio.format.rows import JOB_MARKER_PREFIX, encode_json
from shardio.packing.progress import ProgressCallback
from shardio.storage import StorageOptions, open_store, urls
from shardio.storage.options import RemoteOptions, parse_size
from shardio.storage.ranges import compute_checksum
from shardio.validation import format_suggestion, raise_invalid_value, validate_value

type ExportFormat = Literal["lhotse", "nemo", "parquet", "webdataset"]

_EXPORTER_CLASSES = {
    "lhotse": "shardio.exporters.lhotse:LhotseExporter",
    "nemo": "shardio.exporters.nemo:NemoExporter",
    "parquet": "shardio.exporters.parquet:ParquetExporter",
    "webdataset": "shardio.exporters.webdataset:WebDatasetExporter",
}
"""They are imported on use, because each but NeMo's imports an optional package."""
_THREADS_PER_JOB = 4


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote.

    Attributes:
        files: The path or URL of the manifest, or those of the shards in order.
        sample_count: The number of samples.
        pack_options: The command-line options with which `shardio pack` reads `files`.
    """

    files: list[str]
    sample_count: int
    pack_options: list[str]


def export(
    corpus: PathOrUrl | Sequence[PathOrUrl],
    dest: PathOrUrl,
    *,
    format: ExportFormat,
    where: str | None = None,
    exclude: Sequence[str] = (),
    shard_size: int | str = "256MB",
    overwrite: bool = False,
    jobs: int | None = None,
    storage_options: StorageOptions | None = None,
    on_progress: ProgressCallback | None = None,
) -> ExportResult:
    """Write samples, with their annotations, in the format of Lhotse, NeMo, Hugging Face `datasets` or WebDataset.

    Audio keeps its stored bytes if the format can hold them, and otherwise becomes a WAV file with exactly the decoded
    values. No tool can read the export until it is complete. After a kill, the same call finishes it.

    Args:
        corpus: The directory or URL of a corpus, or a list of them. Brace patterns are expanded.
        dest: The output directory or URL.
        format: "lhotse", "nemo", "parquet" or "webdataset".
        where: A condition that selects the samples, such as `'lang == "en"'`.
        exclude: The fields, audio fields and arrays to leave out. A conversation's clips go with its `messages`.
        shard_size: The target size of a Parquet file or a tar, in bytes or as a string such as "256MB".
        overwrite: Allow `dest` not to be empty. A previous export in it is deleted, and other files are kept.
        jobs: The number of CPUs to use. The default is all.
        storage_options: Keyword arguments for the fsspec file system of each URL.
        on_progress: Called with the stage's name, its total sample count, and the samples done since the last call.

    Raises:
        SettingsError: No sample is selected, the format cannot hold one, or `dest` is a source or is not empty.
            Nothing has been written.
        MissingPackageError: The package that writes `format` is not installed.
        CorruptShardError: A sample is corrupt. The export stays incomplete.

    Example:
        result = shardio.export("corpus", "cuts", format="lhotse", where="duration < 20")
        cuts = lhotse.load_manifest_lazy(result.files[0])
    """
    if validate_value("format", format, str) not in _EXPORTER_CLASSES:
        raise_invalid_value("format", format, f"one of {', '.join(_EXPORTER_CLASSES)}")
    if not (shard_bytes := parse_size(shard_size, "shard_size")):
        raise_invalid_value("shard_size", shard_size, "at least 1 byte")
    if jobs is not None and validate_value("jobs", jobs, int) < 1:
        raise_invalid_value("jobs", jobs, "at least 1")
    if not os.fspath(dest):
        raise_invalid_value("dest", dest, "a directory or a URL")
    where = validate_value("where", where, str | None)
    overwrite = validate_value("overwrite", overwrite, bool)
    report_progress = on_progress or (lambda *_: None)

    index = ConcatIndex(corpus, storage_options, RemoteOptions())
    excluded_names = _resolve_excluded_names(index, validate_value("exclude", exclude, tuple[str, ...]))
    store = open_store(urls.to_absolute(os.fspath(dest)), storage_options, index.remote)
    validate_outside_corpora(store, index)
    row_ids = select_row_ids(index, where)
    media_kinds = {name: index.is_audio(name) for name in index.media if name not in excluded_names}
    exporter: Exporter[Any] = resolve_name(_EXPORTER_CLASSES[format])(store, media_kinds)

    def convert_sample(task: tuple[LazySample, str]) -> Sample[Any]:
        sample, stem = task
        entries = {media_ref.name: media_ref.entry for media_ref, _ in sample.media}
        row = drop_fields(sample.row, excluded_names)
        return Sample(sample.row_id, row, entries, exporter.convert_sample(sample, stem))

    def iterate_samples(shard: RowIds) -> Iterator[Sample[Any]]:
        tasks = exporter.name_samples(request_samples(reader, map(int, shard)))
        for sample in map_ordered(pool, convert_sample, tasks, 2 * thread_count):
            yield sample
            report_progress("Exporting", len(row_ids), 1)

    thread_count = _THREADS_PER_JOB * (jobs or get_cpu_count())
    with SampleReader(index, media_kinds) as reader, ThreadPool(thread_count, "export") as pool:
        report_checked = partial(report_progress, "Checking", len(row_ids))
        shards = plan_shards(index, reader, row_ids, exporter, excluded_names, shard_bytes, report_checked)
        names = [exporter.manifest_name]
        if exporter.shard_extension:
            names = format_shard_names(len(shards), exporter.shard_extension)
        settings = [index.revision, format, where, sorted(excluded_names), list(map(len, shards))]
        finished_names = start_export(store, index, names[0], compute_checksum(encode_json(settings)), overwrite)

        for shard_index in [*range(1, len(shards)), 0]:  # The first file replaces the placeholder, so it comes last.
            if names[shard_index] in finished_names:
                report_progress("Exporting", len(row_ids), len(shards[shard_index]))
                continue
            with store.create_file(names[shard_index]) as file:
                exporter.write_samples(file, iterate_samples(shards[shard_index]))
    return ExportResult(list(map(store.get_url, names)), len(row_ids), exporter.get_pack_options())


def _resolve_excluded_names(index: ConcatIndex, names: Sequence[str]) -> set[str]:
    """Return `names`, the markers of `map_batches`, and the clips of excluded `messages`, or raise `SettingsError`."""
    clip_names = set(filter(is_clip_name, index.media))
    valid_names = [name for name in (*index.fields, *index.media) if name not in clip_names and name != "key"]
    for name in names:
        if name not in valid_names:
            raise SettingsError(
                f"{index}: exclude={name!r} is not an excludable field. {format_suggestion(name, valid_names)}",
                parameter="exclude",
            )
    marker_names = [name for name in index.fields if name.startswith(JOB_MARKER_PREFIX)]
    return {*names, *marker_names, *(clip_names if MESSAGES_FIELD in names else ())}
