"""The gradients of a LayerNorm's weight and bias, from its input and its statistics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arrays import factors, wide
from gradvar.reference import per_sample as reference
from normalization import norm_gradients

SHAPES = [
    ((3, 70, 36), [2]),
    ((2, 5, 1100), [2]),
    ((4, 37), [1]),
    ((2, 3, 4, 2, 6), [3, 4]),
    ((2, 9, 131), [1]),
]


@given(st.data(), st.sampled_from(SHAPES), st.booleans(), st.booleans(), st.booleans())
def test_against_the_definition(backend, data, case, has_mean, is_ragged, is_double):
    shape, axes = case
    reduced = [1 if axis in axes else size for axis, size in enumerate(shape)]
    x, delta, mean, spread = data.draw(factors(shape, shape, reduced, reduced))
    expected = reference.normalization(
        wide(x), wide(delta), has_mean * wide(mean), wide(spread), axes
    )
    owners = {}
    if is_ragged:
        ids = np.array([2, 0, 2, 2][: shape[0]])
        owners = {"ids": backend.put(ids), "samples": 4}
        expected = [reference.ragged(each, ids, 4) for each in expected]
    found = norm_gradients(
        *map(backend.put, (x, delta)),
        backend.put(mean) if has_mean else None,
        backend.put(spread),
        axes,
        "float64" if is_double else "float32",
        **owners,
    )
    for got, wanted in zip(found, expected[: 1 + has_mean], strict=True):
        wanted = wanted.reshape(len(wanted), -1)
        np.testing.assert_allclose(got, wanted, rtol=0 if is_double else 1e-7, atol=1e-12)


def test_a_large_mean_cancels_before_anything_is_rounded(backend):
    x = (1e4 + np.random.default_rng(0).standard_normal((2, 9, 8))).astype(np.float32)
    mean, ones = x.mean(axis=2, keepdims=True), np.ones_like(x)
    weight, _ = norm_gradients(*map(backend.put, (x, ones, mean, ones[..., :1])), [2], "float64")
    np.testing.assert_allclose(weight, (wide(x) - mean).sum(axis=1), rtol=0, atol=1e-12)


def test_statistics_of_another_shape_are_refused():
    x = np.ones((2, 3, 4))
    with pytest.raises(ValueError, match="mean must have the shape of term->inputs, with 1 on"):
        norm_gradients(x, x, x[:, :2, :1], x[..., :1], [2], "float64")
    with pytest.raises(ValueError, match="inverse_deviation must have the shape"):
        norm_gradients(x, x, None, x, [2], "float64")
