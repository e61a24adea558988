"""Host copies of the device tensors that collation must read: lengths, and the `host_fields` of a collator.

Reading a device tensor in the collate stage would wait for every kernel that the training loop has queued.
"""

from torch import Tensor

from shardio.dataset.batch_spec import BatchSpec
from shardio.loading.stages import BatchResult, DecodedBatch, HostTensors, StageResources
from shardio.transforms.base import Batch, Transform
from shardio.transforms.mel import Fbank, LogMel, WhisperLogMel


def select_host_tensors(batch: Batch, spec: BatchSpec) -> HostTensors:
    """Return the tensors of a decoded `batch` that are not audio, which is converted on the device."""
    if not spec.collate_fn:
        return {}
    audio_fields = spec.schema.audio_fields
    return {name: value for name, value in batch.items() if isinstance(value, Tensor) and name not in audio_fields}


def update_host_tensors(
    host_tensors: HostTensors, transform: Transform, inputs: Batch, outputs: Batch, spec: BatchSpec
) -> HostTensors:
    """Return those that are valid for the `outputs` of `transform`. Without a `data_flow`, it may have changed any."""
    if not host_tensors or transform.data_flow is None:
        return {}
    _, output_key = transform.data_flow
    valid_tensors = {
        name: tensor
        for name, tensor in host_tensors.items()
        if name != output_key and outputs.get(name) is inputs[name]
    }
    audio_lengths = host_tensors.get(f"{spec.schema.length_field}_lens")
    # The type must match exactly, because a subclass may change the frame rate.
    if audio_lengths is not None and type(transform) in (LogMel, Fbank, WhisperLogMel):
        assert isinstance(transform, LogMel | Fbank | WhisperLogMel)
        valid_tensors["features_lens"] = transform.count_frames(audio_lengths, spec.schema.sample_rate or 0)
    return valid_tensors


def copy_missing_to_host(result: BatchResult, resources: StageResources) -> BatchResult:
    """Enqueue a copy of each tensor that collation reads and the host does not have. The caller must wait for them."""
    collate_fn = resources.spec.collate_fn
    if not collate_fn:
        return result
    decoded: DecodedBatch = result.batch
    batch = decoded.batch
    host_tensors = decoded.host_tensors or {}
    length_names = [f"{name}_lens" for name in batch if name not in decoded.row_shapes]
    copies = {
        name: batch[name].to("cpu", non_blocking=True)
        for name in (*length_names, *getattr(collate_fn, "host_fields", ()))
        if name not in host_tensors and isinstance(batch.get(name), Tensor)
    }
    return result._replace(batch=decoded._replace(host_tensors=host_tensors | copies))
