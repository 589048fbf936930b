"""Arrays that live on a real GPU, through both launchers."""

import copy

import numpy as np
import pytest
from gpu_libraries import CALLS, VALUES, Cupy, Jax, Numba, Torch, check

import gradvar
from backends import GPUS, only

pytestmark = only(GPUS)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *[(Torch, dtype) for dtype in ("float16", "bfloat16", "float32", "float64")],
        *[(Cupy, dtype) for dtype in ("float16", "float32", "float64")],
        *[(Jax, dtype) for dtype in ("float16", "bfloat16", "float32")],
        *[(Numba, dtype) for dtype in ("float32", "float64")],
    ],
)
def test_results_come_back_in_kind_and_inputs_are_left_alone(backend, kind, dtype):
    library = kind()
    x = library.put(VALUES, dtype)
    for name in [*CALLS, "norms"]:
        check(library, name, x)


@pytest.mark.parametrize("kind", [Torch, Cupy, Numba])
def test_views_are_read_in_place(backend, kind):
    library = kind()
    view = library.put(VALUES)[1::2, :, 3:35]
    for name in CALLS:
        check(library, name, view, VALUES[1::2, :, 3:35])


@pytest.mark.parametrize("kind", [Torch, Cupy, Jax, Numba])
def test_integers_and_an_empty_batch(backend, kind):
    library = kind()
    check(library, "variance", library.put(4 * VALUES, "int32"), 4 * VALUES)
    assert gradvar.squared_norms(library.put(VALUES[:0])).shape == (0,)


def test_a_module_on_the_gpu_is_evaluated_there(backend):
    nn = pytest.importorskip("torch").nn
    net = nn.Sequential(nn.Linear(10, 30), nn.ReLU(), nn.Linear(30, 1))
    expected = gradvar.parity_variance(10, net, device="cpu")
    result = gradvar.parity_variance(10, net.cuda())
    assert result.backend == backend.label
    assert result == pytest.approx(expected, rel=1e-5)
    spectrum = Torch().get(gradvar.parity_spectrum(10, net))
    np.testing.assert_allclose(spectrum.mean(), expected, rtol=1e-5)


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


@pytest.mark.parametrize("kind", [Torch, Cupy, Jax])
@pytest.mark.parametrize("rows", [VALUES[:, 0], VALUES[:, 0].T], ids=["wide", "tall"])
def test_influence_stays_in_its_library(backend, kind, rows):
    library = kind()
    for query in (None, rows[:2]):
        found = library.get(gradvar.influence(library.put(rows), query))
        np.testing.assert_allclose(found, gradvar.influence(rows, query), rtol=1e-5, atol=1e-6)
