"""`--format folder`: audio files at any depth, each with optional sidecar files of the same stem."""

import logging
import posixpath
import re

from shardio.errors import SettingsError, ShardioError
from shardio.format.rows import MAX_ROW_BYTES, Row
from shardio.importers.file_names import (
    DOCUMENTATION_PATTERN,
    compile_patterns,
    create_path_filter,
    get_extension,
    is_audio,
    split_at_first_dot,
    strip_extension,
)
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.sidecars import add_sidecar, match_sidecars
from shardio.importers.record import Audio, Records, SampleParts
from shardio.storage import urls

_SIDECAR_EXTENSIONS = ("txt", "lab", "json")
_ANNOTATION_EXTENSIONS = frozenset(
    "txt lab trn trans transcript text stm ctm trs textgrid srt vtt eaf cha wrd xml csv tsv psv jsonl data".split()  # noqa: SIM905
)
_TRANSCRIPT_NAME_PATTERN = re.compile(r"transcri|prompts|(^|/)(text|txt|trans)[./]|(^|/)text$", re.IGNORECASE)
_TOKEN_PATTERN = re.compile(r"[^\s,;|:\"'/\\()<>=]+")
_VOXCELEB_PATH_PATTERN = re.compile(r"(?:^|/)(id\d{5})/[\w-]{11}/\d{5}\.\w+$")
_MAX_INSPECTED_FILES = 100

_logger = logging.getLogger("shardio")


def matches_format(source: InputPath) -> bool:
    """Return whether `source` has the extension of an audio file."""
    return is_audio(source.name)


def read_records(source: InputPath) -> Records:
    """Yield a record for the audio file `source`, or for each audio file below the directory `source`.

    The key is the file's relative path, with its extension.

    Raises:
        ShardioError: There is no audio file, or `include` and `exclude` select none.
        SettingsError: The directory has transcripts in an unknown layout, and `format` is not set.
    """
    if source.is_directory:
        directory = source
        paths = list(source.walk_files())
        audio_paths = [path for path in paths if is_audio(path)]
    else:
        directory = source.parent
        sidecar_names = (f"{strip_extension(source.name)}.{extension}" for extension in _SIDECAR_EXTENSIONS)
        paths = [source.name, *(name for name in sidecar_names if (directory / name).exists())]
        audio_paths = [source.name]
    selected_paths = _select_audio_paths(source, audio_paths)
    sidecars_by_stem = _find_sidecars(source, audio_paths, paths)
    if source.is_directory:
        selected_paths = source.select_splits(selected_paths)
        if not source.options.format:
            _validate_no_unread_transcripts(source, paths, selected_paths, sidecars_by_stem)

    def convert_path(path: str) -> SampleParts:
        fields: Row = {}
        if speaker := _VOXCELEB_PATH_PATTERN.search(path):
            fields["speaker"] = speaker[1]
        for name in sidecars_by_stem.get(strip_extension(path), ()):
            with (directory / name).open() as file:
                data = file.read(MAX_ROW_BYTES + 1)
            add_sidecar(fields, name, get_extension(name), data if len(data) <= MAX_ROW_BYTES else None)
        return source.key_prefix + path, {"audio": Audio((directory / path).file_range)}, fields

    for path in selected_paths:
        yield from source.records([(0, path)], convert_path, urls.join(directory.redacted_url, path))


def _select_audio_paths(source: InputPath, audio_paths: list[str]) -> list[str]:
    """Return the `audio_paths` that pass `include` and `exclude`. Raise `ShardioError` if none does."""
    if not audio_paths:
        raise ShardioError(f"{source.redacted_url}: it has no audio files and no manifest in a known format")
    selected_paths = list(filter(create_path_filter(source.options), audio_paths))
    if not selected_paths:
        raise ShardioError(
            f"{source.redacted_url}: none of its {len(audio_paths):,} audio files passes --include and --exclude, "
            "and it has no manifest in a known format"
        )
    return selected_paths


def _validate_no_unread_transcripts(
    directory: InputPath, paths: list[str], audio_paths: list[str], sidecars_by_stem: dict[str, list[str]]
) -> None:
    """Raise if a file that is not a sidecar seems to hold the transcripts of audio that has none."""
    untranscribed_paths = [path for path in audio_paths if not sidecars_by_stem[strip_extension(path)]]
    file_names = {posixpath.basename(path) for path in untranscribed_paths}
    stems = set(map(strip_extension, file_names))
    recording_ids = {split_at_first_dot(name)[0] for name in file_names}
    sidecars = {path for group in sidecars_by_stem.values() for path in group}
    is_excluded = compile_patterns(directory.options.exclude)
    candidates = [
        path
        for path in paths
        if (get_extension(path) in _ANNOTATION_EXTENSIONS or not get_extension(path))
        and not (path in sidecars or is_excluded(path) or DOCUMENTATION_PATTERN.fullmatch(path))
    ]
    audio_names = file_names | {stem for stem in stems if len(stem) > 3 or (stem.isidentifier() and len(stem) > 1)}
    for index, path in enumerate(candidates if stems else ()):
        name = posixpath.basename(path)
        is_ambiguous_sidecar = sidecars and get_extension(path) in _SIDECAR_EXTENSIONS  # It gets a warning.
        is_transcript = (
            (not is_ambiguous_sidecar and split_at_first_dot(name)[0] in recording_ids)
            or (not sidecars and _TRANSCRIPT_NAME_PATTERN.search(path))
            or (index < _MAX_INSPECTED_FILES and _has_annotated_name((directory / path).head, audio_names, stems))
        )
        if is_transcript:
            raise SettingsError(
                f"{(directory / path).redacted_url} seems to hold transcripts, but its layout is unknown. Write a "
                "manifest with the columns path and text, or pass --format folder to import the audio without it",
                parameter="format",
            )


def _has_annotated_name(text: str, audio_names: set[str], stems: set[str]) -> bool:
    """Return whether `text` annotates audio files, unlike a list of files or checksums.

    One line with any of `audio_names` suffices. `stems` can be as short as `1`, so they have to start most lines.
    """
    lines = [
        _TOKEN_PATTERN.findall(line)
        for line in text.splitlines()
        if re.search(r"\S[\s|,;]+\S", line) and not re.match(r"[0-9a-f]{32}", line)
    ]
    annotation_count = sum(not stems.isdisjoint(tokens[:1]) for tokens in lines)
    return annotation_count > len(lines) / 2 or any(not audio_names.isdisjoint(tokens) for tokens in lines)


def _find_sidecars(source: InputPath, audio_paths: list[str], paths: list[str]) -> dict[str, list[str]]:
    """Return the sidecar files among `paths`, by audio stem. Warn about transcripts that match no audio file."""
    is_excluded = compile_patterns(source.options.exclude)
    candidates = [path for path in paths if get_extension(path) in _SIDECAR_EXTENSIONS and not is_excluded(path)]
    sidecars_by_stem, unmatched_paths = match_sidecars(map(strip_extension, audio_paths), candidates)
    unmatched_transcripts = [path for path in unmatched_paths if get_extension(path) != "json"]
    if unmatched_transcripts:
        _logger.warning(
            "%s: %d text files, such as %r, have no audio file with the same stem",
            source.redacted_url,
            len(unmatched_transcripts),
            unmatched_transcripts[0],
        )
    return sidecars_by_stem
