import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradvar
from arrays import seeds
from gradvar._backend.devices import named_device
from gradvar.parity._network import snapshot
from gradvar.parity._problem import Kernels, Problem
from gradvar.parity._sampled import draw_points
from gradvar.reference import parity as reference
from networks import TOLERANCE, activations, dtypes, encodings, losses, make_network, parts


@given(
    st.integers(1, 140),
    st.lists(st.integers(1, 20), max_size=2),
    st.integers(1, 600),
    activations,
    dtypes,
    losses,
    encodings,
    seeds,
)
def test_terms_at_listed_points(backend, d, hidden, count, activation, dtype, loss, encoding, seed):
    net = make_network([d, *hidden, 1], activation, dtype, seed)
    points = draw_points(np.random.default_rng(seed), count, d)
    bits = np.unpackbits(points.view(np.uint8), axis=1, bitorder="little")
    assert not bits[:, d:].any()
    kernels = Kernels(Problem(snapshot(net)[0], loss, encoding), named_device(backend.device))
    expected = reference.terms(*parts(net), loss, encoding, bits[:, :d])
    np.testing.assert_allclose(kernels.summands(points, None), expected, rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("d", [2, 12])
def test_the_error_is_calibrated(d):
    net = make_network([d, 30, 1])
    exact = gradvar.parity_variance(d, net)
    runs = [
        gradvar.parity_variance(d, net, method="sampled", samples=500, seed=s) for s in range(400)
    ]
    scores = np.array([(run - exact) / (run * run.relative_error) for run in runs])
    assert abs(scores.mean()) < 0.2
    assert 0.88 < scores.std() < 1.12
    assert np.mean([run.bound for run in runs]) == pytest.approx(exact.bound, rel=5e-3)


def test_one_bit_has_one_point_and_no_error(backend):
    net = make_network([1, 4, 1])
    result = gradvar.parity_variance(1, net, method="sampled", samples=50, device=backend.device)
    expected = reference.variance_and_bound(*parts(net), "hinge", "binary")
    assert (result, result.bound) == pytest.approx(expected, rel=1e-11)
    assert result.relative_error < 1e-12


def test_the_default_reaches_a_tenth_of_a_percent():
    result = gradvar.parity_variance(100)
    assert result.method == "sampled"
    assert 0 < result.relative_error <= 1e-3
    assert result == gradvar.parity_variance(100)


def test_log2_is_right_where_the_float_underflows():
    # A linear network has |g|^2 = |x|^2 + 1, whose mean is d / 2 + 1.
    net = gradvar.MLP([np.zeros((1, 2000))], [np.zeros(1)])
    result = gradvar.parity_variance(2000, net)
    assert result == 0
    assert result.log2 == pytest.approx(math.log2(1001) - 2000, abs=4 * result.relative_error)


def test_the_default_network_at_2000_bits():
    # With sign inputs and half the units active, E|g|^2 is about 10 d / 2 + d / 2.
    result = gradvar.parity_variance(2000, loss="square", encoding="sign", samples=64)
    assert result.log2 == pytest.approx(math.log2(11000) - 2000, abs=0.02)
