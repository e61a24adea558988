"""Write the parts of a split, so that a rerun after a kill reuses the finished ones."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardio.concurrency import get_cpu_count
from shardio.corpus.transaction import get_write_mode
from shardio.errors import BadSampleError, CorpusError
from shardio.format import layout
from shardio.format.layout import BAD_SAMPLES_FILE
from shardio.format.rows import add_checksum, encode_json, parse_checksummed_json
from shardio.importers.corpus_source import CorpusSource
from shardio.packing.executors import get_process_limit
from shardio.packing.index_parts import write_index
from shardio.packing.pack import PackSettings, run_pack
from shardio.packing.progress import ProgressCallback
from shardio.packing.report import format_problems
from shardio.storage import open_store
from shardio.storage.ranges import compute_checksum

JOURNAL_NAME = "shardio-split-unfinished.json"
"""Exists in `dest` while a split is unfinished, and lists the parts that it has started to write."""

_logger = logging.getLogger("shardio")


def write_parts(
    source: CorpusSource,
    part_ids: NDArray[np.uint8],
    dest_url: str,
    part_urls: dict[str, str],
    settings: PackSettings,
    on_progress: ProgressCallback,
) -> None:
    """Commit the parts in turn. The journal tells a rerun which of the existing corpora are this split's own."""
    store = open_store(dest_url, settings.storage_options)
    description = [str(source.index.store), source.index.manifest.tables["shards"], list(part_urls), settings.in_place]
    fingerprint = compute_checksum(
        encode_json([description, compute_checksum(source.mask), compute_checksum(part_ids)])
    )
    journal: dict[str, Any] = parse_checksummed_json(store.read_optional_file(JOURNAL_NAME) or b"") or {}
    started_names = journal["started"] if journal.get("fingerprint") == fingerprint else []

    existing_names = [name for name in part_urls if _has_corpus_files(part_urls[name], settings)]
    for name in existing_names:
        if name not in started_names and not settings.overwrite:
            raise CorpusError(
                f"{store.get_url(name)}: a corpus already exists. Use overwrite, or another output directory"
            )
    finished_names = [name for name in started_names[:-1] if name in existing_names]

    for part_id, name in enumerate(part_urls):
        if name in finished_names:
            continue
        document = {"fingerprint": fingerprint, "started": [*finished_names, name]}
        store.write_file(JOURNAL_NAME, encode_json(add_checksum(document)))
        mask = source.mask.copy()
        mask[source.mask] = part_ids == part_id
        part_settings = replace(settings, overwrite=name in existing_names)
        _write_part(replace(source, mask=mask), name, part_urls[name], part_settings, on_progress)
        finished_names.append(name)
    store.remove_files([JOURNAL_NAME])


def _has_corpus_files(url: str, settings: PackSettings) -> bool:
    names = open_store(url, settings.storage_options).list_file_sizes()
    return layout.MANIFEST_FILE in names or any(map(layout.TAR_PATTERN.fullmatch, names))


def _write_part(
    source: CorpusSource, name: str, url: str, settings: PackSettings, on_progress: ProgressCallback
) -> None:
    def report_progress(stage: str, total: int | None, increment: int) -> None:
        on_progress(f"{stage} {name}", total, increment)

    store = open_store(url, settings.storage_options)
    if settings.in_place:
        report_rows = partial(report_progress, "Indexing", int(source.mask.sum()))
        process_count = get_process_limit(settings.jobs or get_cpu_count())
        write_index(source, store, get_write_mode(settings.overwrite, append=False), process_count, report_rows)
        return
    result = run_pack([source], url, settings, on_progress=report_progress)
    if not result.problems:
        return
    report = format_problems(result.problems, store.get_url(BAD_SAMPLES_FILE))
    if result.status == "refused":
        raise BadSampleError(
            f"the part {name!r} was not published: {report}\nRestore the samples or set skip_bad (--skip-bad), and "
            "run again: finished parts and shards are reused"
        )
    _logger.warning("The part %r lacks %s", name, report)
