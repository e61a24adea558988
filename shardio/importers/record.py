"""The output of an importer: a `Record` for each sample and a `Problem` for each invalid row.

A record holds the location of a sample's audio and arrays, not their bytes. Every type here is a tuple of JSON values.
The order of the fields is part of each shard's input fingerprint, so it must not change.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from shardio.errors import MissingSampleFileError
from shardio.redaction import escape_control_characters


class FileRange(NamedTuple):
    """Bytes that are stored verbatim in a file, so that an index can refer to them.

    Attributes:
        path: An absolute path or a URL.
        offset: The position of the first byte.
        size: The byte count, or None for the complete file.
    """

    path: str
    offset: int = 0
    size: int | None = None


class Operation:
    """The values of `DerivedBlob.operation`.

    They are part of each shard's input fingerprint, so a changed value invalidates the checkpoints of unfinished packs.
    They are plain strings, not enum members, so that records serialize with built-in types only.
    """

    ARK_AUDIO: Final = "ark_audio"
    ARK_MATRIX: Final = "ark_matrix"
    COMMAND: Final = "command"
    LILCOM: Final = "lilcom"
    MIX: Final = "mix"
    NUMBERS: Final = "numbers"
    PARQUET: Final = "parquet"
    ROWS: Final = "rows"
    STACK: Final = "stack"


class DerivedBlob(NamedTuple):
    """Bytes that `materialize_blob` computes on demand, such as a command's output or a mix of tracks.

    Attributes:
        operation: An `Operation` value.
        arguments: The operation's positional arguments.
        path: The file that the bytes are derived from, if there is one.
    """

    operation: str
    arguments: list[Any]
    path: str | None = None


class Audio(NamedTuple):
    """A reference to an audio file in any supported format, or to a segment of one.

    Attributes:
        origin: The bytes of the audio file.
        offset: The start of the sample within the file, in seconds.
        duration: The duration that the manifest declares, in seconds. It can select a segment, but the stored length
            is always measured from the audio.
        in_frames: Whether `offset` and `duration` are in frames instead of seconds.
        channels: The zero-based indices of the channels to keep. None keeps all.

    Example:
        audio = Audio(source.locate("interview.wav"), offset=12.5, duration=3.0)
    """

    origin: FileRange | DerivedBlob
    offset: float | None = None
    duration: float | None = None
    in_frames: bool = False
    channels: list[int] | None = None


class Array(NamedTuple):
    """A reference to a `.npy` file whose first axis is time.

    Attributes:
        origin: The bytes of the `.npy` file.
    """

    origin: FileRange | DerivedBlob


class Stored(NamedTuple):
    """A reference to audio or an array that a corpus stores, and that needs no probing.

    Attributes:
        origin: The byte range of the entry.
        entry: The media entry, without its location.
    """

    origin: FileRange
    entry: Any


type Media = Audio | Array | Stored


class Record(NamedTuple):
    """One sample of a source, ready to be packed.

    Attributes:
        source: The path or URL of the manifest or shard, without credentials.
        line: The one-based line number in `source`, or 0 if it has no lines.
        key: The sample's key.
        media: The waveforms and arrays by name. The main waveform is `audio`. It is empty for a text-only sample.
        fields: The sample's metadata.

    Example:
        record = Record(source.redacted_url, 1, "utt-1", {"audio": Audio(source.locate("1.wav"))}, {"text": "hello"})
    """

    source: str
    line: int
    key: str
    media: Mapping[str, Media]
    fields: dict[str, Any]


class ErrorCode:
    """The values of `Problem.code`."""

    DUPLICATE_KEY: Final = "duplicate_key"
    MISSING_FILE: Final = "missing_file"


class Problem(NamedTuple):
    """A row of a source that cannot be packed.

    Attributes:
        source: The path or URL of the manifest or shard, without credentials.
        line: The one-based line number in `source`, or 0 if it has no lines.
        path: The file that the row refers to, if the error is about that file.
        cause: The error message.
        code: An `ErrorCode` value for the causes that callers handle specially, otherwise None.

    Example:
        problem = Problem("train.jsonl", 4, "/data/4.wav", "the file is empty")
        print(problem)  # train.jsonl:4: /data/4.wav: the file is empty
    """

    source: str
    line: int
    path: str | None
    cause: str
    code: str | None = None

    @classmethod
    def from_error(cls, source: str, line: int, path: str | None, error: Exception) -> Problem:
        """Create a problem with the message of `error` as its `cause`, and the `code` of the error's type."""
        code = ErrorCode.MISSING_FILE if isinstance(error, MissingSampleFileError) else None
        return cls(source, line, path, str(error), code)

    def __str__(self) -> str:
        location = f"{self.source}:{self.line}" if self.line else self.source
        if self.path and self.path != location:
            location += f": {self.path}"
        return escape_control_characters(f"{location}: {self.cause}")


Records = Iterator[Record | Problem]
SampleParts = tuple[str, Mapping[str, Media], dict[str, Any]]
"""The `key`, `media` and `fields` of a record."""
