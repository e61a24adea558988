"""The CUDA pipeline on torch's `meta` device, whose tensors have shapes but raise an error on any read."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from shardio import Dataset, Fields, Loader, Writer
from shardio.collators import (
    CausalLmInputs,
    EspnetSamples,
    HubertFinetuning,
    HubertPretraining,
    PadTokens,
    SpeechBrainBatch,
)
from shardio.loading import transfer
from shardio.loading.device import map_tensors
from shardio.transforms import (
    AddNoise,
    Fbank,
    LogMel,
    NormalizeFeatures,
    NormalizeLoudness,
    Reverb,
    SpecAugment,
    Speed,
    WhisperLogMel,
)
from shardio.transforms.resample import resample_batch
from tests.support.chats import create_chat_tokens
from tests.support.corpora import SAMPLE_RATE

# These neither release the GIL nor launch a kernel.
METADATA_CALLS = {"__get__", "__len__", "dim", "size", "numel", "is_contiguous", "is_floating_point"}


class CallRecorder(TorchFunctionMode):
    """Records the torch calls that involve a meta tensor, in the thread that has entered it.

    Attributes:
        calls: The call count of each function name.
        fft_shapes: Each distinct function and input shape, for which cuFFT would make a plan.
        host_copy_count: The number of non-blocking copies to the host. A blocking one raises an error.
    """

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.fft_shapes = set()
        self.host_copy_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.to and args[1:] == ("cpu",) and kwargs == {"non_blocking": True}:
            self.host_copy_count += 1
            return torch.ones_like(args[0], device="cpu")
        result = function(*args, **kwargs)
        if function in (torch.fft.rfft, torch.fft.irfft):
            self.fft_shapes.add((function, args[0].shape))
        if function.__name__ not in METADATA_CALLS and any(
            isinstance(value, torch.Tensor) and value.is_meta for value in (*args, result)
        ):
            self.calls[function.__name__] += 1
        return result


@pytest.fixture
def recorder(monkeypatch):
    """Makes `device="cuda"` use the meta device, and records the calls of the device stages."""
    recorder = CallRecorder()
    training_stream = Mock(device=torch.device("meta"))

    @contextmanager
    def activate_stream(stream):
        with recorder if stream is training_stream else nullcontext():
            yield

    monkeypatch.setattr(transfer, "_get_loader_stream", lambda device: Mock())
    monkeypatch.setattr(transfer.CudaTransfer, "_allocate_pinned", lambda _, size: np.empty(size, np.uint8))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "Event", Mock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", activate_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: training_stream)
    return recorder


@pytest.fixture(scope="module")
def labeled_corpus(tmp_path_factory):
    """160 samples of 0.5 to 4 s. Only their shapes matter."""
    directory = tmp_path_factory.mktemp("labeled")
    with Writer(directory) as writer:
        for index, label_count in enumerate(np.random.default_rng(0).integers(25, 200, 160)):
            audio = np.ones(label_count * SAMPLE_RATE // 50, np.int16)
            arrays = {"kmeans": np.ones(label_count, np.int64), "tokens": np.arange(label_count // 10)}
            writer.write(str(index), audio, sample_rate=SAMPLE_RATE, text="words", **arrays)
    return directory


def load_batches(corpus, transforms, batch_count, **settings):
    fields = Fields(aligned={"kmeans": 50, "tokens": False})
    loader = Loader(Dataset(corpus, transforms=transforms, fields=fields, **settings), device="cuda", prefetch=0)
    return list(islice(loader.stream(), batch_count))


def create_transforms(clip_corpus):
    reverb = Reverb(source=clip_corpus)
    return [Speed(), reverb, AddNoise(source=clip_corpus), LogMel(), NormalizeFeatures(), SpecAugment()]


@pytest.mark.parametrize(
    ("collate_fn", "max_call_count"),
    [
        (None, 255),
        (list, 265),
        (PadTokens(pad_id=0, eos_id=2, decoder_input=True), 300),
        (SpeechBrainBatch(), 300),
        (HubertPretraining(num_classes=9, normalize=True), 300),
        (HubertFinetuning(normalize=True, max_sample_size=9000), 300),
    ],
)
def test_pipeline_reads_no_device_tensor_and_makes_no_call_per_row(
    corpus, labeled_corpus, recorder, collate_fn, max_call_count
):
    transforms = create_transforms(corpus)
    load_batches(labeled_corpus, transforms, 1, batch_size=80, collate_fn=collate_fn)  # This creates the constants.
    recorder.calls.clear()
    [batch] = load_batches(labeled_corpus, transforms, 1, batch_size=80, collate_fn=collate_fn)
    device_types = set()
    map_tensors(batch, lambda tensor: device_types.add(tensor.device.type))
    assert device_types == {"meta"}
    assert not recorder.host_copy_count
    assert 0 < recorder.calls.total() <= max_call_count


@pytest.mark.parametrize("extractor", [Fbank(), WhisperLogMel(), WhisperLogMel(pad_to_30_seconds=False)])
def test_feature_lengths_are_computed_on_the_host(labeled_corpus, recorder, extractor):
    transforms = [NormalizeLoudness(), Reverb(), extractor]
    [samples] = load_batches(labeled_corpus, transforms, 1, batch_size=4, collate_fn=list)
    audio_lengths = torch.tensor([len(sample["audio"]) for sample in samples])
    expected = extractor.count_frames(audio_lengths, SAMPLE_RATE).tolist()
    assert [len(sample["features"]) for sample in samples] == expected
    assert not recorder.host_copy_count


def test_espnet_gets_each_computed_field_in_one_copy(corpus, labeled_corpus, recorder):
    collate_fn = EspnetSamples(fields={"speech": "features", "text": "tokens"})
    [samples] = load_batches(labeled_corpus, create_transforms(corpus), 1, batch_size=20, collate_fn=collate_fn)
    assert [arrays["speech"].shape[1] for _, arrays in samples] == [80] * 20
    assert recorder.host_copy_count == 1


def test_batches_of_varying_shapes_share_a_few_fft_shapes(corpus, labeled_corpus, recorder):
    batches = []
    for batch_duration in (10, 60, 150, 360):
        batches += load_batches(labeled_corpus, create_transforms(corpus), 3, batch_duration=batch_duration)
    assert len({batch["audio"].shape for batch in batches}) >= 10
    assert 0 < len(recorder.fft_shapes) <= 6


def test_resampling_uses_a_few_fft_shapes():
    with CallRecorder() as recorder:
        for row_count in (1, 7, 23, 24, 60, 150):
            resample_batch(torch.empty(row_count, 100 * 44100 // row_count, device="meta"), 44100, 16000)
    assert 0 < len(recorder.fft_shapes) <= 4


@pytest.mark.parametrize("options", [{"packed": False}, {"flat_audio": True, "pad_to_budget": True}])
@pytest.mark.parametrize("collate_fn", [list, CausalLmInputs()])
def test_conversations_are_collated_without_reading_the_device(conversation_corpus, recorder, options, collate_fn):
    tokens = create_chat_tokens(**options)
    dataset = Dataset(conversation_corpus, tokens=tokens, transforms=[Speed(), LogMel()], collate_fn=collate_fn)
    device_types = set()
    map_tensors(list(Loader(dataset, device="cuda", prefetch=0)), lambda tensor: device_types.add(tensor.device.type))
    assert device_types == {"meta"}
    assert not recorder.host_copy_count
