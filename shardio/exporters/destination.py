"""The output directory of an export, and the order of writes that keeps a partial export unreadable.

None of the formats has a manifest of its shards, so a tool would read whichever of them exist. An export therefore
starts by writing a placeholder, which every tool rejects, under the name of its manifest or first shard. Replacing the
placeholder atomically is the last write. It contains a fingerprint, by which the same export resumes after a kill.
"""

import re
from contextlib import suppress

from shardio.corpus.concat_index import ConcatIndex
from shardio.errors import MissingFileError, SettingsError
from shardio.format import layout
from shardio.format.media import MEDIA_KEY
from shardio.format.rows import encode_json
from shardio.storage import urls
from shardio.storage.local import PARTIAL_PREFIX
from shardio.storage.store import Store

_PLACEHOLDER_MESSAGE = "This export is incomplete. Run `shardio export` again to finish it"
_FIRST_FILE_PATTERN = re.compile(r"manifest\.jsonl|cuts\.jsonl\.gz|data-00000-of-\d{5,}\.(parquet|tar)")
_SHARD_PATTERN = re.compile(r"data-\d{5,}-of-\d{5,}\.(parquet|tar)")
_MEDIA_DIRECTORY_PATTERN = re.compile(r"media-\d{5,}-.+/")


def format_shard_names(shard_count: int, extension: str) -> list[str]:
    """Return the names of an export's shards. They contain the count, so a missing one is evident."""
    return [f"data-{index:05d}-of-{shard_count:05d}.{extension}" for index in range(shard_count)]


def validate_outside_corpora(store: Store, index: ConcatIndex) -> None:
    """Raise `SettingsError` if `store` is a corpus, or is inside one of `index`."""
    for corpus in index.corpora:
        if _is_within(str(store), str(corpus.store)):
            raise SettingsError(
                f"{store} is the source {corpus.store}, or is inside it. Use a separate output directory",
                parameter="dest",
            )
    if layout.MANIFEST_FILE in _list_names(store):
        raise SettingsError(f"{store} contains a corpus. Use a separate output directory", parameter="dest")


def start_export(store: Store, index: ConcatIndex, first_name: str, fingerprint: str, overwrite: bool) -> set[str]:
    """Prepare `store` for an export of `index`, and write the placeholder `first_name` unless it is there already.

    Returns:
        The files that an interrupted run of the same export has finished.

    Raises:
        SettingsError: `store` has other files and `overwrite` is False, or it has media to which `index` refers.
    """
    placeholder = _encode_placeholder(fingerprint)
    all_names = _list_names(store)
    names = [name for name in all_names if not name.startswith(PARTIAL_PREFIX)]
    finished_names = set()
    if first_name in names and store.read_range(first_name, 0, len(placeholder)) == placeholder:
        finished_names = set(names) - {first_name}
    else:
        if names and not overwrite:
            raise SettingsError(
                f"{store} is not empty: it contains {min(names)!r}. Use another output directory, or pass --overwrite "
                "to replace a previous export",
                parameter="overwrite",
            )
        if names:
            _validate_no_source_media(store, index)
            _delete_previous_export(store, names)
        with store.create_file(first_name, exclusive=True) as file:
            file.write(placeholder)
    if partial_names := set(all_names).difference(names):
        store.remove_files(partial_names)
    return finished_names


def _encode_placeholder(fingerprint: str | None) -> bytes:
    """Return a manifest with a bad row. `shardio pack` would skip any other text, and read the media files alone."""
    return encode_json({"audio_filepath": _PLACEHOLDER_MESSAGE, "fingerprint": fingerprint}) + b"\n"


def _delete_previous_export(store: Store, names: list[str]) -> None:
    """Delete those of `names` that an export writes. What a kill leaves of them is unreadable."""
    first_names = list(filter(_FIRST_FILE_PATTERN.fullmatch, names))
    for name in first_names:
        store.write_file(name, _encode_placeholder(None))
    for directory in filter(_MEDIA_DIRECTORY_PATTERN.fullmatch, names):
        store.remove_files(store.list_file_sizes(directory.rstrip("/")))
    store.remove_files([name for name in names if _SHARD_PATTERN.fullmatch(name) and name not in first_names])
    store.remove_files(first_names)


def _validate_no_source_media(store: Store, index: ConcatIndex) -> None:
    """An indexed corpus can refer to the files of a previous export."""
    if not any("elsewhere" in counts for counts in index.media.values()):
        return
    for row in index.iterate_rows():
        for entry in row[MEDIA_KEY].values():
            if "file" in entry and _is_within(entry["file"], str(store)):
                raise SettingsError(
                    f"{store} contains the media of sample {row['key']!r} of {index}. Use a separate output directory",
                    parameter="dest",
                )


def _is_within(url: str, directory_url: str) -> bool:
    return f"{urls.to_canonical(url)}/".startswith(urls.to_canonical(directory_url).rstrip("/") + "/")


def _list_names(store: Store) -> list[str]:
    with suppress(MissingFileError):
        return store.list_directory()
    return []
