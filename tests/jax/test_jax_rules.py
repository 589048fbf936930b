"""Each way of using a parameter. A warning of the slow route is an error, unless it is expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax_checks import N, check, normal, tokens

import gradvar
from tiers import quick_and_slow


@jax.custom_vjp
def clipped_linear(w, x):
    return w @ x


# Deliberately not the true derivative, so that going round the rule would show.
clipped_linear.defvjp(
    lambda w, x: (w @ x, (w, x)),
    lambda kept, g: (-jnp.outer(g.clip(-0.3, 0.3), kept[1]), g @ kept[0]),
)


@jax.custom_jvp
def rounded(w):
    return jnp.round(4 * w) / 4


rounded.defjvp(lambda primals, tangents: (rounded(*primals), 0.5 * tangents[0]))


def recurrent(w, x, step=lambda w, h: h @ w, **settings):
    def body(h, row):
        h = jnp.tanh(step(w, h) + row)
        return h, h

    return lax.scan(body, jnp.zeros_like(x[0]), x, **settings)[1]


def layers(w, x, wrap=lambda f: f):
    return lax.scan(wrap(lambda h, own: (jnp.tanh(h @ own), None)), x, w)[0]


def unrolled(w, x):
    for each in w:
        x = jnp.tanh(x @ each)
    return x


def gates(w, x):
    query, key = jnp.split(w, [2], axis=1)
    return (x @ query).sum() * jnp.tanh(x @ key)


# The parameter's shape, an example's, and the outputs.
DENSE = {
    "vector": ((4, 5), (4,), lambda w, x: x @ w),
    "sequence": ((5, 4), (3, 4), lambda w, x: x @ w.T),
    "long sequence": ((3, 4), (40, 3), lambda w, x: x @ w),
    "short sequence": ((12, 16), (2, 12), lambda w, x: x @ w),
    "heads": ((2, 8, 9), (2, 8), lambda w, x: jnp.einsum("td,hdk->thk", x, w)),
    "experts": ((8, 3, 9), (3, 2, 8), lambda w, x: jnp.einsum("etd,def->etf", x, w)),
    "depthwise": ((4, 3), (5, 3, 4), lambda w, x: jnp.einsum("tck,kc->tc", x, w)),
    "reshaped": ((24,), (4,), lambda w, x: x @ w.reshape(4, 6)),
    "reshaped across": ((4, 6), (6,), lambda w, x: x @ w.T.reshape(2, 12).reshape(6, 4)),
    "broadcast": ((8, 9), (2, 1, 8), lambda w, x: x @ jnp.broadcast_to(w, (2, 8, 9))),
    "repeated": ((8, 1, 9), (8,), lambda w, x: jnp.tensordot(x, jnp.broadcast_to(w, (8, 2, 9)), 1)),
    "flipped": ((4, 5), (4,), lambda w, x: x @ w[::-1] + jnp.sin(x) @ w),
    "multiple": ((4, 5), (4,), lambda w, x: x @ (0.3 * w / 7)),
    "own multiple": ((4, 5), (4,), lambda w, x: x @ (x[0] * -w)),
    "used twice": ((8, 8), (8,), lambda w, x: jnp.tanh(x @ w) @ w),
    "transposed too": ((4, 5), (3, 4), lambda w, x: jnp.tanh(x @ w) @ w.T),
    "split": ((4, 5), (4,), gates),
    "part": ((7, 5), (3,), lambda w, x: x @ lax.slice_in_dim(w, 1, 7, 2)),
    "overlapping parts": ((6, 5), (4,), lambda w, x: x @ w[:4] * (x @ w[2:])),
    "joined": ((4, 5), (4,), lambda w, x: x @ jnp.concatenate([w, jnp.ones((4, 2)), 2 * w], 1)),
    "stacked": ((4, 5), (4,), lambda w, x: x @ jnp.stack([w, 2 * w])),
    "indexed layers": ((3, 4, 4), (2, 4), unrolled),
    "shared input": ((8, 9), (2, 9), lambda w, x: jnp.eye(2, 8) @ w + x),
    "penalty": ((8, 9), (8,), lambda w, x: x @ w + 0.1 * (w**2).sum() / 9),
    "bias": ((4,), (3, 4), lambda w, x: x + w),
    "scale": ((4,), (3, 4), lambda w, x: x * jnp.exp(w)),
    "prompt": ((2, 4), (3, 4), lambda w, x: (h := jnp.concatenate([w, x])) @ h.T @ h),
    "scalar": ((), (4,), lambda w, x: x * w),
    "nested jit": ((4, 5), (4,), jax.jit(lambda w, x: jax.jit(jnp.dot)(x, w))),
    "remat": ((4, 5), (3, 4), jax.checkpoint(lambda w, x: jnp.tanh(x @ w))),
    "custom vjp": ((5, 4), (4,), clipped_linear),
    "custom jvp": ((4, 5), (4,), lambda w, x: jax.nn.relu(x @ rounded(w))),
    "time": ((8, 8), (3, 8), recurrent),
    "time, reversed": ((4, 4), (5, 4), lambda w, x: recurrent(w, x, reverse=True, unroll=2)),
    "time, with a bias": ((4,), (5, 4), lambda w, x: recurrent(w, x, jnp.add)),
    "layers": ((3, 8, 8), (8,), layers),
    "layers, remat": ((3, 4, 4), (5, 4), lambda w, x: layers(w, x, jax.checkpoint)),
    "layers, twice": ((2, 8, 8), (8,), lambda w, x: layers(w, layers(w, x))),
    "layers in time": ((2, 4, 4), (3, 4), lambda w, x: recurrent(w, x, layers)),
    "time in layers": (
        (2, 4, 4),
        (3, 4),
        lambda w, x: lax.scan(lambda h, own: (recurrent(own, h), None), x, w)[0],
    ),
}

LOOKUPS = {
    "rows": ((11, 4), (7,), lambda w, i: w[i]),
    "one row": ((11, 4), (), lambda w, i: w[i]),
    "columns": ((4, 11), (2, 3), lambda w, i: jnp.take(w, i, axis=1)),
    "numbers": ((11,), (7,), lambda w, i: w[i - 11]),
    "two indices": ((3, 4, 2), (7,), lambda w, i: w[i % 3, i % 4]),
    "filled": ((6, 4), (7,), lambda w, i: w.at[i].get(mode="fill", fill_value=0.5)),
    "clipped": ((6, 4), (7,), lambda w, i: jnp.take(w, i - 2, axis=0, mode="clip")),
    "window": ((9, 4), (), lambda w, i: lax.dynamic_slice_in_dim(w, i, 3)),
    "positions": ((11, 4), (7,), lambda w, i: w[jnp.arange(7)] * i[:, None]),
    "twice": ((11, 4), (7,), lambda w, i: w[i] * w[i[::-1] // 2]),
    "tied": ((11, 8), (2,), lambda w, i: jnp.tanh(w[i]) @ w.T),
    "tied, long": ((11, 4), (30,), lambda w, i: jnp.tanh(w[i]) @ w.T),
    "time": (
        (11, 4),
        (7,),
        lambda w, i: lax.scan(lambda h, t: (jnp.tanh(h + w[t]), h), w[0], i)[1],
    ),
    "layers": ((2, 11, 4), (7,), lambda w, i: lax.map(lambda own: own[i], w)),
}


def loss_of(outputs):
    def loss(w, x):
        y = outputs(w, x).ravel()
        return jnp.sin(y + jnp.arange(len(y))).sum()

    return loss


@pytest.mark.parametrize("name", quick_and_slow(DENSE, "vector", "heads", "time", "layers, remat"))
def test_dense(name):
    shape, example, outputs = DENSE[name]
    check(loss_of(outputs), normal(*shape, seed=1) / 2, normal(N, *example))


@pytest.mark.parametrize("name", quick_and_slow(LOOKUPS, "tied"))
def test_lookups(name):
    shape, example, outputs = LOOKUPS[name]
    check(loss_of(outputs), normal(*shape), tokens(N, *example))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["short sequence", "long sequence", "part", "split", "layers", "tied"]
)
def test_a_penalty_that_all_samples_share(name):
    shape, example, outputs = (DENSE | LOOKUPS)[name] if name == "tied" else DENSE[name]
    batch = tokens(N, *example) if name == "tied" else normal(N, *example)
    check(lambda w, x: loss_of(outputs)(w, x) + (w**2).sum(), normal(*shape, seed=1), batch)


def test_parameters_that_the_examples_do_not_reach():
    def loss(p, x):
        return jnp.sin(p["used"] @ x) + (p["penalised"] ** 4).sum() + (x[:0] @ p["empty"]).sum()

    shapes = {"used": (3,), "unused": (2, 2), "penalised": (4,), "empty": (0, 3)}
    check(
        loss, {name: normal(*shape) for name, shape in shapes.items()} | {"no": None}, normal(N, 3)
    )


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    inputs, outputs = draw(st.integers(1, 3)), groups * draw(st.integers(1, 3))
    sizes = [(draw(st.integers(1, 2)), groups * inputs, *per_axis(7, 8))]
    sizes.append((outputs, inputs, *per_axis(1, 3)))
    orders = [tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    settings = {
        "window_strides": per_axis(1, 3),
        "padding": list(zip(per_axis(-1, 2), per_axis(0, 2), strict=True)),
        "lhs_dilation": per_axis(1, 2),
        "rhs_dilation": per_axis(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*orders),
        "feature_group_count": groups,
    }
    shapes = [
        [size[i] for i in np.argsort(order)] for size, order in zip(sizes, orders, strict=False)
    ]
    return *shapes, settings


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(convolutions())
def test_convolutions(case):
    image, kernel, options = case
    loss = loss_of(lambda w, x: lax.conv_general_dilated(x, w, **options))
    check(loss, normal(*kernel, seed=1), normal(N, *image))


def viewed(w, draw):
    """Through a few random moves. `draw(n)` gives a number below n."""
    for _ in range(draw(4)):
        axis, move = draw(w.ndim), draw(8)
        if move == 0:
            w = jnp.moveaxis(w, axis, draw(w.ndim))
        elif move == 1:
            divisors = [n for n in range(1, w.size + 1) if w.size % n == 0]
            w = w.reshape(divisors[draw(len(divisors))], *[1] * draw(2), -1)
        elif move == 2:
            w = jnp.flip(w, axis)
        elif move == 3:
            w = lax.slice_in_dim(w, draw(w.shape[axis]), None, 1 + draw(2), axis)
        elif move == 4:
            w = jnp.concatenate([w, 0.5 * w], axis)
        elif move == 5:
            w = jnp.pad(w, [(draw(2), draw(2))] * w.ndim)
        elif move == 6:
            w = jnp.repeat(jnp.expand_dims(w, axis), 2, axis)
        else:
            w = -w / 2
    return w


def used(w, x, draw):
    """In a lookup, a product, or a product with a batch axis."""
    w, kind = viewed(w, draw), draw(3)
    axis, positions = draw(w.ndim), 1 + draw(2)
    rows = jnp.resize(x, (positions, w.shape[axis]))
    if kind == 0:
        return jnp.take(w, jnp.argmax(rows, 1), axis=axis)
    shared = [a for a in range(w.ndim) if a != axis][: kind - 1]
    rows = jnp.resize(x, (*rows.shape, *(w.shape[a] for a in shared)))
    return lax.dot_general(rows, w, (([1], [axis]), ([2] * len(shared), shared)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*slow route")
@settings(max_examples=settings().max_examples // 3)
@given(st.integers(0, 2**32))
def test_random_uses_of_one_parameter(seed):
    def loss(w, x):
        rng, outputs = np.random.default_rng(seed), []

        def draw(limit):
            return int(rng.integers(limit))

        for _ in range(1 + draw(2)):
            if draw(3):
                outputs.append(used(w, x, draw))
            else:
                outputs.append(lax.map(lambda own: used(own, x, draw), jnp.moveaxis(w, draw(3), 0)))
        weight = x[0] if draw(2) else 1
        penalty = 0 if draw(2) else weight * (viewed(w, draw) ** 2).sum()
        return penalty + sum(jnp.sin(y + x[1]).sum() for y in outputs)

    check(loss, normal(2, 4, 6), normal(N, 13))


NO_RULE = {
    "mul": lambda w, x: x @ jnp.tanh(w),
    "dot_general": lambda w, x: x @ (w[:, :2] @ w[:2]),
    "dynamic_update_slice": lambda w, x: lax.fori_loop(
        0, 2, lambda i, h: jnp.tanh(h @ w.reshape(2, 4, 2)[i]).repeat(2), x
    ),
    "cumsum": lambda w, x: x * jnp.cumsum(w, 0),
    "cond": lambda w, x: lax.cond(x[0] > 0, lambda: x @ w, lambda: w @ x),
    "div": lambda w, x: recurrent(w, jnp.stack([x, -x]), lambda w, h: h @ (w / (2 + jnp.eye(4)))),
}


@pytest.mark.slow
@pytest.mark.parametrize("operation", NO_RULE)
def test_a_parameter_with_no_rule_is_right_and_named(operation):
    def loss(params, x):
        return loss_of(NO_RULE[operation])(params["odd"], x @ params["plain"])

    params = {"odd": normal(4, 4), "plain": normal(3, 4)}
    with pytest.warns(UserWarning, match=rf"^params\['odd'\] \({operation}\) took the slow route"):
        check(loss, params, normal(N, 3))


def test_the_warning_comes_once():
    measure = gradvar.jax.value_and_grad(loss_of(NO_RULE["mul"]))
    with pytest.warns(UserWarning, match="slow route") as caught:
        [measure(normal(4, 4), normal(count, 4)) for count in (3, 3, 5)]
    assert len(caught) == 1
