"""A list of transforms in which one would have no effect is rejected before the corpus is opened."""

import pytest

from shardio import Dataset, SettingsError
from shardio.dataset.config import DatasetConfig
from shardio.transforms import (
    AddNoise,
    Fbank,
    LogMel,
    NormalizeFeatures,
    NormalizeLoudness,
    Reverb,
    SpecAugment,
    Speed,
    Truncate,
    WhisperLogMel,
    Windows,
)


def copy_features(batch, rng):
    return batch | {"clean_features": batch["features"]}


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([LogMel(), Reverb()], "Move Reverb before LogMel"),
        ([Reverb(), Fbank(), SpecAugment(), AddNoise(source="noise")], "Move AddNoise before Fbank"),
        ([WhisperLogMel(), copy_features, NormalizeLoudness()], "Move NormalizeLoudness before WhisperLogMel"),
        ([LogMel(), Fbank()], "LogMel has no effect, because Fbank"),
        ([SpecAugment(), Speed(), LogMel()], "SpecAugment has no effect, because LogMel"),
        ([LogMel(), NormalizeFeatures(), Reverb(), LogMel()], "NormalizeFeatures has no effect"),
        ([Windows(10), Truncate(5)], r"Windows\(duration=10\) has no effect"),
    ],
)
def test_transform_without_effect_raises(transforms, message):
    with pytest.raises(SettingsError, match=message):
        Dataset("absent", batch_size=1, transforms=transforms)


@pytest.mark.parametrize(
    "transforms",
    [
        [Reverb(), NormalizeLoudness(), LogMel(), NormalizeFeatures(), SpecAugment(), Speed()],
        [LogMel(), copy_features, Reverb(), LogMel()],
        [SpecAugment(field="stored"), LogMel()],
        [SpecAugment(), Reverb()],
        [Truncate(10), Windows(5)],
    ],
)
def test_order_in_which_each_transform_has_an_effect_is_accepted(transforms):
    assert DatasetConfig("absent", batch_size=1, transforms=transforms).transforms == tuple(transforms)
