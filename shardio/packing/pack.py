"""The `pack` function, its settings and its result."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from shardio.audio.convert import Conversion, SampleRate
from shardio.audio.decode import ChannelSelector
from shardio.audio.encode import Codec
from shardio.concurrency import get_cpu_count
from shardio.corpus.session import create_conflict_error
from shardio.corpus.transaction import WriteTransaction, get_write_mode
from shardio.errors import BadSampleError, ExistingFileError, MissingFileError, SettingsError
from shardio.format import layout
from shardio.format.layout import BAD_SAMPLES_FILE
from shardio.format.manifest import Manifest
from shardio.format.shard import parse_shard_capacity
from shardio.importers.corpus_source import CorpusSource
from shardio.importers.options import ImportOptions
from shardio.importers.read import read_object, read_sources
from shardio.importers.record import Problem
from shardio.packing.encode import SampleEncoder
from shardio.packing.executors import get_process_limit, run_locally, run_on_dask, start_fork_server
from shardio.packing.progress import ProgressCallback
from shardio.packing.report import format_missing_file_hint, format_problems, format_remedy, write_report
from shardio.packing.scan import InputScanner
from shardio.packing.scratch import ScratchDirectory, create_scratch_directory
from shardio.packing.shard_task import ShardResult
from shardio.packing.sharding import ShardPlan
from shardio.packing.sources import Source, chain_records, find_corpus_resolver, list_sources, resolve_sources
from shardio.packing.spill import RecordSpillFile
from shardio.redaction import redact_credentials
from shardio.sampling.rng import RngStream, create_rng, generate_permutation
from shardio.storage import StorageOptions, open_store, urls
from shardio.storage.resolver import StoreResolver
from shardio.storage.store import Store
from shardio.validation import NonNegativeInt, PositiveInt, validate_fields, validate_value

PathOrUrl = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class PackSettings:
    """The options of `pack`. Each is also a keyword of `pack`.

    Attributes:
        shard_size: The target size of a shard, in bytes or as a string such as "256MB".
        codec: Convert the audio to "wav", "flac" or "opus". None keeps each file's encoding.
        sample_rate: Resample the audio to this rate in Hz. None keeps each file's rate.
        channel_selector: The channel index to keep, "average" to downmix, or "all".
        bit_depth: Requantize to 16, 24 or 32 (float) bits. None keeps each file's depth.
        where: Copy only the samples that satisfy this condition, such as `"wer < 0.2"`. All sources must be corpora.
        prefix_keys: Whether to prefix the keys of each source corpus with its directory name, as in `NAME/KEY`.
        shuffle: Whether to store the samples in random order.
        seed: The seed for `shuffle`.
        skip_bad: Whether to publish without the bad rows. By default, one bad row prevents publishing.
        overwrite: Whether to replace an existing corpus at `dest`.
        append: Whether to add the samples to an existing corpus at `dest`.
        jobs: The number of CPU cores to use. None uses all. The output does not depend on it.
        part: `(index, count)`: write only every `count`-th shard, for a job array. The last part to finish publishes.
        scheduler: The address of a Dask scheduler whose workers write the shards.
        storage_options: Keywords for the fsspec file system, such as credentials or an endpoint.
        import_options: How to read the sources: their format, field names and audio root.
        in_place: Whether to write only an index that references the source files, as `shardio index` does.

    Raises:
        SettingsError: A value is invalid, or two values are incompatible.

    Example:
        settings = PackSettings(codec="flac", sample_rate=16000)
        pack("train.jsonl", "corpus/train", settings, shuffle=True, check=True)
    """

    shard_size: int | float | str = "256MB"
    codec: Codec | None = None
    sample_rate: SampleRate | None = None
    channel_selector: ChannelSelector = "all"
    bit_depth: int | None = None
    where: str | None = None
    prefix_keys: bool = False
    shuffle: bool = False
    seed: NonNegativeInt = 0
    skip_bad: bool = False
    overwrite: bool = False
    append: bool = False
    jobs: PositiveInt | None = None
    part: tuple[NonNegativeInt, NonNegativeInt] = (0, 1)
    scheduler: str | None = None
    storage_options: StorageOptions | None = field(default=None, repr=False)
    import_options: ImportOptions = field(default_factory=ImportOptions)
    in_place: bool = False

    def __post_init__(self) -> None:
        validate_fields(self, prefix="")
        parse_shard_capacity(str(self.shard_size))
        get_write_mode(self.overwrite, self.append)
        if self.to_conversion() != Conversion() and self.in_place:
            raise SettingsError(
                "in_place=True writes no audio, so it cannot be combined with codec, sample_rate, channel_selector "
                "or bit_depth",
                parameter="in_place",
            )
        part_index, part_count = self.part
        if part_index >= part_count:
            raise SettingsError(
                f"the part index is zero-based and must be < the part count, got {part_index}/{part_count}",
                parameter="part",
            )

    def to_conversion(self) -> Conversion:
        """Return the settings that change the stored audio."""
        return Conversion(
            codec=self.codec,
            sample_rate=self.sample_rate,
            channel_selector=self.channel_selector,
            bit_depth=self.bit_depth,
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class PackResult:
    """The outcome of `pack`.

    Attributes:
        status: "published" if the corpus is complete, "refused" if bad rows prevented publishing, or
            "waiting for other parts" if another `part` will publish.
        manifest: The manifest of the published corpus, or None if nothing was published.
        problems: The bad rows, sorted by source and line.
        segment_count: The number of published samples that were cut from longer files by offset and duration.
        reused_shard_count: The number of shards that an earlier run had already written from the same input.
        source_corpus_count: The number of corpora among the sources.

    Example:
        result = pack("train.jsonl", "corpus", skip_bad=True)
        print(result.status, *result.problems)
    """

    status: Literal["published", "refused", "waiting for other parts"]
    manifest: Manifest | None = None
    problems: list[Problem] = field(default_factory=list)
    segment_count: int = 0
    reused_shard_count: int = 0
    source_corpus_count: int = 0

    def to_json(self) -> dict[str, str | int | None]:
        """Return the object that `shardio pack --json` prints."""
        manifest = self.manifest
        return {
            "status": self.status,
            "samples": manifest.sample_count if manifest else None,
            "shards": manifest.shard_count if manifest else None,
            "size": manifest.size_bytes if manifest else None,
            "bad_rows": len(self.problems),
            "segments": self.segment_count,
            "reused_shards": self.reused_shard_count,
        }


def pack(
    sources: PathOrUrl | Iterable[Any],
    dest: PathOrUrl,
    settings: PackSettings | None = None,
    *,
    check: bool | None = None,
    on_progress: ProgressCallback | None = None,
    **options: Any,
) -> PackResult:
    """Pack audio and metadata into a corpus, as `shardio pack` does.

    After an interruption or bad rows, call it again: finished shards are reused. Worker processes do not import the
    calling script, so it needs no `if __name__ == "__main__"` guard.

    Args:
        sources: One source, or a list of them. A source is a corpus, manifest, directory, tar or archive, as a path,
            URL or pattern; a `Corpus`; a Hugging Face `Dataset` or `IterableDataset`; or an iterable of Lhotse cuts,
            `webdataset` samples or dicts with the arguments of `Writer.write`.
        dest: The directory or URL of the corpus.
        settings: The options as one object. None uses the defaults.
        check: Whether to raise if bad rows prevent publishing. Defaults to True, or to False if `settings` is passed.
        on_progress: Called with the stage's name, its total row count (None if unknown) and the number of rows
            completed since the previous call. It may be called from another thread.
        **options: Any attribute of `PackSettings`, such as `shard_size`, `codec`, `shuffle` or `overwrite`. These
            override `settings`.

    Returns:
        The status, the manifest and the bad rows. The bad rows are also written to `bad-samples.jsonl` in `dest`.

    Raises:
        BadSampleError: `check` is true, and there are bad rows but `skip_bad` is not set.
        SettingsError: An option is invalid, or a source's format is not recognized.
        CorpusError: `dest` already contains a corpus, and neither `overwrite` nor `append` is set.
        StorageError: A source cannot be read, or `dest` cannot be written.

    Example:
        result = shardio.pack("train.jsonl", "corpus", codec="flac", shuffle=True)
        print(result.manifest.sample_count)
        shardio.pack(["corpus", "other"], "merged", where="duration < 20", prefix_keys=True)
    """
    dest_url = os.fspath(validate_value("dest", dest, PathOrUrl))
    settings = validate_value("settings", settings, PackSettings | None)
    if check is None:
        check = settings is None
    settings = replace(settings or PackSettings(), **options)
    source_list = list_sources(sources)
    resolved_sources = resolve_sources(
        source_list,
        dest_url,
        storage_options=settings.storage_options,
        import_options=settings.import_options,
        where=settings.where,
        prefix_keys=settings.prefix_keys,
    )
    resolver = None if settings.storage_options else find_corpus_resolver(source_list)
    on_progress = on_progress or (lambda *_: None)
    result = run_pack(resolved_sources, dest_url, settings, on_progress=on_progress, resolver=resolver)
    result = replace(result, source_corpus_count=sum(isinstance(item, CorpusSource) for item in resolved_sources))
    if check and result.status == "refused":
        prefix_option = "prefix_keys=True" if result.source_corpus_count else ""
        remedy = format_remedy(result.problems, "ImportOptions(key_field=...)", "skip_bad=True", prefix_option)
        report_url = open_store(dest_url).get_url(BAD_SAMPLES_FILE)
        raise BadSampleError(
            f"nothing was published: {format_problems(result.problems, report_url)}\n"
            f"{format_missing_file_hint(result.problems, 'import_options=ImportOptions(audio_root=...)')}"
            f"{remedy}, and call pack again: finished shards are reused"
        )
    return result


def run_pack(
    sources: Sequence[Source],
    dest: str,
    settings: PackSettings,
    *,
    on_progress: ProgressCallback,
    resolver: StoreResolver | None = None,
    on_read: Callable[[str], None] = lambda url: None,
    use_processes: bool = True,
    keep_checkpoints: bool = False,
) -> PackResult:
    """Run the stages of `pack`. The extra parameters serve automatic indexing.

    Args:
        sources: The result of `resolve_sources`, which has applied `settings.where` and `settings.prefix_keys`.
        dest: The directory or URL of the corpus.
        settings: The options.
        on_progress: As for `pack`.
        resolver: Opens the source files. Defaults to one with `settings.storage_options`.
        on_read: Called with the URL of each manifest, tar and directory that an importer reads.
        use_processes: If False, all jobs are threads of this process.
        keep_checkpoints: Whether to keep the shard checkpoints after publishing, so that a later run can reuse shards.
    """
    _validate_sources(sources, dest, settings)
    resolver = resolver or StoreResolver(dest, settings.storage_options)
    conversion = settings.to_conversion()
    job_count = settings.jobs or get_cpu_count()
    process_count = get_process_limit(job_count) if use_processes else 1
    uses_dask = bool(settings.scheduler)

    with (
        create_scratch_directory() as scratch,
        RecordSpillFile(scratch.path / "records") as spill_file,
        ExitStack() as stack,
    ):
        # Random access makes importers unpack into the scratch directory, which Dask workers cannot read.
        is_random_access = settings.shuffle and not uses_dask
        context = (settings.import_options, resolver, scratch.unpacked)
        records = chain_records(
            sources,
            read_files=lambda paths: read_sources(paths, *context, on_read, is_random_access),
            read_object=lambda name, samples: read_object(name, samples, *context),
        )
        write_mode = get_write_mode(settings.overwrite, settings.append)
        transaction = WriteTransaction.begin(open_store(dest, settings.storage_options), write_mode)
        stack.callback(transaction.close)
        _check_source_is_current(sources, dest, transaction.store)
        start_fork_server(process_count)

        scanner = InputScanner(
            resolver=resolver,
            scratch=scratch,
            dest_url=urls.to_canonical(dest),
            converts_audio=conversion != Conversion(),
            in_place=settings.in_place,
            uses_dask=uses_dask,
        )
        problems = scanner.scan_records(records, spill_file, process_count, partial(on_progress, "Reading", None))
        existing_rows = transaction.base_index.iterate_rows() if transaction.base_index else ()
        record_ids, duplicates = spill_file.deduplicate_keys(row["key"] for row in existing_rows)
        if settings.shuffle:
            rng = create_rng(settings.seed, RngStream.PACK_ORDER)
            record_ids = record_ids[generate_permutation(rng, len(record_ids))]

        plan = ShardPlan(
            spill_file,
            record_ids,
            transaction=transaction,
            encoder=SampleEncoder(resolver, conversion, settings.in_place),
            scratch=scratch,
            capacity_bytes=parse_shard_capacity(str(settings.shard_size)),
            thread_count=job_count,
            process_count=process_count,
            uses_dask=uses_dask,
        )
        plan_fingerprint = plan.compute_fingerprint()
        transaction.register_input(plan_fingerprint)
        shard_results = _write_shards(plan, settings, job_count, process_count, on_progress)
        reused_count = sum(result.is_reused for result in shard_results)
        part_index, part_count = settings.part
        if part_count > 1:
            if not _finish_part(transaction.store, plan_fingerprint, part_index, part_count):
                return PackResult(status="waiting for other parts", reused_shard_count=reused_count)
            # Every shard is written by now, so these tasks only read checkpoints.
            shard_results = [task.run() for task in plan.create_tasks(plan.shard_ids)]

        problems = _merge_problems(problems + duplicates, shard_results, scratch)
        write_report(transaction.store, problems)
        if problems and not settings.skip_bad:
            transaction.remove_part_markers()
            return PackResult(status="refused", problems=problems, reused_shard_count=reused_count)
        input_fingerprints = {result.shard_id: result.input_fingerprint for result in shard_results}
        manifest = transaction.commit(input_fingerprints, keep_checkpoints)

    return PackResult(
        status="published",
        manifest=manifest,
        problems=problems,
        segment_count=sum(result.segment_count for result in shard_results),
        reused_shard_count=reused_count,
    )


def _validate_sources(sources: Sequence[Source], dest: str, settings: PackSettings) -> None:
    _, part_count = settings.part
    if "-" in sources and part_count > 1:
        raise SettingsError(
            "standard input can be read only once, but each --part reads all sources. Pass a file", parameter="part"
        )
    if not settings.in_place:
        return
    # Other tools, and the next run of this one, would read index files in a source directory as data.
    dest_url = urls.to_canonical(dest)
    source_urls = [url for pattern in sources if isinstance(pattern, str) for url in urls.expand_braces(pattern)]
    source_urls += [source.url for source in sources if isinstance(source, CorpusSource)]
    for source_url in map(urls.to_canonical, source_urls):
        parent_url, _ = urls.split(source_url)
        if f"{dest_url}/".startswith(f"{source_url}/") or dest_url == parent_url:
            raise SettingsError(
                f"DEST={redact_credentials(dest_url)!r} overlaps the source "
                f"{redact_credentials(source_url)!r}. Use a separate output directory for the index",
                parameter="dest",
            )


def _check_source_is_current(sources: Sequence[Source], dest: str, store: Store) -> None:
    """Raise if `dest` is a source that has changed since it was opened: overwriting it would undo that change."""
    for source in sources:
        if not isinstance(source, CorpusSource) or urls.to_canonical(source.url) != urls.to_canonical(dest):
            continue
        if source.index.manifest != Manifest.read(store):
            raise create_conflict_error(store)


def _write_shards(
    plan: ShardPlan, settings: PackSettings, job_count: int, process_count: int, on_progress: ProgressCallback
) -> list[ShardResult]:
    """Write the shards of `settings.part`, and return their results in completion order."""
    part_index, part_count = settings.part
    shard_ids = plan.shard_ids[part_index::part_count]
    stage = "Indexing" if settings.in_place else "Packing"
    report_rows = partial(on_progress, stage, plan.count_records(shard_ids))
    plan.retain_recordings(shard_ids)
    report_rows(0)

    tasks = plan.create_tasks(shard_ids)
    if settings.scheduler:
        completed = run_on_dask(tasks, settings.scheduler, report_rows)
    else:
        completed = run_locally(tasks, len(shard_ids), job_count, process_count, report_rows)
    shard_results = []
    for result in completed:
        plan.release_recordings(result.shard_id)
        shard_results.append(result)
    return shard_results


def _finish_part(store: Store, plan_fingerprint: str, part_index: int, part_count: int) -> bool:
    """Mark a part as finished, and return whether it must publish.

    Parts that finish together elect one. A rerun needs no election, because the elected part may have been killed.
    """
    run_id = f"{plan_fingerprint}-{part_count}"
    part_name = layout.format_part_name(run_id, part_index)
    is_rerun = store.read_optional_file(part_name) is not None
    store.write_file(part_name, b"")
    file_names = store.list_file_sizes(layout.TRANSACTION_DIRECTORY)
    if any(layout.format_part_name(run_id, index) not in file_names for index in range(part_count)):
        return False
    if is_rerun:
        return True
    election_name = layout.format_part_name(run_id, "last")
    candidate = str(part_index).encode()
    with suppress(ExistingFileError, MissingFileError), store.create_file(election_name, exclusive=True) as file:
        file.write(candidate)
    if store.read_optional_file(part_name) is None:  # Another part has published and removed the markers.
        store.remove_files([election_name])
        return False
    return store.read_optional_file(election_name) == candidate


def _merge_problems(
    scan_problems: list[Problem], shard_results: list[ShardResult], scratch: ScratchDirectory
) -> list[Problem]:
    """Return all problems, sorted by source and line, without the paths that differ between runs."""
    problems = scan_problems + [problem for result in shard_results for problem in result.problems]
    problems = [problem._replace(path=scratch.strip_paths(problem.path or "") or None) for problem in problems]
    return sorted(problems, key=lambda problem: (problem.source, problem.line))
