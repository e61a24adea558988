"""`PadTokens`."""

import pytest
import torch

from shardio import BadSampleError, SettingsError
from shardio.collators import PadTokens

SAMPLES = [{"key": "a", "tokens": torch.tensor([5, 6, 2])}, {"key": "b", "tokens": [7]}]


@pytest.mark.parametrize(
    ("settings", "tokens", "lengths"),
    [
        ({}, [[5, 6, 2], [7, 1, 1]], [3, 1]),
        ({"side": "left"}, [[5, 6, 2], [1, 1, 7]], [3, 1]),
        ({"length": 4}, [[5, 6, 2, 1], [7, 1, 1, 1]], [3, 1]),
        ({"length": 2, "multiple": 2}, [[5, 6, 2, 1], [7, 1, 1, 1]], [3, 1]),
        ({"batch_size": 3}, [[5, 6, 2], [7, 1, 1], [1, 1, 1]], [3, 1, 0]),
        ({"eos_id": 2, "batch_size": 1}, [[5, 6, 2], [7, 2, 1]], [3, 2]),
    ],
)
def test_tokens_are_padded_as_configured(settings, tokens, lengths):
    batch = PadTokens(pad_id=1, **settings)(SAMPLES)
    assert (batch["tokens"].tolist(), batch["tokens_lens"].tolist()) == (tokens, lengths)


def test_decoder_input_starts_with_eos():
    batch = PadTokens(pad_id=1, eos_id=2, decoder_input=True, side="left", batch_size=3)(SAMPLES)
    assert batch["decoder_input"].tolist() == [[2, 5, 6], [1, 2, 7], [1, 1, 1]]
    with pytest.raises(SettingsError, match="eos_id must be set when decoder_input=True"):
        PadTokens(pad_id=1, decoder_input=True)


def test_other_fields_are_collated_as_in_a_default_batch():
    first_sample = {
        "key": "a",
        "is_repeat": True,
        "tokens": [],
        "audio": torch.ones(2, 5),
        "x": torch.ones(3, 4),
        "text": "t",
    }
    batch = PadTokens(pad_id=0)([first_sample, {"key": "b", "tokens": [], "audio": torch.ones(1, 7), "x": None}])
    assert (batch["key"], batch["is_repeat"].tolist(), batch["text"]) == (["a", "b"], [True, False], ["t", None])
    assert (batch["audio"].sum(2).tolist(), batch["audio_lens"].tolist()) == ([[5, 5], [7, 0]], [5, 7])
    assert (batch["x"].shape, batch["x_lens"].tolist()) == ((2, 3, 4), [3, 0])
    assert (batch["tokens"].shape, batch["tokens"].dtype) == ((2, 0), torch.int64)


def test_missing_tokens_error_lists_the_available_fields():
    with pytest.raises(BadSampleError, match=r"'a' has no field 'tokens'. Available fields: key, text"):
        PadTokens(pad_id=0)([{"key": "a", "text": "hello"}])
