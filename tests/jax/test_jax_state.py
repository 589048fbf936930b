"""What a loss closes over, and operations that vmap cannot batch."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_checks import N, assert_close, assert_right, cast, normal, tokens

import gradvar
from gradvar.jax import _functions, _totals, per_sample_gradients, value_and_grad

W, X = cast((normal(4, 5), normal(N, 4)), "float32")


def in_a_branch(value, y):
    return lax.cond(y[0] > -9, jax.jit(lambda: y * value), lambda: y)


@pytest.fixture
def compiled(monkeypatch):
    """It gains an entry for each program that is compiled."""
    found, running = [], _functions._running
    monkeypatch.setattr(_functions, "_running", lambda *a, **k: found.append(1) or running(*a, **k))
    return found


@pytest.mark.parametrize(
    ("make", "use", "most"),
    [
        (lambda size: jnp.full(5, size), jnp.multiply, 1),
        (lambda size: np.full(5, size), lambda value, y: jax.jit(lambda: y * value)(), 1),
        (float, jnp.multiply, 2),
        (lambda size: jnp.full(5, size), in_a_branch, 2),
    ],
)
def test_a_closure_that_changes(make, use, most, compiled):
    def loss(w, x):
        return jax.nn.relu(jax.checkpoint(lambda y: use(value, y))(x @ w)).sum()

    measure, found = value_and_grad(loss), []
    for size in (1.0, 3.0, 3.0):
        value = make(size)
        each = per_sample_gradients(lambda w, x: loss(w, x), W, X)
        found.append([gradvar.squared_norms(each), measure(W, X)[2].squared_norms])
    plain = np.square(X).sum(1) * (X @ W > 0).sum(1)
    assert_close(found, np.multiply.outer([1, 9, 9], [plain, plain]), 1e-6)
    assert len(compiled) <= 2 * most  # programs, for each of the two functions


def test_neither_a_loss_nor_what_it_closes_over_is_kept():
    def run():
        frozen = jnp.ones((5, 7))

        def loss(w, x):
            return jax.nn.relu(x @ w @ frozen).sum()

        per_sample_gradients(loss, W, X)
        return weakref.ref(frozen), weakref.ref(loss)

    alive = run()
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_the_results_stay_when_a_numpy_batch_is_overwritten():
    memory = np.ones(N * 4 + 16, np.float32)
    x = memory[-memory.ctypes.data % 64 // 4 :][: N * 4].reshape(N, 1, 4)  # which JAX does not copy
    each = per_sample_gradients(lambda w, x: (x @ w).sum(), W, x)
    x[:] = 7
    assert_close(each.materialize(), np.ones((N, 4, 5)), 0)


def test_like_layers_in_a_list_are_parameters():
    each = per_sample_gradients(lambda w, x: jnp.sin(x @ w[0] * (x @ w[1])).sum(), [W, 2 * W], X)
    assert gradvar.snr(each) == gradvar.snr(dict(enumerate(each)))
    with pytest.raises(ValueError, match="like entries"):
        gradvar.snr([each, each])


def check_against_a_loop(loss, params, *batch):
    with jax.enable_x64(True):
        params, batch = cast((params, batch), "float64")
        one = jax.jit(jax.value_and_grad(loss))
        rows = [jax.tree.leaves(one(params, *example)) for example in zip(*batch, strict=True)]
        losses, *gradients = map(np.stack, zip(*rows, strict=True))
        for variance in (False, True):
            results = value_and_grad(loss, variance=variance)(params, *batch)
            assert_right(results, params, losses, gradients, 1e-11)
        kept = jax.tree.leaves(per_sample_gradients(loss, params, *batch))
        for got, each in zip(kept, gradients, strict=True):
            assert_close(got.materialize(), each, 1e-11)
    return kept


@pytest.mark.parametrize("is_routed", [True, False])
def test_ragged_dot(is_routed):
    def loss(params, x, experts):
        sizes = jnp.bincount(experts, length=3) if is_routed else jnp.array([1, 0, 2], "int32")
        hidden = jnp.tanh(lax.ragged_dot(x @ params[0], params[1], sizes.astype("int32")))
        return jnp.sin(hidden).sum()

    params = normal(4, 20), normal(3, 20, 24) / 5
    kept = check_against_a_loop(loss, params, normal(N, 4, 4), tokens(N, 4, words=4))
    assert sum(np.prod(term.grad_outputs.shape) for term in kept[1]._terms) < N * params[1].size / 4


def test_an_operation_that_vmap_cannot_batch():
    def loss(w, x):
        return jnp.sin(jax.pure_callback(np.sort, jax.ShapeDtypeStruct((4,), x.dtype), x) @ w).sum()

    expected = jax.vmap(jax.grad(lambda w, x: jnp.sin(x @ w).sum()), (None, 0))(W, np.sort(X))
    assert_close(per_sample_gradients(loss, W, X).materialize(), expected, 1e-6)


def test_a_high_snr_where_products_may_be_rounded(monkeypatch):
    """As an accelerator's are, unless the highest precision is asked for."""

    def rounded(left, right, axes, dtype, precision=lax.Precision.HIGHEST):
        if precision is None:
            left, right = (lax.reduce_precision(each, 8, 7) for each in (left, right))
        return contract(left, right, axes, dtype, precision)

    contract = _totals.arithmetic.contract
    monkeypatch.setattr(_totals.arithmetic, "contract", rounded)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    x = jnp.asarray(1 + 0.13 * normal(32, 16), "float32")
    report = value_and_grad(lambda w, x: 1.0035 * (x @ w).sum())(jnp.zeros((16, 24)), x)[2]
    assert report.snr == pytest.approx(gradvar.snr(x), rel=1e-2)
