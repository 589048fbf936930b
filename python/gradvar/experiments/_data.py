"""The paper's data sets. Each `seed` is an integer, or a NumPy generator to draw from."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradvar._checks import whole_number
from gradvar.experiments._extra import compiled
from gradvar.experiments._random import Seed, generator

Floats = NDArray[np.float32]

IMAGE_SIDE = 28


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
