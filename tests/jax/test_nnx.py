"""Unmodified Flax NNX models. None may take the slow route."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_checks import N, assert_close, check, formed, normal, score, tokens

import gradvar

# NNX reads private names of JAX, so the newest of each do not always work together.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.table, self.norm = nnx.Embed(11, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.conv = nnx.Conv(8, 8, 3, padding="CAUSAL", rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )
        self.adapted = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        self.dropout = nnx.Dropout(0.25)

    def __call__(self, words, key):
        x = self.conv(self.table(words))
        x = self.dropout(x + self.attention(self.norm(x)), rngs=nnx.Rngs(key))
        x, _ = nnx.scan(lambda h, layer: (jnp.tanh(layer(h)), None))(x, self.layers)
        return self.table.attend(self.adapted(x))


@pytest.mark.slow
def test_nnx_state_with_a_key_for_each_sample():
    graph, params, rest = nnx.split(Network(nnx.Rngs(0)), nnx.Param, ...)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 3, params)

    def loss(params, words, key):
        return score(nnx.merge(graph, params, rest)(words, key))

    # Attention's softmax is in float32 whatever the model's type.
    check(loss, params, tokens(N, 5), jax.random.split(jax.random.key(1), N), tolerance=1e-6)


def small_loss(model, x):
    return score(model(x))


def test_an_nnx_module_trains_as_without_gradvar():
    x, measure = normal(N, 3).astype("f"), gradvar.jax.value_and_grad(small_loss)

    def trained(gradient):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)))
        for _ in range(3):
            step(model, optimizer)
        return model.kernel[...]

    plain = nnx.grad(lambda model: jax.vmap(lambda x: small_loss(model, x))(x).mean())
    assert_close(trained(lambda model: measure(model, x)[1]), trained(plain), 1e-6)


@pytest.mark.parametrize("as_state", [False, True])
def test_gradvar_takes_nnx_trees_and_gives_them_back(as_state):
    model, x = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), normal(N, 3).astype("f")
    graph, state = nnx.split(model)
    params = state if as_state else model

    def loss(params, x):
        return small_loss(nnx.merge(graph, params) if as_state else params, x)

    _, each = formed(loss, params, x)
    kept = gradvar.jax.per_sample_gradients(loss, params, x)
    total = gradvar.weighted_sum(kept, np.ones(N))
    assert jax.tree.structure(total) == jax.tree.structure(params)
    for got, own in zip(jax.tree.leaves(total), each, strict=True):
        assert_close(got, own.sum(0), 1e-6)
    dots = sum((g * g.sum(0)).reshape(N, -1).sum(1) for g in each)
    assert_close(gradvar.dot(kept, total), dots, 1e-6)
    moments = pickle.loads(pickle.dumps(gradvar.moments(kept)))
    moments.update(kept)
    assert moments.count == 2 * N
    assert jax.tree.structure(moments.variance) == jax.tree.structure(params)


def test_a_state_of_arrays_keeps_its_type():
    state = nnx.state(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    moments = gradvar.moments(jax.tree.map(lambda leaf: jnp.stack([leaf, leaf + 2]), state))
    for each in (moments, pickle.loads(pickle.dumps(moments))):
        assert_close(each.mean["bias"][...], np.ones(2), 1e-7)
    assert jax.tree.structure(moments.mean) == jax.tree.structure(state)
