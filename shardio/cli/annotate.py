"""`shardio annotate`"""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, FileBinaryWrite, Option

from shardio.cli.options import AsJson, StorageJson, parse_storage_options
from shardio.cli.terminal import format_count, print_stderr, print_stdout
from shardio.errors import SettingsError
from shardio.packing.progress import show_progress

if TYPE_CHECKING:
    from shardio.corpus.operations.matching import Mismatch, MismatchKind

# For each kind of mismatch: what was done about it, and the noun that is counted.
_MISMATCH_MESSAGES: dict[MismatchKind, tuple[str, str]] = {
    "unknown": ("Skipped", "unknown key"),
    "repeated": ("Used the last value for", "repeated key"),
    "unannotated": ("No annotation for", "sample"),
}


def run_annotate(
    corpus: Annotated[str, Argument(metavar="CORPUS", help="A directory or URL.")],
    files: Annotated[
        list[str] | None,
        Argument(
            metavar="FILE...",
            help="JSON Lines, CSV, TSV, Parquet, lines of a key and a value, a .npz file of arrays by key, or a "
            "directory of KEY.npy or audio files.",
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[:TYPE]",
            help="Import this column, or give this name to the values of a key-value file, .npz file or directory. "
            "TYPE is text, int, float, ints, floats, json, audio, array, or array-DTYPE such as array-int16. "
            "Repeatable.  [default: all columns; CSV and TSV columns as text]",
        ),
    ] = None,
    key_field: Annotated[str | None, Option(metavar="NAME", help="The key column.  [default: key, else id]")] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="FIELD", help="Remove this field, added array or added audio. Repeatable.")
    ] = None,
    skip_unknown: Annotated[bool, Option("--skip-unknown", help="Skip keys that no sample has.")] = False,
    keep_last: Annotated[bool, Option("--keep-last", help="If a key repeats a field, use the last value.")] = False,
    report: Annotated[
        FileBinaryWrite | None, Option(metavar="FILE", lazy=False, help="Write every mismatched key to FILE.")
    ] = None,
    count_tokens: Annotated[
        str | None,
        Option(metavar="TOKENIZER", help="Then store token counts: a .model or .json file, a directory or a Hub name."),
    ] = None,
    keep_days: Annotated[
        float | None,
        Option(min=0, metavar="DAYS", help="Delete the files of versions replaced DAYS ago.  [default: 30]"),
    ] = None,
    storage_options: StorageJson = "{}",
    as_json: AsJson = False,
) -> None:
    """Add, replace or remove fields, arrays and audio by key, without repacking.

    The change is atomic. Running readers keep the version that they opened.
    """
    from shardio.cli.annotation_files import open_annotation_files, read_annotations
    from shardio.corpus.operations.annotate import DEFAULT_KEEP_DAYS, annotate
    from shardio.format.manifest import Manifest
    from shardio.format.rows import encode_json
    from shardio.storage import open_store
    from shardio.storage.resolver import StoreResolver

    def write_mismatch(mismatch: Mismatch) -> None:
        if report:
            report.write(encode_json(mismatch.to_json()) + b"\n")

    if not (files or remove or count_tokens) and keep_days is None:
        raise SettingsError("pass a FILE of annotations, or --remove, or --count-tokens")
    options = parse_storage_options(storage_options)
    store = open_store(corpus, options)
    existing_fields = Manifest.read(store).counts["fields"]
    resolver = StoreResolver(corpus, options)
    if count_tokens:  # An invalid tokenizer is reported before the corpus is changed.
        from shardio.config.tokenizers import resolve_tokenizer
        from shardio.dataset import token_counts

        tokenizer = resolve_tokenizer(count_tokens, options)
    with open_annotation_files(files or [], resolver) as input_paths, show_progress("samples") as on_progress:
        result = annotate(
            corpus,
            read_annotations(input_paths, field or [], key_field, existing_fields),
            remove=remove or (),
            skip_unknown=skip_unknown,
            keep_last=keep_last,
            keep_days=DEFAULT_KEEP_DAYS if keep_days is None else keep_days,
            storage_options=options,
            on_mismatch=write_mismatch,
            on_progress=on_progress,
        )
        totals = {}
        if count_tokens:
            totals = token_counts.count_tokens(corpus, tokenizer, storage_options=options, on_progress=on_progress)

    for kind, (action, noun) in _MISMATCH_MESSAGES.items():
        if kind in result.examples:
            print_stderr(f"{action} {format_count(result.mismatches[kind], noun)}: {result.format_examples(kind)}")
    if as_json:
        print_stdout(json.dumps(result.to_json() | totals))
        return
    summary = f"{store}: changed {format_count(result.changed, 'sample')}"
    for token_field, total in totals.items():
        summary += f", and stored the counts of {total:,} {token_field}"
    if result.removed_files:
        summary += f", and deleted {format_count(result.removed_files, 'file')} of earlier versions"
    print_stdout(summary)
