"""Gradient statistics of JAX functions, inside `jit`. Importing this imports JAX."""

from gradvar.jax import _jaxpr

_jaxpr.check_version()  # before the other modules meet a JAX that lacks what they use

from gradvar.jax._functions import per_sample_gradients, value_and_grad  # noqa: E402

__all__ = ["per_sample_gradients", "value_and_grad"]
