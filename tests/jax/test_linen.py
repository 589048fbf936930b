"""Unmodified Flax Linen models. None may take the slow route."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from jax_checks import N, assert_close, assert_right, cast, check, formed, normal, score, tokens

import gradvar


class Block(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x, _=None):
        mask, dtype = nn.make_causal_mask(jnp.ones(len(x))), self.dtype
        attention = nn.MultiHeadDotProductAttention(2, dtype=dtype)
        x += attention(nn.LayerNorm(dtype=dtype)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(12, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x)))
        return x + nn.Dense(x.shape[-1], dtype=dtype)(hidden), None


class Transformer(nn.Module):
    is_scanned: bool = False
    dtype: object = None

    @nn.compact
    def __call__(self, words):
        table = nn.Embed(11, 8, dtype=self.dtype)
        places = self.param("places", nn.initializers.normal(), (9, 8))[: len(words)]
        x, block = table(words), Block
        x += places.astype(x.dtype)
        if self.is_scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            block = nn.scan(nn.remat(Block), length=2, **axes)
        return table.attend(block(self.dtype)(x, None)[0])


def convolutional():
    depthwise = nn.Conv(4, (3, 3), padding="CIRCULAR", feature_group_count=4)
    return nn.Sequential(
        [
            *(
                nn.Conv(4, (3, 2), strides=2),
                lambda x: x[None],
                nn.GroupNorm(2),
                nn.relu,
                depthwise,
            ),
            *(lambda x: nn.max_pool(x, (2, 2)), nn.ConvTranspose(3, (2, 2), (2, 2))),
            *(nn.BatchNorm(use_running_average=True), jnp.ravel, nn.Dense(3)),
        ]
    )


def recurrent(cell):
    return nn.RNN(cell(5, param_dtype=jnp.float64))


LINEN = {
    "transformer": (Transformer, tokens(N, 5)),
    "scanned transformer": (lambda: Transformer(is_scanned=True), tokens(N, 5)),
    "convolutional": (convolutional, normal(N, 7, 6, 2)),
    "LSTM": (lambda: recurrent(nn.OptimizedLSTMCell), normal(N, 4, 3)),
    "GRU": (lambda: recurrent(nn.GRUCell), normal(N, 4, 3)),
}


def linen_problem(model, x):
    """Random parameters, since those that start as zeros or ones would hide faults."""
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        shapes = jax.eval_shape(model.init, jax.random.key(0), x[0])
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) / 3, shapes.pop("params"))
    state = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5, "float32"), shapes)
    return lambda p, x: score(model.apply({"params": p, **state}, x)), params


@pytest.mark.slow
@pytest.mark.parametrize("name", LINEN)
def test_linen(name):
    make, x = LINEN[name]
    check(*linen_problem(make(), x), x)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_bfloat16(stored):
    x = tokens(N, 5)
    loss, params = linen_problem(Transformer(dtype=jnp.bfloat16), x)
    params = cast(params, stored)
    results = gradvar.jax.value_and_grad(loss, variance=True)(params, x)
    _, grads, report = results
    assert {leaf.dtype.name for leaf in jax.tree.leaves(grads)} == {stored}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(report)} == {"float32"}
    exact = formed(linen_problem(Transformer(), x)[0], params, x)
    assert_right(results, params, *exact, tolerance=0.05)  # the model itself has 8 bits
    kept = gradvar.jax.per_sample_gradients(loss, params, x)
    assert_close(gradvar.squared_norms(kept), report.squared_norms, 0.01)


def test_a_frozen_dict_keeps_its_type_as_an_optimizer_needs():
    params = FrozenDict(layer={"kernel": normal(3)})
    each = gradvar.jax.per_sample_gradients(
        lambda p, x: p["layer"]["kernel"] @ x, params, normal(N, 3)
    )
    total = gradvar.weighted_sum(each, np.ones(N))
    assert jax.tree.structure(total) == jax.tree.structure(params)
    assert_close(total["layer"]["kernel"], normal(N, 3).sum(0), 1e-6)
