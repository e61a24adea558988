"""Export samples as audio files, `.npy` files and a JSON Lines manifest that `shardio pack` can read."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from copy import deepcopy
from functools import partial

from shardio.audio.arrays import encode_array
from shardio.audio.encode import encode_audio, find_lossless_bit_depth
from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.concat_index import ConcatIndex
from shardio.corpus.reader import LazySample, SampleReader, decode_entry, request_samples
from shardio.errors import SettingsError
from shardio.format.media import ARRAY_FORMAT, MediaEntry, read_array
from shardio.format.messages import MESSAGES_FIELD, is_clip_name, iterate_audio_parts
from shardio.format.rows import Row, encode_json
from shardio.storage.local import LocalStore
from shardio.storage.store import Store

MANIFEST_FILE = "manifest.jsonl"

_MAX_NAME_BYTES = 160
_UNSAFE_NAME_PATTERN = re.compile(r"[^\w.-]|^[.-]|^$")
_DURATION_TOLERANCE_SECONDS = 0.01
_THREADS_PER_JOB = 4
"""The threads mostly wait for I/O."""
DECODING_KEYS = frozenset({"start", "gain", "select", "head"})
"""If an entry has one of these keys, its stored bytes alone are not a file with the sample's audio."""


def extract_samples(
    index: ConcatIndex,
    row_ids: Iterable[int],
    destination: Store,
    *,
    overwrite: bool = False,
    jobs: int = 1,
    on_progress: Callable[[int], None] = lambda sample_count: None,
) -> list[str]:
    """Write samples to one directory for each media field. The manifest is committed last.

    Args:
        index: The corpora to read.
        row_ids: The ids of the samples, without duplicates.
        destination: The output directory.
        overwrite: Allow existing output files to be replaced.
        jobs: The degree of parallelism.
        on_progress: Called with 1 after each sample.

    Returns:
        The command-line options with which `shardio pack` reads the manifest.

    Raises:
        SettingsError: Output files exist, and `overwrite` is False.
        CorruptShardError: A sample is corrupt.
    """
    directories = allocate_directories(index.media)
    existing_files = _list_existing_files(destination, directories.values())
    if existing_files and not overwrite:
        raise SettingsError(
            f"{destination.get_url(existing_files[0])} already exists. Use another output directory, or --overwrite"
        )
    # If this run fails, a previous manifest must not describe files that the run has replaced.
    destination.remove_files([MANIFEST_FILE])

    write_sample = partial(_write_sample, destination, directories, _select_audio_column(index))
    stems = FileNameAllocator()
    written_media: set[str] = set()
    has_clips = False
    thread_count = _THREADS_PER_JOB * jobs
    with (
        SampleReader(index) as reader,
        ThreadPool(thread_count, "extract") as pool,
        destination.create_file(MANIFEST_FILE) as manifest,
    ):
        samples = request_samples(reader, row_ids)
        tasks = ((sample, stems.allocate_name(sample.row["key"], sample.row_id)) for sample in samples)
        for manifest_row, media_names in map_ordered(pool, write_sample, tasks, 2 * thread_count):
            manifest.write(encode_json(manifest_row) + b"\n")
            written_media.update(name for name in media_names if name == "audio" or name in manifest_row)
            has_clips |= any(name != "audio" and name not in manifest_row for name in media_names)
            on_progress(1)
    return _build_pack_options(index, [name for name in directories if name in written_media], has_clips)


class FileNameAllocator:
    """Allocates safe file names that are unique even on a file system that folds case and normalizes Unicode."""

    def __init__(self, *reserved_names: str) -> None:
        self._name_hashes = set(map(hash, reserved_names))

    def allocate_name(self, text: str, unique_id: int) -> str:
        """Return a name derived from `text`. A collision appends `~` and `unique_id`; no other name contains `~`."""
        name = _UNSAFE_NAME_PATTERN.sub("_", text[-_MAX_NAME_BYTES:])
        name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        name_hash = hash(unicodedata.normalize("NFKD", name.casefold()))
        if name_hash in self._name_hashes:
            return f"{name}~{unique_id}"
        self._name_hashes.add(name_hash)
        return name


def allocate_directories(media_names: Iterable[str]) -> dict[str, str]:
    """Return the name of the output directory of each media field."""
    allocator = FileNameAllocator(MANIFEST_FILE)
    return {name: allocator.allocate_name(name, position) for position, name in enumerate(media_names)}


def _list_existing_files(destination: Store, directories: Iterable[str]) -> list[str]:
    """Return the existing files that an extraction to `directories` might replace."""
    file_names = [MANIFEST_FILE] if MANIFEST_FILE in destination.list_file_sizes() else []
    for directory in directories:
        file_names.extend(destination.list_file_sizes(directory))
    return file_names


def _select_audio_column(index: ConcatIndex) -> str:
    """Return the manifest key for the `audio` field. `pack` requires `audio_filepath` in all rows if any has it."""
    audio_sample_count = sum(index.media.get("audio", {}).get("sample_rates", {}).values())
    return "audio_filepath" if audio_sample_count == index.sample_count else "audio"


def _build_pack_options(index: ConcatIndex, media_names: Iterable[str], has_clips: bool) -> list[str]:
    """Return the options that `shardio pack` needs for a manifest with the fields `media_names`."""
    has_main_audio = _select_audio_column(index) == "audio_filepath"
    options = [] if has_main_audio else ["--audio-field", ""]
    if not has_main_audio and not has_clips:
        options = ["--format", "nemo", *options]  # This format ignores audio parts, so clips rule it out.
    for name in media_names:
        if name == "audio" and has_main_audio:
            continue
        option = "--extra-audio-field" if index.is_audio(name) else "--array-field"
        options += [option, name]
    return options


def _write_sample(
    destination: Store, directories: dict[str, str], audio_column: str, task: tuple[LazySample, str]
) -> tuple[Row, list[str]]:
    """Write the files of `task`, a sample and its file stem. Return its manifest row and its media names."""
    sample, stem = task
    paths = {}
    for name, (extension, data) in sample.read_media(encode_file).items():
        paths[name] = f"{directories[name]}/{stem}.{extension}"
        write_loose_file(destination, paths[name], data)
    return _build_manifest_row(sample.row, paths, audio_column, _get_audio_duration(sample)), list(paths)


def _get_audio_duration(sample: LazySample) -> float | None:
    for media_ref, _ in sample.media:
        if media_ref.name == "audio" and "sample_rate" in media_ref.entry:
            return media_ref.entry["frames"] / media_ref.entry["sample_rate"]
    return None


def encode_file(data: bytes, entry: MediaEntry) -> tuple[str, bytes]:
    """Return a file's extension and content. Audio keeps its stored bytes if possible, or becomes a lossless WAV."""
    if entry["format"] == ARRAY_FORMAT:
        return ARRAY_FORMAT, encode_array(read_array(data, entry))
    if DECODING_KEYS.isdisjoint(entry):
        return re.sub(r"\W", "_", entry["format"]), data
    return "wav", encode_lossless_wav(data, entry)


def encode_lossless_wav(data: bytes, entry: MediaEntry) -> bytes:
    """Return a WAV file with exactly the values that a loader decodes for `entry`."""
    waveform = decode_entry(data, entry)
    return encode_audio(waveform, entry["sample_rate"], "wav", find_lossless_bit_depth(waveform))


def write_loose_file(destination: Store, name: str, data: bytes) -> None:
    """Write a file. Like `tar` and `cp`, skip the fsync of each local file, which would dominate the run time."""
    if not isinstance(destination, LocalStore):
        destination.write_file(name, data)
        return
    with destination.translate_os_errors(name) as path:
        with suppress(FileNotFoundError):
            os.unlink(path)  # If it is a link, its target must not be modified.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            file.write(data)


def _build_manifest_row(row: Row, paths: dict[str, str], audio_column: str, duration: float | None) -> Row:
    """Return `row` with the `paths` of its files, and with `duration` unless its stored duration is accurate."""
    if any(map(is_clip_name, paths)):
        row, paths = _insert_clip_paths(row, paths)
    added_fields: Row = {audio_column if name == "audio" else name: path for name, path in paths.items()}
    if duration and not _matches_duration(row.get("duration"), duration):
        added_fields["duration"] = duration
    return {"key": row["key"], **added_fields, **rename_conflicting_fields(row, added_fields, paths)}


def _insert_clip_paths(row: Row, paths: dict[str, str]) -> tuple[Row, dict[str, str]]:
    """Return a copy of `row` with each clip's path in its audio part, and the remaining `paths`."""
    row = deepcopy(row)
    remaining_paths = dict(paths)
    for part in iterate_audio_parts(row.get(MESSAGES_FIELD)):
        name = str(part.get("audio"))
        if name in paths:
            part["audio"] = paths[name]
            remaining_paths.pop(name, None)
    return row, remaining_paths


def _matches_duration(value: object, duration: float) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value - duration) < _DURATION_TOLERANCE_SECONDS


def is_extracted_path(row: Row, name: str, directory: str) -> bool:
    """Return whether the field `name` is a path that `extract` wrote to `directory`, in place of `source_<name>`.

    Such a path is not kept as provenance, or each round of `extract` and `pack` would add a field.
    """
    return f"source_{name}" in row and str(row[name]).startswith(f"{directory}/")


def rename_conflicting_fields(row: Row, added_names: Collection[str], media_names: Iterable[str]) -> Row:
    """Add the prefix `source_` to each field that would make `pack` read another file, segment it or skip the row."""
    control_names = {"offset", "_skipme", "channel_selector"}
    for name in media_names:
        control_names.update((f"{name}_offset".lower(), f"{name}_duration".lower()))
    replaces_path = "audio_filepath" in added_names and "audio_filepath" in row
    if replaces_path and is_extracted_path(row, "audio_filepath", "audio"):
        row = {name: value for name, value in row.items() if name != "audio_filepath"}
    return prefix_fields(row, [name for name in row if name in added_names or name.lower() in control_names])


def prefix_fields(row: Row, names: Collection[str]) -> Row:
    """Return a copy of `row` in which each of `names` has the prefix `source_`, repeated until the name is unused."""
    fields: Row = {}
    for name, value in row.items():
        new_name = name
        if name in names:
            while new_name in row or new_name in fields:
                new_name = f"source_{new_name}"
        fields[new_name] = value
    return fields
