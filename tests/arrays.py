"""Random arrays in every dtype and memory layout."""

import numpy as np
from hypothesis import strategies as st

from backends import FLOATS

LAYOUTS = ["dense", "dense", "transposed", "last two swapped", "sliced", "padded", "reversed"]

float_dtypes = st.sampled_from(FLOATS)
layouts = st.sampled_from(LAYOUTS)
seeds = st.integers(0, 2**32 - 1)


def laid_out(values, layout):
    """The same values in another arrangement of memory."""
    if layout == "transposed":
        return np.asfortranarray(values)
    if layout == "last two swapped" and values.ndim > 1:
        return np.ascontiguousarray(values.swapaxes(-1, -2)).swapaxes(-1, -2)
    if layout == "reversed":
        return np.flip(np.flip(values).copy())
    if layout in ("sliced", "padded"):
        step = 2 if layout == "sliced" else 1
        filler = np.nan if values.dtype.kind in "fV" else -1
        larger = np.full([step * size + 1 for size in values.shape], filler, values.dtype)
        view = larger[(slice(1, None, step),) * values.ndim]
        view[...] = values
        return view
    return values


@st.composite
def factors(draw, *shapes):
    """Arrays of these shapes, each with a dtype and a layout of its own."""
    generator = np.random.default_rng(draw(seeds))
    common = draw(st.none() | float_dtypes)
    return [
        laid_out(
            (0.3 + generator.standard_normal(shape)).astype(common or draw(float_dtypes)),
            draw(layouts),
        )
        for shape in shapes
    ]


def wide(array):
    return np.asarray(array).astype(np.float64)
