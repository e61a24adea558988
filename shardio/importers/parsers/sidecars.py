"""Sidecar files: the small text and JSON files that hold the fields of an audio file in a directory or a tar."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from shardio.errors import BadSampleError
from shardio.format.rows import Row
from shardio.importers.fields import rename_conflicting_field
from shardio.importers.file_names import get_extension, strip_extension

_PICKLE_EXTENSIONS = ("pth", "pt", "pkl", "pickle", "pyd", "ckpt", "joblib")
_FIELD_NAMES_BY_SUFFIX = {"txt": "text", "lab": "text", "spk": "speaker"}


def add_sidecar(fields: Row, name: str, suffix: str, data: bytes | None) -> None:
    """Parse a sidecar file, and add its content to `fields`.

    If the sample's `KEY.json` and another sidecar disagree on a field, the JSON value is kept as `source_<field>`.

    Args:
        fields: The sample's fields, which are modified in place.
        name: The sidecar's file name.
        suffix: The part of `name` after the sample's key and the dot. It determines the field name.
        data: The sidecar's content, or None if it is binary or too large.

    Raises:
        BadSampleError: If the sidecar is a pickle, is not UTF-8 text, or is invalid JSON.
    """
    extension = get_extension(name)
    if extension in _PICKLE_EXTENSIONS:
        raise BadSampleError(f"{name!r} is a pickle, which is never loaded, because unpickling can run code")
    text = _decode_text(name, data)
    is_main_json = suffix.lower() == "json"
    new_fields: Row
    if extension == "json":
        value = _parse_json(name, text)
        new_fields = value if is_main_json and isinstance(value, dict) else {suffix.removesuffix(".json"): value}
    else:
        field_name = _FIELD_NAMES_BY_SUFFIX.get(suffix.lower(), suffix.removesuffix(".txt"))
        new_fields = {field_name: text.replace("\r\n", "\n").strip()}

    conflicting_names = [field for field in new_fields if field in fields and fields[field] != new_fields[field]]
    for field_name in conflicting_names:
        rename_conflicting_field(new_fields if is_main_json else fields, field_name)
    fields.update(new_fields)


def match_sidecars(stems: Iterable[str], paths: Iterable[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Assign sidecar files to audio files.

    A sidecar belongs to the audio with the same path. It can also be in another directory, as with `wav/` and `txt/`,
    if its base name is unique among both the audio files and the unmatched sidecars.

    Args:
        stems: The paths of the audio files, without their extensions.
        paths: The paths of the sidecar files.

    Returns:
        The sidecar paths of each stem, and the paths that match no stem.
    """
    paths_by_stem: dict[str, list[str]] = {stem: [] for stem in stems}
    unmatched_by_base_name: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        stem = strip_extension(path)
        if stem in paths_by_stem:
            paths_by_stem[stem].append(path)
        else:
            unmatched_by_base_name[posixpath.basename(stem)].append(path)
    if not unmatched_by_base_name:
        return paths_by_stem, []

    stems_by_base_name = defaultdict(list)
    for stem in paths_by_stem:
        stems_by_base_name[posixpath.basename(stem)].append(stem)
    for base_name, audio_stems in stems_by_base_name.items():
        sidecar_stems = set(map(strip_extension, unmatched_by_base_name.get(base_name, ())))
        is_unambiguous = len(audio_stems) == 1 and len(sidecar_stems) == 1
        if is_unambiguous and not paths_by_stem[audio_stems[0]]:
            paths_by_stem[audio_stems[0]] = unmatched_by_base_name.pop(base_name)
    return paths_by_stem, [path for group in unmatched_by_base_name.values() for path in group]


def _decode_text(name: str, data: bytes | None) -> str:
    if data is not None and b"\0" not in data:
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError:
            pass
    raise BadSampleError(f"{name!r} is not audio, .npy, or UTF-8 text of up to 16 MiB. Convert it, or pass --exclude")


def _parse_json(name: str, text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise BadSampleError(f"{name!r} is not JSON: {error}") from None
