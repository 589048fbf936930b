"""Inner products and sums of per-sample gradients, each an array (N, ...)."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def dot(gradients: Floats, direction: Floats) -> Floats:
    return np.array([np.sum(each * direction) for each in gradients])


def gram(gradients: Floats, others: Floats) -> Floats:
    axes = list(range(1, gradients.ndim))
    return np.tensordot(gradients, others, (axes, axes))


def weighted_sum(gradients: Floats, weights: Floats) -> Floats:
    return np.tensordot(weights, gradients, 1)


def clipped_sum(gradients: Floats, max_norm: float) -> Floats:
    norms = [math.sqrt(np.sum(each**2)) for each in gradients]
    return weighted_sum(gradients, np.array([1 if n <= max_norm else max_norm / n for n in norms]))


def alignment(gradients: Floats, others: Floats) -> float:
    signals = [gram(g, g)[~np.eye(len(g), dtype=bool)].mean() for g in (gradients, others)]
    if min(signals) <= 0:
        return math.nan
    return float(gram(gradients, others).mean() / math.sqrt(signals[0] * signals[1]))
