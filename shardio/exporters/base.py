"""The interface of an export format, and the two layouts that formats have: shards, or a manifest with media files."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import IO, ClassVar, NamedTuple

import soundfile

from shardio.corpus.operations.extract import (
    DECODING_KEYS,
    FileNameAllocator,
    allocate_directories,
    encode_file,
    encode_lossless_wav,
    write_loose_file,
)
from shardio.corpus.reader import LazySample
from shardio.errors import BadSampleError
from shardio.format.media import ARRAY_FORMAT, MediaEntry
from shardio.format.messages import is_clip_name
from shardio.format.rows import Row
from shardio.storage.store import Store

SAMPLES_PER_DIRECTORY = 10_000

_LIBSNDFILE_FORMATS = ("wav", "flac", "mp3", "ogg", "opus")

type MediaEntries = dict[str, MediaEntry]


class Sample[T](NamedTuple):
    """A sample that is ready to be written.

    Attributes:
        row_id: The id of its row.
        row: Its key and fields.
        entries: Its media entries, by name.
        media: What `Exporter.convert_sample` made of each of them.
    """

    row_id: int
    row: Row
    entries: MediaEntries
    media: dict[str, T]


class Exporter[T](ABC):
    """One format. `export` calls `inspect_sample` for every sample before it calls any other method.

    Args:
        store: The output directory.
        media_kinds: For each exported media field, whether it is audio rather than an array.
    """

    manifest_name: ClassVar[str] = ""
    """The only metadata file, or "" if the format has shards."""
    shard_extension: ClassVar[str] = ""
    separates_text_samples: ClassVar[bool] = False
    """Whether the samples without media must be in shards of their own."""

    def __init__(self, store: Store, media_kinds: dict[str, bool]) -> None:
        self._store = store
        self._media_kinds = media_kinds

    @abstractmethod
    def inspect_sample(self, row: Row, entries: MediaEntries) -> None:
        """Raise `BadSampleError` if the format cannot hold the sample. Its message is a predicate, with a remedy."""

    def name_samples(self, samples: Iterable[LazySample]) -> Iterator[tuple[LazySample, str]]:
        """Yield each of `samples` with the stem of its file names."""
        for sample in samples:
            yield sample, str(sample.row_id)

    @abstractmethod
    def convert_sample(self, sample: LazySample, stem: str) -> dict[str, T]:
        """Read and convert the media of `sample`. It is called in several threads."""

    @abstractmethod
    def write_samples(self, file: IO[bytes], samples: Iterable[Sample[T]]) -> None:
        """Write the manifest, or one shard."""

    @abstractmethod
    def get_pack_options(self) -> list[str]:
        """Return the command-line options with which `shardio pack` reads the export."""


class ManifestExporter(Exporter[str]):
    """A manifest of samples that have `audio`, and a file for each media field, which libsndfile or NumPy reads."""

    def __init__(self, store: Store, media_kinds: dict[str, bool]) -> None:
        super().__init__(store, media_kinds)
        self._directory_suffixes = allocate_directories(media_kinds)

    def inspect_sample(self, row: Row, entries: MediaEntries) -> None:
        remedy = "Use the format parquet or webdataset"
        if any(map(is_clip_name, entries)):
            raise BadSampleError(f"is a conversation, which this format cannot hold. {remedy}")
        if "sample_rate" not in entries.get("audio", {}):
            if self._media_kinds.get("audio"):
                remedy += ", or select the others with --where 'audio_lens is not None'"
            raise BadSampleError(f"has no audio field named 'audio', which this format requires. {remedy}")

    def name_samples(self, samples: Iterable[LazySample]) -> Iterator[tuple[LazySample, str]]:
        """The stem is `NUMBER/NAME`. Names are unique only within a numbered directory, which bounds the memory."""
        for position, sample in enumerate(samples):
            directory_index, file_index = divmod(position, SAMPLES_PER_DIRECTORY)
            if file_index == 0:
                allocator = FileNameAllocator()
            yield sample, f"{directory_index:05d}/{allocator.allocate_name(sample.row['key'], sample.row_id)}"

    def convert_sample(self, sample: LazySample, stem: str) -> dict[str, str]:
        """Write a file for each media field, and return its name in the store."""
        directory_number, file_stem = stem.split("/")
        paths = {}
        for name, (extension, data) in sample.read_media(_encode_for_libsndfile).items():
            paths[name] = f"media-{directory_number}-{self._directory_suffixes[name]}/{file_stem}.{extension}"
            write_loose_file(self._store, paths[name], data)
        return paths


def _encode_for_libsndfile(data: bytes, entry: MediaEntry) -> tuple[str, bytes]:
    """Return a file's extension and content, like `encode_file`, but convert the audio that libsndfile misreads."""
    if entry["format"] == ARRAY_FORMAT or _is_readable_by_libsndfile(data, entry):
        return encode_file(data, entry)
    return "wav", encode_lossless_wav(data, entry)


def _is_readable_by_libsndfile(data: bytes, entry: MediaEntry) -> bool:
    """Return whether libsndfile finds the sample's length, rate and channel count in the stored bytes."""
    if entry["format"] not in _LIBSNDFILE_FORMATS or entry.get("sequential") or not DECODING_KEYS.isdisjoint(entry):
        return False
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            found = (file.frames, file.samplerate, file.channels)
    except soundfile.LibsndfileError:
        return False
    return found == (entry["frames"], entry["sample_rate"], entry["channels"])
