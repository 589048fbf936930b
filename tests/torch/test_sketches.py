"""Monitor(sketch=) and per_sample_gradients(parameters=). The checks of torch_checks.py also take
sketches of every model that they are given."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import gradvar
from gradvar.torch import Monitor, per_sample_gradients
from torch_checks import (
    Model,
    assert_gradients,
    assert_report,
    assert_sketches,
    looped,
    mlp,
    preconditioned,
    squared_error,
    train_step,
)

pytestmark = pytest.mark.usefixtures("both_sizes")
SIZE = 24


def language_model():
    """Wide enough to be sketched from its factors."""
    table, head = nn.Embedding(90, 70), nn.Linear(70, 90)
    head.weight = table.weight
    return nn.Sequential(table, nn.LayerNorm(70), nn.Linear(70, 70), nn.Tanh(), head)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_accumulation_with_a_scaler(fused, autocast):
    model, tokens, scaler = language_model(), torch.randint(90, (7, 5)), torch.amp.GradScaler("cpu")
    with Monitor(model, sketch=SIZE, fused=fused) as monitor:
        for _ in range(2):
            for batch in tokens.split([3, 1, 3]):
                with torch.autocast("cpu", enabled=autocast):
                    scaler.scale(squared_error(model(batch).float()).mean() / 3).backward()
            found = monitor.step().sketches
            assert_sketches(found, looped(model, tokens), 2e-2 if autocast else 1e-5)


def test_a_loss_that_is_negated_and_scaled():
    model, inputs = mlp(), torch.randn(4, 5)
    with Monitor(model, sketch=SIZE) as monitor:
        (-8 * squared_error(model(inputs)).mean()).backward()
        found = monitor.step(loss_scale=4).sketches
    assert_sketches(found, looped(model, inputs, lambda y: -2 * squared_error(y)))


def test_two_passes_over_one_batch_for_other_parameters():
    model, inputs = mlp(), torch.randn(4, 5)
    with Monitor(model, sketch=SIZE) as monitor:
        loss = squared_error(model(inputs)).mean()
        for layer in model[::2]:
            loss.backward(inputs=list(layer.parameters()), retain_graph=True)
        assert_sketches(monitor.step().sketches, looped(model, inputs))


def test_stacked_experts():
    def forward(self, x):
        return sum(torch.tanh(x @ self.experts[e].T) * (e + 1) for e in (0, 2))

    model, inputs = (
        Model(forward, experts=nn.Parameter(torch.randn(3, 75, 70) / 8)),
        torch.randn(4, 70),
    )
    with Monitor(model, sketch=SIZE) as monitor:
        assert_sketches(train_step(model, monitor, inputs).sketches, looped(model, inputs))


def test_an_optimizer_scales_the_norms_and_not_the_sketches():
    model, tokens = language_model(), torch.randint(90, (4, 5))
    optimizer = torch.optim.Adam(model.parameters())
    squared_error(model(tokens)).mean().backward()
    optimizer.step()
    with Monitor(model, sketch=SIZE, optimizer=optimizer) as monitor:
        report, plain = train_step(model, monitor, tokens), looped(model, tokens)
    assert_sketches(report.sketches, plain)
    scaled = gradvar.squared_norms(preconditioned(plain, model, optimizer))
    torch.testing.assert_close(report.squared_norms, scaled, rtol=1e-4, atol=0)


def test_whole_batches_have_a_row_each():
    model, tokens = language_model(), torch.randint(90, (5, 4))
    with Monitor(model, sketch=SIZE, unit="batch") as monitor:
        for batch in tokens.split([2, 3]):
            squared_error(model(batch)).mean().backward()
        found = monitor.step().sketches
    means = {
        n: torch.stack([g[:2].mean(0), g[2:].mean(0)]) for n, g in looped(model, tokens).items()
    }
    assert_sketches(found, means)


def test_batches_never_stand_in_for_samples_unasked():
    model = mlp()
    with Monitor(model, sketch=SIZE) as monitor:
        for one, two in torch.randn(2, 2, 4, 5):
            cross_entropy(model(one) @ model(two).T, torch.arange(4)).backward()
        with pytest.raises(RuntimeError, match='leave sketch= out, or pass unit="batch"'):
            monitor.step()


def test_a_report_keeps_its_sketches():
    model, inputs = mlp(), torch.randn(4, 5)
    with Monitor(model, sketch=SIZE) as monitor, Monitor(model) as without:
        report = train_step(model, monitor, inputs)
        assert without.step().sketches is None
        train_step(model, monitor, 2 * inputs)
    assert_report(pickle.loads(pickle.dumps(report)), looped(model, inputs), False)
    assert report.sketches.shape == (4, SIZE)


def test_bad_arguments_leave_no_hook():
    model = Model(None, weight=nn.Parameter(torch.ones(2, 2)), module=nn.Linear(2, 2))
    for size, error, message in [
        (0, ValueError, "sketch must be at least 1"),
        (True, TypeError, "sketch must be an integer"),
        (8, ValueError, "have one name"),
    ]:
        with pytest.raises(error, match=message):
            Monitor(model, sketch=size)
    assert not model._forward_hooks


@pytest.mark.parametrize("wanted", ["2.weight", ["2.bias", "0.weight"], lambda name: "1." in name])
def test_some_parameters(wanted):
    model, tokens = language_model(), torch.randint(90, (4, 5))
    gradients = per_sample_gradients(model, lambda y, _: squared_error(y), tokens, None, wanted)
    with Monitor(model, sketch=SIZE, parameters=wanted) as monitor:
        assert all(parameter.grad is None for parameter in model.parameters())
        report = train_step(model, monitor, tokens)
    assert 0 < len(gradients) < 3
    expected = {name: g for name, g in looped(model, tokens).items() if name in report.parameters}
    assert_gradients(gradients, expected, 1e-5)
    assert_sketches(report.sketches, gradients)


def test_the_gradients_of_the_others_are_not_computed():
    model, inputs = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2)), torch.randn(3, 5)
    model[0].weight.register_hook(lambda gradient: 1 / 0)
    found = per_sample_gradients(model, lambda y, _: squared_error(y), inputs, None, "1.weight")
    assert_gradients(found, {"1.weight": looped(model, inputs)["1.weight"]}, 1e-5)


def test_bad_choices_of_parameters():
    model = mlp()
    for wanted, error, message in [
        (["0.wieght"], ValueError, "parameters names"),
        ([], ValueError, "selects nothing"),
        (model.parameters(), TypeError, "must be names"),
    ]:
        with pytest.raises(error, match=message):
            per_sample_gradients(model, None, None, None, parameters=wanted)
