"""Exact runs against the definition, on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvar
from arrays import seeds
from backends import CPUS, GPUS, only
from gradvar._backend.devices import named_device
from gradvar.parity._network import snapshot
from gradvar.parity._problem import Kernels, Problem
from gradvar.reference import parity as reference
from networks import TOLERANCE, activations, dtypes, encodings, losses, make_network, parts


def check(backend, net, loss, encoding, expected=None):
    d = net.weights[0].shape[1]
    expected = expected or reference.variance_and_bound(*parts(net), loss, encoding)
    result = gradvar.parity_variance(d, net, loss=loss, encoding=encoding, device=backend.device)
    tolerance = TOLERANCE[net.weights[0].dtype.type]
    np.testing.assert_allclose([result, result.bound], expected, rtol=tolerance)
    assert (result.method, result.relative_error, result.backend) == ("exact", 0, backend.label)


def single_pass(net, loss, encoding, first=0, count=None):
    """The same two numbers by Parseval's identity, for cubes too large for the definition."""
    d = net.weights[0].shape[1]
    indices = first + np.arange(count or 2**d)
    blocks = np.array_split(indices[:, None] >> np.arange(d) & 1, 1 + len(indices) // 512)
    terms = np.concatenate([reference.terms(*parts(net), loss, encoding, bits) for bits in blocks])
    return terms[indices > 0, 0].sum() / 4.0**d, terms[:, 1].sum() / 4.0**d


@given(activations, losses, encodings, seeds)
def test_the_single_pass_oracle_is_the_definition(activation, loss, encoding, seed):
    net = make_network([6, 5, 4, 1], activation, seed=seed)
    expected = reference.variance_and_bound(*parts(net), loss, encoding)
    np.testing.assert_allclose(single_pass(net, loss, encoding), expected, rtol=1e-12)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "gelu"])
@pytest.mark.parametrize("loss", ["hinge", "square", "logistic"])
def test_the_reference_gradients_are_autograds(activation, loss):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    net = make_network([4, 5, 3, 1], activation)
    layers = zip(net.weights, net.biases, strict=True)
    parameters = [torch.tensor(array, requires_grad=True) for layer in layers for array in layer]
    bits = torch.tensor(reference.cube(4))
    values = 1.0 - 2 * bits.double()
    for i in (0, 2, 4):
        output = functional.linear(values, *parameters[i : i + 2])
        values = getattr(functional, activation)(output)
    for target, expected in enumerate(reference.target_gradients(*parts(net), loss, "sign")):
        margin = output[:, 0] * (1 - 2 * (bits @ bits[target] % 2))
        each = {"hinge": (1 - margin).relu(), "square": (1 - margin) ** 2 / 2}
        value = each.get(loss, (-margin).exp().log1p()).mean()
        gradients = torch.autograd.grad(value, parameters, retain_graph=True)
        np.testing.assert_allclose(torch.cat([g.ravel() for g in gradients]), expected, atol=1e-13)


@given(st.integers(1, 10), st.integers(1, 40), dtypes, losses, encodings, st.booleans(), seeds)
def test_one_relu_layer(backend, d, width, dtype, loss, encoding, ties, seed):
    check(backend, make_network([d, width, 1], "relu", dtype, seed, ties=ties), loss, encoding)


@settings(max_examples=15)
@given(
    st.integers(10, 14),
    st.integers(1, 300),
    dtypes,
    encodings,
    st.floats(0.3, 4),
    st.booleans(),
    seeds,
)
def test_hinge_sweep(backend, d, width, dtype, encoding, gain, ties, seed):
    net = make_network([d, width, 1], "relu", dtype, seed, gain, ties)
    check(backend, net, "hinge", encoding, single_pass(net, "hinge", encoding))


@given(
    st.integers(1, 8),
    st.lists(st.integers(1, 70), max_size=3),
    activations,
    dtypes,
    losses,
    encodings,
    seeds,
)
def test_any_network(backend, d, hidden, activation, dtype, loss, encoding, seed):
    check(backend, make_network([d, *hidden, 1], activation, dtype, seed), loss, encoding)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=3), dtypes, encodings, seeds)
def test_deep_relu_on_the_kinks(backend, hidden, dtype, encoding, seed):
    check(backend, make_network([6, *hidden, 1], "relu", dtype, seed, ties=True), "hinge", encoding)


@given(st.integers(20, 62), st.integers(0, 13), activations, dtypes, losses, encodings, seeds)
def test_a_shard_of_a_large_cube(backend, d, bits, activation, dtype, loss, encoding, seed):
    bits = bits if activation == "relu" else min(bits, 10)
    net = make_network([d, 9, 1], activation, dtype, seed)
    shards = 2 ** (d - bits)
    shard = int(np.random.default_rng(seed).integers(shards))
    kernels = Kernels(Problem(snapshot(net)[0], loss, encoding), named_device(backend.device))
    expected = single_pass(net, loss, encoding, shard << bits, 2**bits)
    np.testing.assert_allclose(kernels.sweep(shard, shards, None), expected, rtol=TOLERANCE[dtype])


@only(CPUS)
@pytest.mark.parametrize("encoding", ["binary", "sign"])
def test_rows_that_are_summed_whole(backend, encoding):
    """Half of the points lie past the margin, by the few coordinates with large weights."""
    net = make_network([27, 6, 1], gain=0.3)
    net.weights[0][0, [3, 12, 20, 26]], net.weights[1][0, 0] = [2, -2, 1.5, -1.5], 2
    kernels = Kernels(Problem(snapshot(net)[0], "hinge", encoding), named_device(backend.device))
    expected = single_pass(net, "hinge", encoding, 4321 << 14, 2**14)
    np.testing.assert_allclose(kernels.sweep(4321, 2**13, None), expected, rtol=1e-11)
    # The whole cube takes several passes of the sweep, and a shard of it one.
    shards = sum(kernels.sweep(shard, 32, None) for shard in range(32))
    np.testing.assert_allclose(kernels.sweep(0, 1, None), shards, rtol=1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", ["hinge", "square"])
def test_an_origin_that_dwarfs_the_rest_does_not_cancel(backend, dtype, loss):
    net = gradvar.MLP(
        [np.full((1, 11), -2e9, dtype), np.ones((1, 1), dtype)],
        [np.full(1, 1e9, dtype), np.zeros(1, dtype)],
    )
    # Everywhere else the unit is off, so only the output's bias has a gradient.
    result = gradvar.parity_variance(11, net, loss=loss, device=backend.device)
    assert result == pytest.approx((2**11 - 1) / 4**11, rel=1e-12)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "gelu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("z", [-300, -9, -4, -1e-6, 0, 1e-6, 0.3, 9, 300])
def test_activations_keep_their_relative_accuracy(backend, activation, dtype, z):
    # The large second layer blows up the first one's tiny values and slopes.
    weights = [np.zeros((1, 1), dtype), np.full((1, 1), 1e6, dtype)]
    net = gradvar.MLP(weights, [np.full(1, z, dtype), np.zeros(1, dtype)], activation)
    check(backend, net, "square", "sign", single_pass(net, "square", "sign"))


@pytest.mark.parametrize("gains", [(8, 1, 1), (1e20, 1e-20, 1), (1e12, 1e12, 1e-24)])
def test_a_deep_relu_network_at_any_scale(backend, gains):
    net = make_network([7, 20, 20, 1], dtype=np.float32)
    scaled = [np.float32(gain) * matrix for gain, matrix in zip(gains, net.weights, strict=True)]
    check(backend, gradvar.MLP(scaled, net.biases), "hinge", "sign")


def test_many_equal_units_do_not_drift(backend):
    width = 4000 if backend.name == "emulator" else 100_000
    weights = [np.full((width, 10), 0.1, np.float32), np.full((1, width), 0.3, np.float32)]
    net = gradvar.MLP(weights, [np.full(width, 0.1, np.float32), np.zeros(1, np.float32)])
    ones = reference.cube(10).sum(axis=1)
    z, head = float(np.float32(0.1)) * (ones + 1), float(np.float32(0.3))
    norms = 1 + width * (z**2 + head**2 * (ones + 1))
    check(backend, net, "hinge", "binary", (norms[1:].sum() / 4**11, norms.sum() / 4**10))


@only([*CPUS, *GPUS])
@pytest.mark.parametrize("encoding", ["binary", "sign"])
def test_the_fused_and_blocked_routes_agree_on_a_larger_cube(backend, encoding):
    net = gradvar.MLP.random([21, 100, 1], seed=3, dtype="float64")
    kernels = Kernels(Problem(snapshot(net)[0], "hinge", encoding), named_device(backend.device))
    terms = kernels.summands(np.arange(2**21, dtype=np.uint64)[:, None], None)
    check(backend, net, "hinge", encoding, (terms[1:, 0].sum() / 4**21, terms[:, 1].sum() / 4**21))


@only(CPUS)
@pytest.mark.parametrize("widths", [[19, 150, 1], [13, 20, 20, 1]])
def test_bit_identical_for_any_thread_count(backend, widths, monkeypatch):
    net = make_network(widths, dtype=np.float32)
    results = set()
    for threads in ("1", "2", "3", "7"):
        monkeypatch.setenv("GRADVAR_NUM_THREADS", threads)
        result = gradvar.parity_variance(widths[0], net)
        results.add((float(result), result.bound))
    assert len(results) == 1


@pytest.mark.parametrize("widths", [[11, 3, 1], [5, 3, 3, 1]])
def test_overflow_is_refused(backend, widths):
    net = make_network(widths, dtype=np.float32, gain=1e25)
    try:
        result = gradvar.parity_variance(widths[0], net, device=backend.device)
    except OverflowError as error:
        result = error
    if isinstance(result, OverflowError):
        assert "use float64" in str(result)
    else:  # an algorithm that sums in float64 throughout may get the right value instead
        assert result == pytest.approx(single_pass(net, "hinge", "binary")[0], rel=1e-5)
