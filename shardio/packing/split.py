"""The `split` function: divide a corpus into named parts, each of which is a corpus."""

import math
import os
import re
from collections.abc import Mapping
from typing import Literal

from shardio.concurrency import get_cpu_count
from shardio.corpus.concat_index import ConcatIndex, PathOrUrl
from shardio.errors import SettingsError
from shardio.importers.corpus_source import CorpusSource
from shardio.packing.executors import get_process_limit, start_fork_server
from shardio.packing.pack import PackSettings
from shardio.packing.partition import MAX_PART_COUNT
from shardio.packing.progress import ProgressCallback
from shardio.packing.sources import select_rows
from shardio.packing.split_assignment import SplitPart, assign_rows
from shardio.packing.split_writer import write_parts
from shardio.redaction import redact_credentials
from shardio.storage import StorageOptions, urls
from shardio.storage.options import RemoteOptions
from shardio.validation import NonNegativeInt, raise_invalid_value, validate_value

_PART_NAME_PATTERN = re.compile(r"\w[\w.-]*")


def split(
    corpus: PathOrUrl,
    dest: PathOrUrl,
    into: Mapping[str, float],
    *,
    by: str | None = None,
    unit: Literal["samples", "hours"] = "samples",
    where: str | None = None,
    seed: int = 0,
    index_only: bool = False,
    shard_size: int | str = "256MB",
    skip_bad: bool = False,
    overwrite: bool = False,
    jobs: int | None = None,
    storage_options: StorageOptions | None = None,
    on_progress: ProgressCallback | None = None,
) -> dict[str, SplitPart]:
    """Divide a corpus at random into the corpora `dest/NAME`, as `shardio split` does.

    The result depends on the selected samples, the shares and `seed`, but not on the order of the samples. After an
    interruption, call it again: finished parts and shards are reused.

    Args:
        corpus: The directory or URL of the corpus.
        dest: The directory or URL that will contain the parts.
        into: The share of each part, by name. The shares must add up to 100 or to 1.
        by: A field, such as `speaker`. All samples with one value go to one part.
        unit: Whether the shares are of the sample count or of the duration.
        where: Divide only the samples that satisfy this condition.
        seed: The seed of the assignment.
        index_only: Copy no audio. The parts reference the files of `corpus`, which must stay where they are.
        shard_size: The target size of a shard, in bytes or as a string such as "256MB".
        skip_bad: Whether to omit samples whose bytes are corrupt, instead of raising.
        overwrite: Whether to replace existing corpora with the parts' names.
        jobs: The number of CPU cores to use. None uses all.
        storage_options: Keywords for the fsspec file system.
        on_progress: As for `pack`.

    Returns:
        The location and size of each part, by name.

    Raises:
        SettingsError: An argument is invalid, a sample lacks `by`, or there are fewer groups than parts.
        CorpusError: A part exists, and `overwrite` is not set.
        BadSampleError: A sample is corrupt, and `skip_bad` is not set.

    Example:
        parts = shardio.split("corpus", "parts", {"train": 90, "dev": 5, "test": 5}, by="speaker", unit="hours")
        print(parts["dev"].hours)
    """
    corpus_url = urls.to_absolute(os.fspath(validate_value("corpus", corpus, PathOrUrl)))
    dest_url = os.fspath(validate_value("dest", dest, PathOrUrl))
    shares = _parse_shares(into)
    by = validate_value("by", by, str | None)
    unit = validate_value("unit", unit, Literal["samples", "hours"])
    seed = validate_value("seed", seed, NonNegativeInt)
    settings = PackSettings(
        where=where,
        in_place=index_only,
        shard_size=shard_size,
        skip_bad=skip_bad,
        overwrite=overwrite,
        jobs=jobs,
        storage_options=storage_options,
    )
    start_fork_server(get_process_limit(jobs or get_cpu_count()))

    index = ConcatIndex(corpus_url, storage_options, RemoteOptions())
    if len(index.corpora) > 1:
        raise_invalid_value("corpus", corpus_url, "one corpus. Combine several with `shardio index` first")
    part_urls = {name: urls.join(dest_url, name) for name in shares}
    _validate_part_urls(index, corpus_url, part_urls, settings)
    [mask] = select_rows([index], where)
    part_ids, parts = assign_rows(index, mask, shares, part_urls, by, unit, seed)
    source = CorpusSource(corpus_url, index.corpora[0], mask)
    write_parts(source, part_ids, dest_url, part_urls, settings, on_progress or (lambda *_: None))
    return parts


def _parse_shares(into: Mapping[str, float]) -> dict[str, float]:
    """Return the fraction of each part."""
    shares: dict[str, float] = dict(validate_value("into", into, Mapping[str, float]))
    if not 2 <= len(shares) <= MAX_PART_COUNT:
        raise_invalid_value("into", into, f"2 to {MAX_PART_COUNT} parts")
    for name, share in shares.items():
        if not _PART_NAME_PATTERN.fullmatch(name):
            raise_invalid_value("a part's name", name, "letters, digits, '_', '.' and '-'")
        if not share > 0:
            raise_invalid_value(f"the share of {name!r}", share, "> 0")
    total = math.fsum(shares.values())
    if not any(math.isclose(total, expected_total, rel_tol=0.011) for expected_total in (1, 100)):  # 33, 33 and 33.
        raise SettingsError(f"the shares must add up to 100 or to 1, got {total:g}", parameter="into")
    return {name: share / total for name, share in shares.items()}


def _validate_part_urls(index: ConcatIndex, corpus_url: str, part_urls: dict[str, str], settings: PackSettings) -> None:
    if settings.in_place and redact_credentials(corpus_url) != corpus_url:
        raise SettingsError(
            f"{index}: the URL has a password or a query string, which an index never stores. Omit index_only",
            parameter="index_only",
        )
    data_urls = {urls.to_canonical(corpus_url)}
    if settings.overwrite and any("elsewhere" in counts for counts in index.media.values()):
        file_urls = (entry.get("file") for row in index.iterate_rows() for entry in row["_media"].values())
        data_urls.update(map(urls.to_canonical, {urls.split(url)[0] for url in file_urls if url}))
    for name, url in part_urls.items():
        if urls.to_canonical(url) in data_urls:
            raise SettingsError(
                f"the part {name!r} would replace {redact_credentials(url)}, which contains the data that is being "
                "split. Use another output directory",
                parameter="dest",
            )
