"""The paper's data sets. Each `seed` is an integer, or a NumPy generator to draw from."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradvar._core import whole_number
from gradvar.experiments._arrays import real_array
from gradvar.experiments._extra import compiled
from gradvar.experiments._random import Seed, generator
from gradvar.experiments._staircase import staircase

Floats = NDArray[np.float32]

IMAGE_SIDE = 28
KNOTS = 3


def parity_samples(
    count: int, d: int, bits: Iterable[int], *, seed: Seed = 0
) -> tuple[Floats, Floats]:
    """Uniform inputs (count, d) of 0 and 1, and labels (count,): -1 where `bits` sum to odd."""
    count, d = whole_number(count, "count", 1), whole_number(d, "d", 1)
    if not isinstance(bits, Iterable):
        raise TypeError(f"bits must list coordinates, such as [0, 2], not {bits!r}")
    chosen = [whole_number(bit, "each of bits", 0, d - 1) for bit in bits]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"bits must name each coordinate once, not {chosen}")
    x = generator(seed).integers(0, 2, (count, d), dtype=np.bool_)
    odd = np.logical_xor.reduce(x[:, chosen], axis=1)
    return x.astype(np.float32), np.where(odd, -1, 1).astype(np.float32)


@compiled
def _draw_segments(segments: NDArray[Any], images: Floats) -> None:
    for n in range(len(images)):
        angle, length, right, up = segments[n]
        gaps = math.ceil(length)  # points at most one pixel apart leave no holes
        for point in range(gaps + 1):
            along = length * (point / gaps - 0.5)
            column = round(right + along * math.cos(angle))
            row = IMAGE_SIDE - 1 - round(up + along * math.sin(angle))
            if 0 <= row < IMAGE_SIDE and 0 <= column < IMAGE_SIDE:
                images[n, row, column] = 1


def line_images(count: int, k: int = 1, *, seed: Seed = 0) -> tuple[Floats, Floats]:
    """Binary images (count, k, 28, 28) of one segment each, and their labels (count, k).

    The angle is U[0, pi], the length U[5, 23] and the centre U[0, 27]^2. A label is +1 where the
    segment rises to the right, and otherwise -1. A tuple's label is `labels.prod(axis=1)`.
    """
    shape = whole_number(count, "count", 1), whole_number(k, "k", 1)
    least, most = (0, 5, 0, 0), (math.pi, 23, IMAGE_SIDE - 1, IMAGE_SIDE - 1)
    segments = generator(seed).uniform(least, most, (math.prod(shape), 4))
    images = np.zeros((len(segments), IMAGE_SIDE, IMAGE_SIDE), np.float32)
    _draw_segments(segments, images)
    labels = np.where(segments[:, 0] < math.pi / 2, 1, -1).astype(np.float32)
    return images.reshape(*shape, IMAGE_SIDE, IMAGE_SIDE), labels.reshape(shape)


def stock_samples(
    count: int, stocks: ArrayLike, k: int, *, seed: Seed = 0
) -> tuple[NDArray[np.int64], Floats]:
    """Inputs x (count,), each the index of a one-hot vector, and returns z (count, k).

    Input i is tied to stock `stocks[i]`, whose return is 1. The others are 1 or -1 at random.
    """
    count, k = whole_number(count, "count", 1), whole_number(k, "k", 1)
    tied = real_array(stocks, "stocks", "(d,)")
    if tied.min() < 0 or tied.max() >= k or (tied % 1).any():
        raise ValueError(f"stocks must hold whole numbers from 0 to k - 1, which is {k - 1}")
    rng = generator(seed)
    x = rng.integers(0, len(tied), count)
    z = 2 * rng.integers(0, 2, (count, k), dtype=np.bool_).astype(np.float32) - 1
    z[np.arange(count), tied[x].astype(np.int64)] = 1
    return x, z


@compiled
def _add_ramps(
    draws: NDArray[Any], slopes: NDArray[Any], curves: NDArray[Any], codes: NDArray[Any]
) -> None:
    n = curves.shape[1]
    for row in range(len(curves)):
        for knot in range(KNOTS):
            # Floyd's sampling: a repeat is replaced by the one place that no earlier draw could be.
            place = draws[row, knot]
            if codes[row, place] != 0:
                place = n - KNOTS + knot
            codes[row, place] = slopes[row, knot]
            for i in range(place, n):
                curves[row, i] += slopes[row, knot] * (i - place + 1)


def piecewise_linear_curves(
    count: int, n: int = 100, *, seed: Seed = 0
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Curves f (count, n) with three knots, and their codes p (count, n), both in float64.

    f = W p with W[i, j] = max(0, i - j + 1). Three distinct entries of p are U[-1, 1].
    """
    count, n = whole_number(count, "count", 1), whole_number(n, "n", KNOTS)
    rng = generator(seed)
    draws = np.stack([rng.integers(0, n - KNOTS + 1 + i, count) for i in range(KNOTS)], axis=1)
    curves, codes = np.zeros((count, n)), np.zeros((count, n))
    _add_ramps(draws, rng.uniform(-1, 1, (count, KNOTS)), curves, codes)
    return curves, codes


def staircase_samples(
    count: int, weights: ArrayLike, bias: float, levels: ArrayLike, *, seed: Seed = 0
) -> tuple[Floats, Floats]:
    """Gaussian inputs x (count, d), and y = staircase(x @ weights + bias, levels), (count,)."""
    count, direction = whole_number(count, "count", 1), real_array(weights, "weights", "(d,)")
    offset = real_array(bias, "bias", "()")
    x = generator(seed).standard_normal((count, len(direction)), dtype=np.float32)
    return x, staircase(x @ direction + offset, levels).astype(np.float32)
