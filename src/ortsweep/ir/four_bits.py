"""Rounds matrices to NF4, as bitsandbytes does."""

import numpy as np

from ortsweep.ir.packed import Packed, parts_of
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

    in_threads(narrow, parts_of(blocks, BLOCK))
    return Packed(codes, scales, NF4, matrix.shape)
