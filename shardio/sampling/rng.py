"""Deterministic randomness. Every value is derived from the seed and coordinates, so there is no RNG state to save."""

from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_SPLITMIX64_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX64_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""The right shift and the multiplier of each round."""


class RngStream(IntEnum):
    """Identifies an independent random stream. The values seed the generators: changing one breaks saved states."""

    BLOCK_ORDER = 1
    TIE_BREAK = 2
    SORT_JITTER = 3
    STEP_ORDER = 4
    SAMPLE = 5
    FALLBACK = 6
    PACK_ORDER = 7
    MIX_POSITION = 8
    SPEED = 9
    OFFSET = 10
    CONCAT = 11
    TRANSFORM = 12
    COLLATE = 13


def create_rng(seed: int, stream: RngStream, *coordinates: int) -> np.random.Generator:
    """Return a generator that depends only on `seed`, `stream` and `coordinates`, such as the epoch and the step."""
    seed_sequence = np.random.SeedSequence(seed, spawn_key=(stream, *coordinates))
    return np.random.Generator(np.random.PCG64(seed_sequence))


def generate_uint32(rng: np.random.Generator, count: int) -> NDArray[np.uint64]:
    """Return `count` random 32-bit values, as uint64 so that their products with 32-bit values do not overflow.

    NumPy keeps only a generator's raw bits stable across releases, so the sampler calls no `Generator` method.
    """
    values: NDArray[np.uint64] = rng.bit_generator.random_raw(count) >> np.uint64(32)
    return values


def generate_permutation(rng: np.random.Generator, count: int) -> NDArray[np.uint32]:
    """Return a random permutation of `range(count)`."""
    return argsort_uint32(generate_uint32(rng, count))


def argsort_uint32(keys: NDArray[np.integer], tie_break_rng: np.random.Generator | None = None) -> NDArray[np.uint32]:
    """Return the indices that sort the 32-bit `keys`. The sort is stable, unless `tie_break_rng` shuffles equal keys.

    Each element is packed into one uint64, because sorting those in place is many times faster than `np.argsort`:

        | key: 32 bits | random or zero bits | index: index_bits |
    """
    index_bits = len(keys).bit_length()
    packed = keys.astype(np.uint64) << np.uint64(32)
    packed |= np.arange(len(keys), dtype=np.uint64)
    if tie_break_rng is not None:
        random_bits_mask = np.uint64(2**32 - 2**index_bits)
        packed |= generate_uint32(tie_break_rng, len(keys)) & random_bits_mask
    packed.sort()
    indices = packed.astype(np.uint32)
    indices &= np.uint32(2**index_bits - 1)
    return indices


def hash_sample_ids(seed: int, stream: RngStream, epoch: int, sample_ids: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return a random 64-bit hash of each of `sample_ids`, which does not depend on the other elements.

    The hash is the output function of SplitMix64. It is a bijection, so distinct ids have distinct hashes.
    """
    hashes = sample_ids.astype(np.uint64) * _SPLITMIX64_INCREMENT + _derive_hash_key(seed, stream, epoch)
    for shift, multiplier in _SPLITMIX64_ROUNDS:
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(multiplier)
    return hashes


@lru_cache(64)
def _derive_hash_key(seed: int, stream: RngStream, epoch: int) -> np.uint64:
    return np.uint64(create_rng(seed, stream, epoch).bit_generator.random_raw())
