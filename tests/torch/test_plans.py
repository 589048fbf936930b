"""A plan is made once, serves new sizes, and is never used where it does not hold."""

import dataclasses

import pytest
import torch
from torch import nn

from gradvar.torch import Monitor
from gradvar.torch._capture import layers, ops, plan
from torch_checks import Model, assert_report, by_loss, looped, train_step


@pytest.fixture
def walks(monkeypatch):
    """A list that grows with each stage that has to be planned."""
    made, make = [], plan.PlannedWalk._new_stage
    monkeypatch.setattr(plan, "_plans", type(plan._plans)())
    monkeypatch.setattr(plan.PlannedWalk, "_new_stage", lambda *a: made.append(1) or make(*a))
    return made


def test_new_lengths_and_batch_sizes_reuse_it(walks):
    block = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    model = Model(lambda s, x: s.block(s.table(x))[:, :-1], table=nn.Embedding(50, 16), block=block)
    with Monitor(model) as monitor:
        for shape in [(3, 5), (3, 7), (5, 11), (9, 3), (3, 5)]:
            tokens = torch.randint(50, shape)
            assert_report(train_step(model, monitor, tokens), looped(model, tokens), False)
    assert len(walks) == 1


def test_a_new_index_is_read_again_without_a_new_plan(walks):
    def forward(self, x, order):
        return self.a(x[order]).tanh()[order.argsort()]

    model, inputs = Model(forward, a=nn.Linear(3, 2)), torch.randn(7, 3)
    with Monitor(model) as monitor:
        for _ in range(4):
            order = torch.randperm(7)
            model(inputs, order).sub(0.5).square().mean().backward()
            assert_report(monitor.step(), by_loss(model, (inputs, order)), False)
    assert len(walks) == 1


# Each has one fingerprint for both values of its setting.
CHANGES = {
    "a coefficient": (lambda s, x, a: torch.addmm(s.b, x[:, 0], s.w, alpha=a, beta=a), [1, 3]),
    "an order": (lambda s, x, order: x @ s.w.permute(order), [(0, 1), (1, 0)]),
    "an axis": (lambda s, x, a: (x.transpose(0, a) @ s.w).flip(a).transpose(0, a).flip(0), [0, 1]),
    "a shift": (lambda s, x, n: (x.roll(n, 0) @ s.w).roll(-n, 0), [0, 1]),
    "a window": (lambda s, x, n: x @ s.w[:, n : n + 2], [0, 2]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_setting_is_seen(name):
    forward, settings = CHANGES[name]
    model = Model(forward, w=nn.Parameter(torch.randn(4, 4)), b=nn.Parameter(torch.randn(4)))
    inputs = torch.randn(4, 4, 4)
    with Monitor(model, variance=True, samples=lambda *_: torch.arange(4)) as monitor:
        for setting in settings * 2:
            model(inputs, setting).sub(0.5).square().mean().backward()
            assert_report(monitor.step(), by_loss(model, (inputs, setting)), True)


def test_the_plans_are_bounded(walks):
    layer = nn.Linear(3, 3)
    model = Model(lambda s, x, n: sum([s.layer(x)] * n), layer=layer)
    with Monitor(model) as monitor:
        for depth in range(1, plan.MOST_PLANS + 5):
            model(torch.randn(2, 3), depth).mean().backward()
            monitor.step()
    assert (len(walks), len(plan._plans)) == (plan.MOST_PLANS + 4, plan.MOST_PLANS)


@pytest.mark.usefixtures("walks")
@pytest.mark.parametrize("width", [5, 600])
def test_a_wrong_rule_fails_the_proof_in_every_step(width, monkeypatch):
    right = ops.operation("Addmm")

    def doubled(edge):
        layer = right.layer(edge)
        return (
            layer._replace(inputs=lambda node: 2 * layers.saved("mat1")(node))
            if layer.inputs
            else layer
        )

    wrong, find = dataclasses.replace(right, layer=doubled), ops.operation
    monkeypatch.setattr(ops, "operation", lambda name: wrong if name == "Addmm" else find(name))
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
    with Monitor(model) as monitor:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"for 0\.weight, 2\.weight: part of the"):
                train_step(model, monitor, torch.randn(6, width))


def test_a_hook_that_comes_later_is_seen_and_the_way_out_works():
    def forward(self, x, hook):
        weight = self.layer.weight.t()
        weight.register_hook(hook)
        return x @ weight

    model, inputs = Model(forward, layer=nn.Linear(5, 2, bias=False)), torch.randn(6, 5)
    with Monitor(model) as monitor:
        model(inputs, lambda gradient: None).sub(0.5).square().mean().backward()
        assert_report(
            monitor.step(),
            expected := {"layer.weight": looped(model.layer, inputs)["weight"]},
            False,
        )
        model(inputs, lambda gradient: 2 * gradient).mean().backward()
        with pytest.raises(RuntimeError, match="hook the parameter itself"):
            monitor.step()
        model.layer.weight.register_hook(lambda gradient: 2 * gradient)
        model(inputs, lambda gradient: None).sub(0.5).square().mean().backward()
        assert_report(monitor.step(), expected, False)
