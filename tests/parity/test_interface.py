"""The arguments and the result of parity_variance and MLP."""

import copy
import json
import math
import pickle

import numpy as np
import pytest

import gradvar
from gradvar._backend import runtimes
from gradvar.parity import _exact, _problem
from gradvar.parity._problem import Shape
from networks import make_network


def test_the_result_is_a_float_that_carries_its_details():
    result = gradvar.parity_variance(np.int16(8), seed=np.uint8(2))
    assert isinstance(result, float)
    assert 0 < result <= result.bound
    assert (result.log2, result.log2_bound) == (math.log2(result), math.log2(result.bound))
    assert json.loads(json.dumps(result)) == result == float(str(result))
    for clone in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert (clone, vars(clone)) == (result, vars(result))
    for name in ("bound", "log2", "method", "relative_error", "backend"):
        assert f"{name}={getattr(result, name)!r}" in repr(result)


def test_the_default_network_is_the_papers():
    net = gradvar.MLP.random([12, 120, 1], seed=5)
    assert [w.shape for w in net.weights] == [(120, 12), (1, 120)]
    assert all(array.dtype == np.float32 for array in net.weights + net.biases)
    assert not any(bias.any() for bias in net.biases)
    assert net.weights[0].var() == pytest.approx(1 / 12, rel=0.1)
    assert gradvar.parity_variance(12, net) == gradvar.parity_variance(12, seed=5, device="cpu")


def test_auto_is_exact_up_to_30_bits_of_the_default_network():
    assert _exact.log2_work(Shape((30, 300, 1), "relu", "hinge"), False) <= _exact.AUTO_WORK
    assert gradvar.parity_variance(31, samples=100).method == "sampled"


def test_shards_add_up(monkeypatch):
    whole = gradvar.parity_variance(16, device="cpu")
    monkeypatch.setattr(_problem, "_CPU_SHARD_WORK", 19)
    split = gradvar.parity_variance(16, device="cpu")
    assert (split, split.bound) == pytest.approx((whole, whole.bound), rel=1e-7)


def test_parameters_in_any_form():
    torch = pytest.importorskip("torch")
    net = make_network([5, 4, 1], ties=True)  # exact in every dtype
    expected = gradvar.parity_variance(5, net)

    def misaligned(array):
        return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)

    forms = [
        np.ndarray.tolist,
        np.asfortranarray,
        memoryview,
        misaligned,
        lambda array: array.astype(">f8"),
        lambda array: array.astype(np.float16),
        lambda array: array[::-1].copy()[::-1],
        lambda array: torch.tensor(array, requires_grad=True),
        lambda array: torch.tensor(array).bfloat16(),
    ]
    for form in forms:
        converted = gradvar.MLP(map(form, net.weights), map(form, net.biases))
        assert gradvar.parity_variance(5, converted) == expected
    assert gradvar.parity_variance(1, gradvar.MLP([[[2]]], [[0]]), loss="square") == 0.5


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"d": 0}, ValueError, "d must be at least 1"),
        ({"d": -3}, ValueError, "d must be at least 1"),
        ({"d": 2.5}, TypeError, "d must be an integer"),
        ({"d": True}, TypeError, "d must be an integer"),
        ({"d": np.True_}, TypeError, "d must be an integer"),
        ({"d": "8"}, TypeError, "d must be an integer"),
        ({"d": 46, "method": "exact"}, ValueError, "d=45 .* method='sampled'"),
        ({"d": 51, "method": "exact", "loss": "square"}, ValueError, "d=50 .* method='sampled'"),
        ({"d": 10**9, "method": "exact"}, ValueError, "method='sampled'"),
        ({"d": 10**6}, ValueError, "past the limit .* narrower"),
        ({"loss": "mse"}, ValueError, "loss must be one of 'hinge', 'square', 'logistic'"),
        ({"encoding": None}, ValueError, "encoding must be one of"),
        ({"method": "fast"}, ValueError, "method must be one of"),
        ({"samples": 1}, ValueError, "samples must be at least 2"),
        ({"samples": 10, "method": "exact"}, ValueError, "samples has no use"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"progress": "yes"}, TypeError, "progress must be"),
        ({"net": [1]}, TypeError, "net must be"),
        ({"net": make_network([4, 2, 1])}, ValueError, "d is 5, but net takes 4"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        gradvar.parity_variance(**{"d": 5, **arguments})


@pytest.mark.parametrize(
    ("weights", "biases", "message"),
    [
        ([], [], "at least one layer"),
        ([[[1, 2]]], [], "one of each per layer"),
        ([[1, 2]], [[0]], r"weights\[0\] must be a matrix"),
        ([[[1], [2]], [[1, 2, 3]]], [[0, 0], [0]], r"weights\[1\] has shape \(1, 3\)"),
        ([[[1, 2]]], [[0, 0]], r"biases\[0\] must have shape \(1,\)"),
        ([[[1], [2]]], [[0, 0]], "one output, not 2"),
        ([[[1, np.nan]]], [[0]], r"weights\[0\] holds NaN"),
        ([[[1, 2]]], [[np.inf]], r"biases\[0\] holds NaN or infinity"),
        ([[[1, 2], [3]]], [[0]], r"weights\[0\] is not a rectangular"),
        ([[[1j]]], [[0]], r"weights\[0\] has dtype complex128"),
        ([[[1]]] * 129, [[0]] * 129, "1 to 128 layers"),
    ],
)
def test_bad_networks(weights, biases, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gradvar.MLP(weights, biases)


def test_a_network_is_checked_again_when_it_is_used():
    net = make_network([3, 2, 1])
    net.weights[1][0, 0] = np.nan
    with pytest.raises(ValueError, match=r"weights\[1\] holds NaN"):
        gradvar.parity_variance(3, net)


@pytest.mark.parametrize("name", ["GRADVAR_ISA", "GRADVAR_NUM_THREADS", "GRADVAR_LAUNCHER"])
def test_bad_settings(name, monkeypatch):
    monkeypatch.setenv(name, "many")
    with pytest.raises(ValueError, match=f"{name}.*'many'"):
        gradvar.parity_variance(12, device="cuda" if name == "GRADVAR_LAUNCHER" else "cpu")


def test_cuda_without_a_gpu_says_what_is_missing():
    if not all(map(runtimes.obstacle, runtimes.RUNTIMES.values())):
        pytest.skip("this machine has a GPU")
    with pytest.raises(
        RuntimeError, match=r"native launcher: .*(driver|nvcc|GPU|device).*cupy.*'cpu'"
    ):
        gradvar.parity_variance(5, device="cuda")
