"""The bound of `clipped_sum`, where rounding or the range would break it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradvar
from arrays import seeds
from gradvar import per_sample
from gradvar.reference import inner as reference
from gradvar.statistics import _clipping


def length(tree):
    return math.hypot(*np.hstack([each.ravel() for each in tree.values()]).tolist())


def layers(backend, x, delta):
    """Of one sample with the positions (T, features), as each kind of term sees them."""
    put, count = backend.put, len(x)
    ragged = {"sample_ids": np.zeros(count, int), "num_samples": 1}
    halves = [per_sample.dense(put(x[None, at::2]), put(delta[None, at::2])) for at in (0, 1)]
    return {
        "dense": per_sample.dense(put(x[None]), put(delta[None])),
        "ragged": per_sample.dense(put(x), put(delta), **ragged),
        "tied": halves[0] + halves[1],
        "conv": per_sample.conv(put(x.T[None]), put(delta.T[None]), 1),
        "scale": per_sample.scale(put(x[None]), put(delta[None])),
        "bias": per_sample.bias(put(delta[None])),
        "embedding": per_sample.embedding(put(np.zeros((1, count), int)), put(delta[None]), 2),
    }


@given(
    seed=seeds,
    pairs=st.sampled_from([1, 4, 32]),
    width=st.sampled_from([1, 3, 40]),
    dtype=st.sampled_from([np.float32, np.float64]),
    digits=st.integers(0, 16),
)
def test_positions_that_cancel(backend, seed, pairs, width, dtype, digits):
    x, delta, rest = np.random.default_rng(seed).normal(size=(3, pairs, width))
    x = np.repeat(x, 2, axis=0).astype(dtype)
    delta = np.stack([delta, rest * 10.0**-digits - delta], 1).reshape(-1, width).astype(dtype)
    limit = 10.0 ** -(digits + 2)
    for name, built in layers(backend, x, delta).items():
        clipped = gradvar.clipped_sum({name: built}, limit)
        assert length(clipped) <= limit * (1 + (5e-6 if dtype is np.float32 else 1e-13)), name


@pytest.mark.parametrize(
    ("dtype", "sizes", "limit"),
    [
        (np.float32, (1e25, 1e25), 1),
        (np.float32, (1e-25, 1e37), 1e-9),
        (np.float32, (1e-15, 1e-15), 1e-33),
        (np.float64, (1e200, 1e200), 1),
        (np.float64, (1e-100, 1e-100), 1e-250),
    ],
)
def test_factors_of_any_size(backend, dtype, sizes, limit):
    x, delta = np.random.default_rng(0).normal(size=(2, 6, 5))
    plain = layers(backend, x, delta)
    extreme = layers(backend, (x * sizes[0]).astype(dtype), (delta * sizes[1]).astype(dtype))
    plain["array"], extreme["array"] = (
        per_sample.bias(backend.put(delta[:1])),
        backend.put((delta[:1] * sizes[1]).astype(dtype)),
    )
    for name, built in extreme.items():
        direction = plain[name].materialize()[0]
        found = gradvar.clipped_sum(built, limit).reshape(direction.shape)
        np.testing.assert_allclose(found / limit, direction / np.linalg.norm(direction), atol=2e-6)


def test_only_the_samples_in_doubt_are_formed(backend, monkeypatch):
    formed, add = [], _clipping._add_formed
    monkeypatch.setattr(_clipping, "_add_formed", lambda *a: (formed.append(a[1]), add(*a)))
    x, delta = np.random.default_rng(0).normal(size=(2, 5, 200, 8)).astype(np.float32)
    x[3, 100:], delta[3, 100:] = x[3, :100], -0.999 * delta[3, :100]
    delta[1] = 0
    put = backend.put
    grads = {"w": per_sample.dense(put(x), put(delta)), "b": per_sample.bias(put(delta))}
    exact = np.einsum("nto,nti->noi", delta, np.dstack([x, np.ones((5, 200))]))
    for limit in (0.01, 1):  # which that sample is above, and below
        found = gradvar.clipped_sum(grads, limit)
        np.testing.assert_allclose(
            np.column_stack([found["w"], found["b"]]) / limit,
            reference.clipped_sum(exact, limit) / limit,
            atol=1e-6,
        )
    assert formed == [3, 3]
