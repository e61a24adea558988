"""Batched augmentations and feature extractors, which run the same code on the CPU and on a GPU.

Members that require torch are imported on first use, so that `shardio plan` and `shardio bins` start without it.
"""

from typing import TYPE_CHECKING

from shardio.lazy_imports import create_module_getattr
from shardio.length_transforms.lengths import Concatenate, Speed, Truncate, Windows
from shardio.transforms.base import Batch, Context, Transform

if TYPE_CHECKING:
    from shardio.transforms import padded as padded
    from shardio.transforms.features import NormalizeFeatures, SpecAugment
    from shardio.transforms.loudness import NormalizeLoudness
    from shardio.transforms.mel import Fbank, LogMel, WhisperLogMel
    from shardio.transforms.noise import AddNoise
    from shardio.transforms.reverb import Reverb

__all__ = [
    "AddNoise",
    "Batch",
    "Concatenate",
    "Context",
    "Fbank",
    "LogMel",
    "NormalizeFeatures",
    "NormalizeLoudness",
    "Reverb",
    "SpecAugment",
    "Speed",
    "Transform",
    "Truncate",
    "WhisperLogMel",
    "Windows",
]

_LAZY_IMPORTS = {
    "AddNoise": "shardio.transforms.noise",
    "Fbank": "shardio.transforms.mel",
    "LogMel": "shardio.transforms.mel",
    "NormalizeFeatures": "shardio.transforms.features",
    "NormalizeLoudness": "shardio.transforms.loudness",
    "Reverb": "shardio.transforms.reverb",
    "SpecAugment": "shardio.transforms.features",
    "WhisperLogMel": "shardio.transforms.mel",
    "padded": "shardio.transforms.padded",
}

if not TYPE_CHECKING:  # With a module-level `__getattr__`, a type checker would accept any misspelled name.
    __getattr__ = create_module_getattr(__name__, _LAZY_IMPORTS)


def __dir__() -> list[str]:
    return [*__all__, "padded"]
