"""Networks for the parity tests."""

from itertools import pairwise

import numpy as np
from hypothesis import strategies as st

import gradvar

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-11}

dtypes = st.sampled_from([np.float32, np.float64])
losses = st.sampled_from(["hinge", "square", "logistic"])
encodings = st.sampled_from(["binary", "sign"])
activations = st.sampled_from(["relu", "tanh", "sigmoid", "gelu"])


def make_network(widths, activation="relu", dtype=np.float64, seed=0, gain=1.5, ties=False):
    """With `ties`, parameters are small multiples of 1/4, so points land exactly on the kinks."""
    generator = np.random.default_rng(seed)

    def draw(shape, scale):
        if ties:
            return (generator.integers(-2, 3, shape) / 4).astype(dtype)
        return (scale * generator.standard_normal(shape)).astype(dtype)

    weights = [draw((out, inputs), gain / inputs**0.5) for inputs, out in pairwise(widths)]
    return gradvar.MLP(weights, [draw(out, 0.5) for out in widths[1:]], activation)


def parts(net):
    """The reference's first three arguments."""
    return net.weights, net.biases, net.activation
