"""One parity's signal, and its sampled gradient."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradvar
from arrays import seeds
from backends import CPUS, only
from gradvar._backend.devices import named_device
from gradvar.parity import _signal
from gradvar.parity._network import snapshot
from gradvar.parity._problem import Kernels, Problem, Subcubes
from gradvar.reference import parity as reference
from networks import TOLERANCE, activations, dtypes, encodings, losses, make_network, parts


def signal_by_definition(net, bits, loss, encoding):
    points = reference.cube(net.weights[0].shape[1])
    output, gradients = reference.output_gradients(*parts(net), points, encoding)
    labels = 1.0 - 2 * (points[:, bits].sum(axis=1) % 2)
    one, other = (reference.loss_slope(loss, output, y) @ gradients for y in (labels, -labels))
    return np.square((one - other) / len(points)).sum() / 4, np.square(gradients).sum(1).mean()


@given(
    st.integers(1, 8),
    st.lists(st.integers(1, 9), max_size=2),
    activations,
    dtypes,
    losses,
    encodings,
    seeds,
)
def test_exact(backend, d, hidden, activation, dtype, loss, encoding, seed):
    net = make_network([d, *hidden, 1], activation, dtype, seed)
    bits = [i for i in range(d) if seed >> i & 1]
    expected, norm = signal_by_definition(net, bits, loss, encoding)
    got = gradvar.parity_signal(d, bits, net, loss=loss, encoding=encoding, device=backend.device)
    assert got**0.5 == pytest.approx(expected**0.5, abs=TOLERANCE[dtype] * norm**0.5)
    assert (got.method, got.backend) == ("exact", backend.label)
    assert got.stderr <= (1e-26 * norm if expected < 1e-24 * norm else 0)


@pytest.mark.parametrize(("method", "samples"), [("exact", None), ("sampled", 2**14)])
def test_a_signal_below_the_rounding_of_float32(backend, method, samples):
    options = {"loss": "square", "method": method, "samples": samples, "device": backend.device}
    net = make_network([9, 8, 1], "tanh", np.float32, gain=0.1)
    expected, norm = signal_by_definition(net, list(range(8)), "square", "binary")
    got = gradvar.parity_signal(9, range(8), net, **options)
    assert expected < 1e-18 * norm
    assert got == pytest.approx(expected, abs=max(4 * got.stderr, 1e-4 * expected))
    assert got.stderr < 0.05 * expected


def test_a_signal_below_the_rounding_of_float64():
    """It falls as the 16th power of the gain, to about 1e-60."""
    got = gradvar.parity_signal(9, range(8), make_network([9, 8, 1], "tanh", gain=1e-4))
    assert 0 < got < got.stderr < 1e-29


def test_a_signal_in_points_that_are_not_drawn():
    """The one unit is active only where the first 16 bits are all set."""
    first = np.repeat([1.0, 0], [16, 2])[None]
    net = gradvar.MLP([first, np.ones((1, 1))], [np.array([-15.5]), np.zeros(1)], "relu")
    exact = gradvar.parity_signal(18, [0, 1], net, loss="square")
    blind = gradvar.parity_signal(18, [0, 1], net, loss="square", method="sampled", samples=1024)
    assert (blind, blind.stderr, exact > 0) == (0, np.inf, True)
    with pytest.warns(RuntimeWarning, match="raise samples"):
        degree = gradvar.parity_variance(
            18, net, loss="square", degree=2, method="sampled", samples=1024
        )
    assert degree.relative_error == np.inf
    patient = gradvar.parity_signal(18, [0, 1], net, loss="square", method="sampled")
    assert abs(patient - exact) < 4 * patient.stderr < exact


@given(
    st.sampled_from([9, 64, 70, 260]),
    st.sampled_from([[3], [20], [70], [5, 4]]),
    st.integers(0, 8),
    st.booleans(),
    dtypes,
    losses,
    encodings,
    seeds,
)
def test_sums_over_subcubes(backend, d, hidden, bits, labelled, dtype, loss, encoding, seed):
    rng, net = np.random.default_rng(seed), make_network([d, *hidden, 1], "relu", dtype, seed)
    count = max(1, 2 ** int(rng.integers(8)) >> bits // 2) if d < 100 and bits < 6 else 1
    listed = rng.integers(2, size=(2, count, 1, d))
    free = np.array([rng.choice(d, bits, replace=False) for _ in listed])
    coefficients = rng.choice([-1.0, 1.0] if labelled else [-2.0, 0.3], (2, count, 2**bits))
    padded = np.pad(listed[:, :, 0], [(0, 0), (0, 0), (0, -d % 64)])
    packed = np.packbits(padded, axis=-1, bitorder="little").view(np.uint64)
    kernels = Kernels(Problem(snapshot(net)[0], loss, encoding), named_device(backend.device))
    got = kernels.gradient([Subcubes(packed, free, coefficients)], labelled)
    for total, points, own, each in zip(
        got, listed.repeat(2**bits, 2), free, coefficients, strict=True
    ):
        points[:, :, own] = reference.cube(bits)
        output, gradients = reference.output_gradients(*parts(net), points.reshape(-1, d), encoding)
        b = (reference.loss_slope(loss, output, 1.0) - reference.loss_slope(loss, output, -1.0)) / 2
        weights = reference.loss_slope(loss, output, each.ravel()) if labelled else b * each.ravel()
        flat = np.concatenate([part.ravel() for part in kernels.by_parameter(total)])
        size = (1 + abs(weights)) @ np.linalg.norm(gradients, axis=1)
        np.testing.assert_allclose(flat, weights @ gradients, atol=TOLERANCE[dtype] * size / 10)


@only(CPUS[:1])
def test_many_parts_add_up_alike_on_any_number_of_threads(backend, monkeypatch):
    net, results = make_network([16, 30, 1], dtype=np.float32), []
    for threads in ("1", "3"):
        monkeypatch.setenv("GRADVAR_NUM_THREADS", threads)
        results.append(gradvar.parity_signal(16, [1, 9], net, loss="logistic"))
    assert results[0] == results[1]
    assert results[0] == pytest.approx(
        signal_by_definition(net, [1, 9], "logistic", "binary")[0], 1e-5
    )


def trials(d, bits, net, samples, count=600):
    results = [
        gradvar.parity_signal(
            d, bits, net, method="sampled", samples=samples, seed=seed, encoding="sign"
        )
        for seed in range(count)
    ]
    return np.array(results), np.array([result.stderr for result in results])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "bits", "samples", "sketch"),
    [
        (14, [2], 1024, None),
        (14, [1, 5, 9], 1500, None),
        (14, [1, 5, 9], 2**15, None),
        (14, [1, 5, 9], 2**13, 256),
        (14, [1, 5, 9], None, None),
        (14, list(range(10)), 2**14, None),
        (50, [3, 17, 40], 2**13, None),
    ],
)
def test_the_error_is_calibrated(d, bits, samples, sketch, monkeypatch):
    net = gradvar.MLP.random([d, 24, 1], seed=1)
    options = {"samples": 2**23} if d > 30 else {}  # one far longer run stands in for the truth
    truth = gradvar.parity_signal(d, bits, net, seed=999, encoding="sign", **options)
    monkeypatch.setattr(_signal, "_SKETCH", sketch or _signal._SKETCH)
    values, errors = trials(d, bits, net, samples)
    covered = np.mean(abs(values - truth) <= 1.96 * errors)
    ratio = np.sqrt(np.mean(errors**2)) / values.std()
    print(f"d={d} k={len(bits)} n={samples}: covered {covered:.0%}, stderr over spread {ratio:.2f}")
    assert covered >= 0.9
    assert 0.8 < ratio < 1.25
    assert abs(values.mean() - truth) < 3.5 * np.hypot(
        values.std() / len(values) ** 0.5, truth.stderr
    )
    assert samples or (errors <= 0.05 * values).all()


def test_the_default_resolves_three_of_fifty_bits():
    signal = gradvar.parity_signal(50, [3, 17, 40], gradvar.MLP.random([50, 256, 1]))
    assert (signal.method, signal.stderr <= 0.05 * signal) == ("sampled", True)
    assert pickle.loads(pickle.dumps(signal)).stderr == signal.stderr


@pytest.mark.parametrize("bits", [[], [2, 7], list(range(10))])
def test_the_sampled_gradient_converges(backend, bits):
    """The network reads the last 10 of 70 inputs, so the gradient of those is known."""
    small = make_network([10, 6, 1])
    wide = gradvar.MLP(
        [np.pad(small.weights[0], [(0, 0), (60, 0)]), small.weights[1]], small.biases
    )
    expected = reference.target_gradients(*parts(small), "hinge", "binary")[
        sum(1 << i for i in bits)
    ]
    samples = 5000 if backend.name == "emulator" else 300_000
    first, *rest = gradvar.parity_gradient(
        70, [60 + i for i in bits], wide, samples=samples, device=backend.device
    )
    got = np.concatenate([part.ravel() for part in (first[:, 60:], *rest)])
    size = reference.terms(*parts(small), "hinge", "binary", reference.cube(10))[:, 1].mean()
    assert np.square(got - expected).sum() < 5 * size / samples


def test_the_seed_decides_the_points():
    net = make_network([40, 5, 1])
    one, again, other = (
        gradvar.parity_gradient(40, [1], net, samples=9, seed=s)[0] for s in (1, 1, 2)
    )
    assert (one == again).all()
    assert (one != other).any()


@pytest.mark.parametrize(
    ("d", "bits", "options", "error", "message"),
    [
        (5, [1, 1], {}, ValueError, "coordinate 1 twice"),
        (5, [5], {}, ValueError, r"bits\[0\].*at most 4"),
        (5, 3, {}, TypeError, "list of coordinates"),
        (50, [1], {"method": "exact"}, ValueError, "limit of an exact gradient.*method='sampled'"),
        (50, [1], {"samples": 10}, ValueError, "samples must be at least 1024"),
        (5, [1], {"method": "exact", "samples": 2000}, ValueError, "drop one"),
        (5, [1], {"method": "fast"}, ValueError, "method"),
        (5, [1], {"loss": max}, ValueError, "a function as loss needs a torch.nn.Module"),
        (5, [1], {"encoding": "tokens"}, ValueError, "'tokens' needs a torch.nn.Module"),
    ],
)
def test_bad_requests(d, bits, options, error, message):
    with pytest.raises(error, match=message):
        gradvar.parity_signal(d, bits, **options)
