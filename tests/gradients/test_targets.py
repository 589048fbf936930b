"""target_variance against its definition, on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import factors, wide
from gradvar import per_sample
from gradvar.reference import per_sample as layers
from gradvar.reference import targets as reference

# Below, around and past the 64 groups.
counts = st.integers(2, 9) | st.integers(60, 70) | st.integers(120, 200)


def fields(result):
    return {"value": float(result), "plugin": result.plugin, "stderr": result.stderr}


def check(backend, grads, formed, slopes, tolerance):
    """The value is a sum with both signs, so its error is measured against its terms' size."""
    formed = np.hstack([wide(part).reshape(len(part), -1) for part in formed])
    expected = reference.target_variance(formed, wide(slopes))
    floor = np.mean(wide(slopes).var(axis=0) * np.square(formed).sum(axis=1)) / len(formed)
    result = gradvar.target_variance(grads, backend.put(slopes))
    assert fields(result) == pytest.approx(expected, rel=tolerance, abs=tolerance * floor)


def tolerance_for(*arrays):
    return 1e-12 if any(array.dtype == np.float64 for array in arrays) else 1e-5


def normal(*shapes, dtype=np.float64):
    generator = np.random.default_rng(0)
    return [(0.3 + generator.standard_normal(shape)).astype(dtype) for shape in shapes]


def test_a_case_by_hand(backend):
    # c = (1, 2) and (-1, -2), so the loss's centred gradients are (1, 6) and (-1, -6).
    grads, slopes = np.array([1.0, 3.0]), np.array([[6.0, 2.0], [4.0, -2.0]])
    result = gradvar.target_variance(backend.put(grads), backend.put(slopes))
    assert fields(result) == {"value": 6, "plugin": 12.25, "stderr": np.inf}


@settings(max_examples=15)
@given(st.data(), counts, st.integers(1, 70), st.lists(st.integers(1, 9), max_size=2))
def test_arrays(backend, data, count, targets, shape):
    grads, slopes = data.draw(factors((count, *shape), (targets, count)))
    check(backend, backend.put(grads), [grads], slopes, tolerance_for(grads))


@settings(max_examples=10)
@given(st.data(), counts, st.integers(2, 20), st.integers(1, 12), st.integers(1, 12))
def test_a_tree_of_factored_gradients(backend, data, count, targets, rows, columns):
    shapes = (count, columns), (count, rows), (count, 3, columns), (count, 3, rows)
    *arrays, slopes = data.draw(factors(*shapes, (targets, count)))
    indices = np.arange(3 * count).reshape(count, 3) ** 2 % rows
    x, delta, xs, deltas = map(backend.put, arrays)
    grads = {
        "dense": [per_sample.dense(x, delta), per_sample.bias(delta), None],
        "tied": per_sample.dense(xs, deltas) + per_sample.embedding(backend.put(indices), xs, rows),
        "conv": per_sample.conv(xs, xs, 3, padding=1),
    }
    x, delta, xs, deltas = map(wide, arrays)
    formed = [
        layers.dense(x, delta),
        delta,
        layers.dense(xs, deltas) + layers.embedding(indices, xs, rows),
        layers.conv(xs, xs, [3], [1], [1], [1], 1),
    ]
    check(backend, grads, formed, slopes, tolerance_for(*arrays))


# (N, H, out, in). Each is large enough to cut the loops of a route into several turns.
ROUTES = {
    "pairs in several tiles": (230, 40, 9, 11),
    "deep pairs": (6, 1100, 2, 301),
    "sums": (700, 3, 2, 3),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route(backend, route, dtype, request):
    count, targets, rows, columns = ROUTES[route]
    x, delta, slopes = normal((count, columns), (count, rows), (targets, count), dtype=dtype)
    formed = layers.dense(wide(x), wide(delta))
    dense = per_sample.dense(backend.put(x), backend.put(delta))
    launched = request.getfixturevalue("emulator").launched
    launched.clear()
    stored = formed.astype(dtype)
    grads = [dense, dense + dense, backend.put(stored)]
    check(backend, grads, [formed, 2 * formed, stored], slopes, tolerance_for(x))
    if backend.name == "emulator":
        assert ("targets_fold_pairs" in launched) == (route != "sums")
        assert "targets_join_planes" in launched or route != "deep pairs"
        assert launched.count("targets_conclude") == 1  # float32 was not given up
