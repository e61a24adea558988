"""Public corpora with one audio file per utterance, whose transcripts name the audio by id instead of by path.

Each is a `_Layout`: patterns that recognize its files, and a parser for its transcripts. The audio can be at any depth,
and inside nested archives.
"""

import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import from_json

from shardio.errors import SettingsError, ShardioError
from shardio.format.rows import Row
from shardio.importers.archive_index import ArchiveIndex
from shardio.importers.archives import scan_archive
from shardio.importers.file_names import ARCHIVE_PATTERN, create_path_filter, is_audio, strip_extension
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.kaldi_tables import split_entry
from shardio.importers.record import Audio, Problem, Record, Records
from shardio.importers.splits import TRAINING_SPLIT

_MAX_UNTRANSCRIBED_FILES = 1000
"""No official release has more, so a larger count means that the transcripts are incomplete."""

_logger = logging.getLogger("shardio")

type _Entries = Iterator[tuple[str, Row]]
"""Pairs of an utterance id and its fields."""


class _Layout(NamedTuple):
    """The structure of one corpus. Patterns match the end of a path, from the start of a component, in any case.

    Attributes:
        name: The corpus's name, for messages.
        annotation_pattern: Matches the files with transcripts or split lists.
        audio_pattern: Matches an audio path without its extension. The group `id` is the utterance id, and every
            other named group is a field.
        parse_line: Parses a line of an annotation file, given the file's path. It can raise `ValueError`.
        may_lack_audio: Whether the official release annotates audio that it does not have.
        untranscribed_pattern: Matches the audio paths that lack a transcript in the official release. They are skipped.
        sidecar_suffix: Replaces an audio file's extension to give its transcript, if no annotation file has that.
        default_fields: The fields of audio that no annotation names. None means that each file needs an annotation.
        uses_path_keys: Whether keys are relative paths, as for a plain directory, instead of file stems.
    """

    name: str
    annotation_pattern: str
    audio_pattern: str
    parse_line: Callable[[str, str], _Entries]
    may_lack_audio: bool = False
    untranscribed_pattern: str = "(?!)"
    sidecar_suffix: str | None = None
    default_fields: Row | None = None
    uses_path_keys: bool = False


def _validate_integers(*cells: str) -> None:
    if not all(map(str.isdecimal, cells)):
        raise ValueError(f"expected integers, got {cells}")


def _parse_id_and_text(line: str, path: str) -> _Entries:
    utterance_id, text = split_entry(line)
    yield utterance_id, {"text": text}


def _parse_libritts(line: str, path: str) -> _Entries:
    utterance_id, original_text, text = line.split("\t")
    yield utterance_id, {"text": text, "original_text": original_text}


def _parse_fleurs(line: str, path: str) -> _Entries:
    sentence_id, file_name, raw_text, text, _, frame_count, gender = line.split("\t")
    _validate_integers(sentence_id, frame_count)
    yield strip_extension(file_name), {"text": text, "raw_transcription": raw_text, "id": sentence_id, "gender": gender}


def _parse_aishell3(line: str, path: str) -> _Entries:
    file_name, *tokens = line.split()  # Each character is followed by its pinyin.
    yield strip_extension(file_name), {"text": "".join(tokens[::2]), "pinyin": " ".join(tokens[1::2])}


def _parse_vctk(line: str, path: str) -> _Entries:
    yield strip_extension(posixpath.basename(path)), {"text": line.strip()}


def _parse_timit(line: str, path: str) -> _Entries:
    start_frame, end_frame, text = line.split(maxsplit=2)
    _validate_integers(start_frame, end_frame)
    yield "/".join(strip_extension(path).split("/")[-2:]), {"text": text.strip()}


def _parse_peoples_speech(line: str, path: str) -> _Entries:
    document = from_json(line)
    clips = document["training_data"]
    for name, text in zip(clips["name"], clips["label"], strict=True):
        yield strip_extension(posixpath.basename(name)), {"text": text, "identifier": document["identifier"]}


def _parse_speech_commands(line: str, path: str) -> _Entries:
    yield strip_extension(line.strip()), {"split": "test" if path.endswith("testing_list.txt") else "validation"}


def _parse_voxceleb(line: str, path: str) -> _Entries:
    speaker, _, gender, *_, subset = re.split(r"\s*[\t,]\s*", line.strip())
    if subset in ("dev", "test"):  # VoxCeleb's `dev` is its training split.
        yield speaker, {"gender": gender, "split": TRAINING_SPLIT if subset == "dev" else subset}


_LAYOUTS = (
    _Layout(
        "LibriTTS",
        r"\d+_\d+\.trans\.tsv",
        r"(?P<id>(?P<speaker>\d+)_(?P<chapter>\d+)_\d+_\d+)",
        _parse_libritts,
        may_lack_audio=True,
        sidecar_suffix=".normalized.txt",
    ),
    _Layout("MLS", r"transcripts\.txt", r"(?P<id>(?P<speaker>\d+)_(?P<book>\d+)_\d+)", _parse_id_and_text),
    _Layout("FLEURS", r"(train|dev|test)\.tsv", r"(?P<id>\d+)", _parse_fleurs),
    _Layout(
        "AISHELL-1",
        r"aishell_transcript[^/]*\.txt",
        r"(?P<id>BAC\d+(?P<speaker>S\d+)W\d+)",
        _parse_id_and_text,
        may_lack_audio=True,
        untranscribed_pattern=r"BAC[^/]+",
    ),
    _Layout(
        "AISHELL-3",
        r"content\.txt",
        r"(?P<id>(?P<speaker>SSB\d{4})\d+)",
        _parse_aishell3,
        may_lack_audio=True,
        untranscribed_pattern=r"SSB[^/]+",
    ),
    _Layout(
        "VCTK",
        r"txt/[ps]\d+/[ps]\d+_\d+\.txt",
        r"(?P<id>(?P<speaker>[ps]\d+)_\d+)(_(?P<microphone>mic\d))?",
        _parse_vctk,
        may_lack_audio=True,
        untranscribed_pattern=r"p315_[^/]+",
        uses_path_keys=True,
    ),
    _Layout(
        "TIMIT",
        r"dr\d/\w+/s[aix]\d+\.txt",
        r"(?P<dialect>dr\d)/(?P<id>(?P<speaker>\w+)/s[aix]\d+)",
        _parse_timit,
        uses_path_keys=True,
    ),
    _Layout(
        "People's Speech",
        r"((clean|dirty)(_sa)?|validation|test)\.json",
        r"(?P<id>[^/]+)",
        _parse_peoples_speech,
    ),
    _Layout(
        "Speech Commands",
        r"(testing|validation)_list\.txt",
        r"(?P<id>(?P<text>[^/]+)/(?P<speaker>[0-9a-f]+)_nohash_\d+)",
        _parse_speech_commands,
        may_lack_audio=True,
        untranscribed_pattern=r"_background_noise_/[^/]+",
        default_fields={"split": TRAINING_SPLIT},
        uses_path_keys=True,
    ),
    _Layout(
        "VoxCeleb",
        r"vox[12]_meta\.csv",
        r"(?P<id>(?P<speaker>id\d+))/(?P<video>[^/]+)/\d+",
        _parse_voxceleb,
        may_lack_audio=True,  # The table also lists the speakers of the archives that were not downloaded.
        uses_path_keys=True,
    ),
)


def matches_directory(directory: InputPath, paths: Sequence[str]) -> bool:
    """Return whether `directory`, which has the files `paths`, is a known corpus."""
    return _find_layout(directory, paths) is not None


def read_records(directory: InputPath) -> Records:
    """Yield a record for each audio file of the corpus in `directory`.

    Raises:
        ShardioError: The corpus is unknown, or an annotation file is malformed.
    """
    paths = list(directory.walk_files())
    layout = _find_layout(directory, paths)
    if not layout:
        names = ", ".join(layout.name for layout in _LAYOUTS)
        raise SettingsError(f"{directory.redacted_url} does not have the layout of {names}. Omit --format")
    annotations = _read_annotations(directory, layout, paths)
    audio_files = _list_audio_files(directory, paths)
    audio_regex = _compile_path_pattern(layout.audio_pattern)
    matches = {path: audio_regex.search(strip_extension(path)) for path in audio_files}

    untranscribed_regex = _compile_path_pattern(layout.untranscribed_pattern)
    known_gaps: list[Problem] = []
    used_annotation_paths = set()
    has_split_field = any("split" in fields for _, fields in annotations.values())
    for path in _select_audio_paths(directory, list(audio_files), has_split_field):
        audio_file = audio_files[path]
        match = matches[path]
        annotation_path, fields = annotations.get(match["id"] if match else "", ("", layout.default_fields))
        if fields is None and layout.sidecar_suffix:
            sidecar = audio_file.parent / (strip_extension(audio_file.name) + layout.sidecar_suffix)
            fields = {"text": sidecar.head.strip()} if sidecar.exists() else None
        if not match or fields is None:
            problem = Problem(audio_file.redacted_url, 0, None, f"the file has no {layout.name} transcript")
            if untranscribed_regex.search(path) and len(known_gaps) < _MAX_UNTRANSCRIBED_FILES:
                known_gaps.append(problem)
            else:
                yield problem
            continue
        used_annotation_paths.add(annotation_path)
        path_fields = {name: value for name, value in match.groupdict().items() if value and name != "id"}
        key = directory.key_prefix + path if layout.uses_path_keys else strip_extension(audio_file.name)
        yield Record(audio_file.redacted_url, 0, key, {"audio": Audio(audio_file.file_range)}, fields | path_fields)

    audio_ids = {match["id"] for match in matches.values() if match}
    for utterance_id, (path, _) in annotations.items():
        if utterance_id not in audio_ids and path in used_annotation_paths:
            problem = Problem((directory / path).redacted_url, 0, None, f"{utterance_id!r} has no audio file")
            if layout.may_lack_audio:
                known_gaps.append(problem)
            else:
                yield problem
    if not used_annotation_paths:
        yield from known_gaps
    elif known_gaps:
        _logger.warning("skipped %d incomplete %s utterances, such as %s", len(known_gaps), layout.name, known_gaps[0])


def _compile_path_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|/)(?:{pattern})$", re.IGNORECASE)


def _find_layout(directory: InputPath, paths: Sequence[str]) -> _Layout | None:
    """Return the first layout whose first annotation parses, and whose audio is present or may be in archives."""
    audio_stems = [strip_extension(path) for path in paths if is_audio(path)]
    other_paths = [path for path in paths if not is_audio(path)]
    has_only_archives = not audio_stems and any(map(ARCHIVE_PATTERN.search, other_paths))
    for layout in _LAYOUTS:
        path = next(filter(_compile_path_pattern(layout.annotation_pattern).search, other_paths), None)
        if path is None:
            continue
        try:
            _, first_line = next((directory / path).lines())
            entries = list(layout.parse_line(first_line, path))
        except ValueError, KeyError, TypeError, StopIteration, ShardioError:
            continue
        audio_regex = _compile_path_pattern(layout.audio_pattern)
        if has_only_archives:
            if all(audio_regex.search(utterance_id) for utterance_id, _ in entries):
                return layout
        elif any(map(audio_regex.search, audio_stems)):
            return layout
    return None


def _read_annotations(directory: InputPath, layout: _Layout, paths: Sequence[str]) -> dict[str, tuple[str, Row]]:
    """Return the annotation file and the fields of each utterance id."""
    annotations: dict[str, tuple[str, Row]] = {}
    for path in filter(_compile_path_pattern(layout.annotation_pattern).search, paths):
        annotation_file = directory / path
        for line_number, line in annotation_file.lines():
            location = f"{annotation_file.redacted_url}:{line_number}"
            try:
                entries = list(layout.parse_line(line, path))
            except ValueError, KeyError, TypeError:
                raise ShardioError(f"{location}: the line is not in {layout.name}'s format: {line!r:.80}") from None
            for utterance_id, fields in entries:
                first_path, first_fields = annotations.setdefault(utterance_id, (path, fields))
                if first_fields != fields:
                    raise ShardioError(
                        f"{location}: {utterance_id!r} has another transcript in {first_path}. "
                        "Correct one, or pass each corpus as a separate source"
                    )
    return annotations


def _list_audio_files(directory: InputPath, paths: Sequence[str]) -> dict[str, InputPath]:
    """Return the audio files by relative path, with those in any archive that has not been extracted already."""
    audio_files = {path: directory / path for path in paths if is_audio(path)}
    extracted_names = {name for path in audio_files for name in path.split("/")[:-1]}
    for path in filter(ARCHIVE_PATTERN.search, paths):
        archive = directory / path
        if ARCHIVE_PATTERN.sub("", archive.name) in extracted_names:
            continue
        index = ArchiveIndex(archive.redacted_url, scan_archive(archive), archive.archive)
        root = replace(archive, url=archive.redacted_url, archive=index)
        audio_files |= {f"{path}/{name}": root / name for name in index.members if is_audio(name)}
    # Some copies of TIMIT have `SA1.WAV.wav`, converted from the SPHERE file `SA1.WAV`.
    return {path: file for path, file in audio_files.items() if strip_extension(path) not in audio_files}


def _select_audio_paths(directory: InputPath, paths: list[str], has_split_field: bool) -> list[str]:
    selected_paths = list(filter(create_path_filter(directory.options), paths))
    if not selected_paths:
        raise ShardioError(f"{directory.redacted_url}: it has no audio file that passes --include and --exclude")
    return selected_paths if has_split_field else directory.select_splits(selected_paths)
