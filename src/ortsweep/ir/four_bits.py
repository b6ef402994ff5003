"""Matrices in 4 bits, as bitsandbytes has them: each element is a code into a table, times the scale of its block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortsweep.ir.slicing import Slicing
from ortsweep.machine import in_threads

BLOCK = 64
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_AT_ONCE = 2**17  # elements, which stay in a core's cache


class Packed(NamedTuple):
    """A matrix of `shape`, row after row, in blocks. The last block is filled up."""

    codes: np.ndarray  # [blocks, block / 2] bytes, with a pair's first code in the high half
    scales: np.ndarray  # [blocks, 1]
    table: np.ndarray
    shape: Sequence[int]

    def values(self) -> np.ndarray:
        """Returns the matrix in float32."""
        blocks, half = self.codes.shape
        values, pairs = np.empty((blocks, 2 * half), np.float32), pairs_of(self.table).view(np.uint64).ravel()

        def widen(part: slice) -> None:
            np.take(pairs, self.codes[part], out=values[part].view(np.uint64), mode="wrap")
            values[part] *= self.scales[part]

        in_threads(widen, _parts(blocks, 2 * half))
        return values.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)

    def sliced(self, slicing: Slicing, rank: int, ranks: int) -> "Packed":
        """Returns one tensor-parallel rank's slice, with the same values. Its blocks are `block_of_slices` long."""
        (rows, columns), whole = self.shape, 2 * self.codes.shape[1]
        block, shape = block_of_slices(self.shape, whole, slicing), slicing.shape(self.shape, ranks)
        assert block, "the compiler has refused this layout"

        def own(per_block: np.ndarray, elements: int) -> np.ndarray:
            """Each item stands for so many elements of a row."""
            turns = np.ravel(slicing.turns) // (elements if slicing.axis else 1)
            matrix = per_block.reshape(-1)[: rows * columns // elements].reshape(rows, -1)
            return Slicing(slicing.axis, turns.tolist()).slice_of(matrix, rank, ranks)

        scales = own(self.scales if block == whole else self.scales.repeat(whole // block), block)
        return Packed(own(self.codes, 2).reshape(-1, block // 2), scales.reshape(-1, 1), self.table, shape)


def block_of_slices(shape: Sequence[int], block: int, slicing: Slicing) -> int | None:
    """Returns the longest part of a block that no slice divides, or None if a slice would divide a byte."""
    common = math.gcd(block, shape[1], *(np.ravel(slicing.turns).tolist() if slicing.axis else ()))
    return None if common % 2 else common


def pairs_of(table: np.ndarray) -> np.ndarray:
    """Returns the two values that each byte stands for."""
    return np.stack([table.repeat(16), np.tile(table, 16)], 1)


def quantized(matrix: np.ndarray) -> Packed:
    """Rounds a matrix of any float type to NF4."""
    flat, blocks = matrix.reshape(-1), -(-matrix.size // BLOCK)
    codes, scales = np.empty((blocks, BLOCK // 2), np.uint8), np.empty((blocks, 1), np.float32)
    bounds = (NF4[1:] + NF4[:-1]) / 2

    def narrow(part: slice) -> None:
        values = flat[part.start * BLOCK : part.stop * BLOCK].astype(np.float32)
        values = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
        scales[part] = np.abs(values).max(1, keepdims=True)
        with np.errstate(invalid="ignore"):  # a block that is not finite stays so, through its scale
            values *= 1 / np.maximum(scales[part], np.finfo(np.float32).tiny)
        found = np.zeros(values.shape, np.uint8)
        for bound in bounds:  # several times as fast as a search
            found += (values > bound).view(np.uint8)
        codes[part] = found[:, ::2] * 16 + found[:, 1::2]

    in_threads(narrow, _parts(blocks, BLOCK))
    return Packed(codes, scales, NF4, matrix.shape)


def _parts(blocks: int, block: int) -> list[slice]:
    step = max(1, _AT_ONCE // block)
    return [slice(first, first + step) for first in range(0, blocks, step)]
