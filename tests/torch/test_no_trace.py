"""A monitor never stops training, and leaves nothing behind."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from gradvar.torch import Monitor
from torch_checks import (
    Model,
    assert_report,
    is_patched,
    is_unhooked,
    looped,
    mlp,
    squared_error,
    train_step,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


@pytest.mark.parametrize("options", [{}, {"variance": True, "fused": True}, {"unit": "batch"}])
def test_a_dropped_monitor_stops_at_once(options):
    model, inputs = mlp(), torch.randn(6, 5)
    gc.collect()
    gc.disable()
    try:
        monitor = Monitor(model, **options)
        for batch in inputs.chunk(2):
            squared_error(model(batch)).mean().backward()
        report, waiting = monitor.step(), model(inputs)
        squared_error(model(inputs)).mean().backward()
        del monitor
        assert is_unhooked(model)
        assert not is_patched()
        waiting.sum().backward()
    finally:
        gc.enable()
    assert report.parameters["0.bias"].snr.count == 6


def test_a_model_that_holds_its_monitor_is_collected():
    model = mlp()
    model.monitor = Monitor(model)
    train_step(model, model.monitor, torch.randn(6, 5))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert not is_patched()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript():
    model, inputs = mlp(), torch.randn(6, 5)
    expected = model(inputs)
    with Monitor(model) as monitor:
        for each in (model, copy.deepcopy(model), nn.Sequential(model)):
            for scripted in (torch.jit.script(each), torch.jit.trace(each, inputs)):
                assert torch.equal(scripted(inputs), expected)
                with pytest.raises(TypeError, match="model is TorchScript"):
                    Monitor(scripted)
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_copies_and_pickles():
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor, Monitor(model):
        stored, twin = pickle.dumps(model), copy.deepcopy(model)
        twin(inputs).sum().backward()
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)
    assert b"gradvar" not in stored
    assert is_unhooked(twin)
    assert not twin._forward_hooks_with_kwargs
    assert not vars(model._forward_hooks)
    assert copy.deepcopy(monitor).history == monitor.history


def test_the_users_own_hooks_are_copied_and_can_be_removed():
    model, inputs = mlp(), torch.randn(6, 5)
    plain, handle = model(inputs), model.register_forward_hook(lambda _, __, y: 2 * y)
    with Monitor(model):
        twin = copy.deepcopy(model)
        handle.remove()
        assert torch.equal(model(inputs), plain)
    assert torch.equal(twin(inputs), 2 * plain)


def on_a_graph(self, adjacency, x):
    return self.a(adjacency @ x)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (mlp, lambda n: [torch.randn(n, 5)]),
        (
            lambda: Model(lambda s, x: s.a(x).squeeze(), a=nn.Linear(5, 1)),
            lambda n: [torch.randn(n, 7, 5)],
        ),
        (
            lambda: Model(lambda s, x: s.a(x)[0], a=nn.LSTM(5, 4)),
            lambda n: [torch.randn(7, n, 5)],
        ),
        (
            lambda: Model(on_a_graph, a=nn.Linear(3, 2)),
            lambda n: [torch.randn(10, 10), torch.randn(n, 10, 3)],
        ),
    ],
)
def test_a_last_batch_of_one(model, batch):
    model, counts = model(), []
    with Monitor(model) as monitor:
        for sizes in ([6], [1], [6], [], [6, 1]):
            for size in sizes:
                model(*batch(size)).square().mean().backward()
            report = monitor.step()
            counts.append(report and report.snr.count)
            assert ("too small" in str(monitor)) == (report is None)
    assert counts == [6, None, 6, None, 7]
    assert (monitor.history["step"], monitor.overflowed) == ([0, 2, 4], 0)


def test_a_last_group_of_one_batch():
    model = mlp()
    with Monitor(model, unit="batch") as monitor:
        for passes in (2, 1):
            for _ in range(passes):
                squared_error(model(torch.randn(6, 5))).mean().backward()
            assert (monitor.step() is None) == (passes == 1)


@pytest.mark.usefixtures("both_sizes")
@pytest.mark.parametrize("options", [{"variance": True}, {}, {"variance": True, "fused": True}])
def test_one_steps_passes_on_four_threads(options):
    model, inputs = nn.Sequential(nn.Linear(5, 130), nn.Linear(130, 130)), torch.randn(16, 2, 5)
    expected, barrier = looped(model, inputs), threading.Barrier(4)
    variances = {name: each.var(0) for name, each in expected.items()}

    def run(batch):
        loss = squared_error(model(batch)).mean() * (len(batch) / 16)
        barrier.wait()
        loss.backward()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with Monitor(model, every=2, **options) as monitor, ThreadPoolExecutor(4) as pool:
            for step in range(20):
                model.zero_grad(set_to_none=step % 2)
                list(pool.map(run, inputs.split([2, 6, 3, 5] if step % 3 else 4)))
                report, _ = monitor.step(), monitor.step()  # which takes the hooks off
                assert report.snr.count == 16
                for name, found in report.parameters.items():
                    assert found.snr.noise == pytest.approx(variances[name].sum().item(), rel=1e-4)
                    assert not options or found.variance.allclose(variances[name], 1e-3, 1e-9)
                    gradient = model.get_parameter(name).grad.double()
                    assert gradient.allclose(expected[name].mean(0), atol=1e-6)
    finally:
        sys.setswitchinterval(interval)
