"""The variance over the parities of k bits."""

import math
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import seeds
from gradvar.reference import parity as reference
from networks import TOLERANCE, activations, dtypes, encodings, losses, make_network, parts


@settings(max_examples=15)
@given(st.integers(1, 8), st.integers(0, 2), activations, dtypes, losses, encodings, seeds)
def test_exact(backend, d, depth, activation, dtype, loss, encoding, seed):
    net, k = make_network([d, *[6] * depth, 1], activation, dtype, seed), seed % (d + 1)
    result = gradvar.parity_variance(
        d, net, loss=loss, encoding=encoding, degree=k, device=backend.device
    )
    expected = reference.degree_variance(*parts(net), loss, encoding, k)
    bound = reference.variance_and_bound(*parts(net), loss, encoding)[1] * 2**d / math.comb(d, k)
    assert result == pytest.approx(expected, abs=TOLERANCE[dtype] * bound)
    assert result.bound == pytest.approx(bound, rel=TOLERANCE[dtype])
    assert (result.method, result.backend) == ("exact", backend.label)
    assert result.relative_error == 0 or expected < 1e-12 * bound


@pytest.mark.parametrize("k", range(1, 10))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_degree_is_right_relative_to_itself(dtype, k):
    net = make_network([10, 30, 1], dtype=dtype)
    expected = reference.degree_variance(*parts(net), "hinge", "binary", k)
    result = gradvar.parity_variance(10, net, degree=k)
    assert result == pytest.approx(expected, rel=TOLERANCE[dtype])


@pytest.mark.parametrize("method", ["exact", "sampled"])
@pytest.mark.parametrize("k", [0, 6])
def test_a_class_of_one_has_no_variance(k, method):
    result = gradvar.parity_variance(6, degree=k, method=method)
    assert (result, result.log2, result.relative_error) == (0, -math.inf, 0)


@pytest.mark.parametrize(("method", "samples"), [("exact", None), ("sampled", 2**16)])
def test_a_value_below_the_rounding_of_float32(method, samples):
    net = make_network([10, 8, 1], "tanh", np.float32, gain=0.1)
    expected = reference.degree_variance(*parts(net), "square", "binary", 8)
    result = gradvar.parity_variance(
        10, net, degree=8, loss="square", method=method, samples=samples
    )
    assert expected < 1e-17 * result.bound
    assert result == pytest.approx(expected, rel=max(3 * result.relative_error, 1e-4), abs=0)
    assert result.relative_error < 0.3


def test_a_value_below_the_rounding_of_float64():
    result = gradvar.parity_variance(10, make_network([10, 8, 1], "tanh", gain=1e-4), degree=8)
    assert result < 1e-30
    assert result.relative_error > 1


def test_sampled(backend):
    net = make_network([9, 6, 1])
    result = gradvar.parity_variance(
        9, net, degree=2, method="sampled", samples=8192, device=backend.device
    )
    expected = reference.degree_variance(*parts(net), "hinge", "binary", 2)
    assert result.relative_error < 0.25
    assert result == pytest.approx(expected, abs=3 * result * result.relative_error)


def embedded(small, d):
    """A network on d inputs that reads only its last few, and whose spectrum is therefore known."""
    first = np.pad(small.weights[0], [(0, 0), (d - small.weights[0].shape[1], 0)])
    return gradvar.MLP([first, *small.weights[1:]], small.biases, small.activation)


def embedded_variance(small, d, k):
    """By the definition, for sign inputs and the square loss.

    The weight of an unread input j has the gradient of its unit's bias times x_j. So a target with
    no unread coordinate has the small network's gradient, one with just j has that of the biases in
    the weights of j, and any other has none.
    """
    units, read = small.weights[0].shape
    bits = reference.cube(read)
    gradients = reference.output_gradients(*parts(small), bits, "sign")[1]
    means = (1 - 2 * (bits @ bits.T % 2)) @ gradients / len(bits)
    inside = means[bits.sum(axis=1) == k]
    across = means[bits.sum(axis=1) == k - 1][:, units * read :][:, :units]
    size = math.comb(d, k)
    squares = np.square(inside).sum() + (d - read) * np.square(across).sum()
    total = np.square(inside.sum(axis=0)).sum() + (d - read) * np.square(across.sum(axis=0)).sum()
    return squares / size - total / size**2


def test_the_embedded_oracle_is_the_definition():
    small = make_network([5, 4, 1])
    expected = reference.degree_variance(*parts(embedded(small, 8)), "square", "sign", 3)
    assert embedded_variance(small, 8, 3) == pytest.approx(expected, rel=1e-12)


def test_sampled_reaches_coordinates_past_one_word():
    small = make_network([10, 6, 1])
    result = gradvar.parity_variance(
        70, embedded(small, 70), degree=1, loss="square", encoding="sign", samples=2**20
    )
    assert (result.method, result.relative_error < 0.1) == ("sampled", True)
    assert result == pytest.approx(embedded_variance(small, 70, 1), rel=3 * result.relative_error)


def trials(d, net, k, samples, count):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        results = [
            gradvar.parity_variance(d, net, degree=k, method="sampled", samples=samples, seed=seed)
            for seed in range(count)
        ]
    return np.array(results), np.array([abs(r) * r.relative_error for r in results])


@pytest.mark.parametrize(("d", "k"), [(14, 1), (14, 3), (14, 9), (50, 3)])
def test_the_sampled_error_is_calibrated(d, k):
    net = gradvar.MLP.random([d, 12, 1], seed=1)
    values, errors = trials(d, net, k, 4096, 150)
    # Past the exact method, one far longer run stands in for the truth.
    truth = gradvar.parity_variance(d, net, degree=k, seed=999, samples=2**22 if d > 30 else None)
    covered = np.mean(abs(values - truth) <= 1.96 * errors)
    ratio = np.sqrt(np.mean(errors**2)) / values.std()
    print(f"d={d} k={k}: covered {covered:.0%}, stderr over spread {ratio:.2f}")
    assert covered >= 0.9
    assert 0.8 < ratio < 1.25
    unsure = math.hypot(values.std() / math.sqrt(len(values)), truth * truth.relative_error)
    assert abs(values.mean() - truth) < 3.5 * unsure


def test_sampling_has_no_floor_and_says_when_it_sees_nothing():
    net = gradvar.MLP.random([50, 12, 1])
    with pytest.warns(RuntimeWarning, match="cannot be told from 0"):
        result = gradvar.parity_variance(50, net, degree=25, samples=2**16)
    mean_squared_norm = result.bound * math.comb(50, 25)
    assert abs(result) < 0.01 * mean_squared_norm / 2**7  # the floor, at 2^7 points per estimate


@pytest.mark.parametrize(
    ("d", "options", "error", "message"),
    [
        (5, {"degree": 6}, ValueError, "degree must be at most 5"),
        (5, {"degree": -1}, ValueError, "degree must be at least 0"),
        (5, {"degree": 2.0}, TypeError, "degree must be an integer"),
        (50, {"degree": 3, "samples": 10}, ValueError, "samples must be at least 1024"),
        (50, {"degree": 3, "method": "exact"}, ValueError, "d=30.*method='sampled'"),
        (5, {"degree": 3, "checkpoint": "run.json"}, ValueError, "checkpoint serves"),
    ],
)
def test_bad_requests(d, options, error, message):
    with pytest.raises(error, match=message):
        gradvar.parity_variance(d, **options)
