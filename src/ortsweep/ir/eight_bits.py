"""Rounds matrices to FP8: float8_e4m3fn, with one scale for each row."""

import ml_dtypes
import numpy as np

from ortsweep.ir.packed import Packed, parts_of
from ortsweep.machine import in_threads

E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
LARGEST = 448.0
LEAST_SCALE = 1e-30  # so that a row of zeros can be divided by it


def quantized(matrix: np.ndarray) -> Packed:
    """Rounds a matrix of any float type. Each row's largest element becomes the largest code."""
    codes, scales = np.empty(matrix.shape, np.uint8), np.empty((len(matrix), 1), np.float32)

    def narrow(part: slice) -> None:
        values = matrix[part].astype(np.float32)
        scales[part] = np.maximum(np.abs(values).max(1, keepdims=True) / LARGEST, LEAST_SCALE)
        with np.errstate(invalid="ignore"):  # a row that is not finite stays so, through its scale
            codes[part] = (values / scales[part]).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)

    in_threads(narrow, parts_of(*matrix.shape))
    return Packed(codes, scales, E4M3, matrix.shape)
