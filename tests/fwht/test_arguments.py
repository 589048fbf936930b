"""What `fwht` takes from each library, and what it refuses."""

import array

import numpy as np
import pytest

import gradvar
from backends import only
from gradvar.reference import fwht as reference

SUMS = [10, -2, -4, 0]


def test_lists_and_integers_become_float64():
    for x in ([1, 2, 3, 4], np.arange(1, 5, dtype=np.uint8)):
        result = gradvar.fwht(x, norm=None)
        assert (result.dtype, result.tolist()) == (np.float64, SUMS)


def test_buffers_can_be_written():
    x = array.array("f", [1, 2, 3, 4])
    assert gradvar.fwht(x, out=x).tolist() == SUMS


def test_many_axes():
    x = np.random.default_rng(0).integers(9, size=(2,) * 12).astype(float)
    np.testing.assert_array_equal(gradvar.fwht(x, 5), reference.fwht(x, 5))
    with pytest.raises(ValueError, match=r"more than 8 axes.*reshape"):
        gradvar.fwht(x.T)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_torch(dtype):
    torch = pytest.importorskip("torch")
    x = torch.tensor([1, 2, 3, 4], dtype=getattr(torch, dtype))
    result = gradvar.fwht(x)
    assert (result.dtype, result.tolist()) == (x.dtype, SUMS)
    assert gradvar.fwht(x, out=x) is x
    assert x.tolist() == SUMS


def test_autograd_is_not_misled():
    torch = pytest.importorskip("torch")
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    with pytest.raises(ValueError, match="out requires grad"):
        gradvar.fwht(x, out=weight)
    loss = weight @ x
    gradvar.fwht(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_jax(dtype):
    jax = pytest.importorskip("jax")
    x = jax.numpy.array([1, 2, 3, 4], dtype)
    result = gradvar.fwht(x)
    assert isinstance(result, jax.Array)
    assert (result.dtype, result.tolist()) == (x.dtype, SUMS)
    with pytest.raises(TypeError, match="out is a JAX array"):
        gradvar.fwht(x, out=x)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones(12), {}, ValueError, "length 12 along axis 0.*power of two"),
        (np.ones((4, 0)), {}, ValueError, "length 0 along axis 1"),
        (np.broadcast_to(1.0, 2**40), {}, ValueError, r"up to 2\^30"),
        (np.broadcast_to(1.0, (2**20, 2**30)), {}, MemoryError, "would need"),
        (3.0, {}, ValueError, "at least one axis"),
        (np.ones(4, complex), {}, TypeError, "x has dtype complex128"),
        (np.ones(4), {"axis": 1}, ValueError, "axis must be at most 0"),
        (np.ones(4), {"axis": -2}, ValueError, "axis must be at least -1"),
        (np.ones(4), {"axis": 0.0}, TypeError, "axis must be an integer"),
        (np.ones(4), {"norm": "unit"}, ValueError, "norm must be one of"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=message):
        gradvar.fwht(x, **options)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros(8), ValueError, r"out has shape \(8,\)"),
        (np.zeros(4, np.float32), TypeError, "out has dtype float32.*float64"),
        (np.zeros(4, np.dtype(float).newbyteorder()), ValueError, "byte-swapped"),
        (np.frombuffer(bytes(32)), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(4), strides=(0,)), ValueError, "share memory"),
        ([0.0] * 4, TypeError, "not a list"),
    ],
)
def test_a_bad_out_is_left_alone(out, error, message):
    with pytest.raises(error, match=message):
        gradvar.fwht(np.ones(4), out=out)
    assert not np.any(out)


@only(["emulator"])
def test_out_on_another_device(backend):
    with pytest.raises(ValueError, match="x and out are on cuda:0 and cpu"):
        gradvar.fwht(backend.put(np.ones(4)), out=np.ones(4))
