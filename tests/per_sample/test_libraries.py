"""Arrays of PyTorch and JAX go in as they are, and results come back in kind."""

import pickle

import numpy as np
import pytest

import gradvar
from gradvar import per_sample
from gradvar._backend.arrays import describe

VALUES = np.random.default_rng(0).integers(-8, 9, (6, 4, 3)) / 4  # exact in every dtype


def check(convert, kind):
    x = convert(VALUES)
    built = per_sample.dense(x, x) + per_sample.embedding(np.ones((6, 4), int), x, 3)
    expected = VALUES.mT @ VALUES
    expected[:, 1] += VALUES.sum(axis=1)
    moments = pickle.loads(pickle.dumps(gradvar.moments({"x": x, "w": [built]})))
    for result, wanted in [
        (built.materialize(), expected),
        (built.sum(convert(np.arange(6.0))), expected.T.dot(np.arange(6)).T),
        (gradvar.squared_norms(x), np.square(VALUES).sum(axis=(1, 2))),
        (
            gradvar.dot({"w": built}, {"w": convert(VALUES[0, :3])}),
            (expected * VALUES[0, :3]).sum((1, 2)),
        ),
        (gradvar.gram(built, x[:, :3]), np.tensordot(expected, VALUES[:, :3], [(1, 2)] * 2)),
        (gradvar.weighted_sum([built], convert(np.ones(6)))[0], expected.sum(0)),
        (gradvar.clipped_sum([built], 1e9)[0], expected.sum(0)),
        (built[convert(np.arange(6.0)) > 3].materialize(), expected[4:]),
        (gradvar.sketch(built, 4), gradvar.sketch(expected, 4)),
        (gradvar.influence(x[:, 0]), gradvar.influence(VALUES[:, 0])),
        (gradvar.influence(x[:2, 0], VALUES[0]), gradvar.influence(VALUES[:2, 0], VALUES[0])),
        (gradvar.influence(x[:, 0], x[0]), gradvar.influence(VALUES[:, 0], VALUES[0])),
        (moments.mean["x"], VALUES.mean(axis=0)),
        (moments.variance["w"][0], expected.var(axis=0, ddof=1)),
    ]:
        assert isinstance(result, kind)
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_torch(dtype):
    torch = pytest.importorskip("torch")
    check(lambda a: torch.tensor(a, requires_grad=True).to(getattr(torch, dtype)), torch.Tensor)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_jax(dtype):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        check(lambda a: jax.numpy.asarray(a, dtype), jax.Array)


def test_a_query_may_be_of_another_library_than_its_store():
    query = pytest.importorskip("torch").tensor(VALUES[0], requires_grad=True).bfloat16()
    assert (gradvar.influence(VALUES[1], query) == gradvar.influence(VALUES[1], VALUES[0])).all()


@pytest.mark.filterwarnings("error")
def test_jax_results_are_float64_only_where_the_range_needs_it():
    jax = pytest.importorskip("jax")
    assert np.asarray(gradvar.moments(jax.numpy.array([1e-20, -1e-20])).variance) == pytest.approx(
        2e-40, rel=1e-6, abs=0
    )
    norms = gradvar.squared_norms(jax.numpy.array([[3.0, 4.0]]))
    assert float((jax.numpy.sqrt(norms) * jax.numpy.ones(1))[0]) == 5


def test_nothing_is_copied():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    tensor, array = torch.ones(4, 6)[1:, ::2].T, jax.numpy.ones((4, 6))
    assert describe(tensor, "x").tensor.pointer == tensor.data_ptr()
    assert describe(array, "x").tensor.pointer == array.unsafe_buffer_pointer()
    assert describe(memoryview(VALUES), "x").tensor.pointer == VALUES.ctypes.data


def test_what_cannot_be_read_is_refused():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    with pytest.raises(TypeError, match="make it dense"):
        gradvar.snr(torch.eye(3).to_sparse())
    with pytest.raises(ValueError, match="is on meta"):
        gradvar.snr(torch.empty(3, device="meta"))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(gradvar.snr)(np.ones(3))
