"""`parity_gradient`: the gradient for one target, by a pass over the cube."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._core import Progress, progress_bar, whole_number
from gradvar.parity._exact import MAX_WORK
from gradvar.parity._problem import Shape, WeightedPoints
from gradvar.parity._subject import Subject

# A chunk is one native call, between which Ctrl-C is seen on a GPU too.
_CHUNK_BITS = 18
_CHUNK_WORK = 34


def chunk_bits(shape: Shape) -> int:
    affordable = _CHUNK_WORK - math.ceil(math.log2(shape.work_per_gradient_point))
    return max(7, min(_CHUNK_BITS, affordable))


def whole_cube(
    shape: Shape, weigh: Callable[[NDArray[np.uint64]], NDArray[np.float64]], report: Progress
) -> Iterator[WeightedPoints]:
    """Every point, a chunk at a time, with the coefficients that `weigh` gives their indices."""
    size = 1 << min(shape.d, chunk_bits(shape))
    for first in range(0, 1 << shape.d, size):
        report(first / 2**shape.d)
        indices = np.arange(first, first + size, dtype=np.uint64)
        yield indices[:, None], weigh(indices)


def _target_index(bits: Iterable[int], d: int) -> int:
    if not isinstance(bits, Iterable) or isinstance(bits, str | bytes):
        raise TypeError(f"bits must be a list of coordinates such as [0, 3], not {bits!r}")
    target = 0
    for position, bit in enumerate(bits):
        mask = 1 << whole_number(bit, f"bits[{position}], a coordinate,", 0, d - 1)
        if target & mask:
            raise ValueError(
                f"bits lists coordinate {int(bit)} twice; give each of the parity's coordinates "
                "once, not a mask of zeros and ones"
            )
        target |= mask
    return target


def parity_gradient(
    d: int,
    bits: Iterable[int],
    net: Any = None,
    *,
    loss: str = "hinge",
    encoding: str = "binary",
    seed: int = 0,
    device: str | None = None,
    progress: bool | None = None,
) -> list[Any]:
    """The exact gradient of the mean loss, when the label is the parity of the coordinates `bits`.

    Coordinates count from 0. The other arguments are those of `parity_variance`.

    Returns:
        [W1, b1, W2, b2, ...], or for a PyTorch module one array per trainable parameter. They are
        float64, in the network's library and on its device.
    """
    subject = Subject(d, net, loss, encoding, seed, device)
    shape = subject.shape
    largest = math.floor(MAX_WORK - math.log2(shape.work_per_gradient_point))
    if shape.d > largest:
        raise ValueError(
            f"d={shape.d} is past the limit of an exact gradient, which is d={largest} for a "
            "network of this size; use a smaller d"
        )
    target = np.uint64(_target_index(bits, shape.d))
    kernels = subject.kernels()
    with progress_bar(progress, f"gradient d={shape.d}") as report:
        points = whole_cube(shape, lambda x: 1.0 - 2 * (np.bitwise_count(x & target) & 1), report)
        mean = np.ldexp(kernels.gradient(points, labelled=True), -shape.d)
    return [subject.like_net(part) for part in kernels.by_parameter(mean)]
