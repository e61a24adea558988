"""The transfer of batches to a GPU. The tests run on a fake of CUDA's streams, and on a real GPU if there is one."""

import os
import threading
from contextlib import contextmanager, nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shardio import CorruptShardError, Dataset, Loader, SettingsError, Writer
from shardio.collators import EspnetSamples, HubertFinetuning, SpeechBrainBatch
from shardio.loading import auxiliary_audio, transfer
from shardio.loading.device import to_device, use_expandable_segments
from shardio.transforms import AddNoise, LogMel, NormalizeFeatures, Reverb, SpecAugment, Speed
from tests.support.corpora import SAMPLE_RATE
from tests.support.invariants import assert_audio_matches_source, to_comparable
from tests.support.signals import generate_noise

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
parametrize_worker_count = pytest.mark.parametrize("worker_count", [0, 2])


class FakeStream:
    device = torch.device("cuda", 0)

    def __init__(self, device=None):
        self.pending_copies = []
        self.awaited_streams = []

    def wait_stream(self, stream):
        self.awaited_streams.append(stream)


class FakeCuda:
    """Patches torch so that the CPU acts as a CUDA device. The instance also serves as every `torch.cuda.Event`.

    A copy on a side stream is deferred until an event is synchronized, so a missing wait produces wrong data.

    Attributes:
        copied_tensors: The `(dtype, ndim)` of each tensor that was copied on a side stream.
        recorded_streams: The arguments of all `Tensor.record_stream` calls.
        pinned_allocations: The size in bytes of each allocation of pinned memory.
    """

    def __init__(self, monkeypatch):
        self.default_stream = FakeStream()
        self.copied_tensors = []
        self.recorded_streams = set()
        self.pinned_allocations = []
        self._thread_state = threading.local()
        self._lock = threading.Lock()
        self._original_to = torch.Tensor.to
        self._original_empty = torch.empty
        monkeypatch.setattr(torch, "empty", self._allocate_tensor)
        monkeypatch.setattr(torch.Tensor, "to", lambda *args, **options: self._convert_tensor(*args, **options))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self.recorded_streams.add(stream))
        monkeypatch.setattr(transfer, "_get_loader_stream", FakeStream)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "Event", lambda blocking: self)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "stream", self._activate_stream)
        monkeypatch.setattr(torch.cuda, "current_stream", self._get_current_stream)

    def record(self):
        """Implement `Event.record`."""
        self._thread_state.event_stream = self._get_current_stream()

    def synchronize(self):
        """Implement `Event.synchronize`: run the pending copies of the stream on which the event was recorded."""
        with self._lock:
            pending_copies = self._thread_state.event_stream.pending_copies
            while pending_copies:
                destination, source = pending_copies.pop(0)
                destination.copy_(source)

    def _get_current_stream(self, device=None):
        return getattr(self._thread_state, "stream", self.default_stream)

    @contextmanager
    def _activate_stream(self, stream):
        previous_stream = self._get_current_stream()
        self._thread_state.stream = stream
        yield
        self._thread_state.stream = previous_stream

    def _allocate_tensor(self, *args, pin_memory=False, **options):
        if pin_memory:
            self.pinned_allocations.append(args[0])
        return self._original_empty(*args, **options)

    def _convert_tensor(self, tensor, *args, **options):
        if args != (FakeStream.device,):
            return self._original_to(tensor, *args, **options)
        stream = self._get_current_stream()
        if stream is self.default_stream:
            return tensor
        self.copied_tensors.append((tensor.dtype, tensor.ndim))
        destination = torch.full_like(tensor, 1)
        stream.pending_copies.append((destination, tensor))
        return destination


@pytest.fixture
def fake_cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture(params=["fake", pytest.param("gpu", marks=requires_gpu)])
def optional_fake_cuda(request):
    """Runs a test once with a `FakeCuda`, and once on a real GPU, for which the value is None."""
    return request.getfixturevalue("fake_cuda") if request.param == "fake" else None


def create_augmented_dataset(corpus, **options):
    transforms = [Speed(), AddNoise(source=corpus), Reverb(), LogMel(), NormalizeFeatures(), SpecAugment()]
    return Dataset(corpus, batch_duration=2, transforms=transforms, **options)


def collate_features(samples):
    return [sample["features"] for sample in samples]


@parametrize_worker_count
def test_retained_device_batches_equal_the_cpu_batches(corpus, optional_fake_cuda, worker_count):
    dataset = Dataset(corpus, batch_duration=2)
    batches = list(Loader(dataset, device="cuda", num_workers=worker_count))
    if not optional_fake_cuda:
        assert all(batch["audio"].is_cuda and batch["audio_lens"].is_cuda for batch in batches)
    assert to_comparable(to_device(batches, "cpu")) == to_comparable(dataset)


@parametrize_worker_count
@pytest.mark.parametrize("collate_fn", [None, collate_features])
def test_transforms_and_collate_fn_on_the_device_match_the_cpu(corpus, optional_fake_cuda, worker_count, collate_fn):
    dataset = create_augmented_dataset(corpus, collate_fn=collate_fn)
    loader = Loader(dataset, device="cuda", num_workers=worker_count)
    tolerance = 0 if optional_fake_cuda else 2e-2
    for device_batch, cpu_batch in islice(zip(loader, dataset, strict=True), 8):
        if not collate_fn:
            assert device_batch.pop("key") == cpu_batch.pop("key")
            assert device_batch.pop("text") == cpu_batch.pop("text")
        torch.testing.assert_close(device_batch, cpu_batch, atol=tolerance, rtol=0, check_device=False)


@parametrize_worker_count
@pytest.mark.parametrize(
    ("sample_rate", "expected_dtype"), [(SAMPLE_RATE, torch.int16), (SAMPLE_RATE // 2, torch.float32)]
)
def test_audio_is_copied_as_int16_if_that_is_lossless(corpus, fake_cuda, worker_count, sample_rate, expected_dtype):
    dataset = Dataset(corpus, batch_duration=2, sample_rate=sample_rate)
    loader = Loader(dataset, device="cuda", num_workers=worker_count)
    assert {batch["audio"].dtype for batch in loader} == {torch.float32}
    assert {dtype for dtype, ndim in fake_cuda.copied_tensors if ndim == 2} == {expected_dtype}
    assert fake_cuda.recorded_streams == {fake_cuda.default_stream}
    assert loader.stats.transfer_seconds > 0


@pytest.fixture(scope="module")
def clip_corpus(tmp_path_factory):
    """Clips that are shorter and longer than the samples, one of them silent and one with trailing zeros."""
    clips = [generate_noise(length, seed=length) for length in (1, 300, 2500, 40_000)]
    clips += [np.zeros(500, np.float32), np.pad(generate_noise(700), (50, 900))]
    directory = tmp_path_factory.mktemp("clips")
    with Writer(directory) as writer:
        for index, clip in enumerate(clips):
            writer.write(str(index), clip, sample_rate=SAMPLE_RATE)
    return directory


@pytest.mark.parametrize("fits_in_bank", [True, False])
def test_noise_and_responses_match_the_cpu_on_both_sides_of_the_bound(
    corpus, clip_corpus, optional_fake_cuda, monkeypatch, fits_in_bank
):
    if not fits_in_bank:
        monkeypatch.setattr(auxiliary_audio, "_MAX_BANK_FRAMES", 1000)
    dataset = Dataset(corpus, batch_duration=2, transforms=[Reverb(source=clip_corpus), AddNoise(source=clip_corpus)])
    batches = list(Loader(dataset, device="cuda"))
    for device_batch, cpu_batch in zip(batches, dataset, strict=True):
        tolerance = 0 if optional_fake_cuda else 1e-5
        torch.testing.assert_close(device_batch["audio"].cpu(), cpu_batch["audio"], atol=tolerance, rtol=0)
    if optional_fake_cuda:
        assert ((torch.float32, 2) not in optional_fake_cuda.copied_tensors) == fits_in_bank


def test_corrupt_noise_clip_raises_on_a_device(corpus, tmp_path, fake_cuda):
    with Writer(tmp_path) as writer:
        writer.write("hum", np.full(9000, 0x1111, np.int16), sample_rate=SAMPLE_RATE)
    [shard] = tmp_path.glob("*.tar")
    shard.write_bytes(shard.read_bytes().replace(b"\x11\x11", b"\x11\x12", 1))
    dataset = Dataset(corpus, batch_size=2, transforms=[AddNoise(source=tmp_path, probability=1)])
    with pytest.raises(CorruptShardError, match="hum"):
        next(iter(Loader(dataset, device="cuda")))


def halve_feature_lengths(batch, rng):
    batch["features_lens"] //= 2
    return batch


@pytest.mark.parametrize(
    ("extra_transforms", "collate_fn"),
    [
        ([halve_feature_lengths], collate_features),
        ([], SpeechBrainBatch()),
        ([], HubertFinetuning(normalize=True, max_sample_size=2000)),
        ([], EspnetSamples(fields={"speech": "features"})),
    ],
)
def test_collated_values_match_the_cpu(corpus, optional_fake_cuda, extra_transforms, collate_fn):
    transforms = [Speed(), LogMel(), *extra_transforms]
    dataset = Dataset(corpus, batch_duration=2, transforms=transforms, collate_fn=collate_fn)

    def get_numeric_values(batch):
        if isinstance(batch, dict):
            return {name: value for name, value in batch.items() if not isinstance(value, list)}
        return [value[1] if isinstance(value, tuple) else value for value in batch]

    for batches in islice(zip(Loader(dataset, device="cuda"), dataset, strict=True), 4):
        tolerance = 0 if optional_fake_cuda else 2e-2
        torch.testing.assert_close(*map(get_numeric_values, batches), atol=tolerance, rtol=0, check_device=False)


def test_transforms_use_the_loader_stream_and_collate_fn_the_training_stream(corpus, optional_fake_cuda):
    def record_stream(batch, rng):
        return {**batch, "stream": torch.cuda.current_stream()}

    def collate_streams(samples):
        return samples[0]["stream"], torch.cuda.current_stream()

    dataset = Dataset(corpus, batch_size=2, transforms=[record_stream], collate_fn=collate_streams)
    transform_stream, collate_stream = next(iter(Loader(dataset, device="cuda")))
    assert collate_stream == torch.cuda.current_stream() != transform_stream


def test_collate_fn_without_transforms_runs_on_the_host(corpus, optional_fake_cuda):
    def collate_first_frames(samples):
        return {"first_frames": torch.tensor([sample["audio"].numpy()[0] for sample in samples])}

    dataset = Dataset(corpus, batch_duration=2, collate_fn=collate_first_frames)
    # With prefetching, the first batch of the next epoch might be copied too.
    batches = list(Loader(dataset, device="cuda", prefetch=0))
    if optional_fake_cuda:
        assert optional_fake_cuda.copied_tensors == [(torch.float32, 1)] * len(batches)
    else:
        assert batches[0]["first_frames"].is_cuda
    assert to_comparable(to_device(batches, "cpu")) == to_comparable(dataset)


def test_pinned_buffers_are_reused(corpus, fake_cuda):
    batch_count = sum(1 for _ in Loader(Dataset(corpus, batch_duration=0.6), device="cuda"))
    assert batch_count > 50
    assert 0 < len(fake_cuda.pinned_allocations) < 25


def test_new_current_stream_waits_for_the_stream_of_collate_fn(corpus, fake_cuda):
    batches = iter(Loader(Dataset(corpus, batch_duration=2), device="cuda"))
    next(batches)
    new_stream = FakeStream()
    with torch.cuda.stream(new_stream):
        next(batches)
    assert new_stream.awaited_streams == [fake_cuda.default_stream]
    assert new_stream in fake_cuda.recorded_streams


def test_autocast_in_the_training_loop_does_not_affect_transforms(corpus):
    expected_batches = to_comparable(islice(Loader(create_augmented_dataset(corpus)), 2))
    with torch.autocast("cpu"):
        assert to_comparable(islice(Loader(create_augmented_dataset(corpus)), 2)) == expected_batches


@parametrize_worker_count
def test_pin_memory_without_a_device_pins_only_if_cuda_is_available(corpus, worker_count):
    batches = list(Loader(Dataset(corpus, batch_duration=2), pin_memory=True, num_workers=worker_count))
    assert {batch["audio"].is_pinned() for batch in batches} == {torch.cuda.is_available()}
    assert_audio_matches_source(batches)


@requires_gpu
@parametrize_worker_count
@pytest.mark.parametrize("use_side_stream", [False, True])
def test_batch_memory_is_not_reused_while_queued_kernels_read_it(corpus, worker_count, use_side_stream):
    """The matrix products delay the GPU, so each batch is freed before the kernel that clones it has run."""
    weights = torch.ones(4096, 4096, device="cuda")
    cloned_batches = []
    retained_batches = []
    stream = torch.cuda.Stream() if use_side_stream else torch.cuda.current_stream()
    torch.cuda.synchronize()
    loader = Loader(Dataset(corpus, batch_duration=2), device="cuda", num_workers=worker_count)
    batches = loader.stream()
    next(batches)
    with torch.cuda.stream(stream):
        for step, batch in enumerate(islice(batches, 400)):
            for _ in range(4):
                weights @ weights
            cloned_batches.append({**batch, "audio": batch["audio"].clone(), "audio_lens": batch["audio_lens"].clone()})
            if step % 7 == 0:
                retained_batches.append(batch)
    torch.cuda.synchronize()
    assert_audio_matches_source(to_device(cloned_batches + retained_batches, "cpu"))


@requires_gpu
@pytest.mark.parametrize("collate_fn", [None, lambda samples: SimpleNamespace(features=collate_features(samples))])
def test_transformed_memory_is_not_reused_while_queued_kernels_read_it(corpus, collate_fn):
    """The loader cannot find the tensors in a `SimpleNamespace`."""

    def sum_features(delay_product_count):
        sums = []
        for batch in islice(
            Loader(create_augmented_dataset(corpus, collate_fn=collate_fn), device="cuda").stream(), 50
        ):
            for _ in range(delay_product_count):
                weights @ weights
            sums.append((batch.features[-1] if collate_fn else batch["features"]).square().sum())
        return torch.stack(sums)

    weights = torch.ones(4096, 4096, device="cuda")
    torch.testing.assert_close(sum_features(8), sum_features(0))


@requires_gpu
@pytest.mark.parametrize("collate_fn", [None, SpeechBrainBatch(), EspnetSamples(fields={"speech": "features"})])
def test_loader_does_not_wait_for_the_training_stream(corpus, collate_fn):
    dataset = create_augmented_dataset(corpus, collate_fn=collate_fn)
    list(Loader(dataset, device="cuda"))  # Loading a kernel or making an FFT plan can synchronize the device.
    batches = iter(Loader(dataset, device="cuda"))
    next(batches)
    weights = torch.ones(16384, 16384, device="cuda")
    for _ in range(12):
        weights @ weights
    products_finished = torch.cuda.current_stream().record_event()
    assert len(list(islice(batches, 5))) == 5
    assert not products_finished.query()


@requires_gpu
def test_pinned_memory_stays_bounded(corpus):
    batches = Loader(create_augmented_dataset(corpus), device="cuda").stream()
    pinned_byte_counts = []
    for _ in range(2):
        for _ in islice(batches, 300):
            pass
        pinned_byte_counts.append(torch.cuda.host_memory_stats()["allocated_bytes.current"])
    assert pinned_byte_counts[1] <= 1.5 * pinned_byte_counts[0]


@pytest.mark.parametrize(
    ("environment", "expected_updates"),
    [
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        (
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"},
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"},
        ),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, {}),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, {}),
    ],
)
def test_use_expandable_segments_preserves_existing_allocator_settings(monkeypatch, environment, expected_updates):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    use_expandable_segments()
    assert os.environ == environment | expected_updates


def test_use_expandable_segments_raises_after_cuda_is_initialized(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(SettingsError, match="before any use"):
        use_expandable_segments()


def test_cuda_device_without_a_gpu_raises(corpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SettingsError, match="device='cuda' requires a GPU, but torch finds none"):
        next(iter(Loader(Dataset(corpus, batch_size=2), device="cuda")))
