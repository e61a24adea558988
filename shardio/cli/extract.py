"""`shardio extract`"""

import json
import shlex
from array import array
from functools import partial
from typing import Annotated

from typer import Argument, Option

from shardio.cli.options import AsJson, Corpora, Jobs, StorageJson, parse_storage_options
from shardio.cli.sample_options import KeyFile, Keys, Limit, Where, select_samples
from shardio.cli.terminal import format_count, print_stdout
from shardio.errors import SettingsError
from shardio.packing.progress import show_progress


def run_extract(
    corpora: Corpora,
    dest: Annotated[str, Argument(metavar="DEST", help="The output directory or URL.")],
    key: Keys = None,
    key_file: KeyFile = None,
    where: Where = None,
    limit: Limit = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files at DEST.")] = False,
    jobs: Jobs = None,
    storage_options: StorageJson = "{}",
    as_json: AsJson = False,
) -> None:
    """Write the selected samples, by default all, to audio files, arrays and a manifest."""
    from shardio.concurrency import get_cpu_count
    from shardio.corpus.concat_index import ConcatIndex
    from shardio.corpus.operations.extract import MANIFEST_FILE, extract_samples
    from shardio.storage import urls
    from shardio.storage.options import RemoteOptions
    from shardio.storage.resolver import StoreResolver

    options = parse_storage_options(storage_options)
    index = ConcatIndex(corpora, options, RemoteOptions())
    store, _ = StoreResolver(corpora[0], options).resolve_url(urls.join(dest or ".", MANIFEST_FILE))
    # The selection is completed first, so that an invalid key or condition leaves no partial output.
    row_ids = array("L", (sample.row_id for sample in select_samples(index, key, key_file, where, limit)))
    if not row_ids:
        raise SettingsError(f"{index}: no sample matches the selection, so nothing was written")
    with show_progress("samples") as on_progress:
        pack_options = extract_samples(
            index,
            row_ids,
            store,
            overwrite=overwrite,
            jobs=jobs or get_cpu_count(),
            on_progress=partial(on_progress, "Extracting", len(row_ids)),
        )

    manifest_url = store.get_url(MANIFEST_FILE)
    pack_command = shlex.join(["shardio", "pack", manifest_url, "DEST", *pack_options])
    if as_json:
        print_stdout(json.dumps({"manifest": manifest_url, "samples": len(row_ids), "pack": pack_command}))
    else:
        print_stdout(f"{store}: {format_count(len(row_ids), 'sample')}. To pack them again: {pack_command}")
