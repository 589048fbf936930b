"""`unit="batch"` against the definition, on models that have no per-sample gradients."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from gradvar.torch import Monitor
from torch_checks import Model, assert_batches, mlp, preconditioned, squared_error, stacked


def plain_loss(model, x):
    return squared_error(model(x)).mean()


def gradients_of(model, batches, loss=plain_loss):
    """{name: (batches, ...)}"""
    model, rows = copy.deepcopy(model).double(), []
    for x in batches:
        model.zero_grad()
        loss(model, x.double() if x.is_floating_point() else x).backward()
        rows.append([0 * p.data if p.grad is None else p.grad for p in model.parameters()])
    return stacked(dict(model.named_parameters()), rows)


def check(model, loss=plain_loss, batches=None):
    batches = batches or torch.randn(15, 5).split([4, 8, 3])
    expected, plain = gradients_of(model, batches, loss), copy.deepcopy(model)
    for x in batches:
        loss(plain, x).div(3).backward()
    for variance in (False, True):
        model.zero_grad()
        with Monitor(model, unit="batch", variance=variance) as monitor:
            for x in batches:
                loss(model, x).div(3).backward()
            found, unmonitored = ([p.grad for p in each.parameters()] for each in (model, plain))
            torch.testing.assert_close(found, unmonitored, rtol=0, atol=0)
            model.zero_grad(set_to_none=False)
            assert_batches(monitor.step(1 / 3), expected, [len(x) for x in batches], variance)
        assert set(monitor.routes.values()) == {"batch"}


def with_batch_norm():
    return nn.Sequential(nn.Linear(5, 4000, bias=False), nn.BatchNorm1d(4000), nn.Linear(4000, 2))


def contrastive(model, x):
    """Two calls, and a parameter that is used after them."""
    return cross_entropy(model(x) @ model(x.tanh()).T * model.heat, torch.arange(len(x)))


def encoder():
    return Model(lambda s, x: s.net(x), net=mlp(), heat=nn.Parameter(torch.tensor(2.0)))


def with_penalty(model, x):
    return plain_loss(model, x) + model[0].weight.square().sum()


def only_a_loss():
    return Model(lambda s, x: s.net(x).square().mean(), net=mlp())


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (with_batch_norm, plain_loss),
        (mlp, with_penalty),
    ],
)
def test_models_whose_refusal_names_it(make, loss):
    model = make()
    with Monitor(model) as monitor:
        loss(model, torch.randn(6, 5)).backward()
        with pytest.raises(RuntimeError, match='unit="batch"'):
            monitor.step()
    check(make(), loss)


def test_a_contrastive_loss_and_a_model_that_returns_only_its_loss():
    check(encoder(), contrastive)
    check(only_a_loss(), lambda model, x: model(x))


def test_a_weight_in_several_reentrant_checkpoints():
    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.shared, x.tanh(), use_reentrant=True)
        return x

    check(Model(forward, first=nn.Linear(5, 4), shared=nn.Linear(4, 4)))


def test_sparse_gradients_and_layers_that_some_batches_skip():
    def forward(self, x):
        return self.rare(self.table(x)) if len(x) == 2 else self.table(x)

    model = Model(
        forward, table=nn.Embedding(9, 3, sparse=True), rare=nn.Linear(3, 3), idle=nn.Linear(1, 1)
    )
    check(model, batches=torch.randint(9, (9, 2)).split([4, 2, 3]))


@pytest.mark.usefixtures("graphs")
def test_a_compiled_model_with_a_summed_loss_a_scaler_and_an_optimizer():
    model, batches, scaler = mlp(), torch.randn(9, 5).split([4, 5]), torch.amp.GradScaler("cpu")
    optimizer, called = (
        torch.optim.Adam(model.parameters()),
        torch.compile(model, backend="aot_eager"),
    )
    options = {"reduction": "sum", "scaler": scaler, "optimizer": optimizer}
    with Monitor(model, unit="batch", **options) as monitor:
        for step in range(2):
            expected = step and preconditioned(gradients_of(model, batches), model, optimizer)
            for x in batches:
                scaler.scale(squared_error(called(x)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            report = monitor.step()
            assert (report is None) == (step == 0)
    assert_batches(report, expected, [4, 5], False)


def test_passes_that_are_paused_empty_or_fail_do_not_count():
    model, batches = mlp(), torch.randn(8, 5).split(4)
    with Monitor(model, unit="batch") as monitor:
        first, second = (plain_loss(model, x) for x in batches)
        with monitor.paused():
            aside = plain_loss(model, batches[0])
        aside.backward()
        model(torch.randn(0, 5)).sum().backward()
        inputs = torch.randn(3, 5, requires_grad=True)
        inputs.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            plain_loss(model, inputs).backward()
        second.backward()
        first.backward()
        assert_batches(monitor.step(), gradients_of(model, batches), [4, 4], False)


def test_it_estimates_what_single_samples_give():
    layer, results = nn.Linear(50, 1, bias=False), []
    with Monitor(layer, unit="batch") as monitor:
        for _ in range(400):
            for rows in (0.2 + torch.randn(40, 50)).split([8, 32]):
                layer(rows).mean().backward()
            results.append(monitor.step().snr)
    found = np.mean([(each.signal, each.noise) for each in results], axis=0)
    assert found == pytest.approx((2, 50), rel=0.06)
    assert np.mean([r.interval()[0] < 0.04 < r.interval()[1] for r in results]) > 0.95


def test_what_is_refused():
    model, x = mlp(), torch.randn(4, 5)
    with pytest.raises(ValueError, match="unit"):
        Monitor(model, unit="token")
    with Monitor(model, unit="batch") as monitor:
        plain_loss(model, x).backward()
        with pytest.raises(ValueError, match=r"2 backward passes.*had 1"):
            monitor.step()
        outputs = model(x)
        outputs.sum().backward(retain_graph=True)
        outputs.square().sum().backward()
        with pytest.raises(RuntimeError, match="two backward passes went through one call"):
            monitor.step()
        model[0].weight.sum().backward()
        with pytest.raises(RuntimeError, match="no part of the loss comes from a batch"):
            monitor.step()
