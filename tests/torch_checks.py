"""The oracle for the PyTorch tests: a float64 loop over single samples."""

import copy

import pytest
import torch

import gradvar


def squared_error(outputs, axis=0):
    """One loss per sample."""
    outputs = getattr(outputs, "logits", outputs).movedim(axis, 0)
    return (outputs.reshape(len(outputs), -1) - 0.5).square().mean(dim=1)


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def looped(model, inputs, losses=squared_error, axis=0):
    """{name: (N, ...)}"""
    model = copy.deepcopy(model).double()
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def one(tensor, n):
        tensor = tensor.narrow(axis, n, 1)
        return tensor.double() if tensor.is_floating_point() else tensor

    is_dict = isinstance(inputs, dict)
    rows = []
    for n in range((next(iter(inputs.values())) if is_dict else inputs).shape[axis]):
        sample = {k: one(v, n) for k, v in inputs.items()} if is_dict else one(inputs, n)
        loss = losses(call(model, sample)).sum()
        rows.append(torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True))
    return {
        name: torch.stack(column)
        for name, column in zip(parameters, zip(*rows, strict=True), strict=True)
    }


def assert_report(report, expected, variance, tolerance=1e-4):
    assert list(report.parameters) == list(expected)
    norms = sum(g.reshape(len(g), -1).square().sum(dim=1) for g in expected.values())
    torch.testing.assert_close(report.squared_norms, norms, rtol=tolerance, atol=0)
    whole = gradvar.snr(expected)
    assert report.snr.count == len(norms)
    assert (report.snr.noise, report.snr.plugin) == pytest.approx(
        (whole.noise, whole.plugin), rel=10 * tolerance
    )
    for name, gradients in expected.items():
        got, snr = report.parameters[name], gradvar.snr(gradients)
        size = tolerance * (snr.noise + abs(snr.signal)) + tolerance**2 * whole.noise
        assert (got.snr.noise, got.snr.signal) == pytest.approx(
            (snr.noise, snr.signal), abs=size
        ), name
        if variance:
            torch.testing.assert_close(
                got.variance, gradients.var(dim=0), rtol=tolerance, atol=size
            )
            torch.testing.assert_close(
                got.mean, gradients.mean(dim=0), rtol=tolerance, atol=(tolerance * size) ** 0.5
            )


def training_state(model, outputs):
    gradients = [p.grad for p in model.parameters()]
    return getattr(outputs, "logits", outputs), gradients, model.state_dict(), torch.get_rng_state()


def check_model(model, inputs, losses=squared_error, axis=0, general=(), tolerance=1e-4):
    """Right results, the expected route, and no trace left on the training itself."""
    expected = looped(model, inputs, losses, axis)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    outputs = call(plain, inputs)
    losses(outputs).mean().backward()
    unmonitored = training_state(plain, outputs)

    slow = set()
    attach = gradvar.torch._trace.Trace._attach_general
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            gradvar.torch._trace.Trace,
            "_attach_general",
            lambda *a: (slow.update(a[2]), attach(*a)),
        )
        for variance in (False, True):
            with gradvar.torch.Monitor(model, variance=variance, batch_axis=axis) as monitor:
                for _ in range(2):  # the second step reuses what the first found out
                    model.zero_grad()
                    torch.manual_seed(1)
                    outputs = call(model, inputs)
                    losses(outputs).mean().backward()
                    assert_report(monitor.step(), expected, variance, tolerance)
                    torch.testing.assert_close(
                        training_state(model, outputs), unmonitored, rtol=0, atol=0
                    )
    assert slow == set(general)

    gradients = gradvar.torch.per_sample_gradients(model, lambda out, _: losses(out), inputs, None)
    size = max(g.abs().max().item() for g in expected.values())
    formed = {name: g.materialize().double() for name, g in gradients.items()}
    torch.testing.assert_close(formed, expected, rtol=0, atol=tolerance * size)


class Model(torch.nn.Module):
    """Model(lambda self, x: ..., layer=...)"""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)
