"""Random numbers as pure functions of counters. Nothing here has state to save, or depends on numpy's generators."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    ORDER = 1
    DROPOUT = 2
    SPLIT = 3
    NODE = 4


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def hashed(stream: Stream, *counters: int | np.ndarray) -> np.ndarray:
    """64 random bits for each combination of the counters, which broadcast."""
    bits = np.array([stream], np.uint64)
    for counter in counters:
        bits = _scramble(bits ^ np.asarray(counter).astype(np.uint64))
    return _scramble(bits)


def dropout_keys(seed: int, update: int, positions: np.ndarray) -> np.ndarray:
    """An odd int32 for each position in an update's global batch. The graph makes that sample's masks from it."""
    return (hashed(Stream.DROPOUT, seed, update, positions) | np.uint64(1)).astype(np.uint32).view(np.int32)


def permuted(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each place goes in the permutation of range(size) that its key selects, without building it.

    A Feistel network permutes the next power of four; what lands outside the range goes through it again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    result = places.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left, right, key = result[pending] >> half, result[pending] & mask, keys[pending]
        for _ in range(8):
            key = _scramble(key)
            left, right = right, left ^ (_scramble(right ^ key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)
