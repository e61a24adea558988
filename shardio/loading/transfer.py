"""How batches reach the training loop: as they are, in pinned memory, or on a CUDA device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardio.dataset.batch_spec import BatchSpec
from shardio.errors import SettingsError
from shardio.loading.buffers import BufferPool
from shardio.loading.device import map_instances, map_tensors, to_device
from shardio.loading.host_tensors import copy_missing_to_host, select_host_tensors
from shardio.loading.postprocess import apply_transforms
from shardio.loading.shared_memory import SharedMemoryBatch, get_worker_buffer_pool
from shardio.loading.stages import BatchResult, DecodedBatch, StageResources
from shardio.transforms.clip_bank import ClipSegments
from shardio.transforms.dsp import copy_from_host


def create_transfer(spec: BatchSpec, device: torch.device | None, pin_memory: bool) -> Transfer:
    """Call this in the training thread: other threads do not inherit its current device and stream."""
    if device and device.type == "cuda":
        if not torch.cuda.is_available():
            raise SettingsError(
                f"device='{device}' requires a GPU, but torch finds none. Omit device= to use the CPU",
                parameter="device",
            )
        # Without transforms, a collate_fn stays on the host, where it can use NumPy and run in a worker process.
        transforms_on_device = bool(spec.signal_transforms) or not spec.collate_fn
        stream = torch.cuda.current_stream(device)
        # A custom transform may use tensors, such as a model's weights, that queued kernels have yet to initialize.
        _get_loader_stream(stream.device).wait_stream(stream)
        return CudaTransfer(stream, transforms_on_device)
    if pin_memory and torch.cuda.is_available():
        return PinnedTransfer(torch.cuda.current_device())
    return SynchronousTransfer(device)


class Transfer:
    """The base class does nothing. Subclasses compare equal if one running pipeline can serve both."""

    is_async: bool = False
    """Whether the device stages have work to do before the training loop asks for a batch."""
    transforms_on_device: bool = False

    def create_buffer_pool(self) -> BufferPool:
        """Return the pool that this process decodes into."""
        return BufferPool()

    def activate_device(self) -> AbstractContextManager[Any]:
        """Return the context in which the device stages run."""
        return nullcontext()

    def copy_to_device(self, result: BatchResult, resources: StageResources) -> BatchResult:
        return result

    def apply_transforms(self, result: BatchResult, resources: StageResources) -> BatchResult:
        return apply_transforms(result, resources)

    def copy_new_tensors(self, result: BatchResult, resources: StageResources) -> BatchResult:
        """Copy the tensors that transforms and `collate_fn` have created on the host."""
        return result

    def receive_batch(self, batch: Any) -> Any:
        """Return `batch` ready for use. This runs in the training thread."""
        return batch


@dataclass(frozen=True)
class SynchronousTransfer(Transfer):
    """Moves each batch to `device`, if there is one, when the training loop asks for it."""

    device: torch.device | None = None

    def receive_batch(self, batch: Any) -> Any:
        return to_device(batch, self.device) if self.device else batch


@dataclass(frozen=True)
class DataLoaderWorkerTransfer(Transfer):
    """For a `Dataset` inside a torch `DataLoader` worker: decodes into shared memory, so batches are not copied."""

    def create_buffer_pool(self) -> BufferPool:
        return get_worker_buffer_pool()

    def receive_batch(self, batch: Any) -> Any:
        return SharedMemoryBatch(batch) if type(batch) is dict else batch


@dataclass(frozen=True)
class PinnedTransfer(Transfer):
    """Copies into memory from torch's pinned allocator, which alone knows when the trainer's copies have finished."""

    device_index: int
    is_async = True

    def activate_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device_index)

    def copy_to_device(self, result: BatchResult, resources: StageResources) -> BatchResult:
        with result.stats.measure_stage("transfer"):
            return result._replace(batch=map_tensors(result.batch, _pin_tensor))


@dataclass(frozen=True)
class CudaTransfer(Transfer):
    """Copies and transforms on the loader's stream, concurrently with the training loop's `stream`.

    `collate_fn` runs on `stream`: its result can hide tensors in any object, where `record_stream` cannot reach them.
    """

    stream: torch.cuda.Stream
    transforms_on_device: bool = True
    is_async = True

    def create_buffer_pool(self) -> BufferPool:
        return BufferPool(self._allocate_pinned if self.transforms_on_device else None)

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
            yield

    def copy_to_device(self, result: BatchResult, resources: StageResources) -> BatchResult:
        with result.stats.measure_stage("transfer"), self._use_loader_stream():
            if not self.transforms_on_device:
                batch = map_tensors(result.batch, lambda tensor: _record_stream(self._copy_tensor(tensor), self.stream))
                return result._replace(batch=batch)
            decoded: DecodedBatch = result.batch
            transform_params = map_instances(decoded.transform_params, ClipSegments, resources.prepare_bank_read)
            copied = map_tensors(decoded._replace(transform_params=transform_params), self._copy_tensor)
            host_tensors = select_host_tensors(decoded.batch, resources.spec)
            return result._replace(batch=copied._replace(host_tensors=host_tensors))

    def apply_transforms(self, result: BatchResult, resources: StageResources) -> BatchResult:
        with self._use_loader_stream():
            result = copy_missing_to_host(apply_transforms(result, resources), resources)
            map_tensors(result.batch.batch, lambda tensor: _record_stream(tensor, self.stream))
        return result

    def copy_new_tensors(self, result: BatchResult, resources: StageResources) -> BatchResult:
        def copy_host_tensor(tensor: Tensor) -> Tensor:
            # It may be a view of a pinned buffer that is reused before the training stream reaches the copy.
            return self._copy_tensor(tensor.clone()) if tensor.is_cpu else tensor

        return result._replace(batch=map_tensors(result.batch, copy_host_tensor))

    def receive_batch(self, batch: Any) -> Any:
        current_stream = torch.cuda.current_stream(self.stream.device)
        if current_stream == self.stream:
            return batch
        current_stream.wait_stream(self.stream)
        return map_tensors(batch, lambda tensor: _record_stream(tensor, current_stream))

    @contextmanager
    def _use_loader_stream(self) -> Iterator[None]:
        """On exit, the work is complete: any stream can read its results, and its host buffers can be reused."""
        finished = torch.cuda.Event(blocking=True)
        with torch.cuda.stream(_get_loader_stream(self.stream.device)):
            try:
                yield
            finally:
                # Only this thread waits, without the GIL, and not for the kernels of the training loop.
                finished.record()
                finished.synchronize()

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        return copy_from_host(tensor, self.stream.device)

    def _allocate_pinned(self, byte_count: int) -> NDArray[np.uint8]:
        """torch caches freed pinned memory in power-of-two sizes, so varying shapes do not make it grow."""
        with torch.cuda.device(self.stream.device):
            return torch.empty(byte_count, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


@cache
def _get_loader_stream(device: torch.device) -> torch.cuda.Stream:
    """All loaders share one, because each stream has its own memory pool."""
    return torch.cuda.Stream(device, priority=-1)  # A high priority keeps a busy GPU from delaying the next batch.


def _pin_tensor(tensor: Tensor) -> Tensor:
    """This copies only a host tensor that is not pinned yet."""
    return tensor.contiguous().pin_memory() if tensor.is_cpu else tensor


def _record_stream(tensor: Tensor, stream: torch.cuda.Stream) -> Tensor:
    """When `tensor` is freed, keep its memory until the work that is then queued on `stream` has finished."""
    if tensor.is_cuda:
        tensor.record_stream(stream)
    return tensor
