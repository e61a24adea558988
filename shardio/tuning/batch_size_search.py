"""Find the largest batch size of each bin, by running the training step until it runs out of memory."""

import gc
import logging
import math
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import yaml

from shardio.dataset.batch_spec import get_signal_transforms
from shardio.dataset.config import Buckets
from shardio.errors import SettingsError
from shardio.loading.buffers import BufferPool
from shardio.loading.device import to_device
from shardio.loading.postprocess import resolve_transforms
from shardio.transforms.base import Batch, Context, Transform
from shardio.validation import Bounds, PositiveInt, raise_invalid_value, validate_value

_logger = logging.getLogger("shardio")


def find_batch_sizes(
    step: Callable[[Batch], object],
    bins: Sequence[float] | Sequence[Sequence[float]],
    *,
    device: torch.device | str | int = "cuda",
    sample_rate: int = 16000,
    transforms: Sequence[Any] = (),
    headroom: float = 0.1,
    max_batch_size: int = 4096,
    save_to: str | os.PathLike[str] | None = None,
) -> Buckets:
    """Return `Buckets` with the largest batch size at which `step` does not run out of memory in each bin.

    Args:
        step: A complete training step, with the optimizer update. It receives batches of noise, so the model's weights
            are useless afterwards.
        bins: The upper bound of each bin, in seconds or as `(seconds, tokens)`.
        device: The device on which the batches are created.
        sample_rate: The sample rate of the batches in Hz.
        transforms: The dataset's transforms. Those that read another corpus change no shape, and are skipped.
        headroom: The fraction of GPU memory to keep free for prefetched batches, fragmentation and DDP's buffers.
        max_batch_size: The largest batch size to try.
        save_to: A path to write the result to, as a YAML config.

    Raises:
        SettingsError: If `step` runs out of memory on a single sample.

    Example:
        buckets = shardio.find_batch_sizes(train_step, bins=[5, 10, 20], device="cuda")
    """
    buckets = Buckets(bins=bins)
    if not buckets.bins:
        raise SettingsError("bins must have at least one bin. `shardio bins` estimates them", parameter="bins")
    signal_transforms = resolve_transforms(
        get_signal_transforms(validate_value("transforms", transforms, Sequence[Any]))
    )
    signal_transforms = [transform for transform in signal_transforms if not transform.corpora]
    max_batch_size = validate_value("max_batch_size", max_batch_size, PositiveInt)
    headroom = validate_value("headroom", headroom, Annotated[float, Bounds(0, 0.99)])
    if save_to and not Path(save_to).absolute().parent.is_dir():
        raise_invalid_value("save_to", os.fspath(save_to), "a path in an existing directory")
    torch_device = torch.device(device)
    total_memory = torch.cuda.mem_get_info(torch_device)[1] if torch_device.type == "cuda" else 0
    _reserved_memory = torch.empty(int(headroom * total_memory), dtype=torch.uint8, device=torch_device)

    def fits_in_memory(bounds: Sequence[float], batch_size: int) -> bool:
        def run_step() -> None:
            step(_create_largest_batch(bounds, batch_size, sample_rate, signal_transforms, torch_device))

        # The second step runs with whatever the first has left allocated, such as the optimizer state.
        return _runs_without_oom(run_step) and _runs_without_oom(run_step)

    batch_sizes = []
    for bounds in buckets.bin_bounds:
        if not fits_in_memory(bounds, 1):
            raise SettingsError(f"the step runs out of memory on a single sample of the bin {list(bounds)}")
        batch_sizes.append(_search_largest_size(partial(fits_in_memory, bounds), max_batch_size))
        _logger.info("The largest batch size of the bin %s is %d", list(bounds), batch_sizes[-1])

    if save_to:
        saved_bins = [[seconds, int(tokens[0])] if tokens else seconds for seconds, *tokens in buckets.bin_bounds]
        config = {"buckets": {"bins": saved_bins, "batch_sizes": batch_sizes}}
        Path(save_to).write_text(yaml.safe_dump(config, default_flow_style=None, sort_keys=False))
    return replace(buckets, batch_sizes=batch_sizes)


def _search_largest_size(fits_in_memory: Callable[[int], bool], max_size: int) -> int:
    """Double the size until it fails, then bisect. Size 1 is known to fit."""
    size = 1
    while 2 * size <= max_size and fits_in_memory(2 * size):
        size *= 2
    candidates = range(size + 1, min(2 * size, max_size + 1))
    return size + bisect_left(candidates, True, key=lambda candidate: not fits_in_memory(candidate))


def _runs_without_oom(run_step: Callable[[], object]) -> bool:
    try:
        run_step()
        return True
    except RuntimeError as error:
        # cuBLAS, cuDNN and cuFFT allocate on their own, and torch exposes their status code only in the message.
        if not isinstance(error, torch.OutOfMemoryError) and "ALLOC_FAILED" not in str(error):
            raise
    gc.collect()  # Outside the handler, the traceback no longer holds the step's tensors.
    torch.cuda.empty_cache()
    return False


def _create_largest_batch(
    bounds: Sequence[float], batch_size: int, sample_rate: int, transforms: Sequence[Transform], device: torch.device
) -> Batch:
    """Return a batch in which every sample is as long as `bounds` allows."""
    width = math.ceil(bounds[0] * sample_rate)
    batch: Batch = {
        "key": [f"noise-{index}" for index in range(batch_size)],
        "audio": torch.empty(batch_size, width, device=device).uniform_(-0.1, 0.1, generator=torch.Generator(device)),
        "audio_lens": torch.full((batch_size,), width, device=device),
        "is_repeat": torch.zeros(batch_size, dtype=torch.bool, device=device),
    }
    if len(bounds) == 2:
        token_count = int(bounds[1])
        # The ids 1, 2, 1, 2... are in every vocabulary, and contain neither CTC's blank nor a repeated label.
        batch["tokens"] = (torch.arange(token_count, device=device) % 2 + 1).repeat(batch_size, 1)
        batch["tokens_lens"] = torch.full((batch_size,), token_count, device=device)
    no_clips: Any = None
    lengths = np.full(batch_size, width)
    context = Context(lengths, width, sample_rate, np.random.default_rng(0), no_clips, BufferPool().acquire)
    for transform in transforms:
        batch = transform.apply(batch, to_device(transform.draw(context), device))
    return batch
