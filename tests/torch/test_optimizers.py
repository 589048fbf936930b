"""`optimizer=`: the statistics of the gradient as an adaptive optimizer scales it."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from gradvar.torch import Monitor
from torch_checks import (
    MODES,
    Model,
    as_if_large,
    assert_report,
    looped,
    mlp,
    perturbed,
    preconditioned,
    squared_error,
    train_step,
)


def check(model, batches, make=optim.Adam, power=1, called=None, modes=MODES):
    """The optimizer steps before the monitor does, on two micro-batches."""
    for variance, fused in modes:
        optimizer = make(model.parameters(), lr=0.01)
        options = {"variance": variance, "fused": fused, "optimizer": optimizer, "power": power}
        with Monitor(model, **options) as monitor:
            for step, inputs in enumerate(batches):
                plain = looped(model, inputs)
                expected = step and preconditioned(plain, model, optimizer, power)
                optimizer.zero_grad()
                for half in inputs.chunk(2):
                    with as_if_large(step % 2):
                        squared_error((called or model)(half)).mean().div(2).backward()
                found = [p.grad.to_dense().double() for p in model.parameters()]
                torch.testing.assert_close(
                    found, [g.mean(0) for g in plain.values()], rtol=1e-4, atol=1e-6
                )
                optimizer.step()
                report = monitor.step(1 / 2)
                assert (report is None) == (step == 0)
                if report:
                    assert_report(report, expected, variance, 3e-4)
        assert monitor.overflowed == 0
    return monitor.routes


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.Adam, betas=(0.8, 0.9), eps=1e-3),
        partial(optim.AdamW, amsgrad=True, betas=(0.5, 0.5)),
        partial(optim.AdamW, fused=True),
        optim.RMSprop,
        partial(optim.RMSprop, centered=True, alpha=0.7),
        optim.Adagrad,
    ],
)
@pytest.mark.parametrize("power", [1, 0.5])
def test_each_optimizer(make, power):
    check(mlp(), torch.randn(3, 8, 5), make, power, modes=MODES[:2])


def test_the_scale_is_the_one_in_the_optimizers_own_update():
    """The same gradient twice leaves the corrected second moment as it was."""
    layer, inputs = nn.Linear(5, 3).double(), torch.randn(8, 5).double()
    optimizer = optim.Adam(layer.parameters(), lr=1, betas=(0.0, 0.9))
    with Monitor(layer, optimizer=optimizer, variance=True) as monitor:
        for _ in range(2):
            layer.zero_grad()
            report, before = train_step(layer, monitor, inputs), copy.deepcopy(layer.state_dict())
            optimizer.step()
            update = before["weight"] - layer.weight
            layer.load_state_dict(before)
    torch.testing.assert_close(report.parameters["weight"].mean, update)


def test_sequences_tied_tables_and_norms():
    table, head = nn.Embedding(5, 8), nn.Linear(8, 5, bias=False)
    head.weight = table.weight
    model = perturbed(nn.Sequential(table, nn.Linear(8, 8), nn.LayerNorm(8), head))
    assert check(model, torch.randint(5, (3, 6, 7)))["1.weight"] == "fused"


def test_convolutions_with_channels_last():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 2))
    check(model.to(memory_format=torch.channels_last), torch.randn(2, 6, 3, 6, 6))


def test_stacked_experts_and_sparse_tables():
    model = Model(
        lambda s, x: s.table(x) @ s.experts[0] + s.table(x).sin() @ s.experts[2],
        table=nn.Embedding(3, 4, sparse=True),
        experts=nn.Parameter(torch.randn(3, 4, 2)),
    )
    check(model, torch.randint(3, (2, 6, 9)), optim.Adagrad)


@pytest.mark.usefixtures("graphs")
def test_a_compiled_model():
    model = mlp()
    called = torch.compile(model, backend="aot_eager", fullgraph=True)
    check(model, torch.randn(2, 8, 5), called=called, modes=MODES[:2])


def test_a_parameter_that_joins_later_or_is_not_in_the_optimizer():
    model, inputs = mlp(), torch.randn(8, 5)
    optimizer = optim.Adam(model[0].parameters())
    with Monitor(model, optimizer=optimizer, fused=True) as monitor:
        with pytest.raises(RuntimeError, match=r"2.bias, 2.weight: optimizer does not hold it"):
            train_step(model, monitor, inputs)
        optimizer.step()
        optimizer.add_param_group({"params": model[2].parameters(), "eps": 0.1})
        assert train_step(model, monitor, inputs) is None
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        expected = preconditioned(looped(model, inputs), model, optimizer)
        assert_report(train_step(model, monitor, inputs), expected, False)


def test_bad_arguments():
    model = mlp()
    with pytest.raises(TypeError, match="not SGD; leave it out"):
        Monitor(model, optimizer=optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="power must be"):
        Monitor(model, optimizer=optim.Adam(model.parameters()), power=-1)
    with pytest.raises(ValueError, match="without optimizer"):
        Monitor(model, power=0.5)
