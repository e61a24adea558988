"""`annotate`: add, replace and remove fields, arrays and audio by key, without rewriting the shards' tars."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from shardio.corpus.index import CorpusIndex
from shardio.corpus.operations.annotation_log import delete_expired_files, update_annotation_log
from shardio.corpus.operations.matching import Annotation, AnnotationMatcher, Mismatch, MismatchKind
from shardio.corpus.operations.media_checks import check_new_media_name
from shardio.corpus.operations.media_spool import MediaSpool, is_media_value
from shardio.corpus.operations.revision import Revision
from shardio.corpus.session import Snapshot, WriteSession
from shardio.errors import BadSampleError, SettingsError
from shardio.format.manifest import Manifest, count_packed_samples
from shardio.format.media import MEDIA_KEY, validate_media_names
from shardio.format.rows import Row, prepare_row_fields
from shardio.storage import StorageOptions, open_store
from shardio.storage.resolver import StoreResolver
from shardio.storage.store import Store
from shardio.validation import Bounds, format_suggestion, validate_value

Annotations = Mapping[str, Mapping[str, Any]] | Iterable[Mapping[str, Any] | Annotation]

DEFAULT_KEEP_DAYS = 30

_MAX_EXAMPLES = 5


@dataclass(kw_only=True, slots=True)
class AnnotationReport:
    """The result of `annotate`.

    Attributes:
        changed: The number of samples whose fields changed.
        mismatches: The number of mismatches of each kind: `"unknown"`, `"repeated"` and `"unannotated"`.
        examples: The first five mismatches of each kind that occurred.
        removed_files: The number of deleted files of earlier versions.
    """

    changed: int = 0
    mismatches: Counter[MismatchKind] = field(default_factory=Counter)
    examples: dict[MismatchKind, list[Mismatch]] = field(default_factory=dict)
    removed_files: int = 0

    def format_examples(self, kind: MismatchKind) -> str:
        """Return the examples of `kind` as text, followed by the count of the remaining mismatches."""
        text = ", ".join(map(str, self.examples[kind]))
        remaining_count = self.mismatches[kind] - len(self.examples[kind])
        return f"{text} and {remaining_count:,} more" if remaining_count else text

    def to_json(self) -> dict[str, int]:
        """Return the object that `shardio annotate --json` prints."""
        return {
            "changed": self.changed,
            "unknown": self.mismatches["unknown"],
            "repeated": self.mismatches["repeated"],
            "unannotated": self.mismatches["unannotated"],
            "removed_files": self.removed_files,
        }


def annotate(
    corpus: str | os.PathLike[str],
    annotations: Annotations = (),
    *,
    remove: str | Iterable[str] = (),
    skip_unknown: bool = False,
    keep_last: bool = False,
    keep_days: float = DEFAULT_KEEP_DAYS,
    storage_options: StorageOptions | None = None,
    on_mismatch: Callable[[Mismatch], object] = lambda mismatch: None,
    on_progress: Callable[[str, int | None, int], None] = lambda *_: None,
) -> AnnotationReport:
    """Set and remove the fields, arrays and audio of samples by key, atomically.

    Arrays and audio are stored in sidecar tars, and are read like packed ones. Packed ones cannot be replaced or
    removed. Annotations may come in any order and need not fit in memory: they are buffered in `$TMPDIR`.

    Open readers keep the version that they opened, and saved loader states still resume. Other processes may
    append or annotate at the same time. If two set the same field of a sample, the later commit takes precedence.

    Args:
        corpus: The corpus directory, as a path or URL.
        annotations: A mapping from keys to fields, or an iterable of dicts that each have a `"key"`. A value is
            JSON, a numeric array or tensor whose first axis is time, or an `Audio`. Scalars and 0-d arrays are JSON.
            All arrays of one name must have the same dtype and number of axes. For the name of an array or of
            audio, None leaves the sample without one.
        remove: The fields, arrays and audio to remove from every sample, before any field is set.
        skip_unknown: Skip keys that no sample has, instead of raising an error.
        keep_last: If a field is set twice for one key, use the last value, instead of raising an error.
        keep_days: Delete the files of versions that were replaced at least this many days ago. Readers that still use
            those versions then fail.
        storage_options: Keyword arguments for the fsspec file system of `corpus`.
        on_mismatch: Called with each unknown key, repeated key and unannotated sample.
        on_progress: Called with the name of a stage, its sample count or None, and the number of samples processed
            since the previous call.

    Returns:
        The counts of changed samples, mismatches and deleted files.

    Raises:
        SettingsError: An argument is invalid, or a name in `remove` does not exist or is packed media.
        BadSampleError: An annotation is invalid, unknown or repeated, or conflicts with the corpus, which is unchanged.
        CorpusError: The corpus cannot be opened, or another writer overwrote it.

    Example:
        report = shardio.annotate("corpus", {"utt-1": {"text": "hello again", "codes": numpy.zeros((75, 8), "int16")}})
        print(report.changed, report.mismatches["unannotated"])
    """
    keep_days = validate_value("keep_days", keep_days, Annotated[float, Bounds(0)] | Literal[math.inf])
    fields_to_remove = set(validate_value("remove", remove, tuple[str, ...]))
    store = open_store(corpus, storage_options)
    base = Snapshot.read(store)
    index = base.open_index(store)
    _check_removable(index, fields_to_remove)

    session = WriteSession(store, base.generation)
    with (
        closing(session),
        session.detect_replacement(),
        AnnotationMatcher() as matcher,
        closing(MediaSpool(StoreResolver(corpus, storage_options))) as spool,
    ):
        report_annotations = partial(on_progress, "Reading", None)
        parsed_annotations = _parse_annotations(annotations, index.manifest, spool, report_annotations)
        if matcher.add_annotations(parsed_annotations):
            spool.flush()
            # The version is read again, because the files of `base` were not yet protected from deletion.
            index = CorpusIndex(store)
            report_rows = partial(on_progress, "Matching", index.manifest.sample_count)
            matcher.add_samples(index.iterate_rows_by_shard(range(index.manifest.shard_count), report_rows))
        report = _collect_mismatches(matcher, on_mismatch)
        _check_mismatches(store, report, skip_unknown, keep_last)

        revision = Revision(index, matcher, spool, fields_to_remove, partial(on_progress, "Writing"))
        session.commit(revision.build_manifest)
        report.changed = revision.changed_count
        log = update_annotation_log(store, revision.base_index.list_files())
        report.removed_files = delete_expired_files(session, log, keep_days)
    return report


def _check_removable(index: CorpusIndex, fields_to_remove: set[str]) -> None:
    counts = index.manifest.counts
    names = counts["fields"].keys() | counts["media"].keys()
    for name in sorted(fields_to_remove - counts["fields"].keys()):
        if name not in names:
            cause = f"the corpus has no field {name!r} to remove. {format_suggestion(name, names)}"
        elif packed_count := count_packed_samples(counts["media"][name]):
            cause = (
                f"{packed_count:,} samples were packed or indexed with {name!r}, and annotate removes only the arrays "
                "and audio that it has added. To omit it from batches, pass fields= to Dataset"
            )
        else:
            continue
        raise SettingsError(f"{index.store}: {cause}", parameter="remove")


def _parse_annotations(
    annotations: Annotations, manifest: Manifest, spool: MediaSpool, on_progress: Callable[[int], None]
) -> Iterator[Annotation]:
    """Yield each item of `annotations` as a validated `Annotation`, whose arrays and audio are moved to `spool`."""
    if isinstance(annotations, str | os.PathLike):
        raise SettingsError(
            "annotations must be a mapping or an iterable of dicts, got a path. To read a file, run `shardio annotate`",
            parameter="annotations",
        )
    packed_names = [name for name, counts in manifest.counts["media"].items() if count_packed_samples(counts)]
    items: Iterable[Any] = annotations.items() if isinstance(annotations, Mapping) else annotations
    for position, item in enumerate(items, 1):
        if isinstance(item, Mapping):
            item = (item.get("key"), {name: value for name, value in item.items() if name != "key"})
        key, values = item[:2] if isinstance(item, tuple) else (None, None)
        origin = item.origin if isinstance(item, Annotation) else f"annotation {position}"
        try:
            if not (isinstance(key, str) and isinstance(values, Mapping) and all(type(name) is str for name in values)):
                raise BadSampleError(f"expected a string key and a dict of fields with string names, got {item!r:.100}")
            fields, media = _split_values(values)
            prepare_row_fields(fields)
            validate_media_names({*packed_names, *media}, fields)
            for name, value in media.items():
                entry = spool.add_value(key, name, value)
                check_new_media_name(manifest, key, name, entry)
                fields.setdefault(MEDIA_KEY, {})[name] = entry
        except BadSampleError as error:
            raise BadSampleError(f"{origin}: {error}. The corpus is unchanged") from None
        yield Annotation(key, fields, origin)
        on_progress(1)


def _split_values(values: Mapping[str, Any]) -> tuple[Row, dict[str, Any]]:
    """Return the JSON fields of `values`, with NumPy and torch scalars converted, and its arrays and audio."""
    fields = {}
    media = {}
    for name, value in values.items():
        if is_media_value(value):
            media[name] = value
        else:
            fields[name] = value.tolist() if hasattr(value, "tolist") else value
    return fields, media


def _collect_mismatches(matcher: AnnotationMatcher, on_mismatch: Callable[[Mismatch], object]) -> AnnotationReport:
    report = AnnotationReport()
    for mismatch in matcher.iterate_mismatches():
        on_mismatch(mismatch)
        report.mismatches[mismatch.kind] += 1
        if report.mismatches[mismatch.kind] <= _MAX_EXAMPLES:
            report.examples.setdefault(mismatch.kind, []).append(mismatch)
    return report


def _check_mismatches(store: Store, report: AnnotationReport, skip_unknown: bool, keep_last: bool) -> None:
    causes = []
    if report.mismatches["unknown"] and not skip_unknown:
        examples = report.format_examples("unknown")
        causes.append(f"No sample has the key {examples}. To skip unknown keys, use --skip-unknown (skip_unknown=True)")
    if report.mismatches["repeated"] and not keep_last:
        examples = report.format_examples("repeated")
        causes.append(f"A field is set twice for {examples}. To keep the last value, use --keep-last (keep_last=True)")
    if not causes:
        return
    if report.mismatches["unannotated"]:
        causes.append(f"Samples without an annotation: {report.format_examples('unannotated')}")
    raise BadSampleError(". ".join([f"{store}: the corpus is unchanged", *causes]))
