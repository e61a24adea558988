"""`NormalizeFeatures` and `SpecAugment`."""

import numpy as np
import pytest
import torch

from shardio import SettingsError
from shardio.transforms import NormalizeFeatures, SpecAugment
from shardio.transforms.padded import pad_right, unpad
from tests.support.signals import apply_transform, build_batch, generate_noise


def build_feature_batch(*lengths, bin_count=40):
    rows = [
        torch.from_numpy(generate_noise(length, bin_count, std=3) + np.arange(bin_count, dtype=np.float32))
        for length in lengths
    ]
    features, feature_lengths = pad_right(rows)
    return rows, {"features": features, "features_lens": feature_lengths}


@pytest.mark.parametrize("per_bin", [True, False])
@pytest.mark.parametrize("variance", [True, False])
def test_normalization_uses_only_each_samples_valid_frames(per_bin, variance):
    rows, batch = build_feature_batch(50, 7, 300)
    result = apply_transform(NormalizeFeatures(per_bin=per_bin, variance=variance), batch)
    axis = 0 if per_bin else None
    for row, actual in zip(rows, unpad(*result.values()), strict=True):
        expected = (row - row.mean(axis)) / (row.std(axis) if variance else 1)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("transform", [NormalizeFeatures(field="x"), SpecAugment(field="x")])
def test_stored_features_may_be_float16_constant_or_empty(transform):
    _, batch = build_feature_batch(0, 1, 90)
    batch |= {"x": batch["features"].half(), "x_lens": batch["features_lens"]}
    batch["x"][2] = -23
    result = apply_transform(transform, batch)["x"]
    assert result.dtype == torch.float32
    assert result.isfinite().all()
    assert not result[0].any()
    assert not result[1, 1:].any()


@pytest.mark.parametrize(
    ("settings", "length", "max_width"),
    [
        ({"frequency_masks": 1, "frequency_width": 5, "time_masks": 0}, 30, 5),
        ({"frequency_masks": 0, "time_masks": 1, "time_share": 0.2}, 30, 6),
        ({"frequency_masks": 0, "time_masks": 1, "time_share": 1, "time_width": 4}, 30, 4),
    ],
)
def test_mask_is_contiguous_mean_filled_and_covers_all_widths_and_offsets(settings, length, max_width):
    rows, batch = build_feature_batch(*[length] * 500, 99, bin_count=30)
    result = apply_transform(SpecAugment(**settings), batch)["features"][:-1]
    is_changed = result != batch["features"][:-1]
    torch.testing.assert_close(result[is_changed], rows[0].mean().expand(is_changed.sum()))
    axis_mask = is_changed[:, :length].all(2 if settings["time_masks"] else 1)
    assert is_changed.sum() == axis_mask.sum() * 30
    assert set(axis_mask.sum(1).tolist()) == set(range(max_width + 1))
    assert axis_mask.any(0).all()
    assert axis_mask.diff().sum(1).max() == 2


def test_constant_bin_is_normalized_to_zero():
    _, batch = build_feature_batch(777, 1001)
    batch["features"][:, :777, 3] = -15.942385
    assert not apply_transform(NormalizeFeatures(), batch)["features"][0, :, 3].any()


def test_probability_sets_the_fraction_of_masked_samples():
    _, batch = build_feature_batch(*[40] * 400)
    is_changed = apply_transform(SpecAugment(probability=0.25), batch)["features"] != batch["features"]
    assert 75 < is_changed.flatten(1).any(1).sum() < 125


def test_missing_features_error_names_the_field():
    with pytest.raises(SettingsError, match=r"SpecAugment: field='features' is not a tensor.*Add LogMel"):
        apply_transform(SpecAugment(), build_batch([generate_noise(100)]))
