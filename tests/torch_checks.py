"""The oracle for the PyTorch tests: a float64 loop over single samples."""

import copy
import math
import statistics
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import gradvar
from gradvar.torch import _small

MODES = [(False, False), (True, False), (False, True), (True, True)]  # variance, fused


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
    return stacked(parameters, rows)


def by_loss(model, arguments, losses=squared_error):
    """The same for a batch that cannot be cut up: one backward pass for each sample's loss."""
    model = copy.deepcopy(model).double()
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    floats = lambda x: x.double() if x.is_floating_point() else x  # noqa: E731
    rows = [
        torch.autograd.grad(
            loss, list(parameters.values()), retain_graph=True, materialize_grads=True
        )
        for loss in losses(model(*tree_map_only(torch.Tensor, floats, arguments)))
    ]
    return stacked(parameters, rows)


def by_own_losses(model, losses, *arguments):
    """The same where `losses(model, *arguments)` calls the model as it likes."""
    whole = Model(lambda s, *given: losses(s.net, *given), net=model)
    found = by_loss(whole, arguments, lambda each: each)
    return {name.removeprefix("net."): gradients for name, gradients in found.items()}


def stacked(names, rows):
    columns = zip(names, zip(*rows, strict=True), strict=True)
    return {name: torch.stack([each.to_dense() for each in column]) for name, column in columns}


def assert_sketches(found, expected, tolerance=1e-4):
    wanted = gradvar.sketch(expected, found.shape[1])
    assert (found.shape, found.dtype, found.requires_grad) == (wanted.shape, torch.float32, False)
    norms = gradvar.squared_norms(expected).sqrt()
    tolerance += 1e-6  # sketches are float32, whatever the model is
    assert ((found - wanted).norm(dim=1) <= tolerance * (norms + 1e-2 * norms.max())).all()


def assert_report(report, expected, variance, tolerance=1e-4):
    if report.sketches is not None:
        assert_sketches(report.sketches, expected, 3 * tolerance)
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


def assert_batches(report, means, sizes, variance, tolerance=1e-4):
    """`means` has the mean gradient of each batch, {name: (K, ...)}."""
    counts, signals, noises = torch.tensor(sizes).double(), 0, 0
    assert (report.snr.count, report.squared_norms) == (sum(sizes), None)
    for name, each in means.items():
        mean = torch.tensordot(counts, each, 1) / sum(sizes)
        spread = torch.tensordot(counts, (each - mean).square(), 1) / (len(sizes) - 1)
        noise, got = spread.sum().item(), report.parameters[name]
        signal = mean.square().sum().item() - noise / sum(sizes)
        signals, noises, size = signals + signal, noises + noise, tolerance * (noise + abs(signal))
        assert (got.snr.signal, got.snr.noise) == pytest.approx((signal, noise), abs=size + 1e-12)
        if variance:
            torch.testing.assert_close(got.mean, mean, rtol=tolerance, atol=1e-6 + size)
            torch.testing.assert_close(got.variance, spread, rtol=tolerance, atol=1e-12 + size)
    assert (report.snr.noise, report.snr) == pytest.approx(
        (noises, signals / noises), 10 * tolerance
    )


def preconditioned(gradients, model, optimizer, power=1):
    """With the optimizer's state of now."""
    scaled, parameters = {}, dict(model.named_parameters())
    for name, each in gradients.items():
        whole = lambda t: t.full_tensor() if hasattr(t, "placements") else t  # noqa: E731
        state = {key: whole(t).double() for key, t in optimizer.state[parameters[name]].items()}
        (group,) = (
            g for g in optimizer.param_groups if any(p is parameters[name] for p in g["params"])
        )
        if not state:  # no gradient has ever reached it
            moment = torch.ones(())
        elif "betas" in group:
            moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
            moment = moment / (1 - group["betas"][1] ** state["step"])
        else:
            moment = state["sum"] if "sum" in state else state["square_avg"]
            moment = moment - state.get("grad_avg", 0) ** 2
        root = moment.clamp(min=0).sqrt()
        root = (
            root.clamp(min=root[root > 0].square().mean().sqrt() / 10) if root.any() else root + 1
        )
        scaled[name] = each / (root + group["eps"]) ** power
    return scaled


def smoothed(reports):
    """The noise scale over these steps of samples, by its definition in docs/noise-scale.md."""
    signal, noise, energies = 0, 0, []
    for snr in (report.snr for report in reports):
        energy = snr.signal + snr.noise
        size = energy / statistics.median(energies[-7:] or [energy])
        weight = snr.count * min(max(size, 1 / 3), 3) / energy
        signal, noise = signal + weight * snr.signal, noise + weight * snr.noise
        energies.append(energy)
    return noise / signal if signal > 0 else math.inf


def training_state(model, outputs):
    gradients = [p.grad if p.grad is None else p.grad.to_dense() for p in model.parameters()]
    return getattr(outputs, "logits", outputs), gradients, model.state_dict(), torch.get_rng_state()


def warns_of(slow):
    """Any other warning of the slow route is an error, by pyproject.toml."""
    return pytest.warns(UserWarning, match=f"{min(slow)}.*slow route") if slow else nullcontext()


def as_if_large(is_wanted=True):
    """The tests' parameters are so small that their gradients would all just be formed."""
    return mock.patch.dict(_small.MOST_ENTRIES, {"cpu": 0} if is_wanted else {})


def check_model(model, inputs, losses=squared_error, axis=0, slow=(), tolerance=1e-4):
    """Right results, the expected route, and no trace left on the training itself."""
    expected = looped(model, inputs, losses, axis)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    outputs = call(plain, inputs)
    losses(outputs).mean().backward()
    unmonitored = training_state(plain, outputs)
    largest = max(g.abs().max().item() for g in expected.values())

    for variance, fused in MODES:
        with gradvar.torch.Monitor(
            model, variance=variance, fused=fused, batch_axis=axis, sketch=variance * 24 or None
        ) as monitor:
            for step in range(2 - fused):  # the second step reuses what the first found out
                model.zero_grad()
                torch.manual_seed(1)
                outputs = call(model, inputs)
                with as_if_large(step):
                    losses(outputs).mean().backward()
                with warns_of(() if step else slow):
                    assert_report(monitor.step(), expected, variance, tolerance)
                quick = {"fused": "factors"} if fused else {}
                routes = {name: quick.get(route, route) for name, route in monitor.routes.items()}
                assert routes == {n: "loop" if n in slow else "factors" for n in expected}
                rounding = (
                    {"rtol": 1e-5, "atol": 1e-6 * largest} if fused else {"rtol": 0, "atol": 0}
                )
                torch.testing.assert_close(training_state(model, outputs), unmonitored, **rounding)

    with warns_of(slow):
        gradients = gradvar.torch.per_sample_gradients(
            model, lambda out, _: losses(out), inputs, None
        )
    assert_gradients(gradients, expected, tolerance)


def check_calls(model, batches, losses=squared_error, slow=(), tolerance=1e-4, **options):
    """One monitor over several batches, each a tuple of arguments. `slow=None` allows any route."""
    truths = [by_loss(model, batch, losses) for batch in batches]
    for variance, fused in MODES:
        modes = {"variance": variance, "fused": fused, "sketch": None if variance else 24}
        with gradvar.torch.Monitor(model, **modes, **options) as monitor:
            for batch, expected in zip(batches, truths, strict=True):
                with as_if_large(not fused):
                    losses(model(*batch)).mean().backward()
                assert_report(monitor.step(), expected, variance, tolerance)
                looping = {name for name, route in monitor.routes.items() if route == "loop"}
                assert slow is None or looping == set(slow)
    for batch, expected in zip(batches, truths, strict=True):
        gradients = gradvar.torch.per_sample_gradients(model, lambda o, _: losses(o), batch, None)
        assert_gradients(gradients, expected, tolerance)


def check_samples(model, losses, *arguments, words="rows", loss=None, **options):
    """`losses` gives each sample's own. `loss` is their mean as users write it."""
    expected = by_own_losses(model, losses, *arguments)
    with gradvar.torch.Monitor(model, variance=True, sketch=24, **options) as monitor:
        for _ in range(2):  # the second step has a plan
            (loss or losses)(model, *arguments).mean().backward()
            assert_report(monitor.step(), expected, True)
    assert str(monitor).splitlines()[-1].split(None, 1) == ["samples", words]
    assert set(monitor.routes.values()) == {"factors"}


def assert_gradients(gradients, expected, tolerance):
    size = max(g.abs().max().item() for g in expected.values())
    formed = {name: g.materialize().double() for name, g in gradients.items()}
    torch.testing.assert_close(formed, expected, rtol=0, atol=tolerance * size)
    # The factors of real layers, in all their layouts, also serve sketches and inner products.
    assert_sketches(gradvar.sketch(gradients, 24), formed)
    rows = torch.cat([each.reshape(len(each), -1) for each in formed.values()], dim=1)
    exact, backwards = rows @ rows.T, list(range(len(rows)))[::-1]
    for found, wanted in [
        (gradvar.gram(gradients), exact),
        (gradvar.gram(gradients, {n: g[backwards] for n, g in gradients.items()}), exact.flip(1)),
        (gradvar.dot(gradients, {name: each[0] for name, each in formed.items()}), exact[0]),
    ]:
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * float(exact.max()))


class Model(torch.nn.Module):
    """Model(lambda self, x: ..., layer=...)"""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def perturbed(model):
    """Away from the ones and zeros that norms start with, which would hide mistakes."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.05 * torch.randn_like(tensor)
    return model


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))


def train_step(model, monitor, inputs):
    squared_error(model(inputs)).mean().backward()
    return monitor.step()


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def unit():
    """A bias-free Linear(1, 1) with weight 1."""
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    return layer


def is_patched():
    return type(torch.autograd.Variable._execution_engine) is not torch._C._ImperativeEngine


def is_unhooked(model):
    return not (
        model._forward_hooks
        or model._forward_pre_hooks
        or any(p._backward_hooks for p in model.parameters())
    )
