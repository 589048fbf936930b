"""The Walsh-Hadamard transform as a product with its matrix."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def hadamard(length: int, rows: ArrayLike | None = None) -> NDArray[np.float64]:
    """Sylvester's matrix, or some of its rows: entry (v, u) is (-1)^popcount(u & v)."""
    columns = np.arange(length)
    chosen = columns if rows is None else np.asarray(rows)
    return np.where(np.bitwise_count(chosen[:, None] & columns) % 2, -1.0, 1.0)


def fwht(x: ArrayLike, axis: int = -1, norm: str = "backward") -> NDArray[Any]:
    """Past 256, the matrix is applied as the Kronecker product of two smaller ones, which it is."""
    values = np.moveaxis(np.asarray(x).astype(np.float64), axis, -1)
    length = values.shape[-1]
    if length <= 256:
        sums = (values.reshape(-1, length) @ hadamard(length)).reshape(values.shape)
    else:
        blocks = values.reshape(*values.shape[:-1], length // 256, 256)
        sums = fwht(fwht(blocks, -1), -2).reshape(values.shape)
    divisor = {"backward": 1, "ortho": np.sqrt(length), "forward": length}[norm]
    return np.asarray(np.moveaxis(sums, -1, axis) / divisor)
