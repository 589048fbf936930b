"""The monitor in training loops."""

import copy
import gc
import json
import math
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradvar
from gradvar.torch import Monitor
from torch_checks import (
    Model,
    assert_report,
    column,
    is_patched,
    is_unhooked,
    looped,
    mlp,
    smoothed,
    squared_error,
    train_step,
)

pytestmark = pytest.mark.usefixtures("both_sizes")
both_modes = pytest.mark.parametrize("variance", [False, True])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batches", [[(1, 3)], [(1,), (3,)]])
def test_gradients_1_and_3(reduction, batches):
    model = nn.Linear(1, 1)
    with Monitor(model, reduction=reduction, variance=True, parameters=["weight"]) as monitor:
        for batch in batches:
            (getattr(model(column(*batch)), reduction)() / len(batches)).backward()
        report = monitor.step(loss_scale=1 / len(batches))
    weight = report.parameters["weight"]
    assert (report.squared_norms.tolist(), weight.mean.item(), weight.variance.item()) == (
        [1, 9],
        2,
        2,
    )


def test_a_weight_applied_twice_and_a_padding_row():
    twice = Model(lambda s, x: s.a(s.a(x)), a=nn.Linear(1, 1, bias=False))
    nn.init.constant_(twice.a.weight, 2)
    table = nn.Embedding(3, 1, padding_idx=0)
    for model, inputs, norms in [
        (twice, column(1, 3), [16, 144]),
        (table, torch.tensor([[0, 1, 1], [2, 0, 0]]), [4, 1]),
    ]:
        with Monitor(model, reduction="sum") as monitor:
            model(inputs).sum().backward()
            assert monitor.step().squared_norms.tolist() == norms


@both_modes
def test_accumulation_of_unequal_batches_with_a_layer_that_some_skip(variance):
    model = Model(lambda s, x: s.b(s.a(x)) if x[0, 0] > 0 else s.a(x), a=mlp(), b=nn.Linear(2, 2))
    inputs = torch.randn(9, 5)
    inputs[:, 0] = torch.tensor([1, 1, -1, -1, -1, -1, 1, 1, 1])
    with Monitor(model, variance=variance) as monitor:
        for batch in inputs.split([2, 4, 3]):
            (squared_error(model(batch)).mean() / 3).backward()
        assert_report(monitor.step(loss_scale=1 / 3), looped(model, inputs), variance)


@both_modes
@pytest.mark.filterwarnings("ignore:1.weight took the slow route")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_scaler(variance, dtype):
    model, inputs = nn.Sequential(mlp(), nn.PReLU()), torch.randn(12, 5)
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", init_scale=1024),
        torch.optim.SGD(model.parameters(), 0),
    )
    with Monitor(model, variance=variance, scaler=scaler) as monitor:
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = squared_error(model(inputs).float()).mean()
            scaler.scale(loss * factor).backward()
            report = monitor.step()
            scaler.step(optimizer)
            scaler.update()
            if factor == 1:
                assert_report(report, looped(model, inputs), variance, tolerance=3e-2)
            else:
                assert report is None
    assert (monitor.overflowed, scaler.get_scale()) == (1, 512)


def test_variances_at_a_large_mean():
    model = nn.Linear(1, 1, bias=False)
    with Monitor(model, variance=True) as exact:
        model(column(10000, 10001, 10002)).mean().backward()
        assert exact.step().parameters["weight"].variance.item() == pytest.approx(1, rel=1e-6)


@pytest.mark.filterwarnings("ignore:2.weight took the slow route")
def test_dropout_sees_the_same_random_numbers():
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.PReLU(), nn.Linear(8, 2))
    inputs, twin = torch.randn(6, 5), copy.deepcopy(model)
    with Monitor(model) as monitor:
        torch.manual_seed(2)
        train_step(model, monitor, inputs)
        after = torch.rand(3)
    torch.manual_seed(2)
    squared_error(twin(inputs)).mean().backward()
    assert torch.equal(after, torch.rand(3))
    assert all(
        torch.equal(p.grad, q.grad)
        for p, q in zip(model.parameters(), twin.parameters(), strict=True)
    )


def test_every_and_close():
    model, inputs = mlp(), torch.randn(6, 5)
    gc.collect()  # the monitors that other tests have left open
    with Monitor(model, every=3, parameters=lambda name: "bias" in name) as monitor:
        for step in range(7):
            assert is_patched() == (step % 3 == 0)
            assert step % 3 == 0 or not any(p._backward_hooks for p in model.parameters())
            report = train_step(model, monitor, inputs)
            assert (report and list(report.parameters)) == (
                None if step % 3 else ["0.bias", "2.bias"]
            )
    assert is_unhooked(model)
    assert not is_patched()
    with pytest.raises(RuntimeError, match="closed"):
        monitor.step()


def test_passes_without_a_backward_leave_nothing_behind():
    model, inputs = mlp(), torch.randn(6, 5)
    gc.collect()
    gc.disable()
    try:
        with Monitor(model) as monitor:
            for grad_mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
                with grad_mode():
                    batch = torch.randn(7, 5)
                    memory = weakref.ref(batch.untyped_storage())
                    model(batch)
                del batch
                assert memory() is None
            asked = inputs.clone().requires_grad_()
            outputs = model(asked)
            torch.autograd.grad(outputs.sum(), asked, retain_graph=True)
            squared_error(outputs).mean().backward()
            assert_report(monitor.step(), looped(model, inputs), False)
    finally:
        gc.enable()


def test_a_layer_that_starts_at_zero_does_not_mislead_later_steps():
    model = Model(
        lambda s, x: s.b(s.a(x.transpose(0, 1))).transpose(0, 1),
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 4),
    )
    inputs = torch.randn(4, 4, 4)
    with Monitor(model) as monitor:
        for fill in (nn.init.zeros_, nn.init.normal_):
            fill(model.b.weight)
            assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def backward_twice(model, x):
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    return loss


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            lambda model, x: model(x).sum() + 1e-3 * model[2].weight.square().sum(),
            r"for 2\.weight: .*weight penalty",
        ),
        (lambda model, x: model(x).sum() + model(x[:2]).sum(), "parts over 2 and 6 samples"),
        (backward_twice, r"call backward\(\) once"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused_by_name(loss, message):
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor:
        loss(model, inputs).backward()
        with pytest.raises(RuntimeError, match=message):
            monitor.step()
        assert_report(train_step(model, monitor, inputs), looped(model, inputs), False)


def test_a_use_outside_the_model_under_autocast():
    def losses(model, x):
        outside = nn.functional.linear(x, model[0].weight)
        return squared_error(model(x).float()) + squared_error(outside.float())

    model, inputs = mlp(), torch.randn(6, 5)
    expected = looped(Model(lambda s, x: losses(s.net, x), net=model), inputs, lambda each: each)
    with Monitor(model) as monitor:
        with torch.autocast("cpu"):  # whose cache makes both uses share one cast of the weight
            loss = losses(model, inputs).mean()
        loss.backward()
        assert_report(monitor.step(), {n[4:]: g for n, g in expected.items()}, False, 3e-2)


def test_classes_are_never_counted_as_samples():
    model = Model(lambda s, x: s.a(x.mean(0)), a=nn.Linear(5, 4))  # (time, 4, 5) to (4, 4)
    inputs, others = torch.randn(3, 4, 5), torch.randn(4, 3, 5)  # where the classes fit axis 0
    with Monitor(model, batch_axis=1) as monitor:
        assert_report(train_step(model, monitor, inputs), looped(model, inputs, axis=1), False)
    with Monitor(model) as monitor:
        assert_report(train_step(model, monitor, others), looped(model, others, axis=1), False)
    refusal = pytest.raises(RuntimeError, match=r"an entry per sample.*samples=")
    with Monitor(model, batch_axis=0) as monitor, refusal:
        train_step(model, monitor, others)


def test_what_comes_before_the_model_is_not_its_concern():
    model, inputs = mlp(), nn.BatchNorm1d(5)(torch.randn(6, 5))
    expected = looped(model, inputs.detach())
    with Monitor(model) as monitor:
        assert_report(train_step(model, monitor, inputs), expected, False)


def test_a_checkpoint_around_the_whole_model():
    model, inputs = mlp(), torch.randn(6, 5)
    with Monitor(model) as monitor:
        for _ in range(2):
            squared_error(checkpoint(model, inputs, use_reentrant=False)).mean().backward()
            assert_report(monitor.step(), looped(model, inputs), False)


def test_a_use_that_a_reentrant_checkpoint_hides_is_refused():
    def forward(self, x):
        shown, hidden = self.b, [self.a]
        return checkpoint(lambda h: shown(hidden[0](h)), self.a(x), use_reentrant=True)

    model = Model(forward, a=nn.Linear(5, 5), b=nn.Linear(5, 2))
    with Monitor(model) as monitor, pytest.raises(RuntimeError, match=r"a\.weight: a reentrant"):
        train_step(model, monitor, torch.randn(6, 5))


def test_tokens_are_never_counted_as_samples():
    model = Model(lambda s, x: s.a(x.flatten(0, 1)), a=nn.Linear(5, 2))
    with Monitor(model) as monitor:
        model(torch.randn(3, 4, 5)).sum().backward()
        with pytest.raises(RuntimeError, match="an entry per sample"):
            monitor.step()


def test_the_noise_scale_the_state_and_the_flat_report():
    model = mlp()
    with Monitor(model, every=2) as monitor:
        assert math.isnan(monitor.noise_scale)
        first, _, second = (train_step(model, monitor, torch.randn(16, 5)) for _ in range(3))
        assert monitor.noise_scale == pytest.approx(smoothed([first, second]))
        flat = json.loads(json.dumps(second.to_dict("train/")))
        assert (flat["train/snr"], flat["train/noise/0.bias"]) == (
            second.snr,
            second.parameters["0.bias"].snr.noise,
        )
        with pytest.raises(AttributeError, match="variance=True"):
            _ = second.parameters["0.bias"].variance
    with Monitor(model, every=2) as restored:
        restored.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
        assert restored.noise_scale == monitor.noise_scale
        assert restored.step() is None
        restored.load_state_dict(
            json.loads((Path(__file__).parents[1] / "samples/monitor-v1.json").read_text())
        )
        with pytest.raises(ValueError, match="version 3 or earlier"):
            restored.load_state_dict({**monitor.state_dict(), "version": 4})
        assert (restored.noise_scale, restored.overflowed) == (40, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Monitor(m, reduction="none"), "reduction must be one of"),
        (lambda m: Monitor(m, every=0), "every must be at least 1"),
        (lambda m: Monitor(m, parameters=["fc.weight"]), "fc.weight.*like '0.weight'"),
        (lambda m: Monitor(m, scaler=1024), "scaler must be"),
        (lambda m: Monitor(m, samples=8), "samples must be a function"),
        (lambda m: Monitor(m.parameters()), "model must be"),
        (lambda m: Monitor(m).step(), "after backward"),
        (lambda m: Monitor(m).step(0), "loss_scale must be"),
        (
            lambda m: gradvar.torch.per_sample_gradients(
                m, lambda o, _: o.sum(), torch.ones(3, 5), None
            ),
            "reduction='none'",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(mlp())
