"""The sketch of one leaf, whose gradients are an array (N, ...), and influence."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def word(key: int, counter: int) -> int:
    z = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def _signed_hadamard(picked: Sequence[int], length: int, key: int) -> Floats:
    """These rows of H D, for a side of this length."""
    flips = np.array([word(key, i // 64) >> i % 64 & 1 for i in range(length)])
    odd = np.bitwise_count(np.array(picked)[:, None] & np.arange(length)) % 2
    return np.where(odd == flips, 1.0, -1.0)


def sketch(gradients: Floats, name: str, size: int, seed: int = 0) -> Floats:
    shape, key = gradients.shape[1:], seed
    for number in (len(shape), *shape, *name.encode()):
        key = word(key, number)
    splits = [(math.prod(shape[:k]), math.prod(shape[k:])) for k in range(1, max(len(shape), 2))]
    rows, columns = min(splits, key=sum)
    height, width = (2 ** (side - 1).bit_length() for side in (rows, columns))
    draws = [word(word(key, 0), j) for j in range(size)]
    left = _signed_hadamard([x // width % height for x in draws], rows, word(key, 1))
    right = _signed_hadamard([x % width for x in draws], columns, word(key, 2))
    weights = np.array([-1 if x >= 2**63 else 1 for x in draws]) / math.sqrt(size)
    entries = [np.sum(left @ each.reshape(rows, columns) * right, 1) for each in gradients]
    return np.asarray(np.reshape(entries, (-1, size)) * weights)


def influence(train: Floats, query: Floats, damping: float) -> Floats:
    count, size = train.shape
    fisher = train.T @ train / count
    ridge = damping * np.trace(fisher) / size * np.eye(size)
    return np.asarray(train @ np.linalg.inv(fisher + ridge) @ query.T)
