"""Points on and next to a kink, on every route, against rational arithmetic."""

import functools
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import seeds
from backends import CPUS, only
from gradvar._backend.devices import named_device
from gradvar.parity._network import snapshot
from gradvar.parity._problem import Kernels, Problem
from gradvar.reference import parity as reference
from networks import TOLERANCE, dtypes, encodings, losses, parts

# What people type. Sums of these are 0 or 1 on paper, and as stored either that or very nearly so.
VALUES = {
    "ternary": [-1, 0, 1],
    "scaled ternary": [-0.1, 0, 0.1],
    "tenths": [-0.7, -0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3, 0.5, 1],
    "thirds": [-1, -2 / 3, -1 / 3, 1 / 3, 2 / 3, 3],
    "int8": np.float32([-127, -64, -37, -27, 0, 27, 37, 64, 127]) * np.float32(0.0061),
    "tie-breakers": [-1, -0.5, 0.5, 1, 1e-17, -1e-17, 3e-36, -3e-36],
}
kinds = st.sampled_from(list(VALUES))


def typed_network(widths, kind, dtype, seed):
    rng, values = np.random.default_rng(seed), VALUES[kind]
    if kind == "tie-breakers" and dtype == np.float64:
        values = [*values, 1e-300, -5e-324]
    weights = [rng.choice(values, (out, inputs)) for inputs, out in pairwise(widths)]
    weights[-1] = rng.choice([*values, -10, 2, 5], weights[-1].shape)  # to reach the margin
    biases = [rng.choice([0, *values], out).astype(dtype) for out in widths[1:]]
    return gradvar.MLP([matrix.astype(dtype) for matrix in weights], biases)


class Truth:
    def __init__(self, net, loss, encoding):
        self.bits = reference.cube(net.weights[0].shape[1])
        self.output, self.gradients = reference.rational_gradients(
            net.weights, net.biases, self.bits, encoding
        )
        self.slope = functools.partial(reference.loss_slope, loss, self.output)
        self.b = (self.slope(1.0) - self.slope(-1.0)) / 2
        self.norms = np.square(self.gradients).sum(axis=1)
        self.variance = (self.b**2 * self.norms)[1:].sum() / len(self.bits) ** 2
        self.bound = self.norms.sum() / len(self.bits) ** 2

    def gradient(self, labels):
        return self.slope(labels) @ self.gradients / len(self.bits)


def check_variance(backend, net, loss, encoding, truth):
    d, tolerance = net.weights[0].shape[1], TOLERANCE[net.weights[0].dtype.type]
    result = gradvar.parity_variance(d, net, loss=loss, encoding=encoding, device=backend.device)
    np.testing.assert_allclose([result, result.bound], [truth.variance, truth.bound], tolerance)


def check_every_route(backend, net, loss, encoding):
    d, tolerance = net.weights[0].shape[1], TOLERANCE[net.weights[0].dtype.type]
    truth = Truth(net, loss, encoding)
    options = {"loss": loss, "encoding": encoding, "device": backend.device}
    check_variance(backend, net, loss, encoding, truth)

    kernels = Kernels(Problem(snapshot(net)[0], loss, encoding), named_device(backend.device))
    summands = kernels.summands(np.arange(2**d, dtype=np.uint64)[:, None], None)
    np.testing.assert_allclose(summands.T, [truth.b**2 * truth.norms, truth.norms], tolerance)

    labels = 1.0 - 2 * (truth.bits @ truth.bits.T % 2)
    each = truth.gradient(labels)
    size = np.sqrt(np.mean((1 + truth.output**2) * truth.norms))
    got = np.concatenate([part.ravel() for part in gradvar.parity_gradient(d, [0], net, **options)])
    np.testing.assert_allclose(got, each[1], atol=tolerance * size)
    spectrum = np.square(each - each.mean(axis=0)).sum(axis=1)
    got = gradvar.parity_spectrum(d, net, **options)
    np.testing.assert_allclose(got**0.5, spectrum**0.5, atol=tolerance * size)


@pytest.mark.parametrize("loss", ["square", "hinge"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_weight_a_tenth(backend, dtype, loss):
    net = gradvar.MLP(
        [np.full((1, 10), 0.1, dtype), np.full((1, 1), 0.1, dtype)], [np.zeros(1, dtype)] * 2
    )
    check_every_route(backend, net, loss, "sign")


@given(st.integers(1, 7), st.integers(1, 20), kinds, dtypes, losses, encodings, seeds)
def test_one_hidden_layer(backend, d, width, kind, dtype, loss, encoding, seed):
    check_every_route(backend, typed_network([d, width, 1], kind, dtype, seed), loss, encoding)


@given(st.lists(st.integers(1, 6), max_size=4), kinds, dtypes, encodings, seeds)
def test_any_depth(backend, hidden, kind, dtype, encoding, seed):
    check_every_route(backend, typed_network([6, *hidden, 1], kind, dtype, seed), "hinge", encoding)


@functools.cache
def swept(kind, dtype, encoding):
    """Large enough for the sweep, with many outputs that are 1 on paper. The last unit takes a
    quarter of the rows past the margin, and so those are summed whole. All back ends share it."""
    net = typed_network([11, 7, 1], kind, dtype, seed=len(kind))
    (first, head), bits = net.weights, reference.cube(11)
    head[0] = [1, -1, 1, -1, 1, -1, 0] * np.array(max(VALUES[kind][:3], key=abs)) / 8
    first[-1], net.biases[0][-1] = [0] * 9 + [1, 1], -1
    outputs = reference.output_gradients(*parts(net), bits, encoding)[0]
    values, counts = np.unique(outputs.round(6), return_counts=True)
    high = values >= np.quantile(outputs, 0.9) - 1e-6
    net.biases[1] += 1 - outputs[outputs.round(6) == values[high][counts[high].argmax()]][0]
    head[0, -1] = 50
    return net, Truth(net, "hinge", encoding)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["binary", "sign"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", VALUES)
def test_the_hinge_sweep(backend, kind, dtype, encoding):
    net, truth = swept(kind, dtype, encoding)
    check_variance(backend, net, "hinge", encoding, truth)


def whole_numbers(array, shift):
    return np.vectorize(lambda x: int(Fraction(float(x)) * 2**shift), [object])(array)


@functools.cache
def wide(widths, kind, dtype, encoding):
    """A network with many vectors of units, and the summands of its points, with the sides taken
    in integers. A typical output is 1 on paper."""
    rng, values = np.random.default_rng(len(kind)), np.array(VALUES[kind])
    weights = [rng.choice(values, (out, inputs)).astype(dtype) for inputs, out in pairwise(widths)]
    biases = [rng.choice(values, out).astype(dtype) for out in widths[1:]]
    bits = reference.cube(widths[0])
    outputs = reference.output_gradients(weights, biases, "relu", bits[::61], encoding)[0]
    biases[-1] += dtype(1 - np.sort(outputs)[len(outputs) // 2])

    step = max(Fraction(float(x)).denominator for x in [*values.astype(dtype), *biases[-1]])
    inputs, shift = [1.0 - 2 * bits if encoding == "sign" else 1.0 * bits], step.bit_length() - 1
    z = whole_numbers(biases[0], shift)[None]
    for column in whole_numbers(weights[0], shift).T:
        z = np.vstack([z + column, z - column] if encoding == "sign" else [z, z + column])
    gates = []
    for layer in range(1, len(weights)):
        gates.append(z > 0)
        z = np.where(gates[-1], z, 0)
        inputs.append((z / step**layer).astype(float))
        z = z @ whole_numbers(weights[layer], shift).T
        z += whole_numbers(biases[layer], shift * (layer + 1))
    delta, norms = np.ones((len(bits), 1)), 0
    for layer in reversed(range(len(weights))):
        norms += np.square(delta).sum(1) * (np.square(inputs[layer]).sum(1) + 1)
        delta = delta @ np.float64(weights[layer]) * (gates[layer - 1] if layer else 0)
    slopes = np.where(abs(z[:, 0]) < step ** len(weights), 1, 0.25)
    return gradvar.MLP(weights, biases), np.stack([slopes * norms, norms], axis=1)


@only(CPUS)
@pytest.mark.parametrize(("dtype", "encoding"), [(np.float32, "binary"), (np.float64, "sign")])
@pytest.mark.parametrize("kind", ["tenths", "int8", "tie-breakers"])
def test_a_wide_sweep(backend, kind, dtype, encoding):
    net, summands = wide((15, 70, 1), kind, dtype, encoding)
    got = gradvar.parity_variance(15, net, encoding=encoding, device=backend.device)
    assert got == pytest.approx(summands[1:, 0].sum() / 4**15, rel=TOLERANCE[dtype] / 30, abs=0)


@only(CPUS)
@pytest.mark.parametrize(("dtype", "encoding"), [(np.float32, "sign"), (np.float64, "binary")])
@pytest.mark.parametrize("kind", ["scaled ternary", "tenths", "int8"])
@pytest.mark.parametrize("widths", [(8, 135, 53, 1), (8, 20, 70, 9, 20, 1)])
def test_wide_layers(backend, widths, kind, dtype, encoding):
    net, summands = wide(widths, kind, dtype, encoding)
    kernels = Kernels(Problem(snapshot(net)[0], "hinge", encoding), named_device(backend.device))
    got = kernels.summands(np.arange(256, dtype=np.uint64)[:, None], None)
    np.testing.assert_allclose(got, summands, TOLERANCE[dtype])
    got = gradvar.parity_variance(8, net, encoding=encoding, device=backend.device)
    assert got == pytest.approx(summands[1:, 0].sum() / 4**8, rel=TOLERANCE[dtype], abs=0)


def counted(weights, bias):
    """The variance of one unit with an output weight of 1, by counting the points at each z."""
    d, points = len(weights), {(Fraction(float(bias)), 0): 1}
    for weight in weights:
        before, points = points, {}
        for (z, ones), count in before.items():
            for key in ((z, ones), (z + Fraction(float(weight)), ones + 1)):
                points[key] = points.get(key, 0) + count
    norms = (n * (1 + (z > 0) * (z**2 + 1 + ones)) for (z, ones), n in points.items() if ones)
    return float(sum(norms) / 4**d)


@only(CPUS[:1])
@settings(max_examples=20)
@given(st.integers(12, 30), kinds, dtypes, seeds)
def test_the_closed_form_on_large_cubes(backend, d, kind, dtype, seed):
    values = np.random.default_rng(seed).choice(
        typed_network([9, 1, 1], kind, dtype, seed).weights[0][0, :4], d + 1
    )
    net = gradvar.MLP([values[None, 1:], np.ones((1, 1), dtype)], [values[:1], np.zeros(1, dtype)])
    got = gradvar.parity_variance(d, net, loss="square", device=backend.device)
    assert got == pytest.approx(counted(values[1:], values[0]), rel=1e-11)


@pytest.mark.parametrize("kind", ["tenths", "thirds", "tie-breakers"])
def test_the_swept_networks_defeat_floating_point(kind):
    net, truth = swept(kind, np.float64, "sign")
    rounded = reference.terms(*parts(net), "hinge", "sign", truth.bits)
    assert (abs(rounded[:, 1] / truth.norms - 1) > 1e-6).sum() > 10
    assert (abs(truth.output - 1) < 1e-14).any()
