"""Zero-copy transfer of batches from a worker process to the training process.

A worker decodes into shared memory, exports it with the batch, and reuses it after the training process has released
the last tensor in it. By default torch copies each batch into newly allocated shared memory, which costs several times
as much as decoding WAV.
"""

import os
import weakref
from collections.abc import Callable
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.loading.buffers import BufferPool
from shardio.loading.device import map_tensors

# torch passes a file descriptor for each tensor, which takes a millisecond. Smaller ones are faster to send by value.
_MAX_INLINE_BYTES = 2**14
_INLINE_DTYPES = frozenset({torch.bool, torch.int32, torch.int64, torch.float32})


class SharedBufferPool(BufferPool):
    """A pool in shared memory. The byte after each buffer is a flag that is 1 while the buffer is exported."""

    def __init__(self) -> None:
        super().__init__(self._allocate_shared)
        self._segments_by_address: dict[int, Tensor] = {}

    def export_batch(self, batch: Any) -> Any:
        """Return an object that unpickles as `batch` in another process. Tensors outside the pool are copied."""
        # A buffer that is already exported is not eligible, so a batch that is sent twice is copied the second time.
        segments = {
            address: segment for address, segment in self._segments_by_address.copy().items() if not segment[-1]
        }
        attachments: dict[int, _UnpickleAsCall] = {}

        def export_tensor(tensor: Tensor) -> Any:
            storage = tensor.untyped_storage()
            for address, segment in segments.items():
                offset = storage.data_ptr() - address
                if tensor.numel() and 0 <= offset < len(segment):
                    segment[-1] = 1
                    attachment = attachments.setdefault(address, _UnpickleAsCall(_attach_buffer, segment))
                    byte_range = slice(offset, offset + storage.nbytes())
                    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                    return _UnpickleAsCall(_create_view, attachment, byte_range, tensor.dtype, layout)
            return _UnpickleAsCall(torch.from_numpy, tensor.numpy()) if _is_small_plain_tensor(tensor) else tensor

        return map_tensors(batch, export_tensor)

    def _is_reusable(self, buffer: NDArray[np.uint8]) -> bool:
        return not self._segments_by_address[buffer.ctypes.data][-1]

    def _allocate_shared(self, byte_count: int) -> NDArray[np.uint8]:
        # `share_memory_` copies. Untouched NumPy memory, which is in huge pages, is faster to read than torch's.
        segment = torch.from_numpy(np.empty(byte_count + 1, np.uint8)).share_memory_()
        segment[-1] = 0
        self._segments_by_address[segment.data_ptr()] = segment
        buffer: NDArray[np.uint8] = segment.numpy()[:-1]
        weakref.finalize(buffer, self._segments_by_address.pop, segment.data_ptr()).atexit = False
        return buffer


def get_worker_buffer_pool() -> SharedBufferPool:
    """Return the pool of this process. A forked child gets its own."""
    return _get_buffer_pool(os.getpid())


@cache
def _get_buffer_pool(process_id: int) -> SharedBufferPool:
    return SharedBufferPool()


class SharedMemoryBatch(dict[str, Any]):
    """A batch that user code in a `DataLoader` worker can use as a dict. Pickling exports it, as a plain dict."""


ForkingPickler.register(SharedMemoryBatch, lambda batch: (dict, (get_worker_buffer_pool().export_batch(dict(batch)),)))


class _UnpickleAsCall:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._call


def _is_small_plain_tensor(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    return is_plain and tensor.dtype in _INLINE_DTYPES and tensor.nbytes <= _MAX_INLINE_BYTES


def _attach_buffer(segment: Tensor) -> NDArray[np.uint8]:
    buffer: NDArray[np.uint8] = segment.numpy()
    weakref.finalize(buffer, _release_buffer, segment, os.getpid()).atexit = False
    return buffer


def _release_buffer(segment: Tensor, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # A forked child can drop a batch that its parent still holds.
        segment.numpy()[-1] = 0


def _create_view(buffer: NDArray[np.uint8], byte_range: slice, dtype: torch.dtype, layout: tuple[Any, ...]) -> Tensor:
    return torch.frombuffer(buffer[byte_range], dtype=dtype).as_strided(*layout)
