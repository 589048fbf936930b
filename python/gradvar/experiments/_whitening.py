"""Whitening, which makes a least-squares problem well conditioned."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradvar.experiments._arrays import real_array


@dataclass(frozen=True, eq=False)
class Whitening:
    """With C = x.T @ x / N, the Hessian of least squares on the rows of x:

    Attributes:
        matrix: (C + ridge I)^(-1/2), symmetric and in float64. Whitened rows are `x @ matrix`.
        condition_before: the condition number of C, which is infinite if C is singular.
        condition_after: the same for `x @ matrix`.
    """

    matrix: NDArray[np.float64] = field(repr=False)
    condition_before: float
    condition_after: float


def whitening(x: ArrayLike, *, ridge: float = 0.0) -> Whitening:
    """The matrix that whitens samples x (N, d), with the condition number before and after.

    No mean is removed. A positive `ridge` is added to the diagonal of C, which a singular C needs.
    """
    samples = real_array(x, "x", "(N, d)").astype(np.float64, copy=False)
    shift = float(real_array(ridge, "ridge", "()"))
    if shift < 0:
        raise ValueError(f"ridge must be at least 0, not {ridge}")
    count, d = samples.shape

    # From x itself: forming C would square the condition number and lose the small directions.
    root = np.asarray(np.linalg.qr(samples, mode="r")) / math.sqrt(count)
    _, scales, directions = np.linalg.svd(root)
    scales = np.pad(scales, (0, d - len(scales)))
    rank = int((scales > scales[0] * max(count, d) * np.finfo(np.float64).eps).sum())
    if rank < d and not shift:
        raise ValueError(
            f"x spans only {rank} of its {d} dimensions; drop the dependent columns, add samples, "
            "or pass a positive ridge"
        )
    matrix = directions.T / np.hypot(scales, math.sqrt(shift)) @ directions
    if rank < d:
        return Whitening(matrix, math.inf, math.inf)
    before, after = (float(np.linalg.cond(factor)) ** 2 for factor in (root, root @ matrix))
    return Whitening(matrix, before, after)
