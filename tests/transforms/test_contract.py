"""Invariants that every signal transform must satisfy."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pydantic
import pytest
import torch

from shardio import SettingsError
from shardio.transforms import (
    AddNoise,
    Fbank,
    LogMel,
    NormalizeFeatures,
    NormalizeLoudness,
    Reverb,
    SpecAugment,
    WhisperLogMel,
    dsp,
)
from shardio.transforms.speed import change_speed
from tests.support.signals import apply_transform, build_batch, generate_noise

CHAINS = {
    "noise": [AddNoise(source="noise", probability=1)],
    "recorded reverb": [Reverb(source="impulse_responses", probability=1)],
    "synthetic reverb": [Reverb(probability=1, rt60_seconds=(0.05, 0.2))],
    "loudness": [NormalizeLoudness()],
    "log-mel": [LogMel()],
    "fbank": [Fbank()],
    "fbank without snip_edges": [Fbank(snip_edges=False)],
    "whisper": [WhisperLogMel(pad_to_30_seconds=False)],
    "whisper padded to 30 s": [WhisperLogMel()],
    "normalized": [Fbank(), NormalizeFeatures()],
    "masked": [LogMel(), SpecAugment()],
}
WAVEFORMS = [generate_noise(length, seed=length) for length in (9000, 0, 1, 2, 130, 399, 400, 4321, 20_000)]

parametrize_chains = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def apply_chain(chain, batch, device="cpu"):
    host_batch = batch
    for transform in chain:
        batch = apply_transform(
            transform, batch, device, host_batch=host_batch, clips=[generate_noise(700), generate_noise(3000, seed=1)]
        )
    return batch


@parametrize_chains
def test_lengths_are_unchanged_and_padding_is_zero(chain):
    original = build_batch(WAVEFORMS, extra_padding=300)
    batch = apply_chain(chain, original)
    assert batch["audio"].shape == original["audio"].shape
    assert batch["audio_lens"].equal(original["audio_lens"])
    for name in {"audio", "features"} & batch.keys():
        assert batch[name].isfinite().all()
        assert batch[name].is_contiguous()
        assert batch[f"{name}_lens"][1] == 0 or chain == [WhisperLogMel()]
        assert batch[f"{name}_lens"].max() <= batch[name].shape[1]
        assert not any(row[end:].any() for row, end in zip(batch[name], batch[f"{name}_lens"], strict=True))


@parametrize_chains
def test_output_is_independent_of_padding_and_other_rows(chain):
    is_random = any(isinstance(transform, AddNoise | Reverb | SpecAugment) for transform in chain)
    batched = apply_chain(chain, build_batch(WAVEFORMS, extra_padding=5000))
    name = "features" if "features" in batched else "audio"
    # Random parameters depend on the row index, so random transforms are only compared across paddings.
    all_rows = list(range(len(WAVEFORMS)))
    row_groups = [all_rows] if is_random else [[row] for row in all_rows]
    for row_indices in row_groups:
        separate = apply_chain(chain, build_batch([WAVEFORMS[row] for row in row_indices]))
        assert separate[f"{name}_lens"].equal(batched[f"{name}_lens"][row_indices])
        torch.testing.assert_close(
            separate[name], batched[name][row_indices, : separate[name].shape[1]], atol=2e-4, rtol=0
        )


@parametrize_chains
def test_output_is_independent_of_chunk_size(chain, monkeypatch):
    expected = apply_chain(chain, build_batch(WAVEFORMS))
    monkeypatch.setattr(dsp, "_CPU_CHUNK_ELEMENTS", 1)
    torch.testing.assert_close(apply_chain(chain, build_batch(WAVEFORMS)), expected, atol=2e-4, rtol=0)


@parametrize_chains
def test_unpickled_transform_is_thread_safe(chain):
    unpickled_chain = pickle.loads(pickle.dumps(chain))
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda _: apply_chain(unpickled_chain, build_batch(WAVEFORMS)), range(4)))
    torch.testing.assert_close(results, [apply_chain(chain, build_batch(WAVEFORMS))] * 4, atol=0, rtol=0)


@parametrize_chains
def test_output_is_independent_of_autocast_and_default_dtype(chain):
    expected = apply_chain(chain, build_batch(WAVEFORMS))
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            result = apply_chain(chain, build_batch(WAVEFORMS))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(result, expected, atol=0, rtol=0)


@parametrize_chains
def test_apply_reads_no_device_values(chain):
    """Meta tensors have shapes but no values, so any operation that would synchronize a GPU fails on them."""
    shapes = {name: value.shape for name, value in apply_chain(chain, build_batch(WAVEFORMS)).items()}
    assert {name: value.shape for name, value in apply_chain(chain, build_batch(WAVEFORMS), "meta").items()} == shapes


@parametrize_chains
def test_output_is_independent_of_the_fft_shapes_of_a_gpu(chain, monkeypatch):
    expected = apply_chain(chain, build_batch(WAVEFORMS))
    monkeypatch.setattr(dsp, "_MIN_GPU_FFT_ELEMENTS", 2**16)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        result = apply_chain(chain, build_batch(WAVEFORMS))
    torch.testing.assert_close(result, expected, atol=2e-4, rtol=0)


@requires_gpu
@parametrize_chains
def test_gpu_output_matches_cpu_output(chain):
    results = [apply_chain(chain, build_batch(WAVEFORMS), device) for device in ("cuda", "cpu")]
    torch.testing.assert_close(*results, atol=5e-3 if "features" in results[0] else 1e-4, rtol=0, check_device=False)


@requires_gpu
@parametrize_chains
def test_apply_does_not_synchronize_the_gpu(chain):
    apply_chain(chain, build_batch(WAVEFORMS), "cuda")  # The first call copies constants to the GPU.
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert apply_chain(chain, build_batch(WAVEFORMS), "cuda")["audio"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


@requires_gpu
def test_change_speed_on_gpu_matches_cpu():
    results = []
    for device in ("cuda", "cpu"):
        audio, lengths = (value.to(device) for value in build_batch(WAVEFORMS).values())
        rows = torch.arange(len(WAVEFORMS), device=device)
        change_speed(audio, Fraction(11, 10), rows=rows, new_lengths=lengths * 10 // 11, out=audio)
        results.append(audio.cpu())
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


@parametrize_chains
def test_settings_round_trip_through_pydantic(chain):
    adapter = pydantic.TypeAdapter(type(chain[-1]))
    assert adapter.validate_python(adapter.dump_python(chain[-1], mode="json")) == chain[-1]


@pytest.mark.parametrize(
    ("transform_class", "settings"),
    [
        (AddNoise, {"source": None}),
        (AddNoise, {"source": "n", "snr_db": (20, 10)}),
        (AddNoise, {"source": "n", "snr_db": "10"}),
        (AddNoise, {"source": "n", "probability": 50}),
        (Reverb, {"rt60_seconds": (200, 800)}),
        (Reverb, {"probability": float("nan")}),
        (NormalizeLoudness, {"lufs": 25}),
        (LogMel, {"window_seconds": 25}),
        (LogMel, {"bins": 80.5}),
        (Fbank, {"window": "hann"}),
        (Fbank, {"hop_seconds": 0.5}),
        (Fbank, {"snip_edges": "false"}),
        (SpecAugment, {"time_width": 0.05}),
    ],
)
def test_invalid_setting_error_names_the_parameter(transform_class, settings):
    parameter = list(settings)[-1]
    with pytest.raises(SettingsError, match=f"{transform_class.__name__}: {parameter} must be") as error:
        transform_class(**settings)
    assert error.value.parameter == parameter


def test_scalar_range_equals_a_pair_of_equal_bounds():
    assert AddNoise(source="noise", snr_db=5) == AddNoise(source="noise", snr_db=[5, 5])
    assert Reverb(rt60_seconds=0.5).rt60_seconds == (0.5, 0.5)
