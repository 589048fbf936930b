"""Gradients that are so alike that their noise is no difference of PyTorch's totals."""

import math
import pickle

import pytest
import torch
from torch import nn

import gradvar
from bench.as_gpu import tensors_on
from gradvar.torch import Monitor
from torch_checks import Model


def step(model, monitor, inputs, dtype=None, passes=1):
    for batch in inputs.chunk(passes):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            outputs = model(batch)
        (outputs.float().flatten(1).sum(1).mean() / passes).backward()
    return monitor.step()


def truth_of(inputs, dtype=None):
    """For a dense layer, each of whose rows has the gradient that its inputs add up to."""
    rounded = inputs.to(dtype or torch.float32).double()
    return gradvar.snr(rounded.flatten(1, -2).sum(1) if inputs.ndim > 2 else rounded)


def assert_unresolved(snr, truth):
    low, high = snr.interval()
    assert 0 < low <= truth <= high
    assert (snr.resolved, snr.stderr) == (False, math.inf)


@pytest.mark.parametrize(
    ("dtype", "spread"), [(torch.bfloat16, 0.015), (torch.float16, 0.015), (None, 1e-4)]
)
@pytest.mark.parametrize("positions", [(), (16,)])
@pytest.mark.parametrize(("passes", "fused"), [(1, False), (1, True), (32, False)])
def test_unresolved_once_and_then_right(dtype, spread, positions, passes, fused):
    model, inputs = nn.Linear(256, 160, bias=False), 1 + spread * torch.randn(32, *positions, 256)
    truth = truth_of(inputs, dtype)
    with Monitor(model, fused=fused) as monitor:
        first = step(model, monitor, inputs, dtype, passes)
        assert "rounding" in str(monitor)
        second = step(model, monitor, inputs, dtype, passes)
    assert_unresolved(first.snr, truth)
    assert_unresolved(pickle.loads(pickle.dumps(first)).parameters["weight"].snr, truth)
    assert [math.isnan(first.to_dict()[name]) for name in ("snr", "noise", "signal")] == [1, 1, 0]
    assert "lost to rounding" in str(first)
    assert second.snr.resolved
    assert (second.snr, monitor.noise_scale) == pytest.approx((truth, 1 / truth), rel=2e-3)
    assert monitor.history["step"] == [1]
    with pytest.raises(AttributeError, match="variance=True"):
        _ = second.parameters["weight"].variance


def test_float32_products_at_a_lower_precision():
    model, inputs = nn.Linear(256, 160, bias=False), 1 + 0.05 * torch.randn(32, 256)
    products = torch.backends.mkldnn.matmul  # as set_float32_matmul_precision("medium") sets it
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        with Monitor(model) as monitor:
            first, second = (step(model, monitor, inputs).snr for _ in range(2))
    finally:
        products.fp32_precision = before
    assert_unresolved(first, truth_of(inputs))
    assert second == pytest.approx(truth_of(inputs), rel=1e-4)


def test_one_parameter_among_others_and_only_while_it_is_alike():
    layers = {name: nn.Linear(100, 50, bias=False) for name in "ab"}
    model = Model(lambda s, x: s.a(x[:, :100]) + s.b(x[:, 100:]), **layers)
    noise = torch.randn(64, 200)
    alike = torch.cat([1 + 1e-4 * noise[:, :100], noise[:, 100:]], 1)
    truth = truth_of(alike[:, :100])
    with Monitor(model) as monitor:
        reports = [step(model, monitor, each) for each in (alike, alike, noise, alike)]
    for report in reports[::3]:
        assert_unresolved(report.parameters["a.weight"].snr, truth)
        assert report.snr == pytest.approx(truth_of(alike), rel=1e-4)
        assert report.snr.resolved
    assert reports[1].parameters["a.weight"].snr == pytest.approx(truth, rel=1e-4)
    assert len(monitor.history["step"]) == 4


@pytest.mark.usefixtures("both_sizes")
def test_identical_gradients():
    model, inputs = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 3)), torch.randn(6, 5)
    with Monitor(model) as monitor:
        first, second = (step(model, monitor, inputs).parameters for _ in range(2))
    assert (first["1.bias"].snr.resolved, first["1.bias"].snr.interval()[1]) == (False, math.inf)
    assert (second["1.bias"].snr, second["0.bias"].snr.noise) == (math.inf, 0)
    assert second["1.weight"].snr == pytest.approx(first["1.weight"].snr)


def unrolled(self, x):
    return sum(self.a(row).float() for row in x.unbind(1))


@pytest.mark.parametrize(
    ("make", "shape", "value", "dtype"),
    [
        (lambda: nn.Embedding(100, 64), (128, 512), 0, None),
        (lambda: nn.Embedding(100, 64).bfloat16(), (64, 64), 0, None),
        (lambda: nn.Conv2d(24, 24, 3, bias=False), (128, 24, 32, 32), 1.1, None),
        (lambda: Model(unrolled, a=nn.Linear(80, 64, False)), (64, 100, 80), 1.1, torch.bfloat16),
    ],
)
def test_long_sums_of_like_numbers(make, shape, value, dtype):
    model, inputs = make(), torch.full(shape, value)
    weights = 0.37 + 0.0037 * torch.randn(len(inputs))
    with Monitor(model) as monitor:
        found = []
        for _ in range(2):
            with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                outputs = model(inputs)
            (outputs.float().flatten(1).sum(1) * weights).mean().backward()
            found.append(monitor.step().snr)
    truth = gradvar.snr((weights / len(inputs)).to(dtype or outputs.dtype))
    assert found[0].interval()[0] < truth < found[0].interval()[1]
    assert found[1] == pytest.approx(truth, rel=2e-3)


def test_an_interval_is_as_wide_as_rounding_may_have_made_it():
    model, inputs = nn.Linear(128, 64, bias=False), 1 + 0.3 * torch.randn(4096, 128)
    with Monitor(model) as monitor:
        rounded, plain = (step(model, monitor, inputs, each).snr for each in (torch.bfloat16, None))
    assert rounded.resolved
    assert rounded.interval()[0] < 0.9 * plain.interval()[0] < plain < rounded.interval()[1]


@pytest.mark.parametrize("variance", [False, True])
def test_whole_batches_come_rounded(variance):
    model, inputs = nn.Linear(128, 64, bias=False), 1 + 0.01 * torch.randn(2048, 128)
    with Monitor(model, unit="batch", variance=variance) as monitor:
        narrow = [step(model, monitor, inputs, torch.bfloat16, 32).snr for _ in range(2)]
        wide = [step(model, monitor, inputs, None, 32).snr for _ in range(2)][-1]
    for snr in narrow:
        assert_unresolved(snr, 1e4)
    assert wide.resolved
    assert wide == pytest.approx(1e4, rel=0.1)


@pytest.mark.parametrize("positions", [(), (64,)])
def test_tf32(emulator, positions):
    """The emulator's kernels round as a card's do. PyTorch's own product here does not."""
    model, inputs = nn.Linear(80, 64, bias=False), 1 + 0.1 * torch.randn(16, *positions, 80)
    with tensors_on(emulator, True), Monitor(model) as monitor:
        first, second = (step(model, monitor, inputs).snr for _ in range(2))
    assert_unresolved(first, truth_of(inputs))
    assert second == pytest.approx(truth_of(inputs), rel=1e-2)
