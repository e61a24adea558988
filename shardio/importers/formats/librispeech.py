"""LibriSpeech: one `SPEAKER-CHAPTER.trans.txt` transcript in each directory of FLAC files."""

from shardio.importers.file_names import is_audio
from shardio.importers.input_path import InputPath
from shardio.importers.parsers.kaldi_tables import split_entry
from shardio.importers.record import Audio, Problem, Records, SampleParts

_TRANSCRIPT_SUFFIX = ".trans.txt"


def matches_format(source: InputPath) -> bool:
    """Return whether `source` is named `*.trans.txt`."""
    return source.name.lower().endswith(_TRANSCRIPT_SUFFIX)


def read_records(source: InputPath) -> Records:
    """Yield a record for each line of the transcript, then a problem for each audio file of the chapter without one."""
    directory = source.parent
    unmatched_names = {name.rpartition(".")[0]: name for name in directory.list_directory() if is_audio(name)}

    def convert_line(line: str) -> SampleParts:
        key, text = split_entry(line)
        fields = {"text": text}
        key_parts = key.split("-")
        if len(key_parts) == 3:
            fields["speaker"], fields["chapter"], _ = key_parts
        file_name = unmatched_names.pop(key, f"{key}.flac")
        return key, {"audio": Audio(source.locate(file_name, directory.url))}, fields

    yield from source.records(source.lines(), convert_line)

    chapter_prefix = source.name[: -len(_TRANSCRIPT_SUFFIX)] + "-"
    for name in unmatched_names.values():
        if name.startswith(chapter_prefix):
            audio_url = (directory / name).redacted_url
            yield Problem(source.redacted_url, 0, audio_url, "the file has no line in the transcript")
