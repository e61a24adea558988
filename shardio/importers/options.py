"""The options that control how sources are imported."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal

from shardio.redaction import format_redacted_repr

MediaSelection = Literal["audio", "features", "both"]

_PATH_OPTIONS = ("audio_root", "key_file", "label_dir")
_LIST_OPTIONS = (
    "extra_audio_fields",
    "array_fields",
    "include",
    "exclude",
    "tarred_audio_filepaths",
    "shar_files",
    "splits",
)


class FormatName:
    """The built-in values of `ImportOptions.format`. They are part of the cache key of an automatic index."""

    ARROW: Final = "arrow"
    AUDIOFOLDER: Final = "audiofolder"
    COMMONVOICE: Final = "commonvoice"
    CSV: Final = "csv"
    ESPNET: Final = "espnet"
    FAIRSEQ: Final = "fairseq"
    FOLDER: Final = "folder"
    GIGASPEECH: Final = "gigaspeech"
    KALDI: Final = "kaldi"
    LHOTSE: Final = "lhotse"
    LHOTSE_SHAR: Final = "lhotse_shar"
    LIBRISPEECH: Final = "librispeech"
    LJSPEECH: Final = "ljspeech"
    MESSAGES: Final = "messages"
    MULTIMODAL_CONVERSATION: Final = "multimodal_conversation"
    NEMO: Final = "nemo"
    NEMO_TARRED: Final = "nemo_tarred"
    PARQUET: Final = "parquet"
    PUBLIC_CORPUS: Final = "public_corpus"
    SHARD_LIST: Final = "shard_list"
    SHARE_GPT: Final = "share_gpt"
    SHARE_GPT_WEBDATASET: Final = "share_gpt_webdataset"
    SPEECHBRAIN: Final = "speechbrain"
    STM: Final = "stm"
    TAR: Final = "tar"
    TXT: Final = "txt"
    TXT_PAIR: Final = "txt_pair"
    VOXPOPULI: Final = "voxpopuli"
    WEBDATASET: Final = "webdataset"
    WENET: Final = "wenet"


CONVERSATION_FORMATS = (
    FormatName.MESSAGES,
    FormatName.MULTIMODAL_CONVERSATION,
    FormatName.SHARE_GPT,
    FormatName.SHARE_GPT_WEBDATASET,
)


@dataclass(frozen=True, kw_only=True, slots=True)
class ImportOptions:
    """Options for reading manifests and other tools' shards. Most sources need none.

    Path objects are converted to strings, so every value is JSON-serializable. A list option also accepts one item.

    Attributes:
        format: A key of `shardio.importers.registry.IMPORTERS`, or `"espnet"`. None detects each source's format.
        audio_root: The base directory of relative paths. None is the manifest's directory.
        key_field: The field that holds the sample's key. The empty string appends the row's number to each key.
        audio_field: The field that holds the main waveform's path. The empty string means that rows have no audio.
        extra_audio_fields: Optional fields that hold the paths of additional waveforms, such as `target_audio`.
        array_fields: Optional fields that hold the paths of `.npy` files, or lists of numbers.
        text_field: The field to copy to `text`.
        lang_field: The field to copy to `lang`.
        speaker_field: The field to copy to `speaker`.
        start_field: The field that holds a segment's start within its file, in seconds unless its name has a unit.
        end_field: The field that holds a segment's end within its file, in seconds unless its name has a unit.
        splits: The splits to import, such as `train`, or `all`. A source with both training and evaluation splits
            requires it.
        include: Glob patterns, such as `dev-*/*.flac`, that select paths in a directory or an archive.
        exclude: Glob patterns for the paths to skip.
        key_file: A file whose first column selects and orders the samples of a Kaldi directory or of ESPnet triples.
        label_dir: The directory of fairseq's label files. None is the TSV's directory.
        tarred_audio_filepaths: The tars of a NeMo manifest, of samples or conversations. Brace patterns are expanded.
        shar_files: The files of Lhotse Shar fields, if they are not beside the cuts. Brace patterns are expanded.
        shar_fields: The field of each entry of `shar_files`, such as `recording`. No other field is then read.
        media: What to import from Kaldi and Lhotse. None is the audio, or the features if there is no audio.
        allow_commands: Whether to run the shell commands in Kaldi and Lhotse manifests.

    Raises:
        SettingsError: If an option has an invalid type or value.

    Example:
        options = shardio.ImportOptions(audio_field="Datei", text_field="Satz")
        source = shardio.Source("clips.csv", options=options)
    """

    format: str | None = None
    audio_root: str | None = None

    key_field: str | None = None
    audio_field: str | None = None
    extra_audio_fields: Sequence[str] = ()
    array_fields: Sequence[str] = ()
    text_field: str | None = None
    lang_field: str | None = None
    speaker_field: str | None = None
    start_field: str | None = None
    end_field: str | None = None

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    key_file: str | None = None
    label_dir: str | None = None
    tarred_audio_filepaths: Sequence[str] = ()
    shar_files: Sequence[str] = ()
    shar_fields: Sequence[str] = ()
    media: MediaSelection | None = None
    allow_commands: bool = False
    splits: Sequence[str] = ()

    __repr__ = format_redacted_repr

    def __post_init__(self) -> None:
        # Imported here because `shardio --help` imports this module, and pydantic-core is slow to import.
        from shardio.validation import to_tuple, validate_fields

        if self.format == FormatName.NEMO and self.tarred_audio_filepaths:
            object.__setattr__(self, "format", FormatName.NEMO_TARRED)
        if self.shar_files and not self.format:
            object.__setattr__(self, "format", FormatName.LHOTSE_SHAR)
        for name in _PATH_OPTIONS:
            object.__setattr__(self, name, _convert_path(getattr(self, name)))
        for name in _LIST_OPTIONS:
            items = to_tuple(getattr(self, name))
            object.__setattr__(self, name, tuple(map(_convert_path, items)))
        validate_fields(self)

    def get_requested_fields(self) -> list[str]:
        """Return the field names from the options that identify a table's header line."""
        scalar_fields = (self.key_field, self.audio_field, self.text_field, self.start_field)
        return [*filter(None, scalar_fields), *self.extra_audio_fields, *self.array_fields]


def _convert_path(value: object) -> object:
    """Return a path object as a string, and any other value unchanged."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value
