"""A JAX whose private structures have changed gives right results or one clear error."""

import importlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax_checks import N, check, normal

import gradvar
from gradvar.jax import _jaxpr

CLEAR = rf"JAX {jax.__version__} .*works with JAX 0\.8\.0 to {_jaxpr.NEWEST}: pip install"


def through_time(w, x):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), x[0], x)[0] @ w[:, 0]


def without(*names):
    return lambda scan: scan.replace(
        params={k: v for k, v in scan.params.items() if k not in names}
    )


CHANGES = {
    "no count of carries": without("num_carry", "ft_in"),
    "no body": without("jaxpr"),
    "another order": lambda scan: scan.replace(invars=scan.invars[::-1]),
    "another kind of equation": lambda scan: (scan.primitive, scan.invars, scan.outvars),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_structure_that_is_not_understood(change, monkeypatch):
    def make_jaxpr(function, make_jaxpr=jax.make_jaxpr, **options):
        def trace(*arguments):
            closed, results = make_jaxpr(function, **options)(*arguments)
            equations = closed.jaxpr.eqns
            equations[:] = [
                CHANGES[change](each) if each.primitive.name == "scan" else each
                for each in equations
            ]
            return closed, results

        return trace

    monkeypatch.setattr(jax, "make_jaxpr", make_jaxpr)
    arguments = normal(4, 4), normal(N, 3, 4)
    with pytest.raises(RuntimeError, match=CLEAR):
        gradvar.jax.value_and_grad(through_time)(*arguments)
    with pytest.raises(RuntimeError, match=CLEAR):
        gradvar.jax.per_sample_gradients(through_time, *arguments)


def test_an_error_in_the_loss_is_not_put_down_to_the_version():
    with pytest.raises(KeyError, match="weight"):
        gradvar.jax.value_and_grad(lambda p, x: p["weight"] @ x)({"w": normal(4)}, normal(N, 4))


def test_a_product_with_an_unknown_setting_takes_the_slow_route(monkeypatch):
    known = _jaxpr._OTHER_SETTINGS - {"preferred_element_type"}
    monkeypatch.setattr(_jaxpr, "_OTHER_SETTINGS", known)
    with pytest.warns(UserWarning, match=r"\(dot_general with preferred_element_type\) took the"):
        check(lambda w, x: jnp.sin(x @ w).sum(), normal(4, 5), normal(N, 3, 4))


def test_a_version_that_is_too_old(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 7, 2))
    with pytest.raises(ImportError, match=CLEAR):
        importlib.reload(gradvar.jax)
