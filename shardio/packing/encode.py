"""Convert records to stored samples: encoded media for a tar, or index entries that reference the source files.

Each input blob is read and decoded once, however many records use it.
"""

from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from shardio.audio.arrays import StoredArray, probe_array
from shardio.audio.convert import Conversion, Recording, StoredAudio
from shardio.audio.decode import AudioInfo, decode_audio
from shardio.audio.segment_range import SegmentRangeFinder
from shardio.concurrency import ThreadPool, map_ordered
from shardio.corpus.clips import resolve_segment
from shardio.errors import BadSampleError
from shardio.format.media import MediaEntry, StoredMedia, build_media_entry, validate_media_names
from shardio.format.rows import Row, prepare_row_fields
from shardio.format.shard import ChecksummedMedia
from shardio.importers.record import Audio, FileRange, Problem, Record, Stored
from shardio.packing.input_blobs import BlobReader, InputBlob, coalesce_blobs, collect_blobs
from shardio.packing.pcm_cache import PcmCacheEntry
from shardio.packing.spill import RecordTuple, load_fields, to_record
from shardio.packing.stored_media import copy_stored_media, verify_stored_bytes
from shardio.redaction import redact_credentials
from shardio.storage import urls
from shardio.storage.ranges import CoalescedRead, compute_checksum
from shardio.storage.resolver import StoreResolver

_MIN_REMOTE_THREADS = 8

_MediaKey = tuple[int, str]
"""A record index and a media name."""
_MediaResult = tuple[StoredMedia | ChecksummedMedia | MediaEntry, bool] | BadSampleError
"""The encoded media and whether it is a segment, or the error."""


class EncodedSample(NamedTuple):
    """A sample that is ready for a shard writer.

    Attributes:
        key: The sample's key.
        media: A `StoredMedia` or `ChecksummedMedia` per name, or a `MediaEntry` if only an index is written.
        fields: The sample's metadata.
        is_segment: Whether any of its audio was cut from a longer file.
    """

    key: str
    media: dict[str, Any]
    fields: Row
    is_segment: bool


@dataclass(frozen=True)
class SampleEncoder:
    """Reads, validates and converts the media of records.

    Attributes:
        resolver: Reads the source files.
        conversion: The changes to apply to audio.
        in_place: Whether to produce references to the source files instead of encoded bytes.
    """

    resolver: StoreResolver
    conversion: Conversion
    in_place: bool

    def encode_records(
        self, record_tuples: Sequence[RecordTuple], pcm_entries: Mapping[int, PcmCacheEntry], thread_count: int
    ) -> Iterator[EncodedSample | Problem]:
        """Yield one result per record, in order. Media that are encoded early are buffered in memory.

        `pcm_entries` is keyed by index in `record_tuples`.
        """
        records = list(map(to_record, record_tuples))
        blobs = collect_blobs(records, pcm_entries)
        if all(len(blob.uses) == 1 and urls.get_scheme(blob.origin.path or "") for blob in blobs):
            thread_count = max(thread_count, _MIN_REMOTE_THREADS)  # Short remote files are bound by latency, not CPU.
        reads = coalesce_blobs(blobs)
        read_results: Iterator[dict[_MediaKey, _MediaResult]]
        buffered: dict[_MediaKey, _MediaResult] = {}
        with ThreadPool(thread_count, "pack") as pool:
            if thread_count > 1:
                read_results = map_ordered(pool, self._encode_read, reads, 2 * thread_count)
            else:
                read_results = map(self._encode_read, reads)
            for record_index, record in enumerate(records):
                media_results = {}
                for name in record.media:
                    while (record_index, name) not in buffered:
                        buffered |= next(read_results)
                    media_results[name] = buffered.pop((record_index, name))
                yield _build_sample(record, load_fields(record_tuples[record_index]), media_results)

    def _encode_read(self, read: CoalescedRead[InputBlob]) -> dict[_MediaKey, _MediaResult]:
        """Encode every use of the blobs in `read`."""
        reader = BlobReader(read, self.resolver)
        results: dict[_MediaKey, _MediaResult] = {}
        for blob in read.items:
            try:
                encode_use = self._open_blob(blob, partial(reader.read_blob, blob.origin))
            except BadSampleError as error:
                results |= {(record_index, name): error for record_index, name, _ in blob.uses}
                continue
            for record_index, name, reference in blob.uses:
                try:
                    results[record_index, name] = encode_use(reference)
                except BadSampleError as error:
                    results[record_index, name] = error
        return results

    def _open_blob(self, blob: InputBlob, read_blob: Callable[[], bytes]) -> Callable[[Any], _MediaResult]:
        """Validate the bytes of `blob`, and return a function that encodes one use of it."""
        file = cast(FileRange, blob.origin)  # Used only if `in_place`, for which the scan rejects derived blobs.
        if isinstance(first_use := blob.uses[0][2], Stored):
            stored_data = read_blob()
            verify_stored_bytes(stored_data, first_use.entry["xxh3"])
            return partial(self._copy_stored, stored_data)

        audio_references = [reference for _, _, reference in blob.uses if isinstance(reference, Audio)]
        if not audio_references:
            array = probe_array(read_blob())
            stored_array = _build_external_array_entry(array, file) if self.in_place else array
            return lambda _: (stored_array, False)

        if blob.pcm_entry:
            cache_name = compute_checksum(ascii(blob.origin).encode())
            recording = Recording(read_blob, self.conversion, blob.pcm_entry.load_waveform(cache_name, read_blob))
        else:
            data = read_blob()
            has_segments = any(audio.offset for audio in audio_references)
            recording = Recording(data, self.conversion, decode_audio(data) if has_segments else None)
        indexer = _ExternalAudioIndexer(recording, file) if self.in_place else None

        def encode_audio_use(audio: Audio) -> _MediaResult:
            segment = resolve_segment(recording.info, audio.offset, audio.duration, audio.in_frames)
            channels = _resolve_channels(audio, recording.info)
            if indexer:
                return indexer.build_entry(segment, channels), bool(segment)
            return recording.to_stored_audio(segment, channels), bool(segment)

        return encode_audio_use

    def _copy_stored(self, data: bytes, stored: Stored) -> _MediaResult:
        is_segment = "start" in stored.entry
        if self.in_place:
            return stored.entry | {"offset": stored.origin.offset, "file": stored.origin.path}, is_segment
        media = copy_stored_media(data, stored.entry, self.conversion)
        return ChecksummedMedia(media, stored.entry["xxh3"]) if media.data is data else media, is_segment


class _ExternalAudioIndexer:
    """Builds index entries for audio that stays in its source file.

    Checksums cover the file's bytes unchanged, even where packing would repair its header.
    """

    def __init__(self, recording: Recording, file: FileRange) -> None:
        self._recording = recording
        self._file = file
        self._range_finder = SegmentRangeFinder(recording)

    def build_entry(self, segment: slice | None, channels: list[int] | None) -> MediaEntry:
        """Return the entry for these frames and channels. None selects all."""
        data = self._recording.data
        info = self._recording.info
        if segment:
            header, offset, size, start_frame = self._range_finder.find_range(segment)
            info = info._replace(frame_count=segment.stop - segment.start)
        else:
            header = b""
            offset = 0
            size = len(data)
        if channels:
            info = info._replace(channel_count=len(channels), is_int16=False)
        range_data = data[offset : offset + size]
        checksum = self._file_checksum if size == len(data) else compute_checksum(range_data)

        entry = build_media_entry(StoredAudio(range_data, info), self._file.offset + offset, checksum)
        entry["file"] = self._file.path
        if segment:
            entry["start"] = start_frame
        if header:
            entry["head"] = b64encode(header).decode()
        if channels:
            entry["select"] = channels
        return entry

    @cached_property
    def _file_checksum(self) -> str:
        return compute_checksum(self._recording.data)


def _build_external_array_entry(array: StoredArray, file: FileRange) -> MediaEntry:
    return {**build_media_entry(array, file.offset, compute_checksum(array.data)), "file": file.path}


def _build_sample(record: Record, fields: Row, media_results: dict[str, _MediaResult]) -> EncodedSample | Problem:
    """Combine `fields` and the encoded media into a sample, or return the record's first problem."""
    is_from_corpus = isinstance(next(iter(record.media.values()), None), Stored)
    try:
        if not is_from_corpus:  # Those fields were validated when they were stored.
            prepare_row_fields(fields)
            validate_media_names(record.media, fields)
    except BadSampleError as error:
        return Problem.from_error(record.source, record.line, None, error)
    media = {}
    has_segment = False
    for name, result in media_results.items():
        if isinstance(result, BadSampleError):
            return _create_media_problem(record, name, result)
        media[name], is_segment = result
        has_segment |= is_segment
    return EncodedSample(record.key, media, fields, has_segment)


def _create_media_problem(record: Record, name: str, error: BadSampleError) -> Problem:
    """Return a problem whose cause names the sample and the media, unless the line and path already identify them."""
    origin = record.media[name].origin
    path = origin.path and redact_credentials(origin.path)
    problem = Problem.from_error(record.source, record.line, path, error)
    is_entire_file = isinstance(origin, FileRange) and origin.size is None
    subjects = []
    if not (is_entire_file and record.line):
        subjects.append(f"sample {record.key!r}")
    if name != "audio":
        subjects.append(name)
    return problem._replace(cause=f"{', '.join(subjects)}: {error}") if subjects else problem


def _resolve_channels(audio: Audio, info: AudioInfo) -> list[int] | None:
    """Return the channel indices that `audio` selects, or None for all channels in their stored order."""
    if not audio.channels:
        return None
    channels = list(audio.channels)
    for channel in channels:
        if not 0 <= channel < info.channel_count:
            raise BadSampleError(f"channel {channel} is out of range: valid indices are 0 to {info.channel_count - 1}")
    return None if channels == list(range(info.channel_count)) else channels
