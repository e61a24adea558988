"""Select the decoder for a file by its signature. File names are never used.

FFmpeg defines the waveform of a file. The other decoders are faster, and are used where they reproduce its timeline.
Determining that takes a pass over the file, so it is done once, by the probe, and the index stores the result.
"""

import re
from collections.abc import Callable
from contextlib import closing
from functools import partial

from shardio.audio.decoders.base import AudioDecoder, find_id3_end
from shardio.audio.decoders.flac import FlacDecoder
from shardio.audio.decoders.mp3 import MP3_SYNC_WORD, Mp3Decoder, is_regular_mp3
from shardio.audio.decoders.ogg import count_streams, iterate_pages, validate_ogg_pages
from shardio.audio.decoders.opus import OpusDecoder
from shardio.audio.decoders.sndfile import SPHERE_HEADER_BYTES, SndfileDecoder, SphereDecoder
from shardio.audio.decoders.vorbis import VorbisDecoder
from shardio.audio.decoders.wav import WAV_SIGNATURE, is_regular_wav, open_wav
from shardio.audio.types import BytesLike
from shardio.errors import BadSampleError

_ID3_FIRST_BYTE = ord("I")
_SPHERE_COMPRESSED_CODING = re.compile(rb"sample_coding -s\d+ (\w+,[\w.-]+)")
_OPUS_SIGNATURE = re.compile(rb"OggS.{24}OpusHead", re.DOTALL)
_VORBIS_SIGNATURE = re.compile(rb"OggS.{24}\x01vorbis", re.DOTALL)


def open_decoder(data: BytesLike, is_sequential: bool = False) -> AudioDecoder:
    """Return a decoder for the file `data`, which the caller must close. FFmpeg handles all unknown signatures.

    Args:
        data: The encoded file.
        is_sequential: The `AudioDecoder.is_sequential` that probing the file determined.

    Raises:
        BadSampleError: If `data` is empty, is not audio or has a corrupt header.
    """
    if not data:
        raise BadSampleError("the file is empty")
    audio_offset = find_id3_end(data) if data[0] == _ID3_FIRST_BYTE else 0  # This runs once per sample.
    if is_sequential:
        return _open_with_ffmpeg(data, fill_gaps=True, is_mp3=bool(MP3_SYNC_WORD.match(data, audio_offset)))
    for signature, create_decoder in _DECODER_FACTORIES:
        if signature.match(data, audio_offset):
            return create_decoder(data[audio_offset:] if audio_offset else data)
    return _open_with_ffmpeg(data)


def open_probing_decoder(data: bytes) -> AudioDecoder:
    """Validate the structure of a file that has not been probed, and return the fastest decoder that is correct."""
    return open_decoder(data, is_sequential=bool(data) and not _is_regular(data))


def _is_regular(file_data: bytes) -> bool:
    """Return whether a decoder other than FFmpeg reproduces its timeline, or raise if `file_data` is corrupt."""
    audio_offset = find_id3_end(file_data)
    data = file_data[audio_offset:]
    if WAV_SIGNATURE.match(data):
        return is_regular_wav(data)
    if MP3_SYNC_WORD.match(data):
        # iTunes stores the encoder's delay and padding in an ID3 comment, which only FFmpeg reads.
        return is_regular_mp3(data) and b"iTunSMPB" not in file_data[:audio_offset]
    if data.startswith(b"OggS"):
        validate_ogg_pages(data)
        return _is_regular_ogg(data)
    return any(signature.match(data) for signature, _ in _DECODER_FACTORIES)


def _is_regular_ogg(data: bytes) -> bool:
    try:
        with closing(open_decoder(data)) as decoder:
            return isinstance(decoder, OpusDecoder | VorbisDecoder) and decoder.is_regular()
    except BadSampleError:
        return False


def _open_with_ffmpeg(data: BytesLike, **options: bool) -> AudioDecoder:
    from shardio.audio.decoders.ffmpeg import FFmpegDecoder  # Slow to import, and rarely needed.

    return FFmpegDecoder(data, **options)


def _open_ogg(data: BytesLike, decoder_class: type[OpusDecoder | VorbisDecoder]) -> AudioDecoder:
    pages = list(iterate_pages(data))
    return decoder_class(data, pages) if count_streams(pages) == 1 else _open_with_ffmpeg(data)


def _open_sphere(data: BytesLike) -> AudioDecoder:
    compressed_coding = _SPHERE_COMPRESSED_CODING.search(data[:SPHERE_HEADER_BYTES])
    if not compressed_coding:
        return SphereDecoder(data, "sph")
    try:
        decoder = _open_with_ffmpeg(data)
        if decoder.channel_count:  # It is 0 if no frame was decoded.
            return decoder
    except BadSampleError:
        pass
    coding = compressed_coding[1].decode()
    raise BadSampleError(f"the SPHERE sample_coding {coding!r} is not supported. Convert the file with sph2pipe")


_FACTORIES_BY_SIGNATURE: dict[bytes, Callable[[BytesLike], AudioDecoder]] = {
    rb"fLaC": FlacDecoder,
    WAV_SIGNATURE.pattern: open_wav,
    MP3_SYNC_WORD.pattern: Mp3Decoder,
    _OPUS_SIGNATURE.pattern: partial(_open_ogg, decoder_class=OpusDecoder),
    _VORBIS_SIGNATURE.pattern: partial(_open_ogg, decoder_class=VorbisDecoder),
    rb"NIST_1A": _open_sphere,
    rb"FORM....AIF[FC]": partial(SndfileDecoder, format="aiff"),
    rb"RIFX....WAVE": partial(SndfileDecoder, format="wav"),  # FFmpeg ignores the byte order of the samples.
    rb"RF64": partial(SndfileDecoder, format="rf64"),
    rb"riff": partial(SndfileDecoder, format="w64"),
    rb"\.snd": partial(SndfileDecoder, format="au"),
}
_DECODER_FACTORIES = [
    (re.compile(signature, re.DOTALL), factory) for signature, factory in _FACTORIES_BY_SIGNATURE.items()
]
