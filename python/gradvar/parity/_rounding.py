"""Results that are squared norms of a mean over the cube, in which nearly all may cancel."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradvar._core import Progress
from gradvar.parity._points import sums_at_once
from gradvar.parity._problem import Evaluator, Subcubes
from gradvar.parity._sampled import draw_points

# The bound is for roundings that all push one way, and real errors are far smaller.
_NEGLIGIBLE = 0.02  # of the value
_LEAST_CARRIERS = 4
_SUMS, _POINTS = 4, 8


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
    shape, generator, total = kernels.shape, np.random.default_rng(0), 0.0
    count = _SUMS if sums_at_once(shape, 1) >= _SUMS else 1
    for _ in range(_SUMS // count):
        points = draw_points(generator, count * _POINTS, shape.d).reshape(count, _POINTS, -1)
        # With random signs, a sum's square is on average that of its terms.
        signs = 1.0 - 2 * (generator.random((count, _POINTS, 1)) < 0.5)
        sums = kernels.gradient([Subcubes(points, np.empty((count, 0), np.intp), signs)], False)
        total += float(np.einsum("ap,ap", sums, sums))
    return kernels.epsilon**2 * total / (_SUMS * _POINTS)


def unrounded(
    kernels: Evaluator, estimate: Callable[[Evaluator, Progress], Estimate], report: Progress
) -> Estimate:
    """Where float32 may have decided it, from the same weights in float64."""
    found = estimate(kernels, report)
    if found.is_rounded and (wide := kernels.widened()):
        return estimate(wide, report)
    return found
