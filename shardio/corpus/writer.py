"""`Writer`: create a corpus from Python, one sample at a time."""

import math
import os
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from types import TracebackType
from typing import Any, Literal, Self

from shardio.audio.arrays import StoredArray, encode_array, probe_array, to_numpy
from shardio.audio.convert import Conversion, Recording, StoredAudio, encode_audio_array
from shardio.audio.decode import MAX_FILE_BYTES, ChannelSelector
from shardio.audio.encode import Codec
from shardio.corpus.clips import Clip, detach_clips, find_audio_parts, get_source_path, is_turn_list, resolve_segment
from shardio.corpus.transaction import WriteTransaction, get_write_mode
from shardio.errors import BadSampleError, CorpusError
from shardio.format.layout import MAX_SHARD_SAMPLES
from shardio.format.media import StoredMedia, validate_media_names
from shardio.format.messages import MESSAGES_FIELD, is_clip_name, validate_messages
from shardio.format.rows import Row, hash_key, prepare_row_fields
from shardio.format.shard import ShardWriter, estimate_sample_bytes, parse_shard_capacity
from shardio.redaction import redact_credentials, redact_fields
from shardio.storage import StorageOptions, open_store
from shardio.storage.resolver import StoreResolver

_AUDIO_FILE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)


@dataclass(frozen=True, slots=True)
class Audio:
    """Marks a value of `Writer.write`, `annotate` or `map_batches` as audio, so that it is not stored as an array.

    Attributes:
        audio: A path or URL, the bytes of an audio file, or an int16 or float array or tensor.
        sample_rate: The sample rate in Hz. It is required for an array.

    Example:
        writer.write("utt-1", noisy, sample_rate=16000, clean=shardio.Audio(clean, 16000))
    """

    audio: Any
    sample_rate: int | None = None


class Writer:
    """Packs samples into a corpus, in the order of the `write` calls.

    The corpus is committed atomically by `close`, or when the `with` block ends without an exception.

    Args:
        dest: The output directory, as a path or URL.
        shard_size: The maximum size of a shard, in bytes or as a string such as `"256MB"`. A larger sample is stored
            in a shard of its own.
        codec: Encode audio as `"wav"`, `"flac"` or `"opus"`. By default, files are stored unchanged and arrays are
            encoded losslessly.
        sample_rate: Resample audio to this rate, in Hz.
        channel_selector: Store `"all"` channels, their `"average"`, or the channel with this index.
        bit_depth: 16, 24 or 32 (float). By default, a conversion keeps the bit depth.
        overwrite: Replace an existing corpus. It stays readable until the new one is committed.
        append: Add samples to an existing corpus. Other processes may append or annotate at the same time.
        storage_options: Keyword arguments for the fsspec file system of `dest`.

    Raises:
        SettingsError: An argument is invalid.
        CorpusError: `dest` contains a corpus, and neither `overwrite` nor `append` is set.

    Example:
        with shardio.Writer("corpus", codec="flac") as writer:
            writer.write("utt-1", "audio/1.wav", text="hello")
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        *,
        shard_size: int | str = "256MB",
        codec: Codec | None = None,
        sample_rate: int | None = None,
        channel_selector: ChannelSelector = "all",
        bit_depth: int | None = None,
        overwrite: bool = False,
        append: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self._shard_capacity_bytes = parse_shard_capacity(shard_size)
        self._conversion = Conversion(
            codec=codec, sample_rate=sample_rate, channel_selector=channel_selector, bit_depth=bit_depth
        )
        self._resolver = StoreResolver(dest, storage_options)
        self._transaction = WriteTransaction.begin(open_store(dest, storage_options), get_write_mode(overwrite, append))
        # The input is not known in advance, so a random fingerprint rules out the shards of any other run.
        self._input_fingerprint = uuid.uuid4().hex
        with ExitStack() as on_error:
            on_error.callback(self._transaction.close)
            self._transaction.register_input(self._input_fingerprint)
            base_index = self._transaction.base_index
            self._key_hashes = {hash_key(row["key"]) for row in base_index.iterate_rows()} if base_index else set()
            on_error.pop_all()
        self._next_shard_id = self._transaction.first_shard_id
        self._shard_writer: ShardWriter | None = None
        self._shard_context = ExitStack()
        self._state: Literal["open", "closed", "aborted"] = "open"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif self._state == "open":
            self._abort(CorpusError("the writer was aborted"))

    def write(self, /, key: str, audio: Any = None, *, sample_rate: int | None = None, **fields: Any) -> None:
        """Add one sample.

        Args:
            key: A string that is unique in the corpus.
            audio: A path or URL, the bytes of an audio file, or an int16 or float array or tensor. None writes a
                sample without audio.
            sample_rate: The sample rate in Hz of `audio`, and of the arrays in `messages`. An array requires it.
            **fields: JSON values, arrays, tensors and further `Audio` values. Batches contain them under these names.
                `messages` is a conversation in the Hugging Face chat layout. The `audio` of each audio part is a
                value like the argument `audio`, or an `Audio`. The part's `offset` and `duration` select a segment.

        Raises:
            BadSampleError: The sample is invalid. Nothing was added, and the writer remains usable.
            CorpusError: The writer is closed or aborted.
        """
        self._check_open()
        media_values = {name: value for name, value in fields.items() if isinstance(value, Audio) or is_array(value)}
        fields = {name: value for name, value in fields.items() if name not in media_values}
        if isinstance(audio, Audio):
            media_values = {"audio": Audio(audio.audio, audio.sample_rate or sample_rate), **media_values}
        elif audio is not None:
            media_values = {"audio": Audio(audio, sample_rate), **media_values}

        try:
            if not isinstance(key, str):
                raise BadSampleError(f"key must be a string, got {type(key).__name__}")
            key = redact_fields(key)
            key_hash = hash_key(key)
            if key_hash in self._key_hashes:
                raise BadSampleError("an earlier sample has the same key")
            clips = detach_conversation(fields, media_values)
            text_size = prepare_row_fields(fields) + len(key)
            validate_media_names([*media_values, *clips], fields)
        except BadSampleError as error:
            raise BadSampleError(f"sample {key!r}: {error}") from None
        media = {name: self._encode_media(key, name, value) for name, value in media_values.items()}
        media |= self._encode_clips(key, clips, sample_rate)

        try:
            shard_writer = self._select_shard_writer(estimate_sample_bytes(media, text_size))
            shard_writer.add_sample(key, media, fields)
        except BaseException as error:
            self._abort(error)  # The tar may end with a partial sample.
            raise
        self._key_hashes.add(key_hash)

    def close(self) -> None:
        """Commit the corpus. Further calls do nothing.

        Raises:
            CorpusError: The writer was aborted, the corpus has no samples, or a concurrent commit conflicts with it.
        """
        if self._state == "closed":
            return
        self._check_open()
        self._state = "aborted"  # Until the commit succeeds.
        shard_ids = range(self._transaction.first_shard_id, self._next_shard_id)
        try:
            self._shard_context.close()
            self._transaction.commit(dict.fromkeys(shard_ids, self._input_fingerprint))
        except BaseException as error:
            self._abort(error)
            raise
        self._state = "closed"

    def _encode_media(self, key: str, name: str, value: Any) -> StoredMedia:
        try:
            return encode_media(value, self._resolver, self._conversion)
        except BadSampleError as error:
            raise BadSampleError(f"{_format_media_location(key, name, value)}: {error}") from None

    def _encode_clips(self, key: str, clips: dict[str, Clip], array_sample_rate: int | None) -> dict[str, StoredAudio]:
        """Encode the `clips` of one conversation. A file is decoded once for all of its segments."""
        recordings: dict[object, Recording] = {}
        stored_clips = {}
        for name, (source, offset, duration) in clips.items():
            value = to_audio(source, array_sample_rate)
            try:
                if offset is None and duration is None:
                    stored_clips[name] = _encode_audio(value, self._resolver, self._conversion)
                    continue
                source_key = value.audio if isinstance(value.audio, str | os.PathLike) else id(value.audio)
                if source_key not in recordings:
                    recordings[source_key] = _open_recording(value, self._resolver, self._conversion)
                recording = recordings[source_key]
                segment = resolve_segment(
                    recording.info, _to_seconds(offset, "offset"), _to_seconds(duration, "duration")
                )
                stored_clips[name] = recording.to_stored_audio(segment)
            except BadSampleError as error:
                raise BadSampleError(f"{_format_media_location(key, name, value)}: {error}") from None
        return stored_clips

    def _select_shard_writer(self, sample_bytes: int) -> ShardWriter:
        """Return the current shard's writer if `sample_bytes` more fit, and otherwise start the next shard."""
        writer = self._shard_writer
        if (
            writer is not None
            and writer.size_bytes + sample_bytes <= self._shard_capacity_bytes
            and writer.sample_count < MAX_SHARD_SAMPLES
        ):
            return writer
        self._shard_context.close()
        next_shard = self._transaction.shards.write_shard(self._next_shard_id, self._input_fingerprint, metadata={})
        self._shard_writer = self._shard_context.enter_context(next_shard)
        self._next_shard_id += 1
        return self._shard_writer

    def _abort(self, error: BaseException) -> None:
        """Discard the open shard by raising `error` in its context, and delete the finished ones."""
        self._state = "aborted"
        self._shard_context.__exit__(type(error), error, error.__traceback__)
        self._transaction.clean_up()

    def _check_open(self) -> None:
        if self._state != "open":
            raise CorpusError(f"{self._transaction.store}: the writer was {self._state}. Create a new Writer")


def detach_conversation(fields: Row, media_values: dict[str, Any]) -> dict[str, Clip]:
    """Replace the conversation in `fields` by its stored form, and return its clips.

    Beside other media, a `messages` without audio parts is an ordinary field, as is any value that has no turns.
    """
    messages: Any = fields.get(MESSAGES_FIELD)
    has_audio_parts = bool(find_audio_parts(messages))
    if has_audio_parts and any(map(is_clip_name, media_values)):  # The parts name clips that are passed as keywords.
        validate_messages(messages, media_values)
    elif has_audio_parts or (is_turn_list(messages) and not media_values):
        fields[MESSAGES_FIELD], clips = detach_clips(messages)
        return clips
    return {}


def to_audio(source: Any, array_sample_rate: int | None) -> Audio:
    """Return the audio of a clip. A dict is a value of Hugging Face `datasets`, decoded or not."""
    if isinstance(source, dict) and "array" in source:
        source = Audio(source["array"], source.get("sampling_rate"))
    elif isinstance(source, dict):
        source = source.get("bytes") or get_source_path(source)
    value = source if isinstance(source, Audio) else Audio(source)
    if isinstance(value.audio, _AUDIO_FILE_TYPES):
        return value
    return Audio(value.audio, value.sample_rate or array_sample_rate)


def _to_seconds(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise BadSampleError(f"`{name}` must be a number of seconds >= 0, got {value!r:.40}")
    return float(value)


def encode_media(value: Any, resolver: StoreResolver, conversion: Conversion) -> StoredMedia:
    """Encode an `Audio`, an array or a tensor, or raise `BadSampleError`. `resolver` reads audio given by path."""
    return _encode_audio(value, resolver, conversion) if isinstance(value, Audio) else to_stored_array(value)


def to_stored_array(value: Any) -> StoredArray:
    """Encode an array or a tensor with at least one axis, or raise `BadSampleError`."""
    array = to_numpy(value)
    data = encode_array(array)
    if array.size > 0 and len(data) <= MAX_FILE_BYTES:  # `probe_array` would take longer than all the rest.
        return StoredArray(data, array.dtype.str, list(array.shape), is_transposed=False)
    return probe_array(data)


def _encode_audio(value: Audio, resolver: StoreResolver, conversion: Conversion) -> StoredAudio:
    if isinstance(value.audio, _AUDIO_FILE_TYPES):
        return _open_recording(value, resolver, conversion).to_stored_audio()
    return encode_waveform(value.audio, value.sample_rate, conversion)


def _open_recording(value: Audio, resolver: StoreResolver, conversion: Conversion) -> Recording:
    audio = value.audio
    if isinstance(audio, str | os.PathLike):
        audio = resolver.read_bytes(os.fspath(audio))
    elif not isinstance(audio, _AUDIO_FILE_TYPES):
        audio = encode_waveform(audio, value.sample_rate, Conversion()).data  # Lossless.
    recording = Recording(bytes(audio), conversion)
    if value.sample_rate not in (None, recording.info.sample_rate):
        raise BadSampleError(
            f"sample_rate={value.sample_rate}, but the file has {recording.info.sample_rate} Hz. Omit it. "
            "To resample, pass sample_rate to Writer()"
        )
    return recording


def encode_waveform(waveform: Any, sample_rate: int | None, conversion: Conversion) -> StoredAudio:
    """Encode an array or a tensor as an audio file, or raise `BadSampleError`."""
    if sample_rate is None or sample_rate % 1:
        raise BadSampleError(f"an audio array requires an integer sample_rate in Hz, got {sample_rate!r}")
    return encode_audio_array(waveform, int(sample_rate), conversion)


def is_array(value: Any) -> bool:
    """Return whether `value` is an array or a tensor with at least one axis."""
    return bool(getattr(value, "ndim", 0) and hasattr(value, "dtype"))


def _format_media_location(key: str, name: str, value: Any) -> str:
    location = f"sample {key!r}"
    if name != "audio":
        location += f", {name}"
    if isinstance(value, Audio) and isinstance(value.audio, str | os.PathLike):
        location += f" ({redact_credentials(os.fspath(value.audio))})"
    return location
