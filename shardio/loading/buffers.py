"""A pool of batch buffers. Page faults on newly allocated memory cost about as much as decoding WAV into it."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MAX_FREE_BUFFERS = 6


class BufferPool:
    """A thread-safe pool. `allocate` takes a byte count and returns a new buffer."""

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]] | None = None) -> None:
        self._allocate = allocate or _allocate_host_buffer
        # There is no lock, because the garbage collector can append from any thread at any point.
        self._free_buffers: deque[NDArray[np.uint8]] = deque(maxlen=_MAX_FREE_BUFFERS)

    def acquire(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Return an uninitialized array. Its memory returns to the pool when no view or tensor refers to it."""
        element_count = math.prod(shape)
        buffer = self._find_buffer(element_count * np.dtype(dtype).itemsize)
        # Going through a memoryview makes `array`, and not `buffer`, the base of every view.
        array = np.frombuffer(buffer.data, dtype, element_count)
        weakref.finalize(array, self._free_buffers.append, buffer).atexit = False
        return array.reshape(shape)

    def _find_buffer(self, byte_count: int) -> NDArray[np.uint8]:
        with suppress(IndexError):  # Another thread has emptied the deque.
            for _ in range(len(self._free_buffers)):
                buffer = self._free_buffers.pop()
                if byte_count <= len(buffer) <= 3 * byte_count and self._is_reusable(buffer):
                    return buffer
                self._free_buffers.appendleft(buffer)
        return self._allocate(byte_count + byte_count // 8)  # The margin lets a slightly larger batch reuse it.

    def _is_reusable(self, buffer: NDArray[np.uint8]) -> bool:
        """Return whether other processes have also released `buffer`."""
        return True


def _allocate_host_buffer(byte_count: int) -> NDArray[np.uint8]:
    """Untouched pages cost nothing, so a wide margin lets the larger batches of an epoch reuse the buffer."""
    return np.empty(byte_count + byte_count // 2, np.uint8)
