"""Bindings to the libopus that PyAV installs.

PyAV's own API decodes Opus only at 48 kHz, and the libopus inside soundfile's wheel is compiled without optimization.
"""

import ctypes
from collections.abc import Iterable, Iterator
from ctypes.util import find_library
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import batched, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from shardio.audio.types import Waveform
from shardio.errors import BadSampleError, ShardioError

MAX_PACKET_FRAMES = 5760
"""The longest packet: 120 ms at 48 kHz."""

# The framing of a packet (RFC 6716, section 3.2), in which a frame is a coded block of 2.5 to 60 ms. The first byte has
# the coding mode and the layout of the frames: 0 for one frame, and 3 for a frame count followed by their sizes.
_LAYOUT_BITS = 0b11
_VARIABLE_BIT_RATE_FLAG = 0x80
_MAX_FRAME_BYTES = 1275
_ENCODED_FRAME_SIZES = {
    size: bytes([size] if size < 252 else [252 + size % 4, (size - 252) // 4]) for size in range(_MAX_FRAME_BYTES + 1)
}
_remove_first_byte = itemgetter(slice(1, None))


class ChannelMapping(NamedTuple):
    """The streams in each packet, and for each output channel the index of its decoded channel (RFC 7845, 5.1.1)."""

    stream_count: int
    stereo_stream_count: int
    channel_indices: bytes


class _Library(NamedTuple):
    """Two handles of libopus. Releasing the GIL for a short call would cost more than the call."""

    holding_gil: ctypes.PyDLL
    releasing_gil: ctypes.CDLL


class PacketDecoder:
    """The state of a libopus decoder. Python owns its memory, so it needs no `close`.

    Raises:
        BadSampleError: If `mapping` is invalid.
    """

    def __init__(self, sample_rate: int, mapping: ChannelMapping) -> None:
        library = _load_library()
        state_size = library.holding_gil.opus_multistream_decoder_get_size(*mapping[:2])
        self._state = ctypes.create_string_buffer(state_size)
        self._decode_float = library.releasing_gil.opus_multistream_decode_float
        channel_count = len(mapping.channel_indices)
        initialize_state = library.holding_gil.opus_multistream_decoder_init
        if not state_size or initialize_state(self._state, sample_rate, channel_count, *mapping):
            raise BadSampleError("the Opus header is corrupt: its channel mapping is invalid")

    def decode_packets(self, packets: Iterator[bytes], out: Waveform) -> int:
        """Decode `packets` into the contiguous `out`, until at most `MAX_PACKET_FRAMES` remain. Return the count."""
        memory = ctypes.c_char.from_buffer(out)
        frame_size = out.shape[1] * out.itemsize
        stop_frame = len(out) - MAX_PACKET_FRAMES
        decoded_count = 0
        while decoded_count < stop_frame and (packet := next(packets, None)):
            pointer = ctypes.byref(memory, decoded_count * frame_size)
            frame_count = self._decode_float(self._state, packet, len(packet), pointer, MAX_PACKET_FRAMES, 0)
            if frame_count < 0:
                raise BadSampleError(f"the Opus file is corrupt: libopus rejected a packet with error {frame_count}")
            decoded_count += frame_count
        return decoded_count


def merge_packets(packets: Iterable[bytes]) -> Iterator[bytes]:
    """Join the non-empty `packets` of a single stream into packets of up to 120 ms, which decode to the same values.

    Decoding a packet releases the GIL, so this divides the number of handoffs by 6 for the usual packets of 20 ms.
    libopus's repacketizer does the same, but its call per packet holds the GIL several times as long.
    """
    for mode, run in groupby(packets, itemgetter(0)):
        if mode & _LAYOUT_BITS:  # These already have several frames, or padding.
            yield from run
            continue
        max_count = MAX_PACKET_FRAMES // _count_frames(bytes([mode]))
        for frames in batched(map(_remove_first_byte, run), max_count, strict=False):
            header = bytes([mode | _LAYOUT_BITS, _VARIABLE_BIT_RATE_FLAG | len(frames)])
            try:
                sizes = [_ENCODED_FRAME_SIZES[len(frame)] for frame in frames]
            except KeyError:
                raise BadSampleError(f"the Opus file is corrupt: a frame exceeds {_MAX_FRAME_BYTES:,} bytes") from None
            yield b"".join([header, *sizes[:-1], *frames])  # The size of the last frame is implicit.


def count_packet_frames(packets: Iterable[bytes]) -> int:
    """Return the total duration of the valid `packets` at 48 kHz."""
    return sum([_count_frames(packet[:2]) for packet in packets])


@lru_cache(4096)
def _count_frames(packet_header: bytes) -> int:
    count_samples = _load_library().holding_gil.opus_packet_get_nb_samples
    return max(0, int(count_samples(packet_header, len(packet_header), 48000)))


@cache
def _load_library() -> _Library:
    """Load the libopus of PyAV's wheel or, if PyAV was built against the system's FFmpeg, that of the system."""
    package = find_spec("av")  # Importing PyAV would load all of FFmpeg.
    bundled_paths = Path(package.origin).parents[1].glob("av.libs/libopus*") if package and package.origin else ()
    path = next(map(str, bundled_paths), None) or find_library("opus")
    if not path:
        raise ShardioError(
            "decoding Opus requires libopus, which was found neither in PyAV's wheel nor on the system. "
            "Run `pip install --force-reinstall --only-binary av av`"
        )
    return _Library(ctypes.PyDLL(path), ctypes.CDLL(path))
