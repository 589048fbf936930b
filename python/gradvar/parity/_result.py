"""The value that `parity_variance` returns."""

import math

from gradvar._core import DetailedFloat


def log2_of(value: float) -> float:
    return math.log2(value) if value > 0 else math.nan if value else -math.inf


class ParityVariance(DetailedFloat):
    """The variance, as a float that also says how it was found.

    Attributes:
        bound: G(w)^2 / |H|, the upper bound of Theorem 1 of Shalev-Shwartz et al. (2017).
        log2: the variance's logarithm, which is right even where the float underflows.
        log2_bound: likewise for the bound.
        method: "exact" or "sampled".
        relative_error: one standard error, as a share of the value. When exact it is 0, or with
            `degree` a bound on the rounding where that is not negligible.
        backend: the kernels that ran, such as "cpu:avx512" or "cuda:native".
    """

    __module__ = "gradvar"

    bound: float
    log2: float
    log2_bound: float
    method: str
    relative_error: float
    backend: str
