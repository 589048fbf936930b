"""Results that are squared norms of a mean over the cube, in which nearly all may cancel."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradvar._core import Progress
from gradvar.parity._points import drawn, sums_at_once
from gradvar.parity._problem import Evaluator

# The bound is for roundings that all push one way, and real errors are far smaller.
_NEGLIGIBLE = 0.02  # of the value
_LEAST_CARRIERS = 4
_PROBES = 8


class Estimate(NamedTuple):
    """
    Attributes:
        stderr: from sampling.
        rounding: a bound on what the arithmetic has done to the value.
        carriers: how many of the independent estimates behind it were more than rounding.
    """

    value: float
    stderr: float
    rounding: float
    carriers: float = math.inf

    @property
    def is_rounded(self) -> bool:
        return self.rounding > max(_NEGLIGIBLE * abs(self.value), self.stderr)

    @property
    def error(self) -> float:
        if self.carriers < _LEAST_CARRIERS:  # it may all lie in points that were never drawn
            return math.inf
        return self.stderr + self.rounding * self.is_rounded


def error_of_square(value: float, floor: float) -> float:
    """Of a squared norm, if the vector is off by one whose own is `floor`."""
    return 2 * math.sqrt(abs(value)) * math.sqrt(floor) + floor


def floor_of(kernels: Evaluator) -> float:
    """That for a mean of phi, from its size at a few points."""
    count = min(_PROBES, sums_at_once(kernels.shape, 1))
    # Each sum has random signs, so its square is on average that of its terms.
    generator, sizes = np.random.default_rng(0), []
    for _ in range(_PROBES // count):
        chunks = drawn(generator, kernels.shape, [[]] * count, _PROBES, lambda _: None)
        signed = (
            each._replace(coefficients=generator.choice([-1.0, 1.0], each.coefficients.shape))
            for each in chunks
        )
        sums = kernels.epsilon * kernels.gradient(signed, labelled=False)
        sizes.append(np.einsum("ap,ap", sums, sums) / count / _PROBES)
    return float(np.mean(sizes))


def unrounded(
    kernels: Evaluator, estimate: Callable[[Evaluator, Progress], Estimate], report: Progress
) -> Estimate:
    """Where float32 may have decided it, from the same weights in float64."""
    found = estimate(kernels, report)
    if found.is_rounded and (wide := kernels.widened()):
        return estimate(wide, report)
    return found
