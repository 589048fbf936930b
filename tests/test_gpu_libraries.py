"""Arrays that live on a real GPU, through both launchers."""

import copy

import numpy as np
import pytest

import gradvar
from backends import GPUS, only
from gradvar.reference import fwht as reference

pytestmark = only(GPUS)

VALUES = np.random.default_rng(0).standard_normal((40, 3, 500)).astype(np.float32)


def check(x, to_host):
    expected = VALUES.astype(np.float64)
    norms, variance = gradvar.squared_norms(x), gradvar.moments(x).variance
    formed = gradvar.per_sample.dense(x, x).materialize()
    np.testing.assert_allclose(to_host(norms), np.square(expected).sum(axis=(1, 2)))
    np.testing.assert_allclose(to_host(variance), expected.var(axis=0, ddof=1))
    np.testing.assert_allclose(to_host(formed), expected.mT @ expected, atol=1e-4)
    sums = to_host(gradvar.fwht(x[:32], 0))
    np.testing.assert_allclose(sums, reference.fwht(VALUES[:32], 0), atol=1e-4)


def test_cupy_on_a_side_stream(backend):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        check(cupy.asarray(2 * VALUES) / 2, lambda array: array.get())


def test_torch_on_a_side_stream(backend):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.from_numpy(2 * VALUES).cuda()
        torch.cuda._sleep(10**8)  # work on any other stream would see x before it is halved
        check(x.div_(2), lambda tensor: tensor.cpu().numpy())


def test_jax(backend):
    jax = pytest.importorskip("jax")
    check(jax.device_put(VALUES, jax.devices("gpu")[0]), np.asarray)


def test_numba(backend):
    check(pytest.importorskip("numba.cuda").to_device(VALUES), lambda array: array.copy_to_host())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("variance", [False, True])
def test_a_monitored_step_waits_for_the_gpu_once(backend, variance):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 9))
    tokens = torch.randint(9, (6, 5))
    expected = gradvar.torch.per_sample_gradients(
        model, lambda y, _: y.square().mean((1, 2)), tokens, None
    )
    on_gpu, tokens = copy.deepcopy(model).cuda(), tokens.cuda()
    with gradvar.torch.Monitor(on_gpu, variance=variance) as monitor:

        def step():
            on_gpu(tokens).square().mean().backward()
            return monitor.step()

        step()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as waits:
                report = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1
    torch.testing.assert_close(
        report.squared_norms.cpu(), gradvar.squared_norms(expected), rtol=1e-4, atol=0
    )
