"""Seeded random streams."""

import zlib

import numpy as np

from gradvar._core import whole_number

Seed = int | np.random.Generator


def generator(seed: Seed) -> np.random.Generator:
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(whole_number(seed, "seed", 0))


def stream(seed: int, purpose: str) -> np.random.Generator:
    """One stream per purpose, so that no arm depends on which others ran before it."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
