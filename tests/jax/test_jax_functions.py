"""Accuracy, memory, arguments, and use under JAX's own transformations."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_checks import N, assert_close, assert_right, cast, formed, normal, tokens

import gradvar
from gradvar.jax import per_sample_gradients, value_and_grad


def bilinear(w, x, y):
    """Its gradient is the sum of the outer products of x and y, whatever w is."""
    return ((x @ w) * y).sum()


def looked_up(w, i, y):
    return (w[i] * y).sum()


def assert_accurate(loss, w, *batch, tolerance):
    """In float32, and entry by entry."""
    w, batch = cast((w, batch), "float32")
    (each,) = formed(loss, w, *batch)[1]
    variance, norms = each.var(0, ddof=1), (each**2).reshape(len(each), -1).sum(1)
    for flag in (False, True):
        report = value_and_grad(loss, variance=flag)(w, *batch)[2]
        np.testing.assert_allclose(report.noise, variance.sum(), rtol=tolerance)
        np.testing.assert_allclose(report.squared_norms, norms, rtol=tolerance)
    np.testing.assert_allclose(report.variance, variance, rtol=tolerance)


@pytest.mark.parametrize("positions", [1, 2, 40])
def test_a_mean_of_1e4_deviations(positions):
    x, y = (1 + 1e-4 * normal(32, positions, width) for width in (16, 24))
    assert_accurate(bilinear, np.zeros((16, 24)), x, y, tolerance=1e-2)


def test_a_mean_of_1e4_deviations_in_a_lookup():
    rows = np.tile(np.arange(5), (32, 1))
    assert_accurate(looked_up, np.zeros((5, 4)), rows, 1e4 + normal(32, 5, 4), tolerance=1e-2)


def test_one_steady_entry_among_noisy_ones():
    x, y = normal(32, 16), normal(32, 24)
    x[:, 3], y[:, 5] = 1 + 1e-4 * x[:, 3], 1 + 1e-4 * y[:, 5]
    assert_accurate(bilinear, np.zeros((16, 24)), x, y, tolerance=1e-2)


def test_positions_that_cancel_in_one_sample():
    x, y = normal(32, 2, 16), normal(32, 2, 24)
    x[0, 1], y[0, 1] = x[0, 0] + 1e-3 * x[0, 1], -y[0, 0]
    assert_accurate(bilinear, np.zeros((16, 24)), x, y, tolerance=1e-3)


def test_factors_whose_squares_leave_the_range():
    x, y = 1e25 * normal(8, 16), 1e-25 * normal(8, 24)
    assert_accurate(bilinear, np.zeros((16, 24)), x, y, tolerance=1e-5)


def test_a_loop_over_many_chunks():
    x, y = 3 + normal(14, 70, 500), normal(14, 70, 600)
    assert_accurate(bilinear, np.zeros((500, 600)), x, y, tolerance=1e-5)


def test_the_definitions_are_those_of_snr():
    w, x, y = cast((normal(8, 9), 0.3 + normal(40, 8), 0.5 + normal(40, 9)), "float32")
    report, expected = value_and_grad(bilinear)(w, x, y)[2], gradvar.snr(x[:, :, None] * y[:, None])
    got = [report.snr, report.signal, report.noise]
    np.testing.assert_allclose(got, [expected, expected.signal, expected.noise], rtol=1e-4)


@pytest.mark.parametrize("size", [1e-19, np.nan, np.inf])
def test_no_snr_where_float32_has_none(size):
    x, y = normal(N, 8), normal(N, 9) * size
    assert np.isnan(value_and_grad(bilinear)(jnp.zeros((8, 9)), x, y)[2].snr)


def test_equal_samples_have_no_noise():
    report = value_and_grad(bilinear)(jnp.zeros((8, 9)), jnp.ones((4, 8)), jnp.ones((4, 9)))[2]
    assert (report.snr, report.signal, report.noise) == (np.inf, 72, 0)


def tied(w, i):
    return jnp.sin(jnp.tanh(w[i]) @ w.T).sum()


def stacked(w, x):
    return lax.scan(lambda h, own: (jnp.tanh(h @ own), None), x, w)[0].sum()


def through_time(w, x):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), x[0], x)[0].sum()


def convolved(w, x):
    return jnp.sin(lax.conv(x[None], w, (1, 1), "SAME")).sum()


MANY = 256
LARGE = {
    "dense": (lambda w, x: jnp.sin(x @ w).sum(), (1024, 1024), (1024,)),
    "sequence": (lambda w, x: jnp.sin(x @ w).sum(), (1024, 1024), (16, 1024)),
    "penalty": (lambda w, x: x[0] * (jnp.sin(x @ w).sum() + (w * w).sum()), (1024, 1024), (1024,)),
    "tied": (tied, (2048, 512), (4,)),
    "layers": (stacked, (2, 1024, 1024), (1024,)),
    "indexed layers": (
        lambda w, x: (jnp.tanh(x @ w[0]) @ w[1] * x).sum(),
        (2, 1024, 1024),
        (1024,),
    ),
    "time": (through_time, (1024, 1024), (4, 1024)),
    "convolution": (convolved, (384, 384, 3, 3), (384, 2, 2)),
}


def scratch_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("variance", [False, True])
@pytest.mark.parametrize("name", LARGE)
def test_the_program_has_no_buffer_of_all_gradients(name, variance):
    loss, shape, example = LARGE[name]
    w = jax.ShapeDtypeStruct(shape, "float32")
    x = jax.ShapeDtypeStruct((MANY, *example), "int32" if name == "tied" else "float32")
    assert scratch_bytes(value_and_grad(loss, variance=variance), w, x) < MANY * w.size * 4 / 8


def test_a_scan_keeps_no_factors_of_other_layers():
    def loss(w, x):
        layer = jax.checkpoint(lambda h, own: (jnp.tanh(h @ own[0]) @ own[1], None))
        return (lax.scan(layer, x, w)[0] ** 2).sum()

    w = tuple(jax.ShapeDtypeStruct(s, "float32") for s in ((32, 8, 128), (32, 128, 8)))
    hidden_layers = 32 * MANY * 16 * 128 * 4
    x = jax.ShapeDtypeStruct((MANY, 16, 8), "float32")
    assert scratch_bytes(value_and_grad(loss), w, x) < hidden_layers / 3


def squared_error(w, example):
    prediction = jnp.tanh(example["x"] @ w)
    return ((prediction - example["y"]) ** 2).sum(), {"prediction": prediction, "size": w.sum()}


def test_aux_of_each_example_and_a_batch_that_is_a_tree():
    w, batch = normal(8, 9), {"x": normal(N, 8), "y": normal(N, 9)}
    with jax.checking_leaks():
        (value, aux), _, _ = value_and_grad(squared_error, has_aux=True)(w, batch)
    assert_close(aux["prediction"], np.tanh(batch["x"] @ w), 1e-6)
    assert_close(aux["size"], np.full(N, w.sum()), 1e-6)
    assert_close(value, ((aux["prediction"] - batch["y"]) ** 2).sum(1).mean(), 1e-6)


def test_inside_scan_and_vmap_with_a_traced_closure():
    w, x, sizes = normal(2, 8, 8), normal(3, N, 8), np.array([1.0, 2.0])

    def norms(size):
        measure = value_and_grad(lambda w, x: size * stacked(w, x), variance=True)
        return lax.map(lambda x: measure(w, x)[2], x).squared_norms

    expected = sum((g**2).sum((1, 2, 3)) for g in formed(stacked, w, x.reshape(-1, 8))[1])
    with jax.checking_leaks():
        got = jax.jit(jax.vmap(norms))(sizes)
    assert_close(got.reshape(2, -1), sizes[:, None] ** 2 * expected, 1e-5)


@pytest.mark.parametrize("variance", [False, True])
def test_under_strict_promotion(variance):
    def loss(w, i):
        return jnp.sin(w[i] @ w.T).sum()

    w, i = cast(normal(11, 8), "float32") / 3, tokens(N, 2)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = value_and_grad(loss, variance=variance)(w, i)
    assert_right(results, w, *formed(loss, w, i), 1e-5)


@pytest.mark.slow
def test_norms_can_be_differentiated():
    w, i = cast(normal(11, 8), "float32") / 3, tokens(N, 2)
    got = jax.grad(lambda w: value_and_grad(tied)(w, i)[2].squared_norms.sum())(w)
    expected = jax.grad(lambda w: (jax.vmap(jax.grad(tied), (None, 0))(w, i) ** 2).sum())(w)
    assert_close(got, expected, 1e-5)


def test_per_sample_gradients_stay_factors_and_may_be_one():
    w, i = jnp.ones((300, 200)), tokens(1, 2)
    kept = per_sample_gradients(tied, w, i)
    assert kept.shape == (1, 300, 200)
    assert max(np.prod(term.grad_outputs.shape) for term in kept._terms) <= 2 * 300


def total(w, *example):
    return w.sum() * sum(jnp.sum(leaf) for leaf in jax.tree.leaves(example))


W, X = np.ones(3, "f"), np.ones((4, 3), "f")
BAD = {
    "counts": (
        total,
        (W, X, {"y": X[:3]}),
        ValueError,
        r"batch\[0\] and batch\[1\]\['y'\] have 4 and 3",
    ),
    "empty": (total, (W, X[:0]), ValueError, "samples, not 0"),
    "no batch": (total, (W,), ValueError, "batch holds no arrays"),
    "a number": (total, (W, X, 0.1), ValueError, r"batch\[1\] has no axis of samples"),
    "one key": (total, (W, X, jax.random.key(0)), ValueError, "jax.random.split"),
    "vector loss": (jnp.multiply, (W, X), TypeError, r"real scalar, not float32 of shape \(3,\)"),
    "integer loss": (lambda w, x: jnp.argmax(w * x), (W, X), TypeError, "real scalar, not int32"),
    "a pair": (lambda w, x: (w @ x, x), (W, X), TypeError, "not a tuple.*has_aux=True"),
    "no params": (total, ({}, X), ValueError, "params holds no arrays"),
    "integers": (
        total,
        ({"step": np.int32(0)}, X),
        TypeError,
        r"params\['step'\].*int32.*close over",
    ),
    "complex": (total, (W * 1j, X), TypeError, "params is an array of complex64"),
    "no function": (W, (W, X), TypeError, "loss must be a function"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_arguments(name):
    loss, arguments, error, message = BAD[name]
    with pytest.raises(error, match=message):
        value_and_grad(loss)(*arguments)
    with pytest.raises(error, match=message):
        per_sample_gradients(loss, *arguments)


def test_other_refusals():
    with pytest.raises(ValueError, match="at least 2 samples, not 1"):
        jax.jit(value_and_grad(total))(W, X[:1])
    with pytest.raises(TypeError, match=r"must return a pair \(loss, aux\)"):
        value_and_grad(total, has_aux=True)(W, X)
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.jit(lambda x: per_sample_gradients(total, W, x))(X)


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_on_a_mesh(axes):
    worker = Path(__file__).with_name("mesh_worker.py")
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", worker, axes], check=True, timeout=300
    )
