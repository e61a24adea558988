"""Copy media that a corpus stores. Its entry describes it, so it is decoded only to cut or convert it."""

from base64 import b64decode
from contextlib import closing

from shardio.audio.arrays import StoredArray
from shardio.audio.convert import Conversion, Recording, StoredAudio
from shardio.audio.decode import AudioInfo
from shardio.audio.decoders.detect import open_decoder
from shardio.audio.decoders.wav import WAV_SIGNATURE, fix_wav_sizes
from shardio.corpus.reader import decode_entry
from shardio.errors import BadSampleError
from shardio.format.media import ARRAY_FORMAT, MediaEntry, StoredMedia
from shardio.storage.ranges import compute_checksum


def verify_stored_bytes(data: bytes, checksum: str) -> None:
    """Raise `BadSampleError` unless `data` has the `checksum` of its entry."""
    if compute_checksum(data) != checksum:
        raise BadSampleError("the data does not match its checksum. Run `shardio verify` on the source corpus")


def copy_stored_media(data: bytes, entry: MediaEntry, conversion: Conversion) -> StoredMedia:
    """Return the tar member for `entry`, whose byte range contains `data`.

    A member is a complete file, so a segment or a channel selection of an indexed corpus is encoded losslessly.
    """
    if entry["format"] == ARRAY_FORMAT:
        return StoredArray(data, entry["dtype"], entry["shape"], entry.get("transposed", False))
    is_int16 = entry.get("int16", False)
    is_sequential = entry.get("sequential", False)
    # `is_lossy` is not stored, and matters only for encoding.
    info = AudioInfo(
        entry["format"], entry["sample_rate"], entry["channels"], entry["frames"], False, is_int16, is_sequential
    )
    if "start" not in entry and "select" not in entry and conversion.is_passthrough(info):
        # An indexed file may have been written to a pipe.
        return StoredAudio(fix_wav_sizes(data) if WAV_SIGNATURE.match(data) else data, info, entry.get("gain", 1))

    with closing(open_decoder(b64decode(entry.get("head", "")) + data, is_sequential)) as decoder:
        info = info._replace(is_lossy=decoder.is_lossy, is_int16=decoder.is_int16)
    return Recording(data, conversion, (decode_entry(data, entry), info)).to_stored_audio(slice(None))
