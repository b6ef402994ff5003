"""Matrices in 4 or 8 bits: each element is a code into a table, times the scale of its block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortsweep.ir.slicing import Slicing
from ortsweep.machine import in_threads

_AT_ONCE = 2**17  # elements, which stay in a core's cache


class Packed(NamedTuple):
    """A matrix of `shape`, row after row, in blocks. The last block is filled up."""

    codes: np.ndarray  # [blocks, bytes]. Of two codes in a byte, the first is the high half
    scales: np.ndarray  # [blocks, 1]
    table: np.ndarray  # 16 values, or 256
    shape: Sequence[int]

    @property
    def block(self) -> int:
        """How many elements share a scale."""
        return int(self.codes.shape[1]) * codes_in_a_byte(self.table)

    def values(self) -> np.ndarray:
        """Returns the matrix in float32."""
        values, of_bytes = np.empty((len(self.codes), self.block), np.float32), values_of_bytes(self.table)
        word = f"u{of_bytes[0].nbytes}"

        def widen(part: slice) -> None:
            np.take(of_bytes.view(word).ravel(), self.codes[part], out=values[part].view(word), mode="wrap")
            values[part] *= self.scales[part]

        in_threads(widen, parts_of(*values.shape))
        return values.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)

    def block_of_slices(self, slicing: Slicing) -> int | None:
        """Returns how many elements of a slice share a scale, or None if a slice would divide a byte."""
        turns = np.ravel(slicing.turns).tolist() if slicing.axis else ()
        common = math.gcd(self.block, self.shape[1], *turns)
        return None if common % codes_in_a_byte(self.table) else common

    def sliced(self, slicing: Slicing, rank: int, ranks: int) -> "Packed":
        """Returns one tensor-parallel rank's slice, with the same values."""
        (rows, columns), in_a_byte = self.shape, codes_in_a_byte(self.table)
        block, shape = self.block_of_slices(slicing), slicing.shape(self.shape, ranks)
        assert block, "the compiler has refused this layout"

        def own(per_block: np.ndarray, elements: int) -> np.ndarray:
            """Each item stands for so many elements of a row."""
            turns = np.ravel(slicing.turns) // (elements if slicing.axis else 1)
            matrix = per_block.reshape(-1)[: rows * columns // elements].reshape(rows, -1)
            return Slicing(slicing.axis, turns.tolist()).slice_of(matrix, rank, ranks)

        if self.block == columns and slicing.axis:  # each part of a row keeps the whole row's scale
            scales = self.scales
        else:
            scales = own(self.scales if block == self.block else self.scales.repeat(self.block // block), block)
        return Packed(own(self.codes, in_a_byte).reshape(scales.size, -1), scales.reshape(-1, 1), self.table, shape)

    def blocks_in_slice(self, slicing: Slicing, ranks: int) -> int:
        """Returns how many scales that slice has."""
        rows, columns = slicing.shape(self.shape, ranks)
        return rows if self.block == self.shape[1] else rows * columns // (self.block_of_slices(slicing) or 1)


def codes_in_a_byte(table: np.ndarray) -> int:
    """Returns 2 for a table of 4 bits, and 1 for one of 8."""
    return 2 if len(table) == 16 else 1


def values_of_bytes(table: np.ndarray) -> np.ndarray:
    """Returns a row for each byte, with the one or two values that it stands for."""
    return np.stack([table.repeat(16), np.tile(table, 16)] if codes_in_a_byte(table) == 2 else [table], 1)


def parts_of(blocks: int, block: int) -> list[slice]:
    """Divides the blocks into pieces of work."""
    step = max(1, _AT_ONCE // block)
    return [slice(first, first + step) for first in range(0, blocks, step)]
